"""The training task, with all parties in this process, against PyTorch and NumPy."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from sklearn.metrics import roc_auc_score
from support.jobs import applied, columns_of, standardized, train_twin, zeroed
from support.jobs import run_training as run
from support.runs import every_protocol

from mpcnet.data import shares_file
from mpcnet.errors import ConfigError, DisagreementError, InputError
from mpcnet.ml.training import shuffled
from mpcnet.models import underfitting

ROWS = 240


def raw_table(rows=ROWS):
    """Columns at very different scales, one of them constant, and labels that depend on them."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(rows, 6))
    x = z * [2e4, 3e-4, 0, 1, 4e11, 1e-9] + [5e4, 1e-3, 7.3, 0, 2e12, 5e-9]
    y = z @ [1.5, -1, 0, 0.5, 1, -1] + rng.logistic(size=rows) > 0
    return x, y.astype(int)


def logits(outcome, x):
    model = safetensors.numpy.load(outcome.files["model.safetensors"])
    assert (model["weight"].shape, model["bias"].shape) == ((1, x.shape[1]), (1,))
    return x @ model["weight"][0] + model["bias"]


def reference(x, y, training, optimizer, epochs=3, batch_size=50):
    """PyTorch's logits for all rows, from the same batches."""
    z, model = standardized(x, training), zeroed(x.shape[1], 1)
    data = z[training], y[training, None] / 1.0
    train_twin(
        model,
        *data,
        torch.nn.BCEWithLogitsLoss(),
        optimizer(model.parameters()),
        epochs,
        batch_size,
    )
    return applied(model, z)[:, 0]


OPTIMIZERS = {
    "adam": ({"learning_rate": 0.05}, lambda p: torch.optim.Adam(p, 0.05)),
    "sgd": (
        {"optimizer": "sgd", "learning_rate": 0.2, "momentum": 0.9, "weight_decay": 0.01},
        lambda p: torch.optim.SGD(p, 0.2, 0.9, weight_decay=0.01),
    ),
}


def tables_for(split, x, y):
    """Two owners, with 200 rows to train on and the rest to test on."""
    if split == "columns":
        parts = {"train": slice(200), "test": slice(200, None)}
        return [
            {name: columns_of(x, range(3), rows, y=y[rows]) for name, rows in parts.items()},
            {name: columns_of(x, range(3, 6), rows) for name, rows in parts.items()},
        ]
    first = {"train": slice(30), "test": slice(200, 210)}
    second = {"train": slice(30, 200), "test": slice(210, None)}
    return [
        {name: columns_of(x, range(6), rows, y=y[rows]) for name, rows in first.items()},
        {name: columns_of(x, range(6)[::-1], rows, y=y[rows]) for name, rows in second.items()},
    ]


@every_protocol
@pytest.mark.parametrize("split", ["columns", "rows"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_model_on_raw_features_and_its_metrics_are_pytorchs(tmp_path, setup, split, optimizer):
    x, y = raw_table()
    settings, make = OPTIMIZERS[optimizer]
    settings = {"epochs": 3, "batch_size": 50, **settings}
    first, second, *_ = run(
        tmp_path, setup, tables_for(split, x, y), {"split": split}, train=settings
    )
    expected = reference(x, y, np.arange(200), make)
    np.testing.assert_allclose(logits(first, x), expected, atol=2e-3)
    assert safetensors.numpy.load(first.files["model.safetensors"])["weight"][0, 2] == 0
    tested, truth = expected[200:], y[200:]
    assert first.report["metrics"] == second.report["metrics"]
    assert (first.report["rows"], first.report["metrics_on"]) == (ROWS, "test")
    assert first.report["metrics"] == {
        "accuracy": pytest.approx(np.mean((tested > 0) == truth), abs=1e-6),
        "auc": pytest.approx(roc_auc_score(truth, tested), abs=1e-6),
        "loss": pytest.approx(np.mean(np.logaddexp(0, tested) - truth * tested), abs=1e-3),
    }


@pytest.mark.parametrize("split", ["columns", "rows"])
@pytest.mark.parametrize(
    "options",
    [{"precision": 16}, {"precision": 24}, {"rounding": "nearest"}, {"guard": True}],
    ids=str,
)
def test_training_works_with_each_arithmetic_option(tmp_path, split, options):
    x, y = raw_table()
    settings = {"epochs": 1, "batch_size": 50, "learning_rate": 0.05}
    tables = tables_for(split, x, y)
    first, *_ = run(tmp_path, "replicated", tables, {"split": split}, options, train=settings)
    expected = reference(x, y, np.arange(200), OPTIMIZERS["adam"][1], epochs=1)
    np.testing.assert_allclose(logits(first, x), expected, atol=1e-2)


def test_a_batch_of_many_rows_with_outliers_does_not_overflow(tmp_path):
    x, y = raw_table(20_000)
    x[5, 3] = 1e4
    settings = {"epochs": 2, "batch_size": 20_000, "optimizer": "sgd", "learning_rate": 1}
    tables = [{"train": columns_of(x, range(6), y=y)}]
    first, *_ = run(
        tmp_path, "emulated", tables, {"split": "columns"}, {"precision": 24}, train=settings
    )
    expected = reference(x, y, np.arange(20_000), lambda p: torch.optim.SGD(p, 1), 2, 20_000)
    np.testing.assert_allclose(logits(first, x), expected, atol=2e-3)
    assert first.report["metrics_on"] == "train"


def with_ids(x, y, ids=None, order=slice(None)):
    own = np.array([f"p{row:04}" for row in range(len(x))])
    theirs = own if ids is None else np.array(ids)
    return [
        {"train": columns_of(x, range(3), y=y, patient=own)},
        {"train": columns_of(x, range(3, 6), order, Patient=theirs[order])},
    ]


BY_ID = {"split": "columns", "id": "patient", "holdout": 0.25}


def test_rows_are_matched_by_id_in_any_order_and_only_what_the_job_names_is_opened(tmp_path):
    x, y = raw_table()
    tables = with_ids(x, y, order=np.random.default_rng(1).permutation(ROWS))
    settings = {"epochs": 3, "batch_size": 50, "learning_rate": 0.05}
    reveal = {"model": [1], "metrics": [0]}
    clinic, lab, helper = run(tmp_path, "replicated", tables, BY_ID, train=settings, reveal=reveal)
    training = np.sort(shuffled(ROWS, 0, "holdout", 0)[60:])
    expected = reference(x, y, training, OPTIMIZERS["adam"][1])
    np.testing.assert_allclose(logits(lab, x), expected, atol=2e-3)
    assert json.loads(lab.files["features.json"]) == [
        {"owner": j // 3, "column": f"x{j}", "category": None} for j in range(6)
    ]
    assert set(clinic.files) == set(helper.files) == {"model.shares"}
    assert clinic.report["metrics_on"] == "holdout"
    assert (
        set(lab.report)
        == set(helper.report)
        == {"rows", "classes", "class_count", "optimizer", "steps", "stopped", "layers"}
    )
    assert {entry["what"]: entry["to"] for entry in helper.revealed} == {
        "whether any value left the range": [0, 1, 2],
        "the ids that all `train` tables have": [0, 1],
        "accuracy": [0],
        "auc": [0],
        "loss": [0],
        underfitting.WHAT: [0],
        "model weights (mantissas)": [1],
        "model weights (exponents)": [1],
        "model bias": [1],
    }


@pytest.mark.parametrize("setup", ["replicated", "additive3"])
def test_the_saved_shares_add_up_to_the_revealed_model(tmp_path, setup):
    x, y = raw_table()
    outcomes = run(tmp_path, setup, with_ids(x, y), BY_ID, train={"epochs": 1})[:3]
    headers, saved = zip(
        *(shares_file.decode(o.files["model.shares"], "") for o in outcomes), strict=True
    )
    assert len({header["run"] for header in headers}) == 1

    def value(name):
        parts = (
            [s[name][0] for s in saved]
            if setup != "replicated"
            else [*saved[0][name], saved[1][name][1]]
        )
        return np.ldexp(sum(parts).view(np.int64), -headers[0]["tensors"][name]["scale"])

    z = x * value("mantissa") * 2 ** value("exponent") - value("center")
    np.testing.assert_allclose(
        z @ value("weight")[0] + value("bias"), logits(outcomes[0], x), atol=1e-4
    )


def test_with_no_reveal_nothing_is_opened(tmp_path):
    x, y = raw_table()
    tables = tables_for("rows", x, y)
    for outcome in run(
        tmp_path, "replicated", tables, {"split": "rows"}, train={"epochs": 1}, reveal={}
    ):
        assert (outcome.revealed, set(outcome.files)) == ([], {"model.shares"})


A, B, Y = {"a": [1, 2, 3]}, {"b": [4, 6, 5]}, {"y": [0, 1, 1]}


@pytest.mark.parametrize(
    ("split", "first", "second", "kind", "message"),
    [
        ("columns", {"train": A}, {"train": B}, ConfigError, "no owner's table has a column 'y'"),
        ("columns", {"train": A | Y}, {"train": B | Y}, DisagreementError, "each have a column"),
        ("columns", {"train": A | Y}, {"train": {"b": [1, 2]}}, DisagreementError, "3 rows.*has 2"),
        ("columns", {"train": A | Y, "test": A | Y}, {"train": B}, DisagreementError, "`test`"),
        ("columns", {"train": A | Y, "test": A}, {"train": B}, InputError, "test0.csv has no.*'y'"),
        ("columns", {"train": A | Y, "test": B | Y}, {"train": B}, InputError, "no column 'a'"),
        ("rows", {"train": A | Y}, {"train": B | Y}, DisagreementError, "party 0 has a column 'a'"),
        ("rows", {"train": A | Y}, {"train": A}, InputError, "train1.csv has no column 'y'"),
    ],
)
def test_tables_that_do_not_fit_are_explained(tmp_path, split, first, second, kind, message):
    with pytest.raises(kind, match=message):
        run(tmp_path, "replicated", [first, second], {"split": split})
