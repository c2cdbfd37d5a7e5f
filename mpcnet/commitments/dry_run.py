"""Commitments in a dry run: the same messages and shares are counted, and no value is read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from mpcnet.commitments import encoding, pedersen
from mpcnet.commitments.examples import Committed
from mpcnet.commitments.ledger import Ledger
from mpcnet.commitments.owner import Make
from mpcnet.commitments.proof import Prover
from mpcnet.commitments.receipts import Receipt, SignedRecord, Statement
from mpcnet.commitments.records import Array, Item, Opening, Plain, Record, digest_of
from mpcnet.commitments.signatures import length
from mpcnet.data.batches import OwnerValues
from mpcnet.data.own_data import OwnExamples, Rows
from mpcnet.data.shape_only import ShapeOnly
from mpcnet.kernels.jit import Words
from mpcnet.kernels.subsets import SUBSETS
from mpcnet.net import Channel
from mpcnet.online.engine import Engine
from mpcnet.online.protocols.base import zeros
from mpcnet.online.protocols.planned import PlannedChannel
from mpcnet.online.protocols.planned.blanks import blank
from mpcnet.online.witness import Opened

_PRODUCTS_PER_TERM = 16_000  # multiply-adds that take as long as a term of 64 bits in the group
_NO_DIGEST, _NO_POINTS, _NO_SEED = "0" * 64, digest_of(b""), bytes(32)


class DryProver(Prover):
    """Counts a proof's messages and its work in the group. Every proof holds."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        assert isinstance(engine.channel, PlannedChannel)
        self._channel = engine.channel

    def send(
        self, senders: Sequence[int], receivers: Collection[int], mine: bytes, size: int
    ) -> dict[int, bytes]:
        self._channel.record_round({(a, b): size for a in senders for b in receivers if a != b})
        return dict.fromkeys(senders, b"")

    def _new_mask(self, width: int) -> None:
        """Without a mask, a holder computes no answer either."""

    def _checked_sums(
        self,
        answers: Mapping[int, bytes],
        masks: Mapping[int, bytes],
        points: bytes,
        members: Words,
        width: int,
    ) -> Words:
        return zeros((SUBSETS, width))

    def summand(self, seed: bytes, items: Sequence[Item]) -> dict[str, Words]:
        return {item.name: zeros(item.shape) for item in items}

    def points(self, arrays: Sequence[Words], width: int, seed: bytes) -> bytes:
        return b""

    def count_terms(self, parties: Sequence[int], terms: int) -> None:
        self._channel.trace.work(tuple(parties), 1, 0, terms * _PRODUCTS_PER_TERM)


def count_signing(channel: Channel) -> None:
    """Send as much as `receipts.sign_together` does."""
    signature = "0" * length(channel.members[channel.id].certificate)
    channel.publish({**dict.fromkeys(Statement.model_fields, digest_of(b"")), "signed": signature})


class DryLedger(Ledger):
    """Needs no key and stores nothing. Its digests and signatures only have the right lengths."""

    def all_opened(self) -> list[Opened]:
        """Most turns of a loop were counted without being run, so their reveals are repeated.

        None has its words, which are zeros that no commitment would open to.
        """
        seen = {(x.what, x.value.shape, x.to): x._replace(words=None) for x in self.opened}
        counted = self.engine.revealed.items()
        keys = (((what, shape, tuple(sorted(to))), times) for (what, shape, to), times in counted)
        return [seen[key] for key, times in keys if key in seen for _ in range(times)]

    def keep(self, receipt: Receipt) -> None:
        """Stores nothing."""

    def sign(self, run: str, made: Sequence[Opening]) -> None:
        count_signing(self.engine.channel)

    def _own(
        self, name: str, make: Make, digest: str | None
    ) -> tuple[SignedRecord, Opening, Plain]:
        plain = make(pedersen.salt(_NO_SEED))
        record = pedersen.record_of(name, self.engine.channel.id, plain, _NO_DIGEST, _NO_POINTS)
        signed = SignedRecord(record=record, signature=2 * _NO_DIGEST)
        return signed, self._opening_of(record), plain

    def _opening_of(self, record: Record) -> Opening:
        return Opening(record, b"", {self.engine.channel.id: _NO_SEED})

    def _authenticate(self, signed: SignedRecord, digest: str | None) -> None:
        """Checks nothing, since a dry run has no signatures."""


class ShapeOnlyCommitted(ShapeOnly, Committed):
    """The dry run of committed examples. It never shows the place of a real row that is matched."""

    def _make(self, salt: bytes) -> Plain:
        own, me = self.read, self.party.id
        assert own is not None
        about = encoding.describe(self.job, own, self.features)
        if self.coding and own.coding is None and own.columns:  # a plan has the model's features
            widths = {place: x.shape[0] for place, x in sorted(self.categories(me).items())}
            shape = (about.shape[0] + len(widths) - sum(widths.values()),)
            update = {"shape": shape, "worded": tuple(widths), "gaps": self.fills(me) is not None}
            about = about.model_copy(update=update)
        items = about.items(self.job.precision)
        arrays = {x.name: Array(blank(x.shape, np.int8), x.scale, x.top) for x in items}
        return Plain(arrays, about.stored())

    def _expected_matches(self) -> int:
        """The earlier run's number of matches, unless an unknown part of it was test rows."""
        fact: Any = self._earlier and self._earlier.facts.get(f"matched {self.job.task}")
        if not fact or any(record.about.get("test_rows") for record in self._wanted):
            return super()._expected_matches()
        return min(int(fact["rows"]), *(layout.train_rows for layout in self.layouts.values()))

    def _own_places(self) -> Rows:
        layout = self.layouts[self.party.id]
        places = np.arange(layout.rows)
        places[layout.train_rows :] += (
            self.parts[self.party.id].about.train_rows - layout.train_rows
        )
        return places

    def find_rows(self, find: Callable[[OwnExamples], Rows], count: int) -> Rows:
        if not self.data.matches:
            return super().find_rows(find, count)
        return np.arange(count) % self.layouts[self.party.id].rows

    def require_as_earlier(self, same: bool, deed: str) -> None:
        """Checks nothing, since other rows stand in for those that matched."""

    def _check_spreads(self, training: Rows) -> None:
        """Checks nothing, since the spreads depend on the values."""

    def _integers(self, source: OwnerValues, item: Item) -> np.ndarray:
        return blank(item.shape, np.int8)
