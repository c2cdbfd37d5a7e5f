"""Logistic and linear jobs with no `train` section, against scikit-learn."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import expit, softmax
from sklearn import datasets, linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import resuming
from support.committed import run_committed
from support.jobs import columns_of, run_training, write
from support.receipts import command
from support.resuming import Small
from support.runs import setups
from support.workers import worker_bytes, workers

from mpcnet.errors import ConvergenceError
from mpcnet.ml.glm import problem as sizes
from mpcnet.models import linear
from mpcnet.models.checkpoints import checkpointer
from mpcnet.observer import Observer
from mpcnet.runtime.checkpoints import binding
from mpcnet.runtime.offline import offline_party

HERE = Path(__file__).parent
RANDOM = np.random.default_rng(0)
PEOPLE = RANDOM.normal([60, 130, 27], [8, 15, 4], (1000, 3)).round(1)
RARE = (RANDOM.random(1000) < expit(-4.6 + (PEOPLE[:, 0] - 60) / 8)).astype(int)
WINE = datasets.load_wine(return_X_y=True)
DIABETES = datasets.load_diabetes(return_X_y=True, scaled=False)


def tables(x, y, split="columns"):
    width, half = x.shape[1], len(x) // 3
    if split == "columns":
        parts = columns_of(x, range(1), y=y), columns_of(x, range(1, width))
    else:
        rows = slice(half), slice(half, None)
        parts = (columns_of(x, range(width), some, y=y[some]) for some in rows)
    return [{"train": part} for part in parts]


def outputs(outcome, x):
    model = safetensors.numpy.load(outcome.files["model.safetensors"])
    return x.reshape(len(x), -1) @ model["weight"].T + model["bias"]


def chances(logits):
    return expit(np.c_[-logits, logits]) if logits.shape[1] == 1 else softmax(logits, 1)


def exact(x, y, standardize=True, **options):
    model = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10, **options)
    return make_pipeline(*[StandardScaler()] * standardize, model).fit(x, y).predict_proba(x)


@setups(
    ["emulated", "replicated", "additive2", "fantastic4", "ot2", "additive3"], ["ot2", "additive3"]
)
def test_rare_positives_get_their_true_risk_and_one_bit_is_opened(tmp_path, setup):
    first, *_ = run_training(tmp_path, setup, tables(PEOPLE, RARE), {"split": "columns"})
    found = chances(outputs(first, PEOPLE))
    np.testing.assert_allclose(found, exact(PEOPLE, RARE), atol=1e-4)
    assert found[:, 1].mean() == pytest.approx(RARE.mean(), abs=1e-4)
    assert (first.report["optimizer"], "warnings" in first.report) == ("newton", False)
    opened = [
        x for x in first.revealed if not x["what"].startswith(("model ", "whether any value"))
    ]
    assert [x["what"] for x in opened] == [linear.CONVERGED, "accuracy", "auc", "loss"]
    assert (opened[0]["shape"], opened[0]["times"]) == ([], 1)


@pytest.mark.parametrize("split", ["columns", "rows"])
@pytest.mark.parametrize(
    ("sections", "options"),
    [
        ({}, {}),
        ({"train": {"balanced": True}}, {"class_weight": "balanced"}),
        ({"model": {"C": 0.02}}, {"C": 0.02}),
    ],
    ids=["usual", "balanced", "C"],
)
def test_several_classes(tmp_path, split, sections, options):
    first, *_ = run_training(
        tmp_path, "replicated", tables(*WINE, split), {"split": split}, **sections
    )
    np.testing.assert_allclose(chances(outputs(first, WINE[0])), exact(*WINE, **options), atol=2e-4)


def test_no_penalty(tmp_path):
    inputs, model = tables(PEOPLE, RARE), {"penalty": "none"}
    first, _ = run_training(tmp_path, "emulated", inputs, {"split": "columns"}, model=model)
    expected = exact(PEOPLE, RARE, C=np.inf)
    np.testing.assert_allclose(chances(outputs(first, PEOPLE)), expected, atol=1e-4)


@pytest.mark.parametrize("split", ["columns", "rows"])
@pytest.mark.parametrize(
    ("keys", "reference"),
    [
        ({}, linear_model.LinearRegression()),
        ({"penalty": "l2", "C": 0.01}, linear_model.Ridge(100)),
    ],
    ids=["least squares", "ridge"],
)
def test_a_linear_model(tmp_path, split, keys, reference):
    (x, y), model = DIABETES, {"kind": "linear", **keys}
    first, *_ = run_training(
        tmp_path, "replicated", tables(x, y, split), {"split": split}, model=model
    )
    expected = make_pipeline(StandardScaler(), reference).fit(x, y).predict(x)
    np.testing.assert_allclose(outputs(first, x)[:, 0], expected, atol=5e-3)


@pytest.mark.parametrize("kind", ["logistic", "linear"])
def test_constant_duplicated_and_one_hot_columns(tmp_path, kind):
    x, y = np.c_[PEOPLE, PEOPLE[:, 0], np.full(1000, 7.5)], (PEOPLE[:, 0] > 62).astype(int)
    hot = np.eye(3)[np.arange(1000) % 3]
    inputs = tables(x, y)
    inputs[1]["train"]["town"] = np.array(["a", "b", "c"])[hot.argmax(1)]
    first, *_ = run_training(
        tmp_path, "replicated", inputs, {"split": "columns"}, model={"kind": kind}
    )
    found = outputs(first, x := np.c_[x, hot])
    if kind == "logistic":
        np.testing.assert_allclose(chances(found), exact(x, y), atol=1e-4)
    else:
        expected = linear_model.LinearRegression().fit(x, y).predict(x)
        np.testing.assert_allclose(found[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, float])
def test_images_are_not_standardized(tmp_path, dtype):
    images = np.random.default_rng(1).integers(0, 200, (90, 3, 3)).astype(dtype)
    y = (images[:, 0, 0] > images[:, 1, 1] + np.arange(90) % 7 * 9.0).astype(int)
    first, _ = run_training(tmp_path, "emulated", [{"train": (images, y)}], {"label": None})
    x = images.reshape(90, -1) / (255 if dtype == np.uint8 else 1)
    np.testing.assert_allclose(chances(outputs(first, x)), exact(x, y, False), atol=1e-3)


@pytest.mark.parametrize("split", ["columns", "rows"])
def test_workers_take_a_chunk_each(tmp_path, monkeypatch, split):
    monkeypatch.setattr(sizes, "_WORDS_AT_ONCE", 1 << 15)
    inputs, train = tables(*WINE, split), {"balanced": True}
    with workers(2) as runs:
        first, *_ = run_training(tmp_path, "replicated", inputs, {"split": split}, train=train)
    expected = exact(*WINE, class_weight="balanced")
    np.testing.assert_allclose(chances(outputs(first, WINE[0])), expected, atol=2e-4)
    assert min(worker_bytes(runs[0])) > 0.9 * max(worker_bytes(runs[0])) > 1e6


def test_committed_tables(tmp_path):
    data = {"owners": [0, 1], "split": "columns", "label": "y"}
    job = {"task": "train", "data": data, "reveal": {"model": [0]}}
    first, *_ = run_committed(tmp_path, "replicated", tables(*WINE), **job).results
    np.testing.assert_allclose(chances(outputs(first, WINE[0])), exact(*WINE), atol=5e-4)
    assert "receipt.json" in first.files


def default_study(folder, *arguments, train=(), **options):
    study = Small(folder, *arguments, **options)
    study.edit("job.yaml", train=dict(train) or None)
    return study


def assert_optimal(study, rows=slice(None)):
    x, y = resuming.X[rows], resuming.Y[rows]
    bias, *weights = study.model()
    np.testing.assert_allclose(expit(x @ weights + bias), exact(x, y)[:, 1], atol=2e-4)


def test_a_fit_that_has_not_converged_is_withheld_and_goes_on_with_more_iterations(tmp_path):
    study = default_study(tmp_path, train={"max_iter": 3, "checkpoint_every": 2})
    for error in study.run():
        assert type(error) is ConvergenceError
        assert "not converged after 3 iterations" in str(error)
        assert "raise train.max_iter" in str(error)
    assert not list(tmp_path.glob("out/*/model.*"))
    study.edit("job.yaml", train=None)
    assert study.finish()["resumed_from"] == 2
    assert_optimal(study)


@pytest.mark.parametrize("most_dense", [512, 0], ids=["Newton", "L-BFGS"])
def test_a_resumed_fit_is_that_of_an_unbroken_one(tmp_path, monkeypatch, most_dense):
    monkeypatch.setattr(sizes, "_MOST_DENSE", most_dense)
    train = {"checkpoint_every": 2, "balanced": True, "max_iter": 16}
    study = default_study(tmp_path, "additive", "ot", emulate=True, train=train)
    study.finish()
    unbroken = study.model()
    study.crash(3)
    assert study.finish()["resumed_from"] == 2
    assert study.logs[0].steps == list(range(3, 17))
    assert np.array_equal(study.model(), unbroken)


def test_a_checkpoint_of_minibatches_is_of_another_job(tmp_path):
    train = {"checkpoint_every": 2, "optimizer": "adam"}
    study = default_study(tmp_path, "additive", "ot", emulate=True, train=train)
    study.crash(3)
    study.edit("job.yaml", train=None)
    assert study.finish()["resumed_from"] is None
    assert "differs in train.optimizer" in study.said(0)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A default job that release 0.1.0 left at step 4 of 10."""

    def study_of(kind):
        # Certificates expire, so the files name none.
        monkeypatch.setattr(binding, "identity", SimpleNamespace(fingerprint=lambda _: "any"))
        study = Small(tmp_path, emulate=True)
        fixture = HERE.parent / "runtime/checkpoints/fixtures/defaults_0.1.0" / kind
        shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
        study.upgrade()
        return study

    return study_of


def test_the_solver_goes_on_from_the_weights_of_a_released_checkpoint(released):
    study = released("logistic")
    study.crash(5)
    assert study.steps(0)[-1] == 8
    assert study.finish()["resumed_from"] == 8
    assert_optimal(study)


@pytest.mark.parametrize(
    ("kind", "train", "steps"), [("logistic", {"optimizer": "adam"}, 10), ("network", {}, 400)]
)
def test_minibatches_go_on_from_a_released_checkpoint(released, kind, train, steps):
    study = released(kind)
    study.edit("job.yaml", train=train or None)
    report = study.finish()
    assert (report["resumed_from"], report["steps"]) == (4, steps)


def test_a_released_receipt_still_is_that_of_its_default_job(tmp_path):
    folder = shutil.copytree(HERE / "fixtures/default_receipt", tmp_path / "stored")
    arguments = "verify", folder / "receipt.json", "--job", (job := folder / "job.yaml")
    assert command(*arguments).status == 0
    job.write_text(job.read_text() + "train: {optimizer: newton}\n")
    assert command(*arguments).status == 4


def test_a_store_serves_a_run_on_fewer_rows_than_were_planned(tmp_path):
    study = default_study(tmp_path, "additive", "dealer")
    x, ids = resuming.X, np.arange(40)
    write(tmp_path / "table0", {"id": ids, "a": x[:, 0], "b": x[:, 1], "y": resuming.Y})
    write(
        tmp_path / "table1", {"id": np.where(ids < 30, ids, ids + 100), "c": x[:, 2], "d": x[:, 3]}
    )
    study.edit("job.yaml", data={"owners": [0, 1], "split": "columns", "label": "y", "id": "id"})
    assert not any(isinstance(each, Exception) for each in study.run(function=offline_party))
    report = study.finish(parties=[0, 1])
    assert report["rows"] == 30
    assert report["material"]["drawn"] == report["material"]["stocked"]
    assert report["material"]["made_on_the_fly"] == 0
    assert_optimal(study, slice(30))


@pytest.mark.parametrize("split", ["columns", "rows"])
@pytest.mark.parametrize("commit", [False, True])
def test_an_outlier_in_a_test_row_does_not_change_the_model(tmp_path, monkeypatch, split, commit):
    notices, far = [], PEOPLE[:30].copy()
    monkeypatch.setattr(Observer, "notice", lambda _, text: notices.append(text))
    far[3, 0] = -1e7
    pairs = zip(tables(PEOPLE, RARE, split), tables(far, RARE[:30], split), strict=True)
    inputs = [{**own, "test": other["train"]} for own, other in pairs]
    data = {"owners": [0, 1], "split": split, "label": "y"}
    job = {"task": "train", "data": data, "reveal": {"model": [0]}, "commit": commit}
    first, _ = run_committed(tmp_path, "emulated", inputs, **job).results
    np.testing.assert_allclose(chances(outputs(first, PEOPLE)), exact(PEOPLE, RARE), atol=1e-4)
    (notice,) = (text for text in notices if "clipped" in text)
    assert "test0.csv, row 5, column 'x0'" in notice


def test_a_class_that_no_row_has_gets_no_probability(tmp_path):
    data = {"split": "columns", "classes": [0, 1, 2]}
    first, _ = run_training(tmp_path, "emulated", tables(PEOPLE, RARE), data)
    found = chances(outputs(first, PEOPLE))
    assert found[:, 2].max() < 1e-5
    np.testing.assert_allclose(found[:, :2], exact(PEOPLE, RARE, C=2), atol=1e-4)


@pytest.mark.parametrize("size", [3, 30, 100, 300, 5000])
def test_a_total_that_is_rounded_beside_its_parts(tmp_path, size):
    random = np.random.default_rng(size)
    parts = random.uniform(0, 3 * size, (2000, 3))
    x, y = (
        np.c_[parts, parts.sum(1)].round(2),
        parts @ [1, -2, 0.5] / size + random.normal(size=2000),
    )
    model = {"kind": "linear"}
    first, _ = run_training(tmp_path, "emulated", tables(x, y), {"split": "columns"}, model=model)
    least = np.mean((linear_model.LinearRegression().fit(x[:, :3], y).predict(x[:, :3]) - y) ** 2)
    assert np.mean((outputs(first, x)[:, 0] - y) ** 2) < 1.0001 * least


def test_a_label_that_follows_from_the_features_last_digits_is_refused(tmp_path):
    start, y = RANDOM.uniform(0, 3e7, 1000).round(), RANDOM.uniform(0, 300, 1000).round()
    inputs, model = tables(np.c_[start, start + y], y), {"kind": "linear"}
    with pytest.raises(ConvergenceError, match="a column nearly follows from others"):
        run_training(tmp_path, "emulated", inputs, {"split": "columns"}, model=model)


def test_no_checkpoint_comes_before_the_first_iteration(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "SECONDS", 0)
    monkeypatch.setattr(checkpointer, "POLL_ROUNDS", 1)
    study = default_study(tmp_path, train={"balanced": True})
    study.crash(2)
    assert study.steps(0) == [1]
