"""An owner's own examples, read and checked before any peer is met."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import numpy.typing as npt
from pydantic import BaseModel, Field

from mpcnet.errors import InputError
from mpcnet.jobs import images
from mpcnet.jobs.coding import Coding, Missing
from mpcnet.jobs.column_names import canonical
from mpcnet.jobs.data_section import Data
from mpcnet.jobs.job_file import Job
from mpcnet.jobs.labels import MAX_CHARACTERS, MAX_CLASSES, Labels
from mpcnet.jobs.party_file import PartyFile
from mpcnet.jobs.reading import Reading
from mpcnet.ml.importers.hub.pictures import list_images
from mpcnet.ml.scaling import REACH, Floats

Rows = npt.NDArray[np.intp]

# A table's features are standardized, pixels are divided by 255, and other values stay as they are.
# An imported model takes a table as it is, and also texts and images, prepared as it says.
Form = Literal["table", "pixels", "values", "text", "images"]
Count = Annotated[int, Field(ge=0)]
Classes = Annotated[
    list[Annotated[str, Field(max_length=4 * MAX_CHARACTERS)]], Field(max_length=MAX_CLASSES)
]

_LARGEST = 1e15  # as in a table


class Layout(BaseModel):
    """What an owner tells everyone of its examples."""

    train_rows: Annotated[int, Field(ge=1)]  # or the rows to predict
    test_rows: Count
    shape: Annotated[tuple[Count, ...], Field(min_length=1, max_length=images.MAX_AXES - 1)]
    form: Form
    labelled: bool
    columns: list[str]  # empty unless the split is by rows
    categories: dict[str, list[str]] = {}  # of such columns: none at first, and then all owners'

    @property
    def rows(self) -> int:
        return self.train_rows + self.test_rows

    @property
    def width(self) -> int:
        """Its features, or its channels."""
        return self.shape[0]


@dataclass(frozen=True, repr=False)
class Own:
    """An owner's rows in the clear: those of `train` and then of `test`, or those of `predict`.

    As read, a table has a cell for each column: a number, a place among `spellings`, or NaN.
    `alignment.agree` gives the rows that are used, with features, and the column of each.
    """

    path: Path
    layout: Layout
    columns: list[str]
    features: np.ndarray
    labels: Labels | Floats | None
    ids: list[list[str]] | None  # of each file, in the order of the rows here
    order: Rows  # the place in the first file of each of its rows
    place: Callable[[int], str] = str  # of a row here, in words
    spellings: dict[str, list[str]] = field(default_factory=dict)  # by column of categories
    coding: Coding | None = None  # the model's, or the one that was fitted
    listed: list[str] | None = None  # all ids of the first file, in its order
    kept: Rows | None = None  # the place of each row among those that were read, if some are gone


@dataclass(frozen=True, repr=False)
class _File:
    path: Path
    form: Form
    columns: list[str]
    features: np.ndarray
    ids: list[str] | None
    labels: np.ndarray | None
    where: Callable[[int], str]  # the place of a row's label
    place: Callable[[int], str]  # that of the row
    spellings: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class _Asked:
    """How a file is to be read. The last two are as `read_table` takes them."""

    job: Job
    label: str | None
    reading: Reading
    kinds: dict[str, bool] | None
    gaps: bool


def read(
    job: Job,
    party_file: PartyFile,
    label: str | None,
    imported: bool = False,
    coding: Coding | None = None,
) -> Own:
    """The inputs that the task reads. To predict, a column `label` is left out unread.

    For an `imported` model, features are texts, images' paths, or numbers within the range of
    fixed point, and labels are yet to be checked against the model's. A table must have the
    columns of a trained model's `coding`.
    """
    data, training = job.data, job.task == "train"
    assert data is not None
    inputs, files = party_file.inputs, list[_File]()
    gaps = _rule(job, coding) != "refuse"
    kinds = {canonical(x.name): x.categories is not None for x in coding.columns} if coding else {}
    for name in filter(inputs.__contains__, ("train", "test") if training else ("predict",)):
        asked = _Asked(job, label, party_file.reading(name), None if imported else kinds, gaps)
        if imported:
            file = _read_for_imported(inputs[name], asked)
        else:
            file = _read_file(inputs[name], asked, REACH)
        kinds = {canonical(column): column in file.spellings for column in file.columns}
        if path := inputs.get(f"{name}_labels"):
            file = _with_labels(file, images.read_labels(path), path)
        files.append(file if training else replace(file, labels=None))
    first, by_id = files[0], data.id is not None and data.split == "columns"
    if coding is not None and first.form == "table":
        _check_columns(first, coding.names)
    for file in files if training else ():
        _check_labelled(first, file, data)
    orders = [
        np.array(sorted(range(len(f.ids)), key=f.ids.__getitem__))
        if by_id and f.ids
        else np.arange(len(f.features))
        for f in files
    ]
    parts = [_like(first, file) for file in files]
    features = np.concatenate(parts) if len(parts) > 1 else parts[0]
    spellings = _join_spellings(files, features)
    order = np.concatenate([orders[0], *(len(orders[0]) + rest for rest in orders[1:])])
    labels = None if first.labels is None else _labels(files, order, job, imported)
    layout = Layout(
        train_rows=len(first.features),
        test_rows=len(features) - len(first.features),
        shape=features.shape[1:],
        form=first.form,
        labelled=labels is not None,
        columns=first.columns if data.split == "rows" else [],
        categories={name: [] for name in first.spellings if data.split == "rows"},
    )
    ids = [[f.ids[row] for row in rows] for f, rows in zip(files, orders, strict=True) if f.ids]
    features = features[order] if by_id else features
    places, count = [file.place for file in files], len(first.features)

    def place(row: int) -> str:
        return places[0](order[row]) if row < count else places[1](order[row] - count)

    own = Own(first.path, layout, first.columns, features, labels, ids or None, orders[0], place)
    return replace(own, spellings=spellings, coding=coding, listed=first.ids)


def _rule(job: Job, coding: Coding | None) -> Missing:
    """For missing values. A trained model brings its own."""
    assert job.data is not None
    rule, key = job.data.missing, ("data", "missing")
    if coding is not None and rule not in ("refuse", coding.missing):
        raise job.error(
            key, f"the model was trained with {coding.missing}, and keeps it; remove this"
        )
    if coding is None and rule == "mean" and job.task == "predict":
        raise job.error(key, "there are no training rows to take a mean of; give a number")
    if job.task == "train" and job.data.unseen != "refuse":
        raise job.error(("data", "unseen"), "has no use with task train; remove it")
    return rule if coding is None else coding.missing


def _check_columns(file: _File, columns: list[str]) -> None:
    if name := missing(columns, file.columns):
        raise InputError(f"{file.path} has no column {name!r}, which the model needs; add it")
    if name := missing(file.columns, columns):
        raise InputError(
            f"{file.path} has a column {name!r} that the model was not trained on; remove it, "
            "list it under `ignore` for this input, or name it as data.id if it identifies the rows"
        )


def _join_spellings(files: list[_File], features: np.ndarray) -> dict[str, list[str]]:
    """Both files' spellings in one list for each column. The second's cells move with them."""
    first, spellings = files[0], dict(files[0].spellings)
    for file in files[1:]:
        names = list(file.spellings)
        for name, at in zip(names, places(names, first.columns), strict=True):
            before = spellings[first.columns[at]]
            features[len(first.features) :, at] += len(before)
            spellings[first.columns[at]] = before + file.spellings[name]
    return spellings


def places(wanted: list[str], columns: list[str]) -> Rows:
    """Where each wanted name stands among the columns."""
    found = {canonical(name): place for place, name in enumerate(columns)}
    return np.array([found[canonical(name)] for name in wanted], np.intp)


def missing(wanted: list[str], columns: list[str]) -> str | None:
    """The first wanted name that is not among the columns."""
    known = set(map(canonical, columns))
    return next((name[:100] for name in wanted if canonical(name) not in known), None)


def _read_for_imported(path: Path, asked: _Asked) -> _File:
    job, label = asked.job, asked.label
    assert job.data is not None
    if job.data.text is not None:
        from mpcnet.jobs.imported.texts import read_texts

        table = read_texts(path, job.data, label, job.measured, asked.reading)
        places = _rows_of(path, table.lines, label)
        return _File(path, "text", [], table.texts, table.ids, table.labels, *places)
    if path.is_dir():
        return _read_folder(path, job.task == "train")
    limit = 2.0 ** (61 - 2 * job.precision) - 1
    file = _read_file(path, asked, limit)
    if file.columns:
        fill = 0 if isinstance(job.data.missing, str) else job.data.missing
        values = np.nan_to_num(file.features, nan=fill) if asked.gaps else file.features
        _check_range(values, limit, file.place)
    return file


def _read_folder(path: Path, training: bool) -> _File:
    """Images, with their paths within the folder as ids, and their subfolders as labels."""
    paths = list_images(path)
    loose = [image for image in paths if image.parent == path]
    if training and 0 < len(loose) < len(paths):
        raise InputError(f"{loose[0]} has no label; move it to the subfolder of its class")
    names = [x.relative_to(path).as_posix().encode(errors="replace").decode() for x in paths]
    labels = None if loose else np.array([name.partition("/")[0] for name in names])

    def place(row: int) -> str:
        return str(paths[row])

    return _File(path, "images", [], np.array(paths, object)[:, None], names, labels, place, place)


def _rows_of(
    path: Path, lines: np.ndarray, label: str | None
) -> tuple[Callable[[int], str], Callable[[int], str]]:
    def place(row: int) -> str:
        return f"{path}, row {lines[row]}"

    return lambda row: f"{place(row)}, column {label!r}", place


def _read_file(path: Path, asked: _Asked, reach: float) -> _File:
    data, label = asked.job.data, asked.label
    assert data is not None
    if images.holds_arrays(path):
        return _read_arrays(path, data, label, reach, asked.gaps)
    from mpcnet.jobs.tables import read_table  # only owners of tables pay for importing the reader

    table = read_table(
        path,
        id_column=data.id,
        label=label,
        measured=asked.job.measured,
        reading=asked.reading,
        kinds=asked.kinds,
        gaps=asked.gaps,
    )
    places = _rows_of(path, table.lines, label)
    return _File(
        path,
        "table",
        table.columns,
        table.features,
        table.ids,
        table.labels,
        *places,
        table.spellings,
    )


def _read_arrays(path: Path, data: Data, label: str | None, reach: float, gaps: bool) -> _File:
    if data.id is not None:
        raise InputError(f"{path} holds arrays, which have no ids; remove data.id from the job")
    values, labels = images.read_examples(path, label)
    form: Form = "pixels" if values.dtype == np.uint8 else "table" if values.ndim == 2 else "values"
    columns = []
    if form == "table":
        values, columns = values.astype(np.float64), [f"x{j}" for j in range(values.shape[1])]
    file = _File(path, form, columns, values, None, None, str, lambda row: f"{path}, index {row}")
    if form != "pixels":
        checked = np.where(np.isnan(values), 0, values) if gaps and columns else values
        _check_range(checked, _LARGEST if columns else reach, file.place)
    return file if labels is None else _with_labels(file, labels, path)


def _check_range(values: np.ndarray, limit: float, where: Callable[[int], str]) -> None:
    axes = tuple(range(1, values.ndim))
    fine = (values.min(axes).astype(float) >= -limit) & (values.max(axes).astype(float) <= limit)
    if not fine.all():
        raise InputError(
            f"{where(int(fine.argmin()))}: a value is NaN or beyond ±{limit:g}; correct or rescale "
            "the data"
        )


def _with_labels(file: _File, labels: np.ndarray, path: Path) -> _File:
    if file.labels is not None:
        raise InputError(f"{file.path} has labels, and so has {path}; keep one of the two")
    if len(labels) != len(file.features):
        raise InputError(
            f"{path} has {len(labels):,} labels for the {len(file.features):,} examples of "
            f"{file.path}; give one label for each"
        )
    return replace(file, labels=labels, where=lambda row: f"{path}, index {row}")


def _check_labelled(first: _File, file: _File, data: Data) -> None:
    if images.holds_arrays(file.path):
        lack = "no labels; add them as y in a .npz, or as the inputs train_labels and test_labels"
    elif file.form == "images":
        lack = "no labels; put the images of each class in a subfolder with its name"
    elif data.label is None:
        lack = "no labels; name their column as data.label in the job"
    else:
        lack = f"no column {data.label!r}, which is data.label"
    alone = data.split == "rows" or (file.form == "images" and len(data.owners) == 1)
    if file.labels is None and (first.labels is not None or alone):
        raise InputError(f"{file.path} has {lack}")
    if file.labels is not None and first.labels is None:
        raise InputError(f"{file.path} has labels, but {first.path} has {lack}")


def _like(first: _File, file: _File) -> np.ndarray:
    """A file's features, in the order of the first file's."""
    for has, lacks in ((first, file), (file, first)):
        if first.form == file.form and (name := missing(has.columns, lacks.columns)):
            raise InputError(f"{lacks.path} has no column {name!r}, though {has.path} has")
    if (first.form, first.features.shape[1:]) != (file.form, file.features.shape[1:]):
        a, b = (f"{f.path} has {describe(f.form, f.features.shape[1:])}" for f in (first, file))
        raise InputError(f"{a}, but {b}; save both alike")
    if file.columns == first.columns:
        return file.features
    return file.features[:, places(first.columns, file.columns)]


def describe(form: Form, shape: tuple[int, ...]) -> str:
    if form == "table":
        return f"{shape[0]:,} columns"
    if form in ("text", "images"):
        return form + f" that are prepared in shape {shape}" * (len(shape) > 1)
    return f"{'uint8 pixels' if form == 'pixels' else 'values'} of shape {shape}"


def _labels(files: list[_File], order: Rows, job: Job, imported: bool) -> Labels | Floats:
    assert job.data is not None
    count = len(files[0].features)

    def where(row: int) -> str:
        return files[0].where(row) if row < count else files[1].where(row - count)

    columns = [file.labels for file in files if file.labels is not None]
    if not job.measured:
        texts = [str(label) for column in columns for label in column.tolist()]
        labels = Labels.of(texts, list(set(texts)) if imported else job.data.classes, where)
        if job.data.matches:
            return labels.take(order)
        return Labels(labels.names, labels.codes[order])
    for file, column in zip(files, columns, strict=True):
        if column.dtype.kind == "U":
            raise InputError(f"{file.where(0)}: the label is text, and the job predicts a number")
    values: Floats = np.concatenate(columns).astype(np.float64)[:, None]
    _check_range(values, REACH if imported else _LARGEST, where)
    return values[order]
