"""Tables with ids, categories and gaps, and short committed jobs on them."""

from types import SimpleNamespace

import numpy as np
from support.committed import run_committed
from support.jobs import predictions

from mpcnet.models import fitting
from mpcnet.models import predictions as predicting

CITIES = ["Oslo", "Bergen", "new york", "Lima"]
QUICK = {"epochs": 1, "batch_size": 16, "optimizer": "sgd", "learning_rate": 0.2}


def trained(folder, setup, tables, data, options=(), run=None, **job):
    inputs = [x if "train" in x else {"train": x} for x in tables]
    data = {"owners": list(range(len(tables))), "label": "y", **data}
    job = {"task": "train", "data": data, "train": QUICK, "reveal": {"metrics": [0]}, **job}
    job["precision"] = dict(options).get("precision", 20)
    if run is not None:
        return run(folder, setup, inputs, options, **job)
    return run_committed(folder, setup, inputs, options, **job).results


def predicted(folder, setup, models, tables, data, options=(), run=None):
    inputs = [{"model": x.files["model.shares"]} for x in models if hasattr(x, "files")]
    for own, table in zip(inputs, tables, strict=False):
        own["predict"] = table
    data = {"owners": list(range(len(tables))), **data}
    job = {"task": "predict", "model": {"kind": "trained"}, "reveal": {"predictions": [0]}}
    job["precision"] = dict(options).get("precision", 20)
    if run is not None:
        return predictions(run(folder, setup, inputs, options, data=data, **job)[0])
    return predictions(run_committed(folder, setup, inputs, options, data=data, **job).results[0])


def open_examples(monkeypatch):
    """What the model is given, opened for the test."""
    found, fit, make = SimpleNamespace(), fitting.fit, predicting.make

    def opened(joint):
        return joint[:].reveal(name="test")

    def fitted(party, job, model, data, observer):
        found.x, found.y, found.training = opened(data.features), opened(data.labels), data.training
        return fit(party, job, model, data, observer)

    def made(party, job, predictor, observer):
        found.new = opened(predictor.features)
        return make(party, job, predictor, observer)

    monkeypatch.setattr(fitting, "fit", fitted)
    monkeypatch.setattr(predicting, "make", made)
    return found


def with_gaps(column, gaps):
    return ["" if gap else cell for cell, gap in zip(column, gaps, strict=True)]


def people(rows=36):
    random = np.random.default_rng(2)
    age, pay = random.normal(40, 9, rows), random.normal(1.7e9, 4e3, rows)
    city = np.array(CITIES)[np.arange(rows) * 7 % 11 % 4]
    y = np.array(["cat", "Dog", "emu"])[np.arange(rows) % 3]
    return age, pay, city, y, np.array([f"P{i:02}" for i in range(rows)])


def shuffled_rows(table, rows):
    rows = np.random.default_rng(len(rows)).permutation(rows)
    return {name: np.asarray(cells)[rows].tolist() for name, cells in table.items()}
