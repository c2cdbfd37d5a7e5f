"""Seeded random modules: each importer gives PyTorch's result, or raises."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from support.conversions import Calls, converted, original
from support.marks import slow
from support.runs import encoded
from torch import nn
from torch.nn import functional as F

import mpcnet

WIDTH = 4
SCALES = [1e-3, 1e-2, 1, 1e2, 1e4]


def mean(x):
    return x.mean(-1, keepdim=True)


def scaled(layer, gain):
    for name, weight in layer.named_parameters():
        if name.startswith("weight") and "_hh" not in name:
            weight.data *= gain
    return layer


def batch_norm(size):
    layer = nn.BatchNorm1d(3)
    layer.running_mean[:], layer.running_var[:] = size * torch.randn(3), size**2 + torch.rand(3) / 8
    return layer


def masked(s, x):
    return (x.masked_fill(torch.arange(WIDTH) > torch.arange(3)[:, None], -math.inf) * s.w).softmax(
        -1
    )


def unrolled(s, x):
    states = [x[:, 0]]
    for t in range(1, x.size(1)):
        states.append(x[:, t] + s.rate * states[-1])
    return torch.stack(states, 1)


# Each keeps the shape (batch, 3, WIDTH). It is made for the size of the values that it will get.
PARTS = [
    lambda size: nn.Linear(WIDTH, WIDTH),
    lambda size: scaled(nn.Linear(WIDTH, WIDTH), 1 / size),
    lambda size: scaled(nn.Conv1d(3, 3, 3, padding=1), 1 / size),
    lambda size: nn.Sequential(scaled(nn.Linear(WIDTH, 2 * WIDTH), 1 / size), nn.GLU()),
    lambda size: Calls(lambda s, x: s.a(x)[0], a=scaled(nn.LSTM(WIDTH, WIDTH), 1 / size)),
    lambda size: Calls(lambda s, x: s.a(x)[0], a=scaled(nn.GRU(WIDTH, WIDTH), 1 / size)),
    lambda size: Calls(lambda s, x: x * s.w, w=nn.Parameter(torch.randn(WIDTH) / size)),
    lambda size: Calls(lambda s, x: (x - s.mean) / s.spread, mean=size / 3, spread=size * 1.7),
    lambda size: Calls(masked, w=nn.Parameter(torch.tensor(1 / size))),
    lambda size: Calls(unrolled, rate=0.8),
    batch_norm,
    *(
        lambda size, kind=kind: kind()
        for kind in (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.Softplus, nn.Mish)
    ),
    lambda size: nn.LayerNorm(WIDTH),
    lambda size: nn.MaxPool1d(3, 1, 1),
    *(
        lambda size, function=function: Calls(function)
        for function in (
            lambda _, x: x * torch.rsqrt(mean(x.pow(2)) + 1e-6),
            lambda _, x: (x - mean(x)) / (mean((x - mean(x)) ** 2) + 1e-5).sqrt(),
            lambda _, x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))),
            lambda _, x: x * x.flip(-1),
            lambda _, x: x + x.sin() - torch.atan(x),
            lambda _, x: (x.abs() + 1).log(),
            lambda _, x: x.exp(),
            lambda _, x: x / (x.abs() + 1),
            lambda _, x: x.cumsum(1) - x.amax(2, keepdim=True),
            lambda _, x: x @ x.transpose(1, 2) @ x,
            lambda _, x: F.log_softmax(x, -1),
            lambda _, x: torch.where(x > 0, x, 0.1 * x).clamp(-50, 5e4),
            lambda _, x: torch.cat([x[..., 1:], F.pad(x, (1, 0))[..., :1]], -1),
        )
    ),
]


def build(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    x = y = np.float32(encoded(SCALES[seed % len(SCALES)] * torch.randn(2, 3, WIDTH).numpy()))
    model = nn.Sequential()
    for _ in range(rng.randint(2, 4)):
        part = rng.choice(PARTS)(max(float(np.abs(y).mean()), 1e-3)).eval()
        if np.abs(result := original(part, y)).max() < 1e30:
            model.append(part)
            y = result
    return model.eval(), x


def exact_and_spread(model, x):
    """PyTorch's result in double precision, and how far the last places of each part move it."""
    model, rng = copy.deepcopy(model).double(), np.random.default_rng(0)

    def run(noise):
        y = x.astype(float)
        for part in model:
            y = original(part, y) + noise * rng.choice([-1, 1], y.shape) * (1 + np.abs(y) / 64)
        return y

    exact = run(0)
    return exact, max(np.abs(run(2**-18) - exact).max() for _ in range(4))


def outcome(importer, seed, setup="emulated"):
    model, x = build(seed)
    exact, spread = exact_and_spread(model, x)
    try:
        result = converted(importer, model, x, setup)
    except mpcnet.RangeError:
        return "raised"
    except mpcnet.InputError as error:
        assert "beyond ±" in str(error)  # noqa: PT017 (a weight, such as a variance of 1e16)
        return "raised"
    gap = np.abs(result - exact) - 1e-3 * np.maximum(np.abs(exact), 1)
    assert gap.max() <= 4 * spread, (seed, model)
    return "right"


@pytest.mark.parametrize("importer", ["pytorch", "onnx"])
@pytest.mark.parametrize(
    "seeds", [range(15), *slow(*(range(n, n + 100) for n in (100, 200, 300)))], ids=str
)
def test_a_random_module_is_right_or_raises(importer, seeds):
    outcomes = [outcome(importer, seed) for seed in seeds]
    assert outcomes.count("right") >= 0.8 * len(outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("importer", ["pytorch", "onnx"])
def test_on_shares(importer):
    assert [outcome(importer, seed, "replicated") for seed in range(40)].count("right") >= 32
