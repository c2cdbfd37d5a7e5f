"""Metrics of a model's quality, computed in secret.

`outputs` are one score for each row, of which a positive one means class 1; or a score for each
class, of which the first largest wins. `targets` are class indices. A result is a secret number. A
quotient of counts is rounded exactly, so that its last bits tell nothing of the counts. Where there
is nothing to count it is undefined: NaN once it is revealed, and 0 in any further computation.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpcnet.errors import ConfigError, ShapeError
from mpcnet.ml import functional as F
from mpcnet.ml.layers.module import secret
from mpcnet.ml.ranking import Ranking
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call, operation
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exact, powers
from mpcnet.online.graph import no_grad
from mpcnet.online.ops.operands import Operand
from mpcnet.online.tensor import BOOL, INT

__all__ = [
    "accuracy",
    "auc",
    "average_precision",
    "brier",
    "compute",
    "ks",
    "mae",
    "precision",
    "r2",
    "recall",
    "rmse",
    "top_k_accuracy",
]

_OF_ORDER = ("auc", "ks", "average_precision")
NAMES = {
    "binary": ("accuracy", "precision", "recall", *_OF_ORDER, "brier", "loss"),
    "multiclass": (
        "accuracy",
        "top_k_accuracy",
        "precision",
        "recall",
        *_OF_ORDER,
        "brier",
        "loss",
    ),
    "regression": ("rmse", "mae", "r2", "loss"),
}

_WINDOW = 64  # units by which an approximate quotient may be off
_WORST = 1000  # times the targets' spread, from which errors count alike in `r2`
_AT_ONCE = 1 << 15  # rows whose losses are computed together, which bounds the memory


class _Partial(Tensor):
    """A score of at most 1, which is undefined, and 0, where `count` is 0."""

    __slots__ = ("count",)

    def __init__(self, score: Tensor, count: Tensor) -> None:
        super().__init__(score.fixed)
        self.count = count

    def reveal(self, to: int | Sequence[int] | None = None, *, name: str | None = None) -> Any:
        marked: Tensor = self + 2 * (self.count < 1)
        values = marked.reveal(to, name=name)
        return None if values is None else np.where(values > 1.5, np.nan, values)


def stacked(scores: Sequence[Tensor]) -> Tensor:
    """Scores of one metric along a new first axis. Those that are undefined stay so."""
    together: Tensor = call(np.stack, scores)
    counts = [x.count for x in scores if isinstance(x, _Partial)]
    return _Partial(together, call(np.stack, counts)) if counts else together


def _ratio(part: Tensor, whole: Operand) -> Tensor:
    """part / whole for integers with 0 ≤ part ≤ whole, rounded to the nearest unit."""
    engine, scale = part.engine, part.engine.precision
    size = secret(whole).clip(1).fixed
    rough = powers.divide(part.fixed, size)
    terms = [(part.fixed, 2 << scale), (size, 1), (exact.units(rough).product(size), -2)]
    rest = exact.combination(terms, 0, 2 * _WINDOW * size.bound)
    steps = np.arange(-_WINDOW, _WINDOW).reshape(-1, *(1 for _ in part.shape))
    short = Fixed.from_bits(engine, (rest - size.times(2 * steps + 2)).negative())[0].sum((0,))
    found = exact.combination([(rough, 1), ((-short).plus(_WINDOW), 1)], scale, 1 << scale)
    return Tensor(found)


def share(part: Tensor, whole: Tensor) -> Tensor:
    """part / whole for two counts. It is undefined if `whole` is 0."""
    return _Partial(_ratio(part, whole), whole)


def _macro(ratios: Tensor, present: Tensor) -> Tensor:
    """The mean over the classes that are present. The others' ratios are 0."""
    total, count = Tensor(exact.units(ratios.sum().fixed), INT), present.sum()
    return _Partial(_ratio(total, count * (1 << ratios.engine.precision)), count)


def _prepared(outputs: Tensor, targets: Operand) -> tuple[Any, Any]:
    """Scores and booleans with one axis each, or a table of scores and integers."""
    x, y = outputs.detach(), secret(targets).detach()
    x, y = (z[:, 0] if z.shape[1:] == (1,) else z for z in (x, y))
    if x.ndim not in (1, 2) or y.shape != x.shape[:1] or not x.size:
        raise ShapeError(
            "a metric needs outputs of shape (rows,) or (rows, classes) and a target for each row, "
            f"not shapes {outputs.shape} and {np.shape(targets)}"
        )
    dtype = BOOL if x.ndim == 1 else INT
    return x, y if y.dtype == dtype else y.astype(dtype)


def _hot(classes: Tensor, count: int) -> Any:
    return call("one_hot", classes, count)


@operation("accuracy")
def accuracy(outputs: Tensor, targets: Operand) -> Tensor:
    """The share of rows whose class is predicted."""
    x, y = _prepared(outputs, targets)
    right = ~((x > 0) ^ y) if x.ndim == 1 else x.argmax(1) == y
    return _ratio(right.sum(), len(x))


@operation("top_k_accuracy")
def top_k_accuracy(outputs: Tensor, targets: Operand, k: int = 5) -> Tensor:
    """The share of rows whose class is among the k best. Of tied classes, the first is better."""
    x, y = _prepared(outputs, targets)
    if x.ndim != 2:
        raise ShapeError("top_k_accuracy needs a score for each class")
    if not isinstance(k, int | np.integer) or k < 1:
        raise ConfigError("top_k must be a whole number, at least 1")
    hot, scores = _hot(y, x.shape[1]), exact.units(x.fixed)
    own = Tensor(scores.product(hot.fixed), INT).sum(1, keepdims=True).fixed.assume(scores.bound)
    earlier = (1 - hot.cumsum(1)).fixed.assume(1)  # without a valid class, all are earlier
    better = Fixed.from_bits(x.engine, (own - scores - earlier).negative())[0]
    rank = Tensor(better, INT).sum(1) + (1 - hot.sum(1)) * k
    return _ratio((rank < k).sum(), len(x))


def _of_hits(outputs: Tensor, targets: Operand, among_predicted: bool) -> Tensor:
    x, y = _prepared(outputs, targets)
    if x.ndim == 1:
        said = x > 0
        among = (said if among_predicted else y).sum()
        return _Partial(_ratio((said & y).sum(), among), among)
    count = x.shape[1]
    said, truth = x.engine.together(lambda: _hot(x.argmax(1), count), lambda: _hot(y, count))
    ratios, present = x.engine.together(
        lambda: _ratio(np.vecdot(said.T, truth.T), (said if among_predicted else truth).sum(0)),
        lambda: (said + truth).sum(0) > 0,
    )
    return _macro(ratios, present)


@operation("precision")
def precision(outputs: Tensor, targets: Operand) -> Tensor:
    """The precision of class 1, or its mean over the classes that occur or are predicted."""
    return _of_hits(outputs, targets, True)


@operation("recall")
def recall(outputs: Tensor, targets: Operand) -> Tensor:
    """The recall of class 1, or its mean over the classes that occur or are predicted."""
    return _of_hits(outputs, targets, False)


def _ranked(ranking: Ranking, name: str, binary: bool) -> Tensor:
    part, whole = getattr(ranking, name)()
    ratios = _ratio(part, whole)
    return _Partial(ratios[0], whole[0]) if binary else _macro(ratios, whole > 0)


def _ranking(x: Tensor, y: Tensor) -> Ranking:
    return Ranking(x[:, None], y[:, None]) if x.ndim == 1 else Ranking(x, _hot(y, x.shape[1]))


def _of_order(name: str, outputs: Tensor, targets: Operand) -> Tensor:
    x, y = _prepared(outputs, targets)
    return _ranked(_ranking(x, y), name, x.ndim == 1)


@operation("auc")
def auc(outputs: Tensor, targets: Operand) -> Tensor:
    """The area under the ROC curve, where a tie counts half. It sorts the scores.

    For several classes, it is the mean of each against the rest, over the classes that occur. Rows
    are ranked by the scores as given, so give probabilities or their logarithms.
    """
    return _of_order("auc", outputs, targets)


@operation("ks")
def ks(outputs: Tensor, targets: Operand) -> Tensor:
    """The largest gap between the true and the false positive rate. It ranks as `auc` does."""
    return _of_order("ks", outputs, targets)


@operation("average_precision")
def average_precision(outputs: Tensor, targets: Operand) -> Tensor:
    """The mean over the positive rows of the precision at their score. It ranks as `auc` does."""
    return _of_order("average_precision", outputs, targets)


@operation("brier")
def brier(outputs: Tensor, targets: Operand) -> Tensor:
    """The mean squared error of the probabilities that logits give, summed over several classes."""
    x, y = _prepared(outputs, targets)
    errors = x.sigmoid() - y if x.ndim == 1 else x.softmax(1) - _hot(y, x.shape[1])
    score: Tensor = errors.square().sum() / len(x)
    return score


def _paired(outputs: Tensor, targets: Operand) -> tuple[Tensor, Tensor]:
    x, y = (z[:, 0] if z.shape[1:] == (1,) else z for z in (outputs, secret(targets)))
    if x.shape != y.shape or not x.shape or not x.size:
        raise ShapeError(f"outputs of shape {outputs.shape} need targets of that shape, and a row")
    return x.detach(), y.detach()


@operation("rmse")
def rmse(outputs: Tensor, targets: Operand) -> Tensor:
    """The root of the mean squared error, for errors of any size."""
    x, y = _paired(outputs, targets)
    return (x.astype(float) - y).norm() * (1 / math.sqrt(x.size))


@operation("mae")
def mae(outputs: Tensor, targets: Operand) -> Tensor:
    """The mean absolute error."""
    x, y = _paired(outputs, targets)
    score: Tensor = abs(x.astype(float) - y).mean()
    return score


@operation("r2")
def r2(outputs: Tensor, targets: Operand) -> Tensor:
    """The part of the targets' variance that is explained, down to -10⁶. It needs a variance."""
    x, y = (z.astype(float) for z in _paired(outputs, targets))
    left, total = call(np.stack, [x - y, y - y.mean(0)]).reshape(2, -1).norm(2, 1)
    varies = total > math.ldexp(4 * math.isqrt(x.size) + 4, -x.engine.precision)
    ratio = (left / np.maximum(total, left / _WORST)).clip(None, _WORST)
    return _Partial((1 - ratio.square()) * varies, varies.astype(INT))


def mean_loss(loss: Callable[..., Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
    """A loss that is a mean over rows, of any number of rows."""
    rows = len(outputs)
    total: Any = 0.0
    for start in range(0, rows, _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        total += loss(outputs[part], targets[part]) * (min(rows - start, _AT_ONCE) / rows)
    return secret(total)


def check(names: Iterable[str], kind: str) -> list[str]:
    """The names, if they are metrics of this kind of outputs."""
    if kind not in NAMES:
        raise ConfigError(f"kind must be one of {', '.join(NAMES)}")
    wanted = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in wanted:
        if name not in NAMES[kind]:
            raise ConfigError(
                f"{kind} outputs have no metric {name!r}, only {', '.join(NAMES[kind])}"
            )
    return wanted


def compute(
    names: Iterable[str], outputs: Tensor, targets: Operand, kind: str, top_k: int = 5
) -> dict[str, Tensor]:
    """Several metrics in shared rounds. `kind` is binary or multiclass for logits, or regression.

    `loss` is the mean cross-entropy, or the mean squared error.
    """
    wanted = check(names, kind)
    x, y = (_paired if kind == "regression" else _prepared)(outputs, targets)
    if kind != "regression" and (x.ndim == 1) != (kind == "binary"):
        raise ShapeError(f"outputs of shape {outputs.shape} are not {kind} logits")
    losses: dict[str, Callable[..., Tensor]] = {
        "binary": F.binary_cross_entropy_with_logits,
        "multiclass": F.cross_entropy,
        "regression": F.mse_loss,
    }
    functions: dict[str, Callable[..., Tensor]] = {
        "accuracy": accuracy,
        "top_k_accuracy": partial(top_k_accuracy, k=top_k),
        "precision": precision,
        "recall": recall,
        "brier": brier,
        "rmse": rmse,
        "mae": mae,
        "r2": r2,
        "loss": partial(mean_loss, losses[kind]),
    }
    ranked = [name for name in wanted if name in _OF_ORDER]

    def single(name: str) -> dict[str, Tensor]:
        return {name: functions[name](x, y)}

    def from_one_sort() -> dict[str, Tensor]:
        ranking = _ranking(x if kind == "binary" else x.log_softmax(1), y)
        scores = (partial(_ranked, ranking, name, kind == "binary") for name in ranked)
        return dict(zip(ranked, x.engine.together(*scores), strict=True))

    tasks: list[Callable[[], dict[str, Tensor]]] = [from_one_sort] if ranked else []
    tasks += [partial(single, name) for name in wanted if name in functions]
    with no_grad():
        found = {name: score for part in x.engine.together(*tasks) for name, score in part.items()}
    return {name: found[name] for name in wanted}
