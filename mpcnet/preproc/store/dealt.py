"""Fills a store from the dealer, which keeps no state between two runs.

Each party hands the dealer the seeds of its epochs, the last of which is new. Orders name no
serial: the dealer counts on from that epoch's first. So no seed and serial is dealt twice, let
alone as two kinds.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from mpcnet.crypto.streams import SEED_BYTES, Stream
from mpcnet.kernels.memory import keep_freed_memory
from mpcnet.net import Channel
from mpcnet.preproc import dealer, kinds
from mpcnet.preproc.kinds import Kind
from mpcnet.preproc.source import Order, Record
from mpcnet.preproc.store.epochs import Epochs

MAX_EPOCHS = 1 << 16


class DealerMaker:
    """A `Maker` for a dealer. Serial numbers must be consecutive from the last epoch's first."""

    def __init__(self, channel: Channel, dealer: int, stream: Epochs) -> None:
        self._channel, self._dealer = channel, dealer
        self._corrected = channel.id == channel.group[-1]
        self._next = stream.firsts[-1]
        channel.send_public(dealer, stream.firsts)
        channel.push(dealer, [np.frombuffer(b"".join(stream.seeds), np.uint8)])

    def recorded(self, kind: Kind) -> tuple[int, ...]:
        first = len(kind.masks())
        return tuple(range(first, first + len(kind.derived()))) if self._corrected else ()

    def make(self, orders: Sequence[Order]) -> Iterator[Record]:
        first, self._next = self._next, self._next + len(orders)
        if [serial for serial, _ in orders] != list(range(first, self._next)):
            raise ValueError("the orders do not count on")
        self._channel.send_public(self._dealer, [kind.encode() for _, kind in orders])
        self._channel.flush()
        return (self._receive(kind) if self._corrected else {} for _, kind in orders)

    def close(self) -> None:
        dismiss(self._channel, self._dealer)

    def _receive(self, kind: Kind) -> Record:
        parts = kind.derived()
        buffers = self._channel.pull(self._dealer, [part.packed_bytes for part in parts])
        slots = zip(self.recorded(kind), parts, buffers, strict=True)
        return {slot: part.unpack(buffer) for slot, part, buffer in slots}


def dismiss(channel: Channel, dealer: int) -> None:
    channel.send_public(dealer, None)


def serve_store(channel: Channel) -> int:
    """Act as the dealer while the parties fill their stores. Return the number of items dealt."""
    keep_freed_memory()
    firsts = dealer.receive_from_all(channel)
    if firsts is None:
        return 0
    if not (
        isinstance(firsts, list)
        and 0 < len(firsts) <= MAX_EPOCHS
        and all(type(first) is int and 0 <= first < 1 << 62 for first in firsts)
        and firsts == sorted({0, *firsts})
    ):
        raise dealer.bad_order(channel, ValueError("not a list of epochs"))
    streams: list[Stream] = []
    for party in channel.group:
        (seeds,) = channel.pull(party, [len(firsts) * SEED_BYTES])
        streams.append(Epochs(firsts, [seed.tobytes() for seed in seeds.reshape(len(firsts), -1)]))
    serial: int = firsts[-1]
    while (orders := dealer.receive_from_all(channel)) is not None:
        for encoded in orders if isinstance(orders, list) else [None]:
            try:
                kind = kinds.decode(encoded)
                if any(lent and lent[0] >= serial for lent in map(kind.borrowed, (0, 1))):
                    raise ValueError("a mask is borrowed before it is made")
            except ValueError as error:
                raise dealer.bad_order(channel, error) from None
            dealer.send_items(channel, streams, kind, range(serial, serial + 1))
            serial += 1
    return serial - int(firsts[-1])
