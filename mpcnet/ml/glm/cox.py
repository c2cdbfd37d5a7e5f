"""The derivatives of Cox's partial likelihood, with Efron's treatment of ties.

The rows are sorted once, in secret, from the longest time to the shortest, and among equal times
the events come last. A risk set is then a cumulative sum. Of m tied events, the k-th has in its
risk set all rows before them, and k/m of each of the m.

Hazards may differ by more than a word holds. So each row has a band, which is that of the largest
linear predictor in its risk set, and its sums are in units of the hazard at the band's top.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.ml.glm.scales import CURVATURE, FEATURE, VARIANCE
from mpcnet.ml.glm.terms import Chunk, Derivatives, Terms, padded
from mpcnet.ml.glm.ties import Ties
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exact, exponentials, order, powers
from mpcnet.online.functions.wide import transposed

_BAND = 12  # bits by which the hazards at the tops of two bands differ
_WIDTH = math.ldexp(round(math.ldexp(_BAND * powers.LN2, FEATURE)), -FEATURE)
_TOPS = _WIDTH * np.arange(-7, 9)
_PART, _MEAN = 28, 26  # the scales of k/m, and of the features' means in a risk set
_MARGIN = 18  # bits: this part of the Hessian's positive term outweighs the rounding of the other

_STEPS = np.arange(len(_TOPS)) - np.arange(len(_TOPS))[:, None]
_LATER = (_STEPS > 0).astype(int)
_DECAY = np.ldexp(_LATER * (_STEPS < 4), -_BAND * _STEPS.clip(0))


@dataclass(frozen=True, repr=False)
class CoxTerms(Terms):
    """All rows are one chunk. A target is twice an integer in the order of the times, plus 1 for a
    censored row."""

    def prepare(self, size: int, x: Tensor, y: Tensor, weights: Tensor | None = None) -> Chunk:
        """Rows of padding are censored before all others, and so are in no risk set."""
        spare = Fixed.public(x.engine, np.arange(size) >= len(x), 0)
        keys = padded(-y.fixed, size) + Fixed(x.engine, spare.share, 0, 1)
        keys, rows = order.sort_by(keys, self._features(size, x))
        ties, events = x.engine.together(partial(Ties, keys), partial(events_of, keys))
        ones = Fixed.public(x.engine, np.ones((size, 1), int), 0)
        before, through = ties.sums(ones)
        ranks = (-before).plus(np.arange(1, size + 1)[:, None])
        parts = powers.divide(ranks, through - before, _PART, 1)
        return Chunk(rows, transposed(rows), events[None], None, (ties, parts))

    def derivatives(self, chunk: Chunk, outputs: Fixed, definite: bool = True) -> Derivatives:
        assert chunk.ties is not None
        engine, (ties, parts), events = outputs.engine, chunk.ties, transposed(chunk.targets)
        bands, below_top, beyond = _banded(ties, outputs[0])
        hazards = exponentials.power(below_top, 0, min(52 - self.halvings, 34))[:, None]
        weighted = hazards.wide_product(chunk.rows, hazards.scale)
        terms = hazards.linear(lambda *each: np.concatenate(each, 1), weighted)
        (before, through), carried = engine.together(
            partial(ties.sums, terms), partial(_carried, bands, terms, _DECAY, _LATER)
        )
        tied = through.gap(before).assume(through.bound)
        at_risk = before + carried + tied.wide_product(parts, tied.scale)
        total = at_risk[:, :1].assume(2 * outputs.shape[1] * hazards.bound)
        inverses = powers.reciprocal(total, min(48 - self.halvings, 40)).product(events)

        def of_rows() -> Derivatives:
            """A row's expected number of events is its hazard times the baseline's sum."""
            shared = inverses.wide_product(parts, inverses.scale)
            both = inverses.linear(lambda *each: np.concatenate(each, 1), shared)
            (before, through), carried = engine.together(
                partial(ties.sums, both), partial(_carried, bands, inverses, _DECAY.T, _LATER.T)
            )
            baseline = through[-1:, :1] - through[:, :1] + carried + (through - before)[:, 1:]
            expected = transposed(hazards.wide_product(baseline, VARIANCE))
            expected = expected.within(2 * outputs.shape[1] << VARIANCE)
            return self._sums(chunk, expected - chunk.targets, expected)

        def of_means() -> Fixed:
            means = at_risk[:, 1:].wide_product(inverses, _MEAN).within(1 << _MEAN + 14)
            return transposed(means).shifted(-self.halvings).wide_product(means, CURVATURE, MATMUL)

        (gradient, first, _), second = engine.together(of_rows, of_means)
        if definite:
            first += first.shifted(-_MARGIN).rescale(CURVATURE)
        return Derivatives(gradient, first - second, beyond)


def events_of(targets: Fixed) -> Fixed:
    """1 for an even integer, and 0 for an odd one."""
    return (exact.floor(targets.shifted(-1)).times(2) - targets).plus(1).assume(1)


def _banded(ties: Ties, outputs: Fixed) -> tuple[Fixed, Fixed, Fixed]:
    """Each row's band as a one-hot row, its linear predictor less the band's top, and `beyond`.

    The predictors are clipped to the bands. That changes nothing for a single row that is far
    above all others, or for rows far below the largest of their risk set.
    """
    engine, below = outputs.engine, outputs.below(_TOPS)
    under, kept = engine.together(
        partial(Fixed.from_bits, engine, below), partial(outputs.select, below[:1] ^ below[-1:])
    )
    over = (-under).plus(1).assume(1)
    ends = under[0].times(_TOPS[0], FEATURE) + over[-1].times(_TOPS[-1], FEATURE)
    _, counts = ties.sums(transposed(over[:-1]))
    reached = Fixed.from_bits(engine, counts.positive())[0]

    def falls(part: Any) -> Any:
        whole = np.pad(part, ((0, 0), (1, 1)))
        return whole[:, :-1] - whole[:, 1:]

    bands = reached.rearrange(falls).plus(np.arange(len(_TOPS)) == 0).assume(1)
    tops = reached.sum((1,)).times(_WIDTH, FEATURE).plus(_TOPS[0])
    below_top = (kept.assume(128 << FEATURE) + ends - tops).assume(128 << FEATURE)
    return bands, below_top, over[-3].stack(bands[:, 0]).sum((1,)).plus(-1)


def _carried(bands: Fixed, terms: Fixed, decay: np.ndarray, counted: np.ndarray) -> Fixed:
    """What a row's cumulative sum needs so that the other bands' terms are in its own unit."""
    bound = min(terms.bound * terms.shape[0], 1 << 61)
    totals = transposed(terms).product(bands, None, MATMUL, bound=bound)
    changes = totals.times(decay, None, MATMUL) - totals.times(counted, None, MATMUL)
    return bands.product(transposed(changes), None, MATMUL, bound=changes.bound)
