"""Sorting lines of distinct values in a random order, by a fixed number of open comparisons.

With the first values of each line in order, a *block* of further ones is inserted. Each finds its
*gap* by binary search, and then all pairs that share a gap are compared in one batch. The number of
those pairs is random, so the batch is padded to a size that is almost never exceeded. All sizes
thus follow from the shape, and a plan is exact.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from mpcnet.online.fixed import Integers
from mpcnet.online.protocols.tradeoffs import ROUND

# Whether each value of the first places is below that of the second. Places count through lines.
Less = Callable[[Integers, Integers], npt.NDArray[np.bool_]]

_STEP = 4 * ROUND // 320  # the comparisons that cost as much as the rounds of a batch
_TAIL = 28  # about the natural logarithm of the odds against too many pairs


class Block(NamedTuple):
    """Values `start` to `stop - 1` of each line. `start` is one less than a power of two."""

    start: int
    stop: int
    pairs: int  # the size of the padded batch


def block(lines: int, start: int, stop: int) -> Block:
    """The batch has room for the mean number of pairs, a normal tail, and one very full gap.

    The number of values in a gap is nearly geometric. All arithmetic is on integers, so that every
    party gets the same size.
    """
    new, each = stop - start, max(start, 1)
    gaps = lines * (start + 1)
    mean = gaps * new**2 // each**2
    squares = gaps * new**2 * (each**2 + 6 * new * each + 6 * new**2) // each**4
    fullest = (_TAIL + gaps.bit_length()) * (new + each) // each
    enough = mean + math.isqrt(2 * _TAIL * squares) + math.comb(fullest, 2)
    return Block(start, stop, min(enough, lines * math.comb(new, 2)))


@lru_cache(1024)
def _cheapest(lines: int, count: int) -> tuple[int, tuple[Block, ...]]:
    if not count:
        return 0, ()
    options = []
    for steps in range(count.bit_length()):
        last = block(lines, (1 << steps) - 1, count)
        cost, earlier = _cheapest(lines, last.start)
        cost += steps * (lines * (count - last.start) + _STEP) + last.pairs + _STEP
        options.append((cost, (*earlier, last)))
    return min(options)


def blocks(lines: int, count: int) -> tuple[Block, ...]:
    """The blocks that sort these lines at the least cost in rounds and bytes."""
    return _cheapest(lines, count)[1]


def batches(lines: int, count: int) -> Iterator[int]:
    """The size of each batch of comparisons that `sort` asks for, unless pairs are too many."""
    for start, stop, pairs in blocks(lines, count):
        yield from [lines * (stop - start)] * start.bit_length()
        yield from [pairs] * (pairs > 0)


def sort(lines: int, count: int, less: Less) -> Integers:
    """The places of each line's values in ascending order: a permutation, whatever `less` says."""
    places = np.arange(lines * count).reshape(lines, count)
    line = np.arange(lines)[:, None]
    ordered = places[:, :0]
    for start, stop, pairs in blocks(lines, count):
        new = places[:, start:stop]
        gaps = np.zeros_like(new)
        for bit in reversed(range(start.bit_length())):
            middle = ordered[line, gaps + ((1 << bit) - 1)]
            gaps += less(middle.ravel(), new.ravel()).reshape(new.shape) * (1 << bit)
        ranks = _ranks(new.ravel(), (gaps + line * (start + 1)).ravel(), pairs, less)
        # An old value comes after all the new ones in the gap before it.
        old = np.broadcast_to(np.arange(start) * count + count - 1, ordered.shape)
        keys = np.concatenate([gaps * count + ranks.reshape(new.shape), old], 1)
        ordered = np.concatenate([new, ordered], 1)[line, keys.argsort(1, kind="stable")]
    return ordered


def _ranks(places: Integers, gaps: Integers, pairs: int, less: Less) -> Integers:
    """For each value, how many in its gap are below it."""
    members = gaps.argsort(kind="stable")
    sizes, turn = np.bincount(gaps), np.arange(len(gaps))
    later = np.repeat(sizes.cumsum(), sizes) - turn - 1  # the members of its gap that follow each
    first = np.repeat(turn, later)
    second = first + 1 + np.arange(len(first)) - np.repeat(later.cumsum() - later, later)
    ranks = np.zeros_like(gaps)
    for start in range(0, max(len(first), pairs), max(pairs, 1)):
        one, other = members[first[start : start + pairs]], members[second[start : start + pairs]]
        below = less(*(np.pad(places[x], (0, pairs - len(x))) for x in (one, other)))
        ranks += np.bincount(np.where(below[: len(one)], other, one), minlength=len(gaps))
    return ranks
