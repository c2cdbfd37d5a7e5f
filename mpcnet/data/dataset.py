"""From the owners' examples to joint ones, standardized, that are shared a batch at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.data import alignment
from mpcnet.data.batches import Joint, Source
from mpcnet.data.coding import Coding
from mpcnet.data.labels import Labels
from mpcnet.data.own_data import Form, Layout, Own, Rows
from mpcnet.errors import ConfigError, InputError
from mpcnet.ml import scaling
from mpcnet.ml.scaling import Floats, Moments, Scaling
from mpcnet.online import Party
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed

FILLS = "fills"  # in a secret coding: one row with the joint means, as the module takes them


@dataclass(frozen=True)
class Dataset:
    """The joint examples. Which rows are for training and which are held out is public."""

    features: Joint
    labels: Joint  # each row's place among the classes, or its standardized measurement
    training: Rows
    held_out: Rows
    layouts: dict[int, Layout]
    form: Form
    classes: list[str] | None
    scaling: Scaling | None  # of a table's features
    label_scaling: Scaling | None  # of measurements
    coding: Mapping[str, Fixed] = field(default_factory=dict)  # what is secret of a table's coding


def arrange(
    party: Party,
    job: Job,
    own: Own | None,
    layouts: dict[int, Layout],
    coding: Mapping[str, Fixed] | None = None,
) -> Joint:
    """The owners' features as they are, but for pixels, which are brought to 0..1.

    `coding` is a trained model's. In training the joint means start as 0, which is what they are
    once a table is standardized.
    """
    assert job.data is not None
    sources, counts = {}, [layout.rows for layout in layouts.values()]
    for owner, layout in layouts.items():
        if layout.width:
            largest = 1 if layout.form == "pixels" else scaling.REACH + 1
            divisor = 255 if layout.form == "pixels" else 1
            take = partial(_take, own.features, divisor) if own else None
            sources[owner] = Source(layout.shape, party.engine.precision, largest, take)
    starts = np.cumsum([0, *counts[:-1]]) if job.data.split == "rows" else None
    rows = np.arange(counts[0] if starts is None else sum(counts))
    shape, fills = alignment.example_shape(job, layouts), coding.get(FILLS) if coding else None
    if alignment.fits_joint_means(job) and layouts[next(iter(sources))].form == "table":
        fills = Fixed.public(party.engine, np.zeros((1, *shape)), party.engine.precision)
    return Joint(party.engine, sources, starts, rows, shape, fills=fills)


def _take(values: np.ndarray, divisor: int, rows: Rows) -> np.ndarray:
    return np.asarray(values[rows], np.float64) / divisor


def standardized(values: Floats | None, moments: Moments | None) -> Callable[[Rows], Floats] | None:
    """What gives an owner's rows by its own moments. Only a held-out value can be clipped."""
    if values is None or moments is None:
        return None
    return lambda rows: moments.standardize(values[rows]).clip(-scaling.REACH, scaling.REACH)


def table(own: Own | None) -> Floats | None:
    """An owner's features, if they stem from columns."""
    return own.features if own is not None and own.columns else None


def public_coding(job: Job, data: Dataset) -> Coding | None:
    """What all parties know of the coding of tables that are split by rows: all but the means."""
    assert job.data is not None
    layout = data.layouts[job.data.owners[0]]
    if not layout.columns:
        return None
    return Coding.of(layout.columns, layout.categories, job.data.missing, FILLS in data.coding)


def divide(
    party: Party, job: Job, layouts: dict[int, Layout], starts: Rows | None
) -> tuple[dict[int, Rows], Rows, Rows]:
    """Each owner's training rows among its own, and the joint training and held-out rows."""
    data = job.data
    assert data is not None
    if data.holdout is not None and all(layout.rows < 2 for layout in layouts.values()):
        party.engine.fail_together(ConfigError("data.holdout: there are too few rows; remove it"))
    by_rows = data.split == "rows"
    parts = {
        owner: alignment.divide(layout, data.holdout, job.train.seed, owner if by_rows else 0)
        for owner, layout in layouts.items()
    }
    blocks = list(zip([0] if starts is None else starts, parts.values(), strict=False))
    training, held_out = (_join(*(start + part[at] for start, part in blocks)) for at in (0, 1))
    return {owner: seen for owner, (seen, _) in parts.items()}, training, held_out


def refuse_far(far: Fixed, owner: int, own: Own | None) -> None:
    """Show an owner the flags of its features that a saved scaling cannot take. It stops at one."""
    flags = far.reveal([owner], f"which features of party {owner} are out of range")
    if flags is not None and own is not None and flags.any():
        raise InputError(
            f"{own.path}, column {own.columns[flags.argmax()]!r}: a value is over "
            f"{scaling.FAR:,} standard deviations from those that the model was trained on; "
            "correct it, or check the column's unit"
        )
    far.engine.monitor.input(far.assume(0))  # a cheat would not stop


def share(
    party: Party,
    job: Job,
    own: Own | None,
    layouts: dict[int, Layout],
    ready: Joint | None = None,
    classes: list[str] | None = None,
) -> Dataset:
    """Make the owners' examples one. Only their scaling is shared here.

    With features that are `ready`, nothing is standardized. `classes` are agreed unless given.
    """
    engine = party.engine
    features = arrange(party, job, own, layouts) if ready is None else ready
    seen, training, held_out = divide(party, job, layouts, features.starts)
    joint = label_scaling = None
    form = layouts[next(iter(features.sources))].form
    if form == "table" and ready is None:
        features, joint = _standardize(features, table(own), seen, label=False)
    elif features.fills is not None:
        features = replace(features, fills=_joint_means(features, table(own), seen))
    labels = own.labels if own else None
    if job.measured:
        raw = labels.__getitem__ if isinstance(labels, np.ndarray) else None
        source = Source((1,), engine.precision, scaling.REACH + 1, raw)
    else:
        classes = classes or alignment.agree_on_classes(party, job, own, layouts)
        take = None
        if isinstance(labels, Labels) and not engine.dry_run:
            take = labels.among(classes).__getitem__
        source = Source((), 0, len(classes) - 1, take)
    sources = {owner: source for owner, layout in layouts.items() if layout.labelled}
    targets = Joint(engine, sources, features.starts, features.rows, source.shape)
    if job.measured and ready is None:
        assert not isinstance(labels, Labels)
        targets, label_scaling = _standardize(targets, labels, seen, label=True)
    coding = {} if features.fills is None else {FILLS: features.fills}
    return Dataset(
        features, targets, training, held_out, layouts, form, classes, joint, label_scaling, coding
    )


def _joint_means(joint: Joint, values: Floats | None, seen: dict[int, Rows]) -> Fixed:
    """One row: the means of a table that is not standardized, over all owners' training rows."""
    engine, own, counts = joint.engine, None, None
    if values is not None:
        own, counts = scaling.column_means(values[seen[engine.channel.id]])
    (width,), scale = next(iter(joint.sources.values())).shape, engine.precision
    first, *rest = engine.together(
        *(
            partial(Fixed.input, engine, x, (width,), own, scale, engine.bound)
            for x in joint.sources
        )
    )
    rows = {owner: len(some) for owner, some in seen.items()}
    means, _ = scaling.joint_mean(
        first.stack(*rest), scaling.share_counts(engine, rows, width, counts)
    )
    return means[None]


def _standardize(
    joint: Joint, values: Floats | None, seen: dict[int, Rows], *, label: bool
) -> tuple[Joint, Scaling]:
    """Standardize columns by the training rows, which `seen` has for each owner."""
    engine, moments, counted = joint.engine, None, None
    if values is not None and joint.fills is not None:
        counted = engine.channel.offload(scaling.moments_with_gaps, values, seen[engine.channel.id])
        moments = counted[0]
    elif values is not None:
        moments = engine.channel.offload(Moments.of, values, seen[engine.channel.id], label)
        if label:
            moments = moments.never_constant()
        elif joint.starts is None:
            moments = moments.without_constants()
    counts, affine = {owner: len(rows) for owner, rows in seen.items()}, None
    if joint.starts is None:
        whole = _side_by_side(engine, joint, moments)
    else:
        whole, factors, shifts = (
            scaling.pool(engine, counts, joint.shape[0], moments)
            if joint.fills is None
            else scaling.pool_with_gaps(engine, counts, joint.shape[0], counted)
        )
        affine = factors, shifts
    take = standardized(values, moments)
    sources = {owner: replace(source, take=take) for owner, source in joint.sources.items()}
    return replace(joint, sources=sources, affine=affine), whole


def _side_by_side(engine: Engine, joint: Joint, moments: Moments | None) -> Scaling:
    scalings = [
        scaling.share_scaling(engine, owner, source.shape[0], mine)
        for owner, source in joint.sources.items()
        for mine in [moments if owner == engine.channel.id else None]
    ]
    return Scaling(*(concatenated(*parts) for parts in zip(*scalings, strict=True)))


def concatenated(first: Fixed, *rest: Fixed) -> Fixed:
    return first.linear(_join, *rest)


def _join(*parts: Any) -> Any:
    return np.concatenate(parts)
