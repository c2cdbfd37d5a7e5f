"""Boolean circuits on shared planes, each of logarithmic depth.

Carries are combined as pairs of layers (generate, propagate), with the lowest digit in row 0.
"""

import numpy as np

from mpcnet.kernels.jit import Words
from mpcnet.online.protocols.base import Bits, Protocol


def carry_out(protocol: Protocol, digits: Bits) -> Bits:
    """One row: the carry out of the top digit."""
    while (count := digits.parts[0].shape[1]) > 1:
        paired = count - count % 2
        layers = 2 if count > 2 else 1  # nothing asks whether the whole sum propagates
        passed = protocol.and_(digits[1, 1:paired:2], digits[:layers, 0:paired:2])
        digits = passed.map(_join_pairs, digits)
    return digits[0]


def _join_pairs(passed: Words, digits: Words) -> Words:
    passed[0] ^= digits[0, 1::2]
    return np.concatenate([passed, digits[:, -1:]], 1) if digits.shape[1] % 2 else passed


def scan(protocol: Protocol, layers: Bits, span: int = 1) -> Bits:
    """Sklansky's prefix network. Row i of the result combines rows 0 to i.

    Two layers are carries, and the first layer of the result is the carry out of each digit.
    One layer is a running AND. Blocks of `span` rows must be combined already.
    """
    depth, count = layers.parts[0].shape[:2]
    layers = layers.map(np.copy)
    rows = np.arange(count)
    while span < count:
        upper = rows[rows & span != 0]
        below = layers[:, span - 1 : count - 1 : 2 * span]
        passed = protocol.and_(layers[-1, upper], below, span)
        for part, new in zip(layers.parts, passed.parts, strict=True):
            if depth == 2:
                new[0] ^= part[0, upper]
            part[:, upper] = new
        span *= 2
    return layers


def both(protocol: Protocol, x: Bits, y: Bits) -> Bits:
    """x AND y, where y has as many rows as x, or one row that meets them all."""
    return protocol.and_(x, y[None], len(x) // len(y))[0]


def every(protocol: Protocol, x: Bits) -> Bits:
    """One row: the AND of all rows."""
    return protocol.conjunction(x[:, None])


def highest(protocol: Protocol, x: Bits) -> Bits:
    """Of the rows that are set, keep only the last."""
    seen = protocol.invert(scan(protocol, protocol.invert(x)[None, ::-1])[0, ::-1])
    return (seen[:-1] ^ seen[1:]).above(seen[-1:])


def one_hot(protocol: Protocol, x: Bits, enable: Bits | None = None) -> Bits:
    """2^rows rows: the one that the bits of x number is set, or is `enable` if that is given."""
    if len(x) == 1:
        if enable is None:
            return protocol.invert(x).above(x)
        one = both(protocol, x, enable)
        return (enable ^ one).above(one)
    half = len(x) // 2
    low, high = protocol.channel.together(
        lambda: one_hot(protocol, x[:half], enable), lambda: one_hot(protocol, x[half:])
    )
    return both(protocol, low.map(lambda part: np.tile(part, (len(high), 1))), high)


def intervals(protocol: Protocol, below: Bits) -> Bits:
    """One-hot rows for a value's interval, from whether it is below each of some rising edges."""
    return below[:1].above(below[:-1] ^ below[1:], protocol.invert(below[-1:]))
