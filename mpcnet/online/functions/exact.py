"""Exact rounding and whole division.

Steps along the way may wrap modulo 2⁶⁴. Each result has a proved bound, so its own value is right.
"""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import numpy.typing as npt

from mpcnet.errors import RangeError
from mpcnet.kernels.jit import Words
from mpcnet.online.fixed import CAPACITY, EDGE, Fixed
from mpcnet.online.products import saves_a_round
from mpcnet.online.protocols import circuits

_LIMB = 24  # bits of a dividend's limb
_FRACTION = 35  # and of the fraction that it is multiplied by
_DIVISOR = 1 << 60
_LONGEST_CUT = 60  # bits that one `split` takes off
_ROOM = 54  # bits of a dividend that a fraction of that length multiplies to within 0.01


def combination(terms: Iterable[tuple[Fixed, Any]], scale: int, bound: int) -> Fixed:
    """The sum of each value's integers times Python integers, which the caller has bounded."""
    values, factors = zip(*terms, strict=True)
    words = [np.array(np.asarray(factor, object) % (1 << 64), np.uint64) for factor in factors]

    def total(*parts: Words) -> Any:
        return reduce(np.add, map(np.multiply, parts, words))

    engine = values[0].engine
    return Fixed(engine, engine.protocol.linear(total, *(x.share for x in values)), scale, bound)


def units(x: Fixed) -> Fixed:
    """The integers that encode x, at scale 0."""
    return x.shifted(x.scale)


def limbs(x: Fixed, width: int) -> list[Fixed]:
    """Parts of at most `width` bits each, at ever coarser scales. Their sum is exact."""
    parts = []
    while x.bits > width:
        x, low = x.split(width)
        parts.append(low)
    return [*parts, x]


def size_of(x: Fixed) -> Fraction:
    """The public bound on the values of x."""
    return x.bound * Fraction(2) ** -x.scale


def count_below(x: Fixed, thresholds: Sequence[int]) -> Fixed:
    """How many of these integers are above x's."""
    ones = np.ones((1, len(thresholds)), np.uint64)
    count = x.engine.protocol.b2a(units(x).below(thresholds), ones)
    return Fixed(x.engine, count, 0, len(thresholds))[0]


def sign(x: Fixed) -> Fixed:
    """-1, 0 or 1, at scale 0."""
    return (-count_below(x, [0, 1])).plus(1).assume(1)


def floor(x: Fixed) -> Fixed:
    """The largest integer that is not above x, at scale 0."""
    if (more := x.scale - _LONGEST_CUT) > 0:
        return floor(floor(x.shifted(more)).shifted(-more))
    whole, rest = x.split(x.scale)
    return (whole - count_below(rest, [0])).assume(whole.bound)


def _floored(x: Fixed, scale: int) -> Fixed:
    """x rounded down, if it is finer than this scale."""
    return floor(x.shifted(scale)).shifted(-scale) if x.scale > scale else x


def difference(x: Fixed, y: Fixed) -> Fixed:
    """Integers with the sign of x - y, where y has no room for the finer scale of x."""
    shift = x.scale - y.scale
    if shift >= x.bits:  # x is below a unit of y
        side, rest, shift = sign(y), x, x.bits
    else:
        high, rest = x.split(shift)
        side = sign(y.gap(high))
    return combination([(rest, 1), (side, -1 << shift)], 0, (2 << shift) - 1)


def trunc(x: Fixed) -> Fixed:
    """The integer part of x, at scale 0."""
    engine, protocol = x.engine, x.engine.protocol
    whole, rest = x.split(x.scale)
    negative, below = engine.together(x.negative, lambda: units(rest).below([0, 1]))
    # The whole part is one too far from zero where the rest has the opposite sign of x.
    sides = protocol.invert(negative).above(negative)
    opposite = circuits.both(protocol, sides, below[:1].above(protocol.invert(below[1:])))
    (step,) = Fixed.look_up(engine, opposite, ([-1, 1], 0))
    return (whole + step).assume(whole.bound)


def half_even(rest: Fixed, step: int) -> Fixed:
    """The multiple of an even `step` of units nearest to a value within two steps of zero."""
    half = step // 2
    return (-count_below(rest, [1 - 3 * half, -half, half + 1, 3 * half])).plus(2).assume(2)


def rint(x: Fixed) -> Fixed:
    """The nearest integer, and the even one of two, at scale 0."""
    even, rest = x.split(x.scale + 1)
    return (even + half_even(rest, 1 << x.scale)).assume((x.bound >> x.scale) + 1)


def quotient(x: Fixed, divisor: Any, multiplier: Any = 1) -> Fixed:
    """x's integers · multiplier / divisor, for positive Python integers, within 1.01."""
    ratio = Fraction(multiplier, divisor) if type(divisor) is type(multiplier) is int else 1
    if ratio < 1 and _LIMB < x.bits <= _ROOM and saves_a_round(x, x, _LONGEST_CUT):
        factor = Fixed.public(x.engine, round(ratio * 2**_LONGEST_CUT), 0).shifted(-_LONGEST_CUT)
        return units(x).wide_product(factor, 0, bound=x.bound * multiplier // divisor + 2)
    parts = limbs(x, _LIMB)
    weights = [multiplier << x.scale - part.scale for part in parts]
    fractions = [(weight % divisor << _FRACTION) // divisor for weight in weights]
    reach = sum(part.bound for part in parts) << _FRACTION
    small = combination(zip(parts, fractions, strict=True), _FRACTION, reach).rescale(0)
    wholes = zip(parts, [weight // divisor for weight in weights], strict=True)
    return combination([*wholes, (small, 1)], 0, _largest(x.bound * multiplier // divisor) + 2)


def _largest(integers: Any) -> int:
    return int(np.max(np.asarray(integers, object), initial=0))


def divmod_public(x: Fixed, divisor: npt.NDArray[Any], scale: int) -> tuple[Fixed, Fixed]:
    """Python's divmod by public numbers other than zero. Only the remainder is ever rounded.

    The bits of x beyond `scale` are dropped in the direction that keeps the quotient.
    """
    engine, signs = x.engine, np.where(divisor < 0, -1, 1)
    if not np.isfinite(divisor).all():
        raise RangeError("a public divisor is NaN or infinite")
    x = _floored(x.times(signs), scale)
    # In x's units the divisor is exactly size / finer.
    ratio = np.frompyfunc(lambda d: (abs(Fraction(d)) * 2**x.scale).as_integer_ratio(), 1, 2)
    size, finer = ratio(divisor.astype(object))
    largest = _largest(size)
    if largest > _DIVISOR:
        raise RangeError(f"a public divisor is beyond ±{_DIVISOR / 2**x.scale:.3g}")
    x = x.within(CAPACITY - _largest(CAPACITY - CAPACITY * size // finer))
    rough = quotient(x, size, finer)
    rest = combination([(x, finer), (rough, -size)], 0, largest + (largest >> 6) + 1)
    edges = np.multiply.outer([-1, 0, 1], np.broadcast_to(np.array(size, np.int64), rest.shape))
    below = rest.gap(Fixed.public(engine, edges, 0)).negative()
    excess = Fixed.from_bits(engine, below)[0].sum((0,)).plus(-1)
    whole = combination([(rough, 1), (excess, -1)], 0, min(rough.bound - 1, CAPACITY))
    rest = combination([(rest, 1), (excess, size)], x.scale, max(largest - 1, 0))
    factor = signs if _largest(finer) <= 1 else signs * np.array(1 / finer, np.float64)
    return whole, rest.times(factor, scale)


def divmod_secret(x: Fixed, y: Fixed) -> tuple[Fixed, Fixed]:
    """Python's divmod by long division, with the remainder at y's scale. Both are 0 where y is.

    The further bits of a finer y are zeros of x. Only they can take the quotient out of range.
    """
    engine, protocol, zeros = x.engine, x.engine.protocol, y.scale - x.scale
    side = sign(y)
    x, size, present = engine.together(*(lambda z=z: units(z).product(side) for z in (x, y, side)))
    x = _floored(x.shifted(min(zeros, 0)), 0)
    size = combination([(size, 1), ((-present).plus(1), 1)], 0, max(y.bound, 1))
    digits = Fixed.from_bits(engine, protocol.decompose(x.share, max(x.bits, 1) + 1))
    whole = -digits[-1]
    rest = digits[-1].product(size.plus(-1).assume(size.bound))
    for place in reversed(range(min(-zeros, 0), digits.shape[0] - 1)):
        digit = [(digits[place], 1)] if place >= 0 else []
        over = combination([(rest, 2), *digit, (size, -1)], 0, size.bound)
        short = Fixed.from_bits(engine, over.negative())[0]
        rest = combination([(over, 1), (short.product(size), 1)], 0, size.bound)
        bound = x.bound if place >= 0 else 2 * whole.bound + 1
        whole = combination([(whole, 2), ((-short).plus(1), 1)], 0, bound).within(CAPACITY, EDGE)
    return whole, rest.product(side).shifted(-y.scale)
