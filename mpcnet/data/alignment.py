"""Makes the owners' examples fit together, or says why they do not. It needs no shared tensor.

Public here: each owner's number of rows and shape of an example, who has the label, the number of
rows that match and of classes, and with `split: rows` the columns' names and how many categories
each has. `names` says who learns the classes and categories. Owners learn the ids that all have.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from mpcnet.config import class_names
from mpcnet.config.column_names import canonical
from mpcnet.config.job_file import Job
from mpcnet.data import coding, labels, names, own_rows
from mpcnet.data.coding import Coding
from mpcnet.data.labels import Labels
from mpcnet.data.own_data import Classes, Layout, Own, Rows, describe, missing, places
from mpcnet.errors import ConfigError, DisagreementError, Error, PeerError
from mpcnet.kernels import memory
from mpcnet.ml.training import shuffled
from mpcnet.net import Channel
from mpcnet.observer import Observer
from mpcnet.online import Party
from mpcnet.online.protocols.planned import PlannedChannel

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


def agree(
    party: Party, job: Job, own: Own | None, observer: Observer
) -> tuple[Own | None, dict[int, Layout]]:
    """This party's examples as the job uses them, and every owner's layout of those.

    Rows are matched, and then a table is encoded. If the owners' examples do not fit together, all
    parties raise the same error.
    """
    assert job.data is not None
    for text in own.notices if own else ():
        observer.notice(text)
    if own is not None and _hides_kinds(job):
        own = replace(own, layout=own.layout.model_copy(update={"categories": {}}))
    layouts = _layouts(party, job, own, job.data.matches)
    if job.data.matches:
        own = _match(party, job, own, layouts, observer)
    else:
        blocks = [*layouts.values()][: None if job.data.split == "rows" else 1]
        _require_rows(party, job, [(x.train_rows, x.test_rows) for x in blocks])
    tables = any(layout.form == "table" for layout in layouts.values())
    if tables:
        own = _encode(party, job, own, layouts, observer)
    used = _layouts(party, job, own, False) if tables or job.data.matches else layouts
    if tables and job.data.split == "rows":
        used = _with_categories(party, job, own, used)
    planned = {"planned_rows": _most_matches(job, layouts) * job.data.matches}
    return own, {owner: layout.model_copy(update=planned) for owner, layout in used.items()}


def _require_rows(party: Party, job: Job, blocks: list[tuple[int, int]]) -> None:
    """Refuse a training whose results would tell about single rows.

    `blocks` has the rows of the `train` and `test` tables: of each owner, or those that match.
    """
    data = job.data
    assert data is not None
    if job.task != "train":
        return
    rows, held = sum(x for x, _ in blocks), sum(held_out(x, data.holdout) for x, _ in blocks)
    scored = held or sum(x for _, x in blocks) or rows
    verb = "have in common" if data.matches else "bring"
    lower = "or lower it if all owners accept that"
    if len(data.owners) > 1 and (rows < data.min_rows or 2 * (rows - held) < data.min_rows):
        few = f"{rows:,} rows" if rows < data.min_rows else f"rows of which {rows - held:,} train"
        check = "check the ids" if data.matches and rows < data.min_rows else "use more rows"
        problem = (
            f"is {data.min_rows:,}, and the owners {verb} {few}. A model of so few would show "
            f"single rows; {check}, {lower}"
        )
        party.engine.fail_together(job.error(("data", "min_rows"), problem))
    if (job.reveal.metrics or job.reveal.learning_rate) and scored < data.min_group:
        problem = (
            f"is {data.min_group:,}, and the metrics would be those of {scored:,} rows, which "
            f"would show single labels; use more rows for them, {lower}"
        )
        party.engine.fail_together(job.error(("data", "min_group"), problem))


def _most_matches(job: Job, layouts: dict[int, Layout]) -> int:
    """The most rows that the owners' first tables can have in common."""
    assert job.data is not None
    room = (job.data.max_rows or 2 * MAX_IDS) - min(x.test_rows for x in layouts.values())
    return min(max(room, 1), *(x.train_rows for x in layouts.values()))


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
    assert job.data is not None
    return (job.task, job.data.split, job.data.missing) == ("train", "rows", "mean")


def _hides_kinds(job: Job) -> bool:
    """Whether the owners find out in private which columns hold categories.

    An empty column is read as numbers, so an owner's own list would show that it is empty there.
    """
    return fits_joint_means(job) and job.model.kind != "imported"


def keeps_names(party: Party, job: Job) -> bool:
    """Whether peers hear a rehearsal of rows that may find no match, and so get no name of them."""
    channel, matches = party.engine.channel, job.data is not None and job.data.matches
    return matches and isinstance(channel, PlannedChannel) and isinstance(channel.public, Channel)


def _layouts(party: Party, job: Job, own: Own | None, unmatched: bool) -> dict[int, Layout]:
    assert job.data is not None
    public = None
    if own is not None:
        categories = own.layout.categories
        if len(names.entitled(job, party.engine.channel)) < len(party.engine.channel.group):
            categories = {column: names.numbered(each) for column, each in categories.items()}
        public = own.layout.model_dump() | {"categories": categories}
    layouts = gather(party, job.data.owners, public, Layout, "layout")
    members = {owner: str(party.engine.channel.members[owner]) for owner in layouts}
    for owner, layout in layouts.items():
        if layout.rows * (math.prod(layout.shape) + 1) > MAX_VALUES:
            raise PeerError(f"{members[owner]} declared too large a table", owner)
    if not party.engine.dry_run:
        memory.require(64 * sum(x.rows for x in layouts.values()), "ordering the owners' rows")
    if error := _misfit(job, layouts, members, unmatched):
        party.engine.fail_together(error)
    return layouts


def _with_categories(
    party: Party, job: Job, own: Own | None, layouts: dict[int, Layout]
) -> dict[int, Layout]:
    """The layouts with the categories' names, if those were left out and a training needs them."""
    channel, (first, *_) = party.engine.channel, layouts
    to = names.entitled(job, channel)
    if job.task != "train" or len(to) == len(channel.group) or not layouts[first].categories:
        return layouts
    mine, others = own.layout.categories if own else None, [x for x in to if x not in layouts]
    told = names.handed(channel, first, others, mine, dict[str, list[str]]) or mine
    if told is None:
        return layouts
    if {x: names.numbered(each) for x, each in told.items()} != layouts[first].categories:
        raise PeerError(f"{channel.members[first]} sent no valid categories", first)
    return {owner: x.model_copy(update={"categories": told}) for owner, x in layouts.items()}


def _match(
    party: Party, job: Job, own: Own | None, layouts: dict[int, Layout], observer: Observer
) -> Own | None:
    """A rehearsal matches nothing, and keeps as many rows as there can be."""
    from mpcnet.data import matching  # only now, since it loads libsodium

    assert job.data is not None
    engine, owners, found = party.engine, job.data.owners, list[Rows]()
    counts = [0, 0]
    train = {owner: layout.train_rows for owner, layout in layouts.items()}
    test = {owner: layout.test_rows for owner, layout in layouts.items()}
    for at, (name, sizes) in enumerate(((job.task, train), ("test", test))):
        count = min(sizes.values())
        matched: list[int] | Rows
        if not count:
            found.append(np.arange(0))
            continue
        if isinstance(engine.channel, PlannedChannel):
            count = count if at else _most_matches(job, layouts)
            matching.rehearse(engine.channel, sizes, count)
            # Rows from all over a real table are the likeliest to have all its categories.
            matched = np.arange(count) * (sizes[party.id] if own and own.ids else count) // count
        else:
            observer.stage(activity := "matching test rows" if at else "matching rows")
            ids, progress = own.ids[at] if own and own.ids else (), observer.progress
            count, matched = matching.match(
                engine.channel, sizes, ids, partial(progress, activity=activity)
            )
        if not count:
            engine.fail_together(
                DisagreementError(
                    f"no id is in the `{name}` tables of all owners; check that "
                    f"{' with '.join(map(repr, job.data.id_columns))} holds the same kind of id in "
                    "each, spelt alike: letter case and leading zeros count"
                )
            )
        if own is not None and count < sizes[party.id]:
            observer.notice(f"{count:,} of the {sizes[party.id]:,} rows of `{name}` have a match")
        engine.revealed[f"the ids that all `{name}` tables have", (count,), owners] += 1
        found.append(np.array(matched, np.intp))
        counts[at] = count
    _require_rows(party, job, [(counts[0], counts[1])])
    if engine.dry_run and own is not None and isinstance(own.labels, Labels):
        own = replace(own, labels=replace(own.labels, texts=None))  # so that it keeps all classes
    return own and own_rows.cut(own, *found)


def _encode(
    party: Party, job: Job, own: Own | None, layouts: dict[int, Layout], observer: Observer
) -> Own | None:
    data, channel = job.data, party.engine.channel
    assert data is not None
    by_rows, training, categories = data.split == "rows", np.arange(0), {}
    if own is not None and own.coding is None:
        training, _ = divide(own.layout, data.holdout, job.train.seed, party.id * by_rows)
        categories = own_rows.categories(own, training)
    public = layouts[data.owners[0]]
    if by_rows and job.task == "train" and (public.categories or _hides_kinds(job)):
        united = own and _united(party, job, own, public, categories)
        _require_united(party, job, united is not None, coding.MAX_FEATURES, "categories")
        categories = united or {}
    if own is None or own.layout.form != "table":
        return own
    columns = public.columns if by_rows else own.columns
    dates = [columns[at] for at in places(own.dates, columns)]
    wanted = Coding.of(columns, categories, data.missing, fits_joint_means(job), dates)
    used = own.coding or own_rows.fitted(own, wanted, training)
    unseen = job.task == "train" or data.unseen == "ignore" or party.engine.dry_run
    for remark in own_rows.remarks(own, used, training):
        observer.notice(remark)
    own = channel.offload(own_rows.encoded, own, used, unseen)
    if 0 < len(training) < own.layout.rows and job.model.kind != "imported":
        for remark in channel.offload(list, own_rows.clipped(own, training)):
            observer.notice(remark)
    if not by_rows:
        return own
    told = {"columns": used.names, "categories": used.categories()}
    return replace(own, layout=own.layout.model_copy(update=told))


def _united(
    party: Party, job: Job, own: Own, public: Layout, mine: dict[str, list[str]]
) -> dict[str, list[str]] | None:
    """At an owner: all owners' categories by column, unless they are too many."""
    columns = list(public.categories)
    if _hides_kinds(job):
        worded = [str(at) for at in places(list(own.spellings), public.columns)]
        worded = _union(party, job, worded, len(public.columns)) or []
        columns = [name for at, name in enumerate(public.columns) if str(at) in worded]
        own_rows.check_kinds(own, columns)
    numbers = {canonical(name): str(number) for number, name in enumerate(columns)}
    texts = [f"{numbers[canonical(name)]} {x}" for name, some in mine.items() for x in some]
    united = _union(party, job, texts, coding.MAX_FEATURES) if columns else []
    if united is None:
        return None
    spellings = defaultdict(list)
    for text in united:
        number, _, spelling = text.partition(" ")
        spellings[number].append(spelling)
    return {name: coding.distinct(spellings[numbers[canonical(name)]]) for name in columns}


def _union(party: Party, job: Job, texts: list[str], limit: int) -> list[str] | None:
    from mpcnet.data.union import union

    assert job.data is not None
    return union(party.engine.channel, job.data.owners, texts, limit)


def _require_united(party: Party, job: Job, found: bool, limit: int, what: str) -> None:
    assert job.data is not None
    if not all(gather(party, job.data.owners, found, bool, "word of the union").values()):
        party.engine.fail_together(
            ConfigError(f"between them the owners have over {limit:,} {what}; group some")
        )


def agree_on_classes(
    party: Party, job: Job, own: Own | None, layouts: dict[int, Layout]
) -> list[str]:
    """The job's classes, or else all that the `train` tables have, with nothing told of who has
    which. The owner of a `test` table with any other label stops. A party that is not entitled to
    the names gets numbers.

    If all labels mean 0 or 1, both are classes, and only their spelling is told.
    """
    assert job.data is not None
    if job.data.classes is not None:
        return list(job.data.classes)
    senders = [owner for owner, layout in layouts.items() if layout.labelled]
    channel, dry_run = party.engine.channel, party.engine.dry_run
    found: list[str] | None = []
    if own is not None and isinstance(own.labels, Labels):
        whole = dry_run and len(senders) == 1  # its rows may not be those that will match
        trained = own.labels if whole else own.labels.first(own.layout.train_rows)
        pair, spelt = trained.pair(), labels.ordered(trained.names)
        if len(senders) > 1:
            others = _union(party, job, ["other"] if spelt and not pair else [], 1)
            found = _union(party, job, spelt if others else pair or [], class_names.MAX_CLASSES)
            if found and not others:  # any one spelling of the pair
                found = Labels(found[-1:], np.arange(0)).pair()
        else:
            found = names.numbered(pair or spelt) if keeps_names(party, job) else pair or spelt
    classes = labels.ordered(found or ())
    size = class_names.MAX_CLASSES + 1 if found is None else len(classes)
    count = gather(party, senders, size, int, "number of classes")[senders[0]]
    if not 2 <= count <= class_names.MAX_CLASSES:
        amount = f"over {class_names.MAX_CLASSES:,}" if count > class_names.MAX_CLASSES else count
        party.engine.fail_together(
            ConfigError(
                f"the number of classes among the owners' labels is {amount}, and must be "
                f"2 to {class_names.MAX_CLASSES:,}; check data.label"
            )
        )
    to = names.entitled(job, channel)
    if len(to) == len(channel.group):  # so that a malicious owner must tell all the same
        told = gather(
            party, senders[:1], classes if party.id == senders[0] else None, Classes, "classes"
        )
        classes = told[senders[0]]
    else:
        classes = names.handed(channel, senders[0], to, classes, Classes) or names.numbered(count)
    if len(classes := labels.ordered(classes)) != count:
        raise PeerError(f"{channel.members[senders[0]]} sent no valid classes", senders[0])
    if own is not None and isinstance(own.labels, Labels) and not dry_run:
        own.labels.check_among(classes, own.place)
    return classes


def example_shape(job: Job, layouts: dict[int, Layout]) -> tuple[int, ...]:
    """The shape of one joint example."""
    assert job.data is not None
    shapes = [layout.shape for layout in layouts.values() if layout.width]
    width = shapes[0][0] if job.data.split == "rows" else sum(shape[0] for shape in shapes)
    return width, *shapes[0][1:]


def _misfit(
    job: Job, layouts: dict[int, Layout], names: dict[int, str], unmatched: bool
) -> Error | None:
    assert job.data is not None
    data, ((first, model), *others) = job.data, layouts.items()
    labelled = [names[owner] for owner, layout in layouts.items() if layout.labelled]
    if job.task == "train" and not labelled:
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
    for owner, layout in others:
        a, b = names[first], names[owner]
        if bool(layout.test_rows) != bool(model.test_rows):
            problem = f"only one of {a} and {b} has an input `test`; all owners give one, or none"
        elif data.split == "rows":
            problem = _column_difference(a, model, b, layout)
        elif not unmatched and (layout.train_rows, layout.rows) != (model.train_rows, model.rows):
            kind = "train" if layout.train_rows != model.train_rows else "test"
            ours, theirs = (getattr(side, f"{kind}_rows") for side in (model, layout))
            problem = (
                f"the `{job.task if kind == 'train' else kind}` table of {a} has {ours:,} rows and "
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
