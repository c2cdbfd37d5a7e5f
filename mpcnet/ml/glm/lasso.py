"""The L1 penalty, by the primal-dual Newton method of Fountoulakis and Gondzio (2016).

|w| is replaced by sqrt(w² + μ²), and every step that is taken quarters μ, down to a floor. The
curvature uses an estimate of the penalty's slope, the dual, which has a Newton step of its own.
That keeps the steps good while μ falls. In the end, a weight within a few μ of 0 is set to 0.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from mpcnet.ml.glm import inverses
from mpcnet.ml.glm.scales import CURVATURE, GRADIENT
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed, sum_together
from mpcnet.online.functions import powers, wide

POINT = 32  # the scale of the coefficients, which must resolve μ
STAGES = 11  # steps that bring μ from 1 to its floor
STRONGEST = 64  # a penalty that no gradient reaches

_FLOOR, _ZERO = math.ldexp(1, -19), math.ldexp(1, -14)
_SQUARE, _INVERSE, _FACTOR = 46, 36, 30  # scales
_FAR = 128  # a larger weight has the penalty's slope of this one
_STIFF = 1 / 8  # a curvature that the penalty has only within 100 μ of 0

State = dict[str, Fixed]


def start(engine: Engine, size: int) -> State:
    """μ, and for each coefficient the slope and the curvature of its smoothed size."""
    zeros = Fixed.public(engine, np.zeros(size), GRADIENT)
    return {"smoothing": Fixed.public(engine, [1], POINT), "slope": zeros, "bend": zeros}


def _clipped(x: Fixed, reach: int) -> Fixed:
    excess = x.stack(-x).plus(-reach).relu()
    return (x - excess[0] + excess[1]).assume(reach << x.scale)


def _dual(state: State) -> Fixed:
    """The slope at the end of the step, as the last curvature predicts it."""
    return state["slope"] + state["bend"].wide_product(state["step"], GRADIENT)


class Smoothed(NamedTuple):
    """The penalty at the end of a step. Its arrays are flat."""

    predicted: Fixed  # the gradient that the step expected. It judges the step, so no kink does
    pull: Fixed  # the gradient under the next μ
    stiffness: Fixed  # and the curvature
    state: State  # to be kept if the step is taken


def smoothed(state: State, trial: Fixed) -> Smoothed:
    engine, strengths = trial.engine, state["strengths"]
    trial, smoothing, dual = engine.together(
        partial(_clipped, trial, _FAR),
        lambda: state["smoothing"].plus(3 * _FLOOR).shifted(-2).rescale(POINT).assume(1 << POINT),
        partial(_dual, state),
    )
    squares = sum_together(
        engine, (partial(x.wide_product, x, _SQUARE) for x in (trial, smoothing))
    )
    inverse, feasible, predicted = engine.together(
        lambda: powers.rsqrt(squares, _INVERSE).assume(1 << _INVERSE + 20),
        partial(_clipped, dual, 1),
        partial(strengths.wide_product, dual, GRADIENT),
    )
    slope = trial.wide_product(inverse, GRADIENT, bound=2 << GRADIENT)
    slack = (-feasible.wide_product(slope, GRADIENT)).plus(1).relu()
    bend = slack.wide_product(inverse, GRADIENT, bound=1 << GRADIENT + 22)
    pull, stiffness = engine.together(
        partial(strengths.wide_product, slope, GRADIENT),
        partial(strengths.wide_product, bend, _FACTOR),
    )
    return Smoothed(
        predicted, pull, stiffness, {"smoothing": smoothing, "slope": slope, "bend": bend}
    )


def settled(state: State) -> Fixed:
    """1 if μ is at its floor, and the loss pulls on no weight harder than the penalty can.

    A short step does not show the latter, since a weight near 0 starts slowly.
    """
    engine = state["step"].engine
    counted = state["strengths"].positive()
    excess, falling = engine.together(
        lambda: wide.outside(_dual(state).select(counted)[None], -1.002, 1.002).reshape((1,)),
        lambda: wide.outside(state["smoothing"][None], 0, 1.5 * _FLOOR).reshape((1,)),
    )
    return Fixed.from_bits(engine, (excess + falling).below([1]))[0]


def solve(matrix: Fixed, stiffness: Fixed, gradient: Fixed) -> Fixed:
    """(matrix + stiffness)⁻¹ · gradient, with the stiff rows and columns scaled down first."""
    engine = matrix.engine
    factors = powers.rsqrt(stiffness.shifted(4).plus(1), _FACTOR).assume(2 << _FACTOR)
    pairs, gradient = engine.together(
        partial(factors[:, None].wide_product, factors[None], CURVATURE + 8),
        partial(gradient.wide_product, factors, gradient.scale + 4),
    )
    scaled, added = engine.together(
        partial(matrix.wide_product, pairs, CURVATURE),
        partial(stiffness.wide_product, pairs.rearrange(np.diagonal), CURVATURE),
    )
    scaled = scaled + added.assume(1 << CURVATURE).rearrange(np.diag)
    step = inverses.solve(scaled, inverses.shrinking(scaled), gradient, 0)
    return step.wide_product(factors, POINT)


def sparse(state: State, coefficients: Fixed, penalized: np.ndarray) -> Fixed:
    """The coefficients, with an exact 0 for each penalized one that is all but 0."""
    stiffness = state["strengths"].wide_product(state["bend"], _FACTOR).reshape(coefficients.shape)
    soft, small = stiffness.engine.together(
        partial(stiffness.below, [_STIFF]), partial(coefficients.below, [-_ZERO, _ZERO])
    )
    kept = coefficients.select(soft)
    kept -= kept.select(small[:1] ^ small[1:])
    return kept.times(penalized) + coefficients.times(~penalized)
