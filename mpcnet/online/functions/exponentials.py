"""Exponentials, and the parts of a softmax.

An argument is a multiple of 4, whose power is looked up, plus a rest within ±2 for a series or
a polynomial. One batch of comparisons finds the multiple. Below the lowest, the power is exactly 0.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from mpcnet.online.fixed import CAPACITY, Fixed, encode
from mpcnet.online.functions import powers, series
from mpcnet.online.functions.exact import size_of
from mpcnet.online.functions.polynomials import INNER, enlarged, polynomial, scaled_smooth
from mpcnet.online.functions.series import SLACK, coefficients
from mpcnet.online.protocols import circuits
from mpcnet.online.protocols.base import WORD, Bits

_WEIGHT = 30  # the scale of a softmax's terms, so that a million small ones still add up
_LONG = 1024  # from this bound on, comparisons that read only low bits are worth a selection
_SHORT = 1 - 4e-7  # more than a reciprocal can be too large by, so that no probability passes 1
_NEAR = series.Span(least=-3, growth=2, whole=3, features=28)  # e^x within ±2.07
_TERMS = series.Span(least=-32, growth=12, whole=1, features=21)  # and from -22.1 to 0

Table = tuple[Sequence[float], int]  # an entry for each centre, and the entries' scale

# name: the base's fourth power, and its logarithm to base 2
_BASES = {"exp": (54.598150033144236, 1 / powers.LN2), "exp2": (16.0, 1.0)}


def _power(name: str, centre: int) -> float:
    """The base to the power `centre`, computed only by products, which every host rounds alike."""
    size = math.prod([_BASES[name][0]] * (abs(centre) // 4), start=1.0)
    return size if centre >= 0 else 1 / size


def _centres(name: str, scale: int, high: float) -> list[int]:
    """The multiples of 4 from the first whose power is nonzero at this scale, up to `high`."""
    candidates = range(-64, math.ceil(high) + 2, 4)
    return [centre for centre in candidates if math.ldexp(_power(name, centre), scale) > 0.5]


def _near(rest: Fixed, name: str) -> Fixed:
    """The power of a value within ±2."""
    rest = rest.assume((2 << rest.scale) + (1 << rest.scale - SLACK))
    if found := series.power(rest, _BASES[name][1], _NEAR, INNER):
        return found.assume(8 << INNER)
    return polynomial(rest.shifted(-1), coefficients()[name], INNER)


def _segments(
    x: Fixed, centres: list[int], ends: Sequence[float], table: Table
) -> tuple[Fixed, Fixed, Bits]:
    """x less its centre, that centre's entry, and a row for each end: where x is below it.

    The first two are 0 below the first end, and from the second on, if there is one.
    """
    engine = x.engine
    below = x.below([ends[0], *(centre - 2 for centre in centres[1:]), *ends[1:]], x.scale - SLACK)
    rows = below[:-1] ^ below[1:]
    if len(ends) == 1:
        rows, below = rows.above(engine.protocol.invert(below[-1:])), below[:1]
    else:
        below = below[:1].above(below[-1:])
    (centre, entry), kept = engine.together(
        lambda: Fixed.look_up(engine, rows, (centres, x.scale), table),
        lambda: x.select(_inside(x, below)),
    )
    return kept.gap(centre), entry, below


def _inside(x: Fixed, below: Bits) -> Bits:
    return x.engine.protocol.invert(below) if len(below.parts[0]) == 1 else below[:1] ^ below[1:]


def _short_segments(
    x: Fixed, centres: list[int], ends: Sequence[float], table: Table
) -> tuple[Fixed, Fixed, Bits]:
    """`_segments` for an x with many bits. Only the comparisons with the ends read them all.

    Beyond the ends the others give any rows, and what was looked up by those is dropped.
    """
    engine, protocol = x.engine, x.engine.protocol
    knots = encode([2 - centre for centre in centres[1:]], x.scale)[0].view(np.uint64)
    width = (4 * len(centres) << x.scale).bit_length() + 1
    (points, _), (entries, bound) = encode(centres, x.scale), encode(*table)

    def look_up() -> Fixed:
        below = protocol.sign(x.share, width, 0 if engine.nearest else x.scale - SLACK, knots)
        rows = circuits.intervals(protocol, below)
        matrix = np.stack([points, entries]).view(np.uint64)
        return Fixed(engine, protocol.b2a(rows, matrix), x.scale, WORD)

    below, found = engine.together(partial(x.below, ends, x.scale - SLACK), look_up)
    inside = _inside(x, below)
    rest, entry = engine.together(
        partial(x.gap(found[0]).select, inside), partial(found[1].select, inside)
    )
    return rest, entry.like(entry.share, table[1], bound), below


def exp(x: Fixed, name: str = "exp") -> Fixed:
    """e^x or 2^x at the engine's precision. An argument whose power is too large is refused."""
    engine, scale, rate = x.engine, x.engine.precision, _BASES[name][1]
    step, size = 2.0**-SLACK, float(size_of(x))
    end = math.floor((62 - scale) / rate / step - 2) * step
    centres = [c for c in _centres(name, scale, end) if math.ldexp(_power(name, c), scale) < 2**62]
    end = min(end, centres[-1] + 2)
    centres = [centre for centre in centres if abs(centre) - 2 <= max(size, 2)]
    ends = (centres[0] - 2, end) if size >= end else (centres[0] - 2,)
    table = [_power(name, centre) for centre in centres], scale
    rest, factor, below = (_short_segments if size > _LONG else _segments)(x, centres, ends, table)
    if size >= end:
        complaint = f"a power is beyond {2 ** (end * rate):.2g}: {engine.monitor.advice(False)}"
        engine.monitor.forbid(engine.protocol.invert(below[1:]), complaint)
    bound = CAPACITY - (CAPACITY >> 6)
    return enlarged(engine, lambda: factor, partial(_near, rest, name), 8, bound)


def power(x: Fixed, high: int, scale: int) -> Fixed:
    """e^x for x up to `high`, at any scale. It is never negative, and errs by a part of itself."""
    finer = 58 - math.ceil(high / powers.LN2)
    centres = _centres("exp", scale, high)
    table = [_power("exp", centre) for centre in centres], finer
    segments = _short_segments if size_of(x) > _LONG else _segments
    rest, factor, _ = segments(x, centres, [centres[0] - 2], table)
    bound = 2 << math.ceil(high / powers.LN2) + scale
    return factor.wide_product(_near(rest, "exp"), scale, bound=bound)


def weights(x: Fixed, count: int) -> Fixed:
    """e^x for x ≤ 0, with enough bits that a sum of `count` of them is right at the scale of x.

    e^0 is 1 within 3e-7.
    """
    centres = _centres("exp", min(x.scale + count.bit_length() - 1, _WEIGHT), 0)
    if found := series.power_from(x, centres[0] - 2, 1 / powers.LN2, _TERMS, _WEIGHT):
        return found.assume((1 << _WEIGHT) + (1 << _WEIGHT - 20))
    table = [_power("exp", centre) for centre in centres], _WEIGHT
    rest, factor, _ = _segments(x, centres, [centres[0] - 2], table)
    return factor.product(_near(rest, "exp"), _WEIGHT, bound=1 << _WEIGHT)


def shares(terms: Fixed, total: Fixed, scale: int | None = None) -> Fixed:
    """`weights` over their sum, which is at least 1, by default at the engine's precision."""
    scale = scale or terms.engine.precision
    offset, (factor,) = powers.octaves(total, (lambda e: math.ldexp(1, -e), _WEIGHT))
    inverse = scaled_smooth(factor, offset, "reciprocal", 1, _WEIGHT, factor=_SHORT)
    return terms.product(inverse, scale, bound=1 << scale)


def log_total(total: Fixed) -> Fixed:
    """The logarithm of a sum of `weights`, at the engine's precision."""
    offset, (whole,) = powers.octaves(total, (powers.log_entry, INNER))
    return (powers.log_rest(offset, INNER) + whole).rescale(total.engine.precision)
