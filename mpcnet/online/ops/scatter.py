"""Adding at public indices, which may repeat. It is exact, and sends nothing."""

import math
from typing import Any

import numpy as np

from mpcnet.errors import UnsupportedError
from mpcnet.kernels.bilinear import Shape
from mpcnet.online.dispatch import implements, operation
from mpcnet.online.ops.operands import Operand, cast, dtype_of, with_room
from mpcnet.online.tensor import BOOL, Tensor


@operation("scattered sum")
def scattered(values: Tensor, places: np.ndarray, shape: Shape) -> Tensor:
    """Zeros of this shape, to whose flat `places` the values, of the same shape, are added."""
    repeats = int(np.bincount(places.ravel()).max(initial=1))

    def add(part: Any) -> Any:
        np.add.at(total := np.zeros(math.prod(shape), np.uint64), places.ravel(), part.ravel())
        return total.reshape(shape)

    return Tensor(with_room(values, repeats).linear(add, growth=repeats), values.dtype)


@implements("add.at")
def add_at(a: Tensor, indices: Any, b: Operand) -> None:
    """`a[indices] += b`, where an index that repeats is added to each time."""
    if not isinstance(a, Tensor):
        raise UnsupportedError("add.at needs a secret tensor to add to")
    if any(isinstance(x, Tensor) for x in (indices if isinstance(indices, tuple) else [indices])):
        raise UnsupportedError("add.at at a secret index is not supported: multiply by one_hot")
    if a.dtype == BOOL or dtype_of(a, b) != a.dtype:
        raise UnsupportedError(f"add.at cannot add {dtype_of(b)} values to a tensor of {a.dtype}")
    places = np.asarray(np.arange(a.size).reshape(a.shape)[indices])
    values: Any = np.broadcast_to(cast(b, a.dtype), places.shape)
    if isinstance(values, Tensor):
        a += scattered(values, places, a.shape)
    else:
        np.add.at(total := np.zeros(a.size, a.dtype), places, values)
        a += total.reshape(a.shape)
