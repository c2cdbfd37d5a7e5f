"""Writes fixtures of today's formats: `python tools/record_fixtures.py FOLDER [CASE ...]`.

A released format's fixture is never written again, so give an empty folder, and copy from it the
cases of a format that is new. Expected values come from NumPy, PyTorch and transformers.
"""

import gzip
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import msgpack
import numpy as np
import safetensors.torch
import torch
import yaml
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import (
    committed,
    describing,
    formats,
    hub,
    imported,
    jobs,
    memory,
    processes,
    regressions,
    split,
)

from mpcnet.ml.importers import loading
from mpcnet.observer import Observer
from mpcnet.tasks.committing import commit_party

RANDOM = np.random.default_rng(0)
X = RANDOM.normal([50, 0, -3], [10, 1, 0.1], (24, 3)).round(3)
TOWNS = ["Köln", "Oslo", "Rome"] * 8
SICK = np.where(X[:, 0] + 10 * X[:, 1] > 50, "yes", "no")
IDS = [f"p{row}" for row in range(24)]
TABLES = [{"id": IDS, "age": X[:, 0], "y": SICK}, {"id": IDS, "dose": X[:, 1], "town": TOWNS}]
TABLE = np.c_[X[:, :2], np.eye(3)[[0, 1, 2] * 8]]  # their features
MATCHED = {"owners": [0, 1], "split": "columns", "id": "id"}
QUICK = {"epochs": 4, "batch_size": 8, "learning_rate": 0.05}
TRUST = {"additive": {"protocol": "additive", "preprocessing": "dealer", "dealer": 2}}
TRUST["emulated"] = {"protocol": "additive", "preprocessing": "ot"}


def dump(path, content):
    path.write_text(json.dumps(content, ensure_ascii=False) + "\n", "utf-8")


def keep(out, protocol, models, examples, data, expected):
    """A model's shares, a prediction with them, and what party 0 must get."""
    for party, model in enumerate(models):
        (out / f"model{party}.shares").write_bytes(model)
    for party, content in enumerate(examples):
        jobs.write(out / f"examples{party}", content)
    job = TRUST.get(protocol, {"protocol": protocol}) | {"task": "predict", "data": data}
    job |= {"model": {"kind": "trained"}, "reveal": {"predictions": [0]}}
    (out / "predict.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    dump(out / "expected.json", np.round(np.asarray(expected, float), 6).tolist())


def train(work, protocol, inputs, data, model, **options):
    setup = {"additive": "additive2"}.get(protocol, protocol)
    trust = TRUST.get(protocol, {"protocol": protocol})
    sections = {"model": model, "train": QUICK | options, "reveal": {"model": [0]}, **trust}
    outcomes = [x for x in jobs.run_training(work, setup, inputs, data, **sections) if x]
    return outcomes, [x.files["model.shares"] for x in outcomes]


def two_classes(logits):
    return torch.sigmoid(torch.tensor(logits) * torch.tensor([-1, 1]))


def study(out, work):
    """Real processes under `replicated`: the files of a study, and all that its tasks write."""
    tables, data = TABLES, MATCHED
    roster = [
        {
            "id": n,
            "name": name,
            "address": f"127.0.0.1:{9100 + n}",
            "certificate": f"certs/party{n}.pem",
        }
        for n, name in enumerate(["clinic", "lab", "helper"])
    ]

    def run(job, inputs):
        (work / "job.yaml").write_text(yaml.safe_dump({"protocol": "replicated", **job}))
        for n in range(3):
            file = {"id": n, "key": f"certs/party{n}.key", "parties": roster, "inputs": inputs(n)}
            (work / f"party{n}.yaml").write_text(yaml.safe_dump(file | {"output": f"out{n}"}))
        ended = processes.mpcnet("local", ".", cwd=work)
        assert not ended.status, ended

    def copy(*names):
        for name in names:
            shutil.copy(work / name, out)

    for n in range(3):
        assert not processes.mpcnet("keygen", "--id", str(n), cwd=work).status
    for n, columns in enumerate(tables):
        jobs.write(work / f"examples{n}", columns)
    job = {"task": "train", "data": data | {"label": "y"}, "model": {"kind": "logistic"}}
    job |= {"train": QUICK, "reveal": {"model": [0], "metrics": [0]}}
    run(job, lambda n: {"train": f"examples{n}.csv"} if n < 2 else {})
    copy("job.yaml", "party0.yaml", "out0/report.json", "out0/features.json")
    copy("out0/model.safetensors")
    shutil.copytree(work / "certs", out / "certs", ignore=shutil.ignore_patterns("*[12].key"))
    module = nn.Linear(5, 1).double()
    module.load_state_dict(safetensors.torch.load_file(out / "model.safetensors"))
    models = [(work / f"out{n}/model.shares").read_bytes() for n in range(3)]
    keep(out, "replicated", models, tables, data, two_classes(jobs.applied(module, TABLE)))
    job = yaml.safe_load((out / "predict.yaml").read_text())
    own = [{"predict": "examples0.csv"}, {"predict": "examples1.csv"}, {}]
    run(job, lambda n: {"model": f"out{n}/model.shares", **own[n]})
    copy("out0/predictions.csv")
    np.save(work / "x.npy", [1.5, -2.0])
    source = "def f(party):\n    x = party.input('x', 0)\n"
    (work / "f.py").write_text(source + "    return (x * x).reveal(), (x > 0).reveal()\n")
    run({"task": "program", "program": "f.py:f"}, lambda n: {} if n else {"x": "x.npy"})
    copy("out0/result.npz")


def measurements(protocol, out, work):
    """A table that is split by rows, with a category, a missing value and a scaled label."""
    y, gaps = 100 + X[:, 0] - 20 * X[:, 1], ["", *X[1:, 1]]
    whole = {"age": X[:, 0], "dose": gaps, "town": TOWNS, "y": y}
    tables = [{k: x[rows] for k, x in whole.items()} for rows in (slice(12), slice(12, 24))]
    data = {"owners": [0, 1], "split": "rows", "missing": 0.5}
    model = {"kind": "network", "layers": [{"linear": 3}, "tanh", {"linear": 1}]}
    outcomes, models = train(
        work, protocol, [{"train": x} for x in tables], data, model, loss="mse"
    )
    twin = nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1))
    features = np.c_[X[:12, 0], [0.5, *X[1:12, 1]], np.eye(3)[[0, 1, 2] * 4]]
    expected = jobs.applied(jobs.revealed_into(twin, outcomes[0]), features)
    keep(out, protocol, models, tables, data, expected)


def cox(out, work):
    """A Cox model with its coefficients. The expected values are those of lifelines."""
    frame, data = regressions.cohort("cox", 60), {"owners": [0, 1], "split": "rows"}
    outcomes = regressions.fitted(work, "cox", frame, "replicated", "rows")
    (out / "coefficients.csv").write_bytes(outcomes[0].files["coefficients.csv"])
    plain, x = regressions.expected("cox", frame), regressions.design(frame)
    dump(out / "coefficients.json", plain.to_dict("index"))
    hazards = np.exp((x - x.mean()) @ plain.estimate).to_numpy()[:, None]
    tables = [own["train"] for own in regressions.owners(frame, "rows")]
    keep(out, "replicated", [x.files["model.shares"] for x in outcomes], tables, data, hazards[:20])


def fantastic4(out, work):
    images, data = RANDOM.integers(0, 256, (24, 4, 4), np.uint8), {"owners": [0]}
    layers = [{"conv2d": {"out_channels": 2, "kernel_size": 3}}, "batchnorm2d", "relu", "flatten"]
    model = {"kind": "network", "layers": [*layers, {"linear": 3}]}
    inputs = [{"train": (images, np.arange(24) % 3)}]
    outcomes, models = train(work, "fantastic4", inputs, data, model)
    twin = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten())
    twin = jobs.revealed_into(twin.append(nn.Linear(8, 3)), outcomes[0]).append(nn.Softmax(1))
    expected = jobs.applied(twin, images[:4, None] / 255)
    keep(out, "fantastic4", models, [images[:4]], data, expected)


def paillier(out, work):
    tables = [{"age": X[:, 0], "y": SICK}, {"dose": X[:, 1], "level": X[:, 2]}]
    model = {"kind": "split", "bottom": [{"linear": 2}], "interactive": {"size": 3}}
    inputs = [{"train": x} for x in tables]
    outcomes = split.run_split(work, inputs, emulate=False, model=model, train=QUICK)
    bottoms = {party: nn.Sequential(nn.Linear(party + 1, 2)) for party in (0, 1)}
    twin = split.Twin(outcomes, 0, bottoms, nn.ReLU(), nn.Sequential(nn.Linear(3, 1)))
    parts = {p: jobs.standardized(x, slice(None)) for p, x in enumerate([X[:, :1], X[:, 1:]])}
    models = [x.files["model.shares"] for x in outcomes]
    data = {"owners": [0, 1], "split": "columns"}
    keep(out, "paillier", models, tables, data, two_classes(twin(parts).detach().numpy()))


def onnx(out, work):
    x, data = RANDOM.normal(size=(8, 3)).round(3), {"owners": [0]}
    body = "h = MatMul(x, w)\n y = Tanh(h)"
    imported.onnx_file(work / "m.onnx", body, w=RANDOM.normal(size=(3, 2)))
    inputs = [{"train": (x, np.arange(8) % 2)}, {"model": work / "m.onnx"}]
    outcomes, models = train(work, "replicated", inputs, data, {"kind": "imported", "owner": 1})
    w = safetensors.torch.load(outcomes[0].files["model.safetensors"])["w"].double()
    keep(out, "replicated", models, [x], data, torch.tanh(torch.tensor(x) @ w).softmax(1))


def bert(out, work):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 4}
    twin = hub.save(work / "m", "bert", **sizes | {"max_position_embeddings": 12})
    table = {"review": ["a good film", "it is not good"], "y": ["high", "low"]}
    data = {"owners": [0], "text": "review", "max_tokens": 8}
    inputs, model = [{"train": table}, {"model": work / "m"}], {"kind": "imported", "owner": 1}
    outcomes, models = train(work, "additive", inputs, data, model, epochs=1, learning_rate=0.01)
    twin.load_state_dict(safetensors.torch.load(outcomes[0].files["model.safetensors"]))
    logits = imported.first_output(twin, imported.tokens(work / "m", table["review"]))
    keep(out, "additive", models, [table], data, logits.softmax(1))


def commitments(out, work):
    """A committed training, a prediction and its audit, with each party's commitments."""
    tables, data = TABLES, MATCHED
    job = {"task": "train", "data": data | {"label": "y"}, "model": {"kind": "logistic"}}
    job |= {"train": QUICK, "reveal": {"model": [0]}}
    committed.write_study(work, "replicated", [{"train": x} for x in tables], **job)
    for n in (0, 1):
        commit_party(n, work / f"party{n}.yaml", work / "job.yaml", Observer())
    shutil.copy(work / "job.yaml", out / "train.yaml")
    trained = committed.run_study(work, "replicated").results
    models = [x.files["model.shares"] for x in trained]
    logits = jobs.applied(jobs.revealed_into(nn.Linear(5, 1), trained[0]), TABLE)
    keep(out, "replicated", models, tables, data, two_classes(logits))
    job = yaml.safe_load((out / "predict.yaml").read_text())
    inputs = [{"model": x} for x in models]
    for own, table in zip(inputs, tables, strict=False):
        own["predict"] = table
    predicted = committed.run_committed(work, "replicated", inputs, **job).results[0].files
    files = {"model.safetensors": trained[0].files["model.safetensors"], **predicted}
    for own, table in zip(inputs, [*tables, None], strict=True):
        own |= {"receipt": files["receipt.json"], **({"train": table} if table else {})}
    job |= {
        "task": "audit",
        "audit": {"kind": "kernel_shap", "rows": [1]},
        "reveal": {"audit": [0]},
    }
    for n in range(3):
        shutil.copytree(work / f"out{n}/commitments", out / f"commitments{n}")
        shutil.copy(work / f"{n}.pem", out)
    audited = committed.run_committed(work, "replicated", inputs, **job).results[0].files
    shutil.copy(work / "job.yaml", out / "audit.yaml")
    for name, content in (files | {"audit.csv": audited["audit.csv"]}).items():
        (out / name).write_bytes(content)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.LayerNorm(4))
        self.gate = nn.Parameter(torch.zeros(2, 4))

    def forward(self, x):
        h = self.body(x)
        return h[..., 1:3] * torch.sigmoid(h @ self.gate.T) if len(x) > 1 else h


def blueprints(out, work):
    for family in [*hub.FAMILIES, "pytorch"]:
        if family == "pytorch":
            source = model = Gated().eval()
            x = RANDOM.normal(size=(2, 3)).round(2)
        else:
            model = hub.save(source := work / family, family)
            pixels = RANDOM.normal(size=(1, 3, 16, 16)).round(1)
            x = np.array([[5, 9, 7]]) if family in hub.VOCABULARIES else pixels
        blueprint = loading.read(source).blueprint
        (out / f"{family}.json").write_text(loading.encode(blueprint) + "\n")
        shapes = {name: weight.shape for name, weight in blueprint.weights().items()}
        state = {name: torch.tensor(formats.weight(name, shapes[name])) for name in shapes}
        if family == "pytorch":
            model.load_state_dict(state)
        else:
            safetensors.torch.save_file(state, source / "model.safetensors")
            model = type(model).from_pretrained(source)
        y = model.double()(torch.tensor(x))
        y = (y if family == "pytorch" else y[0]).detach().ravel()[:8]
        dump(out / f"{family}.expected.json", {"x": x.tolist(), "y": y.numpy().round(6).tolist()})


def described(out, work):
    frame = describing.patients(150)[["income", "region", "days", "arm", "died"]]
    frame.to_csv(out / "examples.csv", index=False)
    statistics = ["summary", "correlation", {"group_by": "region", "mean": ["income"]}]
    statistics += [{"crosstab": ["arm", "died"]}, {"information_value": "died"}]
    statistics += [{"kaplan_meier": {"time": "days", "event": "died", "by": "arm"}}]
    dump(out / "statistics.json", statistics)
    tables = describing.tables_of(frame, "columns")
    outcome = describing.watch(work, tables, "columns", statistics, "replicated").results[0]
    dump(out / "tables.json", outcome.report["tables"])
    for name, content in outcome.files.items():
        (out / name).write_bytes(content)


def wire(out, work):
    def record(channel):
        stream, written = channel._streams[1 - channel.id], bytearray()
        write = stream.write
        stream.write = lambda pieces: written.extend(b"".join(pieces)) or write(pieces)
        formats.conversation(channel)
        return written

    for party, written in enumerate(memory.run_in_memory([record] * 2).results):
        (out / f"from{party}.bin.gz").write_bytes(gzip.compress(written, mtime=0))
    (reply,), _ = formats.answered([msgpack.packb({"probe": 1})])
    greeting = msgpack.unpackb(reply) | {"id": 0, "to": 1, "use": "watch"}
    (out / "greeting.msgpack").write_bytes(msgpack.packb(greeting))


CASES = {
    "replicated": study,
    "committed": commitments,
    "described": described,
    "additive": partial(measurements, "additive"),
    "emulated": partial(measurements, "emulated"),
    **{case.__name__: case for case in (cox, fantastic4, paillier, onnx, bert, blueprints, wire)},
}

if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        (out := Path(sys.argv[1], name)).mkdir(parents=True)
        with tempfile.TemporaryDirectory() as work:
            CASES[name](out, Path(work))
