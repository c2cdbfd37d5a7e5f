"""Finds the columns that the statistics name, and checks that they hold what is needed.

An owner tells everyone which of the job's names it has, and of each column that is used, whether it
holds numbers. It tells no other name.
"""

from typing import Literal, NamedTuple

import numpy as np

from mpcnet.config import class_names
from mpcnet.config.column_names import canonical
from mpcnet.config.job_file import Job
from mpcnet.config.statistics_section import Use
from mpcnet.data import columns
from mpcnet.data.alignment import gather
from mpcnet.data.own_data import OwnExamples
from mpcnet.errors import PeerError
from mpcnet.online import Party

MAX_GROUPS = 1000  # of a column
MAX_COLUMNS = 2000  # of all owners, among those that are described

_FEW = 20  # distinct numbers that count as groups in any number of rows

Misfit = Literal["", "numbers", "negative", "groups", "outcome", "positive"]
_PROBLEMS = {
    "numbers": "holds categories, and numbers are needed; name another",
    "negative": "has a negative time; correct it",
    "groups": (
        f"has too many distinct values to form groups (over {MAX_GROUPS:,}, or over half as many "
        "as rows); its owner can add a column of ranges"
    ),
    "outcome": (
        "has other values than 0 and 1, yes and no, or true and false; name the one that means an "
        "event with the key `positive`"
    ),
    "positive": "never has the value under `positive` in an owner's table; correct that",
}


class Column(NamedTuple):
    owner: int  # by rows, the first owner
    place: int  # among those of the owner's columns that are used
    numeric: bool


class _Offer(NamedTuple):
    """An owner's word: whether each used column is numeric, and for each use its place or None."""

    numeric: list[bool]
    places: list[int | None]
    misfits: list[Misfit]


class Catalogue:
    """The used columns of all owners. `mine` has the places of this party's in its table."""

    def __init__(self, party: Party, job: Job, own: OwnExamples | None) -> None:
        channel, data, statistics = party.engine.channel, job.data_section, job.statistics or ()
        uses = [(at, use) for at, statistic in enumerate(statistics) for use in statistic.uses()]
        self.mine, offer = list[int](), None
        if own is not None:
            prefixes = [party.id] if data.split == "columns" else []
            found = [
                find(own.columns, x.name, *(channel.members[p].name for p in prefixes))
                for _, x in uses
            ]
            everything = any(statistic.takes_all for statistic in statistics)
            self.mine = [at for at in range(len(own.columns)) if everything or at in found]
            alone = data.split == "columns" or len(data.owners) == 1
            offer = _Offer(
                [own.columns[at] not in own.spellings for at in self.mine],
                [None if at is None else self.mine.index(at) for at in found],
                [_misfit(own, at, use, alone) for at, (_, use) in zip(found, uses, strict=True)],
            )
        offers = gather(party, data.owners, offer and list(offer), _Offer, "list of columns")
        for owner, (numeric, places, misfits) in offers.items():
            fits = set(places) <= {None, *range(len(numeric))}
            same = data.split == "columns" or (numeric, places) == offers[data.owners[0]][:2]
            if not (fits and same and len(places) == len(misfits) == len(uses)):
                raise PeerError(f"{channel.members[owner]} sent no valid list of columns", owner)
        owners = data.owners[:1] if data.split == "rows" else data.owners
        by_owner = {
            owner: [Column(owner, *each) for each in enumerate(offers[owner].numeric)]
            for owner in owners
        }
        self.columns = [column for some in by_owner.values() for column in some]
        if len(self.columns) > MAX_COLUMNS:
            problem = f"are about over {MAX_COLUMNS:,} columns; name some, or `ignore` the others"
            party.engine.fail_together(job.error(("statistics",), problem))
        for at, statistic in enumerate(statistics):
            if statistic.correlation == () and not any(column.numeric for column in self.columns):
                problem = "no column holds numbers, so there is no correlation; remove this"
                party.engine.fail_together(job.error(("statistics", at), problem))
        self._named: dict[str, Column] = {}
        for turn, (at, use) in enumerate(uses):
            having = [
                by_owner[x][place] for x in owners if (place := offers[x].places[turn]) is not None
            ]
            names = [channel.members[column.owner].name for column in having]
            misfit = max(x.misfits[turn] for x in offers.values())
            if not having:
                problem = f"no owner has a column {use.name!r}; correct the name"
            elif having[1:]:
                problem = (
                    f"{' and '.join(names)} each have a column {use.name!r}; say whose is meant, "
                    f"as in {names[0]}.{use.name}"
                )
            else:
                self._named[use.name] = having[0]
                problem = misfit and f"the column {use.name!r} {_PROBLEMS[misfit]}"
            if problem:
                party.engine.fail_together(job.error(("statistics", at), problem))

    def __getitem__(self, name: str) -> Column:
        return self._named[name]


def find(names: list[str], wanted: str, owner: str | None = None) -> int | None:
    """The place of a column that the job names, with or without its owner's name before it."""
    spellings = [*(f"{owner}.{name}" for name in names if owner), *names]
    places = (at for at, name in enumerate(spellings) if canonical(name) == canonical(wanted))
    return next((at % len(names) for at in places), None)


def _misfit(own: OwnExamples, at: int | None, use: Use, alone: bool) -> Misfit:
    if at is None or use.role == "any":
        return ""
    cells, numeric = own.features[:, at], own.columns[at] not in own.spellings
    if use.role in ("numbers", "times"):
        negative = use.role == "times" and (cells < 0).any()
        return "numbers" if not numeric else "negative" if negative else ""
    cells = cells[~np.isnan(cells)]
    if numeric and len(np.unique(cells)) > min(max(len(cells) // 2, _FEW), MAX_GROUPS):
        return "groups" if use.role == "groups" else "outcome"
    values = set(map(class_names.key, columns.spelt(own, at)[0]))
    if use.role == "outcome" and use.positive is None:
        return "" if values <= {"0", "1"} else "outcome"
    absent = use.positive is not None and class_names.key(use.positive) not in values
    return "positive" if absent and (alone or len(values) > 1) else ""
