"""Secret numbers as a mantissa and an exponent, so that a long product keeps its digits.

In fixed point, two small factors can round to 0 before they meet a large one.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers

_SCALE = 29  # of a mantissa, whose size is 0 or from 1 to 2
_BOUND = (2 << _SCALE) + (1 << _SCALE - 4)  # with room for what rounding adds


def _pair(mantissa: Fixed, exponent: Fixed) -> Fixed:
    """Their integers along a new last axis, so that both are indexed alike."""
    return mantissa.shifted(_SCALE).linear(lambda *both: np.stack(both, -1), exponent)


def _parts(pair: Fixed, largest: int) -> tuple[Fixed, Fixed]:
    return pair[..., 0].assume(_BOUND).shifted(-_SCALE), pair[..., 1].assume(largest)


def product(x: Fixed, combine: Callable[[Fixed, Callable[[Fixed, Fixed], Fixed]], Fixed]) -> Fixed:
    """`combine(factors, times)` multiplies along the first axis, and leaves a last one alone.

    Only the results must be in range, and not the products on the way.
    """
    engine, largest = x.engine, 64 * x.shape[0]
    tables = (lambda e: e, 0), (lambda e: 1.5, _SCALE)
    offset, (exponent, middle), negative = powers.normalize(x, *tables, signed=True)
    mantissa = (offset.rescale(_SCALE) + middle).negate_where(negative)

    def times(left: Fixed, right: Fixed) -> Fixed:
        (a, first), (b, second) = _parts(left, largest), _parts(right, largest)
        whole: Any = a.product(b, _SCALE - 1)
        below, ones = whole.below((-2, 2)), Fixed.public(engine, np.ones(whole.shape, int), 0)
        small = whole.shifted(whole.scale).stack(ones).select(below[:1] ^ below[1:])
        halved = whole.shifted(-1) + small[0].shifted(-_SCALE)
        pair = _pair(halved.assume(_BOUND), first + second + ones - small[1].assume(1))
        return pair.assume(max(_BOUND, largest))

    mantissa, exponent = _parts(combine(_pair(mantissa, exponent), times), largest)
    places = range(-engine.precision - 1, 61 - engine.precision)
    entries = [0, *(math.ldexp(2, e) for e in places), 0]
    beyond = [0] * (len(places) + 1) + [1]
    edges = [*places, places.stop]
    power, too_large = exponent.by_interval(edges, (entries, engine.precision), (beyond, 0))
    value, excess = engine.together(
        lambda: mantissa.shifted(-1).wide_product(power, engine.precision),
        lambda: too_large.product(mantissa),
    )
    excess.within(0)
    result: Fixed = value
    return result
