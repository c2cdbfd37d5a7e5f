"""The iteration toward the optimum, by Newton's method or by L-BFGS.

Each iteration is one pass over the rows, at a point plus a step. The step is taken unless the slope
at its end shows that it went much too far, and is otherwise tried again at a part of its length. If
the slope shows that Newton's step fell well short, as it does where classes are separable, the next
is extended. So no loss is computed, and there is no line search. Nothing is opened, and the number
of iterations is public. Once a step is too short to matter, the iterations change nothing more.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.ml import resuming
from mpcnet.ml.glm import inverses, lasso, lbfgs
from mpcnet.ml.glm.problem import Problem
from mpcnet.ml.glm.rows import Rows, Workers
from mpcnet.ml.glm.scales import (
    COEFFICIENT,
    CURVATURE,
    DECREMENT,
    FEATURE,
    GRADIENT,
    PENALTY,
)
from mpcnet.ml.glm.terms import Terms, arranged
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import CAPACITY, Fixed
from mpcnet.online.functions import powers, wide
from mpcnet.online.graph import no_grad

_REACH = 1 << COEFFICIENT + 20  # bounds a coefficient
_LONGEST = 256  # Newton's step is damped so that it is no longer
_NOISE = 1 / 256  # the part of the tolerance below which a slope may be rounding
_EXTENSION = 3 / 8  # of Newton's step, after one that kept over an eighth of its slope
_USUAL_VARIANCE = 1 / 32  # of a row's label near the optimum, as the whitening assumes it
_TRACE = 1 << 11  # bounds the trace of a Hessian of numeric targets, and the squared gradient
_SHRINKINGS = range(13)  # a feature is divided by 2 to one of these powers


class Solution(NamedTuple):
    coefficients: Fixed  # of `Problem.shape`
    failed: Fixed  # 1 unless they have converged


class Optimum(NamedTuple):
    """Where a fit has ended. The coefficients are those of the features times `terms.factors`."""

    problem: Problem
    terms: Terms
    rows: Rows[Any]
    coefficients: Fixed


class Solver:
    """Fits a problem to tables of features, of targets, and perhaps of the rows' weights.

    A table is a tensor, or anything with a length that gives one for an array of row numbers.
    Weights have a mean of 1, and `balanced` sets them so that all classes count alike. A secret
    `penalty` for each coefficient replaces the problem's, which must then be none. It is at most 1
    if the problem is `standardized`. For a `lasso` it multiplies the coefficient's size instead.
    The problem's family comes with its `terms`. A coefficient is held at 0 where `kept` is 0.
    """

    def __init__(
        self,
        problem: Problem,
        tables: Sequence[Any],
        *,
        balanced: bool = False,
        penalty: Fixed | None = None,
        terms: Terms | None = None,
        kept: Fixed | None = None,
        workers: Workers | None = None,
    ) -> None:
        self._family, self._kept = terms or Terms(), kept
        self._engine, self._problem = Engine.current(), problem
        self._tables, self._workers = tables, workers
        self._balanced, self._penalty = balanced, None if problem.lasso else penalty
        self._strengths = penalty if problem.lasso else None
        self._penalized = np.arange(problem.shape[1]) < problem.features
        self._state: dict[str, Fixed] = {}  # all that an iteration takes over from the last
        self._done = 0
        self.optimum: Optimum | None = None  # once it is solved

    def solve(
        self,
        iterations: int,
        checkpoints: resuming.Checkpoints | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Solution:
        if checkpoints is not None:
            checkpoints.resume(self._load)
        with no_grad():
            if not self._done:
                self._weigh()
            terms = self._terms()
            rows = self._rows(self._tables, terms.prepare)
            if not self._done:
                self._start(rows, terms)
            while self._done < iterations:
                if checkpoints is not None and self._done:
                    checkpoints.reach(self._done, self._save)
                self._iterate(rows, terms)
                self._done += 1
                if progress:
                    progress(self._done, iterations)
            result, met = self._engine.together(
                partial(self._result, rows, terms),
                partial(self._converged, self._problem.tolerance),
            )
            if self._problem.classes is None:
                met = met.product(_resolved(result))
            return Solution(result, (-met[0]).plus(1).assume(1))

    def _save(self) -> resuming.State:
        return {"iterations": self._done, "rows": self._problem.rows, "solver": dict(self._state)}

    def _load(self, saved: resuming.State) -> None:
        """Restore a saved state.

        It may instead have only an `origin`, the coefficients to start from.
        """
        if "origin" in saved:
            resuming.require(saved["origin"].shape == self._problem.shape)
            self._state = {"origin": saved["origin"].rescale(COEFFICIENT)}
            return
        self._done, self._state = saved["iterations"], dict(saved["solver"])
        resuming.require(
            type(self._done) is type(saved["rows"]) is int,
            self._done > 0 and saved["rows"] >= len(self._tables[0]),
            all(isinstance(x, Fixed) for x in self._state.values()),
            self._state["point"].shape == (self._problem.size,),
        )
        self._problem = replace(self._problem, rows=saved["rows"])

    # Before the first iteration

    def _terms(self) -> Terms:
        problem, state = self._problem, self._state
        return replace(
            self._family,
            classes=problem.classes,
            intercept=problem.intercept,
            halvings=problem.halvings,
            class_weights=state.get("weights"),
            factors=state.get("factors"),
        )

    def _rows(self, tables: Sequence[Any], prepare: Callable[..., Any]) -> Rows[Any]:
        problem = self._problem
        return Rows(tables, prepare, problem.rows, problem.rows_at_once, self._workers)

    def _weigh(self) -> None:
        """Find the classes' weights, and the powers of two that make the features small."""
        problem, state, terms = self._problem, self._state, self._terms()
        if self._balanced:
            (counts,) = self._rows(self._tables[1:], terms.counts).total(list)
            counts = counts.assume(problem.rows)
            present = Fixed.from_bits(self._engine, (-counts).negative()).sum()
            inverse = powers.reciprocal(counts.product(present), PENALTY)
            weights = inverse.wide_product(counts.sum(), terms.weight_scale)
            state["weights"] = weights.within(problem.rows + 1 << terms.weight_scale)[None]
        public = Fixed.public(self._engine, self._penalized * min(problem.penalty, 1), PENALTY)
        state["penalty"] = self._penalty or public
        if self._balanced or not problem.standardized or problem.penalty > 1:
            terms = self._terms()
            (squares,) = self._rows(self._tables, terms.prepare).total(terms.squares)
            factors = [math.ldexp(1, -e) for e in _SHRINKINGS]
            sizes = squares.plus(self._penalized * problem.penalty)
            if self._penalty is not None:
                sizes += self._penalty.rescale(sizes.scale)
            state["factors"], inverse, penalty = sizes.by_interval(
                [1.01 / (x * x) for x in factors[:-1]],
                (factors, _SHRINKINGS[-1]),
                ([1 << e for e in _SHRINKINGS], 0),
                ([min(problem.penalty * x * x, 1.01) for x in factors], PENALTY),
            )
            state["penalty"] = penalty.times(self._penalized)
            if self._penalty is not None:
                squared = state["factors"].product(state["factors"])
                state["penalty"] = self._penalty.wide_product(squared, PENALTY).within(2 << PENALTY)
            if "origin" in state:
                state["origin"] = state["origin"].product(inverse)
        if (kept := self._kept) is not None:
            state["factors"] = state["factors"].product(kept) if "factors" in state else kept
        if (strengths := self._strengths) is not None:
            if "factors" in state:
                strengths = strengths.wide_product(state["factors"], PENALTY)
            strengths -= strengths.plus(-lasso.STRONGEST).relu()
            each = strengths.rearrange(lambda part: np.tile(part, problem.shape[0]))
            state["strengths"] = each.assume(lasso.STRONGEST << PENALTY)

    def _start(self, rows: Rows[Any], terms: Terms) -> None:
        engine, problem, state = self._engine, self._problem, self._state
        zeros, width = np.zeros(problem.size), problem.shape[1]
        scale = lasso.POINT if problem.lasso else COEFFICIENT
        state["point"] = state["step"] = Fixed.public(engine, zeros, scale)
        state["gradient"] = Fixed.public(engine, zeros, GRADIENT if problem.dense else lbfgs.VECTOR)
        state["whole"] = Fixed.public(engine, [0], 0)  # 1 unless the step has been shortened
        if problem.lasso:
            state |= lasso.start(engine, problem.size)
        if problem.dense:
            return
        length = {None: 1, 2: 4}.get(problem.classes, problem.classes or 1)
        if problem.whitened:
            (gram,) = rows.total(terms.gram)
            ridge = state["penalty"].times(1 / _USUAL_VARIANCE if problem.classes else 1, CURVATURE)
            largest = 1.01 * width + math.ldexp(ridge.bound, -CURVATURE)
            matrix = self._with_diagonal(gram, ridge, terms)
            state["whitening"] = inverses.inverse_root(matrix, largest)
        first = length if problem.whitened else 1 / width
        state |= lbfgs.start(engine, problem.size, problem.iterations, first)

    def _with_diagonal(self, matrix: Fixed, diagonal: Fixed, terms: Terms) -> Fixed:
        """Add the diagonal, and enough to make up for what rounding can take from an eigenvalue."""
        size = matrix.shape[0]
        noise = math.ldexp(2 * math.sqrt(math.ldexp(size, -terms.halvings)), -terms.coarse)
        largest = _TRACE if self._problem.family else 4
        return matrix.within(largest << CURVATURE) + diagonal.plus(noise).rearrange(np.diag)

    # An iteration

    def _coefficients(self, point: Fixed) -> Fixed:
        point = point.reshape(self._problem.shape).rescale(COEFFICIENT)
        if (whitening := self._state.get("whitening")) is not None:
            point = point.product(whitening.rearrange(np.transpose), COEFFICIENT, MATMUL)
        if "origin" in self._state:
            point += self._state["origin"]
        return point.within(_REACH)

    def _centred(self, x: Fixed) -> Fixed:
        """Each column less its mean, since adding a number to all classes' logits does nothing."""
        count = self._problem.classes or 0
        return x - x.sum((0,), True).times(1 / count) if count > 2 else x

    def _iterate(self, rows: Rows[Any], terms: Terms) -> None:
        engine, problem, state = self._engine, self._problem, self._state
        step = state["step"]
        reach = _REACH << step.scale - COEFFICIENT
        trial = (state["point"] + step).within(reach)
        coefficients = self._coefficients(trial)
        sums = terms.gradient_and_hessian if problem.dense else terms.gradient
        sums = terms.first if problem.dense and not self._done else sums
        gradient, *hessian = rows.total(sums, coefficients)
        usable = None
        if hessian[1:]:
            gradient, hessian[0], usable = _in_range(gradient, *hessian)
        gradient, pull, smoothed = engine.together(
            partial(self._centred, gradient.within(1 << GRADIENT + 8)),
            partial(state["penalty"].wide_product, coefficients, GRADIENT),
            lambda: lasso.smoothed(state, trial) if problem.lasso else None,
        )
        gradient += pull
        if "whitening" in state:
            gradient = gradient.product(state["whitening"], lbfgs.VECTOR, MATMUL)
        gradient = gradient.rescale(state["gradient"].scale).reshape((-1,))
        propose, at_end = self._quasi_newton, gradient
        if hessian:
            propose = partial(self._newton, hessian[0], terms, smoothed)
        if smoothed:
            at_end, gradient = gradient + smoothed.predicted, gradient + smoothed.pull
        proposal, (moves, whole, retry) = engine.together(
            partial(propose, gradient), partial(self._decide, at_end, usable)
        )
        choices = {
            "point": (state["point"], trial),
            "gradient": (state["gradient"], gradient),
            "step": (retry, -proposal.within(reach)),
        }
        if smoothed:
            choices |= {name: (state[name], x) for name, x in smoothed.state.items()}
        chosen = engine.together(*(partial(_choose, moves, *pair) for pair in choices.values()))
        state |= dict(zip(choices, chosen, strict=True), whole=whole)

    def _slope(self, gradient: Fixed, with_itself: bool = False) -> Fixed:
        """The slope along the step.

        It claims no bound, so a comparison is right even after an overflow.
        """
        step = self._state["step"] - gradient if with_itself else self._state["step"]
        slope = gradient.wide_product(step, DECREMENT, lbfgs.DOT)
        return Fixed(self._engine, slope.share, slope.scale, CAPACITY)

    def _converged(self, tolerance: float) -> Fixed:
        """1 if the Newton decrement is within the tolerance.

        L-BFGS on correlated features may not have seen a flat direction, so there the squared
        gradient counts too.
        """
        gradient, problem = self._state["gradient"], self._problem
        plain = not (problem.dense or problem.whitened)

        def small() -> Fixed:
            below = self._slope(gradient, plain).below([-tolerance, tolerance])
            inside = Fixed.from_bits(self._engine, below[:1] ^ below[1:])[0]
            return inside.product(self._state["whole"])

        if not problem.lasso:
            return small()
        return Fixed.product(*self._engine.together(small, partial(lasso.settled, self._state)))

    def _decide(self, gradient: Fixed, usable: Fixed | None) -> tuple[Fixed, Fixed, Fixed]:
        """Whether to take the step, whether the next is whole, and the retry if it is refused.

        It is refused if the objective rises faster at its end than it fell at its start, or if
        the sums there are not `usable`. L-BFGS may miss the length by more than Newton's method.
        """
        engine, step, noise = self._engine, self._state["step"], _NOISE * self._problem.tolerance

        def acceptable() -> Fixed:
            slope = self._slope(gradient + self._state["gradient"])
            falls = Fixed.from_bits(engine, slope.below([noise]))[0]
            return falls if usable is None else falls.product(usable)

        fine, done, shorter = engine.together(
            acceptable,
            partial(self._converged, self._problem.negligible),
            lambda: step.shifted(-1 if self._problem.dense else -2).rescale(step.scale),
        )
        moves, retry = engine.together(
            partial(fine.product, (-done).plus(1).assume(1)), partial(_choose, done, shorter, step)
        )
        return moves, (moves + done).assume(1), retry

    def _newton(
        self, hessian: Fixed, terms: Terms, smoothed: lasso.Smoothed | None, gradient: Fixed
    ) -> Fixed:
        """Newton's step. Damping by the gradient's size bounds it, and vanishes at the optimum."""
        outputs = self._problem.shape[0]
        if outputs > 1:
            hessian = arranged(hessian.within(2 << CURVATURE), outputs)

        def damped() -> Fixed:
            negative, short, penalty = self._engine.together(
                gradient.negative,
                partial(gradient.shifted(1 - _LONGEST.bit_length()).rescale, CURVATURE),
                partial(self._state["penalty"].rescale, CURVATURE),
            )
            size = short.negate_where(negative).sum((0,), True).within(1 << CURVATURE + 2)
            diagonal = penalty.rearrange(lambda part: np.tile(part, outputs)) + size
            return self._with_diagonal(hessian, diagonal, terms)

        if smoothed:
            return lasso.solve(damped(), smoothed.stiffness, gradient)
        (matrix, factor), extended = self._engine.together(
            lambda: (x := damped(), inverses.shrinking(x)), partial(self._extended, gradient)
        )
        known = self._penalty is None and "factors" not in self._state and not self._problem.family
        return inverses.solve(matrix, factor, extended, self._problem.flattest * known)

    def _extended(self, gradient: Fixed) -> Fixed:
        """The gradient, lengthened if the last step was whole and fell short."""
        state = self._state
        slope = partial(self._slope, gradient.times(8) - state["gradient"])
        short, more = self._engine.together(
            lambda: slope().negative(), lambda: gradient.product(state["whole"]).times(_EXTENSION)
        )
        total: Fixed = gradient + more[:, None].select(short)[:, 0]
        return total

    def _quasi_newton(self, gradient: Fixed) -> Fixed:
        problem, state = self._problem, self._state
        adapts = problem.classes is not None or not problem.whitened  # else the guess 1 is right
        change, least = gradient - state["gradient"], _NOISE * problem.tolerance
        state |= lbfgs.remember(state, state["step"], change, least, adapts)
        return lbfgs.direction(state, gradient)

    # The end

    def _result(self, rows: Rows[Any], terms: Terms) -> Fixed:
        state = self._state
        result = self._coefficients(state["point"] + state["step"])
        sparse = self._problem.lasso
        result = lasso.sparse(state, result, self._penalized) if sparse else self._centred(result)
        self.optimum = Optimum(self._problem, terms, rows, result)
        return result.product(state["factors"], COEFFICIENT) if "factors" in state else result


def _in_range(gradient: Fixed, hessian: Fixed, beyond: Fixed) -> tuple[Fixed, Fixed, Fixed]:
    """The sums and 1, or else three zeros if a step has gone so far that they are too large."""
    engine, rough = gradient.engine, gradient.rescale(8)
    sizes = (
        rough.wide_product(rough, 8).sum().stack(hessian.rearrange(np.diagonal).rescale(8).sum())
    )
    small, within = engine.together(partial(sizes.below, [_TRACE - 1]), partial(beyond.below, [1]))
    flags = engine.together(*(partial(Fixed.from_bits, engine, x) for x in (small, within)))
    faults = (-flags[0].sum() - flags[1].sum()).plus(2 + beyond.shape[0]).reshape((1,))
    fine = faults.below([1])
    gradient, hessian, usable = engine.together(
        lambda: gradient[..., None].select(fine)[..., 0].rescale(GRADIENT),
        lambda: hessian[..., None].select(fine)[..., 0],
        lambda: Fixed.from_bits(engine, fine)[0, 0],
    )
    return gradient.assume(64 << GRADIENT), hessian, usable


def _resolved(coefficients: Fixed) -> Fixed:
    """1 unless a coefficient is so large that its feature's last place moves a prediction by 1%.

    That happens where the label follows from a difference of features that all but vanishes.
    """
    engine = coefficients.engine
    largest = math.ldexp(1, min(engine.precision, FEATURE) - 6)
    beyond = wide.outside(coefficients, -largest, largest).reshape((1,))
    return Fixed.from_bits(engine, beyond.below([1]))[0]


def _choose(flag: Fixed, old: Fixed, new: Fixed) -> Fixed:
    gap = new.gap(old)
    return old.toward(new, gap.product(flag, bound=gap.bound))
