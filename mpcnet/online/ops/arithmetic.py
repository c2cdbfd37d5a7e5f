"""Elementwise arithmetic.

Errors are in units of the last place, 2^-precision, times the result's size where that is above 1.
"""

import numpy as np

from mpcnet.errors import RangeError, UnsupportedError
from mpcnet.online.dispatch import implements
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers
from mpcnet.online.functions.domains import warn_where
from mpcnet.online.ops import masks
from mpcnet.online.ops.operands import (
    Operand,
    dtype_of,
    product_of,
    product_scale,
    public,
    result_scale,
    unify,
)
from mpcnet.online.tensor import BOOL, INT, Tensor


@implements(np.add)
@masks.in_sum
def add(x: Operand, y: Operand) -> Tensor:
    """Exact. A public operand is first rounded to the last place."""
    (left, right), dtype = unify(x, y, growth=2)
    if dtype == BOOL:  # NumPy's sum of two booleans is their OR
        return Tensor((left + right - left.product(right)).assume(1), BOOL)
    return Tensor(left + right, dtype)


@implements(np.subtract)
@masks.in_sum
def subtract(x: Operand, y: Operand) -> Tensor:
    """Exact. A public operand is first rounded to the last place."""
    (left, right), dtype = unify(x, y, growth=2)
    if dtype == BOOL:
        raise UnsupportedError("booleans cannot be subtracted: use ^, or astype(int)")
    return Tensor(left - right, dtype)


@implements(np.negative)
def negative(x: Tensor) -> Tensor:
    if x.dtype == BOOL:
        raise UnsupportedError("booleans cannot be negated: use ~, or astype(int)")
    return Tensor(-x.precise, x.dtype)


@implements(np.multiply)
@masks.in_product
def multiply(x: Operand, y: Operand) -> Tensor:
    """Exact with an integer, and else within a unit. A public factor of any size is kept to 4e-6.

    A product beyond the capacity is a failed bound.
    """
    if not isinstance(x, Tensor):
        x, y = y, x
    assert isinstance(x, Tensor)
    dtype, scale = dtype_of(x, y), product_scale(x, y)
    if isinstance(y, Tensor):
        return Tensor(product_of(x.precise, y.precise, scale), dtype)
    return Tensor(x.precise.times(public(y), scale), dtype)


@implements(np.square)
def square(x: Tensor) -> Tensor:
    return Tensor(multiply(x, x).precise, INT if x.dtype == BOOL else x.dtype)


def quotient_of(x: Operand, y: Tensor) -> Fixed:
    dividend = x.precise if isinstance(x, Tensor) else public(x).astype(np.float64)
    scale = result_scale((x, y), lambda a, _: a * (2 << y.precise.scale))
    return powers.divide(dividend, y.precise, scale)


@implements(np.divide)
@masks.in_quotient
def divide(x: Operand, y: Operand) -> Tensor:
    """x / y within 4e-7 and 8 units, for operands of any size and sign.

    Where a secret y is 0 the result is 0, and a quotient beyond half of the capacity may be a
    failed bound. A public y is a factor, as in `multiply`, and must not be 0.
    """
    if isinstance(y, Tensor):
        warn_where(lambda values: values == 0, "division by zero", y.precise)
        return Tensor(quotient_of(x, y))
    assert isinstance(x, Tensor)
    divisor = public(y).astype(np.float64)
    if not (np.abs(divisor) > 1e-300).all():
        raise RangeError("a public divisor is zero or NaN")
    return Tensor(x.precise.times(1 / divisor, product_scale(x, 1 / divisor)))


@implements(np.reciprocal)
def reciprocal(x: Tensor) -> Tensor:
    """1 / x as a float, within 2e-6 and 2 units, for any x. It is 0 for x = 0."""
    warn_where(lambda values: values == 0, "division by zero", x.precise)
    return Tensor(powers.reciprocal(x.precise, x.engine.precision))
