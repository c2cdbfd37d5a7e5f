"""Boosted trees with scikit-learn's interface and XGBoost's settings, on secret tensors."""

from collections.abc import Mapping
from dataclasses import astuple
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from mpcnet.errors import ConfigError
from mpcnet.ml import training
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
from mpcnet.ml.trees import forest, settings
from mpcnet.ml.trees.boosting import Booster
from mpcnet.ml.trees.settings import USUAL
from mpcnet.ml.trees.table import Cuts, Table
from mpcnet.online import Tensor
from mpcnet.online.functions.exact import units
from mpcnet.online.graph import no_grad
from mpcnet.online.ops.operands import Operand
from mpcnet.online.tensor import INT


def _integers(x: Tensor) -> Tensor:
    return Tensor(units(x.fixed.rescale(x.engine.precision)), INT)


class _Boosted(Estimator):
    FITTED = ("feature_importances_", "n_features_in_")

    def _configure(self, **given: Any) -> None:
        for name, (least, most) in settings.RANGES.items():
            value, whole = given[name], isinstance(least, int)
            if value is None and name == "min_child_weight":
                continue
            number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
            if not (number and least <= value <= most):
                what = "a whole number" if whole else "a number"
                raise ConfigError(f"{name} must be {what} from {least:,g} to {most:,g}")
        vars(self).update(given)

    def _fit(self, x: Tensor, targets: Tensor, weights: Tensor | None, classes: int | None) -> None:
        chosen = settings.chosen(vars(self), classes, settings.LEAF_ROWS)
        x.engine.channel.note("boosting", operands=[repr(list(map(float, astuple(chosen))))])
        values, (rows, width) = _integers(x).fixed, x.shape
        cuts = Cuts(np.zeros(width, bool), chosen.max_bins, missing=False)
        table = Table.of_secrets(values.__getitem__, rows, cuts, values.bound + 2, seed=0)
        booster = Booster(table, chosen, targets, weights)
        booster.fit()
        outputs = classes if classes and classes > 2 else 1
        trees = chosen.n_estimators * outputs
        self._forest = forest.Forest(width, trees, chosen.max_depth, outputs, missing=None)
        booster.load_into(self._forest)
        self.n_features_in_ = width
        self.feature_importances_ = Tensor.deferred(x.engine, (width,), booster.importances())

    def _outputs(self, X: Operand) -> Tensor:
        x = _integers(as_table(X, self.n_features_in_))
        return training.predict(self._forest, x, batch_size=self._forest.rows_at_once)


class GradientBoostingClassifier(_Boosted, Classifier):
    """Boosted trees for labels from 0 to `n_classes` - 1."""

    def __init__(
        self,
        *,
        n_estimators: int = USUAL.n_estimators,
        max_depth: int = USUAL.max_depth,
        learning_rate: float = USUAL.learning_rate,
        max_bins: int = USUAL.max_bins,
        reg_lambda: float = USUAL.reg_lambda,
        min_child_weight: float | None = None,
        class_weight: str | Mapping[int, float] | None = None,
        n_classes: int = 2,
    ) -> None:
        super().__init__(class_weight, n_classes)
        self._configure(
            n_estimators=n_estimators,
            max_depth=max_depth,
            learning_rate=learning_rate,
            max_bins=max_bins,
            reg_lambda=reg_lambda,
            min_child_weight=min_child_weight,
        )

    def fit(self, X: Operand, y: Operand, sample_weight: Operand | None = None) -> Self:
        x = as_table(X)
        with no_grad():
            members = self._members(y, len(x))
            weights, _ = normalized(self._weights(members, sample_weight))
            self._fit(x, members, weights, self.n_classes)
        return self


class GradientBoostingRegressor(_Boosted, Regressor):
    """Boosted trees for one number, under the squared error."""

    def __init__(
        self,
        *,
        n_estimators: int = USUAL.n_estimators,
        max_depth: int = USUAL.max_depth,
        learning_rate: float = USUAL.learning_rate,
        max_bins: int = USUAL.max_bins,
        reg_lambda: float = USUAL.reg_lambda,
        min_child_weight: float | None = None,
    ) -> None:
        self._configure(
            n_estimators=n_estimators,
            max_depth=max_depth,
            learning_rate=learning_rate,
            max_bins=max_bins,
            reg_lambda=reg_lambda,
            min_child_weight=min_child_weight,
        )

    def fit(self, X: Operand, y: Operand, sample_weight: Operand | None = None) -> Self:
        x = as_table(X)
        targets = per_row("y", y, len(x)).astype(float)[:, None]
        with no_grad():
            weights, _ = normalized(sample_weights(sample_weight, len(x)))
            self._centre = mean_under(targets, weights)
            self._spread = spread_under(targets - self._centre, weights)
            self._fit(x, (targets - self._centre) / self._spread, weights, None)
        return self

    def _outputs(self, X: Operand) -> Tensor:
        outputs: Tensor = super()._outputs(X) * self._spread + self._centre
        return outputs

    def predict(self, X: Operand) -> Tensor:
        return self._outputs(X)[:, 0]
