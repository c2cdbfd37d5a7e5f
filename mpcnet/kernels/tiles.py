"""Register tiles of the matrix product, as LLVM vector code, and the choice of one for a CPU.

The code is generic LLVM, so every tile is right on every CPU; the choice affects speed alone.
Addresses and strides are in bytes, and nothing has to be aligned.

A tile multiplies two packed panels. The left one has `rows` rows, PITCH bytes apart. The right one
has `depth` rows of `cols` words, with no gaps. A *paired* tile uses Winograd's identity

    a·b + a'·b' = (a + b')·(a' + b) - a·a' - b·b'

on the two halves of an even depth. It sums the first product, and its caller supplies the sums of
the other two, which each depend on one operand only.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from mpcnet.kernels.jit import INT, inline

DEPTH = 256  # of a panel at most, so that the left one stays in the first-level cache
PITCH = 8 * DEPTH + 64  # one cache line more, so that its rows fall into different cache sets
SIDE = 8  # rows or columns of a tile at most
STRIP = 16  # columns that a vector-matrix product sums in registers

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class Code:
    """Shorthands over an LLVM builder."""

    def __init__(self, builder: Any, lanes: int = 1) -> None:
        self.ir = builder
        self.lanes = lanes
        self.words = ir.VectorType(I64, lanes)
        self.halves = ir.VectorType(I32, 2 * lanes)

    def pointer(self, kind: Any, address: Any, offset: Any = 0) -> Any:
        offset = I64(offset) if isinstance(offset, int) else offset
        byte = self.ir.gep(self.ir.inttoptr(address, I8.as_pointer()), [offset])
        return self.ir.bitcast(byte, kind.as_pointer())

    def load(self, kind: Any, address: Any, offset: Any = 0) -> Any:
        return self.ir.load(self.pointer(kind, address, offset), align=1)

    def word(self, address: Any, offset: Any = 0) -> Any:
        """A load that keeps its loop scalar: such loops are short or strided.

        The empty assembly emits nothing. It spares the vectorizer's run-time checks, which cost
        more than these loops do, and its compile time.
        """
        identity = ir.FunctionType(I64, [I64])
        return self.ir.asm(identity, "", "=r,0", [self.load(I64, address, offset)], False)

    def opaque(self, word: Any) -> Any:
        """A copy of a word, which LLVM does not know to be equal to any other."""
        return self.ir.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [word], True)

    def store(self, value: Any, address: Any, offset: Any = 0) -> None:
        self.ir.store(value, self.pointer(value.type, address, offset), align=1)

    def prefetch(self, address: Any, offset: Any = 0) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
        function = cgutils.get_or_insert_function(self.ir.module, kind, "llvm.prefetch.p0")
        self.ir.call(function, [self.pointer(I8, address, offset), I32(0), I32(2), I32(1)])

    def times(self, value: Any, factor: int) -> Any:
        return self.ir.mul(value, I64(factor))

    def pick(self, vector: Any, lanes: Sequence[int]) -> Any:
        return self.ir.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))

    def spread(self, address: Any, offset: Any) -> Any:
        """The word at an address, in every lane."""
        word = self.load(ir.VectorType(I32, 2), address, offset)
        return self.ir.bitcast(self.pick(word, [0, 1] * self.lanes), self.words)

    def every(self, value: int) -> Any:
        return self.words([value] * self.lanes)

    def low(self, words: Any) -> Any:
        return self.ir.and_(words, self.every(2**32 - 1))


def _whole(code: Code, x: Any, y: Any) -> list[Any]:
    """x·y in one instruction, where the CPU has one."""
    return [code.ir.mul(x, y)]


def _swapped(code: Code, x: Any, y: Any) -> list[Any]:
    """low·low in 64 bits, and both cross terms from one 32-bit product with y's halves swapped."""
    b = code.ir
    swapped = code.pick(b.bitcast(y, code.halves), [i ^ 1 for i in range(2 * code.lanes)])
    return [b.mul(code.low(x), code.low(y)), b.mul(b.bitcast(x, code.halves), swapped)]


def _planar(code: Code, x: Any, y: Any) -> list[Any]:
    """The same terms from vectors of low and of high halves, for widening multiply-adds."""
    b = code.ir
    x_low, x_high, y_low, y_high = (
        code.pick(b.bitcast(words, code.halves), range(half, 2 * code.lanes, 2))
        for words in (x, y)
        for half in (0, 1)
    )
    low = b.mul(b.zext(x_low, code.words), b.zext(y_low, code.words))
    return [low, b.add(b.mul(x_low, y_high), b.mul(x_high, y_low))]


class Tile(NamedTuple):
    """A block of the result that is summed in registers, each row as one LLVM vector."""

    rows: int
    cols: int
    paired: bool
    terms: Callable[[Code, Any, Any], list[Any]]


TILES = {
    "avx512": Tile(8, 8, True, _whole),
    "avx2": Tile(2, 8, True, _swapped),
    "neon": Tile(6, 4, False, _planar),
    "generic": Tile(4, 2, True, _whole),
}


class _Sum:
    """A running sum of products, kept as the separate terms of a tile's way to multiply."""

    def __init__(self, code: Code, tile: Tile) -> None:
        self.code, self.terms = code, tile.terms
        zeros = (term.type(None) for term in tile.terms(code, code.every(0), code.every(0)))
        self.slots = [cgutils.alloca_once_value(code.ir, zero) for zero in zeros]

    def add(self, x: Any, y: Any) -> None:
        b = self.code.ir
        for slot, term in zip(self.slots, self.terms(self.code, x, y), strict=True):
            b.store(b.add(b.load(slot), term), slot)

    def words(self) -> Any:
        code, b = self.code, self.code.ir
        if len(self.slots) == 1:
            return b.load(self.slots[0])
        low, cross = (b.load(slot) for slot in self.slots)
        if cross.type == code.halves:
            cross = b.bitcast(cross, code.words)
            cross = b.add(cross, b.lshr(cross, code.every(32)))
        else:
            cross = b.zext(cross, code.words)
        return b.add(low, b.shl(cross, code.every(32)))


def choose(triple: str, features: str) -> str:
    """The name of the tile for an LLVM target and its features, as in "+avx2,-avx512f"."""
    enabled = features.split(",")
    if triple.startswith(("aarch64", "arm64")):
        return "neon"
    if "+avx512dq" in enabled:
        return "avx512"
    return "avx2" if "+avx2" in enabled else "generic"


def host() -> tuple[str, str]:
    """The LLVM target that numba compiles for, and its features."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, features


def host_tile() -> str:
    """The name of the tile for the CPU that numba compiles for."""
    return choose(*host())


def emit(builder: Any, tile: Tile, lanes: int, arguments: Sequence[Any]) -> None:
    """Write the code of `multiply` for so many of a tile's columns."""
    left, right, depth, row_terms, col_terms, old, old_stride, new, new_stride = arguments
    b, code = builder, Code(builder, lanes)
    sums = [_Sum(code, tile) for _ in range(tile.rows)]
    steps = b.lshr(depth, I64(1)) if tile.paired else depth
    # With 16 registers, a row of two vectors must load its own operands, or the sums would spill.
    panels = [code.opaque(right) if tile.terms is _swapped else right for _ in sums]
    with cgutils.for_range(b, steps) as loop:
        ks = [loop.index, b.add(loop.index, steps)] if tile.paired else [loop.index]
        for row, total in enumerate(sums):
            ys = [code.load(code.words, panels[row], code.times(k, 8 * tile.cols)) for k in ks]
            xs = [code.spread(left, b.add(code.times(k, 8), I64(row * PITCH))) for k in ks]
            if tile.paired:
                total.add(b.add(xs[0], ys[1]), b.add(xs[1], ys[0]))
            else:
                total.add(xs[0], ys[0])
    columns = code.load(code.words, col_terms)
    for row, total in enumerate(sums):
        words = b.add(total.words(), code.load(code.words, old, code.times(old_stride, row)))
        if tile.paired:
            words = b.sub(words, b.add(columns, code.spread(row_terms, 8 * row)))
        code.store(words, new, code.times(new_stride, row))


def _multiply(
    typing: Any, name: Any, panels: Any, terms: Any, old: Any, new: Any, width: Any
) -> tuple[Any, Any]:
    """`new = old + left @ right` by the tile of a constant `name`.

    `panels` is (left, right, depth), `terms` the addresses of the rows' and the columns' sums to
    subtract in a paired tile, and `old` and `new` are each (address, row stride). If only
    half of the columns are within `width`, the other half is left out.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        flat = [value for group in args[1:5] for value in cgutils.unpack_tuple(builder, group)]
        tile = TILES[name.literal_value]
        with builder.if_else(builder.icmp_signed(">", args[5], I64(tile.cols // 2))) as branches:
            for branch, lanes in zip(branches, (tile.cols, tile.cols // 2), strict=True):
                with branch:
                    emit(builder, tile, lanes, flat)

    groups = (types.UniTuple(INT, size) for size in (3, 2, 2, 2))
    return types.void(name, *groups, INT), generate


def _pair_columns(typing: Any, name: Any, target: Any, right: Any, depth: Any) -> tuple[Any, Any]:
    """Write the sum of b·b' for each column of a right panel."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        tile = TILES[name.literal_value]
        code = Code(b, tile.cols)
        total, steps = _Sum(code, tile), b.lshr(args[3], I64(1))
        with cgutils.for_range(b, steps) as loop:
            ks = (loop.index, b.add(loop.index, steps))
            total.add(*(code.load(code.words, args[2], code.times(k, 8 * tile.cols)) for k in ks))
        code.store(total.words(), args[1])

    return types.void(name, INT, INT, INT), generate


def _dot(typing: Any, name: Any, x: Any, y: Any, length: Any) -> tuple[Any, Any]:
    """The inner product of two contiguous vectors. As much is prefetched after `y`."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        tile, (_, x, y, length) = TILES[name.literal_value], args
        code = Code(b, tile.cols)
        total, whole = _Sum(code, tile), b.udiv(length, I64(tile.cols))
        with cgutils.for_range(b, whole) as loop:
            offset = code.times(loop.index, 8 * tile.cols)
            code.prefetch(y, b.add(offset, code.times(length, 8)))
            total.add(code.load(code.words, x, offset), code.load(code.words, y, offset))
        words = total.words()
        lanes = (b.extract_element(words, I32(lane)) for lane in range(tile.cols))
        result = cgutils.alloca_once_value(b, functools.reduce(b.add, lanes))
        with cgutils.for_range(b, length, start=code.times(whole, tile.cols)) as loop:
            offset = code.times(loop.index, 8)
            b.store(
                b.add(b.load(result), b.mul(code.word(x, offset), code.word(y, offset))), result
            )
        return b.load(result)

    return INT(name, INT, INT, INT), generate


def _add_rows(
    typing: Any, name: Any, target: Any, factors: Any, rows: Any, count: Any
) -> tuple[Any, Any]:
    """Add to STRIP words a sum of `count` rows, each times a factor. Both are (address, stride)."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        code = Code(b, STRIP)
        (x, x_stride), (y, y_stride) = (cgutils.unpack_tuple(b, pair) for pair in args[2:4])
        total = _Sum(code, TILES[name.literal_value])
        with cgutils.for_range(b, args[4]) as loop:
            row = code.load(code.words, y, b.mul(loop.index, y_stride))
            total.add(row, code.spread(x, b.mul(loop.index, x_stride)))
        code.store(b.add(code.load(code.words, args[1]), total.words()), args[1])

    return types.void(name, INT, types.UniTuple(INT, 2), types.UniTuple(INT, 2), INT), generate


def _load(typing: Any, address: Any) -> tuple[Any, Any]:
    """The word at an address, as `int64`: the same ring, and it never mixes into `float64`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return Code(builder).word(args[0])

    return INT(INT), generate


def _store(typing: Any, address: Any, word: Any) -> tuple[Any, Any]:
    """Write a word at an address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        Code(builder).store(args[1], args[0])

    return types.void(INT, INT), generate


def _copy(typing: Any, target: Any, source: Any, size: Any) -> tuple[Any, Any]:
    """Copy `size` bytes between places that do not overlap."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (Code(builder).pointer(I8, address) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(INT, INT, INT), generate


def _prefetch(typing: Any, address: Any) -> tuple[Any, Any]:
    """Start to bring an address into the cache. It need not be valid."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        Code(builder).prefetch(args[0])

    return types.void(INT), generate


@inline
def address(array: np.ndarray) -> int:
    """Where an array starts. A kernel frees an array of its own after its last use by name."""
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@inline
def prefetch_words(start: int, count: int) -> None:
    for line in range(start, start + 8 * count, 64):
        prefetch(line)


multiply = intrinsic(prefer_literal=True)(_multiply)
pair_columns = intrinsic(prefer_literal=True)(_pair_columns)
dot = intrinsic(prefer_literal=True)(_dot)
add_rows = intrinsic(prefer_literal=True)(_add_rows)
load = intrinsic(_load)
store = intrinsic(_store)
copy = intrinsic(_copy)
prefetch = intrinsic(_prefetch)
