"""Linear models with scikit-learn's interface and solution, on secret tensors at raw scales.

A model is kept about the features' means, and its coefficients at a finer scale than the precision.
So they and its predictions are right even where a coefficient is below the last place.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from mpcnet.errors import ConfigError
from mpcnet.kernels.bilinear import MATMUL
from mpcnet.ml import glm
from mpcnet.ml.estimating import (
    Classifier,
    Estimator,
    Regressor,
    as_table,
    mean_under,
    normalized,
    per_row,
    sample_weights,
    spread_under,
)
from mpcnet.ml.layers.module import secret
from mpcnet.ml.scaling import blurred_product
from mpcnet.ml.utils import whole
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers, wide
from mpcnet.online.graph import no_grad
from mpcnet.online.ops.operands import Operand

_SLOPE = 36  # the scale of the coefficients of raw features
_FINE = 30  # the scale of the features' factors
_USUAL_EFFORT = 12  # the `max_iter` that stands for the solver's own number of iterations


class _Linear(Estimator):
    FITTED = ("coef_", "intercept_", "n_features_in_")
    fit_intercept: bool

    def _standardize(
        self, x: Tensor, weights: Tensor | None, least: Any = 0
    ) -> tuple[Tensor, Tensor, Fixed]:
        """The features, their centres and their factors."""
        centre = mean_under(x, weights) if self.fit_intercept else secret(np.zeros(x.shape[1]))
        x = x - centre
        factors = powers.reciprocal((spread_under(x, weights) + least).fixed, _FINE)
        return Tensor(x.fixed.product(factors, x.engine.precision)), centre, factors

    def _keep(self, coefficients: Fixed, centre: Tensor, factors: Fixed, base: Any = 0.0) -> None:
        """Store a model of standardized features. `base` is added to its outputs."""
        width, precision = len(centre), centre.engine.precision
        self._centre = centre
        self._slopes = blurred_product(coefficients[:width], factors[:, None], _SLOPE)
        self._level: Tensor = secret(np.zeros(coefficients.shape[1])) + base
        if self.fit_intercept:
            self._level += Tensor(coefficients[width].rescale(precision))
        self.n_features_in_ = width
        self.coef_ = Tensor(self._slopes).T
        self.intercept_ = self._outputs(np.zeros((1, width)))[0]

    def _outputs(self, X: Operand) -> Tensor:
        x = as_table(X, self.n_features_in_) - self._centre
        return Tensor(x.fixed.wide_product(self._slopes, x.engine.precision, MATMUL)) + self._level


def _solved(
    problem: glm.Problem,
    tables: list[Tensor | None],
    advice: str,
    effort: int = _USUAL_EFFORT,
    penalty: Fixed | None = None,
) -> Fixed:
    """The coefficients, a column for each output. Unless they converge, no result is released."""
    solver = glm.Solver(problem, [x for x in tables if x is not None], penalty=penalty)
    coefficients, failed = solver.solve(-(-effort * problem.iterations // _USUAL_EFFORT))
    wide.require(failed, f"the fit has not converged: {advice}")
    return wide.transposed(coefficients)


class LinearRegression(_Linear, Regressor):
    """Least squares, for one target or a column for each.

    Collinear features get one of the best fits, which need not be the one that scikit-learn picks.
    """

    def __init__(self, *, fit_intercept: bool = True) -> None:
        self.fit_intercept = fit_intercept

    def fit(self, X: Operand, y: Operand, sample_weight: Operand | None = None) -> Self:
        x = as_table(X)
        given = per_row("y", y, len(x), 2)
        targets = given.reshape(len(x), -1).astype(float)
        weights = sample_weights(sample_weight, len(x))
        with no_grad():
            weights, _ = normalized(weights)
            base = mean_under(targets, weights) if self.fit_intercept else 0.0
            (features, centre, factors), spread = x.engine.together(
                lambda: self._standardize(x, weights), lambda: spread_under(targets - base, weights)
            )
            problem = glm.Problem(len(x), x.shape[1], None, self.fit_intercept, targets.shape[1])
            tables = [features, (targets - base) / spread, weights]
            found = _solved(problem, tables, "remove a feature that nearly follows from others")
            self._keep(blurred_product(found, spread.fixed, _FINE), centre, factors, base)
        self._single = given.ndim == 1
        if self._single:
            self.coef_, self.intercept_ = self.coef_[0], self.intercept_[0]
        return self

    def predict(self, X: Operand) -> Tensor:
        outputs = self._outputs(X)
        return outputs[:, 0] if self._single else outputs


class LogisticRegression(_Linear, Classifier):
    """Logistic regression with an L2 penalty, for labels from 0 to `n_classes` - 1.

    Its work is in proportion to `max_iter`, since stopping early would leak information.
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        fit_intercept: bool = True,
        max_iter: int = _USUAL_EFFORT,
        class_weight: str | Mapping[int, float] | None = None,
        n_classes: int = 2,
    ) -> None:
        if not isinstance(C, int | float | np.number) or not C > 0:
            raise ConfigError("C must be a number above 0, or infinity for no penalty")
        whole("max_iter", max_iter)
        super().__init__(class_weight, n_classes)
        self.C, self.fit_intercept, self.max_iter = C, fit_intercept, max_iter

    def fit(self, X: Operand, y: Operand, sample_weight: Operand | None = None) -> Self:
        x = as_table(X)
        engine = x.engine
        engine.channel.note("LogisticRegression.fit", operands=[repr(float(self.C))])
        with no_grad():
            members = self._members(y, len(x))
            weights, total = normalized(self._weights(members, sample_weight))
            # The penalty on a mean loss is |root · coef_|² / 2. Dividing a feature by at least
            # that root keeps its own share of the penalty below 1.
            mass = secret(float(len(x))) if total is None else total.astype(float)
            root = powers.rsqrt(mass.fixed, _FINE).times(1 / math.sqrt(self.C))
            least = Tensor(root.rescale(engine.precision))
            features, centre, factors = self._standardize(x, weights, least)
            roots = factors.wide_product(root, _FINE).within(2 << _FINE)
            problem = glm.Problem(len(x), x.shape[1], self.n_classes, self.fit_intercept)
            share = math.ldexp(len(x), -problem.halvings)  # of the mean, in the solver's objective
            penalty = roots.wide_product(roots.times(share), glm.PENALTY).within(2 << glm.PENALTY)
            penalty = penalty.rearrange(lambda part: np.pad(part, (0, int(self.fit_intercept))))
            advice = "raise max_iter, or lower C"
            found = _solved(problem, [features, members, weights], advice, self.max_iter, penalty)
            self._keep(found, centre, factors)
        return self
