"""The operators that both importers have, beyond those of NumPy and `mpcnet.ml.functional`.

An importer's own table only translates its format's names and arguments into these three.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from mpcnet.ml import functional as F
from mpcnet.ml.importers.forms import is_infinite
from mpcnet.ml.importers.limits import allowed
from mpcnet.ml.layers.module import secret
from mpcnet.online import Tensor
from mpcnet.online.dispatch import gradient, operation
from mpcnet.online.engine import Engine
from mpcnet.online.gradients.tools import Recorded, Run, scaled
from mpcnet.online.graph import no_grad
from mpcnet.online.ops import einsum as sums
from mpcnet.online.ops.operands import as_array, is_finer, is_masked, masked, unmasked

_GAIN = 1 << 10


def standardized(
    x: Any,
    axes: Sequence[int],
    epsilon: float,
    centred: int = 1,
    correction: int = 0,
    summed: int = 0,
) -> Any:
    """(x - mean) / sqrt(variance + epsilon), or if not `centred` that with a mean of zero.

    The variance has PyTorch's `correction`. If `summed`, the squares are not divided at all.
    """
    chosen = normalize_axis_tuple(tuple(axes), x.ndim)
    last, shape = range(-len(chosen), 0), [x.shape[axis] for axis in chosen]
    ratio = (1 if summed else math.prod(shape) - correction) / max(math.prod(shape), 1)
    moved: Any = np.moveaxis(x, chosen, last)
    y: Any = (F.layer_norm if centred else F.rms_norm)(moved, shape, eps=epsilon * ratio)
    return np.moveaxis(y * math.sqrt(ratio) if correction or summed else y, last, chosen)


def over_root(x: Any, square: Any) -> Any:
    return x / np.sqrt(square)


def root_of_squares(x: Any, axes: Any, keepdims: bool, mean: bool = False) -> Any:
    """The root of their sum, or of their mean."""
    if not isinstance(x, Tensor):
        return np.sqrt((np.mean if mean else np.sum)(x * x, axes, keepdims=keepdims))
    length = x.norm(2, axes, keepdims)
    return length * math.sqrt(length.size / max(x.size, 1)) if mean else length


def root_of_sum(root: Any, term: Any) -> Any:
    """sqrt(root² + term)."""
    return _root_of_sum(root, term) if isinstance(root, Tensor) else np.sqrt(root * root + term)


@operation("root of a sum")
def _root_of_sum(root: Tensor, term: Any) -> Any:
    """Small operands are magnified, so that the square keeps its digits."""
    small = (root < 1) & (term < 1)
    gain = 1 + (_GAIN - 1) * small
    result = np.sqrt(np.square(root * gain) + term * (gain * gain))
    return np.where(small, result / _GAIN, result)


@gradient(_root_of_sum)
def _root_of_sum_rule(run: Run, root: Any, term: Any) -> Recorded:
    y = run(root, term)
    return y, [(root, lambda g: scaled(g, root / y)), (term, lambda g: scaled(g, 0.5 / y))]


def _times(x: Any, factor: Any) -> Any:
    """A product that keeps over 30 bits of a public factor, where a plain one may keep only 18."""
    if isinstance(factor, Tensor):
        return x * factor
    mantissa, exponent = np.frexp(np.asarray(factor, float))
    leading = np.ldexp(np.rint(np.ldexp(mantissa, 16)), exponent - 16)
    return x * leading + x * (factor - leading)


def _is_constant(x: Any) -> bool:
    """Whether it is public, or has the further bits that a secret factor gets."""
    return not isinstance(x, Tensor) or is_finer(x)


def exact_at_ties(x: Any, y: Any, divides: int) -> Any:
    """x / y or x · y, for a rounding that follows.

    The result is exact at the multiples of ½, and otherwise on the right side of them. It counts as
    such a multiple if the last place of x allows that. Unless y is a short binary fraction, it also
    does within float32's rounding, so that 1 / 0.1 is 10, as in PyTorch.
    """
    rough = x / y if divides else x * y
    if not isinstance(rough, Tensor) or rough.dtype.kind != "f" or is_masked(rough):
        return rough
    if not divides and not (_is_constant(y) and isinstance(x, Tensor)):
        if not _is_constant(x):
            return rough  # both are held as they are, so a product at a tie is exact
        x, y = y, x
    factor, divisor = (1, y) if divides else (y, 1)
    with no_grad():
        # Remainders are taken 32 times as large, which keeps their own rounding below x's.
        dividend, unit = _times(32 * x, factor), math.ldexp(1, -rough.engine.precision)
        halves: Any = np.rint(2 * rough)
        halves = halves + np.rint((dividend - _times(16 * halves, divisor)) / (16 * divisor))
        rest = dividend - _times(16 * halves, divisor)
        last_bits = (y - np.rint(y)) * _GAIN
        drift = abs(dividend) * 2.0**-24 + 2 * unit + (0 if divides else abs(x) * (16 * unit**2))
        slack = abs(factor) * (16 * unit) + (last_bits != np.rint(last_bits)) * drift
        side = np.sign(rest) * np.sign(divisor) * (abs(rest) > slack)
        error = rough - halves / 2
        error = error - side * np.clip(abs(error), unit, 0.5 - unit)
    return rough - error


def matmul(input: Any, other: Any) -> Any:
    left, right = np.shape(input), np.shape(other)
    allowed([*np.broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:]])
    return np.matmul(input, other)


def einsum(equation: str, *operands: Any) -> Any:
    several = len(operands) == 1 and isinstance(operands[0], list | tuple)
    given = [as_array(x) for x in (operands[0] if several else operands)]
    _, labels, sizes = sums.parse(equation.replace(" ", ""), given)
    allowed([sizes[label] for label in labels])
    return np.einsum(equation, *given)


def gather(input: Any, dim: int, index: Any) -> Any:
    reach = [slice(size) for size in index.shape]
    reach[dim] = slice(None)
    allowed([index.size, input.shape[dim] if isinstance(index, Tensor) else 1])
    return np.take_along_axis(input[tuple(reach)], index, dim)


def along_axis(input: Any, dim: int, index: Any) -> Any:
    """A view at a place or a slice of one axis."""
    return input[(*[slice(None)] * normalize_axis_index(dim, input.ndim), index, ...)]


def split(x: Any, sizes: Sequence[int], axis: int) -> tuple[Any, ...]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"pieces of {list(sizes)} do not add up to {x.shape[axis]}")
    pieces = zip(accumulate(sizes), sizes, strict=True)
    return tuple(along_axis(x, axis, slice(end - size, end)) for end, size in pieces)


def pad(x: Any, sides: Sequence[tuple[int, int]], mode: Any, value: Any = None) -> Any:
    """With NumPy's modes. A negative margin crops, before anything is added."""
    shape = allowed([max(size + a + b, 0) for size, (a, b) in zip(x.shape, sides, strict=True)])
    x = x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in sides)]
    before = np.minimum(np.maximum([a for a, _ in sides], 0), shape)
    margins = np.stack([before, np.subtract(shape, x.shape) - before], 1).tolist()
    if value is None or mode != "constant":
        return np.pad(x, margins, mode)
    whole: Any = secret(x) if isinstance(value, Tensor) else x
    return np.pad(whole, margins, constant_values=as_array(value).reshape(()))


def interpolated(
    x: Any, axis: int, sources: Any, a: float | None = None, width: float = 1, inside: bool = False
) -> Any:
    """x at these places of an axis, by a linear kernel or with `a` a cubic one, times `width` wide.

    Beyond the ends, the last elements repeat, or with `inside` count for nothing.
    """
    size, reach = x.shape[axis], math.ceil(width * (1 if a is None else 2))
    taps = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(taps - sources) / width
    if a is None:
        weights = np.maximum(1 - d, 0)
    else:
        far = a * (((d - 5) * d + 8) * d - 4) * (d < 2)
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, far)
    weights = weights * ((taps >= 0) & (taps < size)) if inside else weights
    matrix = np.zeros((size, len(sources)))
    places = taps.clip(0, size - 1), np.arange(len(sources))
    np.add.at(matrix, places, weights / weights.cumsum(0)[-1])  # summed in a fixed order
    return np.moveaxis(np.moveaxis(x, axis, -1) @ matrix, -1, axis)


def infinite(*operands: Any, beside: bool = False) -> list[Any]:
    """The operands, where beside a secret each public one that holds infinities is a mask."""

    def as_mask(x: Any) -> Any:
        if isinstance(x, Tensor) or np.result_type(x).kind != "f" or not is_infinite(x).any():
            return x
        (engine := Engine.current()).channel.note("a mask", operands=[np.asarray(x)])
        return masked(*unmasked(np.where(is_infinite(x), np.copysign(np.inf, x), x)), engine)

    beside = beside or any(isinstance(x, Tensor) for x in operands)
    return [as_mask(x) if beside else x for x in operands]
