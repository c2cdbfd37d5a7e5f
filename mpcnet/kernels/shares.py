"""Fused share arithmetic: each kernel is the local part of one protocol step, in one pass.

All arrays of a call are flat and of one size, unless the kernel says otherwise. Results are
written over an argument, which is always a mask drawn for that step. A packed argument has a
field of `shift` bits for each value, and is unpacked only a block at a time.
"""

import numpy as np

from mpcnet.kernels.bits import BLOCK, read_fields, spread_block, write_fields
from mpcnet.kernels.jit import INT, WORD, Words, kernel, reads, writes

_ZERO, _ONE, _TOP = np.uint64(0), np.uint64(1), np.uint64(63)
LIFT = np.uint64(1 << 62)  # makes a value in [-2⁶², 2⁶²) non-negative, with its top bit clear


@kernel((reads(), reads(), WORD, writes()))
def add_multiple(x: Words, y: Words, factor: np.uint64, out: Words) -> None:
    """out = x + factor · y."""
    for i in range(out.size):
        out[i] = x[i] + factor * y[i]


@kernel((*[reads(1, "A")] * 4, WORD, WORD, writes()))
def add_mixed_product(
    x0: Words, x1: Words, y0: Words, y1: Words, mix: np.uint64, factor: np.uint64, out: Words
) -> None:
    """out += factor · (x0 + mix · x1) · (y0 + mix · y1)."""
    for i in range(out.size):
        out[i] += factor * (x0[i] + mix * x1[i]) * (y0[i] + mix * y1[i])


@kernel((reads(), reads(), reads(), reads(), INT, writes()))
def add_beaver(a: Words, b: Words, d: Words, e: Words, first: int, out: Words) -> None:
    """Turn a share of a·b into one of x·y, where d = x - a and e = y - b are open."""
    mine = _ZERO - np.uint64(first)
    for i in range(out.size):
        out[i] += d[i] * (b[i] + (e[i] & mine)) + a[i] * e[i]


@kernel((reads(), reads(), INT, INT, INT, writes(), writes()))
def add_wrap(
    masked: Words, top: Words, width: int, skip: int, shift: int, out: Words, packed: Words
) -> None:
    """Add top >> skip, a share of the mask's top bit, where the lifted masked value's is clear.

    `top` has fields of `width` bits, and may be `out` itself. The result is also `packed`.
    """
    down, block = np.uint64(skip), np.empty(min(out.size, BLOCK), np.uint64)
    for start in range(0, out.size, BLOCK):
        own, known = out[start : start + BLOCK], masked[start:]
        read_fields(top, width, out.size, start, block[: own.size])
        for i in range(own.size):
            own[i] += (block[i] >> down) & (((known[i] + LIFT) >> _TOP) - _ONE)
        write_fields(own, shift, out.size, start, packed)


@kernel((reads(), reads(), INT, writes()))
def shift_masked(masked: Words, theirs: Words, shift: int, wrap: Words) -> None:
    """The masked value rounded down, less both shares of the wrap, written over this party's.

    `theirs` is packed.
    """
    down, up = np.uint64(shift), np.uint64(64 - shift)
    block = np.empty(min(wrap.size, BLOCK), np.uint64)
    for start in range(0, wrap.size, BLOCK):
        own, known = wrap[start : start + BLOCK], masked[start:]
        read_fields(theirs, shift, wrap.size, start, block[: own.size])
        for i in range(own.size):
            floor = np.uint64(np.int64(known[i] + LIFT) >> np.int64(shift)) - (LIFT >> down)
            own[i] = floor - ((own[i] + block[i]) << up)


@kernel((reads(), INT, INT, writes()))
def shift_summand(summand: Words, shift: int, masked: int, out: Words) -> None:
    """A masked value rounded down, or else a mask rounded up, with no regard to the mask's wrap."""
    down, up = np.uint64(shift), np.uint64(64 - shift)
    for i in range(out.size):
        floor = np.uint64(np.int64(summand[i] + LIFT) >> np.int64(shift)) - (LIFT >> down)
        ceiling = (summand[i] >> down) + np.uint64((summand[i] << up) != _ZERO)
        out[i] = floor if masked else ceiling


@kernel((*[reads()] * 4, INT, INT, writes(), writes()))
def shift_mask(
    mask: Words,
    kept: Words,
    pad: Words,
    top: Words,
    shift: int,
    skip: int,
    rest: Words,
    packed: Words,
) -> None:
    """The helper's side of a truncation.

    `rest` holds the second pad, and then what completes `kept` to the mask rounded up plus both
    pads. `top` holds one share of the mask's top bit above its `skip` lowest bits, and the other
    share is `packed`.
    """
    down, up, unused = np.uint64(shift), np.uint64(64 - shift), np.uint64(skip)
    block = np.empty(min(mask.size, BLOCK), np.uint64)
    for start in range(0, mask.size, BLOCK):
        count = min(BLOCK, mask.size - start)
        for i in range(count):
            at = np.uint64(start + i)
            ceiling = (mask[at] >> down) + np.uint64((mask[at] << up) != _ZERO)
            block[i] = (mask[at] >> _TOP) - (top[at] >> unused)
            rest[at] = ceiling + ((pad[at] + rest[at]) << up) - kept[at]
        write_fields(block[:count], shift, mask.size, start, packed)


@kernel((reads(), reads(), INT, INT, writes()))
def shift_opened(opened: Words, top: Words, shift: int, first: int, high: Words) -> None:
    """From c = z + r, and shares of r's top bit and of r >> shift: a share of z >> shift."""
    down, up = np.uint64(shift), np.uint64(64 - shift)
    mine = _ZERO - np.uint64(first)
    for i in range(opened.size):
        c = opened[i] + LIFT
        wrap = top[i] & ((c >> _TOP) - _ONE)
        high[i] = (((c >> down) - (LIFT >> down)) & mine) - high[i] + (wrap << up)


@kernel((reads(), INT, writes()))
def unmask_bits(flipped: Words, first: int, coin: Words) -> None:
    """From the open bit XOR coin, and a share of the coin: a share of the bit, over `coin`."""
    mine = np.uint64(first)
    for i in range(coin.size):
        flip = _ZERO - flipped[i]
        coin[i] = ((coin[i] ^ flip) - flip) + (flip & mine)


@kernel((reads(), writes(2)))
def multiply_by_bits(plane: Words, out: Words) -> None:
    """Multiply each row by the bits of a plane."""
    block = np.empty(BLOCK, np.uint64)
    for start in range(0, out.shape[1], BLOCK):
        spread_block(plane, start, block)
        for row in range(len(out)):
            target = out[row, start : start + BLOCK]
            for i in range(target.size):
                target[i] &= _ZERO - block[i]


@kernel((reads(), reads(), reads(2), reads(2), INT, writes(2)))
def finish_select(
    flipped: Words, coin: Words, masked: Words, own: Words, adds_masked: int, out: Words
) -> None:
    """Turn a share of coin · mask into one of bit · x, for each row of x = masked + mask.

    `flipped` is the plane of the open bit XOR coin, and `coin` is a share of the coin. The share of
    x is `own`, plus the masked value at a party that `adds_masked`.
    """
    block, mine = np.empty(BLOCK, np.uint64), _ZERO - np.uint64(adds_masked)
    for start in range(0, out.shape[1], BLOCK):
        spread_block(flipped, start, block)
        for row in range(len(out)):
            target, coins = out[row, start : start + BLOCK], coin[start:]
            known, share = masked[row, start:], own[row, start:]
            for i in range(target.size):
                flip, term = _ZERO - block[i], known[i] * coins[i] + target[i]
                target[i] = ((term ^ flip) - flip) + ((share[i] + (known[i] & mine)) & flip)
