"""Matches the rows, makes each statistic in turn, and gives the recipients their files."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from mpcnet.commitments.backends import data_source
from mpcnet.config.column_names import canonical
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.config.statistics_section import Statistic
from mpcnet.data import columns
from mpcnet.data.own_data import OwnExamples
from mpcnet.models import predictions_file
from mpcnet.models.context import Outcome, RunContext
from mpcnet.online import Party
from mpcnet.tasks.describe import (
    correlation,
    crosstab,
    group_by,
    information_value,
    kaplan_meier,
    summary,
)
from mpcnet.tasks.describe.catalogue import Catalogue
from mpcnet.tasks.describe.joint import Joint
from mpcnet.tasks.describe.results import Table

_MAKERS: dict[str, Callable[[Joint, Statistic], list[Table]]] = {
    "summary": summary.tables,
    "correlation": correlation.tables,
    "group_by": group_by.tables,
    "crosstab": crosstab.tables,
    "information_value": information_value.tables,
    "kaplan_meier": kaplan_meier.tables,
}
_STEM_BYTES = 120


@dataclass(frozen=True, repr=False)
class Inputs:
    own: OwnExamples | None


def load(job: Job, party_file: PartyFile) -> Inputs:
    return Inputs(columns.read(job, party_file))


def run(party: Party, job: Job, inputs: Inputs, context: RunContext) -> Outcome:
    source = data_source(party, job, inputs.own, context.observer, features=job.features)
    with party.phase("match"):
        if job.data_section.split == "rows":
            catalogue = Catalogue(party, job, source.for_columns())
        else:  # a wrong name is found before the rows are matched
            catalogue = Catalogue(party, job, inputs.own)
            source.for_columns()
    joint, tables = Joint(source, catalogue), list[Table]()
    for statistic in job.statistics or ():
        context.observer.stage(f"computing {statistic.kind}")
        with party.phase(statistic.kind):
            tables += _MAKERS[statistic.kind](joint, statistic)
    if party.id not in job.reveal.statistics:
        return Outcome({}, {"rows": joint.rows})
    files, listed = dict[str, bytes](), []
    for table in tables:
        name = _file_name(table.stem, set(map(canonical, files)))
        files[name] = predictions_file.encode(table.columns)
        listed.append({"file": name, "kind": table.kind, "title": table.title})
    return Outcome(files, {"rows": joint.rows, "tables": listed})


def _file_name(stem: str, taken: set[str]) -> str:
    """A name that any file system takes, also one that ignores letter case."""
    stem = re.sub(r"[^\w.-]", "_", stem).encode()[:_STEM_BYTES].decode(errors="ignore")
    names = (f"{stem}{f'_{number}' * (number > 1)}.csv" for number in count(1))
    return next(name for name in names if canonical(name) not in taken)
