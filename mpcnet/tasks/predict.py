"""`task: predict`: run a saved or an imported model, and open nothing but its predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from mpcnet.commitments import ledger
from mpcnet.commitments.backends import data_source
from mpcnet.commitments.owning import Make
from mpcnet.config.data_section import Data
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.data import own_data
from mpcnet.data.batches import Joint
from mpcnet.data.own_data import Own
from mpcnet.ml import scaling
from mpcnet.models import predictions, predictions_file, saved_model
from mpcnet.models.architecture import Architecture, check_examples
from mpcnet.models.clear_model import open_scaled
from mpcnet.models.context import Outcome, RunContext
from mpcnet.models.imported.description import Brought, Imported, read_early
from mpcnet.models.predictor import Predictor, open_probabilities
from mpcnet.models.saved_model import Header, Saved, Trained
from mpcnet.online import Party
from mpcnet.tasks import committed_inputs


@dataclass(frozen=True, repr=False)
class Inputs:
    saved: Saved | None  # unless the model is imported
    own: Own | None
    brought: Brought | None = None
    read_later: Callable[[Header], Own] | None = None  # a table that needs the categories' names


def load(job: Job, party_file: PartyFile) -> Inputs:
    """Read this party's model and examples, and check them against each other."""
    assert job.data is not None
    party, paths, own = party_file.id, party_file.inputs, None
    if job.model.imported:
        if party in job.data.owners:
            own = own_data.read(job, party_file, job.data.label, imported=True)
        owner = party == job.model.owner
        return Inputs(None, own, read_early(party_file.source("model")) if owner else None)
    saved = saved_model.read(paths["model"], job, party)
    header, job = saved.header, as_trained(job, saved.header)
    assert job.data is not None
    if not isinstance(header.model, Imported):
        _check_job(job, job.data, header)
    if party not in job.data.owners:
        return Inputs(saved, None)
    read = partial(_read, job, party_file)
    if not header.has_names and header.coding and header.coding.categories():
        return Inputs(saved, None, read_later=read)
    return Inputs(saved, read(header))


def _read(job: Job, party_file: PartyFile, header: Header) -> Own:
    """An owner's examples for a trained model."""
    assert job.data is not None
    label, imported = job.data.label or header.label, isinstance(header.model, Imported)
    own = own_data.read(job, party_file, label, imported, header.own_coding())
    if isinstance(header.model, Architecture):
        owners = [x for x in header.owners if header.split == "rows" or x.id == party_file.id]
        check_examples(own, header.model.form, owners[0].shape if owners else (0,))
    return own


def as_trained(job: Job, header: Header) -> Job:
    """The job with the split of training, where a single owner has left it open."""
    assert job.data is not None
    if "split" in job.data.model_fields_set or isinstance(header.model, Imported):
        return job
    return job.model_copy(update={"data": job.data.model_copy(update={"split": header.split})})


def _check_job(job: Job, data: Data, header: Header) -> None:
    trained = [owner.id for owner in header.owners]
    if data.split != header.split:
        raise job.error(("data", "split"), f"the model was trained with {header.split}; set that")
    if data.split == "columns" and not set(trained) <= set(data.owners):
        problem = f"the model takes columns from each of the parties {trained}; list them all"
        raise job.error(("data", "owners"), problem)
    if data.text is not None:
        raise job.error(("data", "text"), "the model takes no text; remove this key")
    if job.predict.model_dump(exclude_defaults=True):
        raise job.error(("predict",), "is for models that were imported; remove it")


def makers(job: Job, party_file: PartyFile, inputs: Inputs | None = None) -> dict[str, Make]:
    loaded = inputs or load(job, party_file)
    imported = loaded.saved is None or isinstance(loaded.saved.header.model, Imported)
    found = committed_inputs.of_examples(job, loaded.own, imported)
    return found if inputs else found | committed_inputs.of_model(job, loaded.brought)


def run(party: Party, job: Job, inputs: Inputs, context: RunContext) -> Outcome:
    if inputs.saved and inputs.saved.header.commitment and not job.commit:
        context.observer.notice(
            f"{inputs.saved.path} has a commitment, but this run does not check it and leaves no "
            "receipt; for both, add `commit: true` to the job"
        )
    return predictions.make(party, job, _start(party, job, inputs, context), context)


def _start(party: Party, job: Job, inputs: Inputs, context: RunContext) -> Predictor:
    own, saved, observer = inputs.own, inputs.saved, context.observer
    if saved is not None:
        with party.phase("load"):
            saved_model.check_together(party, saved)
            saved = saved_model.with_names(party, job, saved)
        if inputs.read_later:
            own = party.engine.channel.offload(inputs.read_later, saved.header)
    if saved is None or isinstance(architecture := saved.header.model, Imported):
        from mpcnet.models.imported import predicting

        if saved is None:
            return predicting.start(party, job, inputs.brought, own, context)
        return predicting.resume(party, job, saved, own, observer)
    job = as_trained(job, saved.header)
    with party.phase("load"):
        model = saved_model.restore(party, saved, architecture)
        source = data_source(party, job, own, observer, coding=model.coding)
        features, own = source.for_model(architecture.shape, model.scaling), source.own
        if book := ledger.of(party):
            book.facts["classes"] = [*architecture.classes] if architecture.classes else None
        unit = model.label_scaling and scaling.label_unit(model.label_scaling)
    columns = partial(predictions_file.usual, architecture.classes)
    size = architecture.rows_at_once
    return Predictor(model.module, own, features, size, partial(_predict, model, unit), columns)


def _predict(model: Trained, unit: scaling.Unit | None, batch: Joint, to: list[int]) -> Any:
    """Each class's probability, or the raw measurement, at the recipients."""
    outputs = model.module(batch[:])
    if model.label_scaling is not None:
        raw = scaling.blurred(outputs.fixed + model.label_scaling.center)
        return open_scaled(raw, unit, to, "predictions")
    return open_probabilities(outputs, to)
