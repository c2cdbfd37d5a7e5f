"""Functions that move elements to public places. They send nothing."""

from typing import Any

import numpy as np

from mpcnet.errors import RangeError, ShapeError, UnsupportedError
from mpcnet.ml.functions.convolution import sizes
from mpcnet.ml.layers.module import secret
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call
from mpcnet.online.ops.operands import Operand, cast, public

__all__ = ["pixel_shuffle", "scatter"]


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """From (..., channels · r², height, width) to (..., channels, height · r, width · r)."""
    (factor,) = sizes("upscale_factor", upscale_factor, 1)
    if input.ndim < 3 or input.shape[-3] % factor**2:
        raise ShapeError(
            f"pixel_shuffle needs (..., channels, height, width) with a multiple of {factor**2} "
            f"channels, not shape {input.shape}"
        )
    *outer, channels, rows, columns = input.shape
    leading = *outer, channels // factor**2
    cells = input.reshape(*leading, factor, factor, rows, columns)
    spread: Tensor = call(np.moveaxis, cells, (-4, -3), (-3, -1))
    return spread.reshape(*leading, rows * factor, columns * factor).copy()


def scatter(
    input: Operand, dim: int, index: Operand, src: Operand, *, reduce: str | None = None
) -> Tensor:
    """A copy of the input with `src` written, or with reduce="add" added, at a public index.

    For dim = 0, result[index[i, j], j] takes src[i, j]. `src` may also be one number. Of several
    writes to one place the last counts, and only it has a gradient.
    """
    if isinstance(index, Tensor):
        raise UnsupportedError("scatter at a secret index is not supported: multiply by one_hot")
    if reduce not in (None, "add"):
        raise UnsupportedError(f"scatter has reduce=None or 'add', not {reduce!r}")
    result, along = secret(input).copy(), public(index)
    values = cast(src, result.dtype)
    if not -result.ndim <= dim < result.ndim:
        raise ShapeError(f"scatter cannot go along axis {dim} of shape {result.shape}")
    if not along.size:
        return result
    if along.dtype.kind not in "iu":
        raise UnsupportedError(f"scatter needs an index of integers, not {along.dtype}")
    if (
        along.ndim != result.ndim
        or values.ndim not in (0, along.ndim)
        or np.delete(np.greater(along.shape, result.shape), dim).any()
        or (values.ndim and np.greater(along.shape, values.shape).any())
    ):
        raise ShapeError(
            f"scatter along axis {dim} cannot take an index of shape {along.shape} with an input "
            f"of shape {result.shape} and a source of shape {values.shape}"
        )
    if along.min() < 0 or along.max() >= result.shape[dim]:
        raise RangeError(f"an index of scatter is outside 0 to {result.shape[dim] - 1}")
    places: list[Any] = list(np.indices(along.shape, sparse=True))
    places[dim] = np.ascontiguousarray(along)
    values = values[tuple(map(slice, along.shape))] if values.ndim else values
    if reduce:
        call("add.at", result, tuple(places), values)
    else:
        result[tuple(places)] = values
    return result
