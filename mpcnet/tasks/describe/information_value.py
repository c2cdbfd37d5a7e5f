"""How well each column alone tells an outcome: its bins' weights of evidence, and their sum.

A column of numbers is cut at its deciles. Its last bin has the missing values.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpcnet.config.statistics_section import Statistic
from mpcnet.data import columns as texts
from mpcnet.data.batches import joined
from mpcnet.ml.scaling import Floats
from mpcnet.models import predictions_file
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers
from mpcnet.online.tensor import INT
from mpcnet.tasks.describe import names, ranks, results, suppression
from mpcnet.tasks.describe.catalogue import Column
from mpcnet.tasks.describe.joint import Block, Field, Joint
from mpcnet.tasks.describe.moments import quotient
from mpcnet.tasks.describe.results import Table

BINS = 10

_WHAT = "the bins of the weights of evidence"
_BITS = 13  # of an information value. More would tell more of the suppressed counts


def tables(joint: Joint, statistic: Statistic) -> list[Table]:
    name = str(statistic.information_value)
    target = joint.catalogue[name]
    wanted = [column for column in joint.catalogue.columns if column != target]
    titles = dict(zip(wanted, names.titles(joint, wanted), strict=True))
    numeric = [column for column in wanted if column.numeric]
    groups = names.groups(joint, [column for column in wanted if not column.numeric])
    outcome = joint.outcome(target, statistic.positive) if joint.holds(target) else np.zeros(0)
    sides = Block(target, 2, 1, lambda rows: outcome[rows] == np.arange(2)[:, None])
    found: dict[Column, tuple[float, list[tuple[str, float, float, float]]]] = {}
    if numeric:
        field = Field((BINS - 1,), 0, ranks.MISSING)
        (cuts,) = ranks.of_lines(joint, numeric, partial(_cuts, joint.least), field)
        count = partial(_by_rows, cuts=cuts) if joint.by_rows else _by_columns
        counts = count(joint, numeric, sides)
        value, shown, opened = _evidence(joint, counts)
        edges = _edges(joint, cuts, shown)
        for at, column in enumerate(numeric):
            ends = map(partial(_interval, edges[at]), range(BINS))
            found[column] = value[at], _rows([*ends, "(missing)"], opened[..., at])
    if groups:
        value, _, opened = _evidence(joint, _of_categories(joint, groups, sides))
        for at, each in enumerate(groups):
            unused = [""] * (len(opened) - 3 - each.size)
            labels = [*each.names, *unused, "(rare)", "(missing)"]
            found[each.column] = value[at], _rows(labels, opened[..., at])
    bins = [(column, row) for column in wanted for row in found[column][1]]
    evidence = [
        *names.heads(joint, [(column, titles[column]) for column, _ in bins]),
        predictions_file.texts("bin", (row[0] for _, row in bins)),
        results.cells("count", (row[1] for _, row in bins)),
        results.cells("events", (row[2] for _, row in bins)),
        results.cells("weight_of_evidence", (row[3] for _, row in bins), 6),
    ]
    wanted.sort(key=lambda column: -np.nan_to_num(found[column][0], nan=-1))
    values = [
        *names.heads(joint, [(column, titles[column]) for column in wanted]),
        results.cells("information_value", (found[column][0] for column in wanted), 5),
    ]
    return [
        Table("information_value", "information_value", f"Information values for {name}", values),
        Table(
            "weight_of_evidence", "weight_of_evidence", f"Weights of evidence for {name}", evidence
        ),
    ]


def _cuts(least: int, line: Any, count: Any) -> list[Any]:
    """The upper ends of all bins but the last. At least `least` rows lie on each side of one."""
    ends = ranks.pick(line, np.concatenate([0 * count + least - 1, count - least], 1))
    highest = ranks.rank(line, ends[:, 1:] - 1) - 1
    places = np.minimum((count - 1) * np.arange(1, BINS) // BINS, highest)
    cuts = ranks.pick(line, places)
    return [
        np.where((places >= 0) & (cuts >= ends[:, :1]) & (count >= least), cuts, -ranks.MISSING)
    ]


def _by_columns(joint: Joint, wanted: Sequence[Column], sides: Block) -> Tensor:
    """The rows without and with an event, by bin and column. Each owner bins its own columns."""

    def indicators(column: Column) -> Block:
        codes = np.zeros(0, np.int8)
        if joint.holds(column):
            keys = ranks.keys(joint.cells(column))
            (cuts,) = _cuts(joint.least, *ranks.in_order(keys))
            codes = np.searchsorted([*cuts[0], ranks.MISSING - 1], keys).astype(np.int8)
        return names.Groups(column, BINS + 1, [], codes).indicators()

    counts = joint.counts(joint.products(list(map(indicators, wanted)), [sides]))
    return counts.reshape(len(wanted), BINS + 1, 2).transpose(1, 2, 0)


def _by_rows(joint: Joint, wanted: Sequence[Column], sides: Block, cuts: Tensor) -> Tensor:
    """The same counts, from the ranks of the secret cuts among each owner's rows of each kind."""
    top = Fixed.public(joint.engine, np.full((len(wanted), 1), ranks.MISSING - 1), 0)
    limits = Tensor(joined([cuts.fixed, top]), INT)

    def cells(side: int, column: Column) -> Floats:
        return np.where(sides.take(slice(None))[side], joint.cells(column), np.nan)

    def ranked(side: int, some: Sequence[Column]) -> Any:
        ends = limits[wanted.index(some[0]) :][: len(some)]
        lines = ranks.lines(joint, some, partial(cells, side))
        return sum(
            joint.engine.together(*(partial(ranks.rank, Tensor(x, INT), ends) for x in lines))
        )

    sums = [
        np.concatenate([ranked(x, some) for some in ranks.batches(joint, wanted)]) for x in (0, 1)
    ]
    totals = joint.counts(joint.products([sides], [joint.ones(sides.column)]))
    totals = totals[:, None].repeat(len(wanted), 1)
    below: Any = np.concatenate([0 * totals, np.stack(sums), totals], 2)
    counts = (below[..., 1:] - below[..., :-1]).transpose(2, 0, 1)
    return Tensor(counts.fixed.assume(joint.size), INT)


def _of_categories(joint: Joint, groups: Sequence[names.Groups], sides: Block) -> Tensor:
    """The same counts, in as many bins for each column. The last but one pools the rare ones."""
    every = joint.ones(sides.column)
    table: Any = joint.counts(joint.products([x.indicators(2) for x in groups], [sides, every]))
    table = np.concatenate([table, 0 * table[:1]])  # zeros, for a column with fewer categories
    most, start, places = max(x.size for x in groups), 0, []
    for each in groups:
        end = start + each.size
        places.append([*range(start, end), *[-1] * (most - each.size), end, end + 1])
        start = end + 2
    table = table[np.array(places)].transpose(1, 2, 0)
    rare = table[:-2, :2] * (table[:-2, 2:] < joint.least)
    pooled = table[-2, :2] + rare.sum(0)
    counts: Any = np.concatenate([table[:-2, :2] - rare, pooled[None], table[-1:, :2]])
    return Tensor(counts.fixed.assume(joint.size), INT)


def _evidence(joint: Joint, counts: Any) -> tuple[Floats, Tensor, Floats]:
    """Opens each column's information value, the counts of its shown bins, and its totals."""
    least, totals, rows = joint.least, counts.sum(0), counts.sum(1)
    totals = Tensor(totals.fixed.assume(joint.size), INT)
    enough = (totals >= least).all(0)
    shown = (counts >= least).all(1)
    rest = totals - (counts * shown[:, None]).sum(0)
    shown = suppression.with_second(rows, shown, (rest < least).any(0) & (rest > 0).any(0))
    halves = (2 * counts + ((counts == 0) & (rows > 0)[:, None])).fixed  # an empty cell counts half
    shares = quotient(halves.rescale(scale := 57 - halves.bits), (2 * totals).fixed)
    logs = powers.log(halves, 28) - powers.log((2 * totals).fixed, 28)
    terms = (shares[:, 0] - shares[:, 1]).wide_product(logs[:, 0] - logs[:, 1], min(scale, 40))
    value = results.floating(
        joint, "the information values", enough, terms.sum((0,)).relu(), None, _BITS
    )
    flags: Any = np.concatenate([shown, enough[None]])
    both: Any = np.concatenate([counts, totals[None]])
    return value, shown, results.fixed(joint, _WHAT, flags[:, None], both.fixed)


def _edges(joint: Joint, cuts: Tensor, shown: Any) -> Floats:
    """Opens the cuts that a shown bin ends at."""
    beside = (shown[: BINS - 1] | shown[1:BINS]).T
    keys = (cuts.fixed.product(beside.fixed)).reveal(joint.recipients, _WHAT)
    keys = np.zeros(cuts.shape, np.int64) if keys is None else keys
    inner = np.where(keys == -ranks.MISSING, -np.inf, ranks.values(keys))
    return np.pad(inner, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))


def _interval(edges: Floats, at: int) -> str:
    low, high = map(texts.text, edges[at : at + 2])
    return f"({low}, {high})" if high == "inf" else f"({low}, {high}]"


def _rows(labels: list[str], opened: Floats) -> list[tuple[str, float, float, float]]:
    """The label, count, events and weight of evidence of each shown bin, and of all the others."""
    counts, totals = opened[:-1], opened[-1]
    bins = [*zip(labels, counts, strict=True), ("(suppressed)", totals - np.nansum(counts, 0))]
    return [
        (label, rest + events, events, math.log(rest / totals[0] / (events / totals[1])))
        for label, (rest, events) in bins
        if min(rest, events) > 0
    ]
