"""`kind: kernel_shap`: what each column, or each patch of an array, adds to a prediction.

This is KernelSHAP (Lundberg and Lee, 2017). A coalition's worth is the model's mean output on the
background rows, with the coalition's features taken from the example. Which coalitions are tried is
public, and their worths are not.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np
import numpy.typing as npt

from mpcnet.config.audit_section import MAX_PLAYERS
from mpcnet.config.job_file import Job
from mpcnet.config.yaml_file import Fault
from mpcnet.data import alignment
from mpcnet.data.names import send_names
from mpcnet.data.own_data import Form, Rows
from mpcnet.errors import PeerError
from mpcnet.kernels.bilinear import MATMUL
from mpcnet.ml import nn, scaling
from mpcnet.ml.scaling import Floats
from mpcnet.ml.training import shuffled
from mpcnet.models import clear_model, predictions_file
from mpcnet.models.description import Description
from mpcnet.models.saved_model import Header
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.loops import Loop
from mpcnet.tasks.audit import chart, classes, coalitions, selection
from mpcnet.tasks.audit.case import Answer, Answering, Case
from mpcnet.tasks.audit.chart import MOST_BARS, Bars
from mpcnet.tasks.audit.coalitions import Design, Members
from mpcnet.tasks.audit.evidence import Evidence

Score = Callable[[Tensor], Tensor]  # a number for each example
Tick = Callable[[], None]
Shape = tuple[int, ...]
Player = tuple[int | None, str]  # its owner, if it has one, and its name

_FINER = 8  # further bits of the weighted sums
_COALITIONS_AT_ONCE = 2048


def check(job: Job, evidence: Evidence) -> None:
    """An imported model's examples are checked in `answer`, once they are prepared."""
    header = evidence.saved.header
    if header.features == "keys" and job.audit_section.background == "mean":
        problem = f"a model of kind {header.model.kind} has no mean row; give a number of rows"
        raise Fault(("audit", "background"), problem)
    if isinstance(header.model, Description):
        _check_patches(job, header.model.form, _shape(header))


def _check_patches(job: Job, form: Form, shape: Shape) -> None:
    if form != "table":
        _check_count(job, math.prod(_grid(shape, job.audit_section.patch)), "patches")
    elif job.audit_section.patch != 1:
        raise Fault(("audit", "patch"), "is for images, and the model takes a table; remove it")


def _check_count(job: Job, count: int, what: str) -> None:
    if count > MAX_PLAYERS:
        problem = f"{count:,} {what} are over the limit of {MAX_PLAYERS} for kernel_shap"
        if what == "patches":
            raise Fault(("audit", "patch"), f"{problem}; give a patch a longer side, such as 4")
        raise Fault(("audit", "kind"), f"{problem}; choose another kind")
    if job.audit_section.budget < (least := coalitions.least_budget(count)):
        raise Fault(("audit", "samples"), f"{count} {what} need {least} or more; raise it")


def _shape(header: Header) -> tuple[int, ...]:
    """The shape of a joint example as the owners saved it."""
    first, *rest = (owner.shape for owner in header.owners)
    return first[0] + sum(shape[0] for shape in rest if header.split == "columns"), *first[1:]


def _grid(shape: Shape, side: int) -> tuple[int, ...]:
    return tuple(-(-length // side) for length in shape[-2:])


def _patches(shape: Shape, side: int) -> tuple[Rows, list[Player]]:
    """Each value's patch, and the patches. They tile the last two axes, through all channels."""
    grid = _grid(shape, side)
    groups = np.ravel_multi_index(tuple(np.indices(shape[-2:]) // side), grid)
    words = ("rows", "columns") if len(grid) == 2 else ("values",)

    def name(patch: tuple[int, ...]) -> str:
        spans = zip(words, patch, shape[-2:], strict=True)
        return ", ".join(f"{x} {at * side + 1}-{min(at * side + side, n)}" for x, at, n in spans)

    return np.broadcast_to(groups, shape), [(None, name(patch)) for patch in np.ndindex(grid)]


def _columns(case: Case) -> tuple[Rows, list[Player]]:
    """Each feature's column, and at a recipient the columns. Private names go to no other party."""
    origins, own = case.source.origins, case.source.own
    places = {column: place for place, column in enumerate(dict.fromkeys(origins))}
    _check_count(case.job, len(places), "columns")
    channel, players = case.party.engine.channel, list[Player]()
    coding = own.coding if own else case.header.own_coding()
    for owner in dict.fromkeys(owner for owner, _ in places):
        numbers, names = [number for whose, number in places if whose == owner], None
        if owner in (None, channel.id):
            assert coding is not None
            names = [coding.columns[number].name for number in numbers]
        if owner is not None:
            names = send_names(channel, owner, case.to, names, list[str])
            if names is not None and len(names) != len(numbers):
                raise PeerError(f"{channel.members[owner]} sent no valid column names", owner)
        players += [(owner, name) for name in names or ()]
    return np.array([places[column] for column in origins]), players


def _background(case: Case) -> Tensor:
    rows, size = case.background, case.audit.background
    assert rows is not None
    if rows.shape != case.examples.shape:
        problem = f"the model was trained on the shape {rows.shape}, and predicted another"
        raise Fault(("audit", "kind"), f"{problem}, so the two cannot be mixed; use robustness")
    if size != "mean":
        return rows[shuffled(len(rows), case.audit.seed, "background", 0)[:size]]
    size = case.model.architecture.rows_at_once
    sums = (rows[at : at + size].fixed.sum((0,), True) for at in range(0, len(rows), size))
    return Tensor(reduce(Fixed.__add__, sums).times(1 / len(rows)))


def _score(module: nn.Module, chosen: Tensor | None, rows: Tensor) -> Tensor:
    outputs: Tensor = module(rows)
    return outputs[:, 0] if chosen is None else classes.probability(outputs, chosen)


def answer(case: Case) -> Answering | None:
    audit, model, source = case.audit, case.model, case.source
    architecture = model.architecture
    table, shape = source.form == "table", alignment.example_shape(source.job, source.layouts)
    _check_patches(case.job, source.form, shape)
    groups, players = _columns(case) if table else _patches(shape, audit.patch)
    if case.examples.channels_last:
        groups = np.moveaxis(groups, 0, -1)
    channel, count = case.party.engine.channel, int(groups.max()) + 1
    design = channel.offload(coalitions.design, count, audit.budget, audit.seed)
    groups = groups.reshape(architecture.shape)
    explainer = Explainer(design, groups, _background(case), architecture.rows_at_once)
    tick, values = case.counter(len(case.examples) * explainer.steps), []
    for at in range(len(case.examples)):
        score = partial(_score, model.module, None if case.classes is None else case.classes[at])
        values.append(explainer.explain(score, case.examples[at : at + 1][0], tick))
    unit = model.label_scaling and scaling.label_unit(model.label_scaling)
    what = f"audit: each {'column' if table else 'patch'}'s contribution"
    stacked = values[0].stack(*values[1:])
    stacked = stacked if unit is None else scaling.blurred(stacked)
    opened = clear_model.open_scaled(stacked, unit, case.to, what)
    if opened is None:
        return None
    return partial(_presented, case, players, opened, exact=len(design.members) == 2**count - 2)


def _presented(case: Case, players: list[Player], values: Floats, exact: bool) -> Answer:
    owners, names = zip(*players, strict=True)
    whose = ["" if owner is None else str(owner) for owner in owners]
    table = [
        *selection.as_columns(case.named, len(players)),
        ["owner", *whose * len(values)],
        predictions_file.texts("feature", names * len(values)),
        predictions_file.numbers("contribution", values.ravel()),
    ]
    target = "the prediction" if case.classes is None else "the predicted class's probability"
    if len(values) == 1:
        shown, axis = values[0], f"contribution to {target}"
        title = f"What drove the prediction for {chart.short(selection.in_words(case.named, 0))}"
    else:
        shown, axis = np.abs(values).mean(0), f"mean size of the contribution to {target}"
        title = f"What drove {len(values):,} predictions"
    order = np.argsort(-np.abs(shown), kind="stable")[:MOST_BARS]
    several = len(set(owners)) > 1
    labels = [names[at] + f" (party {owners[at]})" * several for at in order]
    some = f" (the largest {len(order)} of {len(players)})" * (len(order) < len(players))
    summary = [
        f"{title} ({axis}, {'exact' if exact else 'sampled'}):",
        *(f"  {shown[at]:+10.4g}  {x}" for at, x in zip(order[:5], labels, strict=False)),
    ]
    return Answer(table, [Bars(title + some, axis, labels, shown[order].tolist())], summary)


class Explainer:
    """`groups` has the player of each value of an example. No batch is over `rows_at_once`."""

    def __init__(
        self, design: Design, groups: npt.NDArray[np.intp], background: Tensor, rows_at_once: int
    ) -> None:
        self._design, self._groups, self._background = design, groups, background
        ends = np.repeat([[False], [True]], len(design.shares), 1)
        self._members = np.vstack([ends, design.members])
        self._rows = min(len(background), rows_at_once)
        self._coalitions = rows_at_once // self._rows
        self._loop: Loop = background.engine.loop()

    @property
    def steps(self) -> int:
        """How often one explanation runs the model, and calls `tick`."""
        blocks = -(-len(self._background) // self._rows)
        return blocks * -(-len(self._members) // self._coalitions)

    def explain(self, score: Score, example: Tensor, tick: Tick) -> Fixed:
        """Each player's value. They add up to the example's score less the background's mean.

        Every call must have a `score` of the same cost.
        """
        design, precision = self._design, example.engine.precision
        first, *rest = self._totals(score, example, tick)
        totals = first.linear(lambda *parts: np.concatenate(parts), *rest)
        gains = (totals[1:] - totals[:1]).times(1 / len(self._background))[None]
        terms = [gains[:, :1].times(design.shares, precision + _FINER)]
        sums = []
        for at in range(0, len(design.members), _COALITIONS_AT_ONCE):
            some = slice(at, at + _COALITIONS_AT_ONCE)
            weighted = design.members[some] * design.weights[some, None]
            sums.append(gains[:, 1:][:, some].times(weighted, precision + _FINER, MATMUL))
        if sums:
            terms.append(reduce(Fixed.__add__, sums).times(design.spread, None, MATMUL))
        return reduce(Fixed.__add__, terms)[0].rescale(precision)

    def _totals(self, score: Score, example: Tensor, tick: Tick) -> Iterator[Fixed]:
        """The coalitions' scores, summed over the background."""
        for at in range(0, len(self._members), self._coalitions):
            members, sums = self._members[at : at + self._coalitions], []
            for start in range(0, len(self._background), self._rows):
                rows = self._background[start : start + self._rows]
                step = partial(self._total, score, example, members, rows)
                key = len(members), len(rows), bool(members.any())
                sums.append(self._loop.turn(partial(tuple, key), step))
                tick()
            yield reduce(Fixed.__add__, sums)

    def _total(self, score: Score, example: Tensor, members: Members, rows: Tensor) -> Fixed:
        mixed = rows + members[:, None, self._groups] * (example - rows)
        top = max(example.fixed.bound, rows.fixed.bound)  # each value is one of the two
        inputs = Tensor(mixed.fixed.assume(top), rows.dtype).reshape(-1, *example.shape)
        return score(inputs).reshape(len(members), len(rows)).fixed.sum((1,))
