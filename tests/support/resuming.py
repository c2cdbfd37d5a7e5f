"""Studies whose parties are threads of this process, and fail where a test says."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import safetensors.numpy
import yaml
from support.jobs import FEW, write
from support.processes import Study

from mpcnet.errors import Error
from mpcnet.observer import Observer
from mpcnet.runtime.processes import reserved_ports
from mpcnet.runtime.runner import Finished, run_party

ROWS = 40
_DICE = np.random.default_rng(0)
X = _DICE.normal(size=(ROWS, 4)).round(3)
Y = (X @ [1, -1, 2, 0.5] > 0.8).astype(int)


class Crash(Error):
    pass


class Log(Observer):
    def __init__(self, crash_at):
        self.notices, self.steps, self._crash_at = [], [], crash_at

    def notice(self, text):
        self.notices.append(text)

    def progress(self, done, total, activity="training"):
        if activity in ("training", "predicting"):
            self.steps.append(done)
            if done == self._crash_at:
                raise Crash


class Small(Study):
    """Party 0 has two columns and the label, and party 1 two more. An epoch has 5 steps."""

    def __init__(self, folder, protocol="replicated", preprocessing=None, *, emulate=False):
        super().__init__(folder, protocol, None, preprocessing)
        self.emulate, self.logs = emulate, []
        self.tables("train")
        data = {"owners": [0, 1], "split": "columns", "label": "y"}
        self.edit("job.yaml", data=data, reveal={"model": [0]}, metrics=None)
        self.train()

    def edit(self, name, **changes):
        """These tables are smaller than a job admits by default."""
        if name == "job.yaml" and changes.get("data"):
            changes["data"] = FEW | changes["data"]
        super().edit(name, **changes)

    def upgrade(self):
        """Add the keys that a job of release 0.1.0 on these tables needs."""
        self.edit("job.yaml", data=yaml.safe_load((self.folder / "job.yaml").read_text())["data"])
        self.allow_leaks()

    def allow_leaks(self):
        """Add the keys of `reveal` that a job under paillier needs."""
        job = yaml.safe_load((self.folder / "job.yaml").read_text())
        if job["protocol"] == "paillier":
            keys = {"activations": [0], **({"labels": [1]} if job["task"] == "train" else {})}
            self.edit("job.yaml", reveal=job["reveal"] | keys)

    def tables(self, name, **more):
        """`more` has further inputs for every party, with {} for its id."""
        tables = [{"a": X[:, 0], "b": X[:, 1], "y": Y}, {"c": X[:, 2], "d": X[:, 3]}]
        for party in range(self.count):
            inputs = {key: path.format(party) for key, path in more.items()}
            if party < 2:
                inputs[name] = write(self.folder / f"table{party}", tables[party]).name
            self.edit(f"party{party}.yaml", inputs=inputs or None)

    def train(self, **settings):
        usual = {"epochs": 3, "batch_size": 8, "optimizer": "sgd", "checkpoint_every": 2}
        given = {"learning_rate": 0.1, **usual, **settings}
        self.edit("job.yaml", train={key: x for key, x in given.items() if x is not None})

    def predict(self, to):
        """Make the job one that predicts with the model that has just been trained."""
        for party in range(self.count):
            shutil.copy(self.output(party) / "model.shares", self.folder / f"{party}.shares")
        self.tables("predict", model="{}.shares")
        job = {"model": {"kind": "trained"}, "reveal": {"predictions": to}, "train": None}
        self.edit("job.yaml", task="predict", **job)
        self.allow_leaks()

    def run(self, crash_at=None, *, restart=(), parties=None, function=run_party):
        """Each party's value or error. Party 1 fails once it has done `crash_at` steps."""
        parties = parties or range(self.count)
        self.logs = [Log(crash_at if party == 1 else None) for party in parties]

        def one(party):
            paths = self.folder / f"party{party}.yaml", self.folder / "job.yaml"
            options = {"emulate": self.emulate, "restart": party in restart}
            options = options if function is run_party else {}
            return function(party, *paths, self.logs[party], ports=ports, **options)

        with reserved_ports(self.count) as ports, ThreadPoolExecutor(len(parties)) as pool:
            futures = [pool.submit(one, party) for party in parties]
            return [future.exception() or future.result() for future in futures]

    def crash(self, step, **options):
        ended = self.run(step, **options)
        assert isinstance(ended[1], Crash), ended

    def finish(self, **options):
        """Party 0's report, of a run in which all succeed."""
        ended = self.run(**options)
        assert all(isinstance(each, Finished) for each in ended), ended
        return ended[0].report

    def said(self, party):
        return "\n".join(self.logs[party].notices)

    def checkpoints(self, party):
        """The files, by their steps."""
        paths = self.output(party).glob("checkpoints/*/*.shares")
        return sorted(paths, key=lambda path: int(path.name.split("-")[1]))

    def steps(self, party):
        return [int(path.name.split("-")[1]) for path in self.checkpoints(party)]

    def model(self):
        tensors = safetensors.numpy.load_file(self.output(0) / "model.safetensors")
        return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])
