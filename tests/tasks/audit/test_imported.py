"""Audits of imported models that were trained under commitments, against NumPy and transformers."""

import csv
import io

import numpy as np
import pytest
import torch
from scipy import special, stats
from support import hub
from support.committed import run_committed, run_study, write_study
from support.imported import draw, onnx_file, pixels, tokens
from support.jobs import columns_of, predictions
from support.shapley import exact_values, knn_values, mixed_worth

from mpcnet.errors import ConfigError, IntegrityError
from mpcnet.ml.training import shuffled
from mpcnet.net import Link
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.tasks.audit import chart

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(1, 2, (14, 3)), RANDOM.normal(size=(3, 2)) / 2
# At this rate the weights stay what the file has, so the file is the reference.
STILL = {"optimizer": "sgd", "learning_rate": 1e-6, "epochs": 1, "batch_size": 12}
SHAP = {"kind": "kernel_shap", "rows": 2, "background": 3}
KNN = {"kind": "knn_shapley", "rows": "all", "detail": "rows", "neighbours": 2}
SMOOTH = {"kind": "robustness", "rows": 2, "sigma": 2, "samples": 2000}


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    monkeypatch.setattr(chart, "draw", lambda panels: b"")


class Tuned:
    """Party 1's model, trained on `tables` and then run on `new`."""

    def __init__(
        self, folder, model, tables, new, data=(), setup="emulated", head="keep", **predicting
    ):
        self.folder, self.setup, self.tables = folder, setup, tables
        self.data = {"owners": list(range(len(tables))), **dict(data)}
        inputs = [{"train": x} for x in tables] + [{}] * (2 - len(tables))
        inputs[1] = inputs[1] | {"model": model}
        label = {"label": "y"} if isinstance(tables[0], dict) else {}
        job = {"model": {"kind": "imported", "owner": 1, "head": head}, "train": STILL}
        trained = run_committed(folder, setup, inputs, task="train", data=self.data | label, **job)
        self.inputs = [{"model": x.files["model.shares"]} for x in trained.results]
        for own, examples in zip(self.inputs, new, strict=False):
            own["predict"] = examples
        job = {"data": self.data, "model": {"kind": "trained"}, "reveal": {"predictions": [0]}}
        predicted = run_committed(folder, setup, self.inputs, task="predict", **job, **predicting)
        self.predicted = predictions(predicted.results[0])["prediction"]
        for own, result in zip(self.inputs, predicted.results, strict=True):
            own["receipt"] = result.files["receipt.json"]

    def audit(self, audit, tables=None):
        inputs = [dict(own) for own in self.inputs]
        for own, table in zip(inputs, tables or self.tables, strict=False):
            own |= {} if audit["kind"] == "robustness" else {"train": table}
        job = {"data": self.data, "model": {"kind": "trained"}, "reveal": {"audit": [0]}}
        write_study(self.folder, self.setup, inputs, task="audit", audit=audit, **job)
        self.result = run_study(self.folder, self.setup).results[0]
        rows = list(csv.DictReader(io.StringIO(self.result.files["audit.csv"].decode(), "")))
        return {name: [row[name] for row in rows] for name in rows[0]}


def on_columns(folder, weights, **options):
    onnx_file(
        folder / "m.onnx",
        "y = MatMul(x, w)",
        f"(float[N,3] x) => (float[N,{weights.shape[1]}] y)",
        w=weights,
    )
    old, new, labels = slice(12), slice(12, None), [0, 1] * 6
    tables = [columns_of(X, [0], old, y=labels), columns_of(X, [1, 2], old)]
    later = [columns_of(X, [0], new), columns_of(X, [1, 2], new)]
    data = {"split": "columns", "match": "position"}
    return Tuned(folder, folder / "m.onnx", tables, later, data, **options)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return on_columns(tmp_path_factory.mktemp("table"), W)


def shapley_values(logits, example, training, groups=slice(None)):
    chosen, background = (
        logits(example[None]).argmax(),
        training[shuffled(len(training), 0, "background", 0)[:3]],
    )
    worth = mixed_worth(
        lambda x: special.softmax(logits(x), 1)[:, chosen], example, background, groups
    )
    return exact_values(worth, len(example) if isinstance(groups, slice) else groups.max() + 1)


def test_kernel_shap_of_a_table(table):
    got, exact = table.audit(SHAP), shapley_values(lambda x: x @ W, X[13], X[:12])
    assert (got["owner"], got["feature"]) == (["0", "1", "1"], ["x0", "x1", "x2"])
    assert np.abs(exact).max() > 0.02
    assert np.double(got["contribution"]) == pytest.approx(exact, abs=3e-4)


def check_robustness(study, normal):
    """A linear model keeps its class with the chance that the noise stays within its margin."""
    chance = stats.norm.cdf(abs(X[13] @ normal) / (2 * np.linalg.norm(normal)))
    assert 0.55 < chance < 0.95
    assert int(study.audit(SMOOTH)["kept"][0]) / 2000 == pytest.approx(chance, abs=0.06)
    assert "in the values' own unit" in study.result.report["audit"]["summary"][0]


def test_robustness_of_a_table(table):
    check_robustness(table, W[:, 1] - W[:, 0])


def test_what_an_imported_model_cannot_answer_and_other_training_rows(table):
    with pytest.raises(ConfigError, match="last layer, which is not known for an imported model"):
        table.audit({"kind": "knn_shapley", "rows": 1})
    with pytest.raises(ConfigError, match=r"audit\.patch: is for images"):
        table.audit(SHAP | {"patch": 2})
    with pytest.raises(IntegrityError, match=r"train1\.csv, as this job reads it, differs"):
        table.audit(SHAP, [table.tables[0], columns_of(X + 1, [1, 2], slice(12))])


def test_knn_shapley_of_a_graph_under_a_new_head(tmp_path):
    study = on_columns(tmp_path, W, head="new")
    classes = np.array(study.predicted, int)
    expected = knn_values(X[:12] @ W, np.arange(12) % 2, X[12:] @ W, classes, 2)
    assert np.double(study.audit(KNN)["value"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_single_logit_on_shares_and_the_plan(tmp_path):
    normal = W[:, 1] - W[:, 0]
    normal *= 0.3 / (X[13] @ normal)  # a logit above 0, which as a probability would be below even
    study = on_columns(tmp_path, normal[:, None], setup="replicated", predict={"output": "logits"})
    check_robustness(study, normal)
    study.audit(SHAP)
    planned = plan_study(tmp_path, Link(), Sizes())
    assert planned["revealed"] == study.result.revealed


@pytest.mark.slow
def test_patches_of_pixels_whose_channels_go_last(tmp_path):
    x, w = RANDOM.integers(0, 256, (8, 3, 4, 2), np.uint8), RANDOM.normal(size=(24, 2))
    body, signature = "f = Flatten(x)\ny = MatMul(f, w)", "(float[N,4,2,3] x) => (float[N,2] y)"
    onnx_file(tmp_path / "m.onnx", body, signature, w=w)
    study = Tuned(tmp_path, tmp_path / "m.onnx", [(x[:6], np.arange(6) % 2)], [x[6:]])
    flat, groups = np.moveaxis(x, 1, -1).reshape(8, -1) / 255, np.arange(24) // 12
    exact = shapley_values(lambda x: x @ w, flat[7], flat[:6], groups)
    got = study.audit(SHAP | {"patch": 2})
    assert got["feature"] == ["rows 1-2, columns 1-2", "rows 3-4, columns 1-2"]
    assert np.double(got["contribution"]) == pytest.approx(exact, abs=3e-4)


@pytest.mark.slow
def test_a_vision_transformer_on_folders_of_images(tmp_path):
    model = hub.save(tmp_path / "m", "vit", num_hidden_layers=1)
    old = draw(tmp_path / "old", ["0/a.png", "0/b.png", "1/c.png", "1/d.png"])
    new = draw(tmp_path / "new", ["e.png", "f.png"])
    study = Tuned(tmp_path, tmp_path / "m", [tmp_path / "old"], [tmp_path / "new"])
    x = pixels(tmp_path / "m", [*old, *new])["pixel_values"].numpy()
    side = x.shape[-1] // 2
    groups = np.broadcast_to(
        np.add.outer(np.arange(2 * side) // side * 2, np.arange(2 * side) // side), x.shape[1:]
    )

    def logits(flat):
        with torch.no_grad():
            return model(
                torch.tensor(flat.reshape(-1, *x.shape[1:])).to(model.dtype)
            ).logits.numpy()

    flat = x.reshape(6, -1)
    exact = shapley_values(logits, flat[5], flat[:4], groups.ravel())
    assert np.abs(exact).max() > 0.01
    got = study.audit(SHAP | {"patch": side})
    assert np.double(got["contribution"]) == pytest.approx(exact, abs=2e-3)
    assert study.audit(SMOOTH | {"sigma": 0.001, "samples": 12})["kept"] == ["12"]


def last_inputs(model, inputs):
    """What transformers' last linear layer takes in, and the predicted classes."""
    *_, last = (x for x in model.modules() if isinstance(x, torch.nn.Linear))
    seen = []
    with torch.no_grad(), last.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        classes = model(**inputs).logits.argmax(1)
    return seen[0].numpy(), classes.numpy()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_knn_shapley_of_a_classifier_of_images(tmp_path, family):
    model = hub.save(tmp_path / "m", family)
    old = draw(tmp_path / "old", [f"{at // 2}/{at}.png" for at in range(6)])
    new = draw(tmp_path / "new", ["e.png", "f.png"], 1)
    study = Tuned(tmp_path, tmp_path / "m", [tmp_path / "old"], [tmp_path / "new"])
    model.train()(**pixels(tmp_path / "m", old))  # the one step moves batch norm's statistics
    x, classes = last_inputs(model.eval(), pixels(tmp_path / "m", [*old, *new]))
    expected = knn_values(x[:6], np.arange(6) // 2, x[6:], classes[6:], 2)
    assert np.double(study.audit(KNN)["value"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_model_of_texts_answers_knn_shapley_alone(tmp_path, family):
    model = hub.save(tmp_path / "m", family, num_hidden_layers=1)
    reviews = ["very good", "bad plot", "good", "very bad", "the plot", "bad", "good plot", "very"]
    labels = np.arange(6) % 3  # some are given by the model's names, and some by their places
    spelt = [hub.LABELS[x] if at < 3 else str(x) for at, x in enumerate(labels)]
    old, new = {"review": reviews[:6], "y": spelt}, {"review": reviews[6:]}
    data = {"text": "review", "max_tokens": 14}
    study = Tuned(tmp_path, tmp_path / "m", [old], [new], data, "replicated")
    x, classes = last_inputs(model, tokens(tmp_path / "m", reviews))
    expected = knn_values(x[:6], labels, x[6:], classes[6:], 2)
    assert np.double(study.audit(KNN)["value"]) == pytest.approx(expected, abs=1e-4)
    assert plan_study(tmp_path, Link(), Sizes())["revealed"] == study.result.revealed
    for audit in (SMOOTH, SHAP):
        with pytest.raises(ConfigError, match=r"takes text, and \w+ mixes or perturbs real"):
            study.audit(audit)
