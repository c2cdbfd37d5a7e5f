"""Cross-validation, the curves, and the metrics of numbers, in jobs."""

import csv
import io

import numpy as np
import pytest
from scipy.stats import ks_2samp
from sklearn import metrics as sk
from sklearn.linear_model import LinearRegression, LogisticRegression
from support import resuming
from support.jobs import columns_of, run_training, standardized, write
from support.resuming import Small
from support.runs import setups

from mpcnet.errors import ConfigError, ConvergenceError
from mpcnet.ml.training import shuffled
from mpcnet.net import Link
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.runtime.offline import offline_party

DRAW = np.random.default_rng(0)
X = DRAW.normal(size=(130, 4)) * [1, 100, 0.01, 5]
TRUTH = standardized(X, slice(None)) @ [1, -1, 0.5, 0] + DRAW.normal(size=130)
Y = (TRUTH > 0.4).astype(int)
DATA = {"split": "columns", "match": "position", "min_group": 10}


def train(folder, y=Y, setup="replicated", x=X, data=(), **sections):
    inputs = [{"train": columns_of(x, [0, 1], y=y.tolist())}, {"train": columns_of(x, [2, 3])}]
    return run_training(folder, setup, inputs, DATA | dict(data), **sections)


def out_of_fold(model, y, count):
    """Each fold's rows, and all rows' outputs by the model that has not seen them."""
    x, order, outputs = (
        standardized(X, slice(None)),
        shuffled(len(y), 0, "folds", 0),
        np.zeros(len(y)),
    )
    folds = [order[at::count] for at in range(count)]
    for rows in folds:
        model.fit(np.delete(x, rows, 0), np.delete(y, rows))
        classifies = hasattr(model, "predict_proba")
        outputs[rows] = model.predict_proba(x[rows])[:, 1] if classifies else model.predict(x[rows])
    return folds, outputs


def table(result, name):
    header, *rows = csv.reader(io.StringIO(result.files[name].decode()))
    return dict(
        zip(header, np.array([[float(x or "nan") for x in row] for row in rows]).T, strict=True)
    )


@setups(["replicated", "additive2", "fantastic4"], slow=["additive2", "fantastic4"])
def test_each_fold_has_scikit_learns_metrics_and_the_curves_have_all_rows(tmp_path, setup):
    names = ["auc", "ks", "average_precision", "brier", "roc", "calibration"]
    first, second, *_ = train(
        tmp_path, setup=setup, data={"folds": 3}, metrics=names, reveal={"metrics": [1]}
    )
    folds, chances = out_of_fold(LogisticRegression(tol=1e-9), Y, 3)
    plain = {
        "auc": sk.roc_auc_score,
        "ks": lambda y, p: ks_2samp(p[y == 1], p[y == 0]).statistic,
        "average_precision": sk.average_precision_score,
        "brier": sk.brier_score_loss,
    }
    assert (second.report["metrics_on"], set(second.report["metrics"])) == ("folds", set(plain))
    for name, score in plain.items():
        expected = [score(Y[rows], chances[rows]) for rows in folds]
        assert second.report["fold_metrics"][name] == pytest.approx(expected, abs=5e-3)
        assert second.report["metrics"][name] == pytest.approx(np.mean(expected), abs=5e-3)
    bins = np.argsort(chances).reshape(13, 10)
    calibration, roc = table(second, "calibration.csv"), table(second, "roc.csv")
    assert calibration["count"].tolist() == [10] * 13
    np.testing.assert_allclose(calibration["predicted"], chances[bins].mean(1), atol=2e-3)
    np.testing.assert_allclose(calibration["observed"], Y[bins].mean(1), atol=1e-6)
    edges = np.array([0, *chances[bins[1:, 0]], 1])
    np.testing.assert_allclose(
        [calibration["low"], calibration["high"]], [edges[:-1], edges[1:]], atol=2e-3
    )
    np.testing.assert_allclose(roc["threshold"], edges[::-1], atol=2e-3)
    for name, label in (("true_positive_rate", 1), ("false_positive_rate", 0)):
        rates = (chances[label == Y] >= edges[::-1, None]).mean(1)
        np.testing.assert_allclose(roc[name], rates, atol=1e-6)
    assert (set(first.files), "metrics" in first.report) == ({"model.shares"}, False)


def test_the_metrics_of_numbers_are_in_the_labels_unit(tmp_path):
    y = 3e7 * TRUTH + 1e9
    job = {"model": {"kind": "linear"}, "metrics": ["mae", "r2", "loss"]}
    found = train(tmp_path, y, data={"folds": 2}, **job)[0].report["fold_metrics"]
    folds, outputs = out_of_fold(LinearRegression(), y, 2)
    plain = {"loss": sk.mean_squared_error, "mae": sk.mean_absolute_error, "r2": sk.r2_score}
    assert found == {
        name: pytest.approx([score(y[rows], outputs[rows]) for rows in folds], rel=1e-3)
        for name, score in plain.items()
    }


@pytest.mark.parametrize(
    "job",
    [
        {"model": {"kind": "boosted_trees", "n_estimators": 2, "max_depth": 2, "max_bins": 8}},
        {"train": {"epochs": 2, "learning_rate": 0.2}},
    ],
    ids=["trees", "minibatches"],
)
def test_the_folds_share_their_rounds(tmp_path, job):
    job |= {"metrics": ["accuracy"], "reveal": {"metrics": [0]}}
    two, five = (train(tmp_path, data={"folds": count}, **job)[0] for count in (2, 5))
    rounds = [each.phases["cross-validate"]["rounds"] for each in (two, five)]
    assert rounds[1] < 1.6 * rounds[0]
    assert two.phases["train"]["rounds"] == five.phases["train"]["rounds"]
    assert 0.6 < five.report["metrics"]["accuracy"] < 0.9


def test_tied_scores_do_not_flatter_the_curve(tmp_path):
    """Here the table is sorted by its label, and no feature tells anything."""
    y = np.repeat([1, 0], 200)
    (first, *_) = train(tmp_path, y, "emulated", np.zeros((400, 4)), metrics=["roc"])
    roc = table(first, "roc.csv")
    assert np.abs(roc["true_positive_rate"] - roc["false_positive_rate"]).max() < 0.15
    assert "calibration.csv" not in first.files
    assert not any("mean probability" in entry["what"] for entry in first.revealed)


def test_a_fold_that_does_not_converge_is_named(tmp_path):
    """Only one row keeps the classes from being separable."""
    y = (X[:, 0] > 0).astype(int)
    y[X[:, 0].argmax()] = 0
    job = {"model": {"penalty": "none"}, "train": {"max_iter": 8}}
    with pytest.raises(ConvergenceError, match=r"that without one of data\.folds has not"):
        train(tmp_path, y, data={"folds": 2}, **job)


@pytest.mark.slow
def test_a_plan_and_a_store_cover_the_folds(tmp_path):
    study, ids = Small(tmp_path, "additive", "dealer"), np.arange(40)
    x = resuming.X
    write(tmp_path / "table0", {"id": ids, "a": x[:, 0], "b": x[:, 1], "y": resuming.Y})
    write(tmp_path / "table1", {"id": ids, "c": x[:, 2], "d": x[:, 3]})
    data = {"owners": [0, 1], "split": "columns", "label": "y", "id": "id", "folds": 2}
    study.edit("job.yaml", data=data, train=None, metrics=["roc", "loss"], reveal={"metrics": [0]})
    plan = plan_study(tmp_path, Link(), Sizes())
    assert not any(isinstance(each, Exception) for each in study.run(function=offline_party))
    report = study.finish(parties=[0, 1])
    assert plan["revealed"] == report["revealed"]
    assert report["material"]["made_on_the_fly"] == 0


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"data": {"folds": 14}}, "min_group: is 10, and the metrics would be those of 9 rows"),
        ({"data": {"folds": 2, "holdout": 0.2}}, "data.folds: clashes with data.holdout"),
        ({"data": {"folds": 2}, "reveal": {}}, "data.folds: needs reveal.metrics"),
        ({"data": {"folds": 2}, "train": {"learning_rate": [0.1, 1]}}, "must be one number"),
        ({"metrics": ["r2"]}, "r2 does not apply to classes"),
        ({"metrics": ["roc"], "y": np.arange(130) % 3}, "roc needs two classes, and there are 3"),
    ],
)
def test_what_cannot_be_measured_is_refused(tmp_path, job, message):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path, setup="emulated", **job)
