"""Other models than binary logistic regression, and the settings of `train`, against PyTorch."""

import functools

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy.special import softmax
from sklearn import metrics
from support.jobs import (
    applied,
    columns_of,
    predictions,
    revealed_into,
    run_job,
    run_training,
    standardized,
    train_twin,
    zeroed,
)
from torch import nn

from mpcnet.errors import ConfigError, DisagreementError, InputError, RangeError
from mpcnet.ml.training import shuffled

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(120, 4))
X = Z * [2e4, 3e-4, 4e11, 1] + [5e4, 1e-3, 2e12, 0]
CLASSES = (Z[:, :3] + RNG.normal(size=(120, 3)) / 2).argmax(1)
NAMES = np.array(["ant", "Bee", "cat"])
TRAIN, TEST = np.arange(80), np.arange(80, 120)
STANDARD = standardized(X, TRAIN)
SGD = {"epochs": 2, "batch_size": 32, "optimizer": "sgd", "learning_rate": 0.1}


def tables(split, y):
    if split == "columns":
        parts = {"train": TRAIN, "test": TEST}
        return [
            {name: columns_of(X, range(3), rows) for name, rows in parts.items()},
            {name: columns_of(X, [3], rows, y=y[rows]) for name, rows in parts.items()},
        ]
    return [
        {
            name: columns_of(X, range(4), rows, y=y[rows])
            for name, rows in (("train", TRAIN[part]), ("test", TEST[part]))
        }
        for part in (slice(25), slice(25, None))
    ]


def weights_of(module):
    return safetensors.torch.save(module.state_dict())


def sgd_twin(twin, x, y, loss, rate=0.1):
    optimizer = torch.optim.SGD(twin.double().parameters(), rate)
    return train_twin(twin, x, y, loss, optimizer, 2, 32)


@pytest.mark.parametrize(("split", "setup"), [("columns", "replicated"), ("rows", "additive2")])
def test_classes_in_words_and_all_their_metrics(tmp_path, split, setup):
    names = ["accuracy", "top_k_accuracy", "precision", "recall", "auc", "loss"]
    inputs = tables(split, NAMES[CLASSES])
    first, *_ = run_training(
        tmp_path, setup, inputs, {"split": split}, train=SGD, metrics=names, top_k=2
    )
    twin = sgd_twin(zeroed(4, 3), STANDARD[TRAIN], CLASSES[TRAIN], nn.CrossEntropyLoss())
    logits = applied(twin, STANDARD)
    np.testing.assert_allclose(applied(revealed_into(nn.Linear(4, 3), first), X), logits, atol=1e-3)
    truth, chances, guess = CLASSES[TEST], softmax(logits[TEST], 1), logits[TEST].argmax(1)
    assert first.report["classes"] == NAMES.tolist()
    expected = [
        metrics.accuracy_score(truth, guess),
        metrics.top_k_accuracy_score(truth, chances, k=2),
        metrics.precision_score(truth, guess, average="macro"),
        metrics.recall_score(truth, guess, average="macro"),
        metrics.roc_auc_score(truth, chances, multi_class="ovr"),
        metrics.log_loss(truth, chances),
    ]
    assert first.report["metrics"] == pytest.approx(
        dict(zip(names, expected, strict=True)), abs=2e-3
    )


@pytest.mark.parametrize(
    ("first", "second", "given", "classes"),
    [
        (["b", "b", "a", "a"], ["C", "c", "B", "b"], None, ["a", "B", "C"]),
        ([1, 1], [1.0, 1.0, 2.0, 2.0], None, ["1", "2"]),
        (["no", "no"], ["no"], None, ["no", "yes"]),
        (["a"], ["b"], ["B", "z", "A"], ["B", "z", "A"]),
    ],
)
def test_the_classes_are_the_jobs_or_the_union_of_the_owners(
    tmp_path, first, second, given, classes
):
    inputs = [{"train": {"x": range(len(y)), "y": y}} for y in (first, second)]
    data = {"split": "rows", "classes": given}
    outcomes = run_training(tmp_path, "emulated", inputs, data, train={"epochs": 1}, reveal={})
    assert outcomes[1].report["classes"] == classes


@pytest.mark.parametrize(
    ("split", "setup", "mean", "spread"),
    [
        ("columns", "replicated", 3e12, 1e11),
        ("rows", "additive2", -2e-7, 1e-9),
        ("rows", "emulated", 1e5, 1),
        ("columns", "emulated", 42, 0),
    ],
)
def test_linear_regression_at_raw_scales(tmp_path, split, setup, mean, spread):
    y = mean + spread * (Z @ [1, -2, 0.5, 0] + Z[::-1, 0])
    inputs, model = tables(split, y), {"kind": "linear"}
    first, *_ = run_training(tmp_path, setup, inputs, {"split": split}, train=SGD, model=model)
    target = standardized(y[:, None], TRAIN)[TRAIN]
    twin = sgd_twin(zeroed(4, 1), STANDARD[TRAIN], target, nn.MSELoss())
    expected = applied(twin, STANDARD)[:, 0] * y[TRAIN].std() + y[TRAIN].mean()
    error = 5e-3 * spread or 1e-5
    got = applied(revealed_into(nn.Linear(4, 1), first), X)[:, 0]
    np.testing.assert_allclose(got, expected, atol=error, rtol=0)
    rmse = metrics.root_mean_squared_error(y[TEST], expected[TEST])
    assert first.report["metrics"]["rmse"] == pytest.approx(rmse, abs=error)
    assert first.report["metrics"]["loss"] == pytest.approx(first.report["metrics"]["rmse"] ** 2)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_network_on_a_table_from_an_owners_weights(tmp_path, outputs):
    """With one output it predicts a measurement, and with two a class."""

    def network():
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, outputs))

    torch.manual_seed(0)
    twin, y = network(), 900 + 70 * Z[:, 0] if outputs == 1 else (CLASSES > 0).astype(int)
    inputs = [*tables("rows", y), {"model": weights_of(twin)}]
    layers = [{"linear": 5}, "batch_norm1d", "tanh", {"linear": outputs}]
    model = {"kind": "network", "layers": layers, "owner": 2}
    settings = {**SGD, "loss": "smooth_l1" if outputs == 1 else None}
    first, *_ = run_training(
        tmp_path, "replicated", inputs, {"split": "rows"}, train=settings, model=model
    )
    got = applied(revealed_into(network(), first), X)
    if outputs == 1:
        sgd_twin(twin, STANDARD[TRAIN], standardized(y[:, None], TRAIN)[TRAIN], nn.SmoothL1Loss())
        got = (got - y[TRAIN].mean()) / y[TRAIN].std()
    else:
        sgd_twin(twin, STANDARD[TRAIN], y[TRAIN], nn.CrossEntropyLoss())
        auc = metrics.roc_auc_score(y[TEST], got[TEST] @ [-1, 1])
        assert first.report["metrics"]["auc"] == pytest.approx(auc, abs=1e-5)
    np.testing.assert_allclose(got, applied(twin, STANDARD), atol=3e-3)


PIXELS = RNG.integers(0, 256, (80, 7, 6), np.uint8)
CNN = [
    {"conv2d": {"out_channels": 2, "kernel_size": 3}},
    {"max_pool2d": 2},
    "relu",
    "flatten",
    {"linear": 3},
]


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)
    )


def predicted(folder, setup, outcomes, examples):
    inputs = [{"model": outcome.files["model.shares"]} for outcome in outcomes]
    inputs[1]["predict"] = examples
    job = {"data": {"owners": [1], "split": "rows"}, "reveal": {"predictions": [1]}}
    outcome = run_job(folder, setup, inputs, task="predict", model={"kind": "trained"}, **job)[1]
    return np.array([predictions(outcome)[f"p_{c}"] for c in range(3)], float).T


def test_a_convolutional_network_on_images(tmp_path):
    torch.manual_seed(0)
    twin, y = cnn(), CLASSES[TRAIN]
    inputs = [
        {"train": (PIXELS[:30], y[:30]), "model": weights_of(twin)},
        {"train": PIXELS[30:], "train_labels": y[30:]},
    ]
    model = {"kind": "network", "layers": CNN, "owner": 0}
    data = {"split": "rows", "classes": [0, 1, 2], "label": None}
    outcomes = run_training(tmp_path, "replicated", inputs, data, train=SGD, model=model)
    x, first = PIXELS[:, None] / 255, outcomes[0]
    logits = applied(sgd_twin(twin, x, y, nn.CrossEntropyLoss()), x)
    np.testing.assert_allclose(applied(revealed_into(cnn(), first), x), logits, atol=1e-3)
    assert "features.json" not in first.files
    layers = first.report["layers"]
    assert {name: layer["type"] for name, layer in layers.items()} == {
        name: type(layer).__name__ for name, layer in twin.named_children()
    }
    assert [layer["bytes_sent"] > 0 for layer in layers.values()] == [True, True, True, False, True]
    assert sum(layer["rounds"] for layer in layers.values()) < first.phases["train"]["rounds"]
    assert first.phases["load"]["bytes_sent"] < 8 * PIXELS[:30].size  # no image is shared ahead

    chances = predicted(tmp_path, "replicated", outcomes, PIXELS[:5])
    np.testing.assert_allclose(chances, softmax(logits[:5], 1), atol=1e-3)
    with pytest.raises(InputError, match=r"values of shape \(7, 6\), but .* on uint8 pixels"):
        predicted(tmp_path, "replicated", outcomes, PIXELS / 255)


CAPSULES = {"out_capsules": 2, "out_dim": 2}


@pytest.mark.parametrize(
    "layers",
    [
        [
            {"residual": {"body": [CNN[0], "batch_norm2d"], "shortcut": CNN[0]}},
            {"concatenate": [["square"], [{"sequential": ["instance_norm2d", "dropout2d"]}]]},
            {"conv_transpose2d": {"out_channels": 1, "kernel_size": 2}},
            {"avg_pool2d": 2},
            {"adaptive_avg_pool2d": 1},
        ],
        [
            {"conv1d": {"out_channels": 2, "kernel_size": 3}},
            {"transformer_encoder_layer": {"nhead": 2, "dim_feedforward": 3}},
            *("layer_norm", "gelu", {"max_pool1d": 2}, {"leaky_relu": 0.1}),
        ],
        [
            {"primary_capsules": {**CAPSULES, "kernel_size": 5}},
            {"conv_capsules": {**CAPSULES, "kernel_size": 2, "iterations": 1}},
            {"flatten": {"end_dim": 3}},
            {"shared_capsules": {**CAPSULES, "iterations": 1}},
            {"dense_capsules": {**CAPSULES, "iterations": 2}},
        ],
    ],
    ids=["images", "sequences", "capsules"],
)
def test_a_saved_network_of_any_layers_gives_the_loss_that_training_reported(tmp_path, layers):
    x, y = PIXELS[:6], np.arange(6) % 3
    model = {"kind": "network", "layers": [*layers, "flatten", {"linear": 3}]}
    inputs, settings = [{"train": (x, y)}], {**SGD, "epochs": 1}
    outcomes = run_training(
        tmp_path, "emulated", inputs, {"split": "rows"}, train=settings, model=model
    )
    chances = predicted(tmp_path, "emulated", outcomes, x)
    loss = -np.log(chances[np.arange(6), y]).mean()
    assert outcomes[0].report["metrics"]["loss"] == pytest.approx(loss, abs=2e-3)


@pytest.mark.parametrize(
    ("second", "layers", "kind", "message"),
    [
        (
            {"train": (PIXELS / 255, CLASSES[TRAIN])},
            CNN,
            DisagreementError,
            "party 1 has values of",
        ),
        ({"train": (PIXELS, CLASSES)}, CNN, InputError, "120 labels for the 80 examples"),
        ({"train": PIXELS}, CNN, InputError, "has no labels; add them as y"),
        ({"train": (PIXELS * np.nan, CLASSES[TRAIN])}, CNN, InputError, "index 0: a value is NaN"),
        ({}, CNN[:-1], ConfigError, r"line \d+: model.layers\[3\]: the network ends in 8 values"),
        ({"model": weights_of(nn.Linear(8, 3))}, CNN, InputError, "has no tensor '0.weight'"),
        ({"model": b"not tensors"}, CNN, InputError, "is no safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_does_not_fit_is_explained(tmp_path, second, layers, kind, message):
    first = {"train": (PIXELS, CLASSES[TRAIN])}
    model = {"kind": "network", "layers": layers, "owner": 1 if "model" in second else None}
    with pytest.raises(kind, match=message):
        run_training(tmp_path, "emulated", [first, first | second], {"split": "rows"}, model=model)


def by_columns(folder, setup="emulated", reveal=(), **settings):
    inputs, reveal = tables("columns", CLASSES), {"model": [0], **dict(reveal)}
    return run_training(
        folder, setup, inputs, {"split": "columns"}, train=SGD | settings, reveal=reveal
    )


def normalize(parameters):
    norm = torch.cat([p.grad.ravel() for p in parameters]).norm()
    for parameter in parameters:
        parameter.grad /= norm


SCHEDULES = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("settings", "before_step", "schedule"),
    [
        (
            {"clip_norm": 0.2, "schedule": "cosine"},
            lambda p: nn.utils.clip_grad_norm_(p, 0.2),
            lambda optimizer: SCHEDULES.CosineAnnealingLR(optimizer, 3),
        ),
        (
            {"clip_value": 0.1, "schedule": {"kind": "step", "step_size": 2, "gamma": 0.3}},
            lambda p: nn.utils.clip_grad_value_(p, 0.1),
            lambda optimizer: SCHEDULES.StepLR(optimizer, 2, 0.3),
        ),
        (
            {"normalize": True, "schedule": {"kind": "exponential", "gamma": 0.5}},
            normalize,
            lambda optimizer: SCHEDULES.ExponentialLR(optimizer, 0.5),
        ),
        ({"optimizer": "adam", "amsgrad": True}, None, lambda optimizer: None),
    ],
    ids=["clip_norm", "clip_value", "normalize", "amsgrad"],
)
def test_clipping_and_schedules(tmp_path, settings, before_step, schedule):
    first, _ = by_columns(tmp_path, epochs=3, **settings)
    twin, amsgrad = zeroed(4, 3), functools.partial(torch.optim.Adam, amsgrad=True)
    optimizer = (amsgrad if "amsgrad" in settings else torch.optim.SGD)(twin.parameters(), 0.1)
    data = STANDARD[TRAIN], CLASSES[TRAIN]
    train_twin(
        twin, *data, nn.CrossEntropyLoss(), optimizer, 3, 32, before_step, schedule(optimizer)
    )
    got = applied(revealed_into(nn.Linear(4, 3), first), X)
    np.testing.assert_allclose(got, applied(twin, STANDARD), atol=2e-3)


def test_balanced_weighs_the_classes_alike(tmp_path):
    first, _ = by_columns(tmp_path, balanced=True)
    weights = torch.tensor(80 / 3 / np.bincount(CLASSES[TRAIN]))
    each = nn.CrossEntropyLoss(weights, reduction="none")
    twin = sgd_twin(
        zeroed(4, 3), STANDARD[TRAIN], CLASSES[TRAIN], lambda *given: each(*given).mean()
    )
    got = applied(revealed_into(nn.Linear(4, 3), first), X)
    np.testing.assert_allclose(got, applied(twin, STANDARD), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "steps", "stopped"),
    [
        ({"max_steps": 4}, 4, "max_steps"),
        ({"stop_below": 1.09}, 3, "low loss"),
        ({"stop_on_divergence": True, "learning_rate": 100}, 3, "divergence"),
    ],
)
def test_stopping(tmp_path, settings, steps, stopped):
    first, _ = by_columns(tmp_path, reveal={"model": [], "stopping": steps == 3}, **settings)
    assert (first.report["steps"], first.report["stopped"]) == (steps, stopped)
    assert [entry["what"][:16] for entry in first.revealed] == ["whether the loss"] * (steps == 3)


def test_a_sweep_keeps_the_best_on_the_held_out_rows_in_the_rounds_of_one(tmp_path):
    rates, loss = [0.01, 0.1, 2, 50], nn.CrossEntropyLoss()
    twins = [sgd_twin(zeroed(4, 3), STANDARD[TRAIN], CLASSES[TRAIN], loss, rate) for rate in rates]
    losses = [
        loss(t(torch.tensor(STANDARD[TEST])), torch.tensor(CLASSES[TEST])).item() for t in twins
    ]
    assert np.argmin(losses) == 2
    first, second, _ = by_columns(
        tmp_path, "replicated", {"learning_rate": [1]}, learning_rate=rates
    )
    got = applied(revealed_into(nn.Linear(4, 3), first), X)
    np.testing.assert_allclose(got, applied(twins[2], STANDARD), atol=5e-3)
    assert (second.report["learning_rate"], "learning_rate" in first.report) == (2, False)
    alone, *_ = by_columns(tmp_path, "replicated")
    assert first.phases["train"]["rounds"] == alone.phases["train"]["rounds"]
    assert first.report["layers"]["0"]["rounds"] == alone.report["layers"]["0"]["rounds"]


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
@pytest.mark.parametrize("rate", [40, [0.2, 40]], ids=str)
def test_a_training_that_diverges_names_the_learning_rate(tmp_path, setup, rate):
    y, settings = Z[:, 0] * 3, {**SGD, "epochs": 3, "learning_rate": rate}
    sections = {"train": settings, "model": {"kind": "linear"}, "reveal": {"metrics": [0]}}
    place = r"\(Linear\)|SGD.step|the model" if setup == "emulated" else "phase .*'train'"
    with pytest.raises(RangeError, match=f"({place}).*lower the learning rate"):
        run_training(tmp_path, setup, tables("rows", y), {"split": "rows"}, **sections)


def test_an_outlier_does_not_overflow_adam_and_the_label_may_be_alone(tmp_path):
    x = np.random.default_rng(1).normal(size=(2000, 1))
    x[shuffled(2000, 0, "epoch", 0)[1]] = 1e6
    inputs = [{"train": x}, {"train": {"y": x[:, 0].tolist()}}]
    settings = {"batch_size": 2, "max_steps": 1, "learning_rate": 0.5}
    sections = {"train": settings, "model": {"kind": "linear"}, "reveal": {"model": [0]}}
    first, _ = run_training(tmp_path, "emulated", inputs, {"split": "columns"}, **sections)
    # Adam's first step is the learning rate, whatever the gradient's size.
    assert revealed_into(nn.Linear(1, 1), first).weight.item() == pytest.approx(0.5, abs=1e-3)


def test_a_batch_that_cannot_be_normalized_is_refused_before_training(tmp_path):
    model = {"kind": "network", "layers": [{"linear": 3}, "batch_norm1d"]}
    inputs, settings = tables("rows", CLASSES), {"batch_size": 79}
    with pytest.raises(ConfigError, match=r"train\.batch_size: leaves a batch of one"):
        run_training(tmp_path, "emulated", inputs, {"split": "rows"}, train=settings, model=model)
