"""A few weighted sums of each block along one axis, modulo 2⁶⁴, reading the array once."""

import math
from functools import lru_cache

import numpy as np

from mpcnet.kernels.jit import INT, Words, kernel, reads, writes
from mpcnet.kernels.tiles import (
    STRIP,
    add_rows,
    address,
    dot,
    host_tile,
    load,
    prefetch_words,
    store,
)

Shape = tuple[int, ...]

_TILE = host_tile()
_STREAMS = 4  # rows that are read side by side, while the next are prefetched


@kernel((reads(), INT, INT, reads(2), writes()))
def _project(lines: Words, size: int, length: int, weights: Words, out: Words) -> None:
    """`lines` has matrices of `size` rows and `length` columns, and `out` starts as zeros."""
    (count, block), stride, sums = weights.shape, 8 * length, address(out)
    whole = length - length % STRIP
    for matrix in range(address(lines), address(lines) + 8 * lines.size, size * stride):
        for start in range(0, size, block):
            height, top = min(block, size - start), matrix + start * stride
            for i in range(0, height if length > 1 else 0, _STREAMS):
                rows, first = min(_STREAMS, height - i), top + i * stride
                for j in range(0, 8 * whole, 8 * STRIP):
                    prefetch_words(first + _STREAMS * (stride + j), _STREAMS * STRIP)
                    for k in range(count):
                        factors = address(weights) + 8 * (k * block + i), 8
                        add_rows(_TILE, sums + k * stride + j, factors, (first + j, stride), rows)
                for j in range(8 * whole, stride, 8):
                    for k in range(count):
                        total = load(sums + k * stride + j)
                        factor = address(weights) + 8 * (k * block + i)
                        for row in range(rows):
                            total += load(factor + 8 * row) * load(first + row * stride + j)
                        store(sums + k * stride + j, total)
            if length == 1:
                for k in range(count):
                    store(sums + 8 * k, dot(_TILE, address(weights) + 8 * k * block, top, height))
            sums += count * stride


@lru_cache(1024)
def _plan(shape: Shape, strides: Shape, axis: int, sums: Shape) -> tuple[Shape, Shape, Shape, int]:
    """The axes as stored, their way back, the result's shape as stored, and a row's length."""
    order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
    stored, place, (count, block) = [shape[at] for at in order], order.index(axis), sums
    stored[place] = -(-shape[axis] // block) * count
    back = map(order.index, range(len(shape)))
    return tuple(order), tuple(back), tuple(stored), math.prod(stored[place + 1 :])


def project(array: Words, axis: int, weights: Words) -> Words:
    """Each block along the axis becomes a sum for each row of `weights`, whose length it has."""
    shape, strides = array.shape, array.strides
    order, back, stored, length = _plan(shape, strides, axis, weights.shape)
    out = np.zeros(stored, np.uint64)
    if out.size and (any(strides) or array.flat[0]):  # not the part that an input lacks
        _project(array.transpose(order).ravel(), shape[axis], length, weights, out.ravel())
    return out.transpose(back)
