"""Sorting networks along the first axis: comparisons whose places are public.

Each step compares all its pairs at once. Values and their positions travel as two rows of one
array of integers, so that one selection moves both.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from mpcnet.kernels.jit import Words
from mpcnet.online.fixed import Fixed, Integers
from mpcnet.online.protocols import circuits
from mpcnet.online.protocols.base import Bits

Layer = tuple[Integers, Integers]  # places that get the lesser of each pair, and the greater
Swaps = list[tuple[Layer, Bits]]  # each layer, and which of its pairs were swapped


def batcher(count: int, backward: bool = False) -> Iterator[Layer]:
    """Batcher's merge exchange (Knuth, volume 3, 5.2.2): t(t + 1)/2 layers, for t = ⌈log₂ n⌉."""
    bits = [1 << bit for bit in reversed(range(max(count - 1, 0).bit_length()))]
    layers = [
        (bit, *each)
        for bit in bits
        for each in [(bit, 0), *((wider - bit, bit) for wider in bits if wider > bit)]
    ]
    for bit, distance, side in reversed(layers) if backward else layers:
        places = np.arange(count - distance)
        places = places[places & bit == side]
        yield places, places + distance


def selection(count: int, keep: int) -> tuple[list[Layer], Integers]:
    """Layers that find the least `keep` of `count` values, and where they leave them, in order.

    Blocks are sorted, and then meet in pairs: the lesser half of two sorted blocks is bitonic, and
    so is sorted in logarithmic depth. The last block is filled with -1, for a value above all
    others, which is moved in public.
    """
    width = 1 << (keep - 1).bit_length()
    blocks = np.arange(-(-count // width) * width).reshape(-1, width)
    blocks[blocks >= count] = -1
    layers = []

    def compare(blocks: Integers, low: Integers, high: Integers) -> None:
        first, second = blocks[:, low], blocks[:, high]
        real = (first >= 0) & (second >= 0)
        layers.append((first[real], second[real]))
        blocks[:, low] = np.where(first < 0, second, first)
        blocks[:, high] = np.where(real, second, -1)

    for layer in batcher(width):
        compare(blocks, *layer)
    places = np.arange(width)
    while len(blocks) > 1:
        paired = len(blocks) // 2 * 2
        pairs = blocks[:paired].reshape(-1, 2 * width)
        compare(pairs, places, 2 * width - 1 - places)
        for bit in reversed(range(width.bit_length() - 1)):
            low = places[places >> bit & 1 == 0]
            compare(pairs, low, low + (1 << bit))
        blocks = np.concatenate([pairs[:, :width], blocks[paired:]])
    return layers, blocks[0, :keep]


def moved(layer: Layer, rows: Words, step: Words) -> Words:
    rows = rows.copy()
    rows[:, layer[0]] += step
    rows[:, layer[1]] -= step
    return rows


def out_of_order(gap: Fixed, bound: int, count: int) -> Bits:
    """Where the values' gap is negative, or is zero while the positions' gap is negative."""
    engine, values = gap.engine, gap[0].assume(2 * bound)
    if gap.shape[0] == 1:
        return values.negative()
    key_bound = (2 * bound + 1) * count - 1
    if key_bound < 1 << 63:
        key = gap.rearrange(lambda part: part[0] * np.uint64(count) + part[1])
        return Fixed(engine, key.share, 0, key_bound).negative()
    below, earlier = engine.together(
        partial(values.below, [0, 1]), gap[1].assume(count - 1).negative
    )
    less: Bits = below[:1]
    return less ^ circuits.both(engine.protocol, less ^ below[1:], earlier)


def swapped(rows: Fixed, layer: Layer, choose: Callable[[Fixed], Bits]) -> Fixed:
    """Swap those pairs of a layer that `choose` picks from their gaps."""
    gap = rows[:, layer[1]].gap(rows[:, layer[0]])
    step = gap.select(choose(gap))
    share = rows.engine.protocol.linear(partial(moved, layer), rows.share, step.share)
    return Fixed(rows.engine, share, rows.scale, rows.bound)


def through(rows: Fixed, bound: int, layers: Iterable[Layer], swaps: Swaps | None = None) -> Fixed:
    """The rows after these layers, by the values in the first and any positions in the second."""

    def compare(layer: Layer, gap: Fixed) -> Bits:
        wrong = out_of_order(gap, bound, count)
        if swaps is not None:
            swaps.append((layer, wrong))
        return wrong

    count = rows.shape[1]
    for layer in layers:
        if layer[0].size:
            rows = swapped(rows, layer, partial(compare, layer))
    return rows
