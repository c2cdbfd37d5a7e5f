"""What one file or folder of an owner's examples holds, whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

# A table's features are standardized, pixels are divided by 255, and other values stay as they are.
# An imported model takes a table as it is, and also texts and images, prepared as it says.
Form = Literal["table", "pixels", "values", "text", "images"]


@dataclass(frozen=True, eq=False, repr=False)
class File:
    """At least one example. There may be no feature.

    A table's features are float64: a number, a place among its column's `spellings`, or NaN. Texts
    and the paths of images are objects.
    """

    path: Path
    form: Form
    features: np.ndarray
    ids: list[str] | None = None  # distinct; a table's are trimmed and in NFC
    labels: np.ndarray | None = None  # a table's are trimmed texts, or float64 if measurements
    label_source: Path | str | None = None  # the labels' own file, or the name of their column
    lines: np.ndarray | None = None  # each row's number in a spreadsheet
    columns: list[str] = field(default_factory=list)  # as in the file, or under `rename`
    spellings: dict[str, list[str]] = field(default_factory=dict)  # by column of categories
    dates: list[str] = field(default_factory=list)  # the columns that held dates
    notices: list[str] = field(default_factory=list)  # what the owner should know of the reading
    weights: np.ndarray | None = None  # of the rows
    times: np.ndarray | None = None  # of the rows' follow-up

    def __repr__(self) -> str:
        return f"<File {self.path}: {len(self.features)} rows, {len(self.columns)} features>"

    @property
    def place(self) -> Callable[[int], str]:
        """A function that names a row in messages. It does not keep a table's cells in memory."""
        path, lines = self.path, self.lines
        if self.form == "images":
            return lambda row: str(self.features[row, 0])
        return lambda row: f"{path}, index {row}" if lines is None else f"{path}, row {lines[row]}"

    def label_place(self, row: int) -> str:
        if isinstance(source := self.label_source, Path):
            return f"{source}, index {row}"
        return self.place(row) + f", column {source!r}" * (source is not None)
