"""Rows in the order of their scores, and the metrics that depend only on that order."""

from typing import Any, NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.online import Tensor
from mpcnet.online.fixed import CAPACITY, Fixed
from mpcnet.online.functions import exact, order
from mpcnet.online.tensor import INT


def _lowered(x: Any, rows: int) -> Any:
    """x shifted down by `rows` rows, with zeros above."""
    return np.concatenate([np.zeros((rows, *x.shape[1:]), int), x[:-rows]])


def _integers(x: Any, bound: int) -> Any:
    return Tensor(x.fixed.assume(bound), INT)


class Ranking:
    """Each column's rows from the highest score down. Among tied rows the positive ones are first.

    Its results are fractions, as a numerator and a denominator for each column.
    """

    def __init__(self, scores: Tensor, labels: Tensor) -> None:
        self._rows = rows = len(scores)
        keys = -(exact.units(scores.fixed).within(CAPACITY >> 3).times(2) + labels.fixed)
        keys = order.ascending(keys.plus(1))
        values = exact.floor(keys.shifted(-1))
        self._negative = _integers(Tensor(keys - values.times(2), INT), 1)
        tied = Tensor(values[1:], INT) - Tensor(values[:-1], INT) < 1
        nothing = np.zeros((1, scores.shape[1]), int)
        self._last = _integers(1 - np.concatenate([tied, nothing]), 1)  # of the rows of one score
        # Doubling counts, for each row, the positive rows up to it that are tied with it.
        run: Any = np.concatenate([nothing, tied])
        level: Any = 1 - self._negative
        for reach in (1 << bit for bit in range((rows - 1).bit_length())):
            more, run = run * _lowered(np.stack([level, run], 1), reach).swapaxes(0, 1)
            level, run = _integers(level + more, rows), _integers(run, 1)
        self._tied, self._found = level, _integers((1 - self._negative).cumsum(0), rows)
        self.positives = self._found[-1]

    def _pairs(self) -> Any:
        """Of a positive and a negative row."""
        return _integers(self.positives * (self._rows - self.positives), self._rows**2 // 4 + 1)

    def auc(self) -> tuple[Tensor, Tensor]:
        return np.vecdot(self._negative.T, (2 * self._found - self._tied).T), 2 * self._pairs()

    def ks(self) -> tuple[Tensor, Tensor]:
        above = np.arange(1, self._rows + 1)[:, None]
        lead = abs(self._found * self._rows - self.positives * above) * self._last
        return _integers(lead.max(0), self._rows**2), self._pairs()

    def average_precision(self) -> tuple[Tensor, Tensor]:
        """Each score's positive rows count with the precision of all rows down to that score."""
        precision, terms = self._found.engine.precision, (self._tied * self._last * self._found).T
        weights = 1 / np.arange(1, self._rows + 1)[:, None]
        total = terms.fixed.times(weights, precision, MATMUL)[:, 0]
        whole = self.positives * (1 << precision)
        return np.minimum(Tensor(exact.units(total), INT), whole), whole


class Bins(NamedTuple):
    """Equally large groups of rows, from the highest score down. Only their `sizes` are public."""

    sizes: np.ndarray
    positives: Tensor
    edges: Tensor  # the lowest probability in each group but the last
    means: Tensor  # of the probabilities


def bins(logits: Tensor, labels: Tensor, count: int, rows: np.ndarray) -> Bins:
    """Tied rows are taken in the order `rows`, which must not depend on their labels."""
    keys, labels_sorted = order.sort_by(-logits.fixed[rows], labels.fixed[rows])
    ends = np.arange(1, count + 1) * len(rows) // count
    sizes, chances = np.diff(ends, prepend=0), Tensor(-keys).sigmoid()

    def sums(x: Fixed) -> Fixed:
        return x.linear(lambda part: np.add.reduceat(part, ends - sizes), growth=int(sizes.max()))

    means = Tensor(sums(chances.fixed).times(1 / sizes))
    return Bins(sizes, Tensor(sums(labels_sorted), INT), chances[ends[:-1] - 1], means)
