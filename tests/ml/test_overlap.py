"""Small batches share their rounds, and large ones, or those of unknown modules, run alone."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support.plans import assert_planned_exactly
from support.runs import run_program

from mpcnet.data.batches import JointRows, OwnerValues
from mpcnet.ml import nn, optim, steps, training
from mpcnet.online.fixed import Fixed

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(34, 3)), RNG.normal(size=(34, 1))
W, V = RNG.normal(size=(4, 3)), RNG.normal(size=(1, 4))


def network():
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.ReLU(), nn.Linear(4, 1, bias=False))
    model.load_state_dict({"0.weight": W, "2.weight": V})
    return model


def joint(party, values, asked=None):
    """Two owners have half of the rows each, and the rows are scaled once they are shared."""
    engine, half, width = party.engine, len(values) // 2, values.shape[1]

    def take(start, rows):
        if asked is not None:
            asked.append(len(rows))
        return values[start + rows] / 2

    sources = {k: OwnerValues((width,), 20, 8, partial(take, k * half)) for k in (0, 1)}
    table = JointRows(engine, sources, np.array([0, half]), np.arange(len(values)), (width,))
    factor, shift = (Fixed.public(engine, np.full((2, width), x), 20) for x in (2.0, 0.0))
    return replace(table, affine=(factor, shift))


def counted(work):
    """The rounds that `work(party)` takes under `replicated`, and its revealed result."""

    def program(party):
        before = party.engine.channel.rounds
        result = work(party)
        return party.engine.channel.rounds - before, result.reveal(name="result")

    return run_program("replicated", program).results[0]


def predicted(party, model=network, size=2):
    return training.predict(model(), joint(party, X), batch_size=size)


def trained(party, asked=None):
    model, loss = network(), nn.MSELoss()
    x, y, optimizer = joint(party, X, asked), joint(party, Y), optim.SGD(model.parameters(), 0.02)
    training.fit(model, x, y, loss=loss, optimizer=optimizer, batch_size=2, shuffle=False)
    return model[0].weight


@pytest.mark.parametrize(("room", "turns"), [(100, 3), (4, 5), (1, 17)])
def test_seventeen_batches_share_rounds_as_far_as_their_values_fit(monkeypatch, room, turns):
    monkeypatch.setattr(steps, "_COMPUTED_AT_ONCE", room * (2 * (3 + 4 + 4 + 1 + 1) + 16))
    rounds, outputs = counted(predicted)
    np.testing.assert_allclose(outputs, np.maximum(X @ W.T, 0) @ V.T, atol=1e-4)
    monkeypatch.setattr(steps, "BATCHES_AT_ONCE", 1)
    assert rounds == counted(partial(predicted, size=-(-len(X) // turns)))[0]


def test_a_module_that_keeps_values_in_its_attributes_gets_one_batch_at_a_time():
    class Keeping(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = network()

        def forward(self, x):
            self.first = x[:, :1]
            return self.inner(x) + self.first

    outputs = counted(partial(predicted, model=lambda: nn.Sequential(Keeping())))[1]
    np.testing.assert_allclose(outputs, np.maximum(X @ W.T, 0) @ V.T + X[:, :1], atol=1e-4)


def test_later_batches_are_shared_with_the_one_that_is_due(monkeypatch):
    sharing = counted(lambda party: joint(party, X)[:])[0]
    rounds, weight = counted(trained)
    asked = []
    monkeypatch.setattr(steps, "_SHARED_AT_ONCE", 1)
    assert counted(partial(trained, asked=asked))[0] - rounds >= 14 * sharing > 0
    assert max(asked) == 2

    w, v = (torch.tensor(x, requires_grad=True) for x in (W, V))
    optimizer = torch.optim.SGD([w, v], 0.02)
    for x, y in zip(torch.tensor(X).split(2), torch.tensor(Y).split(2), strict=True):
        optimizer.zero_grad()
        ((x @ w.T).relu() @ v.T - y).square().mean().backward()
        optimizer.step()
    np.testing.assert_allclose(weight, w.detach(), atol=1e-3)


@pytest.mark.parametrize("work", [predicted, trained])
def test_overlapped_batches_are_planned_exactly(work):
    assert_planned_exactly("additive2", lambda party: work(party).reveal(name="result"))


def test_weight_gradients_take_no_rounds_of_their_own():
    def gradient(party, trains):
        x, model = joint(party, X)[:].requires_grad_(), network().requires_grad_(trains)
        model(x).square().sum().backward()
        return x.grad + 0

    assert counted(partial(gradient, trains=True))[0] == counted(partial(gradient, trains=False))[0]
