"""Decides which items a run without a store makes, and when. It does no I/O.

Making waits for the peers, so it happens only when an item is missing. The spares of all kinds in
recent use are then topped up in the same trips. Orders follow from the public sequence of kinds
alone, so they are the same at every party and in every run, and a plan can replay them.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from mpcnet.preproc.kinds import Kind
from mpcnet.preproc.ordering import checked_words
from mpcnet.preproc.ot.schedule import cost
from mpcnet.preproc.source import Order

MAX_SPARES = 64  # items of one kind that are made ahead of use
SPARE_BYTES = 1 << 21  # and the traffic of those: larger items wait on bandwidth, not on latency
MAX_KINDS = 1024  # that are remembered; the one that was used longest ago goes first


class Allocation(NamedTuple):
    """The item to use, the items to make first (often none), and the spares to drop."""

    serial: int
    orders: list[Order]
    dropped: list[int]


@dataclass
class _Spares:
    room: int
    uses: int = 0
    serials: deque[int] = field(default_factory=deque)


class Batching:
    """Makes spare items of the kinds that are used repeatedly.

    A kind that was taken n times gets up to n / 2 spares. Each serial number is given out once.
    """

    def __init__(self, parties: int) -> None:
        self._parties = parties
        self._count = 0
        self._pools: dict[Kind, _Spares] = {}
        self._recent: dict[Kind, _Spares] = {}  # those taken from since the last orders

    def take(self, kind: Kind) -> Allocation:
        pool = self._pools.pop(kind, None) or self._new_pool(kind)
        self._pools[kind] = self._recent[kind] = pool
        pool.uses += 1
        orders: list[Order] = []
        if not pool.serials:
            for each, recent in self._recent.items():
                wanted = min(recent.uses // 2, recent.room) + (recent is pool)
                if 2 * len(recent.serials) <= wanted:
                    serials = range(self._count, self._count + wanted - len(recent.serials))
                    self._count += len(serials)
                    recent.serials.extend(serials)
                    orders += [(serial, each) for serial in serials]
            self._recent.clear()
        dropped: list[int] = []
        if len(self._pools) > MAX_KINDS:
            oldest = next(iter(self._pools))
            self._recent.pop(oldest, None)
            dropped += self._pools.pop(oldest).serials
        return Allocation(pool.serials.popleft(), orders, dropped)

    def clear(self) -> None:
        """Drop the spare items, and reset the counts of use."""
        self._pools.clear()
        self._recent.clear()

    def _new_pool(self, kind: Kind) -> _Spares:
        size = 8 * checked_words(kind) + cost([(0, kind)], self._parties).bytes // self._parties
        return _Spares(min(MAX_SPARES, SPARE_BYTES // (size + 1)))
