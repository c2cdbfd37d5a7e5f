"""Functions that move elements. To public places, that sends nothing."""

from typing import Any

import numpy as np

from mpcnet.errors import RangeError, ShapeError, UnsupportedError
from mpcnet.ml.functions.activations import one_hot
from mpcnet.ml.functions.convolution import sizes
from mpcnet.ml.layers.module import secret
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call
from mpcnet.online.ops.operands import Operand, as_array, cast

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


def _scatter_secretly(result: Any, axis: int, index: Any, values: Any, add: bool) -> None:
    reach = [slice(size) for size in index.shape]
    reach[axis] = slice(None)
    part = np.moveaxis(result[tuple(reach)], axis, -1)
    hits: Any = one_hot(np.moveaxis(index, axis, 0), result.shape[axis])
    values = np.moveaxis(np.broadcast_to(values, index.shape), axis, 0)[..., None]
    if not add:
        hits = hits * (np.cumsum(hits[::-1], 0)[::-1] == 1)
    kept = part if add else part * (1 - hits.sum(0))
    part[...] = kept + (hits * values).sum(0)


def scatter(
    input: Operand, dim: int, index: Operand, src: Operand, *, reduce: str | None = None
) -> Tensor:
    """A copy of the input with `src` written, or with reduce="add" added, at an index.

    For dim = 0, result[index[i, j], j] takes src[i, j]. `src` may also be one number. Of several
    writes to one place the last counts, and only it has a gradient. A public index costs nothing,
    and a secret one a product for each of its elements and each place along `dim`.
    """
    if reduce not in (None, "add"):
        raise UnsupportedError(f"scatter has reduce=None or 'add', not {reduce!r}")
    result, along = secret(input).copy(), as_array(index)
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
    values = values[tuple(map(slice, along.shape))] if values.ndim else values
    if isinstance(along, Tensor):
        _scatter_secretly(result, dim % result.ndim, along, values, bool(reduce))
        return result
    if along.min() < 0 or along.max() >= result.shape[dim]:
        raise RangeError(f"an index of scatter is outside 0 to {result.shape[dim] - 1}")
    places: list[Any] = list(np.indices(along.shape, sparse=True))
    places[dim] = np.ascontiguousarray(along)
    if reduce:
        call("add.at", result, tuple(places), values)
    else:
        result[tuple(places)] = values
    return result
