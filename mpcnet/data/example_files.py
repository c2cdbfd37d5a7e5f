"""One file or folder of an owner's examples: a table, arrays, texts or images."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from mpcnet.config.data_section import Data
from mpcnet.config.job_file import Job
from mpcnet.config.table_options import Reading
from mpcnet.data import images
from mpcnet.data.faults import Faults
from mpcnet.errors import InputError
from mpcnet.ml.importers.hub.pictures import list_images

# A table's features are standardized, pixels are divided by 255, and other values stay as they are.
# An imported model takes a table as it is, and also texts and images, prepared as it says.
Form = Literal["table", "pixels", "values", "text", "images"]

LARGEST = 1e15  # as in a table
_BRIGHT = 32  # pixels of 0 to 255 have a value above this, and scaled ones have none


@dataclass(frozen=True, repr=False)
class File:
    path: Path
    form: Form
    columns: list[str]
    features: np.ndarray
    ids: list[str] | None
    labels: np.ndarray | None
    where: Callable[[int], str]  # the place of a row's label
    place: Callable[[int], str]  # that of the row
    spellings: dict[str, list[str]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    dates: list[str] = field(default_factory=list)


@dataclass(frozen=True, repr=False)
class Asked:
    """How a file is to be read. The last four are as `read_table` takes them."""

    job: Job
    label: str | None
    reading: Reading
    kinds: dict[str, Collection[str] | None] | None
    gaps: bool
    unread: list[str]
    faults: Faults


def read_for_imported(path: Path, asked: Asked) -> File:
    job, label = asked.job, asked.label
    assert job.data is not None
    if job.data.text is not None:
        from mpcnet.data.tables.texts import read_texts

        table = read_texts(path, job.data, label, job.measured, asked.reading)
        places = _rows_of(path, table.lines, label)
        return File(path, "text", [], table.texts, table.ids, table.labels, *places)
    if path.is_dir():
        return _read_folder(path, job.trains)
    limit = 2.0 ** (61 - 2 * job.precision) - 1
    file = read_file(path, asked, limit)
    if file.columns and not asked.faults:
        fill = 0 if isinstance(job.data.missing, str) else job.data.missing
        values = np.nan_to_num(file.features, nan=fill) if asked.gaps else file.features
        check_range(values, limit, file.place)
    return file


def _read_folder(path: Path, training: bool) -> File:
    """Images, with their paths within the folder as ids, and their subfolders as labels."""
    paths = list_images(path)
    loose = [image for image in paths if image.parent == path]
    if training and 0 < len(loose) < len(paths):
        raise InputError(f"{loose[0]} has no label; move it to the subfolder of its class")
    names = [x.relative_to(path).as_posix().encode(errors="replace").decode() for x in paths]
    labels = None if loose else np.array([name.partition("/")[0] for name in names])

    def place(row: int) -> str:
        return str(paths[row])

    return File(path, "images", [], np.array(paths, object)[:, None], names, labels, place, place)


def _rows_of(
    path: Path, lines: np.ndarray, label: str | None
) -> tuple[Callable[[int], str], Callable[[int], str]]:
    def place(row: int) -> str:
        return f"{path}, row {lines[row]}"

    return lambda row: f"{place(row)}, column {label!r}", place


def read_file(path: Path, asked: Asked, reach: float) -> File:
    data, label = asked.job.data, asked.label
    assert data is not None
    if images.holds_arrays(path):
        return _read_arrays(path, data, label, reach, asked.gaps)
    from mpcnet.data.tables.reader import (
        read_table,  # only owners of tables pay for importing the reader
    )

    # Predictions that have no ids are told apart by their position too.
    by_position = data.by_position or (not asked.job.trains and not data.id and asked.gaps)
    table = read_table(
        path,
        id_column=data.id,
        label=label,
        measured=asked.job.measured,
        reading=asked.reading,
        kinds=asked.kinds,
        gaps=asked.gaps,
        empty_rows="skip" if not by_position else "keep" if asked.gaps else "refuse",
        unmatched=data.by_position and data.match is None,
        unread=asked.unread,
        faults=asked.faults,
    )
    places = _rows_of(path, table.lines, label)
    return File(
        path,
        "table",
        table.columns,
        table.features,
        table.ids,
        table.labels,
        *places,
        table.spellings,
        table.notices,
        table.dates,
    )


def _read_arrays(path: Path, data: Data, label: str | None, reach: float, gaps: bool) -> File:
    if data.id is not None:
        raise InputError(f"{path} holds arrays, which have no ids; remove data.id from the job")
    values, labels = images.read_examples(path, label)
    form: Form = "pixels" if values.dtype == np.uint8 else "table" if values.ndim == 2 else "values"
    columns = []
    if form == "table":
        values, columns = values.astype(np.float64), [f"x{j}" for j in range(values.shape[1])]
    file = File(path, form, columns, values, None, None, str, lambda row: f"{path}, index {row}")
    if form != "pixels":
        checked = np.where(np.isnan(values), 0, values) if gaps and columns else values
        check_range(checked, LARGEST if columns else reach, file.place)
    if form == "values" and values.min() >= 0 and _BRIGHT < values.max() <= 255:
        file.notices.append(
            f"{path} has values of type {values.dtype.name} within 0 to 255, which are taken as "
            "they are; if they are pixels, save them as uint8, or divide them by 255"
        )
    return file if labels is None else with_labels(file, labels, path)


def check_range(values: np.ndarray, limit: float, where: Callable[[int], str]) -> None:
    axes = tuple(range(1, values.ndim))
    fine = (values.min(axes).astype(float) >= -limit) & (values.max(axes).astype(float) <= limit)
    if not fine.all():
        raise InputError(
            f"{where(int(fine.argmin()))}: a value is NaN or beyond ±{limit:g}; correct or rescale "
            "the data"
        )


def with_labels(file: File, labels: np.ndarray, path: Path) -> File:
    if file.labels is not None:
        raise InputError(f"{file.path} has labels, and so has {path}; keep one of the two")
    if len(labels) != len(file.features):
        raise InputError(
            f"{path} has {len(labels):,} labels for the {len(file.features):,} examples of "
            f"{file.path}; give one label for each"
        )
    return replace(file, labels=labels, where=lambda row: f"{path}, index {row}")
