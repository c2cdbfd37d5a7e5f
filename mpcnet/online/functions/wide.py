"""Building blocks of linear algebra: 60-bit numbers with secret exponents, and secret checks.

A bound that follows `require` may rest on what was required. Where that fails the bounds are void,
and the run releases no further result.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL, MULTIPLY, Bilinear
from mpcnet.online.fixed import CAPACITY, Fixed, encode
from mpcnet.online.functions.exact import combination
from mpcnet.online.functions.powers import Table
from mpcnet.online.protocols import circuits
from mpcnet.online.protocols.base import Bits

UNIT = 60  # the scale of a normalized vector
SHORTEST, LONGEST = 7 / 16, 9 / 8  # its length, unless it is zero


def units(value: float, scale: int) -> int:
    return math.ceil(math.ldexp(value, scale))


def transposed(x: Fixed) -> Fixed:
    return x.rearrange(lambda part: part.swapaxes(-1, -2))


def diagonal(x: Fixed) -> Fixed:
    """The diagonals of matrices, as columns."""
    return x.rearrange(lambda part: part.diagonal(0, -2, -1)[..., None].copy())


def down_columns(x: Fixed) -> Bilinear:
    """The dot products of matching columns, for operands with as many axes as x."""
    return Bilinear("multiply", (len(x.shape) - 2,))


def _limbs(x: Fixed, width: int) -> list[Fixed]:
    """Parts of at most `width` + 1 bits whose sum is x, all cut in the same rounds."""
    cuts = range(x.bits - width, 0, -width)
    heads = [*x.engine.together(*(partial(x.rescale, x.scale - cut) for cut in cuts)), x]
    limbs = heads[:1]
    for coarse, fine in pairwise(heads):
        bound = 2 << fine.scale - coarse.scale
        limbs.append(total([fine, -coarse], fine.scale, bound))
    return limbs


def total(terms: list[Fixed], scale: int, bound: int) -> Fixed:
    """A sum that is known to be within ±bound, though its terms may wrap at that scale."""
    return combination(((term, 1 << scale - term.scale) for term in terms), scale, bound)


def product(
    x: Fixed, y: Fixed, scale: int, largest: float, operation: Bilinear = MULTIPLY
) -> Fixed:
    """operation(x, y) within a few units, for a result that is proved to be within ±largest."""
    engine, terms = x.engine, operation.terms(x.shape, y.shape)
    width = (58 - terms.bit_length()) // 2
    left, right = engine.together(partial(_limbs, x, width), partial(_limbs, y, width))
    pairs = [(a, b) for a in left for b in right]
    felt = [
        partial(a.product, b, min(scale, a.scale + b.scale), operation)
        for index, (a, b) in enumerate(pairs)
        if not index or a.bound * b.bound * terms >= units(1, a.scale + b.scale - scale)
    ]
    return total(engine.together(*felt), scale, units(largest, scale) + 2 * len(pairs))


class Exponent(NamedTuple):
    """Secret exponents. Along the first axis of `one_hot` one row is 1, or none for a zero."""

    one_hot: Fixed
    values: list[int]

    @classmethod
    def of_rows(cls, like: Fixed, planes: Bits, exponents: list[int]) -> "Exponent":
        """The exponent that goes with the last row that is set."""
        leading = circuits.highest(like.engine.protocol, planes)
        values = sorted(set(exponents))
        groups = [np.flatnonzero(np.equal(exponents, value)) for value in values]
        merged = leading.map(lambda p: np.stack([np.bitwise_xor.reduce(p[g]) for g in groups]))
        return cls(Fixed.from_bits(like.engine, merged), values)

    @classmethod
    def of_root(cls, x: Fixed) -> "Exponent":
        """The e with 4^e / 4 ≤ x < 4^e, for x > 0."""
        planes = x.engine.protocol.decompose(x.share, max(x.bits, 2))
        return cls.of_rows(x, planes, [(row - x.scale) // 2 + 1 for row in range(len(planes))])

    def _rows(self, entries: list[list[float]], scale: int) -> Fixed:
        table, bound = encode(entries, scale)
        shape = self.one_hot.shape

        def pick(part: np.ndarray) -> np.ndarray:
            picked = MATMUL.apply(table.view(np.uint64), part.reshape(shape[0], -1))
            return picked.reshape(len(table), *shape[1:])

        return Fixed(self.one_hot.engine, self.one_hot.rearrange(pick).share, scale, bound)

    def look_up(self, entry: Callable[[int], float], scale: int) -> Fixed:
        """entry(exponent), with no traffic."""
        return self._rows([[entry(e) for e in self.values]], scale)[0]

    def look_up_sum(self, other: "Exponent", *tables: Table) -> list[Fixed]:
        """For each table, the entry for the sum of two exponents, which broadcast."""

        def one(entry: Callable[[int], float], scale: int) -> Fixed:
            rows = self._rows([[entry(e + f) for e in self.values] for f in other.values], scale)
            return rows.product(other.one_hot, None, Bilinear("multiply", (0,)), bound=rows.bound)[
                0
            ]

        return self.one_hot.engine.together(*(partial(one, *table) for table in tables))

    def inverse(self) -> "Exponent":
        return Exponent(self.one_hot, [-e for e in self.values])

    def transposed(self) -> "Exponent":
        return Exponent(transposed(self.one_hot), self.values)


def normalize(x: Fixed, whole: bool = False) -> tuple[Fixed, Exponent]:
    """x / 2^e exactly, and e, so that each column's length is from `SHORTEST` to `LONGEST`.

    With `whole`, a matrix counts as one column. No word holds a sum of squares over the whole
    range, so it is taken at several scales. A finer one wraps only where a coarser one is large
    enough to be used instead.
    """
    engine, protocol = x.engine, x.engine.protocol
    axes = tuple(range(len(x.shape) - 2, len(x.shape) - (not whole)))
    half = (math.prod(x.shape[axis] for axis in axes).bit_length() + 1) // 2
    x = x.within((1 << UNIT - 1 - half) - 1)
    noise = half + 3  # rounding changes a length by an eighth of 2^noise units at most
    step = 30 - noise
    shifts = range(0, max(x.bits + half - 30, 0) + step, step)

    def level(shift: int) -> tuple[Bits, list[int]]:
        share = x.rescale(x.scale - shift).share
        squares = protocol.bilinear(Bilinear("multiply", axes), share, share)
        rows = range(2 * noise if shift else 0, min(62, 2 * (max(x.bits - shift, 0) + half + 1)))
        exponents = [min(row // 2 + 1 + shift, UNIT) - x.scale for row in rows]
        return protocol.decompose(squares, rows.stop)[rows.start :], exponents

    planes, exponents = zip(*engine.together(*(partial(level, s) for s in shifts)), strict=True)
    exponent = Exponent.of_rows(x, planes[0].above(*planes[1:]), [e for s in exponents for e in s])
    factor = exponent.look_up(lambda e: math.ldexp(1, -e), UNIT - x.scale)
    return x.product(factor, bound=units(LONGEST, UNIT)), exponent


def squares(x: Fixed) -> Fixed:
    """The squared lengths of normalized columns, to 24 bits."""
    short = x.rescale(28)
    return short.product(short, 28, down_columns(x), bound=units(1.3, 28))


def outside(x: Fixed, low: float, high: float | None = None) -> Fixed:
    """For each matrix, how many values are below `low` or from `high`. x's bound is not trusted."""
    engine = x.engine
    limits = [low] if high is None else [low, high]
    below = Fixed(engine, x.share, x.scale, CAPACITY).below(limits)
    rows = below if high is None else below[:1].above(engine.protocol.invert(below[1:]))
    return Fixed.from_bits(engine, rows).sum((0, -2, -1), keepdims=True)[0]


def beyond(x: Fixed, limit: Fixed) -> Fixed:
    """For each matrix, how many values are larger in size than a secret limit."""
    return outside(limit.gap(x).stack(limit.gap(-x)), 0).sum((0,))


def require(faults: Fixed, complaint: str) -> None:
    """Claim that these counts of faults are 0. Otherwise the run releases nothing more."""
    faults.engine.monitor.require(faults.sum(), complaint)
