"""Each group's number of rows, and its means of other columns."""

from typing import Any

import numpy as np

from mpcnet.config.statistics_section import Statistic
from mpcnet.models import predictions_file
from mpcnet.tasks.describe import names, results, suppression
from mpcnet.tasks.describe.joint import Joint, summed
from mpcnet.tasks.describe.moments import ONE, Moments
from mpcnet.tasks.describe.results import Table


def tables(joint: Joint, statistic: Statistic) -> list[Table]:
    name, least = str(statistic.group_by), joint.least
    (groups,) = names.groups(joint, [joint.catalogue[name]])
    wanted = [joint.catalogue[x] for x in statistic.mean]
    moments = Moments(joint, wanted) if wanted else None
    ones = joint.ones(groups.column)
    blocks = [ones, *map(joint.present, wanted), *(moments.blocks(moments.fine) if moments else ())]
    table, size = joint.products([groups.indicators(2)], blocks), len(wanted) + 1
    counts: Any = joint.counts(table[..., :size])
    totals, counts = counts.sum(0), counts[:-2]
    listed = counts[:, 0] >= least
    shown = suppression.of_parts(counts[:, 0], listed, joint.total, least)
    what = f"the counts by {name!r}"
    kept = results.flags(joint, what, listed)
    columns = [
        predictions_file.texts(name, np.array(groups.names)[kept].tolist()),
        results.cells("count", results.fixed(joint, what, shown, counts[:, 0].fixed)[kept]),
    ]
    if moments is not None:
        shown = suppression.of_parts(counts[:, 1:], shown[:, None], totals[1:], least)
        plain = joint.bounded(table[:, :-2, size:], moments.fine, ONE)
        means = moments.means(summed(moments.sums(plain, table[:, :-2, 1:size])), counts[:, 1:])
        found = results.floating(
            joint, f"the means by {name!r}", shown, means, moments.exponent, 48
        )
        pairs = zip(statistic.mean, found[kept].T, strict=True)
        columns += [results.cells(f"mean_{title}", values, 13) for title, values in pairs]
    return [Table(f"group_by_{name}", "group_by", f"Groups by {name}", columns)]
