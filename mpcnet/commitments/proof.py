"""The proof that shares hold what was committed. It opens one bit, and runs on any protocol.

1. Each holder draws a mask for each of 64 subsets, publishes the mask's point, and shares its low
   words. The shares that are to be checked are fixed by then.
2. The parties toss which blocks are in which subset.
3. Each holder publishes every subset's sum as integers, plus the mask, which is so much larger that
   it hides the sum. All check these against the points.
4. Under MPC, the same sums of the shares must equal the published ones modulo 2⁶⁴.

A subset shows any difference, even one of 2⁶³, with a chance of at least a half, so all 64 miss it
with a chance of 2⁻⁶⁴. Steps 3 and 4 each test random combinations, which adds as much again. The
published sums are far below the group's order, which shows in the same way that the committed
integers are, and so that no sum has wrapped in the group.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np

from mpcnet.commitments import pedersen
from mpcnet.commitments.broadcast import Broadcaster, toss
from mpcnet.commitments.pedersen import LIMBS, LOW_HALF, Sums
from mpcnet.commitments.records import Item, Record
from mpcnet.crypto import vectors
from mpcnet.crypto.streams import Stream, new_seed
from mpcnet.crypto.vectors import POINT_BYTES, Point
from mpcnet.kernels.jit import Words
from mpcnet.kernels.subsets import SUBSETS
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.protocols.base import Share

_BLINDER_BYTES = 32


class Prover(Broadcaster):
    """One party's side of the proofs, with all its work in the group.

    `dry_run.DryProver` counts that work and the messages in place of doing them.
    """

    def holds(
        self,
        record: Record,
        points: bytes,
        shares: Sequence[Fixed],
        own: tuple[Sequence[np.ndarray], bytes] | None,
        what: str,
    ) -> bool:
        """Whether the shares hold the record's arrays. A holder gives its `own` arrays and seed.

        All parties get the same answer. `what` names it in the report.
        """
        engine, width = self.engine, record.width
        protocol, offload, me = engine.protocol, engine.channel.offload, engine.channel.id
        shape, blocks = (SUBSETS, width), sum(pedersen.block_counts(record.items, width))
        self.count_terms(record.holders, 2 * SUBSETS * width)
        self.count_terms(engine.channel.group, 16 * blocks + 32 * width)

        mask = self._new_mask(width) if own else None
        low = mask.limbs()[..., 0].copy() if mask else None
        masked = engine.together(
            *(partial(protocol.input, x, shape, low if x == me else None) for x in record.holders)
        )
        packed = vectors.pack(offload(mask.points)) if mask else b""
        masks = self.broadcast(record.holders, packed, SUBSETS * POINT_BYTES)

        members = toss(engine).words(0, 0, (blocks,))
        answer = b""
        if own and mask:
            answer = _encode(offload(Sums.of_blocks, *own, members, width) + mask)
        size = SUBSETS * (8 * LIMBS * width + _BLINDER_BYTES)
        answers = self.broadcast(record.holders, answer, size)
        mixing = toss(engine).words(0, 0, (SUBSETS * width,))

        published = self._checked_sums(answers, masks, points, members, width)
        if published is None:
            return False

        def mixed(public: Words, parts: Sequence[Words]) -> Words:
            """64 words that are all 0 if the sums agree, and else almost never."""
            gaps = offload(pedersen.subset_sums, parts[len(masked) :], members, width)
            gaps += sum(parts[: len(masked)]) - public
            return pedersen.subset_sums([gaps], mixing, 1)[:, 0]

        def differences(public: Words, *parts: Words) -> Words:
            return protocol.local_words((SUBSETS,), partial(mixed, public, parts))

        given = (x.share for x in shares)
        gaps = protocol.linear(differences, protocol.constant(published), *masked, *given)
        return protocol.copies_agree(gaps) and not _any_set(engine, gaps, what)

    def _new_mask(self, width: int) -> Sums | None:
        return self.engine.channel.offload(_mask, width)

    def _checked_sums(
        self,
        answers: Mapping[int, bytes],
        masks: Mapping[int, bytes],
        points: bytes,
        members: Words,
        width: int,
    ) -> Words | None:
        """The low words of the published sums, if those open the subsets' points."""
        sums = reduce(Sums.__add__, (_decode(each, width) for each in answers.values()))
        opens = self.engine.channel.offload(_opens, sums, points, members, masks)
        return sums.limbs()[..., 0] if opens else None

    def summand(self, seed: bytes, items: Sequence[Item]) -> dict[str, Words]:
        """This party's random summand of a result."""
        return pedersen.summand(seed, items)

    def points(self, arrays: Sequence[Words], width: int, seed: bytes) -> bytes:
        return vectors.pack(self.engine.channel.offload(pedersen.points, arrays, width, seed))

    def count_terms(self, parties: Sequence[int], terms: int) -> None:
        """Note the work that these parties are about to do in the group. Only a plan uses it."""


def _mask(width: int) -> Sums:
    """A random mask of 160-bit integers, which hides sums of 2²⁴ blocks, with their 88 bits."""
    seed = new_seed()
    limbs = Stream("mask", seed).words(0, 0, (SUBSETS, width, LIMBS))
    limbs[..., -1] &= LOW_HALF
    return Sums.of_limbs(limbs, pedersen.blinders(seed, SUBSETS))


def _encode(sums: Sums) -> bytes:
    hiding = (blinder.to_bytes(_BLINDER_BYTES, "little") for blinder in sums.blinders)
    return b"".join([sums.limbs().tobytes(), *hiding])


def _decode(answer: bytes, width: int) -> Sums:
    limbs = np.frombuffer(answer, np.uint64, SUBSETS * width * LIMBS)
    starts = range(limbs.nbytes, len(answer), _BLINDER_BYTES)
    hiding = [int.from_bytes(answer[at : at + _BLINDER_BYTES], "little") for at in starts]
    return Sums.of_limbs(limbs.reshape(SUBSETS, width, LIMBS), hiding)


def added(packed: Mapping[int, bytes]) -> list[Point]:
    """Add up the holders' points elementwise. Raises ValueError for an invalid point."""
    return list(map(vectors.total, zip(*map(vectors.unpack, packed.values()), strict=True)))


def _opens(sums: Sums, points: bytes, members: Words, masks: Mapping[int, bytes]) -> bool:
    try:
        return sums.open(vectors.unpack(points), members, added(masks))
    except ValueError:
        return False


def _any_set(engine: Engine, words: Share, what: str) -> bool:
    """Open whether any word is not 0, and nothing else: the words tell how the values differ."""
    protocol = engine.protocol
    clear = protocol.conjunction(protocol.invert(protocol.decompose(words, 64))[:, None])
    count = Fixed.from_bits(engine, protocol.invert(clear)).sum((0, 1)).reshape((1,))
    flag = Fixed.from_bits(engine, (-count).negative()).reshape(())
    return bool(flag.disclose(engine.channel.group, what))
