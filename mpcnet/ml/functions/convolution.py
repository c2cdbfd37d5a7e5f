"""Convolution. It and each of its gradients is one product, truncated once for each element."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpcnet.errors import ShapeError
from mpcnet.kernels.bilinear import Bilinear, Shape
from mpcnet.kernels.windows import IMAGE, MAX_EXTENT, OUTPUT, WEIGHT, Axis, Convolution
from mpcnet.online import Tensor, unfinished
from mpcnet.online.dispatch import gradient, operation
from mpcnet.online.gradients.tools import Recorded, Run
from mpcnet.online.ops.operands import (
    Operand,
    as_array,
    dtype_of,
    engine_of,
    product_of,
    public,
    scale_of,
)
from mpcnet.online.tensor import FLOAT, INT

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"]

Sizes = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]  # for an axis: both sides, or (before, after)

_SLICE_BYTES = 32  # for each element of a volume's slices: two copies of a share's parts


def _each(value: Any, count: int) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    return items * count if len(items) == 1 else items


def sizes(name: str, value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    """A setting for each of `count` axes, from one for all or one for each."""
    items = _each(value, count)
    if len(items) != count or not all(
        isinstance(item, int | np.integer) and least <= item <= MAX_EXTENT for item in items
    ):
        many = f", or {count} of them" if count > 1 else ""
        raise ShapeError(
            f"{name} must be a whole number from {least} to {MAX_EXTENT:,}{many}, not {value!r}"
        )
    return tuple(map(operator.index, items))


def margins(padding: Any, count: int) -> list[tuple[int, ...]]:
    """The padding before and after each of `count` axes."""
    if len(items := _each(padding, count)) != count:
        raise ShapeError(f"padding {padding!r} does not fit {count} axes")
    return [sizes("padding", item, 2, 0) for item in items]


def convolution_margins(
    padding: Padding | str, kernel: Shape, stride: Shape, dilation: Shape
) -> list[tuple[int, ...]]:
    """`margins`, which may also be named."""
    if not isinstance(padding, str):
        return margins(padding, len(kernel))
    if padding == "valid":
        return margins(0, len(kernel))
    if padding != "same":
        raise ShapeError(f"padding must be 'same', 'valid' or whole numbers, not {padding!r}")
    if max(stride) > 1:
        raise ShapeError("padding='same' needs a stride of 1: give the padding in numbers")
    reaches = (gap * (taps - 1) for taps, gap in zip(kernel, dilation, strict=True))
    return [(reach // 2, reach - reach // 2) for reach in reaches]


def check_axes(name: str, shape: Shape, count: int) -> None:
    """Raise unless this is the shape of an image of `count` axes, or of a batch of them."""
    if len(shape) - count not in (1, 2) or not all(shape[-count:]):
        axes = ("length", "height, width", "depth, height, width")[count - 1]
        raise ShapeError(
            f"{name} needs an input of shape (batch, channels, {axes}) or (channels, {axes}), "
            f"not {shape}"
        )


@operation("convolution")
def _third(x: Operand, y: Operand, left: int, right: int, numbers: tuple[int, ...]) -> Tensor:
    """The third array of a convolution, from those in the roles `left` and `right`."""
    if not isinstance(x, Tensor):
        x, y, left, right = y, x, right, left
    assert isinstance(x, Tensor)
    dtype = FLOAT if dtype_of(x, y) == FLOAT else INT
    scale = scale_of(engine_of(x), dtype)
    product = Bilinear.convolution(Convolution.from_flat(numbers), left, right)
    if isinstance(y, Tensor):
        if unfinished.wanted(x.precise, y.precise):
            return unfinished.product(x.fixed, y.fixed, product)
        return Tensor(product_of(x.precise, y.precise, scale, product), dtype)
    return Tensor(x.fixed.times(public(y), scale, product), dtype)


@gradient(_third)
def _third_gradient(
    run: Run, x: Operand, y: Operand, left: int, right: int, numbers: tuple[int, ...]
) -> Recorded:
    own = IMAGE + WEIGHT + OUTPUT - left - right
    return run(x, y, left, right, numbers), [
        (x, lambda g: run(g, y, own, right, numbers)),
        (y, lambda g: run(x, g, left, own, numbers)),
    ]


def _operands(name: str, count: int, input: Operand, weight: Operand) -> tuple[Any, Any]:
    x, w = as_array(input), as_array(weight)
    check_axes(name, x.shape, count)
    if w.ndim != count + 2 or not all(w.shape[2:]):
        raise ShapeError(f"{name} needs a weight of {count + 2} axes, not one of shape {w.shape}")
    return x, w


def _check_channels(name: str, x: Shape, w: Shape, groups: int, channels: int) -> None:
    if w[0] % groups:
        raise ShapeError(f"{name} cannot divide a weight of shape {w} into {groups} groups")
    if x[1 - len(w)] != channels:
        raise ShapeError(
            f"{name} with groups={groups} and a weight of shape {w} needs {channels} channels, "
            f"and the input of shape {x} has {x[1 - len(w)]}"
        )


def _convolve(x: Any, w: Any, bias: Operand | None, role: int, groups: int, *axes: Axis) -> Tensor:
    """Convolve x, which has this role, with w. Any missing axes are added for the while."""
    count, leading = len(axes), x.shape[: -len(axes) - 1]
    rows, columns = (Axis(1, 1, 1), *axes)[-2:]
    batch = leading[0] if leading else 1
    whole = Convolution(batch, w.shape[1] * groups, w.shape[0], groups, rows, columns)
    _, channels, *extent = whole.shape(IMAGE + OUTPUT - role)
    if bias is not None and as_array(bias).shape != (channels,):
        raise ShapeError(f"the bias must have shape ({channels},), not {as_array(bias).shape}")

    def shaped(z: Any, shape: Shape) -> Any:
        return z if z.shape == shape else z.reshape(shape)

    x, w = shaped(x, whole.shape(role)), shaped(w, whole.shape(WEIGHT))
    result: Tensor = shaped(
        _third(x, w, role, WEIGHT, whole.flat()), (*leading, channels, *extent[-count:])
    )
    return result if bias is None else result + shaped(as_array(bias), (channels, *[1] * count))


def _convolve_volumes(
    x: Any, w: Any, bias: Operand | None, groups: int, depth: Axis, *plane: Axis
) -> Tensor:
    """One convolution of images, whose channels are the slices that a window spans in depth."""
    *leading, channels, _, rows, columns = x.shape
    shape = math.prod(leading) * depth.output, channels * depth.kernel, rows, columns
    engine_of(x, w).protocol.require_memory(_SLICE_BYTES * math.prod(shape), "conv3d")
    places = depth.positions().T
    if (outside := (places < 0) | (places >= depth.image)).any():
        x = np.pad(x, [(0, 0)] * (x.ndim - 3) + [(0, 1), (0, 0), (0, 0)])
    slices = np.take(x, np.where(outside, depth.image, places), -3)
    images = np.moveaxis(slices, -4, -5).reshape(shape)
    filters = w.reshape(len(w), w.shape[1] * depth.kernel, *w.shape[3:])
    flat = _convolve(images, filters, bias, IMAGE, groups, *plane)
    return flat.reshape(*leading, depth.output, *flat.shape[1:]).swapaxes(-4, -3).copy()


def _forward(count: int, name: str) -> Callable[..., Tensor]:
    def convolve(
        input: Operand,
        weight: Operand,
        bias: Operand | None = None,
        stride: Sizes = 1,
        padding: Padding | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """PyTorch's. The input or the weight may be public, and padding (before, after).

        Along three axes, it copies the input for each slice of the kernel.
        """
        x, w = _operands(name, count, input, weight)
        (groups,) = sizes("groups", groups, 1)
        _check_channels(name, x.shape, w.shape, groups, w.shape[1] * groups)
        steps, gaps = sizes("stride", stride, count), sizes("dilation", dilation, count)
        sides = convolution_margins(padding, w.shape[2:], steps, gaps)
        axes = []
        for size, taps, step, gap, side in zip(
            x.shape[-count:], w.shape[2:], steps, gaps, sides, strict=True
        ):
            if (room := size + sum(side) - gap * (taps - 1)) < 1:
                raise ShapeError(
                    f"{name}'s kernel of {w.shape[2:]} with dilation {gaps} is larger than the "
                    f"input of shape {x.shape} with its padding"
                )
            axes.append(Axis(size, taps, (room - 1) // step + 1, step, gap, side[0]))
        if count == 3:
            return _convolve_volumes(x, w, bias, groups, *axes)
        return _convolve(x, w, bias, IMAGE, groups, *axes)

    convolve.__name__ = convolve.__qualname__ = name
    return convolve


def _transposed(count: int, name: str) -> Callable[..., Tensor]:
    def convolve(
        input: Operand,
        weight: Operand,
        bias: Operand | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """PyTorch's. The input or the weight may be public, and padding (before, after)."""
        x, w = _operands(name, count, input, weight)
        (groups,) = sizes("groups", groups, 1)
        _check_channels(name, x.shape, w.shape, groups, w.shape[0])
        steps, gaps = sizes("stride", stride, count), sizes("dilation", dilation, count)
        extras = sizes("output_padding", output_padding, count, 0)
        axes = []
        for size, taps, step, gap, side, extra in zip(
            x.shape[-count:], w.shape[2:], steps, gaps, margins(padding, count), extras, strict=True
        ):
            if extra >= max(step, gap):
                raise ShapeError(
                    f"{name}'s output_padding must be below its stride or its dilation"
                )
            if (length := (size - 1) * step + gap * (taps - 1) + 1 + extra - sum(side)) < 1:
                raise ShapeError(f"{name}'s padding {padding!r} leaves nothing of shape {x.shape}")
            axes.append(Axis(length, taps, size, step, gap, side[0]))
        return _convolve(x, w, bias, OUTPUT, groups, *axes)

    convolve.__name__ = convolve.__qualname__ = name
    return convolve


conv1d, conv2d, conv3d = (_forward(count, f"conv{count}d") for count in (1, 2, 3))
conv_transpose1d, conv_transpose2d = (
    _transposed(count, f"conv_transpose{count}d") for count in (1, 2)
)
