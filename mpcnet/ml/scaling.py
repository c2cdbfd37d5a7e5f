"""Standardizing features of any size, and folding that into a linear model, all in secret.

A feature may be near 10⁻⁹ or near 10¹⁵, which no one fixed-point scale holds. So an owner first
standardizes its own values in floating point, and the secret scale is kept as a mantissa and an
exponent. A feature that varies by less than a millionth of its size counts as constant: it becomes
0, and its weight is 0. A missing value is NaN, and counts as the mean of the values that are there.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from mpcnet.kernels.bilinear import Bilinear
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed, Integers, sum_together
from mpcnet.online.functions import exact, powers
from mpcnet.online.functions.polynomials import INNER, scaled_smooth
from mpcnet.online.randomness import symmetric

Floats = npt.NDArray[np.float64]

REACH = 500  # no standardized value is further from 0, however far an outlier is
FAR = 2048  # standard deviations: the most that a saved scaling stretches or shifts new values
RANGE_SCALE = 29  # of values within ±1 that are to be multiplied by up to `FAR`
CONSTANT = 20  # bits: a smaller spread, relative to the mean, is none
_CENTER, _INVERSE, _MANTISSA, _POOLED = 20, 24, 28, 48  # scales
_NOISE, _DIGITS = 40, 52  # the scales of a dither, in units, and of what has been dithered
_REPEATED = 4  # bits beyond the last place, of each of the four terms of `blurred`
_UNITS = np.arange(-68, 53, 8)  # exponents of the units in which owners may pool a feature
_OCTAVES = range(-26, 27)  # a number below these is 0 when standardized, and one above is far


class Scaling(NamedTuple):
    """standardized = raw · mantissa · 2^exponent - center, for each feature."""

    center: Fixed
    mantissa: Fixed
    exponent: Fixed


class Unit(NamedTuple):
    """A secret factor of any size: mantissa · 2^exponent."""

    mantissa: Fixed
    exponent: Fixed
    dither: Fixed | None = None  # for the values in this unit, if another result depends on it

    def times(self, other: "Unit") -> "Unit":
        mantissa = self.mantissa.wide_product(other.mantissa, _MANTISSA + 2)
        return Unit(mantissa, self.exponent + other.exponent, self.dither)


def most_stretch(rows: int, label: bool) -> float:
    """The largest factor by which a spread may be raised.

    It fits all training rows; others are clipped.

    A feature's spread sets its penalty, so a held-out row must not change it. A label's only takes
    some digits from the other rows.
    """
    return max(math.sqrt(rows) / REACH, 64 if label else 1)


@dataclass(frozen=True, repr=False)
class Moments:
    """The mean and spread of each of an owner's features. A constant one has spread 0."""

    mean: Floats
    spread: Floats

    @classmethod
    def of(cls, values: Floats, training: npt.NDArray[np.intp], label: bool = False) -> "Moments":
        """The moments of the training rows.

        The spread is raised until no row lands beyond `REACH`, as far as `most_stretch` allows, or
        without limit if the training rows are all alike.
        """
        seen = values[training]
        mean, spread = seen.mean(0), seen.std(0)
        reaching = np.maximum(values.max(0) - mean, mean - values.min(0)) / REACH
        most = np.where(np.ptp(seen, 0) > 0, spread * most_stretch(len(seen), label), np.inf)
        spread = np.maximum(spread, np.minimum(reaching, most))
        return cls(mean, np.where(spread > 1e-100, spread, 0))

    @classmethod
    def of_range(cls, values: Floats) -> "Moments":
        """The middle and the reach that bring all values within ±1. Both are 0 if there is none."""
        low, high = (np.nan_to_num(end.reduce(values, 0)) for end in (np.fmin, np.fmax))
        middle = (low + high) / 2
        return cls(middle, np.maximum(high - middle, middle - low))

    def never_constant(self) -> "Moments":
        """The moments with a least spread. A label's mean must be kept however little it varies."""
        least = np.maximum(np.ldexp(np.abs(self.mean), 2 - CONSTANT), 1e-18)
        return Moments(self.mean, np.maximum(self.spread, least))

    def standardize(self, values: Floats) -> Floats:
        """A missing value stays NaN."""
        return np.divide(values - self.mean, self.spread, 0.0 * values, where=self.spread > 0)

    def without_constants(self) -> "Moments":
        varies = self.spread > np.ldexp(np.abs(self.mean), -CONSTANT)
        return Moments(self.mean, np.where(varies, self.spread, 0))


def column_means(values: Floats) -> tuple[Floats, Integers]:
    """Each column's mean, which is 0 if all its values are missing, and how many it has."""
    counts = (~np.isnan(values)).sum(0)
    return np.nansum(values, 0) / np.maximum(counts, 1), counts


def moments_with_gaps(values: Floats, training: npt.NDArray[np.intp]) -> tuple[Moments, Integers]:
    """The moments once an owner has filled in its own means, and two rows of counts.

    Those are `seen` and `present`, as `combine_with_gaps` takes them.
    A column with no value in the training rows is centered on those of the other rows.
    """
    (means, seen), (others, present) = column_means(values[training]), column_means(values)
    filled = np.where(np.isnan(values), np.where(seen > 0, means, others), values)
    return Moments.of(filled, training), np.array([seen, np.minimum(present, 1)])


def _input(
    engine: Engine, owner: int, shape: tuple[int, ...], values: object, scale: int, largest: float
) -> Fixed:
    return Fixed.input(engine, owner, shape, values, scale, int(math.ldexp(largest, scale)))


def share_scaling(engine: Engine, owner: int, width: int, moments: Moments | None) -> Scaling:
    """The scaling of features that one owner has to itself."""
    center = mantissa = exponent = None
    if moments is not None:
        inverse = np.divide(1, moments.spread, np.zeros(width), where=moments.spread > 0)
        center, (mantissa, exponent) = moments.mean * inverse, np.frexp(inverse)
    return Scaling(
        _input(engine, owner, (width,), center, _CENTER, (1 << CONSTANT) + 1),
        _input(engine, owner, (width,), mantissa, _MANTISSA, 1),
        _input(engine, owner, (width,), exponent, 0, 1 << 10),
    )


def _in_common_units(
    engine: Engine, weights: Mapping[int, float], width: int, own: Moments | None
) -> tuple[list[Fixed], Fixed]:
    """Each owner's (weighted mean, mean, spread) in the smallest unit that holds all owners'.

    The unit is secret, so an owner offers its numbers in every unit that they fit. Also returns
    the unit's exponent.
    """
    fits, offers = [], []
    for owner, weight in weights.items():
        fit = offer = None
        if own is not None and owner == engine.channel.id:
            numbers = np.array([weight * own.mean, own.mean, own.spread])[:, None]
            offer = np.ldexp(numbers, -_UNITS[:, None])
            fit = (np.abs(offer) <= 1).all(0)
            offer = np.where(fit, offer, 0)
        fits.append(_input(engine, owner, (len(_UNITS), width), fit, 0, 1))
        offers.append(_input(engine, owner, (3, len(_UNITS), width), offer, _POOLED, 1))
    each = fits[0].stack(*fits[1:])
    engine.monitor.ordered(each[:, :-1], each[:, 1:])  # so that at most one unit is the first
    all_fit = reduce(Fixed.product, fits)
    first = all_fit.rearrange(lambda part: np.diff(part, axis=0, prepend=np.uint64(0)))
    chosen = offers[0].stack(*offers[1:])
    chosen = first.product(chosen, None, Bilinear("multiply", (2,)), bound=chosen.bound)[:, :, 0]
    return [chosen[:, row] for row in range(3)], first.times(_UNITS[:, None]).sum((0,))


def pool(
    engine: Engine, rows: Mapping[int, int], width: int, own: Moments | None
) -> tuple[Scaling, Fixed, Fixed]:
    """The joint scaling of owners that have `rows` training rows each of the same features.

    Also returns a factor and a shift for each owner and feature, which take values that the owner
    has standardized to the joint scale. Nothing is opened.
    """
    weights = {owner: count / sum(rows.values()) for owner, count in rows.items()}
    (weighted, means, spreads), unit = _in_common_units(engine, weights, width, own)
    scaling, parts = combine(list(rows.values()), weighted.sum((0,)), means, spreads, unit)
    ratios = parts.product(scaling.mantissa, _MANTISSA, bound=2 << _MANTISSA)
    ratios = ratios.times(1 / _roots(list(rows.values())), engine.precision)
    return scaling, ratios[0], ratios[1]


def pool_with_gaps(
    engine: Engine, rows: Mapping[int, int], width: int, own: tuple[Moments, Integers] | None
) -> tuple[Scaling, Fixed, Fixed]:
    """`pool`, from each owner's `moments_with_gaps`. A missing value is 0 on the joint scale."""
    moments, (seen, present) = own or (None, (None, None))
    (_, means, spreads), unit = _in_common_units(engine, dict.fromkeys(rows, 1), width, moments)
    counts = share_counts(engine, rows, width, seen)
    flags = share_counts(engine, dict.fromkeys(rows, 1), width, present)
    return combine_with_gaps(list(rows.values()), counts, flags, means, spreads, unit)


def share_counts(
    engine: Engine, most: Mapping[int, int], width: int, own: npt.ArrayLike | None
) -> Fixed:
    """A row for each owner, of whole numbers from 0 to its entry in `most`."""
    tasks = (partial(_input, engine, owner, (width,), own, 0, x) for owner, x in most.items())
    first, *rest = engine.together(*tasks)
    counts: Fixed = first.stack(*rest)
    engine.monitor.ordered(Fixed.public(engine, 0, 0), counts)
    return counts


def joint_mean(means: Fixed, counts: Fixed) -> tuple[Fixed, Fixed]:
    """The mean of all owners' values, from a row for each with its means and its secret counts.

    Also returns 1 for each column that has any value. Any other has the mean 0.
    """
    total = counts.sum((0,))
    table = (lambda e: math.ldexp(1, total.bits - e)), _INVERSE
    offset, (factor, known), _ = powers.normalize(total, table, (lambda e: 1, 0))
    inverse = scaled_smooth(factor, offset, "reciprocal", 1, _INVERSE)
    weights = counts.product(inverse, bound=2 << _INVERSE + total.bits).shifted(-total.bits)
    mean = Fixed.public(means.engine, np.zeros(total.shape), means.scale)
    for _ in range(2):  # the second pass makes up for the error of the inverse
        step = (means - mean).wide_product(weights, means.scale, Bilinear("multiply", (0,)))
        mean = (mean + step[0]).assume(means.bound + (means.bound >> 10) + 64)
    return mean, known


def _roots(rows: Sequence[int]) -> Floats:
    return np.sqrt([[count / sum(rows)] for count in rows])


def combine(
    rows: Sequence[int], mean: Fixed, means: Fixed, spreads: Fixed, unit: Fixed
) -> tuple[Scaling, Fixed]:
    """The scaling from the joint mean and each owner's moments, all within ±1 in units of 2^unit.

    Also returns the parts whose squares add up to the joint variance, times a power of two.
    """
    mean = mean.assume(2 << _POOLED)
    scaling, parts, _ = _from_deviations(rows, mean, spreads.stack(means - mean), unit)
    return scaling, parts


def combine_with_gaps(
    rows: Sequence[int], seen: Fixed, present: Fixed, means: Fixed, spreads: Fixed, unit: Fixed
) -> tuple[Scaling, Fixed, Fixed]:
    """What `pool` returns, from the moments of owners that have filled in their own means.

    For each owner and feature, `seen` counts the values in the training rows, and `present` is 1
    if any row has one. A feature that no training row has counts as constant.
    """
    mean, known = joint_mean(means, seen)
    deviations = spreads.stack((means - mean).product(present)).product(known)
    # Only cells with a value lie at their owner's mean. The least fraction of such cells keeps a
    # shift within `REACH`, also at an owner that has values in held-out rows alone.
    fractions, least = seen.times(1 / np.array(rows)[:, None], _POOLED), 1 / REACH**2
    fractions = fractions.plus(-least).relu().plus(least)
    between = deviations[1].wide_product(powers.sqrt(fractions, _MANTISSA + 4), _POOLED)
    weighted = deviations[0].stack(between.assume(4 << _POOLED))
    scaling, _, lift = _from_deviations(rows, mean, weighted, unit)
    precision, largest = mean.engine.precision, math.ceil(1.01 / _roots(rows).min())
    lifted = deviations.wide_product(lift, _MANTISSA).assume(2 * REACH * largest << _MANTISSA)
    ratios = lifted.wide_product(scaling.mantissa, precision)
    factors, shifts = (
        ratios[at].assume(x * largest << precision) for at, x in enumerate((1, REACH))
    )
    return scaling, factors, shifts


def _from_deviations(
    rows: Sequence[int], mean: Fixed, deviations: Fixed, unit: Fixed
) -> tuple[Scaling, Fixed, Fixed]:
    """`combine`, and the power of two. `deviations` are those within and between the owners."""
    parts = deviations.times(_roots(rows))
    size = parts.negate_where(parts.negative()).sum((0, 1))
    noise = mean.negate_where(mean.negative()).shifted(-CONSTANT).rescale(_POOLED)
    varies = (noise.plus(math.ldexp(256 * len(rows), -_POOLED)) - size).negative()
    size = size.select(varies)
    largest = powers.exponents(size)[-1]
    _, (lift, exponent), _ = powers.normalize(
        size, (lambda e: math.ldexp(1, -e), largest), (lambda e: -e, 0)
    )
    parts = parts.product(lift, _MANTISSA, bound=2 << _MANTISSA)  # their sizes now add up to 1 to 2
    variance = parts.product(parts, _MANTISSA, Bilinear("multiply", (0, 1)), bound=5 << _MANTISSA)
    mantissa = powers.rsqrt(variance[0, 0], _MANTISSA).assume(2 * len(rows) << _MANTISSA)
    center = mean.wide_product(lift, _CENTER).assume(4 << CONSTANT + _CENTER)
    return Scaling(center.wide_product(mantissa, _CENTER), mantissa, exponent - unit), parts, lift


def _dither(x: Fixed) -> Fixed:
    """Triangular noise of up to one unit of x. An emulated run hides nothing, and has none.

    x lies on a grid. Once it is multiplied by a secret factor, the grid's step would show that.
    """
    engine = x.engine
    noise = symmetric(engine, (2, *x.shape), _NOISE).sum((0,)).shifted(-x.scale - 1)
    return noise if engine.protocol.hides_values else noise.times(0)


def _dither_unless_zero(x: Fixed) -> Fixed:
    noise, sign = x.engine.together(partial(_dither, x), partial(exact.sign, x))
    kept: Fixed = noise.product(sign)
    return kept


def blurred(x: Fixed) -> Fixed:
    """x with a dither of up to 64 last places, unless it is 0. It is for results that repeat.

    Equal rows give equal results, among which a narrow dither would leave the grid to be seen.
    """
    engine = x.engine
    if not engine.protocol.hides_values:
        return x
    bits = _REPEATED - engine.precision
    terms, sign = engine.together(
        partial(symmetric, engine, (4, *x.shape), x.scale + bits), partial(exact.sign, x)
    )
    noise: Fixed = terms.sum((0,)).shifted(bits).product(sign)
    return x + noise


def blurred_product(x: Fixed, factor: Fixed, scale: int) -> Fixed:
    """x · factor, with x first dithered, unless it is 0."""
    tasks = (partial(y.wide_product, factor, scale) for y in (x, _dither_unless_zero(x)))
    return sum_together(x.engine, tasks)


def _floating(x: Fixed) -> tuple[Fixed, Fixed, Fixed]:
    """A signed mantissa of size 1 to 2, an exponent, and 1; for x = 0, three zeros."""
    offset, (exponent, present), negative = powers.normalize(
        x, (lambda e: e, 0), (lambda e: 1, 0), signed=True
    )
    offset = offset.rescale(INNER)
    return (offset + present.times(1.5, INNER)).negate_where(negative), exponent, present


def unit_of(x: Fixed) -> Unit:
    """A positive number as a unit."""
    return Unit(*_floating(x)[:2])


def scaled(x: Fixed, unit: Unit) -> tuple[Fixed, Fixed]:
    """x, dithered unless it is 0, times a unit, as a mantissa and an exponent.

    The mantissa is normalized, and is rounded only after the product. So the two tell the product,
    and not its factors.
    """
    tables = (lambda e: math.ldexp(1, -e), powers.exponents(x)[-1]), (lambda e: e, 0)
    (_, (lift, first), _), noise = x.engine.together(
        partial(powers.normalize, x, *tables, signed=True),
        lambda: _dither(x) if unit.dither is None else unit.dither,
    )
    tasks = (partial(y.wide_product, lift, _DIGITS, bound=3 << _DIGITS) for y in (x, noise))
    digits = sum_together(x.engine, tasks)
    mantissa, second, present = _floating(digits.wide_product(unit.mantissa, _DIGITS - 4))
    return mantissa, second + present.product(first + unit.exponent)


def fold(weights: Fixed, bias: Fixed, scaling: Scaling) -> tuple[Unit, Fixed]:
    """Express the same linear layer on raw features.

    Returns the unit of each column of weights, and the bias. Opened through `scaled`, they reveal
    the layer, but no exact mean or spread of a feature.

    The bias is that of the dithered weights. A mean may be a million spreads, so with any other
    bias the layer would give other results.
    """
    noise, summed = _dither_unless_zero(weights), Bilinear("multiply", (1,))
    center = scaling.center[None]
    tasks = (partial(y.wide_product, center, _CENTER, summed) for y in (weights, noise))
    shift = sum_together(weights.engine, tasks)
    return Unit(scaling.mantissa, scaling.exponent, noise), bias - shift.reshape(bias.shape)


def label_unit(scaling: Scaling) -> Unit:
    """The unit that makes a standardized value plus `center` raw again. No spread may be 0."""
    engine = scaling.mantissa.engine
    # A mantissa is at least a half, but for rounding.
    engine.monitor.ordered(Fixed.public(engine, 0.49, _MANTISSA), scaling.mantissa)
    rough = powers.reciprocal(scaling.mantissa, _CENTER).assume(3 << _CENTER)
    rest = (-scaling.mantissa.product(rough)).plus(1).assume(1 << _MANTISSA + _CENTER - 8)
    inverse = rough + rough.wide_product(rest, _MANTISSA + 2)  # a step of Newton's
    return Unit(inverse.assume(3 << _MANTISSA + 2), -scaling.exponent)


def rejoin(scaling: Scaling, owner: int, own: Moments | None) -> tuple[Fixed, Fixed, Fixed]:
    """A factor and a shift that take an owner's values from its `Moments.of_range` to a scaling.

    The third result is 1 for a feature whose factor or shift is beyond `FAR`. Their bounds hold
    only if there is none.
    """
    engine, shape = scaling.center.engine, (2, *scaling.center.shape)
    digits, exponents = (None, None) if own is None else np.frexp([own.spread, own.mean])
    mantissa = _input(engine, owner, shape, digits, _POOLED, 1)
    exponent = _input(engine, owner, shape, exponents, 0, 1 << 11) + scaling.exponent
    (power,) = look_up(exponent, _OCTAVES, (partial(math.ldexp, 1), -_OCTAVES[0]))
    both = mantissa.wide_product(scaling.mantissa, _POOLED - 8).wide_product(power, _CENTER)
    both = both[0].stack(both[1] - scaling.center)
    return both[0].assume(FAR << _CENTER), both[1].assume(FAR << _CENTER), too_far(both)


def look_up(exponent: Fixed, octaves: range, *tables: powers.Table) -> list[Fixed]:
    """Each table's entry for an exponent. Below the octaves it is 0, and above them the last."""
    below = exponent.below(octaves)
    reached = (below[:-1] ^ below[1:]).above(exponent.engine.protocol.invert(below[-1:]))
    entries = (([entry(e) for e in octaves], scale) for entry, scale in tables)
    return Fixed.look_up(exponent.engine, reached, *entries)


def too_far(both: Fixed) -> Fixed:
    """1 where a factor, in the first row, or a shift, in the second, is beyond `FAR`."""
    under = Fixed.from_bits(both.engine, both.below([-FAR, FAR]))
    inside = under[1] - under[0]
    return (-inside[0].product(inside[1])).plus(1).assume(1)
