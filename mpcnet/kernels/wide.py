"""The local steps of a product that is wider than a word, under `replicated`.

Read as signed words, the parts of a share give the integer x = m + λ₀ + λ₁ + 2⁶⁴·(e + a·b - c):

- e is -1 where m + 2⁶² wraps, and a is the top bit of that word. The pair know both.
- c is the carry of λ₀ + λ₁, and b is the top bit of that word, L. The helper knows both.

The terms in 2⁶⁴ matter only modulo 2^shift. So the helper shares L·L' modulo 2^(64 + shift), as a
whole word and a *field* of its low bits, and fields of b, b', b·L', b'·L, c and c'.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mpcnet.kernels.jit import INT, WORD, Words, inline, kernel, reads, writes

FIELDS = 5  # and one for each carry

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


@kernel((writes(2), writes(), *_OPERANDS))
def deal(
    fields: Words,
    whole: Words,
    x0: Words,
    x1: Words,
    y0: Words,
    y1: Words,
    shift: int,
    x_carries: int,
    y_carries: int,
) -> None:
    """The helper turns party 0's shares into party 1's."""
    down, up, last = np.uint64(shift), np.uint64(64 - shift), len(fields) - 1
    low_bits = (_ONE << down) - _ONE
    for i in range(whole.size):
        x, y = x0[i] + x1[i], y0[i] + y1[i]
        low, theirs = x * y, fields[0, i]
        borrow = np.uint64((low & low_bits) < theirs)
        whole[i] = ((low >> down) | (_high(x, y) << up)) - whole[i] - borrow
        fields[0, i] = low - theirs
        fields[1, i] = (x >> _TOP) - fields[1, i]
        fields[2, i] = (y >> _TOP) - fields[2, i]
        fields[3, i] = (x >> _TOP) * y - fields[3, i]
        fields[4, i] = (y >> _TOP) * x - fields[4, i]
        if x_carries:
            fields[FIELDS, i] = _carry(x0[i], x1[i]) - fields[FIELDS, i]
        if y_carries:
            fields[last, i] = _carry(y0[i], y1[i]) - fields[last, i]


@inline
def _add(
    low: np.uint64, high: np.uint64, left: np.uint64, right: np.uint64
) -> tuple[np.uint64, np.uint64]:
    """Add a signed product to a number of two words."""
    total = low + left * right
    return total, high + _high(left, right) + np.uint64(total < low)


@kernel((reads(2), writes(), INT, *_OPERANDS))
def summand(
    fields: Words,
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
    down, up, last = np.uint64(shift), np.uint64(64 - shift), len(fields) - 1
    mine = _ZERO - np.uint64(first)
    ceiling = ((_ONE << down) - _ONE) & ~mine
    for i in range(whole.size):
        m, n, x, y = x_masked[i], y_masked[i], x_mask[i], y_mask[i]
        a, b = (m + _LIFT) >> _TOP, (n + _LIFT) >> _TOP
        high = a * (n * fields[1, i] + fields[3, i]) + b * (m * fields[2, i] + fields[4, i])
        high -= (a & ~(m >> _TOP)) * (y + (n & mine)) + (b & ~(n >> _TOP)) * (x + (m & mine))
        if x_carries:
            high -= n * fields[FIELDS, i]
        if y_carries:
            high -= m * fields[last, i]
        low, high = _add(fields[0, i] + ceiling, high, m, y)
        low, high = _add(low, high, n, x)
        low, high = _add(low, high, m & mine, n)
        whole[i] += (low >> down) | (high << up)
