"""Shuffling the rows of tensors, and sums over rows that have the same secret key."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpcnet.errors import ShapeError, UnsupportedError
from mpcnet.kernels.bilinear import MULTIPLY
from mpcnet.online.dispatch import operation
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import order
from mpcnet.online.ops.operands import Operand, as_array, dtype_of, public, summand_scale, unify
from mpcnet.online.tensor import BOOL, INT, Tensor


class Groups(NamedTuple):
    """Each has a row for each row that was grouped. Those that are not `present` hold zeros."""

    present: Tensor
    keys: Tensor
    counts: Tensor
    sums: Tensor
    means: Tensor


def tables(*operands: Operand) -> list[Tensor]:
    """Operands with equally many rows, as tensors."""
    arrays = list(map(as_array, operands))
    if any(not x.ndim or len(x) != len(arrays[0]) for x in arrays):
        shapes = ", ".join(str(x.shape) for x in arrays)
        raise ShapeError(f"all operands must have the same number of rows, not shapes {shapes}")
    engine = next(x.engine for x in arrays if isinstance(x, Tensor))
    return [
        x if isinstance(x, Tensor) else Tensor(unify(x, engine=engine)[0][0], dtype_of(x))
        for x in arrays
    ]


@operation("shuffle")
def shuffle(*arrays: Operand) -> Any:
    """The rows of each array in one random order, which no party knows.

    It returns a tensor for one array, and a tuple for several.
    """
    given = tables(*arrays)
    moved = order.shuffled(*(x.precise for x in given))
    results = [Tensor(new, x.dtype).typed_like(x) for new, x in zip(moved, given, strict=True)]
    return tuple(results) if results[1:] else results[0]


@operation("group_by")
def group_by(keys: Tensor, values: Operand) -> Groups:
    """The count of rows, and the sums and means of their values, for each key that occurs.

    Each group has one row of the result, and the rows are in a random order. Sums are exact.
    """
    if not isinstance(keys, Tensor):
        raise UnsupportedError("group_by takes secret keys: for public ones, use np.add.at")
    if keys.ndim != 1 or not len(keys):
        raise ShapeError(f"group_by takes one key for each row, not keys of shape {keys.shape}")
    engine, count, numbers = keys.engine, len(keys), tables(keys, values)[1]
    if scale := summand_scale(engine, values, count):
        numbers = Tensor(Fixed.public(engine, public(values), scale))
    key, ordered = order.sort_by(keys.precise, numbers.precise)
    rises = Fixed.from_bits(engine, key[:-1].gap(key[1:]).negative())[0]
    last = rises.linear(np.append, Fixed.public(engine, [1], 0))  # of its group
    running = Tensor(ordered, numbers.dtype).cumsum(0)
    # The last rows move to the front, in their order, and the others to the back, in reverse.
    seen, rows = last.linear(np.cumsum, growth=count), np.arange(count)
    behind = seen.plus(count - 1 - rows)
    places = behind + last.product(seen.plus(-1) - behind)
    present, key, ends, totals = order.move_to(
        places, last, key, Fixed.public(engine, rows + 1, 0), running.precise
    )
    columns = key, _steps(ends).assume(count), _steps(totals)
    kept = engine.together(*(partial(_where, present, x) for x in columns))
    dtypes = BOOL, keys.dtype, INT, running.dtype
    flags, names, counts, sums = map(Tensor, order.shuffled(present, *kept), dtypes)
    total, size = sums.snapshot(), (counts + ~flags).reshape(count, *[1] * (sums.ndim - 1))
    means = Tensor.deferred(engine, sums.shape, lambda: (total / size).precise)
    return Groups(flags, names, counts, sums, means)


def _steps(x: Fixed) -> Fixed:
    """Each row less the one before it."""
    before = x.rearrange(lambda part: np.concatenate([np.zeros_like(part[:1]), part[:-1]]))
    return x.gap(before)


def _where(flags: Fixed, x: Fixed) -> Fixed:
    """The rows that have a flag of 1, and zeros. Only they need to be in range."""
    protocol, wide = x.engine.protocol, flags.reshape((-1, *[1] * (len(x.shape) - 1)))
    return x.like(protocol.bilinear(MULTIPLY, wide.share, x.share), x.scale, x.bound).fitted()
