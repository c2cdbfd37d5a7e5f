"""A table's file as text, so that all formats are read by the same rules.

A workbook's sheet or a Parquet file is turned into CSV in memory. The libraries are handed bytes,
never a path, and their messages, which may quote cells, are never passed on.
"""

import codecs
import contextlib
import gzip
import io
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import polars as pl

from mpcnet.config.column_names import canonical
from mpcnet.config.table_options import PARQUET, WORKBOOKS, Reading, table_suffix
from mpcnet.data import file_memory
from mpcnet.data.faults import Faults
from mpcnet.data.tables import unpacking
from mpcnet.data.tables.workbook_extent import extents
from mpcnet.errors import InputError

if TYPE_CHECKING:
    from fastexcel import ExcelReader, ExcelSheet

MAX_BYTES = 32 * 2**30  # of a gzipped file also unpacked
MAX_WORKBOOK_BYTES = 2**30  # unpacked
MAX_CONVERTED_CELLS = 200_000_000
MAX_CONVERTED_TEXT = 4 * 2**30  # bytes, with a text counted in every cell that repeats it
MAX_EMPTY_CELLS = 20_000_000  # of a sheet, up to its last row and column with a value

_OTHER_FORMATS = (".json", ".npy", ".npz", ".gz", ".zip", ".numbers", ".ods", ".xlsb")
_XLS = b"\xd0\xcf\x11\xe0"  # how the old format starts
# While a file is converted: the bytes of memory for each cell, and the copies of its text.
_PARQUET_MEMORY, _WORKBOOK_MEMORY = (48, 4), (176, 7)
_HEAD_MEMORY = 16 << 20  # bytes, to look at a table's first rows
_SLICE_CELLS, _SLICE_ROWS = 500_000, 4096  # the least that is turned into text at a time
_INDEX = "__index_level_0__"  # of pandas
_TOP = 101  # rows in which a header may stand
_STATE = "state its encoding under `inputs`, as in {path: FILE, encoding: cp1252} or utf-16"


class _Unpacked(gzip.GzipFile):
    """A decompressed stream that enforces the limit on a file's size."""

    def read1(self, size: int = -1) -> bytes:
        content = super().read1(size)
        if self.tell() > MAX_BYTES:
            limit = f"{MAX_BYTES >> 30} GiB, unpacked"
            raise InputError(f"{self.name} is over the limit of {limit}; use a part of it")
        return content


class TableFile:
    """`converted` says that commas separate the cells, and `headed` that row 1 is the header.

    The names that are `expected` in the header tell a workbook's table from its other sheets.
    """

    def __init__(
        self, path: Path, reading: Reading | None = None, expected: Iterable[str | None] = ()
    ) -> None:
        self.path, self.reading = path, reading or Reading()
        self._expected = self.reading.own_names(name for name in expected if name)
        self.decimal_columns: set[int] = set()  # those of Parquet's type Decimal, once it is read
        self.headed = path.suffix.lower() in PARQUET
        self.converted = self.headed or path.suffix.lower() in WORKBOOKS

    def not_text(self, cause: str) -> InputError:
        return InputError(f'{self.path} {cause}; save it as "CSV UTF-8", or {_STATE}')

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        path, encoding = self.path, codecs.lookup(self.reading.encoding or "utf-8").name
        if table_suffix(path) in _OTHER_FORMATS:
            raise InputError(f"{path} is not a CSV, TSV, xlsx or Parquet file; save it as one")
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"{path} is not a regular file; name a CSV file")
            if status.st_size > MAX_BYTES:
                raise self._too_large(f"{MAX_BYTES >> 30} GiB")
            file_memory.require(path, _HEAD_MEMORY)
            stream = self._stream()
            with io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding) as file:
                yield file
        except UnicodeError:
            raise self.not_text(f"is not {self.reading.encoding or 'UTF-8'} text") from None
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(f"{path} is damaged or no gzip file; pack or copy it again") from None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None

    def _stream(self) -> "io.BytesIO | io.BufferedReader | _Unpacked":
        if self.converted:
            return io.BytesIO(self._csv)
        return _Unpacked(self.path) if self.path.suffix.lower() == ".gz" else self.path.open("rb")

    @cached_property
    def _csv(self) -> bytes:
        file_memory.require(self.path, self.path.stat().st_size)
        content, text = self.path.read_bytes(), io.BytesIO()
        for cells in self._parquet(content) if self.headed else [self._workbook(content)]:
            header = self.headed and not text.tell()
            cells.write_csv(text, include_header=header, null_value='""' * self.headed)
        return text.getvalue()

    def _too_large(self, limit: str) -> InputError:
        return InputError(f"{self.path} is over the limit of {limit}; use a part of it")

    def _check_size(self, cells: int) -> None:
        if cells > MAX_CONVERTED_CELLS:
            raise self._too_large(
                f"{MAX_CONVERTED_CELLS:,} cells for its format (CSV may have more)"
            )

    def _require_memory(self, cells: int, text: int) -> None:
        if text > MAX_CONVERTED_TEXT:
            raise self._too_large(f"{MAX_CONVERTED_TEXT >> 30} GiB of text, unpacked")
        cell_bytes, copies = _PARQUET_MEMORY if self.headed else _WORKBOOK_MEMORY
        file_memory.require(self.path, cell_bytes * cells + copies * text)

    def _tried(self, kind: str, content: bytes, limit: int) -> int:
        if (text := unpacking.text_bytes(kind, content, limit)) is None:
            raise InputError(
                f"{self.path} is damaged, or unpacks to more than the limit of {limit >> 30} GiB "
                "or this machine's memory; save it as CSV, or use a part of it"
            )
        return text

    def _parquet(self, content: bytes) -> Iterator[pl.DataFrame]:
        """Its cells as text, in at least one slice of rows."""
        try:
            frame = pl.scan_parquet(io.BytesIO(content))
            schema = frame.collect_schema()
            self._check_size(cells := frame.select(pl.len()).collect().item() * len(schema))
            ignored = {*self.reading.own_names(self.reading.ignore), canonical(_INDEX)}
            odd = [name for name, kind in schema.items() if not _is_plain(kind)]
            with Faults() as faults:
                for name in (name for name in odd if canonical(name) not in ignored):
                    faults.add(
                        f"{self.path}, column {name[:60]!r}: holds neither numbers nor text; "
                        "convert it, or list it under `ignore` for this input"
                    )
            self._require_memory(cells, 0)
            if any(kind in (pl.String, pl.Categorical, pl.Enum) for kind in schema.values()):
                self._require_memory(cells, self._tried("parquet", content, MAX_CONVERTED_TEXT))
            read = frame.with_columns(pl.lit(0).alias(name) for name in odd).collect()
            columns = [column for column in read if column.name != _INDEX]
            self.decimal_columns = {at for at, x in enumerate(columns) if x.dtype.is_decimal()}
            rows = max(_SLICE_CELLS // max(len(columns), 1), _SLICE_ROWS)
            for start in range(0, max(read.height, 1), rows):
                self._require_memory(2 * min(rows * len(columns), cells), 0)
                yield pl.DataFrame(_as_text(column.slice(start, rows)) for column in columns)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            raise InputError(f"{self.path} is damaged or no Parquet file; save it again") from None

    def _workbook(self, content: bytes) -> pl.DataFrame:
        import fastexcel

        try:
            if content.startswith(_XLS):
                self._require_memory(0, self._tried("xls", content, MAX_WORKBOOK_BYTES))
            else:
                self._check_extents(content)
            book = fastexcel.read_excel(content)
            name = self._sheet(book)
            texts = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            self._check_size(texts.height * texts.width)
            numbers = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float")
            return pl.DataFrame(map(_in_full, texts.to_polars(), numbers.to_polars()))
        except (fastexcel.FastExcelError, pl.exceptions.PolarsError):
            raise self._damaged() from None

    def _damaged(self) -> InputError:
        return InputError(
            f"{self.path} is damaged, has a password or is no xlsx workbook; save it again as xlsx"
        )

    def _check_extents(self, content: bytes) -> None:
        try:
            book = zipfile.ZipFile(io.BytesIO(content))
            if sum(entry.file_size for entry in book.infolist()) > MAX_WORKBOOK_BYTES:
                raise self._too_large(f"{MAX_WORKBOOK_BYTES >> 30} GiB for a workbook, unpacked")
            sheets = extents(book)
        except InputError:
            raise
        except Exception:  # zipfile and its codecs have many ways to refuse a damaged archive
            raise self._damaged() from None
        if not sheets:
            raise self._damaged()
        for sheet in sheets:
            if sheet.rows * sheet.columns - sheet.values > MAX_EMPTY_CELLS:
                raise InputError(
                    f"{self.path}: a sheet has values as far as row {sheet.rows:,} and column "
                    f"{sheet.columns:,}, so it is over the limit of {MAX_EMPTY_CELLS:,} empty "
                    "cells; delete any stray value out there, or save the table as CSV"
                )
            self._check_size(sheet.rows * sheet.columns)
        self._require_memory(sum(x.rows * x.columns for x in sheets), sum(x.text for x in sheets))

    def _sheet(self, book: "ExcelReader") -> str:
        """The stated sheet, or the only visible one that has an expected name, or else any cell."""
        names, stated = book.sheet_names, self.reading.sheet
        if stated is not None:
            found = [name for name in names if name.strip().casefold() == stated.casefold()]
            problem = f"has no sheet {stated!r}"
        elif len(found := names) > 1:
            sheets = (
                book.load_sheet(x, header_row=None, n_rows=_TOP, dtypes="string") for x in names
            )
            shown = [x for x in sheets if x.visible == "visible" and x.width]
            found = [x.name for x in list(filter(self._has_a_name, shown)) or shown] or names[:1]
        if len(found) == 1:
            return found[0]
        listed = ", ".join(map(repr, (found or names)[:10]))
        raise InputError(
            f"{self.path} {problem if stated else 'has several sheets'}; name one of {listed} "
            "under `inputs`, as in {path: FILE, sheet: NAME}"
        )

    def _has_a_name(self, sheet: "ExcelSheet") -> bool:
        cells = (cell for column in sheet.to_polars() for cell in column.drop_nulls())
        return not self._expected.isdisjoint(map(canonical, cells))


def _is_plain(kind: pl.DataType) -> bool:
    extension = isinstance(kind, pl.BaseExtension)  # such as pandas' Period
    return not (extension or kind.is_nested() or kind in (pl.Binary, pl.Duration, pl.Object))


def _as_text(column: pl.Series) -> pl.Series:
    """A whole number has no `.0`, so that an id is spelt as in any other file."""
    text = column.cast(pl.String)
    if column.dtype.is_float() or column.dtype.is_decimal():
        return text.str.replace(r"\.0+$", "")
    return text.str.replace(r" 00:00:00\.0+$", "") if column.dtype == pl.Datetime else text


def _in_full(text: pl.Series, number: pl.Series) -> pl.Series:
    """fastexcel rounds a number to nine decimals as it makes it text, and gives a date a time."""
    rounded = (text.cast(pl.Float64, strict=False) != number).fill_null(False)
    text = text.str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", "$1")
    return number.cast(pl.String).zip_with(rounded & number.is_finite(), text).alias(text.name)
