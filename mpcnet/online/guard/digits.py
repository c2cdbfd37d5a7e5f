"""Comparing a product of any size with its claimed result, in 64-bit words.

Let D be operation(x, y) - z·2^shift over the integers. It is either a rounding error, or close to a
multiple of 2^modulus other than 0. The operands are cut into digits so short that no sum of their
products wraps. The leading digits then give D / 2^e to within a known error, for exponents e that
are one digit apart. The first such *level* fits a word whatever D is. If it is small, the next one
fits too, and so on down to a level that tells the two cases apart.
"""

from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from mpcnet.kernels.jit import Words
from mpcnet.online.guard.intervals import Interval
from mpcnet.online.protocols.base import CAPACITY, WORD

LATE_GROWTH = 1 << 30  # the most that weights may enlarge z by, after it has been rounded

_LEADING = 2  # bits by which an operand's leading digit may be longer than the others


class Level(NamedTuple):
    """The digits' products from 2^exponent on, less z / 2^cut, must add up to within the interval.

    With no `cut`, z is too small to show at this level.
    """

    exponent: int
    cut: int | None
    interval: Interval


class Digits(NamedTuple):
    """The bit at which each digit of x and of y starts. Bits below the first are dropped.

    Each level has a row of `factors`, with one for each pair of digits. No element of the product
    of two digits is beyond ±`bound`.
    """

    left: range
    right: range
    levels: tuple[Level, ...]
    factors: Words
    bound: int


def _ceiling(value: int, exponent: int) -> int:
    return -(-value >> exponent)


def _width(terms: int) -> int:
    return (57 - terms.bit_length()) // 2


def digit_count(bound: int, terms: int) -> int:
    """The number of digits of an operand within ±bound, if none of its bits are dropped."""
    return max(-(-(bound.bit_length() - _LEADING) // _width(terms)), 1)


@lru_cache(4096)
def digits(
    bounds: tuple[int, int, int], terms: int, growth: int, shift: int, noise: int, modulus: int
) -> Digits:
    """How to test a product whose elements are sums of so many `terms`.

    `bounds` bound x, y and z, and z is yet to be multiplied by weights that add up to `growth` in
    size. If the product is right, D is within ±`noise`.
    """
    x_bound, y_bound, z_bound = bounds
    wrong = (1 << modulus) - noise  # the least size of D for a wrong product
    width = _width(terms)

    def starts(bound: int, other: int) -> range:
        unfelt = (wrong // (32 * max(other * terms, 1))).bit_length() - 1
        first = max(min(unfelt, bound.bit_length() - 1), 0)
        return range(first, first + width * digit_count(bound >> first, terms), width)

    def sizes(cuts: range, bound: int) -> list[tuple[int, int]]:
        """The start and the bound of each digit."""
        return [(at, _ceiling(bound, at) if at == cuts[-1] else 1 << width) for at in cuts]

    left, right = starts(x_bound, y_bound), starts(y_bound, x_bound)
    pairs = [
        (i + j, a * b * terms) for i, a in sizes(left, x_bound) for j, b in sizes(right, y_bound)
    ]
    lost = [(1 << cuts.start) - 1 for cuts in (left, right)]
    dropped = terms * (lost[0] * y_bound + lost[1] * x_bound + lost[0] * lost[1])

    def candidate(place: int, known: int) -> tuple[Level, int] | None:
        """The level, and the bound on D once it has passed. None if it might wrap."""
        exponent = left.start + right.start + place * width
        error = _ceiling(
            dropped + sum(bound << at for at, bound in pairs if at < exponent), exponent
        )
        cut = exponent - shift
        error += growth * (cut > 0)
        bound, most = (_ceiling(size, exponent) + error for size in (known, noise))
        # The last level needs only to stay below `wrong`, and may be as coarse as that allows.
        spare = ((wrong - 1) >> exponent) - most - error
        slack = min(spare if spare >= 0 else most, CAPACITY - most)
        if bound >= WORD or slack < 0:
            return None
        shown = cut if cut < max(z_bound.bit_length(), 1) else None
        level = Level(exponent, shown, Interval(-most, most, slack, bound))
        return level, most + slack + error << exponent

    known = x_bound * y_bound * terms + (z_bound * growth << shift)
    levels, lowest = [], -((left.start + right.start) // width)
    while known >= wrong:
        place = next(at for at in count(lowest) if candidate(at, known))
        options = [x for at in (place + 1, place) if (x := candidate(at, known))]
        level, proved = next((x for x in options if x[1] < wrong), options[-1])
        if proved >= known:
            raise AssertionError("no level narrows the bound on this product's error")
        levels.append(level)
        known = proved
    factors = [[(1 << at >> level.exponent) % (1 << 64) for at, _ in pairs] for level in levels]
    largest = max(bound for _, bound in pairs)
    return Digits(left, right, tuple(levels), np.array(factors, np.uint64), largest)
