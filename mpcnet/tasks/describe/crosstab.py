"""The number of rows for each pair of values of two columns."""

from typing import Any

import numpy as np

from mpcnet.config.statistics_section import Statistic
from mpcnet.models import predictions_file
from mpcnet.tasks.describe import names, results, suppression
from mpcnet.tasks.describe.joint import Joint
from mpcnet.tasks.describe.results import Table


def tables(joint: Joint, statistic: Statistic) -> list[Table]:
    first, second = statistic.crosstab or ()
    down, across = names.groups(joint, [joint.catalogue[first], joint.catalogue[second]])
    counts: Any = joint.counts(joint.products([down.indicators(2)], [across.indicators(2)]))
    shown, listed = suppression.of_cross_table(counts, joint.total, joint.least)
    what = f"the counts by {first!r} and {second!r}"
    rows, kept = (results.flags(joint, what, x) for x in listed)
    found = results.fixed(joint, what, shown, counts[:-2, :-2].fixed)[rows]
    columns = [predictions_file.texts(first, np.array(down.names)[rows].tolist())]
    columns += [results.cells(across.names[at], found[:, at]) for at in np.flatnonzero(kept)]
    return [Table(f"crosstab_{first}_{second}", "crosstab", f"{first} by {second}", columns)]
