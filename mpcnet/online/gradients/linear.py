"""Rules for sums and products."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from mpcnet.kernels.bilinear import MATMUL, Shape
from mpcnet.online.dispatch import gradient
from mpcnet.online.gradients.tools import Recorded, Run, scaled, spread
from mpcnet.online.ops.operands import Operand, as_array
from mpcnet.online.ops.reductions import Axes, axes_of
from mpcnet.online.ops.scatter import scattered
from mpcnet.online.tensor import Tensor


@gradient(np.copy, np.positive, np.astype)
def _copy(run: Run, a: Tensor, *args: Any, **options: Any) -> Recorded:
    return run(a, *args, **options), [(a, lambda g: g)]


@gradient(np.add)
def _add(run: Run, x: Operand, y: Operand) -> Recorded:
    return run(x, y), [(x, lambda g: g), (y, lambda g: g)]


@gradient(np.subtract)
def _subtract(run: Run, x: Operand, y: Operand) -> Recorded:
    return run(x, y), [(x, lambda g: g), (y, lambda g: (g, -1.0))]


@gradient(np.negative)
def _negative(run: Run, x: Tensor) -> Recorded:
    return run(x), [(x, lambda g: (g, -1.0))]


@gradient(np.multiply)
def _multiply(run: Run, x: Any, y: Any) -> Recorded:
    return run(x, y), [(x, lambda g: scaled(g, y, x.shape)), (y, lambda g: scaled(g, x, y.shape))]


@gradient(np.square)
def _square(run: Run, x: Tensor) -> Recorded:
    return run(x), [(x, lambda g: scaled(g, x + x))]


@gradient(np.sum)
def _sum(run: Run, a: Tensor, axis: Axes = None, *args: Any, **options: Any) -> Recorded:
    return run(a, axis, *args, **options), [(a, lambda g: spread(g, a.shape, axes_of(a, axis)))]


@gradient(np.mean)
def _mean(run: Run, a: Tensor, axis: Axes = None, *args: Any, **options: Any) -> Recorded:
    result, axes = run(a, axis, *args, **options), axes_of(a, axis)
    count = math.prod(a.shape[axis] for axis in axes)
    return result, [(a, lambda g: (spread(g, a.shape, axes), 1 / count))]


@gradient(np.cumsum)
def _cumsum(run: Run, a: Tensor, axis: int | None = None, *args: Any, **options: Any) -> Recorded:
    result = run(a, axis, *args, **options)
    along = normalize_axis_index(axis or 0, result.ndim)
    return result, [(a, lambda g: g.flip(along).cumsum(along).flip(along).reshape(a.shape))]


@gradient(scattered)
def _scattered(run: Run, values: Tensor, places: np.ndarray, shape: Shape) -> Recorded:
    return run(values, places, shape), [(values, lambda g: np.take(g, places))]


@gradient(np.matmul)
def _matmul(run: Run, x: Any, y: Any) -> Recorded:
    result = run(x, y)
    a, b = as_array(x), as_array(y)
    a, b = (a[None] if a.ndim == 1 else a), (b[:, None] if b.ndim == 1 else b)
    full = MATMUL.shape(a.shape, b.shape)

    def rows(z: Any) -> Any:
        return z if z.ndim == 2 else z.reshape(math.prod(z.shape[:-1]), z.shape[-1])

    # A matrix that met a whole batch gets one product, and so one truncation for each element.
    def left(g: Tensor) -> Tensor:
        if a.ndim == 2 and g.ndim > 2:
            return run(rows(g.mT).T, rows(b.mT)).reshape(x.shape)  # type: ignore[no-any-return]
        return run(g, b.mT)  # type: ignore[no-any-return]

    def right(g: Tensor) -> Tensor:
        product = run(rows(a).T, rows(g)) if b.ndim == 2 else run(a.mT, g)
        return product[:, 0] if y.ndim == 1 else product  # type: ignore[no-any-return]

    return result, [(x, left), (y, right)], lambda g: g if g.shape == full else g.reshape(full)


@gradient(np.vecdot)
def _vecdot(run: Run, x: Any, y: Any, *, axis: int = -1) -> Recorded:
    def pull(own: Tensor, other: Operand) -> Any:
        def back(g: Tensor) -> Any:
            shape = np.moveaxis(np.broadcast_to(0, own.shape), axis, -1).shape
            moved = scaled(g[..., None], np.moveaxis(as_array(other), axis, -1), shape)
            extra = tuple(range(moved.ndim - own.ndim))
            return np.moveaxis(moved.sum(extra), -1, axis)

        return own, back

    return run(x, y, axis=axis), [pull(x, y), pull(y, x)]
