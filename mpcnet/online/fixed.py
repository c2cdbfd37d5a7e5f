"""Secret fixed-point arrays, with a public scale and a public bound.

A value is integer / 2^scale, and every integer is within ±bound. The bound follows from the inputs'
range, the shapes and the constants alone. It decides how many bits a comparison reads and how a
constant is split, so sums and public factors stay right up to `CAPACITY`. Where a bound would
pass what the ring or a truncation can hold, it is cut back and handed to the engine's monitor as a
claim: those are the only places where a value can overflow.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial, reduce
from operator import itemgetter
from typing import Any

import numpy as np
import numpy.typing as npt

from mpcnet.errors import RangeError
from mpcnet.kernels.bilinear import MATMUL, MULTIPLY, Bilinear, Shape
from mpcnet.kernels.jit import Words
from mpcnet.online import products
from mpcnet.online.engine import Engine
from mpcnet.online.protocols import circuits
from mpcnet.online.protocols.base import CAPACITY as CAPACITY
from mpcnet.online.protocols.base import WORD, Bits, Early, Share
from mpcnet.online.size_limits import room_for_input, room_for_product

EDGE = 7  # a float's range may end 2⁻⁷ below its bound, so that a check need not read all bits

_FACTOR_BITS = 18  # a public factor is kept to this relative precision, or better
_LIMB_BITS = 12  # a value that leaves fewer for a factor is split in two
_LONGEST_SUM = 1 << 28  # terms whose sum the monitor can estimate

Integers = npt.NDArray[np.int64]


def encode(values: npt.ArrayLike, scale: int) -> tuple[Integers, int]:
    """Public numbers as the nearest integers at a scale, and the largest magnitude among them."""
    array = np.asarray(values)
    if array.dtype.kind in "biu" and scale >= 0:
        bound = max(int(array.max(initial=0)), -int(array.min(initial=0))) << scale
        if bound <= CAPACITY:
            return np.asarray(array.astype(np.int64) << scale), bound
    else:
        array = array.astype(np.float64)
        if np.abs(array).max(initial=0) < math.ldexp(1, 62 - scale):
            integers = np.asarray(np.rint(np.ldexp(array, scale)), np.int64)
            return integers, int(np.abs(integers).max(initial=0))
    raise RangeError(f"a public operand is NaN, or beyond ±{math.ldexp(1, 62 - scale):.3g}")


def _limbs(
    factor: npt.ArrayLike, room: int, bits: int, gain: int
) -> list[tuple[Integers, int, int]]:
    """Split a public factor into limbs of `room` bits, each as (integers, largest, scale).

    The other operand has `bits` bits, and the result has `gain` more fractional bits than it. The
    list is empty if `room` is too small.
    """
    rest = np.asarray(factor, np.float64)
    if not np.isfinite(rest).all():
        raise RangeError("a public factor is NaN or infinite")
    if room < _LIMB_BITS < bits and (np.ldexp(rest, gain) % 1).any():
        return []
    # What is left of a factor may be dropped once it is small beside the factor, or too small to
    # move the result by more than a few units.
    tolerance = np.maximum(np.ldexp(np.abs(rest), -_FACTOR_BITS), math.ldexp(4, -bits - gain))
    limbs: list[tuple[Integers, int, int]] = []
    while not limbs or (np.abs(rest) > tolerance).any():
        exponent = math.frexp(np.abs(rest).max(initial=0))[1]
        shift = min(max(room - exponent, gain), 53 - exponent)
        limb, largest = encode(rest, shift)
        rest = rest - np.ldexp(limb, -shift)
        # Trailing zeros cost bytes. Those of a rounded limb stay, or sizes would tell its digits.
        spare = int(np.bitwise_or.reduce(limb, axis=None))
        drop = (spare & -spare).bit_length() - 1 if spare and not rest.any() else 0
        limbs.append((np.asarray(limb >> drop), largest >> drop, shift - drop if spare else gain))
    return limbs


def _offsets(thresholds: Any, scale: int) -> tuple[Words, int]:
    integers, largest = encode(thresholds, scale)
    return np.negative(integers).view(np.uint64), largest


_scalar_limbs = lru_cache(1024)(_limbs)
_remembered_offsets = lru_cache(1024)(_offsets)


class Fixed:
    """An immutable secret array. Methods broadcast as NumPy does."""

    __slots__ = ("bound", "engine", "scale", "shape", "share")

    def __init__(self, engine: Engine, share: Share, scale: int, bound: int) -> None:
        self.engine = engine
        self.share = share
        self.shape = share.shape
        self.scale = scale
        self.bound = bound

    @classmethod
    def public(cls, engine: Engine, values: npt.ArrayLike, scale: int) -> "Fixed":
        """Values that every party knows."""
        integers, bound = encode(values, scale)
        return cls(engine, engine.protocol.constant(integers.view(np.uint64)), scale, bound)

    @classmethod
    def input(
        cls, engine: Engine, owner: int, shape: Shape, values: Any, scale: int, bound: int
    ) -> "Fixed":
        """The owner's values, whose integers are within ±bound. The other parties pass None."""

        def encoded() -> Words:
            integers, largest = encode(values, scale)
            if largest > bound or integers.shape != shape:
                raise RangeError("an input does not fit its declared shape and range")
            return np.ascontiguousarray(integers).reshape(shape).view(np.uint64)

        words = engine.protocol.local_words(shape, encoded) if engine.channel.id == owner else None
        return cls.of_words(engine, owner, shape, words, scale, bound)

    @classmethod
    def of_words(
        cls, engine: Engine, owner: int, shape: Shape, words: Words | None, scale: int, bound: int
    ) -> "Fixed":
        """Like `input`, for values that the owner has already encoded."""
        room_for_input(engine, shape)
        shared = cls(engine, engine.protocol.input(owner, shape, words), scale, bound)
        engine.witness.input(shared, words)
        engine.monitor.input(shared)
        return shared

    @classmethod
    def from_bits(cls, engine: Engine, bits: Bits) -> "Fixed":
        """Each row of bits as 0 or 1, along a new first axis."""
        return cls(engine, engine.protocol.b2a(bits), 0, 1)

    @classmethod
    def look_up(
        cls, engine: Engine, one_hot: Bits, *tables: tuple[Sequence[float], int]
    ) -> list["Fixed"]:
        """For each (entries, scale), the entry of the one row that is set, or 0 if none is."""
        encoded = [encode(entries, scale) for entries, scale in tables]
        matrix = np.stack([integers for integers, _ in encoded]).view(np.uint64)
        rows = cls(engine, engine.protocol.b2a(one_hot, matrix), 0, 0)
        return [
            cls(engine, rows[index].share, scale, bound)
            for index, ((_, scale), (_, bound)) in enumerate(zip(tables, encoded, strict=True))
        ]

    @property
    def earliest(self) -> Share | Early:
        """The share, or what comparisons and series can take in its place before it is complete."""
        return self.share

    @property
    def bits(self) -> int:
        """The bit length of the bound."""
        return self.bound.bit_length()

    def __repr__(self) -> str:
        return f"Fixed(shape={self.shape}, scale={self.scale})"

    # Bounds and scales

    def assume(self, bound: int) -> "Fixed":
        """The same values, under a tighter bound that the caller has proved."""
        return self if self.bound <= bound else Fixed(self.engine, self.share, self.scale, bound)

    def within(self, bound: int, edge: int | None = None) -> "Fixed":
        """The same values under a tighter bound, which the monitor checks as a claim.

        With `edge`, values in the last 2^-edge of the bound may be refused too, for a check that
        reads only their leading bits.
        """
        if self.bound > bound:
            self.engine.monitor.bound(self, bound, 0 if edge is None else bound + 1 >> edge)
        return self.assume(bound)

    def fitted(self) -> "Fixed":
        """The same values, claimed to be within the capacity."""
        return self.within(CAPACITY, EDGE if self.scale > 0 else None)

    def in_range(self) -> "Fixed":
        """The same values, claimed to be in the normal range, under at most twice its bound."""
        return self.within(2 * self.engine.bound + 1, 1)

    def like(self, share: Share, scale: int, bound: int) -> "Fixed":
        """A new value on the same engine."""
        return Fixed(self.engine, share, scale, bound)

    def like_product(self, product: Share | Early, scale: int, bound: int) -> "Fixed":
        """`like`, for a result of `Protocol.bilinear_early`."""
        if isinstance(product, Share):
            return Fixed(self.engine, product, scale, bound)
        return EarlyFixed(self.engine, product, scale, bound)

    def shifted(self, exponent: int) -> "Fixed":
        """The values times 2^exponent, by reading the same integers at another scale."""
        return Fixed(self.engine, self.share, self.scale - exponent, self.bound)

    def rescale(self, scale: int) -> "Fixed":
        """The values at another scale: exactly at a finer one, rounded at a coarser one."""
        shift = self.scale - scale
        if shift == 0:
            return self
        if shift < 0:
            factor = np.uint64((1 << -shift) % (1 << 64))
            x = self.within(CAPACITY >> -shift, EDGE if scale > 0 else None)
            return x.linear(partial(np.multiply, factor), growth=1 << -shift).shifted(shift)
        if shift > 61:
            return self.rescale(self.scale - 61).rescale(scale)
        protocol = self.engine.protocol
        bound = -(-self.bound >> shift)
        rounded = Fixed(self.engine, protocol.truncate(self.share, shift), scale, bound)
        if not self.engine.nearest:
            return rounded
        # What the truncation left over tells which way it went, and how far.
        half = 1 << shift - 1
        scaled = protocol.linear(partial(np.multiply, np.uint64(2 * half)), rounded.share)
        rest = protocol.linear(np.subtract, self.share, scaled)
        below = protocol.sign(rest, shift + 2, 0, np.array([half, -half]).view(np.uint64))
        down = protocol.b2a(below[:1].above(protocol.invert(below[1:])), _DOWN_OR_UP)
        share = protocol.linear(lambda a, b: np.subtract(a, b[0]), rounded.share, down)
        return Fixed(self.engine, share, scale, bound)

    def split(self, shift: int) -> tuple["Fixed", "Fixed"]:
        """Split into a coarse part with `shift` fewer bits, and the rest. Their sum is exact."""
        high = self.rescale(self.scale - shift)
        factor = np.uint64(1 << shift)
        rest = self.engine.protocol.linear(
            lambda a, b: np.subtract(a, np.multiply(b, factor)), self.share, high.share
        )
        return high, Fixed(self.engine, rest, self.scale, (1 << shift) - 1)

    # Linear maps: no traffic

    def linear(self, function: Callable[..., Words], *others: "Fixed", growth: int = 1) -> "Fixed":
        """Apply a map that is linear modulo 2⁶⁴, and enlarges values at most `growth` times."""
        values, shares, bound = (self, *others), [self.share], self.bound
        for x in others:
            if x.scale != self.scale:
                scale = max(x.scale for x in values)
                first, *rest = (x.rescale(scale) for x in values)
                return first.linear(function, *rest, growth=growth)
            shares.append(x.share)
            bound = max(bound, x.bound)
        if bound * growth > CAPACITY and (growth > _LONGEST_SUM or bound > CAPACITY):
            first, *rest = (x.within(CAPACITY // max(growth, 1)) for x in values)
            return first.linear(function, *rest, growth=growth)
        engine = self.engine
        total = Fixed(engine, engine.protocol.linear(function, *shares), self.scale, bound * growth)
        if total.bound <= CAPACITY:
            return total
        engine.monitor.sum(function, values, total)
        return total.assume(WORD).fitted()

    def rearrange(self, function: Callable[[Words], Words]) -> "Fixed":
        """Apply a map that only picks, repeats, orders or negates elements, or adds zeros."""
        share = self.engine.protocol.linear(function, self.share)
        return Fixed(self.engine, share, self.scale, self.bound)

    def __getitem__(self, index: Any) -> "Fixed":
        return self.rearrange(itemgetter(index))

    def reshape(self, shape: Shape) -> "Fixed":
        return self if shape == self.shape else self.rearrange(lambda part: part.reshape(shape))

    def stack(self, *others: "Fixed") -> "Fixed":
        return self.linear(lambda *parts: np.array(parts), *others)

    def sum(self, axes: tuple[int, ...] | None = None, keepdims: bool = False) -> "Fixed":
        axes = tuple(range(len(self.shape))) if axes is None else axes
        count = math.prod(self.shape[axis] for axis in axes)
        return self.linear(lambda part: part.sum(axes, keepdims=keepdims), growth=count)

    def _combine(self, function: Callable[..., Words], other: "Fixed") -> "Fixed":
        scale = max(self.scale, other.scale)
        x, y = self.rescale(scale), other.rescale(scale)
        share = self.engine.protocol.linear(function, x.share, y.share)
        total = Fixed(self.engine, share, scale, x.bound + y.bound)
        return total if total.bound <= CAPACITY else total.fitted()

    def __add__(self, other: "Fixed") -> "Fixed":
        return self._combine(np.add, other)

    def __sub__(self, other: "Fixed") -> "Fixed":
        return self._combine(np.subtract, other)

    def __neg__(self) -> "Fixed":
        return self.rearrange(np.negative)

    def plus(self, values: npt.ArrayLike) -> "Fixed":
        """Add public values, rounded to this scale."""
        return self + Fixed.public(self.engine, values, self.scale)

    # Products

    def times(
        self, factor: npt.ArrayLike, scale: int | None = None, operation: Bilinear = MULTIPLY
    ) -> "Fixed":
        """operation(self, public factor), at `scale`. Right for any result that fits.

        The factor is cut into limbs, each as long as this value's bound leaves room for. Usually
        there is one limb and one truncation, and an integer factor needs no truncation.
        """
        scale = self.scale if scale is None else scale
        values, gain = np.asarray(factor), scale - self.scale
        if values.dtype.kind in "biu" and gain >= 0:
            return self._times_limb(*encode(values, 0), 0, operation).rescale(scale)
        room = 62 - (self.bound * operation.terms(self.shape, values.shape)).bit_length()
        if values.ndim:
            limbs = _limbs(values, room, self.bits, gain)
        else:
            limbs = _scalar_limbs(float(values), room, self.bits, gain)
        if not limbs:
            halves = self.split(self.bits // 2)
            return sum_together(
                self.engine, (partial(x.times, values, scale, operation) for x in halves)
            )
        terms = [self._times_limb(*limb, operation) for limb in limbs]
        return sum_together(self.engine, (partial(term.rescale, scale) for term in terms))

    def _times_limb(self, limb: Integers, largest: int, scale: int, operation: Bilinear) -> "Fixed":
        engine, words = self.engine, limb.view(np.uint64)
        room_for_product(engine, operation, self.shape, words.shape)
        growth = largest * operation.terms(self.shape, words.shape)
        if operation == MATMUL and growth <= CAPACITY:
            growth = int(np.abs(limb).sum(-2).max(initial=0))
        apply = np.multiply if operation == MULTIPLY else partial(engine.protocol.apply, operation)
        share = engine.protocol.linear(lambda part: apply(part, words), self.share)
        result = Fixed(engine, share, self.scale + scale, self.bound * growth)
        if result.bound <= CAPACITY:
            return result
        if operation == MULTIPLY and np.abs(limb).min(initial=largest) == largest:
            self.within(CAPACITY // largest, EDGE if result.scale > 0 else None)
            return result.assume(CAPACITY)
        factor = Fixed(engine, engine.protocol.constant(words), scale, largest)
        return products.modular(operation, self, factor, result)

    def product(
        self,
        other: "Fixed",
        scale: int | None = None,
        operation: Bilinear = MULTIPLY,
        *,
        bound: int | None = None,
    ) -> "Fixed":
        """operation(self, other) at `scale`, by default exactly at the sum of their scales.

        Before truncation the integers must be within ±`PRODUCT`. `bound` is a bound on the result
        that the caller has proved.
        """
        return products.narrow(operation, self, other, scale, bound)

    def wide_product(
        self,
        other: "Fixed",
        scale: int,
        operation: Bilinear = MULTIPLY,
        *,
        bound: int | None = None,
    ) -> "Fixed":
        """operation(self, other), for any result that fits at `scale`. `bound` is as in `product`.

        It is rounded as `product` is, or within a few units where more than 30 bits are dropped.
        """
        return products.wide(operation, self, other, scale, bound)

    # Comparisons

    @property
    def _width(self) -> int:
        """The bits of a signed number that holds any value, and one less than the least."""
        return max(self.bits, 1) + 1

    def negative(self) -> Bits:
        """One row of bits, which are set where the value is below zero."""
        return self.engine.protocol.sign(self.earliest, self._width)

    def positive(self) -> Bits:
        """One row of bits, which are set where the value is above zero."""
        protocol = self.engine.protocol
        return protocol.invert(protocol.sign(self.earliest, self._width, 0, _MINUS_ONE))

    def below(self, thresholds: Any, skip: int = 0) -> Bits:
        """A row for each public threshold: where the value is below it.

        With `skip`, that many low bits are not read, and a value up to 2^skip units above a
        threshold may count as below. Thresholds must then be multiples of 2^skip units.
        """
        encoder = _remembered_offsets if type(thresholds) is tuple else _offsets
        offsets, largest = encoder(thresholds, self.scale)
        width = max((self.bound + largest + (1 << skip)).bit_length(), 1) + 1
        low = 0 if self.engine.nearest else skip
        return self.engine.protocol.sign(self.earliest, min(width, 64), low, offsets)

    def by_interval(
        self, edges: Sequence[float], *tables: tuple[Sequence[float], int]
    ) -> list["Fixed"]:
        """Each table's entry for the value's interval. Entry 0 is for all below the edges."""
        rows = circuits.intervals(self.engine.protocol, self.below(edges))
        return Fixed.look_up(self.engine, rows, *tables)

    def select(self, condition: Bits) -> "Fixed":
        """The value where the condition holds, and 0 elsewhere. It may have more leading axes."""
        share = self.engine.protocol.select(condition, self.share)
        return Fixed(self.engine, share, self.scale, self.bound)

    def choose(self, condition: Bits) -> "Fixed":
        """`select`, summed along the condition's first axis, on which at most one bit is set."""
        share = self.engine.protocol.choose(condition, self.share)
        return Fixed(self.engine, share, self.scale, self.bound)

    def negate_where(self, condition: Bits) -> "Fixed":
        """The value, with its sign changed where the condition holds."""
        chosen = self.select(condition).share
        share = self.engine.protocol.linear(
            lambda a, b: np.subtract(np.subtract(a, b), b), self.share, chosen
        )
        return Fixed(self.engine, share, self.scale, self.bound)

    def relu(self) -> "Fixed":
        return self.select(self.engine.protocol.invert(self.negative()))

    def gap(self, other: "Fixed") -> "Fixed":
        """The difference at their common scale, with no overflow check.

        Use it only to compare or select.
        """
        share = self.engine.protocol.linear(np.subtract, self.share, other.share)
        return Fixed(self.engine, share, self.scale, self.bound + other.bound)

    def toward(self, other: "Fixed", step: "Fixed") -> "Fixed":
        """self + step, where each element of step is either 0 or the gap to `other`."""
        share = self.engine.protocol.linear(np.add, self.share, step.share)
        return Fixed(self.engine, share, self.scale, max(self.bound, other.bound))

    def maximum(self, other: "Fixed") -> "Fixed":
        return self.toward(other, other.gap(self).relu())

    # Results

    def reveal(self, to: Sequence[int], what: str) -> Integers | None:
        """Open the integers to the parties named. Every such opening is listed in the report."""
        self.engine.monitor.settle()
        integers = self.disclose(to, what)
        words = None if integers is None else integers.view(np.uint64)
        self.engine.witness.reveal(self, to, what, words)
        return integers

    def export(self) -> Words:
        """This party's share, to be stored: its parts along a new first axis."""
        return np.array(self.share.parts)

    def disclose(self, to: Sequence[int], what: str) -> Integers | None:
        """Like `reveal`, but it neither settles the monitor nor tells the witness."""
        engine = self.engine
        entry = what, self.shape, tuple(to)
        engine.revealed[entry] = engine.revealed.get(entry, 0) + 1
        words = engine.protocol.open(self.share, to)
        return None if words is None else words.view(np.int64)


class EarlyFixed(Fixed):
    """A product whose last round is still to come. Reading its `share` takes that round."""

    __slots__ = ("_early",)

    def __init__(self, engine: Engine, early: Early, scale: int, bound: int) -> None:
        self.engine, self._early, self.scale, self.bound = engine, early, scale, bound
        self.shape = early.shape

    def __getattr__(self, name: str) -> Share:
        if name != "share":
            raise AttributeError(name)
        self.share = self.engine.protocol.wait(self._early)
        return self.share

    @property
    def earliest(self) -> Share | Early:
        return self._early.share or self._early

    def __add__(self, other: Fixed) -> Fixed:
        """A sum with a bias is no later than the product."""
        addend, early, bound = other.share, self._early, self.bound + other.bound
        if early.share or early.addend or other.scale != self.scale or bound > CAPACITY:
            return super().__add__(other)
        if np.broadcast_shapes(early.shape, addend.shape) != early.shape:
            return super().__add__(other)
        return self.like_product(self.engine.protocol.add_early(early, addend), self.scale, bound)

    __radd__ = __add__

    def __reduce__(self) -> Any:
        return Fixed, (self.engine, self.share, self.scale, self.bound)


def sum_together(engine: Engine, terms: Iterable[Callable[[], Fixed]]) -> Fixed:
    """Compute the terms in shared rounds, and add them up."""
    total: Fixed = reduce(Fixed.__add__, engine.together(*terms))
    return total


_DOWN_OR_UP = np.array([[1, -1]]).view(np.uint64)
_MINUS_ONE = np.array([-1]).view(np.uint64)
