"""Decides when items are ordered from the dealer, and their serial numbers. It does no I/O.

Orders follow from the public sequence of kinds alone, so they are the same at every party and in
every run, and a plan can replay them. Items are numbered as they are ordered, and each number is
handed out once.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from mpcnet.errors import ShapeError
from mpcnet.preproc import kinds
from mpcnet.preproc.kinds import Kind, Part

MAX_SPARES = 32  # items of one kind that are ordered ahead of use
SPARE_WORDS = 1 << 18  # and their size in all: larger items wait on bandwidth, not on latency


class Allocation(NamedTuple):
    """The item to use, the items to order first (often none), and the layout of their kind."""

    serial: int
    ordered: range
    masks: tuple[Part, ...]
    derived: tuple[Part, ...]


@dataclass
class _Spares:
    """The items of one kind that are ordered and not yet taken."""

    masks: tuple[Part, ...]
    derived: tuple[Part, ...]
    room: int
    uses: int = 0
    serials: deque[int] = field(default_factory=deque)


class Ordering:
    """Orders spare items of the kinds that are used repeatedly.

    A kind that was taken n times gets up to n / 2 spares, so a loop soon finds its correlated
    randomness there before it asks. `count` is the next number to be ordered.
    """

    def __init__(
        self, first: int = 0, *, spares: int = MAX_SPARES, spare_words: int = SPARE_WORDS
    ) -> None:
        self.count = first
        self._spares, self._spare_words = spares, spare_words
        self._pools: dict[Kind, _Spares] = {}

    def take(self, kind: Kind) -> Allocation:
        pool = self._pools.get(kind) or self._new_pool(kind)
        pool.uses += 1
        spares, first = min(pool.uses // 2, pool.room), self.count
        if len(pool.serials) <= (spares + 1) // 2:
            self.count += spares + 1 - len(pool.serials)
            pool.serials.extend(range(first, self.count))
        return Allocation(
            pool.serials.popleft(), range(first, self.count), pool.masks, pool.derived
        )

    def clear(self) -> None:
        """Drop the spare items, and reset the counts of use."""
        self._pools.clear()

    def _new_pool(self, kind: Kind) -> _Spares:
        room = min(self._spares, self._spare_words // (checked_words(kind) + 1))
        pool = _Spares(kind.masks(), kind.derived(), room)
        if not any(map(kind.borrowed, range(len(pool.masks)))):  # those seldom come up again
            self._pools[kind] = pool
        return pool


def checked_words(kind: Kind) -> int:
    """An item's size. Raises ShapeError if that is over the limit."""
    words = kind.words()
    if words > kinds.MAX_WORDS:
        raise ShapeError(
            f"one operation needs {words:,} words of preprocessing, and the limit is "
            f"{kinds.MAX_WORDS:,}: work in smaller batches"
        )
    return words
