"""Reads the texts of a table, with their ids and labels. No message quotes a cell.

Prose holds every separator, and stray quotation marks. So the separator and the header are those
that show the columns that the job names, and a quotation mark counts only at the start of a cell.
"""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import polars as pl

from mpcnet.config.column_names import canonical
from mpcnet.config.data_section import Data
from mpcnet.config.table_options import Reading
from mpcnet.data import file_memory
from mpcnet.data.file_contents import File
from mpcnet.data.tables import header, id_columns, reader
from mpcnet.data.tables import sheet as sheets
from mpcnet.data.tables.cells import Numbers
from mpcnet.data.tables.sheet import Block, Sheet
from mpcnet.data.tables.table_file import TableFile
from mpcnet.errors import InputError

_NONE = "\x1f"  # the separator of a table with one column


def read_texts(
    path: Path, data: Data, label: str | None, measured: bool, reading: Reading | None = None
) -> File:
    """Texts stay as they are. Where owners split the columns, one may have the labels alone."""
    assert data.text is not None
    wanted = list(data.text)
    source = TableFile(path, reading, (*wanted, *data.id_columns, label))
    with source.open() as file:
        head = "".join(itertools.islice(_lines(source, file), sheets.MAX_TITLE_ROWS + 1))
    found = _header(source, head, wanted)
    if found is None and label and data.split == "columns" and len(data.owners) > 1:
        wanted, found = [], _header(source, head, [label])
    if found is None:
        names = " and ".join(map(repr, data.text))
        raise InputError(
            f"{path} has no header with {names} in its first {sheets.MAX_TITLE_ROWS} rows; start "
            "the table with a row that names each column, list the names under `columns` for this "
            "input in the party file, or correct data.text in the job"
        )
    with found[0].faults:
        return _read(*found, wanted, data, label, measured)


def _read(
    sheet: Sheet, spaced: bool, wanted: list[str], data: Data, label: str | None, measured: bool
) -> File:
    used = {canonical(name) for name in (*wanted, *data.id_columns, label) if name}
    names = sheet.file.reading.renamed(sheet.names)
    unused = [at for at, name in enumerate(names) if canonical(name) not in used]
    places = reader.named_places(sheet, unused)
    id_at = reader.take_id_columns(sheet, places, data.id_columns)
    label_at = None if label is None else places.get(canonical(label))
    columns = [places[canonical(name)] for name in wanted]
    needed = sorted(at for at in (*columns, *id_at, label_at) if at is not None)
    judged = [at for at in unused if names[at] and data.by_position and data.match is None]
    rows = dict(_rows(sheet, spaced, [*needed, *judged], needed[-1], data.by_position))
    if not rows:
        raise InputError(f"{sheet.path} has no rows of data below its header")
    lines = np.array(list(rows))
    cells = dict(zip([*needed, *judged], zip(*rows.values(), strict=True), strict=True))

    def trimmed(column: int) -> pl.Series:
        return pl.Series(cells[column], dtype=pl.String).str.strip_chars()

    for at in (at for at in judged if id_columns.texts_identify(names[at], trimmed(at))):
        id_columns.note(sheet, at, feature=False, unmatched=True)
    labels = None if label_at is None else trimmed(label_at).to_numpy()
    if measured and label_at is not None:
        numbers = Numbers(sheet, [label_at])
        every = {str(at): trimmed(label_at) for at in range(label_at + 1)}
        numbers.add(Block(pl.DataFrame(every), lines))
        labels = numbers.matrix()[:, 0]
    texts = np.array([cells[column] for column in columns], object).reshape(-1, len(lines)).T
    parts = {at: trimmed(at) for at in id_at}
    ids = id_columns.checked_ids(sheet, parts, lines) if parts else None
    return File(sheet.path, "text", texts, ids, labels, label, lines)


def _lines(source: TableFile, file: TextIO) -> Iterator[str]:
    while line := file.readline(sheets.MAX_ROW_CHARACTERS):
        file_memory.require(source.path, 4 * len(line) + 256)  # as Python's strings in a row
        yield sheets.without_nul(source, line)


def _header(file: TableFile, head: str, wanted: Sequence[str]) -> tuple[Sheet, bool] | None:
    """The first row that names the columns, and whether spaces follow its separators."""
    names, found, reading = set(map(canonical, wanted)), [], file.reading
    if reading.columns:
        named = names <= set(map(canonical, reading.renamed(reading.columns)))
        return (_with_stated_names(file, head), False) if named else None
    for separator in (",",) if file.converted else (_NONE, *sheets.SEPARATORS):
        for place, row in enumerate(header.split_rows(head, separator)):
            alone = len(row.cells) == 1
            if (file.converted or alone == (separator == _NONE)) and names <= set(
                map(canonical, reading.renamed(row.cells))
            ):
                # A title may be the column's name. Then the header is right below it.
                rank = place + 1.5 * alone
                found.append((rank, Sheet(file, separator, row.cells, row.number, row.last_line)))
                break
    if not found:
        return None
    sheet = min(found, key=lambda entry: entry[0])[1]
    line = io.StringIO(head).readlines()[sheet.lines_above - 1]
    return sheet, f"{sheet.separator} " in line and not file.converted


def _with_stated_names(file: TableFile, head: str) -> Sheet:
    """The separator is the one that splits the most rows into as many cells as there are names."""
    count = len(file.reading.columns)
    separators = (",",) if file.converted else (_NONE,) if count == 1 else sheets.SEPARATORS
    splits = {separator: header.split_rows(head, separator) for separator in separators}
    separator = max(splits, key=lambda x: sum(len(row.cells) == count for row in splits[x]))
    if not splits[separator]:
        raise InputError(f"{file.path} has no table in its first rows; is it empty?")
    return header.with_stated_names(file, separator, splits[separator])


def _rows(
    sheet: Sheet, spaced: bool, columns: list[int], last: int, by_position: bool
) -> Iterator[tuple[int, list[str]]]:
    """The number of each row of data, and its cells in these columns. It must reach column `last`.

    Where rows are matched `by_position`, an empty row counts if a row of data follows it.
    """
    width = max(at + 1 for at, name in enumerate(sheet.names) if name)
    number, empty = sheet.rows_above, list[int]()
    with sheet.file.open() as file:
        lines = itertools.islice(_lines(sheet.file, file), sheet.lines_above, None)
        rows = csv.reader(lines, delimiter=sheet.separator, skipinitialspace=spaced, strict=True)
        try:
            for number, cells in enumerate(rows, sheet.rows_above + 1):
                if sheet.separator == _NONE and cells:
                    cells = [_NONE.join(cells)]
                if number > sheets.MAX_ROWS:
                    raise InputError(f"{sheet.path} is over the limit of {sheets.MAX_ROWS:,} rows")
                # With one column, "" is how an empty text is told from an empty row.
                if not any(map(str.strip, cells)) and (width > 1 or cells != [""]):
                    if by_position and (width == 1 or len(cells) > 1):
                        empty.append(number)
                    continue
                yield from ((row, [""] * len(columns)) for row in empty)
                empty.clear()
                if any(map(str.strip, cells[width:])):
                    sheet.note(number, None, sheet.too_wide)
                if len(cells) <= last:
                    problem = "the row ends early; fill it in, or quote a text that spans lines"
                    sheet.note(number, last, problem)
                yield number, [cells[at] if at < len(cells) else "" for at in columns]
        except csv.Error:
            raise InputError(
                f"{sheet.path}, row {number + 1}: a quotation mark is misplaced or never closed, "
                f"or a cell is over the limit of {csv.field_size_limit():,} characters; put quotes "
                "right around the whole cell, and double those inside it"
            ) from None
