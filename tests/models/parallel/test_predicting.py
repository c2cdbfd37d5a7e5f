"""Predictions on workers, against PyTorch, transformers and one worker."""

import csv
import functools
import io
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from scipy.special import softmax
from support import hub
from support.committed import run_committed
from support.imported import TEXTS, draw, first_output, numbers, onnx_file, pixels, tokens
from support.imported import predicted as imported
from support.jobs import applied, columns_of, predictions, revealed_into, run_job, run_training
from support.runs import setups
from support.workers import worker_bytes, workers
from torch import nn

from mpcnet.errors import RangeError
from mpcnet.ml import steps
from mpcnet.models import architecture
from mpcnet.tasks.verify import verifying

X = np.random.default_rng(0).normal(size=(48, 4)) * [1, 100, 0.01, 1]
CLASSES, MEASURED = X[:, [0, 2, 3]].argmax(1), 3e4 + 50 * X[:, 0] - X[:, 1]
NETWORK = {"kind": "network", "layers": [{"linear": 5}, "relu", "dropout", {"linear": 3}]}
IDS, ALL = np.array([f"p{row}" for row in range(48)]), np.arange(48)
QUICK = {"max_steps": 3, "optimizer": "sgd", "learning_rate": 0.2}


def tables(split, rows, **label):
    """Split by columns, the second owner has its rows in another order."""
    parts = [(range(2), rows, label), ((2, 3), rows[::-1], {})]
    if split == "rows":
        parts = [(range(4), rows[:7], label), (range(4), rows[7:], label)]
    return [
        columns_of(X, places, own, id=IDS[own], **{name: y[own] for name, y in more.items()})
        for places, own, more in parts
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def trained(setup, split="columns", measured=False):
        inputs = [{"train": x} for x in tables(split, ALL, y=MEASURED if measured else CLASSES)]
        model, data = {"kind": "linear"} if measured else NETWORK, {"split": split, "id": "id"}
        job = {"model": model, "train": QUICK, "reveal": {"model": [0]}}
        outcomes = run_training(tmp_path_factory.mktemp("train"), setup, inputs, data, **job)
        return [outcome for outcome in outcomes if outcome]

    return trained


def predict(folder, setup, models, new, count, split="columns", to=(0,), run=run_job, options=()):
    inputs = [{"model": outcome.files["model.shares"]} for outcome in models]
    for own, table in zip(inputs, new, strict=False):
        own["predict"] = table
    data = {"owners": [0, 1], "split": split, "id": "id"}
    job = {"data": data, "model": {"kind": "trained"}, "reveal": {"predictions": list(to)}}
    with workers(count) as runs:
        return run(folder, setup, inputs, options, task="predict", **job), runs[0]


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Dropout(), nn.Linear(5, 3))


def probabilities(models, rows):
    return softmax(applied(revealed_into(network(), models[0]), X[rows]), 1)


def close(columns, expected, tolerance=2e-4):
    np.testing.assert_allclose(numbers(columns, "p_"), expected, atol=tolerance)


@setups(["emulated", "replicated", "additive2", "fantastic4", "ot2"], slow=["ot2"])
def test_a_table_of_less_than_a_batch_is_split_evenly(tmp_path, trained, setup):
    models, rows = trained(setup), ALL[::-1]
    (first, second, *_), run = predict(tmp_path, setup, models, tables("columns", rows), 3)
    assert predictions(first)["id"] == IDS[rows].tolist()
    close(predictions(first), probabilities(models, rows))
    assert not second.files
    opened = [(x["shape"], x["to"], x["times"]) for x in second.revealed if x["what"][0] == "p"]
    assert opened == [([16, 3], [0], 3)]
    assert len(set(worker_bytes(run))) == 1


def test_each_worker_costs_what_one_worker_does_for_its_rows(tmp_path, trained):
    models, new = trained("replicated"), tables("columns", ALL)
    half, _ = predict(tmp_path, "replicated", models, tables("columns", ALL[:24]), 1)
    whole, _ = predict(tmp_path, "replicated", models, new, 2)
    for one, two in zip(half, whole, strict=True):
        assert two.report["layers"].keys() == one.report["layers"].keys() == set("0123")
        pairs = [(one.phases["predict"], two.phases["predict"])]
        pairs += [(x, two.report["layers"][name]) for name, x in one.report["layers"].items()]
        for alone, both in pairs:
            assert both["rounds"] == pytest.approx(alone["rounds"], abs=2)  # the set-up
            assert both["bytes_sent"] == pytest.approx(2 * alone["bytes_sent"], abs=800)


@pytest.mark.parametrize(("count", "at_once", "most"), [(2, 1, 3), (3, 1, 3), (2, 8, 5)])
def test_each_owner_of_rows_gets_its_own_in_order(
    tmp_path, trained, monkeypatch, count, at_once, most
):
    models = trained("replicated", "rows")
    monkeypatch.setattr(architecture.Architecture, "rows_at_once", 3)
    monkeypatch.setattr(steps, "BATCHES_AT_ONCE", at_once)
    new = tables("rows", ALL[:17])
    outcomes, _ = predict(tmp_path, "replicated", models, new, count, "rows", (0, 1, 2))
    for outcome, rows in zip(outcomes, (ALL[:7], ALL[7:17], ALL[:17]), strict=True):
        close(predictions(outcome), probabilities(models, rows))
    assert max(x["shape"][0] for x in outcomes[0].revealed if x["what"] == "predictions") == most


def test_measurements_of_the_matched_rows(tmp_path, trained):
    models = trained("replicated", measured=True)
    new = tables("columns", ALL[:9])[0], tables("columns", ALL[4:])[1]
    outcomes, _ = predict(tmp_path, "replicated", models, new, 2)
    cells = predictions(outcomes[0])["prediction"]
    expected = applied(revealed_into(nn.Linear(4, 1), models[0]), X[4:9])
    assert cells[:4] == [""] * 4
    np.testing.assert_allclose(np.array(cells[4:], float), expected[:, 0], atol=0.05)


def test_committed_predictions_verify_and_are_audited_row_by_row(tmp_path, monkeypatch):
    inputs = [{"train": x} for x in tables("rows", ALL, y=CLASSES)]
    data = {"owners": [0, 1], "split": "rows", "id": "id"}
    train = QUICK | {"learning_rate": 1e-4}  # so that dropout cannot bring a row near a tie
    job = {"model": NETWORK | {"owner": 0}, "train": train, "reveal": {"model": [0]}}
    torch.manual_seed(0)
    inputs[0]["model"] = tmp_path / "start.safetensors"
    save_file({k: 3 * x for k, x in network().state_dict().items()}, inputs[0]["model"])
    with workers(2):
        models = run_committed(
            tmp_path, "replicated", inputs, task="train", data=data | {"label": "y"}, **job
        ).results
    monkeypatch.setattr(architecture.Architecture, "rows_at_once", 2)
    new = tables("rows", ALL[:12])
    run, _ = predict(tmp_path, "replicated", models, new, 3, "rows", (0, 1), run_committed)
    close(predictions(run.results[0]), probabilities(models, ALL[:7]))
    for name, content in run.results[0].files.items():
        (tmp_path / name).write_bytes(content)
    given, table = tmp_path / "job.yaml", tmp_path / "predictions.csv"
    request = verifying.Request((), given, (), None, table, 0, tmp_path / "party0.yaml", {})
    assert "each in its own row" in str(verifying.examine(tmp_path / "receipt.json", request))

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    inputs = [
        {"model": model.files["model.shares"], "receipt": made.files["receipt.json"]}
        for model, made in zip(models, run.results, strict=True)
    ]
    inputs[0]["predict"], inputs[1]["predict"] = new
    audit = {"kind": "robustness", "rows": "all", "owner": 0, "sigma": 1e-3, "samples": 12}
    job = {"data": data, "model": {"kind": "trained"}, "audit": audit, "reveal": {"audit": [0]}}
    answer = run_committed(tmp_path, "replicated", inputs, task="audit", **job).results[0]
    audited = csv.DictReader(io.StringIO(answer.files["audit.csv"].decode()))
    assert [row["kept"] for row in audited] == ["12"] * 7  # each has its own row's class
    assert len(set(predictions(run.results[0])["prediction"])) > 1


def test_the_guard_releases_nothing_that_overflowed_in_a_worker(tmp_path):
    run = onnx_file(tmp_path / "m.onnx", "y = MatMul(x, w)", w=np.full((3, 2), 1e4))
    x, options = np.ones((4, 3), np.float32), {"options": {"guard": True}}
    with workers(2):
        columns = imported(tmp_path, tmp_path / "m.onnx", x, setup="replicated", **options)
        np.testing.assert_allclose(numbers(columns, "output_"), run(x))
        x[3] = 1e4
        with pytest.raises(RangeError, match="the guard found"):
            imported(tmp_path, tmp_path / "m.onnx", x, setup="replicated", **options)


def test_texts(tmp_path):
    model = hub.save(tmp_path / "m", "bert", num_hidden_layers=1)
    data, sections = {"text": "review", "max_tokens": 20}, {"predict": {"batch_size": 2}}
    with workers(2):
        columns = imported(
            tmp_path, tmp_path / "m", {"review": TEXTS}, data, "additive2", **sections
        )
    close(columns, first_output(model, tokens(tmp_path / "m", TEXTS)).softmax(1), 2e-3)


def test_images_with_more_workers_than_rows(tmp_path):
    model = hub.save(tmp_path / "m", "resnet")
    paths = draw(tmp_path / "photos", ["a.png", "b.png"])
    with workers(3):
        columns = imported(tmp_path, tmp_path / "m", tmp_path / "photos")
    close(columns, first_output(model, pixels(tmp_path / "m", paths)).softmax(1), 2e-3)


def test_generation(tmp_path):
    model, prompts = hub.save(tmp_path / "m", "gpt2"), ["the film", "it is", "oo"]
    data, sections = {"text": "prompt", "max_tokens": 8}, {"predict": {"max_new_tokens": 2}}
    with workers(2):
        columns = imported(tmp_path, tmp_path / "m", {"prompt": prompts}, data, **sections)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "m")
    for prompt, ids in zip(prompts, columns["token_ids"], strict=True):
        expected = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=2)
        assert ids == " ".join(map(str, expected[0, -2:].tolist()))
