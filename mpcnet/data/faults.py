"""Collects the faults of an owner's file, so that one error lists them together."""

from typing import Self

import numpy as np
import numpy.typing as npt

from mpcnet.errors import InputError

MAX_LISTED = 20

_ROWS_SHOWN = 4


class Faults:
    """As a context manager, it raises one InputError with a line for each fault, if there is any.

    An InputError that ends the block is listed last. The same problem in many rows is one fault.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        # By file, column and problem: the first rows that have it, and the count of all.
        self._cells: dict[tuple[str, str, str], tuple[list[int], int]] = {}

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
            first, count = self._cells.get(key := (file, column, problem), ([], 0))
            first = [*first, *numbers[:_ROWS_SHOWN].tolist()][:_ROWS_SHOWN]
            self._cells[key] = first, count + len(numbers)

    def forget(self, column: str) -> None:
        """Drops the faults of a column's rows."""
        self._cells = {key: rows for key, rows in self._cells.items() if key[1] != column}

    def clear(self) -> None:
        self._lines, self._cells = [], {}

    def lines(self) -> list[str]:
        """The faults that have no row, and then the others by their first row."""
        lines = list(self._lines)
        in_order = sorted(self._cells.items(), key=lambda entry: entry[1][0][0])
        for (file, column, problem), ((first, *others), count) in in_order:
            more = count - 1 - len(others)
            listed = ", ".join(map(str, others)) + f" and {more:,} more" * bool(more)
            also = f" (also in row{'s' * (len(others) > 1)} {listed})" * bool(others)
            lines.append(f"{file}, row {first}{column}: {problem}{also}")
        return lines
