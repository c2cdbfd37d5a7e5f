"""Filling and standardizing columns that are secret from the start, as `ml.scaling` has an owner do
in the clear. Nothing is opened.

Work on all rows goes a few columns at a time, so its memory is bounded.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from mpcnet.commitments.encoding import SCALE
from mpcnet.data.batches import joined
from mpcnet.data.own_data import Rows
from mpcnet.kernels.jit import Words
from mpcnet.ml import scaling
from mpcnet.ml.scaling import FAR, REACH, Scaling
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import maxima, powers, squares
from mpcnet.online.functions.exact import quotient
from mpcnet.online.functions.polynomials import scaled_smooth

AT_ONCE = 1 << 19  # values
FINEST = 30  # bits: how far a column's spread may lie below its largest committed value

_ONE = 1 << SCALE
_STILL = 40  # bits: a smaller spread is the rounding of equal values
_FACTOR, _RATIO = 28, 24  # scales
_OCTAVES = range(-_FACTOR, FINEST + 4)  # a factor below these is 0, and one above is far


class Columns(NamedTuple):
    """A cell is its value · 2^exponent. `ends` has each column's least and largest value."""

    values: Fixed
    exponents: Fixed
    ends: Fixed


def by_columns(function: Callable[..., Fixed], values: Fixed, *others: Fixed) -> Fixed:
    """Apply a columnwise function to matrices with the same columns, in blocks of columns."""
    rows, width = values.shape
    step = max(AT_ONCE // rows, 1)
    blocks = (slice(start, start + step) for start in range(0, width, step))
    return joined([function(*(x[:, block] for x in (values, *others))) for block in blocks])


def ends_of(values: Fixed) -> Fixed:
    def ends(block: Fixed) -> Fixed:
        both = maxima.largest(block.rearrange(lambda part: np.stack([np.negative(part), part], 1)))
        return (-both[0]).stack(both[1])

    return by_columns(ends, values)


def counts(gaps: Fixed, rows: Rows | slice) -> Fixed:
    """For each column, how many of these rows have a value, as one row."""
    some = gaps[rows]
    return (-some.sum((0,), True)).plus(some.shape[0]).assume(some.shape[0])


def means(values: Fixed, gaps: Fixed, training: Rows, otherwise: Fixed | None = None) -> Fixed:
    """One row: the mean of the training rows that have a value. If none has, `otherwise` or 0."""
    if otherwise is None:
        otherwise = Fixed.public(values.engine, np.zeros((1, values.shape[1])), values.scale)

    def mean(block: Fixed, missing: Fixed, result: Fixed) -> Fixed:
        seen, present = block[training], (-missing[training]).plus(1).assume(1)
        table = (lambda e: math.ldexp(len(training), -e)), _RATIO
        offset, (factor,), _ = powers.normalize(present.sum((0,), True), table)
        ratio = scaled_smooth(factor, offset, "reciprocal", 1, _RATIO)
        for _ in range(2):  # the second pass makes up for the ratio's error
            off = squares.mean((seen - result).product(present), (0,), block.scale + 8)
            result = (result + off.wide_product(ratio, block.scale)).assume(2 * block.bound)
        return result.assume(block.bound + 8)

    return by_columns(mean, values, gaps, otherwise)


def filled(values: Fixed, gaps: Fixed, fills: Fixed) -> Fixed:
    """The values with their column's fill in each gap, whatever stood there."""

    def fill(block: Fixed, missing: Fixed, row: Fixed) -> Fixed:
        step = row.gap(block)
        return block.toward(row, step.product(missing, bound=step.bound))

    return by_columns(fill, values, gaps, fills)


def _moments(columns: Columns, training: Rows, label: bool) -> Fixed:
    """Two rows: `Moments.of` the values, and for a label `never_constant`."""

    def measure(block: Fixed) -> Fixed:
        seen = block[training]
        mean = squares.mean(seen, (0,), SCALE)
        spread = squares.root(squares.squares(seen - mean, (0,)), SCALE, len(training))
        return joined([mean, spread], 0).assume(_ONE + (_ONE >> 10))

    both = by_columns(measure, columns.values)
    mean, (low, high) = both[0], (columns.ends[at] for at in (0, 1))
    near = (high - mean).stack(mean - low).times(1 / REACH).plus(math.ldexp(8, -SCALE))
    most = both[1].times(scaling.most_stretch(len(training), label)).plus(math.ldexp(8, -SCALE))
    varies = (-both[1]).plus(math.ldexp(1, -_STILL)).negative()
    least = [both[1:], (near - (near - most).relu().select(varies)).assume(near.bound)]
    if label:
        size = mean.stack(-mean).shifted(2 - scaling.CONSTANT).rescale(SCALE)
        least.append(size.plus(math.ldexp(1, -FINEST)))
    return mean.stack(maxima.largest(joined(least, 0)))


def _clipped(table: Columns, training: Rows, moments: Fixed) -> Fixed:
    """The values, with those of the other rows brought within `REACH` spreads of the mean."""
    others = np.setdiff1d(np.arange(table.values.shape[0]), training)

    def clip(block: Fixed, both: Fixed) -> Fixed:
        off, reach = block[others] - both[0], both[1].times(REACH)
        excess = (off - reach).stack(-off - reach).relu()

        def moved(values: Words, step: Words) -> Words:
            values = values.copy()
            values[others] += step[1] - step[0]
            return values

        return block.linear(moved, excess).assume(block.bound)

    return by_columns(clip, table.values, moments) if len(others) else table.values


class _Stretch(NamedTuple):
    """What takes values to a scaling, with a row for each table: value · whole · rest - center."""

    whole: Fixed  # a power of two that is at least 1
    rest: Fixed
    beyond: Fixed  # 1 where `whole` has been cut short

    @classmethod
    def of(cls, exponents: Fixed, to: Scaling) -> "_Stretch":
        whole, fraction, beyond = scaling.look_up(
            exponents + to.exponent,
            _OCTAVES,
            (lambda e: 1 << max(e, 0), 0),
            (lambda e: math.ldexp(1, min(e, 0)), _FACTOR),
            (lambda e: int(e == _OCTAVES[-1]), 0),
        )
        return cls(whole, fraction.wide_product(to.mantissa, _FACTOR), beyond)

    def times(self, x: Fixed) -> Fixed:
        """For a few values, whatever the result's size."""
        return x.wide_product(self.whole, _RATIO).wide_product(self.rest, _RATIO - 2)

    def apply(self, at: int, values: Fixed, origin: Fixed, shift: Fixed, reach: int) -> Fixed:
        """A table's values, which are within `reach` of `origin` once they are stretched."""
        precision, most = values.engine.precision, 2 * reach + 2  # a mantissa is at least a half
        inner = precision + 2
        rest = self.rest[at : at + 1].rescale(min(_FACTOR, 61 - inner - reach.bit_length()))

        def stretch(block: Fixed, middle: Fixed, whole: Fixed, rest: Fixed, shift: Fixed) -> Fixed:
            off = (block - middle).rescale(min(SCALE, 61 - most.bit_length()))
            lifted = off.product(whole, inner, bound=most << inner)
            return lifted.product(rest, precision, bound=reach << precision) + shift

        return by_columns(stretch, values, origin, self.whole[at : at + 1], rest, shift)


def fit(
    tables: Sequence[Columns],
    training: Sequence[Rows],
    gaps: Sequence[Fixed] = (),
    *,
    label: bool = False,
) -> tuple[list[Fixed], Fixed, Scaling]:
    """Standardize tables with the same columns by all their training rows.

    Returns them, a row for each with its standardized means, and the scaling. With `gaps`, the
    cells that a table has filled with its own means count as the joint mean, but are not yet moved.
    """
    engine, rows = tables[0].values.engine, list(map(len, training))
    pairs = zip(tables, training, strict=True)
    first, *rest = engine.together(*(partial(_moments, *pair, label) for pair in pairs))
    own = common = first.stack(*rest)
    exponents = joined([table.exponents for table in tables], 0)
    unit = maxima.largest(exponents)
    if rest:
        (down,) = scaling.look_up(
            exponents - unit, range(-SCALE, 1), (partial(math.ldexp, 1), SCALE)
        )
        common = own.wide_product(down[:, None], SCALE).assume(own.bound + 8)
    moments, sizes = (common[:, 0], common[:, 1], unit), [math.sqrt(sum(rows) / x) for x in rows]
    if gaps:
        seen = joined([counts(*pair) for pair in zip(gaps, training, strict=True)], 0)
        anywhere = joined([counts(x, slice(None)) for x in gaps], 0)
        present = Fixed.from_bits(engine, (-anywhere).negative())[0]
        joint, _, shifts = scaling.combine_with_gaps(rows, seen, present, *moments)
        stretch = _Stretch.of(exponents, joint)
    else:
        parts = (partial(quotient, common[at, 0], sum(rows), x) for at, x in enumerate(rows))
        mean = reduce(Fixed.__add__, engine.together(*parts)).shifted(-SCALE) if rest else first[0]
        joint, _ = scaling.combine(rows, mean, *moments)
        stretch = _Stretch.of(exponents, joint)
        shifts = (stretch.times(own[:, 0]) - joint.center).rescale(engine.precision)
        shifts = shifts.assume(math.ceil(max(sizes)) + 1 << engine.precision)

    def standardized(at: int) -> Fixed:
        values, reach = _clipped(tables[at], training[at], own[at]), int(sizes[at] * (REACH + 1))
        return stretch.apply(at, values, own[at, :1], shifts[at, None], reach)

    return engine.together(*(partial(standardized, at) for at in range(len(tables)))), shifts, joint


def apply(table: Columns, saved: Scaling) -> tuple[Fixed, Fixed]:
    """The table under a saved scaling, and `scaling.rejoin`'s flag for each feature."""
    engine, (low, high) = table.values.engine, (table.ends[at, None] for at in (0, 1))
    stretch = _Stretch.of(table.exponents, saved)
    both = (high - low).stack(high + low).shifted(-1).rescale(SCALE)
    stretched = stretch.times((both[0] + stretch.beyond).stack(both[1]))
    shift = stretched[1] - saved.center
    far = scaling.too_far(stretched[0].stack(shift))
    shift = shift.rescale(engine.precision).assume(FAR << engine.precision)
    return stretch.apply(0, table.values, both[1], shift, FAR + 1), far[0]
