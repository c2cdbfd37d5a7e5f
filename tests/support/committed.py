"""Jobs with `commit: true`, from real party files, with all parties in this process."""

from dataclasses import replace
from types import SimpleNamespace

import yaml
from support.jobs import FEW, Stated, write
from support.runs import SETUPS, context_of, run_program

from mpcnet.config.job_file import load_job
from mpcnet.config.party_file import load_party
from mpcnet.net import identity
from mpcnet.tasks.loading import load_task


def write_study(folder, setup, inputs, **job):
    """The job and party files. Keys and stores stay, so a later job can follow in the folder.

    `inputs` has {name: content} for the first few parties, as for `run_job`. A key of `data` that
    is None has its default.
    """
    protocol, count = SETUPS[setup]
    trust = {"protocol": protocol}
    if protocol in ("additive", "emulated"):
        trust = {"protocol": "additive", "preprocessing": "ot"}
    if setup.startswith("additive"):
        trust |= {"preprocessing": "dealer", "dealer": count}
        count += 1
    job = {**trust, **({} if job["task"] == "audit" else {"commit": True}), **job}
    if job["task"] == "train":
        job["data"] = {k: x for k, x in (FEW | job["data"]).items() if x is not None}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    roster = [
        {"id": i, "name": f"site{i}", "address": f"127.0.0.1:{9100 + i}", "certificate": f"{i}.pem"}
        for i in range(count)
    ]
    for party in range(count):
        if not (folder / f"{party}.key").exists():
            identity.generate(party, folder / f"{party}.key", folder / f"{party}.pem")
        named = {}
        for name, given in (inputs[party] if party < len(inputs) else {}).items():
            content, keys = given if isinstance(given, Stated) else (given, {})
            named[name] = {"path": str(write(folder / f"{name}{party}", content)), **keys}
        file = {"id": party, "key": f"{party}.key", "parties": roster, "inputs": named}
        (folder / f"party{party}.yaml").write_text(yaml.safe_dump(file | {"output": f"out{party}"}))


def run_study(folder, setup, options=(), before=None):
    """Run what `write_study` wrote. `before(party)` is called just ahead of each party's task.

    Each result has `files`, `report`, `revealed` and `phases`.
    """
    job = load_job(folder / "job.yaml")
    files = [load_party(folder / f"party{i}.yaml", i) for i in range(SETUPS[setup][1])]
    for file in files:
        job.check(file)
    tasks = [load_task(job, file) for file in files]
    inputs = [task.inputs for task in tasks]

    def program(party):
        members = files[party.id].endpoint().members
        party.engine.channel.members = tuple(replace(x, host="memory") for x in members)
        if before:
            before(party)
        written, report = tasks[party.id].run(party, context_of(party))
        return SimpleNamespace(
            files=written, report=report, revealed=party.revealed, phases=party.phases
        )

    return run_program(setup, program, inputs, committed=job.commit, **dict(options))


def run_committed(folder, setup, inputs, options=(), **job):
    """Like `watch_job`. The emulated setup has two parties."""
    write_study(folder, setup, inputs, **job)
    return run_study(folder, setup, options)
