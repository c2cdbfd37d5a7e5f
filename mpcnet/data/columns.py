"""An owner's table column by column, for the tasks that take it as it was read and not as features.

A cell is a number, a place among its column's spellings, or NaN.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mpcnet.config.class_names import as_number
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.data import coding, own_data, vocabulary
from mpcnet.data.own_data import Layout, OwnExamples, Rows
from mpcnet.ml.scaling import Floats
from mpcnet.online import Party


def read(job: Job, party_file: PartyFile) -> OwnExamples | None:
    """This party's table, if it is an owner. Missing values stay missing."""
    owner = job.data is not None and party_file.id in job.data.owners
    return own_data.read(job, party_file, None, job.features) if owner else None


def alike(party: Party, job: Job, own: OwnExamples | None, first: Layout) -> OwnExamples | None:
    """A table of a split by rows, with its columns named, ordered and typed as at all owners."""
    categorical = vocabulary.agree_on_categories(party, job, own, first, {})
    if own is None:
        return None
    order = own_data.places(first.columns, own.columns)
    named = dict(zip(first.columns, (own.columns[at] for at in order), strict=True))
    return replace(
        own,
        columns=first.columns,
        features=own.features[:, order],
        spellings={name: own.spellings.get(named[name], []) for name in categorical},
        dates=[name for name in named if named[name] in own.dates],
    )


def spelt(own: OwnExamples, at: int) -> tuple[list[str], Floats]:
    """A column's distinct values as texts, and each cell's place among them, or NaN."""
    name, cells = own.columns[at], own.features[:, at]
    if name in own.spellings:
        return own.spellings[name], cells
    values = np.unique(cells[~np.isnan(cells)])
    places = np.where(np.isnan(cells), np.nan, np.searchsorted(values, cells))
    return [text(value, name in own.dates) for value in values], places


def text(value: float, date: bool = False) -> str:
    """A number, or a date that is given as days from 1970."""
    if date:
        return str(np.datetime64(round(value * 86_400), "s")).removesuffix("T00:00:00")
    return f"{value + 0.0:.15g}"


def counted(spellings: list[str], cells: Floats) -> dict[str, int]:
    """The categories that these cells have, and the rows of each."""
    rows = Counter[str]()
    for at, count in enumerate(np.bincount(cells[~np.isnan(cells)].astype(np.intp)).tolist()):
        rows[coding.key(spellings[at])] += count
    return {name: rows[coding.key(name)] for name in coding.present(spellings, cells)}


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by their size, and then words by their letters."""
    return sorted(names, key=lambda x: (as_number(x) is None, as_number(x) or 0, coding.key(x)))


def codes(spellings: list[str], cells: Floats, names: list[str], other: int, missing: int) -> Rows:
    """Each cell's place among the names."""
    known = {coding.key(name): at for at, name in enumerate(names)}
    places = np.array([*(known.get(coding.key(x), other) for x in spellings), missing])
    return places[np.nan_to_num(cells, nan=-1).astype(np.intp)]
