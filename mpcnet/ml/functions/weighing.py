"""What all losses share: weights, reductions, a deferred value, and the gradient rule."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NoReturn, ParamSpec

import numpy as np

from mpcnet.errors import ProgramError, ShapeError, UnsupportedError
from mpcnet.kernels.bilinear import Bilinear, Shape
from mpcnet.online import Tensor
from mpcnet.online.autograd import One
from mpcnet.online.dispatch import gradient, operation
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers
from mpcnet.online.gradients.tools import Recorded, Run, scaled
from mpcnet.online.ops.operands import Operand, as_array, engine_of, real, to_fixed
from mpcnet.online.tensor import FLOAT

P = ParamSpec("P")

_TABULATED = 1024  # the reciprocal of a secret count up to this is looked up
_HEADROOM = 8  # bits by which a gradient may be larger than the true one


@dataclass
class Losses:
    """One loss for each element of `shape`, and their reduction.

    A slope has that shape, or one more axis for classes. A mean divides by the sum of `mass`.
    """

    shape: Shape
    values: Callable[[], Any]
    slopes: list[tuple[Any, Callable[[], Any]]]
    weights: Any = None
    mass: Any = None
    factor: float = 1.0  # of all slopes
    total: Callable[[float], Fixed] | None = None  # the plain sum over a divisor, if it is special
    reduction: str = "mean"

    def reduced(self, reduction: str, sample_weight: Operand | None, *constants: Any) -> "Losses":
        if reduction not in ("mean", "sum", "none"):
            raise ProgramError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
        if reduction == "mean" and not math.prod(self.shape):
            raise ShapeError("there is no mean of no losses")
        self.reduction = reduction
        self.slopes += [(x, _constant) for x in (sample_weight, *constants)]
        if sample_weight is not None:
            given = as_array(sample_weight)
            given = given.reshape(given.shape + (1,) * (len(self.shape) - given.ndim))
            given = fitting(given, self.shape, "sample_weight")
            self.weights, self.mass = times(self.weights, given), times(self.mass, given)
        return self

    def _divisor(self) -> Any:
        if self.reduction != "mean":
            return 1
        if self.mass is None:
            return math.prod(self.shape)
        total = np.broadcast_to(self.mass, self.shape).sum()
        return total if isinstance(total, Tensor) else float(total) or 1

    def value(self) -> Fixed:
        if self.reduction == "none":
            return real(times(self.values(), self.weights))
        divisor, axes = self._divisor(), tuple(range(len(self.shape)))
        if self.weights is None and self.total is not None and axes:
            return self.total(divisor).reshape(())
        values = real(self.values())
        if self.weights is None:
            total = values.sum(axes)
        elif isinstance(self.weights, Tensor):
            summing = Bilinear("multiply", axes)
            total = values.wide_product(self.weights.fixed, values.scale, summing).reshape(())
        else:
            weights = np.broadcast_to(self.weights, self.shape).reshape(-1) / 1.0
            if not isinstance(divisor, Tensor):
                weights, divisor = weights / divisor, 1
            total = values.reshape((-1,)).times(weights, None, Bilinear("multiply", (0,)))[0]
        if isinstance(divisor, Tensor):
            return powers.divide(total, divisor.fixed)
        return total if divisor == 1 else total.times(1 / divisor)

    def _coefficients(self, g: Tensor) -> tuple[Any, float]:
        """What each slope is multiplied by, and a public factor."""
        weights, divisor = self.weights, self._divisor()
        if isinstance(divisor, Tensor):
            shift = min((math.prod(self.shape) - 1).bit_length(), _HEADROOM)
            weights, divisor = _shares(weights, divisor.fixed, shift), 1 << shift
        elif weights is not None and not isinstance(weights, Tensor):
            largest = (
                float(np.abs(weights).max(initial=0)) or 1
            )  # so tiny weights keep their digits
            weights, divisor = weights / largest, divisor / largest
        if weights is not None:
            g = weights if isinstance(g, One) else g * weights
        return g, self.factor / divisor

    def pull(self, slope: Callable[[], Any], g: Tensor) -> tuple[Tensor, float]:
        slopes, (each, factor) = g.engine.together(slope, partial(self._coefficients, g))
        if not isinstance(slopes, Tensor):
            slopes = Tensor(to_fixed(g.engine, slopes, FLOAT))
        if not isinstance(each, One) and slopes.ndim > len(self.shape):
            each = each[..., None]
        return scaled(each, slopes) if isinstance(each, Tensor) else slopes * each, factor


def _shares(weights: Any, total: Fixed, shift: int) -> Tensor:
    """weights · 2^shift / total, and 0 if the total is."""
    if total.scale or total.bound > _TABULATED:
        dividend = weights.fixed if isinstance(weights, Tensor) else weights.astype(np.float64)
        return Tensor(powers.divide(dividend, real(Tensor(total)).shifted(-shift)))
    counts = range(1, total.bound + 1)
    below = total.below([*counts, total.bound + 1])
    table = [(1 << shift) / count for count in counts], total.engine.precision
    (inverse,) = Fixed.look_up(total.engine, below[:-1] ^ below[1:], table)
    result: Tensor = Tensor(inverse) * weights
    return result


def _constant() -> NoReturn:
    raise UnsupportedError("a loss has no gradient for its weights: detach() them")


def times(x: Any, y: Any) -> Any:
    return y if x is None else x if y is None else x * y


def fitting(weights: Operand | None, shape: Shape, name: str) -> Any:
    """Weights that broadcast to the shape, with as many axes."""
    if weights is None:
        return None
    given = as_array(weights)
    padded = (1,) * (len(shape) - given.ndim) + given.shape
    if len(padded) > len(shape) or any(a not in (1, b) for a, b in zip(padded, shape, strict=True)):
        raise ShapeError(f"{name} of shape {np.shape(weights)} does not fit shape {shape}")
    return given.reshape(padded)


def loss(build: Callable[P, Losses]) -> Callable[P, Tensor]:
    """The operation that computes these losses, with its gradient rule."""

    @operation(build.__name__.strip("_"))
    @wraps(build, ("__module__", "__name__", "__qualname__", "__doc__"))
    def run(*args: P.args, **options: P.kwargs) -> Tensor:
        return Tensor(build(*args, **options).value())

    @gradient(run)
    def rule(_: Run, *args: Any, **options: Any) -> Recorded:
        losses, engine = build(*args, **options), engine_of(*args, *options.values())
        shape = losses.shape if losses.reduction == "none" else ()
        pulls = [(x, partial(losses.pull, slope)) for x, slope in losses.slopes]
        return Tensor.deferred(engine, shape, losses.value), pulls

    return run
