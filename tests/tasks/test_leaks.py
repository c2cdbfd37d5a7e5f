"""What results could tell besides what they say: spreads, single rows, and names."""

import numpy as np
import pytest
import safetensors.numpy
from support.committed import run_committed
from support.jobs import FEW, columns_of, predictions, run_job, run_training
from support.runs import evaluate, run_program

from mpcnet.data import own_rows, shares_file
from mpcnet.data.source import DataSource
from mpcnet.errors import ConfigError
from mpcnet.ml import scaling
from mpcnet.models import clear_model
from mpcnet.online.fixed import Fixed

DICE = np.random.default_rng(0)
X = (DICE.normal(size=(60, 3)) * [1, 37.7, 0.031] + [0, 200, 1]).round(5)
CLASSES = np.where(X[:, 0] > 0, "diabetes", "healthy").tolist()
REGIONS = np.resize(["north", "NA", "EU"], 60).tolist()
IDS = [f"p{at}" for at in range(60)]
SHORT = {"epochs": 1, "batch_size": 30}


def alignment_with(values, step):
    """1 for values that lie on a grid of this step, and about 1 / sqrt(count) for others."""
    return abs(np.exp(2j * np.pi * np.ravel(values) / step).mean())


def test_a_networks_weights_lie_on_no_grid_that_shows_a_spread(tmp_path):
    layers = [{"linear": 400}, "relu", {"linear": 1}]
    inputs = [
        {"train": columns_of(X, [0], y=CLASSES)},
        {"train": columns_of(X, [1, 2], k=[7] * 60)},
    ]
    job = {"model": {"kind": "network", "layers": layers}, "train": SHORT, "reveal": {"model": [0]}}
    first, *_ = run_training(tmp_path, "replicated", inputs, {"split": "columns"}, **job)
    weights = safetensors.numpy.load(first.files["model.safetensors"])["0.weight"]
    for column, spread in zip(weights.T, X.std(0), strict=False):
        assert alignment_with(column, 2**-20 / spread) < 0.25
    assert not weights[:, 3].any()


def test_predictions_lie_on_no_grid_that_shows_the_labels_spread(tmp_path):
    y = (X[:, 0] * 3 + DICE.normal(size=60)).round(3)
    inputs, job = [{"train": columns_of(X, [0], y=y.tolist())}], {"model": {"kind": "linear"}}
    trained = run_training(tmp_path, "replicated", inputs, {}, reveal={}, train=SHORT, **job)
    inputs = [{"model": x.files["model.shares"]} for x in trained]
    inputs[0]["predict"] = {"x0": DICE.normal(size=500).tolist()}
    job = {"model": {"kind": "trained"}, "data": {"owners": [0]}, "reveal": {"predictions": [0]}}
    first, *_ = run_job(tmp_path, "replicated", inputs, task="predict", **job)
    assert (
        alignment_with(np.array(predictions(first)["prediction"], float), 2**-20 * y.std()) < 0.25
    )


@pytest.mark.parametrize("bits", [6, 20, 36])
def test_a_scaled_value_is_right_and_lies_on_no_grid_of_its_factor(bits):
    """A long value's grid would be that of its mantissa."""
    integers = DICE.integers(1 << bits - 1, 1 << bits, 3000) * DICE.choice([-1, 1], 3000)
    integers[0], factor = 0, 1 - 2**-28 * 7_654_321

    def program(party):
        x = Fixed.input(party.engine, 0, (3000,), np.ldexp(integers, -20), 20, 1 << 50)
        unit = scaling.Unit(Fixed.public(x.engine, factor, 28), Fixed.public(x.engine, 20, 0))
        return clear_model.open_scaled(x, unit, [0], "values")

    found = run_program("replicated", program).results[0] / factor
    assert found[0] == 0
    assert (np.abs(found - integers) <= 1 + 2.0 ** (bits - 28)).all()
    assert max(alignment_with(found, step) for step in (1, 2.0 ** (bits - 29))) < 0.1


def test_an_estimators_dither_keeps_zeros_and_hides_the_grid():
    def product(x):
        factor = Fixed.public(x.engine, 0.7, 40)
        return type(x)(scaling.blurred_product(x.fixed, factor, 50))

    found = evaluate("replicated", product, np.arange(2000) * 2.0**-20)
    assert found[0] == 0
    assert alignment_with(found, 0.7 * 2**-20) < 0.1


def study(tmp_path, common, keys=(), **job):
    """The lab has only so many of the clinic's people."""
    theirs = [id if at < common else f"other {at}" for at, id in enumerate(IDS)]
    tables = columns_of(X, [0], y=CLASSES, id=IDS), columns_of(X, [1], id=theirs)
    data = {"owners": [0, 1], "split": "columns", "id": "id", "label": "y"}
    data |= dict.fromkeys(FEW) | dict(keys)
    job = {"data": data, "commit": False, "train": SHORT, "reveal": {"model": [0]}, **job}
    inputs = [{"train": table} for table in tables]
    return run_committed(tmp_path, "replicated", inputs, task="train", **job).results


@pytest.mark.parametrize("commit", [False, True])
@pytest.mark.parametrize("common", [3, 49])
def test_too_few_matched_rows_are_refused_before_anything_follows(
    tmp_path, monkeypatch, common, commit
):
    monkeypatch.setattr(own_rows, "categories", None)
    monkeypatch.setattr(DataSource, "classes", None)
    with pytest.raises(
        ConfigError, match=f"data.min_rows.* is 50, .* have in common {common} rows"
    ):
        study(tmp_path, common, commit=commit)


def test_the_limits_admit_their_own_values_and_can_be_lowered(tmp_path):
    metrics = {"reveal": {"metrics": [0]}}
    assert study(tmp_path, 50, {"holdout": 0.2}, **metrics)[0].report["rows"] == 50
    lowered = {"min_rows": 20, "min_group": 4, "holdout": 0.2}
    assert study(tmp_path, 20, lowered, **metrics)[0].report["rows"] == 20
    assert study(tmp_path, 50, {"holdout": 0.05})[0].report["rows"] == 50  # with no metric
    with pytest.raises(ConfigError, match=r"data.min_group.* those of 9 rows"):
        study(tmp_path, 50, {"holdout": 0.18}, **metrics)
    with pytest.raises(ConfigError, match=r"data.min_rows.* of which 6 train"):
        study(tmp_path, 60, {"holdout": 0.9})


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_the_limit_on_rows_holds_with_no_matching_too(tmp_path, split):
    first, second = (slice(20), slice(20, 40)) if split == "rows" else (slice(40), slice(40))
    tables = [columns_of(X, [0], rows, y=CLASSES[rows]) for rows in (first, second)]
    tables[1] = tables[1] if split == "rows" else columns_of(X, [1], second)
    with pytest.raises(ConfigError, match=r"data.min_rows.* bring 40 rows"):
        run_training(
            tmp_path, "replicated", [{"train": x} for x in tables], {"split": split, "min_rows": 50}
        )


def by_rows(tmp_path, reveal):
    halves = slice(30), slice(30, 60)
    tables = [columns_of(X, [0], rows, y=CLASSES[rows], region=REGIONS[rows]) for rows in halves]
    inputs = [{"train": table} for table in tables]
    return run_training(
        tmp_path, "replicated", inputs, {"split": "rows"}, reveal=reveal, train=SHORT
    )


def test_a_party_with_no_data_and_no_result_keeps_only_counts(tmp_path):
    first, _, helper = by_rows(tmp_path, {"metrics": [0]})
    assert (first.report["classes"], first.report["class_count"]) == (["diabetes", "healthy"], 2)
    assert (helper.report["classes"], helper.report["class_count"]) == (None, 2)
    for name in ("diabetes", "north"):
        assert name in str(shares_file.decode(first.files["model.shares"], "")[0])
        assert name not in str(shares_file.decode(helper.files["model.shares"], "")[0])


def test_a_party_with_a_result_gets_the_names(tmp_path):
    helper = by_rows(tmp_path, {"model": [2]})[2]
    assert helper.report["classes"] == ["diabetes", "healthy"]
    assert b'"north"' in helper.files["features.json"]


def test_a_party_gets_the_names_once_it_brings_rows_to_predict(tmp_path):
    inputs = [{"model": x.files["model.shares"]} for x in by_rows(tmp_path, {})]
    inputs[0]["predict"] = inputs[2]["predict"] = columns_of(X, [0], region=REGIONS)
    data, reveal = {"owners": [0, 2], "split": "rows"}, {"predictions": [0, 2]}
    job = {"task": "predict", "model": {"kind": "trained"}, "data": data, "reveal": reveal}
    first, _, helper = run_job(tmp_path, "replicated", inputs, **job)
    ours, theirs = predictions(first), predictions(helper)
    assert list(theirs) == ["prediction", "p_diabetes", "p_healthy"]
    np.testing.assert_allclose(
        *(np.array(x["p_healthy"], float) for x in (ours, theirs)), atol=1e-4
    )
