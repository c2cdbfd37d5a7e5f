"""Tables as keys, with a toy kind that compares each feature with that of the first row."""

import struct

import numpy as np
import pytest
from support.committed import run_committed, write_study
from support.imported import onnx_file, predicted
from support.jobs import predictions, run_job, run_training
from support.shapley import exact_values, mixed_worth
from support.workers import workers

from mpcnet.commitments.backends import data_source
from mpcnet.commitments.owner import Owner
from mpcnet.config.job_file import load_job
from mpcnet.config.model_kinds import MODEL_KINDS, KindSpec
from mpcnet.config.party_file import load_party
from mpcnet.errors import ConfigError, InputError, IntegrityError
from mpcnet.ml import nn
from mpcnet.models.description import Description
from mpcnet.models.fitting import Fitted
from mpcnet.models.imported import predicting
from mpcnet.models.kind import ModelKind
from mpcnet.net import Link
from mpcnet.observer import Observer
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.tasks import train

MISSING, NAN = 2**31 - 1, float("nan")
A = [1.5, NAN, -2e14, 3e-9, 0, 7, NAN, -1]
B = [4, 5, 1e9, -3, 2, NAN, 4, 8]
COLOURS = ["red", "blue", "", "red", "", "", "", ""]
Y = [0, 1, 1, 0, 1, 0, 0, 1]
FEATURES = np.array([A, *([x == c for x in COLOURS] for c in ("blue", "red")), B, [NAN] * 8]).T
INDICATORS = [False, True, True, False, False]
TABLE = {"a": A, "colour": COLOURS, "b": B, "none": [""] * 8}
MODEL = {"kind": "below"}


def key(value):
    size = struct.unpack("<i", struct.pack("<f", abs(value)))[0]
    return MISSING if np.isnan(value) else -size if value < 0 else size


def keys(values):
    return [list(map(key, row)) for row in values]


def chances(rows):
    counts = (np.array(keys(rows)) < keys(FEATURES)[0]).sum(1)
    return 1 / (1 + np.exp(0.75 - counts / 2))


class Counter(nn.Module):
    def __init__(self, width):
        self.register_buffer("first", np.zeros(width, np.int64))

    def forward(self, x):
        assert x.dtype == np.int64
        return (x < self.first).sum(1)[:, None] / 2 - 0.75


class Counting(Description):
    def build(self):
        return Counter(self.shape[0])


class Below(ModelKind):
    description = Counting

    def describe(self, job, data):
        return Counting(
            kind="below", form=data.form, shape=data.features.shape, classes=data.classes
        )

    def fit(self, party, job, model, data, context):
        x = data.features[:]
        assert (x.fixed.scale, x.fixed.bound, data.scaling) == (0, MISSING, None)
        model.module.load_state_dict({"first": x[0]})
        report = {"keys": x.reveal().tolist(), "indicators": data.indicators.tolist()}
        return Fitted(report | {"labels": data.labels[:].reveal().ravel().tolist()})


@pytest.fixture(autouse=True)
def toy_kind(monkeypatch):
    monkeypatch.setitem(MODEL_KINDS, "below", KindSpec(f"{__name__}:Below", features="keys"))


def tables(split, name="train", y=Y):
    """By rows, the second owner has no value in the column of categories."""
    table = TABLE | ({"y": y} if name == "train" else {})
    if split == "rows":
        halves = slice(4), slice(4, None)
        return [{name: {k: x[rows] for k, x in table.items()}} for rows in halves]
    first = ("a", "colour")
    return [
        {name: {k: x for k, x in table.items() if (k in first) == one}} for one in (True, False)
    ]


def data_of(split, **more):
    match = {"match": "position"} if split == "columns" else {}
    return {"owners": [0, 1], "split": split, **match, **more}


def run(folder, commit, inputs, setup="replicated", **job):
    if commit:
        return run_committed(folder, setup, inputs, **job).results
    return run_job(folder, setup, inputs, **job)


def trained(folder, split, commit, y=Y, data=(), **job):
    job |= {"task": "train", "data": data_of(split, label="y", **dict(data)), "model": MODEL}
    return run(folder, commit, tables(split, y=y), **job)


def predicted_by(folder, results, split, commit, inputs=None, **data):
    inputs = [*(inputs or tables(split, "predict")), {}]
    inputs = [x | {"model": y.files["model.shares"]} for x, y in zip(inputs, results, strict=True)]
    job = {"data": data_of(split, **data), "model": {"kind": "trained"}}
    return inputs, run(folder, commit, inputs, task="predict", reveal={"predictions": [2]}, **job)


def chances_in(results):
    return np.array(list(predictions(results[2]).values())[-1], float)


both = pytest.mark.parametrize("commit", [False, True])
splits = pytest.mark.parametrize("split", ["columns", "rows"])


@both
@splits
def test_training_and_predicting_keep_missing_numbers(tmp_path, split, commit):
    results = trained(tmp_path, split, commit)
    for result in results:
        assert result.report["keys"] == keys(FEATURES)
        assert (result.report["indicators"], result.report["labels"]) == (INDICATORS, Y)
    _, found = predicted_by(tmp_path, results, split, commit)
    assert chances_in(found) == pytest.approx(chances(FEATURES), abs=1e-4)
    with pytest.raises(InputError, match=r"column '[ab]': the cell is empty or marks"):
        predicted_by(tmp_path, results, split, commit, missing="refuse")
    with pytest.raises(ConfigError, match="trained with missing values as they are"):
        predicted_by(tmp_path, results, split, commit, missing=0)


@both
def test_a_column_that_was_empty_in_training_stays_missing(tmp_path, commit):
    results, inputs = trained(tmp_path, "columns", commit), tables("columns", "predict")
    inputs[1]["predict"]["none"] = ["word", *range(7)]
    _, found = predicted_by(tmp_path, results, "columns", commit, inputs)
    assert chances_in(found) == pytest.approx(chances(FEATURES), abs=1e-4)


@both
def test_a_stated_fill_and_measurements(tmp_path, commit):
    y = np.arange(8) * 1e3
    job = {"data": {"missing": -7}, "train": {"loss": "mse"}}
    report = trained(tmp_path, "columns", commit, y.tolist(), **job)[2].report
    assert report["keys"] == keys(np.nan_to_num(FEATURES, nan=-7))
    assert report["labels"] == pytest.approx((y - y.mean()) / y.std(), abs=1e-4)


def test_other_stated_rules(tmp_path):
    with pytest.raises(InputError, match=r"column '[ab]': the cell is empty or marks"):
        trained(tmp_path, "rows", False, data={"missing": "refuse"})
    with pytest.raises(ConfigError, match=r"data\.missing: cannot be mean with `kind: below`"):
        trained(tmp_path, "rows", False, data={"missing": "mean"})


def test_the_terms_tell_the_default_from_refuse_only_for_keys(tmp_path):
    def terms(kind, **missing):
        data = data_of("rows", label="y", **missing)
        write_study(tmp_path, "replicated", [], task="train", data=data, model={"kind": kind})
        return load_job(tmp_path / "job.yaml").terms()

    assert terms("below") != terms("below", missing="refuse")
    assert terms("logistic") == terms("logistic", missing="refuse")


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_arrays_are_flattened(tmp_path, dtype):
    x = np.random.default_rng(0).uniform(0, 255, (8, 2, 3)).astype(dtype)
    inputs, job = [{"train": (x, np.array(Y))}], {"model": MODEL, "reveal": {}}
    result, _ = run_training(tmp_path, "emulated", inputs, {"label": None}, **job)
    assert result.report["keys"] == keys(x.reshape(8, 6).astype(float))


def test_workers_predict(tmp_path):
    results = trained(tmp_path, "rows", False)
    with workers(2):
        _, found = predicted_by(tmp_path, results, "rows", False)
    assert chances_in(found) == pytest.approx(chances(FEATURES), abs=1e-4)


@both
@splits
def test_a_plan_has_the_reveals_of_the_run(tmp_path, split, commit):
    job = {"task": "train", "data": data_of(split, label="y"), "model": MODEL, "commit": commit}
    results = run_committed(tmp_path, "replicated", tables(split), **job).results
    plan = plan_study(tmp_path, Link(), Sizes())
    assert plan["revealed"] == results[0].revealed
    told = any("stand for categories" in fact for fact in plan["learnt"]["public"])
    assert told == (split == "columns")
    models = [{"model": x.files["model.shares"]} for x in results]
    inputs = [x | y for x, y in zip([*tables(split, "predict"), {}], models, strict=True)]
    job |= {"task": "predict", "data": data_of(split), "model": {"kind": "trained"}}
    found = run_committed(tmp_path, "replicated", inputs, reveal={"predictions": [2]}, **job)
    assert plan_study(tmp_path, Link(), Sizes())["revealed"] == found.results[0].revealed


def test_a_commitment_for_another_form_is_named(tmp_path):
    job = {"task": "train", "data": data_of("columns", label="y", missing=0)}
    write_study(tmp_path, "replicated", tables("columns"), **job)
    first, file = load_job(tmp_path / "job.yaml"), load_party(tmp_path / "party0.yaml", 0)
    opening, _ = Owner(first, file).commit("train", train.makers(first, file)["train"], Observer())
    pins = {0: {"train": opening.record.digest}}
    with pytest.raises(IntegrityError, match="for a kind of model that takes a table in another"):
        run_committed(
            tmp_path, "replicated", tables("columns"), model=MODEL, commitments=pins, **job
        )


def test_audits(tmp_path):
    results = trained(tmp_path, "columns", True)
    inputs, found = predicted_by(tmp_path, results, "columns", True)
    receipt = {"receipt": found[0].files["receipt.json"]}
    inputs = [x | receipt for x in inputs]
    with_training = [x | y for x, y in zip(inputs, [*tables("columns"), {}], strict=True)]

    def audit(inputs, **keys):
        job = {"data": data_of("columns"), "model": {"kind": "trained"}, "reveal": {"audit": [2]}}
        return run(tmp_path, True, inputs, task="audit", audit={"rows": [4], **keys}, **job)

    lines = audit(with_training, kind="kernel_shap")[2].files["audit.csv"].decode().split()
    sign = 1 if chances(FEATURES)[3] > 0.5 else -1
    worth = mixed_worth(lambda x: sign * chances(x), FEATURES[3], FEATURES, [0, 1, 1, 2, 3])
    values = [float(line.rpartition(",")[2]) for line in lines[1:]]
    assert values == pytest.approx(exact_values(worth, 4), abs=1e-3)
    with pytest.raises(ConfigError, match="kind below has no mean row"):
        audit(with_training, kind="kernel_shap", background="mean")
    with pytest.raises(ConfigError, match="knn_shapley measures distances between rows"):
        audit(with_training, kind="knn_shapley")


def test_an_imported_model_may_turn_out_to_take_keys(tmp_path, monkeypatch):
    class Seen(Exception):
        pass

    def start(party, job, brought, own, context):
        source = data_source(party, job, own, context.observer, features="keys")
        raise Seen(source.for_model((2,), None)[:].reveal().tolist())

    onnx_file(path := tmp_path / "model.onnx", "y = Relu(x)", "(float[N,2] x) => (float[N,2] y)")
    with pytest.raises(InputError, match="row 3, column 'a': the cell is empty or marks"):
        predicted(tmp_path, path, {"a": A, "b": B})
    monkeypatch.setattr(predicting, "start", start)
    for a, b in ((A, B), ([1, "", 2], [3, "", 4])):
        with pytest.raises(Seen) as seen:
            predicted(tmp_path, path, {"a": a, "b": b})
        assert seen.value.args[0] == keys(
            [[NAN if x == "" else x for x in row] for row in zip(a, b, strict=True)]
        )
