"""The public steps of a proof: an echo broadcast, and a coin toss that no party can bias."""

from collections.abc import Collection, Sequence

import numpy as np
from blake3 import blake3

from mpcnet.crypto.streams import SEED_BYTES, Stream, new_seed
from mpcnet.errors import IntegrityError
from mpcnet.online.engine import Engine


class Broadcaster:
    """Sends messages whose size all parties know."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def send(
        self, senders: Sequence[int], receivers: Collection[int], mine: bytes, size: int
    ) -> dict[int, bytes]:
        """One round in which each sender gives `size` bytes to each receiver."""
        channel, me = self.engine.channel, self.engine.channel.id
        buffer = np.frombuffer(mine, np.uint8)
        arrived = channel.exchange(
            {peer: [buffer] for peer in receivers if peer != me and me in senders},
            {peer: [size] for peer in senders if peer != me and me in receivers},
        )
        if me not in receivers:
            return {}
        return {peer: mine if peer == me else arrived[peer][0].tobytes() for peer in senders}

    def broadcast(self, senders: Sequence[int], mine: bytes, size: int) -> dict[int, bytes]:
        """Each sender's bytes, once all parties have shown that they got the same."""
        channel = self.engine.channel
        arrived = self.send(senders, channel.group, mine, size)
        digests = [blake3(data).digest() for data in arrived.values()]
        for party, theirs in channel.publish(digests).items():
            if theirs != digests:
                whose = " or ".join(str(channel.members[sender]) for sender in senders)
                raise IntegrityError(
                    f"{channel.members[party]} says that it got another proof from {whose} than "
                    "this party did, so one of them is malicious; nothing was released"
                )
        return arrived


def toss(engine: Engine) -> Stream:
    """Public coins. Every party is bound to its seed before it sees another's."""
    channel, seed = engine.channel, new_seed()
    promised = channel.publish(_promise(channel.id, seed))
    seeds = []
    for party, shown in channel.publish(seed).items():
        whole = isinstance(shown, bytes) and len(shown) == SEED_BYTES
        if not (whole and isinstance(shown, bytes) and _promise(party, shown) == promised[party]):
            raise IntegrityError(
                f"{channel.members[party]} changed its part of a coin toss; nothing was released"
            )
        seeds.append(shown)
    return Stream("toss", *seeds)


def _promise(party: int, seed: bytes) -> bytes:
    return blake3(bytes([party]) + seed, derive_key_context="mpcnet/v1/toss").digest()
