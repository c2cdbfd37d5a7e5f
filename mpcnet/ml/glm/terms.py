"""What one chunk of rows adds to the gradient, to the Hessian and to the features' sizes.

Every sum is divided by 2^halvings, the power of two above the number of rows, which leaves the
optimum as it is and takes no multiplication. A row of padding is zero in every feature, the
intercept's included, and so adds nothing.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.ml.glm.scales import CURVATURE, FEATURE, GRADIENT, VARIANCE
from mpcnet.ml.glm.ties import Ties
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call
from mpcnet.online.fixed import Fixed, sum_together
from mpcnet.online.functions import exponentials, maxima
from mpcnet.online.functions.polynomials import piecewise
from mpcnet.online.functions.wide import transposed
from mpcnet.online.tensor import INT

_SQUARE = 8  # the scale of a feature's square, of which only the order of magnitude is wanted


class Chunk(NamedTuple):
    """Some rows, with the features in both orientations, so that their masks can be reused."""

    rows: Fixed  # (rows, features)
    columns: Fixed  # (features, rows)
    targets: Fixed  # (outputs, rows)
    weights: Fixed | None  # (1, rows)
    ties: tuple[Ties, Fixed] | None = None  # of survival times, and each row's part of its group


class Derivatives(NamedTuple):
    """The sums of a model with one output, at the scale `CURVATURE`."""

    gradient: Fixed  # one row
    hessian: Fixed
    beyond: Fixed  # counts, of which one is positive if the outputs are too large for the sums


def padded(x: Fixed, size: int) -> Fixed:
    spare = size - x.shape[0]
    widths = [(0, spare), *((0, 0) for _ in x.shape[1:])]
    return x.rearrange(lambda part: np.pad(part, widths)) if spare else x


def _weighted(chunk: Chunk, x: Fixed, scale: int) -> Fixed:
    return x.rescale(scale) if chunk.weights is None else x.product(chunk.weights, scale)


@dataclass(frozen=True, repr=False)
class Terms:
    """The sums over a chunk. `classes` is None for numeric targets. Two classes have one output.

    These are the terms of least squares and of logistic models. Another family is a subclass with
    its own `derivatives`.
    """

    classes: int | None = None
    intercept: bool = True
    halvings: int = 0
    class_weights: Fixed | None = None  # (1, classes)
    factors: Fixed | None = None  # by which the features are multiplied

    @property
    def fine(self) -> int:
        """The scale of a prediction. In a long table, tiny probabilities add up."""
        return min(max(self.halvings + 6, FEATURE), 26) if self.classes else FEATURE

    @property
    def weight_scale(self) -> int:
        return min(FEATURE, 60 - self.halvings - self.fine)

    @property
    def coarse(self) -> int:
        """The scale of the weighted features in a Hessian. One row may make up a whole sum."""
        if self.classes is not None and self.classes > 2:
            return min((60 - self.halvings) // 2, self.fine)
        return min(60 + 2 * (self.classes == 2) - FEATURE - self.halvings, self.fine)

    def prepare(self, size: int, x: Tensor, y: Tensor, weights: Tensor | None = None) -> Chunk:
        """The chunk of these rows. `y` has class numbers, or else a column for each output."""
        rows, targets = x.engine.together(
            partial(self._features, size, x), partial(self._targets, y, size)
        )
        each = (
            None
            if weights is None
            else padded(weights.fixed, size)[None].rescale(self.weight_scale)
        )
        if self.class_weights is not None:
            each = self.class_weights.product(targets, None, MATMUL, bound=self.class_weights.bound)
        targets = targets[1:] if self.classes == 2 else targets
        return Chunk(rows, transposed(rows), targets.rescale(FEATURE), each)

    def _features(self, size: int, x: Tensor) -> Fixed:
        rows = x.fixed.reshape((len(x), -1))
        if self.intercept:
            ones = Fixed.public(x.engine, np.ones((len(x), 1)), rows.scale)
            rows = rows.linear(lambda *parts: np.concatenate(parts, 1), ones)
        rows = padded(rows, size)
        return (
            rows.rescale(FEATURE) if self.factors is None else rows.product(self.factors, FEATURE)
        )

    def _targets(self, y: Tensor, size: int) -> Fixed:
        targets = padded(y.fixed, size)
        if y.ndim == 1 and self.classes == 2:
            targets = (-targets).plus(1).assume(1).stack(targets)
        elif y.ndim == 1:
            targets = transposed(call("one_hot", Tensor(targets, INT), self.classes).fixed)
        else:
            targets = transposed(targets)
        return targets.times(np.arange(size) < len(y))

    def counts(self, size: int, y: Tensor) -> list[Fixed]:
        """The number of rows of each class."""
        return [self._targets(y, size).sum((1,))]

    def squares(self, chunk: Chunk) -> list[Fixed]:
        """Each feature's weighted square, roughly."""
        squares = chunk.rows.wide_product(chunk.rows, _SQUARE).shifted(-self.halvings)
        if chunk.weights is None:
            return [squares.sum((0,)).rescale(_SQUARE + 8)]
        return [chunk.weights.wide_product(squares, _SQUARE + 8, MATMUL)[0]]

    def gram(self, chunk: Chunk) -> list[Fixed]:
        """The weighted products of all pairs of features."""
        scale = min(FEATURE, 60 - FEATURE - self.halvings)
        return [self._mean(_weighted(chunk, chunk.columns, scale), chunk.rows, CURVATURE)]

    def gradient(self, chunk: Chunk, coefficients: Fixed) -> list[Fixed]:
        return [self._gradient(chunk, self._predicted(chunk, coefficients))]

    def gradient_and_hessian(self, chunk: Chunk, coefficients: Fixed) -> list[Fixed]:
        """The two sums. A multiclass Hessian then needs `arranged`.

        For numeric targets they have no bound, and are followed by `Derivatives.beyond`.
        """
        if self.classes is None:
            return list(self.derivatives(chunk, self.outputs(chunk, coefficients)))
        chances = self._predicted(chunk, coefficients)
        curvature = self._of_two_classes if self.classes == 2 else self._of_pairs
        return chances.engine.together(
            partial(self._gradient, chunk, chances), partial(curvature, chunk, chances)
        )

    def first(self, chunk: Chunk, coefficients: Fixed) -> list[Fixed]:
        """What stands for `gradient_and_hessian` in the first iteration."""
        return self.gradient_and_hessian(chunk, coefficients)

    def outputs(self, chunk: Chunk, coefficients: Fixed) -> Fixed:
        return coefficients.product(chunk.columns, FEATURE, MATMUL)

    def derivatives(self, chunk: Chunk, outputs: Fixed, definite: bool = True) -> Derivatives:
        """The sums at these outputs, in which even a row with a tiny variance is right.

        A family may add a margin that keeps a `definite` Hessian so in spite of rounding.
        """
        engine = outputs.engine
        if self.classes is None:
            ones = Fixed.public(engine, np.ones(outputs.shape, int), 0)
            return self._sums(chunk, outputs - chunk.targets, ones)
        negative = outputs.negative()
        odds = exponentials.power(-outputs.negate_where(negative), 0, VARIANCE)
        likelier = exponentials.shares(Fixed.public(engine, [[1]], 30), odds.plus(1), 30)
        rarer = odds.wide_product(likelier, VARIANCE).assume(1 << VARIANCE)
        variances, flipped = engine.together(
            partial(rarer.wide_product, likelier, VARIANCE),
            partial(rarer.times(2).plus(-1).select, negative),
        )
        return self._sums(chunk, (flipped - rarer - chunk.targets).plus(1), variances)

    def _sums(self, chunk: Chunk, errors: Fixed, variances: Fixed) -> Derivatives:
        engine, both = errors.engine, errors.stack(variances)[:, 0]
        if chunk.weights is not None:
            both = both.wide_product(chunk.weights, VARIANCE)
        weighted = chunk.columns.wide_product(both[1:], min(both.scale + FEATURE, VARIANCE))
        left = both[:1].linear(lambda *parts: np.concatenate(parts), weighted)
        sums = left.shifted(-self.halvings).wide_product(chunk.rows, CURVATURE, MATMUL)
        return Derivatives(sums[:1], sums[1:], Fixed.public(engine, [0], 0))

    def _mean(self, left: Fixed, right: Fixed, scale: int) -> Fixed:
        return left.shifted(-self.halvings).product(right, scale, MATMUL)

    def _predicted(self, chunk: Chunk, coefficients: Fixed) -> Fixed:
        outputs, finer = self.outputs(chunk, coefficients), self.fine - FEATURE
        if self.classes is None:
            return outputs
        if self.classes == 2:
            return piecewise(outputs, "sigmoid_with_tails", finer)
        terms = exponentials.weights(outputs - maxima.largest(outputs), self.classes << finer)
        return exponentials.shares(terms, terms.sum((0,), True), self.fine)

    def _gradient(self, chunk: Chunk, predicted: Fixed) -> Fixed:
        """The gradient's sum.

        Errors are split in two if it could overflow, as numeric ones may be large.
        """
        errors = _weighted(chunk, predicted - chunk.targets, self.fine)
        excess = FEATURE + self.fine + self.halvings - (60 if self.classes else 54)
        parts = errors.split(excess) if excess > 0 else [errors]
        sums = (partial(self._mean, part, chunk.rows, GRADIENT) for part in parts)
        return sum_together(errors.engine, sums)

    def _of_two_classes(self, chunk: Chunk, chances: Fixed) -> Fixed:
        variances = chances.product((-chances).plus(1), self.fine)
        weighted = chunk.columns.product(_weighted(chunk, variances, self.coarse), self.coarse)
        return self._mean(weighted, chunk.rows, CURVATURE)

    def _of_pairs(self, chunk: Chunk, chances: Fixed) -> Fixed:
        """For classes k and l, the block with the sum of weight · p_k · p_l · x · xᵀ."""

        def spread(x: Fixed) -> Fixed:
            each = x[:, None].product(chunk.columns[None], self.coarse)
            return each.reshape((-1, each.shape[-1]))

        if chunk.weights is None:
            left = right = spread(chances)
        else:
            scale = min(self.fine, 60 - FEATURE - self.halvings)
            left, right = chances.engine.together(
                lambda: spread(_weighted(chunk, chances, scale)), partial(spread, chances)
            )
        return self._mean(left, transposed(right), CURVATURE)


def arranged(pairs: Fixed, classes: int) -> Fixed:
    """The Hessian of several classes, from the blocks of their pairs.

    A block on the diagonal is the sum of the others in its row, since p_k (1 - p_k) is the sum of
    p_k p_l over the other classes. That avoids the difference of two numbers near 1.
    """
    size, own = pairs.shape[0], np.arange(classes)

    def arrange(part: Any) -> Any:
        blocks = np.negative(part.reshape(classes, -1, classes, size // classes).swapaxes(1, 2))
        blocks[own, own] -= blocks.sum(1)
        return blocks.swapaxes(1, 2).reshape(size, size)

    return pairs.linear(arrange, growth=classes - 1)
