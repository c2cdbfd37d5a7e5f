"""Pooling, one axis after the other, so that overlapping windows share their work.

Rows are pooled first, which gives a tie to the first element in reading order. A maximum's window
repeats its own nearest element in place of padding, so comparisons stay as narrow as the values.
"""

import math
from functools import partial, reduce

import numpy as np

from mpcnet.errors import ShapeError, UnsupportedError
from mpcnet.kernels import windows
from mpcnet.kernels.windows import Axis, Table
from mpcnet.ml.functions.convolution import Padding, Sizes, check_axes, margins, sizes
from mpcnet.online import Tensor
from mpcnet.online.dispatch import gradient, operation
from mpcnet.online.gradients.tools import Recorded, Run
from mpcnet.online.tensor import BOOL, INT

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]

OutputSize = int | tuple[int | None, ...] | list[int | None] | None


@operation("windows")
def gather(x: Tensor, axis: int, table: Table, summed: bool = False) -> Tensor:
    """`windows.gather` of a tensor."""
    take = partial(windows.gather, axis=axis, table=table, summed=summed)
    if not summed:
        return Tensor(x.fixed.rearrange(take), x.dtype)
    return Tensor(x.fixed.linear(take, growth=len(table)), INT if x.dtype == BOOL else x.dtype)


@gradient(gather)
def _gather(run: Run, x: Tensor, axis: int, table: Table, summed: bool = False) -> Recorded:
    length = x.shape[axis]
    back = partial(windows.scatter, axis=axis, table=table, length=length, summed=summed)
    uses = int(np.bincount(table[(table >= 0) & (table < length)]).max(initial=1))
    return run(x, axis, table, summed), [(x, lambda g: Tensor(g.fixed.linear(back, growth=uses)))]


def _slide(
    name: str,
    count: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[tuple[int, Table, int]]:
    """For each axis, from the last: its number, its windows, and where its padding ends."""
    check_axes(name, x.shape, count)
    kernel = sizes("kernel_size", kernel_size, count)
    steps = kernel if stride is None or not np.size(stride) else sizes("stride", stride, count)
    gaps, sides, found = sizes("dilation", dilation, count), margins(padding, count), []
    for back in range(1, count + 1):
        size, taps, step, gap = (each[-back] for each in (x.shape, kernel, steps, gaps))
        before, after = sides[-back]
        length = (size + before + after - gap * (taps - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (length - 1) * step >= size + before:
            length -= 1
        if length < 1:
            raise ShapeError(f"{name}'s window of {kernel} is larger than its input of {x.shape}")
        table = Axis(size, taps, length, step, gap, before).positions()
        if not ((table >= 0) & (table < size)).any(0).all():
            raise ShapeError(f"with padding {padding!r}, a window of {name} holds nothing else")
        found.append((x.ndim - back, table, size + after))
    return found


def _largest(x: Tensor, slides: list[tuple[int, Table, int]], return_indices: bool) -> Tensor:
    if return_indices:
        raise UnsupportedError("max pooling does not return indices: use argmax on the windows")
    for axis, table, _ in slides:
        inside = (table >= 0) & (table < x.shape[axis])
        first = table.min(0, where=inside, initial=x.shape[axis])
        x = gather(x, axis, table.clip(first, table.max(0, where=inside, initial=0))).max(0)
    return x


def _averaged(x: Tensor, tables: list[tuple[int, Table]], divisors: list[Table]) -> Tensor:
    """The windows' sums over the products of their divisors, with one truncation for each."""
    for axis, table in tables:
        x = gather(x, axis, table, True)
    # One divisor for all windows costs the backward pass nothing.
    same = all((each == each[0]).all() for each in divisors)
    if same:
        result: Tensor = x * (1 / math.prod(int(each[0]) for each in divisors))
    else:
        result = x * (1 / reduce(np.multiply.outer, reversed(divisors)))
    return result


def _average(
    x: Tensor, slides: list[tuple[int, Table, int]], include: bool, divisor: int | None
) -> Tensor:
    counts = [
        (table < end if include else (table >= 0) & (table < x.shape[axis])).sum(0)
        for axis, table, end in slides
    ]
    if divisor is not None:
        counts = [np.array(sizes("divisor_override", divisor, 1))]
    return _averaged(x, [slide[:2] for slide in slides], counts)


def _adaptive(count: int, x: Tensor, output_size: OutputSize) -> Tensor:
    check_axes(f"adaptive_avg_pool{count}d", x.shape, count)
    wanted = list(output_size) if isinstance(output_size, list | tuple) else [output_size] * count
    if len(wanted) == count:
        wanted = [x.shape[at - count] if n is None else n for at, n in enumerate(wanted)]
    tables, counts = [], []
    for back, length in enumerate(reversed(sizes("output_size", wanted, count)), 1):
        edges = np.arange(length + 1) * x.shape[-back]
        starts, stops = edges[:-1] // length, -(-edges[1:] // length)
        table = np.arange((stops - starts).max())[:, None] + starts
        tables.append((x.ndim - back, np.where(table < stops, table, -1)))
        counts.append(stops - starts)
    return _averaged(x, tables, counts)


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """As `max_pool2d`, along one axis."""
    slides = _slide("max_pool1d", 1, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _largest(input, slides, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """PyTorch's, without indices. An axis's padding may be (before, after)."""
    slides = _slide("max_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _largest(input, slides, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """As `max_pool2d`, along three axes."""
    slides = _slide("max_pool3d", 3, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _largest(input, slides, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """As `avg_pool2d`, along one axis."""
    slides = _slide("avg_pool1d", 1, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _average(input, slides, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """PyTorch's, and with a dilation. An axis's padding may be (before, after)."""
    slides = _slide("avg_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _average(input, slides, count_include_pad, divisor_override)


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """As `avg_pool2d`, along three axes."""
    slides = _slide("avg_pool3d", 3, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _average(input, slides, count_include_pad, divisor_override)


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """As `adaptive_avg_pool2d`, along one axis."""
    return _adaptive(1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """PyTorch's. None keeps an axis's size."""
    return _adaptive(2, input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """As `adaptive_avg_pool2d`, along three axes."""
    return _adaptive(3, input, output_size)
