"""Finds a table's separator and header, from its first rows as `csv` splits them."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mpcnet.config.column_names import canonical
from mpcnet.data.tables import notation
from mpcnet.data.tables import sheet as sheets
from mpcnet.data.tables.sheet import SEPARATORS, Sheet
from mpcnet.data.tables.table_file import TableFile
from mpcnet.errors import InputError

_COMPARED = 40  # rows that a header is compared with
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*(e[-+]?\d+)?")
_VALUE_WORD = re.compile(r"[-+]?(inf|infinity|nan)|#?n/?a|null|none|true|false|yes|no|[-?]")
_AMOUNT, _DATE = re.compile(notation.AMOUNT), re.compile(notation.DATE)
_YEAR = re.compile(r"(19|20)\d\d")


@dataclass(frozen=True, eq=False, repr=False)
class _Row:
    number: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def is_value(cell: str) -> bool:
    """Whether a trimmed cell reads as data, good or bad, rather than as a column's name."""
    cell = cell.lower()
    return bool(_NUMBER.fullmatch(cell) or _VALUE_WORD.fullmatch(cell) or _AMOUNT.match(cell))


def find_table(file: TableFile, expected: Collection[str]) -> Sheet:
    """The layout of a file that must have a header, in which `expected` names may stand."""
    path, (separator, head) = file.path, _read_head(file)
    if file.headed:
        return _with_header(file, separator, head[0])
    if file.reading.columns:
        return with_stated_names(file, separator, head)
    wanted = file.reading.own_names(expected)
    full = _full_rows(head)
    # Below the first full row, a name such as 2024 is far more likely to be a value.
    words = {name for name in wanted if not is_value(name)}

    def is_named(row: _Row) -> bool:
        """A name that recurs in its column is a value, as `y` is among `y` and `n`."""
        names = wanted if row is full[0] else words
        others = [other.cells for other in full if other.cells != row.cells]
        return any(
            canonical(cell) in names and [cell] not in (cells[at : at + 1] for cells in others)
            for at, cell in enumerate(row.cells)
        )

    named = next(filter(is_named, (*full, *head)), None)
    if named not in full and named is not None and named.filled == 1:  # a title
        named = None
    header = named or full[0]
    for row in head[: head.index(header) + (named is None)]:
        filled = [cell for cell in row.cells if cell]
        fractions = any(_NUMBER.fullmatch(cell) and not cell.isdecimal() for cell in filled)
        if (row in full and fractions) or (len(filled) > 1 and all(map(is_value, filled))):
            raise _no_header(path, row, head)
    if named is None and _is_data(header, head[head.index(header) + 1 :]):
        raise _no_header(path, header, head)
    return _with_header(file, separator, header)


def find_matrix(file: TableFile) -> Sheet:
    """The layout of a file of numbers, whose header is optional. No row with a value is skipped."""
    path, (separator, head) = file.path, _read_head(file)
    if file.headed:
        return _with_header(file, separator, head[0])
    if file.reading.columns:
        return with_stated_names(file, separator, head)
    header = _full_rows(head)[0]
    above = head[: head.index(header) + 1]
    if not any(is_value(cell) or _is_mistyped(cell) for row in above for cell in row.cells):
        return _with_header(file, separator, header)
    first = head[0].cells
    counts = len(first) > 1 and first == [str(column) for column in range(len(first))]
    if counts and not all(cell.lstrip("-").isdecimal() for row in head for cell in row.cells):
        raise InputError(
            f"{path}, row {head[0].number}: a row that counts up from 0 may be a header or data; "
            "give the columns names, or save without a header (header=False in pandas)"
        )
    if not any(map(is_value, first)) and len(above) > 1:
        raise InputError(
            f"{path}, row {head[0].number}: neither a name for each column nor a row of numbers; "
            "remove it, or name each column in words"
        )
    width = max(column + 1 for column, cell in enumerate(header.cells) if cell)
    return Sheet(file, separator, [""] * width, 0, 0)


def with_stated_names(file: TableFile, separator: str, head: list[_Row]) -> Sheet:
    """The layout under `columns`. A first row with those very names is a header all the same."""
    names, width = list(file.reading.columns), max(len(row.cells) for row in head)
    if width < len(names):
        raise InputError(
            f"{file.path} has {width:,} columns, but `columns` names {len(names):,}; correct that "
            "for this input in the party file"
        )
    if [canonical(cell) for cell in head[0].cells if cell] == list(map(canonical, names)):
        return _with_header(file, separator, head[0])
    return Sheet(file, separator, names, 0, 0)


def _is_data(row: _Row, below: list[_Row]) -> bool:
    """Whether a row that has none of the job's names is like the rows below it."""
    if all(is_value(cell) for cell in row.cells if cell):
        return True
    others = (x.cells for x in below[:_COMPARED] if x.cells != row.cells)
    columns = zip(row.cells, itertools.zip_longest(*others, fillvalue=""), strict=False)
    over_values, repeated = [], []
    for cell, column in ((cell, list(filter(None, column))) for cell, column in columns if cell):
        if 2 * sum(map(_is_value_or_date, column)) > len(column):
            over_values.append(cell)
        else:
            repeated.append(cell in column)
    if not over_values:
        return sum(repeated) >= max(len(repeated) / 2, 2)
    numbered = all(cell.isdecimal() for cell in over_values) and len(over_values) > 1
    if numbered and not any(repeated):  # names such as 2023 and 2024
        steps = {float(b) - float(a) for a, b in itertools.pairwise(over_values)}
        if steps == {1} or all(_YEAR.fullmatch(cell) for cell in over_values):
            return False
    return all(map(_is_value_or_date, over_values))


def _is_value_or_date(cell: str) -> bool:
    return is_value(cell) or bool(_DATE.match(cell.lower()))


def _is_mistyped(cell: str) -> bool:
    """Digits without a letter, as in `5%` or `1 000`, are a bad value and no name."""
    return any(map(str.isdecimal, cell)) and not any(map(str.isalpha, cell))


def _no_header(path: Path, row: _Row, head: list[_Row]) -> InputError:
    above = head[: head.index(row)]
    if above and 1 < above[-1].filled < row.filled and not any(map(is_value, above[-1].cells)):
        return InputError(
            f"{path}, row {row.number}: more cells than row {above[-1].number} has names; name "
            "every column, and quote cells that hold a separator"
        )
    return InputError(
        f"{path}, row {row.number}: values stand where the header belongs; "
        "the file has no header, so list its columns' names under `columns` for this input in the "
        "party file, or start it with a row that names them in words"
    )


def _with_header(file: TableFile, separator: str, header: _Row) -> Sheet:
    if max(map(len, header.cells)) > sheets.MAX_NAME_CHARACTERS:
        raise InputError(
            f"{file.path}, row {header.number}: a column's name is over the limit of "
            f"{sheets.MAX_NAME_CHARACTERS:,} characters; shorten it, or check the separator and "
            "quotes"
        )
    return Sheet(file, separator, header.cells, header.number, header.last_line)


def _full_rows(head: list[_Row]) -> list[_Row]:
    """The rows that fill too much of the table's width to be a title. There is at least one."""
    usual = _usual_fill(head)
    unnamed_index = [row for row in head if not row.cells[0] and row.filled == usual - 1]
    return [row for row in head if row.filled >= usual or row in unnamed_index]


def _usual_fill(head: list[_Row]) -> int:
    """How many cells a row of data fills, judged by the last rows, which are past any title."""
    counts = sorted(row.filled for row in head[-min(len(head) // 2 + 1, 9) :])
    return counts[len(counts) // 2] if counts else 0


def _read_head(source: TableFile) -> tuple[str, list[_Row]]:
    """The separator, and the first rows that are not empty."""
    path = source.path
    with source.open() as file:
        pieces = sheets.pieces(source, file, sheets.MAX_TITLE_ROWS + 20)
        text = next(pieces, "")
    splits = {separator: split_rows(text, separator) for separator in SEPARATORS}

    def merit(separator: str) -> tuple[bool, float]:
        head = splits[separator]
        cells = [cell for row in head[-9:] for cell in row.cells[:200] if cell]
        return _usual_fill(head) > 1, sum(map(is_value, cells)) / max(len(cells), 1)

    separator = max(SEPARATORS, key=merit)
    if source.converted or not merit(separator)[0]:
        separator = ","
    head = splits[separator]
    if not head:
        raise InputError(
            f"{path} has no table in its first {sheets.MAX_TITLE_ROWS} rows; is it empty?"
        )
    if max(len(row.cells) for row in head) > sheets.MAX_COLUMNS:
        raise InputError(f"{path} is over the limit of {sheets.MAX_COLUMNS:,} columns; use fewer")
    return separator, head


def split_rows(text: str, separator: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = []
    with contextlib.suppress(csv.Error):  # a cell too long: likely not this file's separator
        for number, cells in enumerate(reader, 1):
            rows.append(_Row(number, reader.line_num, [cell.strip() for cell in cells]))
    return [row for row in rows if row.filled]
