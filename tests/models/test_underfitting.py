"""Networks that are left to the defaults, and what the metrics' recipients are told."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from support.jobs import applied, columns_of, revealed_into, run_training
from support.resuming import Small
from support.split import run_split

from mpcnet.cli.summary import summarize
from mpcnet.config import job_file
from mpcnet.models import underfitting

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(50, 8, (400, 2)).round(1)
LINE = 3 * X[:, 0] + RANDOM.normal(size=400)
RARE = (RANDOM.random(400) < expit(-3.5 + (X[:, 0] - 50) / 8)).astype(int)
THREE = np.digitize(X[:, 0], [40, 45])
NETWORK = {"kind": "network", "layers": [{"linear": 8}, "relu", {"linear": 1}]}


def trained(folder, y, setup="emulated", **sections):
    inputs = [{"train": columns_of(X, [0], y=y)}, {"train": columns_of(X, [1])}]
    sections = {"reveal": {"model": [0], "metrics": [0]}, **sections}
    return run_training(folder, setup, inputs, {"split": "columns"}, **sections)


def twin(outcome, outputs=1):
    layers = torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, outputs)
    return applied(revealed_into(torch.nn.Sequential(*layers), outcome), X)


def said(outcome):
    return ["falling" if "falling" in text else "constant" for text in outcome.report["warnings"]]


def test_a_default_network_learns_a_line(tmp_path):
    first, _ = trained(tmp_path, LINE, model=NETWORK, train={"loss": "mse"})
    assert first.report["steps"] == 58 * 7
    assert np.polyfit(X[:, 0], twin(first)[:, 0], 1)[0] == pytest.approx(3, abs=0.1)
    assert "constant" not in said(first)


@pytest.mark.parametrize(("y", "outputs"), [(RARE, 1), (RARE, 2), (THREE, 3)])
def test_the_last_bias_starts_at_the_labels_mean(tmp_path, monkeypatch, y, outputs):
    monkeypatch.setattr(job_file, "LEAST_STEPS", 1)
    monkeypatch.setattr(job_file.Job, "epochs", lambda *_: 0)
    model = {"kind": "network", "layers": [{"linear": outputs}, "identity"]}
    first, *_ = trained(tmp_path, y, "replicated", model=model, reveal={"model": [0]})
    module = torch.nn.Sequential(torch.nn.Linear(2, outputs))
    logits = applied(revealed_into(module, first), X.mean(0, keepdims=True))[0]
    shares = torch.softmax(torch.tensor([0, *logits][-max(outputs, 2) :]), 0)
    np.testing.assert_allclose(shares, np.bincount(y) / len(y), atol=2e-3)


@pytest.mark.parametrize(
    ("y", "kind", "train", "expected"),
    [
        (LINE, "linear", {"epochs": 3}, ["falling"]),
        (LINE, "linear", {"epochs": 3, "learning_rate": [0.001, 0.01]}, ["falling"]),
        (LINE, "linear", {"optimizer": "sgd", "learning_rate": 0.2}, []),
        (RARE, "logistic", {"epochs": 5}, ["falling", "constant"]),
        (RARE, "logistic", {"optimizer": "sgd", "learning_rate": 2}, []),
        (RARE, "logistic", {"optimizer": "sgd", "learning_rate": 0.3, "balanced": True}, []),
        (THREE, "logistic", {"epochs": 1, "learning_rate": 1e-4}, ["constant"]),
    ],
)
def test_only_who_gets_the_metrics_is_warned(tmp_path, y, kind, train, expected):
    inputs = [{"train": columns_of(X, [0, 1], y=y)}]
    if isinstance(train.get("learning_rate"), list):
        inputs[0]["test"] = inputs[0]["train"]
    sections = {"model": {"kind": kind}, "train": train, "reveal": {"metrics": [1]}}
    owner, told, _ = run_training(tmp_path, "replicated", inputs, {}, **sections)
    assert (said(told), "warnings" in owner.report) == (expected, False)
    assert {"what": underfitting.WHAT, "shape": [2], "to": [1], "times": 1} in owner.revealed


def test_a_split_network_is_warned_of_too(tmp_path):
    inputs = [{"train": columns_of(X, [1], y=LINE)}, {"train": columns_of(X, [0])}]
    train = {"loss": "mse", "epochs": 1, "learning_rate": 1e-5}
    model = {"kind": "split", "interactive": {"learning_rate": 1e-5}}
    inputs[0]["train"]["y"] = RANDOM.normal(size=400)
    _, host = run_split(tmp_path, inputs, model=model, train=train, reveal={"metrics": [1]})
    assert said(host) == ["constant"]


def test_the_warning_outlasts_a_crash_and_an_undefined_metric_is_said_to_be(tmp_path):
    study = Small(tmp_path, "additive", "ot", emulate=True)
    study.edit("job.yaml", reveal={"metrics": [0]}, metrics=["auc", "recall", "accuracy"])
    study.crash(15)
    finished = study.run()[0]
    assert finished.report["resumed_from"] == 14
    assert said(finished) == ["falling"]
    assert finished.report["warnings"][0] in summarize({"party 0": finished})

    study.tables("train", test="none{}.csv")
    study.edit("party1.yaml", inputs={"train": "table1.csv", "test": "none1.csv"})
    (tmp_path / "none0.csv").write_text("a,b,y\n0.5,1,0\n-1,2,0\n")
    (tmp_path / "none1.csv").write_text("c,d\n-3.5,1\n-2,0\n")
    finished = study.run()[0]
    assert finished.report["metrics"] == {"accuracy": 1, "auc": None, "recall": None}
    assert "test auc: undefined, as all of these rows are of one class" in summarize({"": finished})
