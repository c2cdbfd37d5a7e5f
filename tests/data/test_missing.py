"""`missing: mean` across the owners of rows, and empty columns, against scikit-learn."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import expit
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.committed import run_committed
from support.examples import QUICK, open_examples, predicted, trained, with_gaps
from support.imported import onnx_file
from support.jobs import Stated, predictions, run_job, watch_job, write
from support.resuming import Small
from support.workers import workers

from mpcnet.errors import InputError
from mpcnet.observer import Observer

STORED = Path(__file__).parent / "fixtures/own_means"  # written by release 0.1.0
ROWS = {"split": "rows", "missing": "mean"}
PREDICT = {"task": "predict", "model": {"kind": "trained"}}
PARTS, Y = (slice(10), slice(10, 30)), np.arange(30) % 2
TOWNS = np.array(["Bern", "Oslo", "Rome"])[np.arange(30) % 3]

plain_and_committed = pytest.mark.parametrize("run", [run_job, None], ids=["plain", "committed"])


@pytest.fixture
def seen(monkeypatch):
    return open_examples(monkeypatch)


@pytest.fixture
def notices(monkeypatch):
    texts = []
    monkeypatch.setattr(Observer, "notice", lambda self, text: texts.append(text))
    return texts


def table(x, **more):
    return {f"x{j}": with_gaps(cells, np.isnan(cells)) for j, cells in enumerate(x.T)} | more


def by_rows(x):
    return [table(x[rows], y=Y[rows]) for rows in PARTS]


def expected(x, training, new=None):
    steps = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
    return steps.fit(x[training]).transform(x if new is None else new)


def close(result, wanted, tolerance=1e-4):
    np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)


def with_holes(rows=30, seed=0):
    """Columns that are plain, tiny, huge, far from 0 and constant. The first owner's lie higher."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 5)) + 3 * (np.arange(rows) < 10)[:, None]
    x = x * [1, 1e-9, 1e14, 3e3, 0] + [0, 0, 0, 1.7e9, 7.25]
    x[random.random(x.shape) < 0.3] = np.nan
    return x


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("setup", "run", "options"),
    [
        ("emulated", run_job, {}),
        ("emulated", None, {}),
        ("replicated", run_job, {"guard": True}),
        ("additive2", run_job, {}),
        slow("emulated", run_job, {"precision": 24, "rounding": "nearest"}),
        slow("emulated", None, {"precision": 24}),
        slow("replicated", None, {"guard": True}),
        slow("additive2", None, {}),
        slow("ot2", run_job, {}),
        slow("fantastic4", run_job, {}),
        slow("fantastic4", None, {}),
    ],
)
def test_features_are_those_of_the_pooled_training_rows(tmp_path, seen, setup, run, options):
    x, new = with_holes(), with_holes(6, 1)
    x[:10, 3] = new[:3, 3] = np.nan
    models = trained(tmp_path, setup, by_rows(x), ROWS | {"holdout": 0.2}, options, run)
    close(seen.x, expected(x, seen.training))
    assert not seen.x[np.isnan(x)].any()
    later = [table(new[:3]), table(new[3:])]
    predicted(tmp_path, setup, models, later, {"split": "rows"}, options, run)
    close(seen.new, expected(x, seen.training, new))


@plain_and_committed
def test_an_owner_may_have_values_in_its_test_rows_alone(tmp_path, seen, run):
    x, test = with_holes(), with_holes(4, 2)
    x[:10, [1, 3]], test[:, 3] = np.nan, 1.7e9 + np.array([1e3, np.nan, -4e3, 0])
    tests = [table(test[rows], y=[0, 1]) for rows in (slice(2), slice(2, 4))]
    inputs = [{"train": a, "test": b} for a, b in zip(by_rows(x), tests, strict=True)]
    trained(tmp_path, "emulated", inputs, ROWS, run=run)
    close(seen.x, expected(np.r_[x[:10], test[:2], x[10:], test[2:]], seen.training))


@plain_and_committed
def test_a_far_test_row_of_an_owner_without_values_is_brought_within_reach(tmp_path, seen, run):
    x = np.r_[np.full(10, np.nan), np.arange(20) % 7][:, None]
    tests = [{"x0": [value], "y": [0]} for value in (1e12, 3)]
    inputs = [{"train": a, "test": b} for a, b in zip(by_rows(x), tests, strict=True)]
    trained(tmp_path, "emulated", inputs, ROWS, run=run)
    assert seen.x[10, 0] == pytest.approx(500 * 3**0.5, rel=1e-3)


@plain_and_committed
def test_a_party_that_brought_no_rows_fills_with_the_joint_mean(tmp_path, run):
    x = with_holes()[:, :1]
    job = {"reveal": {"model": [0]}}
    models = trained(tmp_path, "replicated", by_rows(x), ROWS, run=run, **job)
    inputs = [{"model": each.files["model.shares"]} for each in models]
    inputs[2]["predict"] = {"x0": ["NA", 2]}
    job = PREDICT | {"data": {"owners": [2]}, "reveal": {"predictions": [2]}}
    results = (watch_job if run else run_committed)(tmp_path, "replicated", inputs, **job).results
    model = safetensors.numpy.load(models[0].files["model.safetensors"])
    wanted = expit(np.array([np.nanmean(x), 2]) * model["weight"][0] + model["bias"])
    close(np.float64(predictions(results[2])["p_1"]), wanted, 1e-3)


@pytest.mark.parametrize("empty", [0, 1])
@plain_and_committed
def test_a_column_of_categories_may_be_empty_at_one_owner(tmp_path, seen, notices, run, empty):
    x, towns = with_holes()[:, :2], TOWNS.copy()
    towns[PARTS[empty]] = ""
    tables = [{"town": towns[rows]} | table(x[rows], y=Y[rows]) for rows in PARTS]
    models = trained(tmp_path, "emulated", tables, ROWS, run=run)
    wanted = expected(np.c_[towns[:, None] == np.unique(TOWNS), x], slice(None))
    close(seen.x, wanted)
    (told,) = (text for text in notices if "has no value" in text)
    assert f"train{empty}.csv has no value in the training rows of 'town'" in told
    predicted(tmp_path, "emulated", models, tables, {"split": "rows"}, run=run)
    close(seen.new, wanted)


def test_numbers_are_refused_where_another_owner_has_categories(tmp_path):
    tables = [{"town": TOWNS, "y": Y}, {"town": with_gaps(np.arange(30) % 7, Y), "y": Y}]
    with pytest.raises(InputError, match="'town' holds numbers here and categories at another"):
        trained(tmp_path, "emulated", tables, ROWS, run=run_job)


@pytest.mark.parametrize("split", ["rows", "columns"])
@plain_and_committed
def test_a_column_that_is_empty_everywhere_is_left_out(tmp_path, seen, notices, run, split):
    x = with_holes()[:, :2]
    x[:, 0], x[:, 1] = np.arange(30) % 7, np.nan
    tables = by_rows(x) if split == "rows" else [table(x), {"y": Y}]
    inputs = [{"train": each} for each in tables]
    for own, each in zip(inputs, tables, strict=True):
        own["test"] = {name: [0, 1] if name == "y" else [1, 3] for name in each}
    data, job = {"split": split, "missing": "mean"}, {"reveal": {"model": [0]}}
    models = trained(tmp_path, "emulated", inputs, data, run=run, **job)
    assert not seen.x[seen.training, 1].any()
    assert not safetensors.numpy.load(models[0].files["model.safetensors"])["weight"][0, 1]
    assert any("no value in the training rows of 'x1'" in x and "left out" in x for x in notices)
    new = np.array([[1, 1e15], [2, np.nan], [np.nan, -3]])
    predicted(tmp_path, "emulated", models, [table(new)], {"split": split}, run=run)
    close(seen.new, expected(x, slice(None), new) * [1, 0])


def test_a_column_that_had_no_category_takes_any_when_predicting(tmp_path, seen):
    inputs = [
        {"train": Stated({"a": np.arange(30) % 3, "b": [""] * 30, "y": Y}, {"categorical": "b"})}
    ]
    models = trained(tmp_path, "emulated", inputs, ROWS, run=run_job)
    predicted(tmp_path, "emulated", models, [{"a": [1], "b": ["Oslo"]}], {}, run=run_job)
    close(seen.new, [[0]])


@pytest.mark.parametrize("run", [watch_job, slow(run_committed)])
def test_nothing_shows_which_cells_are_missing(tmp_path, run):
    """A commitment shows which columns hold categories, so there the owner has to state that."""
    full = np.random.default_rng(0).normal(size=(30, 3))
    holes = np.where(np.isnan(with_holes()[:, :3]), np.nan, full)
    holes[:10, 1] = holes[:, 2] = np.nan
    stated, views = {"categorical": "town"} if run is run_committed else {}, []
    for x, towns in ((full, TOWNS), (holes, np.where(np.arange(30) < 10, "", TOWNS))):
        tables = [table(x[rows], town=towns[rows], y=Y[rows]) for rows in PARTS]
        job = {"data": ROWS | {"owners": [0, 1], "label": "y"}, "reveal": {"metrics": [1]}}
        inputs = [{"train": Stated(each, stated)} for each in tables]
        outcome = run(tmp_path, "replicated", inputs, task="train", train=QUICK, **job)
        opened = [entry["what"] for entry in outcome.results[2].revealed]
        assert [x for x in opened if not x.startswith("whether")] == ["accuracy", "auc", "loss"]
        sizes = [[(sender, len(x)) for sender, x in each] for each in outcome.received]
        views.append((opened, sizes, [x for x in outcome.heard[2] if b"train_rows" in x[1]]))
    assert views[0][:2] == views[1][:2]
    if run is watch_job:
        assert views[0][2] == views[1][2] != []


@pytest.mark.slow
def test_a_resumed_training_gives_the_model_of_an_unbroken_one(tmp_path):
    study = Small(tmp_path, "additive", "ot", emulate=True)
    study.edit("job.yaml", data=ROWS | {"owners": [0, 1], "label": "y"}, rounding="nearest")
    for party, own in enumerate(by_rows(with_holes())):
        write(study.folder / f"table{party}", own)
    study.finish()
    unbroken = study.model()
    study.crash(3)
    assert study.finish()["resumed_from"] == 2
    np.testing.assert_array_equal(study.model(), unbroken)


def test_workers_fill_as_a_single_process_does(tmp_path):
    tables, results = by_rows(with_holes()), []
    for count in (1, 2):
        with workers(count):
            models = trained(tmp_path, "emulated", tables, ROWS, run=run_job)
            found = predicted(tmp_path, "emulated", models, tables, {"split": "rows"}, run=run_job)
        results.append(np.float64(found["p_1"]))
    close(*results, 1e-3)


@plain_and_committed
def test_an_imported_model_is_given_the_joint_means(tmp_path, seen, run):
    onnx_file(tmp_path / "m.onnx", "y = MatMul(x, w)", w=np.full((3, 2), 1e-6))
    x = with_holes()[:, [0, 3, 4]] * [1, 1e-6, 1]
    x[:10, 1] = np.nan
    inputs = [{"train": each} for each in by_rows(x)]
    inputs[1]["model"] = tmp_path / "m.onnx"
    job = {"model": {"kind": "imported", "owner": 1}, "train": QUICK | {"learning_rate": 1e-5}}
    models = trained(tmp_path, "emulated", inputs, ROWS, run=run, **job)
    close(seen.x, SimpleImputer().fit_transform(x), 1e-5)
    predicted(tmp_path, "emulated", models, [table(x[:10])], {"split": "rows"}, run=run)
    close(seen.new, SimpleImputer().fit_transform(x)[:10], 1e-5)


def column(text, name):
    return np.float64([row[name] for row in csv.DictReader(text.decode().splitlines())])


def explained(folder, setup, inputs, rows):
    """Each column's contribution to the second row of party 0, against all training rows."""
    audit = {"kind": "kernel_shap", "rows": 2, "owner": 0, "background": rows}
    job = {"data": {"owners": [0, 1], "split": "rows"}, "model": {"kind": "trained"}}
    job |= {"task": "audit", "audit": audit, "reveal": {"audit": [0]}}
    files = run_committed(folder, setup, inputs, **job).results[0].files
    return column(files["audit.csv"], "contribution")


def test_an_audit_fills_with_the_joint_means(tmp_path):
    x = with_holes()[:, :2] * [1, 1e9]
    x[1] = np.nan, 5
    tables = [table(x[rows], y=np.nan_to_num(x[rows]).sum(1)) for rows in PARTS]
    job = {"model": {"kind": "linear"}, "reveal": {"model": [0]}}
    models = trained(tmp_path, "emulated", tables, ROWS, **job)
    inputs = [
        {"model": each.files["model.shares"], "predict": own}
        for each, own in zip(models, tables, strict=True)
    ]
    job = PREDICT | {"data": {"owners": [0, 1], "split": "rows"}, "reveal": {"predictions": [0]}}
    receipt = run_committed(tmp_path, "emulated", inputs, **job).results[0].files["receipt.json"]
    inputs = [own | {"train": own["predict"], "receipt": receipt} for own in inputs]
    weight = safetensors.numpy.load(models[0].files["model.safetensors"])["weight"][0, 1]
    close(
        explained(tmp_path, "emulated", inputs, 30), [0, weight * (5 - np.nanmean(x[:, 1]))], 1e-3
    )


@pytest.fixture
def stored(tmp_path):
    for party in (0, 1):
        shutil.copytree(STORED / f"commitments{party}", tmp_path / f"out{party}/commitments")
    return [
        {"model": STORED / f"model{party}.shares", "predict": STORED / f"table{party}.csv"}
        for party in (0, 1)
    ]


@pytest.mark.parametrize("run", [watch_job, run_committed])
def test_a_stored_model_with_each_owners_means_predicts_as_it_did(tmp_path, stored, run):
    job = PREDICT | {"data": {"owners": [0, 1], "split": "rows"}, "reveal": {"predictions": [0]}}
    files = run(tmp_path, "additive2", stored, **job).results[0].files
    then = (STORED / "predictions.csv").read_bytes()
    close(column(files["predictions.csv"], "p_1"), column(then, "p_1"), 1e-3)


def test_a_stored_model_with_each_owners_means_is_audited_as_it_was(tmp_path, stored):
    inputs = [own | {"train": own["predict"], "receipt": STORED / "receipt.json"} for own in stored]
    then = column((STORED / "audit.csv").read_bytes(), "contribution")
    close(explained(tmp_path, "additive2", inputs, 16), then, 1e-3)
