"""Correlated randomness that is made during the run."""

import time

from mpcnet.crypto.streams import Stream, new_seed
from mpcnet.net import Channel
from mpcnet.preproc.kinds import Kind
from mpcnet.preproc.ot.batching import Batching
from mpcnet.preproc.ot.maker import OtMaker
from mpcnet.preproc.source import Item, Record, expand

_COSTS = ("seconds", "cpu_seconds", "bytes_sent", "swaps")


class OtSource:
    """A `Source` whose items are made when `Batching` says so, and forgotten when taken."""

    has_dealer = False

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._stream = Stream("ot", new_seed())
        self._maker = OtMaker(channel, self._stream)
        self._batching = Batching(len(channel.group))
        self._records: dict[int, Record] = {}
        self._spent = dict.fromkeys(_COSTS, 0.0)

    def offers(self, kind: Kind) -> bool:
        return False

    def take(self, kind: Kind) -> Item:
        serial, orders, dropped = self._batching.take(kind)
        if orders:
            before = self._now()
            for (number, _), record in zip(orders, self._maker.make(orders), strict=True):
                self._records[number] = record
            for name, then, now in zip(_COSTS, before, self._now(), strict=True):
                self._spent[name] += now - then
        for number in dropped:
            del self._records[number]
        return expand(self._stream, serial, kind, self._records.pop(serial))

    def close(self) -> None:
        self.mark()
        self._maker.close()

    def mark(self) -> dict[str, float]:
        """What making has cost this party since the last mark. Its channel counts that too.

        Spares are dropped, so what is taken between two marks is also made between them.
        """
        self._batching.clear()
        self._records.clear()
        spent, self._spent = self._spent, dict.fromkeys(_COSTS, 0.0)
        return spent

    def _now(self) -> tuple[float, ...]:
        channel = self._channel
        return time.perf_counter(), time.process_time(), channel.bytes_sent, channel.swaps
