"""From a job and a party's files to what that party runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mpcnet.config.job_file import Job, Program
from mpcnet.config.party_file import PartyFile
from mpcnet.observer import Observer
from mpcnet.tasks import program

if TYPE_CHECKING:
    from mpcnet.data.own_data import Own
    from mpcnet.online import Party

# A task returns the files to write, and its entries for the report.
Task = Callable[["Party", Observer], tuple[dict[str, bytes], dict[str, Any]]]

_MODULES = {"train": "train", "predict": "predict", "audit": "audit.task"}


@dataclass(frozen=True, repr=False)
class LoadedTask:
    """A task, and the party's examples as they were read for it."""

    run: Task
    examples: "Own | None" = None

    def __call__(
        self, party: "Party", observer: Observer
    ) -> tuple[dict[str, bytes], dict[str, Any]]:
        return self.run(party, observer)


def load_task(job: Job, own: PartyFile) -> tuple[LoadedTask, dict[str, Any]]:
    """This party's task and the inputs for `Party`. The dealer reads no data and runs no code."""
    if own.id == job.dealer:
        return LoadedTask(lambda party, observer: ({}, {})), {}
    task, loaded = _load(job, own) if job.program is None else _load_program(job.program, own)
    inputs, examples = {} if job.program is None else loaded, getattr(loaded, "own", None)
    task = _committed(job, own, task, loaded) if job.commit else task
    return LoadedTask(task, examples), inputs


def _load_program(given: Program, own: PartyFile) -> tuple[Task, dict[str, Any]]:
    from mpcnet.data.arrays import read_input

    function = program.load(given.file, given.source, given.function)

    def run(party: "Party", _: Observer) -> tuple[dict[str, bytes], dict[str, Any]]:
        with program.blaming_program():
            returned = function(party)
        return program.result_files(returned), {}

    return run, {name: read_input(own.source(name), own.reading(name)) for name in own.inputs}


def _load(job: Job, own: PartyFile) -> tuple[Task, Any]:
    """The task, and what it has read."""
    module: Any
    if not job.protocol_spec.shares:
        from mpcnet.models.split import examples, predicting, training

        module, loaded = training if job.trains else predicting, examples.load(job, own)
    else:
        module = import_module(f"{__package__}.{_MODULES[job.task]}")
        loaded = module.load(job, own)
    return lambda party, observer: module.run(party, job, loaded, observer), loaded


def _committed(job: Job, own: PartyFile, task: Task, loaded: Any) -> Task:
    """The task under a ledger, once this party's files are found to match their commitments."""
    from mpcnet.commitments.owning import Owner
    from mpcnet.tasks import committed_inputs, sealing

    owner = Owner(job, own)
    for name, make in committed_inputs.at_hand(job, own, loaded).items():
        if opening := owner.bound(name):
            owner.checked(name, opening, make)
    return partial(sealing.run, task, job, owner)
