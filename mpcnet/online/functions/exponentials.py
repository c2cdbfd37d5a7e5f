"""Exponentials, and the parts of a softmax.

An argument is a multiple of 4, whose power is looked up, plus a rest within ±2 for a polynomial.
One batch of comparisons finds the multiple. Below the lowest, the power is exactly 0.
"""

import math
from collections.abc import Sequence

from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers
from mpcnet.online.functions.exact import combination
from mpcnet.online.functions.polynomials import (
    INNER,
    SLACK,
    coefficients,
    polynomial,
    scaled_polynomial,
)
from mpcnet.online.protocols.base import Bits

_WEIGHT = 30  # the scale of a softmax's terms, so that a million small ones still add up
_SHORT = 1 - 4e-7  # more than a reciprocal can be too large by, so that no probability passes 1

# name: the base's fourth power, and its logarithm to base 2
_BASES = {"exp": (54.598150033144236, 1 / powers.LN2), "exp2": (16.0, 1.0)}


def _power(name: str, centre: int) -> float:
    """Computed by products alone, which every host rounds alike."""
    size = math.prod([_BASES[name][0]] * (abs(centre) // 4), start=1.0)
    return size if centre >= 0 else 1 / size


def _centres(name: str, scale: int, high: float) -> list[int]:
    """From the first whose power shows at this scale, to the last that is needed below `high`."""
    candidates = range(-64, math.ceil(high) + 2, 4)
    return [centre for centre in candidates if math.ldexp(_power(name, centre), scale) > 0.5]


def _parts(
    x: Fixed,
    name: str,
    centres: list[int],
    rows: Bits,
    inside: Bits,
    *tables: tuple[Sequence[float], int],
    scale: int,
) -> list[Fixed]:
    """The power of the rest at `scale`, and each table's entry for the row that is set."""
    (centre, *entries), kept = x.engine.together(
        lambda: Fixed.look_up(x.engine, rows, (centres, x.scale), *tables),
        lambda: x.select(inside),
    )
    top = (2 << x.scale) + (1 << x.scale - SLACK)
    rest = combination([(kept, 1), (centre, -1)], x.scale, top)
    return [polynomial(rest.shifted(-1), coefficients()[name], scale), *entries]


def exp(x: Fixed, name: str = "exp") -> Fixed:
    """e^x or 2^x at the engine's precision. A result beyond the range is a failed bound."""
    engine, scale = x.engine, x.engine.precision
    end = math.ceil((61 - 2 * scale) / _BASES[name][1] * 2**SLACK) / 2**SLACK
    centres = _centres(name, scale, end)
    below = x.below([*(centre - 2 for centre in centres), end], x.scale - SLACK)
    rest, factor, excess = _parts(
        x,
        name,
        [*centres, 0],
        (below[:-1] ^ below[1:]).above(engine.protocol.invert(below[-1:])),
        below[:1] ^ below[-1:],
        ([*(_power(name, centre) for centre in centres), 0], scale),
        ([*(0 for _ in centres), 2 * engine.limit], scale),
        scale=scale,
    )
    result = factor.product(rest, top=9 << 58).rescale(scale)  # at most 7% beyond the range
    return combination([(result, 1), (excess, 1)], scale, excess.top).within(engine.top)


def weights(x: Fixed, count: int) -> Fixed:
    """e^x for x ≤ 0, so fine that a sum of `count` of them is right at the scale of x.

    e^0 is exactly 1.
    """
    engine = x.engine
    centres = _centres("exp", min(x.scale + count.bit_length() - 1, _WEIGHT), 0)
    below = x.below([centre - 2 for centre in centres], x.scale - SLACK)
    rest, factor = _parts(
        x,
        "exp",
        centres,
        (below[:-1] ^ below[1:]).above(engine.protocol.invert(below[-1:])),
        engine.protocol.invert(below[:1]),
        ([_power("exp", centre) for centre in centres], _WEIGHT),
        scale=INNER,
    )
    return factor.product(rest, _WEIGHT, top=1 << _WEIGHT)


def shares(terms: Fixed, total: Fixed, scale: int | None = None) -> Fixed:
    """`weights` over their sum, which is at least 1, by default at the engine's precision."""
    scale = scale or terms.engine.precision
    offset, (factor,) = powers.octaves(total, (lambda e: math.ldexp(1, -e), _WEIGHT))
    series = [_SHORT * term for term in coefficients()["reciprocal"]]
    inverse = scaled_polynomial(factor, offset, series, 1, _WEIGHT)
    return terms.product(inverse, scale, top=1 << scale)


def log_total(total: Fixed) -> Fixed:
    """The logarithm of a sum of `weights`, at the engine's precision."""
    entry, series = powers.log_terms()
    offset, (whole,) = powers.octaves(total, (entry, INNER))
    return (polynomial(offset, series, INNER) + whole).rescale(total.engine.precision)
