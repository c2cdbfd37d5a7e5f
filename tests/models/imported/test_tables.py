"""Jobs on imported trees and pipelines."""

import numpy as np
import onnx
import pytest
from lightgbm import LGBMClassifier
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.ensembles import CLASSES, classes, exported, saved, table
from support.imported import numbers, predicted, watch_predicting
from support.jobs import predictions, watch_job
from support.runs import error
from support.workers import workers
from xgboost import XGBClassifier, XGBRegressor

from mpcnet import ml
from mpcnet.errors import ConfigError, InputError

X, Y = table(60, gaps=0.1)
WHOLE = table(60)[0]
NAMES = ["rate", "age", "Income", "days", "dose"]
SMALL = {"n_estimators": 3, "max_depth": 3, "n_jobs": 1}


def columns(x, names=NAMES):
    return {
        name: ["" if np.isnan(value) else str(value) for value in x[:, NAMES.index(name)]]
        for name in names
    }


def named(folder):
    model = XGBRegressor(**SMALL).fit(X, Y)
    expected = model.predict(X)
    model.get_booster().feature_names = NAMES
    return saved(model, folder), expected


def by_two_owners(folder, model, first, second, **data):
    """Party 1 has the model and gets the predictions."""
    inputs = [{"predict": first}, {"model": model}, {"predict": second}]
    job = {"data": {"owners": [0, 2], **data}, "model": {"kind": "imported", "owner": 1}}
    run = watch_job(
        folder, "replicated", inputs, task="predict", reveal={"predictions": [1]}, **job
    )
    return numbers(predictions(run.results[1]), "prediction")[:, 0]


def test_predictions_are_named_by_the_classes(tmp_path):
    model = LGBMClassifier(**SMALL, min_child_samples=3, verbose=-1).fit(X, CLASSES[classes(Y, 3)])
    found = predicted(tmp_path, saved(exported(model, X), tmp_path), columns(X), setup="additive2")
    assert list(found) == ["prediction", "p_ash", "p_elm", "p_oak"]
    assert found["prediction"] == model.predict(X).tolist()
    assert error(numbers(found, "p_"), model.predict_proba(X)) < 2e-5


@pytest.mark.parametrize("count", [2, 3])
def test_trees_that_were_trained_in_secret_and_revealed_come_back(tmp_path, count):
    job = {"data": {"owners": [0], "label": "y"}, "reveal": {"model": [0]}}
    job["model"] = {
        "kind": "boosted_trees",
        "n_estimators": 2,
        "max_depth": 3,
        "min_child_weight": 1,
    }
    inputs = [{"train": columns(X) | {"y": CLASSES[classes(Y, count)]}}]
    trained = watch_job(tmp_path, "emulated", inputs, task="train", **job).results[0]
    (path := tmp_path / "model.json").write_bytes(trained.files["model.json"])
    found, model = predicted(tmp_path, path, columns(X)), XGBClassifier()
    model.load_model(path)
    assert list(found)[1:] == [f"p_{name}" for name in CLASSES[:count]]
    assert np.ptp(model.predict_proba(X)) > 0.1
    assert error(numbers(found, "p_"), model.predict_proba(X)) < 2e-5


def test_workers_share_the_batches(tmp_path):
    path, expected = named(tmp_path)
    with workers(2):
        found = predicted(tmp_path, path, columns(X), setup="replicated", predict={"batch_size": 7})
    assert error(np.float64(found["prediction"]), expected) < 1e-5


def test_columns_are_matched_by_name_and_an_array_by_position(tmp_path):
    path, expected = named(tmp_path)
    np.save(tmp_path / "x.npy", X)
    for examples in (columns(X, sorted(NAMES)), tmp_path / "x.npy"):
        assert error(np.float64(predicted(tmp_path, path, examples)["prediction"]), expected) < 1e-5


def test_owners_may_split_the_columns_or_the_rows_in_any_order(tmp_path):
    path, expected = named(tmp_path)
    sides = columns(X, ["dose", "age"]), columns(X, ["days", "rate", "Income"])
    found = by_two_owners(tmp_path, path, *sides, split="columns", match="position")
    assert error(found, expected) < 1e-5
    blocks = columns(X[:20], sorted(NAMES)), columns(X[20:], NAMES[::-1])
    assert error(by_two_owners(tmp_path, path, *blocks, split="rows"), expected) < 1e-5


def test_the_inputs_of_a_pipeline_that_was_exported_from_a_frame_name_its_columns(tmp_path):
    fitted = make_pipeline(StandardScaler(), LogisticRegression()).fit(WHOLE, classes(Y, 2))
    model = exported(fitted, X)
    model.graph.node.insert(0, onnx.helper.make_node("Concat", NAMES, ["X"], axis=1))
    del model.graph.input[:]
    model.graph.input.extend(onnx.helper.make_tensor_value_info(x, 1, [None, 1]) for x in NAMES)
    found = predicted(tmp_path, saved(model, tmp_path), columns(WHOLE, sorted(NAMES)))
    assert error(numbers(found, "p_"), fitted.predict_proba(WHOLE)) < 2e-5


@pytest.mark.parametrize(
    ("examples", "fault"),
    [
        (columns(X, NAMES[1:]), "has no column 'rate', which the model needs"),
        (columns(X) | {"more": [1] * 60}, "a column 'more' that the model does not take"),
    ],
)
def test_other_columns_are_refused(tmp_path, examples, fault):
    with pytest.raises(InputError, match=fault):
        predicted(tmp_path, named(tmp_path)[0], examples)


@pytest.mark.parametrize(
    ("second", "fault"), [(NAMES[3:], "no owner has"), (NAMES[1:], "several owners have")]
)
def test_each_column_comes_from_one_owner(tmp_path, second, fault):
    sides = columns(X, NAMES[:2]), columns(X, second)
    with pytest.raises(ConfigError, match=f"{fault} the column"):
        by_two_owners(tmp_path, named(tmp_path)[0], *sides, split="columns", match="position")


def test_a_model_with_no_names_needs_its_number_of_columns(tmp_path):
    path = saved(XGBRegressor(**SMALL).fit(X, Y), tmp_path)
    with pytest.raises(ConfigError, match="have 4 columns, and the model takes 5"):
        predicted(tmp_path, path, columns(X, NAMES[1:]))


def test_only_a_pipeline_with_an_imputer_takes_missing_values(tmp_path):
    fitted = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression()).fit(X, Y > 0)
    found = predicted(tmp_path, saved(exported(fitted, X), tmp_path), columns(X))
    assert error(numbers(found, "p_"), fitted.predict_proba(X)) < 2e-5
    path = saved(exported(fitted[1:], X), tmp_path)
    with pytest.raises(InputError, match=r"row \d+, column '\w+': the value is missing"):
        predicted(tmp_path, path, columns(X))
    found = predicted(tmp_path, path, columns(X), {"missing": 0})
    assert error(numbers(found, "p_"), fitted[1:].predict_proba(np.nan_to_num(X))) < 2e-5


def test_a_random_forest_refuses_the_missing_values_whose_directions_its_export_lost(tmp_path):
    model = RandomForestClassifier(**SMALL, random_state=0).fit(X, Y > 0)
    path = saved(exported(model, X), tmp_path)
    found = predicted(tmp_path, path, columns(WHOLE))
    assert error(numbers(found, "p_"), model.predict_proba(WHOLE)) < 2e-5
    with pytest.raises(InputError, match="the value is missing, and the model has no rule"):
        predicted(tmp_path, path, columns(X))


def test_an_emulated_run_tells_the_owner_the_error(tmp_path):
    run = watch_predicting(tmp_path, "emulated", named(tmp_path)[0], columns(X))
    (layer,) = run.results[1].report["deviation"]["layers"]
    assert layer["largest"] > 0.1
    assert layer["absolute_error"] < 2e-6


@pytest.mark.parametrize("export", [False, True])
def test_two_forests_of_one_size_give_messages_of_the_same_sizes(tmp_path, export):
    first = XGBClassifier(**SMALL).fit(X, classes(Y, 3))
    second = XGBClassifier(**SMALL, min_child_weight=3).fit(X[:, ::-1] * 1e9, classes(Y * Y, 3))
    shapes = [[tree.count("leaf") for tree in x.get_booster().get_dump()] for x in (first, second)]
    assert shapes[0] != shapes[1]
    sizes = []
    for model in (first, second):
        path = saved(exported(model, X) if export else model, tmp_path)
        run = watch_predicting(tmp_path, "replicated", path, columns(X))
        sizes.append([[(who, len(x)) for who, x in log] for log in (*run.received, *run.heard)])
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    "model", [LGBMClassifier(verbose=-1, n_jobs=1), RandomForestClassifier(random_state=0)]
)
def test_a_model_with_default_settings_predicts_as_it_does_at_home(tmp_path, model):
    x, y = load_breast_cancer(return_X_y=True)
    held = np.arange(len(x)) % 5 == 0
    path = saved(exported(model.fit(x[~held], y[~held]), np.float32(x)), tmp_path)
    np.save(tmp_path / "x.npy", x[held])
    run = watch_predicting(tmp_path, "replicated", path, tmp_path / "x.npy")
    assert error(numbers(predictions(run.results[0]), "p_"), model.predict_proba(x[held])) < 2e-5
    assert run.results[0].report["imported"]["forests"] == [{"trees": 100, "leaves": 32}]


def test_forests_of_one_number_of_leaves_look_alike_at_any_depth(tmp_path):
    sizes, told, depths = [], [], []
    for y, leaves in ((Y, 9), (3.0 ** np.argsort(np.argsort(WHOLE[:, 0])) / 3**59, 16)):
        model = RandomForestRegressor(3, max_leaf_nodes=leaves, random_state=0).fit(WHOLE, y)
        path = saved(exported(model, X), tmp_path)
        run = watch_predicting(tmp_path, "replicated", path, columns(WHOLE))
        sizes.append([[(who, len(x)) for who, x in log] for log in (*run.received, *run.heard)])
        told.append(ml.disclosure(path))
        depths.append(max(tree.get_depth() for tree in model))
    assert depths[0] != depths[1]
    assert sizes[0] == sizes[1]
    assert told[0] == told[1]
    assert "leaves: 16" in told[0]
    assert "depth" not in told[0]


def test_training_is_refused(tmp_path):
    path = named(tmp_path)[0]
    job = {"data": {"owners": [0], "label": "y"}, "model": {"kind": "imported", "owner": 1}}
    inputs = [{"train": columns(WHOLE / 10) | {"y": classes(Y, 2)}}, {"model": path}]
    with pytest.raises(ConfigError, match="cannot be trained further"):
        watch_job(tmp_path, "emulated", inputs, task="train", reveal={"model": [0]}, **job)
