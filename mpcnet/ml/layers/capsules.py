"""Capsule layers. A capsule is a vector along the last axis.

A list of them is (batch, capsules, dim), and a grid (batch, capsules, height, width, dim).
`Flatten(1, 3)` makes a grid a list. The batch axis may be left out.
"""

import numpy as np

from mpcnet.errors import ShapeError
from mpcnet.kernels.bilinear import Shape
from mpcnet.ml.functions.capsules import dynamic_routing, squash
from mpcnet.ml.functions.convolution import Padding, Sizes, conv2d, sizes
from mpcnet.ml.functions.linear import linear
from mpcnet.ml.layers import init
from mpcnet.ml.layers.convolution import Conv2d
from mpcnet.ml.layers.module import FunctionLayer, Module
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call

__all__ = ["ConvCapsules", "DenseCapsules", "PrimaryCapsules", "SharedCapsules", "Squash"]


class Squash(FunctionLayer, function=squash):
    dim: int = -1


class PrimaryCapsules(Module):
    """A grid of capsules from an image: a convolution whose channels are cut into vectors."""

    def __init__(
        self,
        in_channels: int,
        out_capsules: int,
        out_dim: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding | str = 0,
    ) -> None:
        (self.out_capsules,) = sizes("out_capsules", out_capsules, 1)
        (self.out_dim,) = sizes("out_dim", out_dim, 1)
        self.conv = Conv2d(in_channels, out_capsules * out_dim, kernel_size, stride, padding)

    def forward(self, input: Tensor) -> Tensor:
        x = self.conv(input)
        x = x.reshape(*x.shape[:-3], self.out_capsules, self.out_dim, *x.shape[-2:])
        return squash(call(np.moveaxis, x, -3, -1))


class _Routed(Module):
    """A linear map of each input capsule predicts each output capsule, and routing weighs them."""

    def __init__(self, in_dim: int, out_capsules: int, out_dim: int, iterations: int) -> None:
        (self.in_dim,) = sizes("in_dim", in_dim, 1)
        (self.out_capsules,) = sizes("out_capsules", out_capsules, 1)
        (self.out_dim,) = sizes("out_dim", out_dim, 1)
        (self.iterations,) = sizes("iterations", iterations, 1)

    def _check(self, shape: Shape, *axes: int | str) -> None:
        """A name stands for any size."""
        if len(shape) - len(axes) not in (0, 1) or any(
            size != axis
            for size, axis in zip(shape[-len(axes) :], axes, strict=True)
            if not isinstance(axis, str)
        ):
            raise ShapeError(
                f"{type(self).__name__} needs an input of shape "
                f"(batch, {', '.join(map(str, axes))}), not {shape}"
            )

    def _route(self, predictions: Tensor, leading: Shape) -> Tensor:
        shaped = predictions.reshape(*leading, self.out_capsules, self.out_dim)
        return dynamic_routing(shaped, self.iterations)


class DenseCapsules(_Routed):
    """From list to list. `weight` is (in_capsules, out_capsules, out_dim, in_dim)."""

    def __init__(
        self, in_capsules: int, in_dim: int, out_capsules: int, out_dim: int, iterations: int = 3
    ) -> None:
        (self.in_capsules,) = sizes("in_capsules", in_capsules, 1)
        super().__init__(in_dim, out_capsules, out_dim, iterations)
        self.weight = init.fan_in((in_capsules, out_capsules, out_dim, in_dim), in_dim)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input.shape, self.in_capsules, self.in_dim)
        by_capsule = (input if input.ndim == 3 else input[None]).swapaxes(0, 1)
        predictions = by_capsule @ self.weight.flatten(1, 2).mT
        return self._route(predictions.swapaxes(0, 1), input.shape[:-1])


class SharedCapsules(_Routed):
    """From a list of any length to a list. `weight` is (out_capsules, out_dim, in_dim)."""

    def __init__(self, in_dim: int, out_capsules: int, out_dim: int, iterations: int = 3) -> None:
        super().__init__(in_dim, out_capsules, out_dim, iterations)
        self.weight = init.fan_in((out_capsules, out_dim, in_dim), in_dim)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input.shape, "capsules", self.in_dim)
        return self._route(linear(input, self.weight.flatten(0, 1)), input.shape[:-1])


class ConvCapsules(_Routed):
    """From grid to grid. Each kind of input capsule predicts by a convolution of its own, and the
    kinds are routed at each position.

    `weight` is (in_capsules, out_capsules, out_dim, in_dim, *kernel_size).
    """

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding | str = 0,
        iterations: int = 3,
    ) -> None:
        (self.in_capsules,) = sizes("in_capsules", in_capsules, 1)
        super().__init__(in_dim, out_capsules, out_dim, iterations)
        height, width = self.kernel_size = sizes("kernel_size", kernel_size, 2)
        self.stride, self.padding = stride, padding
        shape = (in_capsules, out_capsules, out_dim, in_dim, height, width)
        self.weight = init.fan_in(shape, in_dim * height * width)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input.shape, self.in_capsules, "height", "width", self.in_dim)
        image, filters = call(np.moveaxis, input, -1, -3).flatten(-4, -3), self.weight.flatten(0, 2)
        predictions = conv2d(image, filters, None, self.stride, self.padding, 1, self.in_capsules)
        predictions = call(np.moveaxis, predictions, -3, -1)
        routed = self._route(predictions, (*predictions.shape[:-1], self.in_capsules))
        grid: Tensor = call(np.moveaxis, routed, -2, -4)
        return grid
