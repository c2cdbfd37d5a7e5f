"""The derivatives of a Poisson model's likelihood, for counts that are divided by their mean."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from mpcnet.ml.glm.scales import FEATURE, VARIANCE
from mpcnet.ml.glm.terms import Chunk, Derivatives, Terms
from mpcnet.ml.scaling import Scaling, look_up
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exponentials, powers

_COUNT = 26  # the scale of a count over the mean
_CAP = 12  # no row is expected at over e to this power times the mean count


class Counts(NamedTuple):
    """What takes standardized counts to counts over their mean."""

    center: Fixed  # the mean over the spread
    inverse: Fixed  # of `center`
    least: Fixed  # less than this is the rounding of a 0, in units of the spread

    @classmethod
    def of(cls, label: Scaling) -> "Counts":
        """`least` is a few last places, but under half a count."""
        engine = label.center.engine
        top = 2 - min(engine.precision, FEATURE)
        table = (lambda e: math.ldexp(1, min(e - 2, top))), FEATURE + 2
        inverse, (least,) = engine.together(
            partial(powers.reciprocal, label.center, 40),
            partial(look_up, label.exponent, range(-FEATURE, top + 3), table),
        )
        return cls(label.center, inverse, least)

    def relative(self, standardized: Fixed) -> Fixed:
        counts = standardized + self.center
        counted, ratios = counts.engine.together(
            (counts - self.least).positive, partial(counts.wide_product, self.inverse, _COUNT)
        )
        kept: Fixed = ratios.select(counted)
        return kept


@dataclass(frozen=True, repr=False)
class PoissonTerms(Terms):
    """The targets are standardized counts."""

    scaling: Counts = field(kw_only=True)

    def prepare(self, size: int, x: Tensor, y: Tensor, weights: Tensor | None = None) -> Chunk:
        chunk = super().prepare(size, x, y, weights)
        targets = self.scaling.relative(chunk.targets)
        return chunk._replace(targets=targets.within(1 << _COUNT + self.halvings + 4))

    def first(self, chunk: Chunk, coefficients: Fixed) -> list[Fixed]:
        """The sums of a weighted regression on the counts' logarithms, as IRLS starts with it."""
        means = chunk.targets.plus(1).shifted(-1)
        logs = means.wide_product(powers.log(means, FEATURE), VARIANCE)
        return list(self._sums(chunk, means - chunk.targets - logs, means))

    def derivatives(self, chunk: Chunk, outputs: Fixed, definite: bool = True) -> Derivatives:
        """No count's mean is near the cap at the optimum, as all of them add up to the rows."""
        cap = min(math.ceil(self.halvings * powers.LN2) + 2, _CAP)
        over = outputs.engine.protocol.invert(outputs.below([cap]))
        excess, beyond = outputs.engine.together(
            partial(outputs.plus(-cap).select, over), partial(Fixed.from_bits, outputs.engine, over)
        )
        means = exponentials.power(outputs - excess, cap, VARIANCE)
        sums = self._sums(chunk, means - chunk.targets, means)
        return sums._replace(beyond=beyond.sum().reshape((1,)))
