"""Saturating functions and the softmax family. Each takes any argument."""

import math
from typing import Any

import numpy as np

from mpcnet.errors import ShapeError
from mpcnet.online.dispatch import implements
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exponentials
from mpcnet.online.functions.polynomials import piecewise
from mpcnet.online.ops.operands import real
from mpcnet.online.ops.reductions import Axes, axes_of
from mpcnet.online.tensor import Tensor


@implements("relu")
def relu(x: Tensor) -> Tensor:
    """max(x, 0), exactly."""
    return Tensor(x.precise.relu(), x.dtype)


@implements(np.tanh)
def tanh(x: Tensor) -> Tensor:
    """Within 7e-6 and 2 units, for any x. The result never leaves [-1, 1]."""
    return Tensor(piecewise(real(x), "tanh"))


@implements("erf")
def erf(x: Tensor) -> Tensor:
    """Within 4e-6 and 2 units, for any x. The result never leaves [-1, 1]."""
    return Tensor(piecewise(real(x), "erf"))


@implements("sigmoid", "expit")
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + e^-x) within 4e-6 and 2 units, for any x. The result never leaves [0, 1]."""
    return Tensor(piecewise(real(x), "sigmoid"))


def weights_of(x: Tensor, axes: tuple[int, ...]) -> tuple[Fixed, Fixed, Fixed]:
    """The largest value, each value less the largest, and the exponentials of those."""
    values: Any = x
    largest = real(np.max(values, axes, keepdims=True))
    lowered = real(x) - largest
    count = math.prod(x.shape[axis] for axis in axes)
    return largest, lowered, exponentials.weights(lowered, count)


@implements("softmax")
def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """e^x over its sum, within 3e-5, 3e-9 for each class and 10 units, and within [0, 1].

    A value that is 23 or more below the largest gives exactly 0, and so does one that a public
    -inf masks. If all are masked, their results still add up to 1.
    """
    axes = axes_of(x, axis)
    if not x.size:
        return Tensor(real(x))
    weights = weights_of(x, axes)[2]
    return Tensor(exponentials.shares(weights, weights.sum(axes, True)))


@implements("log_softmax")
def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """x less its `logsumexp`, with that error. A masked value gives a result below the range."""
    axes = axes_of(x, axis)
    if not x.size:
        return Tensor(real(x))
    _, lowered, weights = weights_of(x, axes)
    return Tensor(lowered - exponentials.log_total(weights.sum(axes, True)))


@implements("logsumexp")
def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(e^x)) for any x. Its absolute error is that of `softmax`."""
    axes = axes_of(x, axis)
    if not all(x.shape[axis] for axis in axes):
        raise ShapeError("there is no logsumexp of no elements")
    largest, _, weights = weights_of(x, axes)
    result = largest + exponentials.log_total(weights.sum(axes, True))
    shape = tuple(size for axis, size in enumerate(result.shape) if keepdims or axis not in axes)
    return Tensor(result.reshape(shape))
