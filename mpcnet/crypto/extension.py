"""Extends a few seeds to any number of random oblivious transfers, for semi-honest parties.

This is SoftSpokenOT (Roy, 2022) with groups of 16 seeds: the extension of Ishai, Kilian, Nissim and
Petrank (2003) with 32 bits sent for each transfer instead of 128. With π for AES under a public
key, a seed s expands to π(s ⊕ i) ⊕ s ⊕ i, and a key x gives its pads by the tweakable
correlation-robust hash π(π(x) ⊕ i) ⊕ π(x) of Guo, Katz, Wang and Yu (2020).

Both ends number the transfers alike, so they must make calls of the same sizes in the same order.
A number is used once: it gives the seeds' counter and the hash's tweak. One guess of an attacker
can be tried against every block under a key of π, so a key serves 2¹⁶ blocks of pads, or one call.
"""

import hashlib
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from mpcnet.kernels import transfers
from mpcnet.kernels.jit import Words
from mpcnet.kernels.transfers import GROUPS, LEAVES, LEVELS, TILE

BASE_MESSAGES = 32, 32 * 128, 16 * LEVELS * LEAVES * GROUPS  # bytes, of those that give the seeds

_REKEY = 1 << 16  # blocks of pads; the hidden seeds give at most a quarter as many
_HASHED = 1 << 12  # blocks at a time, which stay in the cache


def padded(count: int) -> int:
    """The transfers that a call for this many makes: a block of AES serves 128."""
    return -(-count // 128) * 128


def message_words(count: int) -> int:
    """The size of the receiver's message."""
    return GROUPS * padded(count) // 64


def _encrypt(cipher: CipherContext, blocks: Words) -> Words:
    """The encrypted blocks, followed by one spare block that `update_into` requires."""
    out = np.empty(blocks.size + 2, np.uint64)
    cipher.update_into(blocks.data.cast("B"), out.data.cast("B"))
    return out


class _End:
    """The state that both ends of an extension have.

    `name` is public, and different for each pair of ends. `seeds` has the axes (leaf, group, word).
    """

    def __init__(self, name: bytes, seeds: Words) -> None:
        self._name = name
        self._seeds = seeds.reshape(LEAVES * GROUPS, 2)
        self._used = 0
        self._room = 0  # blocks that the keys may still serve

    def __reduce__(self) -> NoReturn:
        raise TypeError("transfers cannot be copied: their pads would be used twice")

    def _reserve(self, count: int, words: int) -> int:
        """The number of the first of `count` new transfers, with pads of this many words."""
        first, blocks = self._used, padded(count) * ((words + 1) // 2)
        self._used += padded(count)
        if blocks > self._room:
            self._room = _REKEY
            keys = hashlib.sha256(b"mpcnet/v1/extension\0%b%d" % (self._name, first)).digest()
            self._expander, self._hasher = (
                Cipher(algorithms.AES(key), modes.ECB()).encryptor()
                for key in (keys[:16], keys[16:])
            )
        self._room = max(self._room - blocks, 0)
        return first

    def _tiles(self, first: int, count: int) -> Iterator[tuple[int, int, Words, Words]]:
        """Each tile's range of words, its seeds' counter blocks, and their encryptions."""
        words = padded(count) // 64
        for start in range(0, words, TILE):
            stop = min(start + TILE, words)
            plain = np.empty(len(self._seeds) * (stop - start), np.uint64)
            transfers.count_from(self._seeds, first // 128 + start // 2, plain)
            yield start, stop, plain, _encrypt(self._expander, plain)

    def _hash(self, first: int, keys: Words, pads: Words) -> None:
        count, words = pads.shape
        blocks = (words + 1) // 2
        step = max(_HASHED // blocks, 1)
        for start in range(0, count, step):
            stop = min(start + step, count)
            inner = _encrypt(self._hasher, keys[2 * start : 2 * stop])
            tweaked = np.empty(2 * blocks * (stop - start), np.uint64)
            transfers.tweak(inner, first + start, blocks, tweaked)
            transfers.feed_forward(inner, _encrypt(self._hasher, tweaked), pads[start:stop])


class Receiver(_End):
    """Learns one pad of each transfer, and nothing of the other."""

    def choose(self, choices: Words, words: int) -> tuple[Words, Words]:
        """For flat choices of 0 or 1: the message to send, and the chosen pads (count, words)."""
        count = choices.size
        first = self._reserve(count, words)
        message = np.empty(message_words(count), np.uint64)
        keys = np.empty(2 * padded(count), np.uint64)
        for start, stop, plain, leaves in self._tiles(first, count):
            transfers.choose_tile(
                plain,
                leaves,
                choices[64 * start : 64 * stop],
                message[GROUPS * start : GROUPS * stop],
                keys[128 * start : 128 * stop],
            )
        pads = np.empty((count, words), np.uint64)
        self._hash(first, keys, pads)
        return message, pads


class Sender(_End):
    """Learns both pads of each transfer, and nothing of the choice.

    `offset` has the numbers of the seeds that it lacks, which stand at leaf 0 and go into no key.
    """

    def __init__(self, name: bytes, seeds: Words, offset: Words) -> None:
        super().__init__(name, seeds)
        self._offset = offset

    def answer(self, message: Words, count: int, words: int) -> Words:
        """The pads of both choices, (2, count, words), from the receiver's message."""
        if message.size != message_words(count):
            raise ValueError("the message does not match the number of transfers")
        first = self._reserve(count, words)
        keys = np.empty((2, 2 * padded(count)), np.uint64)
        for start, stop, plain, leaves in self._tiles(first, count):
            part = message[GROUPS * start : GROUPS * stop]
            zero, one = keys[0, 128 * start : 128 * stop], keys[1, 128 * start : 128 * stop]
            transfers.answer_tile(plain, leaves, part, self._offset, zero, one)
        pads = np.empty((2, count, words), np.uint64)
        for choice in (0, 1):
            self._hash(first, keys[choice], pads[choice])
        return pads
