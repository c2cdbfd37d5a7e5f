"""Conjugate gradients on a normalized system.

Each direction starts from the residual scaled to length 1, is made conjugate to the last one, and
is searched exactly. So no step depends on a ratio of two vanishing numbers, and steps past
convergence change only the last bits. Operands have the same number of axes, and no empty one.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from mpcnet.errors import RangeError
from mpcnet.kernels.bilinear import MATMUL
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers, solving, wide
from mpcnet.online.functions.polynomials import INNER, smooth
from mpcnet.online.functions.wide import Exponent, transposed

STOPPED = "whether cg has converged"
CONVERGED = 1e-8  # the relative residual that counts as solved

_FINE, _DIRECTION, _SOLUTION = 50, 46, 38  # scales
_FLAT = -26  # the exponent of the least curvature along which a step is taken
_WEIGHT = 15  # a preconditioner scales a row by at most this many bits

_NOT_DEFINITE = (
    "the matrix or its preconditioner is not positive definite, or is too ill-conditioned: "
    "use M='jacobi', add a ridge term, or use np.linalg.solve"
)
_NOT_CONVERGED = (
    "the default number of iterations did not solve the system: raise `maxiter`, "
    "use M='jacobi', or use np.linalg.solve"
)


class Stop(NamedTuple):
    """The stopping test: a residual must be within rtol times the first one, or within atol."""

    rtol: float
    atol: float


def _bounded(x: Fixed, y: Fixed, scale: int, bits: int, summed: bool = False) -> Fixed:
    """x · y, or the dot products of their columns, which must stay within ±2^bits."""
    result = x.wide_product(y, scale, wide.down_columns(x)) if summed else x.wide_product(y, scale)
    return result.within(1 << scale + bits)


def _reciprocal(curvature: Fixed) -> Fixed:
    """1 / curvature, and 0 where there is next to none."""
    table = (lambda e: math.ldexp(e >= _FLAT, -e)), 2
    offset, (factor,), _ = powers.normalize(curvature, table)
    return factor.product(smooth(offset, "reciprocal", INNER).assume(2 << INNER))


def _unsolved(unit: Fixed, exponent: Exponent, start: Fixed, size: Exponent, stop: Stop) -> Fixed:
    """For each matrix, how many residuals unit · 2^exponent fail the test."""
    engine = unit.engine

    def allowed(tolerance: float, e: int) -> float:
        ratio = min(math.ldexp(min(tolerance, 1e30), -e), 4)
        return ratio * ratio

    length, relative, (absolute,) = engine.together(
        partial(wide.squares, unit),
        partial(start.product, exponent.look_up(partial(allowed, stop.rtol), 24), 28),
        partial(exponent.look_up_sum, size, (partial(allowed, stop.atol), 28)),
    )
    return wide.outside(relative.maximum(absolute) - length, 0)


def _iterate(
    a: Fixed, b: Fixed, size: Exponent, count: int, stop: Stop | None, verify: bool
) -> tuple[Fixed, bool]:
    """The normalized solution, and whether the stopping test was met."""
    engine = a.engine
    shape = np.broadcast_shapes((*a.shape[:-1], 1), b.shape)
    b = b.rearrange(lambda part: np.broadcast_to(part, shape).copy())
    residual, start = engine.together(partial(b.rescale, _FINE), partial(wide.squares, b))
    solution = residual.times(0).shifted(_FINE - _SOLUTION)
    curvatures: list[Fixed] = []
    last: tuple[Fixed, Fixed, Fixed] | None = None
    met = False
    for done in range(count + 1):
        unit, exponent = wide.normalize(residual)
        if stop is not None:
            unsolved = _unsolved(unit, exponent, start, size, stop)
            bit = Fixed.from_bits(engine, unsolved.sum().below([1]))[0]
            met = bool(bit.reveal(engine.channel.group, STOPPED))
        if met or done == count:
            break
        direction = unit.rescale(_DIRECTION)
        if last is not None:
            old, image, inverse = last
            overlap = _bounded(_bounded(image, direction, _FINE, 2, True), inverse, 40, 15)
            direction = direction - _bounded(overlap, old, _DIRECTION, 12)
        image = wide.product(a, direction, _FINE, math.ldexp(1, 11), MATMUL).within(2 << _FINE)
        curvature, slope = engine.together(
            partial(_bounded, direction, image, _FINE, 2, True),
            partial(_bounded, direction, residual, _FINE, 10, True),
        )
        inverse = _reciprocal(curvature)
        length = _bounded(slope, inverse, _SOLUTION, 22)
        step, change = engine.together(
            partial(_bounded, length, direction, _SOLUTION, 22),
            partial(_bounded, length, image, _FINE, 9),
        )
        solution = (solution + step).within(1 << 60)
        residual = residual - change
        last = direction, image, inverse
        curvatures.append(curvature)
    faults = wide.outside(start.times(0).stack(*curvatures), -math.ldexp(1, _FLAT))
    wide.require(faults, _NOT_DEFINITE)
    if verify:
        unsolved = _unsolved(unit, exponent, start, size, Stop(CONVERGED, 0))
        wide.require(unsolved, _NOT_CONVERGED)
    return solution, met


def weights(diagonal: Fixed, sign: int) -> Fixed:
    """Powers of two near diagonal^(sign / 2). A diagonal that is not positive is refused."""
    root, faults = diagonal.engine.together(
        partial(Exponent.of_root, diagonal),
        partial(wide.outside, diagonal, math.ldexp(1, -diagonal.scale)),
    )
    wide.require(faults, _NOT_DEFINITE)
    entries: Fixed = root.look_up(
        lambda e: math.ldexp(1, min(max(sign * e, -_WEIGHT), _WEIGHT)), _WEIGHT
    )
    return entries


def solve(
    a: Fixed, b: Fixed, scaling: Fixed | None, count: int, stop: Stop | None, verify: bool
) -> tuple[Fixed, bool]:
    """x after at most `count` steps, and whether the stopping test was met.

    With `scaling`, the steps are those for scaling · a · scalingᵀ. With `verify`, a residual above
    `CONVERGED` is a fault.
    """
    engine, scale, bound = a.engine, a.engine.precision, a.engine.bound
    if scaling is not None:
        scale, bound = scale + 8, 1 << 59
        a, b = engine.together(
            partial(a.wide_product, scaling.product(transposed(scaling)), 40),
            partial(b.wide_product, scaling, scale),
        )
    (a, divisor), (b, size) = engine.together(
        partial(wide.normalize, a, whole=True), partial(wide.normalize, b)
    )
    try:
        solution, met = _iterate(a, b, size, count, stop, verify)
    except RangeError as error:  # within a normalized system, no other cause leaves the range
        if engine.protocol.peek(a.share) is None or str(error) == _NOT_CONVERGED:
            raise
        raise RangeError(_NOT_DEFINITE) from None
    x = solving.restore([solution], divisor.inverse(), size, scale, bound)
    if scaling is not None:
        x = x.wide_product(scaling, engine.precision).within(engine.bound)
    return x, met
