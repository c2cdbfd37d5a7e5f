"""Variances and norms, where squares would leave the range at either end."""

import numpy as np
import pytest
from support.accuracy import every_run, same_on_every_protocol, true_bounds  # noqa: F401
from support.runs import cost, encoded, error, evaluate, every_protocol

from mpcnet.errors import RangeError, ShapeError, UnsupportedError


def rows(run, high, count=100):
    """Rows of normal values, whose spreads go from a unit to `high`."""
    values = np.random.default_rng(0).normal(size=(120, count)).clip(-3, 3)
    return run.held(values * np.geomspace(run.unit, high, 120)[:, None])


@every_run
@pytest.mark.parametrize("count", [3, 100])
def test_spreads_of_any_size_around_any_mean(run, count):
    x = rows(run, run.limit / 8, count) + np.resize([0, 0.6, -0.3], (120, 1)) * run.limit
    x = run.held(x)
    run.check(lambda x: np.std(x, 1), x, units=2, extra=1e-5)
    x = x[np.var(x, 1) < run.limit]
    run.check(lambda x: np.var(x, 1, ddof=1), x, units=4, extra=4e-6)


@every_run
def test_norms_of_any_size(run):
    x = rows(run, run.limit / 4)
    run.check(lambda x: np.linalg.norm(x, axis=1), x, units=2, extra=1e-5)
    run.check(np.hypot, x[:, 0], x[:, 1], units=2, extra=1e-5)


@every_run
def test_covariance(run):
    x = rows(run, np.sqrt(run.limit) / 2)[::8]
    x = x + run.limit / 2
    result = run.check(np.cov, x, units=8, extra=4e-6)
    np.testing.assert_array_equal(result, result.T)


@every_protocol
def test_constant_values_have_no_spread(setup):
    x = encoded(np.linspace(-2e6, 2e6, 300))[:, None] * np.ones(7)
    assert np.max(evaluate(setup, lambda x: [np.std(x, 1), np.var(x, 1)], x)) <= 2**-20
    assert evaluate(setup, np.linalg.norm, np.zeros(9)) == 0


def test_a_million_rows_near_a_million():
    x = encoded(np.random.default_rng(0).normal(1e6, 1, (2, 10**6)) * [[1], [-1]])
    x[1] *= np.resize([1, -1], 10**6)
    assert error(evaluate("replicated", lambda x: np.std(x, 1), x), np.std(x, 1)) < 1e-5


@every_protocol
def test_wide_values_whose_sum_would_not_fit(setup):
    x = encoded(np.random.default_rng(0).normal(size=(3, 5000)) * [[1e-5], [1], [1e4]] + 1e6)
    for function in (np.std, np.linalg.norm):
        factor = 2**20 if function is np.std else 2**14
        result = evaluate(setup, lambda x, f=function, k=factor: f(x * k, axis=1), x, guard=True)
        assert error(result, function((x - 1e6 * (function is np.std)) * factor, axis=1)) < 1e-5


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
def test_a_variance_that_cannot_be_held_is_loud(setup):
    with pytest.raises(RangeError):
        evaluate(setup, lambda x: np.var(x * 1000), np.array([1e6, -1e6]), guard=True)


CALLS = [
    np.var,
    np.std,
    np.linalg.norm,
    lambda x: x.var(-1, keepdims=True),
    lambda x: x.std((0, 2), ddof=1),
    lambda x: np.var(x, 1, correction=2),
    lambda x: np.var(x[:0], 1),
    lambda x: np.std(x[0, 0, 0]),
    lambda x: np.cov(x[0]),
    lambda x: np.cov(x[0], rowvar=False, bias=True),
    lambda x: np.cov(x[0, 0]),
    lambda x: np.cov(x[0, 0], x[1, 1], ddof=0),
    lambda x: np.cov(x[0], np.arange(4)),
    lambda x: np.hypot(x, 3),
    lambda x: np.hypot(x[0, 0, 0], x[1, 1, 1]),
    lambda x: np.linalg.norm(x[:0], axis=0),
    lambda x: np.linalg.norm(x[:0], axis=1),
    lambda x: np.linalg.vector_norm(x, ord=1, keepdims=True),
    *(lambda x, p=p: np.linalg.norm(x, p, 1) for p in (0, 1, 2, 3, np.inf, -np.inf)),
    *(lambda x, p=p: np.linalg.norm(x, p, (2, 0), True) for p in ("fro", 1, -1, np.inf, -np.inf)),
]


@every_protocol
@pytest.mark.parametrize("dtype", [float, np.int64, np.int8])
def test_numpys_arguments(setup, dtype):
    x = encoded(np.random.default_rng(0).normal(size=(2, 3, 4)) * 9).astype(dtype)
    results = evaluate(setup, lambda x: [function(x) for function in CALLS], x)
    for function, result in zip(CALLS, results, strict=True):
        assert error(result, function(x.astype(float))) < 3e-5


def test_the_norm_method_takes_pytorchs_arguments():
    x = np.arange(6.0).reshape(2, 3)
    whole, rowwise = evaluate("emulated", lambda x: [x.norm(), x.norm(p=1, dim=1, keepdim=True)], x)
    assert error(whole, np.sqrt(55)) < 1e-5
    assert rowwise.tolist() == [[3], [12]]


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: np.var(x[:0]), ShapeError),
        (lambda x: np.std(x, 0, ddof=2), ShapeError),
        (lambda x: np.cov(x[None]), ShapeError),
        (lambda x: np.linalg.norm(x[None], 1), ShapeError),
        (lambda x: np.linalg.norm(x, 2), UnsupportedError),
        (lambda x: np.linalg.norm(x, "nuc"), UnsupportedError),
        (lambda x: np.linalg.norm(x[0], "fro"), UnsupportedError),
    ],
)
def test_refusals(function, kind):
    with pytest.raises(kind):
        evaluate("emulated", function, np.ones((2, 3)))


def test_nearest_is_the_same_everywhere():
    x = encoded(np.random.default_rng(0).normal(size=(3, 20)) * [[1e-4], [1], [1e3]])
    same_on_every_protocol(lambda x: [x.std(1), x.var(1), np.cov(x)[1], np.hypot(*x[1:])[:3]], x)


def test_a_spread_costs_one_truncation_for_each_value():
    rounds, sent = cost("replicated", lambda x: x.std(1), np.ones((64, 768)))
    assert rounds <= 24
    assert sent <= 64 * (18 * 768 + 4000)  # and a root for each row
