"""A model kind is one module and one line in a table. This file is the module of two toy kinds."""

import numpy as np
import pytest
from support.jobs import columns_of, predictions, run_job, run_training, standardized
from support.resuming import Small

from mpcnet.config.job_file import load_job
from mpcnet.config.model_kinds import MODEL_KINDS, KindSpec
from mpcnet.config.party_file import load_party
from mpcnet.config.yaml_file import Fault
from mpcnet.errors import ConfigError, InputError
from mpcnet.ml import nn
from mpcnet.models.description import Description
from mpcnet.models.fitting import Fitted
from mpcnet.models.kind import ModelKind
from mpcnet.net import Link
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.tasks.loading import load_task

X = np.random.default_rng(0).normal(size=(30, 3)).round(3) * [1, 5, 20]
Y = (X @ [1, -0.2, 0.1] + 7).round(3)
TABLES = [columns_of(X, [0], y=Y.tolist()), columns_of(X, [1, 2])]


class OneLayer(Description):
    def build(self):
        return nn.Linear(self.shape[0], self.outputs, bias=False)


class Minimal(ModelKind):
    """It has only what is required, and so is trained on minibatches."""

    description = OneLayer

    def describe(self, job, data):
        return OneLayer(
            kind=job.model.kind, form=data.form, shape=data.features.shape, classes=data.classes
        )


class Correlations(Minimal):
    """Each feature's weight is its correlation with the label."""

    def validate(self, job):
        for key in job.train.minibatch_keys:
            raise Fault(("train", key), "has no use with correlations; remove it")

    def fit(self, party, job, model, data, context):
        x, y = data.features[data.training], data.labels[data.training]
        model.module.load_state_dict({"weight": y.T @ x / len(x)})
        return Fitted({"steps": 1})


@pytest.fixture(autouse=True)
def toy_kinds(monkeypatch):
    monkeypatch.setitem(MODEL_KINDS, "minimal", KindSpec(f"{__name__}:Minimal"))
    monkeypatch.setitem(MODEL_KINDS, "toy", KindSpec(f"{__name__}:Correlations", "measurements"))


def train(folder, **sections):
    inputs = [{"train": table} for table in TABLES]
    sections = {"model": {"kind": "toy"}, "reveal": {"metrics": [0]}, **sections}
    return run_training(folder, "replicated", inputs, {"split": "columns"}, **sections)


def predict(folder, trained):
    inputs = [{"model": outcome.files["model.shares"]} for outcome in trained]
    for own, table in zip(inputs, TABLES, strict=False):
        own["predict"] = table
    job = {"task": "predict", "model": {"kind": "trained"}, "reveal": {"predictions": [0]}}
    return run_job(folder, "replicated", inputs, data={"owners": [0, 1], "split": "columns"}, **job)


def test_a_kind_with_its_own_fit_is_trained_evaluated_saved_and_run(tmp_path):
    correlations = [np.corrcoef(column, Y)[0, 1] for column in X.T]
    expected = standardized(X, slice(None)) @ correlations * Y.std() + Y.mean()
    trained = train(tmp_path)
    rmse = np.sqrt(np.mean((expected - Y) ** 2))
    assert trained[0].report["metrics"]["rmse"] == pytest.approx(rmse, abs=0.01)
    found = predictions(predict(tmp_path, trained)[0])["prediction"]
    np.testing.assert_allclose(np.array(found, float), expected, atol=0.01)


def test_a_minimal_kind_gets_minibatches_checkpoints_and_an_exact_plan(tmp_path):
    study = Small(tmp_path)
    study.edit("job.yaml", model={"kind": "minimal"}, reveal={"metrics": [0]})
    study.train(learning_rate=1.0)
    planned, report = plan_study(tmp_path, Link(), Sizes()), study.finish()
    assert (planned["rounds"], planned["steps"]) == (report["rounds"], 15)
    assert report["metrics"]["auc"] > 0.9
    study.crash(5)
    assert study.finish()["resumed_from"] == 4


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {"epochs": 2}}, "train.epochs.*no use with correlations"),
        ({"train": {"loss": "cross_entropy"}}, "is for classes, and `kind: toy` is not"),
        ({"reveal": {"model": [0]}}, "reveal.model.*kind toy cannot be revealed"),
    ],
)
def test_what_a_kind_cannot_do_is_refused(tmp_path, sections, message):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path, **sections)


def test_a_kind_that_cannot_be_revealed_is_refused_before_a_peer_is_met(tmp_path):
    Small(tmp_path).edit("job.yaml", model={"kind": "minimal"}, reveal={"model": [0]})
    job = load_job(tmp_path / "job.yaml")
    for party in range(3):
        with pytest.raises(ConfigError, match=r"reveal\.model.*kind minimal cannot be revealed"):
            load_task(job, load_party(tmp_path / f"party{party}.yaml", party))


def test_a_saved_model_of_an_unknown_kind_is_refused(tmp_path, monkeypatch):
    trained = train(tmp_path)
    monkeypatch.delitem(MODEL_KINDS, "toy")
    with pytest.raises(InputError, match="holds no model that this mpcnet can run"):
        predict(tmp_path, trained)
