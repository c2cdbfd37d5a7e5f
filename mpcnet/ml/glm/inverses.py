"""Inverses of positive semidefinite matrices by Newton-Schulz steps, which need no division.

A step multiplies the matrix by a - matrix, or by its square, with a public a. That raises the
small eigenvalues toward the large ones, and the same factors applied to something else give the
inverse, or the inverse root. Eigenvalues below the least that was asked for count as about that
much, so constant and collinear features need no special case.
"""

import math
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.ml.glm.scales import COEFFICIENT
from mpcnet.online.fixed import Fixed, sum_together
from mpcnet.online.functions import wide

ROOT = 18  # the scale of an inverse root
RIDGE = 31  # bits: what `inverse` adds to the diagonal

_MATRIX = 29  # the scale of the matrix during the steps
_LARGEST = 1.75  # of its eigenvalues, so that no product overflows
_COARSE, _EXACT = 20, 44  # the scales of a vector's two halves
_SPREAD = 7  # a step aims at eigenvalues within this ratio, so that it lowers none by much
_FULL = 56  # the scale of the matrix in `inverse`
_CLOSE = 1 - 2**-7  # the ratio of the eigenvalues at which the steps end
_TRACES = range(-30, 12)  # the exponents that a trace may have


class _Step(NamedTuple):
    """The factor (offset - matrix) / 2^halvings."""

    offset: float
    halvings: int

    def factor(self, matrix: Fixed) -> Fixed:
        return (-matrix).plus(self.offset * np.eye(matrix.shape[0])).shifted(-self.halvings)


@cache
def _schedule(low: float, power: int, close: float = _CLOSE) -> tuple[list[_Step], float]:
    """Steps x → x · factor^power that bring the eigenvalues from `low` up together, and where.

    They use only operations that every host rounds alike.
    """
    steps, high = [], _LARGEST
    while low < close * high:
        aim = max(low, high / _SPREAD)
        a = aim + high + (math.sqrt(aim * high) if power == 2 else 0)
        low = min(math.prod([x, *[a - x] * power]) for x in (low, high))
        high = a * a / 4 if power == 1 else 4 * a * a * a / 27
        halvings = -(-math.frexp(high / _LARGEST)[1] // power)
        low, high = (math.ldexp(x, -power * halvings) for x in (low, high))
        steps.append(_Step(a, halvings))
    return steps, (low + high) / 2


def _symmetric(x: Fixed) -> Fixed:
    """The upper triangle, mirrored, so that rounding cannot make an eigenvalue complex."""
    upper = np.tri(x.shape[0], dtype=bool).T
    return x.rearrange(lambda part: np.where(upper, part, part.T))


def _damped(normalized: Fixed, least: float) -> tuple[Fixed, float]:
    """The matrix with enough on its diagonal to outweigh its rounding, and its least eigenvalue."""
    size = normalized.shape[0]
    noise = math.ldexp(2 * math.isqrt(size) + 4, -_MATRIX)
    return _symmetric(normalized).plus(noise * np.eye(size)), max(least, noise)


def _halves(*terms: Fixed) -> Fixed:
    """The sum of vectors as two columns of integers: a coarse part, and the small rest."""
    roundings = (partial(x.rescale, scale) for scale in (_COARSE, _EXACT) for x in terms)
    rounded: list[Fixed] = terms[0].engine.together(*roundings)
    coarse, exact = (reduce(Fixed.__add__, rounded[at : at + len(terms)]) for at in (0, len(terms)))
    rest = (exact - coarse).assume(2 * len(terms) << _EXACT - _COARSE)
    return coarse.shifted(_COARSE).stack(rest.shifted(_EXACT)).rearrange(np.transpose)


def _applied(factor: Fixed, halves: Fixed) -> Fixed:
    both = factor.product(halves, None, MATMUL).within(1 << 60)
    return _halves(both[:, 0].shifted(-_COARSE), both[:, 1].shifted(-_EXACT))


def shrinking(matrix: Fixed) -> Fixed:
    """The power of two that brings the matrix's trace to where `solve` begins."""
    trace = matrix.rearrange(np.diagonal).sum((0,))
    edges = [math.ldexp(0.99 * _LARGEST, e) for e in _TRACES[:-1]]
    return trace.by_interval(edges, ([math.ldexp(1, -e) for e in _TRACES], _TRACES[-1]))[0]


def solve(matrix: Fixed, factor: Fixed, vector: Fixed, least: float) -> Fixed:
    """matrix⁻¹ · vector within 1%, for a result with a length of at most 384.

    `factor` is the matrix's `shrinking`. Eigenvalues are inverted down to `least` times the trace,
    or as far as rounding allows.
    """
    engine, size = matrix.engine, matrix.shape[0]
    scaled, vector = engine.together(
        partial(matrix.product, factor, _MATRIX), partial(vector.product, factor, _EXACT)
    )
    scaled, low = _damped(scaled, least)
    (*steps, last), level = _schedule(low, 1)
    halves = _halves(vector.within(1 << _EXACT + 10))
    for step in steps:
        factor = step.factor(scaled)
        halves, scaled = engine.together(
            partial(_applied, factor, halves), partial(scaled.product, factor, _MATRIX, MATMUL)
        )
        scaled = _symmetric(scaled)
    halves = _applied(last.factor(scaled), halves)
    coarse = halves[:, 0].shifted(-_COARSE).within(1 << _COARSE + 10)
    rest = halves[:, 1].shifted(-_EXACT).assume(4 << _EXACT - _COARSE)
    terms = (partial(x.times, 1 / level, COEFFICIENT) for x in (coarse, rest))
    return sum_together(engine, terms).reshape((size,))


def inverse(matrix: Fixed, largest: float) -> Fixed:
    """(matrix + 2^-`RIDGE`)⁻¹ to five digits, given the largest eigenvalue."""
    engine, identity = matrix.engine, np.eye(matrix.shape[0])
    exponent = math.frexp(1.01 * largest / _LARGEST)[1]
    ridge = math.ldexp(1, -RIDGE - exponent)
    scaled = matrix.shifted(-exponent).rescale(_FULL).plus(ridge * identity).assume(2 << _FULL)
    steps, level = _schedule(ridge / 2, 1, 1 - 2**-18)
    reach = 1 / math.ldexp(level, exponent)  # bounds the norm of the inverse so far
    result = Fixed.public(engine, reach * identity, _FULL - math.frexp(reach)[1])
    for step in steps:
        factor = step.factor(scaled)
        reach = min(reach * math.ldexp(step.offset, -step.halvings), 1 << RIDGE + 3)
        result, scaled = engine.together(
            partial(wide.product, result, factor, 60 - math.frexp(reach)[1], reach, MATMUL),
            partial(wide.product, scaled, factor, _FULL, 2, MATMUL),
        )
        scaled = _symmetric(scaled)
    return result


def inverse_root(matrix: Fixed, largest: float) -> Fixed:
    """A Z for which Zᵀ · matrix · Z is the identity within 1%, given the largest eigenvalue."""
    engine, exponent = matrix.engine, math.frexp(1.01 * largest / _LARGEST)[1]
    scaled, low = _damped(matrix.shifted(-exponent).rescale(_MATRIX), 0)
    steps, level = _schedule(low, 2)
    reach = 1 / math.sqrt(math.ldexp(level, exponent))  # bounds the norm of the root so far
    root = Fixed.public(engine, reach * np.eye(matrix.shape[0]), 26)

    def twice(factor: Fixed, step: _Step) -> Fixed:
        once = scaled.product(factor, min(31 - step.halvings, 30), MATMUL)
        return _symmetric(once.product(factor, _MATRIX, MATMUL))

    for step in steps:
        factor = step.factor(scaled)
        reach *= math.ldexp(step.offset, -step.halvings)
        scale = min(29 - math.frexp(min(reach, 1 / math.sqrt(low)))[1], 26)
        root, scaled = engine.together(
            partial(root.product, factor, scale, MATMUL), partial(twice, factor, step)
        )
    return root.rescale(ROOT)
