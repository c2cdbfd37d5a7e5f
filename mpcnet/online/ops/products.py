"""Sums of products. Each sum is truncated once, and one of integers not at all."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from mpcnet.errors import ShapeError
from mpcnet.kernels.bilinear import MATMUL, Bilinear
from mpcnet.online import unfinished
from mpcnet.online.dispatch import implements
from mpcnet.online.functions.wide import transposed
from mpcnet.online.ops.operands import (
    Operand,
    as_array,
    cast,
    dtype_of,
    product_of,
    product_scale,
    public,
    refuse,
)
from mpcnet.online.tensor import BOOL, FLOAT, INT, Tensor


@implements(np.matmul)
def matmul(x: Operand, y: Operand) -> Tensor:
    dtype = dtype_of(x, y)
    left, right = (z.precise if isinstance(z, Tensor) else public(z) for z in (x, y))
    shapes = left.shape, right.shape
    if not all(shapes) or shapes[0][-1] != shapes[1][-min(len(shapes[1]), 2)]:
        raise ShapeError(f"matmul cannot multiply shapes {shapes[0]} and {shapes[1]}")
    scale = product_scale(x, y, shapes[0][-1])
    row, column = (len(shape) == 1 for shape in shapes)
    left, right = (left[None] if row else left), (right[:, None] if column else right)
    if isinstance(right, np.ndarray):
        assert not isinstance(left, np.ndarray)
        result = left.times(right, scale, MATMUL)
    elif isinstance(left, np.ndarray):
        result = transposed(transposed(right).times(left.mT, scale, MATMUL))
    elif unfinished.wanted(left, right) and not (row or column):
        return unfinished.product(left, right, MATMUL)
    else:
        result = product_of(left, right, scale, MATMUL)
    if row or column:
        result = result[..., 0 if row else slice(None), 0 if column else slice(None)]
    return Tensor(result, INT) != 0 if dtype == BOOL else Tensor(result, dtype)


@implements(np.vecdot)
def vecdot(x: Operand, y: Operand, *, axis: int = -1) -> Tensor:
    dtype = dtype_of(x, y)
    left, right = (np.moveaxis(as_array(z), axis, -1) for z in (x, y))
    if left.shape[-1] != right.shape[-1]:
        raise ShapeError(f"vecdot cannot pair {left.shape[-1]} elements with {right.shape[-1]}")
    pair: Any = (left, right) if isinstance(x, Tensor) else (right, left)
    first, second = pair
    operation = Bilinear("multiply", (max(left.ndim, right.ndim) - 1,))
    scale = product_scale(first, second, first.shape[-1])
    if isinstance(second, Tensor):
        result = product_of(first.precise, second.precise, scale, operation)[..., 0]
    else:
        result = first.precise.times(second, scale, operation)[..., 0]
    return Tensor(result, INT) != 0 if dtype == BOOL else Tensor(result, dtype)


@implements(np.tensordot)
def tensordot(a: Operand, b: Operand, axes: Any = 2) -> Tensor:
    x, y = as_array(a), as_array(b)
    if isinstance(axes, int | np.integer):
        axes = range(-axes, 0), range(axes)
    x_axes, y_axes = axes
    x_axes, y_axes = normalize_axis_tuple(x_axes, x.ndim), normalize_axis_tuple(y_axes, y.ndim)
    shared = [x.shape[axis] for axis in x_axes]
    if shared != [y.shape[axis] for axis in y_axes]:
        raise ShapeError(f"shapes {x.shape} and {y.shape} differ along axes {x_axes} and {y_axes}")
    x = np.moveaxis(x, x_axes, range(-len(shared), 0))
    y = np.moveaxis(y, y_axes, range(len(shared)))
    rows, columns = x.shape[: x.ndim - len(shared)], y.shape[len(shared) :]
    m, k, n = map(math.prod, (rows, shared, columns))
    return matmul(x.reshape(m, k), y.reshape(k, n)).reshape(rows + columns)


@implements(np.dot)
def dot(a: Operand, b: Operand, out: None = None) -> Any:
    refuse(out=out)
    x, y = as_array(a), as_array(b)
    if not x.ndim or not y.ndim:
        return x * y
    return matmul(x, y) if y.ndim <= 2 else tensordot(x, y, (-1, -2))


@implements(np.inner)
def inner(a: Operand, b: Operand) -> Any:
    x, y = as_array(a), as_array(b)
    return tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


@implements(np.outer)
def outer(a: Operand, b: Operand, out: None = None) -> Any:
    refuse(out=out)
    return as_array(a).ravel()[:, None] * as_array(b).ravel()


@implements(np.cross)
def cross(
    a: Operand,
    b: Operand,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Any:
    """Vectors have three elements."""
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = np.moveaxis(as_array(a), axisa, -1), np.moveaxis(as_array(b), axisb, -1)
    if x.shape[-1] != 3 or y.shape[-1] != 3:
        raise ShapeError("cross needs vectors of three elements")
    x = x if dtype_of(x) == FLOAT else cast(x, INT)
    left = np.stack([x[..., [1, 2, 0]], -x[..., [2, 0, 1]]], -1)
    result: Any = vecdot(left, y[..., [[2, 1], [0, 2], [1, 0]]])
    return np.moveaxis(result, -1, axisc)
