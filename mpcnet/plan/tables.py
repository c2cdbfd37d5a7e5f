"""Stand-ins for the tables of a task that takes their columns by name.

The cost depends on the columns' kinds and values, so a table that is here stands for itself, with
as many rows as are given. Any other has numbers, and the columns that the job names.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.config.statistics_section import Use
from mpcnet.data import columns
from mpcnet.data.own_data import OwnExamples
from mpcnet.plan.sizes import Sizes, of_owner
from mpcnet.plan.stand_ins import is_here, stand_ins
from mpcnet.tasks.describe.catalogue import find

GROUPS = 10  # of a column that is not here


def tables(
    job: Job, files: Mapping[int, PartyFile], sizes: Sizes
) -> tuple[dict[int, OwnExamples], set[int]]:
    """Every owner's table, and the owners whose columns are unknown."""
    data, roster = job.data_section, next(iter(files.values())).parties
    here = (x for x in data.owners if any(is_here(files.get(x), y) for y in job.task_spec.tables))
    read = {owner: own for owner in here if (own := columns.read(job, files[owner]))}
    made = stand_ins(job, read, sizes, {}, None)
    known = {owner: own for owner, own in read.items() if not of_owner(sizes.examples, owner)}
    if data.split == "rows":
        first = [] if sizes.examples else list(read.values())[:1]
        known = {owner: read.get(owner, own) for owner in data.owners for own in first}
    unknown = [owner for owner in data.owners if owner not in known]
    uses = [use for statistic in job.statistics or () for use in statistic.uses()]
    uses = [
        use
        for use in uses
        if all(find(own.columns, use.name, roster[x].name) is None for x, own in known.items())
    ]

    def whose(use: Use) -> int:
        named = (x for x in unknown if use.name.lower().startswith(f"{roster[x].name.lower()}."))
        return next(named, unknown[0])

    for owner in unknown:
        mine = [use for use in uses if data.split == "rows" or whose(use) == owner]
        known[owner] = _named(made[owner], mine)
    return {owner: _resized(job, known[owner], made[owner]) for owner in made}, set(unknown)


def _named(own: OwnExamples, uses: list[Use]) -> OwnExamples:
    """A few rows of a table that has these columns."""
    names = list({use.name.lower(): use.name for use in uses}.values())
    names += [f"column {at + 1}" for at in range(len(names), own.layout.width)]
    outcomes = {use.name.lower(): use.positive for use in uses if use.role == "outcome"}
    counts = [2 if name.lower() in outcomes else GROUPS for name in names]
    spellings = {x: [word, ""] for x in names if (word := outcomes.get(x.lower()))}
    features = np.arange(GROUPS, dtype=float)[:, None] % counts
    return replace(own, columns=names, features=features, spellings=spellings)


def _resized(job: Job, own: OwnExamples, stand_in: OwnExamples) -> OwnExamples:
    shape, by_rows = own.features.shape[1:], job.data_section.split == "rows"
    layout = stand_in.layout.model_copy(update={"shape": shape, "columns": own.columns * by_rows})
    return replace(
        stand_in,
        layout=layout,
        columns=own.columns,
        features=np.resize(own.features, (layout.rows, *shape)),
        spellings=own.spellings,
    )
