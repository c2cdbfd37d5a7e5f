"""A few weighted sums of each block along one axis, modulo 2⁶⁴, reading the array once."""

import math

import numpy as np

from mpcnet.kernels.jit import Words, kernel, reads, writes

_SPAN = 512  # words of a row that stay in the cache while all sums take them


@kernel((reads(3), reads(2), writes(3)))
def _project(lines: Words, weights: Words, out: Words) -> None:
    (count, block), (_, size, length) = weights.shape, lines.shape
    for index in range(len(lines)):
        flat = lines[index].reshape(-1)
        for start in range(0, size, block):
            height, sums = min(block, size - start), out[index, start // block * count :]
            if length == 1:
                line = flat[start : start + height]
                for k in range(count):
                    row, total = weights[k], np.uint64(0)
                    for i in range(height):
                        total += row[i] * line[i]
                    sums[k, 0] = total
                continue
            for first in range(0, length, _SPAN):
                width = min(_SPAN, length - first)
                for i in range(0, height, 2):
                    other = min(i + 1, height - 1)
                    upper = flat[(start + i) * length + first :]
                    lower = flat[(start + other) * length + first :]
                    for k in range(count):
                        a, b = weights[k, i], weights[k, other] * np.uint64(other - i)
                        target = sums[k, first:]
                        for j in range(width):
                            target[j] += a * upper[j] + b * lower[j]


def project(array: Words, axis: int, weights: Words) -> Words:
    """Each block along the axis becomes a sum for each row of `weights`, whose length it has."""
    (count, block), shape, strides = weights.shape, list(array.shape), array.strides
    size, shape[axis] = shape[axis], -(-shape[axis] // block) * count
    if not any(strides) and not array.flat[0]:  # the part that an input lacks
        return np.zeros(shape, np.uint64)
    order = sorted(range(array.ndim), key=strides.__getitem__, reverse=True)
    stored = [shape[at] for at in order]
    before = math.prod(stored[: order.index(axis)])
    lines = np.ascontiguousarray(array.transpose(order)).reshape(before, size, -1)
    out = np.zeros(stored, np.uint64)
    _project(lines, weights, out.reshape(before, shape[axis], -1))
    return out.transpose([*map(order.index, range(array.ndim))])
