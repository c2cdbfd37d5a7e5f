"""Resize, one axis after the other: a public matrix for each, or a pick for the nearest."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from mpcnet.errors import ShapeError
from mpcnet.ml.importers import operators as shared
from mpcnet.ml.importers.blueprint import Array
from mpcnet.ml.importers.onnx.operators.table import (
    Flag,
    Integers,
    Known,
    Real,
    Value,
    bounded,
    integers,
    operator,
)

Coordinates = Literal[
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "before_opset_11"]


def _sources(size: int, length: int, scale: float, mode: Coordinates) -> Array:
    """Where each place of the result lies in the input."""
    places = np.arange(length, dtype=np.float64)
    if length == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return places
    if mode == "align_corners":
        return places * (size - 1) / (length - 1)
    if mode == "asymmetric":
        return places / scale
    shift = size / 2 * (1 - length / (size * scale)) if mode == "half_pixel_symmetric" else 0
    return (places + 0.5) / scale + shift - (0 if mode == "tf_half_pixel_for_nn" else 0.5)


def _nearest(sources: Array, scale: float, mode: Nearest) -> Any:
    sources = np.rint(sources * 2**30) / 2**30  # a tie must not depend on how the scale rounded
    if mode.startswith("round"):
        return np.ceil(sources - 0.5) if mode == "round_prefer_floor" else np.floor(sources + 0.5)
    upwards = mode == "ceil" or (mode == "before_opset_11" and scale < 1)
    return np.ceil(sources) if upwards else np.floor(sources)


@operator("Resize")
def resize(
    x: Value,
    roi: Value = None,
    scales: Known = None,
    sizes: Known = None,
    *,
    antialias: Flag = 0,
    axes: Integers = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: Annotated[float, Field(ge=-2, le=0)] = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: Real = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Nearest = "round_prefer_floor",
) -> Any:
    axes, dtype = axes or tuple(range(x.ndim)), x.dtype
    old = [x.shape[axis] for axis in axes]
    if lengths := integers(sizes):
        factors = [length / size for length, size in zip(lengths, old, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            common = (min if keep_aspect_ratio_policy == "not_larger" else max)(factors)
            factors, lengths = [common] * len(old), [int(common * size + 0.5) for size in old]
    elif scales is not None and np.size(scales) == len(old):
        factors = np.ravel(scales).astype(np.float64).tolist()
        lengths = [int(np.float32(n) * np.float32(f)) for n, f in zip(old, factors, strict=True)]
    else:
        raise ShapeError(f"it needs a scale or a size for each axis of shape {x.shape}")
    for axis, size, length, scale in zip(axes, old, lengths, factors, strict=True):
        if scale == 1:
            continue
        bounded([length])
        bounded([x.size // size, length], x)
        sources = _sources(size, length, scale, coordinate_transformation_mode)
        if mode == "nearest":
            picks = _nearest(sources, scale, nearest_mode).clip(0, size - 1)
            x = np.take(x, picks.astype(np.int64), axis)
            continue
        a, width = cubic_coeff_a if mode == "cubic" else None, max(antialias / scale, 1)
        bounded([length, max(size, 2 * math.ceil(width * (1 if a is None else 2)))])
        x = shared.interpolated(x, axis, sources, a, width, exclude_outside == 1)
    return x if x.dtype == dtype else np.rint(x).astype(dtype)
