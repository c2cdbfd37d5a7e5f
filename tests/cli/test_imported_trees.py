"""Models from XGBoost, LightGBM and scikit-learn, through the command with default settings."""

import csv
import json

import numpy as np
import pytest
import yaml
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.ensembles import CLASSES, classes, exported, saved, table
from support.jobs import columns_of, write
from support.processes import finish
from xgboost import XGBClassifier

JOB = {
    "protocol": "replicated",
    "task": "predict",
    "data": {"owners": [0]},
    "model": {"kind": "imported", "owner": 1},
    "reveal": {"predictions": [0]},
}


def set_up(study, model, x, **job):
    (study.folder / "job.yaml").write_text(yaml.safe_dump(JOB | job))
    rows = write(study.folder / "rows", columns_of(x, range(x.shape[1])))
    inputs = [{"predict": rows.name}, {"model": saved(model, study.folder).name}, None]
    for party, own in enumerate(inputs):
        study.edit(f"party{party}.yaml", inputs=own)


def boosted(x, y):
    model = XGBClassifier(n_estimators=10, n_jobs=1).fit(x, classes(y, 2))
    return model, model


def light(x, y):
    model = LGBMClassifier(n_estimators=10, verbose=-1, n_jobs=1).fit(x, CLASSES[classes(y, 3)])
    return model, exported(model, x)


def pipeline(x, y):
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, CLASSES[classes(y, 3)])
    return model, exported(model, x)


@pytest.mark.parametrize(
    "make", [boosted, *(pytest.param(x, marks=pytest.mark.slow) for x in (light, pipeline))]
)
def test_a_model_predicts_as_it_does_at_home_and_as_planned(study, make):
    x, y = table(200, gaps=0.1 * (make is not pipeline))
    model, source = make(x, y)
    set_up(study, source, x)
    ended = study.local()
    assert (ended.status, ended.err) == (0, "")
    header, *rows = csv.reader((study.output(0) / "predictions.csv").read_text().splitlines())
    assert header == ["prediction", *(f"p_{name}" for name in model.classes_)]
    assert [row[0] for row in rows] == list(map(str, model.predict(x)))
    np.testing.assert_allclose(np.float64(np.array(rows)[:, 1:]), model.predict_proba(x), atol=3e-5)
    plan = json.loads(finish(study.start("plan", "--json")).out)
    sent = sum(study.report(party)["bytes_sent"] for party in range(3))
    assert plan["bytes_sent"] == pytest.approx(sent, rel=0.01)
    told = {boosted: "10 trees of up to 32 leaves", light: "30 trees of up to 16 leaves"}
    assert (told.get(make, "trees") in " ".join(plan["learnt"]["public"])) == (make in told)


def test_commitments_are_refused(study):
    x, y = table(50, sizes=np.ones(3))
    set_up(study, boosted(x, y)[1], x, commit=True)
    ended = study.local()
    assert ended.status != 0
    assert "cannot be true for imported trees" in ended.err
