"""The tables of `task: describe`."""

import heapq
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from mpcnet.runtime.report import charts, wording
from mpcnet.runtime.report.blocks import Block, Cell, Section, Table, Text
from mpcnet.runtime.report.view import Row, View, text, value
from mpcnet.runtime.report.wording import EMPTY, left_out, number, short

MOST_ROWS, MOST_COLUMNS, MOST_CORRELATED = 50, 9, 14
MOST_PAIRS, MOST_CURVES, MOST_DOTS, MOST_TIMES = 10, 6, 60, 8

T = TypeVar("T")

_EVIDENCE = "weight_of_evidence"
_INTERVAL = re.compile(r"\((-inf|{0}), (inf|{0})[])]".format(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"))
_HEADS = {
    "count": "Rows",
    "missing": "Missing",
    "mean": "Mean",
    "std": "Standard deviation",
    "q25": "Lower quartile",
    "median": "Median",
    "q75": "Upper quartile",
    "information_value": "Information value",
}
_MEANINGS = {
    "summary": "A quarter of a column's values lie below its lower quartile, half below its "
    "median, and a quarter above its upper quartile.",
    "crosstab": "Each cell counts the rows that have both values. Rare values are not listed.",
    "group_by": "Each line is a group of rows with one value. Rare values are not listed.",
    "information_value": "How well each column on its own tells the two outcomes apart. By a "
    "common rule of thumb, under 0.02 is of no use, and over 0.3 is strong.",
}


def section(view: View, file: str, kind: str, title: str) -> Iterator[Section]:
    draw = _DRAWN.get(kind)
    blocks = list(draw(view, file) if draw else _table(view, file, kind))
    tables = (block for block in blocks if isinstance(block, Table))
    if any(EMPTY in cell[:2] for table in tables for row in table.rows for cell in row):
        note = (
            f"A dash is a cell that {file} leaves empty, and does not mean zero. It was withheld "
            f"from everyone, to protect groups of fewer than {view.job.data_section.min_group:,} "
            "rows, or it has no value, like the mean of a column of text."
        )
        blocks.append(Text(note, "note"))
    yield Section("Counts of " * (kind == "crosstab") + short(title), blocks)


def _table(view: View, file: str, kind: str) -> Iterator[Block]:
    """A file as it is. Where its last column is the point of it, that is drawn too."""
    head, *lines = view.lines(file)
    owned = kind not in ("group_by", "crosstab") and head[:2] == ["owner", "column"]
    texts = 1 + owned
    which = "the first {}"
    if kind == "information_value":
        which = "the {} highest"
        lines.sort(key=lambda line: -(value(line[-1]) or 0))
    width = texts + MOST_COLUMNS

    def title(at: int, name: str) -> Cell:
        if kind == "crosstab" or (not owned and at == 0):
            name = text(name)
        elif kind == "group_by" and name.startswith("mean_"):
            name = f"Mean of {short(name.removeprefix('mean_'))}"
        else:
            name = _HEADS.get(name) or wording.sentence(text(name))
        return Cell(name, style="number" * (at >= texts))

    def cells(line: Sequence[str]) -> list[Cell]:
        name = Cell(text(line[owned]), view.owner(line[0]) if owned else "", "inline")
        return [name, *(Cell(number(value(x), 4), style="number") for x in line[texts:width])]

    titles = [title(at, name) for at, name in enumerate(head[:width])][owned:]
    body = [cells(line) for line in lines[:MOST_ROWS]]
    if kind == "information_value" or (kind, len(head)) == ("group_by", 3):
        drawn = charts.bars([value(line[-1]) for line in lines[:MOST_ROWS]])
        titles, body = [*titles, Cell()], [[*x, bar] for x, bar in zip(body, drawn, strict=True)]
    if kind in _MEANINGS:
        yield Text(_MEANINGS[kind])
    yield Table(titles, body, "dense" if len(titles) > 6 else "narrow" * (kind == "crosstab"))
    yield from left_out(MOST_ROWS, len(lines), which, "rows", file)
    yield from left_out(MOST_COLUMNS, len(head) - texts, "the first {}", "columns of numbers", file)


def _evidence(view: View, file: str) -> Iterator[Block]:
    """Whole columns, with the most informative first."""
    columns: dict[tuple[str, str], list[Row]] = {}
    for row in view.rows(file):
        columns.setdefault((row["owner"], row["column"]), []).append(row)
    values = view.rows(_files(view, "information_value")[_files(view, _EVIDENCE).index(file)])
    values.sort(key=lambda row: -(value(row["information_value"]) or 0))
    ranked = [columns[key] for x in values if (key := (x["owner"], x["column"])) in columns]
    count = max(1, sum(n <= MOST_ROWS for n in itertools.accumulate(map(len, ranked))))
    rows = [(at, row) for bins in ranked[:count] for at, row in enumerate(bins[:MOST_ROWS])]
    weights = [value(row[_EVIDENCE]) for _, row in rows]
    body = [
        [
            Cell() if at else Cell(text(row["column"]), view.owner(row["owner"]), "inline"),
            Cell(_bin(row["bin"])),
            *(Cell(number(value(row[key])), style="number") for key in ("count", "events")),
            Cell(wording.fixed(weight, 2), style="number"),
            bar._replace(style="chart narrow"),
        ]
        for (at, row), weight, bar in zip(rows, weights, charts.bars(weights), strict=True)
    ]
    yield Text(
        "Below 0, events are more common in a group than among all rows, and above 0 they are "
        "rarer. Groups that are too small to show are pooled as “(suppressed)”."
    )
    figures = (Cell(x, style="number") for x in ("Rows", "Events", "Weight"))
    yield Table([Cell("Column"), Cell("Values"), *figures, Cell()], body)
    yield from left_out(count, len(ranked), "the {} most informative", "columns", file)
    if ranked:
        yield from left_out(MOST_ROWS, len(ranked[0]), "the first {}", "groups of one column", file)


def _bin(cell: str) -> str:
    """An interval in words, or else a category."""
    if not (found := _INTERVAL.fullmatch(cell)):
        return text(cell)
    low, high = (wording.plain(float(end), 12) for end in found.groups())
    words = [f"over {low}"] * (found[1] != "-inf") + [f"up to {high}"] * (found[2] != "inf")
    return ", ".join(words) or "any"


def _files(view: View, kind: str) -> list[str]:
    """The tables of one kind, which are in the order of the job's statistics."""
    return [table["file"] for table in view.report["tables"] if table["kind"] == kind]


def _correlation(view: View, file: str) -> Iterator[Block]:
    _, *lines = view.lines(file)
    names = [text(line[0]) for line in lines]

    def shaded(cell: str) -> Cell:
        if (found := value(cell)) is None:
            return Cell(EMPTY, style="shade")
        shade = f"{'up' if found > 0 else 'down'}{min(int(abs(found) * 5 + 0.5), 5)}"
        return Cell(wording.fixed(found, 2), style=f"shade {shade}")

    yield Text(
        "At 1 two columns rise together along a straight line, at −1 one falls as the other rises, "
        "and at 0 they have no such relation."
    )
    shown = lines[:MOST_CORRELATED]
    wide = len(shown) > 6  # so the columns go by their numbers
    labels = [f"{at}. {name}" if wide else name for at, name in enumerate(names[: len(shown)], 1)]
    head = [Cell(str(at) if wide else name, style="shade") for at, name in enumerate(labels, 1)]
    body = [
        [Cell(label), *map(shaded, line[1 : len(shown) + 1])]
        for label, line in zip(labels, shown, strict=True)
    ]
    yield Table([Cell(), *head], body, "matrix" if wide else "matrix named")
    yield from left_out(len(shown), len(lines), "the first {}", "columns", file)
    if len(lines) > len(shown):
        pairs = (
            (abs(float(cell)), a, b)
            for b, line in enumerate(lines)
            for a, cell in enumerate(line[1 : b + 1])
            if cell
        )
        body = [
            [Cell(names[a]), Cell(names[b]), shaded(lines[b][a + 1])]
            for _, a, b in heapq.nlargest(MOST_PAIRS, pairs)
        ]
        yield Table(
            [Cell("The strongest of all pairs"), Cell(), Cell("Correlation", style="shade")], body
        )


def _survival(view: View, file: str) -> Iterator[Block]:
    groups: dict[str, list[Row]] = {}
    for row in view.rows(file):
        groups.setdefault(row["group"], []).append(row)
    shown = dict(itertools.islice(groups.items(), MOST_CURVES))
    names = [text(name) or "all rows" for name in shown]
    series = [_curve(name, rows) for name, rows in zip(names, shown.values(), strict=True)]
    caption = (
        "Kaplan–Meier estimates of the share that has not had the event yet. The shading is the "
        "95% confidence interval. A curve is known at its dots, and straight lines join them."
    )
    asked = [x.kaplan_meier for x in view.job.statistics or () if x.kaplan_meier]
    axis = short(asked[_files(view, "kaplan_meier").index(file)].time)
    yield charts.over_time(caption, axis, "Still without the event", series)
    by_time = [{value(x["time"]): x for x in rows if x["survival"]} for rows in shown.values()]
    known = Counter(time for each in by_time for time in each if time is not None)
    chosen = times = sorted(known)
    if len(times) > MOST_TIMES:  # of each stretch, the last time that the most groups have
        ends = [n * len(times) // MOST_TIMES for n in range(MOST_TIMES + 1)]
        chosen = [max(times[a:b][::-1], key=known.__getitem__) for a, b in itertools.pairwise(ends)]

    def cell(row: Row | None) -> Cell:
        if row is None or (share := value(row["survival"])) is None:
            return Cell(EMPTY, style="number")
        return Cell(wording.percent(share), number(value(row["at_risk"])), "number")

    head = [Cell(wording.plain(time), style="number") for time in chosen]
    body = [
        [Cell(name), *(cell(each.get(time)) for time in chosen)]
        for name, each in zip(names, by_time, strict=True)
    ]
    yield Table([Cell("Without the event at time", "rows at risk"), *head], body)
    yield from left_out(len(chosen), len(times), "{} in its table", "times", file)
    yield from left_out(MOST_CURVES, len(groups), "the first {}", "groups", file)


def _curve(name: str, rows: Sequence[Row]) -> charts.Series:
    def known(*keys: str) -> list[list[float]]:
        found = ([x for key in keys if (x := value(row[key])) is not None] for row in rows)
        return _spread([x for x in found if len(x) == len(keys)], MOST_DOTS)

    points, ends = known("time", "survival"), known("time", "ci_low", "ci_high")
    if not points:
        return charts.Series(f"{name} (withheld)", ())
    band = [(0, 1), *((x, high) for x, _, high in ends), *((x, low) for x, low, _ in ends[::-1])]
    dots = [(x, y) for x, y in points]
    return charts.Series(name, [(0, 1), *dots], band, dots)


def _spread(items: list[T], most: int) -> list[T]:
    """At most so many of the items, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[round(n * (len(items) - 1) / (most - 1))] for n in range(most)]


def _log_rank(view: View, file: str) -> Iterator[Block]:
    (row,) = view.rows(file)
    statistic, freedom, chance = (
        value(row[key]) for key in ("statistic", "degrees_of_freedom", "p_value")
    )
    if chance is not None:
        verdict = "differ significantly" if chance < 0.05 else "do not differ significantly"
        yield Text(f"The groups' curves {verdict} at the 5% level.")
    head = [Cell(x) for x in ("Chi-squared", "Degrees of freedom", "p-value")]
    yield Table(
        head,
        [[Cell(number(statistic)), Cell(number(freedom)), Cell(wording.p_value(chance))]],
        "narrow",
    )


_DRAWN: dict[str, Callable[[View, str], Iterator[Block]]] = {
    "correlation": _correlation,
    _EVIDENCE: _evidence,
    "kaplan_meier": _survival,
    "log_rank": _log_rank,
}
