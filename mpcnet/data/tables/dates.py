"""Turns a column of dates or timestamps into days from 1970. No message quotes a cell.

A column has one format. It is read with each format that may be meant, and those that fit the most
cells must agree, so `01/02/2024` needs a cell such as `13/02/2024`, or the key `dates`.
"""

import numpy as np
import polars as pl

from mpcnet.data.tables import notation
from mpcnet.data.tables.cells import MISSING, NO_VALUE, STATE
from mpcnet.data.tables.sheet import Block, Sheet
from mpcnet.errors import InputError

# These are tried on a date in lower case, with dashes between its parts.
_CERTAIN = ("%Y-%m-%d", "%Y-%m", "%d-%B-%Y", "%B-%d-%Y", "%Y-%B-%d", "%B-%Y")
_EITHER = ("%d-%m-%Y", "%m-%d-%Y")
_TIMES = ("%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z", "%H:%M%#z", "%I:%M:%S%.f %p", "%I:%M %p")

_TIME = r"[ T,]+(\d{1,2}:\d\d.*)$"
_WEEKDAY = r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? "
_DAY = 86_400_000_000  # microseconds
_YEAR_1000 = -354_285  # days. `%Y` takes a year of two digits for one of the first century
_EXAMPLE = f'state `dates` {STATE}, such as "%d/%m/%Y" or "%m/%d/%Y"'


def _microseconds(text: pl.Series, form: str) -> np.ndarray:
    """Microseconds since 1970, in UTC if the text has an offset, and NaN for a misfit."""
    parsed = text.str.to_datetime(form, time_unit="us", strict=False)
    return parsed.dt.epoch("us").cast(pl.Float64).to_numpy()


def _time_of_day(text: pl.Series) -> np.ndarray:
    """The time of day in microseconds, or 0 for a cell that has none."""
    times = text.str.extract(_TIME).str.replace(r" ?(UTC|GMT)$", "Z")
    found = np.where(times.is_null(), 0, np.nan)
    for form in _TIMES:
        if len(rest := np.flatnonzero(np.isnan(found))):
            found[rest] = _microseconds("1970-01-01 " + times.gather(rest), f"%F {form}")
    return found


def _with_dashes(dates: pl.Series) -> pl.Series:
    dates = dates.str.to_lowercase().str.replace(_WEEKDAY, "").str.replace(r"\bsept\b", "sep")
    dates = dates.str.replace(r"(\d)(st|nd|rd|th)\b", "$1").str.replace(r"(\d)([a-z]+)", "$1-$2-")
    return dates.str.replace_all("[-/., 年月日]+", "-").str.strip_chars_end("-")


def _days(sheet: Sheet, text: pl.Series, forms: list[str | None]) -> list[np.ndarray]:
    """The cells under each format, with NaN where it does not fit. None is the stated format."""
    text = notation.plain(text)
    dates, time, found = text.str.replace(_TIME, ""), _time_of_day(text), []
    dashed = _with_dashes(dates)
    for form in forms:
        if form is not None:
            days = (_microseconds(dashed, form) + time) / _DAY
        else:
            stated = sheet.file.reading.dates or ""
            try:
                whole, apart = _microseconds(text, stated), _microseconds(dates, stated) + time
            except pl.exceptions.PolarsError:
                raise InputError(f"{sheet.path}: `dates` is no valid format; {_EXAMPLE}") from None
            days = np.where(np.isnan(whole), apart, whole) / _DAY
        found.append(np.where(days >= _YEAR_1000, days, np.nan))
    return found


def fit_statement(sheet: Sheet, text: pl.Series) -> bool:
    """Whether most of these cells are dates in the format that the owner states."""
    if sheet.file.reading.dates is None:
        return False
    (days,) = _days(sheet, text.filter(~text.str.to_lowercase().is_in(MISSING)), [None])
    return bool(2 * np.isfinite(days).sum() > len(days))


class Dates:
    """Collects one column, and notes its faults at the sheet."""

    def __init__(self, sheet: Sheet, column: int, gaps: bool) -> None:
        self._sheet, self._column, self._gaps = sheet, column, gaps
        forms = (None, *_CERTAIN) if sheet.file.reading.dates else (*_CERTAIN, *_EITHER)
        self._parts: dict[str | None, list[np.ndarray]] = {form: [] for form in forms}
        self._rows: list[np.ndarray] = []
        self._missing: list[np.ndarray] = []

    def add(self, block: Block) -> None:
        text = block.cells.to_series(self._column)
        self._rows.append(block.rows)
        self._missing.append(text.str.to_lowercase().is_in(MISSING).to_numpy())
        found = _days(self._sheet, text, list(self._parts))
        misfits = [np.isnan(days).sum() for days in found]
        self._parts = {
            form: [*parts, days]
            for (form, parts), days, count in zip(self._parts.items(), found, misfits, strict=True)
            if count == min(misfits)
        }

    def result(self) -> np.ndarray:
        """Each row's days, or NaN."""
        rows, missing = np.concatenate(self._rows), np.concatenate(self._missing)
        days, *others = map(np.concatenate, self._parts.values())
        if not self._gaps:
            self._sheet.note(rows[missing], self._column, NO_VALUE)
        if np.isnan(days).all():
            problem = (
                f"a date or time whose format is not known, or that lacks its century; {_EXAMPLE}, "
                "with %y for a year of two digits, or list the column under `ignore`"
            )
        else:
            problem = "not a date, or not written as the column's others are; correct it"
            if None in self._parts:
                problem = f"not a date in the format that `dates` states {STATE}; correct it"
        self._sheet.note(rows[np.isnan(days) & ~missing], self._column, problem)
        if others and None not in self._parts:
            self._sheet.note(
                rows[np.abs(np.array(others) - days).max(0) > 0],
                self._column,
                f"the day or the month may come first, and no cell settles which; {_EXAMPLE}",
            )
        return days
