"""Stand-ins for the owners' examples: their public layout, and zeros.

A size that is given wins over an owner's file. What neither says is taken from the other owners
where the split makes it the same.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpcnet.config.data_section import Data
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.data import labels, own_rows
from mpcnet.data.labels import Labels
from mpcnet.data.own_data import Form, Layout, OwnExamples
from mpcnet.errors import ConfigError
from mpcnet.online.protocols.planned.blanks import blank
from mpcnet.plan.sizes import Array, Sizes, of_owner


class Example(NamedTuple):
    """An owner's part of each example. `columns` is optional, and some may have `categories`.

    Of the columns that are `empty`, the other owners' tables say whether they hold categories.
    """

    form: Form
    shape: tuple[int, ...]
    columns: Sequence[str] = ()
    categories: Mapping[str, list[str]] = {}
    empty: Sequence[str] = ()

    @classmethod
    def of(cls, array: Array) -> "Example":
        if array.dtype == "uint8":
            return cls("pixels", array.shape)
        return cls("table" if len(array.shape) == 1 else "values", array.shape)


def is_here(file: PartyFile | None, name: str) -> bool:
    """Whether this input of the party is on this machine."""
    return file is not None and name in file.inputs and file.inputs[name].exists()


def with_saved_model(files: Mapping[int, PartyFile]) -> PartyFile:
    """The first of the party files whose model.shares is on this machine."""
    for file in files.values():
        if is_here(file, "model"):
            return file
    raise ConfigError(
        "cannot plan, as no party's model.shares is on this machine; train first, and plan where "
        "a party file names that file as its input `model`"
    )


def encoded(own: OwnExamples) -> OwnExamples:
    """An owner's examples, as features if they have a coding already."""
    return own_rows.encoded(own, own.coding, True) if own.coding and own.columns else own


def stand_ins(
    job: Job,
    read: Mapping[int, OwnExamples],
    sizes: Sizes,
    wanted: Mapping[int, Example],
    classes: int | None,
) -> dict[int, OwnExamples]:
    """Every owner's examples. The model may have `wanted` ones, and a number of `classes`.

    Raises ConfigError with all the flags that are missing.
    """
    data, lacking = job.data, list[str]()
    assert data is not None
    rows = _rows(data, read, sizes, lacking)
    examples = _examples(job, read, sizes, wanted, lacking)
    holders = _label_holders(data, read, sizes, lacking) if job.trains else ()
    names = _classes(data, read, sizes, classes, lacking) if holders and not job.measured else []
    if lacking:
        absent = ", ".join(str(owner) for owner in data.owners if owner not in read)
        cause = f"the data of party {absent} is not on this machine" if absent else "it lacks sizes"
        raise ConfigError(f"cannot plan, as {cause}; give {'; '.join(lacking)}")
    made = {
        owner: _own(data, rows[owner], examples[owner], names if owner in holders else None)
        for owner in data.owners
    }
    for owner in _weight_holders(data, read) if job.trains and data.weight else ():
        layout = made[owner].layout.model_copy(update={"weighted": True})
        made[owner] = replace(made[owner], layout=layout, weights=np.ones(layout.rows))
    return made | {x: _refusing(made[x], own) for x, own in read.items() if own.refusal}


def _refusing(stand_in: OwnExamples, own: OwnExamples) -> OwnExamples:
    """A stand-in for examples that only a model of keys takes."""
    return replace(stand_in, as_keys=lambda: stand_in, refusal=own.refusal)


def _rows(
    data: Data, read: Mapping[int, OwnExamples], sizes: Sizes, lacking: list[str]
) -> dict[int, tuple[int, int]]:
    """Each owner's rows, and its test rows."""
    train = {owner: own.layout.train_rows for owner, own in read.items()}
    test = {owner: own.layout.test_rows for owner, own in read.items()}
    for counts, given in ((train, sizes.rows), (test, sizes.test_rows)):
        if data.split == "columns" and not data.matches and given:
            counts.clear()
        counts |= {x: count for x in data.owners if (count := of_owner(given, x)) is not None}
    if data.holdout is not None and any(test.values()):
        raise ConfigError("test rows clash with data.holdout of the job; keep one of the two")
    if data.split == "rows":
        lacking += [f"--rows {x}=N, its rows" for x in data.owners if x not in train]
        if any(test.values()):
            lacking += [f"--test-rows {x}=N, its test rows" for x in data.owners if x not in test]
        return {x: (train.get(x, 1), test.get(x, 0)) for x in data.owners}
    if not train and data.max_rows is None:
        lacking.append("--rows N, the number of rows")
    held = min(test.values(), default=0)
    usual = min(train.values(), default=max((data.max_rows or 1) - held, 1))
    return {x: (train.get(x, usual), test.get(x, held)) for x in data.owners}


def _examples(
    job: Job,
    read: Mapping[int, OwnExamples],
    sizes: Sizes,
    wanted: Mapping[int, Example],
    lacking: list[str],
) -> dict[int, Example]:
    data = job.data_section
    gaps = data.missing_in(job.model.spec.features) in ("mean", "keep")
    examples = {
        x: Example(
            own.layout.form,
            own.layout.shape,
            own.columns,
            own_rows.categories(own, slice(None)),
            own_rows.empty(own, slice(None)) if gaps else (),
        )
        for x, own in read.items()
    }
    for owner in data.owners:
        if given := of_owner(sizes.examples, owner):
            if job.model.spec.features == "keys":
                given = Array((math.prod(given.shape),), "float64")
            examples[owner] = Example.of(given)
    if data.split == "rows" and examples:
        changed = (x for x in examples if of_owner(sizes.examples, x))
        common = examples[next(changed, next(iter(examples)))]
        return {x: common if sizes.examples else examples.get(x, common) for x in data.owners}
    examples = {**wanted, **examples}
    for owner in data.owners[: 1 if data.split == "rows" else None]:
        if owner not in examples:
            place = "" if data.split == "rows" else f"{owner}="
            lacking.append(
                f"--columns {place}N, its feature columns without id and label (or for arrays, "
                f"--shape {place}1x28x28:uint8)"
            )
    return examples


def _label_holders(
    data: Data, read: Mapping[int, OwnExamples], sizes: Sizes, lacking: list[str]
) -> Sequence[int]:
    if data.split == "rows":
        return data.owners
    if sizes.labels is not None:
        return [sizes.labels]
    if found := [owner for owner, own in read.items() if own.layout.labelled]:
        return found
    absent = [owner for owner in data.owners if owner not in read]
    if len(absent) > 1:
        lacking.append("--labels OWNER, the id of the owner that has the labels")
    return absent


def _weight_holders(data: Data, read: Mapping[int, OwnExamples]) -> Sequence[int]:
    """If no table here has the weights, the first owner whose table is elsewhere stands for it."""
    if data.split == "rows":
        return data.owners
    found = [owner for owner, own in read.items() if own.layout.weighted]
    return found or [owner for owner in data.owners if owner not in read][:1]


def _classes(
    data: Data, read: Mapping[int, OwnExamples], sizes: Sizes, known: int | None, lacking: list[str]
) -> list[str]:
    if data.classes is not None:
        if sizes.classes not in (None, len(data.classes)):
            raise ConfigError(f"--classes differs from the job's {len(data.classes)}; remove it")
        return list(data.classes)
    found = (own.labels for own in read.values() if isinstance(own.labels, Labels))
    names = labels.ordered(name for each in found for name in each.names)
    if count := sizes.classes or (not names and known):
        return list(map(str, range(count)))
    if not names:
        lacking.append("--classes N, the number of classes")
    return names


def _own(
    data: Data, counts: tuple[int, int], example: Example, names: list[str] | None
) -> OwnExamples:
    """An owner's stand-in. `names` has the classes: None for no labels, and none for numbers."""
    form, shape, columns, categories, empty = example
    rows, targets = sum(counts), None
    if names is not None:
        codes = np.arange(rows) % max(len(names), 1)
        targets = Labels(names, codes) if names else blank((rows, 1), np.float64)
    if form == "table" and not columns:
        columns = [f"x{place}" for place in range(shape[0])]
    layout = Layout(
        train_rows=counts[0],
        test_rows=counts[1],
        shape=shape,
        form=form,
        labelled=names is not None,
        columns=list(columns) if data.split == "rows" else [],
        categories={name: [] for name in categories if data.split == "rows"},
    )
    features = (
        np.full((rows, *shape), "a", object)
        if form == "text"
        else blank((rows, *shape), np.uint8 if form == "pixels" else np.float64)
    )
    if form == "images":  # any picture is prepared to the same shape
        features = np.empty((rows, 1), object)
        features.fill(np.zeros((3, 32, 32), np.uint8))
    if categories or empty:
        features = np.arange(rows, dtype=float)[:, None] % [
            len(categories.get(x) or [0]) for x in columns
        ]
        features[:, [categories.get(x) == [] or x in empty for x in columns]] = np.nan
    own = OwnExamples(
        Path("the plan"), layout, list(columns), features, targets, None, np.arange(counts[0])
    )
    return replace(own, spellings=dict(categories))
