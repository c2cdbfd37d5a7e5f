"""The metrics of Poisson and Cox models, from their linear predictors."""

import math
from functools import partial

import numpy as np

from mpcnet.ml import metrics
from mpcnet.ml.glm import cox
from mpcnet.ml.glm.scales import FEATURE
from mpcnet.ml.training import shuffled
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exact, exponentials, powers, squares
from mpcnet.online.tensor import INT

MOST_PAIRS = 1 << 18  # that a concordance compares

_CAP = 16  # a count is expected at no more than e to this power times the mean
_TIED = 8  # last places, within which two linear predictors differ by rounding
_FINE = 36


def poisson(outputs: Fixed, counts: Fixed) -> tuple[Fixed, Fixed]:
    """The mean deviance and the root of the mean squared error, for counts over their mean."""
    engine = outputs.engine
    outputs = outputs - outputs.plus(-_CAP).relu()
    means, logs = engine.together(
        partial(exponentials.power, outputs, _CAP, counts.scale), partial(powers.log, counts, 26)
    )
    errors = means - counts
    deviances = errors.rescale(_FINE) + counts.wide_product(logs - outputs, _FINE)
    deviance, error = engine.together(
        lambda: squares.mean(deviances, (0,), _FINE).times(2).relu(),
        lambda: squares.root(squares.squares(errors, (0,)), counts.scale, errors.shape[0]),
    )
    return deviance.reshape((1,)), error.reshape((1,))


def concordance(outputs: Fixed, targets: Fixed) -> Tensor:
    """Harrell's C: of the pairs in which one row's event comes first, the share where that row has
    the larger output. A tie counts half.

    The rows stand in a circle, in a public random order, and each is compared with the next few. Up
    to `MOST_PAIRS` that gives all pairs.
    """
    engine, count = outputs.engine, outputs.shape[0]
    pairs = np.arange(max(min(count * (count - 1) // 2, max(MOST_PAIRS, count)), 1))
    circle = shuffled(count, 0, "concordance", 0)
    first, second = circle[pairs % count], circle[(pairs + pairs // count + 1) % count]
    tied = math.ldexp(_TIED, -min(outputs.scale, FEATURE))

    def signs(gaps: Fixed, least: float) -> Fixed:
        below = Fixed.from_bits(engine, gaps.below([least, math.ldexp(1, -gaps.scale) - least]))
        return (-below.sum((0,))).plus(1).assume(1)

    def comparable() -> tuple[Fixed, Fixed]:
        """1 where the first row's event comes first, and where the second's does."""
        below, events = engine.together(
            lambda: Fixed.from_bits(engine, (targets[first] - targets[second]).below([0, 1])),
            partial(cox.events_of, targets),
        )
        both = below[0].stack((-below[1]).plus(1)).assume(1)
        both = both.product(events[first].stack(events[second]))
        return both[0], both[1]

    (earlier, later), larger = engine.together(
        comparable, partial(signs, outputs[first] - outputs[second], tied)
    )
    total = (earlier + later).sum()
    twice = total + exact.units((earlier - later).product(larger).sum())
    return metrics.share(Tensor(twice, INT), Tensor(total.times(2), INT))
