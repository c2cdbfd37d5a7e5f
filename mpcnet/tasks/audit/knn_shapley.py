"""Which training rows drove predictions: KNN-Shapley (Jia et al., 2019).

A set of rows is worth the part of its K nearest that have the predicted class. With the N rows in
order of distance, m = 1 for those that have it, and m = 0 after the last, row i's Shapley value is
the sum over j ≥ i of (m[j] - m[j + 1]) / max(K, j). That is linear in m, so only the sort costs.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from mpcnet.online import Tensor
from mpcnet.online.fixed import CAPACITY, Fixed
from mpcnet.online.functions import order, squares
from mpcnet.online.protocols.base import Bits
from mpcnet.online.tensor import INT

SCALE = 52  # of the values, which lie near 1 / N and differ by 1 / N²


def keys(points: Tensor, labels: Tensor, queries: Tensor, classes: Tensor) -> Fixed:
    """For each point and query, four times their distance, plus 1 if the classes are the same.

    A distance is right to 2⁻¹⁸ of its size and a unit of the precision, however large it is.
    """
    terms = squares.distances(points.fixed, queries.fixed)
    distance = squares.root(terms, points.engine.precision).within(CAPACITY >> 3)
    same: Tensor = labels[:, None] == classes
    return distance.shifted(distance.scale).times(4) + same.fixed


def steps(count: int) -> int:
    """How often `values` calls `tick` for so many rows."""
    depth = max(count - 1, 0).bit_length()
    return depth * (depth + 1)


def values(blocks: Iterable[Fixed], neighbours: int, among: int, tick: Callable[[], None]) -> Fixed:
    """Each row's value, summed over the queries and divided by `among`, from blocks of `keys`.

    The order of rows at the same distance owes nothing to their labels.
    """
    first, *rest = blocks
    line = first.linear(lambda *parts: np.concatenate(parts), *rest)
    count, swaps = line.shape[0], list[Bits]()
    for layer in order.batcher(count):
        gap = line[layer[1]].gap(line[layer[0]])
        swaps.append(gap.below((-1,)))  # equal distances leave a gap of -1 to 1
        line = _swapped(line, layer, gap.select(swaps[-1]))
        tick()
    same: Tensor = Tensor(line, INT) % 2
    divisors = among * np.maximum(np.arange(1, count + 1), neighbours)
    weights = (((1 << SCALE) + divisors // 2) // divisors).view(np.uint64)[:, None]

    def recursion(part: np.ndarray) -> np.ndarray:
        drops = -np.diff(part, axis=0, append=np.uint64(0))
        return np.cumsum((drops * weights)[::-1], 0)[::-1]

    # The weights fall, so no value is further from 0 than the first.
    line = same.fixed.rearrange(recursion)
    line = Fixed(line.engine, line.share, SCALE, int(weights[0, 0]))
    for layer in order.batcher(count, backward=True):
        gap = line[layer[1]].gap(line[layer[0]])
        line = _swapped(line, layer, gap.select(swaps.pop()))
        tick()
    return line.sum((1,))


def total(some: Fixed) -> Fixed:
    """The sum of some rows' values. That of all the weights, and so this, is below 1 + ln N."""
    added = some.rearrange(np.sum)
    return Fixed(added.engine, added.share, SCALE, 64 << SCALE)


def _swapped(line: Fixed, layer: order.Layer, step: Fixed) -> Fixed:
    return line[None].linear(partial(order.moved, layer), step[None])[0].assume(line.bound)
