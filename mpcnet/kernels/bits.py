"""Bit slices and packed fields.

A *plane* holds one bit of every value, 64 values to a word. Values are taken in blocks of
64 × `_TILE`; within a block of w words, value j·w + i is bit j of word i. That order lets every
loop here run down contiguous words. Only `slice_bits`, `spread` and `regroup` depend on it.

Packed fields lie end to end. Each whole block of 64 × `_LANES` values is `_LANES` such runs, which
are interleaved word by word: value j·`_LANES` + i is field j of run i. The rest is one run.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from mpcnet.kernels.jit import INT, Words, inline, kernel, reads, writes
from mpcnet.kernels.tiles import Code, address

_TILE = 32
BLOCK = 64 * _TILE  # values
_LANES = 64
_ZERO, _ONE, _ALL = np.uint64(0), np.uint64(1), ~np.uint64(0)


def words_for(bits: int) -> int:
    """How many words hold this many bits."""
    return (bits + 63) // 64


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _swap_squares(typing: Any, start: Any, span: Any) -> Any:
    """Three steps of a transposition, on four columns of eight rows that are `span` rows apart."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        code, pitch = Code(b, 4), 8 * _TILE * span.literal_value
        rows = [code.load(code.words, args[0], row * pitch) for row in range(8)]
        for step in (4, 2, 1):
            run = step * span.literal_value
            shift, keep = code.every(run), code.every(int(_ALL) // ((1 << run) + 1))
            for row in (row for row in range(8) if not row & step):
                swap = b.and_(b.xor(b.lshr(rows[row], shift), rows[row + step]), keep)
                rows[row] = b.xor(rows[row], b.shl(swap, shift))
                rows[row + step] = b.xor(rows[row + step], swap)
        for row, words in enumerate(rows):
            code.store(words, args[0], row * pitch)

    return types.void(INT, span), generate


@kernel((reads(), reads(), INT, writes(3)))
def _slice(values: Words, offsets: Words, low: int, out: Words) -> None:
    count, _, words = out.shape
    tile = np.empty(BLOCK, np.uint64)
    for first in range(0, words, _TILE):
        width = min(_TILE, words - first)
        block = values[64 * first : 64 * (first + width)]
        for k in range(offsets.size):
            offset = offsets[k]
            if block.size == BLOCK:
                for i in range(BLOCK):
                    tile[i] = block[i] + offset
            else:
                for row in range(64):
                    for i in range(width):
                        at = row * width + i
                        tile[row * _TILE + i] = block[at] + offset if at < block.size else _ZERO
            # Transpose 64 × 64 bits in each column of the tile, by swapping ever smaller squares.
            for column in range(address(tile), address(tile) + 8 * width, 32):
                for row in range(8):
                    _swap_squares(column + 8 * _TILE * row, 8)
                for row in range(low & -8, low + count, 8):
                    _swap_squares(column + 8 * _TILE * row, 1)
            for bit in range(count):
                source, target = tile[(low + bit) * _TILE :], out[bit, k, first:]
                for i in range(width):
                    target[i] = source[i]


def slice_bits(values: Words, low: int, high: int, offsets: Words) -> Words:
    """Planes `low` to `high - 1` of the values plus each offset: (planes, offsets, words)."""
    if not 0 <= low < high <= 64:
        raise ValueError("planes out of range")
    out = np.empty((high - low, offsets.size, words_for(values.size)), np.uint64)
    _slice(values.ravel(), offsets, low, out)
    return out


@inline
def spread_block(plane: Words, start: int, out: Words) -> None:
    """Write a 0 or 1 for each value of the block that begins with value `start`, while they fit."""
    source = plane[start // 64 : start // 64 + _TILE]
    for bit in range(64):
        target = out[bit * source.size : (bit + 1) * source.size]
        for i in range(target.size):
            target[i] = (source[i] >> np.uint64(bit)) & _ONE


@kernel((reads(2), writes(2)))
def _spread(planes: Words, out: Words) -> None:
    for row in range(len(out)):
        for start in range(0, out.shape[1], BLOCK):
            spread_block(planes[row], start, out[row, start:])


def spread(planes: Words, size: int) -> Words:
    """Planes (rows, words) as a word of 0 or 1 for each of `size` values: (rows, size)."""
    out = np.empty((len(planes), size), np.uint64)
    _spread(np.ascontiguousarray(planes), out)
    return out


@kernel((reads(2), writes(2)))
def _collect(values: Words, out: Words) -> None:
    rows, words = out.shape
    for row in range(rows):
        for first in range(0, words, _TILE):
            target = out[row, first : first + _TILE]
            for bit in range(64):
                start = 64 * first + bit * target.size
                source = values[row, start : start + target.size]
                for i in range(source.size):
                    target[i] |= source[i] << np.uint64(bit)


def regroup(planes: Words, size: int, rows: int) -> Words:
    """Planes of `size` values each, joined end to end and cut into so many planes."""
    length = len(planes) * size // rows
    if size == length or not (size % BLOCK or length % BLOCK):
        return planes.reshape(rows, words_for(length))
    out = np.zeros((rows, words_for(length)), np.uint64)
    _collect(spread(planes, size).reshape(rows, length), out)
    return out


@inline
def write_fields(values: Words, width: int, size: int, start: int, packed: Words) -> None:
    """Replace the fields from `start` on, among `size` that are packed. `width` is below 64.

    Writing the last field clears the bits after it.
    """
    keep, stop = _ALL >> np.uint64(64 - width), start + values.size
    at, interleaved = start, min(stop, size & -64 * _LANES)
    while at < interleaved:
        row, lane = at // _LANES, at % _LANES
        source = values[at - start : at - start + _LANES - lane]
        word, used = (row * width >> 6) * _LANES + lane, row * width & 63
        target, up = packed[word:], np.uint64(used)
        for i in range(source.size):
            target[i] = (target[i] & ~(keep << up)) | ((source[i] & keep) << up)
        if used + width > 64:
            target, down = packed[word + _LANES :], np.uint64(64 - used)
            for i in range(source.size):
                target[i] = (target[i] & ~(keep >> down)) | ((source[i] & keep) >> down)
        at += source.size
    if at == stop:
        return
    source, word, used = values[at - start :], at * width >> 6, at * width & 63
    held = packed[word] & ~(_ALL << np.uint64(used))
    for i in range(source.size):
        value = source[i] & keep
        held |= value << np.uint64(used)
        used += width
        if used >= 64:
            packed[word] = held
            word += 1
            used -= 64
            held = value >> np.uint64(width - used)
    if used:
        packed[word] = held if stop == size else held | (packed[word] & _ALL << np.uint64(used))


@kernel((reads(), INT, writes()))
def _pack(values: Words, width: int, out: Words) -> None:
    write_fields(values, width, values.size, 0, out)


def pack(values: Words, width: int) -> Words:
    """The low `width` bits of each value, packed. No other bit of a value is in the result."""
    if width == 64:
        return values.ravel()
    out = np.empty(words_for(values.size * width), np.uint64)
    _pack(values.ravel(), width, out)
    return out


@inline
def read_fields(packed: Words, width: int, size: int, start: int, out: Words) -> None:
    """Fill `out` with the fields from `start` on, among `size` that are packed."""
    keep, stop = _ALL >> np.uint64(64 - width), start + out.size
    at, interleaved = start, min(stop, size & -64 * _LANES)
    while at < interleaved:
        bit, lane = at // _LANES * width, at % _LANES
        target = out[at - start : at - start + _LANES - lane]
        low = packed[(bit >> 6) * _LANES + lane :]
        high = packed[(bit + width - 1 >> 6) * _LANES + lane :]
        down, up = np.uint64(bit & 63), np.uint64(63 - (bit & 63))
        for i in range(target.size):
            target[i] = ((low[i] >> down) | (high[i] << _ONE << up)) & keep
        at += target.size
    target, last = out[at - start :], np.uint64(packed.size - 1)
    for i in range(target.size):
        position = np.uint64((at + i) * width)
        word, skip = position >> np.uint64(6), position & np.uint64(63)
        following = packed[min(word + _ONE, last)] << _ONE << (np.uint64(63) - skip)
        target[i] = ((packed[word] >> skip) | following) & keep


@kernel((reads(), INT, writes()))
def _unpack(packed: Words, width: int, out: Words) -> None:
    read_fields(packed, width, out.size, 0, out)


def unpack(packed: Words, width: int, size: int) -> Words:
    """Undo `pack`."""
    if packed.size != words_for(size * width):
        raise ValueError("the packed words do not match the size")
    if width == 64:
        return packed
    out = np.empty(size, np.uint64)
    _unpack(packed, width, out)
    return out


def pair_products(planes: Words) -> Words:
    """The planes, then the AND of each pair of them but the last plane, as `digits` takes them."""
    pairs = 2 * ((len(planes) - 1) // 2)
    return np.concatenate([planes, planes[0:pairs:2] & planes[1:pairs:2]])


@kernel((reads(3), reads(2), INT, writes(4)))
def _digits(public: Words, shared: Words, first: int, out: Words) -> None:
    count, offsets, words = public.shape
    mine = np.uint64(0) - np.uint64(first)
    for digit in range(out.shape[1]):
        r0, r1 = shared[2 * digit], shared[2 * digit + 1]
        for k in range(offsets):
            c0, c1 = public[2 * digit, k], public[2 * digit + 1, k]
            generate, propagate = out[0, digit, k], out[1, digit, k]
            if 2 * digit + 2 < count:
                both = shared[count + digit]
                for i in range(words):
                    generate[i] = (c1[i] & r1[i]) ^ (c0[i] & ((c1[i] & r0[i]) ^ both[i]))
                for i in range(words):
                    known = c1[i] & c0[i] & mine
                    propagate[i] = known ^ (c1[i] & r0[i]) ^ (c0[i] & r1[i]) ^ both[i]
            else:
                for i in range(words):
                    generate[i] = c0[i] & r0[i]
                    propagate[i] = (c0[i] & mine) ^ r0[i]


def digits(public: Words, shared: Words, first: bool) -> Words:
    """XOR shares of whether each two-bit digit of a sum generates, and propagates, a carry.

    One summand is public, as planes (count, offsets, words). The other is shared, as its
    `pair_products`. The top plane carries into nothing and is left out. `first` marks the one
    party that adds public terms. The result is (2, digits, offsets, words).
    """
    count, offsets, words = public.shape
    out = np.empty((2, count // 2, offsets, words), np.uint64)
    _digits(public, shared, first, out)
    return out


@kernel((reads(2), reads(3), reads(2), reads(3), INT, INT, writes(3)))
def add_conjunction(
    a: Words, b: Words, d: Words, e: Words, first: int, repeat: int, out: Words
) -> None:
    """Finish a boolean Beaver product: `out` holds a share of a AND b, and then of x AND y.

    d = x XOR a and e = y XOR b are open. Row i of x meets row i // repeat of each layer of y.
    """
    mine = np.uint64(0) - np.uint64(first)
    for layer in range(out.shape[0]):
        for row in range(out.shape[1]):
            target, a_row, d_row = out[layer, row], a[row], d[row]
            b_row, e_row = b[layer, row // repeat], e[layer, row // repeat]
            for i in range(target.size):
                target[i] ^= (d_row[i] & (b_row[i] ^ (e_row[i] & mine))) ^ (a_row[i] & e_row[i])
