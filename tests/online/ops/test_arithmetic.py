"""Products and division."""

import numpy as np
import pytest
from support.accuracy import every_run, same_on_every_protocol, true_bounds  # noqa: F401
from support.runs import encoded, error, evaluate, every_protocol

from mpcnet.errors import RangeError


def signed_sizes(low, high, count, seed=0):
    rng = np.random.default_rng(seed)
    return np.exp(rng.uniform(np.log(low), np.log(high), count)) * rng.choice([-1, 1], count)


@every_run
def test_reciprocal(run):
    x = run.sweep()
    run.check(np.reciprocal, x[np.abs(x) > 1.01 / run.limit], units=2, extra=2e-6)


@every_run
def test_secret_division_over_the_whole_range(run):
    x, y = (run.held(signed_sizes(run.unit, run.limit * 0.99, 3000, seed)) for seed in (0, 1))
    fits = np.abs(x / y) < run.limit * 0.98
    run.check(np.divide, x[fits], y[fits], units=8, extra=4e-7)


@every_run
def test_public_dividends_of_any_size(run):
    y = run.held(signed_sizes(run.unit, run.limit * 0.99, 1000))
    dividends = y * signed_sizes(run.unit, run.limit * 0.9, 1000, 1)
    run.check(lambda y: dividends / y, y, units=8, extra=4e-7)


@every_run
def test_public_divisors_of_any_size(run):
    x = run.held(signed_sizes(run.unit, run.limit * 0.99, 1000))
    divisors = x / signed_sizes(run.unit, run.limit * 0.9, 1000, 1)
    run.check(lambda x: x / divisors, x, units=8, extra=4e-6)
    for divisor in (3, -7.5, 1e-3, 1e9, 1e30, np.inf):
        run.check(lambda x, divisor=divisor: x / divisor, x, units=8, extra=4e-6)


@every_protocol
def test_division_of_wide_values_and_integers(setup):
    x, y = np.array([4 * 10**18, -(10**18), 7, 0, 1]), np.array([10**15, -(2**62) + 1, -2, 5, 3])
    assert error(evaluate(setup, np.divide, x, y), x / y) < 8e-6
    assert error(evaluate(setup, lambda x: x / 1e15, x), x / 1e15) < 8e-6
    assert error(evaluate(setup, lambda y: 1e5 / y, y), 1e5 / y) < 8e-6
    assert error(evaluate(setup, np.reciprocal, y), 1 / y) < 4e-6
    a, b = np.array([2e6, -1.5e6, 3.0]), np.array([1.9e6, 7.0, -0.5])
    assert error(evaluate(setup, lambda a, b: (a * 2**21) / (b * 2**21), a, b), a / b) < 8e-6
    assert error(evaluate(setup, lambda k, b: k / b, x[2:], b), x[2:] / b) < 8e-6


def test_a_huge_factor_bounds_only_its_own_value():
    x = np.array([3, 10**15, 7])
    for factor in (np.array([10**15, 2, 0]), np.array([1e5, 1e-10, 0])):
        assert error(evaluate("emulated", lambda x, k=factor: x * k, x), x * factor) < 5e-6


@every_protocol
def test_division_broadcasts(setup):
    x = np.arange(6.0).reshape(2, 1, 3)
    for y in (np.array([[1.0], [-4.0]]), np.array(3.0), np.ones((0, 1))):
        assert error(evaluate(setup, np.divide, x, y), x / y) < 8e-6
        assert error(evaluate(setup, lambda y: 2 / y, y), 2 / y) < 8e-6


def test_division_by_zero():
    x, y = np.array([5.0, 0.0, 1.0]), np.array([0.0, 0.0, 2.0])
    for function in (np.divide, lambda x, y: 1 / y, lambda x, y: np.reciprocal(y)):
        assert not evaluate("replicated", function, x, y)[:2].any()
        with pytest.warns(RuntimeWarning, match="division by zero"):
            assert not evaluate("emulated", function, x, y)[:2].any()
    with pytest.raises(RangeError, match="divisor is zero"):
        evaluate("emulated", lambda x: x / 0, x)


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * 1e4 / y,
        lambda x, y: 5e9 / y,
        lambda x, y: 1e300 / y,
        lambda x, y: x * x * x,
    ],
)
def test_a_result_beyond_the_range_is_loud(setup, function):
    with pytest.raises(RangeError):
        evaluate(setup, function, np.array([1.0, 9e5]), np.array([1.0, 1e-3]), guard=True)


def test_nearest_division_is_the_same_everywhere():
    x, y = encoded(signed_sizes(0.01, 1e3, 100)), encoded(signed_sizes(0.01, 1e3, 100, 1))
    same_on_every_protocol(lambda x, y: [x / y, 1 / y, np.reciprocal(y), x / 7], x, y)


@every_protocol
def test_one_over_a_secret_666(setup):
    assert evaluate(setup, lambda x: 1 / x, np.array(666.0)) == pytest.approx(0.0015015, abs=3e-6)


def test_zeros_times_zeros_among_five_parties():
    assert not evaluate("additive5", np.multiply, np.zeros(5000), np.zeros(5000)).any()


@every_protocol
def test_products_have_no_bias(setup):
    x, y = encoded(np.random.default_rng(0).uniform(-1000, 1000, (2, 100_000)))
    errors = (evaluate(setup, np.multiply, x, y) - x * y) * 2**20
    assert abs(errors.mean()) < 0.1
    assert np.abs(errors).max() < 1.001
