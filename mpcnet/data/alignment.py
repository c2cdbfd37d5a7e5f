"""The owners' public layouts, and the checks that their examples fit together.

Public here: each owner's number of rows and shape of an example, who has the label, the number of
rows that match and of classes, and with `split: rows` the columns' names and how many categories
each has. `names` says who learns the classes and categories. Owners learn the ids that all have.
"""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from mpcnet.config.job_file import Job
from mpcnet.data import names
from mpcnet.data.own_data import Layout, OwnExamples, Rows, describe, missing
from mpcnet.errors import ConfigError, DisagreementError, Error, PeerError
from mpcnet.ml.training import shuffled
from mpcnet.online import Party

T = TypeVar("T")

MAX_VALUES = 1 << 36  # of an owner
MAX_IDS = 20_000_000  # of a table that is matched


def gather(
    party: Party, senders: Iterable[int], value: Any, kind: type[T], what: str
) -> dict[int, T]:
    """Each sender's public value, checked to be of its kind."""
    channel, adapter, values = party.engine.channel, TypeAdapter(kind), {}
    published = channel.publish(value)
    for sender in senders:
        try:
            values[sender] = adapter.validate_python(published[sender])
        except ValidationError:
            raise PeerError(f"{channel.members[sender]} sent no valid {what}", sender) from None
    return values


def require_rows(party: Party, job: Job, blocks: list[tuple[int, int]]) -> None:
    """Refuse a job whose results would tell about single rows.

    `blocks` has the rows of the `train` and `test` tables: of each owner, or those that match.
    """
    data = job.data
    assert data is not None
    if not (job.trains or job.task_spec.columns):
        return
    rows, held = sum(x for x, _ in blocks), sum(held_out(x, data.holdout) for x, _ in blocks)
    scored = held or sum(x for _, x in blocks) or rows
    if data.folds:
        held, scored = -(-rows // data.folds), rows // data.folds
    verb = "have in common" if data.matches else "bring"
    lower = "or lower it if all owners accept that"
    if len(data.owners) > 1 and (rows < data.min_rows or 2 * (rows - held) < data.min_rows):
        few = f"{rows:,} rows" if rows < data.min_rows else f"rows of which {rows - held:,} train"
        check = "check the ids" if data.matches and rows < data.min_rows else "use more rows"
        what = "A model" if job.trains else "A result"
        problem = (
            f"is {data.min_rows:,}, and the owners {verb} {few}. {what} of so few would show "
            f"single rows; {check}, {lower}"
        )
        party.engine.fail_together(job.error(("data", "min_rows"), problem))
    if (job.reveal.metrics or job.reveal.learning_rate) and scored < data.min_group:
        problem = (
            f"is {data.min_group:,}, and the metrics would be those of {scored:,} rows, which "
            f"would show single labels; use more rows for them, {lower}"
        )
        party.engine.fail_together(job.error(("data", "min_group"), problem))


def most_matches(job: Job, layouts: dict[int, Layout]) -> int:
    """The most rows that the owners' first tables can have in common."""
    limit = (job.data_section.max_rows or 2 * MAX_IDS) - min(x.test_rows for x in layouts.values())
    return min(max(limit, 1), *(x.train_rows for x in layouts.values()))


def padded(job: Job, layouts: dict[int, Layout], training: int, from_store: bool) -> int:
    """So many training rows, or the more that a store was filled for."""
    rows = layouts[job.data_section.owners[0]].planned_rows * from_store
    return max(training, rows and rows - held_out(rows, job.data_section.holdout))


def held_out(rows: int, holdout: float | None) -> int:
    """How many of so many rows are held out."""
    return 0 if holdout is None else min(max(round(holdout * rows), 1), rows - 1)


def divide(layout: Layout, holdout: float | None, seed: int, block: int) -> tuple[Rows, Rows]:
    """The training rows and the held-out rows of one block of rows."""
    if holdout is None:
        return np.arange(layout.train_rows), np.arange(layout.train_rows, layout.rows)
    count = held_out(layout.rows, holdout)
    order = shuffled(layout.rows, seed, "holdout", block)
    return np.sort(order[count:]), np.sort(order[:count])


def fits_joint_means(job: Job) -> bool:
    """Whether the job fills a missing number with a secret mean over all owners' training rows."""
    return job.trains and (job.data_section.split, job.data_section.missing) == ("rows", "mean")


def exchange_layouts(party: Party, job: Job, own: OwnExamples | None) -> dict[int, Layout]:
    """Every owner publishes the layout of its examples."""
    public = None
    if own is not None:
        categories = own.layout.categories
        if len(names.entitled(job, party.engine.channel)) < len(party.engine.channel.group):
            categories = {column: names.numbered(each) for column, each in categories.items()}
        unsaid = set() if job.data_section.weight else {"weighted"}
        public = own.layout.model_dump(exclude=unsaid) | {"categories": categories}
    layouts = gather(party, job.data_section.owners, public, Layout, "layout")
    for owner, layout in layouts.items():
        if layout.rows * (math.prod(layout.shape) + 1) > MAX_VALUES:
            who = party.engine.channel.members[owner]
            raise PeerError(f"{who} declared too large a table", owner)
    return layouts


def require_fit(party: Party, job: Job, layouts: dict[int, Layout], unmatched: bool) -> None:
    """All parties stop unless the layouts fit together. `unmatched` rows may differ in number."""
    members = {owner: str(party.engine.channel.members[owner]) for owner in layouts}
    if error := _misfit(job, layouts, members, unmatched):
        party.engine.fail_together(error)


def example_shape(job: Job, layouts: dict[int, Layout]) -> tuple[int, ...]:
    """The shape of one joint example."""
    shapes = [layout.shape for layout in layouts.values() if layout.width]
    width = shapes[0][0] if job.data_section.split == "rows" else sum(shape[0] for shape in shapes)
    return width, *shapes[0][1:]


def _misfit(
    job: Job, layouts: dict[int, Layout], names: dict[int, str], unmatched: bool
) -> Error | None:
    data, ((first, model), *others) = job.data_section, layouts.items()
    labelled = [names[owner] for owner, layout in layouts.items() if layout.labelled]
    if job.trains and not labelled:
        if data.label is None:
            return ConfigError("no owner has labels; set data.label, or give an input train_labels")
        return ConfigError(f"data.label: no owner's table has a column {data.label!r}; correct it")
    if not any(layout.width for layout in layouts.values()):
        return ConfigError("the owners' tables have no feature columns; add one")
    rows = sum(layout.rows for layout in layouts.values()) if data.split == "rows" else model.rows
    for owner in (x for x in layouts if unmatched and layouts[x].rows > MAX_IDS):
        return ConfigError(f"{names[owner]} is over the limit of {MAX_IDS:,} ids; use fewer")
    if data.max_rows is not None and rows > data.max_rows and not unmatched:
        verb = "have in common" if data.matches else "bring"
        problem = (
            f"is {data.max_rows:,}, and the owners {verb} {rows:,} rows; raise it, or use fewer"
        )
        return job.error(("data", "max_rows"), problem)
    if data.split == "columns" and len(labelled) > 1:
        what = f"a column {data.label!r}" if data.label else "labels"
        return DisagreementError(
            f"{' and '.join(labelled)} each have {what}; with `split: columns` "
            "one owner has the label, so remove or rename it in the other tables"
        )
    weighted = [names[owner] for owner, layout in layouts.items() if layout.weighted]
    if job.trains and data.weight and len(weighted) != (1 + len(others) * (data.split == "rows")):
        who = f"{' and '.join(weighted)} have" if weighted else "no owner's table has"
        return ConfigError(
            f"data.weight: {who} a column {data.weight!r}; exactly one owner has it with `split: "
            "columns`, and all have it with `split: rows`"
        )
    for owner, layout in others:
        a, b = names[first], names[owner]
        if bool(layout.test_rows) != bool(model.test_rows):
            problem = f"only one of {a} and {b} has an input `test`; all owners give one, or none"
        elif data.split == "rows":
            problem = _column_difference(a, model, b, layout)
        elif not unmatched and (layout.train_rows, layout.rows) != (model.train_rows, model.rows):
            kind = "train" if layout.train_rows != model.train_rows else "test"
            ours, theirs = (getattr(side, f"{kind}_rows") for side in (model, layout))
            name = job.task_spec.table if kind == "train" else kind
            problem = (
                f"the `{name}` table of {a} has {ours:,} rows and "
                f"that of {b} has {theirs:,}; with `split: columns` all owners list the same rows, "
                "unless data.id names a column to match them by. A row of empty cells counts, but "
                "a blank line at the end does not, nor does a workbook's last row if it is empty"
            )
        else:
            continue
        if problem:
            return DisagreementError(problem, owner)
    (first, model), *others = (entry for entry in layouts.items() if entry[1].width)
    axes = slice(data.split == "columns", None)
    for owner, layout in others:
        if (layout.form, layout.shape[axes]) != (model.form, model.shape[axes]):
            return DisagreementError(
                f"{names[first]} has {describe(model.form, model.shape)}, but {names[owner]} has "
                f"{describe(layout.form, layout.shape)}; all owners save their examples alike",
                owner,
            )
    return None


def _column_difference(a: str, ours: Layout, b: str, theirs: Layout) -> str:
    for has, layout, lacks, other in ((a, ours, b, theirs), (b, theirs, a, ours)):
        if other.form == "table" and (name := missing(layout.columns, other.columns)):
            return (
                f"{has} has a column {name!r} and {lacks} has not; with "
                "`split: rows` all owners have the same columns"
            )
    for has, layout, lacks, other in ((a, ours, b, theirs), (b, theirs, a, ours)):
        if name := missing(list(layout.categories), list(other.categories)):
            return (
                f"the column {name!r} holds categories at {has} and numbers at {lacks}; code it "
                "alike, or list it under `categorical` for the input in each party file"
            )
    return ""
