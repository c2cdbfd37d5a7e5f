"""The layers that a job can name, with PyTorch's names, arguments and defaults.

A layer here is data. It knows, for the shape of one example, what shape it gives and which of its
arguments follow from that. Shapes leave out the batch, though a `dim` counts it.
"""

import math
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from mpcnet.config.yaml_file import Section, one_of

MAX_VALUES = 50_000_000  # that a layer gives for one example

Shape = tuple[int, ...]
Size = Annotated[int, Field(ge=1, le=MAX_VALUES)]
Sizes = Annotated[tuple[Size, ...], BeforeValidator(lambda x: x if isinstance(x, list) else [x])]
Margins = tuple[Annotated[int, Field(ge=0, le=MAX_VALUES)], ...]
Approximation = Literal["none", "tanh"]

Activation = Literal["relu", "gelu"]


class Fit(NamedTuple):
    """The output shape, inferred arguments and size of layers on inputs of a known shape."""

    shape: Shape
    inferred: dict[str, Any] = {}  # noqa: RUF012 (it is never changed)
    parameters: int = 0
    values: int = 0  # held or gathered for one example, beside the result


class Layer(Section):
    """The base class. Used directly, it is a layer without arguments that keeps its shape."""

    kind: str
    short: ClassVar[str | None] = None  # the argument that `{name: value}` sets

    @property
    def axes(self) -> int:
        """The axes that it slides over: 1 or 2, as in its name, or else 0."""
        return self.axes_in(self.kind)

    @classmethod
    def axes_in(cls, kind: str) -> int:
        return int(kind[-2]) if kind.endswith(("1d", "2d")) else 0

    def fit(self, shape: Shape) -> Fit:
        """Raises a ValueError that says why the layer cannot take this shape."""
        return Fit(shape)

    def named(self, shape: Shape, *axes: str) -> Shape:
        """The shape, if it has these axes."""
        if len(shape) != len(axes):
            raise ValueError(f"it needs ({', '.join(axes)}); flatten or unflatten before it")
        return shape

    def _spatial(self, shape: Shape) -> None:
        self.named(shape, "channels", *(["length"] if self.axes == 1 else ["height", "width"]))


class Linear(Layer):
    short = "out_features"
    in_features: Size | None = None
    out_features: Size
    bias: bool = True

    def fit(self, shape: Shape) -> Fit:
        count = (shape[-1] + self.bias) * self.out_features
        return Fit((*shape[:-1], self.out_features), {"in_features": shape[-1]}, count)


def slide(sizes: Shape, *settings: Shape, ceil: bool = False) -> Shape:
    """The number of window positions, given sizes, strides, paddings and dilations."""
    counts = []
    for size, kernel, stride, padding, dilation in zip(sizes, *settings, strict=True):
        count = (size + 2 * padding - dilation * (kernel - 1) - 1 + ceil * (stride - 1)) // stride
        counts.append(count + (not ceil or count * stride < size + padding))
    if min(counts) < 1:
        raise ValueError("its kernel is larger than that; make it smaller, or add padding")
    return tuple(counts)


class Conv(Layer):
    in_channels: Size | None = None
    out_channels: Size
    kernel_size: Sizes
    stride: Sizes = (1,)
    padding: Margins = (0,)
    dilation: Sizes = (1,)
    groups: Size = 1
    bias: bool = True

    def _sizes(self, sizes: Shape) -> Shape:
        return slide(sizes, self.kernel_size, self.stride, self.padding, self.dilation)

    def fit(self, shape: Shape) -> Fit:
        self._spatial(shape)
        if shape[0] % self.groups or self.out_channels % self.groups:
            raise ValueError("its groups must divide the channels that it takes and gives")
        sizes, window = self._sizes(shape[1:]), shape[0] * math.prod(self.kernel_size)
        count = (window // self.groups + self.bias) * self.out_channels
        inferred = {"in_channels": shape[0]}
        return Fit((self.out_channels, *sizes), inferred, count, window * math.prod(sizes))


class ConvTranspose(Conv):
    output_padding: Margins = (0,)

    def _sizes(self, sizes: Shape) -> Shape:
        settings = self.kernel_size, self.stride, self.padding, self.dilation, self.output_padding
        axes = list(zip(sizes, *settings, strict=True))
        if any(extra >= max(stride, dilation) for _, _, stride, _, dilation, extra in axes):
            raise ValueError("its output_padding must be below its stride or its dilation")
        sizes = tuple((n - 1) * s - 2 * p + d * (k - 1) + o + 1 for n, k, s, p, d, o in axes)
        if min(sizes) < 1:
            raise ValueError("its padding leaves nothing; make it smaller")
        return sizes


class Pool(Layer):
    short = "kernel_size"
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Margins = (0,)
    ceil_mode: bool = False

    def fit(self, shape: Shape) -> Fit:
        self._spatial(shape)
        kernel, dilation = self.kernel_size, getattr(self, "dilation", (1,) * self.axes)
        if any(2 * margin > size for margin, size in zip(self.padding, kernel, strict=True)):
            raise ValueError("its padding must be at most half of its kernel_size")
        stride = self.stride or kernel
        sizes = slide(shape[1:], kernel, stride, self.padding, dilation, ceil=self.ceil_mode)
        return Fit((shape[0], *sizes), values=math.prod((shape[0], *sizes, *kernel)))


class MaxPool(Pool):
    dilation: Sizes = (1,)


class AvgPool(Pool):
    count_include_pad: bool = True


class AdaptivePool(Layer):
    short = "output_size"
    output_size: Sizes

    def fit(self, shape: Shape) -> Fit:
        self._spatial(shape)
        return Fit((shape[0], *self.output_size))


class BatchNorm(Layer):
    short = "num_features"
    num_features: Size | None = None
    eps: float = Field(default=1e-5, gt=0, le=1)
    momentum: float = Field(default=0.1, ge=0, le=1)
    affine: bool = True

    def fit(self, shape: Shape) -> Fit:
        if len(shape) != 1 or self.kind != "BatchNorm1d":
            self._spatial(shape)
        return Fit(shape, {"num_features": shape[0]}, 4 * shape[0])


class InstanceNorm(BatchNorm):
    affine: bool = False


class LayerNorm(Layer):
    short = "normalized_shape"
    normalized_shape: Annotated[Sizes, Field(min_length=1)] | None = None
    eps: float = Field(default=1e-5, gt=0, le=1)
    elementwise_affine: bool = True

    def fit(self, shape: Shape) -> Fit:
        last = shape[-len(self.normalized_shape or (0,)) :]
        return Fit(shape, {"normalized_shape": last}, 2 * math.prod(last))


class Dropout(Layer):
    short = "p"
    p: float = Field(default=0.5, ge=0, lt=1)

    def fit(self, shape: Shape) -> Fit:
        if self.axes:
            self._spatial(shape)
        return Fit(shape)


class LeakyReLU(Layer):
    short = "negative_slope"
    negative_slope: float = Field(default=0.01, ge=-100, le=100)


class GELU(Layer):
    approximate: Annotated[Approximation, one_of(Approximation)] = "none"


def axis_of(dim: int, shape: Shape) -> int:
    """The axis of an example that PyTorch's `dim`, which counts the batch, stands for."""
    if not 1 <= abs(dim) <= len(shape):
        raise ValueError(f"it names axis {dim}; use 1 to {len(shape)}, since 0 is the batch")
    return dim - 1 if dim > 0 else dim + len(shape)


class Flatten(Layer):
    start_dim: int = 1
    end_dim: int = -1

    def fit(self, shape: Shape) -> Fit:
        start, end = axis_of(self.start_dim, shape), axis_of(self.end_dim, shape) + 1
        if end <= start:
            raise ValueError("its end_dim comes before its start_dim")
        return Fit((*shape[:start], math.prod(shape[start:end]), *shape[end:]))


class Unflatten(Layer):
    short = "unflattened_size"
    dim: int = 1
    unflattened_size: Annotated[Sizes, Field(min_length=1, max_length=4)]

    def fit(self, shape: Shape) -> Fit:
        axis = axis_of(self.dim, shape)
        if math.prod(self.unflattened_size) != shape[axis]:
            raise ValueError(f"its unflattened_size does not multiply to {shape[axis]}")
        return Fit((*shape[:axis], *self.unflattened_size, *shape[axis + 1 :]))


class Encoder(Layer):
    d_model: Size | None = None
    nhead: Size
    dim_feedforward: Size = 2048
    dropout: float = Field(default=0.1, ge=0, lt=1)
    activation: Annotated[Activation, one_of(Activation)] = "relu"
    norm_first: bool = False
    batch_first: bool | None = None

    def fit(self, shape: Shape) -> Fit:
        tokens, width = self.named(shape, "tokens", "features")
        if width % self.nhead:
            raise ValueError("its nhead must divide the features")
        count = width * (4 * width + 2 * self.dim_feedforward + 9) + self.dim_feedforward
        values = tokens * (self.nhead * tokens + self.dim_feedforward + 8 * width)
        return Fit(shape, {"d_model": width, "batch_first": True}, count, values)


PLAIN: dict[str, type[Layer]] = {
    "Linear": Linear,
    **dict.fromkeys(("Conv1d", "Conv2d"), Conv),
    **dict.fromkeys(("ConvTranspose1d", "ConvTranspose2d"), ConvTranspose),
    **dict.fromkeys(("MaxPool1d", "MaxPool2d"), MaxPool),
    **dict.fromkeys(("AvgPool1d", "AvgPool2d"), AvgPool),
    **dict.fromkeys(("AdaptiveAvgPool1d", "AdaptiveAvgPool2d"), AdaptivePool),
    **dict.fromkeys(("BatchNorm1d", "BatchNorm2d"), BatchNorm),
    **dict.fromkeys(("InstanceNorm1d", "InstanceNorm2d"), InstanceNorm),
    "LayerNorm": LayerNorm,
    **dict.fromkeys(("Dropout", "Dropout1d", "Dropout2d"), Dropout),
    **dict.fromkeys(("ReLU", "SiLU", "Tanh", "Sigmoid", "Square", "Identity"), Layer),
    "LeakyReLU": LeakyReLU,
    "GELU": GELU,
    "Flatten": Flatten,
    "Unflatten": Unflatten,
    "TransformerEncoderLayer": Encoder,
}
