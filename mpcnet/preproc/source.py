"""The interfaces of preprocessing: a `Source` for a protocol, and a `Maker` for a store.

An item's *slots* number its masks and then its derived values. A party's share in a slot is either
the words of its own stream at (serial, slot), or is in the item's *record*. So a seed and the
records are all that a party has to keep.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from mpcnet.crypto.streams import Stream
from mpcnet.kernels.jit import Words
from mpcnet.preproc.kinds import Kind

Order = tuple[int, Kind]  # an item's serial number and kind
Record = dict[int, Words]  # by slot


class Item(NamedTuple):
    """This party's shares of one item, as fresh arrays. Call `derived` once, and late."""

    serial: int
    masks: list[Words]
    derived: Callable[[], list[Words]]

    def __repr__(self) -> str:
        return f"Item(serial={self.serial})"


class Source(Protocol):
    """Hands out each item once. All computing parties take the same kinds in the same order."""

    has_dealer: bool  # whether it is meant to have the kinds that need one

    def offers(self, kind: Kind) -> bool:
        """Whether an item of a kind that needs a dealer can be taken now. All parties agree."""

    def take(self, kind: Kind) -> Item: ...

    def close(self) -> None: ...


class Maker(Protocol):
    """Makes items with the peers.

    It stores no mask of a `Triple`, so those can be reused by address.
    """

    def recorded(self, kind: Kind) -> tuple[int, ...]:
        """The slots of this party's record."""

    def make(self, orders: Sequence[Order]) -> Iterator[Record]:
        """The orders' records, in order. All computing parties give the same orders."""

    def close(self) -> None: ...


def expand(stream: Stream, serial: int, kind: Kind, record: Record) -> Item:
    """An item from this party's stream and record."""
    masks = [
        record[slot]
        if slot in record
        else stream.words(*(kind.borrowed(slot) or (serial, slot)), part.shape)
        for slot, part in enumerate(kind.masks())
    ]

    def derived() -> list[Words]:
        return [
            record[slot] if slot in record else stream.words(serial, slot, part.shape)
            for slot, part in enumerate(kind.derived(), len(masks))
        ]

    return Item(serial, masks, derived)
