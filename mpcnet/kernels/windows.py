"""Windows that slide over images: convolution, its two gradients, and the windows of pooling.

A convolution ties three arrays, each of which is bilinear in the other two:

    IMAGE    (batch, channels, *image)
    WEIGHT   (filters, channels / groups, *kernel)
    OUTPUT   (batch, filters, *output)

Along each of the two axes, tap t of output position p lies at p·stride + t·dilation - before. What
lies outside the image is zero, so any geometry is safe, and the padding after the image follows
from the output's size. Windows exist only a block at a time.
"""

import math
import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from numba import types

from mpcnet.kernels.jit import INT, Words, inline, kernel, reads, writes
from mpcnet.kernels.matmul import matmul
from mpcnet.kernels.threads import get_threads, split
from mpcnet.kernels.tiles import address, copy

IMAGE, WEIGHT, OUTPUT = range(3)
MAX_EXTENT = (1 << 31) - 1  # of each number in a geometry, so that positions fit in 64 bits

Array = npt.NDArray[Any]
Table = npt.NDArray[np.int64]

_BLOCK = 1 << 15  # words of windows that stay in the cache
_PANEL = 256  # windows over which packing the weights pays
_LARGEST_BLOCK = 1 << 22  # words, unless one window is larger
_RUN = 4  # neighbouring words that are copied at once
_FEW_FILTERS = 128
_GRAIN = 1 << 20  # multiply-adds of a direct loop that are worth waking a thread for

_AXIS = types.UniTuple(INT, 6)
_TABLE = types.Array(INT, 2, "C", readonly=True)


class Axis(NamedTuple):
    """How windows slide along one axis."""

    image: int
    kernel: int
    output: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def overlap(self) -> int:
        """The most windows that can hold one element."""
        step = self.stride // math.gcd(self.stride, self.dilation)
        return min(-(-self.kernel // step), self.output)

    def positions(self) -> Table:
        """Where each tap (a row) of each window lies. Padding is outside `range(image)`."""
        taps = np.arange(self.kernel, dtype=np.int64) * self.dilation - self.before
        return taps[:, None] + np.arange(self.output, dtype=np.int64) * self.stride


class Convolution(NamedTuple):
    """All the sizes of a convolution. Its methods name the arrays by their roles."""

    batch: int
    channels: int
    filters: int
    groups: int
    rows: Axis
    columns: Axis

    def flat(self) -> tuple[int, ...]:
        return (*self[:4], *self.rows, *self.columns)

    @classmethod
    def from_flat(cls, numbers: tuple[int, ...]) -> "Convolution":
        """Undo `flat`. Raises ValueError for numbers that describe no convolution."""
        if len(numbers) != 16 or not all(type(n) is int and 0 <= n <= MAX_EXTENT for n in numbers):
            raise ValueError(f"a convolution's sizes are whole numbers from 0 to {MAX_EXTENT:,}")
        batch, channels, filters, groups = numbers[:4]
        axes = Axis(*numbers[4:10]), Axis(*numbers[10:])
        if not groups or channels % groups or filters % groups:
            raise ValueError(f"{groups} groups do not divide {channels} and {filters} channels")
        if not all(axis.kernel and axis.stride and axis.dilation for axis in axes):
            raise ValueError("a convolution's kernel, stride and dilation are at least 1")
        return cls(batch, channels, filters, groups, *axes)

    def shape(self, role: int) -> tuple[int, int, int, int]:
        leading = [
            (self.batch, self.channels),
            (self.filters, self.channels // self.groups),
            (self.batch, self.filters),
        ]
        return (*leading[role], self.rows[role], self.columns[role])

    def terms(self, role: int) -> int:
        """The most products that are summed into one element of this array."""
        if role == IMAGE:
            return self.filters // self.groups * self.rows.overlap() * self.columns.overlap()
        if role == WEIGHT:
            return self.batch * self.rows.output * self.columns.output
        return math.prod(self.shape(WEIGHT)[1:])

    def complete(self, given: dict[int, Array]) -> Array:
        """The third array from two: modulo 2⁶⁴ on `uint64`, or on `float64`."""
        (role,) = {IMAGE, WEIGHT, OUTPUT} - set(given)
        if any(x.shape != self.shape(known) for known, x in given.items()):
            raise ValueError("the operands do not have the shapes of this convolution")
        first, second = given.values()
        if first.dtype != second.dtype or first.dtype not in (np.uint64, np.float64):
            raise TypeError("a convolution takes two arrays of uint64, or two of float64")
        if not (first.size and second.size and math.prod(self.shape(role))):
            return np.zeros(self.shape(role), first.dtype)
        arrays = {known: np.ascontiguousarray(x) for known, x in given.items()}
        if first.dtype == np.uint64 and self.channels == self.groups >= self.filters // 2:
            arrays[role] = np.zeros(self.shape(role), np.uint64)
            _directly(self, role, arrays)
            return arrays[role]
        operands = (arrays[known] for known in sorted(arrays))
        return (_image, _weight, _output)[role](self, *operands)


def _product(a: Array, b: Array) -> Array:
    return matmul(a, b) if a.dtype == np.uint64 else a @ b


def _blocks(c: Convolution) -> Iterator[slice]:
    """Ranges of the windows, which are numbered by image, row and column."""
    count, length = c.terms(WEIGHT), c.groups * c.terms(OUTPUT)
    panels = max(_BLOCK // (length * _PANEL), 1) * get_threads()
    width = max(min(panels * _PANEL, _LARGEST_BLOCK // length), 1)
    return (slice(start, min(start + width, count)) for start in range(0, count, width))


def _windows(c: Convolution, image: Array, block: slice) -> Array:
    """A matrix for each group, with a window in each column."""
    out = np.empty((c.groups * c.terms(OUTPUT), block.stop - block.start), np.uint64)
    _unfold(image.view(np.uint64), tuple(c.rows), tuple(c.columns), block.start, out)
    return out.view(image.dtype).reshape(c.groups, c.terms(OUTPUT), -1)


def _by_filter(c: Convolution, output: Array) -> Array:
    """A matrix for each group, with a filter's results in each row."""
    return output.swapaxes(0, 1).reshape(c.groups, c.filters // c.groups, -1)


def _output(c: Convolution, image: Array, weight: Array) -> Array:
    filters = weight.reshape(c.groups, c.filters // c.groups, -1)
    out = np.empty(c.shape(OUTPUT), image.dtype)
    for block in _blocks(c):
        results = _product(filters, _windows(c, image, block)).reshape(c.filters, -1)
        _store(
            results.view(np.uint64), block.start, out.view(np.uint64).reshape(*out.shape[:2], -1)
        )
    return out


def _weight(c: Convolution, image: Array, output: Array) -> Array:
    results = _by_filter(c, output)
    # With few filters, the transpose is the faster product, and is small to turn back.
    flip = c.filters // c.groups < min(_FEW_FILTERS, c.terms(OUTPUT))

    def part(block: slice) -> Array:
        pair = results[..., block], _windows(c, image, block)
        return _product(pair[flip], pair[not flip].mT)

    total = reduce(operator.iadd, map(part, _blocks(c)))
    return np.ascontiguousarray(total.mT if flip else total).reshape(c.shape(WEIGHT))


def _image(c: Convolution, weight: Array, output: Array) -> Array:
    filters = weight.reshape(c.groups, c.filters // c.groups, -1).mT
    results, image = _by_filter(c, output), np.zeros(c.shape(IMAGE), weight.dtype)
    fold = _fold_words if image.dtype == np.uint64 else _fold_floats
    for block in _blocks(c):
        windows = _product(filters, results[..., block]).reshape(-1, block.stop - block.start)
        fold(np.ascontiguousarray(windows), tuple(c.rows), tuple(c.columns), block.start, image)
    return image


@inline
def _corners(rows: Any, columns: Any, channels: int, first: int, count: int) -> Table:
    """For each window: the row and column of its first tap, and that tap's place in channel 0."""
    corners = np.empty((3, count), np.int64)
    image, row, column = (
        first // (rows[2] * columns[2]),
        first // columns[2] % rows[2],
        first % columns[2],
    )
    for j in range(count):
        y, x = row * rows[3] - rows[5], column * columns[3] - columns[5]
        corners[0, j], corners[1, j] = y, x
        corners[2, j] = (image * channels * rows[0] + y) * columns[0] + x
        column += 1
        if column == columns[2]:
            row, column = row + 1, 0
            if row == rows[2]:
                image, row = image + 1, 0
    return corners


@inline
def _locate(corners: Table, rows: Any, columns: Any, tap: int, places: Table) -> None:
    """Where one tap of each window lies in channel 0, or -1 in the padding."""
    down, right = tap // columns[1] * rows[4], tap % columns[1] * columns[4]
    for j in range(len(places)):
        y, x = corners[0, j] + down, corners[1, j] + right
        inside = (y >= 0) & (y < rows[0]) & (x >= 0) & (x < columns[0])
        places[j] = corners[2, j] + down * columns[0] + right if inside else -1


@kernel((reads(4), _AXIS, _AXIS, INT, writes(2)))
def _unfold(image: Words, rows: Any, columns: Any, first: int, windows: Words) -> None:
    channels, count, taps = image.shape[1], windows.shape[1], rows[1] * columns[1]
    corners, places = _corners(rows, columns, channels, first, count), np.empty(count, np.int64)
    flat, area = image.reshape(image.size), rows[0] * columns[0]
    for tap in range(taps):
        _locate(corners, rows, columns, tap, places)
        side_by_side = count % _RUN == 0
        for j in range(count):
            side_by_side &= (places[j] >= 0) & (places[j] == places[j & -_RUN] + j % _RUN)
        for channel in range(channels):
            row, start = windows[channel * taps + tap], channel * area
            if side_by_side:
                for j in range(0, count, _RUN):
                    source = address(flat) + 8 * (start + places[np.uint64(j)])
                    copy(address(row) + 8 * j, source, 8 * _RUN)
            else:
                for j in range(count):
                    row[j] = flat[np.uint64(start + places[j])] if places[j] >= 0 else np.uint64(0)


def _fold(windows: Array, rows: Any, columns: Any, first: int, image: Array) -> None:
    """Add each element of the windows to the place that `_unfold` takes it from."""
    channels, count, taps = image.shape[1], windows.shape[1], rows[1] * columns[1]
    corners, places = _corners(rows, columns, channels, first, count), np.empty(count, np.int64)
    flat, area = image.reshape(image.size), rows[0] * columns[0]
    for tap in range(taps):
        _locate(corners, rows, columns, tap, places)
        for channel in range(channels):
            row, start = np.uint64(channel * taps + tap), channel * area
            for j in range(count):
                if places[j] >= 0:
                    flat[np.uint64(start + places[j])] += windows[row, j]


_fold_words = kernel((reads(2), _AXIS, _AXIS, INT, writes(4)))(_fold)
_fold_floats = kernel((types.float64[:, ::1], _AXIS, _AXIS, INT, types.float64[:, :, :, ::1]))(
    _fold
)


@kernel((reads(2), INT, writes(3)))
def _store(results: Words, first: int, out: Words) -> None:
    """Write a block, which has a row for each filter, to the images that it spans."""
    area, done = out.shape[2], 0
    while done < results.shape[1]:
        image, start = (first + done) // area, (first + done) % area
        length = min(area - start, results.shape[1] - done)
        for row in range(results.shape[0]):
            for j in range(length):
                out[image, row, np.uint64(start + j)] = results[row, np.uint64(done + j)]
        done += length


def _directly(c: Convolution, role: int, arrays: dict[int, Words]) -> None:
    """Add to one array of a convolution in which each filter reads one channel."""
    first, second = (arrays[known] for known in range(3) if known != role)

    def work(start: int, stop: int) -> None:
        _depthwise(first, second, role, tuple(c.rows), tuple(c.columns), start, stop, arrays[role])

    split(work, c.channels, -(-_GRAIN // (c.terms(OUTPUT) * c.terms(WEIGHT))))


@inline
def _inside(axis: Any, tap: int) -> tuple[int, int, int]:
    """The first window whose tap lies in the image, where it lies, and how many such there are."""
    offset = tap * axis[4] - axis[5]
    first = max(-(offset // axis[3]), 0)
    stop = min((axis[0] - 1 - offset) // axis[3] + 1, axis[2])
    return first, first * axis[3] + offset, stop - first


@kernel((reads(4), reads(4), INT, _AXIS, _AXIS, INT, INT, writes(4)))
def _depthwise(
    first: Words,
    second: Words,
    role: int,
    rows: Any,
    columns: Any,
    start: int,
    stop: int,
    out: Words,
) -> None:
    batch, channels = out.shape[:2] if role == IMAGE else first.shape[:2]
    filters = out.shape[1] if role == OUTPUT else second.shape[1]
    repeat, taps, step = filters // channels, rows[1] * columns[1], np.uint64(columns[3])
    a, b, c = first.reshape(first.size), second.reshape(second.size), out.reshape(out.size)
    spans = np.empty((taps, 4), np.int64)
    for tap in range(taps):
        row, y, height = _inside(rows, tap // columns[1])
        column, x, width = _inside(columns, tap % columns[1])
        spans[tap, 0], spans[tap, 1] = y * columns[0] + x, row * columns[2] + column
        spans[tap, 2], spans[tap, 3] = height if width > 0 else 0, width
    for n in range(batch):
        for f in range(start * repeat, stop * repeat):
            for tap in range(taps):
                w, count = np.uint64(f * taps + tap), np.uint64(spans[tap, 3])
                i = np.uint64((n * channels + f // repeat) * rows[0] * columns[0] + spans[tap, 0])
                o = np.uint64((n * filters + f) * rows[2] * columns[2] + spans[tap, 1])
                for _ in range(spans[tap, 2]):
                    if role == OUTPUT:
                        factor = b[w]
                        for j in range(count):
                            c[o + j] += factor * a[i + j * step]
                    elif role == IMAGE:
                        factor = a[w]
                        for j in range(count):
                            c[i + j * step] += factor * b[o + j]
                    else:
                        total = c[w]
                        for j in range(count):
                            total += a[i + j * step] * b[o + j]
                        c[w] = total
                    i += np.uint64(rows[3] * columns[0])
                    o += np.uint64(columns[2])


def gather(x: Words, axis: int, table: Table, summed: bool = False) -> Words:
    """`x.take(row, axis)` for each row of the table, along a new first axis or `summed`.

    A position outside the axis gives zero.
    """
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    taps, length = () if summed else table.shape[:1], table.shape[1]
    out = np.empty((math.prod(taps), math.prod(before), length, math.prod(after)), np.uint64)
    _gather(np.ascontiguousarray(x).reshape(out.shape[1], x.shape[axis], out.shape[3]), table, out)
    return out.reshape(*taps, *before, length, *after)


def scatter(y: Words, axis: int, table: Table, length: int, summed: bool = False) -> Words:
    """The transpose of `gather` from an axis of this length: its gradient."""
    shape = y.shape[not summed :]
    before, after = shape[:axis], shape[axis + 1 :]
    out = np.empty((math.prod(before), length, math.prod(after)), np.uint64)
    taps = 1 if summed else len(table)
    _scatter(
        np.ascontiguousarray(y).reshape(taps, len(out), table.shape[1], out.shape[2]), table, out
    )
    return out.reshape(*before, length, *after)


@kernel((reads(3), _TABLE, writes(4)))
def _gather(x: Words, table: Table, y: Words) -> None:
    outer, length, inner = x.shape
    for a in range(outer):
        for each in range(len(y)):
            y[each, a] = 0
        for tap in range(table.shape[0]):
            layer = np.uint64(tap if len(y) > 1 else 0)
            for p in range(table.shape[1]):
                place = np.uint64(table[tap, p])
                if place >= np.uint64(length):
                    continue
                if inner == 1:
                    y[layer, a, p, 0] += x[a, place, 0]
                else:
                    for b in range(inner):
                        y[layer, a, p, b] += x[a, place, b]


@kernel((reads(4), _TABLE, writes(3)))
def _scatter(y: Words, table: Table, x: Words) -> None:
    outer, length, inner = x.shape
    for a in range(outer):
        x[a] = 0
        for tap in range(table.shape[0]):
            layer = np.uint64(tap if len(y) > 1 else 0)
            for p in range(table.shape[1]):
                place = np.uint64(table[tap, p])
                if place >= np.uint64(length):
                    continue
                if inner == 1:
                    x[a, place, 0] += y[layer, a, p, 0]
                else:
                    for b in range(inner):
                        x[a, place, b] += y[layer, a, p, b]
