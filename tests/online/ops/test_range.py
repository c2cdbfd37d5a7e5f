"""Operands and results up to 1e12, and tensors that are finer than the precision."""

import numpy as np
import pytest
from scipy import special
from support.accuracy import true_bounds  # noqa: F401
from support.runs import encoded, error, every_protocol, run_program

from mpcnet.errors import RangeError
from mpcnet.ml import functional as F


def bounded(setup, function, *operands):
    """A list of results of secrets, each of which is given as (values, bound)."""

    def program(party):
        secrets = [party.input(str(i), 0, bound) for i, (_, bound) in enumerate(operands)]
        results = function(*secrets)
        return [x.reveal() for x in (results if isinstance(results, list) else [results])]

    inputs = [{str(i): np.asarray(values) for i, (values, _) in enumerate(operands)}]
    return run_program(setup, program, inputs).results[0]


def loose(x):
    """The same values under the largest bound, as a product leaves them."""
    return type(x)(x.fixed.like(x.fixed.share, x.fixed.scale, 2**62 - 1))


def check(setup, cases, *arrays):
    """Each case is a function, its allowed error and perhaps its truth."""

    def run(*secrets):
        return [function(*map(loose, secrets)) for function, *_ in cases]

    results = bounded(setup, run, *((array, 1e12) for array in arrays))
    for index, (result, (function, allowed, *truth)) in enumerate(zip(results, cases, strict=True)):
        expected = np.asarray((truth or [function])[0](*arrays), float)
        assert error(result.astype(float), expected) <= allowed, index


def sizes(low, high, shape, seed=0):
    rng = np.random.default_rng(seed)
    values = np.exp(rng.uniform(np.log(low), np.log(high), shape)) * rng.choice([-1, 1], shape)
    return encoded(values)


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


@every_protocol
def test_quotients(setup):
    x, y = sizes(1e-6, 1e12, 200), sizes(1e-6, 1e12, 200, 1)
    x, y = np.r_[x, 1e12, -1e12, 1e12, 1.9e6], np.r_[y, 1, 1.999, -1e12, 2**-19]
    x = np.where(np.abs(x / y) <= 1e12, x, y)
    cases = [
        (np.divide, 3e-6),
        (lambda a, b: x / b, 3e-6),
        (lambda a, b: np.reciprocal(b), 3e-6),
        (lambda a, b: a // 3, 0),
        (lambda a, b: a % 1e12, 2e-6),
    ]
    check(setup, cases, x, y)


@every_protocol
def test_whole_quotients(setup):
    x, y = np.array([1e12, -1e12, 7.5, -999_999_999_999.5]), np.array([1.0, 7.0, -1e12, 1e12])
    whole, rest = bounded(setup, lambda a, b: [*divmod(loose(a), loose(b))], (x, 1e12), (y, 1e12))
    np.testing.assert_array_equal([whole, rest], np.divmod(x, y))


@every_protocol
def test_powers(setup):
    x = np.r_[np.abs(sizes(1e-3, 1e12, 60)), 1e12]
    cases = [(lambda a, b: a**0.7, 3e-5), (lambda a, b: a**b, 1e-4)]
    check(setup, cases, x, encoded(np.linspace(-3, 1, 61)))
    check(setup, [(lambda a: a**3, 2e-6)], np.r_[sizes(1e-3, 1e4, 60), -1e4])
    check(setup, [(np.square, 1e-6), (np.prod, 1e-6)], np.array([1e6, -2e3, 500]))
    check(setup, [(np.exp, 2e-5), (np.expm1, 3e-5)], encoded(np.r_[-1e12, -30:27.64:300j]))
    check(setup, [(np.exp2, 2e-5)], encoded(np.r_[-1e12, -30:39.87:300j]))


@every_protocol
def test_large_exponents(setup):
    x = encoded([1, 1 + 2**-20, 1 - 2**-20, 1.0001, 1.015, 1.016, 0.98, 0.5, 1e12, -1])
    y = np.array([1e12, 2.8e7, -2e7, 2e5, 1800, 1700, -1300, 1e12, -1e12, 1e12 - 1])
    cases = [(np.power, 5e-4), (lambda a, b: a**y, 5e-4), (lambda a, b: x**b, 5e-4)]
    check(setup, cases, x, y)


@every_protocol
def test_statistics(setup):
    noise = np.random.default_rng(0).uniform(-1, 1, (12, 50))
    x = encoded(noise * np.geomspace(1e-4, 1e12, 12)[:, None])
    cases = [
        (lambda a: (a * 0 + 1e12).mean(1), 0),
        (lambda a: a.mean(1), 1e-6),
        (lambda a: a.std(1), 1e-5),
        (lambda a: np.linalg.norm(a[:, :2], axis=1), 1e-5),
        (lambda a: np.linalg.norm(a[:, :2], 3, axis=1), 1e-4),
        (lambda a: np.hypot(a[:, 0], a[:, 1]), 1e-5),
        (F.normalize, 1e-5, unit),
        (
            lambda a: F.cdist(a[:, :2], a[:, 2:4]),
            1e-5,
            lambda a: np.linalg.norm(a[:, None, :2] - a[:, 2:4], axis=2),
        ),
        (lambda a: a[:, :3].cumsum(1), 1e-15),
    ]
    check(setup, cases, x)


@every_protocol
@pytest.mark.parametrize("count", [2, 50, 2000])
def test_variances(setup, count):
    """A long sum has a leading limb that is seldom set, and whose square is beyond the range."""
    noise = np.random.default_rng(0).normal(size=(4, count))
    noise = (noise - noise.mean(1, keepdims=True)) / noise.std(1, keepdims=True)
    x = encoded(noise * [[1e-2], [50], [1e6], [1e6]])
    cases = [
        (lambda a: (a + 9e11).var(1), 4e-6, lambda a: a.var(1)),
        (lambda a: np.cov(a, bias=True), 8e-6),
    ]
    check(setup, cases, x)


@every_protocol
def test_choices_and_activations(setup):
    x, y = (np.r_[sizes(1e-3, 1e12, 14, seed), 1e12, -1e12][:: 1 - 2 * seed] for seed in (0, 1))
    exact = [
        np.less,
        np.equal,
        np.maximum,
        lambda a, b: a > 2e9,
        lambda a, b: np.where(a < b, a, b),
        lambda a, b: np.maximum(a, -np.inf),
        lambda a, b: np.clip(a, -5, np.inf),
        lambda a, b: np.sort(a),
        lambda a, b: np.argsort(a),
        lambda a, b: np.argmax(a),
        lambda a, b: np.sign(a) * np.floor(abs(a)),
    ]
    smooth = [
        (lambda a, b: np.tanh(a), 1e-5),
        (np.logaddexp, 1e-5),
        (lambda a, b: F.gelu(a), 2e-4, lambda a, b: a * special.ndtr(a)),
        (lambda a, b: F.log_softmax(a, 0), 1e-5, lambda a, b: special.log_softmax(a)),
    ]
    check(setup, [(function, 0) for function in exact] + smooth, x, y)


BEYOND = {
    "quotient": (lambda x: x / (x * 0 + 0.2), 1e12),
    "quotient that wraps to 0": (lambda x: x / (x * 0 + 2**-20), 2.0**34),
    "public dividend": (lambda x: 1e13 / x, 2.0),
    "cube": (lambda x: x**3, 2.0**16),
    "power": (lambda x: x**1.1, 1e12),
    "steep power": (lambda x: x ** (x * 1e9), 1.001),
    "exp": (np.exp, 29.2),
    "far exp": (np.exp, 2.0**39),
    "exp2": (np.exp2, 42.0),
    "var": (lambda x: np.stack([x, -x]).var(), 2.0**21),
    "var that wraps to 0": (lambda x: np.stack([x, -x]).var(), 2.0**39),
    "cov": (lambda x: np.cov(np.stack([x, -x])), 2.0**30),
    "norm": (lambda x: np.linalg.norm(x * np.ones(25)), 1e12),
    "cumsum": (lambda x: (x * np.ones(25)).cumsum(), 1e12),
}


@every_protocol
@pytest.mark.parametrize("name", BEYOND)
def test_a_result_beyond_the_capacity_is_refused(setup, name, monkeypatch):
    monkeypatch.undo()  # what has overflowed has no true bound
    function, value = BEYOND[name]
    with pytest.raises(RangeError):
        bounded(setup, function, (value, 1e12))


TINY = np.array([3e-7, -1e-7, 4e-7, 2e-7])
USUAL = np.array([0.0, 2.0, -3.0, 0.5])

# Functions of TINY and USUAL, whose results are near 1.
OF_FINER = [
    lambda x, y: x * 1e7,
    lambda x, y: x * 2 * 1e7,
    lambda x, y: x * 0.3 / 7 * 1e8,
    lambda x, y: x * x * 1e14,
    lambda x, y: x**3 * 1e21,
    lambda x, y: x * y * 1e7,
    lambda x, y: (x + x[::-1] - 1e-7) * 1e7,
    lambda x, y: (x + y - y) * 1e7,
    lambda x, y: (x @ x) * 1e14,
    lambda x, y: (x @ y + USUAL @ x) * 1e7,
    lambda x, y: np.stack([x.sum(), x.mean(), x[:3].mean(), x.std(), np.median(x)]) * 1e7,
    lambda x, y: np.stack([x.var(), np.cov(x)]) * 1e14,
    lambda x, y: np.stack([np.linalg.norm(x, p) for p in (1, 2, 3, np.inf)]) * 1e7,
    lambda x, y: np.stack([abs(x), np.sort(x), x.cumsum(), np.hypot(x, x), x.clip(0)]) * 1e7,
    lambda x, y: np.stack([x.max(), x.min()]) * 1e7,
    lambda x, y: np.stack([x.argmax(), x.argmin()]),
    lambda x, y: np.stack([x > 0, x < 2.5e-7, x == 3e-7, x > x[::-1], x > y, x == y, x != 0]),
    lambda x, y: np.stack([x > y * y, y * y <= x, x == y * y, x * x * x * x > y, x < y * 0 * y]),
    lambda x, y: np.stack([np.sign(x), np.floor(x), np.ceil(x)]),
    lambda x, y: np.stack([np.where(y > 0, x, 0), np.maximum(x, 1.5e-7), x.clip(0, 3e-7)]) * 1e7,
    lambda x, y: np.stack([x / x[::-1], y / x * 1e-7, 1e-7 / x, x / (y + 1) * 1e7]),
    lambda x, y: np.reciprocal(x) * 1e-7,
    lambda x, y: np.stack([np.sqrt(abs(x)) * 1e3, abs(x) ** -0.5 * 1e-3, np.log(abs(x))]),
    lambda x, y: abs(x) ** -0.1,
    lambda x, y: np.concatenate([x, y, [1e-7]])[[0, 1, 8]] * 1e7,
    lambda x, y: x[(y > 0) * 1] * 1e7,
    lambda x, y: np.linalg.solve(np.diag(x), x[::-1]),
    lambda x, y: np.einsum("i,i", x, x) * 1e14,
    lambda x, y: np.stack([x // 1.3e-7, x % 1.3e-7 * 1e7]),
]


@every_protocol
def test_finer_tensors_keep_their_digits(setup):
    operands = (TINY, 1e-6), (USUAL, None)
    results = bounded(setup, lambda x, y: [f(x, y) for f in OF_FINER], *operands)
    for index, (result, function) in enumerate(zip(results, OF_FINER, strict=True)):
        expected = function(TINY, USUAL)
        assert result.dtype == expected.dtype, index
        assert error(result.astype(float), expected.astype(float)) < 1e-4, index


@every_protocol
def test_the_smallest_bound(setup):
    x = TINY * 1e-6

    def run(x):
        return [x * 1e13, x * x * 1e26, x.std() * 1e13, F.normalize(x[None], eps=0), np.log(abs(x))]

    expected = [x * 1e13, x * x * 1e26, x.std() * 1e13, unit(x[None]), np.log(abs(x))]
    for result, truth in zip(bounded(setup, run, (x, 1e-12)), expected, strict=True):
        assert error(result, truth) < 1e-4
    with pytest.raises(RangeError):
        bounded(setup, np.reciprocal, (x, 1e-12))


@every_protocol
def test_further_bits_never_make_a_value_overflow(setup):
    large = np.array([1e12, -1e12, 5.0, 0.0])

    def run(x, y):
        written = y.copy()
        view = written[2:]
        view[...] = x[:2]
        view *= x[:2]
        return [x + y, np.concatenate([x, y]), np.where(x > 0, x, y), x * y, x * 1e18, written]

    results = bounded(setup, run, (TINY, 1e-6), (large, 1e12))
    for result, expected in zip(results, run(TINY, large), strict=True):
        assert error(result, expected) < 1e-5


def test_whole_division_by_a_finer_divisor():
    x, y = np.array([1e5, -3.0, 0.5]), np.array([3, -1, 5]) * 2.0**-23
    whole, rest = bounded("replicated", lambda a, b: [*divmod(a, b)], (x, 1e12), (y, 1e-6))
    np.testing.assert_array_equal([whole, rest], np.divmod(x, y))
    whole = bounded("replicated", np.floor_divide, (TINY, 1e-6), ([-1.0, -1, 1, 1], 1e12))[0]
    assert whole.tolist() == [-1, 0, 0, 0]
    with pytest.raises(RangeError):
        bounded("replicated", np.floor_divide, (x * 1e7, 1e12), (y, 1e-6))


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda x: np.log(abs(x)), lambda x: 1 / x),
        (lambda x: np.sqrt(abs(x)), lambda x: np.sign(x) / 2 / np.sqrt(abs(x))),
        (lambda x: 1e-7 / x, lambda x: -1e-7 / x**2),
        (F.relu, lambda x: 1.0 * (x > 0)),
        (lambda x: x.max(0), lambda x: 1.0 * (x == x.max())),
        (np.linalg.norm, lambda x: x / np.linalg.norm(x)),
        (np.std, lambda x: (x - x.mean()) / x.std() / len(x)),
    ],
)
def test_gradients_of_finer_tensors(function, slope):
    def run(x):
        function(x.requires_grad_()).sum().backward()
        return x.grad

    assert error(bounded("emulated", run, (TINY, 1e-6))[0], slope(TINY)) < 1e-4


def test_the_direction_of_a_short_vector_under_a_large_bound():
    x = encoded(np.array([[3.0, -4.0, 1.0]]) * [[1e-5], [1], [2e11]])

    def run(x):
        x = loose(x).requires_grad_()
        (length := np.linalg.norm(x, axis=1)).sum().backward()
        return [length, x.grad]

    length, slope = bounded("emulated", run, (x, 1e12))
    assert error(length, np.linalg.norm(x, axis=1)) < 1e-5
    assert error(slope, unit(x)) < 1e-5
