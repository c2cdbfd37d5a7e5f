"""Functions that move elements to public places. They send nothing."""

import numpy as np

from mpcnet.errors import ShapeError
from mpcnet.ml.functions.convolution import sizes
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call

__all__ = ["pixel_shuffle"]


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
