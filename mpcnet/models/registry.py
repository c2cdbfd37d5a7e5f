"""Finds the code of a model kind through the table in `config.model_kinds`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from mpcnet.config.job_file import Job
from mpcnet.config.model_kinds import MODEL_KINDS
from mpcnet.config.yaml_file import Fault

if TYPE_CHECKING:
    from mpcnet.models.kind import ModelKind


def kind_named(name: object) -> "ModelKind":
    """Raises ValueError if the table has no code under this name, which may stem from a file."""
    spec = MODEL_KINDS.get(name) if isinstance(name, str) else None
    if spec is None or spec.code is None:
        raise ValueError("there is no such kind of model")
    kind: ModelKind = resolve_name(spec.code)()
    return kind


def kind_of(job: Job) -> "ModelKind":
    """The kind that the job names, once it has accepted the job."""
    kind = kind_named(job.model.kind)
    if job.reveal.model and not kind.description.can_be_revealed():
        problem = f"a model of kind {job.model.kind} cannot be revealed; remove this key"
        raise job.error(("reveal", "model"), f"{problem}, and use the model with `task: predict`")
    try:
        kind.validate(job)
    except Fault as fault:
        raise job.error(fault.key, str(fault)) from None
    return kind
