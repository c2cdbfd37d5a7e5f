"""Split networks with all parties in this process, and a PyTorch twin made from their files."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import yaml
from support.jobs import FEW, party_file
from support.memory import run_in_memory
from support.runs import context_of

from mpcnet.config.job_file import load_job
from mpcnet.data import shares_file
from mpcnet.models.split.paillier.engines import NoShares
from mpcnet.online import Party
from mpcnet.online.protocols.emulated import Emulated
from mpcnet.tasks.loading import task_of

SMALL_KEY = 512


def run_split(folder, inputs, *, emulate=True, data=(), **sections):
    """`inputs` has {name: content} for each party. Keys are smaller than any job can name.

    Any party may learn the labels and the activations, unless `reveal` says otherwise.
    """
    data = {
        "owners": list(range(len(inputs))),
        "split": "columns",
        "label": "y",
        **FEW,
        **dict(data),
    }
    given = {"protocol": "paillier", "task": "train", "model": {"kind": "split"}, **sections}
    everyone = {"activations": data["owners"]}
    everyone |= {"labels": data["owners"]} if given["task"] == "train" else {}
    given["reveal"] = everyone | given.get("reveal", {})
    (folder / "job.yaml").write_text(yaml.safe_dump({**given, "data": data}))
    job = load_job(folder / "job.yaml")
    if not emulate:
        vars(job.model.interactive)["key_bits"] = SMALL_KEY

    def body(own, channel):
        file = party_file(folder, channel.id, own)
        file.threads, file.model_fields_set = 1, {"threads"}
        task = task_of(job)
        loaded = task.load(job, file)
        party = Party(channel, (Emulated if emulate else NoShares)(channel), {})
        outcome = task.run(party, job, loaded, context_of(party))
        party.finish()
        return SimpleNamespace(**outcome._asdict(), revealed=party.revealed, phases=party.phases)

    run = run_in_memory([partial(body, own) for own in inputs])
    for outcome, received, heard in zip(run.results, run.received, run.heard, strict=True):
        outcome.received = b"".join(content for _, content in received + heard)
    return run.results


def with_models(inputs, outcomes, name="train"):
    """Each party's table under this name, and the model that it saved."""
    pairs = zip(inputs, outcomes, strict=True)
    return [{name: own["train"], "model": x.files["model.shares"]} for own, x in pairs]


def saved(outcome):
    return shares_file.decode(outcome.files["model.shares"], "a model")


class Twin(torch.nn.Module):
    """The whole network in one place. `bottoms` is by party, and `top` follows `activation`."""

    def __init__(self, outcomes, guest, bottoms, activation, top):
        super().__init__()
        files, weights = [saved(outcome)[1] for outcome in outcomes], []

        def load(module, party, prefix):
            own = {k.removeprefix(prefix): x for k, x in files[party].items() if prefix in k}
            module.double().load_state_dict({k: torch.tensor(x) for k, x in own.items()})
            return module

        for party in bottoms:
            if party == guest:
                weights.append(files[guest]["interactive.weight"])
                continue
            parts = (files[holder][f"share.{party}"] for holder in (guest, party))
            read = partial(int.from_bytes, byteorder="little", signed=True)
            whole = sum(
                np.array([[read(x) for x in row] for row in part], object) for part in parts
            )
            weights.append(whole.T.astype(float) / 2**20)
        self.parties, self.activation = list(bottoms), activation
        self.bottoms = torch.nn.ModuleList(
            load(x, party, "bottom.") for party, x in bottoms.items()
        )
        self.top = load(top, guest, "top.")
        self.weight = torch.nn.Parameter(torch.tensor(np.hstack(weights)))
        self.bias = torch.nn.Parameter(torch.tensor(files[guest]["interactive.bias"]))

    def forward(self, tables):
        each = zip(self.parties, self.bottoms, strict=True)
        joined = torch.cat([bottom(torch.tensor(tables[party])) for party, bottom in each], 1)
        return self.top(self.activation(joined @ self.weight.T + self.bias))

    def distance(self, other):
        pairs = zip(self.parameters(), other.parameters(), strict=True)
        return max((ours - theirs).abs().max().item() for ours, theirs in pairs)
