"""Searches and histograms, which all count the values that lie below some limits."""

import operator
from typing import Any

import numpy as np

from mpcnet.errors import ShapeError, UnsupportedError
from mpcnet.online.dispatch import implements
from mpcnet.online.fixed import CAPACITY, Fixed, encode
from mpcnet.online.functions import order
from mpcnet.online.ops.comparisons import neighbours
from mpcnet.online.ops.operands import (
    Operand,
    as_array,
    cast,
    dtype_of,
    engine_of,
    public,
    refuse,
    summand_scale,
    unify,
)
from mpcnet.online.ops.scatter import scattered
from mpcnet.online.tensor import FLOAT, INT, Tensor

_PAIRS = 24  # comparisons that cost as much as sorting one value
_AT_ONCE = 1 << 21  # comparisons, which bounds the memory


def _below(values: Any, limits: Any, ties: bool, weights: Any = None) -> Any:
    """For each limit, the number or the weight of the values below it, with `ties` or without.

    Every value is compared with every limit, unless sorting them together is cheaper.
    """
    count, size = len(values), len(limits)
    if count * size > max(_PAIRS * (count + size), 1 << 16):
        return _by_sorting(values, limits, ties, weights)
    total: Any = None
    step = max(_AT_ONCE // max(size, 1), 1)
    for rows in (slice(start, start + step) for start in range(0, max(count, 1), step)):
        hits = values[rows, None] <= limits if ties else values[rows, None] < limits
        part = (hits if weights is None else hits * weights[rows, None]).sum(0)
        total = part if total is None else total + part
    return total


def _keys(values: Any, limits: Any, ties: bool) -> list[Fixed]:
    """Both at one scale. Public ones are rounded in the direction that keeps each comparison."""
    if isinstance(values, Tensor) and isinstance(limits, Tensor):
        return unify(values, limits)[0]
    turned = isinstance(limits, Tensor)
    secret, known = (limits, values) if turned else (values, limits)
    x = secret.precise.within(CAPACITY - 1)  # so that a public number can lie beyond all of them
    integers = neighbours(Tensor(x, secret.dtype), known)[ties == turned]
    other = Fixed.public(x.engine, integers, 0).shifted(-x.scale)
    return [other, x] if turned else [x, other]


def _by_sorting(values: Any, limits: Any, ties: bool, weights: Any) -> Tensor:
    """The sort is stable, so what is put first comes first among equals."""
    engine, count, size = engine_of(values, limits), len(values), len(limits)
    turn = slice(None, None, 1 if ties else -1)
    first, second = _keys(values, limits, ties)[turn]
    amounts = [np.ones(count, int) if weights is None else weights, np.zeros(size, int)]
    (column,), dtype = unify(np.concatenate(amounts[turn]), engine=engine)
    positions = Fixed.public(engine, np.arange(count + size), 0)
    _, positions, ordered = order.sort_by(first.linear(np.append, second), positions, column)
    (totals,) = order.move_to(positions, Tensor(ordered, dtype).cumsum().precise)
    totals = totals[count:] if ties else totals[:size]
    return Tensor(totals.assume(count) if weights is None else totals, dtype)


def _line(x: Operand, name: str) -> Any:
    if (line := as_array(x)).ndim != 1:
        raise ShapeError(f"{name} must have one axis, not shape {line.shape}")
    return line


def _weights(weights: Operand | None, values: Any) -> Any:
    if weights is not None and (shape := as_array(weights).shape) != values.shape:
        raise ShapeError(f"the weights have shape {shape}, and the values {values.shape}")
    return None if weights is None else as_array(weights).ravel()


def _in_units(weights: Any, values: Tensor, limits: int) -> tuple[Any, int]:
    """Public floats as integers, and their scale. Other weights stay as they are."""
    terms = len(values) + limits
    scale = None if weights is None else summand_scale(values.engine, weights, terms)
    return (encode(weights, scale)[0], scale) if scale else (weights, 0)


@implements(np.searchsorted)
def searchsorted(a: Operand, v: Operand, side: str = "left", sorter: None = None) -> Tensor:
    """Secret integers. Either operand may be secret, and `a` need not be in order."""
    refuse(sorter=sorter)
    np.searchsorted([], [], side)  # type: ignore[call-overload]
    wanted = as_array(v)
    result: Tensor = _below(_line(a, "a"), wanted.ravel(), side == "right").reshape(wanted.shape)
    return result


@implements(np.digitize)
def digitize(x: Operand, bins: Operand, right: bool = False) -> Tensor:
    """Secret integers. Secret bins that both rise and fall are refused before any result."""
    edges = _line(bins, "bins")
    if not isinstance(edges, Tensor):
        np.digitize([], edges)
    places: Any = searchsorted(edges, x, "left" if right else "right")
    if len(edges) < 2:
        return places  # type: ignore[no-any-return]
    falls = (edges[1:] < edges[:-1]).any()
    if isinstance(edges, Tensor):
        both = falls & (edges[1:] > edges[:-1]).any()
        edges.engine.monitor.require(both.precise, "the bins of digitize are not in order")
    result: Any = np.where(falls, len(edges) - places, places)
    return Tensor(result.precise.assume(len(edges)), INT)


@implements(np.bincount)
def bincount(x: Operand, /, weights: Operand | None = None, minlength: int = 0) -> Tensor:
    """For secret x the result has `minlength` entries, and any other value of x is refused."""
    labels, size = _line(x, "x"), operator.index(minlength)
    if dtype_of(labels) == FLOAT:
        raise UnsupportedError("bincount takes integers: convert them with astype(int)")
    amounts: Any = _weights(weights, labels)
    if weights is not None:
        amounts = cast(amounts, FLOAT)
    if not isinstance(labels, Tensor):
        return scattered(amounts, labels.astype(int), np.bincount(labels, None, size).shape)
    if size < 1:
        raise ShapeError("bincount needs minlength, since the largest value is secret")
    numbers, (amounts, scale) = cast(labels, INT), _in_units(amounts, labels, size + 1)
    totals = _below(numbers, np.arange(size + 1), False, amounts)
    ends = totals if amounts is None else _below(numbers, np.array([0, size]), False)
    outside = len(labels) - (ends[-1] - ends[0])
    labels.engine.monitor.require(outside.precise, f"bincount got a value outside 0 to {size - 1}")
    return _steps(totals, len(labels) if amounts is None else None, scale)


def _steps(totals: Any, most: int | None, scale: int) -> Tensor:
    steps: Tensor = totals[1:] - totals[:-1]
    if scale:
        return Tensor(steps.precise.shifted(-scale))
    return steps if most is None else Tensor(steps.precise.assume(most), INT)


@implements(np.histogram)
def histogram(
    a: Operand,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Operand | None = None,
) -> tuple[Tensor, np.ndarray]:
    """The secret counts and the public edges. It needs the edges, or their number and `range`."""
    if isinstance(bins, str) or (np.ndim(bins) == 0 and range is None):
        raise UnsupportedError(
            "histogram needs the edges as bins, or their number and a range, since the extremes "
            "are secret"
        )
    limits = [] if range is None else list(range)
    if any(isinstance(x, Tensor) for x in (bins, *limits)):
        raise UnsupportedError("histogram takes public bins: for secret ones, use np.searchsorted")
    edges, values = public(np.histogram_bin_edges([], bins, range)), as_array(a)
    amounts, values = _weights(weights, values), values.ravel()
    if len(edges) < 2:
        raise ShapeError("histogram needs at least two edges")
    if isinstance(values, Tensor):
        amounts, scale = _in_units(amounts, values, len(edges))
        parts = values.engine.together(
            lambda: _below(values, edges[:-1], False, amounts),
            lambda: _below(values, edges[-1:], True, amounts),
        )
        counts = _steps(np.concatenate(parts), len(values) if amounts is None else None, scale)
    else:
        inside = np.flatnonzero((values >= edges[0]) & (values <= edges[-1]))
        places = np.searchsorted(edges[:-1], values[inside], "right") - 1
        counts = scattered(amounts[inside], places, (len(edges) - 1,))
    if density:
        # No step may round what a later one enlarges, so a power of two makes every bin wide.
        widths = np.diff(edges)
        gains = np.ldexp(1.0, np.maximum(1 - np.frexp(widths)[1], 0))
        counts = counts * gains / counts.sum() / (widths * gains)
    return counts, edges
