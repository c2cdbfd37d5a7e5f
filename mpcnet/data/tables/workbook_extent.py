"""How far the values of an xlsx file's sheets reach, found without holding any value.

The workbook's reader allocates the whole rectangle up to the last value, copies a shared text into
each cell that names it, and aborts the process if it cannot. A small file is enough for that, so
this comes first.
"""

import re
import zipfile
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from xml.parsers import expat

import numpy as np

_REFERENCE = re.compile(r"([A-Za-z]{1,7})([0-9]{1,10})")
_USUAL_PART = re.compile(r"xl/worksheets/[^/]+\.xml")
_MARKUP = 64  # bytes of XML that a cell may take before the rest counts as text


@dataclass
class Extent:
    """The last row and column that have a value, from 1; the values; their texts' bytes."""

    rows: int = 0
    columns: int = 0
    values: int = 0
    text: int = 0


def extents(book: zipfile.ZipFile) -> list[Extent]:
    """The extent of each part that is a sheet. Raises ValueError for a damaged one."""
    sheets, tables = [], []
    for entry in book.infolist():
        scan = _Scan()
        try:
            with book.open(entry) as part:
                scan.parser.ParseFile(part)
        except expat.ExpatError:
            if scan.is_sheet or scan.lengths or _USUAL_PART.fullmatch(entry.filename):
                raise ValueError("a part is not XML") from None
        if scan.is_sheet:
            scan.extent.text = max(entry.file_size - _MARKUP * scan.cells, 0)
            sheets.append(scan)
        elif scan.lengths:
            tables.append(np.array(scan.lengths))
    if len(tables) > 1:
        raise ValueError("there are several tables of shared texts")
    for lengths in tables:
        for scan in sheets:
            scan.extent.text += int(lengths.take(scan.shared, mode="clip").sum())
        if sheets:  # the reader also holds the texts that no cell names
            sheets[0].extent.text += max(int(lengths.sum()) - sum(x.extent.text for x in sheets), 0)
    return [scan.extent for scan in sheets]


class _Scan:
    """Tracks the position in a sheet. A row or cell without one follows the one before it."""

    def __init__(self) -> None:
        self.extent, self.is_sheet, self.cells = Extent(), False, 0
        self.lengths = array("q")  # of each shared text, with its markup
        self.shared = array("q")  # the text's number, for each cell that names one
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler = self._start
        self._row = self._cell_row = self._column = 0
        self._names_one, self._digits = False, list[str]()

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        name = tag.rpartition(":")[2]
        if not self.is_sheet:
            self.is_sheet = name == "sheetData"
            if name == "si":
                self._until(self._end_text)
                self.lengths.append(-self.parser.CurrentByteIndex)
        elif name == "c":
            self.cells += 1
            self._names_one = attributes.get("t") == "s"
            if "r" not in attributes:
                self._cell_row, self._column = self._row, self._column + 1
            elif match := _REFERENCE.fullmatch(attributes["r"]):
                self._cell_row, self._column = int(match[2]), _number(match[1])
            else:
                raise ValueError("a cell has no valid place")
        elif name in ("v", "is"):
            extent = self.extent
            extent.values += 1
            extent.rows = max(extent.rows, self._cell_row)
            extent.columns = max(extent.columns, self._column)
            if self._names_one and name == "v":
                self._until(self._end_number)
                self.parser.CharacterDataHandler = self._digits.append
        elif name == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), 0

    def _until(self, end: Callable[[str], None]) -> None:
        if self.parser.EndElementHandler is not None:
            raise ValueError("a text or a value lies inside another")
        self.parser.EndElementHandler = end

    def _end_text(self, tag: str) -> None:
        if tag.rpartition(":")[2] == "si":
            self.lengths[-1] += self.parser.CurrentByteIndex
            self.parser.EndElementHandler = None

    def _end_number(self, tag: str) -> None:
        digits = "".join(self._digits)
        self.shared.append(int(digits) if digits.isdecimal() else 0)  # as the reader takes it
        self._digits.clear()
        self.parser.EndElementHandler = self.parser.CharacterDataHandler = None


@cache
def _number(letters: str) -> int:
    """1 for A, and 27 for AA."""
    return sum((ord(x) - 64) * 26**power for power, x in enumerate(reversed(letters.upper())))
