"""Sums of columns of any size, in units that stay secret.

A holder takes its cells x to u = (x - median) / norm, whose squares add up to at most 1. A secret
factor and shift for each part take those to z = (x - centre) / spread, which is the same for all
owners, and whose squares add up to at most 1 as well. So no sum can overflow.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from mpcnet.kernels.bilinear import Bilinear
from mpcnet.ml import scaling
from mpcnet.ml.scaling import Floats
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import maxima, powers
from mpcnet.tasks.describe.catalogue import Column
from mpcnet.tasks.describe.joint import Block, Field, Joint, summed

SCALE = 58  # of values within ±1, and of sums of squares
ONE = (1 << SCALE) + (1 << SCALE - 8)  # their bound, with room for rounding

_LOWEST = -1100  # the exponent of a column that has nothing but zeros and missing values


def quotient(sums: Fixed, counts: Fixed, finest: bool = False) -> Fixed:
    """sums / counts within a few units, for whole counts, and 0 where a count is 0.

    It has the scale of the sums. A quotient that is within ±1 can have the `finest` scale.
    """
    inverse = powers.reciprocal(counts, SCALE).assume(ONE)
    bound, rest, total = 2 * sums.bound + 8, sums, None
    for _ in range(3):  # each pass makes up for the error of the one before
        step = rest.wide_product(inverse, sums.scale, bound=bound)
        total = step if total is None else (total + step).assume(bound)
        rest = (sums - total.product(counts, bound=bound + 4 * counts.bound)).assume(bound)
    assert total is not None
    if not finest:
        return total
    last = rest.wide_product(inverse, SCALE, bound=ONE)
    return (total.assume(ONE >> SCALE - total.scale) + last).assume(ONE)


class Moments:
    """The units of some columns: x = (centre + z · 2^width) · 2^exponent."""

    def __init__(self, joint: Joint, wanted: Sequence[Column]) -> None:
        self._joint, self._wanted = joint, wanted
        self._root = (joint.size.bit_length() + 1) // 2  # 2^root is above the rows' square root
        self.fine = SCALE - self._root  # the scale of sums of u and z, which are within ±`ONE`
        self._own = {
            x: joint.engine.channel.offload(self._frame, x) for x in wanted if joint.holds(x)
        }
        self.counts, numbers, exponents = joint.share(
            wanted,
            self._offer,
            Field((), 0, max(joint.size, 2)),
            Field((2,), SCALE, ONE),
            Field((), 0, -_LOWEST),
        )
        self.exponent = maxima.largest(exponents)
        lower = (exponents - self.exponent)[..., None]
        (power,) = scaling.look_up(lower, range(-SCALE, 1), (partial(math.ldexp, 1), SCALE))
        numbers = numbers.wide_product(power, SCALE, bound=ONE)
        medians, norms, total = numbers[..., 0], numbers[..., 1], summed(self.counts)
        weights = self.counts.product(powers.reciprocal(total, SCALE), bound=ONE)
        self._centre = Fixed.public(joint.engine, np.zeros(len(wanted)), SCALE)
        for _ in range(3):  # each pass makes up for the error of the weights
            gaps = medians - self._centre
            step = gaps.wide_product(weights, SCALE, Bilinear("multiply", (0,)), bound=2 * ONE)
            self._centre = (self._centre + step[0]).assume(ONE)
        gaps = (medians - self._centre).select(self.counts.positive())
        size = maxima.largest(gaps.negate_where(gaps.negative()) + norms)
        _, (lift, self._spread, self._width), _ = powers.normalize(
            size,
            (lambda e: math.ldexp(1, -e - 2), 3),
            (lambda e: math.ldexp(1, e + 2), SCALE - 2),
            (lambda e: e + 2 + self._root, 0),
        )
        self._spread = self._spread.shifted(self._root)
        both = norms.stack(gaps).wide_product(lift, SCALE, bound=ONE)
        self.factor, self.shift = both[0], both[1].shifted(-self._root)

    def _frame(self, column: Column) -> tuple[float, int | None]:
        """A holder's median, and the exponent of its norm unless its values are all alike."""
        cells = self._joint.cells(column)
        cells = cells[~np.isnan(cells)]
        median = float(np.median(cells)) if len(cells) else 0.0
        if not (reach := np.abs(cells - median).max(initial=0)):
            return median, None
        squares = np.square((cells - median) / reach).sum() * self._joint.parts
        return median, math.frexp(reach * math.sqrt(squares))[1]

    def _offer(self, column: Column) -> tuple[int, tuple[float, float], int]:
        median, norm = self._own[column]
        spread = 0.0 if norm is None else math.ldexp(1, norm - self._root)
        exponent = math.frexp(top)[1] if (top := max(abs(median), spread)) else _LOWEST
        count = int((~np.isnan(self._joint.cells(column))).sum())
        return count, (math.ldexp(median, -exponent), math.ldexp(spread, -exponent)), exponent

    def standardized(self, column: Column, rows: slice = slice(None)) -> Floats:
        """At a holder: u, and 0 for a missing value."""
        (median, norm), (own, at) = self._own[column], self._joint.own(column)
        start, stop, _ = rows.indices(self._joint.sizes[self._joint.party.id])
        values = np.nan_to_num(np.ldexp(own.features[start:stop, at] - median, -(norm or 0)))
        return np.pad(values, (0, stop - start - len(values)))

    def blocks(self, scale: int, power: int = 1) -> list[Block]:
        """For each column, a power of u as an integer at this scale."""

        def take(column: Column, rows: slice) -> np.ndarray:
            integers = np.rint(np.ldexp(self.standardized(column, rows), scale)).astype(np.int64)
            return integers[None] ** power

        return [Block(x, 1, 1 << scale * power, partial(take, x)) for x in self._wanted]

    def sums(self, sums: Fixed, counts: Fixed) -> Fixed:
        """Each part's sums of z, from those of u. The last axis is that of the columns."""
        factor, shift = (_beside(x, sums) for x in (self.factor, self.shift))
        return self._added(self.fine, (sums, factor), (counts, shift))

    def products(
        self, products: Fixed, left: tuple[Fixed, Fixed], sums: Fixed, other: Fixed
    ) -> Fixed:
        """Each part's sums of z' · z, from those of u' · u.

        `left` has the factor and shift of z', `other` the sums of u', and `sums` those of z.
        """
        factor, shift = (_beside(x, products) for x in (self.factor, self.shift))
        mixed = self._added(SCALE, (products, factor), (other, shift))
        return self._added(SCALE, (mixed, left[0]), (sums, left[1]))

    def _added(self, scale: int, *pairs: tuple[Fixed, Fixed]) -> Fixed:
        tasks = (partial(x.wide_product, y, scale, bound=ONE) for x, y in pairs)
        first, second = self._joint.engine.together(*tasks)
        total: Fixed = (first + second).assume(ONE)
        return total

    def means(self, sums: Fixed, counts: Tensor) -> Fixed:
        """The means of x in units of 2^exponent, from the sums of z. Mere rounding gives 0."""
        offsets = quotient(sums, counts.fixed, True).wide_product(self._spread, self.fine - 4)
        means = self._centre.rescale(self.fine - 4) + offsets
        noise = 1 << self._root + 2
        within = means.below([math.ldexp(x, -means.scale) for x in (-noise, noise)])
        return means - means.select(within[:1] ^ within[1:])

    def spread_exponent(self) -> Fixed:
        """The exponent of the unit of z."""
        return self.exponent + self._width


def deviations(squares: Fixed, sums: Fixed, means: Fixed) -> Fixed:
    """Sums of products about the means, from those about the centres."""
    return (squares - sums.wide_product(means, SCALE, bound=ONE)).assume(ONE)


def _beside(x: Fixed, other: Fixed) -> Fixed:
    """An array of parts by columns, with the axes that the other has between those."""
    return x.reshape((x.shape[0], *[1] * (len(other.shape) - 2), x.shape[1]))
