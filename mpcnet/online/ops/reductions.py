"""Sums and other reductions along axes. None takes `out`, `where` or `initial`."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from mpcnet.errors import ShapeError
from mpcnet.online import graph
from mpcnet.online.dispatch import implements
from mpcnet.online.fixed import CAPACITY, EDGE
from mpcnet.online.functions import floating, squares
from mpcnet.online.ops.operands import as_dtype, cast, rearranged, refuse, result_scale, with_room
from mpcnet.online.tensor import BOOL, FLOAT, INT, Tensor

Axes = int | tuple[int, ...] | None


def axes_of(x: Tensor, axis: Axes) -> tuple[int, ...]:
    if axis is None or (not x.shape and axis in (0, -1)):
        return tuple(range(x.ndim))
    return normalize_axis_tuple(axis, x.ndim)


def axes_first(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """These axes merged into a first one, which is followed by the shape of a reduction."""
    axes = axes_of(x, axis)
    others = [index for index in range(x.ndim) if index not in axes]
    rest = [x.shape[index] for index in others]
    if keepdims:
        rest = [1 if index in axes else size for index, size in enumerate(x.shape)]
    count = math.prod(x.shape[index] for index in axes)
    return rearranged(lambda part: part.transpose([*axes, *others]).reshape(count, *rest), x)


def _numbers(a: Tensor, dtype: Any, out: None) -> Tensor:
    """The elements in the dtype that they are added or multiplied in."""
    refuse(out=out)
    target = (INT if a.dtype == BOOL else a.dtype) if dtype is None else as_dtype(dtype)
    if target == BOOL:
        raise TypeError("dtype bool is not supported here: use any or all")
    result: Tensor = cast(a, target)
    return result


@implements(np.sum)
def sum_(
    a: Tensor, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False
) -> Tensor:
    a = _numbers(a, dtype, out)
    axes = axes_of(a, axis)
    x = with_room(a, math.prod(a.shape[axis] for axis in axes))
    return Tensor(x.sum(axes, keepdims), a.dtype)


@implements(np.mean)
def mean(
    a: Tensor, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False
) -> Tensor:
    """The mean, within a unit. An empty input is an error, and `dtype` can only be a float."""
    refuse(out=out, dtype=None if dtype is None or as_dtype(dtype) == FLOAT else dtype)
    axes = axes_of(a, axis)
    count = math.prod(a.shape[axis] for axis in axes)
    if not count:
        raise ShapeError("there is no mean of no elements")
    x = with_room(a, 2)
    scale = result_scale([a], lambda size: 2 * size, x.scale + count.bit_length())
    if count & (count - 1) or x.bound * count > CAPACITY:
        result = squares.mean(x.within(CAPACITY >> scale - x.scale, EDGE), axes, scale)
        return Tensor(result if keepdims else result.rearrange(lambda part: part.squeeze(axes)))
    return Tensor(x.sum(axes, keepdims).times(1 / count, scale))


def _joined(first: Any, second: Any) -> Any:
    """Two tensors, or two `Fixed`, one after the other."""
    if isinstance(first, Tensor):
        return np.concatenate([first, second])
    return first.linear(lambda *both: np.concatenate(both), second)


def _tree(line: Any, times: Callable[[Any, Any], Any]) -> Any:
    while (count := line.shape[0]) > 1:
        half = count // 2
        product = times(line[:half], line[half : 2 * half])
        line = _joined(product, line[-1:]) if count % 2 else product
    return line


def _prefixes(line: Any, times: Callable[[Any, Any], Any]) -> Any:
    """Sklansky's network, which multiplies ever longer runs."""
    count, span = line.shape[0], 1
    while span < count:
        places = np.arange(count)
        upper = places[places & span != 0]
        places[upper] = count + np.arange(len(upper))
        line = _joined(line, times(line[upper], line[upper // span * span - 1]))[places]
        span *= 2
    return line


def _multiplied(line: Tensor, combine: Callable[..., Any]) -> Tensor:
    """More than two floats are multiplied in floating point. A gradient is that of fixed point."""
    if line.dtype != FLOAT or len(line) <= 2 or not line.size:
        plain: Tensor = combine(line, operator.mul)
        return plain
    value = Tensor(floating.product(line.detach().precise, combine))
    if line.requires_grad and graph.is_grad_enabled():
        plain = combine(line, operator.mul)
        value = value + (plain - plain.detach())
    return value


@implements(np.prod)
def prod(
    a: Tensor, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False
) -> Tensor:
    line: Any = axes_first(_numbers(a, dtype, out), axis, keepdims)
    if not len(line):
        return line.sum(0) + 1  # type: ignore[no-any-return]
    return rearranged(lambda part: part[0], _multiplied(line, _tree))


@implements(np.cumsum)
def cumsum(a: Tensor, axis: int | None = None, dtype: Any = None, out: None = None) -> Tensor:
    a = _numbers(a, dtype, out)
    shape = a.shape if a.shape and axis is not None else (a.size,)
    index = normalize_axis_index(axis or 0, len(shape))
    x = with_room(a, shape[index]).reshape(shape)
    return Tensor(x.linear(lambda part: part.cumsum(index), growth=x.shape[index]), a.dtype)


@implements(np.cumprod)
def cumprod(a: Tensor, axis: int | None = None, dtype: Any = None, out: None = None) -> Tensor:
    a = _numbers(a, dtype, out)
    whole = a if a.shape and axis is not None else a.ravel()
    index = normalize_axis_index(axis or 0, whole.ndim)
    line = _multiplied(whole.swapaxes(0, index), _prefixes)
    return rearranged(lambda part: part.swapaxes(0, index), line)


@implements(np.trace)
def trace(
    a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None
) -> Tensor:
    return sum_(a.diagonal(offset, axis1, axis2), -1, dtype, out)


@implements(np.count_nonzero)
def count_nonzero(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The count is a secret integer."""
    return sum_(cast(a, BOOL), axis, keepdims=keepdims)


@implements(np.any)
def any_(a: Tensor, axis: Axes = None, out: None = None, keepdims: bool = False) -> Tensor:
    return sum_(cast(a, BOOL), axis, None, out, keepdims) > 0


@implements(np.all)
def all_(a: Tensor, axis: Axes = None, out: None = None, keepdims: bool = False) -> Tensor:
    return ~any_(~cast(a, BOOL), axis, out, keepdims)
