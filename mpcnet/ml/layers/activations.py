"""Activations as modules.

`inplace` is accepted and has no effect: the result is a new tensor, which costs nothing more.
"""

from dataclasses import KW_ONLY, InitVar

from mpcnet.ml.functions import activations
from mpcnet.ml.layers import init as initial
from mpcnet.ml.layers.module import FunctionLayer, Module
from mpcnet.online import Tensor

__all__ = [
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Square",
    "Tanh",
]


class ReLU(FunctionLayer, function=activations.relu):
    inplace: InitVar[bool] = False


class LeakyReLU(FunctionLayer, function=activations.leaky_relu):
    negative_slope: float = 0.01
    inplace: InitVar[bool] = False


class PReLU(Module):
    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters = num_parameters
        self.weight = initial.constant((num_parameters,), init)

    def forward(self, input: Tensor) -> Tensor:
        return activations.prelu(input, self.weight)


class ELU(FunctionLayer, function=activations.elu):
    alpha: float = 1.0
    inplace: InitVar[bool] = False


class SELU(FunctionLayer, function=activations.selu):
    inplace: InitVar[bool] = False


class Hardtanh(FunctionLayer, function=activations.hardtanh):
    min_val: float = -1.0
    max_val: float = 1.0
    inplace: InitVar[bool] = False


class ReLU6(Hardtanh):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0, 6)


class Hardsigmoid(FunctionLayer, function=activations.hardsigmoid):
    inplace: InitVar[bool] = False


class Hardswish(FunctionLayer, function=activations.hardswish):
    inplace: InitVar[bool] = False


class GELU(FunctionLayer, function=activations.gelu):
    approximate: str = "none"


class SiLU(FunctionLayer, function=activations.silu):
    inplace: InitVar[bool] = False


class Mish(FunctionLayer, function=activations.mish):
    inplace: InitVar[bool] = False


class GLU(FunctionLayer, function=activations.glu):
    dim: int = -1


class Tanh(FunctionLayer, function=activations.tanh):
    pass


class Sigmoid(FunctionLayer, function=activations.sigmoid):
    _: KW_ONLY
    approximate: str = "none"


class Softmax(FunctionLayer, function=activations.softmax):
    dim: int | None = None


class LogSoftmax(FunctionLayer, function=activations.log_softmax):
    dim: int | None = None


class Square(Module):
    """input², the cheapest activation. It overflows where the square leaves the range."""

    def forward(self, input: Tensor) -> Tensor:
        return input * input
