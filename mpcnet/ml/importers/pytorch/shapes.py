"""PyTorch's operations that make, measure and rearrange tensors, on secrets and public arrays.

A result is a view wherever PyTorch's is, so that writes in place reach the same elements.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from mpcnet.ml.importers import operators as shared
from mpcnet.ml.importers.limits import allowed
from mpcnet.ml.importers.pytorch.indexing import getitem
from mpcnet.ml.layers import module
from mpcnet.online import Tensor
from mpcnet.online.engine import Engine
from mpcnet.online.randomness import Random
from mpcnet.online.tensor import BOOL, FLOAT, INT

Table = dict[str, Callable[..., Any]]

# Fixed point has one width of each kind. The first words of each are those of version 1.
DTYPES = {
    **dict.fromkeys(("float", "half", "bfloat16", "float16", "float32", "float64"), FLOAT),
    **dict.fromkeys(("int", "short", "int8", "int16", "int32", "int64", "uint8"), INT),
    "bool": BOOL,
}


def _sizes(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Both `f(2, 3)` and `f((2, 3))`."""
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


def _dtype(input: Any, floats: str | None = None) -> str:
    """Its type in PyTorch, where floats have the width of the model's weights, if it has any."""
    declared = input.declared if isinstance(input, Tensor) else input.dtype.name
    if floats is None:
        return {"f": "float", "b": "bool"}.get(input.dtype.kind, "int")
    if input.dtype.kind == "f":
        return floats or (isinstance(input, Tensor) and declared) or "float32"
    return declared or str(input.dtype.name)


def _size(input: Any, dim: int | None = None) -> Any:
    return input.shape if dim is None else input.shape[dim]


def cast(input: Any, dtype: Any = None, other: Any = None) -> Any:
    """`to`, whose arguments are a dtype, a tensor that has it, or a device, which is ignored."""
    for given in (dtype, other):
        name = _dtype(given, "") if isinstance(given, Tensor | np.ndarray) else given
        if name in DTYPES and name != _dtype(input, ""):
            same = input.dtype == DTYPES[name] == FLOAT
            result = input[...] if same else input.astype(DTYPES[name])
            if isinstance(result, Tensor):
                result.declared = name
            return result
    return input


def _reshape(input: Any, *sizes: Any, shape: Any = None) -> Any:
    return input.reshape(_sizes(sizes) if shape is None else shape)


def _flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = input.shape or (1,)
    start, end = (normalize_axis_index(axis, len(shape)) for axis in (start_dim, end_dim))
    return input.reshape(*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


def _unflatten(input: Any, dim: int, sizes: Sequence[int]) -> Any:
    axis = normalize_axis_index(dim, input.ndim)
    return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])


def _squeeze(input: Any, dim: Any = None) -> Any:
    axes = range(input.ndim) if dim is None else np.ravel(dim).tolist()
    return np.squeeze(input, tuple(axis for axis in axes if input.shape[axis] == 1))


def _expand(input: Any, *sizes: Any) -> Any:
    wanted = _sizes(sizes)
    own = (-1,) * (len(wanted) - input.ndim) + input.shape
    shape = [kept if size == -1 else size for size, kept in zip(wanted, own, strict=True)]
    return np.broadcast_to(input, allowed(shape))


def _split(tensor: Any, split_size_or_sections: Any, dim: int = 0) -> tuple[Any, ...]:
    length, sizes = tensor.shape[dim], split_size_or_sections
    if not isinstance(sizes, Sequence):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    return shared.split(tensor, sizes, dim)


def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    """PyTorch passes over an empty vector, whatever the others' shapes are."""
    allowed([sum(np.size(x) for x in tensors)])
    return np.concatenate([x for x in tensors if x.shape != (0,)] or tensors, dim)


def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    return _cat([np.expand_dims(x, dim) for x in tensors], dim)


def _tile(input: Any, *sizes: Any) -> Any:
    allowed([input.size, *_sizes(sizes)])
    return np.tile(input, _sizes(sizes))


def _repeat_interleave(input: Any, repeats: Any, dim: int | None = None) -> Any:
    allowed([input.size, np.max(repeats, initial=0)])
    return np.repeat(input, repeats, dim)


def _narrow(input: Any, dim: int, start: int, length: int) -> Any:
    start += input.shape[dim] if start < 0 else 0
    return shared.along_axis(input, dim, slice(start, start + length))


def _index_select(input: Any, dim: int, index: Any) -> Any:
    allowed([input.size // max(input.shape[dim], 1), np.size(index)])
    return np.take(input, index, dim)


def _filled(value: Any, shape: Sequence[int], dtype: str | None, secret: bool) -> Any:
    """A public array, unless a secret will be written into it."""
    if isinstance(value, Tensor):
        return np.broadcast_to(cast(value, dtype), allowed(shape)).copy()
    array = np.full(allowed(shape), value, None if dtype is None else DTYPES[dtype])
    return module.secret(*shared.infinite(array, beside=True)) if secret else array


def _constants(name: str, value: float) -> Table:
    def plain(*sizes: Any, size: Any = None, dtype: Any = None, secret: bool = False) -> Any:
        return _filled(value, _sizes(sizes) if size is None else size, dtype, secret)

    def new(input: Any, *sizes: Any, dtype: Any = None, secret: bool = False) -> Any:
        return _filled(value, _sizes(sizes), dtype or _dtype(input), secret)

    def like(input: Any, *, dtype: Any = None, secret: bool = False) -> Any:
        return _filled(value, input.shape, dtype or _dtype(input), secret)

    return {name: plain, f"new_{name}": new, f"{name}_like": like}


def _arange(*limits: Any, dtype: Any = None, secret: bool = False) -> Any:
    start, end, step = (*limits, 1)[:3] if len(limits) > 1 else (0, *limits, 1)
    shape = allowed([max(math.ceil((end - start) / step), 0)])
    return _filled(start + step * np.arange(*shape), shape, dtype, secret)


def _eye(n: int, m: int | None = None, *, dtype: Any = None, secret: bool = False) -> Any:
    rows, columns = allowed([n, n if m is None else m])
    return _filled(np.eye(rows, columns), (rows, columns), dtype, secret)


def _noise(name: str, draw: Callable[..., Tensor]) -> Table:
    def plain(*sizes: Any, dtype: Any = None) -> Tensor:
        return draw(Random(Engine.current()), 0, 1, allowed(_sizes(sizes)))

    def like(input: Any) -> Tensor:
        return plain(input.shape)

    return {name: plain, f"{name}_like": like}


# Their results are public numbers, on which a model may branch.
MEASURES: Table = {
    "dim": lambda input: input.ndim,
    "dtype": _dtype,
    "is_floating_point": lambda x: DTYPES[x if isinstance(x, str) else _dtype(x)] == FLOAT,
    "len": len,
    "ndim": lambda input: input.ndim,
    "numel": lambda input: math.prod(input if isinstance(input, tuple) else input.shape),
    "shape": lambda input: input.shape,
    "size": _size,
    "trunc_size": lambda size: int(size),
}

# Their results are public arrays, or with `secret=True` secret ones.
MAKERS: Table = {
    **_constants("empty", 0.0),
    **_constants("ones", 1.0),
    **_constants("zeros", 0.0),
    "arange": _arange,
    "eye": _eye,
    "full": lambda size, fill_value, *, dtype=None, secret=False: _filled(
        fill_value, size, dtype, secret
    ),
    "full_like": lambda input, fill_value, *, dtype=None, secret=False: _filled(
        fill_value, input.shape, dtype or _dtype(input), secret
    ),
    "new_full": lambda input, size, fill_value, *, dtype=None, secret=False: _filled(
        fill_value, size, dtype or _dtype(input), secret
    ),
    "tensor": lambda data, *, dtype=None, secret=False: _filled(
        data, np.shape(data), dtype, secret
    ),
}

_CASTS = {"double": "float64", "float": "float32", "half": "float16", "bool": "bool"}
_CASTS |= {"int": "int32", "long": "int64"}

SHAPES: Table = {
    **_noise("rand", Random.uniform),
    **_noise("randn", Random.normal),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **{name: partial(cast, dtype=dtype) for name, dtype in _CASTS.items()},
    **dict.fromkeys(("reshape", "view"), _reshape),
    **dict.fromkeys(("reshape_as", "view_as"), lambda input, other: input.reshape(other.shape)),
    **dict.fromkeys(("repeat", "tile"), _tile),
    **dict.fromkeys(("T", "t"), lambda input: input.T),
    **dict.fromkeys(("to", "type", "type_as"), cast),
    "chunk": lambda input, chunks, dim=0: _split(input, -(-input.shape[dim] // chunks), dim),
    "clone": lambda input: input.copy(),
    "contiguous": lambda input: input.ravel().reshape(input.shape),
    "cpu": lambda input: input,
    "expand": _expand,
    "expand_as": lambda input, other: _expand(input, other.shape),
    "flatten": _flatten,
    "flip": lambda input, *axes, dims=None: np.flip(input, tuple(dims or _sizes(axes))).copy(),
    "gather": shared.gather,
    "getitem": getitem,
    "index_select": _index_select,
    "mT": lambda input: input.mT,
    "movedim": lambda input, source, destination: np.moveaxis(input, source, destination),
    "narrow": _narrow,
    "permute": lambda input, *axes, dims=None: np.transpose(input, dims or _sizes(axes)),
    "repeat_interleave": _repeat_interleave,
    "roll": lambda input, shifts, dims=None: np.roll(input, shifts, dims),
    "select": shared.along_axis,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "transpose": lambda input, dim0, dim1: np.swapaxes(input, dim0, dim1),
    "tril": lambda input, diagonal=0: np.tril(input, diagonal),
    "triu": lambda input, diagonal=0: np.triu(input, diagonal),
    "unbind": lambda input, dim=0: tuple(np.moveaxis(input, dim, 0)),
    "unflatten": _unflatten,
    "unsqueeze": lambda input, dim: np.expand_dims(input, dim),
}
