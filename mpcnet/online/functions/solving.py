"""Linear systems and least squares, by the polar decomposition. No step depends on a pivot.

The columns of A are normalized. Newton-Schulz steps then multiply A and the identity from the right
by the same matrices, until Q = A·Z has orthonormal columns, so that Z·Qᵀ is the pseudo-inverse. The
multipliers come from QᵀQ and may be rough, since only Q = A·Z has to hold to many bits: the
condition number is not squared. Two corrections by the true residual finish a solution.

All operands have the same number of axes, two or more, and no empty one.
"""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.online.fixed import Fixed, sum_together
from mpcnet.online.functions import wide
from mpcnet.online.functions.wide import Exponent, transposed, units

RESIDUALS = (1 << 58) - 1  # units
CONDITION = 1e5  # no matrix up to this condition number is refused

_SHORT = 28  # the scale at which Q is read for QᵀQ
_TOLERANCE = 2.0**-17  # of the trace of I - QᵀQ, which bounds its norm
_FURTHEST = 44  # bits by which a right-hand side may exceed a column

_SINGULAR = (
    "the matrix is singular, has dependent columns, or has a condition number above "
    f"{CONDITION:,.0f}: remove dependent columns, or add a ridge term"
)


class Inverse(NamedTuple):
    """A = matrix · 2^exponent, and the pseudo-inverse of `matrix`, whose norm is within `reach`."""

    matrix: Fixed
    exponent: Exponent
    inverse: Fixed
    reach: float

    def row_exponent(self) -> Exponent:
        """What scaling the columns of A does to the rows of a solution."""
        return self.exponent.inverse().transposed()


@cache
def _schedule(smallest: float, count: int) -> list[tuple[float, int]]:
    """Steps σ → aσ - bσ³/16 that take `count` values in [smallest, 1] to 1, and never above it."""
    choices = [(math.floor(4096 * math.cbrt(27 * b / 64) + 1e-6) / 4096, b) for b in range(8, 41)]
    steps = []
    while count * (1 - smallest * smallest) > _TOLERANCE / 4:
        cube = smallest * smallest * smallest
        smallest, a, b = max(
            (min(a * smallest - b * cube / 16, a - b / 16), a, b) for a, b in choices
        )
        steps.append((a, b))
    return steps


def _multiplied(halves: tuple[Fixed, Fixed], step: Fixed, largest: float) -> Fixed:
    high, low = halves
    scale = high.scale + step.scale
    bound = units(largest, scale)
    small = (1 << 60) >> low.scale + step.scale - scale
    coarse = partial(high.product, step, None, MATMUL, bound=bound)
    fine = partial(low.product, step, scale, MATMUL, bound=small)
    return sum_together(step.engine, [coarse, fine]).assume(bound)


def _polar(matrix: Fixed, smallest: float) -> tuple[Fixed, Fixed, float]:
    """Q, Z and a bound on Z's norm. Singular values from `smallest` up become 1 in Q."""
    engine, count = matrix.engine, matrix.shape[-1]
    spare = math.frexp(wide.LONGEST * math.sqrt(count))[1]
    rough = (56 - spare) // 2  # the multipliers' scale: a low half times one stays below 2⁶⁰
    reach = math.ldexp(1, -spare)
    q = matrix.shifted(-spare).rescale(_SHORT + rough)
    z = Fixed.public(engine, reach * np.eye(count), 58 + spare)
    for a, b in _schedule(smallest * reach, count):
        reach *= a * 1.001
        scale = min(59 - math.frexp(reach)[1], z.scale)
        q_halves, z_halves = engine.together(
            partial(q.split, rough), partial(z.split, z.scale - scale + rough)
        )
        short = q_halves[0]
        gram = transposed(short).product(short, None, MATMUL, bound=units(1.01, 2 * _SHORT))
        step = gram.times(-b).shifted(-4).rescale(rough).plus(a * np.eye(count))
        q, z = engine.together(
            partial(_multiplied, q_halves, step, 1.01), partial(_multiplied, z_halves, step, reach)
        )
    return q, z, reach


def invert(a: Fixed) -> Inverse:
    """The pseudo-inverse of matrices of full rank. One with more columns than rows is scaled whole.

    Scaling its columns apart would change which solution is the shortest.
    """
    flat = a.shape[-2] < a.shape[-1]
    matrix, exponent = wide.normalize(a, whole=flat)
    smallest = wide.SHORTEST / CONDITION / math.sqrt(a.shape[-2] if flat else 1)
    q, z, reach = _polar(transposed(matrix) if flat else matrix, smallest)

    def check() -> None:
        trace = wide.squares(q).sum((-1,), keepdims=True).plus(-q.shape[-1])
        wide.require(wide.outside(trace, -_TOLERANCE, _TOLERANCE), _SINGULAR)

    _, inverse = a.engine.together(
        check, partial(wide.product, z, transposed(q), z.scale, 1.01 * reach, MATMUL)
    )
    return Inverse(matrix, exponent, transposed(inverse) if flat else inverse, 1.01 * reach)


def restore(parts: list[Fixed], row: Exponent, column: Exponent, scale: int, bound: int) -> Fixed:
    """sum(parts) · 2^(row + column), which is refused unless it is within ±bound.

    The first part is the coarsest.
    """
    engine, first = parts[0].engine, parts[0]
    largest = math.ldexp(bound, -scale)
    ceiling = math.ldexp(1, 60 - first.scale)

    def room(e: int) -> float:
        return min(math.ldexp(0.999 * largest, -e), ceiling) if e <= _FURTHEST else -1

    (up, down, limit), *coarse = engine.together(
        lambda: row.look_up_sum(
            column,
            (lambda e: math.ldexp(0 <= e <= _FURTHEST, e), 0),
            (lambda e: math.ldexp(e < 0, e), 54),
            (room, first.scale),
        ),
        *(partial(part.rescale, first.scale) for part in parts),
    )
    complaint = f"the solution is beyond ±{largest:,.0f}: rescale the data, or lower `precision`"
    # A term may wrap where the sum does not, so only the sum's bound is used.
    _, *terms = engine.together(
        lambda: wide.require(wide.beyond(sum(coarse[1:], coarse[0]), limit), complaint),
        *(partial(wide.product, x, f, scale, largest) for x in parts for f in (up, down)),
    )
    return wide.total(terms, scale, bound)


def _refine(system: Inverse, b: Fixed) -> tuple[list[Fixed], Fixed]:
    """A normalized solution as a first estimate and a fine correction, and its residual."""
    matrix, _, inverse, reach = system
    # What is left to correct is `_TOLERANCE` of b times the inverse. A residual is no longer than
    # b if there are at least as many rows as columns.
    left = 8 * _TOLERANCE * reach
    longest = 1.5 + left * (matrix.shape[-2] < matrix.shape[-1])
    scale = 58 - math.frexp(longest)[1]
    first, residual = b.engine.together(
        partial(wide.product, inverse, b, inverse.scale, wide.LONGEST * reach, MATMUL),
        partial(b.rescale, scale),
    )
    steps = [first]
    for _ in range(2):
        residual = residual - wide.product(matrix, steps[-1], scale, longest, MATMUL)
        residual = residual.assume(units(longest, scale))
        steps.append(wide.product(inverse, residual, first.scale + 14, left, MATMUL))
    return [first, steps[1] + steps[2]], residual


def _finish(system: Inverse, parts: list[Fixed], size: Exponent) -> Fixed:
    engine = system.matrix.engine
    return restore(parts, system.row_exponent(), size, engine.precision, engine.bound)


def solve(a: Fixed, b: Fixed) -> Fixed:
    """The x that brings a @ x nearest to b, and the shortest such."""
    system, (b, size) = a.engine.together(partial(invert, a), partial(wide.normalize, b))
    return _finish(system, _refine(system, b)[0], size)


def solve_twice(first: Fixed, second: Fixed, b: Fixed) -> Fixed:
    """The x with first @ second @ x = b. What lies between is kept at a finer scale."""
    engine = b.engine
    bound = min(engine.bound << 14, 1 << 58)
    outer, inner, (b, size) = engine.together(
        partial(invert, first), partial(invert, second), partial(wide.normalize, b)
    )
    between = restore(
        _refine(outer, b)[0], outer.row_exponent(), size, engine.precision + 10, bound
    )
    between, size = wide.normalize(between)
    return _finish(inner, _refine(inner, between)[0], size)


def least_squares(a: Fixed, b: Fixed) -> tuple[Fixed, Fixed]:
    """`solve`, and each column's sum of squared residuals, which is right within `RESIDUALS`.

    A larger sum is cut off somewhere beyond that.
    """
    engine, scale = a.engine, a.engine.precision
    system, (b, size) = engine.together(partial(invert, a), partial(wide.normalize, b))
    parts, residual = _refine(system, b)

    def sums() -> Fixed:
        unit, exponent = wide.normalize(residual.rescale(48))
        table = (lambda e: math.ldexp(1, min(2 * e, 61 - scale))), scale
        (factor,), mantissa = engine.together(
            partial(exponent.look_up_sum, size, table), partial(wide.squares, unit)
        )
        return wide.product(mantissa, factor, scale, math.ldexp(1.4, 61 - scale))

    x, total = engine.together(partial(_finish, system, parts, size), sums)
    return x, total
