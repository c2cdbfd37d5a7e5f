"""Decides in secret which cells of a table are shown. docs/how-to/describing.md has the rules."""

from typing import Any

import numpy as np

from mpcnet.online import Tensor


def _smallest(counts: Any, among: Any) -> Any:
    """Marks the first smallest of the marked counts along the first axis, if any is marked."""
    length, top = len(counts), counts.fixed.bound + 1
    places = np.arange(length).reshape(-1, *[1] * (counts.ndim - 1))
    keys = np.where(among, counts, top) * length + places
    return (keys == keys.min(0)) & among


def with_second(counts: Any, shown: Any, exposed: Any) -> Tensor:
    """`shown` without its smallest cell, if the cells that are not shown would be `exposed`."""
    kept: Tensor = shown & ~(_smallest(counts, shown) & exposed)
    return kept


def of_parts(counts: Any, allowed: Any, total: Any, least: int) -> Tensor:
    """Which of the counts are shown, where those along the first axis are parts of a total.

    The rows that are in no shown part are none, or at least `least`.
    """
    shown = allowed & (counts >= least)
    rest = total - (counts * shown).sum(0)
    return with_second(counts, shown, (rest > 0) & (rest < least))


def of_cross_table(table: Any, total: Any, least: int) -> tuple[Tensor, list[Tensor]]:
    """Which cells are shown, and which rows and columns are large enough to be listed.

    The table's last two rows and columns count the categories with no name, and missing values.
    An owner knows its own margins. So what is suppressed forms rectangles of at least two rows
    and two columns, in which no cell is a sum or difference of margins and shown cells.
    """
    counts, margins = table[:-2, :-2], (table[:-2].sum(1), table[:, :-2].sum(0))
    listed = [margin >= least for margin in margins]

    def two_or_none(axis: int, hit: Any) -> Any:
        return hit | (_smallest(margins[axis], listed[axis] & ~hit) & (hit.sum() == 1))

    def beside_rare(axis: int, cells: Any) -> Any:
        """The rare categories of the other axis are one more column, which is never shown."""
        rare = (cells[:-2, :-2] * ~listed[1 - axis]).sum(1) + cells[:-2, -2]
        hit = two_or_none(axis, listed[axis] & (rare < least) & (rare.sum() > 0))
        return hit[:, None] & _smallest(margins[1 - axis], listed[1 - axis])

    inside = listed[0][:, None] & listed[1]
    small = inside & (counts < least)
    hidden = two_or_none(0, small.any(1))[:, None] & two_or_none(1, small.any(0))
    hidden = hidden | beside_rare(0, table) | beside_rare(1, table.T).T
    flat, shown = counts.ravel(), (inside & ~hidden).ravel()
    rest = total - (flat * shown).sum()
    exposed = (rest < least) & ((rest > 0) | small.any())
    return with_second(flat, shown, exposed).reshape(counts.shape), listed
