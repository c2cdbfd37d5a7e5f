"""Split networks against PyTorch, and against scikit-learn's metrics."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from support.jobs import columns_of, predictions, standardized
from support.split import Twin, run_split, saved, with_models
from torch import nn
from torch.nn import functional as F

from mpcnet.errors import ConfigError, DisagreementError, InputError, RangeError
from mpcnet.ml.training import shuffled
from mpcnet.models import underfitting
from mpcnet.models.split.paillier.interactive import HostSide

ROWS = 40
X = np.random.default_rng(0).normal(size=(ROWS, 6)) * [1, 10, 1e-3, 1, 1e6, 1] + 5
Z = standardized(X, np.arange(ROWS))
LABELS = {
    "binary": (Z[:, 0] + Z[:, 2] - Z[:, 5] > 0.8).astype(int),
    "classes": Z[:, [1, 3, 4]].argmax(1),
    "number": 1000 + 50 * (Z[:, 3] - Z[:, 4]),
}
PREDICT = {"task": "predict", "model": {"kind": "trained"}, "reveal": {"predictions": [0]}}


def inputs_of(problem="binary", places=((0, 1), (2, 3, 4, 5)), guest=0):
    tables = [columns_of(X, own) for own in places]
    tables[guest]["y"] = LABELS[problem].tolist()
    return [{"train": table} for table in tables]


def small(outputs=1, **interactive):
    return {
        "kind": "split",
        "bottom": [{"linear": 3}, "tanh"],
        "interactive": {"size": 4, "activation": "tanh", **interactive},
        "top": [{"linear": outputs}],
    }


def twin_of(outcomes, places, guest, outputs):
    bottoms = {
        party: nn.Sequential(nn.Linear(len(own), 3), nn.Tanh())
        for party, own in enumerate(places)
        if own
    }
    return Twin(outcomes, guest, bottoms, torch.tanh, nn.Sequential(nn.Linear(4, outputs)))


def row_losses(problem, outputs, rows):
    y = LABELS[problem]
    if problem == "number":
        return (outputs[:, 0] - torch.tensor((y - y.mean()) / y.std())[rows]) ** 2
    if problem == "classes":
        return F.cross_entropy(outputs, torch.tensor(y[rows]), reduction="none")
    wanted = torch.tensor(y[rows]).double()
    return F.binary_cross_entropy_with_logits(outputs[:, 0], wanted, reduction="none")


def train_twenty_steps(twin, problem, places, settings):
    local = torch.optim.SGD if "optimizer" in settings else torch.optim.Adam
    optimizers = [
        local([*twin.bottoms.parameters(), *twin.top.parameters()], 0.01),
        torch.optim.SGD([twin.weight, twin.bias], 0.2),
    ]
    for epoch in range(1, 5):
        for rows in shuffled(ROWS, 0, "epoch", epoch).reshape(-1, 8):
            twin.zero_grad()
            losses = row_losses(problem, twin([Z[np.ix_(rows, own)] for own in places]), rows)
            if "selective" in settings:
                weights = ROWS / (2 * np.bincount(LABELS[problem]))
                losses = (losses * torch.tensor(weights[LABELS[problem][rows]])).topk(4).values
            losses.mean().backward()
            for optimizer in optimizers:
                optimizer.step()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] *= 0.8


@pytest.mark.parametrize(
    ("problem", "places", "guest", "emulate", "settings"),
    [
        ("binary", [(0, 1), (2, 3, 4, 5)], 0, False, {}),
        ("classes", [(0, 1), (2, 3), (4, 5)], 1, False, {}),
        ("number", [(0, 1, 2), (3, 4, 5), ()], 2, True, {"loss": "mse", "optimizer": "sgd"}),
        ("binary", [(0, 1), (2, 3, 4, 5)], 0, True, {"selective": 0.5, "balanced": True}),
    ],
    ids=["one host", "two hosts", "a guest with labels alone", "selective and balanced"],
)
def test_twenty_steps_follow_pytorch(tmp_path, problem, places, guest, emulate, settings):
    inputs, outputs = inputs_of(problem, places, guest), 3 if problem == "classes" else 1
    settings = {"batch_size": 8, "schedule": {"kind": "exponential", "gamma": 0.8}, **settings}
    options = {"emulate": emulate, "model": small(outputs, learning_rate=0.2)}
    for _ in range(5):  # the start is random, and from a rare one the weights hardly move
        first = run_split(tmp_path, inputs, train={**settings, "max_steps": 1}, **options)
        twin, start = (twin_of(first, places, guest, outputs) for _ in range(2))
        train_twenty_steps(twin, problem, places, settings)
        if (twin.weight - start.weight).abs().max() > 0.031:
            break
    last = run_split(
        tmp_path, with_models(inputs, first), train={**settings, "epochs": 4}, **options
    )
    assert [(x.report["steps"], x.report["stopped"]) for x in last] == [(20, None)] * len(places)
    end = twin_of(last, places, guest, outputs)
    assert end.distance(twin) < 1e-3
    assert (end.weight - start.weight).abs().max() > 0.03


@pytest.mark.parametrize(("problem", "outputs"), [("binary", 1), ("classes", 3), ("number", 1)])
def test_predictions_and_metrics_are_the_twins(tmp_path, problem, outputs):
    places, y = [(0, 1), (2, 3), (4, 5)], LABELS[problem]
    inputs, reveal = inputs_of(problem, places), {"metrics": [1]}
    settings = {"max_steps": 1, **({"loss": "mse"} if problem == "number" else {})}
    model = small(outputs, dropout=0.5)
    trained = run_split(tmp_path, inputs, model=model, train=settings, reveal=reveal)
    raw = twin_of(trained, places, 0, outputs)([Z[:, own] for own in places]).detach()
    again = {**PREDICT, "reveal": {"predictions": [0, 2]}}
    guest, blind, host = run_split(tmp_path, with_models(inputs, trained, "predict"), **again)
    assert (blind.files, host.files) == ({}, guest.files)
    found = {name: np.array(column, float) for name, column in predictions(guest).items()}
    if problem == "number":
        wanted = raw[:, 0].numpy() * y.std() + y.mean()
        assert found["prediction"] == pytest.approx(wanted, abs=0.05)
        error = metrics.mean_squared_error(y, wanted)
        scores = {"rmse": error**0.5, "loss": error}
    else:
        chances = (raw if outputs > 1 else F.pad(raw, (1, 0))).softmax(1).numpy()
        assert found["p_1"] == pytest.approx(chances[:, 1], abs=1e-3)
        scores = {"loss": metrics.log_loss(y, chances)}
        scores["accuracy"] = np.mean(found["prediction"] == y)
        if problem == "binary":
            scores["auc"] = metrics.roc_auc_score(y, chances[:, 1])
    assert trained[1].report["metrics"] == pytest.approx(scores, rel=1e-3, abs=0.004)
    assert ["metrics" in x.report for x in trained] == [False, True, False]


def test_the_default_networks_learn_from_a_small_difference_of_a_host_s_columns(tmp_path):
    common, signal, noise = np.random.default_rng(2).normal(size=(3, 400))
    host = {"a": common.tolist(), "b": (common + signal / 10).tolist(), "constant": [7] * 400}
    inputs = [{"train": {"x": noise.tolist(), "y": (signal > 0).tolist()}}, {"train": host}]
    options = {"data": {"holdout": 0.25}, "reveal": {"metrics": [0]}, "metrics": ["auc"]}
    trained = run_split(tmp_path, inputs, train={"epochs": 3}, **options)
    assert trained[0].report["metrics"]["auc"] > 0.85
    found = predictions(run_split(tmp_path, with_models(inputs, trained, "predict"), **PREDICT)[0])
    assert metrics.roc_auc_score(signal > 0, np.array(found["p_True"], float)) > 0.85


def test_dropout_keeps_dropped_units_from_learning(tmp_path):
    model = small(size=200, dropout=0.25)
    trained = run_split(tmp_path, inputs_of(), model=model, train={"batch_size": 1, "max_steps": 1})
    assert 25 < (saved(trained[0])[1]["interactive.bias"] == 0).sum() < 80


def test_the_report_names_every_leak_and_a_fixed_bottom_gets_no_gradient(tmp_path):
    model = {**small(), "bottoms": {2: "identity"}}
    settings = {"epochs": 5, "batch_size": 20, "selective": 0.25, "stop_below": 100}
    reveal = {"metrics": [1], "stopping": True}
    inputs = inputs_of(places=[(0, 1), (2, 3), (4, 5)])
    outcomes = run_split(
        tmp_path, inputs, model=model, train=settings, reveal=reveal, metrics=["loss"]
    )
    assert {(x.report["steps"], x.report["stopped"]) for x in outcomes} == {(2, "low loss")}
    assert outcomes[0].revealed == outcomes[1].revealed == outcomes[2].revealed
    forward = "party {}'s part of the interactive layer's pre-activations".format
    assert [tuple(entry.values()) for entry in outcomes[0].revealed] == [
        (forward(1), [20, 4], [0], 2),
        (forward(2), [20, 4], [0], 2),
        ("which rows of a batch are the hardest", [5], [1], 2),
        ("each row's gradient of party 1's activations, which shows its label", [5, 3], [1], 2),
        ("whether training stops", [], [0, 1, 2], 1),
        (forward(1), [40, 4], [0], 1),
        (forward(2), [40, 4], [0], 1),
        ("loss", [], [0, 1], 1),
        (underfitting.WHAT, [2], [0, 1], 1),
    ]
    assert set(saved(outcomes[2])[1]) == {"mean", "spread", "share.2"}


def test_a_host_can_sort_the_rows_by_their_labels(tmp_path, monkeypatch):
    """A leak that the docs state."""
    got, backward = [], HostSide.backward
    monkeypatch.setattr(HostSide, "backward", lambda side: got.append(backward(side)) or got[-1])
    settings = {"epochs": 1, "batch_size": ROWS, "seed": 0}
    run_split(tmp_path, inputs_of(), model=small(activation="identity"), train=settings)
    (gradients,), labels = got, LABELS["binary"][shuffled(ROWS, 0, "epoch", 0)]
    assert list(gradients @ gradients[0] > 0) == list(labels == labels[0])


def test_real_tables_are_matched_encoded_and_kept_from_the_peer(tmp_path):
    ids, y = [f"patient-{row}" for row in range(ROWS)], np.where(LABELS["binary"], "yes", "no")
    guest = {"id": ids[:30], "y": y[:30].tolist(), "weight": X[:30, 0].tolist()}
    wards = ["north wing", "south wing"] * 18
    host = {"id": ids[:3:-1], "ward": wards, "sodium": ["", *X[:4:-1, 2].tolist()]}
    inputs, data = [{"train": guest}, {"train": host}], {"id": "id", "missing": "mean"}
    trained = run_split(
        tmp_path, inputs, emulate=False, data=data, model=small(), train={"epochs": 1}
    )
    assert trained[0].report["rows"] == 26
    inputs[1]["train"] = dict(reversed(host.items()))
    again = run_split(
        tmp_path, with_models(inputs, trained, "predict"), emulate=False, data=data, **PREDICT
    )
    found = predictions(again[0])
    assert found["id"] == ids[:30]
    assert [cell == "" for cell in found["p_yes"]] == [True] * 4 + [False] * 26
    for word in (b"patient-", b"sodium", b"north wing"):
        assert (
            word not in trained[0].received + again[0].received + trained[0].files["model.shares"]
        )


def test_images_with_a_convolution_and_batch_norm(tmp_path):
    pixels = np.random.default_rng(1).integers(0, 256, (ROWS, 4, 4), np.uint8)
    inputs = [{"train": {"y": LABELS["binary"].tolist()}}, {"train": pixels}]
    bottom = [{"conv2d": {"out_channels": 2, "kernel_size": 3}}, "batch_norm2d", "flatten"]
    model = {**small(), "bottom": bottom}
    trained = run_split(tmp_path, inputs, model=model, train={"epochs": 2})
    layers = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten())
    twin = Twin(trained, 0, {1: layers}, torch.tanh, nn.Sequential(nn.Linear(4, 1))).eval()
    found = predictions(run_split(tmp_path, with_models(inputs, trained, "predict"), **PREDICT)[0])
    wanted = twin({1: pixels[:, None] / 255}).sigmoid().detach().numpy()[:, 0]
    assert np.array(found["p_1"], float) == pytest.approx(wanted, abs=1e-3)


def test_divergence_is_an_error_and_no_wrong_number(tmp_path):
    model = {"kind": "split", "interactive": {"learning_rate": 100, "activation": "identity"}}
    with pytest.raises(RangeError):
        run_split(tmp_path, inputs_of("number"), model=model, train={"loss": "mse"})


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (
            {"top": [{"linear": 5}]},
            r"model.top\[0\]: the network ends in 5 values, but there are 2",
        ),
        ({"bottom": [{"linear": 2000}]}, r"model.bottom\[0\]: .* at most 1,024 values"),
        ({"bottoms": {1: [{"max_pool2d": 2}]}}, r"model.bottoms.1\[0\]: MaxPool2d gets examples"),
    ],
)
def test_a_layer_that_does_not_fit_is_named(tmp_path, model, problem):
    with pytest.raises(ConfigError, match=problem):
        run_split(tmp_path, inputs_of(), model={"kind": "split", **model})


def test_saved_parts_must_fit_the_job_the_data_and_each_other(tmp_path):
    inputs = inputs_of()
    one, two = (run_split(tmp_path, inputs, model=small(), train={"epochs": 1}) for _ in "12")
    going_on, asking = with_models(inputs, one), with_models(inputs, one, "predict")
    far = {**inputs[1]["train"], "x3": [1e5] * ROWS}
    relabelled = {**inputs[0]["train"], "y": [0, 1, 2, 2] * 10}
    other = {"kind": "split", "interactive": {"size": 5}}
    cases = [
        (with_models(inputs, [one[0], two[1]]), {}, DisagreementError, "from different runs"),
        (with_models(inputs, one[::-1]), {}, InputError, "holds the shares of party 1"),
        ([going_on[0], inputs[1]], {}, DisagreementError, "only some parties have an input"),
        (going_on, {"emulate": False}, InputError, "was made under emulated"),
        (going_on, {"precision": 16}, InputError, "trained with `precision: 20`"),
        (going_on, {"model": other}, ConfigError, "interactive.size: differs from the saved"),
        (going_on, {"model": {**small(), "bottom": "relu"}}, ConfigError, "model.bottom: differs"),
        (going_on, {"train": {"loss": "mse"}}, ConfigError, "saved model predicts a class"),
        ([{**going_on[0], "train": relabelled}, going_on[1]], {}, InputError, "row 4, column 'y'"),
        ([*going_on, inputs[1]], {}, ConfigError, r"is of parties \[0, 1\]"),
        (asking, {**PREDICT, "reveal": {"predictions": [1]}}, ConfigError, "party 0 is the guest"),
        (
            [asking[0], {**asking[1], "predict": far}],
            PREDICT,
            InputError,
            "'x3': the value is over",
        ),
    ]
    for given, sections, kind, problem in cases:
        with pytest.raises(kind, match=problem):
            run_split(tmp_path, given, **sections)
