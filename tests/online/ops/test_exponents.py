"""Roots, powers, exponentials and logarithms."""

import inspect

import numpy as np
import pytest
from support.accuracy import every_run, same_on_every_protocol, true_bounds  # noqa: F401
from support.numpy_cases import additive_is_slow
from support.runs import cost, encoded, error, evaluate, every_protocol

from mpcnet.errors import RangeError


def rsqrt(x):
    return x**-0.5 if isinstance(x, np.ndarray) else x.rsqrt()


OF_POSITIVES = [np.sqrt, rsqrt, np.log, np.log2, np.log10, np.log1p]
EXPONENTIALS = [np.exp, np.exp2, np.expm1]


@every_run
@pytest.mark.parametrize("function", OF_POSITIVES)
def test_roots_and_logarithms(run, function):
    x = run.sweep()
    run.check(function, x[x > (-1 if function is np.log1p else 0)], units=3)


@every_run
@pytest.mark.parametrize("function", EXPONENTIALS)
def test_exponentials(run, function):
    x = run.sweep(-30, 40)
    x = x[x < (np.log2 if function is np.exp2 else np.log)(2.0 ** (60 - run.precision))]
    twice = 2 if function is np.expm1 else 1
    result = run.check(function, x, units=12 * twice, extra=1e-5 * twice)
    least = -1 if function is np.expm1 else 0
    assert result.min() == least
    assert (result[x < -28] == least).all()
    assert np.abs(result[x == 0] - (least + 1)).max() <= run.unit


@every_run
def test_expm1_near_zero(run):
    run.check(np.expm1, run.held(np.linspace(-0.01, 0.01, 200)), units=2)


@every_protocol
def test_wide_arguments(setup):
    x = encoded(np.geomspace(1e-3, 2**21 - 1, 60))
    for function in OF_POSITIVES[:-1]:
        result = evaluate(setup, lambda x, function=function: function(x * 2**21), x)
        assert error(result, function(x * 2**21)) < 3e-6
    assert not evaluate(setup, lambda x: np.exp(x * -(2**21)), x).any()


@additive_is_slow
@pytest.mark.parametrize("function", OF_POSITIVES + EXPONENTIALS)
def test_integers_and_odd_shapes(setup, function):
    integers = np.array([1, 2, 3, 14] + [2**62 - 2] * (function in OF_POSITIVES))
    for x in (integers, np.array([1, 9], np.int8), np.array(2.5), np.ones((0, 3))):
        assert error(evaluate(setup, function, x), function(x.astype(float))) < 2.2e-5


@every_protocol
def test_reported_cases(setup):
    roots = evaluate(setup, np.sqrt, np.array([164.0, 0.0]))
    assert roots[0] == pytest.approx(12.8062, abs=1e-4)
    assert roots[1] == 0
    assert not evaluate(setup, np.exp, np.array([-20.4, -600])).any()


@pytest.mark.parametrize(
    ("function", "value", "result"),
    [
        (np.sqrt, -4.0, 0),
        (rsqrt, 0.0, 0),
        (np.log, 0.0, -21 * np.log(2)),
        (np.log2, -3.0, -21),
        (np.log1p, -1.0, -21 * np.log(2)),
        (lambda x: x**1.5, -4.0, 8),
        (lambda x: x**-1.5, 0.0, 0),
        (lambda x: x**-2, 0.0, 0),
        (lambda x: 3**x, -2, 1),
    ],
)
def test_outside_the_domain(function, value, result):
    x = np.array(value)
    assert evaluate("replicated", function, x) == pytest.approx(result, abs=1e-3)
    with pytest.warns(RuntimeWarning):
        assert evaluate("emulated", function, x) == pytest.approx(result, abs=1e-3)


def test_a_warning_names_the_line():
    line = inspect.currentframe().f_lineno + 2
    with pytest.warns(RuntimeWarning, match=f"log at test_exponents.py:{line}") as caught:
        evaluate("emulated", lambda x: np.log(x), np.array([-1.0]))
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)


@pytest.mark.parametrize("value", [29.12, 29.2, 33.0, 600.0, 2e6])
def test_exp_beyond_the_range_is_loud(value):
    for setup in ("emulated", "replicated"):
        with pytest.raises(RangeError, match="a power is beyond 4"):
            evaluate(setup, np.exp, np.array([value]))


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda x: x**3, 2e4),
        (lambda x: x**2.5, 2e5),
        (lambda x: 3**x, 40),
        (lambda x: 2**x, 64),
    ],
)
def test_a_power_beyond_the_range_is_loud(setup, function, value):
    with pytest.raises(RangeError):
        evaluate(setup, function, np.array([value]), guard=True)


@every_run
def test_logaddexp(run):
    x = run.sweep()
    y = np.random.default_rng(0).permutation(x)
    run.check(np.logaddexp, x, y, units=2, extra=5e-6)
    np.testing.assert_array_equal(run(lambda x: np.logaddexp(x, -np.inf), x), x)


@every_run
def test_whole_powers_of_floats(run):
    for n in (0, 1, 2, 3.0, 7, 64, -1, -2, -5):
        reach = (run.limit * 0.9) ** (1 / max(abs(n), 1))
        x = run.held(np.geomspace(1 / reach if n < 0 else 0.01, reach, 50))
        x = np.concatenate([x, -x])
        run.check(lambda x, n=n: x**n, x[x != 0], units=3 * abs(n), extra=2e-6 * abs(n))


@every_run
def test_real_powers(run):
    rng = np.random.default_rng(0)
    x = run.held(np.exp(rng.uniform(-7, np.log(run.limit * 0.9), 300)))
    y = run.held(rng.uniform(-10, np.log(run.limit * 0.9), 300) / np.log(x)).clip(-100, 100)
    run.check(np.power, x, y, units=16, extra=1.1e-4)
    run.check(lambda x: x**y, x, units=16, extra=1.1e-4)
    run.check(lambda y: x**y, y, units=16, extra=1.1e-4)
    run.check(lambda x: x**1000, run.held([1.001, -1.002, 0.5, 0]), units=16, extra=2e-4)


@every_protocol
def test_signs_and_zeros_of_powers(setup):
    x = np.array([-2.0, -2.0, -2.0, -0.5, 0.0, 0.0, 0.0, 1.0])
    y = np.array([3.0, 2.0, 0.0, -3.0, 0.0, 0.125, 2.0, 1e3])
    for function in (np.power, lambda a, b: a**y, lambda a, b: x**b):
        assert error(evaluate(setup, function, x, y), x**y) < 2e-4


@every_protocol
def test_powers_of_integers_are_exact(setup):
    x, n = np.array([3, -3, 2, 0, 0, 10**9, -1, 7]), np.array([39, 5, 61, 0, 4, 2, 63, 1])
    for function in (np.power, lambda a, b: a**n, lambda a, b: x**b):
        result = evaluate(setup, function, x, n, guard=True)
        assert result.dtype == np.int64
        np.testing.assert_array_equal(result, x**n)
    assert error(evaluate(setup, lambda a: a**-2, x[:3]), x[:3] ** -2.0) < 6e-6


@additive_is_slow
def test_exponents_broadcast(setup):
    n = np.array([[-2], [0], [3]])
    for x in (np.array([0.5, -3.0]), np.array(2.0), np.ones(0)):
        for y in (n, n * 0, n * 0 + 1, 0, 2):
            assert error(evaluate(setup, lambda x, y=y: x**y, x), x**y) < 1e-5
        assert error(evaluate(setup, lambda x: 1.5**x, x), 1.5**x) < 1e-4
        assert error(evaluate(setup, np.power, x, n), x**n) < 1e-4


def test_nearest_is_the_same_everywhere():
    functions = [*OF_POSITIVES, *EXPONENTIALS, lambda x: x**1.7, lambda x: np.logaddexp(x, 3)]
    x = encoded(np.linspace(0.01, 14, 150))
    results = same_on_every_protocol(lambda x: [function(x) for function in functions], x)
    assert error(np.array(results), np.array([function(x) for function in functions])) < 1e-4


@pytest.mark.parametrize(
    ("function", "count", "rounds", "size"),
    [
        (np.exp, 6400, 8, 400),
        (np.log, 6400, 7, 820),
        (np.sqrt, 6400, 8, 860),
        (np.reciprocal, 6400, 8, 1120),
        (np.log, 12800, 16, 690),
        (np.sqrt, 12800, 18, 720),
    ],
)
def test_cost(function, count, rounds, size):
    """Few values take the fewest rounds, and many the fewest bytes."""
    taken, sent = cost("replicated", function, np.ones(count))
    assert taken <= rounds
    assert sent <= size * count
