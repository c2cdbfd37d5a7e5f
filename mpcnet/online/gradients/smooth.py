"""Rules for quotients, powers, exponentials and the softmax family.

Where PyTorch's gradient is infinite, as for a root of 0, it is 0 here, like a quotient by 0. A
slope that takes comparisons is found in the forward pass, in the rounds of the value.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from mpcnet.kernels.bilinear import Bilinear
from mpcnet.online.autograd import summed_axes
from mpcnet.online.dispatch import gradient
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exponentials, powers
from mpcnet.online.functions.domains import warn_where
from mpcnet.online.functions.polynomials import piecewise, scaled_smooth
from mpcnet.online.gradients.tools import (
    Fine,
    Recorded,
    Run,
    along,
    beside,
    fine_scale,
    inverse,
    inverse_of,
    inverse_powers,
    scaled,
)
from mpcnet.online.ops.activations import weights_of
from mpcnet.online.ops.arithmetic import quotient_of
from mpcnet.online.ops.exponents import LN10, SQUARINGS
from mpcnet.online.ops.operands import Operand, as_array, engine_of, is_finer, public, unify
from mpcnet.online.ops.reductions import Axes, axes_of
from mpcnet.online.tensor import Tensor


@gradient(np.divide)
def _divide(run: Run, x: Operand, y: Operand) -> Recorded:
    if not isinstance(y, Tensor):
        result, divisor = run(x, y), public(y).astype(np.float64)
        return result, [(x, lambda g: scaled(g, 1 / divisor))]
    engine = y.engine
    if is_finer(x) or is_finer(y):  # a `Fine` slope holds only the inverse of one unit
        result = run(x, y)
        return result, [(x, lambda g: g / y), (y, lambda g: (g * result / y, -1.0))]
    warn_where(lambda values: values == 0, "division by zero", y.fixed)
    result, slope = engine.together(
        partial(quotient_of, x, y), lambda: Fine(inverse(y.fixed, True))
    )

    def to_divisor(g: Tensor) -> Any:
        """The sums of g · x / y may be far beyond the range."""
        dot = Bilinear("multiply", summed_axes(g.shape, y.shape))
        return slope.times(g.fixed.wide_product(result, engine.precision, dot)), -1.0

    return Tensor(result), [(x, lambda g: slope.times(g.fixed)), (y, to_divisor)]


@gradient(np.reciprocal)
def _reciprocal(run: Run, x: Tensor) -> Recorded:
    result = run(x)
    return result, [(x, lambda g: (scaled(g, result) * result, -1.0))]


@gradient(np.sqrt)
def _sqrt(run: Run, x: Tensor) -> Recorded:
    """As `powers.sqrt`. One search for the leading bit serves the value and the slope."""
    if is_finer(x):
        value = run(x)
        return value, [(x, lambda g: (g / value, 0.5))]
    engine, fine = x.engine, fine_scale(x.engine)
    warn_where(lambda values: values < 0, "a negative value in sqrt", x.fixed)
    offset, (root, falling), _ = powers.normalize(
        x.fixed,
        (lambda e: math.sqrt(math.ldexp(1, e)), engine.precision),
        (lambda e: math.sqrt(math.ldexp(1, -e - 2)), fine),
    )
    result, slope = engine.together(
        partial(scaled_smooth, root, offset, "sqrt", math.sqrt(2), engine.precision),
        lambda: Fine(scaled_smooth(falling, offset, "rsqrt", 1, fine)),
    )
    return Tensor(result), [(x, lambda g: slope.times(g.fixed))]


@gradient("rsqrt")
def _rsqrt(run: Run, x: Tensor) -> Recorded:
    result = run(x)

    def pull(g: Tensor) -> Any:
        first, square = x.engine.together(partial(scaled, g, result), result.square)
        return first * square, -0.5

    return result, [(x, pull)]


def _logarithm(function: np.ufunc, rate: float = 1, shift: int = 0) -> None:
    @gradient(function)
    def rule(run: Run, x: Tensor) -> Recorded:
        """As `powers.log`. One search for the leading bit serves the value and the slope."""
        if is_finer(x):
            return run(x), [(x, lambda g: (g / (x + shift), rate))]
        engine, scale, z = x.engine, x.engine.precision, x.fixed.plus(shift)
        warn_where(lambda v: v <= 0, f"a value outside the domain of {function.__name__}", z)
        floor = powers.log_of_zero(z, scale, rate)
        offset, (whole, factor), _ = powers.normalize(
            z, (lambda e: powers.log_entry(e) * rate - floor, scale), inverse_powers(engine)
        )
        rest, slope = engine.together(
            partial(powers.log_rest, offset, scale, rate), lambda: Fine(inverse_of(factor, offset))
        )
        return Tensor((rest + whole).plus(floor)), [(x, lambda g: (slope.times(g.fixed), rate))]


_logarithm(np.log)
_logarithm(np.log2, 1 / powers.LN2)
_logarithm(np.log10, 1 / LN10)
_logarithm(np.log1p, shift=1)


def _exponential(rate: float, offset: int = 0) -> Any:
    def rule(run: Run, x: Tensor) -> Recorded:
        result = run(x)
        return result, [(x, lambda g: (scaled(g, result + offset), rate))]

    return rule


gradient(np.exp)(_exponential(1))
gradient(np.exp2)(_exponential(powers.LN2))
gradient(np.expm1)(_exponential(1, 1))


@gradient(np.logaddexp)
def _logaddexp(run: Run, x: Any, y: Any) -> Recorded:
    scale = engine_of(x, y).precision
    first, second = (z.rescale(scale) for z in unify(x, y)[0])
    result, share = first.engine.together(
        partial(run, x, y), lambda: Tensor(piecewise(first - second, "sigmoid"))
    )
    return result, [
        (x, lambda g: scaled(g, share, x.shape)),
        (y, lambda g: scaled(g, 1 - share, y.shape)),
    ]


@gradient(np.power)
def _power(run: Run, x: Any, y: Any) -> Recorded:
    """Roots and small whole powers are made of other operations."""
    base, exponent = as_array(x), as_array(y)
    if not isinstance(y, Tensor):
        exponent = exponent.astype(np.float64)
        size = np.abs(exponent)
        if not np.isfinite(size).all() or (size.shape == () and size == 0.5):
            return NotImplemented
        if size.max(initial=0) <= SQUARINGS and not (size % 1).any():
            return NotImplemented
    result = run(x, y)

    def to_base(g: Tensor) -> Any:
        weighted, lower = engine_of(x, y).together(
            lambda: g * exponent, lambda: run(base, exponent - 1 + (exponent == 0))
        )
        return scaled(weighted, lower, x.shape)

    def to_exponent(g: Tensor) -> Any:
        size = abs(base * 1.0) + (base == 0)
        if not isinstance(size, Tensor):
            return scaled(g * result, powers.public_log(size))
        weighted, logs = g.engine.together(lambda: g * result, size.log)
        return scaled(weighted, logs, y.shape)

    return result, [(x, to_base), (y, to_exponent)]


def _bounded(x: Fixed, y: Fixed) -> Tensor:
    """A product that is within ±1."""
    return Tensor(x.product(y, x.scale, bound=1 << x.scale))


@gradient(np.tanh)
def _tanh(run: Run, x: Tensor) -> Recorded:
    result = run(x)
    return result, [(x, lambda g: scaled(g, 1 - _bounded(result.fixed, result.fixed)))]


@gradient("sigmoid")
def _sigmoid(run: Run, x: Tensor) -> Recorded:
    result = run(x)
    return result, [(x, lambda g: scaled(g, result - _bounded(result.fixed, result.fixed)))]


@gradient("erf")
def _erf(run: Run, x: Tensor) -> Recorded:
    return beside(run, x, lambda: piecewise(x.fixed, "erf_half_slope").times(2))


@gradient("softmax")
def _softmax(run: Run, x: Tensor, axis: Axes = -1) -> Recorded:
    result, dot = run(x, axis), Bilinear("multiply", axes_of(x, axis))

    def pull(g: Tensor) -> Any:
        mean = g.fixed.product(result.fixed, x.engine.precision, dot)
        return scaled(Tensor(g.fixed - mean), result)

    return result, [(x, pull)]


def _log_and_shares(x: Tensor, axes: tuple[int, ...]) -> tuple[Fixed, Fixed, Fixed, Tensor]:
    """The largest value, each value less that, the logarithm that is left, and the softmax."""
    largest, lowered, weights = weights_of(x, axes)
    total = weights.sum(axes, True)
    log, shares = x.engine.together(
        partial(exponentials.log_total, total), partial(exponentials.shares, weights, total)
    )
    return largest, lowered, log, Tensor(shares)


@gradient("log_softmax")
def _log_softmax(run: Run, x: Tensor, axis: Axes = -1) -> Recorded:
    axes = axes_of(x, axis)
    if not x.size:
        return run(x, axis), [(x, lambda g: g)]
    _, lowered, log, shares = _log_and_shares(x, axes)
    return Tensor(lowered - log), [(x, lambda g: g - shares * g.sum(axes, keepdims=True))]


@gradient("logsumexp")
def _logsumexp(run: Run, x: Tensor, axis: Axes = None, keepdims: bool = False) -> Recorded:
    axes = axes_of(x, axis)
    if not x.size:
        return run(x, axis, keepdims), [(x, lambda g: x)]
    largest, _, log, shares = _log_and_shares(x, axes)
    result = Tensor(largest + log)
    return result if keepdims else result.squeeze(axes), [
        (x, lambda g: scaled(along(g, log), shares))
    ]
