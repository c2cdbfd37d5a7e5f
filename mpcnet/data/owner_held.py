"""Examples that stay with their owners. Only the scaling is shared ahead, and each batch on use."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from mpcnet.data import weights
from mpcnet.data.batches import JointRows, OwnerValues, joined
from mpcnet.data.dataset import FILLS
from mpcnet.data.labels import Labels
from mpcnet.data.own_data import Rows
from mpcnet.data.source import DataSource
from mpcnet.ml import scaling
from mpcnet.ml.scaling import REACH, Floats, Moments, Scaling
from mpcnet.online.fixed import Fixed


class OwnerHeld(DataSource):
    """Each owner standardizes its table in the clear, and a secret affine map joins the scales."""

    def _fit(self, joint: JointRows, standardize: bool) -> tuple[JointRows, Scaling | None]:
        fitted = None
        if standardize and self.form == "table" and self.features != "keys":
            joint, fitted = self._standardize(joint, self.table, label=False)
        elif joint.fills is not None:
            joint = replace(joint, fills=self._joint_means(joint))
        if joint.fills is not None:
            self.coding[FILLS] = joint.fills
        return joint, fitted

    def _class_labels(
        self, classes: list[str], places: Mapping[str, int] | None
    ) -> dict[int, OwnerValues]:
        labels = self.own.labels if self.own else None
        take = self._among(labels, classes).__getitem__ if isinstance(labels, Labels) else None
        return dict.fromkeys(self.labelled, OwnerValues((), 0, len(classes) - 1, take))

    def _measurements(
        self, blank: JointRows, standardize: bool
    ) -> tuple[JointRows, Scaling | None]:
        values = self.own.labels if self.own else None
        assert not isinstance(values, Labels)
        take = None if values is None else values.__getitem__
        source = OwnerValues((1,), self.engine.precision, REACH + 1, take)
        labels = replace(blank, sources=dict.fromkeys(self.labelled, source))
        return self._standardize(labels, values, label=True) if standardize else (labels, None)

    def _training_weights(self, owner: int, rows: Rows) -> weights.OwnerWeights:
        own = self.own.weights if self.own and owner == self.party.id else None
        return weights.share(self.engine, owner, len(rows), None if own is None else own[rows])

    def _among(self, labels: Labels, classes: list[str]) -> Rows:
        return labels.among(classes)

    def _joint_means(self, joint: JointRows) -> Fixed:
        """The means of an unscaled table over all owners' training rows, as one row."""
        engine, training, own, counts = self.engine, self.partition.by_owner, None, None
        if self.table is not None:
            own, counts = scaling.column_means(self.table[training[self.party.id]])
        (width,), scale = next(iter(joint.sources.values())).shape, engine.precision
        first, *rest = engine.together(
            *(
                partial(Fixed.input, engine, owner, (width,), own, scale, engine.bound)
                for owner in joint.sources
            )
        )
        rows = {owner: len(some) for owner, some in training.items()}
        means, _ = scaling.joint_mean(
            first.stack(*rest), scaling.share_counts(engine, rows, width, counts)
        )
        return means[None]

    def _standardize(
        self, joint: JointRows, values: Floats | None, *, label: bool
    ) -> tuple[JointRows, Scaling]:
        """Standardize the columns by the training rows. `values` are this party's part of them."""
        engine, training, moments, counted = self.engine, self.partition.by_owner, None, None
        offload, me = engine.channel.offload, self.party.id
        if values is not None and joint.fills is not None:
            counted = offload(scaling.moments_with_gaps, values, training[me])
            moments = counted[0]
        elif values is not None:
            moments = offload(Moments.of, values, training[me], label)
            if label:
                moments = moments.never_constant()
            elif joint.starts is None:
                moments = moments.without_constants()
        counts, affine = {owner: len(rows) for owner, rows in training.items()}, None
        if joint.starts is None:
            scalings = [
                scaling.share_scaling(engine, owner, x.shape[0], moments if owner == me else None)
                for owner, x in joint.sources.items()
            ]
            whole = Scaling(*(joined(parts, 0) for parts in zip(*scalings, strict=True)))
        else:
            whole, factors, shifts = (
                scaling.pool(engine, counts, joint.shape[0], moments)
                if joint.fills is None
                else scaling.pool_with_gaps(engine, counts, joint.shape[0], counted)
            )
            affine = factors, shifts
        take = _standardized(values, moments)
        sources = {owner: replace(source, take=take) for owner, source in joint.sources.items()}
        return replace(joint, sources=sources, affine=affine), whole

    def _for_model(self, shape: tuple[int, ...], saved: Scaling | None) -> JointRows:
        """Each owner brings its table within ±1, and the saved scaling follows in secret."""
        joint, values = self.arrange(), self.table
        if saved is None:
            return joint
        moments = None if values is None else Moments.of_range(values)
        take = _standardized(values, moments)
        sources, factors, shifts = {}, [], []
        for owner, side in joint.sides().items():
            part = Scaling(*(x[side] for x in saved))
            if joint.fills is not None:  # a column without any value must not count as far from 0
                present = None if values is None else ~np.isnan(values).all(0)
                flags = Fixed.input(self.engine, owner, part.center.shape, present, 0, 1)
                part = part._replace(center=part.center.product(flags))
            mine = moments if owner == self.party.id else None
            factor, shift, far = scaling.rejoin(part, owner, mine)
            self._refuse_far(far, owner)
            source = joint.sources[owner]
            sources[owner] = replace(source, scale=scaling.RANGE_SCALE, largest=1, take=take)
            factors.append(factor if joint.starts is None else factor[None])
            shifts.append(shift if joint.starts is None else shift[None])
        affine = joined(factors, 0), joined(shifts, 0)
        return replace(joint, sources=sources, affine=affine)


def _standardized(
    values: Floats | None, moments: Moments | None
) -> Callable[[Rows], Floats] | None:
    """A function that gives an owner's rows by its own moments. It clips only held-out values."""
    if values is None or moments is None:
        return None
    return lambda rows: moments.standardize(values[rows]).clip(-REACH, REACH)
