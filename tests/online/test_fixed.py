"""Fixed-point arithmetic against exact fractions, and that every bound holds."""

from fractions import Fraction

import numpy as np
import pytest
from support.runs import cost, encoded, error, evaluate, every_protocol, run_program

import mpcnet
from mpcnet.kernels.bilinear import MATMUL
from mpcnet.online.fixed import CAPACITY, Fixed


def on_integers(setup, function, *arrays, **options):
    """`function` of integer arrays, each with its own largest magnitude as its bound."""

    def program(party):
        inputs = [Fixed.input(party.engine, 0, x.shape, x, 0, int(np.abs(x).max())) for x in arrays]
        return function(*inputs).reveal([0], "test")  # which raises if the bound is not true

    return run_program(setup, program, **options).results[0].astype(object)


def integers(bits, size=200, seed=0):
    rng = np.random.default_rng(seed)
    top = (1 << bits) - 1
    return np.r_[top, -top, 0, 1, -1, rng.integers(-top, top, size) >> rng.integers(0, bits, size)]


@every_protocol
@pytest.mark.parametrize("bits", [1, 20, 41, 49, 55, 62])
@pytest.mark.parametrize("factor", [0.0, 0.5, -0.1, 1 / 3, 0.999999, 1e-6, 3e-13, 1e-30])
def test_a_public_factor_keeps_its_precision_for_any_bound(setup, bits, factor):
    x = integers(bits)
    exact = x.astype(object) * Fraction(factor)
    result = on_integers(setup, lambda x: x.times(factor), x)
    assert (abs(result - exact) <= 10 + abs(exact) / 2**18).all()


@every_protocol
def test_public_factors_of_mixed_sizes_each_keep_their_precision(setup):
    x = integers(41)
    factors = np.resize([1e-7, -1234.5678, 0, 1e6 + 0.3, 0.3], len(x))
    exact = x.astype(object) * [Fraction(factor) for factor in factors]
    result = on_integers(setup, lambda x: x.times(factors), x)
    assert (abs(result - exact) <= 10 + abs(exact) / 2**18).all()


@every_protocol
@pytest.mark.parametrize("shift", [1, 2, 20, 61, 70])
def test_nearest_rounding_is_exact_and_takes_ties_up(setup, shift):
    half = 1 << min(shift, 60) - 1
    x = np.r_[integers(62), half, -half, half - 1, -half - 1, 3 * half, -3 * half]
    result = on_integers(setup, lambda x: x.rescale(-shift), x, rounding="nearest")
    assert (result == (x.astype(object) + (1 << shift - 1)) >> shift).all()


@every_protocol
def test_a_wide_product_is_right_where_a_plain_one_would_wrap(setup):
    x, y = integers(50, 95).reshape(4, 25), integers(45, 95, 1).reshape(25, 4)
    result = on_integers(setup, lambda x, y: x.wide_product(y, -42, MATMUL), x, y)
    assert (abs(result - (x.astype(object) @ y.astype(object) >> 42)) <= 8).all()


@every_protocol
def test_sums_stay_right_far_beyond_the_range_of_inputs(setup):
    x = encoded(np.random.default_rng(0).uniform(9e5, 1e6, 50_000))
    total, above, mean = evaluate(setup, lambda x: (x.sum(), x.sum() > 4e10, x.sum() / len(x)), x)
    assert (total, above) == (pytest.approx(x.sum(), rel=1e-12), True)
    assert error(mean, x.mean()) < 4e-6
    assert evaluate(setup, np.mean, x) == pytest.approx(x.mean(), abs=2e-6)


@every_protocol
def test_integers_are_exact_up_to_the_capacity(setup):
    x = np.array([CAPACITY // 3, -(2**53) - 1, 7])
    product, order = evaluate(setup, lambda x, y: (x * y, x > y), x, np.array([3, 5, -7]))
    assert (product.tolist(), order.tolist()) == ([CAPACITY, -5 * 2**53 - 5, -49], [1, 0, 1])


def test_a_tighter_bound_makes_a_comparison_cheaper():
    small, large = (np.zeros(6400, dtype) for dtype in (np.int8, np.int64))
    assert cost("replicated", lambda x: x < 0, small)[0] == 2
    assert cost("replicated", lambda x: x < 0, large)[0] == 4


@pytest.mark.parametrize("operand", [np.nan, [1, np.nan]])
@pytest.mark.parametrize("function", [np.add, np.multiply, np.less, np.divide])
def test_a_public_nan_is_refused(function, operand):
    with pytest.raises(mpcnet.RangeError, match="NaN"):
        evaluate("replicated", lambda x: function(x, operand), np.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["replicated", "additive2"])
def test_ten_million_products_have_no_outlier(setup):
    rng = np.random.default_rng(0)
    for _ in range(10):
        x, y = rng.uniform(-1000, 1000, (2, 1_000_000))
        assert np.abs(evaluate(setup, np.multiply, x, y) - x * y).max() < 1e-3
