"""Pearson's correlations, each on the rows that have both values."""

from collections import Counter
from typing import Any

import numpy as np

from mpcnet.config.column_names import canonical
from mpcnet.config.statistics_section import Statistic
from mpcnet.models import predictions_file
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers
from mpcnet.online.tensor import BOOL
from mpcnet.tasks.describe import names, results
from mpcnet.tasks.describe.joint import Joint, summed
from mpcnet.tasks.describe.moments import ONE, SCALE, Moments, deviations, quotient
from mpcnet.tasks.describe.results import Table

_HALF = SCALE // 2  # the scale of a cell
_NOISE = 1 << 8  # squared units of that: a smaller variance is mostly rounding
_CANCELLED = 24  # bits: so is one that is this much smaller than the squares about the centre


def tables(joint: Joint, statistic: Statistic) -> list[Table]:
    titles = list(statistic.correlation or ())
    wanted = [joint.catalogue[name] for name in titles]
    if not wanted:
        wanted = [column for column in joint.catalogue.columns if column.numeric]
        titles, members = names.titles(joint, wanted), joint.engine.channel.members
        times = Counter(map(canonical, titles))
        titles = [
            f"{members[column.owner].name}.{name}" if times[canonical(name)] > 1 else name
            for column, name in zip(wanted, titles, strict=True)
        ]
    found = _correlations(joint, Moments(joint, wanted), list(map(joint.present, wanted)))
    columns = [predictions_file.texts("column", titles)]
    columns += [results.cells(name, row, 6) for name, row in zip(titles, found, strict=True)]
    return [Table("correlation", "correlation", "Correlations", columns)]


def _swapped(x: Fixed) -> Fixed:
    return x.rearrange(lambda part: part.swapaxes(-1, -2))


def _correlations(joint: Joint, moments: Moments, present: list[Any]) -> np.ndarray:
    """In all tables here, entry (i, j) is of column j, on the rows that have column i too."""
    size, cells = len(present), moments.blocks(_HALF)
    table = joint.products([*present, *cells], [*present, *cells, *moments.blocks(_HALF, 2)])
    counts, plain, squares = (table[:, :size, at * size : (at + 1) * size] for at in range(3))
    plain = joint.bounded(plain, _HALF, ONE >> moments.fine - _HALF).rescale(moments.fine)
    squares, products = (
        joint.bounded(x, SCALE, ONE) for x in (squares, table[:, size:, size : 2 * size])
    )
    sums, units = moments.sums(plain, counts), (moments.factor, moments.shift)
    squares = moments.products(squares, (units[0][:, None], units[1][:, None]), sums, plain)
    products = moments.products(
        products, (units[0][..., None], units[1][..., None]), sums, _swapped(plain)
    )
    rows, sums, squares = joint.counts(counts), summed(sums), summed(squares)
    means = quotient(sums, rows.fixed)
    variances = deviations(squares, sums, means)
    covariances = deviations(summed(products), _swapped(sums), means)
    noise = squares.shifted(-_CANCELLED).rescale(SCALE) + rows.fixed.times(_NOISE).shifted(-SCALE)
    varies = Tensor(Fixed.from_bits(joint.engine, (noise - variances).negative())[0], BOOL)
    shown = varies & varies.T & (rows >= joint.least)
    inverse, upper = powers.rsqrt(variances, 30), np.triu_indices(size)
    partly = covariances.product(shown.fixed).wide_product(inverse, SCALE, bound=2 * ONE)
    ratios = partly.wide_product(_swapped(inverse), 32, bound=2 << 32)
    found = np.empty((size, size))
    found[upper] = found[upper[::-1]] = results.fixed(
        joint, "the correlations", shown[upper], ratios[upper]
    )
    return np.where(np.eye(size, dtype=bool), found.round(), found.clip(-1, 1))
