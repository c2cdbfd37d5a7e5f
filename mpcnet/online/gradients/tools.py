"""Helpers that several gradient rules share."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpcnet.kernels.bilinear import Bilinear, Shape
from mpcnet.online.autograd import One, summed_axes
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers
from mpcnet.online.functions.polynomials import scaled_smooth
from mpcnet.online.ops.operands import Operand, is_finer, public
from mpcnet.online.tensor import Tensor

Run = Callable[..., Any]  # the operation that a rule is for
Recorded = Any  # what a rule returns


def fine_scale(engine: Engine) -> int:
    """The finest scale that is of use to a slope, and holds the reciprocal of one unit."""
    return min(2 * engine.precision, 59 - engine.precision)


class Fine:
    """A slope at `fine_scale`, so that a large gradient times a small slope keeps its digits."""

    def __init__(self, slope: Fixed) -> None:
        self.high, self.low = slope.split(slope.scale - slope.engine.precision)

    def times(self, x: Fixed) -> Tensor:
        scale = self.high.scale
        high, low = x.engine.together(
            partial(x.product, self.high, scale), partial(x.wide_product, self.low, scale)
        )
        return Tensor(high + low)


def inverse_powers(engine: Engine) -> powers.Table:
    """2^-e at `fine_scale`, for values from half a unit on."""
    return lambda e: math.ldexp(1, min(-e, engine.precision + 1)), fine_scale(engine)


def inverse_of(factor: Fixed, offset: Fixed) -> Fixed:
    """The reciprocal of a value that was normalized with `inverse_powers`."""
    return scaled_smooth(factor, offset, "reciprocal", 1, factor.scale)


def inverse(x: Fixed, signed: bool = False) -> Fixed:
    """1 / x at `fine_scale`. It is 0 for 0, and unless `signed` below 0."""
    offset, (factor,), negative = powers.normalize(x, inverse_powers(x.engine), signed=signed)
    return inverse_of(factor.negate_where(negative) if signed else factor, offset)


def along(gradient: Tensor, result: Fixed) -> Tensor:
    """A reduction's gradient in the shape of its result with kept axes."""
    same = gradient.shape == result.shape
    return gradient if same else type(gradient)(gradient.fixed.reshape(result.shape))


def scaled(gradient: Tensor, slope: Operand, shape: Shape | None = None) -> Any:
    """A pull's result: gradient · slope, summed to `shape` with one truncation for each sum."""
    if not isinstance(slope, Tensor):
        values = public(slope)
        return (gradient, float(values)) if values.ndim == 0 else gradient * values
    if isinstance(gradient, One) and gradient.ndim <= slope.ndim:
        return slope
    full = np.broadcast_shapes(gradient.shape, slope.shape)
    operation = Bilinear("multiply", () if shape is None else summed_axes(full, shape))
    engine = gradient.engine
    multiply = Fixed.wide_product if engine.wide or is_finer(slope) else Fixed.product
    return Tensor(multiply(gradient.fixed, slope.precise, engine.precision, operation))


def spread(gradient: Tensor, shape: Shape, axes: tuple[int, ...]) -> Tensor:
    """The gradient of a reduction along these axes, repeated to the operand's shape."""
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return Tensor(gradient.fixed.rearrange(lambda x: np.broadcast_to(x.reshape(kept), shape)))


def beside(run: Run, x: Tensor, slope: Callable[[], Fixed]) -> Recorded:
    """The rule of an elementwise function whose slope is found in the rounds of its value."""
    result, found = x.engine.together(partial(run, x), slope)
    return result, [(x, lambda g: scaled(g, Tensor(found)))]
