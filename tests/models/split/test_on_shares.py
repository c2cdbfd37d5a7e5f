"""`kind: split` under the sharing protocols, against a PyTorch twin."""

import contextlib
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from support.committed import run_committed
from support.jobs import (
    applied,
    columns_of,
    predictions,
    revealed_into,
    run_job,
    run_training,
    standardized,
    train_twin,
)
from support.processes import Study, mpcnet
from support.resuming import Small
from support.workers import workers as on_workers
from torch import nn
from torch.nn import functional as F

from mpcnet.errors import ConfigError

ROWS = 64
X = np.random.default_rng(0).normal(size=(ROWS, 5)) * [1, 10, 1e-2, 1, 100] + 5
Z = standardized(X, np.arange(ROWS))
CLASSES, NUMBERS = Z[:, [0, 2, 4]].argmax(1), 1000 + 50 * (Z[:, 1] - Z[:, 3])
COLUMNS = {"split": "columns"}
TRAIN = {"epochs": 2, "batch_size": 32, "optimizer": "sgd", "learning_rate": 0.3}
slow = pytest.mark.slow


def model(outputs, **more):
    return {
        "kind": "split",
        "bottom": [{"linear": 3}, "tanh"],
        "bottoms": {1: [{"linear": 4}, "relu", {"linear": 2}]},
        "interactive": {"size": 4, "activation": "tanh"},
        "top": [{"linear": outputs}],
        **more,
    }


class Twin(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        torch.manual_seed(0)
        first = nn.Sequential(nn.Linear(2, 3), nn.Tanh())
        second = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
        self.bottoms, self.interactive = nn.ModuleList([first, second]), nn.Linear(5, 4)
        self.top = nn.Sequential(nn.Linear(4, outputs))
        self.double()

    def forward(self, x):
        joined = torch.cat([self.bottoms[0](x[:, :2]), self.bottoms[1](x[:, 2:])], 1)
        return self.top(self.interactive(joined).tanh())


def tables(labels, name="train"):
    return [{name: columns_of(X, [0, 1], y=labels.tolist())}, {name: columns_of(X, [2, 3, 4])}]


def predicting(trained, labels, **model):
    inputs = [{"model": x.files["model.shares"]} for x in trained if x]
    for own, table in zip(inputs, tables(labels, "predict"), strict=False):
        own |= table
    data, reveal = {"owners": [0, 1], **COLUMNS}, {"predictions": [1]}
    return {"inputs": inputs, "task": "predict", "data": data, "model": model, "reveal": reveal}


@pytest.mark.parametrize(
    ("setup", "outputs", "workers"),
    [
        ("replicated", 3, 1),
        ("additive2", 1, 1),
        pytest.param("fantastic4", 3, 1, marks=slow),
        pytest.param("replicated", 1, 2, marks=slow),
    ],
)
def test_training_the_revealed_model_and_predictions_follow_pytorch(
    tmp_path, setup, outputs, workers
):
    twin, labels = Twin(outputs), CLASSES if outputs > 1 else NUMBERS
    inputs, train = tables(labels), TRAIN | ({} if outputs > 1 else {"loss": "mse"})
    inputs[1]["model"] = safetensors.torch.save(twin.state_dict())
    with on_workers(workers) if workers > 1 else contextlib.nullcontext():
        trained = run_training(
            tmp_path, setup, inputs, COLUMNS, model=model(outputs, owner=1), train=train
        )
        asked = run_job(tmp_path, setup, **predicting(trained, labels, **model(outputs)))
    start, optimizer = applied(twin, Z), torch.optim.SGD(twin.parameters(), 0.3)
    targets = labels if outputs > 1 else standardized(labels[:, None], slice(None))
    train_twin(twin, Z, targets, F.cross_entropy if outputs > 1 else F.mse_loss, optimizer, 2, 32)
    wanted, found = applied(twin, Z), predictions(asked[1])
    assert np.abs(wanted - start).max() > 0.1
    raw = applied(revealed_into(Twin(outputs), trained[0]), X)
    if outputs > 1:
        chances = np.array([found[f"p_{x}"] for x in range(3)], float).T
        assert chances == pytest.approx(torch.tensor(wanted).softmax(1).numpy(), abs=2e-3)
        assert raw == pytest.approx(wanted, abs=2e-3)
        loss = F.cross_entropy(torch.tensor(wanted), torch.tensor(labels)).item()
    else:
        wanted = wanted[:, 0] * labels.std() + labels.mean()
        assert np.array(found["prediction"], float) == pytest.approx(wanted, abs=0.2)
        assert raw[:, 0] == pytest.approx(wanted, abs=0.2)
        loss = np.mean((wanted - labels) ** 2)
    assert trained[1].report["metrics"]["loss"] == pytest.approx(loss, rel=5e-3)
    assert not any(
        "activation" in x["what"] or "gradient" in x["what"] for x in trained[0].revealed
    )


def test_images_a_fixed_bottom_and_a_guest_without_features(tmp_path):
    pixels = np.random.default_rng(1).integers(0, 256, (ROWS, 3, 4, 4), np.uint8)
    inputs = [{"train": x} for x in (pixels[:, :1], {"y": CLASSES.tolist()}, pixels[:, 1:])]
    bottom = [{"conv2d": {"out_channels": 2, "kernel_size": 3}}, "flatten"]
    given = model(3, bottom=bottom, bottoms={0: "flatten"})
    given["interactive"]["dropout"] = 0.5
    train = {"max_steps": 1}
    trained = run_training(tmp_path, "replicated", inputs, COLUMNS, model=given, train=train)[0]
    weights = safetensors.torch.load(trained.files["model.safetensors"])
    pair = [
        [weights[f"{x}.{y}"] for y in ("weight", "bias")]
        for x in ("bottoms.2.0", "interactive", "top.0")
    ]
    x = torch.tensor(pixels / 255)
    joined = torch.cat([x[:, :1].flatten(1), F.conv2d(x[:, 1:], *pair[0]).flatten(1)], 1)
    logits = F.linear(F.linear(joined, *pair[1]).tanh(), *pair[2])
    loss = F.cross_entropy(logits, torch.tensor(CLASSES)).item()
    assert trained.report["metrics"]["loss"] == pytest.approx(loss, abs=2e-3)


def test_what_does_not_fit_is_named(tmp_path):
    def train(given):
        options = {"model": given, "train": {"max_steps": 1}, "reveal": {"model": [0]}}
        return run_training(tmp_path, "emulated", tables(CLASSES), COLUMNS, **options)

    for given, problem in (
        (model(2), r"model.top\[0\]: the network ends in 2 values"),
        (model(3, bottoms={1: "identity"}), r"model.bottoms.1\[0\]: a revealed model takes"),
    ):
        with pytest.raises(ConfigError, match=problem):
            train(given)
    for saved, problem in (
        (model(3), "model.top: differs from the saved model's"),
        ({"kind": "logistic"}, "holds a model of kind logistic"),
    ):
        asking = predicting(train(saved), CLASSES, **model(1))
        with pytest.raises(ConfigError, match=problem):
            run_job(tmp_path, "emulated", **asking)


@slow
def test_a_broken_run_resumes(tmp_path):
    study = Small(tmp_path)
    weights = Twin(1)
    weights.bottoms[1][0] = nn.Linear(2, 4)
    safetensors.torch.save_file(weights.state_dict(), tmp_path / "start")
    study.edit("party2.yaml", inputs={"model": "start"})
    study.edit("job.yaml", model=model(1, owner=2))
    study.finish()
    unbroken = study.model()
    study.crash(5)
    assert study.finish()["resumed_from"] == 4
    assert study.model() == pytest.approx(unbroken, abs=2e-3)


@slow
def test_a_sweep_commitments_and_an_audit(tmp_path):
    data = {"owners": [0, 1], "label": "y", **COLUMNS}
    train = TRAIN | {"learning_rate": [0.1, 0.3]}
    job = {"task": "train", "data": data | {"holdout": 0.2}, "model": model(3), "train": train}
    trained = run_committed(tmp_path, "replicated", tables(CLASSES), reveal={"model": [0]}, **job)
    asking = predicting(trained.results, CLASSES, kind="split")
    asked = run_committed(tmp_path, "replicated", **asking).results
    wanted = revealed_into(Twin(3), trained.results[0])(torch.tensor(X)).softmax(1)[:, 0]
    found = np.array(predictions(asked[1])["p_0"], float)
    assert found == pytest.approx(wanted.tolist(), abs=2e-3)
    for own, table, outcome in zip(asking["inputs"], [*tables(CLASSES), {}], asked, strict=True):
        own |= table | {"receipt": outcome.files["receipt.json"]}
    asking |= {"task": "audit", "model": {"kind": "trained"}, "reveal": {"audit": [1]}}
    for audit in ({"kind": "knn_shapley", "detail": "rows"}, {"kind": "kernel_shap"}):
        audited = run_committed(tmp_path, "replicated", audit=audit | {"rows": [1]}, **asking)
        assert any(name.endswith(".csv") for name in audited.results[1].files)


@slow
def test_the_example_moves_to_shares_with_an_exact_plan_a_store_and_workers(tmp_path):
    with Study(tmp_path, "additive") as study:
        data = {"owners": [0, 1], "label": "malignant", "holdout": 0.2, "id": "patient", **COLUMNS}
        job = {"model": {"kind": "split"}, "train": {"epochs": 2}, "workers": 2}
        study.edit("job.yaml", data=data, **job)
        for task in ("train", "predict"):
            plan = json.loads(mpcnet("plan", "--json", cwd=tmp_path).out)
            assert study.local("--offline").status == study.local().status == 0
            report = study.report(0)
            assert report["material"]["made_on_the_fly"] == 0
            online = plan["stock"]["parties"][0]["online_bytes_sent"]
            assert (report["bytes_sent"], report["rounds"]) == (online, plan["rounds"])
            if task == "train":
                assert report["metrics"]["auc"] > 0.97
                for party, name in enumerate(["clinic", "lab"]):
                    inputs = {
                        "predict": f"data/{name}.csv",
                        "model": f"out/party{party}/model.shares",
                    }
                    study.edit(f"party{party}.yaml", inputs=inputs)
                del data["holdout"]
                study.edit(
                    "job.yaml", task="predict", data=data, train=None, reveal={"predictions": [0]}
                )
