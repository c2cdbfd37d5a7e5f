"""The joint examples of a job with `commit: true`: computed from the checked shares.

No owner shares a cell again. A table is standardized once, and a batch is some of its rows. Pixels
and other arrays are held just as they were committed, and are never copied whole.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mpcnet.commitments import encoding, features, standardizing
from mpcnet.commitments.checked_source import CheckedSource, is_zero
from mpcnet.commitments.records import Array, Item, Plain
from mpcnet.commitments.standardizing import Columns
from mpcnet.config import class_names
from mpcnet.data import alignment
from mpcnet.data.batches import JointRows, OwnerValues, joined
from mpcnet.data.dataset import FILLS
from mpcnet.data.own_data import Rows
from mpcnet.data.weights import OwnerWeights
from mpcnet.ml.scaling import REACH, Scaling, joint_mean
from mpcnet.online.fixed import Fixed

Pick = Callable[[Rows], Fixed]

_WHOLE_FACTOR = 16  # the precision from which a whole factor divides by 255 to within 2⁻¹⁶
_PREPARED_AT_ONCE = 64  # examples


class Committed(CheckedSource):
    """For a table, `origins` has each feature's owner and the number of its column there.

    The owner is None for a column that all have. `for_model` and `unscaled` set it.
    """

    origins: Sequence[tuple[int | None, int]] = ()

    def _fit(self, joint: JointRows, standardize: bool) -> tuple[JointRows, Scaling | None]:
        if not standardize:
            return joint, None
        training = self.partition.by_owner
        self._check_spreads(training.get(self.party.id, self.partition.training))
        features.agree_on_categories(self)
        for owner in (x for x in self.layouts if x not in joint.sources):
            features.one_hot(self, owner, training[owner])  # which checks that it has no features
        if self.features == "keys":
            return self._keys(joint, training), None
        if self.form == "table":
            return self._standardized(joint)
        return self.unscaled(joint), None

    def _check_spreads(self, training: Rows) -> None:
        features.check_spreads(self, training)

    def _class_labels(
        self, classes: list[str], places: Mapping[str, int] | None
    ) -> dict[int, OwnerValues]:
        places = places or {class_names.key(name): place for place, name in enumerate(classes)}
        return self._label_sources([features.classes_of(self, x, places) for x in self.labelled])

    def _measurements(
        self, blank: JointRows, standardize: bool
    ) -> tuple[JointRows, Scaling | None]:
        parts, scaling = [self.parts[owner] for owner in self.labelled], None
        if standardize:
            tables = [features.floating(part, "labels", None) for part in parts]
            training = [self.partition.by_owner[owner] for owner in self.labelled]
            values, _, scaling = standardizing.fit(tables, training, label=True)
        else:
            values = [part.rows("labels") for part in parts]
        return replace(blank, sources=self._label_sources(values)), scaling

    def _training_weights(self, owner: int, rows: Rows) -> OwnerWeights:
        part = self.parts[owner]
        return OwnerWeights(part.rows("weights", rows)[:, 0], part.arrays["weights.exponents"][0])

    def _times(self) -> dict[int, OwnerValues]:
        return self._label_sources([self.parts[owner].rows("times") for owner in self.labelled])

    def _references(self) -> Fixed | None:
        """They follow from the commitments, so no owner's word is taken."""
        firsts = [x != y for x, y in zip(self.origins, [None, *self.origins], strict=False)]
        flags = np.logical_and(firsts, self._indicators())
        return Fixed.public(self.engine, flags, 0) if self.origins else None

    def _label_sources(self, values: Sequence[Fixed]) -> dict[int, OwnerValues]:
        return {
            owner: OwnerValues(x.shape[1:], x.scale, REACH + 1, None, x.__getitem__)
            for owner, x in zip(self.labelled, values, strict=True)
        }

    def _standardized(self, joint: JointRows) -> tuple[JointRows, Scaling]:
        training = self.partition.by_owner
        made = [features.table(self, owner, training[owner]) for owner in joint.sources]
        tables, gaps = [x.columns for x in made], [x.gaps for x in made if x.gaps is not None]
        rows, picks = [training[owner] for owner in joint.sources], dict[int, Pick]()
        whose = joint.sources if joint.starts is None else [None]
        self.origins = [(x, at) for x, one in zip(whose, made, strict=False) for at in one.origins]
        if by_columns := joint.starts is None:
            tables, rows = [Columns(*map(joined, zip(*tables, strict=True)))], rows[:1]
        values, means, scaling = standardizing.fit(tables, rows, gaps)
        if gaps:
            assert joint.fills is not None
            self.coding[FILLS] = joint.fills
            values = [standardizing.filled(*x, joint.fills) for x in zip(values, gaps, strict=True)]
        for at, (owner, side) in enumerate(joint.sides().items()):
            picks[owner] = values[0 if by_columns else at][:, side].__getitem__
            if "gaps" in self.parts[owner].arrays and not gaps:
                self.coding[f"fills.{owner}"] = means[0 if by_columns else at, None, side]
        return _holding(joint, picks), scaling

    def _keys(self, joint: JointRows, training: Mapping[int, Rows]) -> JointRows:
        picks, origins = dict[int, Pick](), list[tuple[int | None, int]]()
        for owner in joint.sources:
            values, columns = features.table_of_keys(self, owner, training.get(owner))
            picks[owner] = values.__getitem__
            if joint.starts is None or not origins:
                origins += [(owner if joint.starts is None else None, x) for x in columns]
        self.origins = origins
        return _holding(joint, picks)

    def _indicators(self) -> list[bool]:
        """They follow from the commitments, so no owner's word is taken."""
        known = {owner: self.categories(owner) for owner in self.data.owners}
        first = self.data.owners[0]
        return [x in known[first if owner is None else owner] for owner, x in self.origins]

    def _for_model(self, shape: tuple[int, ...], saved: Scaling | None) -> JointRows:
        joint, scaled = self.arrange(), self.form == "table" and self.features != "keys"
        if np.prod(joint.shape) != np.prod(shape) or scaled != (saved is not None):
            problem = "or another owner has committed to examples that fit no such model"
            self.refuse(next(iter(joint.sources)), problem)
        if self.features == "keys":
            return self._keys(joint, {})
        if saved is None:
            return self.unscaled(joint)
        picks, origins = dict[int, Pick](), list[tuple[int | None, int]]()
        for owner, side in joint.sides().items():
            table = features.table(self, owner, None)
            values, far = standardizing.apply(table.columns, Scaling(*(x[side] for x in saved)))
            if table.gaps is not None:
                values = self._refilled(owner, values, table.gaps)
                empty = is_zero(table.gaps.sum((0,)).plus(-values.shape[0]))
                far = far.product((-empty).plus(1), bound=1)
            self._refuse_far(far, owner)
            picks[owner] = values.__getitem__
            if joint.starts is None or not origins:
                origins += [(owner if joint.starts is None else None, x) for x in table.origins]
        alignment.gather(self.party, joint.sources, True, bool, "word that its values are in range")
        self.origins = origins
        return _holding(joint, picks)

    def _refilled(self, owner: int, values: Fixed, gaps: Fixed) -> Fixed:
        """The values with the model's fills in their gaps. An owner without any refuses a gap."""
        fills = self.fills(owner)
        if fills is None or fills.shape[1] != values.shape[1]:
            fills = Fixed.public(self.engine, np.zeros((1, values.shape[1])), values.scale)
        return standardizing.filled(values, gaps, fills)

    def unscaled(self, arranged: JointRows) -> JointRows:
        """The committed values, each at the scale of its source."""
        if self.form in ("text", "images"):
            return _holding(arranged, self._prepared(arranged))
        if self.form == "table" and self.fits_joint_means:
            self.coding[FILLS] = self._joint_means()
        if self.form == "table":  # each feature is a column
            widths = {x: source.shape[0] for x, source in arranged.sources.items()}
            whose = widths if arranged.starts is None else {None: max(widths.values())}
            self.origins = [(x, column) for x, width in whose.items() for column in range(width)]
        picks = dict[int, Pick]()
        for owner, source in arranged.sources.items():
            pick: Pick = partial(self.parts[owner].rows, "features")
            pick = self._numbers(owner) if self.form == "table" else pick
            picks[owner] = partial(_at_scale, pick, source.scale, self.form == "pixels")
        return _holding(arranged, picks)

    def _joint_means(self) -> Fixed:
        """The means of an imported model's table over all owners' training rows, as one row."""
        training, means, counts = self.partition.by_owner, [], []
        for owner, part in self.parts.items():
            if "gaps" not in part.arrays:
                self.refuse(owner, "has committed to no flags for its missing values")
            gaps, order = part.rows("gaps"), features.committed_places(self, owner)
            means.append(standardizing.means(part.rows("numbers"), gaps, training[owner])[:, order])
            counts.append(standardizing.counts(gaps, training[owner])[:, order])
        return joint_mean(joined(means, 0), joined(counts, 0))[0][None]

    def _numbers(self, owner: int) -> Pick:
        """An imported model's table, in the agreed order of columns and with its gaps filled."""
        part, order = self.parts[owner], np.array(features.committed_places(self, owner))
        if "gaps" not in part.arrays:
            return lambda rows: part.rows("numbers", rows)[:, order]
        if not self.job.trains or self.fits_joint_means:
            gaps = part.rows("gaps")[:, order]
            return self._refilled(owner, part.rows("numbers")[:, order], gaps).__getitem__
        values, means = features.numbers(part, "numbers", self.partition.by_owner[owner])
        assert means is not None
        self.coding[f"fills.{owner}"] = means[:, order]
        return values[:, order].__getitem__

    def _prepared(self, joint: JointRows) -> dict[int, Pick]:
        """Tokens and resized images are made by their owner, which commits to them in the run."""
        items = {
            owner: Item(
                name="features",
                shape=(self.layouts[owner].rows, *x.shape),
                scale=x.scale,
                top=int(x.largest) << x.scale,
            )
            for owner, x in joint.sources.items()
        }

        def make(_: bytes) -> Plain:
            item = items[self.party.id]
            integers = self._integers(joint.sources[self.party.id], item)
            return Plain({item.name: Array(integers, item.scale, item.top)})

        for owner, item in items.items():
            self.require_memory(item.size, owner)
        held = self.admit(f"prepared {self.job.task}", list(items), make)
        for owner, item in items.items():
            if held[owner].record.items != (item,):
                self.refuse(owner, "has prepared its examples otherwise than it declared")
        return {owner: x.values["features"].__getitem__ for owner, x in held.items()}

    def _integers(self, source: OwnerValues, item: Item) -> np.ndarray:
        """All of this owner's prepared examples, in fixed point."""
        assert source.take is not None
        count, size = item.shape[0], _PREPARED_AT_ONCE
        batches = np.split(np.arange(count), range(size, count, size))
        return np.concatenate([encoding.fixed_point(source.take(x), item) for x in batches])


def _holding(joint: JointRows, picks: Mapping[int, Pick]) -> JointRows:
    sources = {x: replace(source, take=None, held=picks[x]) for x, source in joint.sources.items()}
    return replace(joint, sources=sources, fills=None)


def _at_scale(pick: Pick, scale: int, pixels: bool, rows: Rows) -> Fixed:
    values = pick(rows)
    if not (pixels and scale):
        return values.rescale(scale)
    if scale < _WHOLE_FACTOR:
        return values.times(1 / 255, scale)
    return values.times((1 << scale) // 255).shifted(-scale)
