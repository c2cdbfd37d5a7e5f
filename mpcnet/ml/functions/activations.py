"""Activations and distances, as in `torch.nn.functional`.

Every activation takes any input. Errors are absolute unless a public factor is part of the
function, and a unit is the last place, 2^-precision.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from mpcnet.errors import ProgramError, ShapeError
from mpcnet.ml.functions import activation_gradients as rules
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call, operation
from mpcnet.online.functions import series
from mpcnet.online.ops import activations, statistics
from mpcnet.online.ops.operands import Operand, as_array

__all__ = [
    "cdist",
    "cosine_similarity",
    "elu",
    "gelu",
    "glu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_softmax",
    "logsigmoid",
    "logsumexp",
    "mish",
    "normalize",
    "one_hot",
    "pairwise_distance",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _store(result: Tensor, input: Tensor, inplace: bool) -> Tensor:
    if inplace:
        call(np.copyto, input, result)
    return input if inplace else result


def _choose(value: str, name: str, *choices: str) -> None:
    if value not in choices:
        raise ProgramError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(input, 0), exactly."""
    return _store(activations.relu(input), input, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """The input, and where it is negative, its product with the slope."""
    return _store(rules.leaky_relu(input, negative_slope), input, inplace)


def prelu(input: Tensor, weight: Operand) -> Tensor:
    """`leaky_relu` with one slope, or one for each channel, which may be secret and be trained."""
    slope, channels = as_array(weight), input.shape[1] if input.ndim > 1 else 1
    if slope.ndim > 1 or slope.size not in (1, channels):
        raise ShapeError(
            f"prelu needs one weight, or one for each of {channels} channels, "
            f"not shape {slope.shape}"
        )
    positive = activations.relu(input)
    shape = (slope.size, *[1] * (input.ndim - 2)) if input.ndim else ()
    result: Tensor = positive + (input - positive) * slope.reshape(shape)
    return result


def _exponential_unit(input: Tensor, above: float, below: float) -> Tensor:
    """`above` times a positive input, and `below` times `expm1` of any other."""
    positive = activations.relu(input)
    parts = input.engine.together(
        lambda: positive * above, lambda: call(np.expm1, input - positive) * below
    )
    result: Tensor = parts[0] + parts[1]
    return result


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """The input, and where it is negative, alpha · expm1(input), with the error of `expm1`."""
    return _store(_exponential_unit(input, 1, alpha), input, inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """1.0507 · elu(input, 1.6733)."""
    return _store(_exponential_unit(input, _SELU_SCALE, _SELU_SCALE * _SELU_ALPHA), input, inplace)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """The input, kept between the limits. At the lower one its gradient is 0, as `relu`'s is."""
    if min_val > max_val:
        raise ProgramError(f"min_val, {min_val}, must not be above max_val, {max_val}")
    above = activations.relu(call(np.stack, [input - min_val, input - max_val]))
    between = above[0] - above[1] + min_val
    if (bound := max(abs(min_val), abs(max_val))) < input.engine.limit:  # it shortens what follows
        between.fixed = between.fixed.assume(math.ceil(bound * 2**between.fixed.scale) + 2)
    return _store(between, input, inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """min(max(input, 0), 6), exactly."""
    return hardtanh(input, 0, 6, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """relu6(input + 3) / 6."""
    return _store(relu6(input + 3) / 6, input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """input · hardsigmoid(input). Beyond ±3 it is `relu`."""
    above = activations.relu(call(np.stack, [input + 3, input - 3]))
    ramp = above[0] - above[1]
    return _store((ramp - 3) * ramp / 6 + above[1], input, inplace)


def sigmoid(input: Tensor, *, approximate: str = "none") -> Tensor:
    """1 / (1 + exp(-input)) within 4e-6 and 2 units. The result never leaves [0, 1].

    Two forms of straight lines cost a quarter to a third of the bytes: "three_piece", which is
    clip(input + 0.5, 0, 1) and within 0.38, and "five_piece", which is within 0.066.
    """
    _choose(approximate, "approximate", "none", "three_piece", "five_piece")
    if approximate == "three_piece":
        result: Tensor = call(np.clip, input + 0.5, 0, 1)
        return result
    return activations.sigmoid(input) if approximate == "none" else rules.five_piece(input)


def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(input)) within 5e-6 and 2 units. It is never positive."""
    return rules.logsigmoid(input)


def tanh(input: Tensor) -> Tensor:
    """Within 7e-6 and 2 units. The result never leaves [-1, 1]."""
    return activations.tanh(input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta · input)) / beta, and the input itself where beta · input > threshold.

    For beta = 1 it is within 5e-6 and 2 units, and never negative. Another beta divides that error,
    and adds those of two public factors.
    """
    scaled: Any = input if beta == 1 else input * beta
    result: Any = rules.softplus(scaled)
    result = result if beta == 1 else result / beta
    if threshold < series.coefficients()["softplus"]["knots"][-1]:  # beyond, they are the same
        result = call(np.where, scaled > threshold, input, result)
    return result  # type: ignore[no-any-return]


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """input · Φ(input), or its "tanh" form, within 2e-4 and a unit. Beyond ±4.1 it is `relu`."""
    _choose(approximate, "approximate", "none", "tanh")
    return rules.gelu(input, "gelu" if approximate == "none" else "gelu_tanh")


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """input · sigmoid(input), within 2e-5 and 2 units."""
    return _store(rules.silu(input), input, inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """input · tanh(softplus(input)), within 2e-5 and 2 units."""
    return _store(rules.mish(input), input, inplace)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second half."""
    if not -input.ndim <= dim < input.ndim or input.shape[dim] % 2:
        raise ShapeError(f"glu needs an even size along axis {dim}, not shape {input.shape}")
    values, gates = call(np.split, input, 2, dim)
    result: Tensor = values * activations.sigmoid(gates)
    return result


def _classes(input: Tensor, dim: int | None) -> int:
    if dim is None and np.ndim(input) > 2:
        raise ShapeError(f"say with dim= which axis of shape {input.shape} holds the classes")
    return -1 if dim is None else dim


def softmax(input: Tensor, dim: int | None = None) -> Tensor:
    """Probabilities within 3e-5, 3e-9 for each class and 10 units, which never leave [0, 1].

    Where a public -inf masks the input, they are exactly 0.
    """
    return activations.softmax(input, _classes(input, dim))


def log_softmax(input: Tensor, dim: int | None = None) -> Tensor:
    """The logarithm of `softmax`, with the same absolute error however small the probability is."""
    return activations.log_softmax(input, _classes(input, dim))


def logsumexp(input: Tensor, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
    """log(sum(exp(input))), with the absolute error of `softmax`."""
    return activations.logsumexp(input, dim, keepdim)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Class numbers as rows of 0 and 1. `num_classes` is needed, since the largest is secret."""
    if num_classes == -1:
        raise ShapeError("one_hot needs num_classes, because the largest class is secret")
    result: Tensor = call("one_hot", tensor, num_classes)
    return result


def normalize(
    input: Tensor, p: float = 2.0, dim: int | tuple[int, ...] = 1, eps: float = 1e-12
) -> Tensor:
    """input / max(its norm, eps), within 5e-5 and 8 units for vectors of any length but 0.

    A vector of zeros stays zeros.
    """
    return statistics.normalize(input, p, dim, eps)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The norm of x1 - x2 + eps along the last axis, with the error of `np.linalg.norm`."""
    return statistics.norm(x1 - x2 + eps, p, -1, keepdim)


@operation("cosine_similarity")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The dot product of the operands after `normalize`. It is 0 beside a vector of zeros."""
    shape = np.broadcast_shapes(x1.shape, x2.shape)
    axis = normalize_axis_index(dim, len(shape))

    def unit(x: Any) -> Tensor:
        padded = (1,) * (len(shape) - x.ndim) + x.shape
        full = np.broadcast_to(x, (*padded[:axis], shape[axis], *padded[axis + 1 :]))
        return normalize(call(np.moveaxis, full, axis, -1), 2, -1, eps)

    left, right = x1.engine.together(lambda: unit(x1), lambda: unit(x2))
    result: Tensor = (left[..., None, :] @ right[..., None])[..., 0, 0]
    return result


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0) -> Tensor:
    """The distance of each row of x1 from each row of x2, with the error of `np.linalg.norm`.

    For p = 2 the traffic goes with the number of pairs, and otherwise with pairs times columns.
    """
    shapes = np.shape(x1), np.shape(x2)
    if min(map(len, shapes)) < 2 or shapes[0][-1] != shapes[1][-1]:
        raise ShapeError(
            f"cdist needs rows of equal length, not shapes {shapes[0]} and {shapes[1]}"
        )
    if p == 2:
        return statistics.cdist(x1, x2)
    return statistics.norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)
