"""Quantiles, weighted means and correlations, which are right for large values too."""

import math
from functools import partial
from typing import Any

import numpy as np

from mpcnet.errors import RangeError, ShapeError, UnsupportedError
from mpcnet.online.dispatch import implements, operation
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exact, powers, squares
from mpcnet.online.ops import statistics
from mpcnet.online.ops.operands import (
    Operand,
    as_array,
    cast,
    engine_of,
    public,
    refuse,
    result_scale,
    unify,
    with_room,
)
from mpcnet.online.ops.order import lined_up, sort
from mpcnet.online.ops.reductions import Axes, axes_of
from mpcnet.online.tensor import FLOAT, Tensor

_FRACTION = 53  # bits of a public float
_WEIGHT = 54  # the scale of weights whose sum is near 1
_SPREAD = 10  # the bits before the point of a public variable that is correlated
_FINE = 26  # the scale of correlations until they are rounded


@operation("interpolate")
def interpolate(low: Tensor, high: Tensor, part: np.ndarray) -> Tensor:
    """low + part · (high - low), within a unit however far apart the two are."""
    (first, second), _ = unify(low, high, growth=2)
    factors = np.ldexp(part, _FRACTION).astype(np.int64).astype(object)
    step = exact.quotient(second - first, 1 << _FRACTION, factors).shifted(-first.scale)
    return Tensor(first.toward(second, step))


def _quantiles(find: Any, a: Tensor, q: Any, axis: Axes, method: str, keepdims: bool) -> Tensor:
    """NumPy finds the places, since each of its methods interpolates between two neighbours."""
    if isinstance(q, Tensor):
        raise UnsupportedError(f"{find.__name__} takes a public q")
    line = lined_up(a, axis, keepdims, find.__name__)
    places = np.asarray(find(np.arange(len(line)), public(q), method=method))
    line, low = sort(line, 0), np.floor(places).astype(int)
    if places.dtype.kind != "f":
        return line[low].copy()
    if not (part := places - low).any():
        return line[low].astype(FLOAT)
    first, second = (cast(line[x.ravel()], FLOAT) for x in (low, np.ceil(places).astype(int)))
    result = interpolate(first, second, part.reshape(-1, *[1] * (line.ndim - 1)))
    return result.reshape(places.shape + line.shape[1:])


def _by_rank(find: Any) -> None:
    @implements(find)
    def quantile(
        a: Tensor,
        q: Any,
        axis: Axes = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: None = None,
    ) -> Tensor:
        """Within a unit, for one sort however many q there are. An empty input is an error."""
        refuse(out=out, weights=weights)
        return _quantiles(find, a, q, axis, method, keepdims)


_by_rank(np.quantile)
_by_rank(np.percentile)


@operation("weighted mean")
def weighted_mean(a: Operand, weights: Operand, axes: tuple[int, ...]) -> Tensor:
    """The axes stay, with length 1. Along them, the weights have the values' shape.

    Secret weights are first multiplied by the power of two that brings their sum near 1, so only
    the sum of products, which is exact, and the last division are rounded.
    """
    engine = engine_of(a, weights)
    (x,), _ = unify(a, engine=engine)
    scale = result_scale([a], lambda size: 64 * size) if isinstance(a, Tensor) else engine.precision
    if not isinstance(weights, Tensor):
        values = public(weights).astype(np.float64)
        if not (whole := values.sum(axes, keepdims=True)).all():
            raise ShapeError("the weights of average add up to zero")
        values = values / whole
        w = Fixed.public(engine, values, _FRACTION - math.frexp(np.abs(values).max())[1])
        return Tensor(squares.divided(squares.products(x, w, axes), 1, scale))
    w = exact.units(with_room(weights, squares.count(x, axes)))
    total = w.sum(axes, True)
    edges = [1 << bit for bit in range(_WEIGHT + 1)]
    (factor,) = total.negate_where(total.negative()).by_interval(edges, ([0, *edges[::-1]], 0))
    w, total = engine.together(*(partial(z.shifted(-_WEIGHT).product, factor) for z in (w, total)))
    sums = squares.divided(squares.products(x, w, axes), 1, scale)
    return Tensor(powers.divide(sums, total, scale))


@implements(np.average)
def average(
    a: Operand,
    axis: Axes = None,
    weights: Operand | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """To 4e-6 of its size and a few units, and 0 where secret weights add up to zero."""
    values = as_array(a)
    axes = axes_of(values, axis)
    if not (count := math.prod(values.shape[index] for index in axes)):
        raise ShapeError("there is no average of no elements")
    if weights is None:
        result = values.mean(axes, keepdims=keepdims)
        return (result, np.full(result.shape, float(count))[()]) if returned else result
    w = as_array(weights)
    if w.shape != values.shape:
        if axis is None or w.shape != tuple(values.shape[index] for index in axes):
            raise ShapeError(f"weights of shape {w.shape} do not fit these axes of {values.shape}")
        kept = [size if index in axes else 1 for index, size in enumerate(values.shape)]
        w = w.transpose(np.argsort(axes)).reshape(kept)
    result = weighted_mean(values, w, axes)
    shape, result = result.shape, result if keepdims else result.squeeze(axes)
    if not returned:
        return result
    total = np.broadcast_to(cast(w.sum(axes, keepdims=True), FLOAT), shape)
    return result, total.reshape(result.shape).copy()


def _rescaled(rows: np.ndarray) -> np.ndarray:
    """Public variables with the same correlations, and a spread that fixed point holds well."""
    if not np.isfinite(rows).all():
        raise RangeError("a public operand is NaN or infinite")
    gaps = rows.astype(np.float64) - rows[:, :1]
    exponents = np.frexp(np.abs(gaps).max(1, keepdims=True, initial=0))[1]
    return np.asarray(np.ldexp(gaps, _SPREAD - exponents))


def variables(x: Operand, y: Operand | None, rowvar: bool) -> Any:
    """A row for each variable, less its first value, so that a constant one is exactly zero."""
    tables = []
    for table in map(as_array, [x] if y is None else [x, y]):
        if table.ndim > 2:
            raise ShapeError(f"corrcoef takes one or two axes, not shape {table.shape}")
        rows = np.atleast_2d(table if rowvar else table.T) * 1
        known = not isinstance(rows, Tensor) and rows.dtype.kind == "f"
        tables.append(_rescaled(rows) if known else rows)
    rows = np.concatenate(tables)
    if rows.shape[1] < 2:
        raise ShapeError(f"{rows.shape[1]} values have no correlation")
    return rows - rows[:, :1]


@implements(np.corrcoef)
def corrcoef(
    x: Operand, y: Operand | None = None, rowvar: bool = True, *, dtype: Any = None
) -> Tensor:
    """Within 3e-6 for any values, and exactly symmetric. A constant variable has zeros."""
    refuse(dtype=dtype)
    rows = variables(x, y, rowvar)
    count, centred = rows.shape[1], statistics.centred(rows, (1,))
    scores = statistics.length_of(centred, (1,), count).into(centred, math.isqrt(count) + 2)
    rough = squares.scatter(scores, count, _FINE).assume(2 << _FINE)
    # The diagonal shows the error of each standard deviation, and one Newton step removes it.
    fix = (-rough.rearrange(np.diagonal)).plus(3).shifted(-1)
    first, second = np.triu_indices(len(rows))
    both = fix[first].product(fix[second], _FINE)
    upper = rough[first, second].product(both, rows.engine.precision, bound=2 << _FINE)
    places = np.zeros(rough.shape, np.intp)
    places[first, second] = places[second, first] = np.arange(len(first))
    result: Any = Tensor(upper.assume(2 << upper.scale)).clip(-1, 1)
    return Tensor(result.precise[places.squeeze()])
