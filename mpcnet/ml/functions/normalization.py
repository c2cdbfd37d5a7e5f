"""Batch, layer, RMS, group and instance normalization.

They are right for any input in range, however large or small its variance is. The variance is
never held as one number, and its inverse root has as many further bits as a standardized value,
which is at most √n, leaves room for. `eps` counts as at least the square of the last place.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpcnet.errors import ProgramError, ShapeError
from mpcnet.kernels.bilinear import Bilinear, Shape
from mpcnet.online import Tensor
from mpcnet.online.dispatch import gradient, operation
from mpcnet.online.fixed import CAPACITY, EDGE, Fixed
from mpcnet.online.functions import powers, squares
from mpcnet.online.functions.exact import combination
from mpcnet.online.functions.polynomials import INNER, smooth
from mpcnet.online.functions.squares import Axes, Terms
from mpcnet.online.gradients.tools import Recorded, Run
from mpcnet.online.ops.operands import Operand, as_array, real, to_fixed
from mpcnet.online.tensor import FLOAT

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]

_LEAST = 18  # bits from which the coarse view of a variance is used
_STEP = 42  # further bits of the fine view
_DRIFT = 14  # further bits of what the rounded mean is off by
_GAIN = 5  # bits by which a running layer's gain may pass 2^precision


def _inverse_root(terms: Terms, count: int, eps: float, scale: int) -> Fixed:
    """1 / sqrt(sum / count + eps), where the quotient is from 0 to the square of the range."""
    engine = terms[0].engine
    if not 0 <= eps <= 1:
        raise ProgramError("eps must be from 0 to 1")
    eps = max(eps, math.ldexp(1, -2 * engine.precision))
    halvings = (count - 1).bit_length()
    ratio, ceiling = math.ldexp(count, -halvings), 2 / math.sqrt(eps)
    scales = [4 * engine.precision - 62 + step for step in (0, _STEP)]

    def view(at: int) -> Fixed:
        """(sum + count · eps) / 2^halvings as integers. Only the view that is used has to fit."""
        parts = [term.shifted(-halvings) for term in terms]
        rounded = engine.together(*(partial(x.rescale, min(at, x.scale)) for x in parts))
        constant = Fixed.public(engine, 1, 0), round(math.ldexp(eps * ratio, at))
        return combination([*((x, 1 << at - x.scale) for x in rounded), constant], 0, (1 << 61) - 1)

    def table(at: int) -> powers.Table:
        return lambda e: min(math.sqrt(math.ldexp(ratio, at - e)), ceiling), scale

    coarse, fine = engine.together(*(partial(view, at) for at in scales))
    small = coarse.below([1 << _LEAST])
    value = coarse.toward(fine, fine.gap(coarse).select(small))
    offset, (low, high), _ = powers.normalize(value, *map(table, scales))
    factor, rest = engine.together(
        lambda: low.toward(high, high.gap(low).select(small)),
        lambda: smooth(offset, "rsqrt", INNER).assume(2 << INNER),
    )
    result: Fixed = factor.wide_product(rest, scale)
    return result.assume(factor.bound + (factor.bound >> 10) + 4)


def _amplified(x: Fixed, gain: Fixed) -> Fixed:
    """x · gain in the normal range, for a gain at a finer scale."""
    return x.wide_product(gain, x.scale).in_range()


def _further_bits(x: Fixed, eps: float) -> int:
    """How many of a finer tensor's further bits can be kept, by normalizing x · 2^bits instead.

    That product must stay in range, and its `eps`, which is eps · 4^bits, at most 1.
    """
    precision = x.engine.precision
    room = x.engine.bound.bit_length() - precision - (x.bits - x.scale)
    limit = -math.frexp(eps)[1] // 2 if eps else precision
    return max(min(x.scale - precision, room, limit, precision), 0)


def _gain(terms: Terms, count: int, eps: float) -> tuple[Fixed, int]:
    """The inverse deviation, and the bound of a standardized value."""
    bound = math.isqrt(count) + 4 << terms[0].engine.precision
    return _inverse_root(terms, count, eps, 61 - bound.bit_length()), bound


def _by_deviation(x: Fixed, axes: Axes, eps: float, wanted: bool) -> tuple[Fixed, ...]:
    engine, scale, count = x.engine, x.scale, squares.count(x, axes)
    mean = squares.mean(x, axes, scale)
    centred = x - mean
    total = engine.protocol.linear(lambda part: part.sum(axes, keepdims=True), centred.share)
    rest = Fixed(engine, total, scale, 2 * count)  # the mean is right within two units
    terms, excess, drift = engine.together(
        partial(squares.squares, centred, axes),
        lambda: rest.product(rest).times(-1 / count, 2 * scale + _DRIFT),
        partial(rest.times, 1 / count, scale + _DRIFT),
    )
    terms = [*terms, excess]
    (gain, bound), variance = engine.together(
        partial(_gain, terms, count, eps),
        lambda: squares.divided(terms, count - 1) if wanted else None,
    )
    rough, error = engine.together(
        lambda: centred.product(gain, scale, bound=bound),
        lambda: drift.product(gain.rescale(scale), scale, bound=4 << scale),
    )
    return (rough - error, gain, mean, variance)[: 4 if wanted else 2]


def _moments(input: Tensor, axes: Axes, eps: float, wanted: bool, centre: bool) -> list[Fixed]:
    """The standardized values, their gain, and if wanted the mean and the unbiased variance.

    Without `centre`, the mean counts as zero.
    """
    engine, scale = input.engine, input.engine.precision
    bits = 0 if wanted else _further_bits(input.precise, eps)
    x = input.precise.shifted(bits).rescale(scale).within(engine.bound, EDGE)
    eps = math.ldexp(eps, 2 * bits)
    if centre:
        result, gain, *moments = _by_deviation(x, axes, eps, wanted)
    else:
        gain, bound = _gain(squares.squares(x, axes), squares.count(x, axes), eps)
        result, moments = x.product(gain, scale, bound=bound), []
    return [result, gain.shifted(bits), *moments]


@operation("standardize")
def _standardize(
    input: Tensor, axes: Axes, eps: float, wanted: bool, centre: bool = True
) -> list[Tensor]:
    result, _, *moments = _moments(input, axes, eps, wanted, centre)
    return [Tensor(x) for x in (result, *moments)]


@gradient(_standardize)
def _standardize_rule(
    run: Run, input: Tensor, axes: Axes, eps: float, wanted: bool, centre: bool = True
) -> Recorded:
    result, gain, *moments = _moments(input, axes, eps, wanted, centre)
    scale, count = result.scale, squares.count(result, axes)

    def pull(g: Tensor) -> Tensor:
        def level() -> Fixed:
            return g.fixed - squares.mean(g.fixed, axes, scale) if centre else g.fixed

        def along() -> Fixed:
            total = g.fixed.product(result, scale, Bilinear("multiply", axes))
            return total.times(1 / count).product(result, scale)

        levelled, slope = g.engine.together(level, along)
        return Tensor(_amplified(levelled - slope, gain))

    return [Tensor(x) for x in (result, *moments)], [(input, pull)]


def _gains(x: Tensor, variance: Operand, weight: Operand | None, eps: float) -> tuple[Fixed, Fixed]:
    """The inverse deviation, and its product with the weight."""
    engine = x.engine
    scale, largest = 61 - engine.precision - _GAIN, engine.bound**2 >> engine.precision
    terms = [to_fixed(engine, variance, FLOAT).within(min(largest, CAPACITY), EDGE)]
    root = _inverse_root(terms, 1, eps, scale)
    return root, root if weight is None else root.wide_product(
        to_fixed(engine, weight, FLOAT), scale
    )


@operation("normalize by running statistics")
def rescaled(x: Tensor, variance: Operand, weight: Operand | None, eps: float) -> Tensor:
    """x · weight / sqrt(variance + eps), where the three have the same number of axes."""
    return Tensor(_amplified(real(x), _gains(x, variance, weight, eps)[1]))


@gradient(rescaled)
def _rescaled_rule(run: Run, x: Tensor, variance: Any, weight: Any, eps: float) -> Recorded:
    values, (root, gain) = real(x), _gains(x, variance, weight, eps)
    summing = Bilinear("multiply", tuple(at for at, size in enumerate(root.shape) if size == 1))

    def to_weight(g: Tensor) -> Tensor:
        return Tensor(_amplified(g.fixed.wide_product(values, values.scale, summing), root))

    pulls = [(x, lambda g: Tensor(_amplified(g.fixed, gain))), (weight, to_weight)]
    return Tensor(_amplified(values, gain)), pulls


def _shaped(values: Operand | None, name: str, given: Shape, shape: Shape) -> Any:
    if values is not None and np.shape(values) != given:
        raise ShapeError(f"the input needs {name} of shape {given}, not {np.shape(values)}")
    return None if values is None else as_array(values).reshape(shape)


def _affine(x: Any, weight: Any, bias: Any) -> Tensor:
    result: Tensor = x if weight is None else x * weight
    return result if bias is None else result + bias


@operation("update of running statistics")
def _follow(running: Tensor, batch: Any, momentum: float | Tensor) -> None:
    old, new = running.fixed, real(batch[0] if len(batch) == 1 else batch.mean(0))
    gap = new.reshape(old.shape) - old
    if isinstance(momentum, Tensor):
        step = gap.wide_product(real(momentum), old.scale)
    else:
        step = gap.times(momentum)
    running.fixed = (old + step).within(max(old.bound, new.bound))


def _by_channel(
    input: Tensor, across: Axes, own: bool, momentum: float | Tensor, eps: float, **named: Any
) -> Tensor:
    """Normalize each channel. With `own`, use the moments over `across` and the later axes."""
    if input.ndim < 2:
        raise ShapeError(f"normalization needs a batch and channels, not shape {input.shape}")
    axes, shape = (*across, *range(2, input.ndim)), (1, input.shape[1], *[1] * (input.ndim - 2))
    mean, variance, weight, bias = (
        _shaped(x, name, shape[1:2], shape) for name, x in named.items()
    )
    running = [named["running_mean"], named["running_var"]] if mean is not None else []
    if (mean is None) != (variance is None) or not (own or running):
        raise ProgramError("give both running_mean and running_var, or in training neither")
    if not own:
        if any(isinstance(x, Tensor) and x.requires_grad for x in running):
            raise ProgramError("running statistics have no gradient: detach() them")
        return _affine(rescaled(input - mean, variance, weight, eps), None, bias)
    if not input.size or math.prod(input.shape[axis] for axis in axes) < 2:
        raise ShapeError(
            f"shape {input.shape} has too few values in a channel to normalize by: use a larger "
            "batch, or running statistics with eval()"
        )
    if not all(isinstance(x, Tensor) and x.dtype == FLOAT for x in running):
        raise ProgramError("running statistics must be secret floats, so that they can be updated")
    result, *moments = _standardize(input, axes, eps, bool(running))
    pairs = zip(running, moments, strict=True)
    updates = (partial(_follow, old, new.snapshot(), momentum) for old, new in pairs)
    output: Tensor = input.engine.together(partial(_affine, result, weight, bias), *updates)[0]
    return output


def batch_norm(
    input: Tensor,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel. In training, the running statistics are updated in place.

    Like all tensors they end at the last place, so they cannot follow a variance near 2^-precision.
    """
    named = {"running_mean": running_mean, "running_var": running_var}
    return _by_channel(input, (0,), training, momentum, eps, **named, weight=weight, bias=bias)


def instance_norm(
    input: Tensor,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of each sample."""
    named = {"running_mean": running_mean, "running_var": running_var}
    return _by_channel(input, (), use_input_stats, momentum, eps, **named, weight=weight, bias=bias)


def _by_last_axes(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    centre: bool,
) -> Tensor:
    shape = tuple(map(operator.index, np.ravel(normalized_shape)))
    if not shape or input.shape[-len(shape) :] != shape:
        name = "layer_norm" if centre else "rms_norm"
        raise ShapeError(f"{name} needs an input that ends in {shape}, not {input.shape}")
    factors = _shaped(weight, "weight", shape, shape), _shaped(bias, "bias", shape, shape)
    axes = tuple(range(input.ndim - len(shape), input.ndim))
    result = _standardize(input, axes, eps, False, centre)[0] if input.size else input * 1.0
    return _affine(result, *factors)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize along the last axes, which have this shape."""
    return _by_last_axes(input, normalized_shape, weight, bias, eps, centre=True)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    eps: float | None = None,
) -> Tensor:
    """input / sqrt(mean(input²) + eps) along the last axes. The default `eps` is float32's."""
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    return _by_last_axes(input, normalized_shape, weight, None, eps, centre=False)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each group of channels of each sample."""
    if input.ndim < 2 or num_groups < 1 or input.shape[1] % num_groups:
        raise ShapeError(
            f"group_norm needs a batch, and channels for {num_groups} equal groups, "
            f"not shape {input.shape}"
        )
    shape = (input.shape[1], *[1] * (input.ndim - 2))
    factors = _shaped(weight, "weight", shape[:1], shape), _shaped(bias, "bias", shape[:1], shape)
    size = math.prod(input.shape[1:]) // num_groups
    result = layer_norm(input.reshape(len(input), num_groups, size), [size], eps=eps)
    return _affine(result.reshape(input.shape), *factors)
