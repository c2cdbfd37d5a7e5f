"""Exactly uniform permutations from a stream."""

import numpy as np

from mpcnet.crypto.streams import Stream
from mpcnet.kernels.jit import Words
from mpcnet.kernels.permutations import swap_in_turn


def permutations(stream: Stream, serial: int, lines: int, count: int) -> Words:
    """Independent permutations of `count` places, numbered through all the lines.

    They take every slot of the serial number. A word is drawn again if it is among the last few,
    which would favour the low remainders.
    """
    options = np.arange(1, count + 1, dtype=np.uint64)
    last = ~(-options % options)
    words, slot = stream.words(serial, 0, (lines, count)), 0
    while (biased := words > last).any():
        slot += 1
        words[biased] = stream.words(serial, slot, (int(biased.sum()),))
    words %= options
    swap_in_turn(words)
    return words


def permuted(values: Words, places: Words) -> Words:
    """A new array, in which the values of shape (lines, count, width) are at these places."""
    rows = values.reshape(places.size, values.shape[-1])
    return rows.take(places.view(np.int64), 0)
