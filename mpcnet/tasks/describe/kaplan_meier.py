"""Kaplan-Meier curves with Greenwood's intervals, which are opened at a few round times.

The rows are sorted in secret by their times, with events before censorings. Each event then takes
one row from those at risk, also among ties, so all sums are over single rows.
"""

import statistics
from typing import Any

import numpy as np

from mpcnet.config.statistics_section import KaplanMeier, Statistic
from mpcnet.models import predictions_file
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exact, order, powers
from mpcnet.online.tensor import INT
from mpcnet.tasks.describe import log_rank, names, ranks, results
from mpcnet.tasks.describe.joint import Block, Joint
from mpcnet.tasks.describe.results import Table

STEPS = 50  # from time 0 to the end of the round times

_WHAT = "the survival curves"
_SCALE = 50  # of the logarithm of a curve
_ALL_GONE = 40  # what the event of the last row at risk takes from that logarithm
_GRIDS = np.array(
    [
        [float(f"{step * digit}e{power}") for step in range(STEPS + 1)]
        for power in range(-12, 14)
        for digit in (1, 2, 5)
    ]
)


def tables(joint: Joint, statistic: Statistic) -> list[Table]:
    asked = statistic.kaplan_meier
    assert asked is not None
    groups = names.groups(joint, [joint.catalogue[asked.by]])[0] if asked.by else None
    key, events, members = _sorted(joint, asked, statistic.positive, groups)
    at_risk = members.linear(lambda part: part[::-1].cumsum(0)[::-1], growth=joint.size)
    times, found = _curves(joint, asked, key, events, members, at_risk)
    kept = np.isfinite(found[0]) | bool(asked.times and not groups)
    if asked.times and groups:
        kept[:] = results.flags(joint, _WHAT, Tensor(at_risk[0, :, None], INT) > 0)
    group, point = np.nonzero(kept)
    count, survival, error = (x[kept] for x in found)
    columns = [
        predictions_file.texts("group", (groups.names[at] if groups else "" for at in group)),
        results.cells("time", times[point]),
        results.cells("at_risk", count),
        *(results.cells(*each, 6) for each in _with_interval(survival, error)),
    ]
    title = f"{asked.time} until {asked.event}" + f", by {asked.by}" * bool(groups)
    made = [Table("kaplan_meier", "kaplan_meier", f"Survival: {title}", columns)]
    if groups:
        test = log_rank.columns(joint, key, events, members, at_risk)
        made.append(Table("log_rank", "log_rank", f"Log-rank test: {title}", test))
    return made


def _sorted(
    joint: Joint, asked: KaplanMeier, positive: str | None, groups: names.Groups | None
) -> tuple[Fixed, Fixed, Fixed]:
    """Each row's key, whether it has an event, and a 0 or 1 for each group.

    A row is in no group if it lacks a value, or if its group has too few rows that lack none.
    """
    time, event = joint.catalogue[asked.time], joint.catalogue[asked.event]
    keys = ranks.keys(joint.cells(time)) if joint.holds(time) else np.arange(0)
    outcome = joint.outcome(event, positive) if joint.holds(event) else np.zeros(0)
    blocks = [
        Block(time, 1, ranks.MISSING, lambda rows: keys[None, rows]),
        joint.present(time),
        Block(event, 1, 1, lambda rows: outcome[None, rows] == 1),
        joint.present(event),
        *([groups.indicators()] if groups else ()),
    ]
    joint.engine.protocol.require_memory(
        400 * joint.size * (4 + blocks[-1].width), "survival curves"
    )
    times, timed, ended, known, *grouped = joint.matrices(blocks)
    members = timed.product(known)
    members = members.product(grouped[0]) if grouped else members
    large: Any = Tensor(members.sum((1,), keepdims=True), INT) >= joint.least
    members = members.product(large.fixed)
    key = (times.times(2) - ended).plus(1).assume(2 * ranks.MISSING + 1)[0]
    key, ended, members = order.sort_by(key, ended[0], members.rearrange(np.transpose))
    return key, ended.product(members.sum((1,)).assume(1)), members


def _times(joint: Joint, asked: KaplanMeier, line: Tensor, at_risk: Fixed) -> tuple[Any, Any]:
    """The times, as far as this party may know them, and their keys.

    Round times have the smallest step that takes them to the last time with enough rows at risk.
    """
    engine = joint.engine
    if asked.times:
        return np.array(asked.times), Tensor(Fixed.public(engine, ranks.keys(asked.times), 0), INT)
    falling = Tensor(-at_risk.sum((1,)).assume(joint.size)[None], INT)
    limit = Tensor(Fixed.public(engine, [[-joint.least]], 0), INT)
    place = ranks.rank(falling, limit) - 1
    last = ranks.pick(line, place) * (place >= 0)
    edges = (2 * ranks.keys(_GRIDS[:-1, -1]) + 2).tolist()
    tables = [(list(range(len(_GRIDS))), 0), *((x.tolist(), 0) for x in ranks.keys(_GRIDS).T)]
    grid, *keys = last.fixed[0].by_interval(edges, *tables)
    opened = grid.reveal(joint.recipients, "the round times of the survival curves")
    times = _GRIDS[0 if opened is None else opened[0] % len(_GRIDS)]
    return times, Tensor(keys[0].stack(*keys[1:])[:, 0], INT)


def _increments(own: Fixed) -> tuple[Fixed, Fixed]:
    """-log(1 - 1/r) and Greenwood's 1/(r(r - 1)) for an event among r rows, and 0 for r = 0."""
    less = own.plus(-1)
    odd, pairs = (own + less).relu(), own.product(less)
    inverse = powers.reciprocal(odd, _SCALE).assume(2 << _SCALE)
    square, series = inverse.wide_product(inverse, _SCALE, bound=2 << _SCALE), inverse.times(0)
    for power in (9, 7, 5, 3):  # of 2 artanh(1 / (2r - 1))
        series = series.plus(2 / power).wide_product(square, _SCALE, bound=4 << _SCALE)
    logs = series.plus(2).wide_product(inverse, _SCALE, bound=4 << _SCALE)
    last = exact.count_below(own, [2]) - exact.count_below(own, [1])
    return logs + last.times(_ALL_GONE), powers.reciprocal(pairs, 58).assume(1 << 58)


def _curves(
    joint: Joint, asked: KaplanMeier, key: Fixed, events: Fixed, members: Fixed, at_risk: Fixed
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The times, and by group and time the rows at risk, the survival and its relative error."""
    size, line = members.shape[1], Tensor(key[None], INT)
    times, limits = _times(joint, asked, line, at_risk)
    places = ranks.rank(line, np.concatenate([2 * limits - 1, 2 * limits + 1])[None])
    before, until = (x.repeat(size, 0) for x in (places[:, : len(times)], places[:, len(times) :]))
    died = members.product(events[:, None])
    own = died.product(at_risk).linear(lambda part: part.sum(1))
    logs, terms = (died.product(x[:, None]) for x in _increments(own))

    def summed_to(x: Fixed, bound: int, places: Tensor) -> Any:
        sums = x.rearrange(lambda part: np.pad(part, ((1, 0), (0, 0))).cumsum(0).T.copy())
        return ranks.pick(Tensor(sums.like(sums.share, 0, bound), INT), places)

    most = 2 * _ALL_GONE << _SCALE
    gone, deaths, logs_, terms_ = joint.engine.together(
        lambda: summed_to(members, joint.size, before),
        lambda: summed_to(died, joint.size, until),
        lambda: summed_to(logs, most, until),
        lambda: summed_to(terms, 2 << 58, until),
    )
    counts = Tensor(at_risk[0], INT)[:, None] - gone
    enough, last, flags = counts >= joint.least, 0 * deaths[:, 0], []
    for at in range(len(times)):
        flags.append(enough[:, at] & (deaths[:, at] - last >= joint.least))
        last = Tensor(np.where(flags[-1], deaths[:, at], last).fixed.assume(joint.size), INT)
    shown: Any = np.stack(flags, 1)
    logarithm = results.floating(joint, _WHAT, shown, logs_.fixed.shifted(-_SCALE), None, 22)
    variance = results.floating(joint, _WHAT, shown, terms_.fixed.shifted(-58), None, 16)
    survival = np.where(logarithm >= _ALL_GONE, 0, np.exp(-logarithm))
    return times, [results.fixed(joint, _WHAT, shown, counts.fixed), survival, np.sqrt(variance)]


def _with_interval(survival: np.ndarray, error: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """The curve, and its 95% interval on the scale of log(-log)."""
    with np.errstate(all="ignore"):
        power = np.exp(statistics.NormalDist().inv_cdf(0.975) * error / -np.log(survival))
    return [
        ("survival", survival),
        ("ci_low", survival**power),
        ("ci_high", survival ** (1 / power)),
    ]
