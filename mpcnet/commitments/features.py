"""From committed cells to features and classes, under MPC: what `Coding` and `Labels` do in the
clear.

Under `split: columns` an owner's categories are its secret, so it commits to their hashes in the
run. Every training cell must then equal exactly one, and the model keeps them.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from mpcnet.commitments import encoding, standardizing
from mpcnet.commitments.checked_source import (
    CheckedSource,
    CommittedArrays,
    is_zero,
    other_than_zero,
)
from mpcnet.commitments.encoding import HASH_TOP, SCALE
from mpcnet.commitments.records import Array, Plain
from mpcnet.commitments.standardizing import AT_ONCE, FINEST, Columns
from mpcnet.data import coding, vocabulary
from mpcnet.data.batches import joined
from mpcnet.data.own_data import Rows, places
from mpcnet.errors import InputError
from mpcnet.ml.scaling import Floats, Moments
from mpcnet.ml.trees import keys
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed

_COPIES = 3  # of a table, while it is encoded and standardized


class Table(NamedTuple):
    """An owner's features in the model's order, with the number of the column behind each."""

    columns: Columns
    gaps: Fixed | None  # unless there are none, or they have their final fills
    origins: list[int]


def _public_hashes(engine: Engine, keys: list[str]) -> Fixed:
    return Fixed(engine, engine.protocol.constant(encoding.hashes(keys).view("u8")), 0, HASH_TOP)


def _equal(cells: Fixed, hashes: Fixed) -> Iterator[Fixed]:
    """One-hot rows that say which hash each cell has, for a block of cells at a time."""
    step = max(AT_ONCE // hashes.shape[0], 1)
    for start in range(0, cells.shape[0], step):
        yield is_zero(cells[start : start + step, None] - hashes)


def classes_of(source: CheckedSource, owner: int, classes: Mapping[str, int]) -> Fixed:
    """Each row's class. `classes` has the place of every key that a label may have."""
    cells, weights = source.parts[owner].rows("labels"), np.array([*classes.values()])
    found = [
        hot.times(weights).sum((1,)).stack(hot.sum((1,)))
        for hot in _equal(cells, _public_hashes(source.engine, list(classes)))
    ]
    both = joined(found)
    faults = other_than_zero(both[1].plus(-1).assume(len(classes)))
    if source.fails(faults, f"whether a committed label of party {owner} is of no class"):
        source.refuse(owner, "has committed to a label that is none of the classes")
    return both[0].assume(int(weights.max()))


def agree_on_categories(source: CheckedSource) -> None:
    """Put the hashes of the training's categories in the coding."""
    engine, own, first = source.engine, source.own, source.data.owners[0]
    layout = source.layouts[first]
    if source.data.split == "rows":
        for place, name in enumerate(layout.columns):
            if name in layout.categories:
                hashes = _public_hashes(engine, list(map(coding.key, layout.categories[name])))
                source.coding[f"{source.prefix(first)}{place}"] = hashes
        return

    def make(_: bytes) -> Plain:
        assert own is not None
        assert own.coding is not None
        listed = {str(at): x.categories for at, x in enumerate(own.coding.columns) if x.categories}
        return Plain(
            {k: Array(encoding.hashes(map(coding.key, x)), 0, HASH_TOP) for k, x in listed.items()}
        )

    owners = [owner for owner, part in source.parts.items() if part.about.worded]
    for owner, held in source.admit("categories", owners, make).items() if owners else ():
        for place in source.parts[owner].about.worded:
            hashes = held.values.get(str(place)) or _public_hashes(engine, [])
            if (len(hashes.shape), hashes.scale, hashes.bound) != (1, 0, HASH_TOP):
                source.refuse(owner, "has committed to no valid categories")
            source.coding[f"{source.prefix(owner)}{place}"] = hashes


def numbers(
    part: CommittedArrays, name: str, training: Rows | None, otherwise: Fixed | None = None
) -> tuple[Fixed, Fixed | None]:
    """The rows in use. If `training` rows are given, gaps get their means, which are returned."""
    values = part.rows(name)
    if name != "numbers" or "gaps" not in part.arrays or training is None:
        return values, None
    means = standardizing.means(values, gaps := part.rows("gaps"), training, otherwise)
    return standardizing.filled(values, gaps, means), means


def floating(
    part: CommittedArrays, name: str, training: Rows | None, joint_means: bool = False
) -> Columns:
    """Columns with their exponents and ranges. The range of matched rows is computed anew.

    For `joint_means`, a column with no training value is filled from its range, not to widen it.
    """
    least = part.arrays[f"{name}.range"][:1] if joint_means else None
    values, _ = numbers(part, name, training, least)
    if part.places is None:
        ends, cells = part.arrays[f"{name}.range"], part.rows(name)
        ends.engine.monitor.ordered(ends[0], cells)
        ends.engine.monitor.ordered(cells, ends[1])
    else:
        ends = standardizing.ends_of(values)
    return Columns(values, part.arrays[f"{name}.exponents"], ends)


def committed_places(source: CheckedSource, owner: int) -> list[int]:
    """For each of an owner's columns, in the model's order, its place among those committed."""
    about, names = source.parts[owner].about, source.layouts[owner].columns
    if source.data.split == "columns" or source.job.pretrained:
        return list(range(about.shape[0]))
    if about.names is None or len(names) != about.shape[0]:
        source.refuse(owner, "has declared other columns than it committed to")
    found: list[int] = places(names, encoding.in_order(names)).tolist()
    return found


def one_hot(source: CheckedSource, owner: int, training: Rows | None) -> dict[int, Fixed]:
    """The features of each column of categories. A `training` cell must have one, or be empty.

    An owner that has no value at all in such a column may have committed it as numbers.
    """
    part, known = source.parts[owner], source.categories(owner)
    worded = {place: at for at, place in enumerate(part.about.worded)}
    order = committed_places(source, owner)
    columns = {column: worded[place] for column, place in enumerate(order) if place in worded}
    blank = sorted(known.keys() - columns.keys())
    width = len(order) - len(known) + sum(hashes.shape[0] for hashes in known.values())
    joint_means = source.fits_joint_means and part.about.gaps
    kept = part.about.keys and vocabulary.hides_column_kinds(source.job)
    if (
        columns.keys() - known.keys()
        or (blank and not (joint_means or kept))
        or width != source.layouts[owner].width
    ):
        source.refuse(owner, "has declared other columns than it committed to")
    if not known:
        return {}
    engine, flags = source.engine, {}
    cells, empty = part.rows("categories") if columns else None, Fixed.public(engine, [0], 0)
    for column, at in columns.items():
        assert cells is not None
        flags[column] = joined([*_equal(cells[:, at], joined([known[column], empty]))], 0)
    for column in blank:
        gaps = part.rows("numbers" if kept else "gaps")[
            :, [part.about.numeric.index(order[column])]
        ]
        gaps = is_zero(gaps.plus(-keys.MISSING)) if kept else gaps
        none = Fixed.public(engine, np.zeros((gaps.shape[0], known[column].shape[0]), int), 0)
        flags[column] = joined([none, gaps])
    flags = dict(sorted(flags.items()))
    if training is not None:
        faults = other_than_zero(joined([x.sum((1,))[training].plus(-1) for x in flags.values()]))
        if source.fails(faults, f"whether a committed category of party {owner} has no feature"):
            source.refuse(owner, "has listed other categories than its committed rows have")
    return {column: x[:, :-1] for column, x in flags.items()}


def table(source: CheckedSource, owner: int, training: Rows | None) -> Table:
    """An owner's encoded table. If `training` rows are given, gaps get this owner's means."""
    part, layout = source.parts[owner], source.layouts[owner]
    source.require_memory(layout.rows * layout.width * _COPIES, owner)
    flags = one_hot(source, owner, training)
    numeric, (picks, origins) = part.about.numeric, _arrangement(source, owner, flags)
    joint_means, coded = source.fits_joint_means, sum(x.shape[1] for x in flags.values())
    kinds = [floating(part, "numbers", training, joint_means)] if numeric else []
    kinds += [_of_flags(joined([*flags.values()]))] if coded else []
    arranged, gaps = partial(_arranged, picks), None
    if (training is None or joint_means) and "gaps" in part.arrays:
        gaps = arranged(part.rows("gaps").rearrange(lambda x: np.pad(x, ((0, 0), (0, coded)))))
    elif joint_means:
        gaps = Fixed.public(source.engine, np.zeros((layout.rows, layout.width), int), 0)
    columns = Columns(*(arranged(joined(each)) for each in zip(*kinds, strict=True)))
    return Table(columns, gaps, origins)


def table_of_keys(
    source: CheckedSource, owner: int, training: Rows | None
) -> tuple[Fixed, list[int]]:
    """An owner's features as keys, and the number of the column behind each."""
    part, layout = source.parts[owner], source.layouts[owner]
    source.require_memory(layout.rows * layout.width * _COPIES, owner)
    flags = one_hot(source, owner, training)
    picks, origins = _arrangement(source, owner, flags)
    kinds = [part.rows("numbers")] if part.about.numeric else []
    kinds += [x.times(keys.ONE) for x in flags.values() if x.shape[1]]
    return _arranged(picks, joined(kinds)).assume(keys.MISSING), origins


def _arrangement(
    source: CheckedSource, owner: int, flags: Mapping[int, Fixed]
) -> tuple[Rows, list[int]]:
    """Each feature's place among the numbers and then the `flags`, and its column's number."""
    numeric = {place: at for at, place in enumerate(source.parts[owner].about.numeric)}
    picks, origins, after = list[int](), list[int](), count(len(numeric))
    for column, place in enumerate(committed_places(source, owner)):
        picks += islice(after, flags[column].shape[1]) if column in flags else [numeric[place]]
        origins += [column] * (len(picks) - len(origins))
    return np.array(picks, np.intp), origins


def _arranged(picks: Rows, x: Fixed) -> Fixed:
    return x if (picks == np.arange(len(picks))).all() else x[:, picks]


def _of_flags(flags: Fixed) -> Columns:
    engine, (rows, width) = flags.engine, flags.shape
    ends = engine.protocol.invert(flags.sum((0,)).below([rows, 1]))
    exponents = Fixed.public(engine, np.zeros((1, width), int), 0)
    return Columns(flags.rescale(SCALE), exponents, Fixed.from_bits(engine, ends).rescale(SCALE))


def check_spreads(source: CheckedSource, training: Rows) -> None:
    """An owner stops if an outlier would cost its training rows their precision."""
    read, own = source.read, source.own
    if read is None or own is None:
        return
    found: list[tuple[str, Floats, Floats]] = []
    if own.coding is not None and source.features != "keys":
        columns = {name: at for at, name in enumerate(read.columns)}
        found += [
            (name, own.features[:, at : at + 1], read.features[:, columns[name]])
            for at, name in enumerate(own.columns)
            if name not in read.spellings
        ]
    if isinstance(own.labels, np.ndarray) and isinstance(read.labels, np.ndarray):
        found.append((source.data.label or "", own.labels, read.labels))
    for name, used, cells in found:
        (spread,) = Moments.of(used, training).without_constants().spread
        sizes = np.abs(np.nan_to_num(cells)).ravel()
        if spread and np.ldexp(spread, FINEST) < sizes.max():
            raise InputError(
                f"{read.place(int(sizes.argmax()))}, column {name!r}: the value is over a billion "
                "times the spread of the training rows, and a commitment cannot hold "
                "both; correct it, or remove the row"
            )
