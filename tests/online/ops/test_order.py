import itertools
import math

import numpy as np
import pytest
from support.numpy_cases import agree, inspect, portion, random_axes, random_shape, sample
from support.runs import cost, every_protocol, secure_protocols

from mpcnet.errors import ShapeError


def _topk(x, k, axis=-1, largest=True):
    if not isinstance(x, np.ndarray):
        return x.topk(k, dim=axis, largest=largest)
    order = np.argsort(x * (-1 if largest else 1), axis, stable=True).take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def _extremes(rng):
    x = sample(rng, random_shape(rng, least_size=1))
    axes, keepdims = random_axes(rng, x.ndim), bool(rng.integers(2))
    axis = None if isinstance(axes, tuple) else axes

    def run(x):
        return [
            *(f(x, axes, keepdims=keepdims) for f in (np.max, np.min)),
            *(f(x, axis, keepdims=keepdims) for f in (np.argmax, np.argmin)),
            np.median(x * 1, axes, keepdims=keepdims),
        ]

    return run, x


def _sorting(rng):
    x = sample(rng, random_shape(rng, 1))
    axis = int(rng.integers(-x.ndim, x.ndim))
    k, largest = int(rng.integers(x.shape[axis] + 1)), bool(rng.integers(2))

    def run(x):
        return np.sort(x, axis), np.argsort(x, axis, stable=True), *_topk(x, k, axis, largest)

    return run, x


@every_protocol
@pytest.mark.parametrize("case", [_extremes, _sorting])
def test_random_shapes(setup, case):
    rng = np.random.default_rng(0)
    agree(setup, portion(setup, [case(rng) for _ in range(20)]))


@every_protocol
def test_long_rows_with_ties_and_the_ends_of_the_range(setup):
    def run(x):
        extremes = x.max(), x.min(), x.argmax(), x.argmin()
        return *extremes, np.sort(x, None), x.argsort(kind="stable"), *_topk(x, 5)

    rng = np.random.default_rng(1)
    ends = [2**62 - 1, 2.0**21 - 2.0**-20]
    agree(setup, [(run, rng.integers(-1, 2, 37) * end) for end in ends])


def test_empty_results():
    agree("replicated", [(lambda x: (x.max(1), x.argmin(1), np.median(x, 1)), np.ones((0, 3)))])


def test_the_networks_order_every_row_of_zeros_and_ones():
    """A network that does so orders any row."""

    def run(x):
        return [np.sort(x), *(_topk(x, k)[0] for k in range(1, x.shape[1] // 2 + 1))]

    rows = [np.array(list(itertools.product([False, True], repeat=n))) for n in range(1, 13)]
    agree("emulated", [(run, x) for x in rows])


def test_topk_of_any_length():
    rng = np.random.default_rng(2)
    cases = [(n, int(rng.integers(1, n // 2 + 1))) for n in range(13, 150, 4)]
    agree("emulated", [(lambda x, k=k: _topk(x, k), sample(rng, (3, n), "f")) for n, k in cases])


@secure_protocols
@pytest.mark.parametrize("count", [2, 13, 64])
def test_rounds(setup, count):
    x, depth = np.ones((3, count)), math.ceil(math.log2(count))
    step = cost(setup, np.maximum, x, x)[0]
    assert step == 3
    assert cost(setup, lambda x: x.topk(1, 1), x)[0] == depth * step
    for function in (np.max, np.argmax):
        assert cost(setup, lambda x, f=function: f(x, axis=1), x)[0] == {2: 3, 13: 7, 64: 8}[count]
    for function in (np.sort, np.argsort):
        assert cost(setup, function, x)[0] == depth * (depth + 1) // 2 * step


def test_results_keep_tight_bounds():
    def check(x):
        values, indices = x.topk(2)
        assert x.max().fixed.bound == np.sort(x).fixed.bound == values.fixed.bound == 128
        assert x.argmax().fixed.bound == x.argsort().fixed.bound == indices.fixed.bound == 199

    inspect(check, np.ones(200, np.int8))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x[:0].max(), "no maximum"),
        (lambda x: x[:0].argmin(), "no minimum"),
        (lambda x: np.median(x[:0]), "no median"),
        (lambda x: x.topk(3), "3 of 2"),
        (lambda x: np.sort(x, kind="bubble"), "kind"),
    ],
)
def test_refusals(action, message):
    def check(x):
        with pytest.raises(ShapeError, match=message):
            action(x)

    inspect(check, np.ones(2))
