"""`task: train`: fit a model on the joint examples, and open what the job names."""

import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mpcnet.commitments.owner import Make
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.config.yaml_file import Fault
from mpcnet.data import own_data
from mpcnet.data.dataset import Dataset
from mpcnet.data.names import entitled
from mpcnet.data.own_data import OwnExamples, Rows
from mpcnet.ml import metrics, scaling
from mpcnet.models import (
    clear_model,
    curves,
    feature_names,
    fitting,
    folds,
    predictions_file,
    underfitting,
)
from mpcnet.models.context import Outcome, RunContext
from mpcnet.models.evaluation import metric_names, problem_of, reported
from mpcnet.models.parallel import predicting
from mpcnet.models.registry import kind_of
from mpcnet.models.saved_model import Trained
from mpcnet.online import Party, Tensor
from mpcnet.online.dispatch import call
from mpcnet.online.fixed import Fixed
from mpcnet.tasks.committed_inputs import of_owner


@dataclass(frozen=True, repr=False)
class Inputs:
    own: OwnExamples | None
    brought: Any = None  # at the model's owner, what `ModelKind.read` returned


def load(job: Job, party_file: PartyFile) -> Inputs:
    """Read and check this party's files. It needs no peer."""
    kind, own = kind_of(job), None
    if party_file.id in job.data_section.owners:
        own = own_data.read(job, party_file, job.data_section.label, job.model.spec.features)
    return Inputs(own, kind.read(party_file) if party_file.id == job.model.owner else None)


def makers(job: Job, party_file: PartyFile, inputs: Inputs | None = None) -> dict[str, Make]:
    loaded, features = inputs or load(job, party_file), job.model.spec.features
    return of_owner(job, loaded.own, loaded.brought, features=features, quickly=bool(inputs))


def run(party: Party, job: Job, inputs: Inputs, context: RunContext) -> Outcome:
    kind = kind_of(job)
    try:
        model, data, own, entries = kind.build(party, job, inputs.own, inputs.brought, context)
        names = metric_names(job, data.classes)
    except Fault as fault:
        party.engine.fail_together(job.error(fault.key, str(fault)))
    known = job.data_section.classes or party.id in entitled(job, party.engine.channel)
    classes = {"classes": data.classes if known else None, "class_count": len(data.classes or ())}
    untrained = folds.of(job, model, data) if job.data_section.folds else []
    fitted = kind.fit(party, job, model, data, context)
    inferred = fitted.inference(own) if fitted.inference else {}  # before the workers move on
    report = {"rows": len(data.features), **classes, **entries, **fitted.report}
    files, measured = Outcome({}, {})
    if untrained:
        with party.phase("cross-validate"):
            each = folds.fit(party, job, kind, untrained, context)
            files, measured = _cross_validated(job, untrained, each, names)
    elif job.reveal.metrics:
        context.observer.stage("evaluating")
        with party.phase("evaluate"):
            files, measured = _evaluate(job, model, data, names, fitted, context)
    with party.phase("save"):
        files |= kind.save(party, job, model, data, own, context)
        if job.reveal.importances and fitted.importances:
            files |= _importances(party, job, data, own, fitted.importances())
    return Outcome(files | inferred, report | measured)


def _importances(
    party: Party, job: Job, data: Dataset, own: OwnExamples | None, shares: Fixed
) -> dict[str, bytes]:
    """`importances.csv` at those who get it, with the most important feature first."""
    to = job.reveal.importances
    values = clear_model.open_scaled(shares, None, to, "the features' importances")
    features = feature_names.gathered(party, job, data, own, to)
    if values is None:
        return {}
    order = np.argsort(-values, kind="stable")
    columns = feature_names.columns([features[at] for at in order])
    importance = ["importance", *(f"{x:.5f}" for x in values[order].clip(0, 1))]
    return {"importances.csv": predictions_file.encode([*columns, importance])}


def _outputs(model: Trained, data: Dataset, rows: Rows, workers: Any) -> tuple[Tensor, Tensor]:
    """The model's outputs for these rows, and their labels."""
    targets, size = data.labels[rows], model.architecture.rows_at_once
    return predicting.outputs(model.module, data.features.part(rows), size, workers), targets


def _evaluate(
    job: Job,
    model: Trained,
    data: Dataset,
    names: tuple[str, ...],
    fitted: fitting.Fitted,
    context: RunContext,
) -> Outcome:
    rows, source, to = data.training, "train", job.reveal.metrics
    if len(data.held_out):
        rows, source = data.held_out, "test" if job.data_section.holdout is None else "holdout"
    outputs, targets = _outputs(model, data, rows, context.workers)
    own = fitted.measure and fitted.measure(outputs, rows, names)
    values = reported(own or _scores(job, model, outputs, targets, names, problem_of(data.classes)))
    report = {"metrics": values, "metrics_on": source} if values else {}
    files = curves.files(job, names, outputs, targets)
    if not fitted.minibatches:
        return Outcome(files, report)
    steps, earlier = fitting.epochs_of(job, len(data.training)).total, None
    places = underfitting.sample(len(rows), steps * job.train.batch_size)
    if fitted.snapshot is not None:
        features, size = data.features.part(rows[places]), model.architecture.rows_at_once
        with underfitting.rewound(model.module, fitted.snapshot):
            earlier = predicting.outputs(model.module, features, size, context.workers)
    bits = underfitting.verdicts(job, outputs, targets, places, earlier)
    if (opened := bits.reveal(to, name=underfitting.WHAT)) is not None:
        report |= {"warnings": underfitting.warnings(job, opened)}
    return Outcome(files, report)


def _cross_validated(
    job: Job, trained: list[folds.Fold], fits: list[fitting.Fitted], names: tuple[str, ...]
) -> Outcome:
    """Each fold's metrics and their means. The curves are those of all folds' rows together."""

    def measure(
        model: Trained, data: Dataset, fitted: fitting.Fitted
    ) -> tuple[Tensor, Tensor, dict[str, float | None]]:
        outputs, targets = _outputs(model, data, data.held_out, None)
        own = fitted.measure and fitted.measure(outputs, data.held_out, names)
        scores = own or _scores(job, model, outputs, targets, names, problem_of(data.classes))
        return outputs, targets, reported(scores)

    together = trained[0][1].features.engine.together
    tasks = (partial(measure, *fold, fitted) for fold, fitted in zip(trained, fits, strict=True))
    *pooled, values = zip(*together(*tasks), strict=True)
    files = curves.files(job, names, *(call(np.concatenate, parts) for parts in pooled))
    by_fold = {name: [each[name] for each in values] for name in values[0]}
    means = {name: None if None in x else statistics.fmean(x) for name, x in by_fold.items()}
    report = {"metrics": means, "metrics_on": "folds", "fold_metrics": by_fold}
    return Outcome(files, report if means else {})


def _scores(
    job: Job, model: Trained, outputs: Tensor, targets: Tensor, names: tuple[str, ...], problem: str
) -> dict[str, Any]:
    """The metrics, at those who get them."""
    to, names = job.reveal.metrics, tuple(name for name in names if name not in curves.NAMES)
    if problem == "binary" and outputs.shape[1] == 2:
        outputs = outputs[:, 1] - outputs[:, 0]
    if model.label_scaling is None:
        scores = metrics.compute(names, outputs, targets, problem, job.top_k) if names else {}
        return {name: score.reveal(to, name=name) for name, score in scores.items()}
    # An error is opened in the label's own unit only, or it would tell the label's spread.
    needed = {name: "rmse" if name == "loss" else name for name in names}
    unit, found = scaling.label_unit(model.label_scaling), dict[str, Any]()
    for name, score in metrics.compute(needed.values(), outputs, targets, problem).items():
        if name == "r2":
            found[name] = score.reveal(to, name=name)
        else:
            found[name] = clear_model.open_scaled(score.fixed.reshape((1,)), unit, to, name)
    squared = None if found.get("rmse") is None else found["rmse"] ** 2
    return {name: squared if name == "loss" else found[name] for name in names}
