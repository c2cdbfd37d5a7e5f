from functools import partial

import numpy as np
import pytest
import torch
from support.runs import cost, encoded, evaluate, every_protocol, run_program

import mpcnet
from mpcnet.ml import moments, nn, optim
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed

CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.01, "weight_decay": 0.1}),
    ("SGD", {"lr": 1e-4, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.1}),
    ("Adam", {"lr": 0.05, "eps": 1e-2}),
    ("Adam", {"lr": 0.05, "betas": (0.0, 0.0)}),
    ("Adam", {"lr": 0.05, "betas": (0.9, 0.5), "amsgrad": True}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.2, "amsgrad": True}),
]


def descend(module, name, options, weights, gradients, factors=(1,) * 10):
    """Each gradient arrives through `backward`, with its public factor."""
    optimizer = getattr(module, name)([weights.requires_grad_()], **options)
    for gradient, factor in zip(gradients, factors, strict=False):
        ((weights * gradient).sum() * factor).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights.detach()


def both_ways(setup, name, options, start, gradients, factors=(1,) * 10, **run):
    """Our change of the weights, and PyTorch's."""
    theirs = descend(torch.optim, name, options, *map(torch.tensor, (start, gradients)), factors)
    ours = partial(descend, optim, name, options, factors=factors)
    return evaluate(setup, ours, start, gradients, **run) - start, theirs.numpy() - start


@every_protocol
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_ten_steps_are_pytorchs_for_small_and_large_gradients(setup, name, options):
    rng = np.random.default_rng(0)
    start = encoded(rng.normal(size=8))
    gradients = encoded(rng.normal(size=(10, 8)) * [0, 1e-3, 1e-2, 0.1, 1, 10, 100, 200])
    factors = [1 / 4, 1 / 4, 1 / 3, 1, 1, -1 / 2, 1 / 4, 1 / 7, 1 / 4, 1 / 4]
    ours, theirs = both_ways(setup, name, options, start, gradients, factors)
    np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("factors", [[1] * 10, [1 / 128] * 9 + [1 / 96]], ids=["plain", "mean"])
def test_adam_follows_the_small_gradients_of_a_network(factors):
    sizes = np.array([1e-5, 1e-4, 1e-3, 1e-2, 1e-1])[:, None] / factors[0]
    rng, shape = np.random.default_rng(1), (10, 5, 300)
    gradients = encoded(rng.choice([-1, 1], shape) * rng.uniform(0.7, 2, shape) * sizes)
    ours, theirs = both_ways("replicated", "Adam", {}, np.zeros((5, 300)), gradients, factors)
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    assert errors.max() < 2e-3


def test_adam_stays_with_pytorch_as_its_averages_slow_down():
    gradients = encoded((np.random.default_rng(2).normal(size=(120, 3)) + 1) * [1e-4, 1e-2, 50])
    options = {"betas": (0.9, 0.99), "amsgrad": True}
    ours, theirs = both_ways("emulated", "Adam", options, np.zeros(3), gradients, [1] * 120)
    np.testing.assert_allclose(ours, theirs, rtol=2e-3)


@pytest.mark.parametrize(
    "run", [{"precision": 12}, {"precision": 24}, {"guard": True}, {"rounding": "nearest"}], ids=str
)
def test_adam_under_a_runs_options(run):
    gradients = encoded(np.random.default_rng(3).normal(size=(3, 4)) * [0, 0.01, 1, 100], 12)
    options = {"lr": 0.5, "amsgrad": True}
    ours, theirs = both_ways("replicated", "Adam", options, np.zeros(4), gradients, **run)
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


@every_protocol
def test_the_quotient_by_a_root_is_right_for_every_size(setup):
    powers = 1 << np.arange(1, 62)
    below = np.random.default_rng(0).integers(0, powers)
    y = np.concatenate(
        [[1, (1 << 62) - 1], powers, powers - 1, powers + below, powers - (powers >> 5)]
    )
    x = np.rint(np.sqrt(y) * 64 * np.resize([1, -3, 100], len(y))).astype(np.int64)

    def quotient(x, y):
        top = x.fixed.assume(1 << 44).shifted(-28)
        return Tensor(moments.over_root(top, y.fixed.shifted(-44), 0.3, 20))

    np.testing.assert_allclose(evaluate(setup, quotient, x, y), 0.3 * x / 64 / np.sqrt(y), 4e-4)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_groups_and_parameters_that_miss_steps(name):
    shapes = [(2, 3), (), (30_000,), (5000,), (4,), (40_000,), (2,)]
    rng = np.random.default_rng(4)
    start = [encoded(rng.normal(size=shape)) for shape in shapes]
    gradients = [encoded(rng.uniform(0.5, 1, size=(4, *shape))) for shape in shapes]

    def train(module, *arrays):
        params, slopes = arrays[:7], arrays[7:]
        groups = [{"params": params[:6]}, {"params": params[6], "lr": 0.3, "weight_decay": 0.1}]
        optimizer = getattr(module, name)(groups, 0.1, 0.5 if name == "SGD" else (0.5, 0.9))
        for step in range(4):
            for at, (p, slope) in enumerate(zip(params, slopes, strict=True)):
                p.grad = None if at == step else slope[step] * 1
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5
        return params

    ours = evaluate("emulated", partial(train, optim), *start, *gradients)
    theirs = train(torch.optim, *map(torch.tensor, [*start, *gradients]))
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, wanted, atol=5e-4)


def step_of(name, *params, **options):
    optimizer = getattr(optim, name)([{"params": p} for p in params], **options)
    for p in params:
        p.grad = p.copy()
    optimizer.step()


def test_many_groups_take_the_rounds_of_one():
    step = partial(step_of, "Adam", clip_norm=1)
    one = cost("replicated", step, np.ones(4))[0]
    assert cost("replicated", step, np.ones(4), np.ones((2, 2)), np.ones(4))[0] == one


def test_the_cost_of_a_step():
    def second_step(party):
        weights = nn.Parameter(np.zeros(6400))
        optimizers = {"sgd": optim.SGD([weights], 0.1), "adam": optim.Adam([weights])}
        for phase in ("first", "second"):
            for name, optimizer in optimizers.items():
                optimizer.zero_grad()
                ((weights * party.random.uniform(size=6400)).sum() / 128).backward()
                with party.phase(f"{phase} {name}"):
                    optimizer.step()
        return party.phases

    phases = run_program("replicated", second_step).results
    for name, rounds, size in [("sgd", 1, 19), ("adam", 15, 660)]:
        assert phases[0][f"second {name}"]["rounds"] <= rounds
        assert sum(own[f"second {name}"]["bytes_sent"] for own in phases) / 6400 <= size


def test_a_gradient_too_large_for_adam_is_a_range_error_unless_its_bound_is_raised():
    with pytest.raises(mpcnet.RangeError, match=r"Adam\.step at test_optim\.py.*508"):
        evaluate("emulated", partial(descend, optim, "Adam", {}), [0.0], [[600.0]])
    raised = partial(descend, optim, "Adam", {"lr": 1, "grad_bound": 1e6})
    result = evaluate("emulated", raised, [0.0, 0.0], [[9e5, -0.5]] * 2)
    np.testing.assert_allclose(result, [-2, 2], 1e-3)


def clipped(module, how, *arrays):
    """Two gradients with different public factors, after clipping."""
    first, second = (x.requires_grad_() for x in arrays[:2])
    ((first * arrays[2]).mean() - (second * arrays[3]).sum()).backward()
    norm = how(module.utils, [first, second])
    return [first.grad, second.grad, *([] if norm is None else [norm])]


@every_protocol
@pytest.mark.parametrize(
    "how",
    [
        lambda utils, params: utils.clip_grad_norm_(params, 0.5),
        lambda utils, params: utils.clip_grad_norm_(params, 1e5),
        lambda utils, params: utils.clip_grad_norm_(params, 2, float("inf")),
        lambda utils, params: utils.clip_grad_norm_(params[0], 2, 1),
        lambda utils, params: utils.clip_grad_value_(params, 300),
    ],
)
def test_clipping_is_pytorchs(setup, how):
    rng = np.random.default_rng(5)
    arrays = [encoded(rng.normal(size=s) * 3000) for s in [(3, 4), 2]]
    arrays = [*map(np.zeros_like, arrays), *arrays]
    theirs = clipped(torch.nn, how, *map(torch.tensor, arrays))
    for got, wanted in zip(
        evaluate(setup, partial(clipped, nn, how), *arrays), theirs, strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "gradient", "expected"),
    [
        ({"clip_norm": 1}, [30, -40], [0.6, -0.8]),
        ({"clip_norm": 1}, [0.03, -0.04], [0.03, -0.04]),
        ({"clip_value": 35}, [30, -40], [30, -35]),
        ({"normalize": True}, [0.03, -0.04], [0.6, -0.8]),
        ({"normalize": True, "clip_norm": 5}, [3e5, -4e5], [3, -4]),
        ({"normalize": True}, [0, 0], [0, 0]),
    ],
)
def test_an_optimizer_clips_and_normalizes(options, gradient, expected):
    step = partial(descend, optim, "SGD", {"lr": 1, **options})
    result = evaluate("emulated", step, np.zeros(2), np.array([gradient], float))
    np.testing.assert_allclose(-result, expected, atol=1e-4)


SCHEDULES = [
    ("StepLR", (3, 0.5)),
    ("MultiStepLR", ([2, 5, 5], 0.3)),
    ("ExponentialLR", (0.9,)),
    ("LinearLR", (0.1, 0.8, 7)),
    ("CosineAnnealingLR", (6, 0.01)),
    ("LambdaLR", ([lambda e: 0.9**e, lambda e: 1 / (1 + e)],)),
]


@pytest.mark.parametrize(("name", "arguments"), SCHEDULES, ids=[name for name, _ in SCHEDULES])
def test_schedules_are_pytorchs(name, arguments):
    def rates(module, params):
        optimizer = module.SGD([{"params": params[0]}, {"params": params[1], "lr": 2}], 0.1)
        schedule, seen = getattr(module.lr_scheduler, name)(optimizer, *arguments), []
        for _ in range(15):
            seen.append(schedule.get_last_lr())
            optimizer.step()
            schedule.step()
        return seen

    def program(party):
        return rates(optim, [Tensor(Fixed.public(party.engine, 0.0, 20)) for _ in range(2)])

    theirs = rates(torch.optim, [torch.zeros(()), torch.zeros(())])
    ours = run_program("emulated", program).results[0]
    np.testing.assert_allclose(ours, theirs, 1e-6 if name == "LambdaLR" else 1e-12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: optim.Adam([x], lr=-1), "lr"),
        (lambda x: optim.Adam([x], lr="0.1"), "lr"),
        (lambda x: optim.Adam([x], betas=(0.9, 1)), "betas"),
        (lambda x: optim.Adam([x], betas=0.9), "betas"),
        (lambda x: optim.Adam([x], eps=float("nan")), "eps"),
        (lambda x: optim.Adam([x], clip_norm=0), "clip_norm"),
        (lambda x: optim.Adam([x], momentum=0.9), "no setting 'momentum'"),
        (lambda x: optim.SGD([{"params": [x], "rate": 1}]), "no setting 'rate'"),
        (lambda x: optim.SGD([x], nesterov=True), "nesterov"),
        (lambda x: optim.SGD([x, x]), "twice"),
        (lambda x: optim.SGD(x), "a list"),
        (lambda x: optim.SGD([x > 0]), "floating-point"),
        (lambda x: optim.lr_scheduler.StepLR(optim.SGD([x]), 0), "step_size"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(mpcnet.ConfigError, match=message):
        evaluate("emulated", make, [0.0])


def test_parties_with_different_rates_find_out():
    def program(party):
        step_of("SGD", nn.Parameter(np.ones(2)), lr=0.1 + 1e-15 * party.id)

    with pytest.raises(mpcnet.DisagreementError):
        run_program("additive2", program)


@pytest.mark.parametrize(("name", "options"), [CASES[at] for at in (0, 4, 6, 10)], ids=str)
def test_a_new_optimizer_and_schedule_go_on_from_a_state_as_pytorchs_do(name, options):
    start, gradients = encoded(np.ones((2, 3))), encoded(np.sin(np.arange(36)).reshape(6, 2, 3))

    def steps(module, weights, gradients):
        weights, states = weights.requires_grad_(), None
        for half in (gradients[:3], gradients[3:]):
            optimizer = getattr(module, name)([weights], **({"lr": 9} if states else options))
            schedule = module.lr_scheduler.StepLR(optimizer, 1 if states else 2, 0.5)
            if states:
                optimizer.load_state_dict(states[0])
                schedule.load_state_dict(states[1])
            for gradient in half:
                (weights * gradient).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            states = optimizer.state_dict(), schedule.state_dict()
            assert states[0]["param_groups"][0]["params"] == [0]
        return weights.detach()

    theirs = steps(torch.optim, torch.tensor(start), torch.tensor(gradients)).numpy()
    ours = evaluate("replicated", partial(steps, optim), start, gradients)
    np.testing.assert_allclose(ours - start, theirs - start, rtol=2e-3, atol=1e-4)


def test_a_state_of_another_optimizer_or_schedule_is_refused():
    def program(party):
        weights = nn.Parameter(np.ones(3))
        adam = optim.Adam([weights], lr=0.5)
        weights.sum().backward()
        adam.step()
        longer, two = [nn.Parameter(np.ones(4))], [weights, nn.Parameter(np.ones(3))]
        for other in (optim.SGD([weights]), optim.Adam(longer), optim.Adam(two)):
            with pytest.raises(mpcnet.ConfigError, match="the state is not that of"):
                other.load_state_dict(adam.state_dict())
            assert other.param_groups[0]["lr"] == 1e-3
        state = optim.lr_scheduler.StepLR(adam, 2).state_dict()
        with pytest.raises(mpcnet.ConfigError, match="not that of a LinearLR"):
            optim.lr_scheduler.LinearLR(adam).load_state_dict(state)

    run_program("emulated", program)
