"""Trigonometric functions. Each takes any argument."""

from typing import Any

import numpy as np

from mpcnet.errors import RangeError
from mpcnet.online.dispatch import implements
from mpcnet.online.functions.angles import Point, sine
from mpcnet.online.ops.operands import Operand, cast, real, unify
from mpcnet.online.tensor import FLOAT, Tensor


@implements(np.sin)
def sin(x: Tensor) -> Tensor:
    """Within 2e-6 and a unit, however large x is. The result never leaves [-1, 1]."""
    return Tensor(sine(x.precise, x.engine.precision))


@implements(np.cos)
def cos(x: Tensor) -> Tensor:
    """With the error of `sin`."""
    return Tensor(sine(x.precise, x.engine.precision, 1))


@implements(np.arctan)
def arctan(x: Tensor) -> Tensor:
    """Within 1e-6 and 2 units."""
    return Tensor(Point.of(real(x)).angle(x.engine.precision))


def point_of(y: Operand, x: Operand) -> Point:
    operands: list[Any] = [cast(z, FLOAT) for z in (y, x)]
    if not all(isinstance(z, Tensor) or (np.abs(z) < 1e20).all() for z in operands):
        raise RangeError("a public coordinate is NaN or infinite")
    values, _ = unify(*operands, growth=2)
    shape = np.broadcast_shapes(*(z.shape for z in values))
    return Point.of(*(z.rearrange(lambda part: np.broadcast_to(part, shape)) for z in values))


@implements(np.arctan2)
def arctan2(y: Operand, x: Operand) -> Tensor:
    """Within 1e-6 and 3 units. Zero has no sign, so the negative x axis has the angle π."""
    point = point_of(y, x)
    return Tensor(point.angle(point.size.engine.precision))
