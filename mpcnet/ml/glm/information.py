"""Estimates and their variances from the Hessian at the optimum, and which of them are identified.

One more step of Newton's, with an accurate inverse, brings the estimates to the optimum. An
estimate is identified if its variance would change by less than 1/64 under three disturbances:

- The tiny ridge that the inverse has. That finds constant and collinear features.
- That last step. Where the likelihood has no maximum, as for a category with no event, every step
  lowers the curvature by a factor of about e.
- A tiny variance for every row, since rounding may give such a likelihood a maximum after all.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL, Bilinear
from mpcnet.ml.glm import inverses
from mpcnet.ml.glm.scales import CURVATURE, FEATURE
from mpcnet.ml.glm.solver import Optimum
from mpcnet.ml.glm.terms import Chunk, Terms
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers
from mpcnet.online.functions.wide import transposed

_DOUBT = 1 / 64
_LEAST_VARIANCE = 22  # bits below the mean curvature
_ESTIMATE, _CONTRAST, _DIRECTION, _SQUARES = 28, 40, 24, 50  # scales
_LARGEST = 1 << 12  # bounds an eigenvalue of the Hessian
_ACROSS = Bilinear("multiply", (1,))


class Estimates(NamedTuple):
    """An entry for each feature, and then for the intercept at raw features of 0, if there is one.

    A variance is still to be multiplied by the dispersion, and by 2^`exponents`.
    """

    values: Fixed
    variances: Fixed
    exponents: Fixed
    identified: Fixed  # 0 or 1
    squares: Fixed | None  # for least squares, the sum of the rows' weighted squared errors
    freedom: Fixed | None  # and the rows that have any weight, less the Hessian's rank


def _joined(first: Fixed, second: Fixed) -> Fixed:
    return first.linear(lambda *parts: np.concatenate(parts), second)


def _at_optimum(terms: Terms, squares: bool, chunk: Chunk, coefficients: Fixed) -> list[Fixed]:
    outputs = terms.outputs(chunk, coefficients)
    sums, more = outputs.engine.together(
        partial(terms.derivatives, chunk, outputs),
        partial(_errors, terms, chunk, outputs) if squares else partial(terms.gram, chunk),
    )
    return [sums.gradient, sums.hessian, *more]


def _errors(terms: Terms, chunk: Chunk, outputs: Fixed) -> list[Fixed]:
    """The sum of the squared errors, and the number of rows that have any weight."""
    errors = weighted = outputs - chunk.targets
    counted = chunk.columns[-1:]  # the intercept's feature is 0 in a row of padding
    if chunk.weights is not None:
        weighted = errors.wide_product(chunk.weights, FEATURE + 10)
        counted = chunk.weights.plus(-math.ldexp(2, -chunk.weights.scale))
    squares = weighted.shifted(-terms.halvings).wide_product(errors, _SQUARES, _ACROSS)
    return [squares[0], Fixed.from_bits(outputs.engine, counted.positive()).sum()]


def _after_step(terms: Terms, chunk: Chunk, coefficients: Fixed, step: Fixed) -> list[Fixed]:
    """The Hessian once each row's output has moved with the step, but by at most 1."""
    outputs, moves = step.engine.together(
        partial(terms.outputs, chunk, coefficients),
        partial(step.wide_product, chunk.columns, FEATURE, MATMUL),
    )
    excess = moves.stack(-moves).plus(-1).relu()
    moves = (moves - excess[0] + excess[1]).assume(1 << FEATURE)
    return [terms.derivatives(chunk, outputs + moves, definite=False).hessian]


def _intercept(centers: Fixed) -> tuple[Fixed, Fixed, Fixed]:
    """The combination that gives the intercept, the same over 2^e so that it is small, and e."""
    whole = (-centers).plus(np.arange(centers.shape[0]) == centers.shape[0] - 1)
    size = whole.negate_where(whole.negative()).sum((0,), True)
    _, (factor, exponent), _ = powers.normalize(
        size, (lambda e: math.ldexp(1, -max(e, 0)), _CONTRAST), (lambda e: max(e, 0), 0)
    )
    return whole, whole.wide_product(factor, _CONTRAST).assume(3 << _CONTRAST), exponent


def estimates(optimum: Optimum, centers: Fixed) -> Estimates:
    """Of a model with one output and no penalty. A feature is its raw value's multiple, less its
    entry of `centers`."""
    problem, terms, rows, coefficients = optimum
    engine, size, squares = centers.engine, problem.size, problem.least_squares
    factors = terms.factors or Fixed.public(engine, np.ones(size, int), 0)
    gradient, hessian, *more = rows.total(partial(_at_optimum, terms, squares), coefficients)
    hessian = hessian.within(_LARGEST << CURVATURE)
    hessian = (hessian + transposed(hessian)).shifted(-1)
    inverse = inverses.inverse(hessian, _LARGEST if problem.family else 2 * size)
    step = -gradient.wide_product(transposed(inverse), _ESTIMATE, MATMUL)
    optimal = (coefficients + step)[0]
    values = optimal.wide_product(factors, _ESTIMATE)
    variances = inverse.rearrange(np.diagonal)
    rank = (-variances.shifted(-inverses.RIDGE).rescale(FEATURE).sum()).plus(size)
    exponents = Fixed.public(engine, np.full(size, -problem.halvings), 0)
    if problem.intercept:
        padded = centers.rearrange(lambda part: np.pad(part, (0, 1)))
        whole, small, exponent = _intercept(padded)
        small = small.wide_product(factors, _CONTRAST)[None]
        row, value = engine.together(
            partial(small.wide_product, inverse, inverse.scale, MATMUL),
            partial(whole[None].wide_product, values[None], _ESTIMATE, _ACROSS),
        )
        variances = _joined(variances[:-1], row.wide_product(small, inverse.scale, _ACROSS)[0])
        inverse, values = _joined(inverse[:-1], row), _joined(values[:-1], value[0])
        exponents = _joined(exponents[:-1], exponents[-1:] + exponent.times(2))
        factors = _joined(factors[:-1], Fixed.public(engine, [1], factors.scale))

    # With one of these on both sides, the Hessian and its ridge give 1.
    directions = inverse.wide_product(powers.rsqrt(variances, 40)[:, None], _DIRECTION)
    directions = directions.within(1 << _DIRECTION + inverses.RIDGE // 2 + 2)
    doubts = directions.shifted(-inverses.RIDGE).wide_product(directions, FEATURE, _ACROSS)[:, 0]
    residual = freedom = None
    if squares:
        gained = gradient.wide_product(step, _SQUARES, _ACROSS)[0]
        least = math.ldexp(1, -2 * FEATURE - 4)  # about what rounding leaves of a perfect fit
        residual = (more[0] + gained).plus(-least).relu().plus(least).shifted(problem.halvings)
        ranks = Fixed.from_bits(engine, rank.reshape((1,)).below(np.arange(size) + 0.5)).sum((0,))
        freedom = (more[1] + ranks).plus(-size)
        doubts += Fixed.from_bits(engine, freedom.below([1]))[0]
    else:
        (later,) = rows.total(partial(_after_step, terms), coefficients, step)
        doubts += _disturbed(directions, hessian, later, more[0])
    identified = Fixed.from_bits(engine, doubts.below([_DOUBT]))[0]
    variances = variances.product(identified).within(1 << variances.scale + inverses.RIDGE - 5)
    variances = variances.wide_product(factors.product(factors), 60 - inverses.RIDGE + 5)
    return Estimates(values, variances, exponents, identified, residual, freedom)


def _disturbed(directions: Fixed, hessian: Fixed, later: Fixed, gram: Fixed) -> Fixed:
    """How much the last step and a least variance change the curvature in each direction."""

    def along(matrix: Any) -> Fixed:
        pushed = directions.wide_product(matrix, CURVATURE, MATMUL)
        return pushed.wide_product(directions, FEATURE, _ACROSS)[:, 0]

    mean = hessian.rearrange(np.diagonal).sum((0,), True).times(1 / hessian.shape[0])
    moved, spread = directions.engine.together(
        partial(along, later - hessian), partial(along, gram)
    )
    least = spread.shifted(-_LEAST_VARIANCE).wide_product(mean, FEATURE)
    total: Fixed = moved.negate_where(moved.negative()) + least
    return total
