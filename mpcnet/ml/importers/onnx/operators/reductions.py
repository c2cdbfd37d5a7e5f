"""Operators along axes, and sums of products."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from mpcnet.ml import functional as F
from mpcnet.ml.importers import operators as shared
from mpcnet.ml.importers.onnx.operators.shapes import flatten
from mpcnet.ml.importers.onnx.operators.table import (
    Flag,
    Known,
    Real,
    Value,
    broadcast,
    family,
    integers,
    operator,
)
from mpcnet.online import Tensor


def _of_sum(before: Callable[..., Any], after: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes, keepdims: after(before(x).sum(axes, keepdims=keepdims))


_PLAIN = {"ReduceMax": np.max, "ReduceMin": np.min, "ReduceProd": np.prod, "ReduceSum": np.sum}
_ROOTS: dict[str, Any] = {  # of integers too, these are floats
    "RootMeanSquare": partial(shared.root_of_squares, mean=True),
    "RootSumSquare": shared.root_of_squares,
}
_ON_SECRETS = {
    "ReduceL1": _of_sum(np.abs, np.positive),
    "ReduceL2": lambda x, axes, keepdims: x.norm(2, axes, keepdims),
    "ReduceLogSum": _of_sum(np.positive, np.log),
    "ReduceLogSumExp": Tensor.logsumexp,
    "ReduceMean": np.mean,
    "ReduceSumSquare": _of_sum(np.square, np.positive),
}


@family(_PLAIN | _ROOTS, plain=True)
@family(_ON_SECRETS)
def reduction(
    apply: Any, x: Value, axes: Known = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
) -> Any:
    chosen = tuple(integers(axes) or range(0 if noop_with_empty_axes else x.ndim))
    result = apply(x, chosen, keepdims=bool(keepdims))
    return result if apply in _ROOTS.values() else result.astype(x.dtype)


@family({"ArgMax": np.argmax, "ArgMin": np.argmin}, plain=True)
def position(
    find: Any, x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
) -> Any:
    found = find(np.flip(x, axis) if select_last_index else x, axis, keepdims=keepdims == 1)
    return x.shape[axis] - 1 - found if select_last_index else found


@family({"Softmax": F.softmax, "LogSoftmax": F.log_softmax})
def softmax(function: Any, x: Value, *, axis: int = -1, flat: Flag = 0) -> Any:
    """With `flat`, as before opset 13: over all the axes from this one on."""
    return function(flatten(x, axis=axis), 1).reshape(x.shape) if flat else function(x, axis)


@operator("TopK", results=2)
def top(x: Value, k: Known, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> Any:
    (count,) = integers(k)
    return tuple(x.topk(count, axis, bool(largest)))


@operator("CumSum", plain=True)
def running_sum(x: Value, axis: Known, *, exclusive: Flag = 0, reverse: Flag = 0) -> Any:
    (at,) = integers(axis)
    sums = np.flip(np.cumsum(np.flip(x, at), at), at) if reverse else np.cumsum(x, at)
    return sums - x if exclusive else sums


@operator("LpNormalization")
def unit_length(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Any:
    return F.normalize(x, p, axis)


@operator("MatMul")
def matmul(x: Value, y: Value) -> Any:
    return shared.matmul(x, y)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value = None,
    *,
    alpha: Real = 1.0,
    beta: Real = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Any:
    product = matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    product = product if alpha == 1 else product * alpha
    broadcast(product, c)
    return product if c is None else product + (c if beta == 1 else c * beta)


@operator("Einsum")
def einsum(
    x: Value,
    y: Value = None,
    z: Value = None,
    *,
    equation: Annotated[str, Field(max_length=200, pattern=r"^[a-zA-Z,. >-]*$")],
) -> Any:
    return shared.einsum(equation, *(operand for operand in (x, y, z) if operand is not None))
