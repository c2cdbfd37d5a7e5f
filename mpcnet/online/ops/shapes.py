"""Rearranging, joining, splitting and filling tensors. Only a change of dtype has any traffic.

NumPy's own functions do the work on the shares, so each takes only the arguments that leave it a
pure rearrangement, whatever the strides.
"""

import math
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from mpcnet.errors import ShapeError
from mpcnet.online.dispatch import call, implements
from mpcnet.online.ops.operands import (
    Operand,
    as_array,
    as_dtype,
    cast,
    real,
    rearranged,
    refuse,
    to_fixed,
)
from mpcnet.online.tensor import BOOL, FLOAT, INT, Tensor

Function = Callable[..., Any]

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _register(apply: Callable[[Function, Any], Tensor], functions: dict[Function, str]) -> None:
    """Each function comes with its parameters: the array, then those that may be passed on."""

    def register(function: Function, first: str, *names: str) -> None:
        @implements(function)
        def run(*args: Any, **options: Any) -> Tensor:
            a, *rest = args or [options.pop(first)]
            if len(rest) > len(names):
                raise TypeError(f"on secret tensors it takes only {', '.join([first, *names])}")
            if options:
                refuse(**{key: options.pop(key) for key in list(options) if key not in names})
            return apply(lambda array: function(array, *rest, **options), a)

    for function, parameters in functions.items():
        register(function, *parameters.split())


_register(
    lambda function, a: a.view_through(function),
    {
        np.matrix_transpose: "x",
        np.swapaxes: "a axis1 axis2",
        np.moveaxis: "a source destination",
        np.squeeze: "a axis",
        np.expand_dims: "a axis",
        np.broadcast_to: "array shape",
        np.flip: "m axis",
        np.fliplr: "m",
        np.flipud: "m",
        np.diagonal: "a offset axis1 axis2",
        np.diag: "v k",
        np.atleast_1d: "a",
        np.atleast_2d: "a",
    },
)
_register(
    rearranged,
    {
        np.tile: "A reps",
        np.repeat: "a repeats axis",
        np.roll: "a shift axis",
        np.tril: "m k",
        np.triu: "m k",
        np.delete: "arr obj axis",
    },
)
_register(
    lambda function, arrays: rearranged(lambda *parts: function(parts), *arrays),
    {
        np.concatenate: "arrays axis",
        np.stack: "arrays axis",
        np.vstack: "tup",
        np.hstack: "tup",
        np.column_stack: "tup",
    },
)


@implements(np.transpose)
def transpose(a: Tensor, axes: Any = None) -> Tensor:
    return a.view_through(methodcaller("transpose", axes))


@implements(np.append)
def append(arr: Operand, values: Operand, axis: int | None = None) -> Tensor:
    return rearranged(lambda *parts: np.concatenate(parts, axis), arr, values)


def _order(order: str) -> Any:
    if order not in ("C", "F"):
        raise TypeError(f"order {order!r} is not supported on secret tensors: use 'C' or 'F'")
    return order


@implements(np.reshape)
def reshape(a: Tensor, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    """The order is "C" or "F", and `copy=False` is not supported."""
    refuse(copy=None if copy else copy)
    if _order(order) == "F":  # so that a copy is laid out as NumPy's is
        return reshape(a.T, np.ravel(shape)[::-1].tolist(), copy=copy).T
    return (a.copy() if copy else a).view_through(lambda array: array.reshape(shape))


@implements(np.ravel)
def ravel(a: Tensor, order: str = "C") -> Tensor:
    """The order is "C" or "F"."""
    checked = _order(order)
    return a.view_through(lambda array: array.ravel(checked))


@implements("flatten")
def flatten(a: Tensor, start: int, end: int, order: str) -> Tensor:
    start, end = (normalize_axis_index(axis, max(a.ndim, 1)) for axis in (start, end))
    if start > end:
        raise ShapeError("flatten needs start_dim to come before end_dim")
    shape = (*a.shape[:start], math.prod(a.shape[start : end + 1]), *a.shape[end + 1 :])
    checked = _order(order)
    return rearranged(lambda array: array.reshape(shape, order=checked), a)


@implements("expand")
def expand(a: Tensor, sizes: Sequence[int]) -> Tensor:
    own = (-1,) * (len(sizes) - a.ndim) + a.shape
    if len(own) > len(sizes):
        raise ShapeError(f"expand needs a size for each axis of shape {a.shape}")
    shape = [kept if size == -1 else size for size, kept in zip(sizes, own, strict=True)]
    return a.view_through(lambda array: np.broadcast_to(array, shape))


def _pieces(a: Tensor, edges: Sequence[Any], axis: int) -> list[Tensor]:
    before = (slice(None),) * normalize_axis_index(axis, a.ndim)
    bounds = zip([0, *edges], [*edges, None], strict=True)
    return [a[(*before, slice(start, stop))] for start, stop in bounds]


def _splitting(function: Function) -> None:
    @implements(function)
    def run(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
        edges = np.asarray(indices_or_sections)
        if not edges.ndim:
            pieces = function(np.empty(ary.shape[axis], bool), indices_or_sections)
            edges = np.cumsum([len(piece) for piece in pieces[:-1]], dtype=int)
        return _pieces(ary, edges.tolist(), axis)


_splitting(np.split)
_splitting(np.array_split)


@implements("split")
def split(a: Tensor, split_size: int | Sequence[int], axis: int = 0) -> tuple[Tensor, ...]:
    """PyTorch's: pieces of this size, or of these sizes. `np.split` counts pieces instead."""
    length = a.shape[axis]
    if isinstance(split_size, Sequence):
        if sum(split_size) != length or min(split_size, default=-1) < 0:
            raise ShapeError(f"split needs sizes that add up to {length}")
        return tuple(_pieces(a, np.cumsum(split_size)[:-1].tolist(), axis))
    if split_size < 1:
        raise ShapeError("split needs a size of 1 or more")
    return tuple(_pieces(a, range(split_size, length, split_size), axis))


@implements("chunk")
def chunk(a: Tensor, chunks: int, axis: int = 0) -> tuple[Tensor, ...]:
    """PyTorch's: at most this many pieces, all of one size but the last."""
    if chunks < 1:
        raise ShapeError("chunk needs 1 piece or more")
    return split(a, -(-a.shape[axis] // chunks) or [0] * chunks, axis)


@implements(np.pad)
def pad(
    array: Tensor, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None
) -> Tensor:
    """The modes are constant, edge, reflect, symmetric and wrap. A constant may be secret."""
    if mode not in _PAD_MODES:
        raise TypeError(f"mode {mode!r} is not supported: use one of {', '.join(_PAD_MODES)}")
    if constant_values is None:
        return rearranged(lambda part: np.pad(part, pad_width, mode), array)
    return rearranged(
        lambda part, values: np.pad(part, pad_width, mode, constant_values=values),
        array,
        cast(constant_values, array.dtype),
    )


@implements(np.full_like)
def full_like(a: Tensor, fill_value: Operand, dtype: Any = None, *, shape: Any = None) -> Tensor:
    """The value may be secret."""
    target = a.dtype if dtype is None else as_dtype(dtype)
    value = cast(fill_value, target)
    if not isinstance(value, Tensor):
        value = Tensor(to_fixed(a.engine, value, target), target)
    return rearranged(
        lambda part: np.broadcast_to(part, a.shape if shape is None else shape), value
    )


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Tensor, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def ones_like(a: Tensor, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return full_like(a, 1, dtype, shape=shape)


@implements(np.shape)
def shape_(a: Tensor) -> tuple[int, ...]:
    return a.shape


@implements(np.ndim)
def ndim(a: Tensor) -> int:
    return a.ndim


@implements(np.size)
def size(a: Tensor, axis: Any = None) -> int:
    return np.size(np.broadcast_to(0, a.shape), axis)


@implements(np.copy)
def copy(a: Tensor, order: str = "C") -> Tensor:
    """The order is "C"."""
    refuse(order=None if order == "C" else order)
    return Tensor(a.precise, a.dtype).typed_like(a)


@implements(np.positive)
def positive(x: Tensor) -> Tensor:
    return Tensor(x.precise, x.dtype)


@implements(np.astype)
def astype(x: Tensor, dtype: Any, *, copy: bool = True) -> Tensor:
    """Every float type gives float64 and every integer type int64, so nothing wraps."""
    target = as_dtype(dtype)
    if target == x.dtype:
        return Tensor(x.precise, target) if copy else x
    if target == FLOAT:
        return Tensor(real(x))
    if target == BOOL:
        return x != 0
    return Tensor(call(np.trunc, x).fixed.rescale(0) if x.dtype == FLOAT else x.fixed, INT)


@implements(np.diff)
def diff(a: Operand, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise ShapeError("diff needs an order of 0 or more")
    if n == 0:
        return a
    x = as_array(a)
    axis = normalize_axis_index(axis, x.ndim)
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    pieces = [as_array(piece) for piece in (prepend, x, append) if piece is not None]
    x = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in pieces], axis)
    before = (slice(None),) * axis
    for _ in range(n):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x
