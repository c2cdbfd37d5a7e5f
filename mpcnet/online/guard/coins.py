"""The guard's public random numbers.

They hide nothing. They only have to be independent of the values under test, which they are
because no computation but the guard's reads them.
"""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from mpcnet.crypto.streams import SEED_BYTES, Stream
from mpcnet.kernels.bilinear import Shape
from mpcnet.kernels.jit import Words
from mpcnet.online.protocols.base import Protocol

if TYPE_CHECKING:
    from mpcnet.online.guard.projections import Projection

_SUBSETS = 2  # the slot after those of the two operands


class Coins:
    """The numbers that follow from one seed."""

    def __init__(self, protocol: Protocol, seed: bytes) -> None:
        self._protocol, self.seed = protocol, seed
        self._stream = Stream("guard", seed)
        self.weights = lru_cache(256)(self._weights)

    @classmethod
    def tossed(cls, protocol: Protocol) -> "Coins":
        """Coins from a seed that all parties get, and that none could choose or foresee."""
        words = protocol.open(protocol.random((SEED_BYTES // 8,)), protocol.channel.group)
        assert words is not None
        return cls(protocol, words.tobytes())

    def _weights(self, sides: tuple["Projection", ...]) -> tuple[Words, ...]:
        """For the left and for the right operand, rows of uniform integers within ±reach."""
        return tuple(
            self._stream.words(0, side, (x.sums, x.block)) % np.uint64(2 * x.reach + 1)
            - np.uint64(x.reach)
            for side, x in enumerate(sides)
        )

    def subsets(self, index: int, shape: Shape) -> Words:
        """Fresh uniform words. Those of different indices are independent."""
        return self._protocol.local_words(shape, lambda: self._stream.words(index, _SUBSETS, shape))
