"""Boosted trees on the owners' tables: binning by either split, training, and revealing."""

from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from mpcnet.commitments import ledger
from mpcnet.config.job_file import Job
from mpcnet.config.yaml_file import Fault
from mpcnet.data.batches import JointRows, joined
from mpcnet.data.dataset import Dataset, padded_rows
from mpcnet.data.own_data import OwnExamples
from mpcnet.kernels.jit import Words
from mpcnet.ml import estimating, scaling
from mpcnet.ml.trees import binning, forest, keys, settings
from mpcnet.ml.trees.boosting import Booster
from mpcnet.ml.trees.forest import Forest
from mpcnet.ml.trees.table import Cuts, Table
from mpcnet.models import clear_model, feature_names
from mpcnet.models.checkpoints.checkpointer import Checkpointer
from mpcnet.models.context import RunContext
from mpcnet.models.description import Description, outputs_for
from mpcnet.models.fitting import Fitted
from mpcnet.models.kind import ModelKind
from mpcnet.models.saved_model import Trained
from mpcnet.models.trees import model_json
from mpcnet.online import Party, Tensor
from mpcnet.online.dispatch import call
from mpcnet.online.fixed import Fixed

MAX_TREE_CLASSES = 100
MAX_LEAF_VALUES = 100_000_000  # leaves times outputs


class TreesDescription(Description):
    """Each round of boosting gave a tree for each output."""

    rounds: Annotated[int, Field(ge=1, le=settings.MAX_ESTIMATORS)]
    depth: Annotated[int, Field(ge=1, le=settings.MAX_TREE_DEPTH)]

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if _leaf_values(self.rounds, self.depth, self.outputs) > MAX_LEAF_VALUES:
            raise ValueError("the trees are too large")
        return self

    def build(self) -> Forest:
        trees = self.rounds * self.outputs
        return Forest(self.shape[0], trees, self.depth, self.outputs, keys.MISSING)

    @property
    def rows_at_once(self) -> int:
        return forest.rows_at_once(self.rounds * self.outputs, 1 << self.depth)

    def ends(self, job: Job) -> tuple[dict[str, slice], str | None]:
        """Trees take raw features as they are."""
        return {}, None


def _leaf_values(rounds: int, depth: int, outputs: int) -> int:
    return rounds * outputs**2 << depth


class BoostedTrees(ModelKind):
    description = TreesDescription

    def validate(self, job: Job) -> None:
        if job.model.owner is not None:
            problem = "has no use, as boosting starts from no trees; to run an owner's own trees"
            raise Fault(("model", "owner"), f"{problem}, set `kind: imported`")
        if job.loss not in ("cross_entropy", "mse"):
            raise Fault(("train", "loss"), "must be cross_entropy or mse for boosted trees")

    def describe(self, job: Job, data: Dataset) -> TreesDescription:
        rounds, depth, count = job.model.n_estimators, job.model.max_depth, len(data.classes or ())
        if count > MAX_TREE_CLASSES:
            problem = f"has {count:,} classes, and boosted trees take at most {MAX_TREE_CLASSES}"
            raise Fault(("data", "label"), f"{problem}; to predict a number, set `train.loss: mse`")
        if (values := _leaf_values(rounds, depth, outputs_for(data.classes))) > MAX_LEAF_VALUES:
            problem = (
                f"gives {values:,} values in the leaves, over the limit of {MAX_LEAF_VALUES:,}"
            )
            raise Fault(("model", "n_estimators"), f"{problem}; lower it, or model.max_depth")
        return TreesDescription(
            kind=job.model.kind,
            form=data.form,
            shape=data.features.shape,
            classes=data.classes,
            rounds=rounds,
            depth=depth,
        )

    def fit(
        self, party: Party, job: Job, model: Trained, data: Dataset, context: RunContext
    ) -> Fitted:
        engine, classes = party.engine, len(data.classes) if data.classes else None
        chosen = settings.chosen(vars(job.model), classes, job.data_section.min_group)
        gaps = job.data_section.missing_in("keys") == "keep"
        cuts, count = Cuts(data.indicators, chosen.max_bins, gaps), len(data.training)
        rows = np.resize(data.training, padded_rows(job, data))
        context.observer.stage("binning the features")
        with party.phase("load"):
            table = _table(data.features.part(rows), count, cuts, job.train.seed)
            booster = Booster(table, chosen, *_targets(job, data, rows, count), count)
        with party.phase("train"):
            every, products = job.train.checkpoint_every, len(rows) * len(cuts) << chosen.max_depth
            pace = Checkpointer(engine, context.checkpoints, products, every)
            booster.fit(pace, context.observer.progress)
            assert isinstance(model.module, Forest)
            booster.load_into(model.module)
        return Fitted({"steps": chosen.n_estimators}, importances=booster.importances())

    def reveal(
        self, party: Party, job: Job, model: Trained, data: Dataset, own: OwnExamples | None
    ) -> dict[str, bytes]:
        about = model_json.About(features=data.features.shape[0], classes=data.classes)
        if book := ledger.of(party):
            book.facts[model_json.FACT] = about.model_dump(mode="json")
        state, to, unit = model.module.state_dict(), job.reveal.model, None
        leaves = state["leaf"].fixed.sum((2,)).rearrange(np.transpose)  # a tree has one output
        if model.label_scaling is not None:
            unit, first = scaling.label_unit(model.label_scaling), np.arange(leaves.shape[1]) == 0
            # At a finer scale, the dither would be too small to hide the leaves' grid.
            leaves += model.label_scaling.center.rescale(leaves.scale).times(first)
        # Any other leaf of a first tree would show the constant that boosting started from.
        assert isinstance(model.module, Forest)
        leaves = leaves.select(model.module.reachable()).rearrange(np.transpose)
        opened = {**clear_model.open_parts(leaves, unit, to, model_json.LEAVES)}
        for name, what in model_json.TESTS.items():
            opened |= clear_model.open_parts(state[name].fixed, None, to, what)
        files = feature_names.file(party, job, data, own)
        if party.id not in to:
            return {}
        return {model_json.FILE: about.encode(opened), **files}


def _targets(job: Job, data: Dataset, rows: np.ndarray, count: int) -> tuple[Tensor, Tensor | None]:
    """The rows' one-hot classes or their numbers, and their weights. The first `count` are real."""
    targets, weights = data.labels[rows], None if data.weights is None else data.weights[rows]
    if data.classes is None:
        return targets, weights
    targets = call("one_hot", targets, len(data.classes))
    if job.train.balanced:
        real = Tensor(targets.fixed.times((np.arange(len(rows)) < count)[:, None]), targets.dtype)
        each = targets @ estimating.balanced(real, weights)
        weights = each if weights is None else each * weights
    return targets, weights


def _table(features: JointRows, count: int, cuts: Cuts, seed: int) -> Table:
    """An owner that has whole columns bins them in the clear, unless they are committed."""
    if features.starts is not None or any(x.held for x in features.sources.values()):
        return Table.of_secrets(
            lambda x: features[x].fixed, len(features), cuts, keys.MISSING, seed
        )
    engine, me = features.engine, features.engine.channel.id
    sides = features.sides().items()
    parts = {owner: Cuts(cuts.indicators[x], cuts.bins, cuts.missing) for owner, x in sides}

    def own(rows: slice) -> np.ndarray:
        take = features.sources[me].take
        assert take is not None
        return np.asarray(take(features.rows[rows]))

    @cache
    def thresholds() -> np.ndarray:
        mine = parts[me]
        numbers = own(slice(count))[:, ~mine.indicators]
        found = binning.in_the_clear(numbers, cuts.bins, keys.MISSING)
        return np.asarray(mine.spread(found) + mine.others(keys.MISSING))

    def shared(rows: tuple[int, ...], compute: Callable[[], np.ndarray], bound: int) -> Fixed:
        """All owners' columns side by side. A dry run does not `compute` this party's."""

        def words() -> Words:
            return np.ascontiguousarray(compute(), np.int64).view(np.uint64)

        def part(owner: int) -> Fixed:
            shape = *rows, len(parts[owner])
            given = engine.protocol.local_words(shape, words) if owner == me else None
            return Fixed.of_words(engine, owner, shape, given, 0, bound)

        return joined(engine.together(*(partial(part, owner) for owner in parts)))

    def block(rows: slice) -> Fixed:
        size = rows.stop - rows.start
        below = shared((size,), lambda: own(rows)[:, parts[me].feature] < thresholds(), 1)
        if engine.monitor.distrusts:
            # Else a split could send other rows left than it has counted, and so only one.
            later = np.flatnonzero(cuts.place)
            engine.monitor.ordered(below[:, later - 1], below[:, later])
        return below

    edges = shared((), partial(engine.channel.offload, thresholds), keys.MISSING)
    return Table(cuts, edges, len(features), block)
