"""The names of columns and of groups, which go to the recipients alone."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from mpcnet.data import columns, vocabulary
from mpcnet.data.alignment import gather
from mpcnet.data.coding import MAX_FEATURES
from mpcnet.data.names import send_names
from mpcnet.models import predictions_file
from mpcnet.tasks.describe.catalogue import Column
from mpcnet.tasks.describe.joint import Block, Joint

_Sizes = list[Annotated[int, Field(ge=1, le=MAX_FEATURES)]]


class Groups(NamedTuple):
    """A column's `size` categories. The names are empty but at a recipient, and for rare ones.

    At a holder, `codes` has each row's place among them: `size` for any other, and one more for a
    missing value.
    """

    column: Column
    size: int
    names: list[str]
    codes: np.ndarray

    def indicators(self, extra: int = 0) -> Block:
        """A 0 or 1 for each category, and for so many of the codes after them."""
        places = np.arange(self.size + extra)[:, None]
        return Block(self.column, len(places), 1, lambda rows: self.codes[rows] == places)


def _told(joint: Joint, owner: int, texts: list[str], count: int) -> list[str]:
    """So many texts of an owner at the recipients. All that they are not sent is empty."""
    texts = [] if joint.source.withholds_names else texts
    told = send_names(joint.engine.channel, owner, joint.recipients, texts, list[str]) or []
    return (told + [""] * count)[:count]


def _by_owner(wanted: Sequence[Column]) -> dict[int, list[Column]]:
    owners = dict.fromkeys(column.owner for column in wanted)
    return {owner: [x for x in dict.fromkeys(wanted) if x.owner == owner] for owner in owners}


def titles(joint: Joint, wanted: Sequence[Column]) -> list[str]:
    """The columns' names."""
    found: dict[Column, str] = {}
    for owner, some in _by_owner(wanted).items():
        mine = [own.columns[at] for own, at in map(joint.own, some * (owner == joint.party.id))]
        found |= zip(some, _told(joint, owner, mine, len(some)), strict=True)
    return [found[column] for column in wanted]


def heads(joint: Joint, rows: Sequence[tuple[Column, str]]) -> list[list[str]]:
    """The columns `owner` and `column` of a file, from a column and its name for each row."""
    owners = ["owner", *("" if joint.by_rows else str(column.owner) for column, _ in rows)]
    return [owners, predictions_file.texts("column", (name for _, name in rows))]


def groups(joint: Joint, wanted: Sequence[Column]) -> list[Groups]:
    """The groups of each column. All parties learn how many there are.

    An owner gives no name that it has in fewer rows than its part of `data.min_group`. So each
    category with that many rows in all has its name.
    """
    party, least = joint.party, -(-joint.least // joint.parts)
    spelt = {x: columns.spelt(*joint.own(x)) for x in wanted if joint.holds(x)}
    counts = {column: columns.counted(*each) for column, each in spelt.items()}
    named = {x: [name for name, rows in counts[x].items() if rows >= least] for x in counts}
    for column in (x for x in counts if joint.parts == 1 and len(named[x]) < len(counts[x])):
        own, at = joint.own(column)
        joint.source.observer.notice(
            f"{own.path}, column {own.columns[at][:60]!r}: categories with fewer than {least:,} "
            f"rows: {len(counts[column]) - len(named[column]):,}. They are suppressed, and may "
            "take other cells with them, so check their spelling"
        )
    if joint.by_rows and wanted:
        keyed = {str(column.place): names for column, names in named.items()}
        keyed = vocabulary.unite_categories(party, joint.job, list(keyed), keyed)
        named = {column: keyed[str(column.place)] for column in named}
    found = {}
    for owner, some in _by_owner(wanted).items():
        mine = some * (owner == party.id)
        # By columns the rare ones count too, so that the size hardly depends on which rows match.
        sizes = [max(len((named if joint.by_rows else counts)[x]), 1) for x in mine]
        kind = Annotated[_Sizes, Field(min_length=len(some), max_length=len(some))]
        sizes = gather(party, [owner], sizes, kind, "numbers of categories")[owner]
        for column, size in zip(some, sizes, strict=True):
            names, codes = columns.in_order(named.get(column, ())), np.arange(0)
            if column in spelt:
                spellings, cells = spelt[column]
                codes = columns.codes(spellings, joint.padded(cells), names, size, size + 1)
            found[column] = Groups(column, size, _told(joint, owner, names, size), codes)
    return [found[column] for column in wanted]
