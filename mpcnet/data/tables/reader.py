"""Reads an owner's table: features, and ids and labels where it has them.

A fault names the file, row and column, and never a cell's content.
"""

import difflib
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from mpcnet.config.column_names import canonical
from mpcnet.config.table_options import Reading
from mpcnet.data.faults import Faults
from mpcnet.data.file_contents import File
from mpcnet.data.tables import id_columns, notation, totals
from mpcnet.data.tables.categories import Categories, column_kinds
from mpcnet.data.tables.cells import STATE, Numbers, Unnamed
from mpcnet.data.tables.dates import Dates
from mpcnet.data.tables.header import find_table
from mpcnet.data.tables.notation import Kind
from mpcnet.data.tables.sheet import Block, EmptyRows, Sheet, any_filled
from mpcnet.data.tables.table_file import TableFile
from mpcnet.errors import InputError

# By a column's canonical name, the categories that it had in training, or None for numbers.
Kinds = Mapping[str, Collection[str] | None]

_SUMMARIES = {"total", "totals", "grand total", "sum", "average", "mean"}
_TOTALS = "seems to hold totals or averages; remove it, or move it among the others if it is data"
_SHOWN = 20  # columns in a notice


def read_table(
    path: Path,
    *,
    id_column: str | Sequence[str] | None,
    label: str | None,
    measured: bool = False,
    weight: str | None = None,
    weighs: bool = True,
    time: str | None = None,
    timed: bool = True,
    reading: Reading | None = None,
    kinds: Kinds | None = None,
    gaps: bool = False,
    empty_rows: EmptyRows = "skip",
    unmatched: bool = False,
    unread: Collection[str] = (),
    faults: Faults | None = None,
) -> File:
    """It must have the columns of the id, if one is named; it may lack the other named ones.

    The column `weight` is left out unread, unless the caller `weighs` the rows. So is `time`,
    unless they are `timed`.

    Labels are texts, unless they are `measured`. A column that is not among `kinds` is as `reading`
    states or as it looks. Without `kinds` none holds categories. With `gaps`, a feature may be
    missing. If the rows are `unmatched`, so joined by position though the job does not say so, no
    column may look like an id. The columns that are `unread` count as empty.

    Raises an InputError that lists the faults. If the caller collects `faults`, they are added to
    those instead, as long as the table can be read to its end.
    """
    names = [id_column] if isinstance(id_column, str) else list(id_column or ())
    expected = [*names, *filter(None, (label, weight, time))]
    sheet = replace(find_table(TableFile(path, reading, expected), expected), empty_rows=empty_rows)
    skipped, own = set(map(canonical, unread)), sheet.file.reading.renamed(sheet.names)
    sheet = replace(sheet, unread=[at for at, x in enumerate(own) if canonical(x) in skipped])
    reader = partial(_Reader, id_names=names, label=label, measured=measured, kinds=kinds)
    reader = partial(reader, gaps=gaps, weight=weight, weighs=weighs, time=time, timed=timed)
    with sheet.faults as found:
        table, total = reader(sheet).result(unmatched)
        if total is not None:  # it has had a say in the faults, the categories and the decimal mark
            found.clear()
            sheet = replace(sheet, total_row=total)
            table, _ = reader(sheet).result(unmatched)
        if faults is not None:
            faults.add(*found.lines())
            found.clear()
    return table


class _Reader:
    """One pass over a sheet. Each column goes to the collector of its kind."""

    def __init__(
        self,
        sheet: Sheet,
        id_names: Sequence[str],
        label: str | None,
        measured: bool,
        kinds: Kinds | None,
        gaps: bool,
        weight: str | None,
        weighs: bool,
        time: str | None,
        timed: bool,
    ) -> None:
        self._sheet, self._unnamed, reading = sheet, Unnamed(sheet), sheet.file.reading
        self._names, self._label = reading.renamed(sheet.names), label
        places = named_places(sheet, self._unnamed.columns)
        id_at = take_id_columns(sheet, places, id_names)
        label_at = None if label is None else places.pop(canonical(label), None)
        weight_at = None if weight is None else places.pop(canonical(weight), None)
        self._weighed = [weight_at] if weighs and weight_at is not None else []
        time_at = None if time is None else places.pop(canonical(time), None)
        self._timed = [time_at] if timed and time_at is not None else []
        self._ignored = apply_reading(sheet, places, kinds is not None)
        self._places = list(places.values())
        blocks = sheet.blocks()
        self._first = self._last = next(blocks)
        self._choose(places, kinds, gaps)
        self._measured = [label_at] if measured and label_at is not None else []
        numeric = [*self._numeric, *self._weighed, *self._timed, *self._measured]
        self._numbers = Numbers(sheet, numeric, len(self._numeric), gaps)
        self._ids: dict[int, list[pl.Series]] = {at: [] for at in id_at}
        self._label_at = None if measured else label_at
        self._labels: list[np.ndarray] = []
        self._rows: list[np.ndarray] = []
        self._empty = Faults()
        for block in itertools.chain([self._first], blocks):
            self._add(block)

    def _choose(self, places: dict[str, int], kinds: Kinds | None, gaps: bool) -> None:
        sheet, known = self._sheet, kinds or {}
        stated, numeric = map(sheet.file.reading.listed, ("categorical", "numeric"))
        listed = {x for x in places if (known[x] is not None if x in known else x in stated)}
        found = column_kinds(
            sheet, self._first, [at for x, at in places.items() if x not in listed]
        )
        settled = {*known, *stated, *numeric}
        self._judged = [at for name, at in places.items() if name not in settled]
        self._dates = {at: Dates(sheet, at, gaps) for at, x in found.items() if x == Kind.DATE}
        judged = set(self._judged)
        self._categorical = {
            at: Categories(sheet, at, name in listed, gaps, known.get(name))
            for name, at in places.items()
            if name in listed or (kinds is not None and at in judged and found[at] == Kind.WORD)
        }
        self._numeric = [
            at for at in self._places if at not in self._categorical and at not in self._dates
        ]

    def _add(self, block: Block) -> None:
        self._unnamed.add(block)
        self._numbers.add(block)
        for categories in self._categorical.values():
            categories.add(block)
        for dates in self._dates.values():
            dates.add(block)
        for at, parts in self._ids.items():
            parts.append(block.cells.to_series(at))
        if self._label_at is not None:
            self._labels.append(block.cells.to_series(self._label_at).to_numpy())
        if self._sheet.empty_rows == "keep":
            notice = "all cells are empty, so it counts as a row whose values are missing"
            rows = block.rows[~any_filled(block.cells)]
            self._empty.add_rows(str(self._sheet.path), rows, "", notice)
        self._rows.append(block.rows)
        self._last = block

    def result(self, unmatched: bool) -> tuple[File, int | None]:
        """The table, and the number of a row of totals that it must be read again without."""
        sheet, lines, matrix = self._sheet, np.concatenate(self._rows), self._numbers.matrix()
        ids = {at: pl.concat(parts) for at, parts in self._ids.items()}
        categorical = {at: column.result() for at, column in self._categorical.items()}
        others = {at: x.result() for at, x in self._dates.items()}
        others |= {at: codes for at, (_, codes) in categorical.items()}
        features = matrix[:, : len(self._numeric)]
        self._check_look_alikes(features, unmatched)
        if others:
            features = np.column_stack([features, *others.values()])
            features = features.take(np.argsort([*self._numeric, *others]), 1)
        labels = np.concatenate(self._labels) if self._labels else None
        weights = matrix[:, len(self._numeric)].copy() if self._weighed else None
        if weights is not None:
            problem = "the weight is negative; correct it, or give 0 to a row that must not count"
            sheet.note(lines[weights < 0], self._weighed[0], problem)
        times = matrix[:, len(self._numeric) + len(self._weighed)].copy() if self._timed else None
        if times is not None:
            sheet.note(lines[times < 0], self._timed[0], "the time is negative; correct it")
        table = File(
            path=sheet.path,
            form="table",
            label_source=self._label,
            columns=[self._names[at] for at in self._places],
            features=features,
            spellings={self._names[at]: spellings for at, (spellings, _) in categorical.items()},
            dates=[self._names[at] for at in self._dates],
            ids=id_columns.checked_ids(sheet, ids, lines) if ids else None,
            labels=matrix[:, -1] if self._measured else labels,
            lines=lines,
            weights=weights,
            times=times,
            notices=self._notices(ids, [at for at, (x, _) in categorical.items() if "NA" in x]),
        )
        return table, self._check_ends(
            matrix, lines, ids, [x for _, x in categorical.values()], labels
        )

    def _check_look_alikes(self, numbers: np.ndarray, unmatched: bool) -> None:
        sheet, places = self._sheet, {at: place for place, at in enumerate(self._numeric)}
        for at in (*self._judged, *(self._ignored if unmatched else ())):
            name, text = self._names[at], self._first.cells.to_series(at)
            if at in places and not np.isnan(values := numbers[:, places[at]]).all():
                found = id_columns.numbers_identify(name, values, text, unmatched)
            else:
                found = at not in self._dates and id_columns.texts_identify(name, text)
            if found:
                sheet.faults.forget(f", column {sheet.title(at)}")
                id_columns.note(sheet, at, at not in self._ignored, unmatched)

    def _check_ends(
        self,
        matrix: np.ndarray,
        lines: np.ndarray,
        ids: dict[int, pl.Series],
        codes: list[np.ndarray],
        labels: np.ndarray | None,
    ) -> int | None:
        """Notes a last row that is no data, or gives the number of a certain row of totals."""
        sheet = self._sheet

        def stands_out(row: int) -> bool:
            flags = [~text.str.contains(r"\d").to_numpy() for text in ids.values()]
            flags += [np.isnan(x) for x in codes] + ([] if labels is None else [labels == ""])
            flags += [x == x[row] for x in codes[:1] if len(x) > 20]
            return any(x[row] and x.sum() == 1 for x in flags)

        total = totals.find(matrix, stands_out)
        if total and total.certain and not sheet.total_row:
            return int(lines[total.row])
        last = self._last.cells.row(-1)
        single = [
            at for at, x in zip(self._categorical, codes, strict=True) if (x == x[-1]).sum() == 1
        ]
        named = [at for at in (*ids, *single) if canonical(last[at]).rstrip(":") in _SUMMARIES]
        is_note = (
            (" " in last[0] or not re.search(r"\w", last[0]))
            and notation.kinds(pl.Series(last[:1]))[0] == Kind.WORD
            and (0 in single or 0 not in self._categorical)
        )
        if named:  # it may sum up other rows than these
            sheet.note(lines[-1], named[0], f"the last row {_TOTALS}")
        elif total:
            sheet.note(lines[total.row], None, f"the row {_TOTALS}")
        elif is_note and self._places and last[1:] and not any(last[1:]):
            # Where values may be missing, it would pass for a row.
            sheet.note(lines[-1], 0, "the last row seems to be a note; remove it")
        return None

    def _notices(self, ids: dict[int, pl.Series], with_na: list[int]) -> list[str]:
        sheet, notices = self._sheet, self._empty.lines()
        if sheet.total_row:
            notices.append(f"{sheet.path}, row {sheet.total_row}: it holds totals, and is left out")
        if titles := list(map(sheet.title, self._dates)):
            shown = ", ".join(titles[:_SHOWN]) + ", …" * (len(titles) > _SHOWN)
            notices.append(f"{sheet.path} has columns of dates, read as days from 1970: {shown}")
        notices += [
            f"{sheet.path}, column {sheet.title(at)}: `NA` is read as a category; if it marks a "
            f"missing value, list it under `na_values` {STATE}"
            for at in with_na
        ]
        return notices + [
            f"{sheet.path}, column {sheet.title(at)}: some ids have {spelling}, and match only ids "
            "that are spelt the same"
            for at, text in ids.items()
            if (spelling := id_columns.unusual_spelling(text))
        ]


def apply_reading(sheet: Sheet, places: dict[str, int], categories: bool) -> list[int]:
    """Checks the columns that the owner lists. It takes the ignored ones out of `places`, and
    returns their positions."""
    reading = sheet.file.reading
    if reading.categorical and not categories:
        raise InputError(f"{sheet.path}: this job takes numbers alone; remove `categorical` for it")
    for key in ("categorical", "numeric", "ignore"):
        names = getattr(reading, key)
        for name, renamed in zip(names, reading.renamed(names), strict=True):
            if canonical(renamed) not in places:
                sheet.faults.add(
                    f"{sheet.path} has no feature column {name!r}; correct `{key}` {STATE}"
                )
    return sorted(places.pop(name) for name in reading.listed("ignore") if name in places)


def named_places(sheet: Sheet, left_out: list[int]) -> dict[str, int]:
    """Each named column's position, by the job's canonical name and in the file's order."""
    reading, places = sheet.file.reading, dict[str, int]()
    names, present = reading.renamed(sheet.names), set(map(canonical, sheet.names))
    for name in (name for name in reading.rename if canonical(name) not in present):
        sheet.faults.add(
            f"{sheet.path} has no column {name!r}; correct `rename` {STATE}, which maps the "
            "file's names to the job's"
        )
    for column in sorted(set(range(len(names))) - set(left_out)):
        first = places.setdefault(canonical(names[column]), column)
        if first != column:
            sheet.faults.add(
                f"{sheet.path}, row {sheet.rows_above}: columns {first + 1} and {column + 1} have "
                "the same name, letter case aside; rename or remove one"
            )
    return places


def take_id_columns(sheet: Sheet, places: dict[str, int], names: Sequence[str]) -> list[int]:
    """Takes them out of `places`, and returns their positions."""
    with Faults() as faults:
        for name in (name for name in names if canonical(name) not in places):
            near = difflib.get_close_matches(canonical(name), places, n=1)
            advice = (
                f"check data.id in the job, or give the file's name for it under `rename` {STATE}"
            )
            if len(places) < 2:
                advice = "check data.id, and that commas, semicolons or tabs separate the cells"
            elif near:
                advice = f"is it column {places[near[0]] + 1}? If so, {advice}"
            elif not sheet.file.reading.columns:
                advice += " (or all names under `columns`, if the file has no header)"
            row = f", row {sheet.rows_above}" * bool(sheet.rows_above)
            faults.add(f"{sheet.path}{row}: the header has no id column {name!r}; {advice}")
    return [places.pop(canonical(name)) for name in names]
