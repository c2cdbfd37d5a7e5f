"""A party's inputs as it commits to them, with no peer."""

from collections.abc import Mapping
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mpcnet.commitments import encoding
from mpcnet.commitments.collecting import Collector
from mpcnet.commitments.owning import BOUND_ADVICE, Make
from mpcnet.commitments.records import Plain
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.data.arrays import read_input
from mpcnet.errors import Error, InputError
from mpcnet.ml.importers import loading
from mpcnet.models import clear_model
from mpcnet.models.imported.description import Found, Imported
from mpcnet.online import Party
from mpcnet.online.alone import alone
from mpcnet.online.fixed import Fixed
from mpcnet.tasks import predict, train


def makers(job: Job, file: PartyFile) -> dict[str, Make]:
    """Read this party's files. What makes each input is yet to be given a salt."""
    if file.id == job.dealer or job.audits:
        return {}
    if job.program is not None:
        inputs = {name: read_input(file.source(name), file.reading(name)) for name in file.inputs}
        return _of_program(job, file, inputs)
    return _of_task(job, (train if job.trains else predict).load(job, file))


def at_hand(job: Job, file: PartyFile, loaded: Any) -> dict[str, Make]:
    """Of what a task has read, all but a model that is imported, which may take long to fetch."""
    if job.program is not None:
        arrays = {name: x for name, x in loaded.items() if isinstance(x, np.ndarray)}
        return _of_program(job, file, arrays)
    return {} if job.audits else _of_task(job, replace(loaded, brought=None))


def _of_program(job: Job, file: PartyFile, inputs: Mapping[str, object]) -> dict[str, Make]:
    """Whatever is no array is taken for a model."""
    return {
        name: partial(_shared, job, name, source, bound=file.bound(name))
        for name, source in inputs.items()
    }


def _of_task(job: Job, loaded: train.Inputs | predict.Inputs) -> dict[str, Make]:
    found: dict[str, Make] = {}
    imported = job.model.imported
    if isinstance(loaded, predict.Inputs) and loaded.saved is not None:
        imported = isinstance(loaded.saved.header.model, Imported)
    if (own := loaded.own) is not None:
        found[job.task] = lambda salt: encoding.encode(job, own, salt, imported)
    if isinstance(loaded, train.Inputs) and (weights := loaded.weights) is not None:
        found["model"] = lambda _: clear_model.plain(weights, job.precision)
    if (model := loaded.brought) is not None:
        found["model"] = partial(
            _shared, job, "model", model.clear if isinstance(model, Found) else model
        )
    return found


def in_version_1(make: Make) -> Make:
    """For an imported model, what makes it with a blueprint of that version."""
    imported = isinstance(make, partial) and not isinstance(make.args[2], np.ndarray)
    return partial(make, first=True) if imported else make  # type: ignore[call-arg]


class _Catcher(Collector):
    def collected(self, name: str, owner: int, shares: list[Fixed], plain: Plain) -> None:
        self.plain = plain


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
        party = Party(alone(), "emulated", {name: source}, precision=job.precision)
        party.engine.witness = catcher = _Catcher()
        if isinstance(source, np.ndarray):
            try:
                party.input(name, 0, bound)
            except InputError as error:
                if "`bound`" not in str(error):
                    raise
                raise InputError(f"{error}. {BOUND_ADVICE}") from None
        else:
            loading.load(party, name, 0)
        return catcher.plain

    return copy_context().run(share)  # so that the current engine stays what it was
