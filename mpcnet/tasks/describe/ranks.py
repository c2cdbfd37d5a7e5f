"""Order statistics, on keys: integers that are in the order of their 64-bit floats.

A *line* has a row of ascending keys for each column, with the missing values last. An owner of a
whole column finds its statistics in the clear, so the functions take arrays and tensors alike.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from mpcnet.data.batches import joined
from mpcnet.kernels.bilinear import MATMUL
from mpcnet.ml import scaling
from mpcnet.ml.scaling import Floats
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed, Integers
from mpcnet.online.functions import exact, networks
from mpcnet.online.tensor import INT
from mpcnet.tasks.describe.catalogue import Column
from mpcnet.tasks.describe.joint import CELLS, Field, Joint

MISSING = (1 << 60) - 1  # which is also the bound on all keys

_FRACTION = 52  # bits of a float, below those of its exponent
_LOWERED = 896  # by which exponents are lowered, so that all of a table's fit in 8 bits


def keys(values: npt.ArrayLike) -> Integers:
    values = np.asarray(values, np.float64)
    size = np.ldexp(np.abs(values), -_LOWERED).view(np.int64)
    return np.where(np.isnan(values), MISSING, np.where(values < 0, -size, size))


def values(keys: Integers) -> Floats:
    return np.copysign(np.ldexp(np.abs(keys).view(np.float64), _LOWERED), keys)


def in_order(keys: Integers) -> tuple[Integers, Integers]:
    """The line of one column in the clear, and its count of values."""
    line = np.sort(keys)[None]
    return line, (line < MISSING).sum(1, keepdims=True)


def between(ends: Fixed, quarters: Fixed) -> tuple[Fixed, Fixed]:
    """The value so many quarters of the way from one key to another, as digits and an exponent."""
    negative = ends.negative()
    size = ends.negate_where(negative)
    exponents = exact.floor(size.shifted(-_FRACTION)).assume(255)
    exponents = exponents.maximum(Fixed.public(ends.engine, 1, 0))  # as for a subnormal float
    terms = [(size, 1), (exponents.plus(-1), -1 << _FRACTION)]
    digits = exact.combination(terms, _FRACTION, 2 << _FRACTION).negate_where(negative)
    # A key that has no weight must not decide the exponent.
    upper = (exponents[1] - exponents[0]).select(quarters.positive())
    exponent = exponents[0] + upper.relu()
    (power,) = scaling.look_up(exponents - exponent, range(-54, 1), (partial(math.ldexp, 1), 54))
    low, high = (digits.wide_product(power, 54, bound=2 << 54)[at] for at in (0, 1))
    return low + (high - low).product(quarters.shifted(-2)), exponent.plus(_LOWERED - 1023)


def _blocks(line: Fixed) -> Fixed:
    """The line in about as many blocks as each has keys."""
    width = math.isqrt(line.shape[1]) + 1
    spare = np.full((line.shape[0], -line.shape[1] % width), line.bound)
    return joined([line, Fixed.public(line.engine, spare, 0)]).reshape((len(spare), -1, width))


def _one_hot(x: Fixed, count: int, step: int = 1) -> Fixed:
    """Along a new last axis, which of so many intervals from 0 on holds x."""
    below = Fixed.from_bits(x.engine, x.below(step * np.arange(count + 1)))
    return (below[1:] - below[:-1]).assume(1).rearrange(lambda part: np.moveaxis(part, 0, -1))


def pick(line: Any, places: Any) -> Any:
    """The entries at these places of each row. A place outside the row gives any value."""
    if not isinstance(line, Tensor):
        return np.take_along_axis(line, places.clip(0, line.shape[1] - 1), 1)
    blocks, bound = _blocks(line.fixed), line.fixed.bound
    _, count, width = blocks.shape
    which = _one_hot(places.fixed, count, width)
    inner = places.fixed - which.times(width * np.arange(count)).sum((2,)).assume(count * width)
    entries = which.product(blocks, None, MATMUL, bound=bound).product(_one_hot(inner, width))
    return Tensor(entries.linear(lambda part: part.sum(2)), INT)


def rank(line: Any, limits: Any) -> Any:
    """For each row, how many of its keys are at most each of its limits."""
    if not isinstance(line, Tensor):
        return np.array(
            [np.searchsorted(*pair, "right") for pair in zip(line, limits, strict=True)]
        )
    blocks, ends = _blocks(line.fixed), limits.fixed[..., None]
    _, count, width = blocks.shape

    def reached(keys: Fixed) -> Fixed:
        above = Fixed.from_bits(keys.engine, ends.gap(keys).negative())[0]
        return (-above.sum((2,))).plus(keys.shape[2]).assume(keys.shape[2])

    passed = reached(blocks[:, None, :, 0]).plus(-1).relu()
    block = _one_hot(passed, count).product(blocks, None, MATMUL, bound=blocks.bound)
    return Tensor((passed.times(width) + reached(block)).assume(count * width), INT)


def _merged(first: Fixed, second: Fixed) -> Fixed:
    """Two lines as one, by a bitonic merge."""
    line = joined([first[:, ::-1], second])
    places = np.arange(count := line.shape[1])
    for bit in reversed(range((count - 1).bit_length())):
        low = places[(places >> bit & 1 == 0) & (places + (1 << bit) < count)]
        line = networks.swapped(line, (low, low + (1 << bit)), Fixed.negative)
    return line


def batches(joint: Joint, wanted: Sequence[Column]) -> Iterator[Sequence[Column]]:
    step = max(CELLS // 4 // joint.size, 1)
    return (wanted[start : start + step] for start in range(0, len(wanted), step))


def lines(joint: Joint, wanted: Sequence[Column], cells: Callable[[Column], Floats]) -> list[Fixed]:
    """By rows: each owner's line of these cells, in secret."""

    def line() -> Integers:
        return np.sort([keys(cells(column)) for column in wanted])

    return joint.inputs(
        *(
            (owner, joint.compute(owner, line), Field((len(wanted), size), 0, MISSING))
            for owner, size in joint.sizes.items()
        )
    )


def of_lines(
    joint: Joint,
    wanted: Sequence[Column],
    find: Callable[[Any, Any], Sequence[Any]],
    *fields: Field,
) -> list[Tensor]:
    """The integers that `find` gives for the columns' line, and a column of their counts."""

    def in_the_clear(column: Column) -> list[Any]:
        return [x[0] for x in find(*in_order(keys(joint.cells(column))))]

    if not joint.by_rows:
        return [Tensor(x[0], INT) for x in joint.share(wanted, in_the_clear, *fields)]
    found = []
    for some in batches(joint, wanted):
        parts = lines(joint, some, joint.cells)
        while len(parts) > 1:
            parts = [*parts[2:], _merged(*parts[:2])]
        line = Tensor(parts[0], INT)
        limits = Tensor(Fixed.public(joint.engine, np.full((len(some), 1), MISSING - 1), 0), INT)
        found.append([x.fixed for x in find(line, rank(line, limits))])
    return [Tensor(joined(x, 0), INT) for x in zip(*found, strict=True)]
