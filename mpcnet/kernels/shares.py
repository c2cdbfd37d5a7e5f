"""Fused share arithmetic: each kernel is the local part of one protocol step, in one pass.

All arrays of a call are flat and of one size, unless the kernel says otherwise. Results are
written over an argument, which is always a mask drawn for that step.
"""

import numpy as np

from mpcnet.kernels.jit import INT, WORD, Words, kernel, reads, writes

_ZERO, _ONE, _TOP = np.uint64(0), np.uint64(1), np.uint64(63)
LIFT = np.uint64(1 << 62)  # makes a value in [-2⁶², 2⁶²) non-negative, with its top bit clear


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


@kernel((reads(), reads(), INT, writes()))
def add_wrap(masked: Words, top: Words, skip: int, out: Words) -> None:
    """Add top >> skip, a share of the mask's top bit, where the lifted masked value's is clear.

    `top` may be `out` itself.
    """
    down = np.uint64(skip)
    for i in range(out.size):
        out[i] += (top[i] >> down) & (((masked[i] + LIFT) >> _TOP) - _ONE)


@kernel((reads(), reads(), INT, writes()))
def shift_masked(masked: Words, theirs: Words, shift: int, wrap: Words) -> None:
    """The masked value rounded down, less both shares of the wrap, written over this party's."""
    down, up = np.int64(shift), np.uint64(64 - shift)
    lift = LIFT >> np.uint64(shift)
    for i in range(masked.size):
        floor = np.uint64(np.int64(masked[i] + LIFT) >> down)
        wrap[i] = floor - lift - ((wrap[i] + theirs[i]) << up)


@kernel((reads(), INT, INT, writes()))
def shift_summand(summand: Words, shift: int, masked: int, out: Words) -> None:
    """A masked value rounded down, or else a mask rounded up, with no regard to the mask's wrap."""
    down, up = np.uint64(shift), np.uint64(64 - shift)
    for i in range(out.size):
        floor = np.uint64(np.int64(summand[i] + LIFT) >> np.int64(shift)) - (LIFT >> down)
        ceiling = (summand[i] >> down) + np.uint64((summand[i] << up) != _ZERO)
        out[i] = floor if masked else ceiling


@kernel((reads(), reads(), reads(), INT, INT, writes(), writes()))
def shift_mask(
    mask: Words, kept: Words, pad: Words, shift: int, skip: int, rest: Words, top: Words
) -> None:
    """The helper's side of a truncation.

    `rest` holds the second pad, and then what completes `kept` to the mask rounded up plus both
    pads. `top` holds one share of the mask's top bit above its `skip` lowest bits, and then the
    other share. It may be `pad` itself.
    """
    down, up, unused = np.uint64(shift), np.uint64(64 - shift), np.uint64(skip)
    for i in range(mask.size):
        ceiling = (mask[i] >> down) + np.uint64((mask[i] << up) != _ZERO)
        rest[i] = ceiling + ((pad[i] + rest[i]) << up) - kept[i]
        top[i] = (mask[i] >> _TOP) - (top[i] >> unused)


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


@kernel((reads(), reads(), reads(2), reads(2), writes(2)))
def finish_select(flipped: Words, coin: Words, masked: Words, own: Words, out: Words) -> None:
    """Turn a share of coin · mask into one of bit · x, for each row of x = masked + mask.

    `flipped` is the open bit XOR coin; `coin` and `own` are shares of the coin and of x.
    """
    for row in range(out.shape[0]):
        target, masked_row, own_row = out[row], masked[row], own[row]
        for i in range(target.size):
            flip = _ZERO - flipped[i]
            term = masked_row[i] * coin[i] + target[i]
            target[i] = ((term ^ flip) - flip) + (own_row[i] & flip)
