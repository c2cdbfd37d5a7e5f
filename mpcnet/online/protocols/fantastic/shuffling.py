"""A shuffle by four permutations. Each comes from one key, and so is unknown to one party.

The other three permute their parts, and then share anew the three parts that the *outsider* had.
Each of those is known to two of them. One sends it to its next party, under fresh words of the key
which that party lacks, and the other sends the salted hash, just as in `Sharing.share`.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from mpcnet.crypto.permutations import permutations, permuted
from mpcnet.online.protocols.fantastic.checks import HASH_BYTES, PARTIES, Lanes, digest, others
from mpcnet.online.protocols.fantastic.sharing import SALT_BYTES, Parts, Sharing


class Transfer(NamedTuple):
    """The message that carries a permuted part."""

    part: int
    sender: int
    hasher: int
    receiver: int


def transfers(outsider: int) -> list[Transfer]:
    a, b, c = ((outsider + step) % 4 for step in (1, 2, 3))
    return [Transfer(b, a, c, b), Transfer(c, b, a, c), Transfer(a, c, b, outsider)]


class Shuffling(Sharing):
    """One party's side of the messages, with those of a shuffle."""

    def shuffle(self, parts: Parts) -> Parts:
        held = dict(zip(self._peers, parts, strict=True))
        for outsider in PARTIES:
            held = self._permute(held, outsider)
        return tuple(held[party] for party in self._peers)

    def _permute(self, held: dict[int, Lanes], outsider: int) -> dict[int, Lanes]:
        me, shape = self._id, held[self._next].shape
        keys = dict(zip(self._peers, self._keys, strict=True))
        drawn, serial = self._next_serial(), self._next_serial()
        new = {party: np.zeros(shape, np.uint64) for party in self._peers}
        if me != outsider:
            places = permutations(keys[outsider], drawn, *shape[:2])
            held = {party: permuted(part, places) for party, part in held.items()}
            new[outsider] = held[outsider]
        send, receive = defaultdict[int, list[Lanes]](list), defaultdict[int, list[int]](list)
        news, awaited = self._renew_salts(serial), None
        for part, sender, hasher, receiver in transfers(outsider):
            (fourth,) = others(sender, hasher, receiver)
            if me == receiver:
                awaited = hasher, fourth
                receive[sender], receive[hasher] = [new[fourth].nbytes], [HASH_BYTES]
                continue
            mask = keys[receiver].words(serial, 0, shape)
            new[receiver] += mask
            if me != fourth:
                rest, salt = np.subtract(held[part], mask, out=mask), self._salts[receiver]
                new[fourth] += rest
                send[receiver].append(rest if me == sender else digest(serial, sender, salt, rest))
        for peer, message in news.items():
            send[peer].append(message)
            receive[peer].append(SALT_BYTES)

        arrived = self._exchange(send, receive)

        if news:
            self._take_salt(arrived)
        if awaited:
            (buffer,), (hasher, fourth) = arrived[self._previous], awaited
            self._check(serial, [self._salts[me], buffer], arrived, hasher)
            new[fourth] += buffer.view(np.uint64).reshape(shape)
        return new
