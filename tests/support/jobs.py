"""Jobs with all parties in this process, and PyTorch's training on the same batches."""

import csv
import io
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import yaml
from support.runs import context_of, run_program

from mpcnet.config.job_file import load_job
from mpcnet.config.table_options import Reading
from mpcnet.ml.training import shuffled
from mpcnet.tasks.loading import task_of

FEW = {"min_rows": 1, "min_group": 1}  # keys of `data` that admit tiny tables


class Stated(NamedTuple):
    content: object
    keys: dict


def write(stem, content):
    """Columns as a table, bytes as they are, an array as .npy, and a pair as x and y in a .npz."""
    if isinstance(content, Path):
        return content
    if isinstance(content, bytes):
        stem.write_bytes(content)
        return stem
    if isinstance(content, np.ndarray):
        np.save(path := stem.with_suffix(".npy"), content)
    elif isinstance(content, tuple):
        np.savez(path := stem.with_suffix(".npz"), x=content[0], y=content[1])
    else:
        with (path := stem.with_suffix(".csv")).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([content, *zip(*content.values(), strict=True)])
    return path


def columns_of(x, places, rows=slice(None), **more):
    return {**{f"x{j}": x[rows, j].tolist() for j in places}, **more}


def party_file(folder, party, inputs):
    """What tasks use of one. An input may be `Stated`."""
    stated = {k: x if isinstance(x, Stated) else Stated(x, {}) for k, x in inputs.items()}
    paths = {name: write(folder / f"{name}{party}", x.content) for name, x in stated.items()}
    return SimpleNamespace(
        id=party, inputs=paths, source=paths.get, reading=lambda name: Reading(**stated[name].keys)
    )


def run_job(folder, setup, inputs, options=(), **job):
    """Run a job on `inputs`, which has {name: content} for the first few parties."""
    return watch_job(folder, setup, inputs, options, **job).results


def watch_job(folder, setup, inputs, options=(), **job):
    """The same, with all that each party received."""
    if job.get("task") == "train":
        job["data"] = FEW | job["data"]
    (folder / "job.yaml").write_text(yaml.safe_dump({"protocol": "replicated", **job}))
    job = load_job(folder / "job.yaml")
    task = task_of(job)

    def program(party):
        own = inputs[party.id] if party.id < len(inputs) else {}
        loaded = task.load(job, party_file(folder, party.id, own))
        outcome = task.run(party, job, loaded, context_of(party))
        return SimpleNamespace(**outcome._asdict(), revealed=party.revealed, phases=party.phases)

    return run_program(setup, program, **dict(options))


def run_training(folder, setup, inputs, data, options=(), **sections):
    owners = [party for party, own in enumerate(inputs) if "train" in own]
    sections = {"reveal": {"model": [0], "metrics": [0, 1]}, **sections}
    data = {"owners": owners, "label": "y", **data}
    return run_job(folder, setup, inputs, options, task="train", data=data, **sections)


def revealed_into(module, outcome):
    module.double().load_state_dict(safetensors.torch.load(outcome.files["model.safetensors"]))
    return module.eval()


def applied(module, x):
    return module(torch.tensor(x, dtype=torch.float64)).detach().numpy()


def standardized(x, training):
    return (x - x[training].mean(0)) / np.where(np.ptp(x, axis=0) > 0, x[training].std(0), np.inf)


def zeroed(inputs, outputs):
    module = torch.nn.Linear(inputs, outputs, dtype=torch.float64)
    for parameter in module.parameters():
        torch.nn.init.zeros_(parameter)
    return module


def train_twin(module, x, y, loss, optimizer, epochs, batch_size, before_step=None, schedule=None):
    x, y = torch.tensor(x), torch.tensor(y)
    for epoch in range(epochs):
        for batch in torch.tensor(shuffled(len(x), 0, "epoch", epoch)).split(batch_size):
            optimizer.zero_grad()
            loss(module(x[batch]), y[batch]).backward()
            if before_step:
                before_step(list(module.parameters()))
            optimizer.step()
        if schedule:
            schedule.step()
    return module.eval()


def predictions(outcome):
    """The columns of predictions.csv."""
    header, *rows = csv.reader(io.StringIO(outcome.files["predictions.csv"].decode(), ""))
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))
