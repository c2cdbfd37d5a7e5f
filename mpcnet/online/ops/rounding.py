"""Signs, limits, rounding and whole division. All are exact, on the values as they are held."""

import operator
from typing import Any

import numpy as np

from mpcnet.errors import RangeError, UnsupportedError
from mpcnet.online.dispatch import implements
from mpcnet.online.fixed import CAPACITY, Fixed
from mpcnet.online.functions import exact
from mpcnet.online.functions.domains import warn_where
from mpcnet.online.ops.operands import (
    Operand,
    at_scale,
    dtype_of,
    engine_of,
    is_finer,
    public,
    result_scale,
    scale_of,
    unify,
)
from mpcnet.online.tensor import BOOL, FLOAT, INT, Tensor


def _like(x: Tensor, whole: Fixed) -> Tensor:
    return Tensor(whole.rescale(scale_of(x.engine, x.dtype)), x.dtype)


def _held(x: Tensor) -> Fixed:
    """The values at a scale that one truncation can remove. Only values below 16 can be finer."""
    return x.precise.rescale(min(x.precise.scale, 58))


@implements(np.sign)
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1, exactly, for any x."""
    return _like(x, x.fixed if x.dtype == BOOL else exact.sign(x.precise))


@implements(np.clip)
def clip(
    a: Operand,
    a_min: Operand | None = None,
    a_max: Operand | None = None,
    *,
    min: Operand | None = None,
    max: Operand | None = None,
) -> Tensor:
    """minimum(maximum(a, a_min), a_max), exactly. A limit is public, secret or None."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise UnsupportedError("clip got the same limit under two names")
    low, high = limits(a, min if a_min is None else a_min, max if a_max is None else a_max)
    if low is None or high is None or isinstance(low, Tensor) or isinstance(high, Tensor):
        result: Any = a
        for choose, limit in ((np.maximum, low), (np.minimum, high)):
            result = result if limit is None else choose(result, limit)
        return Tensor(result.precise, result.dtype)
    return _between(a, np.minimum(public(low), public(high)), public(high))


def limits(a: Operand, low: Operand | None, high: Operand | None) -> tuple[Any, Any]:
    """`clip`'s limits, without a public infinity that no secret float can pass."""
    if dtype_of(a) == FLOAT and isinstance(a, Tensor):
        ends = (low, -np.inf), (high, np.inf)
        low, high = (None if isinstance(x, float) and x == end else x for x, end in ends)
    return low, high


def _between(a: Operand, low: Operand, high: Operand) -> Tensor:
    """Clip to public limits. They are in order, so both comparisons run at once."""
    (x, least, most), dtype = unify(a, low, high)
    up, down = x.engine.together(least.gap(x).relu, x.gap(most).relu)
    terms = (x, 1), (up, 1), (down, -1)
    return Tensor(exact.combination(terms, x.scale, max(least.bound, most.bound)), dtype)


@implements(np.floor)
def floor(x: Tensor) -> Tensor:
    """The largest whole number that is not above x, exactly, for any x."""
    return _like(x, exact.floor(x.precise) if x.dtype == FLOAT else x.fixed)


@implements(np.ceil)
def ceil(x: Tensor) -> Tensor:
    """The smallest whole number that is not below x, exactly, for any x."""
    return _like(x, -exact.floor(-x.precise) if x.dtype == FLOAT else x.fixed)


@implements(np.trunc, np.fix)
def trunc(x: Tensor) -> Tensor:
    """x without its fraction, exactly, for any x."""
    return _like(x, exact.trunc(_held(x)) if x.dtype == FLOAT else x.fixed)


@implements(np.rint)
def rint(x: Tensor) -> Tensor:
    """The nearest whole number as a float, and the even one of two, exactly, for any x."""
    whole = exact.rint(_held(x)) if x.dtype == FLOAT else x.fixed
    return Tensor(whole.rescale(x.engine.precision))


@implements(np.round, np.around)
def round_(a: Tensor, decimals: int = 0) -> Tensor:
    """The nearest multiple of 10^-decimals, and the even one of two, for any a.

    The choice is exact. With `decimals` above 0, the multiple is then held to the last place.
    """
    x, decimals = a.fixed, operator.index(decimals)
    power = 10 ** min(abs(decimals), 20)
    if decimals < 0:
        step = power << x.scale
        if step >= 2 * x.bound:
            return _like(a, x.times(0))
        pairs, rest = exact.divmod_public(x, public(2 * power), x.scale)
        terms = (pairs, 2 * step), (exact.half_even(rest, step), step)
        result = exact.combination(terms, x.scale, x.bound + step // 2).within(CAPACITY)
        return _like(a, result)
    if power >= 1 << x.scale:  # it would move by less than half of the last place
        return Tensor(a.precise, a.dtype)
    if decimals == 0:
        return _like(a, exact.rint(_held(a)))
    even, rest = x.split(x.scale + 1)
    # The second rounding is exact too, so that equal multiples are held as equal values.
    fraction = exact.rint(exact.rint(rest.times(power)).times(2**x.scale / power, 8))
    return _like(a, even + fraction.shifted(-x.scale))


@implements(np.divmod)
def divmod_(x: Operand, y: Operand) -> tuple[Tensor, Tensor]:
    """`floor_divide` and `remainder` at the cost of one."""
    whole, rest = _divide(x, y)
    return _typed(whole, x, y), _typed(rest, x, y)


@implements(np.floor_divide)
def floor_divide(x: Operand, y: Operand) -> Tensor:
    """floor(x / y), exactly, for divisors of either sign.

    A secret divisor costs a comparison for each bit of x, and where it is 0 the result is 0. A
    public divisor of 0 is an error.
    """
    return _typed(_divide(x, y)[0], x, y)


@implements(np.remainder)
def remainder(x: Operand, y: Operand) -> Tensor:
    """x - y · floor(x / y), which has y's sign. Exact, or within two units for a public float y.

    Divisors are as for `floor_divide`.
    """
    return _typed(_divide(x, y)[1], x, y)


def _typed(result: Fixed, x: Operand, y: Operand) -> Tensor:
    dtype = FLOAT if dtype_of(x, y) == FLOAT else INT
    return Tensor(result.rescale(max(result.scale, scale_of(result.engine, dtype))), dtype)


def _divide(x: Operand, y: Operand) -> tuple[Fixed, Fixed]:
    """The quotient and the remainder, with as many extra bits as the divisor has room for."""
    engine = engine_of(x, y)
    if not isinstance(y, Tensor) and not public(y).all():
        raise RangeError("a public divisor is zero")
    scale = scale_of(engine, dtype_of(x, y))
    if is_finer(x) or is_finer(y):
        finest = max(z.precise.scale for z in (x, y) if isinstance(z, Tensor))
        scale = result_scale((x, y), lambda _, size: 4 * size, finest)
    if not isinstance(y, Tensor):
        assert isinstance(x, Tensor)
        return exact.divmod_public(x.precise, public(y), scale)
    warn_where(lambda values: values == 0, "division by zero", y.precise)
    scale = max(scale, y.precise.scale)
    if isinstance(x, Tensor) and is_finer(x):
        dividend = x.precise
    else:
        room = result_scale((x, y), lambda size, _: size, scale)
        dividend = at_scale(engine, x, min(room, scale), y.precise.bound)
    return exact.divmod_secret(dividend, y.precise.rescale(scale))
