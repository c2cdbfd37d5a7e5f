"""The joint examples of a job with `commit: true`: what `dataset` makes, from the checked shares.

No owner shares a cell again. A table is standardized once, and a batch is some of its rows. Pixels
and other arrays are held just as they were committed, and are never copied whole.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from mpcnet.commitments import encoding, features, standardizing
from mpcnet.commitments.admission import Admission, is_zero
from mpcnet.commitments.records import Array, Item, Plain, Record
from mpcnet.commitments.standardizing import Columns, joined
from mpcnet.config import class_names
from mpcnet.config.job_file import Job
from mpcnet.data import alignment, dataset
from mpcnet.data.batches import Joint, Source
from mpcnet.data.dataset import FILLS, Dataset
from mpcnet.data.own_data import Own, Rows
from mpcnet.ml.scaling import REACH, Scaling, joint_mean
from mpcnet.observer import Observer
from mpcnet.online import Party
from mpcnet.online.fixed import Fixed
from mpcnet.online.protocols.planned.blanks import blank

Pick = Callable[[Rows], Fixed]

_WHOLE_FACTOR = 16  # the precision from which a whole factor divides by 255 to within 2⁻¹⁶
_PREPARED_AT_ONCE = 64  # examples


class Examples(NamedTuple):
    """`columns` has each feature's owner, or None for all, and the number of its column there."""

    features: Joint
    own: Own | None
    columns: list[tuple[int | None, int]]


def training(
    party: Party, job: Job, own: Own | None, observer: Observer, wanted: Sequence[Record] = ()
) -> tuple[Dataset, Own | None]:
    """For a model of the job's own. `wanted` has the inputs of a run that is to be repeated."""
    admission = Admission(party, job, own, imported=False, wanted=wanted)
    own, _ = admission.agree(own, observer)
    observer.stage("preparing the committed examples")
    return share(admission), own


def share(
    admission: Admission,
    ready: Joint | None = None,
    classes: list[str] | None = None,
    places: Mapping[str, int] | None = None,
) -> Dataset:
    """As `dataset.share`. `places` has the class of every key, if there are more than the names."""
    party, job, own, layouts = admission.party, admission.job, admission.own, admission.layouts
    joint = dataset.arrange(party, job, None, layouts) if ready is None else ready
    seen, rows, held_out = dataset.divide(party, job, layouts, joint.starts)
    form, scaling, label_scaling = layouts[next(iter(joint.sources))].form, None, None
    if ready is None:
        features.check_spreads(admission, seen.get(party.id, rows))
        features.agree_on_categories(admission)
        for owner in (x for x in layouts if x not in joint.sources):  # it must indeed have none
            features.one_hot(admission, owner, seen[owner])
        if form == "table":
            joint, scaling = _standardized(admission, joint, seen)
        else:
            joint = as_committed(admission, joint)
    parts = {owner: part for owner, part in admission.parts.items() if part.about.labels}
    if not job.measured:
        classes = classes or alignment.agree_on_classes(party, job, own, layouts)
        places = places or {class_names.key(name): place for place, name in enumerate(classes)}
        values = [features.classes_of(admission, owner, places) for owner in parts]
    elif ready is None:
        tables = [features.floating(part, "labels", None) for part in parts.values()]
        values, _, label_scaling = standardizing.fit(tables, [seen[x] for x in parts], label=True)
    else:
        values = [part.rows("labels") for part in parts.values()]
    sources = {
        owner: Source(x.shape[1:], x.scale, REACH + 1, None, x.__getitem__)
        for owner, x in zip(parts, values, strict=True)
    }
    targets = Joint(party.engine, sources, joint.starts, joint.rows, values[0].shape[1:])
    scalings = scaling, label_scaling
    return Dataset(
        joint, targets, rows, held_out, layouts, form, classes, *scalings, admission.coding
    )


def _holding(joint: Joint, picks: Mapping[int, Pick]) -> Joint:
    sources = {x: replace(source, take=None, held=picks[x]) for x, source in joint.sources.items()}
    return replace(joint, sources=sources, fills=None)


def _sides(joint: Joint) -> list[slice]:
    """Each owner's features among those of an example."""
    widths = [source.shape[0] for source in joint.sources.values()]
    if joint.starts is not None:
        return [slice(width) for width in widths]
    return [slice(*ends) for ends in pairwise([0, *accumulate(widths)])]


def _standardized(
    admission: Admission, joint: Joint, seen: dict[int, Rows]
) -> tuple[Joint, Scaling]:
    made = [features.table(admission, owner, seen[owner]) for owner in joint.sources]
    tables, gaps = [x.columns for x in made], [x.gaps for x in made if x.gaps is not None]
    rows, picks = [seen[owner] for owner in joint.sources], dict[int, Pick]()
    if by_columns := joint.starts is None:
        tables, rows = [Columns(*map(joined, zip(*tables, strict=True)))], rows[:1]
    values, means, scaling = standardizing.fit(tables, rows, gaps)
    if gaps:
        assert joint.fills is not None
        admission.coding[FILLS] = joint.fills
        values = [standardizing.filled(*x, joint.fills) for x in zip(values, gaps, strict=True)]
    for at, (owner, side) in enumerate(zip(joint.sources, _sides(joint), strict=True)):
        picks[owner] = values[0 if by_columns else at][:, side].__getitem__
        if "gaps" in admission.parts[owner].arrays and not gaps:
            admission.coding[f"fills.{owner}"] = means[0 if by_columns else at, None, side]
    return _holding(joint, picks), scaling


def for_model(
    admission: Admission, shape: tuple[int, ...], scaling: Scaling | None, observer: Observer
) -> Examples:
    """Examples that were admitted with a model's coding, in its shape and under its scaling."""
    party, job = admission.party, admission.job
    own, layouts = admission.agree(admission.read, observer)
    observer.stage("preparing the committed examples")
    joint = dataset.arrange(party, job, None, layouts)
    tables = layouts[first := next(iter(joint.sources))].form == "table"
    if np.prod(joint.shape) != np.prod(shape) or tables != (scaling is not None):
        admission.refuse(first, "or another owner has committed to examples that fit no such model")
    joint = replace(joint, shape=shape)
    if scaling is None:
        return Examples(as_committed(admission, joint), own, [])
    picks, columns = dict[int, Pick](), list[tuple[int | None, int]]()
    for owner, side in zip(joint.sources, _sides(joint), strict=True):
        table = features.table(admission, owner, None)
        values, far = standardizing.apply(table.columns, Scaling(*(x[side] for x in scaling)))
        if table.gaps is not None:
            values = _refilled(admission, owner, values, table.gaps)
            empty = is_zero(table.gaps.sum((0,)).plus(-values.shape[0]))
            far = far.product((-empty).plus(1), bound=1)
        dataset.refuse_far(far, owner, own)
        picks[owner] = values.__getitem__
        if joint.starts is None or not columns:
            columns += [(owner if joint.starts is None else None, x) for x in table.origins]
    alignment.gather(party, joint.sources, True, bool, "word that its values are in range")
    return Examples(_holding(joint, picks), own, columns)


def _refilled(admission: Admission, owner: int, values: Fixed, gaps: Fixed) -> Fixed:
    """With the model's fills. An owner that has none refuses a gap itself."""
    fills = admission.fills(owner)
    if fills is None or fills.shape[1] != values.shape[1]:
        fills = Fixed.public(admission.engine, np.zeros((1, values.shape[1])), values.scale)
    return standardizing.filled(values, gaps, fills)


def as_committed(admission: Admission, joint: Joint) -> Joint:
    """Features that are not standardized, each at the scale of its source."""
    form = admission.layouts[next(iter(joint.sources))].form
    if form in ("text", "images"):
        return _holding(joint, _prepared(admission, joint))
    if form == "table" and admission.fits_joint_means:
        admission.coding[FILLS] = _joint_means(admission, joint)
    picks = dict[int, Pick]()
    for owner, source in joint.sources.items():
        part = admission.parts[owner]
        pick: Pick = partial(part.rows, "features")
        pick = _numbers(admission, joint, owner) if form == "table" else pick
        picks[owner] = partial(_at_scale, pick, source.scale, form == "pixels")
    return _holding(joint, picks)


def _at_scale(pick: Pick, scale: int, pixels: bool, rows: Rows) -> Fixed:
    values = pick(rows)
    if not (pixels and scale):
        return values.rescale(scale)
    if scale < _WHOLE_FACTOR:
        return values.times(1 / 255, scale)
    return values.times((1 << scale) // 255).shifted(-scale)


def _joint_means(admission: Admission, joint: Joint) -> Fixed:
    """One row: the means of an imported model's table over all owners' training rows."""
    seen, _, _ = dataset.divide(admission.party, admission.job, admission.layouts, joint.starts)
    means, counts = [], []
    for owner, part in admission.parts.items():
        if "gaps" not in part.arrays:
            admission.refuse(owner, "has committed to no flags for its missing values")
        gaps, order = part.rows("gaps"), features.committed_places(admission, owner)
        means.append(standardizing.means(part.rows("numbers"), gaps, seen[owner])[:, order])
        counts.append(standardizing.counts(gaps, seen[owner])[:, order])
    return joint_mean(joined(means, 0), joined(counts, 0))[0][None]


def _numbers(admission: Admission, joint: Joint, owner: int) -> Pick:
    """An imported model's table, in the agreed order of columns and with its gaps filled."""
    party, job, part = admission.party, admission.job, admission.parts[owner]
    order = np.array(features.committed_places(admission, owner))
    if "gaps" not in part.arrays:
        return lambda rows: part.rows("numbers", rows)[:, order]
    if job.task != "train" or admission.fits_joint_means:
        gaps = part.rows("gaps")[:, order]
        return _refilled(admission, owner, part.rows("numbers")[:, order], gaps).__getitem__
    seen, _, _ = dataset.divide(party, job, admission.layouts, joint.starts)
    values, means = features.numbers(part, "numbers", seen[owner])
    assert means is not None
    admission.coding[f"fills.{owner}"] = means[:, order]
    return values[:, order].__getitem__


def _prepared(admission: Admission, joint: Joint) -> dict[int, Pick]:
    """Tokens and resized images are made by their owner, which commits to them in the run."""
    layouts, me = admission.layouts, admission.party.id
    items = {
        owner: Item(
            name="features",
            shape=(layouts[owner].rows, *x.shape),
            scale=x.scale,
            top=int(x.largest) << x.scale,
        )
        for owner, x in joint.sources.items()
    }

    def make(_: bytes) -> Plain:
        item, take, size = items[me], joint.sources[me].take, _PREPARED_AT_ONCE
        assert take is not None
        integers = blank(item.shape, np.int8)
        if not admission.engine.dry_run:
            batches = np.split(np.arange(item.shape[0]), range(size, item.shape[0], size))
            integers = np.concatenate([encoding.fixed_point(take(x), item) for x in batches])
        return Plain({item.name: Array(integers, item.scale, item.top)})

    for owner, item in items.items():
        admission.make_room(item.size, owner)
    held = admission.admit(f"prepared {admission.job.task}", list(items), make)
    for owner, item in items.items():
        if held[owner].record.items != (item,):
            admission.refuse(owner, "has prepared its examples otherwise than it declared")
    return {owner: x.values["features"].__getitem__ for owner, x in held.items()}
