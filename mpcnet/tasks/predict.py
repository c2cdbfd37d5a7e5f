"""`task: predict`: run a saved or an imported model, and open nothing but its predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from mpcnet.commitments.owner import Make
from mpcnet.config.data_section import Data
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.data import own_data
from mpcnet.data.own_data import OwnExamples
from mpcnet.models import predictions, saved_model
from mpcnet.models.architecture import check_examples
from mpcnet.models.context import Outcome, RunContext
from mpcnet.models.description import Description
from mpcnet.models.registry import kind_named, kind_of
from mpcnet.models.saved_model import Header, Saved
from mpcnet.online import Party
from mpcnet.tasks.committed_inputs import of_owner


@dataclass(frozen=True, repr=False)
class Inputs:
    saved: Saved | None  # unless the model is imported
    own: OwnExamples | None
    brought: Any = None  # at an imported model's owner, what `ModelKind.read` returned
    read_later: Callable[[Header], OwnExamples] | None = (
        None  # a table that needs the categories' names
    )


def load(job: Job, party_file: PartyFile) -> Inputs:
    """Read this party's model and examples, and check them against each other."""
    party, paths, own = party_file.id, party_file.inputs, None
    if not job.pretrained:
        kind = kind_of(job)
        if party in job.data_section.owners:
            own = own_data.read(job, party_file, job.data_section.label, imported=True)
        return Inputs(None, own, kind.read(party_file) if party == job.model.owner else None)
    saved = saved_model.read(paths["model"], job, party)
    header, job = saved.header, as_trained(job, saved.header)
    if not header.imported:
        _check_job(job, job.data_section, header)
    if party not in job.data_section.owners:
        return Inputs(saved, None)
    read = partial(_read, job, party_file)
    if not header.has_names and header.coding and header.coding.categories():
        return Inputs(saved, None, read_later=read)
    return Inputs(saved, read(header))


def _read(job: Job, party_file: PartyFile, header: Header) -> OwnExamples:
    """An owner's examples for a trained model."""
    label, imported = job.data_section.label or header.label, header.imported
    own = own_data.read(job, party_file, label, imported, header.own_coding())
    if isinstance(header.model, Description):
        owners = [x for x in header.owners if header.split == "rows" or x.id == party_file.id]
        check_examples(own, header.model.form, owners[0].shape if owners else (0,))
    return own


def as_trained(job: Job, header: Header) -> Job:
    """The job with the split of training, where a single owner has left it open."""
    data = job.data_section
    if "split" in data.model_fields_set or header.imported:
        return job
    return job.model_copy(update={"data": data.model_copy(update={"split": header.split})})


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
    imported = loaded.saved is None or loaded.saved.header.imported
    return of_owner(job, loaded.own, loaded.brought, imported=imported, quickly=bool(inputs))


def run(party: Party, job: Job, inputs: Inputs, context: RunContext) -> Outcome:
    if inputs.saved and inputs.saved.header.commitment and not job.commit:
        context.observer.notice(
            f"{inputs.saved.path} has a commitment, but this run does not check it and leaves no "
            "receipt; for both, add `commit: true` to the job"
        )
    own, saved = inputs.own, inputs.saved
    if saved is None:
        predictor = kind_of(job).predict(party, job, own, inputs.brought, context)
    else:
        with party.phase("load"):
            saved_model.check_together(party, saved)
            saved = saved_model.with_names(party, job, saved)
        if inputs.read_later:
            own = party.engine.channel.offload(inputs.read_later, saved.header)
        kind = kind_named(saved.header.model.kind)
        predictor = kind.predict(party, as_trained(job, saved.header), own, saved, context)
    return predictions.make(party, job, predictor, context)
