"""Turns a sheet's text cells into numbers, a block at a time. No message quotes a cell.

A table has one decimal mark. `1,234` and `1.234` can each be two numbers, so such a cell is read
only if other cells or the key `decimal` settle the mark.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from mpcnet.data.coding import MARKS
from mpcnet.data.tables import notation
from mpcnet.data.tables.notation import BY_MARK, Kind, Shows
from mpcnet.data.tables.sheet import Block, Sheet

LIMIT = 1e15

MISSING = (*MARKS, "none")  # among numbers and dates; elsewhere that is a usual word
NO_VALUE = (
    "the cell is empty or marks a missing value, or the row ends early; fill it in, remove the "
    "row, or set data.missing in the job"
)
STATE = "for this input in the party file"

_NAMES = {".": "point", ",": "comma"}
_EITHER = Shows.EITHER_POINT | Shows.EITHER_COMMA


class Numbers:
    """Collects the number columns of a sheet, and notes their faults there.

    The first `features` of them are a job's, and with `gaps` a missing value there becomes NaN.
    """

    def __init__(
        self, sheet: Sheet, columns: Sequence[int], features: int = 0, gaps: bool = False
    ) -> None:
        self._sheet, self._columns, self._features, self._gaps = sheet, columns, features, gaps
        self._parts: list[np.ndarray] = []
        self._shows: list[np.ndarray] = []  # the flags of each block, as columns × rows
        self._rows: list[np.ndarray] = []
        self._seen = np.zeros(len(columns), np.uint8)  # all flags of each column
        self._currencies: dict[int, str] = {}  # the first of each column

    def add(self, block: Block) -> None:
        height = len(block.rows)
        self._rows.append(block.rows)
        if not self._columns:
            self._parts.append(np.empty((height, 0)))
            return
        text = pl.concat([block.cells.to_series(column) for column in self._columns], rechunk=True)
        numbers = text.cast(pl.Float64, strict=False)
        values, shows = numbers.to_numpy(writable=True), np.zeros(len(text), np.uint8)
        unsettled = np.flatnonzero(self._seen & Shows.POINT == 0)
        if len(unsettled):
            some = text
            if len(unsettled) < len(self._columns):
                some = pl.concat([text.slice(at * height, height) for at in unsettled.tolist()])
            shows.reshape(-1, height)[unsettled] = notation.marks_shown(some, ".").reshape(
                -1, height
            )
        if numbers.null_count():
            others = np.flatnonzero(numbers.is_null())
            values[others], shows[others], currencies = notation.parse(text.gather(others))
            self._check_currencies(block, np.flatnonzero(shows & Shows.CURRENCY), currencies)
        if len(bad := np.flatnonzero(~(np.abs(values) <= LIMIT))):
            self._check_cells(block, bad, text.gather(bad), values[bad])
            values[bad], shows[bad] = np.nan, 0
        self._parts.append(values.reshape(-1, height).T)
        self._shows.append(shows.reshape(-1, height))
        self._seen |= np.bitwise_or.reduce(self._shows[-1], 1)

    def matrix(self) -> np.ndarray:
        """All rows, as float64 in C order. A cell with a fault is NaN."""
        matrix = np.empty((sum(map(len, self._parts)), len(self._columns)))
        end = len(matrix)
        while self._parts:  # each part is freed as it is copied
            part = self._parts.pop()
            matrix[end - len(part) : end] = part
            end -= len(part)
        self._rows = [np.concatenate(self._rows)]
        self._trust_typed_cells()
        mark = self._decimal_mark()
        for at in np.flatnonzero(self._seen & _EITHER).tolist():
            self._settle(at, matrix[:, at], mark)
        for at in np.flatnonzero(self._seen & Shows.PERCENT).tolist():
            percent = self._showing(at, Shows.PERCENT)
            if (others := ~percent & (np.abs(matrix[:, at]) > 0)).any():
                self._note(
                    min(others, percent, key=np.count_nonzero),
                    at,
                    "only some numbers of the column have a percent sign; write all alike",
                )
        return matrix

    def _showing(self, at: int, flags: int) -> np.ndarray:
        """Which cells of a column have any of these flags."""
        return np.asarray(np.concatenate([shows[at] for shows in self._shows]) & flags != 0)

    def _note(self, cells: np.ndarray, at: int, problem: str) -> None:
        self._sheet.note(self._rows[0][cells], self._columns[at], problem)

    def _note_cells(self, block: Block, cells: np.ndarray, problem: str) -> None:
        """`cells` are ascending places in the block's columns, taken one after another."""
        places, rows = np.divmod(cells, len(block.rows))
        columns, starts = np.unique(places, return_index=True)
        for at, some in zip(columns, np.split(rows, starts[1:]), strict=False):
            self._sheet.note(block.rows[some], self._columns[at], problem)

    def _check_cells(
        self, block: Block, cells: np.ndarray, text: pl.Series, values: np.ndarray
    ) -> None:
        """Note the faults of the cells that are not numbers within range."""
        feature = cells < self._features * len(block.rows)
        missing = feature & text.str.to_lowercase().is_in(MISSING).to_numpy()
        if not self._gaps:
            self._note_cells(block, cells[missing], NO_VALUE)
        cells, feature, values = cells[~missing], feature[~missing], values[~missing]
        text = text.filter(pl.Series(~missing))
        kinds, worded = notation.kinds(text), text.str.contains(r"^[\p{L}#]|^\D*$").to_numpy()
        other = f"or list the column under `categorical` or `ignore` {STATE}"
        plain = "not a number; save plain numbers, without units"
        problems = {
            "the cell is empty or the row ends early; fill it in or remove the row": text == "",
            f"beyond the limit of ±{LIMIT:g}; rescale the column": np.isfinite(values),
            "not a finite number; fill in a value or remove the row": (
                text.cast(pl.Float64, strict=False).is_not_null()
            ),
            f"a date or time where a number belongs; correct it, or list the column under "
            f"`ignore` {STATE}": kinds == Kind.DATE,
            f"text where a number belongs; correct it, {other}": worded & feature,
            "text where a number belongs; code it as a number": worded,
            f"{plain}, {other}": feature,
            plain: np.ones(len(cells), bool),
        }
        first = np.argmax([np.asarray(flags) for flags in problems.values()], 0)
        for number, problem in enumerate(problems):
            self._note_cells(block, cells[first == number], problem)

    def _check_currencies(self, block: Block, cells: np.ndarray, currencies: pl.Series) -> None:
        if not len(cells):
            return
        columns, starts, counts = np.unique(
            cells // len(block.rows), return_index=True, return_counts=True
        )
        firsts = map(self._currencies.setdefault, columns.tolist(), currencies.gather(starts))
        expected = pl.Series(list(firsts)).gather(np.repeat(np.arange(len(counts)), counts))
        problem = "the column has another currency above; convert its amounts to one"
        self._note_cells(block, cells[(currencies != expected).to_numpy()], problem)

    def _trust_typed_cells(self) -> None:
        """A number in a workbook or a Parquet file has a decimal point, and no zero at its end."""
        file = self._sheet.file
        for at in np.flatnonzero(self._seen & Shows.EITHER_POINT * file.converted).tolist():
            text = self._seen[at] & (Shows.LAST_ZERO | Shows.CURRENCY | Shows.COMMA)
            if not text or self._columns[at] in file.decimal_columns:
                self._seen[at] |= Shows.POINT
                for shows in self._shows:
                    shows[at, shows[at] & Shows.EITHER_POINT != 0] = Shows.POINT

    def _decimal_mark(self) -> str | None:
        """The stated decimal mark, or that of most cells. Cells with the other are faults."""
        cells = {
            mark: {at: self._showing(at, sure) for at in np.flatnonzero(self._seen & sure).tolist()}
            for mark, (sure, _) in BY_MARK.items()
        }
        stated = self._sheet.file.reading.decimal
        if stated is None and not all(cells.values()):
            return next((mark for mark in cells if cells[mark]), None)
        if stated is None:
            mark = max(cells, key=lambda x: sum(map(np.count_nonzero, cells[x].values())))
            row = min(self._rows[0][flags.argmax()] for flags in cells[mark].values())
            cause, advice = f"one in row {row} has a {_NAMES[mark]}", "use one decimal mark"
        else:
            mark = "." if stated == "point" else ","
            cause, advice = f"`decimal` is {stated} {STATE}", "correct one of the two"
        other = "," if mark == "." else "."
        for at, flags in cells[other].items():
            problem = f"this number is written for a decimal {_NAMES[other]}, but {cause}; {advice}"
            self._note(flags, at, problem)
        return mark

    def _settle(self, at: int, values: np.ndarray, mark: str | None) -> None:
        """Multiplies the numbers whose mark separates thousands, or notes that it is in doubt."""
        seen, sheet = int(self._seen[at]), self._sheet
        if sheet.file.reading.decimal is None and not seen & (Shows.POINT | Shows.COMMA):
            whole = np.abs(values[self._showing(at, Shows.UNMARKED)])
            # A writer of decimals gives 83.02 beside 950, or else 83.020 beside 950.000.
            grouped = bool(seen & Shows.LAST_ZERO) and bool((whole > 0).any())
            commas = sheet.separator == "," and not sheet.file.converted
            if mark is None and commas and seen & _EITHER == Shows.EITHER_COMMA:
                mark = "." if grouped else None
            elif mark is None and commas and seen & _EITHER == Shows.EITHER_POINT:
                mark = None if seen & Shows.CURRENCY or (whole >= 100).any() else "."
            if mark is None or (grouped and seen & BY_MARK[mark][1]):
                name = "comma" if seen & Shows.EITHER_COMMA else "point"
                self._note(
                    self._showing(at, _EITHER),
                    at,
                    f"the {name} may mark decimals or thousands, and the cells do not settle "
                    f"which; state `decimal: point` or `decimal: comma` {STATE}",
                )
                return
        assert mark is not None
        thousands = self._showing(at, _EITHER & ~BY_MARK[mark][1])
        values[thousands] = np.round(1000 * values[thousands], 2)  # a percentage has two decimals


class Unnamed:
    """Leaves out the columns without a name, once they prove to be empty or to count the rows."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self.columns = [
            column
            for column, name in enumerate(sheet.names)
            if not name or (name.startswith("Unnamed: ") and name[9:10].isdecimal())
        ]
        self._next: dict[int, int | None] = {}  # the count that is due, or None if empty

    def add(self, block: Block) -> None:
        for column in self.columns:
            text = block.cells.to_series(column)
            start = {"0": 0, "1": 1}.get(text[0]) if column == self.columns.index(column) else None
            due = self._next.setdefault(column, start)
            if due is None:
                wrong = text != ""
            else:
                wrong = text != pl.int_range(due, due + len(text), eager=True).cast(pl.String)
                self._next[column] = due + len(text)
            self._sheet.note(
                block.rows[wrong.to_numpy()][:1],
                column,
                "the column holds data but has no name; name it, or remove it (a pandas index: "
                "save with index=False)",
            )
