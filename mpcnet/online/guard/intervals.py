"""Testing that secrets lie in public intervals. Every claim ends in such tests.

The outcome of any number of tests is one secret word, a *verdict*: 0 if all passed, and otherwise
uniform. Verdicts add up to a verdict, and opening one tells a single bit.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mpcnet.kernels import bits
from mpcnet.kernels.jit import Words
from mpcnet.online.guard.coins import Coins
from mpcnet.online.protocols.base import NO_OFFSET, Bits, Protocol, Share

PARITIES = 40  # each misses a failed test with probability 1/2

_FEW = 512  # elements up to which a test of all 64 bits, among others, is cheaper than its own


class Interval(NamedTuple):
    """The integers from `least` to `most` pass, and those more than `slack` outside them fail.

    The words under test are within ±`bound`. A slack lets the test skip their low bits.
    """

    least: int
    most: int
    slack: int
    bound: int

    def outside(self, protocol: Protocol, x: Share) -> Bits:
        """Two rows: where x is too small, and where it is too large."""
        low = max(self.slack.bit_length() - 1, 0)
        lowered = 1 << low if low else 0  # a comparison may see x lowered by so much
        width = (self.bound + max(-self.least, self.most) + 1 + lowered).bit_length() + 1
        offsets = np.array([lowered - self.least, -self.most - 1]).view(np.uint64)
        below = protocol.sign(x, min(width, 64), low, offsets)
        return below[:1].above(protocol.invert(below[1:]))


Test = tuple[Interval, Share]  # of a flat share


def joined(protocol: Protocol, shares: Sequence[Share]) -> Share:
    """The shares concatenated along their first axis."""
    if len(shares) == 1:
        return shares[0]
    return protocol.linear(lambda *parts: np.concatenate(parts), *shares)


def failures(protocol: Protocol, tests: Iterable[Test]) -> list[Bits]:
    """Run the tests in shared rounds. No bit of the result is set unless one of them failed."""
    grouped: defaultdict[Interval, list[Share]] = defaultdict(list)
    for interval, x in tests:
        grouped[interval].append(x)
    tasks, few = [], []
    for interval, shares in grouped.items():
        x = joined(protocol, shares)
        if x.shape[0] > _FEW:
            tasks.append(partial(interval.outside, protocol, x))
        elif x.shape[0]:
            few.append((interval, x))
    if few:
        tasks.append(partial(_outside_any, protocol, few))
    return protocol.channel.together(*tasks) if tasks else []


def _outside_any(protocol: Protocol, tests: Sequence[Test]) -> Bits:
    """Where the distance to either end of its interval is negative, for several intervals."""
    ends = np.array([(-interval.least, interval.most) for interval, _ in tests]).T
    ends = ends.repeat([x.shape[0] for _, x in tests], 1).view(np.uint64)
    values = joined(protocol, [x for _, x in tests])
    distances = protocol.linear(
        lambda x, end: np.concatenate([end[0] + x, end[1] - x]), values, protocol.constant(ends)
    )
    return protocol.sign(distances, 64)


def verdict(protocol: Protocol, failed: Sequence[Bits], coins: Coins) -> Share:
    """A word that is 0 if no bit is set.

    Parities of random subsets of the bits take no traffic. Each then selects a secret random word.
    """
    total, *others = (_parities(x, index, coins) for index, x in enumerate(failed))
    for other in others:
        total ^= other
    chosen = protocol.select(total, protocol.random((PARITIES,)))
    return protocol.linear(lambda part: part.sum(keepdims=True), chosen)


def _parities(x: Bits, index: int, coins: Coins) -> Bits:
    size, rows = math.prod(x.shape), len(x)
    subsets = coins.subsets(index, (PARITIES, rows, bits.words_for(size)))
    # The last block of a plane has unused places, whose bits mean nothing.
    last = size % bits.BLOCK
    used = bits.slice_bits(np.ones(last, np.uint64), 0, 1, NO_OFFSET)[0, 0]
    subsets[..., subsets.shape[-1] - used.size :] &= used

    def parities(planes: Words) -> Words:
        folded = np.bitwise_xor.reduce(subsets & planes, (1, 2))
        odd = (np.bitwise_count(folded) & 1).astype(np.uint64)
        return bits.slice_bits(odd, 0, 1, NO_OFFSET).reshape(1, 1)

    return Bits(tuple(map(parities, x.parts)), (PARITIES,))
