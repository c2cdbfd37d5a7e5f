"""Dropout. No party knows the mask, and the backward pass uses the same one."""

import numbers
from collections.abc import Callable

from mpcnet.errors import ProgramError, ShapeError
from mpcnet.online import Tensor
from mpcnet.online.randomness import Random

__all__ = ["dropout", "dropout1d", "dropout2d", "dropout3d"]


def checked_rate(p: float) -> float:
    if not (isinstance(p, numbers.Real) and 0 <= p <= 1):
        raise ProgramError(f"a dropout rate must be a number from 0 to 1, not {p!r}")
    return p


def _dropping(spatial: int, name: str) -> Callable[..., Tensor]:
    def drop(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """Zero each element at the rate p, and divide the others by 1 - p.

        The forms for 1, 2 and 3 axes zero whole channels: one draw serves for so many last axes.
        """
        if spatial and input.ndim - spatial not in (1, 2):
            raise ShapeError(
                f"{name} needs {spatial + 1} or {spatial + 2} axes, not shape {input.shape}"
            )
        if not (checked_rate(p) and training):
            return input
        shape = input.shape[: input.ndim - spatial] + (1,) * spatial
        mask = Random(input.engine).bernoulli(1 - p, shape) * (1 / (1 - p) if p < 1 else 0.0)
        if inplace:
            input *= mask
        return input if inplace else input * mask

    drop.__name__ = drop.__qualname__ = name
    return drop


dropout = _dropping(0, "dropout")
dropout1d, dropout2d, dropout3d = (_dropping(count, f"dropout{count}d") for count in (1, 2, 3))
