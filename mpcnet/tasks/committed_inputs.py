"""A party's inputs as it commits to them, with no peer."""

from contextvars import copy_context
from functools import partial

import numpy as np

from mpcnet.commitments import encoding
from mpcnet.commitments.collector import Collector
from mpcnet.commitments.owner import BOUND_ADVICE, Make
from mpcnet.commitments.records import Plain
from mpcnet.config.job_file import Job
from mpcnet.config.model_kinds import Features
from mpcnet.data.own_data import OwnExamples
from mpcnet.errors import Error, InputError
from mpcnet.ml.importers import loading
from mpcnet.models import clear_model
from mpcnet.models.clear_model import Weights
from mpcnet.models.imported.description import Brought, Found
from mpcnet.online.alone import alone


def of_owner(
    job: Job,
    own: OwnExamples | None,
    model: Weights | Brought | None,
    *,
    features: Features,
    quickly: bool,
) -> dict[str, Make]:
    """What encodes an owner's examples and its model, once it is given a salt.

    `quickly` omits an imported model, which may need fetching.
    """
    makers: dict[str, Make] = {}
    if own is not None:
        makers[job.task] = lambda salt: encoding.encode(job, own, salt, features)
    if isinstance(model, Weights):
        makers["model"] = lambda _: clear_model.plain(model, job.precision)
    elif model is not None and not quickly:
        makers["model"] = of_named(job, "model", model.clear if isinstance(model, Found) else model)
    return makers


def of_named(job: Job, name: str, source: object, bound: float | None = None) -> Make:
    """What encodes an array, or anything else as an imported model."""
    return partial(_shared, job, name, source, bound=bound)


def in_version_1(make: Make) -> Make:
    """For an imported model, what makes it with a blueprint of that version."""
    imported = isinstance(make, partial) and not isinstance(make.args[2], np.ndarray)
    return partial(make, first=True) if imported else make  # type: ignore[call-arg]


def _shared(
    job: Job,
    name: str,
    source: object,
    salt: bytes,
    bound: float | None = None,
    first: bool = False,
) -> Plain:
    """The words of an array or a model, from the very code that shares it in a run."""
    if isinstance(source, Error):
        raise source
    if first:
        source = loading.read(source).in_version_1()
        source.checked = ()

    def share() -> Plain:
        party = alone({name: source}, precision=job.precision)
        party.engine.witness = collector = Collector()
        if isinstance(source, np.ndarray):
            try:
                party.input(name, 0, bound)
            except InputError as error:
                if "`bound`" not in str(error):
                    raise
                raise InputError(f"{error}. {BOUND_ADVICE}") from None
        else:
            loading.load(party, name, 0)
        return collector.plain

    return copy_context().run(share)  # so that the current engine stays what it was
