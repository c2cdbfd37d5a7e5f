"""Sorting and shuffling along the first axis. Each place of the further axes is a *line*.

Few values go through a sorting network, which opens nothing. Many are shuffled, each line in an
order of its own, and are then compared in the open. With their positions to break ties they are
distinct, so the answers show a uniform permutation whatever the values are.

Integers that move together are the *rows* of one array, along a new first axis.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import numpy.typing as npt

from mpcnet.kernels.bits import spread
from mpcnet.kernels.jit import Words
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import CAPACITY, Fixed, Integers
from mpcnet.online.functions import insertion, networks
from mpcnet.online.functions.exact import combination
from mpcnet.online.functions.maxima import with_positions
from mpcnet.online.functions.networks import Layer, Swaps, batcher
from mpcnet.online.protocols.base import WORD
from mpcnet.online.protocols.planned.blanks import blank
from mpcnet.online.protocols.tradeoffs import SHUFFLED_SORT

OPENED = "the order of shuffled values, which is random"

Places = slice | Integers

_AT_ONCE = 1 << 21  # comparisons, which bounds the memory


def _shuffled_table(rows: Fixed) -> Fixed | None:
    """The rows as columns, with one shuffled line after another, if the protocol can shuffle."""
    width, count, *rest = rows.shape
    lines = math.prod(rest)
    table = rows.reshape((width, count, lines)).rearrange(np.transpose)
    if not lines or not count or (share := rows.engine.protocol.shuffle(table.share)) is None:
        return None
    return rows.like(share, 0, rows.bound).reshape((lines * count, width))


def _as_rows(table: Fixed, shape: tuple[int, ...]) -> Fixed:
    """The reverse of that layout."""
    return table.reshape((-1, shape[1], shape[0])).rearrange(np.transpose).reshape(shape)


def _less(keys: Fixed, bound: int, count: int, *places: Integers) -> npt.NDArray[np.bool_]:
    """Compare in the open. The last word of bits is filled by comparing a key with itself."""
    protocol, size = keys.engine.protocol, len(places[0])
    below = []
    for start in range(0, size, _AT_ONCE):
        parts = (x[start : start + _AT_ONCE] for x in places)
        first, second = (keys[np.pad(x, (0, -len(x) % 64))] for x in parts)
        gap = first.gap(second).rearrange(np.transpose)
        planes, padded = protocol.open_bits(networks.out_of_order(gap, bound, count)), gap.shape[1]
        below.append(protocol.local_words((1, padded), partial(spread, planes, padded))[0] != 0)
    return np.concatenate(below)[:size]


def _by_shuffle(rows: Fixed, bound: int) -> Fixed | None:
    """The rows in the order of the values and positions in the first two, if a shuffle can help."""
    engine, count = rows.engine, rows.shape[1]
    unchecked = engine.protocol.malicious and not engine.monitor.distrusts  # inputs may overflow
    if unchecked or engine.monitor.barred or (table := _shuffled_table(rows)) is None:
        return None
    engine.monitor.settle()  # comparisons of values that have overflowed would tell about them
    engine.revealed[OPENED, rows.shape[1:], engine.channel.group] += 1
    lines, less = table.shape[0] // count, partial(_less, table[:, :2], bound, count)

    def counted() -> Places:
        for size in insertion.batches(lines, count):
            less(*[np.zeros(size, np.int64)] * 2)
        return slice(None)

    places = engine.protocol.on_values(lambda: insertion.sort(lines, count, less).ravel(), counted)
    return _as_rows(table[places], rows.shape)


def _sorted(rows: Fixed, bound: int) -> Fixed:
    count = rows.shape[1]
    result = _by_shuffle(rows, bound) if count >= SHUFFLED_SORT else None
    return result or networks.through(rows, bound, batcher(count))


def _placed(rows: Fixed) -> Fixed:
    """The other rows, with each value at the place that the first names. It is a permutation."""
    engine, count = rows.engine, rows.shape[1]
    if count < SHUFFLED_SORT or (table := _shuffled_table(rows)) is None:
        twice = rows.rearrange(lambda part: np.concatenate([part[:1], part]))
        return networks.through(twice, count, batcher(count))[2:]
    places = _as_rows(table[:, :1], (1, *rows.shape[1:]))[0].disclose(engine.channel.group, OPENED)
    assert places is not None
    sources = places.reshape(count, -1).T.argsort(1)
    sources += np.arange(len(sources))[:, None] * count
    return _as_rows(table[sources.ravel()], rows.shape)[1:]


def _carrying(head: Fixed, columns: Sequence[Fixed]) -> Fixed:
    """Rows of one line, and below them a row for each line of the columns."""
    count = head.shape[1]

    def joined(first: Words, *parts: Words) -> Words:
        return np.concatenate([first, *(x.reshape(count, math.prod(x.shape[1:])).T for x in parts)])

    share = head.engine.protocol.linear(joined, head.share, *(x.share for x in columns))
    return head.like(share, 0, head.bound)


def _carried(rows: Fixed, columns: Sequence[Fixed]) -> list[Fixed]:
    """What has become of these columns, which are all the rows."""
    ends = [0, *accumulate(math.prod(x.shape[1:]) for x in columns)]
    return [
        x.like(rows[start:end].rearrange(np.transpose).reshape(x.shape).share, x.scale, x.bound)
        for x, start, end in zip(columns, ends, ends[1:], strict=False)
    ]


def _apart(rows: Fixed, x: Fixed) -> tuple[Fixed, Fixed]:
    """The values of x and their positions, from the first two rows."""
    return rows[0].assume(x.bound).shifted(-x.scale), rows[1].assume(max(x.shape[0] - 1, 0))


def ascending(x: Fixed) -> Fixed:
    """The values in order."""
    count = x.shape[0]
    if count >= SHUFFLED_SORT and (rows := _by_shuffle(with_positions(x), x.bound)):
        return _apart(rows, x)[0]
    return networks.through(x[None], x.bound, batcher(count))[0]


def least(x: Fixed, keep: int, swaps: Swaps | None = None) -> tuple[Fixed, Fixed, Places]:
    """The least `keep` values in order, their positions, and where the network left them.

    Ties keep their order. If `swaps` is given, a network is used, and each layer's decisions are
    appended to it.
    """
    count, rows = x.shape[0], with_positions(x)
    if keep >= SHUFFLED_SORT and swaps is None and (whole := _by_shuffle(rows, x.bound)):
        return *_apart(whole[:, :keep], x), slice(keep)
    layers: Iterable[Layer] = batcher(count) if keep else ()
    places: Places = slice(keep)
    if 0 < 2 * keep <= count:
        layers, places = networks.selection(count, keep)
    return *_apart(networks.through(rows, x.bound, layers, swaps)[:, places], x), places


def reversibly(x: Fixed, keep: int) -> tuple[Fixed, Fixed, Callable[[Fixed], Fixed]]:
    """`least`, with a function that moves as many values to those positions, among zeros."""
    shape, swaps = x.shape, Swaps()

    def among_zeros(places: Places, part: Words) -> Words:
        whole = np.zeros((1, *shape), np.uint64)
        whole[0, places] = part
        return whole

    if keep >= SHUFFLED_SORT and (rows := _by_shuffle(with_positions(x), x.bound)):
        values, every = _apart(rows, x)

        def place(g: Fixed) -> Fixed:
            whole = g.rearrange(partial(among_zeros, slice(keep)))[0]
            share = g.engine.protocol.linear(lambda *two: np.array(two), every.share, whole.share)
            return g.like(_placed(g.like(share, 0, WORD))[0].share, g.scale, g.bound)

        return values[:keep], every[:keep], place
    values, positions, places = least(x, keep, swaps)

    def back(g: Fixed) -> Fixed:
        g, decisions = g.rearrange(partial(among_zeros, places)), (x for _, x in reversed(swaps))
        for layer, _ in reversed(swaps):
            g = networks.swapped(g, layer, lambda _: next(decisions))
        return g[0]

    return values, positions, back


def sort_by(key: Fixed, *columns: Fixed) -> list[Fixed]:
    """The key and every column, in the stable ascending order of a key that has one axis.

    Each column has the key's length as its first axis, and may have further axes.
    """
    rows = _sorted(_carrying(with_positions(key), columns), key.bound)
    return [_apart(rows, key)[0], *_carried(rows[2:], columns)]


def move_to(places: Fixed, *columns: Fixed) -> list[Fixed]:
    """The columns with entry i at `places[i]`, which must be a permutation, since it may be opened.

    It undoes a `sort_by` that carried the positions, for far less than the sort costs.
    """
    head = places.like(places[None].share, 0, WORD)
    return _carried(_placed(_carrying(head, columns)), columns)


def shuffled(*columns: Fixed) -> list[Fixed]:
    """The columns in one random order, which no party knows."""
    engine, count = columns[0].engine, columns[0].shape[0]
    rows = _carrying(Fixed(engine, engine.protocol.constant(blank((0, count))), 0, WORD), columns)
    # A checkpointed function must draw the same order twice, which only random keys can.
    if not engine.tapes and (table := _shuffled_table(rows)):
        return _carried(_as_rows(table, rows.shape), columns)
    return sort_by(_random_keys(engine, count), *columns)[1:]


def _random_keys(engine: Engine, count: int) -> Fixed:
    """Uniform keys of 63 bits. Two that are equal keep their order."""
    word = Fixed(engine, engine.random((count,)), 0, WORD)
    top = Fixed.from_bits(engine, engine.protocol.sign(word.share, 64))[0]
    terms = (word, 1), (top, 1 << 63), (Fixed.public(engine, 1, 0), -1 << 62)
    return combination(terms, 0, CAPACITY)
