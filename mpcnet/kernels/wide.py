"""The local steps of a product that is wider than a word, under `replicated`.

Read as signed words, the parts of a share give the integer x = m + λ₀ + λ₁ + 2⁶⁴·(e + a·b - c):

- e is -1 where m + 2⁶² wraps, and a is the top bit of that word. The pair know both.
- c is the carry of λ₀ + λ₁, and b is the top bit of that word, L. The helper knows both.

The terms in 2⁶⁴ matter only modulo 2^shift. So the helper shares L·L' modulo 2^(64 + shift), as a
whole word and a *field* of its low bits, and fields of b, b', b·L', b'·L, c and c'. The fields are
packed, one kind after another, and are unpacked only a tile at a time.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mpcnet.kernels.bits import read_fields, write_fields
from mpcnet.kernels.jit import INT, WORD, Words, inline, kernel, reads, writes
from mpcnet.kernels.tiles import address, copy, prefetch_words

FIELDS = 5  # and one for each carry

_TILE = 128
_ZERO, _ONE, _TOP = np.uint64(0), np.uint64(1), np.uint64(63)
_LIFT = np.uint64(1 << 62)
_OPERANDS = (*[reads(1, "A")] * 4, INT, INT, INT)


@intrinsic  # type: ignore[untyped-decorator]
def _high(context: Any, left: Any, right: Any) -> Any:
    """The upper word of the product of two words that are read as signed."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        double = ir.IntType(128)
        product = builder.mul(*(builder.sext(word, double) for word in arguments))
        return builder.trunc(builder.lshr(product, double(64)), ir.IntType(64))

    return types.uint64(WORD, WORD), build


@inline
def _carry(first: np.uint64, second: np.uint64) -> np.uint64:
    """The signed sum of two words less the signed word of their sum, in units of 2⁶⁴."""
    total = first + second
    return (total >> _TOP) + np.uint64(total < first) - (first >> _TOP) - (second >> _TOP)


@inline
def _load(operands: tuple[Words, ...], start: int, count: int, tile: Words) -> None:
    """Copy a tile of each operand, so that the arithmetic meets no strides."""
    for row in range(len(operands)):
        source, target = operands[row][start:], tile[row]
        if source.strides[0] == 8:
            copy(address(target), address(source), 8 * count)
            prefetch_words(address(source) + 8 * _TILE, count)
        elif source.strides[0] or not start:  # one repeated word is still there from the last tile
            for i in range(count):
                target[i] = source[i]


@kernel((writes(), writes(), *_OPERANDS))
def deal(
    packed: Words,
    whole: Words,
    x0: Words,
    x1: Words,
    y0: Words,
    y1: Words,
    shift: int,
    x_carries: int,
    y_carries: int,
) -> None:
    """The helper turns the shares that are drawn into those that it sends."""
    down, up, size = np.uint64(shift), np.uint64(64 - shift), whole.size
    low_bits, kinds = (_ONE << down) - _ONE, FIELDS + x_carries + y_carries
    parts, fields = np.empty((4, _TILE), np.uint64), np.empty((kinds, _TILE), np.uint64)
    for start in range(0, size, _TILE):
        own = whole[start : start + _TILE]
        count = own.size
        _load((x0, x1, y0, y1), start, count, parts)
        for kind in range(kinds):
            read_fields(packed, shift, kinds * size, kind * size + start, fields[kind, :count])
        for i in range(count):
            x, y = parts[0, i] + parts[1, i], parts[2, i] + parts[3, i]
            low, theirs = x * y, fields[0, i]
            borrow = np.uint64((low & low_bits) < theirs)
            own[i] = ((low >> down) | (_high(x, y) << up)) - own[i] - borrow
            fields[0, i] = low - theirs
        for side in range(2):
            first, second = parts[2 * side], parts[2 * side + 1]
            third, fourth = parts[2 - 2 * side], parts[3 - 2 * side]
            tops, products = fields[1 + side], fields[3 + side]
            for i in range(count):
                top = (first[i] + second[i]) >> _TOP
                tops[i] = top - tops[i]
                products[i] = ((third[i] + fourth[i]) & (_ZERO - top)) - products[i]
            if y_carries if side else x_carries:
                carries = fields[kinds - 1 if side else FIELDS]
                for i in range(count):
                    carries[i] = _carry(first[i], second[i]) - carries[i]
        for kind in range(kinds):
            write_fields(fields[kind, :count], shift, kinds * size, kind * size + start, packed)


@inline
def _add(
    low: np.uint64, high: np.uint64, left: np.uint64, right: np.uint64
) -> tuple[np.uint64, np.uint64]:
    """Add a signed product to a number of two words."""
    total = low + left * right
    return total, high + _high(left, right) + np.uint64(total < low)


@kernel((reads(), writes(), INT, *_OPERANDS))
def summand(
    packed: Words,
    whole: Words,
    first: int,
    x_masked: Words,
    x_mask: Words,
    y_masked: Words,
    y_mask: Words,
    shift: int,
    x_carries: int,
    y_carries: int,
) -> None:
    """Add this member of the pair's summand, shifted down, to its share of the masks' product."""
    down, up, size = np.uint64(shift), np.uint64(64 - shift), whole.size
    mine, kinds = _ZERO - np.uint64(first), FIELDS + x_carries + y_carries
    ceiling = ((_ONE << down) - _ONE) & ~mine
    parts, fields = np.empty((4, _TILE), np.uint64), np.empty((kinds, _TILE), np.uint64)
    for start in range(0, size, _TILE):
        own = whole[start : start + _TILE]
        count = own.size
        _load((x_masked, x_mask, y_masked, y_mask), start, count, parts)
        for kind in range(kinds):
            read_fields(packed, shift, kinds * size, kind * size + start, fields[kind, :count])
        for side in range(2):  # the terms in 2⁶⁴
            masked, other, mask = parts[2 * side], parts[2 - 2 * side], parts[3 - 2 * side]
            tops, products = fields[1 + side], fields[3 + side]
            carried = _ZERO - np.uint64(y_carries if side else x_carries)
            carries = fields[kinds - 1 if side or not x_carries else FIELDS]
            for i in range(count):
                a = _ZERO - ((masked[i] + _LIFT) >> _TOP)
                e = a & ((masked[i] >> _TOP) - _ONE)
                high = other[i] * ((tops[i] & a) - (carries[i] & carried)) + (products[i] & a)
                own[i] += (high - (e & (mask[i] + (other[i] & mine)))) << up
        for i in range(count):
            m, x, n, y = parts[0, i], parts[1, i], parts[2, i], parts[3, i]
            low, high = _add(fields[0, i] + ceiling, _ZERO, m, y)
            low, high = _add(low, high, n, x)
            if first:
                low, high = _add(low, high, m, n)
            own[i] += (low >> down) | (high << up)
