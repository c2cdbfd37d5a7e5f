"""Operators that pick and order elements. Only a secret index costs any traffic."""

import math
from operator import setitem
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from mpcnet.errors import ShapeError
from mpcnet.ml import functional as F
from mpcnet.ml.importers import operators as shared
from mpcnet.ml.importers.onnx.operators.table import (
    Count,
    Flag,
    Integers,
    Known,
    Shaped,
    Value,
    bounded,
    integers,
    operator,
)
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call


@operator("Shape", plain=True)
def shape_of(x: Shaped, *, start: int = 0, end: int | None = None) -> Any:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", plain=True)
def size_of(x: Shaped) -> Any:
    return np.array(x.size, np.int64)


@operator("Range", plain=True)
def steps(start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> Any:
    first, last, step = (np.asarray(x).item() for x in (start, limit, delta))
    count = max(math.ceil((last - first) / step), 0)
    bounded([count])
    return (first + np.arange(count) * step).astype(np.asarray(start).dtype)


@operator("Reshape", plain=True)
def reshape(x: Value, shape: Known, *, allowzero: Flag = 0) -> Any:
    sizes = [n if n or allowzero else x.shape[at] for at, n in enumerate(integers(shape))]
    bounded(sizes, x)
    return x.reshape(sizes)


@operator("Flatten", plain=True)
def flatten(x: Value, *, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", plain=True)
def squeeze(x: Value, axes: Known = None) -> Any:
    return np.squeeze(x, tuple(integers(axes)) or None)


@operator("Unsqueeze", plain=True)
def unsqueeze(x: Value, axes: Known) -> Any:
    bounded([*x.shape, *[1] * len(integers(axes))], x)
    return np.expand_dims(x, tuple(integers(axes)))


@operator("Transpose", plain=True)
def transpose(x: Value, *, perm: Integers | None = None) -> Any:
    return np.transpose(x, perm)


@operator("Concat", plain=True)
def concat(x: Value, *others: Value, axis: int) -> Any:
    bounded([x.size + sum(other.size for other in others)], x, *others)
    return np.concatenate([x, *others], axis)


@operator("Slice", plain=True)
def part(x: Value, starts: Known, ends: Known, axes: Known = None, steps: Known = None) -> Any:
    count = len(integers(starts))
    lists = integers(axes) or range(count), integers(steps) or [1] * count
    for start, end, axis, step in zip(integers(starts), integers(ends), *lists, strict=True):
        x = shared.along_axis(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


@operator("Split", plain=True, results=1024)
def pieces(x: Value, split: Known = None, *, axis: int = 0, num_outputs: Count = 1) -> Any:
    length = x.shape[axis]
    ends = np.minimum(-(-length // num_outputs) * np.arange(min(num_outputs, 1024)), length)
    return shared.split(x, integers(split) or np.diff(ends, append=length).tolist(), axis)


@operator("Expand", plain=True)
def expand(x: Value, shape: Known) -> Any:
    bounded(sizes := np.broadcast_shapes(x.shape, tuple(integers(shape))), x)
    return np.broadcast_to(x, sizes)


@operator("Tile", plain=True)
def tile(x: Value, repeats: Known) -> Any:
    bounded([size * n for size, n in zip(x.shape, integers(repeats), strict=True)], x)
    return np.tile(x, integers(repeats))


@operator("Pad", plain=True)
def pad(
    x: Value,
    pads: Known,
    value: Value = None,
    axes: Known = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Any:
    amounts, sides = integers(pads), [(0, 0)] * x.ndim
    half = len(amounts) // 2
    for axis, before, after in zip(
        integers(axes) or range(x.ndim), amounts[:half], amounts[half:], strict=True
    ):
        sides[axis] = before, after
    bounded([size + sum(side) for size, side in zip(x.shape, sides, strict=True)], x, value)
    return shared.pad(x, sides, mode, value)


@operator("Trilu", plain=True)
def trilu(x: Value, k: Known = None, *, upper: Flag = 1) -> Any:
    (offset,) = integers(k) or [0]
    return (np.triu if upper else np.tril)(x, min(max(offset, -x.shape[-2]), x.shape[-1]))


@operator("Gather", plain=True)
def gather(x: Value, indices: Value, *, axis: int = 0) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    bounded([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]], x, indices)
    if isinstance(indices, Tensor):
        # A large table is read in two steps, by a block and by a row in it.
        bounded([indices.size, min(x.shape[axis], 4 * math.isqrt(x.size))], indices)
        return call(np.take, x, indices, axis)
    return np.take(x, indices, axis)


@operator("GatherElements", plain=True)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Any:
    return shared.gather(x, axis, indices)


Reduction = Literal["none", "add"]


@operator("ScatterElements")
def scatter_elements(
    x: Value, indices: Known, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Any:
    places = indices + (indices < 0) * x.shape[axis]
    return F.scatter(x, axis, places, updates, reduce="add" if reduction == "add" else None)


@operator("ScatterND")
def scatter_nd(x: Value, indices: Known, updates: Value, *, reduction: Reduction = "none") -> Any:
    result, index = x.copy(), tuple(np.moveaxis(indices, -1, 0))
    (np.add.at if reduction == "add" else setitem)(result, index, updates)
    return result


@operator("GatherND", plain=True)
def gather_nd(x: Value, indices: Value, *, batch_dims: Literal[0, 1, 2, 3] = 0) -> Any:
    batch, used = x.shape[:batch_dims], batch_dims + indices.shape[-1]
    sizes = np.array(x.shape[batch_dims:used], np.int64)
    if not isinstance(indices, Tensor) and ((indices < -sizes) | (indices >= sizes)).any():
        raise ShapeError(f"an index is outside shape {x.shape}")
    strides = np.array([math.prod(sizes[at + 1 :]) for at in range(len(sizes))], np.int64)
    places = ((indices + (indices < 0) * sizes) * strides).sum(-1)
    starts = np.arange(math.prod(batch)).reshape(batch + (1,) * (places.ndim - batch_dims))
    rows = x.reshape(math.prod(x.shape[:used]), *x.shape[used:])
    return gather(rows, places + starts * math.prod(sizes))


@operator("DepthToSpace", plain=True)
def depth_to_space(x: Value, *, blocksize: Count, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (batch, channels, height, width), n = x.shape, blocksize
    depth = channels // n**2
    if mode == "DCR":
        blocks = x.reshape(batch, n, n, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, n, n, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * n, width * n)


@operator("SpaceToDepth", plain=True)
def space_to_depth(x: Value, *, blocksize: Count, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (batch, channels, height, width), n = x.shape, blocksize
    blocks = x.reshape(batch, channels, height // n, n, width // n, n)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * n**2, height // n, width // n)
