"""What the estimators with scikit-learn's interface have in common: arguments, weights, scores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from mpcnet.errors import ConfigError, ProgramError, ShapeError
from mpcnet.kernels.bilinear import MATMUL
from mpcnet.ml import metrics
from mpcnet.ml.layers.module import secret
from mpcnet.ml.utils import whole
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call
from mpcnet.online.ops.operands import Operand

_LEAST_SPREAD = 2.0**-12


def as_table(X: Operand, width: int | None = None) -> Tensor:
    x = secret(X).detach()
    if x.ndim != 2 or not x.size:
        raise ShapeError(f"X must have shape (rows, features) and not be empty, but has {x.shape}")
    if width is not None and x.shape[1] != width:
        raise ShapeError(f"X has {x.shape[1]} features, and the model was fitted on {width}")
    return x.astype(float)


def per_row(name: str, values: Operand, rows: int, axes: int = 1) -> Tensor:
    y = secret(values).detach()
    y = y[:, 0] if axes == 1 and y.shape[1:] == (1,) else y
    if y.shape[:1] != (rows,) or y.ndim > axes:
        raise ShapeError(f"{name} needs a value for each of {rows} rows, but has shape {y.shape}")
    return y


def sample_weights(values: Operand | None, rows: int) -> Tensor | None:
    if values is None:
        return None
    if not isinstance(values, Tensor) and not (np.min(values) >= 0 and np.max(values) > 0):
        raise ConfigError("sample_weight must be at least 0, and not all 0")
    return per_row("sample_weight", values, rows)


def normalized(weights: Tensor | None) -> tuple[Tensor | None, Any]:
    """The weights scaled to a mean of 1, and their original sum."""
    if weights is None:
        return None, None
    total = weights.sum()
    return weights * len(weights) / total, total


def spread_under(x: Tensor, weights: Tensor | None) -> Tensor:
    """Each column's root mean square under weights of mean 1, plus a little."""
    if weights is not None:
        x = Tensor(x.fixed.wide_product(weights.sqrt().fixed[:, None], x.engine.precision))
    return x.norm(2, 0) * (1 / math.sqrt(len(x))) + _LEAST_SPREAD


def mean_under(x: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return x.mean(0)
    total = weights.fixed[None].wide_product(x.fixed, x.engine.precision, MATMUL)[0]
    return Tensor(total.times(1 / len(x)))


def balanced(members: Tensor, weights: Tensor | None) -> Tensor:
    """A factor for each class, under which those that occur have equal parts of the same total."""
    counts = (members if weights is None else members * weights[:, None]).sum(0)
    each: Tensor = counts.sum() / (counts * (counts > 0).sum())
    return each


class _UnfittedError(ProgramError, AttributeError):
    """Raised for a fitted attribute before `fit`. `hasattr` returns False for it."""


class Estimator(ABC):
    FITTED: ClassVar[tuple[str, ...]]  # the attributes that `fit` sets

    def __getattr__(self, name: str) -> Any:
        if name in self.FITTED:
            raise _UnfittedError(f"this {type(self).__name__} has no model yet: call fit first")
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    @abstractmethod
    def _outputs(self, X: Operand) -> Tensor:
        """A column for each target or class, or one for two classes."""


class Regressor(Estimator):
    def score(self, X: Operand, y: Operand) -> Tensor:
        """R², or its mean over the targets."""
        outputs = self._outputs(X)
        targets = per_row("y", y, len(outputs), 2).reshape(len(outputs), -1)
        if targets.shape != outputs.shape:
            raise ShapeError(f"y needs {outputs.shape[1]} targets for each row")
        left, total = call(np.stack, [targets - outputs, targets - targets.mean(0)]).norm(2, 1)
        score: Tensor = (1 - (left / total).square()).mean()
        return score


class Classifier(Estimator):
    def __init__(self, class_weight: str | Mapping[int, float] | None, n_classes: int) -> None:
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
        self.class_weight, self.n_classes = class_weight, n_classes
        self.classes_ = np.arange(n_classes)

    def _members(self, y: Operand, rows: int) -> Tensor:
        """The labels as one-hot rows, with a column for each class."""
        if not isinstance(y, Tensor) and not np.isin(y, self.classes_).all():
            raise ConfigError(f"y must be classes from 0 to {self.n_classes - 1}: set n_classes")
        members: Tensor = call("one_hot", per_row("y", y, rows).astype(int), self.n_classes)
        return members

    def _weights(self, members: Tensor, sample_weight: Operand | None) -> Tensor | None:
        given = sample_weights(sample_weight, len(members))
        if self.class_weight is None:
            return given
        if isinstance(self.class_weight, Mapping):
            each: Any = np.array(
                [self.class_weight.get(c, 1) for c in range(self.n_classes)], float
            )
        else:
            each = balanced(members, given)
        weights: Tensor = members @ each
        return weights if given is None else weights * given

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
