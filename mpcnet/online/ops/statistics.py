"""Variances and norms. They are right wherever inputs and result fit, though squares would not."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from mpcnet.errors import ShapeError, UnsupportedError
from mpcnet.online.dispatch import implements, operation
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers, squares
from mpcnet.online.ops.operands import Operand, real, result_scale, unify, with_room
from mpcnet.online.ops.reductions import sum_
from mpcnet.online.tensor import FLOAT, Tensor

Axes = int | tuple[int, ...] | None


def _axes(x: Tensor, axis: Axes) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _reduced(result: Fixed, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    shape = tuple(size for axis, size in enumerate(result.shape) if keepdims or axis not in axes)
    return Tensor(result.reshape(shape))


def _freedom(count: int, ddof: float) -> float:
    if not (count and count - ddof > 0):
        raise ShapeError(f"{count} values have no variance with ddof={ddof}")
    return count - ddof


def centred(a: Tensor, axes: tuple[int, ...]) -> Fixed:
    return squares.centred(with_room(a, 4), axes)


def variance_scale(operands: Sequence[Operand], count: int, divisor: float) -> int:
    """The scale of squared deviations over a divisor, with the room that their sum needs."""
    return result_scale(operands, lambda *sizes: 64 * max(sizes) ** 2 * count / divisor)


def length_scale(operands: Sequence[Operand], count: float) -> int:
    """The scale of the root of so many squares, of operands or of their differences."""
    finest = max(x.precise.scale for x in operands if isinstance(x, Tensor))
    return result_scale(operands, lambda *sizes: 4 * max(sizes) * math.sqrt(count), finest)


def _deviations(
    a: Tensor, axes: tuple[int, ...], ddof: float, correction: float | None
) -> tuple[squares.Terms, int, float]:
    if ddof and correction is not None:
        raise UnsupportedError("give either ddof or correction")
    count = squares.count(a.precise, axes)
    divisor = _freedom(count, correction or ddof)
    return squares.squares(centred(a, axes), axes), count, divisor


@implements(np.var)
def var(
    a: Tensor,
    axis: Axes = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Tensor:
    """The variance of any values, to 4e-6 of its size and 4 units.

    It may be as large as 1e12 at the default precision. A larger one may be a failed bound.
    """
    axes = _axes(a, axis)
    terms, count, divisor = _deviations(a, axes, ddof, correction)
    scale = variance_scale([a], count, divisor)
    return _reduced(squares.divided(terms, divisor, scale), axes, keepdims)


@implements(np.std)
def std(
    a: Tensor,
    axis: Axes = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Tensor:
    """The standard deviation of any values, to 1e-5 of its size and two units.

    That holds also where the variance is too large or too small to be held.
    """
    axes = _axes(a, axis)
    terms, count, divisor = _deviations(a, axes, ddof, correction)
    return _reduced(
        squares.root(terms, length_scale([a], count / divisor), divisor), axes, keepdims
    )


@implements(np.cov)
def cov(
    m: Operand,
    y: Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Tensor:
    """The covariance matrix, exactly symmetric. Range and error are those of `var`."""
    tables, given = [], [m] if y is None else [m, y]
    for table in unify(*given, growth=4)[0]:
        if len(table.shape) > 2:
            raise ShapeError(f"cov takes one or two axes, not shape {table.shape}")
        flip = not rowvar and len(table.shape) == 2
        tables.append(table.rearrange(np.transpose if flip else np.atleast_2d))
    x = tables[0].linear(lambda *parts: np.concatenate(parts), *tables[1:])
    divisor = _freedom(x.shape[1], int(not bias) if ddof is None else ddof)
    scale = variance_scale(given, x.shape[1], divisor)
    return Tensor(squares.scatter(squares.centred(x, (1,)), divisor, scale).rearrange(np.squeeze))


def _vector_norm(x: Tensor, order: Any, axes: tuple[int, ...]) -> Fixed:
    """The axes stay, with length 1."""
    count = squares.count(x.precise, axes)
    if order == 2:
        return squares.root(squares.squares(x.precise, axes), length_scale([x], count))
    if isinstance(order, str) or not (order == 0 or order >= 1 or order == -math.inf):
        raise UnsupportedError(f"a norm of order {order!r} is not supported on secret vectors")
    if order == 0:
        return real(np.sum(x != 0, axes, keepdims=True))
    sizes: Any = abs(x.astype(FLOAT))
    if order == 1 or (order > 0 and not count):
        return sum_(sizes, axes, keepdims=True).precise
    largest: Tensor = (np.max if order > 0 else np.min)(sizes, axes, keepdims=True)
    if math.isinf(order):
        return largest.precise
    shares = Tensor(powers.divide(sizes.precise, largest.precise, None, 1))
    result: Tensor = largest * (shares**order).sum(axes, keepdims=True) ** (1 / order)
    return result.precise


@implements("norm")
def norm(x: Tensor, p: Any = 2, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The norm of all the values along the axes, for p = 0, p ≥ 1 or ±inf. 'fro' is 2.

    For p = 2 it is right to 1e-5 of its size and two units, for any values. For p = 0, 1 and ±inf
    it is exact. For others it goes through `power`, once for each value.
    """
    axes = _axes(x, axis)
    return _reduced(_vector_norm(x, 2 if p in (None, "fro") else p, axes), axes, keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Tensor, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    """As `norm`."""
    return norm(x, ord, axis, keepdims)


@implements(np.linalg.norm)
def linalg_norm(x: Tensor, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """A vector's `norm`, or a matrix's of order 'fro', ±1 or ±inf, with the same errors."""
    axes = _axes(x, axis)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ShapeError("a norm is taken over one axis or two")
    if ord is None or (len(axes) == 2 and ord == "fro"):
        return norm(x, 2, axes, keepdims)
    if len(axes) == 1:
        return _reduced(_vector_norm(x, ord, axes), axes, keepdims)
    if ord not in (1, -1, math.inf, -math.inf):
        raise UnsupportedError(f"a norm of order {ord!r} is not supported on secret matrices")
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = Tensor(_vector_norm(x, 1, (summed,)))
    return _reduced(_vector_norm(sums, ord * math.inf, (compared,)), axes, keepdims)


@implements(np.hypot)
def hypot(x: Operand, y: Operand) -> Tensor:
    """sqrt(x² + y²) for any x and y, to 1e-5 of its size and two units."""
    (first, second), _ = unify(x, y)
    pair = first.linear(lambda *parts: np.array(np.broadcast_arrays(*parts)), second)
    return Tensor(squares.root(squares.squares(pair, (0,)), length_scale((x, y), 2))[0])


def is_floor(eps: float, x: Tensor) -> bool:
    """Whether `eps` can be above a length of these values that is not 0."""
    return eps > math.ldexp(1, -max(x.precise.scale, x.engine.precision))


def length_of(x: Fixed, axes: tuple[int, ...], divisor: float = 1) -> squares.Length:
    return squares.Length(squares.squares(x, axes), x.scale, divisor)


@operation("normalize")
def normalize(x: Tensor, p: float, axis: Axes, eps: float) -> Tensor:
    """x / max(its norm, eps), and 0 for a vector of zeros."""
    axes = _axes(x, axis)
    if p == 2:
        length = length_of(x.precise, axes)
        if is_floor(eps, x):
            length.raised(eps)
        return Tensor(length.into(x.precise, 2))
    size: Any = Tensor(_vector_norm(x, p, axes))
    size = np.maximum(size, eps) if is_floor(eps, x) else size
    return Tensor(powers.divide(x.precise, size.precise, None, 2 if p >= 1 else None))


@operation("cdist")
def cdist(x: Tensor, y: Tensor) -> Tensor:
    """The Euclidean distance of each row of x from each row of y."""
    (first, second), _ = unify(x, y)
    scale = length_scale((x, y), first.shape[-1])
    return Tensor(squares.root(squares.distances(first, second), scale))
