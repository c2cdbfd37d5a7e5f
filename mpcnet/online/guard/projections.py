"""Freivalds' random projections, which shorten the rows and the columns of a product.

If Z = XY then RZSᵀ = (RX)(YSᵀ), for public random R and S. If not, Z - XY has an element that is
far from 0. A row of R with weights from N values cancels it with probability at most 1/N, and so
does a row of S. Weights are small, and a long axis is taken in blocks, so that no sum wraps.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from mpcnet.kernels.bilinear import Shape
from mpcnet.kernels.jit import Words
from mpcnet.kernels.projection import project
from mpcnet.online.guard.digits import LATE_GROWTH, digit_count
from mpcnet.online.protocols.base import CAPACITY

# For a count of rows of weights: the least reach with (2·reach + 1)^count above 2³².
REACHES = {2: 32768, 3: 813, 4: 128, 6: 20, 8: 8, 14: 2, 21: 1}

# Rough costs, in nanoseconds, by which the cheapest projections are chosen.
_MULTIPLY_ADD, _CUT, _TEST = 0.4, 50, 800


class Projection(NamedTuple):
    """Reduces each `block` of an axis of `size` elements to `sums` sums, with weights in ±reach.

    A block of 1 leaves the axis as it is.
    """

    size: int
    block: int = 1
    sums: int = 1
    reach: int = 1

    @property
    def growth(self) -> int:
        return self.block * self.reach

    @property
    def length(self) -> int:
        return -(-self.size // self.block) * self.sums

    def apply(self, part: Words, axis: int, weights: Words) -> Words:
        return part if self.block == 1 else project(part, axis, weights)


class Projections(NamedTuple):
    """The projections of a product's rows and columns.

    Each side's projection of the result is `early` or `late`. A late one would make the result
    wrap, so it is applied after the result has been truncated.
    """

    sides: tuple[Projection, Projection]
    early: tuple[int, ...]
    late: tuple[int, ...]

    def growth(self, sides: tuple[int, ...] = (0, 1)) -> int:
        return math.prod(self.sides[side].growth for side in sides)

    def of_result(self, early: bool, part: Words, weights: Sequence[Words]) -> Words:
        for side in self.early if early else self.late:
            part = self.sides[side].apply(part, 1 + side, weights[side])
        return part


def _timed(sides: tuple[Projection, Projection], bound: int) -> Projections:
    """Make the result's projections early if they fit, first the one that shrinks it more."""
    early, late = [], []
    for side in sorted((0, 1), key=lambda side: sides[side].length / sides[side].size):
        if bound * sides[side].growth <= CAPACITY:
            bound *= sides[side].growth
            early.append(side)
        else:
            late.append(side)
    return Projections(sides, tuple(early), tuple(late))


def _choices(size: int, bound: int) -> list[Projection]:
    every = (
        Projection(size, min(size, CAPACITY // max(bound * reach, 1)), count, reach)
        for count, reach in REACHES.items()
    )
    return [Projection(size), *(x for x in every if x.block > x.sums)]


@lru_cache(4096)
def cheapest(
    shapes: tuple[Shape, ...], terms: int, bounds: tuple[int, int, int], most: int
) -> Projections:
    """The cheapest projections for these shapes and bounds whose growth is at most `most`."""
    (_, rows, *left), (_, columns, *right), (_, _, _, *positions) = shapes
    depths, each = (math.prod(left), math.prod(right)), math.prod(positions)

    def fitted(first: Projection, second: Projection) -> Projections | None:
        while True:
            both = _timed((first, second), bounds[2])
            if both.growth() <= most and both.growth(both.late) <= LATE_GROWTH:
                return both
            if first.block >= second.block:
                first = first._replace(block=-(-first.block // 2))
            else:
                second = second._replace(block=-(-second.block // 2))
            if any(1 < x.sums >= x.block for x in (first, second)):
                return None

    def cost(both: Projections) -> float:
        sides = both.sides
        counts = [
            digit_count(bound * x.growth, terms) for bound, x in zip(bounds, sides, strict=False)
        ]
        outputs = sides[0].length * sides[1].length * each
        total = outputs * (_TEST + 2 * math.prod(counts) * terms * _MULTIPLY_ADD)
        for x, depth, count in zip(sides, depths, counts, strict=True):
            projecting = (x.block > 1) * x.sums * x.size * _MULTIPLY_ADD
            total += depth * (x.length * (count - 1) * _CUT + projecting)
        cut = (x.size if at in both.late else x.length for at, x in enumerate(sides))
        return total + 2 * each * math.prod(cut) * _CUT

    pairs = product(_choices(rows, bounds[0]), _choices(columns, bounds[1]))
    return min(filter(None, (fitted(*pair) for pair in pairs)), key=cost)
