"""Which columns of a sheet hold categories or dates, and the cells of the former.

A column holds categories if its owner says so, or if it has words alone. One that mixes words and
numbers is refused, so a typo or a unit never turns numbers into categories. No message quotes a
cell.
"""

from collections.abc import Collection, Sequence

import numpy as np
import polars as pl

from mpcnet.data import coding
from mpcnet.data.coding import MARKS, MAX_CATEGORIES, MAX_CHARACTERS
from mpcnet.data.tables import dates, notation
from mpcnet.data.tables.cells import MISSING, NO_VALUE, STATE
from mpcnet.data.tables.notation import Kind
from mpcnet.data.tables.sheet import Block, Sheet

MAX_UNSTATED = 100  # categories in a column that is not listed as categorical

_JUDGED = 1000  # rows
_FEW = 5  # so many categories are never too many
_SENTENCE = 4  # words
_CODE = "NA"  # a mark of a missing value, and the code of North America and of Namibia
_LIST = f"list the column under `categorical` or `ignore` {STATE}"


def column_kinds(sheet: Sheet, block: Block, columns: Sequence[int]) -> dict[int, Kind]:
    """WORD, DATE or NUMBER for each column, by most of its first cells."""
    if not columns:
        return {}
    samples = [block.cells.to_series(column).head(_JUDGED) for column in columns]
    kinds = notation.kinds(pl.concat(samples)).reshape(len(columns), -1)
    found = dict.fromkeys(columns, Kind.NUMBER)
    for column, text, cells in zip(columns, samples, kinds, strict=True):
        if (cells == Kind.MISSING).all():
            text = block.cells.to_series(column)
            text = text.filter(~text.str.to_lowercase().is_in(MISSING)).head(_JUDGED)
            cells = notation.kinds(text) if len(text) else cells[:0]
        counts = np.bincount(cells, minlength=len(Kind))
        words, filled = counts[Kind.WORD], len(cells) - counts[Kind.MISSING]
        if words and text.filter(pl.Series(cells == Kind.WORD)).str.contains(r"\d").any():
            words += counts[Kind.QUANTITY]  # as `2 years` beside `10+ years`
        elif words and counts[Kind.NUMBER] + counts[Kind.DATE]:
            none = (text.str.to_lowercase() == "none").sum()
            words, filled = words - none, filled - none
        if 2 * counts[Kind.DATE] > filled or dates.fit_statement(sheet, text):
            found[column] = Kind.DATE
        elif 2 * words > filled:
            found[column] = Kind.WORD
    return found


class Categories:
    """Collects one column, and notes its faults at the sheet.

    Unless it is `stated` to hold categories, it must look so. `known` has those of training, for a
    `test` or `predict` table.
    """

    def __init__(
        self, sheet: Sheet, column: int, stated: bool, gaps: bool, known: Collection[str] | None
    ) -> None:
        self._sheet, self._column, self._stated, self._gaps = sheet, column, stated, gaps
        self._known, self._limit = known, MAX_CATEGORIES if stated else MAX_UNSTATED
        self._spellings: dict[str, int] = {}
        self._keys: set[str] = set()
        self._codes: list[np.ndarray] = []
        self._rows: list[np.ndarray] = []

    def add(self, block: Block) -> None:
        text = block.cells.to_series(self._column)
        self._rows.append(block.rows)
        if len(self._keys) > self._limit:
            self._codes.append(np.full(len(text), np.nan))
            return
        distinct = text.unique(maintain_order=True)
        missing = distinct.str.to_lowercase().is_in(MARKS) & (distinct != _CODE)

        def note(flags: pl.Series, problem: str) -> None:
            if flags.any():
                cells = text.is_in(distinct.filter(flags).implode()).to_numpy()
                self._sheet.note(block.rows[cells], self._column, problem)

        for spelling in distinct.filter(~missing):
            self._spellings.setdefault(spelling, len(self._spellings))
            self._keys.add(coding.key(spelling))
            if len(self._keys) > self._limit:
                row = block.rows[(text == spelling).to_numpy().argmax()]
                self._too_many(row, f"over the limit of {self._limit:,} categories")
                self._codes.append(np.full(len(text), np.nan))
                return
        if not self._gaps:
            note(missing, NO_VALUE)
        if not self._stated:
            values = np.isin(notation.kinds(distinct), [Kind.NUMBER, Kind.DATE, Kind.GARBLED])
            note(pl.Series(values), f"a number or date stands among words; correct it, or {_LIST}")
        note(
            distinct.str.len_chars() > MAX_CHARACTERS,
            f"over the limit of {MAX_CHARACTERS} characters for a category; shorten it, or list "
            f"the column under `ignore` {STATE}",
        )
        codes = text.replace_strict(self._spellings, default=None, return_dtype=pl.Float64)
        self._codes.append(codes.to_numpy())

    def result(self) -> tuple[list[str], np.ndarray]:
        """The distinct spellings, and each row's place among them, or NaN."""
        spellings, codes = list(self._spellings), np.concatenate(self._codes)
        if _CODE in spellings and not self._has_code():
            place = spellings.index(_CODE)
            if not self._gaps:
                self._sheet.note(np.concatenate(self._rows)[codes == place], self._column, NO_VALUE)
            codes = np.where(codes == place, np.nan, codes - (codes > place))
            del spellings[place]
        spellings = self._with_one_typography(spellings)
        count, row = len(set(map(coding.key, spellings))), max(self._sheet.rows_above, 1)
        if not self._stated and _FEW < count <= self._limit:
            times = np.bincount(codes[~np.isnan(codes)].astype(np.intp), minlength=len(spellings))
            single = (x for x, rows in zip(spellings, times, strict=True) if rows == 1)
            if count > times.sum() // 2:
                self._too_many(row, "more than half as many values as rows with one")
            elif sum(len(x.split()) >= _SENTENCE for x in single) > max(count // 2, _FEW):
                self._too_many(row, "many sentences that no second row has")
        return spellings, codes

    def _with_one_typography(self, spellings: list[str]) -> list[str]:
        """Of `18-25` and `18–25`, the one that training had, or else the first, stands for both."""
        known = list(self._known or ())
        plain = map(coding.key, notation.plain(pl.Series([*known, *spellings], dtype=pl.String)))
        firsts: dict[str, str] = {}
        found = list(map(firsts.setdefault, plain, [*known, *spellings]))[len(known) :]
        kept = set(map(coding.key, known))
        return [
            own if coding.key(own) in kept or coding.key(own) == coding.key(first) else first
            for own, first in zip(spellings, found, strict=True)
        ]

    def _has_code(self) -> bool:
        """Whether `NA` is a category here, and not a missing value."""
        if self._known is not None:
            return _CODE in self._known
        others = [spelling for spelling in self._spellings if spelling != _CODE]
        return notation.are_codes(others) if others else self._stated

    def _too_many(self, row: int, problem: str) -> None:
        advice = (
            f"list it under `ignore` {STATE}, under `categorical` or `numeric` if it is a feature, "
            "or name it as data.id"
        )
        advice = "group its values" if self._stated else advice
        problem = f"the column has {problem}, as names or free text do; {advice}"
        self._sheet.note(row, self._column, problem)
