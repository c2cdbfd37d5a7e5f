"""Recurrent layers, against PyTorch."""

import numpy as np
import pytest
import torch
from support.gradcheck import check, normal
from support.modules import compare
from support.plans import assert_planned_exactly
from support.runs import SETUPS, cost, error, evaluate, setups
from support.twins import losses_of_both

from mpcnet import ml
from mpcnet.errors import ProgramError, ShapeError, UnsupportedError
from mpcnet.ml import functional as F
from mpcnet.ml import nn
from mpcnet.ml.functions.recurrent import Weights, recurrent_layer


def joined(*results):
    """All tensors of nested results as one."""
    flat = [joined(*x) if isinstance(x, tuple) else x.flatten() for x in results]
    return torch.cat(flat) if isinstance(flat[0], torch.Tensor) else np.concatenate(flat)


def everything(layer, x, *state):
    return joined(layer(x, state if len(state) > 1 else state[0] if state else None))


@setups(SETUPS, slow=set(SETUPS) - {"replicated", "additive2"})
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_values_and_gradients(setup, name):
    compare(
        setup, lambda nn: getattr(nn, name)(3, 4, bidirectional=True), everything, normal(3, 2, 3)
    )


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (
            lambda nn: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
            [(3, 5, 3), (4, 3, 2), (4, 3, 4)],
        ),
        (lambda nn: nn.LSTM(3, 4, bias=False, batch_first=True), [(2, 3), (1, 4), (1, 4)]),
        (lambda nn: nn.LSTM(3, 4, 2, dropout=0.5).eval(), [(1, 2, 3)]),
        (lambda nn: nn.GRU(3, 4, 2, dropout=1.0), [(2, 2, 3), (2, 2, 4)]),
        (lambda nn: nn.GRU(1, 2, bias=False, bidirectional=True), [(4, 1), (2, 2)]),
        (lambda nn: nn.RNN(3, 4, 2, bidirectional=True), [(3, 2, 3)]),
        (lambda nn: nn.RNN(3, 4, 1, "relu"), [(3, 2, 3), (1, 2, 4)]),
        (lambda nn: nn.LSTMCell(3, 4), [(2, 3), (2, 4), (2, 4)]),
        (lambda nn: nn.LSTMCell(3, 4, bias=False), [(3,)]),
        (lambda nn: nn.GRUCell(3, 4), [(3,), (4,)]),
        (lambda nn: nn.RNNCell(3, 4, nonlinearity="relu"), [(2, 3), (2, 4)]),
    ],
)
def test_options(build, shapes):
    arrays = (normal(*shape, seed=seed) for seed, shape in enumerate(shapes))
    compare("emulated", build, everything, *arrays)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("steps", [9, pytest.param(300, marks=pytest.mark.slow)])
def test_long_sequences_and_large_inputs(name, steps):
    x = normal(steps, 3, 2) * [[1e-3], [1], [1e4]]
    compare("emulated", lambda nn: getattr(nn, name)(2, 3), lambda m, x: m(x)[0][:-1, :2], x)
    twin = getattr(torch.nn, name)(2, 3).double().requires_grad_(False)
    weights = Weights(*(z.numpy() for z in twin.parameters()))
    found = evaluate("emulated", lambda x: recurrent_layer(name, x, [weights])[0], x[:, :2])
    assert error(found, twin(torch.tensor(x[:, :2]))[0].numpy()) < 1e-4


def test_a_reversed_gru_that_resets_first():
    def theirs(x, w, r, b_w, b_r):
        """The formulas of ONNX's GRU."""
        h, outputs = torch.zeros(2, 4, dtype=x.dtype), []
        for row in (x @ w.T + b_w + b_r).flip(0):
            reset, update = torch.sigmoid(row[:, :8] + h @ r[:8].T).chunk(2, 1)
            h = (1 - update) * torch.tanh(row[:, 8:] + (reset * h) @ r[8:].T) + update * h
            outputs.append(h)
        return torch.stack(outputs[::-1])

    def ours(x, *weights):
        options = {"reverse": True, "linear_before_reset": False}
        return recurrent_layer("GRU", x, [Weights(*weights)], **options)[0]

    arrays = normal(3, 2, 3), normal(12, 3), normal(12, 4), normal(12), normal(12, seed=1)
    check("emulated", ours, theirs, *arrays)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_training_follows_pytorch(name):
    def loss(mse):
        return lambda model, x, y: mse(model(x)[0][-1], y)

    torch.manual_seed(0)
    x, twin = normal(3, 6, 2), getattr(torch.nn, name)(2, 2)
    losses = loss(F.mse_loss), loss(torch.nn.functional.mse_loss)
    ours, theirs = losses_of_both(
        "emulated", lambda: getattr(nn, name)(2, 2), twin, *losses, x, x[1] / 4, steps=4, lr=1
    )
    assert error(ours, theirs) < 1e-4
    assert ours[-1] < ours[0]


def test_parameters_start_as_pytorchs():
    starts = evaluate("emulated", lambda: list(nn.LSTM(30, 100, proj_size=20).parameters()))
    assert [0.09 < np.abs(x).max() < 0.1001 for x in starts] == [True] * 5


def test_a_checkpoint_gives_the_same_gradients():
    def call(model, x):
        def run(x):
            return model(x)[0]

        return ml.checkpoint(run, x) if isinstance(model, nn.Module) else run(x)

    compare("emulated", lambda nn: nn.GRU(2, 2), call, normal(2, 1, 2))


@pytest.mark.parametrize("setup", ["replicated", pytest.param("additive2", marks=pytest.mark.slow)])
def test_a_dry_run_counts_exactly(setup):
    def program(party):
        output, _ = nn.LSTM(3, 40)(party.input("x", owner=0))
        output.sum().backward()
        output.reveal()

    assert_planned_exactly(setup, program, [{"x": normal(2, 1, 3)}])


@pytest.mark.parametrize(("mode", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_step_takes_the_same_few_rounds_in_one_direction_or_both(mode, gates):
    def rounds(steps, directions):
        def run(x, *weights):
            recurrent_layer(mode, x, [Weights(*weights)] * directions)

        return cost("replicated", run, normal(steps, 1, 2), *normal(2, 2 * gates, 2))[0]

    assert rounds(2, 2) == rounds(2, 1) <= 2 + 2 * 22


def test_the_weight_is_not_sent_again_for_each_step():
    def sent(steps):
        def run(x, weight):
            weights = Weights(np.ones((128, 1)), weight.requires_grad_())
            recurrent_layer("RNN_RELU", x, [weights])[0].sum().backward()

        return cost("additive2", run, normal(steps, 1, 1), normal(128, 128) / 10)[1]

    assert sent(4) - sent(3) < 4 * 128 * 128


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda x: nn.LSTM(2, 4)(x), ShapeError, "last of size 2"),
        (lambda x: nn.GRU(3, 4)(x[:0]), ShapeError, "at least one step"),
        (lambda x: nn.GRU(3, 3)(x, x), ShapeError, r"state of shape \(1, 2, 3\)"),
        (lambda x: nn.LSTM(3, 3)(x, x), ProgramError, "pair"),
        (lambda x: nn.LSTMCell(3, 3)(x), ShapeError, "1 or 2 axes"),
        (lambda x: nn.LSTM(3, 0), ShapeError, "hidden_size"),
        (lambda x: nn.LSTM(3, 3, proj_size=3), ShapeError, "proj_size"),
        (lambda x: nn.GRU(3, 3, proj_size=2), UnsupportedError, "proj_size"),
        (lambda x: nn.GRU(3, 3, dropout=2), ProgramError, "dropout"),
        (lambda x: nn.RNN(3, 3, nonlinearity="gelu"), ProgramError, "nonlinearity"),
        (lambda x: recurrent_layer("GRU", x, [Weights(x[0], x[0].T)]), ShapeError, "weight_ih"),
    ],
)
def test_refusals(function, kind, words):
    with pytest.raises(kind, match=words):
        evaluate("emulated", function, normal(2, 2, 3))
