"""Finds a row of totals by its numbers, so in any language.

Each column in which a row is the sum of the others gives the chance of that being an accident. A
row is left out only if an accident is all but impossible, and is refused if one is merely unlikely.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_CERTAIN, _LIKELY = 1e-4, 1e-2  # chances of an accident
_ROUNDING = 0.005  # by which a total may differ from the sum of cells that were rounded
_BELOW = 2  # rows that may follow a total, such as an average and a count


class Total(NamedTuple):
    row: int  # its place among the rows
    certain: bool


def find(matrix: np.ndarray, stands_out: Callable[[int], bool]) -> Total | None:
    """A first or last row that sums up the others. `matrix` has NaN for all that is no number.

    `stands_out` tells whether the text of a row is unlike that of the others.
    """
    count = len(matrix)
    if count < 3 or not matrix.size:
        return None
    sums = matrix.sum(0)
    for at in np.flatnonzero(np.isnan(sums)):
        sums[at] = np.nansum(matrix[:, at])

    def is_odd(row: int, others: slice) -> bool:
        gaps = np.flatnonzero(np.isnan(matrix[row]))
        return stands_out(row) or any(not np.isnan(matrix[others, at]).any() for at in gaps)

    last = count - 1, slice(count - 1)
    tries = [(*last, 1.0), (0, slice(1, None), 1.0)]  # only these two can be certain
    tries += [(row, slice(row), 1.0) for row in range(max(count - 1 - _BELOW, 3), count - 1)]
    tries += [(*last, 0.5)]  # below subtotals, all is counted twice
    for number, (row, others, share) in enumerate(tries):
        rest = sums - np.nansum(matrix[row:] if row else matrix[:1], 0)
        near = (np.abs(matrix[row] - share * rest) <= _ROUNDING * np.abs(rest)) & (rest != 0)
        if len(columns := np.flatnonzero(near)):
            odd = is_odd(row, others)
            chance = _chance_of_sums(matrix[row], matrix[others], columns, share, odd)
            if chance <= (_LIKELY if number < 2 else _CERTAIN):
                return Total(row, chance <= _CERTAIN and number < 2)
    # A row of means alone may be data, such as the average person to predict for.
    return Total(count - 1, False) if _is_mean(matrix[-1], matrix[:-1]) and is_odd(*last) else None


def _chance_of_sums(
    row: np.ndarray, others: np.ndarray, columns: np.ndarray, share: float, odd: bool
) -> float:
    chances = []
    for at in columns:
        cells, total = np.nan_to_num(others[:, at]), row[at]
        largest = np.abs(cells).max()
        if np.count_nonzero(cells) < (2 if odd else 3) / share or total in cells:
            continue
        if abs(total) >= 4 * largest:
            return 0
        if abs(total - share * cells.sum()) <= 1e-9 * abs(total):
            chances.append(_unit(total) / abs(total))
        elif abs(total) > largest:
            chances.append(0.05)
    if not chances or 2 * len(chances) < np.count_nonzero(np.nan_to_num(row)) - odd:
        return 1
    return float(np.prod(chances)) * (0.05 if odd else 1)


def _is_mean(row: np.ndarray, others: np.ndarray) -> bool:
    """Whether each number of the row is its column's mean, to more digits than chance gives."""
    chance = 1.0
    for at in np.flatnonzero(~np.isnan(row)):
        cells, unit = others[:, at], min(_unit(row[at]), 1)
        cells = cells[~np.isnan(cells)]
        if len(cells) < 5 or abs(cells.mean() - row[at]) > 0.51 * unit:
            return False
        chance *= unit / max(cells.std(), unit)
    return chance <= _CERTAIN


def _unit(number: float) -> float:
    """The value of the last digit that is not 0."""
    digits, power = f"{number:.11e}".split("e")
    return 10.0 ** (int(power) - len(re.sub(r"^.*\.|0+$", "", digits)))
