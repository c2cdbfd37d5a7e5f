"""Pooling layers."""

from mpcnet.ml.functions import pooling
from mpcnet.ml.functions.convolution import Padding, Sizes
from mpcnet.ml.functions.pooling import OutputSize
from mpcnet.ml.layers.module import FunctionLayer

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


class _Pool(FunctionLayer):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Padding = 0

    def __post_init__(self) -> None:
        self.stride = self.kernel_size if self.stride is None else self.stride


class _MaxPool(_Pool):
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False


class _AvgPool(_Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True


class MaxPool1d(_MaxPool, function=pooling.max_pool1d):
    pass


class MaxPool2d(_MaxPool, function=pooling.max_pool2d):
    pass


class MaxPool3d(_MaxPool, function=pooling.max_pool3d):
    pass


class AvgPool1d(_AvgPool, function=pooling.avg_pool1d):
    pass


class AvgPool2d(_AvgPool, function=pooling.avg_pool2d):
    divisor_override: int | None = None


class AvgPool3d(_AvgPool, function=pooling.avg_pool3d):
    divisor_override: int | None = None


class AdaptiveAvgPool1d(FunctionLayer, function=pooling.adaptive_avg_pool1d):
    output_size: OutputSize


class AdaptiveAvgPool2d(FunctionLayer, function=pooling.adaptive_avg_pool2d):
    output_size: OutputSize


class AdaptiveAvgPool3d(FunctionLayer, function=pooling.adaptive_avg_pool3d):
    output_size: OutputSize
