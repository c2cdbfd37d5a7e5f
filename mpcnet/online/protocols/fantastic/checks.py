"""The consistency checks by which four parties detect a malicious one.

Invariants:
- Whatever is sent is known to a second party, which sends the receiver its hash in the same round.
  What only its sender can know, the receivers hash for each other in the next.
- A step returns only after it has compared the hashes. `together` sends a round only when every
  task has reached it, so nothing else leaves a party that has an unchecked message. A hash that
  depended on one could leak a secret to the malicious party.
- After a failed check, this party takes no further step, even if the error is caught.
"""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
from blake3 import blake3

from mpcnet.errors import CheatError, Error
from mpcnet.net import Channel
from mpcnet.net.frames import Bytes
from mpcnet.net.round_scheduler import Arrived, Receive, Send

PARTIES = (0, 1, 2, 3)
HASH_BYTES = 32
CONFIRMATION = np.frombuffer(bytes(8), np.uint8)  # only its arrival counts

_STEP = struct.Struct(">23sQB")  # a hash's key: the domain, the serial number, and the sender

Lanes = npt.NDArray[Any]  # unsigned integers of any one width


def others(*parties: int) -> list[int]:
    return [party for party in PARTIES if party not in parties]


def digest(serial: int, sender: int, *buffers: Lanes) -> Bytes:
    """The hash of what `sender` sends in the step with this serial number."""
    hasher = blake3(key=_STEP.pack(b"mpcnet/v1/fantastic4", serial, sender))
    for buffer in buffers:
        hasher.update(buffer.ravel().view(np.uint8).data)
    return np.frombuffer(hasher.digest(), np.uint8)


class Checks:
    """One party's checks. They also make the channel's `publish` a broadcast with abort."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._id = channel, channel.id
        self._peers = [(channel.id + step) % 4 for step in (1, 2, 3)]
        self._serial = 0
        self._failure: Error | None = None
        channel.confirm = self._echo_published

    def _next_serial(self) -> int:
        """An address in the streams, and a domain of hashes, that no other step has."""
        self._serial += 1
        return self._serial

    def raise_failure(self) -> None:
        """Raise the error of a failed check, if there was one."""
        if self._failure is not None:
            raise self._failure

    def _exchange(self, send: Send, receive: Receive) -> Arrived:
        self.raise_failure()
        return self._channel.exchange(send, receive)

    def _compare(self, mine: Bytes, theirs: Bytes, sender: int, hasher: int) -> None:
        if mine.tobytes() != theirs.tobytes():
            self._failure = CheatError.among(self._channel.members, sender, hasher, self._id)
            raise self._failure

    def _echo(self, heard: Mapping[int, Mapping[int, Lanes]]) -> None:
        """Compare hashes in one round.

        `heard` has, by peer and sender, what that peer must have too.
        """
        serial = self._next_serial()
        hashes = {
            peer: [digest(serial, sender, content) for sender, content in contents.items()]
            for peer, contents in heard.items()
        }
        arrived = self._exchange(hashes, {peer: [HASH_BYTES] * len(heard[peer]) for peer in heard})
        for peer, contents in heard.items():
            for sender, mine, theirs in zip(contents, hashes[peer], arrived[peer], strict=True):
                self._compare(mine, theirs, sender, peer)

    def _echo_published(self, messages: dict[int, bytes]) -> None:
        contents = {party: np.frombuffer(message, np.uint8) for party, message in messages.items()}
        me = self._id
        self._echo({p: {sender: contents[sender] for sender in others(me, p)} for p in self._peers})

    def _confirm(self) -> None:
        """One round, which completes only if no honest party has aborted."""
        peers = self._peers
        self._exchange(
            dict.fromkeys(peers, (CONFIRMATION,)), dict.fromkeys(peers, (CONFIRMATION.nbytes,))
        )
