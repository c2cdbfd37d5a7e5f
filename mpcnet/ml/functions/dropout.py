"""Dropout. No party knows the mask, and the backward pass uses the same one."""

import numbers

from mpcnet.errors import ProgramError, ShapeError
from mpcnet.online import Tensor
from mpcnet.online.randomness import Random

__all__ = ["dropout", "dropout1d", "dropout2d", "dropout3d"]


def checked_rate(p: float) -> float:
    if not (isinstance(p, numbers.Real) and 0 <= p <= 1):
        raise ProgramError(f"a dropout rate must be a number from 0 to 1, not {p!r}")
    return p


def _drop(input: Tensor, p: float, training: bool, inplace: bool, spatial: int) -> Tensor:
    """One draw serves for all of the last `spatial` axes."""
    if spatial and input.ndim - spatial not in (1, 2):
        raise ShapeError(
            f"dropout{spatial}d needs {spatial + 1} or {spatial + 2} axes, not shape {input.shape}"
        )
    if not (checked_rate(p) and training):
        return input
    shape = input.shape[: input.ndim - spatial] + (1,) * spatial
    mask = Random(input.engine).bernoulli(1 - p, shape) * (1 / (1 - p) if p < 1 else 0.0)
    if inplace:
        input *= mask
    return input if inplace else input * mask


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element at the rate p, and divide the others by 1 - p."""
    return _drop(input, p, training, inplace, 0)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels. The last axis is their length."""
    return _drop(input, p, training, inplace, 1)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels. The last two axes are rows and columns."""
    return _drop(input, p, training, inplace, 2)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels. The last three axes are depth, rows and columns."""
    return _drop(input, p, training, inplace, 3)
