"""`task: train`: fit a model on the joint examples, and open what the job names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mpcnet.commitments.backends import data_source
from mpcnet.commitments.owning import Make
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.config.yaml_file import Fault
from mpcnet.data import own_data
from mpcnet.data.dataset import Dataset
from mpcnet.data.names import entitled
from mpcnet.data.own_data import Own
from mpcnet.ml import metrics, scaling
from mpcnet.models import clear_model, fitting, newton, saved_model, underfitting
from mpcnet.models.architecture import Architecture, check_batches
from mpcnet.models.clear_model import Weights
from mpcnet.models.context import Outcome, RunContext
from mpcnet.models.evaluation import metric_names, problem_of, reported
from mpcnet.models.imported.description import Brought, read_early
from mpcnet.models.parallel import predicting
from mpcnet.models.saved_model import Trained
from mpcnet.models.split.on_shares import SplitArchitecture
from mpcnet.observer import Observer
from mpcnet.online import Party, Tensor
from mpcnet.tasks import committed_inputs


@dataclass(frozen=True, repr=False)
class Inputs:
    own: Own | None
    weights: Weights | None = None
    brought: Brought | None = None


def load(job: Job, party_file: PartyFile) -> Inputs:
    """Read and check this party's files. It needs no peer."""
    assert job.data is not None
    party, paths, imported = party_file.id, party_file.inputs, job.model.imported
    own = None
    if party in job.data.owners:
        own = own_data.read(job, party_file, job.data.label, imported)
    if party != job.model.owner:
        return Inputs(own)
    if imported:
        return Inputs(own, brought=read_early(party_file.source("model")))
    return Inputs(own, clear_model.read(paths["model"]))


def makers(job: Job, party_file: PartyFile, inputs: Inputs | None = None) -> dict[str, Make]:
    loaded = inputs or load(job, party_file)
    found = committed_inputs.of_examples(job, loaded.own, job.model.imported)
    if (weights := loaded.weights) is not None:
        found["model"] = lambda _: clear_model.plain(weights, job.precision)
    return found if inputs else found | committed_inputs.of_model(job, loaded.brought)


def run(party: Party, job: Job, inputs: Inputs, context: RunContext) -> Outcome:
    assert job.data is not None
    try:
        if job.model.imported:
            from mpcnet.models.imported import training

            model, data, own, report = training.start(
                party, job, inputs.brought, inputs.own, context
            )
        else:
            model, data, own, report = *_start(party, job, inputs, context.observer), {}
        names = metric_names(job, data.classes)
    except Fault as fault:
        party.engine.fail_together(job.error(fault.key, str(fault)))
    known = job.data.classes or party.id in entitled(job, party.engine.channel)
    classes = {"classes": data.classes if known else None, "class_count": len(data.classes or ())}
    report = {"rows": len(data.features), **classes, **report}
    report["optimizer"], snapshot = job.optimizer, None
    if job.optimizer == "newton":
        report |= newton.fit(party, job, model.module, data, context)
    else:
        entries, snapshot = fitting.fit(party, job, model, data, context)
        report |= entries
    if job.reveal.metrics:
        context.observer.stage("evaluating")
        with party.phase("evaluate"):
            report |= _evaluate(job, model, data, names, snapshot, context)
    with party.phase("save"):
        files = {"model.shares": saved_model.encode(party, job, model, data, own)}
        if job.reveal.model:
            files |= clear_model.reveal(party, job, model, data, own)
    return Outcome(files, report)


def _start(
    party: Party, job: Job, inputs: Inputs, observer: Observer
) -> tuple[Trained, Dataset, Own | None]:
    with party.phase("load"):
        source = data_source(party, job, inputs.own, observer)
        data = source.for_training()
        architecture = (
            SplitArchitecture.of_owners(job, data.layouts, data.classes)
            if job.model.kind == "split"
            else Architecture.of(job, data.form, data.features.shape, data.classes)
        )
        check_batches(job, architecture.every_layer, len(data.training))
        data = replace(data, features=replace(data.features, shape=architecture.shape))
        module = architecture.build()
        if job.model.owner is not None:
            clear_model.start(party, module, job.model.owner, inputs.weights)
    return Trained(architecture, module, data.scaling, data.label_scaling), data, source.own


def _evaluate(
    job: Job,
    model: Trained,
    data: Dataset,
    names: tuple[str, ...],
    snapshot: Mapping[str, Tensor] | None,
    context: RunContext,
) -> dict[str, Any]:
    assert job.data is not None
    rows, source, to = data.training, "train", job.reveal.metrics
    if len(data.held_out):
        rows, source = data.held_out, "test" if job.data.holdout is None else "holdout"
    targets, features, size = (
        data.labels[rows],
        data.features.part(rows),
        model.architecture.rows_at_once,
    )
    outputs = predicting.outputs(model.module, features, size, context.workers)
    values = reported(_scores(job, model, outputs, targets, names, problem_of(data.classes)))
    report = {"metrics": values, "metrics_on": source} if values else {}
    if job.optimizer == "newton":
        return report
    steps, earlier = fitting.epochs_of(job, len(data.training)).total, None
    places = underfitting.sample(len(rows), steps * job.train.batch_size)
    if snapshot is not None:
        with underfitting.rewound(model.module, snapshot):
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
