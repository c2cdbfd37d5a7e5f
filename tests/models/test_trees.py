"""`kind: boosted_trees`, from the owners' files to XGBoost."""

import csv
import io
import json

import numpy as np
import pytest
import xgboost
from support.committed import run_committed
from support.jobs import predictions, run_job, write
from support.receipts import command
from support.resuming import Small
from support.runs import setups
from support.trees import Reference
from support.workers import workers

from mpcnet.config.sections import Model
from mpcnet.errors import ConfigError, InputError, RangeError
from mpcnet.ml.trees import binning, keys, settings
from mpcnet.ml.trees.table import Cuts
from mpcnet.models.trees import model_json
from mpcnet.net import Link
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.runtime.offline import offline_party

SETTINGS = {"n_estimators": 3, "max_depth": 3, "learning_rate": 0.5, "max_bins": 8}
MODEL = {"kind": "boosted_trees", **SETTINGS}
COLOURS = ["=blue", "green", "red"]


def rows(count, seed):
    """Raw features, of which the second has gaps and the third is a category, and a number."""
    draw = np.random.default_rng(seed)
    x = draw.normal(size=(count, 4))
    colour, gaps = draw.integers(0, 3, count), draw.random(count) < 0.25
    y = x[:, 0] * x[:, 1] + (colour == 1) + gaps + (x[:, 3] > 0) + draw.normal(0, 0.2, count)
    x[gaps, 1], x[:, 3] = np.nan, x[:, 3].clip(0)
    x = x * [1e-8, 1e11, 1, 3]
    return np.column_stack([x[:, :2], np.eye(3)[colour], x[:, 3]]), y


def labelled(y, classes):
    return np.digitize(y, [1.2, 0.3][: classes - 1]) if classes else 5e4 * y + 2e5


def tables(x, split, name, **more):
    cells = np.where(np.isnan(x), None, x)
    colours = [COLOURS[at] for at in x[:, 2:5].argmax(1)]
    table = {
        "tiny": cells[:, 0],
        "huge": cells[:, 1],
        "colour": colours,
        "zeros": cells[:, 5],
    } | more
    if split == "rows":
        halves = slice(len(x) // 3), slice(len(x) // 3, None)
        return [{name: {key: each[half] for key, each in table.items()}} for half in halves]
    first = ("tiny", "huge", "y")
    return [
        {name: {k: v for k, v in table.items() if (k in first) == one}} for one in (True, False)
    ]


def data_of(split, **more):
    match = {"match": "position"} if split == "columns" else {}
    return {"owners": [0, 1], "split": split, **match, **more}


def run(folder, setup, commit, inputs, **job):
    if commit:
        return run_committed(folder, setup, inputs, **job).results
    return run_job(folder, setup, inputs, **job)


def untied(classes, weights=None, balanced=False, **changes):
    """The first of some tables on which no two splits tie, and the plain model for it."""
    chosen = SETTINGS | {
        "reg_lambda": 1,
        "min_child_weight": 10 * {None: 1, 2: 0.25, 3: 0.5}[classes],
    }
    for seed in range(30):
        x, y = rows(300, seed)
        y, single, each = labelled(y, classes), x.astype(np.float32), weights
        if balanced:
            each = np.ones(300) if weights is None else weights
            each = each / np.bincount(y, each)[y]
        cuts = list(keys.values(binning.in_the_clear(keys.of(x), 8, keys.MISSING)))
        cuts[2:5] = [[1]] * 3
        exact = Reference(single, y, cuts, classes, each, **chosen | changes)
        if exact.margin > 5e-4:
            return x, y, exact
    raise AssertionError("every table has a tie")


def train(folder, x, y, classes, split, setup="replicated", commit=False, weights=None, **job):
    more = {} if weights is None else {"w": weights}
    data = data_of(split, label="y", min_group=10, **({"weight": "w"} if more else {}))
    job = {"model": MODEL, "reveal": {"model": [0], "importances": [1]}, **job}
    job["train"] = job.get("train", {}) | ({} if classes else {"loss": "mse"})
    return run(
        folder,
        setup,
        commit,
        tables(x, split, "train", y=y, **more),
        task="train",
        data=data,
        **job,
    )


def predict(folder, trained, x, split, setup="replicated", commit=False):
    inputs = [*tables(x, split, "predict"), {}, {}]
    shares = [{"model": each.files["model.shares"]} for each in trained if each]
    inputs = [a | b for a, b in zip(inputs, shares, strict=False)]
    job = {"data": data_of(split), "model": {"kind": "trained"}, "reveal": {"predictions": [0, 1]}}
    results = run(folder, setup, commit, inputs, task="predict", **job)
    parts = [list(predictions(each).items()) for each in results[: 1 + (split == "rows")]]
    kept = [
        [cells for name, cells in part if name.startswith("p_")] or [part[0][1]] for part in parts
    ]
    return np.concatenate([np.array(part, float).T for part in kept])


def booster(result):
    return xgboost.Booster({"nthread": 1}, model_file=bytearray(result.files["model.json"]))


def compare(folder, classes, split, setup="replicated", commit=False, weights=None, balanced=False):
    """The revealed model is the plain one, and the shares predict what XGBoost does with it."""
    x, y, exact = untied(classes, weights, balanced)
    job = {"train": {"balanced": True}} if balanced else {}
    trained = train(folder, x, y, classes, split, setup, commit, weights, **job)
    new = np.concatenate([x[:60], rows(60, 99)[0]])  # of which some lie on a threshold
    new[-9:, 0] = np.nan
    margins = booster(trained[0]).predict(xgboost.DMatrix(new), output_margin=True)
    expected = exact.scores(new.astype(np.float32))
    np.testing.assert_allclose(margins.reshape(120, -1), expected, atol=1e-4 if classes else 5)
    chances = booster(trained[0]).predict(xgboost.DMatrix(new)).reshape(120, -1)
    found = predict(folder, trained, new, split, setup, commit)[:, classes == 2 :]
    np.testing.assert_allclose(found, chances, rtol=1e-4, atol=1e-4 if classes else 5)
    return trained, exact


@pytest.mark.parametrize("classes", [None, 2, 3])
@pytest.mark.parametrize("split", ["columns", "rows"])
def test_trees_on_raw_tables_with_gaps_and_categories(tmp_path, classes, split):
    (first, second, third), exact = compare(tmp_path, classes, split)
    names = [("tiny", None), ("huge", None), *(("colour", x) for x in COLOURS), ("zeros", None)]
    assert [(x["column"], x["category"]) for x in json.loads(first.files["features.json"])] == names
    header, *lines = csv.reader(io.StringIO(second.files["importances.csv"].decode()))
    assert header == ["owner", "column", "category", "importance"]
    shown = [(a, "'=blue" if b == "=blue" else b or "") for a, b in names]
    found = {(column, category): float(value) for _, column, category, value in lines}
    assert [found[x] for x in shown] == pytest.approx(exact.gains / exact.gains.sum(), abs=1e-4)
    assert list(found.values()) == sorted(found.values(), reverse=True)
    assert (set(second.files), set(third.files)) == (
        {"model.shares", "importances.csv"},
        {"model.shares"},
    )


@setups(["additive2", "additive3", "fantastic4", "ot2"], slow=["additive3", "fantastic4", "ot2"])
@pytest.mark.parametrize("split", ["columns", "rows"])
def test_every_protocol_grows_the_same_trees(tmp_path, setup, split):
    compare(tmp_path, 2, split, setup)


@pytest.mark.parametrize(
    ("classes", "split", "weighted", "balanced"),
    [(None, "rows", True, False), (3, "columns", False, True), (2, "columns", True, True)],
)
def test_row_weights_and_balanced_classes(tmp_path, classes, split, weighted, balanced):
    weights = np.random.default_rng(0).integers(0, 5, 300) * 1000.0 if weighted else None
    compare(tmp_path, classes, split, weights=weights, balanced=balanced)


@pytest.mark.parametrize("split", ["columns", pytest.param("rows", marks=pytest.mark.slow)])
def test_committed_tables(tmp_path, split):
    compare(tmp_path, 2, split, commit=True)


def test_workers_predict(tmp_path):
    with workers(2):
        compare(tmp_path, 3, "columns")


def test_no_leaf_rests_on_fewer_rows_than_a_group(tmp_path):
    x, y = rows(300, 0)
    y[7] = 50
    (first, *_) = train(tmp_path, x, y, None, "columns", model=MODEL | {"max_depth": 5})
    for leaves in booster(first).predict(xgboost.DMatrix(x), pred_leaf=True).T:
        assert np.unique(leaves, return_counts=True)[1].min() >= 10


def test_a_leaf_that_no_row_reaches_is_opened_as_zero(tmp_path, monkeypatch):
    seen, encode = [], model_json.About.encode
    monkeypatch.setattr(model_json.About, "encode", lambda *x: seen.append(x[1]) or encode(*x))
    x, y = rows(40, 0)
    train(tmp_path, x, y + 100, None, "columns", model=MODEL | {"min_child_weight": 15})
    leaves = model_json.floats(seen[0], model_json.LEAVES)
    assert (leaves != 0).sum(1).tolist() == [2, 2, 2]


def test_the_leaves_lie_on_no_grid_that_shows_the_labels_spread(tmp_path, monkeypatch):
    seen, encode = [], model_json.About.encode
    monkeypatch.setattr(model_json.About, "encode", lambda *x: seen.append(x[1]) or encode(*x))
    x, y = rows(300, 0)
    model = MODEL | {"n_estimators": 6, "max_depth": 5, "min_child_weight": 1}
    train(tmp_path, x, y, None, "columns", model=model, options={"precision": 12})
    leaves = model_json.floats(seen[0], model_json.LEAVES)[1:]
    units = leaves[leaves != 0] / y.std() * 2**12
    assert len(units) > 80
    assert abs(np.exp(2j * np.pi * units).mean()) < 0.5  # it is 1 on a grid


def test_an_owners_table_must_be_that_of_some_values(tmp_path, monkeypatch):
    """Else a split could count many rows as below its cut, and send only one of them left."""
    spread = Cuts.spread
    monkeypatch.setattr(Cuts, "spread", lambda cuts, quantiles: spread(cuts, quantiles[:, ::-1]))
    x, y = rows(40, 0)
    model = MODEL | {"n_estimators": 1, "max_depth": 1}
    with pytest.raises(RangeError):
        train(tmp_path, x, labelled(y, 2), 2, "columns", "fantastic4", model=model)


def test_metrics_are_those_of_the_revealed_model(tmp_path):
    x, y = rows(300, 0)
    y = labelled(y, 2)
    (first, *_) = train(tmp_path, x, y, 2, "columns", reveal={"model": [0], "metrics": [0]})
    chances = booster(first).predict(xgboost.DMatrix(x))
    assert first.report["metrics"]["accuracy"] == pytest.approx(
        ((chances > 0.5) == y).mean(), abs=1e-4
    )
    loss = -np.log(np.where(y, chances, 1 - chances)).mean()
    assert first.report["metrics"]["loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("split", ["columns", "rows"])
def test_an_arrays_features_are_named_by_number(tmp_path, split):
    x, y = rows(100, 0)
    inputs = [{"train": (np.nan_to_num(x).reshape(100, 2, 3), labelled(y, 2))}]
    job = {"data": {"owners": [0], "split": split}, "model": MODEL, "reveal": {"model": [1]}}
    _, second, _ = run_job(tmp_path, "replicated", inputs, task="train", **job)
    features = json.loads(second.files["features.json"])
    assert [x["column"] for x in features] == [f"x{at}" for at in range(6)]
    assert booster(second).num_features() == 6


def study_of(folder, *arguments, trees=6, strangers=0):
    """A study in which each owner has so many rows that match none, and a check of its model."""
    study, (x, y, exact) = Small(folder, *arguments), untied(2, n_estimators=trees)
    more = np.arange(300 + strangers) % 300
    for owner, table in enumerate(tables(x[more], "columns", "train", y=y[more])):
        ids = [f"{at}" if at < 300 else f"{owner}/{at}" for at in range(len(more))]
        write(folder / f"table{owner}", table["train"] | ({"id": ids} if strangers else {}))
    data = {"owners": [0, 1], "split": "columns", "label": "y", "min_group": 10}
    data |= {"id": "id"} if strangers else {"match": "position"}
    model = MODEL | {"n_estimators": trees}
    study.edit("job.yaml", data=data, model=model, train={"checkpoint_every": 2})

    def check():
        model = xgboost.Booster({"nthread": 1}, model_file=study.output(0) / "model.json")
        margins = model.predict(xgboost.DMatrix(x), output_margin=True)
        np.testing.assert_allclose(margins, exact.scores(x.astype(np.float32))[:, 0], atol=1e-4)

    return study, check


def test_a_resumed_run_grows_only_the_trees_that_are_left(tmp_path):
    study, check = study_of(tmp_path)
    study.crash(5)
    start = study.finish()["resumed_from"]
    assert start in (2, 4)
    assert study.logs[0].steps == list(range(start + 1, 7))
    check()


@pytest.mark.parametrize(
    "protocol",
    [
        ("replicated",),
        ("additive", "dealer"),
        pytest.param(("fantastic4",), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_plan_has_the_rounds_and_the_reveals_of_the_run(tmp_path, protocol):
    study, _ = study_of(tmp_path, *protocol)
    plan, report = plan_study(tmp_path, Link(), Sizes()), study.finish()
    assert (plan["rounds"], plan["revealed"]) == (report["rounds"], report["revealed"])


def test_a_store_serves_a_run_on_fewer_rows_than_were_planned(tmp_path):
    study, check = study_of(tmp_path, "additive", "dealer", trees=3, strangers=20)
    assert not any(isinstance(each, Exception) for each in study.run(function=offline_party))
    report = study.finish(parties=[0, 1])
    assert (report["rows"], report["material"]["made_on_the_fly"]) == (300, 0)
    check()


def test_verify_checks_the_revealed_trees(tmp_path, monkeypatch):
    study, _ = study_of(tmp_path, trees=2)
    study.edit("job.yaml", commit=True)
    study.finish()
    monkeypatch.chdir(study.output(0))
    check = "verify", "receipt.json", "--model"
    assert "is the model that training revealed" in command(*check, "model.json").out
    model = json.loads((study.output(0) / "model.json").read_text())
    model["learner"]["gradient_booster"]["model"]["trees"][1]["split_conditions"][0] += 0.01
    (study.output(0) / "other.json").write_text(json.dumps(model))
    command(*check, "other.json").failed_with(4, "other.json is not the model")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"train": {"learning_rate": 0.1}}, "train.learning_rate: .* move it under `model`"),
        ({"train": {"epochs": 3}}, "train.epochs: has no use with `kind: boosted_trees`"),
        ({"train": {"loss": "l1"}}, "train.loss: must be cross_entropy or mse"),
        ({"model": MODEL | {"owner": 0}}, "model.owner: .* set `kind: imported`"),
        ({"model": MODEL | {"max_depth": 11}}, "model.max_depth: .*10"),
        ({"model": {"max_depth": 3}}, "model.max_depth: needs `kind: boosted_trees`"),
        ({"model": {"learning_rate": 0.1}}, "model.learning_rate: .* move it under `train`"),
        ({"model": {}}, "reveal.importances: has no use with `kind: logistic`"),
    ],
)
def test_a_key_that_cannot_be_followed_is_named(tmp_path, job, message):
    x, y = rows(20, 0)
    with pytest.raises(ConfigError, match=message):
        train(tmp_path, x, labelled(y, 2), 2, "columns", **job)


def test_a_number_as_the_label_needs_its_loss(tmp_path):
    x, y = rows(300, 0)
    with pytest.raises(InputError, match=r"`train\.loss: mse` for a network or trees"):
        train(tmp_path, x, y, 2, "columns")
    with pytest.raises(ConfigError, match=r"has 101 classes.* set `train\.loss: mse`"):
        train(tmp_path, x, np.arange(300) % 101, 2, "columns")


def test_a_job_has_the_defaults_and_the_ranges_of_a_program():
    for name, (least, most) in settings.RANGES.items():
        field = Model.model_fields[name]
        assert (field.metadata[0].ge, field.metadata[1].le) == (least, most)
        assert name == "min_child_weight" or field.default == getattr(settings.USUAL, name)
