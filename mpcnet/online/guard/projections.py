"""Freivalds' random projections, which shorten the rows and the columns of a product.

If Z = XY then RZSᵀ = (RX)(YSᵀ), for public random R and S. If not, Z - XY has an element that is
far from 0. A row of R with weights from N values cancels it with probability at most 1/N, and so
does a row of S. Weights are small, and a long axis is taken in blocks, so that no sum wraps.
"""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL, Shape
from mpcnet.kernels.jit import Words
from mpcnet.online.guard.digits import LATE_GROWTH
from mpcnet.online.protocols.base import CAPACITY, Protocol

# For a count of rows of weights: the least reach with (2·reach + 1)^count above 2³².
REACHES = {2: 32768, 3: 813, 4: 128, 6: 20, 8: 8, 14: 2, 21: 1}

# Rough costs, in nanoseconds, by which the cheapest projections are chosen.
_MULTIPLY_ADD, _DIGITS, _TEST = 0.5, 80, 800


class Projection(NamedTuple):
    """Each `block` of an axis of `size` elements becomes `count` sums, with weights within ±reach.

    A block of 1 leaves the axis as it is.
    """

    size: int
    block: int = 1
    count: int = 1
    reach: int = 1

    @property
    def growth(self) -> int:
        return self.block * self.reach

    @property
    def length(self) -> int:
        return -(-self.size // self.block) * self.count

    def apply(self, protocol: Protocol, part: Words, axis: int, weights: Words) -> Words:
        """Project a part along an axis. The weights may be stacked as the part is."""
        if self.block == 1:
            return part
        lines = part.swapaxes(axis, -2)
        if weights.ndim > 2:
            weights = weights.reshape(len(weights), *[1] * (part.ndim - 3), *weights.shape[1:])
        sums = [
            protocol.apply(
                MATMUL, weights[..., : self.size - start], lines[..., start : start + self.block, :]
            )
            for start in range(0, self.size, self.block)
        ]
        return (sums[0] if len(sums) == 1 else np.concatenate(sums, -2)).swapaxes(axis, -2)


class Projections(NamedTuple):
    """Of the rows and of the columns. The result's own are `early` or `late`, by side.

    A late one would make the result wrap, and waits until that has been cut.
    """

    sides: tuple[Projection, Projection]
    early: tuple[int, ...]
    late: tuple[int, ...]

    def growth(self, sides: tuple[int, ...] = (0, 1)) -> int:
        return math.prod(self.sides[side].growth for side in sides)


def _timed(sides: tuple[Projection, Projection], top: int) -> Projections:
    """As many of the result's projections as fit are early, the one that shortens more first."""
    early, late = [], []
    for side in sorted((0, 1), key=lambda side: sides[side].length / sides[side].size):
        if top * sides[side].growth <= CAPACITY:
            top *= sides[side].growth
            early.append(side)
        else:
            late.append(side)
    return Projections(sides, tuple(early), tuple(late))


def _choices(size: int, top: int) -> list[Projection]:
    every = (
        Projection(size, min(size, CAPACITY // max(top * reach, 1)), count, reach)
        for count, reach in REACHES.items()
    )
    return [Projection(size), *(x for x in every if x.block > x.count)]


@lru_cache(4096)
def cheapest(
    shapes: tuple[Shape, ...], terms: int, tops: tuple[int, int, int], most: int
) -> Projections:
    """For operands and a result of these shapes and bounds, with a growth of at `most` so much."""
    (_, rows, *left), (_, columns, *right), (_, _, _, *positions) = shapes
    depths, each = (math.prod(left), math.prod(right)), math.prod(positions)

    def fitted(first: Projection, second: Projection) -> Projections | None:
        while True:
            both = _timed((first, second), tops[2])
            if both.growth() <= most and both.growth(both.late) <= LATE_GROWTH:
                return both
            if first.block >= second.block:
                first = first._replace(block=-(-first.block // 2))
            else:
                second = second._replace(block=-(-second.block // 2))
            if any(1 < x.count >= x.block for x in (first, second)):
                return None

    def cost(both: Projections) -> float:
        outputs = both.sides[0].length * both.sides[1].length * each
        total = outputs * (_TEST + 9 * terms * _MULTIPLY_ADD)
        for x, depth in zip(both.sides, depths, strict=True):
            total += depth * (x.length * _DIGITS + (x.block > 1) * x.count * x.size * _MULTIPLY_ADD)
        cut = (x.size if at in both.late else x.length for at, x in enumerate(both.sides))
        return total + each * math.prod(cut) * _DIGITS

    pairs = product(_choices(rows, tops[0]), _choices(columns, tops[1]))
    return min(filter(None, (fitted(*pair) for pair in pairs)), key=cost)
