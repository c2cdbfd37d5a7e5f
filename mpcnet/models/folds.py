"""Cross-validation: a model for each fold, trained on the other folds' rows in shared rounds."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.data.dataset import Dataset
from mpcnet.errors import ConvergenceError
from mpcnet.ml.training import shuffled
from mpcnet.models.context import RunContext
from mpcnet.models.fitting import Fitted
from mpcnet.models.kind import ModelKind
from mpcnet.models.saved_model import Trained
from mpcnet.observer import Observer
from mpcnet.online import Party

Fold = tuple[Trained, Dataset]


def of(job: Job, untrained: Trained, data: Dataset) -> list[Fold]:
    """For each fold, a copy of the model and the examples with that fold held out."""
    count, folds = job.data_section.folds or 0, []
    order = data.training[shuffled(len(data.training), job.train.seed, "folds", 0)]
    planned = data.layouts[job.data_section.owners[0]].planned_rows
    for at in range(count):
        held_out = np.sort(order[at::count])
        # A run from a store pads the rows to those that were planned for this fold.
        padding = {"planned_rows": planned - len(range(at, planned, count))}
        layouts = {owner: x.model_copy(update=padding) for owner, x in data.layouts.items()}
        training = np.setdiff1d(order, held_out)
        model = replace(untrained, module=copy.deepcopy(untrained.module))
        folds.append((model, replace(data, training=training, held_out=held_out, layouts=layouts)))
    return folds


class _Progress(Observer):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def progress(self, done: int, total: int, activity: str = "training") -> None:
        self._observer.progress(done, total, "cross-validating")


def fit(
    party: Party, job: Job, kind: ModelKind, folds: list[Fold], context: RunContext
) -> list[Fitted]:
    """Train the folds' models in this process, with no checkpoints. The last shows its progress."""
    contexts = [RunContext() for _ in folds[1:]] + [RunContext(_Progress(context.observer))]
    phases = dict(party.phases)  # to which each fold would add all that is done beside it
    tasks = (partial(kind.fit, party, job, *x, own) for x, own in zip(folds, contexts, strict=True))
    try:
        fits: list[Fitted] = party.engine.together(*tasks)
    except ConvergenceError as error:
        cause = "the fit on all rows has converged, but that without one of data.folds has not"
        raise ConvergenceError(f"{cause}; use more folds or none. In that fold, {error}") from None
    party.phases.clear()
    party.phases.update(phases)
    return fits
