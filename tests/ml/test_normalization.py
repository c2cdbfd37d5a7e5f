"""Normalization layers, against PyTorch."""

import numpy as np
import pytest
import torch
from support.gradcheck import normal
from support.modules import compare
from support.runs import cost, encoded, error, evaluate, every_protocol, run_program

from mpcnet.errors import ProgramError, RangeError, ShapeError
from mpcnet.ml import functional as F
from mpcnet.ml import nn

T = torch.nn.functional


def once(layer, x):
    return layer(x)


def trained_then_used(layer, x):
    return layer(x) + layer(2 * x + 1) + layer.eval()(x)


@every_protocol
@pytest.mark.parametrize(
    ("build", "call", "shape"),
    [
        (lambda nn: nn.BatchNorm2d(3), trained_then_used, (2, 3, 5, 3)),
        (lambda nn: nn.BatchNorm1d(3), once, (7, 3)),
        (lambda nn: nn.LayerNorm((3, 5)), once, (2, 3, 5)),
        (lambda nn: nn.InstanceNorm2d(2, affine=True), once, (3, 2, 3, 3)),
        (lambda nn: nn.RMSNorm((3, 5)), once, (2, 3, 5)),
    ],
)
def test_values_gradients_and_running_statistics(setup, build, call, shape):
    compare(setup, build, call, 3 * normal(*shape) + 1)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda nn: nn.BatchNorm1d(3, momentum=None, affine=False), (2, 3, 4)),
        (lambda nn: nn.BatchNorm1d(1, 0.1, track_running_stats=False), (2, 1)),
        (lambda nn: nn.InstanceNorm1d(3, momentum=0.3, track_running_stats=True), (2, 3, 5)),
        (lambda nn: nn.InstanceNorm1d(3), (3, 5)),
        (lambda nn: nn.LayerNorm(7, bias=False), (7,)),
        (lambda nn: nn.LayerNorm(1, elementwise_affine=False), (3, 1)),
        (lambda nn: nn.RMSNorm(7, 0.1, elementwise_affine=False), (7,)),
        (lambda nn: nn.GroupNorm(2, 6), (2, 6, 3, 2)),
        (lambda nn: nn.GroupNorm(1, 3, affine=False), (2, 3)),
    ],
)
def test_options(build, shape):
    compare("emulated", build, trained_then_used, normal(*shape))


@pytest.mark.parametrize("options", [{"guard": True}, {"rounding": "nearest"}])
def test_under_the_guard_and_exact_rounding(options):
    compare("replicated", lambda nn: nn.BatchNorm1d(2), once, [1e-3, 1e5] * normal(5, 2), **options)


SPREADS = np.r_[0, 10.0 ** np.arange(-6, 5.5, 0.5), 3.9, 4.1][:, None]


@every_protocol
@pytest.mark.parametrize("eps", [1e-5, 1e-12])
def test_every_size_of_variance(setup, eps):
    x = encoded(SPREADS * normal(len(SPREADS), 13) + 1000.1)
    x[-1, 0], weights = 2e6, normal(*x.shape, seed=1) / 4
    inputs = torch.tensor(x - 1000, requires_grad=True)
    (expected := T.layer_norm(inputs, (13,), eps=eps)).backward(torch.tensor(weights))

    def function(x):
        (result := F.layer_norm(x.requires_grad_(), (13,), eps=eps)).backward(weights)
        return result, x.grad

    result, grad = evaluate(setup, function, x)
    assert error(result, expected.detach().numpy()) < 2e-4
    sizes = np.maximum(inputs.grad.abs().amax(1, True).numpy(), 0.02)
    assert error(grad / sizes, inputs.grad.numpy() / sizes) < 5e-4


@every_protocol
@pytest.mark.parametrize("eps", [None, 1e-6])
def test_every_size_of_mean_square(setup, eps):
    x = encoded(np.r_[SPREADS * normal(len(SPREADS), 3), [[2500, 1, -2], [2e6, -2e6, 3e4]]])
    inputs, weights = torch.tensor(x, requires_grad=True), normal(*x.shape, seed=1) / 4
    (expected := T.rms_norm(inputs, (3,), eps=eps or 2**-23)).backward(torch.tensor(weights))

    def function(x):
        (result := F.rms_norm(x.requires_grad_(), (3,), eps=eps)).backward(weights)
        return result, x.grad

    result, grad = evaluate(setup, function, x)
    assert error(result, expected.detach().numpy()) < 5e-5
    sizes = np.maximum(inputs.grad.abs().amax(1, True).numpy(), 0.02)
    assert error(grad / sizes, inputs.grad.numpy() / sizes) < 5e-4


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("eps", [0, 1e-12, 1e-7, 1])
def test_the_further_bits_of_a_finer_tensor_count(name, eps):
    x = np.random.default_rng(0).uniform(-2e-5, 2e-5, (2, 5))
    inputs, weights = torch.tensor(x, requires_grad=True), normal(2, 5)
    (expected := getattr(T, name)(inputs, [5], eps=eps)).backward(torch.tensor(weights))

    def program(party):
        x = party.input("x", owner=0, bound=2e-5).requires_grad_()
        (result := getattr(F, name)(x, [5], eps=eps)).backward(weights)
        return result.reveal(), x.grad.reveal()

    result, grad = run_program("emulated", program, [{"x": x}]).results[0]
    assert error(result, expected.detach().numpy()) < 2e-5
    assert error(grad, inputs.grad.numpy()) < 1e-3


@pytest.mark.parametrize("precision", [12, 16, 24])
def test_other_precisions(precision):
    x = encoded(np.array([[0], [0.05], [1], [2000]]) * normal(4, 11), precision)
    found = evaluate("emulated", lambda x: F.layer_norm(x, [11]), x, precision=precision)
    assert error(found, T.layer_norm(torch.tensor(x), [11]).numpy()) < 2e-5 + 8 / 2**precision


def test_a_long_batch_of_large_activations():
    x = np.array([5000, 1e5, 0.5]) * normal(20_001, 3) + 3000
    compare(
        "emulated", lambda nn: nn.BatchNorm1d(3, momentum=1.0), trained_then_used, x, tolerance=1e-3
    )


@pytest.mark.parametrize(
    ("setup", "build", "shape"),
    [
        ("replicated", lambda nn: [nn.Linear(5, 3), nn.BatchNorm1d(3)], (4, 5)),
        ("additive2", lambda nn: [nn.Conv1d(2, 3, 2, bias=False), nn.BatchNorm1d(3)], (2, 2, 5)),
        (
            "emulated",
            lambda nn: [nn.Conv2d(4, 6, 2, groups=2), nn.BatchNorm2d(6, affine=False)],
            (2, 4, 3, 3),
        ),
        (
            "emulated",
            lambda nn: [nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6)],
            (2, 4, 3, 2),
        ),
    ],
)
def test_folding(setup, build, shape):
    def call(model, x):
        model.eval().requires_grad_(False)
        return model[1].fold_into(model[0])(x) if isinstance(model, nn.Module) else model(x)

    compare(setup, lambda nn: nn.Sequential(*build(nn)), call, normal(*shape))


def test_cost():
    rounds, size = cost("replicated", lambda x: F.layer_norm(x, [768]), normal(32, 768))
    assert rounds <= 19
    assert size / (32 * 768) <= 66
    fewer, less = cost("replicated", lambda x: F.rms_norm(x, [768]), normal(32, 768))
    assert fewer < rounds
    assert less <= size


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda x: nn.BatchNorm2d(3)(x), ShapeError, "4 axes"),
        (lambda x: nn.BatchNorm1d(4)(x), ShapeError, r"shape \(3,\), not \(4,\)"),
        (lambda x: nn.BatchNorm1d(3)(x[:1]), ShapeError, "too few values"),
        (lambda x: nn.LayerNorm(2)(x), ShapeError, "ends in"),
        (lambda x: nn.RMSNorm(2)(x), ShapeError, "rms_norm needs"),
        (lambda x: F.rms_norm(x * 10**7, [3]), RangeError, "beyond"),
        (lambda x: F.group_norm(x, 2), ShapeError, "2 equal groups"),
        (lambda x: nn.GroupNorm(2, 3), ShapeError, "into 2 groups"),
        (lambda x: nn.LayerNorm(3, eps=-1)(x), ProgramError, "eps"),
        (lambda x: F.layer_norm(x * 10**7, [3]), RangeError, "beyond"),
        (lambda x: F.batch_norm(x, None, None), ProgramError, "running_mean"),
        (lambda x: F.batch_norm(x, np.ones(3), np.ones(3), training=True), ProgramError, "secret"),
        (lambda x: nn.BatchNorm1d(3).fold_into(nn.Linear(3, 2)), ShapeError, "2 outputs"),
        (lambda x: nn.BatchNorm1d(3).fold_into(nn.ReLU()), ProgramError, "ReLU"),
    ],
)
def test_refusals(function, kind, words):
    with pytest.raises(kind, match=words):
        evaluate("emulated", function, normal(2, 3))
