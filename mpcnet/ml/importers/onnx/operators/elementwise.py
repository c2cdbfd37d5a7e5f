"""Arithmetic, logic, casts and activations. Secret integers have 62 bits, and never wrap."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import numpy as np

from mpcnet.ml import functional as F
from mpcnet.ml.importers import operators as shared
from mpcnet.ml.importers.onnx.operators.table import (
    Flag,
    Real,
    Shaped,
    Value,
    bounded,
    broadcast,
    family,
    operator,
)
from mpcnet.ml.layers.module import secret
from mpcnet.online import Tensor

# By ONNX's numbers. The last is bfloat16.
DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "float32",
}


def _whole(x: Any) -> bool:
    return bool(x.dtype.kind != "f")


def _divide(x: Any, y: Any) -> Any:
    """Integers are rounded towards zero."""
    if not (_whole(x) and _whole(y)):
        return x / y
    return abs(x) // abs(y) * np.sign(x) * np.sign(y)


_PLAIN = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Identity": lambda x: x,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
}
_ON_SECRETS = {
    "Atan": np.arctan,
    "Cos": np.cos,
    "Erf": Tensor.erf,
    "Exp": np.exp,
    "HardSwish": lambda x: x * np.clip(x * (1 / 6) + 0.5, 0, 1),
    "Log": np.log,
    "Mish": F.mish,
    "Relu": F.relu,
    "Sigmoid": F.sigmoid,
    "Sin": np.sin,
    "Softplus": F.softplus,
    "Softsign": lambda x: x / (abs(x) + 1),
    "Tanh": F.tanh,
}
_JOINS = {
    "Add": np.add,
    "And": np.logical_and,
    "Div": _divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "RootOfSum": shared.root_of_sum,
    "Sub": np.subtract,
    "Sum": np.add,
    "Xor": np.logical_xor,
}


@family(_PLAIN, plain=True)
@family(_ON_SECRETS)
def unary(function: Callable[..., Any], x: Value) -> Any:
    return function(x)


@family(_JOINS, plain=True)
@family({"OverRoot": lambda x, square: shared.over_root(x, secret(square))})
def join(function: Callable[..., Any], x: Value, *others: Value) -> Any:
    broadcast(x, *others)
    return reduce(function, others, x)


@operator("ExactAtTies", plain=True)
def exact_at_ties(x: Value, y: Value, *, divides: Flag) -> Any:
    broadcast(x, y)
    return (
        _divide(x, y)
        if divides and _whole(x) and _whole(y)
        else shared.exact_at_ties(x, y, divides)
    )


@operator("Mean")
def mean(x: Value, *others: Value) -> Any:
    return join(np.add, x, *others) / (1 + len(others))


@operator("Mod", plain=True)
def mod(x: Value, y: Value, *, fmod: Flag = 0) -> Any:
    broadcast(x, y)
    return abs(x) % abs(y) * np.sign(x) if fmod else x % y


@operator("Pow")
def power(x: Value, y: Value) -> Any:
    broadcast(x, y)
    if not _whole(x) or _whole(y):
        return (x**y).astype(x.dtype)
    # A power by logarithms is inexact, and must not be cut to the integer below a whole one.
    exact = x ** np.clip(y, 0, 63).astype(np.int64)
    return np.where((y == np.floor(y)) & (y >= 0), exact, (x**y).astype(np.int64))


@operator("Where", plain=True)
def where(condition: Value, x: Value, y: Value) -> Any:
    broadcast(condition, x, y)
    return np.where(condition, x, y)


@operator("IsNaN", plain=True)
def is_nan(x: Shaped) -> Any:
    bounded(x.shape, x)
    return np.broadcast_to(False, x.shape)


@operator("Clip", plain=True)
def clip(x: Value, low: Value = None, high: Value = None) -> Any:
    broadcast(x, low, high)
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@operator("Cast", plain=True)
def cast(
    x: Value,
    *,
    to: Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16],
    saturate: Flag = 1,
    round_mode: str = "up",
) -> Any:
    """The last two attributes concern only floats of eight bits."""
    return x.astype(DTYPES[to])


@operator("CastLike", plain=True)
def cast_like(x: Value, like: Shaped, *, saturate: Flag = 1, round_mode: str = "up") -> Any:
    return x.astype(like.dtype)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: Real = 0.01) -> Any:
    return F.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Value, slope: Value) -> Any:
    broadcast(x, slope)
    positive = F.relu(x)
    return positive + (x - positive) * slope


@operator("Elu")
def elu(x: Value, *, alpha: Real = 1.0) -> Any:
    return F.elu(x, alpha)


@operator("Selu")
def selu(x: Value, *, alpha: Real = 1.6732632, gamma: Real = 1.050701) -> Any:
    return F.elu(x, alpha) * gamma


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    return F.gelu(x, approximate)


@operator("Swish")
def swish(x: Value, *, alpha: Real = 1.0) -> Any:
    return F.silu(x) if alpha == 1 else x * F.sigmoid(x * alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: Real = 0.2, beta: Real = 0.5) -> Any:
    return np.clip(x * alpha + beta, 0, 1)
