"""Products with secret factors that need more bits than a float has: constants, and int8's scales.

Each operator stands beside the function with which the owner encodes its factors. No encoding
depends on the run's precision.
"""

from functools import partial
from typing import Any, Literal

import numpy as np

from mpcnet.errors import ShapeError
from mpcnet.ml.importers import forms
from mpcnet.ml.importers.blueprint import Array
from mpcnet.ml.importers.onnx.operators.table import Value, along, broadcast, operator
from mpcnet.ml.layers.module import secret
from mpcnet.online import Tensor
from mpcnet.online.dispatch import operation
from mpcnet.online.engine import PRECISIONS
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions.exact import combination, count_below
from mpcnet.online.tensor import FLOAT, INT

Levels = Literal["int8", "uint8", "int16", "uint16"]

_COARSE = 1 << PRECISIONS[0]
_USUAL = 20  # the precision that a multiplier is made for; a higher one shortens it
_STEP = 40  # fractional bits of a step's size
_FRACTION = 18  # of a number of steps, before it is rounded
_TIE = 2  # units of those within which a number is a tie, as it may be in float32


def fine(factor: Array) -> Array:
    """A factor as two floats, of which every precision holds the first exactly."""
    whole = np.rint(factor.astype(np.float64) * _COARSE)
    with np.errstate(invalid="ignore"):
        rest = np.nan_to_num(factor.astype(np.float64) * _COARSE - whole)
    return np.stack([whole / _COARSE, rest], -1)


@operator("Scale")
def scale(x: Value, factor: Value) -> Any:
    """x times a `fine` factor."""
    broadcast(x, factor[..., 0])
    return np.vecdot(np.stack([x, x * (1 / _COARSE)], -1), factor)


@operator("Joined")
def joined(first: Value, second: Value, *, form: forms.Form) -> Any:
    return forms.joined(first, secret(second), form)


def step_size(scale: Array) -> Array:
    return np.asarray(np.rint(np.ldexp(scale, _STEP)).clip(max=2.0**61), np.int64)


@operation("dequantize")
def _dequantize(levels: Tensor, size: Tensor) -> Tensor:
    return Tensor(levels.fixed.product(size.fixed.shifted(-_STEP), levels.engine.precision))


@operator("Dequantize")
def dequantize(x: Value, size: Value, zero: Value, *, axis: int = 1) -> Any:
    """(x - zero) times a `step_size`."""
    return _dequantize(x - along(zero, axis, x), secret(along(size, axis, x)))


def _gain_bits(levels: Levels, scale: int) -> int:
    """Fractional bits of a multiplier: all that its product with an unsaturated value leaves."""
    return 60 - np.iinfo(levels).bits - scale


def quantizer(step: Array, zero: Array, levels: Levels, whole: bool) -> list[Array]:
    """`Quantize`'s multiplier and its two limits, for floats or for `whole` sums of 32 bits."""
    info, offset = np.iinfo(levels), zero.astype(np.float64)
    bits = _gain_bits(levels, 0 if whole else _USUAL)
    gain = np.rint(np.ldexp(1 / step, bits)).clip(max=2.0**61)
    ends: list[Array] = [(info.min - offset) * step, (info.max - offset) * step]
    if whole:
        ends = [np.floor(ends[0]), np.ceil(ends[1])]
        ends = [end.clip(-(2**31), 2**31 - 1).astype(np.int32) for end in ends]
    return [gain.astype(np.int64), *ends]


def _half_even(x: Fixed) -> Fixed:
    even, rest = x.split(_FRACTION + 1)
    half = 1 << _FRACTION - 1
    edges = [_TIE + 1 - 3 * half, -half - _TIE, half + _TIE + 1, 3 * half - _TIE]
    return (even - count_below(rest, edges)).plus(2)


@operation("quantize")
def _quantize(
    x: Tensor, gain: Tensor, low: Tensor, high: Tensor, zero: Tensor, levels: Levels
) -> Tensor:
    """Values that saturate are set aside first, so that the product cannot overflow."""
    engine, info, value = x.engine, np.iinfo(levels), x.fixed
    above_low, below_high = engine.together(
        low.fixed.gap(value).negative, value.gap(high.fixed).negative
    )
    # The limits may have been rounded to one number, and then the lower one wins.
    (chosen,) = Fixed.look_up(engine, above_low, ([1], 0))
    inside = chosen.select(below_high)
    kept, offset = engine.together(
        *(partial(inside.product, z, bound=z.bound) for z in (value, zero.fixed))
    )
    bits = _gain_bits(levels, _USUAL if x.dtype == FLOAT else 0)
    multiplier = gain.fixed.shifted(-bits).rescale(min(bits, _gain_bits(levels, value.scale)))
    steps = _half_even(kept.product(multiplier, _FRACTION, bound=1 << info.bits + _FRACTION))
    lowest = Fixed.public(engine, info.min, 0)
    terms = [
        (steps, 1),
        (offset, 1),
        (lowest, 1),
        (chosen, info.max - info.min),
        (inside, -info.max),
    ]
    return Tensor(combination(terms, 0, max(info.max, -info.min)), INT)


@operator("Quantize")
def quantize(
    x: Value, gain: Value, low: Value, high: Value, zero: Value, *, levels: Levels, axis: int = 1
) -> Any:
    """The nearest level, and the even one of two. Its inputs come from `quantizer`."""
    gain, low, high, zero = (secret(along(z, axis, x)) for z in (gain, low, high, zero))
    if [z.dtype for z in (gain, low, high, zero)] != [INT, x.dtype, x.dtype, INT]:
        raise ShapeError(f"its factors are not those for {x.dtype} values")
    return _quantize(x.detach(), gain, low, high, zero, levels)
