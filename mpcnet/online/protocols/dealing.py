"""How the helper of `replicated` gets two shares of its values to the pair.

Of each word, one member of the pair draws its share from the stream that it has in common with the
helper, and the other is sent the rest. Party 0 draws a small array whole. A large one is cut in
half, and party 1 draws the second half, so that both of the helper's links carry data.

A cut may fall within a packed field: exchanging bits between two shares leaves their sum as it is.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from mpcnet.crypto.streams import Stream
from mpcnet.kernels.jit import Words
from mpcnet.net import Channel
from mpcnet.online.protocols.tradeoffs import ROUND

HELPER = 2

Sizes = tuple[int, ...]  # of arrays, in bytes


@lru_cache(1024)
def heads(sizes: Sizes) -> Sizes:
    """The bytes of each array that party 0 draws, and party 1 is sent."""
    return tuple(size // 16 * 8 if 8 * size > ROUND else size for size in sizes)


class Dealing:
    """`streams` has, by member of the pair, the stream that it has in common with the helper."""

    def __init__(self, channel: Channel, streams: Mapping[int, Stream]) -> None:
        self._channel, self._streams = channel, streams

    def draw(self, serial: int, sizes: Sizes) -> list[Words]:
        """New arrays, filled wherever this party has the stream. The helper has both."""
        arrays, streams = [], self._streams
        for slot, (size, head) in enumerate(zip(sizes, heads(sizes), strict=True)):
            arrays.append(array := np.empty(size // 8, np.uint64))
            if 0 in streams:
                streams[0].fill(serial, slot, array[: head // 8])
            if head < size and 1 in streams:
                streams[1].fill(serial, slot, array[head // 8 :])
        return arrays

    def send(self, rests: Sequence[Words], sizes: Sizes) -> None:
        """The helper sends what completes the words of `draw`."""
        if (cuts := heads(sizes)) == sizes:
            self._channel.push(1, rests)
        else:
            self._channel.push_each(_halves(rests, cuts))

    def receive(self, serial: int, sizes: Sizes) -> list[Words]:
        """The shares of a member of the pair."""
        channel, cuts = self._channel, heads(sizes)
        if cuts == sizes and channel.id == 1:
            return [buffer.view(np.uint64) for buffer in channel.pull(HELPER, sizes)]
        arrays = self.draw(serial, sizes)
        if cuts != sizes:
            channel.pull_into(HELPER, _halves(arrays, cuts)[channel.id])
        return arrays


def _halves(arrays: Sequence[Words], cuts: Sizes) -> dict[int, list[np.ndarray]]:
    """The bytes that each member of the pair is sent."""
    pairs = [(array.view(np.uint8), cut) for array, cut in zip(arrays, cuts, strict=True)]
    return {1: [x[:cut] for x, cut in pairs], 0: [x[cut:] for x, cut in pairs]}
