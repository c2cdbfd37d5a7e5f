"""The matrix product modulo 2⁶⁴.

Kernels work on addresses and byte strides, so one compiled form serves every layout. They take the
first matrix of each operand and a *batch table*, which has a row for each leading axis: its length,
then its stride in `a`, `b` and `out`. They check no bounds: `matmul` alone calls them, with shapes
that fit, no empty axis, and an `out` whose rows are contiguous. They keep no state between calls.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from numba import types

from mpcnet.errors import ShapeError
from mpcnet.kernels import tiles
from mpcnet.kernels.jit import Words, inline, kernel, reads, writes
from mpcnet.kernels.threads import get_threads, split
from mpcnet.kernels.tiles import (
    DEPTH,
    PITCH,
    SIDE,
    STRIP,
    add_rows,
    address,
    copy,
    dot,
    load,
    multiply,
    pair_columns,
    prefetch,
    store,
)

Table = npt.NDArray[np.int64]
Product = Callable[[Words, Words, Words, Table, Words], None]
Matrix = tuple[int, int, int]  # address, row stride, column stride

_WIDTH = 256  # columns of `b` packed at once, at most; a multiple of every tile's
_SPAN = 2048  # words of a vector that a thin product holds at once; a multiple of STRIP
_STREAMS = 16  # rows that a thin product reads side by side
_THIN = 2  # with so few rows or columns, packing costs more than it saves
_TINY = 256  # and so it does with so few multiply-adds
_GRAIN = 1 << 21  # multiply-adds that are worth waking a thread for

# Words of scratch before the right panels: alignment, the left panel, an edge tile, zeros and terms
_FIXED = 8 + SIDE * (PITCH // 8 + SIDE + 2) + _WIDTH

_WORD = np.dtype(np.uint64)
_SINGLE: Table = np.empty((0, 4), np.int64)
_SIGNATURE = (
    reads(2, "A"),
    reads(2, "A"),
    writes(2, "A"),
    types.Array(types.int64, 2, "C"),
    writes(),
)


def matmul(a: Words, b: Words) -> Words:
    """`a @ b` modulo 2⁶⁴, as a fresh C-contiguous array.

    Operands are `uint64` arrays of two or more axes, with any strides. Leading axes broadcast.
    """
    if not (
        isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.dtype == _WORD == b.dtype
    ):
        kinds = " and ".join(str(getattr(x, "dtype", type(x).__name__)) for x in (a, b))
        raise TypeError(f"matmul takes two uint64 arrays, not {kinds}")
    if a.ndim == 2 == b.ndim:
        (m, k), (depth, n) = a.shape, b.shape
        if k == depth and 0 < m * k * n < _GRAIN:
            out = np.empty((m, n), _WORD)
            _run(a, b, out, _SINGLE)
            return out
    shape = _result_shape(a.shape, b.shape)
    if a.size == 0 or b.size == 0:
        return np.zeros(shape, _WORD)
    out = np.empty(shape, _WORD)
    if b.size == b.shape[-2] * b.shape[-1] and a.flags.c_contiguous:
        k, n = b.shape[-2:]  # one tall product packs `b` once
        _share_out(a.reshape(-1, k), b.reshape(k, n), out.reshape(-1, n))
    else:
        _share_out(_stretch(a, shape[:-2]), _stretch(b, shape[:-2]), out)
    return out


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    problem = f"cannot multiply matrices of shapes {a} and {b}"
    if len(a) < 2 or len(b) < 2:
        raise ShapeError(f"{problem}: each needs at least two axes")
    if a[-1] != b[-2]:
        raise ShapeError(f"{problem}: the first needs as many columns as the second has rows")
    try:
        batch = a[:-2] if a[:-2] == b[:-2] else np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ShapeError(f"{problem}: their leading axes do not broadcast") from None
    return (*batch, a[-2], b[-1])


def _stretch(x: Words, batch: tuple[int, ...]) -> Words:
    return x if x.shape[:-2] == batch else np.broadcast_to(x, batch + x.shape[-2:])


def _share_out(a: Words, b: Words, out: Words) -> None:
    """Split a product over the threads, along an axis that is long enough for them."""
    if get_threads() == 1:
        _run_batch(a, b, out)
        return
    *batch, m, n = out.shape
    k = a.shape[-1]

    def along(length: int, work: Callable[[int, int], Any]) -> list[Any]:
        return split(work, length, math.ceil(_GRAIN * length / (out.size * k)))

    def matrices(start: int, stop: int) -> None:
        part = (slice(None),) * batch.index(max(batch)) + (slice(start, stop),)
        _run_batch(a[part], b[part], out[part])

    def partial_sum(start: int, stop: int) -> Words:
        part = np.empty_like(out) if start else out
        _run_batch(a[..., start:stop], b[..., start:stop, :], part)
        return part

    if batch and max(batch) >= min(4 * get_threads(), max(m, n)):
        along(max(batch), matrices)
    elif k > 16 * max(m, n):
        for part in along(k, partial_sum)[1:]:
            out += part
    elif m >= n:
        along(m, lambda i, j: _run_batch(a[..., i:j, :], b, out[..., i:j, :]))
    else:
        along(n, lambda i, j: _run_batch(a, b[..., i:j], out[..., i:j]))


def _run_batch(a: Words, b: Words, out: Words) -> None:
    axes = list(zip(out.shape[:-2], a.strides, b.strides, out.strides, strict=False))
    first = (0,) * len(axes)
    _run(a[first], b[first], out[first], np.array(axes, np.int64) if axes else _SINGLE)


def _run(a: Words, b: Words, out: Words, batch: Table) -> None:
    (m, k), n = a.shape, b.shape[1]
    if m <= _THIN or n <= _THIN or m * k * n <= _TINY:
        _direct(a, b, out, batch, np.empty(_SPAN + STRIP, _WORD))
    else:
        right = (min(k, DEPTH) + 1) * (min(n, _WIDTH) + SIDE)
        _tiled(a, b, out, batch, np.empty(_FIXED + right, _WORD))


@inline
def _count(batch: Table) -> int:
    count = 1
    for axis in range(batch.shape[0]):
        count *= load(address(batch) + axis * batch.strides[0])
    return count


@inline
def _offsets(batch: Table, index: int) -> tuple[int, int, int]:
    """How far one matrix of a batch lies from the first, in `a`, `b` and `out`."""
    a = b = out = 0
    for axis in range(batch.shape[0] - 1, -1, -1):
        rest = index // batch[axis, 0] if axis else 0
        place, index = index - rest * batch[axis, 0], rest
        a += place * batch[axis, 1]
        b += place * batch[axis, 2]
        out += place * batch[axis, 3]
    return a, b, out


@inline
def _by_scalars(a: Matrix, b: Matrix, out: Matrix, m: int, k: int, n: int) -> None:
    """Two columns at a time. An odd last one is computed twice."""
    (a0, am, ak), (b0, bk, bn), (c0, cm, cn) = a, b, out
    for i in range(m):
        for j in range(0, n, 2):
            other = j + (j + 1 < n)
            x, y, z, first, second = a0 + i * am, b0 + j * bn, b0 + other * bn, 0, 0
            for p in range(k):
                factor = load(x + p * ak)
                first += factor * load(y + p * bk)
                second += factor * load(z + p * bk)
            store(c0 + i * cm + j * cn, first)
            store(c0 + i * cm + other * cn, second)


@functools.cache
def _direct_product(name: str) -> Product:
    """The product for thin and tiny shapes, which reads the larger operand in place."""

    def direct(a: Words, b: Words, out: Words, batch: Table, scratch: Words) -> None:
        (m, k), n = a.shape, b.shape[1]
        (am, ak), (bk, bn), (cm, cn) = a.strides, b.strides, out.strides
        spare, flip = address(scratch), n < m
        if flip:  # compute the transpose, whose rows are the longer
            m, n, am, ak, bk, bn, cm, cn = n, m, bn, bk, ak, am, cn, cm
        for index in range(_count(batch)):
            a0, b0, c0 = _offsets(batch, index)
            a0, b0, c0 = a0 + address(a), b0 + address(b), c0 + address(out)
            if flip:
                a0, b0 = b0, a0
            if bn == 8 and n >= STRIP:  # sum the contiguous rows of b
                for i in range(m):
                    for first in range(0, n, _SPAN):
                        width = min(_SPAN, n - first)
                        for j in range(width + STRIP):
                            store(spare + 8 * j, 0)
                        for p in range(0, k, _STREAMS):
                            factors, count = (a0 + i * am + p * ak, ak), min(_STREAMS, k - p)
                            for j in range(0, width, STRIP):
                                start = min(first + j, n - STRIP)  # the last strip may overlap
                                rows = (b0 + p * bk + 8 * start, bk)
                                add_rows(name, spare + 8 * j, factors, rows, count)
                        whole = width - width % STRIP
                        for j in range(width):
                            place = j if j < whole else j + STRIP - width % STRIP
                            store(c0 + i * cm + (first + j) * cn, load(spare + 8 * place))
            elif bk == 8 and k >= STRIP:  # inner products with its contiguous columns
                for i in range(m):
                    for p in range(0, k, _SPAN):
                        x, length = a0 + i * am + p * ak, min(_SPAN, k - p)
                        if ak != 8:
                            for q in range(length):
                                store(spare + 8 * q, load(x + q * ak))
                            x = spare
                        for j in range(n):
                            c = c0 + i * cm + j * cn
                            before = load(c) if p else 0
                            store(c, before + dot(name, x, b0 + j * bn + 8 * p, length))
            else:
                _by_scalars((a0, am, ak), (b0, bk, bn), (c0, cm, cn), m, k, n)

    direct.__qualname__ = f"direct_{name}"  # names its cache file and its symbol
    return kernel(_SIGNATURE)(direct)


@inline
def _pack_right(panels: int, b: Matrix, k: int, depth: int, n: int, cols: int) -> None:
    """Pack k × n words into panels of `depth` rows. Columns past `n` hold anything."""
    b0, bk, bn = b
    for j in range(0, n, cols):
        panel, source = panels + 8 * depth * j, b0 + j * bn
        if bn == 8 and j + cols <= n:
            for p in range(k):
                copy(panel + 8 * cols * p, source + p * bk, 8 * cols)
        else:
            last = n - j - 1
            for p in range(k):
                prefetch(source + (cols + p % cols) * bn + (p - p % cols) * bk)  # the next panel
                for c in range(cols):
                    store(panel + 8 * (cols * p + c), load(source + p * bk + min(c, last) * bn))
        if depth > k:
            for c in range(cols):
                store(panel + 8 * (cols * k + c), 0)


@inline
def _pack_left(panel: int, a: Matrix, k: int, m: int, rows: int) -> None:
    """Pack m × k words into a panel, with a zero after each row. Rows past `m` hold anything."""
    a0, am, ak = a
    if ak == 8:
        for r in range(m):
            copy(panel + r * PITCH, a0 + r * am, 8 * k)
    else:
        for p in range(k):
            prefetch(a0 + p * ak + (2 * rows - 1) * am)  # for the next panel
            for r in range(rows):
                store(panel + r * PITCH + 8 * p, load(a0 + p * ak + min(r, m - 1) * am))
    for r in range(rows):
        store(panel + r * PITCH + 8 * k, 0)


@functools.cache
def _tiled_product(name: str) -> Product:
    """The packed product for one tile."""
    rows, cols, paired, _ = tiles.TILES[name]
    band = SIDE // rows * rows  # rows of `a` packed at once
    span = _WIDTH // 2 if name == "avx2" else _WIDTH  # such CPUs have a small second-level cache

    def tiled(a: Words, b: Words, out: Words, batch: Table, scratch: Words) -> None:
        (m, k), n = a.shape, b.shape[1]
        (am, ak), (bk, bn), cm = a.strides, b.strides, out.strides[0]
        left = (address(scratch) + 63) & -64
        edge = left + band * PITCH
        zeros = edge + 8 * rows * cols
        row_terms = zeros + 8 * SIDE
        col_terms = row_terms + 8 * SIDE
        right = col_terms + 8 * _WIDTH
        for c in range(cols):
            store(zeros + 8 * c, 0)
        for index in range(_count(batch)):
            a0, b0, c0 = _offsets(batch, index)
            a0, b0, c0 = a0 + address(a), b0 + address(b), c0 + address(out)
            for first in range(0, n, span):
                width = min(span, n - first)
                for p in range(0, k, DEPTH):
                    length = min(DEPTH, k - p)
                    depth = length + length % 2 if paired else length
                    block = (b0 + p * bk + first * bn, bk, bn)
                    _pack_right(right, block, length, depth, width, cols)
                    if paired:
                        for j in range(0, width, cols):
                            pair_columns(name, col_terms + 8 * j, right + 8 * depth * j, depth)
                    for top in range(0, m, band):
                        tall = min(band, m - top)
                        _pack_left(left, (a0 + top * am + p * ak, am, ak), length, tall, band)
                        for r in range(tall if paired else 0):
                            row = left + r * PITCH
                            store(row_terms + 8 * r, dot(name, row, row + 4 * depth, depth // 2))
                        for j in range(0, width, cols):
                            fits = j + cols <= width or j + cols // 2 == width
                            for i in range(0, tall, rows):
                                c = c0 + (top + i) * cm + 8 * (first + j)
                                whole = i + rows <= tall and fits
                                multiply(
                                    name,
                                    (left + i * PITCH, right + 8 * depth * j, depth),
                                    (row_terms + 8 * i, col_terms + 8 * j),
                                    (c, cm) if whole and p > 0 else (zeros, 0),
                                    (c, cm) if whole else (edge, 8 * cols),
                                    width - j,
                                )
                                if not whole:
                                    height = min(rows, tall - i)
                                    _unpack(c, cm, edge, cols, height, width - j, p > 0)

    tiled.__qualname__ = f"tiled_{name}"  # names its cache file and its symbol
    return kernel(_SIGNATURE)(tiled)


@inline
def _unpack(out: int, stride: int, tile: int, cols: int, m: int, n: int, add: bool) -> None:
    """Write or add the part of a tile that lies inside the result."""
    for r in range(m):
        for c in range(cols):
            if c < n:
                place = out + r * stride + 8 * c
                store(place, load(tile + 8 * (r * cols + c)) + (load(place) if add else 0))


_direct = _direct_product(tiles.host_tile())
_tiled = _tiled_product(tiles.host_tile())
