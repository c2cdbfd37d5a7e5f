"""The union of the owners' small sets of texts, with nothing told of who has which, or how many.

Texts are sorted into *slots* by the leading digits of their hashes. Everything is under ElGamal
with a key that the owners hold jointly, and all that is decrypted follows from the union alone:

1. whether a slot has several texts of the union. If so it is split, by one more digit;
2. the text of each other slot, if it has one, 30 bytes at a time.

The messages' sizes follow from the union too. They pass among the owners alone, and are no shares,
so a dry run can send them. An owner does the same group operations for a slot whether or not it
has a text there.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from typing import Any

from mpcnet.crypto import groups, points
from mpcnet.crypto.groups import POINT_BYTES
from mpcnet.crypto.points import CARRIED_BYTES, IDENTITY
from mpcnet.errors import PeerError
from mpcnet.net import Channel

MAX_BYTES = 4096  # of a text

_DOMAIN = b"mpcnet/v1/union"
_DIGITS = "0123"
_END = b"\xff"  # which no UTF-8 text holds

_Pair = tuple[bytes, bytes]  # a ciphertext


def union(
    channel: Channel, owners: Sequence[int], texts: Collection[str], limit: int
) -> list[str] | None:
    """The sorted union. Only the owners call it. None if it has more than `limit` texts."""
    key, found = JointKey(channel, owners), list[str]()
    own = {_digits(text.encode()): text.encode() for text in texts}
    slots = list(_DIGITS)
    while slots:
        depth, held = len(slots[0]), defaultdict(list)
        for digits, text in own.items():
            held[digits[:depth]].append(text)
        crowded = key.crowded([held[slot] for slot in slots])
        calm = [held[slot] for slot, many in zip(slots, crowded, strict=True) if not many]
        found += key.read([mine[0] if mine else None for mine in calm])
        if len(found) + 2 * sum(crowded) > limit or depth == 64:
            return None
        slots = [x + d for x, many in zip(slots, crowded, strict=True) if many for d in _DIGITS]
    return sorted(found)


def _digits(text: bytes) -> str:
    digest = hashlib.sha256(_DOMAIN + text).digest()[:16]
    return "".join(_DIGITS[byte >> shift & 3] for byte in digest for shift in (0, 2, 4, 6))


class JointKey:
    """The owners' key, and what they do under it."""

    def __init__(self, channel: Channel, owners: Sequence[int]) -> None:
        self._channel, self._owners = channel, owners
        self._secret = groups.new_scalar()
        (self._key,) = self._sums(owners, lambda _: [groups.generate(self._secret)], [None], 1)

    def crowded(self, held: list[list[bytes]]) -> list[bool]:
        """For each slot, whether the owners have more than one text in it between them."""

        def mark(mine: list[bytes]) -> bytes:
            """Several texts get a new mark each time, which thus differs from itself."""
            fresh = os.urandom(POINT_BYTES)
            return points.hashed(_DOMAIN, mine[0] if len(mine) == 1 else fresh)

        def difference(entry: tuple[_Pair, list[bytes]]) -> _Pair:
            (first, second), mine = entry
            compared = _scrambled((first, groups.subtract(second, mark(mine))))
            nothing = self._encrypted(IDENTITY)
            return compared if mine else nothing

        marks = zip(map(mark, held), held, strict=True)
        last = self._last([point if mine else None for point, mine in marks])
        differences = self._pairs(self._owners, difference, list(zip(last, held, strict=True)))
        # Scrambled by all, so that no owner can find its own part in a sum that is not zero.
        opened = self.decrypted(self._pairs(self._owners, _scrambled, differences))
        return [point != IDENTITY for point in opened]

    def read(self, held: list[bytes | None]) -> list[str]:
        """The texts of the slots that have one. All who have it give the same."""
        texts, open_slots = dict[int, bytes](), list(range(len(held)))
        for start in range(0, MAX_BYTES + 1, CARRIED_BYTES):
            if not open_slots:
                break
            pieces = [_piece(held[slot], start) for slot in open_slots]
            for slot, point in zip(open_slots, self.decrypted(self._last(pieces)), strict=True):
                if point != IDENTITY:
                    texts[slot] = texts.get(slot, b"") + points.carried(point)
            open_slots = [slot for slot, text in texts.items() if _END not in text]
        return [text.partition(_END)[0].decode(errors="replace") for text in texts.values()]

    def _last(self, own: list[bytes | None]) -> list[_Pair]:
        """In each slot the point of the last owner that has one, or the identity, encrypted.

        In turn, each owner replaces a ciphertext or freshens it, and the two look the same.
        """

        def passed(entry: tuple[_Pair, bytes | None]) -> _Pair:
            first, second = entry[0] if entry[1] is None else (IDENTITY, entry[1])
            fresh = self._encrypted(second)
            return groups.add(first, fresh[0]), fresh[1]

        pairs = [(IDENTITY, IDENTITY)] * len(own)
        for owner in self._owners:
            pairs = self._pairs([owner], passed, list(zip(pairs, own, strict=True)))
        return pairs

    def _encrypted(self, point: bytes) -> _Pair:
        scalar = groups.new_scalar()
        return groups.generate(scalar), groups.add(groups.multiply(scalar, self._key), point)

    def decrypted(self, pairs: list[_Pair]) -> list[bytes]:
        masks = self._sums(self._owners, lambda x: [groups.multiply(self._secret, x[0])], pairs, 1)
        return [groups.subtract(pair[1], mask) for pair, mask in zip(pairs, masks, strict=True)]

    def _pairs(
        self, senders: Sequence[int], make: Callable[[Any], _Pair], entries: Sequence[Any]
    ) -> list[_Pair]:
        sums = self._sums(senders, make, entries, 2)
        return list(zip(sums[::2], sums[1::2], strict=True))

    def _sums(
        self,
        senders: Sequence[int],
        make: Callable[[Any], Sequence[bytes]],
        entries: Sequence[Any],
        each: int,
    ) -> list[bytes]:
        """Every sender makes `each` points of an entry, and all owners add them up."""
        channel, own = self._channel, None
        if channel.id in senders:
            try:
                made = channel.offload(points.on_all_cores, make, entries)
            except ValueError:
                raise PeerError("the owners' points cancel, so one of them is faulty") from None
            own = b"".join(point for some in made for point in some)
        size, lists = POINT_BYTES * each * len(entries), []
        for sender in senders:  # in turn, as two that wrote at once could block each other
            for peer in (x for x in self._owners if x != sender == channel.id):
                channel.send_public(peer, own)
            given = own if sender == channel.id else channel.receive_public(sender)
            joined = given if isinstance(given, bytes) else b""
            lists.append([joined[at : at + POINT_BYTES] for at in range(0, size, POINT_BYTES)])
            if len(joined) != size or not all(map(points.is_point, lists[-1])):
                raise PeerError(f"{channel.members[sender]} sent no valid points", sender)
        return list(map(partial(reduce, groups.add), zip(*lists, strict=True)))


def _scrambled(pair: _Pair) -> _Pair:
    """The identity stays what it is, and any other content becomes random."""
    scalar = groups.new_scalar()
    return groups.multiply(scalar, pair[0]), groups.multiply(scalar, pair[1])


def _piece(text: bytes | None, start: int) -> bytes | None:
    dummy = os.urandom(CARRIED_BYTES)
    content = dummy if text is None else text[start : start + CARRIED_BYTES]
    point = points.carrying(content.ljust(CARRIED_BYTES, _END))
    return None if text is None else point
