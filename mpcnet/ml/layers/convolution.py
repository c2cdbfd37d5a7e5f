"""Convolution layers."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from mpcnet.errors import ShapeError, UnsupportedError
from mpcnet.ml.functions import convolution
from mpcnet.ml.functions.convolution import (
    Padding,
    Sizes,
    check_axes,
    convolution_margins,
    margins,
    sizes,
)
from mpcnet.ml.functions.pooling import gather
from mpcnet.ml.layers import init
from mpcnet.ml.layers.module import Module, secret
from mpcnet.online import Tensor

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d"]

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Filters(Module):
    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
    ) -> None:
        (self.in_channels,) = sizes("in_channels", in_channels, 1)
        (self.out_channels,) = sizes("out_channels", out_channels, 1)
        self.kernel_size = sizes("kernel_size", kernel_size, self._axes)
        self.stride = sizes("stride", stride, self._axes)
        self.dilation = sizes("dilation", dilation, self._axes)
        (self.groups,) = sizes("groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            raise ShapeError(
                f"groups={groups} must divide both {in_channels} and {out_channels} channels"
            )

    def _start(self, first: int, second: int, bias: bool) -> None:
        shape = (first, second // self.groups, *self.kernel_size)
        self.weight = init.fan_in(shape, math.prod(shape[1:]))
        self.bias = init.fan_in((self.out_channels,), math.prod(shape[1:])) if bias else None

    def _padding(self, padding: Padding) -> Padding:
        """With an entry for each axis, as PyTorch keeps it."""
        return tuple(a if a == b else (a, b) for a, b in margins(padding, self._axes))


class _Convolution(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if padding_mode not in ("zeros", *_NUMPY_MODES):
            raise UnsupportedError(
                f"padding_mode is one of {['zeros', *_NUMPY_MODES]}, not {padding_mode!r}"
            )
        self.padding = padding if isinstance(padding, str) else self._padding(padding)
        self.padding_mode = padding_mode
        self._margins()
        self._start(out_channels, in_channels, bias)

    def _margins(self) -> list[tuple[int, ...]]:
        return convolution_margins(self.padding, self.kernel_size, self.stride, self.dilation)

    def _padded(self, x: Tensor) -> Tensor:
        check_axes(type(self).__name__, x.shape, self._axes)
        for axis, side in enumerate(self._margins(), x.ndim - self._axes):
            mode = _NUMPY_MODES[self.padding_mode]
            places = np.pad(np.arange(x.shape[axis]), side, mode)  # type: ignore[call-overload]
            x = gather(x, axis, places[None], True)
        return x

    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = self._padded(secret(input)), 0
        function = (convolution.conv1d, convolution.conv2d, convolution.conv3d)[self._axes - 1]
        return function(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


class Conv1d(_Convolution):
    _axes = 1


class Conv2d(_Convolution):
    _axes = 2


class Conv3d(_Convolution):
    _axes = 3


class _Transposed(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if padding_mode != "zeros":
            raise UnsupportedError(f"{type(self).__name__} has only padding_mode='zeros'")
        self.padding = self._padding(padding)
        self.output_padding = sizes("output_padding", output_padding, self._axes, 0)
        self._start(in_channels, out_channels, bias)

    def _extra(self, shape: tuple[int, ...], output_size: Sequence[int]) -> list[int]:
        """The output padding that gives this size."""
        check_axes(type(self).__name__, shape, self._axes)
        wanted, extra = sizes("output_size", tuple(output_size)[-self._axes :], self._axes), []
        for at, side in enumerate(margins(self.padding, self._axes)):
            step, reach = self.stride[at], self.dilation[at] * (self.kernel_size[at] - 1)
            least = (shape[at - self._axes] - 1) * step + reach + 1 - sum(side)
            if not least <= wanted[at] < least + step:
                raise ShapeError(
                    f"output_size has {wanted[at]} where an input of shape {shape} can give "
                    f"{least} to {least + step - 1}"
                )
            extra.append(wanted[at] - least)
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = (
            self.output_padding if output_size is None else self._extra(input.shape, output_size)
        )
        function = convolution.conv_transpose1d if self._axes == 1 else convolution.conv_transpose2d
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        return function(input, self.weight, self.bias, *settings)


class ConvTranspose1d(_Transposed):
    _axes = 1


class ConvTranspose2d(_Transposed):
    _axes = 2
