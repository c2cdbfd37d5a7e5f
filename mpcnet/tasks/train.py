"""`task: train`: fit a model on the joint examples, and open what the job names."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mpcnet.commitments.owner import Make
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.config.yaml_file import Fault
from mpcnet.data import own_data
from mpcnet.data.dataset import Dataset
from mpcnet.data.names import entitled
from mpcnet.data.own_data import OwnExamples
from mpcnet.ml import metrics, scaling
from mpcnet.models import clear_model, feature_names, fitting, predictions_file, underfitting
from mpcnet.models.context import Outcome, RunContext
from mpcnet.models.evaluation import metric_names, problem_of, reported
from mpcnet.models.parallel import predicting
from mpcnet.models.registry import kind_of
from mpcnet.models.saved_model import Trained
from mpcnet.online import Party, Tensor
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
    fitted = kind.fit(party, job, model, data, context)
    report = {"rows": len(data.features), **classes, **entries, **fitted.report}
    if job.reveal.metrics:
        context.observer.stage("evaluating")
        with party.phase("evaluate"):
            report |= _evaluate(job, model, data, names, fitted, context)
    files = fitted.inference(own) if fitted.inference else {}
    with party.phase("save"):
        files |= kind.save(party, job, model, data, own, context)
        if job.reveal.importances and fitted.importances:
            files |= _importances(party, job, data, own, fitted.importances())
    return Outcome(files, report)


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


def _evaluate(
    job: Job,
    model: Trained,
    data: Dataset,
    names: tuple[str, ...],
    fitted: fitting.Fitted,
    context: RunContext,
) -> dict[str, Any]:
    rows, source, to = data.training, "train", job.reveal.metrics
    if len(data.held_out):
        rows, source = data.held_out, "test" if job.data_section.holdout is None else "holdout"
    targets, features = data.labels[rows], data.features.part(rows)
    size = model.architecture.rows_at_once
    outputs = predicting.outputs(model.module, features, size, context.workers)
    if fitted.measure:
        values = reported(fitted.measure(outputs, rows, names))
    else:
        values = reported(_scores(job, model, outputs, targets, names, problem_of(data.classes)))
    report = {"metrics": values, "metrics_on": source} if values else {}
    if not fitted.minibatches:
        return report
    steps, earlier = fitting.epochs_of(job, len(data.training)).total, None
    places = underfitting.sample(len(rows), steps * job.train.batch_size)
    if fitted.snapshot is not None:
        with underfitting.rewound(model.module, fitted.snapshot):
            earlier = predicting.outputs(model.module, features.part(places), size, context.workers)
    bits = underfitting.verdicts(job, outputs, targets, places, earlier)
    opened = bits.reveal(to, name=underfitting.WHAT)
    return report if opened is None else report | {"warnings": underfitting.warnings(job, opened)}


def _scores(
    job: Job, model: Trained, outputs: Tensor, targets: Tensor, names: tuple[str, ...], problem: str
) -> dict[str, Any]:
    """The metrics, at those who get them."""
    to = job.reveal.metrics
    if problem == "binary" and outputs.shape[1] == 2:
        outputs = outputs[:, 1] - outputs[:, 0]
    if model.label_scaling is None:
        scores = metrics.compute(names, outputs, targets, problem, job.top_k)
        return {name: score.reveal(to, name=name) for name, score in scores.items()}
    # The error is opened in the label's own unit only, or it would tell the label's spread.
    error, unit = metrics.rmse(outputs, targets), scaling.label_unit(model.label_scaling)
    root = clear_model.open_scaled(error.fixed.reshape((1,)), unit, to, "rmse")
    powers = {"rmse": 1, "loss": 2}
    return {name: None if root is None else root ** powers[name] for name in names}
