"""Poisson and Cox jobs, against scikit-learn and lifelines."""

import numpy as np
import pytest
import safetensors.numpy
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from sklearn import linear_model, metrics
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.committed import run_committed
from support.jobs import predictions, run_job, run_training
from support.receipts import command
from support.regressions import cohort, deviations, expected, fitted, keys_of, owners, table
from support.runs import evaluate
from support.workers import workers

from mpcnet.errors import ConfigError, ConvergenceError, InputError
from mpcnet.ml.glm import problem, scores
from mpcnet.ml.glm.cox import CoxTerms
from mpcnet.ml.training import shuffled
from mpcnet.online import Tensor

RESULTS = {"model": [0], "metrics": [0]}


def numbers(kind, rows=200):
    frame = cohort(kind, rows).drop(columns="arm")
    return frame.assign(dose=1000 * frame.dose)


def revealed(outcome, frame):
    model = safetensors.numpy.load(outcome.files["model.safetensors"])
    return np.exp(frame[["age", "dose"]].to_numpy() @ model["weight"][0] + model.get("bias", 0))


def predicted(folder, setup, outcomes, frame, split):
    inputs = [{"model": x.files["model.shares"]} for x in outcomes]
    for own, given in zip(inputs, owners(frame, split), strict=False):
        own["predict"] = given["train"]
    data = {"owners": [0, 1], **keys_of(frame[[]], split)}
    job = {"data": data, "model": {"kind": "trained"}, "reveal": {"predictions": [0, 1]}}
    outcomes = run_job(folder, setup, inputs, task="predict", **job)[: 1 + (split == "rows")]
    return np.concatenate([predictions(x)["prediction"] for x in outcomes]).astype(float)


@pytest.mark.parametrize(("split", "size"), [("columns", 1), ("rows", 1e6), ("rows", 1e-4)])
def test_expected_counts_and_their_metrics(tmp_path, split, size):
    frame = numbers("poisson")
    frame = frame.assign(y=frame.y * size)
    plain = expected("poisson", frame).estimate
    means = np.exp(frame[["age", "dose"]] @ plain[:2] + plain["intercept"])
    outcomes = fitted(tmp_path, "poisson", frame, split=split, reveal=RESULTS)
    np.testing.assert_allclose(revealed(outcomes[0], frame), means, rtol=1e-4)
    found = predicted(tmp_path, "emulated", outcomes, frame, split)
    np.testing.assert_allclose(found, means, rtol=1e-4)
    wanted = {
        "loss": metrics.mean_poisson_deviance(frame.y, means),
        "rmse": metrics.root_mean_squared_error(frame.y, means),
    }
    assert outcomes[0].report["metrics"] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("split", ["columns", "rows"])
def test_relative_hazards_and_the_concordance_on_a_test_table(tmp_path, split):
    frame = numbers("cox", 300)
    train, test = frame[:200], frame[200:]
    pairs = zip(owners(train, split), owners(test, split), strict=True)
    inputs = [{**own, "test": other["train"]} for own, other in pairs]
    job = {"model": {"kind": "cox"}, "reveal": RESULTS}
    outcomes = run_training(tmp_path, "emulated", inputs, keys_of(frame, split), **job)
    plain = CoxPHFitter().fit(train, "t", "y")
    hazards, at_zero = (plain.predict_partial_hazard(x) for x in (test, test * 0))
    np.testing.assert_allclose(revealed(outcomes[0], test), hazards / at_zero, rtol=1e-3)
    for given in (test, test[["age", "dose"]]):
        found = predicted(tmp_path, "emulated", outcomes, given, split)
        np.testing.assert_allclose(found, hazards, rtol=1e-3)
    wanted = concordance_index(test.t, -hazards, test.y)
    assert outcomes[0].report["metrics"] == pytest.approx({"concordance": wanted}, abs=1e-3)


def test_a_revealed_cox_model_has_no_bias_that_would_tell_the_means(tmp_path):
    first, _ = fitted(tmp_path, "cox", numbers("cox", 30), reveal={"model": [0]})
    assert list(safetensors.numpy.load(first.files["model.safetensors"])) == ["weight"]
    opened = {x["what"].split(" (")[0] for x in first.revealed}
    assert {x for x in opened if not x.startswith("whether")} == {"model weights"}


def test_a_far_outlier_with_the_largest_hazard_in_a_long_table():
    """The sums have the scales of 2¹⁸ rows, among which a feature may be 500 spreads out."""
    x, outputs = np.array([[1.0], [-2.0], [480.0], [0.5]]), np.array([[-3.0, -1.0, -0.125, -2.0]])
    terms = CoxTerms(intercept=False, halvings=18)

    def gradient(x, times, outputs):
        found = terms.derivatives(terms.prepare(4, x, times), outputs.fixed).gradient
        return Tensor(found.shifted(18).rescale(20))

    hazards = np.exp(outputs[0])
    wanted = (np.cumsum(hazards * x[:, 0]) / np.cumsum(hazards) - x[:, 0]).sum()
    found = evaluate("emulated", gradient, x, np.array([8, 6, 4, 2]), outputs)
    assert found.item() == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(("rows", "within"), [(2, 1e-6), (40, 1e-6), (41, 1e-6), (3000, 4e-3)])
def test_the_concordance_counts_ties_as_lifelines_does(rows, within):
    rng = np.random.default_rng(0)
    outputs, events = rng.integers(5, size=rows) * 1.0, np.arange(rows) % 3 != 1
    times = rng.integers(4, size=rows) + 4 - outputs.astype(int)
    found = evaluate(
        "emulated", lambda x, y: scores.concordance(x.fixed, y.fixed), outputs, 2 * times + ~events
    )
    assert found == pytest.approx(concordance_index(times, -outputs, events), abs=within)


@pytest.mark.parametrize("kind", ["poisson", pytest.param("cox", marks=pytest.mark.slow)])
def test_cross_validation_beside_inference(tmp_path, kind):
    frame, reveal = numbers(kind, 120), {"inference": [0], "metrics": [0]}
    first, _ = fitted(tmp_path, kind, frame, data={"folds": 2}, reveal=reveal)
    assert max(deviations(table(first.files["coefficients.csv"]), expected(kind, frame))) < 1e-3
    order, wanted = shuffled(120, 0, "folds", 0), []
    for at in (0, 1):
        test, plain = frame.iloc[order[at::2]], expected(kind, frame.iloc[order[1 - at :: 2]])
        logs = test.assign(intercept=1)[plain.index] @ plain.estimate
        wanted.append(
            concordance_index(test.t, -logs, test.y)
            if kind == "cox"
            else metrics.mean_poisson_deviance(test.y, np.exp(logs))
        )
    found = first.report["fold_metrics"]["concordance" if kind == "cox" else "loss"]
    assert found == pytest.approx(wanted, abs=1e-3)


def test_the_l2_penalty(tmp_path):
    model, frame = {"penalty": "l2", "C": 0.002}, numbers("poisson")
    frame = frame.assign(y=frame.y * 7)
    x = frame[["age", "dose"]]
    exact = make_pipeline(StandardScaler(), linear_model.PoissonRegressor(alpha=2.5, tol=1e-9))
    first, _ = fitted(tmp_path, "poisson", frame, model=model, reveal=RESULTS)
    np.testing.assert_allclose(revealed(first, x), exact.fit(x, frame.y).predict(x), rtol=1e-4)

    frame = numbers("cox")
    hazards = np.exp(x @ CoxPHFitter(penalizer=2.5 * 199 / 200).fit(frame, "t", "y").params_)
    first, _ = fitted(tmp_path, "cox", frame, model=model, reveal=RESULTS)
    np.testing.assert_allclose(revealed(first, x), hazards, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["poisson", "cox", "linear"])
def test_chunks_and_workers(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(problem, "_WORDS_AT_ONCE", 1 << 13)
    frame = cohort(kind, 150)
    with workers(2):
        first, *_ = fitted(
            tmp_path, kind, frame, "replicated", reveal={"inference": [0], **RESULTS}
        )
    assert max(deviations(table(first.files["coefficients.csv"]), expected(kind, frame))) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["poisson", "cox"])
def test_receipts_cover_the_model_and_the_predictions_and_lead_to_an_audit(tmp_path, kind):
    frame = numbers(kind, 40)
    tables, keys = owners(frame, "columns"), {"owners": [0, 1], **keys_of(frame[[]], "columns")}
    data = keys | keys_of(frame, "columns") | {"label": "y"}

    def verified(run, name, flag):
        (out := tmp_path / "out0").mkdir(exist_ok=True)
        for each in (name, "receipt.json"):
            (out / each).write_bytes(run.results[0].files[each])
        ended = command("verify", out / "receipt.json", flag, out / name)
        return (ended.status, ended.err)

    job = {"model": {"kind": kind}, "reveal": {"model": [0], "inference": [0]}}
    run = run_committed(tmp_path, "replicated", tables, task="train", data=data, **job)
    assert verified(run, "model.safetensors", "--model") == (0, "")
    inputs = [{"model": x.files["model.shares"]} for x in run.results]
    for own, given in zip(inputs, tables, strict=False):
        own["predict"] = given["train"]
    job = {"model": {"kind": "trained"}, "data": keys}
    run = run_committed(
        tmp_path, "replicated", inputs, task="predict", reveal={"predictions": [0]}, **job
    )
    assert verified(run, "predictions.csv", "--predictions") == (0, "")
    for own, result, given in zip(inputs, run.results, [*tables, {}], strict=True):
        own |= {"receipt": result.files["receipt.json"], **given}
    job |= {"audit": {"kind": "kernel_shap", "rows": 3, "background": 1}, "reveal": {"audit": [0]}}
    assert (
        "audit.csv"
        in run_committed(tmp_path, "replicated", inputs, task="audit", **job).results[0].files
    )


@pytest.mark.parametrize(
    ("kind", "changes", "job", "error", "message"),
    [
        ("poisson", {"y": -1}, {}, InputError, "row 2, column 'y': a count is negative"),
        ("poisson", {"y": 0}, {}, ConvergenceError, "all counts are 0"),
        ("poisson", {"t": 1}, {}, ConfigError, "data.time: needs `model: {kind: cox}`"),
        ("poisson", {}, {"train": {"epochs": 1}}, ConfigError, "train.epochs: has no use"),
        ("poisson", {}, {"train": {"optimizer": "sgd"}}, ConfigError, "train.optimizer: has no"),
        ("cox", {"y": 0}, {}, ConvergenceError, "no row has an event"),
        ("cox", {"y": 2}, {}, InputError, "is 1 for an event and 0 for a censored row"),
        ("cox", {"t": -1}, {}, InputError, "the time is negative"),
        ("cox", {"w": 1}, {}, ConfigError, "data.weight: has no use with `kind: cox`"),
        ("cox", {}, {"data": {"time": None}}, ConfigError, "data.time: "),
        ("cox", {}, {"data": {"time": "dose"}}, InputError, "must have data.time, and no other"),
        ("cox", {}, {"metrics": ["rmse"]}, ConfigError, "rmse does not apply to `kind: cox`"),
        ("linear", {}, {"metrics": ["concordance"]}, ConfigError, "concordance does not apply"),
    ],
)
def test_what_is_refused(tmp_path, kind, changes, job, error, message):
    with pytest.raises(error, match=message):
        fitted(tmp_path, kind, numbers(kind, 30).assign(**changes), reveal=RESULTS, **job)
