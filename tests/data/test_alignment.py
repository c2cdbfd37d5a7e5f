"""Jobs on tables that overlap in part, against the same jobs on the common rows alone."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from scipy.special import expit
from support.jobs import (
    applied,
    columns_of,
    predictions,
    run_job,
    run_training,
    standardized,
    train_twin,
    watch_job,
    zeroed,
)
from support.processes import Study

from mpcnet.errors import ConfigError, DisagreementError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3)) * [1, 20, 300]
Y = (X @ [1, 0.05, -0.003] + RNG.normal(size=60) > 0).astype(int)
IDS = np.array([f"p{row:02}" for row in range(60)])
DATA = {"split": "columns", "id": "id"}
TRAIN = {"epochs": 2, "batch_size": 8, "optimizer": "sgd", "learning_rate": 0.3}


def table(owner, rows, y=Y, **more):
    rows = RNG.permutation(rows)
    return columns_of(X, [owner], rows, id=IDS[rows], **({} if owner else {"y": y[rows]}), **more)


def train(folder, *tables, setup="emulated", data=(), **sections):
    inputs = [x if "train" in x else {"train": x} for x in tables]
    return run_training(folder, setup, inputs, DATA | dict(data), train=TRAIN, **sections)


def model(outcome):
    tensors = safetensors.numpy.load(outcome.files["model.safetensors"])
    return np.append(tensors["weight"], tensors["bias"])


@pytest.mark.parametrize(("setup", "owners"), [("replicated", 2), ("additive3", 3)])
def test_training_is_pytorchs_on_the_common_rows(tmp_path, setup, owners):
    held = [np.arange(45), np.arange(10, 60), np.r_[:20, 25:60]][:owners]
    common = sorted(set.intersection(*map(set, held)))
    outcomes = train(tmp_path, *map(table, range(owners), held), setup=setup)
    x, twin = X[common, :owners], zeroed(owners, 1)
    z, optimizer = standardized(x, slice(None)), torch.optim.SGD(twin.parameters(), 0.3)
    train_twin(twin, z, Y[common, None] / 1.0, torch.nn.BCEWithLogitsLoss(), optimizer, 2, 8)
    found = np.c_[x, np.ones(len(x))] @ model(outcomes[0])
    assert np.abs(found - applied(twin, z)[:, 0]).max() < 2e-3
    assert [outcome.report["rows"] for outcome in outcomes[:3]] == [len(common)] * 3


def test_unmatched_rows_leave_no_trace(tmp_path):
    """Their classes, spellings, categories, outliers and gaps are in no message and no result."""
    names, common = np.array(["cat", "dog", "eel"] * 20, object), np.arange(10, 40)
    names[:10] = ["CAT"] * 5 + ["unicorn"] * 5

    def run(first, second):
        town = {row: "Atlantis" if row >= 40 else "ab"[row % 2] for row in second}
        other = table(1, second)
        rows = [int(id[1:]) for id in other["id"]]
        other["town"] = [town[row] for row in rows]
        other["x1"] = ["" if row % 7 == 0 else 1e9 if row >= 40 else X[row, 1] for row in rows]
        return watch_job(
            tmp_path,
            "emulated",
            [{"train": table(0, first, names)}, {"train": other}],
            {"rounding": "nearest"},
            task="train",
            data={"owners": [0, 1], "label": "y", "holdout": 0.2, "missing": "mean", **DATA},
            train=TRAIN,
            reveal={"model": [0], "metrics": [0]},
        )

    whole, clean = run(np.arange(40), np.arange(10, 60)), run(common, common)
    first, expected = whole.results[0], clean.results[0]
    assert first.report["classes"] == ["cat", "dog", "eel"]
    assert first.report["metrics"] == expected.report["metrics"]
    assert first.files["features.json"] == expected.files["features.json"]
    assert (model(first) == model(expected)).all()
    traffic = b"".join(x for log in (*whole.heard, *whole.received) for _, x in log)
    assert not any(word in traffic for word in (b"unicorn", b"CAT", b"Atlantis"))


def test_test_tables_are_matched_apart_from_training_ones(tmp_path):
    inputs = [
        {"train": table(0, np.arange(30)), "test": table(0, np.arange(30, 55))},
        {"train": table(1, np.arange(5, 40)), "test": table(1, np.arange(40, 60))},
    ]
    outcome = train(tmp_path, *inputs)[0]
    right = (np.c_[X[40:55, :2], np.ones(15)] @ model(outcome) > 0) == Y[40:55]
    assert outcome.report["rows"] == 25 + 15
    assert outcome.report["metrics"]["accuracy"] == pytest.approx(right.mean(), abs=1e-4)
    inputs[1]["test"] = table(1, np.arange(5))
    with pytest.raises(DisagreementError, match="no id is in the `test` tables of all"):
        train(tmp_path, *inputs)


def test_ids_are_trimmed_and_normalized_text(tmp_path):
    first = {"id": ["007", " Jose\u0301 ", "a", "B", "8"], "u": range(5), "y": [0, 1, 0, 1, 1]}
    second = {"id": ["7", "Jos\u00e9", "a", "b", "8"], "v": range(5)}
    assert train(tmp_path, first, second)[0].report["rows"] == 3
    with pytest.raises(DisagreementError, match=r"no id is in the `train`.*'id'.*leading zeros"):
        train(tmp_path, first, {"id": ["7", "8.0"], "v": [1, 2]})


def test_max_rows_bounds_the_matched_rows(tmp_path):
    tables = table(0, np.arange(40)), table(1, np.arange(30, 60))
    assert train(tmp_path, *tables, data={"max_rows": 10})[0].report["rows"] == 10
    with pytest.raises(ConfigError, match="is 9, and the owners have in common 10 rows"):
        train(tmp_path, *tables, data={"max_rows": 9})


def test_predictions_come_under_each_recipients_ids_and_are_empty_without_a_match(tmp_path):
    outcomes = train(tmp_path, table(0, np.arange(30)), table(1, np.arange(30)))
    new = [table(0, np.arange(30, 50)), table(1, np.arange(42, 60))]
    new[0]["id"][new[0]["id"].tolist().index("p30")] = "=1+"
    inputs = [{"model": x.files["model.shares"], "predict": new[n]} for n, x in enumerate(outcomes)]
    job = {"model": {"kind": "trained"}, "reveal": {"predictions": [0, 1]}}
    ran = run_job(
        tmp_path, "emulated", inputs, task="predict", data={"owners": [0, 1], **DATA}, **job
    )
    chances = dict(zip(IDS, expit(np.c_[X[:, :2], np.ones(60)] @ model(outcomes[0])), strict=True))
    for given, outcome in zip(new, ran, strict=True):
        columns = predictions(outcome)
        assert outcome.report["rows"] == 8
        assert columns["id"] == [id.replace("=", "'=") for id in given["id"]]
        for id, *cells in zip(*columns.values(), strict=True):
            if "p42" <= id < "p50":
                assert float(cells[2]) == pytest.approx(chances[id], abs=1e-3)
            else:
                assert cells == ["", "", ""]


@pytest.mark.parametrize(
    ("ways", "classes"),
    [
        ([(["cat", "dog"], ["dog", "eel"]), (["cat", "dog", "eel"], ["cat"])], "cat dog eel"),
        ([(["0"], ["1", "2"]), (["0", "1", "2"], ["2"])], "0 1 2"),
        ([(["No"], ["No"]), (["Yes", "No"], ["Yes"])], "No Yes"),
    ],
)
def test_public_messages_do_not_tell_who_has_which_class_or_category(tmp_path, ways, classes):
    views = []
    for way in ways:
        inputs = [{"train": {"y": (x * 6)[:6], "c": [f"k{y}" for y in (x * 6)[:6]]}} for x in way]
        if classes == "No Yes":
            inputs = [{"train": {"y": own["train"]["y"], "x": range(6)}} for own in inputs]
        data = {"owners": [0, 1], "split": "rows", "label": "y"}
        ran = watch_job(tmp_path, "emulated", inputs, task="train", data=data, train={"epochs": 1})
        assert ran.results[0].report["classes"] == classes.split()
        # All that is not points of the group is the same, but for the run's random name.
        heard = [
            x if len(x) < 2 or x[0] not in b"\xc4\xc5\xb0" else len(x) for _, x in ran.heard[0]
        ]
        views.append(heard)
    assert views[0] == views[1]


def overlap_in_part(study):
    """Drops other rows from each table, and returns how many are left in both."""
    paths = sorted((study.folder / "data").glob("*.csv"))
    tables = [path.read_text().splitlines() for path in paths]
    ids = sorted(line.split(",")[0] for line in tables[0][1:])
    for path, (header, *lines), kept in zip(paths, tables, (ids[:200], ids[50:260]), strict=True):
        path.write_text("\n".join([header, *(x for x in lines if x.split(",")[0] in kept)]))
    return 150


@pytest.mark.slow
def test_a_store_for_the_most_rows_serves_a_partial_overlap(tmp_path):
    with Study(tmp_path, "additive", 2, "dealer") as study:
        common = overlap_in_part(study)
        study.edit("job.yaml", train={"epochs": 2, "batch_size": 32, "learning_rate": 0.05})
        for flags in (["--offline"], []):
            ended = study.local(*flags)
            assert (ended.status, ended.err) == (0, "")
        report = study.report(0)
        assert json.dumps(report["revealed"]).count("the ids that all") == 1
        assert (report["rows"], report["material"]["source"]) == (common, "stock")
        assert report["material"]["drawn"] > 0 < report["material"]["made_on_the_fly"]
        assert report["metrics"]["auc"] > 0.9
