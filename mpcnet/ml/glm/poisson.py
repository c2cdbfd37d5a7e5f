"""The derivatives of a Poisson model's likelihood, for counts that are divided by their mean."""

import math
from dataclasses import dataclass, field
from functools import partial

from mpcnet.ml.glm.scales import FEATURE, VARIANCE
from mpcnet.ml.glm.terms import Chunk, Derivatives, Terms
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exponentials, powers

_COUNT = 26  # the scale of a count over the mean
_ZERO = 4  # a standardized count that is within so many last places of a count of 0 is one


def relative(standardized: Fixed, center: Fixed, inverse: Fixed) -> Fixed:
    """Counts over their mean. `center` is the mean over the spread, and `inverse` 1 over that."""
    counts = standardized + center
    least = math.ldexp(_ZERO, -min(standardized.engine.precision, FEATURE))
    below, ratios = counts.engine.together(
        partial(counts.below, [least]), partial(counts.wide_product, inverse, _COUNT)
    )
    kept: Fixed = ratios.select(counts.engine.protocol.invert(below))
    return kept


@dataclass(frozen=True, repr=False)
class PoissonTerms(Terms):
    """The targets are standardized counts, and `mean` has the last arguments of `relative`."""

    mean: tuple[Fixed, Fixed] = field(kw_only=True)

    def prepare(self, size: int, x: Tensor, y: Tensor, weights: Tensor | None = None) -> Chunk:
        chunk = super().prepare(size, x, y, weights)
        targets = relative(chunk.targets, *self.mean)
        return chunk._replace(targets=targets.within(1 << _COUNT + self.halvings + 4))

    def first(self, chunk: Chunk, coefficients: Fixed) -> list[Fixed]:
        """The sums of a weighted regression on the counts' logarithms, as IRLS starts with it."""
        means = chunk.targets.plus(1).shifted(-1)
        logs = means.wide_product(powers.log(means, FEATURE), VARIANCE)
        return list(self._sums(chunk, means - chunk.targets - logs, means))

    def derivatives(self, chunk: Chunk, outputs: Fixed, definite: bool = True) -> Derivatives:
        """No count's mean is near the cap at the optimum, as all of them add up to the rows."""
        cap = min(math.ceil(self.halvings * powers.LN2) + 2, 18)
        over = outputs.engine.protocol.invert(outputs.below([cap]))
        excess, beyond = outputs.engine.together(
            partial(outputs.plus(-cap).select, over), partial(Fixed.from_bits, outputs.engine, over)
        )
        means = exponentials.power(outputs - excess, cap, VARIANCE)
        sums = self._sums(chunk, means - chunk.targets, means)
        return sums._replace(beyond=beyond.sum().reshape((1,)))
