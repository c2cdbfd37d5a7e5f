"""Predictions, an audit's answer and a program's results, in totals that name no row."""

import io
import itertools
import math
import statistics
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from mpcnet.runtime.report import charts
from mpcnet.runtime.report.blocks import Block, Cell, Section, Table, Text, Tiles
from mpcnet.runtime.report.view import View, text, value
from mpcnet.runtime.report.wording import counted, left_out, number, short

MOST_BARS, MOST_ARRAYS = 20, 50
MOST_CELLS = 500_000  # that are read of the predictions
LEAST_GROUP = 10  # of predictions, even if the job allows smaller ones


def predictions(view: View) -> Iterator[Section]:
    if (file := "predictions.csv") not in view.files:
        return
    lead = f"The predictions are in {file}. This page shows none of them, so that it names nobody."
    blocks: list[Block] = [Text(lead, "lead")]
    head = next(lines := view.lines(file))
    if "prediction" in head:
        at = len(head) - 1 - head[::-1].index("prediction")  # an id's column comes before it
        cells = [line[at] for line in itertools.islice(lines, MOST_CELLS // len(head))]
        classes = any(name.startswith("p_") for name in head[at:])
        totals = list(_totals(view, [cell for cell in cells if cell], classes))
        if totals and any(lines):
            totals.append(Text(f"These figures are of the first {len(cells):,} rows.", "note"))
        blocks += totals
    yield Section("Predictions", blocks)


def _totals(view: View, cells: list[str], classes: bool) -> Iterator[Block]:
    least = max(view.job.data_section.min_group, LEAST_GROUP)
    if classes:
        counts = {x: n for x, n in Counter(cells).most_common(MOST_BARS) if n >= least}
        if counts:
            yield _bars("Predicted class", "Rows", {(text(x), x): n for x, n in counts.items()})
        if counts and (rest := len(cells) - sum(counts.values())):
            yield Text(f"Rarer classes, which are left out, have {counted(rest, 'row')}.", "note")
    elif len(cells) >= 4 * least:
        try:
            quartiles = statistics.quantiles(map(float, cells))
        except ValueError:  # they are texts
            return
        titles = "Lower quartile", "Median", "Upper quartile"
        meanings = (f"{x} of the predictions lie below it." for x in ("25%", "50%", "75%"))
        yield Tiles(list(zip(map(number, quartiles), titles, meanings, strict=True)))


def _bars(
    what: str, measure: str, values: Mapping[tuple[str, str], float], owners: View | None = None
) -> Table:
    """The keys are a name and what tells equal names apart, which is shown if it is an owner."""
    body = [
        [
            Cell(name, owners.owner(more) if owners else "", "inline"),
            Cell(number(x), style="number"),
            bar,
        ]
        for ((name, more), x), bar in zip(
            values.items(), charts.bars([*values.values()]), strict=True
        )
    ]
    return Table([Cell(what), Cell(measure, style="number"), Cell()], body)


def audit(view: View) -> Iterator[Section]:
    if (file := "audit.csv") not in view.files:
        return
    kind, rows, count = view.report["audit"]["kind"], view.rows(file), view.report["rows"]
    these, blocks = counted(count, "audited prediction"), list[Block]()
    sums: dict[tuple[str, str], float] = {}
    if kind == "kernel_shap":
        title = "What drove the predictions"
        for row in rows:
            key, part = (text(row["feature"]), row["owner"]), value(row["contribution"]) or 0
            sums[key] = sums.get(key, 0) + (part if count == 1 else abs(part) / count)
        largest = dict(sorted(sums.items(), key=lambda item: -abs(item[1]))[:MOST_BARS])
        measure = "Contribution" if count == 1 else "Mean size of the contribution"
        meaning = (
            f"How far each column moved the {these}, by its Shapley value. For a classifier, that "
            "is a change in the probability of the predicted class."
        )
        blocks += [Text(meaning), _bars("Column", measure, largest, view)]
        blocks += left_out(MOST_BARS, len(sums), "the {} largest", "columns", file)
    elif kind == "knn_shapley":
        title = "Whose training rows drove the predictions"
        for row in rows:
            key = view.owner(row["owner"]) or "all owners", ""
            sums[key] = sums.get(key, 0) + (value(row["value"]) or 0)
        meaning = f"How much each owner's training rows support the {these}, by Shapley values."
        blocks += [Text(meaning), _bars("Owner", "Sum of the rows' values", sums)]
    else:
        title = "How robust the predictions are"
        radii = [x for row in rows if (x := value(row["radius"])) is not None]
        meaning = "Small changes to their input are shown not to change the smoothed prediction."
        tiles = [(f"{len(radii):,} of {len(rows):,}", "Certified", meaning)]
        if radii:
            meaning = "The size of change up to which half of the certified ones are safe."
            tiles.append((number(statistics.median(radii)), "Median radius", meaning))
        blocks.append(Tiles(tiles))
    yield Section(title, [*blocks, Text(f"This page names no row. See {file} for more.", "note")])


def returned(view: View) -> Iterator[Section]:
    if (file := "result.npz") not in view.files:
        return
    with zipfile.ZipFile(io.BytesIO(view.files[file])) as archive:
        names = archive.namelist()
        body = [
            [Cell(short(name.removesuffix(".npy"))), Cell(_array(archive, name))]
            for name in names[:MOST_ARRAYS]
        ]
    note = f"An array may have a value for each person, so its values are only in {file}."
    blocks: list[Block] = [Table([Cell("Name"), Cell("Value")], body), Text(note, "note")]
    blocks += left_out(MOST_ARRAYS, len(names), "the first {}", "results", file)
    yield Section("What the program returned", blocks)


def _array(archive: zipfile.ZipFile, name: str) -> str:
    """A single number, or else the array's shape, for which only its header is read."""
    with archive.open(name) as entry:
        first = np.lib.format.read_magic(entry) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(entry)
        if shape or dtype.kind not in "biuf":
            sizes = f", as {' × '.join(f'{n:,}' for n in shape)}" * (len(shape) > 1)
            return f"an array of {counted(math.prod(shape), 'value')}{sizes}"
        found = np.frombuffer(entry.read(), dtype)[0]
    if dtype.kind == "b":
        return "yes" if found else "no"
    return number(float(found), 6) if dtype.kind == "f" else f"{found:,}"
