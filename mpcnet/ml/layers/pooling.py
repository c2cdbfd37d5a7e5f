"""Pooling layers."""

from mpcnet.ml.functions import pooling
from mpcnet.ml.functions.convolution import Padding, Sizes
from mpcnet.ml.functions.pooling import OutputSize
from mpcnet.ml.layers.module import Module
from mpcnet.online import Tensor

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
]


class _Pool(Module):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Padding) -> None:
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding

    def _window(self) -> tuple[Sizes, Sizes, Padding]:
        return self.kernel_size, self.stride, self.padding


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.dilation, self.return_indices, self.ceil_mode = dilation, return_indices, ceil_mode


class MaxPool1d(_MaxPool):
    def forward(self, input: Tensor) -> Tensor:
        settings = self.dilation, self.ceil_mode, self.return_indices
        return pooling.max_pool1d(input, *self._window(), *settings)


class MaxPool2d(_MaxPool):
    def forward(self, input: Tensor) -> Tensor:
        settings = self.dilation, self.ceil_mode, self.return_indices
        return pooling.max_pool2d(input, *self._window(), *settings)


class MaxPool3d(_MaxPool):
    def forward(self, input: Tensor) -> Tensor:
        settings = self.dilation, self.ceil_mode, self.return_indices
        return pooling.max_pool3d(input, *self._window(), *settings)


class AvgPool1d(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad

    def forward(self, input: Tensor) -> Tensor:
        return pooling.avg_pool1d(input, *self._window(), self.ceil_mode, self.count_include_pad)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad
        self.divisor_override = divisor_override


class AvgPool2d(_AvgPool):
    def forward(self, input: Tensor) -> Tensor:
        settings = self.ceil_mode, self.count_include_pad, self.divisor_override
        return pooling.avg_pool2d(input, *self._window(), *settings)


class AvgPool3d(_AvgPool):
    def forward(self, input: Tensor) -> Tensor:
        settings = self.ceil_mode, self.count_include_pad, self.divisor_override
        return pooling.avg_pool3d(input, *self._window(), *settings)


class _Adaptive(Module):
    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size


class AdaptiveAvgPool1d(_Adaptive):
    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(_Adaptive):
    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool2d(input, self.output_size)


class AdaptiveAvgPool3d(_Adaptive):
    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool3d(input, self.output_size)
