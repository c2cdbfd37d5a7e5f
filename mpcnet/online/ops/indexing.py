"""Reading and writing elements by index. For what a secret index costs and gives, see `lookup`."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from mpcnet.errors import ShapeError, UnsupportedError
from mpcnet.online.dispatch import implements
from mpcnet.online.ops import lookup
from mpcnet.online.ops.comparisons import where
from mpcnet.online.ops.operands import (
    Operand,
    as_array,
    cast,
    dtype_of,
    is_finer,
    rearranged,
    refuse,
)
from mpcnet.online.tensor import BOOL, Tensor

_ALL = slice(None)


def _copied(item: Any) -> Any:
    """A copy of an index, so that later changes to the caller's list or array do not affect it."""
    if isinstance(item, np.ndarray):
        return item.copy()
    if isinstance(item, list | tuple | range):
        array = np.array(item)
        return array if array.size else array.astype(np.intp)
    return item


def _items(index: Any) -> tuple[tuple[Any, ...], bool]:
    """An index as a tuple, and whether it has only integers, slices, None and the ellipsis."""
    items = index if isinstance(index, tuple) else (index,)
    for item in items:
        if not (item is None or item is ... or isinstance(item, int | slice | np.integer)):
            return tuple(map(_copied, items)), False
    return items, True


def _places(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _axes_used(items: tuple[Any, ...]) -> int:
    masks = [np.ndim(item) for item in items if np.asarray(item).dtype == bool]
    return sum(item is not None and item is not ... for item in items) + sum(masks) - len(masks)


def _read_secretly(x: Tensor, items: tuple[Any, ...], at: int) -> Tensor:
    index, before, after = items[at], items[:at], items[at + 1 :]
    if index.dtype == BOOL:
        raise UnsupportedError(
            "reading by a secret mask would reveal how many elements it picks: use np.where"
        )
    if any(isinstance(item, Tensor) for item in after):
        raise UnsupportedError("only one index can be secret: use x.ravel()[i * columns + j]")
    if all(item is None or item is ... or isinstance(item, slice) for item in before + after):
        table = x[(*before, _ALL, *after)]
        trailing = any(item is ... for item in before)
        return lookup.look_up(table, index, -1 - len(after) if trailing else at)
    places = _places(x.shape)[(*before, np.zeros(index.shape, np.intp), *after)]
    trailing = any(item is ... for item in before)
    axis = x.ndim - 1 - _axes_used(after) if trailing else _axes_used(before)
    line = np.arange(index.size).reshape(-1, *[1] * (x.ndim - 1 - axis))
    numbers = np.broadcast_to(line, (*x.shape[:axis], index.size, *x.shape[axis + 1 :]))
    return lookup.gather(x, index, axis, places, numbers[(*before, _places(index.shape), *after)])


@implements(operator.getitem)
def getitem(x: Tensor, index: Any) -> Tensor:
    """One of the indices may be a secret integer tensor."""
    items, basic = _items(index)
    if basic:
        return x.view_through(lambda array: array[items])
    for at, item in enumerate(items):
        if isinstance(item, Tensor):
            return _read_secretly(x, items, at)
    return rearranged(lambda array: array[items], x)


def _write_secretly(x: Tensor, items: tuple[Any, ...], value: Any) -> None:
    mask = items[0]
    if len(items) > 1 or mask.dtype != BOOL:
        raise UnsupportedError("assignment at a secret index is not supported: use np.where")
    if mask.shape != x.shape[: mask.ndim]:
        raise ShapeError(f"a mask of shape {mask.shape} does not fit shape {x.shape}")
    rest = x.shape[mask.ndim :]
    if value.ndim > len(rest) + 1 or (value.ndim > len(rest) and len(value) != 1):
        raise UnsupportedError("a secret mask takes one value for all its places: use np.where")
    np.broadcast_to(value, (1, *rest))
    chosen = where(mask.reshape(mask.shape + (1,) * len(rest)), value, x)
    x.assign(chosen.reshape(x.shape))


def _shares_scale(x: Tensor, value: Operand) -> bool:
    """Whether a write must find a scale that also holds the other elements of a view's owner."""
    return x.is_view and (is_finer(x) or is_finer(value))


@implements(operator.setitem)
def setitem(x: Tensor, index: Any, value: Operand) -> None:
    """The index is public, or a secret mask. A public infinity is stored as a mask value."""
    items, basic = _items(index)
    value = cast(value, x.dtype)
    if not basic and any(isinstance(item, Tensor) for item in items):
        _write_secretly(x, items, value)
        return

    def write(array: Any, values: Any) -> Any:
        array = array.copy()
        array[items] = values
        return array

    whole = basic and all(item is ... or item == _ALL for item in items)
    if whole and not _shares_scale(x, value):  # the old bound goes too
        new: Any = value if isinstance(value, Tensor) else np.full_like(x, value, shape=value.shape)
        shape = x.shape
        x.assign(rearranged(lambda part: write(np.empty(shape, part.dtype), part), new))
    else:
        x.assign(rearranged(write, x, value))


@implements(np.copyto)
def copyto(dst: Tensor, src: Operand) -> None:
    if not isinstance(dst, Tensor):
        raise UnsupportedError("a public array cannot take secret values: write a = a + x")
    if (
        isinstance(src, Tensor)
        and (src.shape, src.dtype) == (dst.shape, dst.dtype)
        and not _shares_scale(dst, src)
    ):
        dst.assign(src)
    elif dtype_of(dst, src) != dst.dtype:
        raise UnsupportedError(f"{dtype_of(src)} values do not fit in place into {dst.dtype}")
    else:
        setitem(dst, ..., src)


@implements(np.take)
def take(
    a: Operand, indices: Any, axis: int | None = None, out: None = None, mode: Any = "raise"
) -> Tensor:
    """The indices may be secret, with the default mode. For a public table, see `look_up`."""
    refuse(out=out)
    if not isinstance(indices, Tensor):
        indices = _copied(indices)
        return rearranged(lambda array: np.take(array, indices, axis, mode=mode), a)
    refuse(mode=None if mode == "raise" else mode)
    return lookup.look_up(as_array(a).ravel() if axis is None else a, indices, axis or 0)


@implements(np.take_along_axis)
def take_along_axis(arr: Operand, indices: Any, axis: int | None = -1) -> Tensor:
    """The array, the indices or both may be secret."""
    if not isinstance(indices, Tensor):
        indices = _copied(indices)
        return rearranged(lambda array: np.take_along_axis(array, indices, axis), arr)
    table = as_array(arr).ravel() if axis is None else as_array(arr)
    axis = normalize_axis_index(axis or 0, table.ndim)
    places = np.take_along_axis(_places(table.shape), np.zeros(indices.shape, np.intp), axis)
    users = np.broadcast_to(_places(indices.shape), places.shape)
    return lookup.gather(table, indices, axis, places, users)
