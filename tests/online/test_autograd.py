import copy
import gc
import weakref

import numpy as np
import pytest
from support.gradcheck import check, normal
from support.runs import cost, evaluate, every_protocol, run_program

import mpcnet
from mpcnet.online import Tensor
from mpcnet.online.autograd import checkpoint
from mpcnet.online.dispatch import operation
from mpcnet.online.fixed import Fixed
from mpcnet.online.graph import no_grad

W = normal(4, 3, seed=5)


@every_protocol
def test_the_gradient_of_a_mean_over_many_values_keeps_its_precision(setup):
    def function(x, w):
        ((x * w.requires_grad_()) * x).mean().backward()
        return w.grad

    x = normal(100_000)
    assert evaluate(setup, function, x, 0.5) == pytest.approx(np.mean(x * x), rel=5e-4)


def test_gradients_add_up_and_can_be_changed():
    def function(x):
        x.requires_grad_()
        loss = (x * x).mean()
        loss.backward(retain_graph=True)
        x.grad *= 3
        loss.backward()
        with no_grad():
            x -= x.grad
        return x

    np.testing.assert_allclose(evaluate("replicated", function, [1.0, -2]), [-3, 6], atol=1e-5)


def test_a_write_after_the_forward_pass_does_not_change_the_gradient():
    def function(x, y):
        factor = np.array([2.0, 3])
        loss = (x.requires_grad_() * y * factor).sum()
        y[...], factor[...] = 0, 0
        loss.backward()
        return x.grad

    assert evaluate("replicated", function, [1.0, 1], [5.0, 7]).tolist() == [10, 21]


def test_frozen_and_unrecorded_tensors_get_no_gradient():
    def function(x, y):
        x.requires_grad_(), y.requires_grad_().requires_grad_(False)
        with no_grad():
            assert not (x * y).requires_grad
        assert not (x > y).requires_grad
        (x * y).sum().backward()
        assert y.grad is None
        return x.grad

    assert evaluate("emulated", function, [1.0], [4.0]) == 4


@operation("half seen")
def half_seen(x):
    return x + Tensor(x.fixed)


def twice(x):
    loss = (x * x).sum()
    loss.backward(), loss.backward()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: half_seen(x).sum().backward(), "half seen has no gradient"),
        (lambda x: x.detach().sum().backward(), "requires_grad_"),
        (lambda x: (x * x).backward(), r"needs a gradient for shape \(2,\)"),
        (lambda x: (x * x).backward(np.ones(3)), r"gradient of shape \(3,\)"),
        (lambda x: x.__iadd__(1), "only under no_grad"),
        (lambda x: x[:1].fill(1), "only under no_grad"),
        (lambda x: (x > 0).requires_grad_(), "only a tensor of floats"),
        (twice, "retain_graph"),
    ],
)
def test_misuse_is_explained(function, message):
    with pytest.raises(mpcnet.Error, match=message):
        evaluate("emulated", lambda x: function(x.requires_grad_()), [1.0, 2])


def test_the_backward_pass_reuses_comparisons_and_shares_rounds():
    def rounds(branches, backward):
        def function(x, *weights):
            parts = x.engine.together(
                *(lambda w=w: (x.requires_grad_() @ w.requires_grad_()).relu() for w in weights)
            )
            if backward:
                np.stack(parts).sum().backward()

        return cost("replicated", function, *[normal(4, 4)] * (branches + 1))[0]

    assert rounds(1, False) == 1 + 3  # the truncation shares the comparison's round
    assert rounds(1, True) == rounds(5, True) == 1 + 3 + 1 + 2


def test_a_graph_is_freed_by_its_backward_pass():
    def function(x):
        hidden = x.requires_grad_() * x
        share = weakref.ref(hidden.fixed.share.parts[0])
        loss = (hidden * x).sum()
        del hidden
        assert share() is not None
        loss.backward()
        assert share() is None
        return x.grad

    gc.disable()
    try:
        assert evaluate("emulated", function, [2.0]) == 12
    finally:
        gc.enable()


@every_protocol
def test_a_checkpoint_gives_the_same_gradients_and_random_values(setup):
    def program(party):
        x, w = (party.input(name, 0).requires_grad_() for name in "xw")

        def block(x):
            return (x @ w).relu() * party.random.bernoulli(0.5, (20, 3))

        result = checkpoint(lambda x: checkpoint(block, x) * 2, x + 1)
        result.mean().backward()
        return [tensor.reveal() for tensor in (result, x.grad, w.grad)]

    x = normal(20, 4)
    result, x_grad, w_grad = run_program(setup, program, [{"x": x, "w": W}]).results[0]
    slope = 2 * (result > 0) / 60
    assert 0 < np.count_nonzero(slope) < np.count_nonzero((x + 1) @ W > 0)
    np.testing.assert_allclose(x_grad, slope @ W.T, atol=1e-5)
    np.testing.assert_allclose(w_grad, (x + 1).T @ slope, atol=1e-5)


@every_protocol
def test_checkpoints_side_by_side_may_share_tensors_from_outside(setup):
    def model(wrap, together, x, w):
        hidden = x @ w

        def block(scale, *, more):
            return (more[0] @ w).tanh() * hidden * scale

        first, second = together(
            lambda: wrap(block, 0.3, more=[x]), lambda: wrap(block, 0.7, more=[x * x])
        )
        return first + second + wrap(lambda same: same, hidden)

    check(
        setup,
        lambda x, w: model(checkpoint, x.engine.together, x, w),
        lambda x, w: model(lambda f, *x, **y: f(*x, **y), lambda *fs: [f() for f in fs], x, w),
        normal(5, 4),
        W,
    )


def test_a_checkpoint_keeps_nothing_and_notices_a_change():
    def function(x, y):
        inner, outer, other = [], x.requires_grad_() * 2, y.requires_grad_() * 3

        def block(x):
            hidden = x * outer
            inner.append(weakref.ref(hidden.fixed.share.parts[0]))
            return hidden * hidden

        result = checkpoint(block, x)
        assert inner[0]() is None
        assert not checkpoint(np.square, x.detach()).requires_grad
        outer[...] = other
        result.backward()

    with pytest.raises(mpcnet.Error, match="has changed"):
        evaluate("emulated", function, 1.0, 2.0)


@every_protocol
def test_backward_passes_side_by_side_add_up(setup):
    def function(x):
        x.requires_grad_()
        x.engine.together(*(((x * 0.3).sum() + (x * f).sum()).backward for f in (0.7, 0.9)))
        return x.grad

    np.testing.assert_allclose(evaluate(setup, function, [1.0, 2]), 2.2, atol=1e-4)


def test_traffic_does_not_depend_on_who_still_holds_a_leaf():
    def program(party):
        x, y = (party.input(name, 0).requires_grad_() for name in "xy")
        loss = (x * 0.3 + x * y).sum()
        if party.id == 1:
            del x
        loss.backward()
        return y.grad.reveal()

    assert run_program("replicated", program, [{"x": [3.0], "y": [5.0]}]).results[0] == 3


def test_a_view_in_one_branch_costs_no_round():
    def rounds(function):
        return cost("replicated", lambda *x: function(*(z.requires_grad_() for z in x)), W, W)[0]

    plain = rounds(lambda x, y: (x * x + y * y).backward(W))
    assert rounds(lambda x, y: (x * x + (y * y)[::-1]).backward(W)) == plain


def test_memory_is_flat_over_steps():
    def function(x, w):
        w.requires_grad_()
        counts = []
        for _ in range(5):
            row = w[0]
            loss = (
                (checkpoint(lambda x, w: (x @ w).relu(), x, w) / (row * row + 1))
                .log_softmax(1)
                .mean()
            )
            loss.backward()
            with no_grad():
                w -= 0.1 * w.grad
            w.grad = None
            if x.engine.channel.id == 0:
                mine = (z for z in gc.get_objects() if type(z) in (Fixed, Tensor))
                counts.append(sum(z.engine is x.engine for z in mine))
        assert counts[1:2] == counts[-1:]
        return w

    gc.disable()
    try:
        evaluate("emulated", function, normal(5, 4), W)
    finally:
        gc.enable()


def test_a_copy_of_a_leaf_can_be_changed_and_a_deep_copy_is_a_leaf():
    def function(x):
        y, twin = np.zeros_like(x), copy.deepcopy(x.requires_grad_())
        np.copyto(y, x)
        y *= 2
        (y * twin).sum().backward()
        return x.grad, twin.grad

    assert np.concatenate(evaluate("emulated", function, [3.0])).tolist() == [6, 6]


def test_a_deferred_value_is_computed_once_however_often_it_is_detached():
    def function(x):
        calls = []
        first = last = Tensor.deferred(x.engine, (), lambda: calls.append(1) or x.fixed)
        for _ in range(3000):
            last = last.detach()
        assert not calls
        total = first + last
        assert calls == [1]
        return total

    assert evaluate("emulated", function, 2.0) == 4
