"""Checking that the parties have used the same public operands, without showing them.

Operations only extend the channel's hash of the operands. Before anything is released, every two
parties compare their hashes by a private equality test, in two rounds for all. If any two differ,
each party differs from some other, so all know. They then bisect their logs by further such tests.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import permutations

import numpy as np

from mpcnet.crypto.equality import MESSAGE_BYTES, EqualityTest
from mpcnet.errors import PeerError
from mpcnet.net import Channel
from mpcnet.net.divergence import Entry
from mpcnet.online.protocols.planned import PlannedChannel


class Agreement:
    """Tests whether one engine's public operands equal those of its peers."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._operands = channel, channel.operands
        self._peers = [party for party in channel.group if party != channel.id]
        self._testing = False

    def settle(self) -> None:
        """Raise DisagreementError unless all operands so far agree.

        Without new operands it is free.
        """
        channel, operands = self._channel, self._operands
        while self._testing:  # in another task of a `together`
            channel.exchange({}, {})
        if not (self._peers and operands.status.unsettled):
            return
        log, digest = list(operands.log), operands.digest
        operands.log.clear()
        self._mark(unsettled=False)
        self._testing = True
        try:
            if differing := self._differing(digest):
                raise self._failure(log, differing)
        except BaseException:  # a program that goes on meets the same test again
            operands.log.extendleft(reversed(log))
            self._mark(unsettled=True)
            raise
        finally:
            self._testing = False

    def unsettled(self) -> bytes | None:
        """The operands' hash, for another engine of this party, or None if they are settled."""
        return self._operands.digest if self._operands.status.unsettled else None

    def hand_over(self) -> bytes | None:
        """Return the hash of the unsettled operands, and leave their test to another engine."""
        digest = self.unsettled()
        self._operands.log.clear()
        self._mark(unsettled=False)
        return digest

    def take_over(self, digest: bytes | None, operation: str) -> None:
        """Include another engine's unsettled operands in this engine's next test."""
        if digest is not None:
            before = self._operands.status
            self._channel.note(operation, operands=[digest.hex()])
            # A dry run calls its workers more often than a run, so a call must add no message.
            self._operands.status = before._replace(unsettled=True)

    def _mark(self, unsettled: bool) -> None:
        self._operands.status = self._operands.status._replace(unsettled=unsettled)

    def _differing(self, digest: bytes) -> list[int]:
        """The peers whose hash differs from this one. It takes two rounds."""
        if isinstance(planned := self._channel, PlannedChannel):
            for _ in range(2):
                planned.record_round(dict.fromkeys(permutations(planned.group, 2), MESSAGE_BYTES))
            return []
        test = EqualityTest(digest)
        offers = self._round(dict.fromkeys(self._peers, test.offer))
        pairs = {peer: test.confirmations(offer) for peer, offer in offers.items()}
        heard = self._round({peer: ours for peer, (ours, _) in pairs.items()})
        return [peer for peer, (_, theirs) in pairs.items() if heard[peer] != theirs]

    def _round(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        arrived = self._channel.exchange(
            {peer: [np.frombuffer(message, np.uint8)] for peer, message in messages.items()},
            dict.fromkeys(messages, (MESSAGE_BYTES,)),
        )
        return {peer: arrived[peer][0].tobytes() for peer in messages}

    def _failure(self, log: Sequence[tuple[Entry, bytes]], differing: list[int]) -> PeerError:
        """Find the first operation after which the hashes differ, and end the run."""
        channel, found = self._channel, {len(log) - 1: differing}
        channel.note("looking for the operands that differ")

        def differs(place: int) -> bool:
            found[place] = self._differing(log[place][1])
            return bool(found[place])

        place = bisect_left(range(len(log) - 1), True, key=differs)
        (number, text, _), peer = log[place][0], found[place][0]
        first, second = (channel.members[party] for party in sorted((channel.id, peer)))
        where = "there or earlier" if not place and len(log) == self._operands.log.maxlen else ""
        return channel.disagreement(
            peer,
            f'{first} and {second} both ran "{text[:120]}" as operation {number}, but the public '
            f"operands differ {where}".rstrip(),
        )
