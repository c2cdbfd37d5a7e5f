"""Linear models with scikit-learn's interface and solution, on secret tensors at raw scales.

A model is kept about the features' means, and its coefficients at a finer scale than the precision.
So they and its predictions are right even where a coefficient is below the last place.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from mpcnet.errors import ConfigError, ProgramError, ShapeError
from mpcnet.kernels.bilinear import MATMUL
from mpcnet.ml import glm, metrics
from mpcnet.ml.layers.module import secret
from mpcnet.ml.scaling import blurred_product
from mpcnet.ml.utils import whole
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers, wide
from mpcnet.online.graph import no_grad
from mpcnet.online.ops.operands import Operand

_SLOPE = 36  # the scale of the coefficients of raw features
_FINE = 30  # the scale of the features' factors
_USUAL_EFFORT = 12  # the `max_iter` that stands for the solver's own number of iterations
_LEAST_SPREAD = 2.0**-12


def _table(X: Operand, width: int | None = None) -> Tensor:
    x = secret(X).detach()
    if x.ndim != 2 or not x.size:
        raise ShapeError(f"X must have shape (rows, features) and not be empty, but has {x.shape}")
    if width is not None and x.shape[1] != width:
        raise ShapeError(f"X has {x.shape[1]} features, and the model was fitted on {width}")
    return x.astype(float)


def _per_row(name: str, values: Operand, rows: int, axes: int = 1) -> Tensor:
    y = secret(values).detach()
    y = y[:, 0] if axes == 1 and y.shape[1:] == (1,) else y
    if y.shape[:1] != (rows,) or y.ndim > axes:
        raise ShapeError(f"{name} needs a value for each of {rows} rows, but has shape {y.shape}")
    return y


def _sample_weights(values: Operand | None, rows: int) -> Tensor | None:
    if values is None:
        return None
    if not isinstance(values, Tensor) and not (np.min(values) >= 0 and np.max(values) > 0):
        raise ConfigError("sample_weight must be at least 0, and not all 0")
    return _per_row("sample_weight", values, rows)


def _spread(x: Tensor, weights: Tensor | None) -> Tensor:
    """Each column's root mean square under weights of mean 1, plus a little."""
    if weights is not None:
        x = Tensor(x.fixed.wide_product(weights.sqrt().fixed[:, None], x.engine.precision))
    return x.norm(2, 0) * (1 / math.sqrt(len(x))) + _LEAST_SPREAD


def _mean(x: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return x.mean(0)
    total = weights.fixed[None].wide_product(x.fixed, x.engine.precision, MATMUL)[0]
    return Tensor(total.times(1 / len(x)))


class _Linear:
    fit_intercept: bool

    def __getattr__(self, name: str) -> Any:
        if name in ("coef_", "intercept_", "n_features_in_"):
            raise _UnfittedError(f"this {type(self).__name__} has no model yet: call fit first")
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def _standardize(
        self, x: Tensor, weights: Tensor | None, least: Any = 0
    ) -> tuple[Tensor, Tensor, Fixed]:
        """The features, their centres and their factors."""
        centre = _mean(x, weights) if self.fit_intercept else secret(np.zeros(x.shape[1]))
        x = x - centre
        factors = powers.reciprocal((_spread(x, weights) + least).fixed, _FINE)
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
        x = _table(X, self.n_features_in_) - self._centre
        return Tensor(x.fixed.wide_product(self._slopes, x.engine.precision, MATMUL)) + self._level


class _UnfittedError(ProgramError, AttributeError):
    """Raised for a fitted attribute before `fit`. `hasattr` returns False for it."""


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


def _normalized(weights: Tensor | None) -> tuple[Tensor | None, Any]:
    """The weights scaled to a mean of 1, and their original sum."""
    if weights is None:
        return None, None
    total = weights.sum()
    return weights * len(weights) / total, total


class LinearRegression(_Linear):
    """Least squares, for one target or a column for each.

    Collinear features get one of the best fits, which need not be the one that scikit-learn picks.
    """

    def __init__(self, *, fit_intercept: bool = True) -> None:
        self.fit_intercept = fit_intercept

    def fit(self, X: Operand, y: Operand, sample_weight: Operand | None = None) -> Self:
        x = _table(X)
        given = _per_row("y", y, len(x), 2)
        targets = given.reshape(len(x), -1).astype(float)
        weights = _sample_weights(sample_weight, len(x))
        with no_grad():
            weights, _ = _normalized(weights)
            base = _mean(targets, weights) if self.fit_intercept else 0.0
            (features, centre, factors), spread = x.engine.together(
                lambda: self._standardize(x, weights), lambda: _spread(targets - base, weights)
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

    def score(self, X: Operand, y: Operand) -> Tensor:
        """R², or its mean over the targets."""
        outputs = self._outputs(X)
        targets = _per_row("y", y, len(outputs), 2).reshape(len(outputs), -1)
        if targets.shape != outputs.shape:
            raise ShapeError(f"y needs {outputs.shape[1]} targets for each row")
        left, total = call(np.stack, [targets - outputs, targets - targets.mean(0)]).norm(2, 1)
        score: Tensor = (1 - (left / total).square()).mean()
        return score


class LogisticRegression(_Linear):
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
        whole("n_classes", n_classes, 2)
        if isinstance(class_weight, Mapping):
            if not all(
                c in range(n_classes) and 0 <= w < math.inf for c, w in class_weight.items()
            ):
                raise ConfigError(
                    f"class_weight needs weights ≥ 0 for classes 0 to {n_classes - 1}"
                )
        elif class_weight not in (None, "balanced"):
            raise ConfigError("class_weight must be None, 'balanced' or a dict")
        self.C, self.fit_intercept, self.max_iter = C, fit_intercept, max_iter
        self.class_weight, self.n_classes = class_weight, n_classes
        self.classes_ = np.arange(n_classes)

    def _members(self, y: Operand, rows: int) -> Tensor:
        """The labels as one-hot rows, with a column for each class."""
        if not isinstance(y, Tensor) and not np.isin(y, self.classes_).all():
            raise ConfigError(f"y must be classes from 0 to {self.n_classes - 1}: set n_classes")
        members: Tensor = call("one_hot", _per_row("y", y, rows).astype(int), self.n_classes)
        return members

    def _weights(self, members: Tensor, sample_weight: Operand | None) -> Tensor | None:
        given = _sample_weights(sample_weight, len(members))
        if self.class_weight is None:
            return given
        if isinstance(self.class_weight, Mapping):
            each: Any = np.array(
                [self.class_weight.get(c, 1) for c in range(self.n_classes)], float
            )
        else:
            counts = (members if given is None else members * given[:, None]).sum(0)
            each = counts.sum() / (counts * (counts > 0).sum())
        weights: Tensor = members @ each
        return weights if given is None else weights * given

    def fit(self, X: Operand, y: Operand, sample_weight: Operand | None = None) -> Self:
        x = _table(X)
        engine = x.engine
        engine.channel.note("LogisticRegression.fit", operands=[repr(float(self.C))])
        with no_grad():
            members = self._members(y, len(x))
            weights, total = _normalized(self._weights(members, sample_weight))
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

    def decision_function(self, X: Operand) -> Tensor:
        logits = self._outputs(X)
        return logits[:, 0] if self.n_classes == 2 else logits

    def predict_proba(self, X: Operand) -> Tensor:
        logits = self.decision_function(X)
        if logits.ndim == 2:
            return logits.softmax(1)
        chance = logits.sigmoid()
        both: Tensor = call(np.stack, [1 - chance, chance], 1)
        return both

    def predict(self, X: Operand) -> Tensor:
        logits = self.decision_function(X)
        return logits.argmax(1) if logits.ndim == 2 else (logits > 0).astype(int)

    def score(self, X: Operand, y: Operand) -> Tensor:
        """The accuracy."""
        return metrics.accuracy(self.decision_function(X), y)
