"""`data.weight`: how the weights are read and normalized, and the fits that follow them."""

from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from support import resuming
from support.committed import run_committed
from support.jobs import columns_of, predictions, run_job, run_training, write
from support.workers import workers

from mpcnet.config.model_kinds import MODEL_KINDS, KindSpec
from mpcnet.data.weights import ALL_ZERO
from mpcnet.errors import ConfigError, InputError, RangeError
from mpcnet.models.fitting import Fitted
from mpcnet.models.linear import Linear
from mpcnet.net import Link
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.runtime.offline import offline_party

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(80, 3)).round(4)
SCORES = (X @ [1, -1, 0.5] + RANDOM.normal(size=80)).round(4)
Y = (SCORES > 0.7).astype(int)
W = RANDOM.exponential(size=80).round(4) * (np.arange(80) % 9 > 0)
Z = (X - X.mean(0)) / X.std(0)


class Opening(Linear):
    def fit(self, party, job, model, data, context):
        weights, training = data.weights[:].reveal(), data.training
        return Fitted({"seen": SimpleNamespace(weights=weights, training=training)})


def tables(split, w=W, y=Y):
    if split == "rows":
        halves = slice(30), slice(30, None)
        return [{"train": columns_of(X, range(3), r, y=y[r], w=w[r])} for r in halves]
    ids = np.array([f"p{row:02}" for row in range(80)])
    back = slice(None, None, -1)
    second = columns_of(X, [1, 2], back, id=ids[back], w=w[back])
    second = {name: [*cells, "q" if name == "id" else 5] for name, cells in second.items()}
    return [{"train": columns_of(X, [0], y=y, id=ids)}, {"train": second}]


def trained(folder, split, inputs, commit=False, setup="replicated", data=(), **job):
    data = {"owners": [0, 1], "split": split, "label": "y", "weight": "W", **dict(data)}
    data |= {"id": "id"} if split == "columns" else {}
    job = {"task": "train", "commit": commit, "data": data, "reveal": {"model": [0]}, **job}
    return run_committed(folder, setup, inputs, **job).results


def outputs(result):
    model = safetensors.numpy.load(result.files["model.safetensors"])
    return (X @ model["weight"].T + model["bias"]).squeeze()


@pytest.mark.parametrize("commit", [False, True])
@pytest.mark.parametrize(
    ("split", "first", "second"),
    [("columns", 1e-4, 1e-4), ("rows", 1e6, 3e4), ("rows", 0, 1e-30), ("rows", 1e-9, 1e14)],
)
def test_weights_are_divided_by_their_mean(tmp_path, monkeypatch, commit, split, first, second):
    monkeypatch.setitem(MODEL_KINDS, "open", KindSpec(f"{__name__}:Opening", weighted=True))
    w, job = W * np.where(np.arange(80) < 30, first, second), {"model": {"kind": "open"}}
    inputs = tables(split, w)
    results = trained(tmp_path, split, inputs, commit, data={"holdout": 0.2}, reveal={}, **job)
    seen, expected = results[2].report["seen"], np.zeros(80)
    expected[seen.training] = w[seen.training] / w[seen.training].mean()
    assert len(seen.training) == 64
    assert seen.weights == pytest.approx(expected, abs=3e-6, rel=3e-6)


@pytest.mark.parametrize(
    ("split", "size", "balanced", "classes"),
    [
        ("columns", 1, False, 2),
        ("rows", 1e-4, False, 2),
        ("rows", 1e6, False, 3),
        ("columns", 0.1, True, 2),
        ("rows", 5, True, 3),
    ],
)
def test_logistic_regression_is_that_of_scikit_learn(tmp_path, split, size, balanced, classes):
    y = Y + (classes == 3) * 2 * (SCORES < -1)
    w = W * size * np.where(y == 1, 1e-2 if balanced else 1, 1)
    result, *_ = trained(tmp_path, split, tables(split, w, y), train={"balanced": balanced})
    options = {"class_weight": "balanced" if balanced else None, "tol": 1e-10, "max_iter": 10_000}
    expected = LogisticRegression(**options).fit(Z, y, w).decision_function(Z)
    assert outputs(result) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("penalty", "twin"), [("none", LinearRegression()), ("l2", Ridge())])
def test_least_squares_on_workers(tmp_path, penalty, twin):
    inputs, model = tables("rows", W / 20, SCORES), {"kind": "linear", "penalty": penalty}
    with workers(2):
        result, *_ = trained(tmp_path, "rows", inputs, True, model=model)
    assert outputs(result) == pytest.approx(twin.fit(Z, SCORES, W / 20).predict(Z), abs=1e-3)


@pytest.mark.parametrize("commit", [False, True])
def test_a_plan_has_the_run_and_only_three_bits_go_to_all(tmp_path, commit):
    results = trained(tmp_path, "rows", tables("rows"), commit, "additive2")
    assert plan_study(tmp_path, Link(), Sizes())["revealed"] == results[0].revealed
    to_all = {x["what"] for x in results[0].revealed if 1 in x["to"] and "committ" not in x["what"]}
    assert to_all == {ALL_ZERO, "whether the fit has converged", "whether any value left the range"}


@pytest.mark.parametrize("balanced", [False, True])
def test_a_store_serves_a_run_on_fewer_rows_than_were_planned(tmp_path, balanced):
    study, x, ids = resuming.Small(tmp_path, "additive", "dealer"), resuming.X, np.arange(40)
    write(tmp_path / "table0", {"id": ids, "a": x[:, 0], "b": x[:, 1], "y": resuming.Y})
    others = np.where(ids < 30, ids, ids + 100)
    write(tmp_path / "table1", {"id": others, "c": x[:, 2], "d": x[:, 3], "w": W[:40]})
    data = {"owners": [0, 1], "split": "columns", "label": "y", "id": "id", "weight": "w"}
    study.edit("job.yaml", data=data, train={"balanced": balanced})
    assert not any(isinstance(each, Exception) for each in study.run(function=offline_party))
    assert study.finish(parties=[0, 1])["material"]["made_on_the_fly"] == 0
    x, (bias, *slopes) = x[:30], study.model()
    z = (x - x.mean(0)) / x.std(0)
    twin = LogisticRegression(class_weight="balanced" if balanced else None, tol=1e-10)
    expected = twin.fit(z, resuming.Y[:30], W[:30]).decision_function(z)
    assert x @ slopes + bias == pytest.approx(expected, abs=2e-3)


def test_testing_and_predicting_leave_the_column_unread(tmp_path):
    new = columns_of(X, range(3), w=["?"] * 80)
    inputs = [{"train": columns_of(X, range(3), y=Y, w=W), "test": new | {"y": Y}}]
    results = run_training(tmp_path, "emulated", inputs, {"weight": "w"})
    chances = 1 / (1 + np.exp(-outputs(results[0])))
    assert results[0].report["metrics"]["accuracy"] == pytest.approx(
        np.mean((chances > 0.5) == Y), abs=1e-4
    )
    inputs = [{"model": x.files["model.shares"]} for x in results]
    inputs[0]["predict"] = new
    job = {"data": {"owners": [0]}, "model": {"kind": "trained"}, "reveal": {"predictions": [0]}}
    found, _ = run_job(tmp_path, "emulated", inputs, task="predict", **job)
    assert np.array([*predictions(found).values()][-1], float) == pytest.approx(chances, abs=1e-3)


@pytest.mark.parametrize(
    ("cell", "problem"),
    [(-1, "the weight is negative"), ("", "the cell is empty"), ("inf", "not a finite number")],
)
def test_a_bad_weight_is_named_by_its_place(tmp_path, cell, problem):
    w = W.astype(object)
    w[3] = cell
    with pytest.raises(InputError, match=f"train0.csv, row 5, column 'w': {problem}"):
        trained(tmp_path, "rows", tables("rows", w), data={"missing": 0})


@pytest.mark.parametrize("split", ["columns", "rows"])
def test_weights_that_are_all_zero(tmp_path, split):
    with pytest.raises(ConfigError, match="all training rows have the weight 0"):
        trained(tmp_path, split, tables(split, W * 0))


def test_who_must_have_the_column(tmp_path):
    with pytest.raises(InputError, match=r"has no column 'v', which is data\.weight"):
        trained(tmp_path, "rows", tables("rows"), data={"weight": "v"})
    with pytest.raises(ConfigError, match="no owner's table has a column 'v'"):
        trained(tmp_path, "columns", tables("columns"), data={"weight": "v"})
    inputs = tables("columns")
    inputs[0]["train"]["w"] = W
    with pytest.raises(ConfigError, match="have a column 'W'; exactly one owner has it"):
        trained(tmp_path, "columns", inputs)


@pytest.mark.parametrize(
    ("job", "problem"),
    [
        ({"model": {"kind": "network", "layers": [{"linear": 1}]}}, "no use with `kind: network`"),
        ({"train": {"epochs": 3}}, "is for Newton's method, and train.epochs asks"),
        ({"data": {"weight": "Y"}}, "is the same column as data.label"),
    ],
)
def test_jobs_that_cannot_follow_weights(tmp_path, job, problem):
    with pytest.raises(ConfigError, match=f"data.weight: .*{problem}"):
        trained(tmp_path, "rows", tables("rows"), **job)


@pytest.mark.parametrize("kind", ["linear", "boosted_trees"])
def test_a_placeholder_for_a_label_is_refused_though_its_row_has_no_weight(tmp_path, kind):
    inputs = tables("columns", y=np.where(W == 0, 999_999_999, SCORES))
    model = {"kind": kind} | ({} if kind == "linear" else {"n_estimators": 1, "max_depth": 1})
    with pytest.raises(RangeError, match="rows of little or no weight have labels that are far"):
        trained(tmp_path, "columns", inputs, model=model, train={"loss": "mse"})
