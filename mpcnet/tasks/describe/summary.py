"""Each column's count, mean, standard deviation and quartiles, as pandas' `describe` has them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpcnet.config.statistics_section import Statistic
from mpcnet.ml.scaling import Floats
from mpcnet.online import Tensor
from mpcnet.online.functions import powers
from mpcnet.tasks.describe import names, ranks, results
from mpcnet.tasks.describe.catalogue import Column
from mpcnet.tasks.describe.joint import Field, Joint, summed
from mpcnet.tasks.describe.moments import ONE, SCALE, Moments, deviations, quotient
from mpcnet.tasks.describe.results import Table


def tables(joint: Joint, statistic: Statistic) -> list[Table]:
    wanted = [joint.catalogue[x] for x in statistic.summary or ()] or joint.catalogue.columns
    titles, least = names.titles(joint, wanted), joint.least
    (present,) = joint.share(
        wanted, lambda x: [(~np.isnan(joint.cells(x))).sum()], Field((), 0, max(joint.size, 2))
    )
    counts: Any = joint.counts(present)
    both = np.stack([counts, joint.total - counts])
    shown = ((both == 0) | (both >= least)).all(0) & (joint.total >= least)
    count = results.fixed(joint, "the columns' counts", shown, counts.fixed)
    numeric, found = np.flatnonzero([x.numeric for x in wanted]), np.full((5, len(wanted)), np.nan)
    if len(numeric):
        found[:, numeric] = _of_numbers(joint, [wanted[at] for at in numeric], counts[numeric])
    figures = zip(("mean", "std", "q25", "median", "q75"), found, (13, 6, 14, 14, 14), strict=True)
    columns = [
        *names.heads(joint, list(zip(wanted, titles, strict=True))),
        results.cells("count", count),
        results.cells("missing", joint.rows - count),
        *(results.cells(*each) for each in figures),
    ]
    return [Table("summary", "summary", "Summary", columns)]


def _order_statistics(least: int, line: Any, count: Any) -> list[Any]:
    """For each quartile its two keys, its weight and whether it is shown; the median's copies."""
    steps = (count - 1) * np.arange(1, 4)
    low, high = steps // 4, (steps + 3) // 4
    places = np.concatenate([low, high, 0 * count + least - 1, count - least], 1)
    found = ranks.pick(line, places)
    shown = (found[:, :3] >= found[:, 6:7]) & (found[:, 3:6] <= found[:, 7:]) & (count >= least)
    ends = ranks.rank(line, np.concatenate([found[:, 1:2] - 1, found[:, 1:2]], 1))
    return [found[:, :3], found[:, 3:6], steps % 4, shown, ends[:, 1] - ends[:, 0]]


def _of_numbers(joint: Joint, wanted: Sequence[Column], counts: Any) -> Floats:
    least, keys = joint.least, Field((3,), 0, ranks.MISSING)
    fields = keys, keys, Field((3,), 0, 3), Field((3,), 0, 1), Field((), 0, max(joint.size, 2))
    low, high, quarters, inside, alike = ranks.of_lines(
        joint, wanted, partial(_order_statistics, least), *fields
    )
    digits, exponent = ranks.between(low.fixed.stack(high.fixed), quarters.fixed)
    quartiles = results.floating(joint, "the columns' quartiles", inside, digits, exponent, 54)

    moments = Moments(joint, wanted)

    def own_sums(column: Column) -> tuple[float, float]:
        values = moments.standardized(column)
        return values.sum(), np.square(values).sum()

    plain, squares = joint.share(
        wanted, own_sums, Field((), moments.fine, ONE), Field((), SCALE, ONE)
    )
    sums = moments.sums(plain, moments.counts)
    squares = summed(moments.products(squares, (moments.factor, moments.shift), sums, plain))
    sums, others = summed(sums), counts - alike
    spread = deviations(squares, sums, quotient(sums, counts.fixed))
    spread = powers.sqrt(spread, 50).wide_product(powers.rsqrt(counts.fixed.plus(-1), 40), 56)
    # With the median, they would tell of the few values that differ from it.
    shown: Tensor = (counts >= least) & ~((alike >= least) & (others > 0) & (others < least))
    mean = moments.means(sums, counts)
    mean_ = results.floating(joint, "the columns' means", shown, mean, moments.exponent, 48)
    std = results.floating(
        joint,
        "the columns' standard deviations",
        shown & (counts > 1),
        spread.product((others > 0).fixed),
        moments.spread_exponent(),
        24,
    )
    return np.array([mean_, std, *quartiles.T])
