"""Pooling and its gradients, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as reference
from support.gradcheck import check, normal
from support.runs import cost, error, evaluate, every_protocol, secure_protocols

from mpcnet.errors import ShapeError, UnsupportedError
from mpcnet.ml import functional, nn

CASES = [
    ("max_pool2d", (2, 3, 7, 6), (2,), {}),
    ("max_pool2d", (2, 2, 8, 7), (3, 2, 1), {"ceil_mode": True}),
    ("max_pool2d", (3, 9, 8), ((3, 2), (1, 3), (1, 0), (2, 3)), {}),
    ("max_pool2d", (1, 2, 4, 5), (1, 2), {"ceil_mode": True}),
    ("max_pool1d", (2, 3, 12), (5, 3, 2), {"ceil_mode": True}),
    ("avg_pool2d", (2, 3, 7, 6), (2,), {}),
    ("avg_pool2d", (2, 2, 8, 7), (3, 2, 1), {"ceil_mode": True}),
    ("avg_pool2d", (3, 6, 9), ((3, 4), (2, 3), (1, 2)), {"count_include_pad": False}),
    ("avg_pool2d", (1, 2, 5, 6), (3, 1, 1), {"divisor_override": 7}),
    ("avg_pool1d", (3, 10), (4, 3, 1, True, False), {}),
    ("adaptive_avg_pool2d", (2, 3, 7, 5), (1,), {}),
    ("adaptive_avg_pool2d", (2, 2, 11, 3), ((4, 7),), {}),
    ("adaptive_avg_pool2d", (2, 5, 6), ((None, 4),), {}),
    ("adaptive_avg_pool1d", (2, 3, 10), (3,), {}),
]
cases = pytest.mark.parametrize(("name", "shape", "args", "options"), CASES, ids=str)


def both(name, *args, **options):
    return [
        lambda x, module=module: getattr(module, name)(x, *args, **options)
        for module in (functional, reference)
    ]


@every_protocol
@cases
def test_values_and_gradients(setup, name, shape, args, options):
    """Most values are negative, so padding with zeros would win."""
    check(setup, *both(name, *args, **options), normal(*shape) - 2, tolerance=2e-5)


@cases
def test_modules(name, shape, args, options):
    title = name[0].upper() + name.title().replace("_", "")[1:-1] + "d"
    ours, theirs = (getattr(module, title)(*args, **options) for module in (nn, torch.nn))
    check("emulated", ours, theirs, normal(*shape), tolerance=2e-5)


@pytest.mark.parametrize("seed", range(40))
def test_random_windows(seed):
    draw = np.random.default_rng(seed).integers
    kernel, stride, dilation = (draw(1, top, 2).tolist() for top in (5, 5, 3))
    padding = [int(draw(size // 2 + 1)) for size in kernel]
    x, ceil_mode = np.rint(normal(2, *draw(7, 12, 2), seed=seed)), seed % 2 == 1  # with many ties
    check("emulated", *both("max_pool2d", kernel, stride, padding, dilation, ceil_mode), x)
    check("emulated", *both("avg_pool2d", kernel, stride, padding, ceil_mode, seed % 4 < 2), x)


@secure_protocols
def test_the_first_of_ties_gets_the_gradient(setup):
    x = np.array([np.zeros((5, 6)), np.rint(normal(5, 6))])
    check(setup, *both("max_pool2d", 3, 2, 1), x, tolerance=0)


@every_protocol
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_the_whole_range(setup, name):
    x = np.rint(np.tanh(3 * normal(2, 7, 7)) * 2e6)
    ours, theirs = both(name, 3, 2, 1)
    assert error(evaluate(setup, ours, x), theirs(torch.tensor(x)).numpy()) < 1e-4


def test_uneven_padding_and_a_dilated_average():
    x = normal(2, 6, 7)
    check(
        "emulated",
        lambda x: functional.max_pool2d(x, 3, 2, ((0, 1), (2, 0))),
        lambda x: reference.max_pool2d(reference.pad(x, (2, 0, 0, 1), value=-np.inf), 3, 2),
        x,
    )
    check(
        "emulated",
        lambda x: functional.avg_pool2d(x, 2, 1, dilation=3),
        lambda x: (x[:, 3:, 3:] + x[:, :-3, 3:] + x[:, 3:, :-3] + x[:, :-3, :-3]) / 4,
        x,
    )


@secure_protocols
def test_padding_does_not_widen_the_comparisons(setup):
    padded = cost(setup, lambda x: functional.max_pool1d(x, 3, 1, 1), normal(16, 32))
    assert padded == cost(setup, lambda x: functional.max_pool1d(x, 3, 1), normal(16, 34))


def test_the_backward_pass_compares_nothing():
    def step(x, backward):
        result = functional.max_pool2d(x.requires_grad_(), 2)
        if backward:
            result.backward(np.ones(result.shape))

    x = normal(4, 8, 8)
    forward, whole = (cost("replicated", lambda x, b=b: step(x, b), x)[0] for b in (False, True))
    assert whole - forward == 2  # a selection for each axis, by a condition that is open


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: functional.max_pool2d(x[0, 0], 2), "batch, channels, height, width"),
        (lambda x: functional.adaptive_avg_pool1d(x, 2), "batch, channels, length"),
        (lambda x: functional.max_pool2d(x, 6), "larger than its input"),
        (lambda x: functional.max_pool2d(x, 2, padding=2), "holds nothing else"),
        (lambda x: functional.avg_pool2d(x, 0), "kernel_size must be"),
        (lambda x: functional.avg_pool2d(x, 2, -1), "stride must be"),
        (lambda x: functional.avg_pool2d(x, 2, divisor_override=0), "divisor_override must be"),
        (lambda x: functional.adaptive_avg_pool2d(x, (1, 2, 3)), "output_size must be"),
    ],
)
def test_bad_arguments_are_named(function, message):
    with pytest.raises(ShapeError, match=message):
        evaluate("emulated", function, normal(2, 3, 5, 5))


def test_indices_are_refused():
    with pytest.raises(UnsupportedError, match="indices"):
        evaluate("emulated", nn.MaxPool2d(2, return_indices=True), normal(1, 4, 4))
