"""An owner's examples as they are committed. This is a stored format, and `About` has its version.

Nothing here is fitted or depends on a peer, and only arithmetic that IEEE 754 fixes is used. The
arrays, each with a row for each row of the owner:

- `numbers`: a table's columns of numbers. A cell is its value · 2^exponent, with the value within
  ±1. `numbers.exponents` has each column's exponent, and `numbers.range` its least and largest
  value. In a raw table a cell is in fixed point, and those two are absent. They are absent too
  if the cells are keys, among which a missing number has its own.
- `gaps`: 1 where such a cell is to be filled with a mean. For a trained model, that is every cell
  of a column that was empty in training.
- `categories`: a table's other columns, as hashes. A missing cell is 0.
- `features`: pixels as they are, or another array in fixed point.
- `labels`: hashes of classes, or measurements in the form of `numbers`.
- `weights`: the rows' weights, in the form of standardized `numbers`.
- `times`: the follow-up times with the events, as `data.survival` encodes them.
- `ids`: two hashes of each id, if rows are matched. The rows are then in an order that is keyed by
  the commitment's salt, so a row's place tells nothing of its id.

Texts and image files have no array. They are bound by a digest, as are all names, ids and cells.
"""

import hashlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from mpcnet.commitments.records import Array, Digest, Item, Plain, Strict, canonical, digest_of
from mpcnet.config import class_names, column_names
from mpcnet.config.data_section import Missing
from mpcnet.config.job_file import Job
from mpcnet.config.model_kinds import Features
from mpcnet.data import arrays, coding, survival
from mpcnet.data.labels import Labels
from mpcnet.data.own_data import Count, Form, OwnExamples, Rows, places
from mpcnet.ml.scaling import REACH, Floats
from mpcnet.ml.trees import keys as tree_keys
from mpcnet.online.fixed import Integers

SCALE = 48  # of a value within ±1
HASH_TOP = (1 << 48) - 1  # of a class or a category
_ID_TOP = (1 << 60) - 1
_LEAST_EXPONENT = -300
_AT_ONCE = 1 << 20  # values


class About(Strict):
    """The public side of committed examples. The arrays' shapes and bounds follow from it."""

    version: Literal[1] = 1
    form: Form
    train_rows: Annotated[int, Field(ge=1, le=1 << 35)]  # or the rows to predict
    test_rows: Annotated[int, Field(ge=0, le=1 << 35)]
    shape: Annotated[
        tuple[Annotated[int, Field(ge=0, le=1 << 36)], ...], Field(min_length=1, max_length=15)
    ]
    worded: tuple[Count, ...]  # the places of the columns of categories
    names: Digest | None  # of the columns' names, where the owners must have the same
    labels: Literal["classes", "measurements"] | None
    gaps: bool
    ids: bool
    imported: bool
    keys: bool = False
    weights: bool = False
    times: bool = False

    def stored(self) -> dict[str, Any]:
        """The fields without later ones at their defaults, so that older digests stay the same."""
        return {"version": self.version} | self.model_dump(mode="json", exclude_defaults=True)

    @property
    def features(self) -> Features:
        return "raw" if self.imported else "keys" if self.keys else "standardized"

    @property
    def rows(self) -> int:
        return self.train_rows + self.test_rows

    @property
    def numeric(self) -> list[int]:
        """The places of a table's columns of numbers."""
        return sorted(set(range(self.shape[0])) - set(self.worded))

    def items(self, precision: int) -> tuple[Item, ...]:
        rows, found, raw = self.rows, list[Item](), self.features == "raw"
        limit = (1 << 61 - 2 * precision) - 1 if raw else REACH + 1

        def add(name: str, shape: tuple[int, ...], scale: int, top: int) -> None:
            if all(shape):
                found.append(Item(name=name, shape=shape, scale=scale, top=top))

        def numbers(name: str, width: int, largest: int) -> None:
            if raw:
                add(name, (rows, width), precision, largest << precision)
                return
            add(name, (rows, width), SCALE, 1 << SCALE)
            add(f"{name}.exponents", (1, width), 0, -_LEAST_EXPONENT)
            add(f"{name}.range", (2, width), SCALE, 1 << SCALE)

        if self.form == "table":
            width = max(self.shape[0] - len(self.worded), 0)
            if self.keys:
                add("numbers", (rows, width), 0, tree_keys.MISSING)
            else:
                numbers("numbers", width, limit)
            add("gaps", (rows, width * self.gaps), 0, 1)
            add("categories", (rows, len(self.worded)), 0, HASH_TOP)
        elif self.form == "pixels":
            add("features", (rows, *self.shape), 0, 255)
        elif self.form == "values":
            add("features", (rows, *self.shape), precision, limit << precision)
        if self.labels == "classes":
            add("labels", (rows,), 0, HASH_TOP)
        elif self.labels:
            numbers("labels", 1, REACH + 1)
        numbers("weights", int(self.weights), REACH + 1)
        add("times", (rows * self.times,), 0, survival.TOP)
        add("ids", (rows, 2 * self.ids), 0, _ID_TOP)
        return tuple(found)


def describe(job: Job, own: OwnExamples, features: Features) -> About:
    layout, names = own.layout, _names(job, own)
    shared = job.data_section.split == "rows" and not job.pretrained and names
    return About(
        form=layout.form,
        train_rows=layout.train_rows,
        test_rows=layout.test_rows,
        shape=layout.shape,
        worded=tuple(at for at, name in enumerate(names) if name in own.spellings),
        names=digest_of_names(names) if shared else None,
        labels=("measurements" if job.measured else "classes") if layout.labelled else None,
        gaps=bool(names) and _rule(job, own, features) == "mean",
        ids=job.data_section.matches,
        imported=features == "raw",
        keys=features == "keys",
        weights=layout.weighted,
        times=bool(job.trains and job.data_section.time and layout.labelled),
    )


def encode(job: Job, own: OwnExamples, salt: bytes, features: Features) -> Plain:
    """Encode examples from `own_data.read`. The result does not depend on the file's format."""
    about, names = describe(job, own, features), _names(job, own)
    items = {item.name: item for item in about.items(job.precision)}
    order = row_order(own, salt) if about.ids else slice(None)
    integers: dict[str, np.ndarray] = {}
    cells: dict[str, str] = {}

    def numbers(name: str, values: Floats) -> None:
        if features == "raw":
            integers[name] = fixed_point(values[order], items[name])
            return
        exponents = np.frexp(np.abs(values).max(0).clip(math.ldexp(0.5, _LEAST_EXPONENT)))[1]
        integers[name] = scaled = fixed_point(np.ldexp(values[order], -exponents), items[name])
        integers[f"{name}.exponents"] = exponents[None]
        integers[f"{name}.range"] = np.stack([scaled.min(0), scaled.max(0)])

    columns = places(names, own.columns)
    if "numbers" in items:
        values = own.features[:, columns[about.numeric]]
        cells["numbers"] = _digest_of_numbers(values)
        if own.coding is not None:
            values[:, [own.coding.columns[at].empty for at in about.numeric]] = np.nan
        gaps, rule = np.isnan(values), _rule(job, own, features)
        for at in np.flatnonzero(gaps.any(0) & (rule != "keep")):
            values[gaps[:, at], at] = _typical(values[:, at]) if isinstance(rule, str) else rule
        if about.keys:
            integers["numbers"] = tree_keys.of(values[order])
        else:
            numbers("numbers", values)
        integers["gaps"] = gaps[order].view(np.uint8)
    if about.worded:
        spelt = [own.spellings[names[at]] for at in about.worded]
        keys = [[*map(coding.key, some), None] for some in spelt]
        codes = np.nan_to_num(own.features[:, columns[list(about.worded)]], nan=-1).astype(np.intp)
        found = [np.append(hashes(map(coding.key, some)), 0) for some in spelt]
        integers["categories"] = np.stack([x[codes[order, at]] for at, x in enumerate(found)], 1)
        cells["categories"] = _digest_of_each(map(_digest_of_keys, keys, codes.T))
    if about.form == "pixels":
        integers["features"] = own.features
    elif about.form == "values":
        integers["features"] = fixed_point(own.features, items["features"])
        cells["features"] = _digest_of_numbers(own.features)
    elif about.form == "text":
        cells["texts"] = _digest_of_each(own.features.tolist())
    elif about.form == "images":
        cells["images"] = _digest_of_each(map(_digest_of_file, own.features[:, 0]))
    if isinstance(own.labels, Labels):
        classes = list(map(class_names.key, own.labels.names))
        integers["labels"] = hashes(classes)[own.labels.codes[order]]
        cells["labels"] = _digest_of_keys([*classes], own.labels.codes)
    elif own.labels is not None:
        numbers("labels", own.labels)
        cells["labels"] = _digest_of_numbers(own.labels)
    if own.weights is not None:
        numbers("weights", own.weights[:, None])
        cells["weights"] = _digest_of_numbers(own.weights)
    if own.times is not None:
        integers["times"] = own.times[order]
        cells["times"] = _digest_of_numbers(own.times)
    if own.ids:
        cells["ids"] = _digest_of_each([*own.ids, own.listed])
    if about.ids:
        integers["ids"] = hashes_of_ids(x for some in own.ids or () for x in some)[order]
    return Plain(
        {name: Array(integers[name], x.scale, x.top) for name, x in items.items()},
        about.stored(),
        {"columns": digest_of_names(names), **cells},
    )


def row_order(own: OwnExamples, salt: bytes) -> Rows:
    """For each committed row of a table that is matched, its place among the rows as read."""
    assert own.ids is not None
    keyed = [_words(ids, 1, salt + bytes([file]))[:, 0] for file, ids in enumerate(own.ids)]
    starts = 0, own.layout.train_rows
    return np.concatenate(
        [
            start + np.argsort(keys, kind="stable")
            for start, keys in zip(starts, keyed, strict=False)
        ]
    )


def in_order(names: Iterable[str]) -> list[str]:
    """The canonical order in which owners commit to the columns that they all have."""
    return sorted(names, key=column_names.canonical)


def digest_of_names(names: Iterable[str]) -> str:
    return _digest_of_each(map(column_names.canonical, names))


def hashes(keys: Iterable[str]) -> Integers:
    """The hashes of the keys of classes or categories. No hash is 0, which marks a missing cell."""
    return np.asarray((_words(keys, 1)[:, 0] & HASH_TOP).clip(1))


def hashes_of_ids(ids: Iterable[str]) -> Integers:
    return _words(ids, 2) & _ID_TOP


def fixed_point(values: np.ndarray, item: Item) -> np.ndarray:
    """The nearest integers at the item's scale."""
    integers = np.empty(values.shape, np.int32 if item.top < 1 << 31 else np.int64)
    for rows in _chunks(values):
        integers[rows] = np.rint(np.ldexp(values[rows].astype(np.float64), item.scale))
    return integers


def _names(job: Job, own: OwnExamples) -> list[str]:
    """A table's columns in the committed order, which for a trained model is that of training."""
    if own.coding is not None and own.columns:
        return [own.columns[at] for at in places(own.coding.names, own.columns)]
    return in_order(own.columns) if job.data_section.split == "rows" else own.columns


def _rule(job: Job, own: OwnExamples, features: Features) -> Missing:
    return own.coding.missing if own.coding else job.data_section.missing_in(features)


def _typical(column: Floats) -> float:
    """The median, which stands in a gap without widening the column's range."""
    present = np.sort(column[~np.isnan(column)])
    return float(present[len(present) // 2]) if len(present) else 0


def _words(texts: Iterable[str], count: int, key: bytes = b"") -> Integers:
    """A row of so many 64-bit hashes for each text."""
    size, key = 8 * count, key and hashlib.sha256(key).digest()
    joined = b"".join(
        hashlib.blake2b(x.encode(), digest_size=size, key=key).digest() for x in texts
    )
    return np.frombuffer(joined, "<i8").astype(np.int64).reshape(-1, count)


def _chunks(values: np.ndarray) -> Iterable[slice]:
    step = max(_AT_ONCE // max(math.prod(values.shape[1:]), 1), 1)
    return (slice(start, start + step) for start in range(0, len(values), step))


def _digest_of_each(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(canonical(value) + b"\n")
    return digest.hexdigest()


def _digest_of_numbers(values: np.ndarray) -> str:
    """A digest in which 0.0 equals -0.0, and all NaNs are equal."""
    digest = hashlib.sha256()
    for rows in _chunks(values):
        some = np.nan_to_num(values[rows].astype(np.float64) + 0.0, nan=np.inf)
        digest.update(some.astype("<f8").tobytes())
    return digest.hexdigest()


def _digest_of_keys(keys: list[str | None], codes: Rows) -> str:
    """A digest of each row's key that does not depend on how the keys are numbered."""
    spelt, numbers = np.unique([canonical(key) for key in keys], return_inverse=True)
    return digest_of(b"".join(spelt.tolist()) + numbers[codes].astype("<i8").tobytes())


def _digest_of_file(path: Path) -> str:
    with arrays.reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
