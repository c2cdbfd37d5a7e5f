"""Convolution, pooling, normalization and attention."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from pydantic import Field

from mpcnet.errors import ShapeError
from mpcnet.ml import functional as F
from mpcnet.ml.importers import operators as shared
from mpcnet.ml.importers.onnx.operators.scaling import scale
from mpcnet.ml.importers.onnx.operators.table import (
    Count,
    Epsilon,
    Flag,
    Integers,
    Real,
    Value,
    along,
    bounded,
    broadcast,
    family,
    operator,
)
from mpcnet.ml.layers.module import secret

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Sizes = Annotated[tuple[Count, ...], Field(max_length=3)]  # windows have up to three axes
Margins = Annotated[tuple[Annotated[int, Field(ge=0, le=1 << 20)], ...], Field(max_length=6)]


class _Windows:
    """A node's settings for each axis of its input after the channels."""

    def __init__(
        self, x: Any, kernel: Sequence[int], strides: Sizes, dilations: Sizes, pads: Margins
    ) -> None:
        self.count = count = len(kernel)
        if count not in (1, 2, 3) or x.ndim != count + 2:
            raise ShapeError(f"a window of {tuple(kernel)} does not fit shape {x.shape}")
        self.strides, self.dilations = strides or (1,) * count, dilations or (1,) * count
        reaches = [gap * (taps - 1) + 1 for taps, gap in zip(kernel, self.dilations, strict=True)]
        self.axes = list(zip(x.shape[2:], reaches, self.strides, strict=True))
        self.sides = list(zip(pads[:count], pads[count:], strict=True)) or [(0, 0)] * count

    def pad(self, auto_pad: AutoPad) -> list[int]:
        """Apply `auto_pad`, and give an upper bound of the result's sizes."""
        if auto_pad != "NOTSET":
            totals = [(-(-n // step) - 1) * step + reach - n for n, reach, step in self.axes]
            self.sides = [_halves(max(n, 0) * (auto_pad != "VALID"), auto_pad) for n in totals]
        pairs = zip(self.axes, self.sides, strict=True)
        return [-(-(n + sum(side) - reach) // step) + 1 for (n, reach, step), side in pairs]


def _halves(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


@operator("Conv")
def conv(
    x: Value,
    w: Value,
    b: Value = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: Count = 1,
    kernel_shape: Sizes = (),
    pads: Margins = (),
    strides: Sizes = (),
) -> Any:
    windows = _Windows(x, w.shape[2:], strides, dilations, pads)
    bounded([len(x), len(w), *windows.pad(auto_pad)], x)
    function = (F.conv1d, F.conv2d, F.conv3d)[windows.count - 1]
    return function(x, w, b, windows.strides, windows.sides, windows.dilations, group)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    b: Value = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: Count = 1,
    kernel_shape: Annotated[Sizes, Field(max_length=2)] = (),
    output_padding: Margins = (),
    output_shape: Margins = (),
    pads: Margins = (),
    strides: Sizes = (),
) -> Any:
    windows = _Windows(x, w.shape[2:], strides, dilations, () if auto_pad == "VALID" else pads)
    count, sides, extras, sizes = windows.count, [], [], []
    for at, (size, reach, step) in enumerate(windows.axes):
        reached = (size - 1) * step + reach
        full = reached + (output_padding[at] if output_padding else 0)
        before, length = windows.sides[at][0], full - sum(windows.sides[at])
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[at - count] if output_shape else size * step
            before = _halves(max(full - length, 0), auto_pad)[0]
        after = reached - before - length  # if negative, these places get only the bias
        sides.append((before, max(after, 0)))
        extras.append((0, max(-after, 0)))
        sizes.append(length)
    bounded([len(x), w.shape[1] * group, *sizes], x)
    function = (F.conv_transpose1d, F.conv_transpose2d)[count - 1]
    y: Any = function(x, w, None, windows.strides, sides, 0, group, windows.dilations)
    y = np.pad(y, [(0, 0), (0, 0), *extras]) if np.any(extras) else y
    return y if b is None else y + along(b, 1, y)


@family({"AveragePool": "avg", "MaxPool": "max"})
def pool(
    kind: str,
    x: Value,
    *,
    kernel_shape: Sizes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Sizes = (),
    pads: Margins = (),
    storage_order: Flag = 0,
    strides: Sizes = (),
) -> Any:
    windows = _Windows(x, kernel_shape, strides, dilations, pads)
    shape = list(x.shape)
    for back, length in enumerate(reversed(windows.pad(auto_pad)), 1):
        shape[-back] = length
        bounded([*shape, kernel_shape[-back]], x)
    options = {"count_include_pad": bool(count_include_pad)} if kind == "avg" else {}
    return getattr(F, f"{kind}_pool{windows.count}d")(
        x,
        kernel_shape,
        windows.strides,
        windows.sides,
        dilation=windows.dilations,
        ceil_mode=bool(ceil_mode) and auto_pad == "NOTSET",
        **options,
    )


@family({"GlobalAveragePool": np.mean, "GlobalMaxPool": np.max})
def global_pool(function: Any, x: Value) -> Any:
    return function(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("Standardize")
def standardize(
    x: Value, *, axes: Integers, epsilon: Epsilon, centred: Flag = 1, summed: Flag = 0
) -> Any:
    return shared.standardized(x, axes, epsilon, centred, summed=summed)


def _from(axis: int, x: Any) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))


def _by_channel(y: Any, weight: Any, bias: Any) -> Any:
    return y * along(weight, 1, y) + along(bias, 1, y)


@operator("LayerNormalization")
def layer_norm(
    x: Value,
    weight: Value,
    bias: Value = None,
    *,
    axis: int = -1,
    epsilon: Epsilon = 1e-5,
    stash_type: int = 1,
) -> Any:
    broadcast(x, weight, bias)
    y = standardize(x, axes=_from(axis, x), epsilon=epsilon) * weight
    return y if bias is None else y + bias


@operator("RMSNormalization")
def rms_norm(
    x: Value, weight: Value, *, axis: int = -1, epsilon: Epsilon = 1e-5, stash_type: int = 1
) -> Any:
    broadcast(x, weight)
    return standardize(x, axes=_from(axis, x), epsilon=epsilon, centred=0) * weight


@operator("InstanceNormalization")
def instance_norm(x: Value, weight: Value, bias: Value, *, epsilon: Epsilon = 1e-5) -> Any:
    return _by_channel(standardize(x, axes=_from(2, x), epsilon=epsilon), weight, bias)


@operator("GroupNormalization")
def group_norm(
    x: Value,
    weight: Value,
    bias: Value,
    *,
    num_groups: Count,
    epsilon: Epsilon = 1e-5,
    stash_type: int = 1,
) -> Any:
    """Before opset 21, the weight and the bias have a value for each group."""
    groups = standardize(x.reshape(len(x), num_groups, -1), axes=(2,), epsilon=epsilon)
    rows = groups.reshape(len(x), weight.size, -1)
    return _by_channel(rows, weight, bias).reshape(x.shape)


@operator("BatchNormalization")
def batch_norm(
    x: Value,
    weight: Value,
    bias: Value,
    mean: Value,
    spread: Value,
    *,
    epsilon: Epsilon | None = None,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Any:
    """With `epsilon`, `spread` is the variance.

    Without, it is 1 / sqrt(variance + epsilon) as a fine factor, so that the variance may be tiny.
    """
    if epsilon is not None:
        moments = [secret(each).detach() for each in (mean, spread)]
        return F.batch_norm(x, moments[0], moments[1], weight, bias, eps=epsilon)
    factor = spread.reshape(x.shape[1], *[1] * (x.ndim - 2), 2)
    return _by_channel(scale(x - along(mean, 1, x), factor), weight, bias)


@operator("LRN")
def local_response(
    x: Value,
    *,
    size: Count,
    alpha: Annotated[float, Field(ge=0, le=1e6)] = 1e-4,
    beta: Real = 0.75,
    bias: Real = 1.0,
) -> Any:
    """The factor goes in before the squares, which would otherwise overflow."""
    sides = [(0, 0), (1, 0), *[(0, 0)] * (x.ndim - 2)]
    sums = np.cumsum(np.pad(np.square(x * math.sqrt(alpha / size)), sides), 1)
    first = np.arange(x.shape[1]) - (size - 1) // 2
    near = sums[:, (first + size).clip(max=x.shape[1])] - sums[:, first.clip(min=0)]
    return x * (near + bias) ** -beta


@operator("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value = None,
    *,
    is_causal: Flag = 0,
    kv_num_heads: Count = 1,
    q_num_heads: Count = 1,
    scale: Real | None = None,
    softcap: Annotated[float, Field(ge=0, le=0)] = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: Literal[-1] = -1,
    right_window_size: Literal[-1] = -1,
) -> Any:
    def heads(x: Any, count: int) -> Any:
        return x if x.ndim == 4 else x.reshape(*x.shape[:2], count, -1).swapaxes(1, 2)

    queries = heads(q, q_num_heads)
    keys, values = (heads(x, kv_num_heads) for x in (k, v))
    longest = max(queries.shape[2], keys.shape[2])
    for size in (keys.shape[2], keys.shape[3], values.shape[3]):
        bounded([max(len(q), len(k), len(v)), queries.shape[1], longest, size], q)
    if (copies := queries.shape[1] // keys.shape[1]) > 1:
        keys, values = (np.repeat(x, copies, 1) for x in (keys, values))
    if mask is not None and 1 < (seen := mask.shape[-1]) < keys.shape[2]:  # the rest is hidden
        keys, values = keys[:, :, :seen], values[:, :, :seen]
    y = F.scaled_dot_product_attention(queries, keys, values, mask, 0, is_causal == 1, scale=scale)
    if q.ndim == 4:
        return y
    return y.swapaxes(1, 2).reshape(*q.shape[:2], math.prod(y.shape[1::2]))
