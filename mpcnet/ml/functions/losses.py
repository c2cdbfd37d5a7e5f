"""Losses, as in `torch.nn.functional`.

While gradients are recorded, a loss's value is computed only when it is first used, so a training
step pays for no logarithm.

`sample_weight` holds weights or a mask, secret or public, for the leading axes of the losses. A
mean is then the weighted one, and 0 if no weight is left.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpcnet.errors import ProgramError, RangeError, ShapeError, UnsupportedError
from mpcnet.kernels.bilinear import Shape
from mpcnet.ml.functions.activations import cosine_similarity, one_hot, relu, sigmoid, softplus
from mpcnet.ml.functions.weighing import Losses, fitting, loss, times
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exact, exponentials, maxima, powers, squares
from mpcnet.online.ops.operands import Operand, as_array, cast, engine_of, real, to_fixed
from mpcnet.online.tensor import FLOAT, INT

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_embedding_loss",
    "cross_entropy",
    "hinge_embedding_loss",
    "huber_loss",
    "l1_loss",
    "margin_ranking_loss",
    "mse_loss",
    "nll_loss",
    "relu_softmax",
    "smooth_l1_loss",
]


def _pair(input: Operand, target: Operand) -> tuple[Any, Any]:
    """The input as secret floats, and a target of the same shape."""
    x, y = as_array(input), as_array(target)
    if x.shape != y.shape:
        raise ShapeError(f"an input of shape {x.shape} needs targets of that shape, not {y.shape}")
    return Tensor(to_fixed(engine_of(x, y), x, FLOAT)), y


@loss
def binary_cross_entropy_with_logits(
    input: Tensor, target: Operand, weight: Operand | None = None, *, reduction: str = "mean",
    pos_weight: Operand | None = None, sample_weight: Operand | None = None,
) -> Losses:  # fmt: skip
    """The loss of any logits against targets in [0, 1]."""
    x, y = _pair(input, target)
    together, positive = x.engine.together, fitting(pos_weight, x.shape, "pos_weight")
    pull = times(y, positive)
    both = None if positive is None else 1 + pull - cast(y, FLOAT)

    def values() -> Any:
        soft, linear = together(lambda: times(softplus(x), both), lambda: x * pull)
        return soft - linear

    slopes = [
        (input, lambda: times(sigmoid(x), both) - pull),
        (target, lambda: -x if positive is None else (positive - 1) * softplus(-x) - x),
    ]
    losses = Losses(x.shape, values, slopes, fitting(weight, x.shape, "weight"))
    return losses.reduced(reduction, sample_weight, weight, pos_weight)


@loss
def binary_cross_entropy(
    input: Tensor, target: Operand, weight: Operand | None = None, *, reduction: str = "mean",
    sample_weight: Operand | None = None,
) -> Losses:  # fmt: skip
    """The loss of probabilities, where 0 counts as half a unit. Logits are cheaper and finer."""
    p, y = _pair(input, target)
    engine, truths = p.engine, np.stack([1.0 - y, 1.0 * y], -1)
    sides: Any = np.stack([1 - p, p], -1)

    def logs() -> Any:
        return Tensor(powers.log(real(sides), engine.precision))

    def slope() -> Any:
        ratios = truths / np.maximum(sides, max(2.0**-engine.precision, 2 / engine.limit))
        return ratios[..., 0] - ratios[..., 1]

    slopes = [(input, slope), (target, lambda: np.vecdot(logs(), [1, -1]))]
    losses = Losses(p.shape, lambda: -np.vecdot(logs(), truths), slopes)
    losses.weights = fitting(weight, p.shape, "weight")
    return losses.reduced(reduction, sample_weight, weight)


def relu_softmax(input: Tensor, dim: int = -1) -> Tensor:
    """SecureML's stand-in for softmax: `relu` over its sum, and equal shares if that is 0."""
    kept = relu(input)
    total = kept.sum(dim, keepdims=True)
    empty = total <= 0
    result: Tensor = (kept + empty) / (total + empty * input.shape[dim])
    return result


def _classes_last(input: Any, target: Operand) -> tuple[Any, Any]:
    shape, given = np.shape(input), as_array(target)
    axis = min(len(shape) - 1, 1)
    indices = shape[:axis] + shape[axis + 1 :]
    if not shape or not shape[axis] or given.shape not in (shape, indices):
        raise ShapeError(
            f"an input of shape {shape} needs classes, and targets that are class indices of shape "
            f"{indices} or probabilities of its own shape, not {given.shape}"
        )
    if given.shape == indices and given.dtype.kind == "f":
        raise UnsupportedError("class indices must be integers: use astype(int)")
    if len(shape) <= 2:
        return input, given
    return np.moveaxis(input, 1, -1), np.moveaxis(given, 1, -1) if given.shape == shape else given


def _truth(
    y: Any, shape: Shape, weight: Any, ignored: int, smoothing: float, reduction: str
) -> tuple[Any, ...]:
    """Each class's weight in each loss, their sums (None if 1), and `Losses`' weights and mass."""
    count, kept, mass = shape[-1], None, None
    if weight is not None and np.shape(weight) != (count,):
        raise ShapeError(f"weight needs a value for each of {count} classes")
    weight, hard = None if weight is None else as_array(weight), y.shape != shape
    if hard:
        mass = kept = y != ignored
        y = cast(y, INT) * kept
        if not isinstance(y, Tensor) and ((y < 0) | (y >= count)).any():
            raise RangeError(f"a class index is outside 0 to {count - 1}")
        y = one_hot(y, count) if isinstance(y, Tensor) else np.equal.outer(y, range(count)) * 1
        if reduction == "mean" and isinstance(weight, np.ndarray):  # only their ratios matter
            weight = weight / (np.abs(weight).max() or 1)
        if weight is not None:
            mass = np.vecdot(y, weight) * kept
    y = times(y * (1 - smoothing) + smoothing / count if smoothing else y, weight)
    sums = None if hard and weight is None else y.sum(-1, keepdims=True)
    return y, sums, kept, mass


@loss
def _cross_entropy(
    input: Tensor, target: Any, weight: Operand | None, ignored: int, smoothing: float, cheap: bool,
    reduction: str, sample_weight: Operand | None,
) -> Losses:  # fmt: skip
    engine, last = engine_of(input, target), (np.ndim(input) - 1,)
    x = to_fixed(engine, input, FLOAT)

    def softmax() -> tuple[Callable[[], Fixed], Callable[[], Fixed]]:
        """Two functions, which compute the probabilities and their logarithms."""
        if cheap:
            shares = relu_softmax(Tensor(x)).fixed.assume(2 << x.scale)
            return lambda: shares, partial(powers.log, shares, x.scale)
        lowered = x - maxima.largest(x.rearrange(lambda part: np.moveaxis(part, -1, 0)))[..., None]
        terms = exponentials.weights(lowered, x.shape[-1])
        total = terms.sum(last, True)
        return (
            lambda: exponentials.shares(terms, total),
            lambda: lowered - exponentials.log_total(total),
        )

    (shares, logs), (truth, sums, kept, mass) = engine.together(
        softmax, partial(_truth, target, x.shape, weight, ignored, smoothing, reduction)
    )
    slopes = [
        (input, lambda: times(Tensor(shares()), sums) - truth),
        (target, lambda: times(Tensor(logs()) * (smoothing - 1), weight)),
    ]
    losses = Losses(x.shape[:-1], lambda: -np.vecdot(Tensor(logs()), truth), slopes, kept, mass)
    return losses.reduced(reduction, sample_weight, weight)


def cross_entropy(
    input: Tensor, target: Operand, weight: Operand | None = None, *, ignore_index: int = -100,
    reduction: str = "mean", label_smoothing: float = 0.0, sample_weight: Operand | None = None,
    approximate: str = "none",
) -> Tensor:  # fmt: skip
    """The loss of any logits against class indices or probabilities, secret or public.

    With approximate="relu", `relu_softmax` stands in for softmax in the value and in the gradient,
    which is still the probabilities less the target.
    """
    if approximate not in ("none", "relu"):
        raise ProgramError(f"approximate must be 'none' or 'relu', not {approximate!r}")
    if not 0 <= label_smoothing <= 1:
        raise ProgramError("label_smoothing must be from 0 to 1")
    (x, y), cheap = _classes_last(input, target), approximate == "relu"
    return _cross_entropy(
        x, y, weight, ignore_index, label_smoothing, cheap, reduction, sample_weight
    )


@loss
def _nll_loss(
    input: Tensor, target: Any, weight: Operand | None, ignored: int, reduction: str,
    sample_weight: Operand | None,
) -> Losses:  # fmt: skip
    if target.shape == input.shape:
        raise ShapeError("nll_loss needs class indices as its targets")
    truth, _, kept, mass = _truth(target, input.shape, weight, ignored, 0, reduction)
    losses = Losses(
        target.shape, lambda: -np.vecdot(input, truth), [(input, lambda: -truth)], kept, mass
    )
    return losses.reduced(reduction, sample_weight, weight)


def nll_loss(
    input: Tensor, target: Operand, weight: Operand | None = None, *, ignore_index: int = -100,
    reduction: str = "mean", sample_weight: Operand | None = None,
) -> Tensor:  # fmt: skip
    """The loss of logarithms of probabilities against class indices, secret or public."""
    x, y = _classes_last(input, target)
    return _nll_loss(x, y, weight, ignore_index, reduction, sample_weight)


def _opposed(first: Any, second: Any, values: Callable[[], Any], slope: Any) -> Losses:
    """Losses of first - second."""
    return Losses(slope.shape, values, [(first, lambda: slope), (second, lambda: -slope)])


@loss
def mse_loss(
    input: Tensor, target: Operand, *, reduction: str = "mean", sample_weight: Operand | None = None
) -> Losses:
    """The squared error. It is right if the result is in range, even if the sum is not."""
    gap = np.subtract(*_pair(input, target))
    d, axes = gap.fixed, tuple(range(gap.ndim))
    losses = _opposed(input, target, lambda: Tensor(d.wide_product(d, d.scale)), gap)
    losses.factor, losses.total = 2, lambda count: squares.divided(squares.squares(d, axes), count)
    return losses.reduced(reduction, sample_weight)


@loss
def l1_loss(
    input: Tensor, target: Operand, *, reduction: str = "mean", sample_weight: Operand | None = None
) -> Losses:
    return _huber(input, target, 0, True).reduced(reduction, sample_weight)


def _huber(input: Tensor, target: Operand, width: float, unit_slope: bool) -> Losses:
    if not 0 <= width < math.inf:
        raise ProgramError("a loss's beta or delta must be finite, and not negative")
    gap = np.subtract(*_pair(input, target))
    unit = 2.0**-gap.engine.precision
    width = round(width / unit) * unit
    if unit_slope and not width:
        sign = Tensor(exact.sign(gap.fixed), INT)
        return _opposed(input, target, lambda: gap * sign, sign)
    inner = gap.clip(-width, width)
    slope = inner / width if unit_slope else inner
    return _opposed(input, target, lambda: slope * (gap - inner / 2), slope)


@loss
def smooth_l1_loss(
    input: Tensor, target: Operand, *, reduction: str = "mean", beta: float = 1.0,
    sample_weight: Operand | None = None,
) -> Losses:  # fmt: skip
    return _huber(input, target, beta, True).reduced(reduction, sample_weight)


@loss
def huber_loss(
    input: Tensor, target: Operand, reduction: str = "mean", delta: float = 1.0, *,
    sample_weight: Operand | None = None,
) -> Losses:  # fmt: skip
    return _huber(input, target, delta, False).reduced(reduction, sample_weight)


@loss
def hinge_embedding_loss(
    input: Tensor, target: Operand, margin: float = 1.0, *, reduction: str = "mean",
    sample_weight: Operand | None = None,
) -> Losses:  # fmt: skip
    """The input where the target is 1, and relu(margin - input) where it is -1."""
    x, y = _pair(input, target)
    alike, unlike, near = x.engine.together(lambda: y != -1, lambda: y != 1, lambda: x <= margin)
    pushed = near * unlike
    slope = cast(alike, INT) - cast(pushed, INT)
    losses = Losses(x.shape, lambda: x * slope + pushed * margin, [(input, lambda: slope)])
    return losses.reduced(reduction, sample_weight)


def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Operand, margin: float = 0.0, *,
    reduction: str = "mean", sample_weight: Operand | None = None,
) -> Tensor:  # fmt: skip
    """1 - cosine where the target is 1, and relu(cosine - margin) where it is -1."""
    distance = 1 - cosine_similarity(input1, input2, -1)
    signs = np.broadcast_to(as_array(target), distance.shape)
    return hinge_embedding_loss(
        distance, signs, 1 - margin, reduction=reduction, sample_weight=sample_weight
    )


@loss
def margin_ranking_loss(
    input1: Tensor, input2: Operand, target: Operand, margin: float = 0.0, *,
    reduction: str = "mean", sample_weight: Operand | None = None,
) -> Losses:  # fmt: skip
    """relu(margin - target · (input1 - input2))."""
    gap, y = np.subtract(*_pair(input1, input2)), as_array(target)
    short = margin - gap * fitting(y, gap.shape, "target")
    active = short >= 0
    losses = _opposed(input1, input2, lambda: short * active, -1 * y * active)
    losses.slopes.append((target, lambda: -gap * active))
    return losses.reduced(reduction, sample_weight)
