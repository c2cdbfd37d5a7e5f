"""Boolean polynomials of public and shared bit planes, given as tables.

A *monomial* is the AND of some planes. Monomials are numbered: 0 is the constant 1, then come the
planes themselves, and then the `products`, each of which is the AND of two earlier monomials.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from mpcnet.kernels.jit import INT, Words, inline, kernel, reads, writes
from mpcnet.kernels.tiles import Code, address, copy, prefetch_words

_TILE = 32  # words of every monomial that are worked on together, so that all stay in the cache
_ROW = 8 * _TILE  # bytes


@intrinsic  # type: ignore[untyped-decorator]
def _and(typing: Any, target: Any, left: Any, right: Any, add: Any) -> Any:
    """Write the AND of two rows of a tile to a third, or `add` it by XOR. Each is an address."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        code = Code(b, _TILE)
        old, left, right = (code.load(code.words, row) for row in args[:3])
        product = b.and_(left, right)
        code.store(b.select(args[3], b.xor(old, product), product), args[0])

    return types.void(INT, INT, INT, types.boolean), generate


@inline
def _row(tile: Words, row: int) -> int:
    return address(tile) + _ROW * np.int64(row)  # type: ignore[return-value]


@inline
def _copy(target: int, source: int, count: int, ahead: int) -> None:
    """Copy words of a row. Rows are too many for the CPU to foresee, so `ahead` is prefetched."""
    if count < _TILE:
        copy(target, source, 8 * count)
        return
    copy(target, source, _ROW)
    prefetch_words(ahead, _TILE)


@inline
def _load(source: Words, start: int, count: int, tile: Words, row: int) -> int:
    """Copy columns from `start` on into the tile's rows from `row` on, and return the next row.

    A source with too few columns is repeated.
    """
    rows, width = source.shape
    done = 0
    while rows and done < count:
        at = (start + done) % width
        run = min(count - done, width - at)
        for index in range(rows):
            own = address(source) + 8 * (index * width + at)
            _copy(_row(tile, row + index) + 8 * done, own, run, own + _ROW)
        done += run
    return int(row + rows)


@inline
def _store(tile: Words, row: int, start: int, count: int, out: Words) -> None:
    for index in range(out.shape[0]):
        target = address(out) + 8 * (index * out.shape[1] + start)
        _copy(target, _row(tile, row + index), count, target + _ROW)


@inline
def _multiply(tile: Words, row: int, products: Words) -> None:
    for index in range(products.shape[0]):
        left, right = _row(tile, products[index, 0]), _row(tile, products[index, 1])
        _and(_row(tile, row + index), left, right, False)


@kernel((reads(2), reads(2), writes(2)))
def _monomials(planes: Words, products: Words, out: Words) -> None:
    rows = 1 + planes.shape[0] + products.shape[0]
    tile = np.empty(rows * _TILE, np.uint64)
    for start in range(0, out.shape[1], _TILE):
        count = min(_TILE, out.shape[1] - start)
        _multiply(tile, _load(planes, start, count, tile, 1), products)
        _store(tile, rows - out.shape[0], start, count, out)


def monomials(planes: Words, products: Words, rows: int) -> Words:
    """The last so many monomials of these planes."""
    out = np.empty((rows, planes.shape[1]), np.uint64)
    _monomials(planes, products, out)
    return out


@kernel((*[reads(2)] * 6, INT, writes(2)))
def evaluate(
    public: Words,
    shared: Words,
    dealt: Words,
    earlier: Words,
    products: Words,
    terms: Words,
    first: int,
    out: Words,
) -> None:
    """XOR shares of polynomials. A term (o, p, s) adds public monomial p AND shared one s to row o.

    The shared monomials are the rows of `shared`, then of `dealt`, and then of `earlier`. `first`
    marks the one party that adds the public terms.
    """
    known = np.empty((1 + public.shape[0] + products.shape[0]) * _TILE, np.uint64)
    own = np.empty((1 + shared.shape[0] + dealt.shape[0] + earlier.shape[0]) * _TILE, np.uint64)
    sums = np.empty(out.shape[0] * _TILE, np.uint64)
    known[:_TILE] = ~np.uint64(0)
    own[:_TILE] = np.uint64(0) - np.uint64(first)
    for start in range(0, out.shape[1], _TILE):
        count = min(_TILE, out.shape[1] - start)
        _multiply(known, _load(public, start, count, known, 1), products)
        row = _load(dealt, start, count, own, _load(shared, start, count, own, 1))
        _load(earlier, start, count, own, row)
        sums[:] = 0
        for index in range(terms.shape[0]):
            left, right = _row(known, terms[index, 1]), _row(own, terms[index, 2])
            _and(_row(sums, terms[index, 0]), left, right, True)
        _store(sums, 0, start, count, out)
