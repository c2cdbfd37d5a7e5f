"""Collects the faults of an owner's file, so that one error lists them together."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from mpcnet.errors import InputError

MAX_LISTED = 20

_ROWS_SHOWN = 4


@dataclass
class _Rows:
    first: list[int]
    count: int = 0


class Faults:
    """As a context manager, it raises one InputError with a line for each fault, if there is any.

    An InputError that ends the block is listed last. The same problem in many rows is one fault.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._cells: dict[tuple[str, str, str], _Rows] = {}

    def __bool__(self) -> bool:
        return bool(self._lines or self._cells)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self or not (error is None or isinstance(error, InputError)):
            return
        lines = self.lines() + (str(error).split("\n") if error else [])
        if len(lines) > MAX_LISTED:
            lines[MAX_LISTED:] = [f"and {len(lines) - MAX_LISTED:,} more, which are not listed"]
        raise InputError("\n".join(lines)) from None

    def add(self, *lines: str) -> None:
        self._lines += lines

    def add_rows(self, file: str, rows: npt.ArrayLike, column: str, problem: str) -> None:
        """Notes a problem of these rows, if there are any. `column` follows the row's number."""
        if len(numbers := np.atleast_1d(rows)):
            found = self._cells.setdefault((file, column, problem), _Rows([]))
            found.first = [*found.first, *numbers[:_ROWS_SHOWN].tolist()][:_ROWS_SHOWN]
            found.count += len(numbers)

    def forget(self, column: str) -> None:
        """Drops the faults of a column's rows."""
        self._cells = {key: rows for key, rows in self._cells.items() if key[1] != column}

    def clear(self) -> None:
        self._lines, self._cells = [], {}

    def lines(self) -> list[str]:
        """The faults that have no row, and then the others by their first row."""
        lines = list(self._lines)
        for (file, column, problem), rows in sorted(
            self._cells.items(), key=lambda x: x[1].first[0]
        ):
            first, *others = rows.first
            more = rows.count - len(rows.first)
            listed = ", ".join(map(str, others)) + f" and {more:,} more" * bool(more)
            also = f" (also in row{'s' * (len(others) > 1)} {listed})" * bool(others)
            lines.append(f"{file}, row {first}{column}: {problem}{also}")
        return lines
