"""Cumulative sums up to the start and to the end of each row's group, where the groups are secret.

The groups are the runs of equal keys. Within a block of rows, a secret matrix of 0s and 1s gives
each row the value at its group's first row. The blocks' last rows form a shorter column, which is
treated in the same way. The matrices are found once, so a sum costs about one word for each value.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.online.fixed import Fixed

_BLOCK = 16


class _Level(NamedTuple):
    """For both directions and each block, the place from which each row takes its value."""

    every: Fixed  # (2, blocks, rows, 1 + rows), where place 0 is the end of the block before
    last: Fixed  # (2, blocks, 1, rows)


def cumulative(x: Fixed) -> Fixed:
    return x.linear(lambda part: part.cumsum(0), growth=x.shape[0])


def _blocks(part: Any, mode: Any = "constant") -> Any:
    size = min(part.shape[1], _BLOCK)
    widths = [(0, 0), (0, -part.shape[1] % size), *[(0, 0)] * (part.ndim - 2)]
    return np.pad(part, widths, mode).reshape(2, -1, size, *part.shape[2:])


def _after(ends: Any, blocks: Any) -> Any:
    """Each block, after the end of the one before it."""
    earlier = np.concatenate([np.zeros_like(ends[:, :1]), ends[:, :-1]], 1)
    return np.concatenate([earlier[:, :, None], blocks], 2)


def _level(numbers: Fixed, reach: int) -> _Level:
    """From the groups' numbers in blocks. Within one, they differ by at most `reach`."""
    size = numbers.shape[2]
    extended = numbers.rearrange(lambda part: _after(part[:, :, -1], part))
    later, earlier = np.tril_indices(size)
    gaps = numbers[:, :, later].gap(extended[:, :, earlier]).assume(reach)
    apart = Fixed.from_bits(numbers.engine, gaps.positive())[0]

    def falls(part: Any) -> Any:
        whole = np.zeros((*part.shape[:2], size, size + 2), part.dtype)
        whole[:, :, later, earlier + 1] = part
        return whole[..., :-1] - whole[..., 1:]

    every = apart.rearrange(falls).plus(np.arange(size + 1) == 0).assume(1)
    return _Level(every, every[:, :, -1:, 1:])


class Ties:
    """The groups of a sorted column of integers."""

    def __init__(self, keys: Fixed) -> None:
        engine, (count,) = keys.engine, keys.shape
        earlier = keys.rearrange(lambda part: np.concatenate([part[:1], part[:-1]]))
        rises = Fixed.from_bits(engine, keys.gap(earlier).positive())[0]
        both = rises.rearrange(lambda part: np.stack([part, np.roll(part[::-1], 1)], 1))
        numbers = cumulative(both).plus(1).rearrange(np.transpose)
        tasks, reach = list[partial[_Level]](), 1
        while not tasks or numbers.shape[1] > 1:
            numbers, reach = numbers.rearrange(partial(_blocks, mode="edge")), reach * _BLOCK
            tasks.append(partial(_level, numbers, min(reach, count)))
            numbers = numbers[:, :, -1]
        self._levels: list[_Level] = engine.together(*tasks)

    def sums(self, x: Fixed) -> tuple[Fixed, Fixed]:
        """For each row of a matrix, the sums of the rows before its group and through it."""
        through = cumulative(x)
        both = self._spread(through.gap(x).assume(through.bound).stack(through[::-1]), 0)
        return both[0], both[1, ::-1]

    def _spread(self, values: Fixed, depth: int) -> Fixed:
        level, blocks, bound = self._levels[depth], values.rearrange(_blocks), values.bound
        ends = blocks[:, :, -1]
        if depth + 1 < len(self._levels):
            ends = level.last.product(blocks, None, MATMUL, bound=bound)[:, :, 0]
            ends = self._spread(ends, depth + 1)
        spread = level.every.product(ends.linear(_after, blocks), None, MATMUL, bound=bound)
        return spread.reshape((2, -1, values.shape[2]))[:, : values.shape[1]]
