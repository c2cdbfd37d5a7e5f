"""Rules for variances, norms and distances. A length of 0 passes no gradient on.

Lengths are kept with further bits, so that the direction of a short vector is right too.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from mpcnet.kernels.bilinear import MATMUL, Bilinear
from mpcnet.online.dispatch import gradient
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers, squares
from mpcnet.online.gradients.tools import Fine, Recorded, Run, along, inverse, scaled
from mpcnet.online.ops import statistics
from mpcnet.online.ops.operands import as_array, is_finer, real, unify
from mpcnet.online.ops.reductions import Axes, axes_of
from mpcnet.online.tensor import Tensor

_WEIGHT = 12  # further bits of a gradient over a distance


def _reduced(x: Fixed, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return Tensor(x) if keepdims else Tensor(x).squeeze(axes)


def _over(x: Fixed, length: squares.Length) -> Tensor:
    """x / length, for a finer length, whose inverse may be too large for a `Fine` slope."""
    return Tensor(powers.divide(length.shrunk(x), length.value))


def _spread(root: bool) -> Any:
    def rule(
        run: Run,
        a: Tensor,
        axis: Axes = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        correction: float | None = None,
    ) -> Recorded:
        axes = axes_of(a, axis)
        count = squares.count(a.precise, axes)
        divisor = count - (correction or ddof)
        if not (count and divisor > 0) or (ddof and correction is not None):
            return NotImplemented
        centred = statistics.centred(a, axes)
        if root:
            length = statistics.length_of(centred, axes, divisor)
            size = length.at(statistics.length_scale([a], count / divisor))
        else:
            scale = statistics.variance_scale([a], count, divisor)
            size = squares.divided(squares.squares(centred, axes), divisor, scale)

        def pull(g: Tensor) -> Any:
            if root:
                slope = length.into(centred, 2 * math.isqrt(math.ceil(divisor)) + 2)
            else:
                slope = centred if is_finer(a) else centred.rescale(a.engine.precision)
            return scaled(along(g, size), Tensor(slope)), (1 if root else 2) / divisor

        return _reduced(size, axes, keepdims), [(a, pull)]

    return rule


gradient(np.var)(_spread(root=False))
gradient(np.std)(_spread(root=True))


@gradient(np.cov)
def _cov(
    run: Run, m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None
) -> Recorded:
    result, given = run(m, y, rowvar, bias, ddof), [m] if y is None else [m, y]

    def table(x: Any) -> Any:
        return x.T if x.ndim == 2 and not rowvar else np.atleast_2d(x)

    tables = [table(as_array(x)) for x in given]
    divisor = tables[0].shape[1] - (int(not bias) if ddof is None else ddof)

    def pull(own: Tensor, rows: slice, pair: tuple[Tensor, Tensor]) -> Any:
        product = pair[0][rows] @ pair[1]
        return (product if rowvar else product.T).reshape(own.shape), 1 / divisor

    def prepare(g: Tensor) -> tuple[Tensor, Tensor]:
        x: Any = np.concatenate(tables)
        g = g.reshape(len(x), len(x))
        return g + g.T, Tensor(squares.centred(x.fixed, (1,)).rescale(g.engine.precision))

    places = slice(len(tables[0])), slice(len(tables[0]), None)
    pulls = [(x, partial(pull, x, rows)) for x, rows in zip(given, places, strict=False)]
    return result, pulls, prepare


def _direction(x: Any, length: Tensor, p: float, axes: tuple[int, ...]) -> Any:
    """The slope of a norm of an order above 1. Ties for an extreme share it."""
    sign = x.sign()
    size = x * sign
    if math.isinf(p):
        extreme = size == length
        return sign * extreme / extreme.sum(axes, keepdims=True)
    return sign * Tensor(powers.divide(size.precise, length.precise)) ** (p - 1)


@gradient("norm")
def _norm(run: Run, x: Tensor, p: Any = 2, axis: Axes = None, keepdims: bool = False) -> Recorded:
    axes = axes_of(x, axis)
    if p == 1:
        return lambda x, *args, **options: abs(x).sum(axes, keepdims=keepdims)
    if p == 0 or not x.size:
        return run(x, p, axis, keepdims), [(x, lambda g: (x, 0.0))]
    if p in (2, None, "fro"):
        root = statistics.length_of(x.precise, axes)
        length = root.at(statistics.length_scale([x], squares.count(x.precise, axes)))
    else:
        root, length = None, run(x, p, axes, True).precise

    def pull(g: Tensor) -> Any:
        if root is not None:
            return scaled(along(g, length), Tensor(root.into(x.precise, 2)))
        return scaled(along(g, length), _direction(x, Tensor(length), p, axes))

    return _reduced(length, axes, keepdims), [(x, pull)]


@gradient(np.linalg.norm)
def _linalg_norm(
    run: Run, x: Tensor, ord: Any = None, axis: Axes = None, keepdims: bool = False
) -> Recorded:
    axes, norm = axes_of(x, axis), statistics.norm
    if len(axes) == 1 and ord is not None and not isinstance(ord, str):
        return lambda x, *args, **options: norm(x, ord, axes, keepdims)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        return NotImplemented
    summed = axes[abs(ord) != 1]
    return lambda x, *args, **options: norm(
        norm(x, 1, summed, True), ord * math.inf, axes, keepdims
    )


@gradient(np.hypot)
def _hypot(run: Run, x: Any, y: Any) -> Recorded:
    shape = np.broadcast_shapes(np.shape(x), np.shape(y))

    def parts(*sides: Any) -> Tensor:
        pair: Any = np.stack([np.broadcast_to(side, shape) for side in sides])
        return statistics.norm(pair, 2, 0)

    return parts


@gradient(statistics.normalize)
def _normalize(run: Run, x: Tensor, p: float, axis: Axes, eps: float) -> Recorded:
    engine, axes = x.engine, axes_of(x, axis)
    if p != 2:

        def parts(x: Tensor, *args: Any) -> Tensor:
            length = statistics.norm(x, p, axes, True).clip(eps)
            zero = length == 0
            return x / (length + zero) * ~zero

        return parts
    length = statistics.length_of(x.precise, axes)
    long = length.raised(eps) if statistics.is_floor(eps, x) else None
    unit, slope = engine.together(
        partial(length.into, x.precise, 2),
        lambda: None if is_finer(x) else Fine(length.shrunk(inverse(length.value))),
    )

    def pull(g: Tensor) -> Tensor:
        part = g.fixed.product(unit, engine.precision, Bilinear("multiply", axes))
        part = part if long is None else part.select(long)
        rest = g.fixed - part.product(unit, engine.precision)
        result: Tensor = _over(rest, length) if slope is None else slope.times(rest)
        return result

    return Tensor(unit), [(x, pull)]


@gradient(statistics.cdist)
def _cdist(run: Run, x: Any, y: Any) -> Recorded:
    """With w = gradient / distance, a row's gradient is itself times Σw, less w @ the others."""
    (first, second), _ = unify(x, y)
    engine, precision = first.engine, first.engine.precision
    distances = squares.Length(squares.distances(first, second), first.scale)

    def weights(g: Tensor) -> Fixed:
        if first.scale > precision:
            return _over(real(g), distances).precise
        inverses = distances.shrunk(inverse(distances.value))
        return real(g).wide_product(inverses, precision + _WEIGHT)

    def pull(own: Fixed, other: Fixed, w: Fixed) -> Tensor:
        near, far = engine.together(
            partial(w.sum((len(w.shape) - 1,), True).wide_product, own, precision),
            partial(w.wide_product, other, precision, MATMUL),
        )
        return Tensor(near - far)

    return (
        Tensor(distances.at(statistics.length_scale((x, y), first.shape[-1]))),
        [
            (x, partial(pull, first, second)),
            (y, lambda w: pull(second, first, w.rearrange(np.matrix_transpose))),
        ],
        weights,
    )
