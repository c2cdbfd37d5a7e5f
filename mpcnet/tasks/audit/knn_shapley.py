"""`kind: knn_shapley`: what each training row, and each owner's rows, add to predictions.

This is KNN-Shapley (Jia et al., 2019). A set of rows is worth the part of its K nearest that have
the predicted class. With the N rows in order of distance, m = 1 for those that have it, and m = 0
after the last, row i's Shapley value is the sum over j ≥ i of (m[j] - m[j + 1]) / max(K, j). That
is linear in m, so only the sort costs.

A row goes by its number in its owner's table. No id is sent to anyone.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.config.yaml_file import Fault
from mpcnet.data.dataset import Dataset
from mpcnet.data.own_data import Rows
from mpcnet.ml.scaling import Floats
from mpcnet.models import predictions_file
from mpcnet.models.clear_model import open_scaled
from mpcnet.models.registry import kind_named
from mpcnet.online import Tensor
from mpcnet.online.fixed import CAPACITY, Fixed
from mpcnet.online.functions import networks, squares
from mpcnet.online.protocols.base import Bits
from mpcnet.online.tensor import INT
from mpcnet.tasks.audit.case import Answer, Answering, Case
from mpcnet.tasks.audit.chart import MOST_BARS, Bars
from mpcnet.tasks.audit.evidence import Evidence

SCALE = 52  # of the values, which lie near 1 / N and differ by 1 / N²
SORTED_AT_ONCE = 1 << 20  # pairs of a training row and a prediction, unless one has more
MEASURED_AT_ONCE = 1 << 16  # such pairs


class _Block(NamedTuple):
    """An owner's training rows, or with no owner, those that all have in common."""

    owner: int | None
    places: Rows  # among its rows in use
    values: Fixed


def check(job: Job, evidence: Evidence) -> None:
    assert evidence.training is not None
    data = evidence.training.job.data_section
    evidence.require_classes("knn_shapley")
    if data.split == "columns" and job.audit_section.detail != "rows":
        raise Fault(
            ("audit", "detail"),
            "the model was trained with `split: columns`, where each row is all owners', so there "
            "is no sum for each; set `detail: rows`, which tells of the rows' labels",
        )
    blind = set(job.reveal.audit) - set(data.owners)
    if blind and data.split == "columns" and data.id:
        problem = f"party {min(blind)} has no ids to tell the training rows by; remove it here"
        raise Fault(("reveal", "audit"), problem)
    if job.audit_section.detail == "own_rows" and blind == set(job.reveal.audit):
        raise Fault(("audit", "detail"), "no party in reveal.audit has training rows; remove this")


def _values(case: Case, data: Dataset) -> Fixed:
    """Each training row's value, as a mean over the predictions."""
    assert case.classes is not None
    represent = kind_named(case.header.model.kind).representation(case.model.module)
    most = case.model.architecture.rows_at_once
    features, labels = data.features.part(data.training), data.labels.part(data.training)
    count, among = len(features), len(case.examples)
    width = min(max(SORTED_AT_ONCE // count, 1), most, among)
    height = min(max(MEASURED_AT_ONCE // width, 1), most)
    passes, blocks = range(0, among, width), range(0, count, height)
    tick = case.counter(len(passes) * (len(blocks) + steps(count)))

    def measure(rows: slice, queries: Tensor, classes: Tensor) -> Fixed:
        return sort_keys(represent(features[rows]), labels[rows], queries, classes)

    def keys(some: slice, classes: Tensor) -> Iterator[Fixed]:
        queries, loop = represent(case.examples[some]), case.party.engine.loop()
        for rows in (slice(at, at + height) for at in blocks):
            step = partial(measure, rows, queries, classes[some])
            yield loop.turn(partial(features.pattern, rows), step)
            tick()

    lines = (keys(slice(at, at + width), case.classes) for at in passes)
    parts = (row_values(line, case.audit.neighbours, among, tick) for line in lines)
    return reduce(Fixed.__add__, parts)


def _blocks(data: Dataset, values: Fixed) -> list[_Block]:
    if (starts := data.features.starts) is None:
        return [_Block(None, data.training, values)]
    whose = np.searchsorted(starts, data.training, "right") - 1
    return [
        _Block(owner, data.training[whose == at] - starts[at], values[whose == at])
        for at, owner in enumerate(data.features.sources)
    ]


def answer(case: Case) -> Answering | None:
    assert case.training is not None
    blocks, detail = _blocks(case.training, _values(case, case.training)), case.audit.detail
    sums, opened = None, []
    if blocks[0].owner is not None:
        first, *rest = (total(block.values) for block in blocks)
        sums = open_scaled(first.stack(*rest), None, case.to, "audit: each owner's value")
    for block in blocks if detail != "owners" else ():
        if to := [x for x in case.to if detail == "rows" or x == block.owner]:
            whose = "" if block.owner is None else f" of party {block.owner}"
            what = f"audit: the value of each training row{whose}"
            if (values := open_scaled(block.values, None, to, what)) is not None:
                opened.append((block, values))
    return partial(_presented, case, blocks, sums, opened) if case.party.id in case.to else None


def _presented(
    case: Case, blocks: list[_Block], sums: Floats | None, opened: list[tuple[_Block, Floats]]
) -> Answer:
    count = len(case.examples)
    target = "the prediction" if count == 1 else f"{count:,} predictions"
    parts = [_of_owners(case, blocks, sums, target)] if sums is not None else []
    parts += [_of_rows(case, opened, target)] if opened else []
    panels, lines = [x.panels[0] for x in parts], [line for x in parts for line in x.summary]
    return Answer(parts[-1].table, panels, lines)


def _of_owners(case: Case, blocks: list[_Block], sums: Floats, target: str) -> Answer:
    members = case.party.engine.channel.members
    names = [str(members[block.owner or 0]) for block in blocks]
    table = [
        ["owner", *(str(block.owner) for block in blocks)],
        ["rows", *(str(len(block.places)) for block in blocks)],
        predictions_file.numbers("value", sums),
    ]
    title = f"Whose training rows drove {target}"
    lines = [f"  {value:+10.4g}  {name}" for value, name in zip(sums, names, strict=True)]
    bars = Bars(title, "the sum of the rows' values", names, sums.tolist())
    return Answer(table, [bars], [f"{title} (the sum of their values):", *lines])


def _of_rows(case: Case, opened: list[tuple[_Block, Floats]], target: str) -> Answer:
    own, rows = case.own_training, list[tuple[str, int, str, float]]()
    for block, values in opened:
        numbers, ids = block.places, [""] * len(values)
        if own is not None and block.owner in (None, case.party.id):
            numbers = own.order[block.places]
            ids = [own.ids[0][place] for place in block.places] if own.ids else ids
        owner = ["" if block.owner is None else str(block.owner)] * len(values)
        rows += sorted(zip(owner, (numbers + 1).tolist(), ids, values.tolist(), strict=True))
    owners, numbered, known, worth = zip(*rows, strict=True)
    table = [
        ["owner", *owners],
        ["row", *map(str, numbered)],
        *([predictions_file.texts("id", known)] if any(known) else []),
        predictions_file.numbers("value", np.array(worth)),
    ]
    order, half = np.argsort(np.negative(worth), kind="stable").tolist(), MOST_BARS // 2
    shown = order if len(order) <= MOST_BARS else order[:half] + order[-half:]
    names = [
        (known[at] or f"row {numbered[at]}") + f" (party {owners[at]})" * bool(owners[at])
        for at in shown
    ]
    title = f"Which training rows drove {target}"
    some = f" (the {half} highest and lowest of {len(order):,})" * (len(shown) < len(order))
    lines = [f"  {worth[at]:+10.4g}  {name}" for at, name in zip(shown, names, strict=True)]
    lines = lines if len(lines) <= 6 else [*lines[:3], "         ...", *lines[-3:]]
    bars = Bars(title + some, "value", names, [worth[at] for at in shown])
    return Answer(table, [bars], [f"{title} (from the highest value to the lowest):", *lines])


def sort_keys(points: Tensor, labels: Tensor, queries: Tensor, classes: Tensor) -> Fixed:
    """For each point and query, four times their distance, plus 1 if the classes are the same.

    A distance is right to 2⁻¹⁸ of its size and a unit of the precision, however large it is.
    """
    terms = squares.distances(points.fixed, queries.fixed)
    distance = squares.root(terms, points.engine.precision).within(CAPACITY >> 3)
    same: Tensor = labels[:, None] == classes
    return distance.shifted(distance.scale).times(4) + same.fixed


def steps(count: int) -> int:
    """How often `row_values` calls `tick` for so many rows."""
    depth = max(count - 1, 0).bit_length()
    return depth * (depth + 1)


def row_values(
    blocks: Iterable[Fixed], neighbours: int, among: int, tick: Callable[[], None]
) -> Fixed:
    """Each row's value, summed over the queries and divided by `among`, from blocks of keys.

    The order of rows at the same distance owes nothing to their labels.
    """
    first, *rest = blocks
    line = first.linear(lambda *parts: np.concatenate(parts), *rest)
    count, swaps = line.shape[0], list[Bits]()
    for layer in networks.batcher(count):
        gap = line[layer[1]].gap(line[layer[0]])
        swaps.append(gap.below((-1,)))  # equal distances leave a gap of -1 to 1
        line = _swapped(line, layer, gap.select(swaps[-1]))
        tick()
    same: Tensor = Tensor(line, INT) % 2
    divisors = among * np.maximum(np.arange(1, count + 1), neighbours)
    weights = (((1 << SCALE) + divisors // 2) // divisors).view(np.uint64)[:, None]

    def recursion(part: np.ndarray) -> np.ndarray:
        drops = -np.diff(part, axis=0, append=np.uint64(0))
        return np.cumsum((drops * weights)[::-1], 0)[::-1]

    # The weights fall, so no value is further from 0 than the first.
    line = same.fixed.rearrange(recursion)
    line = Fixed(line.engine, line.share, SCALE, int(weights[0, 0]))
    for layer in networks.batcher(count, backward=True):
        gap = line[layer[1]].gap(line[layer[0]])
        line = _swapped(line, layer, gap.select(swaps.pop()))
        tick()
    return line.sum((1,))


def total(some: Fixed) -> Fixed:
    """The sum of some rows' values. That of all the weights, and so this, is below 1 + ln N."""
    added = some.rearrange(np.sum)
    return Fixed(added.engine, added.share, SCALE, 64 << SCALE)


def _swapped(line: Fixed, layer: networks.Layer, step: Fixed) -> Fixed:
    return line[None].linear(partial(networks.moved, layer), step[None])[0].assume(line.bound)
