"""A regression's coefficients: with their intervals, or else the weights of a revealed model.

Raw units differ by orders of magnitude, so each number's effect is given for a step of a power of
ten, which the page states. The coefficient for one unit stands beside it.
"""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import safetensors.numpy

from mpcnet.runtime.report import wording
from mpcnet.runtime.report.blocks import Block, Cell, Section, Table, Text
from mpcnet.runtime.report.charts import Forest
from mpcnet.runtime.report.view import Row, View, feature, text, value
from mpcnet.runtime.report.wording import counted, left_out, number, plain, short

MOST_TERMS, MOST_CLASSES = 40, 4

_FILE, _MODEL = "coefficients.csv", "model.safetensors"
_UNIDENTIFIED = (
    "“Not identified” means that the data cannot give this effect, as when a column is constant or "
    "follows from other columns."
)


class _Term(NamedTuple):
    row: Row
    estimate: float
    error: float
    low: float
    high: float

    @property
    def clarity(self) -> float:
        return abs(self.estimate) / self.error if self.error else 0


class _Scale:
    """How one model's effects are worded: as ratios, or as changes of the label."""

    def __init__(self, view: View) -> None:
        self.measure = view.job.model.spec.ratio
        self.title = f"{self.measure} ratio" if self.measure else f"change in {view.label}"
        self.of = f"“{view.event if self.measure == 'odds' else view.label}”"
        self.show = wording.ratio if self.measure else number

    def meaning(self) -> str:
        rest = "when the other columns stay the same."
        if not self.measure:
            return f"Each row gives the change in {self.of} that goes with the stated step, {rest}"
        hazard = " The hazard is the risk of the event at any moment, for those still without it."
        return (
            f"Each {self.title} says by how much the stated step multiplies the {self.measure} of "
            f"{self.of}, {rest} Above 1 means higher, and below 1 lower."
        ) + hazard * (self.measure == "hazard")


def estimates(view: View) -> Iterator[Section]:
    if _FILE not in view.files:
        return
    blocks = _with_intervals(view, view.rows(_FILE), _Scale(view))
    note = (
        "A line is a 95% confidence interval, and an arrow means that it goes on. A filled dot "
        "marks a significant estimate, whose interval leaves out “no effect”. Chance alone makes "
        "one in twenty significant, and an association need not be a cause. The coefficient is "
        "for one unit of its column."
    )
    yield Section(f"What goes with “{view.label}”", [*blocks, Text(note, "note")])


def _with_intervals(view: View, rows: Sequence[Row], scale: _Scale) -> Iterator[Block]:
    constant = None
    if not view.job.model.spec.timed:  # a feature may be called so too, but is not the last
        named = [
            x for x in rows if (x["owner"], x["column"], x["category"]) == ("", "intercept", "")
        ]
        constant = named[-1] if named else None
    rows = [row for row in rows if row is not constant]
    terms = {at: term for at, row in enumerate(rows) if (term := _term(row))}
    references = {_column(x): at for at, x in enumerate(rows) if x.get("note") == "reference"}
    others = [at for at, row in enumerate(rows) if row.get("note") != "reference"]
    chosen = sorted(others, key=lambda at: -terms[at].clarity if at in terms else 1)[:MOST_TERMS]
    shown = {*chosen, *(references.get(_column(rows[at]), at) for at in chosen)}
    steps = _steps(view, {at: terms[at] for at in chosen if at in terms}, bool(scale.measure))
    ends = {at: (terms[at].low * step, terms[at].high * step) for at, step in steps.items()}
    forest = Forest(list(ends.values()), bool(scale.measure))

    def step_of(at: int) -> str:
        if not rows[at]["category"]:
            return f"per {plain(steps[at])} more"
        reference = references.get(_column(rows[at]))
        return "" if reference is None else f"against {text(rows[reference]['category'])}"

    def effect(at: int) -> tuple[str, str]:
        return scale.show(terms[at].estimate * steps[at]), " to ".join(map(scale.show, ends[at]))

    def line(at: int) -> list[Cell]:
        row, whose = rows[at], view.owner(rows[at]["owner"])
        if at not in terms:
            is_reference = row.get("note") == "reference"
            note = Cell("reference" if is_reference else "not identified", style="number faint")
            return [Cell(feature(row), whose), note, forest.cell(), Cell(), Cell()]
        term = terms[at]
        return [
            Cell(feature(row), " · ".join(filter(None, (step_of(at), whose)))),
            Cell(*effect(at), "number strong"),
            forest.cell(term.estimate * steps[at], ends[at]),
            Cell(wording.p_value(value(row["p_value"])), style="number"),
            Cell(number(term.estimate), number(term.error), "number"),
        ]

    clear = sum(term.low * term.high > 0 for term in terms.values())
    lead = f"{clear:,} of {counted(len(terms), 'estimate')} {'is' if clear == 1 else 'are'}"
    lead += " significant at the 5% level."
    if clear:
        size, interval = effect(best := chosen[0])
        lead += (
            f" The clearest is that of {feature(rows[best])}: the {scale.title} is {size} "
            f"{step_of(best)} (95% interval {interval})."
        )
    yield Text(lead, "lead")
    yield Text(scale.meaning())
    head = [
        Cell("Column"),
        Cell(wording.sentence(scale.title), "95% interval", "number"),
        Cell(style="chart", ticks=forest.ticks),
        Cell("p-value", style="number"),
        Cell("Coefficient", "standard error", "number"),
    ]
    yield Table(head, [line(at) for at in sorted(shown)], "forest")
    yield from left_out(len(chosen), len(others), "the {} clearest", "coefficients", _FILE)
    if constant and (term := _term(constant)):
        interval = f"95% interval {number(term.low)} to {number(term.high)}"
        yield Text(f"The intercept is {number(term.estimate)} ({interval}).", "note")
    if unknown := len(others) - len(terms):
        yield Text(f"{_UNIDENTIFIED} That is so for {counted(unknown, 'coefficient')}.", "note")


def _column(row: Row) -> tuple[str, str]:
    return row["owner"], row["column"]


def _term(row: Row) -> _Term | None:
    found = [value(row[key]) for key in ("estimate", "std_error", "ci_low", "ci_high")]
    known = [x for x in found if x is not None]
    return _Term(row, *known) if len(known) == len(found) else None


def _steps(view: View, terms: dict[int, _Term], ratios: bool) -> dict[int, float]:
    """For each term, a power of ten near its column's spread, which nobody has been told.

    A standard error is about inversely proportional to that spread and to the root of the rows.
    The step is 1 wherever that will do, so that a column of zeros and ones keeps its unit.
    """
    root = math.sqrt(view.report.get("rows") or 1000)
    sizes = {at: max(x.error * root, abs(x.estimate) * ratios) for at, x in terms.items()}
    unit = 2.0  # on the scale of a ratio's logarithm
    if not ratios and sizes:
        categories = [size / 2 for at, size in sizes.items() if terms[at].row["category"]]
        rmse = view.report.get("metrics", {}).get("rmse")
        unit = rmse or statistics.median_high(categories or sizes.values())

    def step(at: int) -> float:
        spread = unit / sizes[at] if unit and sizes[at] else 1
        if terms[at].row["category"] or 0.03 < spread < 4:
            return 1
        return float(10.0 ** round(math.log10(spread)))

    return {at: step(at) for at in terms}


def _step(weight: float) -> float:
    """A power of ten that makes the ratio readable, for a weight with no standard error."""
    if not weight or 0.005 < abs(weight) < 3:
        return 1
    return float(10.0 ** -(math.ceil(math.log10(abs(weight))) + (abs(weight) < 1)))


def weights(view: View) -> Iterator[Section]:
    """The coefficients of a revealed regression, at a party that has no better ones."""
    files = view.files
    if not view.job.model.spec.convex or _FILE in files or {_MODEL, "features.json"} - {*files}:
        return
    tensors, features = safetensors.numpy.load(files[_MODEL]), json.loads(files["features.json"])
    matrix, scale = tensors["weight"], _Scale(view)
    rows = [{k: "" if x is None else str(x) for k, x in f.items()} for f in features[:MOST_TERMS]]

    def name(row: Row) -> Cell:
        category = f" = {short(row['category'])}" if row["category"] else ""
        return Cell(short(row["column"]) + category, view.owner(row["owner"]), "inline")

    blocks: list[Block]
    if len(matrix) > 1:
        part = matrix[:MOST_CLASSES, :MOST_TERMS].T.tolist()
        head = [Cell("Column"), *(Cell(short(x), style="number") for x in view.classes)]
        body = [
            [name(row), *(Cell(number(x), style="number") for x in line)]
            for row, line in zip(rows, part, strict=True)
        ]
        meaning = "Each unit of a column adds this much to a class's score. The highest score wins."
        blocks = [Text(meaning), Table(head[: MOST_CLASSES + 1], body)]
        blocks += left_out(MOST_CLASSES, len(matrix), "the first {}", "classes", _MODEL)
    else:
        body, firsts = [], dict[tuple[str, str], tuple[str, float]]()
        for row, weight in zip(rows, matrix[0, :MOST_TERMS].tolist(), strict=True):
            if row["category"]:  # each has a weight, so only their differences have a meaning
                first, base = firsts.setdefault(_column(row), (row["category"], weight))
                step = "reference" if first == row["category"] else f"against {short(first)}"
                effect = weight - base
            else:
                times = _step(weight) if scale.measure else 1
                step, effect = f"per {plain(times)} more", weight * times
            way = "higher" if effect > 0 else "lower" if effect < 0 else ""
            shown = "" if step == "reference" else scale.show(effect)
            figures = Cell(shown, style="number strong"), Cell(way, style=way)
            body.append([name(row), Cell(step), *figures, Cell(number(weight), style="number")])
        title = Cell(wording.sentence(scale.title), style="number")
        head = [Cell("Column"), Cell("Step"), title, Cell(), Cell("Coefficient", style="number")]
        blocks = [Text(scale.meaning()), Table(head, body)]
        if not view.job.model.spec.timed:  # a Cox model has no intercept
            blocks.append(Text(f"The intercept is {number(float(tensors['bias'][0]))}.", "note"))
    blocks += left_out(MOST_TERMS, len(features), "the first {}", "coefficients", _MODEL)
    note = (
        "The coefficients are for one unit of each column, so their sizes do not say which column "
        "matters most. They come without intervals, so any of them may be due to chance. A job "
        "gives intervals to the parties under reveal.inference."
    )
    yield Section("The model's coefficients", [*blocks, Text(note, "note")])
