"""The Cholesky factor, column by column, of a matrix whose diagonal is first brought to [¼, 1).

In a positive definite matrix so scaled, no entry, remainder or factor is above 1. The bounds here
rest on that. It is checked for all steps at the end, and the first value to break it has not
wrapped, so it is found.
"""

import math
from functools import partial

import numpy as np

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.online.fixed import Fixed, sum_together
from mpcnet.online.functions import powers, wide
from mpcnet.online.functions.polynomials import scaled_smooth
from mpcnet.online.functions.wide import Exponent, transposed, units

_FULL, _HIGH, _ROOT = 50, 26, 24  # scales: of a value, of its high half, and of 1 / sqrt(pivot)
_FLOOR = -22  # the exponent of the smallest pivot
_ONE = 1.01  # 1, with room for rounding

_NOT_DEFINITE = (
    "the matrix is not positive definite, or has a condition number above 1,000,000: "
    "add a ridge term to its diagonal"
)

Halves = tuple[Fixed, Fixed]


def _joined(columns: list[Fixed], axis: int) -> Fixed:
    return columns[0].linear(lambda *parts: np.concatenate(parts, axis), *columns[1:])


def _rough_root(pivot: Fixed) -> Fixed:
    """1 / sqrt(pivot) to about 22 bits."""

    def entry(e: int) -> float:
        return math.sqrt(math.ldexp(1, -max(e, _FLOOR)))

    offset, (factor,), _ = powers.normalize(pivot, (entry, _ROOT))
    return scaled_smooth(factor, offset, "rsqrt", 1, _ROOT)


def _times(halves: Halves, root: Fixed) -> Fixed:
    bound = units(_ONE, _FULL)
    terms = root.engine.together(*(partial(x.product, root, _FULL, bound=bound) for x in halves))
    return wide.total(terms, _FULL, bound)


def _divided(rest: Fixed) -> Fixed:
    """Divide a column by the root of its first entry. One Newton step refines the rough root."""
    engine, cut = rest.engine, _FULL - _HIGH
    halves, root = engine.together(partial(rest.split, cut), lambda: _rough_root(rest[..., :1, :]))
    rough = _times(halves, root)
    high, low = rough.split(cut)
    excess = _times((high[..., :1, :], low[..., :1, :]), root).plus(-1).assume(1 << _FULL - 18)
    return (rough - high.product(excess.shifted(-1), _FULL)).assume(rough.bound)


def _known(high: Fixed, low: Fixed) -> Fixed:
    """The dot products of the factor's rows so far with the first of those rows."""
    mixed = _joined([high.shifted(_HIGH), low.shifted(_FULL)], -1).shifted(-_HIGH - _FULL)
    first = _joined([low.shifted(_FULL), high.shifted(_HIGH)], -1)[..., :1, :]
    coarse = partial(high.product, transposed(high[..., :1, :]), _FULL, MATMUL, bound=2 << _FULL)
    fine = partial(mixed.product, transposed(first), _FULL, MATMUL, bound=1 << 34)
    return sum_together(high.engine, [coarse, fine])


def cholesky(a: Fixed) -> Fixed:
    """The lower factor of square matrices that are not empty. It reads their lower triangles."""
    engine, count = a.engine, a.shape[-1]
    a = a.rearrange(np.tril).rescale(a.scale + a.scale % 2).within((1 << 60) - 1)
    root = Exponent.of_root(wide.diagonal(a))
    factor, limit = root.look_up_sum(
        root.transposed(),
        (lambda e: math.ldexp(1, -e), 60 - a.scale),
        (lambda e: math.ldexp(1, e), a.scale),
    )
    scaled = a.product(factor, _FULL, bound=1 << _FULL)

    rests: list[Fixed] = []
    columns: list[Fixed] = []
    done: list[Fixed] = []  # the halves of the columns so far, from the current row down
    for index in range(count):
        rest = scaled[..., index:, index : index + 1]
        rests.append((rest - _known(*done)).assume(units(_ONE, _FULL)) if done else rest)
        columns.append(_divided(rests[-1]))
        if index + 1 < count:
            halves = columns[-1][..., 1:, :].split(_FULL - _HIGH)
            done = [
                _joined([done[part][..., 1:, :], half], -1) if done else half
                for part, half in enumerate(halves)
            ]

    def check() -> None:
        pivots = _joined([rest[..., :1, :] for rest in rests], -2)
        first, second, third = engine.together(
            partial(wide.beyond, a, limit),
            partial(wide.outside, _joined(rests + columns, -2), -_ONE, _ONE),
            partial(wide.outside, pivots, math.ldexp(1, _FLOOR)),
        )
        wide.require(first + second + third, _NOT_DEFINITE)

    def restored() -> Fixed:
        rows, places = np.triu_indices(count)[::-1]

        def place(part: np.ndarray) -> np.ndarray:
            matrix = np.zeros(a.shape, np.uint64)
            matrix[..., rows, places] = part[..., 0]
            return matrix

        sizes = root.look_up(lambda e: math.ldexp(1, e), a.scale // 2)
        largest = math.ldexp(_ONE, max(root.values))
        lower = _joined(columns, -2).rearrange(place)
        return wide.product(lower, sizes, engine.precision, largest).rearrange(np.tril)

    lower: Fixed = engine.together(check, restored)[1]
    return lower
