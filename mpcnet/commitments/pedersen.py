"""Commitments to named arrays of words, and sums of their blocks. No peer is involved here.

Each array is cut into blocks of the record's width, and each block has a point and a blinder of its
own. A point binds integers, which stand for their residues modulo 2⁶⁴. Those of an input are its
words. Those of a result are the sums of its holders' words.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from blake3 import blake3

from mpcnet.commitments.records import MAX_WIDTH, Item, Opening, Plain, Record, canonical, digest_of
from mpcnet.crypto import vectors
from mpcnet.crypto.streams import Stream, new_seed
from mpcnet.crypto.vectors import ORDER, Point
from mpcnet.kernels.jit import Words
from mpcnet.kernels.subsets import SUBSETS, add_subsets

LIMBS = 3  # words of an integer in `Sums`
ALL, LOW_HALF = np.uint64((1 << 64) - 1), np.uint64((1 << 32) - 1)

_LEAST_WIDTH = 16
_SLOT = 5  # words that hold 64 holders' sums, each times a factor of 64 bits
_AT_ONCE = 1 << 20  # values that are widened to words

Progress = Callable[[int, int], None]


def width_for(items: Iterable[Item]) -> int:
    """The block length. A check costs a point per block and 64 terms per column."""
    root = math.isqrt(sum(item.size for item in items))
    return min(max(1 << root.bit_length() >> 1, _LEAST_WIDTH), MAX_WIDTH)


def block_counts(items: Iterable[Item], width: int) -> list[int]:
    return [-(-item.size // width) for item in items]


def salt(seed: bytes) -> bytes:
    """A key that an encoding may use, and that tells nothing of the blinders."""
    return blake3(seed, derive_key_context="mpcnet/v1/salt").digest()


def content(plain: Plain, seed: bytes) -> str:
    """A keyed hash of all of an input, which tells its owner quickly whether it has changed."""
    state = blake3(key=blake3(seed, derive_key_context="mpcnet/v1/content").digest())
    items = [item.model_dump(mode="json") for item in plain.items]
    state.update(canonical([items, plain.about, plain.private]))
    for array in plain.arrays.values():
        for piece in _pieces(array.integers, _AT_ONCE):
            state.update(piece.view(np.uint8).data)
    return state.hexdigest()


def as_words(integers: np.ndarray) -> Words:
    """Contiguous words, which are the array itself where that can be."""
    if integers.dtype == np.int64:
        integers = integers.view(np.uint64)
    return np.asarray(integers, np.uint64, order="C")


def _pieces(integers: np.ndarray, size: int) -> Iterator[Words]:
    flat = integers.reshape(-1)
    return (as_words(flat[start : start + size]) for start in range(0, len(flat), size))


def uniform(stream: Stream, count: int) -> list[int]:
    """Numbers below the group's order."""
    return [int.from_bytes(row, "little") % ORDER for row in stream.words(0, 0, (count, 8))]


def blinders(seed: bytes, count: int) -> list[int]:
    return uniform(Stream("blinders", seed), count)


def summand(seed: bytes, items: Sequence[Item]) -> dict[str, Words]:
    """The pseudorandom summand of a result, which each holder but the first has."""
    stream = Stream("summand", seed)
    return {x.name: stream.words(at, 0, (x.size,)).reshape(x.shape) for at, x in enumerate(items)}


def points(
    arrays: Sequence[np.ndarray], width: int, seed: bytes, progress: Progress | None = None
) -> list[Point]:
    """The point of each block. This is the slow part of committing."""
    hiding, made = blinders(seed, sum(-(-x.size // width) for x in arrays)), list[Point]()
    for array in arrays:
        for block in _pieces(array, width):
            made.append(vectors.commit(block.tolist(), hiding[len(made)]))
            if progress:
                progress(len(made), len(hiding))
    return made


def commit(
    what: str, owner: int, make: Callable[[bytes], Plain], progress: Progress | None = None
) -> tuple[Opening, Plain]:
    """A fresh commitment to what `make` encodes with its salt."""
    seed = new_seed()
    plain = make(salt(seed))
    arrays = [array.integers for array in plain.arrays.values()]
    packed = vectors.pack(points(arrays, width_for(plain.items), seed, progress))
    record = record_of(what, owner, plain, content(plain, seed), digest_of(packed))
    return Opening(record, packed, {owner: seed}), plain


def record_of(what: str, owner: int, plain: Plain, content: str, points: str) -> Record:
    return Record(
        what=what,
        holders=(owner,),
        items=plain.items,
        about=plain.about,
        content=content,
        width=width_for(plain.items),
        points=points,
    )


def subset_sums(
    arrays: Iterable[np.ndarray], members: Words, width: int, shift: int = 0, mask: np.uint64 = ALL
) -> Words:
    """Row j is the sum modulo 2⁶⁴ of the blocks whose word in `members` has bit j set."""
    sums, block = np.zeros((SUBSETS, width), np.uint64), 0
    for array in arrays:
        if not any(array.strides) and not array.flat[:1].any():  # the zeros in an input's share
            block += -(-array.size // width)
            continue
        for piece in _pieces(array, _AT_ONCE // width * width):
            start, block = block, block - (-len(piece) // width)
            add_subsets(piece, members[start:block], shift, mask, sums)
    return sums


@dataclass(frozen=True, repr=False)
class Sums:
    """For each subset, integers and a blinder. A row is one long number, with a slot per column."""

    rows: list[int]
    blinders: list[int]
    width: int

    @classmethod
    def of_limbs(cls, limbs: Words, blinders: list[int]) -> "Sums":
        """From words of shape (subsets, columns, limbs), the lowest limb first."""
        slots = np.zeros((*limbs.shape[:2], _SLOT), np.uint64)
        slots[..., : limbs.shape[2]] = limbs
        return cls([int.from_bytes(row, "little") for row in slots], blinders, limbs.shape[1])

    @classmethod
    def of_blocks(
        cls, arrays: Sequence[np.ndarray], seed: bytes, members: Words, width: int
    ) -> "Sums":
        """The sums of a holder's blocks as integers, and those of its blinders."""
        low, high = (
            cls.of_limbs(subset_sums(arrays, members, width, shift, LOW_HALF)[..., None], []).rows
            for shift in (0, 32)
        )
        hiding = np.array(blinders(seed, len(members)), object)
        sums = [int(hiding[chosen].sum()) % ORDER for chosen in _membership(members).T]
        return cls([a + (b << 32) for a, b in zip(low, high, strict=True)], sums, width)

    def __add__(self, other: "Sums") -> "Sums":
        rows = [a + b for a, b in zip(self.rows, other.rows, strict=True)]
        hiding = [(a + b) % ORDER for a, b in zip(self.blinders, other.blinders, strict=True)]
        return Sums(rows, hiding, self.width)

    def limbs(self) -> Words:
        data = b"".join(row.to_bytes(8 * _SLOT * self.width, "little") for row in self.rows)
        return np.frombuffer(data, np.uint64).reshape(SUBSETS, self.width, _SLOT)[..., :LIMBS]

    def points(self) -> list[Point]:
        return list(map(self._point, self.rows, self.blinders))

    def _point(self, row: int, blinder: int) -> Point:
        size = 8 * _SLOT
        data = row.to_bytes(size * self.width, "little")
        starts = range(0, len(data), size)
        values = [int.from_bytes(data[at : at + size], "little") % ORDER for at in starts]
        return vectors.commit(values, blinder % ORDER)

    def open(self, blocks: Sequence[Point], members: Words, masks: Sequence[Point] = ()) -> bool:
        """Whether each row opens the sum of its subset's points and its mask, if there are masks.

        All rows are tested at once, under factors that nobody else learns.
        """
        factors = np.frombuffer(os.urandom(8 * SUBSETS), np.uint64)
        chosen, weights = _membership(members).astype(np.uint64), factors.tolist()
        low, high = (chosen @ (factors >> np.uint64(shift) & LOW_HALF) for shift in (0, 32))
        each = [a + (b << 32) for a, b in zip(low.tolist(), high.tolist(), strict=True)]
        expected = vectors.combine([*blocks, *masks], each + weights[: len(masks)])
        row, blinder = (sum(map(int.__mul__, weights, x)) for x in (self.rows, self.blinders))
        return self._point(row, blinder) == expected


def _membership(members: Words) -> np.ndarray:
    return np.unpackbits(members[:, None].view(np.uint8), 1, bitorder="little").astype(bool)


def opens(
    record: Record, words: Mapping[str, np.ndarray], seeds: Mapping[int, bytes], points: bytes
) -> bool:
    """Whether these are the committed arrays, given every holder's seed and the record's points."""
    count = sum(block_counts(record.items, record.width))
    if (
        {name: x.shape for name, x in words.items()} != {x.name: x.shape for x in record.items}
        or seeds.keys() != set(record.holders)
        or (digest_of(points), len(points)) != (record.points, count * vectors.POINT_BYTES)
    ):
        return False
    members = np.frombuffer(os.urandom(8 * count), np.uint64)
    first, *others = record.holders
    rest, parts = [words[item.name] for item in record.items], []
    for holder in others:
        theirs = list(summand(seeds[holder], record.items).values())
        rest = [np.asarray(np.subtract(as_words(a), b)) for a, b in zip(rest, theirs, strict=True)]
        parts.append(Sums.of_blocks(theirs, seeds[holder], members, record.width))
    sums = sum(parts, Sums.of_blocks(rest, seeds[first], members, record.width))
    try:
        return sums.open(vectors.unpack(points), members)
    except ValueError:
        return False
