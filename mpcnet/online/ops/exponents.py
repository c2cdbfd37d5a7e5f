"""Roots, powers, exponentials and logarithms.

Errors are in units of the last place, 2^-precision, times the result's size where that is above 1.
Under `emulated`, an argument outside a function's domain gives a RuntimeWarning.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpcnet.errors import RangeError
from mpcnet.online.dispatch import implements
from mpcnet.online.fixed import CAPACITY, Fixed
from mpcnet.online.functions import exponentials, powers
from mpcnet.online.functions.domains import warn_where
from mpcnet.online.functions.exact import combination
from mpcnet.online.functions.polynomials import INNER, piecewise
from mpcnet.online.ops.arithmetic import add, reciprocal
from mpcnet.online.ops.operands import (
    Operand,
    bound_of,
    dtype_of,
    engine_of,
    is_finer,
    public,
    real,
    result_scale,
    unify,
)
from mpcnet.online.tensor import FLOAT, INT, Tensor

LN10 = 2.302585092994046
SQUARINGS = 64  # beyond this exponent, a float's power is more accurate by its logarithm
_LOG = 27  # the scale of a base's logarithm
_EXPONENT = 24  # and of its product with the exponent
_REACH = 2.0**37  # of that product
_LARGEST_LOG = 44  # of a base at the precision
_STEEP = 256  # beyond this exponent, the logarithm of a base near 1 needs more bits
_NEAR = 2.0**-6  # how near
_SERIES = 52  # the finest scale at which such a base is read


def root_scale(x: Tensor) -> int:
    return result_scale([x], lambda size: 4 * math.sqrt(size), x.precise.scale)


@implements(np.sqrt)
def sqrt(x: Tensor) -> Tensor:
    """The square root within 3 units, for any x ≥ 0. It is 0 for x ≤ 0."""
    warn_where(lambda values: values < 0, "a negative value in sqrt", x.precise)
    return Tensor(powers.sqrt(x.precise, root_scale(x)))


@implements("rsqrt")
def rsqrt(x: Tensor) -> Tensor:
    """1 / sqrt(x) within 3 units, for any x > 0. It is 0 for x ≤ 0."""
    warn_where(lambda values: values <= 0, "zero or a negative value in rsqrt", x.precise)
    return Tensor(powers.rsqrt(x.precise, x.engine.precision))


def _log(x: Fixed, name: str, rate: float = 1) -> Tensor:
    warn_where(lambda values: values <= 0, f"a value outside the domain of {name}", x)
    return Tensor(powers.log(x, x.engine.precision, rate))


@implements(np.log)
def log(x: Tensor) -> Tensor:
    """The natural logarithm within 3 units, for any x > 0. For x ≤ 0 it is that of half a unit."""
    return _log(x.precise, "log")


@implements(np.log2)
def log2(x: Tensor) -> Tensor:
    """As `log`, to base 2."""
    return _log(x.precise, "log2", 1 / powers.LN2)


@implements(np.log10)
def log10(x: Tensor) -> Tensor:
    """As `log`, to base 10."""
    return _log(x.precise, "log10", 1 / LN10)


@implements(np.log1p)
def log1p(x: Tensor) -> Tensor:
    """As `log` of 1 + x."""
    return _log(add(x, 1).precise, "log1p")


@implements(np.exp)
def exp(x: Tensor) -> Tensor:
    """e^x within 1e-5 and 12 units, for any x. Never negative, and exactly 0 far to the left.

    A result near the capacity or beyond it is refused.
    """
    return Tensor(exponentials.exp(real(x)))


@implements(np.exp2)
def exp2(x: Tensor) -> Tensor:
    """As `exp`, to base 2."""
    return Tensor(exponentials.exp(real(x), "exp2"))


@implements(np.expm1)
def expm1(x: Tensor) -> Tensor:
    """`exp` less 1, with twice its error. For |x| below 0.01 it is within 2 units."""
    return Tensor(exponentials.exp(real(x)).plus(-1))


@implements(np.logaddexp)
def logaddexp(x: Operand, y: Operand) -> Tensor:
    """log(e^x + e^y) within 5e-6 and 2 units, for any x and y, a public -inf included."""
    scale = engine_of(x, y).precision
    first, second = (z.rescale(scale) for z in unify(x, y)[0])
    total = second + piecewise(first - second, "softplus")
    return Tensor(total.assume(max(first.bound, second.bound) + (1 << scale)))


@implements(np.power)
def power(x: Operand, y: Operand) -> Tensor:
    """x^y, where either or both are secret. A result beyond the capacity is a failed bound.

    Integers to integer powers are exact. A public negative exponent makes the result a float. A
    secret one counts as 0, and one above 63 is a failed bound.

    A float to a public whole power up to 64 is within |y| times 2e-6 and 3 units. Other powers are
    within 1e-4 + 1e-7·|y|, at most 5e-4, and 16 units.

    A negative x to a fractional power gives |x|^y, and 0 to a
    negative power gives 0.
    """
    whole = dtype_of(x, y) != FLOAT
    base: Any = x if isinstance(x, Tensor) else public(x)
    if isinstance(y, Tensor):
        if not whole:
            return _by_logarithm(base, y)
        warn_where(lambda values: values < 0, "a negative power of an integer", y.fixed)
        count = y.fixed.relu().within(63)
        return _by_squaring(base.astype(INT), Tensor(count, INT), count.bits)
    exponent = public(y).astype(np.float64)
    if not (np.abs(exponent) < 2.0**53).all():
        raise RangeError("a public exponent is NaN, or beyond ±2⁵³")
    if exponent.shape == () and abs(exponent) == 0.5:
        return sqrt(base) if exponent > 0 else rsqrt(base)
    inverse, largest = exponent < 0, int(np.abs(exponent).max(initial=0))
    whole = whole and not inverse.any()
    if not whole and (largest > SQUARINGS or (exponent % 1).any()):
        return _by_logarithm(base, exponent)
    if inverse.any():
        divisor: Any = np.where(inverse, base, 1)
        base = np.where(inverse, reciprocal(divisor), np.where(inverse, 1, base))
    base = base.astype(INT if whole else FLOAT)
    return _by_squaring(base, np.abs(exponent).astype(INT), largest.bit_length())


def _or_one(needed: Any, base: Any) -> Any:
    """The base where it is needed, and else 1. A 1 that is never chosen adds no bound."""
    if isinstance(needed, Tensor) or not needed.all():
        return np.where(needed, base, 1)
    return np.broadcast_to(base, np.broadcast_shapes(base.shape, needed.shape)).copy()


def _by_squaring(base: Any, count: Any, steps: int) -> Tensor:
    """Square and multiply.

    A square that an element does not need is skipped, so it cannot overflow.
    """

    def times(total: Any, odd: Any, base: Any) -> Any:
        if not isinstance(odd, Tensor) and not odd.any():
            return total
        factor = _or_one(odd, base)
        return factor if total is None else total * factor

    engine, total = engine_of(base, count), None
    shape = np.broadcast_shapes(base.shape, count.shape)
    for _ in range(steps - 1):
        count, odd = np.divmod(count, 2)
        total, base = engine.together(
            partial(times, total, odd == 1, base), partial(np.square, _or_one(count > 0, base))
        )
    total = times(total, count > 0, base)
    result: Tensor = base * np.zeros(shape, INT) + 1 if total is None else total
    return result


def _limited(y: Any, rates: Any) -> Any:
    """An exponent whose products with logarithms of these sizes fit, and give the same powers."""
    if bound_of(y) * np.max(rates, initial=0) <= _REACH:
        return y
    most = math.ldexp(CAPACITY - 1023, -y.engine.precision) if isinstance(y, Tensor) else np.inf
    limits = np.minimum(_REACH / np.maximum(rates, 1e-100), most)
    return np.clip(y, -limits, limits)


def _log_of(x: Fixed, zero: Fixed) -> Fixed:
    """The logarithm of a base that is not negative, and 0 where it is `zero`."""
    least = round(math.ldexp(powers.log_of_zero(x, _LOG, 1), _LOG))
    logs = powers.log(x, _LOG)
    return combination([(logs, 1), (zero, -least)], _LOG, logs.bound)


def _steep_exponent(x: Fixed, zero: Fixed, y: Callable[[], Fixed]) -> Fixed:
    """y · log(x) for a y that may be large. Near 1 it takes a series, whose error is relative."""
    engine = x.engine

    def near() -> tuple[Fixed, Fixed]:
        fine = x.rescale(min(x.scale, _SERIES))
        below, whole = engine.together(partial(fine.below, (1 - _NEAR, 1 + _NEAR)), y)
        gap = fine.gap(Fixed.public(engine, 1, fine.scale))
        inside = below[:1] ^ below[1:]
        d, chosen = engine.together(
            partial(gap.select, inside),
            lambda: whole.product(Fixed.from_bits(engine, inside)[0]),
        )
        d = d.assume(int(math.ldexp(_NEAR, d.scale)))
        first, rest = engine.together(
            partial(chosen.wide_product, d, _EXPONENT),
            lambda: d.wide_product(d.times(1 / 3, INNER).plus(-0.5), INNER).plus(1),
        )
        return first.wide_product(rest, _EXPONENT), whole.gap(chosen).assume(whole.bound)

    logs, (series, others) = engine.together(partial(_log_of, x, zero), near)
    far = logs.wide_product(others, _EXPONENT)
    return combination([(far, 1), (series, 1)], _EXPONENT, max(far.bound, series.bound))  # one is 0


def _by_logarithm(x: Any, y: Any) -> Tensor:
    """e^(y · log|x|), with the sign that a whole y gives, and with the cases of x = 0."""
    engine, seen = engine_of(x, y), [z.precise if isinstance(z, Tensor) else z for z in (x, y)]
    if not isinstance(x, Tensor) and not np.isfinite(x).all():
        raise RangeError("a public base is NaN or infinite")
    warn_where(lambda a, b: (a < 0) & (b % 1 != 0), "a fractional power of a negative value", *seen)
    warn_where(lambda a, b: (a == 0) & (b < 0), "division by zero", *seen)
    x = x if isinstance(x, Tensor) else x.astype(np.float64)
    zero, size = engine.together(lambda: x == 0, lambda: abs(x))

    def limited() -> Fixed:
        """A finer base may be so near 1 that no exponent is too large to matter."""
        z = y if is_finer(x) else _limited(y, _LARGEST_LOG)
        return z.precise if isinstance(z, Tensor) else Fixed.public(engine, z, _EXPONENT)

    def magnitude() -> Tensor:
        if not isinstance(x, Tensor):
            rates = powers.public_log(size + zero)
            exponent = _limited(y, np.abs(rates)).precise.times(rates, _EXPONENT)
            return Tensor(exponentials.exp(exponent))
        if bound_of(y) > _STEEP and x.dtype == FLOAT:
            return Tensor(exponentials.exp(_steep_exponent(size.precise, zero.fixed, limited)))
        if not isinstance(y, Tensor):
            logs = _log_of(size.precise, zero.fixed)
            return Tensor(exponentials.exp(logs.times(_limited(y, _LARGEST_LOG), _EXPONENT)))
        logs, factor = engine.together(partial(_log_of, size.precise, zero.fixed), limited)
        return Tensor(exponentials.exp(logs.wide_product(factor, _EXPONENT)))

    def sign() -> Any:
        if not isinstance(x, Tensor) and (x > 0).all():
            return 1
        odd = y % 2 == 1
        side = np.where((x < 0) & odd, -1, 1) if isinstance(odd, Tensor) or odd.any() else 1
        return np.where(zero & (y != 0), 0, side)

    absolute, side = engine.together(magnitude, sign)
    result: Tensor = absolute * side
    return result
