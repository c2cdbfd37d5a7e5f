"""Gradient boosting with XGBoost's losses: logistic, softmax and squared error."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.ml.resuming import Checkpoints, State, require
from mpcnet.ml.scaling import REACH
from mpcnet.ml.trees.forest import NO_SPLIT, Forest
from mpcnet.ml.trees.growing import Grower, Trees
from mpcnet.ml.trees.settings import Settings, weight_of
from mpcnet.ml.trees.table import Table
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers
from mpcnet.online.graph import no_grad
from mpcnet.online.loops import outline
from mpcnet.online.tensor import INT

_LEAF = 4096  # a size that a leaf may have, however many trees there are


class Booster:
    """Fits trees to `targets`: one-hot classes, or one standardized number, in a row for each row.

    `weights` have a mean of 1. With a `count`, the rows from there on only pad the shapes.
    """

    def __init__(
        self,
        table: Table,
        settings: Settings,
        targets: Tensor,
        weights: Tensor | None = None,
        count: int | None = None,
    ) -> None:
        self.engine, self._settings = table.engine, settings
        self._classes = targets.shape[1] if targets.shape[1] > 1 else None
        self._targets = targets.fixed.rearrange(np.transpose)
        self._weights = None if weights is None else weights.fixed
        self._count = count or table.rows
        self._real = np.arange(table.rows) < self._count
        self._rounds: list[Trees] = []
        self._largest_leaf = max(
            self.engine.bound // settings.n_estimators, _LEAF << self.engine.precision
        )
        # Each step lowers the weighted squared error, which bounds the mean size of a residual.
        spread = 2 * REACH if self._classes is None and weights is not None else 2
        reach = spread * table.rows, weight_of(2 * table.rows, self._classes)
        self._grower = Grower(table, settings, reach)

    def fit(
        self,
        checkpoints: Checkpoints | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        count, rows = self._settings.n_estimators, self._targets.shape[1]
        with no_grad():
            self._prior = self._best_constant()
            spread = self._prior.rearrange(lambda part: np.repeat(part[:, None], rows, 1))
            bound = self.engine.bound + count * self._largest_leaf
            self._scores = spread.like(spread.share, spread.scale, bound)
            if checkpoints:
                checkpoints.resume(self._load)
            loop = self.engine.loop()
            while len(self._rounds) < count:
                if checkpoints:
                    checkpoints.reach(len(self._rounds), self._state)
                trees, self._scores = loop.turn(lambda: outline(self._scores), self._step)
                self._rounds.append(trees)
                if progress:
                    progress(len(self._rounds), count)

    def _state(self) -> State:
        return {"prior": self._prior, "scores": self._scores, "trees": list(self._rounds)}

    def _load(self, state: State) -> None:
        rounds, nodes = [Trees(*each) for each in state["trees"]], 2**self._settings.max_depth - 1
        outputs = self._prior.shape[0]
        shapes = [*[(nodes, outputs)] * 3, (nodes + 1, outputs), (2, nodes + 1, outputs)]
        require(0 < len(rounds) < self._settings.n_estimators)
        require(*([x.shape for x in trees] == shapes for trees in rounds))
        require(state["scores"].shape == self._scores.shape, state["prior"].shape == (outputs,))
        self._prior, self._scores, self._rounds = state["prior"], state["scores"], rounds

    def _best_constant(self) -> Fixed:
        """The weighted mean, or the logarithm of each class's share, or the log-odds."""
        engine, targets = self.engine, self._targets.times(self._real)
        if self._weights is None:
            totals = targets.sum((1,)).rescale(engine.precision)
        else:
            totals = targets.wide_product(self._weights[:, None], engine.precision, MATMUL)[:, 0]
        if self._classes is None:
            return totals.times(1 / self._count).within(engine.bound)
        logs = powers.log(totals, engine.precision)
        return (
            logs[1:] - logs[:1]
            if self._classes == 2
            else logs - logs.sum().times(1 / logs.shape[0])
        )

    def _gradients(self, scores: Fixed) -> Fixed:
        """g above h, for each output and row."""
        engine, precision = self.engine, self.engine.precision
        if self._classes is None:
            ones = Fixed.public(engine, np.ones(scores.shape, np.int64), precision)
            both = (scores - self._targets).stack(ones)
        else:
            binary, logits = self._classes == 2, Tensor(scores)
            chances = (logits.sigmoid() if binary else logits.softmax(0)).fixed
            curvature = chances.product((-chances).plus(1), precision).times(1 if binary else 2)
            both = (chances - self._targets[int(binary) :]).stack(curvature)
        both = both.times(self._real)
        return both if self._weights is None else both.wide_product(self._weights, precision)

    def _step(self) -> tuple[Trees, Fixed]:
        """One tree for each output, and the scores with them. Their bound holds for all trees."""
        scores = self._scores.rearrange(np.asarray)  # a dry run may give a step's result again
        trees, reached = self._grower.grow(self._gradients(scores), self._largest_leaf)
        return trees, (scores + reached).assume(scores.bound)

    def _stacked(self) -> Trees:
        """All rounds' trees, with a first axis for the rounds."""
        return Trees(*(first.stack(*rest) for first, *rest in zip(*self._rounds, strict=True)))

    def load_into(self, forest: Forest) -> None:
        """The forest has the first round's tree of each output, then the second's, and so on.

        The first trees' leaves include the constant that boosting started from.
        """
        *tests, leaf, _ = self._stacked()
        rounds, leaves, outputs = leaf.shape
        leaf += self._prior.times((np.arange(rounds) == 0)[:, None, None])
        own = leaf.rearrange(lambda part: part.swapaxes(1, 2)[..., None])
        spread = own.times(np.eye(outputs, dtype=np.int64)[:, None])
        state = {"leaf": Tensor(spread.reshape((rounds * outputs, leaves, outputs)))}
        for name, x in zip(Trees._fields, tests, strict=False):
            by_tree = x.rearrange(lambda part: part.swapaxes(1, 2).reshape(-1, leaves - 1))
            state[name] = Tensor(by_tree, INT)
        forest.load_state_dict(state)

    def importances(self) -> Callable[[], Fixed]:
        """A function that computes `importances`, and that does not keep the table in memory."""
        width = len(self._grower.table.cuts.counts)
        return partial(importances, self._stacked(), width, self._settings.reg_lambda)


def importances(trees: Trees, width: int, reg_lambda: float) -> Fixed:
    """Each feature's share of the gain of all splits. If nothing was split, all are 0."""
    precision = trees.sums.engine.precision
    levels = [trees.sums.rearrange(lambda part: part.transpose(1, 2, 0, 3))]
    while levels[0].shape[1] > 1:
        levels.insert(0, (levels[0][:, ::2] + levels[0][:, 1::2]).assume(levels[0].bound))
    sums = levels[0].linear(lambda *each: np.concatenate(each, 1), *levels[1:])
    step = powers.divide(sums[0], sums[1].plus(reg_lambda), precision + 10)
    scores = sums[0].wide_product(step, precision)
    gains = (scores[1::2] + scores[2::2] - scores[: trees.feature.shape[1]]).relu()
    features = trees.feature.rearrange(lambda part: part.swapaxes(0, 1).reshape(-1))
    hot = call("one_hot", Tensor(features.plus(-NO_SPLIT), INT), width + 1).fixed[:, 1:]
    totals = gains.reshape((1, features.shape[0])).product(hot, None, MATMUL)[0]
    return powers.divide(totals, totals.sum(keepdims=True), precision, 1)
