"""Public messages tell nothing of the data: two data sets of one shape give the same ones."""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from support.committed import run_committed
from support.imported import onnx_file
from support.jobs import FEW, columns_of, run_job
from support.resuming import Small
from support.split import run_split, with_models

from mpcnet.ml import scaling
from mpcnet.net import Channel, control

# Where a message is heard that may differ, though not in its length.
# docs/design/security.md has the list.
RANDOM = {
    "saved_model.name_run",  # a random name of the run
    "saved_model.check_one_run",  # a digest of what is public of a model, that name included
    "union._sums",  # ciphertexts under the owners' joint key
    "base.copies_agree",  # hashes of shares, under keys of their holders
    "ledger._claims",  # commitments, which hide their values
    "task._link",  # the digests of the receipts that an audit rests on
    "broadcast",  # the proofs' points and coins, and their hashes
    "receipts",  # signatures, and digests of commitments
    "checked_source._exchange_places",  # of matched rows, in an order that a secret salt decides
    "manager",  # random names of a run and its attempts
}
_RELAYS = {"channel", "stage", "alignment.gather", "names.send_names"}

ROWS = 24
SHORT = {"epochs": 1, "batch_size": 12}
NETWORK = {"kind": "network", "layers": [{"linear": 3}, "relu", {"linear": 1}]}


def _place(frame):
    module = Path(frame.f_code.co_filename).stem
    return module, f"{module}.{frame.f_code.co_qualname.split('.<')[0].rpartition('.')[2]}"


@pytest.fixture
def heard(monkeypatch):
    """What runs a job, and gives for each party the place, sender and content of all it heard."""
    log, publish, receive = defaultdict(list), Channel.publish, Channel.receive_public

    def note(channel, values):
        frame = sys._getframe(2)
        while _RELAYS.intersection(_place(frame)):
            frame = frame.f_back
        random = RANDOM.intersection(_place(frame))
        for peer in values.keys() - {channel.id}:
            message = control.pack(values[peer])
            log[channel.id].append((_place(frame)[1], peer, len(message) if random else message))
        return values

    def run(job, *arguments):
        log.clear()
        job(*arguments)
        return dict(log)

    monkeypatch.setattr(Channel, "publish", lambda me, value: note(me, publish(me, value)))
    monkeypatch.setattr(Channel, "receive_public", lambda me, x: note(me, {x: receive(me, x)})[x])
    return run


def people(seed, split, measured=False, colours=("red", "blue"), classes=("ill", "well")):
    """Two owners' tables. Values, their size, gaps, ids and frequencies all follow the seed."""
    rng = np.random.default_rng(seed)
    x = rng.normal(rng.normal(size=3) * 10**seed, 10**seed, (ROWS, 3)).round(3)
    often = np.arange(ROWS) % (2 + seed) == 0
    y = (x[:, 0] * 2 if measured else np.where(np.roll(often, seed), *classes)).tolist()
    colour, ids = np.where(often, *colours).tolist(), [f"p{seed}-{at}" for at in range(ROWS)]
    gaps = ["" if at % (5 + seed) == 0 else value for at, value in enumerate(x[:, 2])]
    if split == "columns":
        theirs = [f"q{at}" if at // 2 == seed else id for at, id in enumerate(ids)]
        return [columns_of(x, [0], id=ids, y=y), columns_of(x, [1], id=theirs, c=colour, g=gaps)]
    whole = columns_of(x, [0, 1], y=y, c=colour, g=gaps)
    return [{k: v[rows] for k, v in whole.items()} for rows in (slice(12), slice(12, None))]


def lifecycle(folder, seed, split, model, commit=False, setup="replicated", audit=None, **names):
    """Train, predict, and perhaps audit."""
    kind = model["kind"]
    tables = people(seed, split, kind in ("linear", "poisson", "cox"), **names)
    for table in (x for x in tables if "y" in x and kind in ("poisson", "cox")):
        counts = np.abs(table["y"]).round()
        table |= {"y": counts} if kind == "poisson" else {"t": counts, "y": 1 * (counts % 5 != 4)}
    data = {
        "owners": [0, 1],
        "split": split,
        **({} if model is TREES else {"missing": "mean"}),
        **FEW,
    }
    data |= {"id": "id"} if split == "columns" else {}
    job = {"data": data | {"label": "y", "holdout": 0.25}, "model": model, "commit": commit}
    job["data"] |= {"time": "t"} if kind == "cox" else {}
    solved = kind in ("poisson", "cox") or model is LASSO
    job |= {"train": SHORT} if model not in (LOGISTIC, TREES) and not solved else {}
    inputs = [{"train": table} for table in tables]
    reveal = {
        "model": [0],
        "metrics": [1],
        **({"inference": [2]} if kind in ("poisson", "cox") else {}),
    }
    run = run_committed(folder, setup, inputs, task="train", reveal=reveal, **job)
    inputs = [{"model": x.files["model.shares"]} for x in run.results if x]
    for own, table in zip(inputs, tables, strict=False):
        own["predict"] = table
    data.pop("missing", None)
    job = {"data": data, "model": {"kind": "trained"}, "commit": commit}
    run = run_committed(folder, setup, inputs, task="predict", reveal={"predictions": [0]}, **job)
    if audit:
        for own, result, table in zip(inputs, run.results, [*tables, None], strict=True):
            own["receipt"] = result.files["receipt.json"]
            own |= {"train": table} if table and audit["kind"] != "robustness" else {}
        job = {"data": data, "model": job["model"], "audit": audit, "reveal": {"audit": [0]}}
        run_committed(folder, setup, inputs, task="audit", **job)


def imported(folder, seed):
    rng = np.random.default_rng(seed)
    onnx_file(folder / "m.onnx", "y = MatMul(x, w)", w=rng.normal(size=(3, 2)) * 10**seed)
    x, y = rng.normal(size=(ROWS, 3)), np.arange(ROWS) % (2 + seed) == 0
    model, data = {"kind": "imported", "owner": 1}, {"owners": [0]}
    for task, more in (
        ("train", {"train": SHORT, "reveal": {"model": [1]}}),
        ("predict", {"reveal": {"predictions": [0]}}),
    ):
        inputs = [
            {task: (x, y.astype(int)) if task == "train" else x},
            {"model": folder / "m.onnx"},
        ]
        job = {"model": model, "data": data, "commit": False, **more}
        run_committed(folder, "replicated", inputs, task=task, **job)


def program(folder, seed):
    (folder / "p.py").write_text("def f(party):\n    return party.input('x', 0).std().reveal(1)\n")
    inputs = [{"x": np.random.default_rng(seed).normal(size=5) * 10**seed}]
    run_committed(folder, "replicated", inputs, task="program", program="p.py:f", commit=False)


def described(split):
    def job(folder, seed):
        (folder / "p.py").write_text(
            "def f(party):\n    party.table(1, 'g'), party.table(1, 'c')\n"
        )
        inputs = [{"train": table} for table in people(seed, split, classes=("yes", "no"))]
        data = {"owners": [0, 1], "split": split, "id": "id" if split == "columns" else None}
        statistics = ["summary", "correlation", {"group_by": "c", "mean": "g"}]
        statistics += [{"crosstab": ["c", "y"]}, {"information_value": "y"}]
        statistics += [{"kaplan_meier": {"time": "t", "event": "y", "by": "c"}}]
        for own in inputs[: 1 if split == "columns" else 2]:
            own["train"]["t"] = np.abs(own["train"]["x0"]).tolist()
        job = {"statistics": statistics, "reveal": {"statistics": [0, 2]}}
        run_job(folder, "replicated", inputs, task="describe", data=data | FEW, **job)
        data |= {"min_rows": 1, "missing": 0}
        run_job(folder, "replicated", inputs, task="program", program="p.py:f", data=data)

    return job


def paillier(folder, seed):
    inputs = [{"train": table} for table in people(seed, "columns")]
    data = {"id": "id", "missing": "mean"}
    trained = run_split(folder, inputs, data=data, train=SHORT, emulate=False)
    job = {"task": "predict", "model": {"kind": "trained"}, "reveal": {"predictions": [0]}}
    inputs = with_models(inputs, trained, "predict")
    run_split(folder, inputs, data={"id": "id"}, emulate=False, **job)


def with_checkpoints(folder, seed):
    """The whole of a party's run, over TLS."""
    study = Small(folder / str(seed))
    table = study.folder / "table1.csv"
    table.write_text(table.read_text().replace("1", str(1 + seed)))
    study.train(max_steps=3)
    study.finish()


def of(*arguments, **options):
    return lambda folder, seed: lifecycle(folder, seed, *arguments, **options)


def slow(job):
    return pytest.param(job, marks=pytest.mark.slow)


TREES = {"kind": "boosted_trees", "n_estimators": 1, "max_depth": 2, "max_bins": 4}
LOGISTIC, SHAP = {"kind": "logistic"}, {"kind": "kernel_shap", "rows": 8, "background": 1}
LASSO = {"kind": "logistic", "penalty": "l1"}
JOBS = {
    "logistic by columns": of("columns", LOGISTIC),
    "linear by rows": of("rows", {"kind": "linear"}),
    "cox by columns": of("columns", {"kind": "cox"}),
    "poisson by rows": slow(of("rows", {"kind": "poisson"})),
    "lasso": slow(of("columns", LASSO)),
    "network by rows": of("rows", NETWORK),
    "trees by columns": of("columns", TREES),
    "trees by rows": of("rows", TREES),
    "split on shares": of("columns", {"kind": "split"}),
    "imported": imported,
    "program": program,
    "describe by columns": described("columns"),
    "describe by rows": slow(described("rows")),
    "paillier": paillier,
    "checkpoints": with_checkpoints,
    "kernel_shap": slow(of("columns", NETWORK, commit=True, audit=SHAP)),
    "knn_shapley": slow(
        of("rows", NETWORK, commit=True, audit={"kind": "knn_shapley", "rows": 8, "owner": 0})
    ),
    "robustness": slow(
        of(
            "columns",
            NETWORK,
            commit=True,
            audit={"kind": "robustness", "rows": 8, "sigma": 1, "samples": 10},
        )
    ),
    "additive": slow(of("columns", {"kind": "linear"}, setup="additive2")),
    "fantastic4": slow(of("rows", LOGISTIC, setup="fantastic4")),
}


def differing(first, second):
    """The places at which some party heard different messages."""
    assert {party: len(x) for party, x in first.items()} == {p: len(x) for p, x in second.items()}
    pairs = (pair for party in first for pair in zip(first[party], second[party], strict=True))
    return {a[0] for a, b in pairs if a != b}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_two_data_sets_of_one_shape_give_the_same_messages(heard, tmp_path, job):
    first, second = (heard(job, tmp_path, seed) for seed in (0, 1))
    assert first
    assert differing(first, second) == set()


def test_the_test_fails_if_an_owner_publishes_its_means(heard, tmp_path, monkeypatch):
    share_scaling = scaling.share_scaling

    def leaking(engine, owner, width, moments):
        engine.channel.publish(moments and moments.mean.tolist())
        return share_scaling(engine, owner, width, moments)

    monkeypatch.setattr(scaling, "share_scaling", leaking)
    runs = (heard(of("columns", NETWORK), tmp_path, seed) for seed in (0, 1))
    assert differing(*runs) == {
        "test_control_messages." + "test_the_test_fails_if_an_owner_publishes_its_means"
    }


@pytest.mark.parametrize("split", ["columns", "rows"])
def test_a_party_with_no_data_and_no_result_hears_nothing_of_the_names(heard, tmp_path, split):
    others = {"colours": ("a rather long colour", "green"), "classes": ("HIV", "influenza")}
    first, second = (heard(of(split, NETWORK, **names), tmp_path, 0) for names in ({}, others))
    assert differing({2: first[2]}, {2: second[2]}) == set()
