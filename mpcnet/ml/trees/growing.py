"""Grows one tree for each output, level by level, with XGBoost's gain and nothing opened.

Every tree is complete, and every node's sums run over all rows, of which those of other nodes count
as 0. So the steps depend on the sizes alone. A node that gains nothing sends all its rows right.

Arrays have an axis for the nodes of a level, and then one for the outputs. Those of `sums` have one
before these, for the gradient G and the Hessian H.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL, Bilinear
from mpcnet.ml.trees.forest import NO_SPLIT
from mpcnet.ml.trees.settings import Settings
from mpcnet.ml.trees.table import Cuts, Table
from mpcnet.online.fixed import Fixed, Integers
from mpcnet.online.functions import conditions, maxima, powers
from mpcnet.online.functions.exact import size_of, units

_DIGITS = 20  # bits to which a gain's denominator is right
_FINER = 10  # bits by which a leaf's quotient is finer than the leaf
_TIE = 1024  # children whose H differ by less than one such part of their sum are equally heavy

_OVER_NODES = Bilinear("multiply", (0,))


class Trees(NamedTuple):
    """A tree for each output, as `Forest` numbers its nodes, and G and H of each leaf."""

    feature: Fixed
    threshold: Fixed
    missing_left: Fixed
    leaf: Fixed
    sums: Fixed


class _Splits:
    """The public list of the splits that a node chooses among. The first is no split.

    A cut gives one that sends missing values right, and a quantile also one that sends them left.
    The lists number the sums of `Grower._padded`: nothing, then each cut's, and then all rows'.
    """

    def __init__(self, cuts: Cuts) -> None:
        twice = np.flatnonzero(cuts.at_quantile & cuts.has_gaps[cuts.feature])
        column = np.concatenate([np.arange(len(cuts)), twice])
        feature, gaps = cuts.feature[column], cuts.has_gaps[cuts.feature[column]]

        def listed(values: np.ndarray, first: int = 0) -> Integers:
            return np.concatenate([[first], values]).astype(np.int64)

        self.feature = listed(feature, NO_SPLIT)
        self.missing_left = listed(np.arange(len(column)) >= len(cuts))
        self.place = listed(cuts.place[column] + 1)  # a lower bin number goes left
        self.below = listed(column + 1)
        self.below_last_cut = listed(column * (cuts.place[column] > 0))
        self.all = listed((len(cuts) + 1) * gaps)  # less `present`, that gives the missing values
        self.present = listed(cuts.ends[feature] * gaps)
        self.reads = self.feature + len(cuts.counts) * self.missing_left  # a row of `both_ways`

    def __len__(self) -> int:
        return len(self.feature)


@dataclass(eq=False, repr=False)
class Grower:
    """`reach` bounds the size of any sum G, and of any H. It is checked as a claim."""

    table: Table
    settings: Settings
    reach: tuple[float, float]

    def __post_init__(self) -> None:
        self.engine, self._splits = self.table.engine, _Splits(self.table.cuts)
        self._reach = [math.ceil(math.ldexp(x, self.engine.precision)) for x in self.reach]

    def grow(self, gradients: Fixed, largest_leaf: int) -> tuple[Trees, Fixed]:
        """The trees, and the leaf that each row reaches, from g and h for each output and row."""
        engine, rows = self.engine, gradients.within(self.table.largest)[:, None]
        members = Fixed.public(engine, np.ones(rows.shape[1:], np.int64), 0)
        sums, nodes = self._claimed(self._padded(rows)), []
        for _ in range(self.settings.max_depth - 1):
            chosen, left_sums = self._choose(sums)
            left, node = engine.together(
                partial(self._route, chosen, members), partial(self._node, chosen, sums, left_sums)
            )
            nodes.append(node)
            left_rows, left_members = engine.together(
                partial(rows.select, left), partial(members.select, left)
            )
            rows, members = _children(rows, left_rows, 1), _children(members, left_members, 0)
            sums = self._claimed(_children(sums, self._padded(left_rows), 1))
        chosen, left_sums = self._choose(sums)
        left, node, (leaves, leaf_sums) = engine.together(
            partial(self._route, chosen, members),
            partial(self._node, chosen, sums, left_sums),
            partial(self._leaves, chosen, sums, left_sums, largest_leaf),
        )
        # Each row's two leaves, of which its last test picks one.
        pairs = leaves.rearrange(lambda part: part.reshape(-1, 2, part.shape[1]).transpose(2, 1, 0))
        by_output = members.rearrange(lambda part: part.swapaxes(0, 1))
        both = pairs.product(by_output, None, MATMUL, bound=leaves.bound)
        reached = both[:, 1].toward(both, both[:, 0].gap(both[:, 1]).select(left))
        fields = (
            first.linear(lambda *levels: np.concatenate(levels), *rest)
            for first, *rest in zip(*nodes, node, strict=True)
        )
        return Trees(*fields, leaves, leaf_sums), reached  # type: ignore[call-arg]

    def _padded(self, rows: Fixed) -> Fixed:
        """The sums of no rows, of those below each cut, and of all."""
        below, total = self.table.sums(rows), rows.sum((3,), keepdims=True)
        return below.linear(lambda a, b: np.concatenate([np.zeros_like(b), a, b], 3), total)

    def _claimed(self, sums: Fixed) -> Fixed:
        return sums[0].within(self._reach[0]).stack(sums[1].within(self._reach[1]))

    def _choose(self, sums: Fixed) -> tuple[Fixed, Fixed]:
        """Each node's best split as a one-hot vector, and the sums that every split sends left.

        A child's H must reach `min_child_weight`. Of the splits that divide a node's rows alike by
        one feature, only the first counts, so that no rounding has to decide between them.
        """
        engine, splits = self.engine, self._splits
        g, h = sums[0], sums[1].assume(self._reach[1])
        moved = splits.all * splits.missing_left, splits.present * splits.missing_left
        g_left, h_left = (
            x[..., splits.below] + x[..., moved[0]] - x[..., moved[1]] for x in (g, h)
        )
        g, total = g[..., -1:], h[..., -1:]
        real, least = (
            splits.feature != NO_SPLIT,
            math.ldexp(self.settings.min_child_weight, h.scale),
        )
        least = max(math.ceil(least), 1)
        needs = np.array([least * real, least * real, real, splits.missing_left])[:, None, None]
        last_bin = h[..., splits.below] - h[..., splits.below_last_cut]
        has = h_left.stack(total - h_left, last_bin, h_left - h[..., splits.below])

        spare = -units(has).plus(1 - needs)  # which is negative where a need is met
        a, c = h_left.plus(self.settings.reg_lambda), total.plus(2 * self.settings.reg_lambda)
        lightest = math.ldexp(least, -h.scale) + self.settings.reg_lambda
        valid, contrast, factor = engine.together(
            partial(conditions.all_negative, spare),
            partial(_contrast, g_left, g, a, c),
            partial(_factor, a, c - a, lightest),
        )
        largest = 4 * float(size_of(g_left) + size_of(g)) * math.sqrt(size_of(c) / lightest + 1)
        scale = min(engine.precision, 59 - math.frexp(largest)[1])
        bound = math.ceil(math.ldexp(largest, scale))
        merit = contrast.select(valid).wide_product(factor, scale, bound=bound)
        best = maxima.first_largest(merit.rearrange(lambda part: np.moveaxis(part, 2, 0)))
        after = Fixed.from_bits(engine, best[..., None].plus(-np.arange(len(splits))).negative())[0]
        ones = Fixed.public(engine, np.ones((*best.shape, 1), np.int64), 0)
        chosen = after.linear(lambda x, y: np.diff(x, append=y), ones)
        return chosen, g_left.stack(h_left)

    def _route(self, chosen: Fixed, members: Fixed) -> conditions.Condition:
        """Whether each row goes left at its node. The bits are ready to select by."""
        splits, numbers = self._splits, self.table.bin_numbers
        order = np.argsort(splits.reads[1:], kind="stable") + 1
        read, starts = np.unique(splits.reads[order], return_index=True)

        def by_feature(part: np.ndarray) -> np.ndarray:
            hot = np.zeros((math.prod(part.shape[:2]), numbers.shape[0]), np.uint64)
            hot[:, read] = np.add.reduceat(part[..., order], starts, 2).reshape(-1, len(read))
            return hot

        tested = chosen.linear(by_feature).product(numbers, None, MATMUL, bound=numbers.bound)
        gaps = tested.reshape(members.shape) - _public_entry(chosen, splits.place)[..., None]
        left = members.product(gaps, None, _OVER_NODES, bound=gaps.bound)[0]
        return conditions.prepared(left)

    def _node(self, chosen: Fixed, sums: Fixed, left_sums: Fixed) -> tuple[Fixed, Fixed, Fixed]:
        """The features, thresholds and directions of missing values.

        A node whose rows lack no value of its feature sends missing values to its heavier child.
        """
        engine, splits, h = self.engine, self._splits, sums[1]
        thresholds = self.table.thresholds.rearrange(
            lambda part: np.pad(part, (1, 0))[splits.below]
        )
        missing = h[..., splits.all] - h[..., splits.present]
        lead = left_sums[1].times(2 * _TIE) - h[..., -1:].times(_TIE + 1)
        threshold, facts = engine.together(
            partial(_entry, chosen, thresholds),
            partial(_entry, chosen, units(missing).plus(-1).stack(-units(lead))),
        )
        heavier = conditions.all_negative(facts)
        left = _public_entry(chosen, splits.missing_left) + Fixed.from_bits(engine, heavier)[0]
        return _public_entry(chosen, splits.feature), threshold, left.assume(1)

    def _leaves(
        self, chosen: Fixed, sums: Fixed, left_sums: Fixed, largest: int
    ) -> tuple[Fixed, Fixed]:
        """The leaves' values and their sums."""
        precision = self.engine.precision
        sums = _children(sums[..., -1], _entry(chosen, left_sums), 1).assume(2 * left_sums.bound)
        step = powers.divide(sums[0], sums[1].plus(self.settings.reg_lambda), precision + _FINER)
        return step.times(-self.settings.learning_rate, precision).within(largest), sums


def _contrast(g_left: Fixed, g: Fixed, a: Fixed, c: Fixed) -> Fixed:
    """|G_L·c - G·a|, where a is H_L + λ, b is H_R + λ, and c is a + b.

    G_L²/a + G_R²/b is G²/c + this²/(a·b·c). Only the second term differs between a node's splits,
    and it has none of the digits that they have in common. `_factor` gives the rest of its root.
    """
    engine = g.engine
    largest = size_of(g_left) * size_of(c) + size_of(g) * size_of(a)
    scale = min(engine.precision, 60 - math.ceil(largest).bit_length())
    first, second = engine.together(
        partial(g_left.wide_product, c, scale), partial(g.wide_product, a, scale)
    )
    difference: Fixed = first - second
    return difference.negate_where(difference.negative())


def _factor(a: Fixed, b: Fixed, lightest: float) -> Fixed:
    """1 / sqrt(a·b), for children whose H + λ is at least `lightest`."""
    whole = math.ceil(size_of(a) * size_of(b)).bit_length()
    needed = _DIGITS - 2 * (math.frexp(min(lightest, 4))[1] - 1)
    product = a.wide_product(b, min(needed, 2 * a.scale, 61 - whole))
    return powers.rsqrt(product, _DIGITS + 4 + whole // 2)


def _children(parents: Fixed, lefts: Fixed, axis: int) -> Fixed:
    """Along the axis of the nodes, each left child and then what remains of its parent."""

    def interleaved(whole: np.ndarray, left: np.ndarray) -> np.ndarray:
        shape = (*left.shape[:axis], -1, *left.shape[axis + 1 :])
        return np.stack([left, whole - left], axis + 1).reshape(shape)

    return parents.linear(interleaved, lefts)


def _entry(chosen: Fixed, values: Fixed) -> Fixed:
    """The value of the chosen split."""
    last = max(len(chosen.shape), len(values.shape)) - 1
    return chosen.product(values, None, Bilinear("multiply", (last,)), bound=values.bound)[..., 0]


def _public_entry(chosen: Fixed, values: Integers) -> Fixed:
    found = chosen.times(values[:, None], None, MATMUL)[..., 0]
    return found.assume(int(np.abs(values).max()))
