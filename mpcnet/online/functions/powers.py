"""Division, roots and the logarithm.

They write their argument as m · 2^e with m in [1, 2], by finding its leading bit. A
polynomial serves for m, and the function of 2^e is looked up by that bit. Zero has no leading bit,
so every look-up gives 0 for it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from mpcnet.errors import RangeError
from mpcnet.kernels.bilinear import MULTIPLY
from mpcnet.online.fixed import CAPACITY, Fixed, encode, sum_together
from mpcnet.online.functions.exact import combination
from mpcnet.online.functions.polynomials import (
    INNER,
    coefficients,
    enlarged,
    polynomial,
    scaled_polynomial,
)
from mpcnet.online.protocols import circuits
from mpcnet.online.protocols.base import Bits

LN2 = 0.6931471805599453

_OCTAVE_SLACK = 12  # a mantissa that is found by comparisons may lie 2⁻¹² above 2
_LARGEST_POWER = 61  # bits of the largest entry of a table of inverses
_INVERSE = (1 << 60) - (1 << 50)  # integers of an inverse: less than half of that entry
_ROUGH = CAPACITY - (CAPACITY >> 8)  # integers of a quotient, with room for a polynomial's error
_DIVIDEND_BITS = 30  # that a public dividend keeps

Table = tuple[Callable[[int], float], int]  # an entry for each exponent, and the entries' scale


class Normal(NamedTuple):
    """|x| = (1.5 + offset) · 2^e. For x = 0, the offset and the entries are 0."""

    offset: Fixed
    entries: list[Fixed]
    negative: Bits


def exponents(x: Fixed) -> range:
    """The exponents that x can have."""
    return range(-x.scale, max(x.bits, 2) - x.scale)


def normalize(x: Fixed, *tables: Table, signed: bool = False) -> Normal:
    """Find the exponent, and look it up in each table. Unless `signed`, x < 0 counts as 0."""
    engine, protocol = x.engine, x.engine.protocol
    places = list(exponents(x))
    planes = protocol.decompose(x.share, len(places) + 1)
    negative = planes[-1:]
    if signed:
        # Flipping a negative value's bits gives |x| - 1, so its m is in (1, 2]. For the smallest
        # that is 0, and the sign itself stands in for the leading bit.
        places.insert(0, places[0])
        leading, x = engine.together(
            lambda: circuits.highest(protocol, negative.above(planes[:-1] ^ negative)),
            lambda: x.negate_where(negative),
        )
    else:
        leading = circuits.highest(protocol, planes)[:-1]
    return Normal(*_by_exponent(x, places, leading, tables), negative)


def octaves(x: Fixed, *tables: Table) -> tuple[Fixed, list[Fixed]]:
    """`normalize` for a value that is at least 1, in one batch of comparisons."""
    places = list(range(max(x.bits - x.scale, 2)))
    below = x.below([1 << e for e in places[1:]], x.scale - _OCTAVE_SLACK)
    leading = circuits.intervals(x.engine.protocol, below)
    return _by_exponent(x, places, leading, tables)


def _by_exponent(
    x: Fixed, places: list[int], leading: Bits, tables: tuple[Table, ...]
) -> tuple[Fixed, list[Fixed]]:
    scale = x.scale + places[-1]
    factor, centre, *entries = Fixed.look_up(
        x.engine,
        leading,
        ([math.ldexp(1, -e) for e in places], places[-1]),
        ([1.5] * len(places), scale),
        *(([entry(e) for e in places], at) for entry, at in tables),
    )
    half = 1 << scale - 1
    bound = half + (half >> _OCTAVE_SLACK - 1)
    # A mantissa of 2 may be one unit more than `product` allows, until the centre is taken off.
    share = x.engine.protocol.bilinear(MULTIPLY, x[None].share, factor[None].share)
    mantissa = Fixed(x.engine, share, scale, 3 * half + bound)[0]
    offset = combination([(mantissa, 1), (centre, -1)], scale, bound)
    return offset.rescale(INNER), entries


def _root_of_power(e: int) -> float:
    return math.ldexp(math.sqrt(2) if e % 2 else 1, e // 2)


def sqrt(x: Fixed, scale: int) -> Fixed:
    """The square root, and 0 for x ≤ 0."""
    offset, (factor,), _ = normalize(x, (_root_of_power, scale))
    return scaled_polynomial(factor, offset, coefficients()["sqrt"], math.sqrt(2), scale)


def _inverse(x: Fixed, name: str, entry: Callable[[int], float], scale: int, signed: bool) -> Fixed:
    """A negative power of x.

    A table entry that is too large is capped, so its result fails a claim.
    """
    ceiling = math.ldexp(1, _LARGEST_POWER - scale)
    table = (lambda e: min(entry(e), ceiling)), scale
    offset, (factor,), negative = normalize(x, table, signed=signed)
    factor = factor.negate_where(negative) if signed else factor
    result = scaled_polynomial(factor, offset, coefficients()[name], 1, scale)
    return result if entry(exponents(x)[0]) <= ceiling else result.within(_INVERSE, 5)


def rsqrt(x: Fixed, scale: int) -> Fixed:
    """1 / sqrt(x), and 0 for x ≤ 0."""
    return _inverse(x, "rsqrt", lambda e: _root_of_power(-e), scale, signed=False)


def log_terms(rate: float = 1) -> tuple[Callable[[int], float], list[float]]:
    """rate · ln(x), as an entry for each exponent plus a polynomial in the offset."""
    constant, *terms = coefficients()["log"]
    return lambda e: (e * LN2 + constant) * rate, [0, *(term * rate for term in terms)]


def log_of_zero(x: Fixed, scale: int, rate: float) -> float:
    half = max(x.engine.precision, x.scale) + 1
    return -math.ldexp(round(math.ldexp(half * LN2 * rate, scale)), -scale)


def log(x: Fixed, scale: int, rate: float = 1) -> Fixed:
    """rate · ln(x), and for x ≤ 0 that of half a unit of the precision, or of a finer x."""
    entry, terms = log_terms(rate)
    floor = log_of_zero(x, scale, rate)
    offset, (whole,), _ = normalize(x, (lambda e: entry(e) - floor, scale))
    return (polynomial(offset, terms, scale) + whole).plus(floor)


def public_log(values: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    """The logarithm of positive numbers by the series of artanh, which every host rounds alike."""
    exponent = np.frexp(values * math.sqrt(0.5))[1]
    mantissa = np.ldexp(values, -exponent)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = np.zeros_like(ratio)
    for odd in range(23, 0, -2):
        series = series * ratio * ratio + 1 / odd
    return np.asarray(2 * ratio * series + exponent * LN2)


def reciprocal(x: Fixed, scale: int) -> Fixed:
    """1 / x, and 0 for x = 0."""
    return _inverse(x, "reciprocal", lambda e: math.ldexp(1, -e), scale, signed=True)


def _dividends(x: npt.NDArray[np.float64], y: Fixed, scale: int) -> list[Fixed]:
    """Public numbers of any sizes as a sum of parts, with the bits that show in x / y."""
    if np.isnan(x).any():
        raise RangeError("a public dividend is NaN")
    reach = math.ldexp(1, 64 - scale + exponents(y)[-1])  # enough to leave the range
    rest = x = np.clip(x, -reach, reach)
    finest = scale + y.scale + 2
    tolerance = np.maximum(np.ldexp(np.abs(x), -_DIVIDEND_BITS), math.ldexp(1, -finest))
    parts: list[Fixed] = []
    while not parts or (np.abs(rest) > tolerance).any():
        at = min(61 - math.frexp(np.abs(rest).max(initial=0))[1], finest)
        part = np.ldexp(np.trunc(np.ldexp(rest, at)), -at)
        spare = int(np.bitwise_or.reduce(encode(part, at)[0], axis=None))
        parts.append(Fixed.public(y.engine, part, at - max((spare & -spare).bit_length() - 1, 0)))
        rest = rest - part
    return parts


def divide(
    x: Fixed | npt.NDArray[np.float64],
    y: Fixed,
    scale: int | None = None,
    largest: int | None = None,
) -> Fixed:
    """x / y, by default at the engine's precision, and 0 for y = 0.

    x is first multiplied by 2^-e, which gives up to twice the quotient, so half of the capacity
    holds. `largest` is a bound on the quotient's size that the caller has proved.
    """
    engine = y.engine
    scale = engine.precision if scale is None else scale
    parts = [x] if isinstance(x, Fixed) else _dividends(x, y, scale)
    table = (lambda e: math.ldexp(1, -e)), exponents(y)[-1]
    offset, (factor,), negative = normalize(y, table, signed=True)
    bound = None if largest is None else (2 * largest << scale) + 8

    def shifted() -> Fixed:
        signed = factor.negate_where(negative)
        tasks = (partial(part.wide_product, signed, scale, bound=bound) for part in parts)
        return sum_together(engine, tasks).within(_ROUGH, 4)

    rest = partial(polynomial, offset, coefficients()["reciprocal"], INNER)
    quotient = enlarged(engine, shifted, rest, 1.001)
    return quotient if largest is None else quotient.assume((largest << scale) + 8)
