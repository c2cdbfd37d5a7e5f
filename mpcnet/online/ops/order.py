"""Extremes and order. Values are compared as encoded, so exactly."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from mpcnet.errors import ShapeError
from mpcnet.online.dispatch import implements
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import maxima, order
from mpcnet.online.ops.operands import refuse
from mpcnet.online.ops.reductions import Axes, axes_first
from mpcnet.online.tensor import BOOL, INT, Tensor


class Ranked(NamedTuple):
    values: Tensor
    indices: Tensor


def lined_up(a: Tensor, axis: Axes, keepdims: bool, name: str) -> Tensor:
    line = axes_first(a, axis, keepdims)
    if not len(line):
        raise ShapeError(f"there is no {name} of no elements")
    return line


@implements(np.max, np.amax)
def max_(a: Tensor, axis: Axes = None, out: None = None, keepdims: bool = False) -> Tensor:
    refuse(out=out)
    line = lined_up(a, axis, keepdims, "maximum")
    return line.any(0) if a.dtype == BOOL else Tensor(maxima.largest(line.precise), a.dtype)


@implements(np.min, np.amin)
def min_(a: Tensor, axis: Axes = None, out: None = None, keepdims: bool = False) -> Tensor:
    refuse(out=out)
    line = lined_up(a, axis, keepdims, "minimum")
    return line.all(0) if a.dtype == BOOL else Tensor(-maxima.largest(-line.precise), a.dtype)


def _one_axis(a: Tensor, axis: int | None) -> int | None:
    if axis is not None:
        axis = normalize_axis_index(axis, max(a.ndim, 1))
    return axis if a.ndim else None


@implements(np.argmax)
def argmax(a: Tensor, axis: int | None = None, out: None = None, keepdims: bool = False) -> Tensor:
    """The position of the maximum as a secret integer. Among ties it is the first."""
    refuse(out=out)
    line = lined_up(a, _one_axis(a, axis), keepdims, "maximum")
    return Tensor(maxima.first_largest(line.precise), INT)


@implements(np.argmin)
def argmin(a: Tensor, axis: int | None = None, out: None = None, keepdims: bool = False) -> Tensor:
    """The position of the minimum as a secret integer. Among ties it is the first."""
    refuse(out=out)
    line = lined_up(a, _one_axis(a, axis), keepdims, "minimum")
    return Tensor(maxima.first_largest(-line.precise), INT)


def with_axis_first(a: Tensor, axis: int | None) -> tuple[Fixed, Callable[[Fixed], Fixed]]:
    """The values with this axis first, and the function that moves it back."""
    if axis is None:
        return a.precise.reshape((a.size,)), lambda x: x
    index = normalize_axis_index(axis, a.ndim)

    def swap(x: Fixed) -> Fixed:
        return x.rearrange(lambda part: part.swapaxes(0, index))

    return swap(a.precise), swap


def check_kind(kind: Any, stable: bool | None) -> None:
    np.sort([], kind=kind, stable=stable)


@implements(np.sort)
def sort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    """The kind does not matter: the length decides between a network and a shuffle."""
    check_kind(kind, stable)
    line, back = with_axis_first(a, axis)
    return Tensor(back(order.ascending(line)), a.dtype)


@implements(np.argsort)
def argsort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    """Always stable, and otherwise as `sort`."""
    check_kind(kind, stable)
    line, back = with_axis_first(a, _one_axis(a, axis))
    return Tensor(back(order.least(line, line.shape[0])[1]), INT)


@implements("topk")
def topk(a: Tensor, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    """PyTorch's. The result is always sorted, and ties keep their order."""
    line, back = with_axis_first(a, operator.index(axis))
    if not 0 <= (k := operator.index(k)) <= line.shape[0]:
        raise ShapeError(f"topk cannot take {k} of {line.shape[0]} elements")
    values, positions, _ = order.least(-line if largest else line, k)
    return Ranked(
        Tensor(back(-values if largest else values), a.dtype), Tensor(back(positions), INT)
    )


@implements(np.median)
def median(a: Tensor, axis: Axes = None, out: None = None, *, keepdims: bool = False) -> Tensor:
    """The median, which costs a sort. An empty input is an error."""
    refuse(out=out)
    line = sort(lined_up(a, axis, keepdims, "median"), 0)
    return line[(len(line) - 1) // 2 : len(line) // 2 + 1].mean(0)
