"""Cuts a table's text into blocks of text cells.

Rows are numbered as a spreadsheet numbers them: from 1, with titles and empty rows counted.
Polars parses the cells. It is handed bytes, never a path, so it cannot fetch, glob or unpack
anything, and its messages, which quote cells, are never passed on. It cannot say in which row a
fault lies, so a block that it rejects is looked at again.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TextIO

import numpy as np
import numpy.typing as npt
import polars as pl

from mpcnet.data import file_memory
from mpcnet.data.faults import Faults
from mpcnet.data.tables.table_file import TableFile
from mpcnet.errors import InputError

MAX_ROWS = 100_000_000  # empty rows included
MAX_COLUMNS = 20_000
MAX_CELLS = 1_000_000_000
MAX_ROW_CHARACTERS = 4_000_000
MAX_NAME_CHARACTERS = 1000
MAX_TITLE_ROWS = 100

SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}  # rarest in text first
EMPTY_ROW = (
    "all cells are empty, and where rows are matched by position that is a person with no values; "
    "fill them in, set data.missing in the job, or delete the row if it is nobody's"
)

BLOCK_CHARACTERS = 8_000_000
_BLOCK_CELLS = 4_000_000
_TEXT_MEMORY, _CELL_MEMORY = 20, 48  # bytes for each character and cell, while a block is parsed
_SPARE_COLUMNS = 2  # room for separators that trail a row

# What a row of empty cells is: a blank line, or a person whose values are missing and either
# refused or filled in. It is a person wherever nothing but its position identifies a row.
EmptyRows = Literal["skip", "refuse", "keep"]


@dataclass(frozen=True, repr=False)
class Block:
    """Some rows of data: their trimmed cells, "" where blank, and their numbers."""

    cells: pl.DataFrame
    rows: np.ndarray


@dataclass(frozen=True, repr=False)
class Sheet:
    """A file's layout. `names` are the trimmed header cells, "" for a column that has no name."""

    file: TableFile
    separator: str
    names: list[str]
    rows_above: int  # the rows before the first that may hold data
    lines_above: int  # the same in lines, of which a quoted cell may span several
    empty_rows: EmptyRows = "skip"
    total_row: int = 0  # the number of a row that is left out
    unread: Sequence[int] = ()  # columns whose cells count as empty
    faults: Faults = field(default_factory=Faults)

    @property
    def path(self) -> Path:
        return self.file.path

    def note(self, rows: npt.ArrayLike, column: int | None, problem: str) -> None:
        """Notes a fault of these rows, if there are any; `column` counts from 0."""
        where = "" if column is None else f", column {self.title(column)}"
        self.faults.add_rows(str(self.path), rows, where, problem)

    def title(self, column: int) -> str:
        """How a message names a column."""
        return repr(name[:60]) if (name := self.names[column]) else str(column + 1)

    def blocks(self) -> Iterator[Block]:
        """The data rows in order. Raises InputError if there are none."""
        next_row, kept, found = self.rows_above + 1, 0, False
        held: list[Block] = []  # empty rows that count only if a row of data follows
        with self.file.open() as file:
            for _ in range(self.lines_above):
                file.readline()
            for text in pieces(self.file, file, _BLOCK_CELLS // (len(self.names) + 1)):
                parsed = (text.count("\n") + 1) * (len(self.names) + _SPARE_COLUMNS)
                file_memory.require(self.path, _TEXT_MEMORY * len(text) + _CELL_MEMORY * parsed)
                block, certain, height = self._rows(text, next_row)
                next_row += height
                kept += len(block.rows)
                if next_row - 1 > MAX_ROWS or kept * len(self.names) > MAX_CELLS:
                    raise InputError(
                        f"{self.path} is over the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} "
                        "cells; use a part of it"
                    )
                # What has been read is copied once more, when its blocks are joined.
                used = max(len(self.names) - len(self.file.reading.ignore), 1)
                file_memory.require(self.path, 9 * kept * used)
                if certain:
                    found, parts = True, [*held, Block(block.cells[:certain], block.rows[:certain])]
                    cells, rows = [x.cells for x in parts], [x.rows for x in parts]
                    yield self._checked(Block(pl.concat(cells), np.concatenate(rows)))
                    held.clear()
                if certain < len(block.rows):
                    held.append(Block(block.cells[certain:], block.rows[certain:]))
        if not found:
            raise InputError(f"{self.path} has no rows of data below its header")

    def _parse(self, text: str, first_row: int) -> pl.DataFrame:
        """Polars pads short rows to the width of its header, so it gets one of our own."""
        names = [f"c{column}" for column in range(len(self.names) + _SPARE_COLUMNS)]
        source = f"{self.separator.join(names)}\n{text}".encode()
        try:
            return pl.read_csv(source, separator=self.separator, infer_schema=False)
        except pl.exceptions.PolarsError:
            raise self._malformed(text, first_row) from None

    def _rows(self, text: str, first_row: int) -> tuple[Block, int, int]:
        """The rows that may be data, how many at their start are so for certain, and all rows."""
        cells = self._parse(text, first_row)
        width, raw, rows = len(self.names), cells.to_series(0), first_row + np.arange(len(cells))
        cells = cells.select(pl.all().str.strip_chars().fill_null(""))
        self.note(rows[any_filled(cells[:, width:])], None, self.too_wide)
        cells = cells[:, :width]
        keep = certain = any_filled(cells)
        if width == 1:  # there, "" is how a missing value is told from a blank line
            certain = certain | (raw == "").fill_null(False).to_numpy()
            keep = certain | (self.empty_rows != "skip")
        elif self.empty_rows != "skip" and not keep.all():
            # Polars gives the same cells for a blank line as for a row of separators.
            marked = self._parse(re.sub(r"(?m)^ *\n|^ +\Z", "x\n", text), first_row).to_series(0)
            keep = keep | (marked != "x").fill_null(True).to_numpy()
            certain = keep if self.empty_rows == "keep" else certain
        keep = keep & (rows != self.total_row)
        count = int(np.flatnonzero(certain[keep]).max(initial=-1)) + 1
        return Block(cells.filter(pl.Series(keep)), rows[keep]), count, len(rows)

    def _checked(self, block: Block) -> Block:
        if self.empty_rows == "refuse" and not (filled := any_filled(block.cells)).all():
            self.note(block.rows[~filled], None, EMPTY_ROW)
            if filled.any():
                block = Block(block.cells.filter(pl.Series(filled)), block.rows[filled])
        cells = block.cells
        if marks := self.file.reading.na_values:
            cells = cells.select(pl.all().replace(list(marks), ""))
        if self.unread:
            cells = cells.with_columns(pl.lit("").alias(f"c{column}") for column in self.unread)
        return Block(cells, block.rows)

    @property
    def too_wide(self) -> str:
        """The fault of a row that has too many cells."""
        advice = " under `columns`" * bool(self.file.reading.columns)
        return (
            f"more cells than the table's {len(self.names)} columns; name every column{advice}, "
            f"and quote cells that hold {SEPARATORS.get(self.separator, 'separators')}"
        )

    def _malformed(self, text: str, first_row: int) -> InputError:
        cell = f'(?:"[^"]*(?:""[^"]*)*"|[^"\n{self.separator}]*)'
        well_quoted = re.compile(f"{cell}(?:[{self.separator}]{cell})*+(?:\n|\\Z)")
        row, start = first_row, 0
        while start < len(text) and (match := well_quoted.match(text, start)):
            outside_quotes = "".join(match[0].split('"')[::2])
            if outside_quotes.count(self.separator) >= len(self.names) + _SPARE_COLUMNS:
                return InputError(f"{self.path}, row {row}: {self.too_wide}")
            row, start = row + 1, match.end()
        return InputError(
            f"{self.path}, row {row}: a quotation mark is misplaced or never closed; put quotes "
            "right around the whole cell, and double those inside it"
        )


def any_filled(cells: pl.DataFrame) -> np.ndarray:
    return cells.select(pl.any_horizontal(pl.all() != "")).to_series().to_numpy()


def pieces(source: TableFile, file: TextIO, most_lines: int) -> Iterator[str]:
    """The rest of the file in pieces of bounded size that end outside quotes."""
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
    while True:
        piece, size = [], 0
        for line in itertools.islice(lines, most_lines):
            piece.append(line)
            size += len(line)
            if size > BLOCK_CHARACTERS:
                break
        if not piece:
            return
        if max(map(len, piece)) > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{source.path} has a row over the limit of {MAX_ROW_CHARACTERS:,} characters; "
                "is it a CSV file?"
            )
        text = "".join(piece)
        if text.count('"') % 2:
            text += _rest_of_cell(lines)
        yield without_nul(source, text)


def without_nul(file: TableFile, text: str) -> str:
    if "\0" in text:
        raise file.not_text("holds NUL bytes, so it is damaged or not UTF-8 text")
    return text


def _rest_of_cell(lines: Iterator[str]) -> str:
    """The lines up to the one that closes an open quote. If none does, the parser will object."""
    rest, size = [], 0
    for line in lines:
        rest.append(line)
        size += len(line)
        if line.count('"') % 2 or size > MAX_ROW_CHARACTERS:
            break
    return "".join(rest)
