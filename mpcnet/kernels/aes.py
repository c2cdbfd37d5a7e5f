"""AES-128 in counter mode by the VAES instructions, which encrypt two blocks at once.

On a CPU that has them, this is twice as fast as OpenSSL. No table is read, so the time does not
depend on the key. The kernels can be called only where `SUPPORTED` is true.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mpcnet.kernels.jit import INT, WORD, Words, kernel, reads, writes
from mpcnet.kernels.tiles import I8, I32, I64, Code, address, host

SUPPORTED = {"+aes", "+avx2", "+vaes"} <= set(host()[1].split(","))

_STEP = 32  # words that are encrypted side by side, in eight registers
_CONSTANTS = 0x01, 0x02, 0x04, 0x08, 0x10, 0x20, 0x40, 0x80, 0x1B, 0x36  # one for each round
_ROUNDS = len(_CONSTANTS)


def _round(code: Code, state: Any, key: Any, last: bool) -> Any:
    """One round on two blocks."""
    name = "llvm.x86.aesni.aesenclast.256" if last else "llvm.x86.aesni.aesenc.256"
    kind = ir.FunctionType(code.words, [code.words] * 2)
    return code.ir.call(cgutils.get_or_insert_function(code.ir.module, kind, name), [state, key])


def _shuffled(code: Code, words: Any, places: list[int]) -> Any:
    """The words whose bytes come from these places."""
    picked = code.pick(code.ir.bitcast(words, ir.VectorType(I8, len(places))), places)
    return code.ir.bitcast(picked, code.words)


@intrinsic  # type: ignore[untyped-decorator]
def _schedule(typing: Any, keys: Any) -> Any:
    """Write the round keys after the first. Each is stored twice, once for each block."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        code = Code(b, 4)
        key = code.load(code.words, args[0])
        for number, constant in enumerate(_CONSTANTS, 1):
            # With one column in all four places, a last round only substitutes and adds.
            rotated = _shuffled(code, key, [13, 14, 15, 12] * 8)
            mixed = _round(code, rotated, code.every(constant << 32 | constant), True)
            for step in (1, 2):  # add to each column all that are before it
                lanes = [i - step if i % 4 >= step else 8 for i in range(8)]
                columns = b.bitcast(key, code.halves), code.halves(None)
                moved = b.shuffle_vector(*columns, ir.VectorType(I32, 8)(lanes))
                key = b.xor(key, b.bitcast(moved, code.words))
            key = b.xor(key, mixed)
            code.store(key, args[0], 32 * number)

    return types.void(INT), generate


@intrinsic  # type: ignore[untyped-decorator]
def _encrypt(typing: Any, keys: Any, high: Any, low: Any, out: Any) -> Any:
    """Write `_STEP` words of the key stream, from the counter with these two halves on."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        code, (keys, high, low, out) = Code(b, 4), args
        first = code.every(0)
        for lane, word in enumerate([high, low] * 2):
            first = b.insert_element(first, word, I64(lane))
        counters = (b.add(first, code.words([0, i, 0, i + 1])) for i in range(0, _STEP // 2, 2))
        big_endian, key = [i ^ 7 for i in range(32)], code.load(code.words, keys)
        states = [b.xor(_shuffled(code, pair, big_endian), key) for pair in counters]
        for number in range(1, _ROUNDS + 1):
            key = code.load(code.words, keys, 32 * number)
            states = [_round(code, state, key, number == _ROUNDS) for state in states]
        for index, state in enumerate(states):
            code.store(state, out, 32 * index)

    return types.void(INT, WORD, WORD, INT), generate


def _expand(keys: Words) -> None:
    _schedule(address(keys))


def _fill(keys: Words, high: int, low: int, out: Words) -> None:
    """The key stream from the counter high·2⁶⁴ + low on. `low` must not wrap."""
    whole, counter = out.size - out.size % _STEP, np.uint64(low)
    for start in range(0, whole, _STEP):
        _encrypt(address(keys), high, counter, address(out) + 8 * start)
        counter += np.uint64(_STEP // 2)
    rest = np.empty(_STEP, np.uint64)
    _encrypt(address(keys), high, counter, address(rest))
    for i in range(out.size - whole):
        out[whole + i] = rest[i]


if SUPPORTED:  # LLVM aborts on instructions that the CPU lacks, so `warm` must not find these
    expand = kernel((writes(),))(_expand)
    fill = kernel((reads(), WORD, WORD, writes()))(_fill)


def keyed(key: bytes) -> Callable[[int, int, Words], None]:
    """`fill` under a key of 16 bytes, as a closure, whose repr does not show the key."""
    keys = np.tile(np.frombuffer(key, np.uint64, 2), 2 * (1 + _ROUNDS))
    expand(keys)
    return lambda high, low, out: fill(keys, high, low, out)
