"""Arrays of zeros that stand in for values which do not matter.

A large one takes no memory, and most of NumPy's functions give it a result without any work. Only
the shapes of results are right.
"""

import math
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import normalize_axis_tuple

from mpcnet.kernels.bilinear import Shape

LARGE = 1 << 12  # elements, below which the real work is quicker than avoiding it


def blank(shape: Shape, dtype: npt.DTypeLike = np.uint64) -> npt.NDArray[Any]:
    """Zeros of this shape, as a fresh array."""
    if math.prod(shape) < LARGE:
        return np.zeros(shape, dtype)
    return _Blank(shape, dtype, np.zeros(1, dtype), 0, (0,) * len(shape))


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, _Blank) else value


class _Blank(np.ndarray[Any, Any]):
    """A blank array. Any operation that is not overridden here is really computed."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            return options["out"][0]
        if method == "__call__" and ufunc.signature is None and ufunc.nout == 1:
            samples = (np.ones((), x.dtype) if isinstance(x, np.ndarray) else x for x in inputs)
            with np.errstate(all="ignore"):
                return blank(np.broadcast_shapes(*map(np.shape, inputs)), ufunc(*samples).dtype)
        arrays = list(map(_plain, inputs))
        if method == "reduce":
            every, axis = range(self.ndim), options.get("axis", 0)
            axes = every if axis is None else normalize_axis_tuple(axis, self.ndim)
            arrays[0] = arrays[0][tuple(slice(1 if at in axes else None) for at in every)]
        return getattr(ufunc, method)(*arrays, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is not np.concatenate or options:
            return super().__array_function__(function, types, args, options)
        arrays, axis = args[0], args[1] if len(args) > 1 else 0
        if axis is None:
            return blank((sum(map(np.size, arrays)),), self.dtype)
        empty = [np.asarray(x).swapaxes(0, axis)[:0].swapaxes(0, axis) for x in arrays]
        shape = list(np.concatenate(empty, axis).shape)
        shape[axis] = sum(np.shape(x)[axis] for x in arrays)
        return blank(tuple(shape), self.dtype)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, np.ndarray) and index.dtype.kind == "i" and index.size:
            super().__getitem__(np.array([index.min(), index.max()]))  # for its IndexError
            return blank((*index.shape, *self.shape[1:]), self.dtype)
        return super().__getitem__(index)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return blank, (self.shape, self.dtype)

    def ravel(self, order: Any = "C") -> Any:
        return self.reshape(-1)

    def copy(self, order: Any = "C") -> Any:
        return blank(self.shape, self.dtype)
