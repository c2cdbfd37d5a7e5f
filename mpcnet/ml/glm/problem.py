"""A model to fit, and the solver's settings that follow from its public sizes."""

import math
from dataclasses import dataclass
from typing import Literal

from mpcnet.ml.glm.lasso import STAGES

MAX_COEFFICIENTS = 512  # of a model that cannot do without its Hessian

_MOST_DENSE = 512  # features × outputs, up to which a logistic model has a Hessian
_MOST_WHITENED = 1024  # features, up to which they are decorrelated

_WORDS_AT_ONCE = 1 << 23  # in the arrays of one chunk of rows
_WORDS_OF_AN_OUTPUT = 128  # that a sigmoid or a softmax takes, for each row and output
_WEAKEST = 1 << 14  # a larger C takes no more iterations than this one


@dataclass(frozen=True)
class Problem:
    """The objective is C times the sum of the rows' losses, plus half the squared coefficients.

    A loss is the cross-entropy over the `classes`, or without those half the squared error of each
    of the `targets`, unless a `family` has its own. The intercept is free. `rows` may be more than
    the tables have.
    """

    rows: int
    features: int
    classes: int | None
    intercept: bool = True
    targets: int = 1
    C: float = math.inf
    standardized: bool = True  # whether each feature's weighted mean square is at most 1
    family: Literal["poisson", "cox"] | None = None
    lasso: bool = False  # whether the solver gets the strengths of an L1 penalty

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the coefficients: a row for each output, which ends in the intercept."""
        outputs = self.targets if self.classes is None else 1 if self.classes == 2 else self.classes
        return outputs, self.features + self.intercept

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def halvings(self) -> int:
        """Sums over the rows are divided by 2 to this power."""
        return (self.rows - 1).bit_length()

    @property
    def penalty(self) -> float:
        return math.ldexp(1 / self.C, -self.halvings)

    @property
    def flattest(self) -> float:
        """No eigenvalue of the Hessian that matters is below this part of its trace."""
        return min(self.penalty, math.ldexp(1, -self.halvings)) / self.size

    @property
    def dense(self) -> bool:
        """Whether each iteration computes the Hessian."""
        logistic = self.classes is not None and self.size <= _MOST_DENSE
        return logistic or self.lasso or self.family is not None

    @property
    def least_squares(self) -> bool:
        return self.classes is None and self.family is None

    @property
    def whitened(self) -> bool:
        """Whether L-BFGS runs on decorrelated features."""
        return not self.dense and self.shape[1] <= _MOST_WHITENED

    @property
    def tolerance(self) -> float:
        """The Newton decrement that counts as converged.

        Its first term is 1/32 of a standard error, and its second is above the rounding errors.
        Least squares on many correlated features is held to less, as its errors may all but vanish.
        """
        bits = 18 if self.least_squares and not (self.dense or self.whitened) else 10
        return max(math.ldexp(1, -bits - self.halvings), math.ldexp(self.size, -35))

    @property
    def negligible(self) -> float:
        """The decrement from which no further step is taken.

        Whitened least squares is then left with directions in which features differ by rounding.
        """
        return self.tolerance if self.classes is None and self.whitened else self.tolerance / 64

    @property
    def iterations(self) -> int:
        """Enough iterations for hard data, since stopping early would leak information.

        Where classes are separable, Newton's method lowers the loss by a factor of e at each step.
        """
        felt = min(self.C, _WEAKEST) if self.standardized else _WEAKEST  # large features feel none
        weakness = int(self.rows * felt).bit_length()
        if self.lasso:
            return STAGES + 2 + weakness + 4 * (self.family == "poisson")
        if self.dense:
            return 6 + max(7 * weakness // 10, 4) + 4 * (self.family == "poisson")
        if self.classes is None and self.whitened:
            return 16  # two would do, but for features that all but follow from others
        return 20 + (8 << min(weakness // 4, 5)) + math.isqrt(self.size * max(weakness, 8) // 2)

    @property
    def rows_at_once(self) -> int:
        if self.family == "cox":
            return self.rows
        outputs, width = self.shape
        words = 4 * width + _WORDS_OF_AN_OUTPUT * outputs + 4 * self.size * self.dense
        return max(_WORDS_AT_ONCE // words, 1)
