"""Imported models on committed examples, against onnxruntime, transformers and plain runs."""

import numpy as np
import pytest
from support import hub
from support.committed import run_committed
from support.examples import with_gaps
from support.imported import draw, first_output, numbers, onnx_file, pixels, tokens
from support.jobs import columns_of, predictions, watch_job

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(2, 3, (12, 3)), RANDOM.normal(size=(3, 2))
IMPORTED = {"kind": "imported", "owner": 1}
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "epochs": 1, "batch_size": 4}


def predicted(folder, inputs, data, model=IMPORTED, run=run_committed):
    job = {"task": "predict", "model": model, "reveal": {"predictions": [0]}}
    return predictions(run(folder, "emulated", inputs, data=data, **job).results[0])


def tuned_and_predicted(folder, model, tables, data, later):
    """What a committed training and prediction give, and what plain ones give."""
    owners = {"owners": list(range(len(tables)))}
    for run in (run_committed, watch_job):
        inputs = [{"train": x} for x in tables] + [{}]
        inputs[1]["model"] = model
        job = {"task": "train", "data": owners | data, "model": IMPORTED, "train": SGD}
        trained = run(folder, "emulated", inputs[:2], **job).results
        inputs = [{"model": x.files["model.shares"]} for x in trained]
        for own, table in zip(inputs, tables, strict=False):
            own["predict"] = table
        found = predicted(folder, inputs, owners | later, {"kind": "trained"}, run)
        yield numbers(found, "p_")


def test_matched_columns_go_into_a_graph_as_they_are(tmp_path):
    reference = onnx_file(tmp_path / "m.onnx", "y = MatMul(x, w)", w=W)
    ids, gaps = [f"P{i:02}" for i in range(12)], np.arange(12) == 4
    first = {"id": ids, "a": with_gaps(X[:, 0], gaps)}
    second = columns_of(X, [1, 2], slice(None, 1, -1), id=ids[:1:-1])
    inputs = [{"predict": first}, {"predict": second, "model": tmp_path / "m.onnx"}]
    data = {"owners": [0, 1], "split": "columns", "id": "id", "missing": -7}
    found = {k: x[2:] for k, x in predicted(tmp_path, inputs, data).items()}
    x = np.column_stack([np.where(gaps, -7, X[:, 0]), X[:, 1:]])[2:]
    np.testing.assert_allclose(numbers(found, "output_"), reference(np.float32(x)), atol=1e-4)


def test_a_graph_is_tuned_on_rows_with_gaps(tmp_path):
    onnx_file(tmp_path / "m.onnx", "y = MatMul(x, w)", w=W / 5)
    table = {"c": X[:, 0], "a": with_gaps(X[:, 1], np.arange(12) % 4 == 1), "b": X[:, 2]}
    table["y"] = np.arange(12) % 2
    tables = [table, {name: table[name][:7] for name in sorted(table)}]
    data = {"split": "rows", "label": "y", "missing": "mean"}
    found = tuned_and_predicted(tmp_path, tmp_path / "m.onnx", tables, data, {"split": "rows"})
    np.testing.assert_allclose(*found, atol=2e-4)


@pytest.mark.parametrize("kind", ["int64", pytest.param("uint8", marks=pytest.mark.slow)])
def test_whole_numbers_stay_exact(tmp_path, kind):
    body, signature = "y = Gather(w, x)", "(int64[N,1] x) => (float[N,1,2] y)"
    onnx_file(tmp_path / "m.onnx", body, signature, w=W)
    inputs = [{"predict": np.array([[2], [0], [1]], kind)}, {"model": tmp_path / "m.onnx"}]
    found = predicted(tmp_path, inputs, {"owners": [0]})
    np.testing.assert_allclose(numbers(found, "output_"), W[[2, 0, 1]], atol=1e-5)


def test_texts_are_committed_as_tokens(tmp_path):
    model, texts = hub.save(tmp_path / "m", "bert", num_hidden_layers=1), ["very good", "a film"]
    inputs = [{"predict": {"review": texts}}, {"model": tmp_path / "m"}]
    found = predicted(tmp_path, inputs, {"owners": [0], "text": "review", "max_tokens": 6})
    logits = first_output(model, tokens(tmp_path / "m", texts))
    np.testing.assert_allclose(numbers(found, "p_"), logits.softmax(1), atol=3e-3)


@pytest.mark.slow
def test_labels_are_names_or_places_of_a_kept_head(tmp_path):
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "num_hidden_layers": 1}
    hub.save(tmp_path / "m", "bert", **steady)
    table = {"review": ["very good", "bad plot", "a film", "bad"], "y": ["HIGH", 0, 1, "low"]}
    text = {"text": "review", "max_tokens": 6}
    found = tuned_and_predicted(tmp_path, tmp_path / "m", [table], text | {"label": "y"}, text)
    np.testing.assert_allclose(*found, atol=3e-3)


@pytest.mark.slow
def test_a_folder_of_images_is_committed_as_prepared(tmp_path):
    model, paths = hub.save(tmp_path / "m", "vit"), draw(tmp_path / "i", ["a.png", "b.png"])
    inputs = [{"predict": tmp_path / "i"}, {"model": tmp_path / "m"}]
    logits = first_output(model, pixels(tmp_path / "m", paths))
    found = predicted(tmp_path, inputs, {"owners": [0]})
    np.testing.assert_allclose(numbers(found, "p_"), logits.softmax(1), atol=3e-3)
