"""Training on workers, against PyTorch on the whole batches and against one worker."""

import copy
from collections import Counter
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from support import hub
from support.committed import run_committed
from support.imported import onnx_file, tokens
from support.jobs import (
    applied,
    columns_of,
    party_file,
    revealed_into,
    run_job,
    run_training,
    standardized,
    train_twin,
    zeroed,
)
from support.plans import assert_planned_exactly
from support.runs import context_of, setups
from support.workers import worker_bytes, workers
from torch import nn

from mpcnet.config.job_file import load_job
from mpcnet.errors import RangeError
from mpcnet.ml.training import shuffled
from mpcnet.models.parallel import training
from mpcnet.online.engine import Engine
from mpcnet.tasks import train as task

F = torch.nn.functional

DICE = np.random.default_rng(0)
IMAGES = DICE.normal(size=(23, 1, 4, 4))
CLASSES = IMAGES.reshape(23, -1)[:, :3].argmax(1)
X = DICE.normal(size=(600, 3))
SKEWED = (X @ [1, -1, 2] > 1.5).astype(int)
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "epochs": 1, "batch_size": 11}
LAYERS = [
    {"conv2d": {"out_channels": 2, "kernel_size": 3}},
    "tanh",
    "flatten",
    {"linear": 4},
    "tanh",
    {"linear": 3},
]


def network():
    torch.manual_seed(0)
    dense = nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 3)
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), *dense).double()


def train(folder, setup, count, twin, layers, x=IMAGES, y=CLASSES, first=9, **job):
    """From the twin's weights, on two owners' rows. It gives the outcomes and the `OnWorkers`."""
    safetensors.torch.save_file(twin.state_dict(), start := folder / "start.safetensors")
    inputs = [{"train": (x[:first], y[:first]), "model": start}, {"train": (x[first:], y[first:])}]
    job = {"model": {"kind": "network", "layers": layers, "owner": 0}, "train": SGD, **job}
    data = {"split": "rows", "label": None}
    with workers(count) as runs:
        return run_training(folder, setup, inputs, data, **job), runs[0]


def weights(outcome):
    return safetensors.torch.load(outcome.files["model.safetensors"])


def same(outcome, twin, tolerance=1e-4):
    torch.testing.assert_close(
        weights(outcome), dict(twin.state_dict()), atol=tolerance, rtol=0, check_dtype=False
    )


@pytest.mark.parametrize(
    ("setup", "count"),
    [
        ("emulated", 2),
        ("replicated", 3),
        ("additive2", 3),
        ("fantastic4", 2),
        *(pytest.param(x, 3, marks=pytest.mark.slow) for x in ("additive3", "fantastic4", "ot2")),
    ],
)
def test_uneven_parts_and_a_last_batch_of_one_row_follow_pytorch(tmp_path, setup, count):
    twin = network()
    (first, *_), _ = train(tmp_path, setup, count, twin, LAYERS, train=SGD | {"momentum": 0.9})
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, 0.9)
    same(first, train_twin(twin, IMAGES, CLASSES, F.cross_entropy, optimizer, 1, 11))
    logits = twin(torch.tensor(IMAGES))
    loss = F.cross_entropy(logits, torch.tensor(CLASSES)).item()
    accuracy = (logits.argmax(1).numpy() == CLASSES).mean()
    assert first.report["metrics"] == pytest.approx({"loss": loss, "accuracy": accuracy}, abs=1e-3)


def sent(outcomes, phase="train"):
    return sum(outcome.phases[phase]["bytes_sent"] for outcome in outcomes if outcome)


@setups(["replicated", "additive2", "fantastic4"], slow=["fantastic4"])
def test_a_worker_pays_for_its_rows_and_the_main_once_for_the_weights(tmp_path, setup):
    """The hidden layer has 64 outputs, so that no plane of bits is padded."""
    x, y = DICE.normal(size=(384, 1, 16)), np.arange(384) % 2
    layers = ["flatten", {"linear": 64}, "relu", {"linear": 1}]
    twin = nn.Sequential(nn.Flatten(), nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    totals, mains, spent, rounds = {}, {}, {}, set()
    for count in (1, 2, 3):
        job = {"train": SGD | {"batch_size": 384}, "reveal": {}}
        # With one worker, the guard's checks of inputs fall into a later phase.
        job["options"] = {"guard": setup != "fantastic4"}
        outcomes, run = train(tmp_path, setup, count, twin, layers, x, y, first=192, **job)
        totals[count], spent[count] = sent(outcomes), worker_bytes(run)
        mains[count] = totals[count] - sum(spent[count])
        rounds.add(outcomes[0].phases["train"]["rounds"])
    assert [len(set(spent[count])) for count in (2, 3)] == [1, 1]
    assert mains[2] == pytest.approx(mains[3], abs=100)
    assert mains[2] < 0.04 * totals[1]
    opened = 2 * 8 * (16 * 64 + 2 * 64) if setup == "additive2" else 0  # each worker's weights
    for count in (2, 3):
        assert totals[count] - (count - 1) * opened == pytest.approx(totals[1], rel=0.01)
    assert max(rounds) - min(rounds) <= 4 + (setup == "fantastic4")


def test_a_gradient_of_weights_costs_a_worker_no_byte(tmp_path):
    """Twice the inputs, and so the weights, cost a worker only what it takes to share its rows."""
    found = []
    for width in (100, 200):
        twin, x = nn.Sequential(nn.Flatten(), nn.Linear(width, 3)), np.ones((23, 1, width))
        job = {"train": SGD | {"batch_size": 23}, "reveal": {}}
        outcomes, run = train(tmp_path, "replicated", 2, twin, ["flatten", {"linear": 3}], x, **job)
        layer = sum(outcome.report["layers"]["1"]["bytes_sent"] for outcome in outcomes)
        found.append([*worker_bytes(run), layer])
    *spent, layer = np.diff(found, axis=0)[0]
    assert spent == [8 * 100 * 12, 8 * 100 * 11]
    assert layer == pytest.approx(300 * (3 * 8 + 3 * 21 / 8), rel=0.02)


def logistic(folder, count, settings, setup="emulated", y=SKEWED, options=(), data=(), **job):
    """On a table that two owners have split by columns."""
    inputs = [{"train": columns_of(X, [0], y=y)}, {"train": columns_of(X, [1, 2])}]
    job = {"model": {"kind": "logistic"}, "train": SGD | settings, **job}
    with workers(count):
        return run_training(
            folder, setup, inputs, {"split": "columns", **dict(data)}, options, **job
        )


def follow(settings, loss=F.binary_cross_entropy_with_logits, optimizer=None, before_step=None):
    """The twin's outputs."""
    twin, settings, x = zeroed(3, 1), SGD | settings, standardized(X, slice(None))
    optimizer = (optimizer or torch.optim.SGD)(twin.parameters(), settings["learning_rate"])
    sizes = settings["epochs"], settings["batch_size"]
    return applied(
        train_twin(twin, x, SKEWED[:, None] * 1.0, loss, optimizer, *sizes, before_step), x
    )


def outputs(outcome):
    return applied(revealed_into(nn.Linear(3, 1), outcome), X)


@pytest.mark.parametrize("options", [{}, {"rounding": "nearest"}, {"guard": True}], ids=str)
def test_a_batch_of_over_256_rows_with_balanced_classes_and_clipping(tmp_path, options):
    settings = {"batch_size": 290, "balanced": True, "clip_norm": 0.3, "learning_rate": 1}
    each = torch.tensor(len(SKEWED) / (2 * np.bincount(SKEWED)))

    def loss(logits, y):
        return F.binary_cross_entropy_with_logits(logits, y, each[y.long()])

    expected = follow(settings, loss, before_step=partial(nn.utils.clip_grad_norm_, max_norm=0.3))
    first, *_ = logistic(tmp_path, 3, settings, "replicated", options=options)
    np.testing.assert_allclose(outputs(first), expected, atol=5e-4)


def test_adam_follows_pytorch(tmp_path):
    settings = {"batch_size": 175, "optimizer": "adam", "epochs": 2}
    expected = follow(settings, optimizer=torch.optim.Adam)
    np.testing.assert_allclose(outputs(logistic(tmp_path, 2, settings)[0]), expected, atol=2e-3)


@pytest.mark.parametrize(("margin", "steps"), [(1.002, 3), (0.998, 6)])
def test_training_stops_on_the_mean_loss_of_all_workers(tmp_path, margin, steps):
    settings, seen = {"batch_size": 251, "learning_rate": 1}, []

    def loss(logits, y):
        value = F.binary_cross_entropy_with_logits(logits, y)
        seen.append(value.item() * len(y) / len(X))
        return value

    follow(settings, loss)
    settings |= {"epochs": 3, "stop_below": sum(seen) * margin}
    report = logistic(tmp_path, 3, settings, reveal={"stopping": True})[0].report
    assert (report["stopped"], report["steps"]) == ("low loss", steps)


@pytest.mark.parametrize("loss", ["mse", pytest.param("l1", marks=pytest.mark.slow)])
def test_a_sweep_of_a_regression_gives_one_workers_model(tmp_path, loss):
    settings = {"batch_size": 100, "learning_rate": [1e-3, 0.3, 1e-2], "loss": loss}
    job = {"model": {"kind": "linear"}, "data": {"holdout": 0.2}, "y": 7 + X @ [1, -2, 0.5]}
    job["reveal"] = {"model": [0], "metrics": [0], "learning_rate": [0]}
    one, three = (logistic(tmp_path, count, settings, **job)[0] for count in (1, 3))
    assert one.report["learning_rate"] == three.report["learning_rate"] == 0.3
    np.testing.assert_allclose(outputs(three), outputs(one), atol=2e-4)
    assert three.report["metrics"] == pytest.approx(one.report["metrics"], abs=2e-4)
    assert three.report["layers"].keys() == one.report["layers"].keys()


@pytest.mark.parametrize(("count", "setup"), [(2, "replicated"), (3, "emulated")])
def test_each_worker_normalizes_its_own_rows_of_which_it_has_at_least_eight(tmp_path, count, setup):
    x, y = X[:32, None], SKEWED[:32]
    layers = ["flatten", {"linear": 4}, "batch_norm1d", "tanh", {"linear": 2}]
    dense = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)
    twin = nn.Sequential(nn.Flatten(), *dense).double()
    settings = SGD | {"batch_size": 25}
    (first, *_), _ = train(tmp_path, setup, count, twin, layers, x, y, train=settings)
    whole, last = np.split(shuffled(32, 0, "epoch", 0), [25])
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for rows, used in ((np.sort(whole), count), (last, 1)):
        optimizer.zero_grad()
        start, mean = copy.deepcopy(dict(twin.named_buffers())), Counter()
        for part in (rows[k::used] for k in range(used)):
            twin.load_state_dict(start, strict=False)
            share = len(part) / len(rows)
            (F.cross_entropy(twin(torch.tensor(x[part])), torch.tensor(y[part])) * share).backward()
            for name in ("2.running_mean", "2.running_var"):
                mean[name] += twin.get_buffer(name) * share
        twin.load_state_dict(mean, strict=False)
        optimizer.step()
    same(first, twin, 3e-4)


def test_workers_drop_other_elements(tmp_path):
    """Each has a row of ones, so a weight moves by the number of workers that kept its input."""
    twin, x = nn.Sequential(nn.Flatten(), nn.Dropout(), zeroed(400, 1)), np.ones((11, 1, 400))
    layers, settings = (
        ["flatten", "dropout", {"linear": 1}],
        SGD | {"batch_size": 2, "max_steps": 1},
    )
    y = np.ones(11, int)
    y[shuffled(11, 0, "epoch", 0)[-1]] = 0
    (first, *_), _ = train(tmp_path, "replicated", 2, twin, layers, x, y, train=settings)
    kept = np.rint(weights(first)["2.weight"].numpy()[0] / 0.05).astype(int)
    np.testing.assert_allclose(np.bincount(kept), [100, 200, 100], atol=55)


@pytest.mark.parametrize(("setup", "options"), [("emulated", {}), ("replicated", {"guard": True})])
def test_an_overflow_in_the_sum_of_the_workers_parts_is_found(tmp_path, setup, options):
    """The range ends at 2²¹, and each row adds 2^18.9 to the gradient's integers."""
    onnx_file(
        tmp_path / "m.onnx", "y = MatMul(x, w)", "(float[N,1] x) => (float[N,2] y)", w=[[0, 0]]
    )

    def run(rows):
        labels = np.arange(rows) % 2
        examples = np.float32(1 - 2 * labels[:, None]) * 2**19.9, labels
        settings = SGD | {"learning_rate": 1e-3, "batch_size": rows}
        return fine_tune(tmp_path, setup, examples, {}, settings, options, "m.onnx", metrics=[])

    moved = weights(run(4)[1])["w"].numpy()
    np.testing.assert_allclose(moved, [[1e-3 * 2**18.9, -1e-3 * 2**18.9]], rtol=1e-3)
    with pytest.raises(RangeError):
        run(32)  # 16 rows come out right in a tenth of the runs


def fine_tune(folder, setup, examples, data, settings, options=(), file="m", metrics=(0,), **model):
    inputs = [{"train": examples}, {"model": folder / file}]
    job = {
        "data": {"owners": [0], **data},
        "model": {"kind": "imported", "owner": 1, **model},
        "reveal": {"model": [1], "metrics": list(metrics)},
    }
    with workers(2):
        return run_job(folder, setup, inputs, options, task="train", train=settings, **job)


@setups(["replicated", "additive2"], slow=["additive2"])
def test_fine_tuning_with_frozen_weights_follows_pytorch(tmp_path, setup):
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "num_hidden_layers": 1}
    model, frozen = hub.save(tmp_path / "m", "bert", **steady), "bert.encoder.layer.0.output"
    texts, codes = ["very good", "bad plot", "it is good!", "not good", "a film"], [2, 0, 2, 0, 1]
    data, settings = {"text": "review", "label": "y", "max_tokens": 6}, SGD | {"batch_size": 3}
    table = {"review": texts, "y": codes}
    trained = fine_tune(tmp_path, setup, table, data, settings, freeze=frozen)
    model.get_submodule(frozen).requires_grad_(False)
    inputs, optimizer = tokens(tmp_path / "m", texts), torch.optim.SGD(model.parameters(), 0.1)
    for rows in torch.tensor(shuffled(5, 0, "epoch", 0)).split(3):
        optimizer.zero_grad()
        logits = model(**{name: x[rows] for name, x in inputs.items()})[0]
        F.cross_entropy(logits, torch.tensor(codes)[rows]).backward()
        optimizer.step()
    same(trained[1], model, 1e-3)


def test_a_weight_that_is_used_twice_follows_pytorch(tmp_path):
    w = DICE.normal(size=(3, 3))
    body = "h = MatMul(x, w) t = Tanh(h) v = Transpose(w) y = MatMul(t, v)"
    onnx_file(tmp_path / "m.onnx", body, "(float[N,3] x) => (float[N,3] y)", w=w)
    examples = X[:11].astype(np.float32), np.arange(11) % 3
    trained = fine_tune(tmp_path, "replicated", examples, {}, SGD, file="m.onnx")
    twin = torch.tensor(w, requires_grad=True)
    F.cross_entropy(
        (torch.tensor(X[:11]) @ twin).tanh() @ twin.T, torch.tensor(examples[1])
    ).backward()
    np.testing.assert_allclose(weights(trained[1])["w"], w - 0.1 * twin.grad.numpy(), atol=1e-4)


def test_committed_tables_follow_pytorch(tmp_path):
    inputs = [{"train": columns_of(X, [0], y=SKEWED)}, {"train": columns_of(X, [1, 2])}]
    data, settings = {"owners": [0, 1], "split": "columns", "label": "y"}, {"batch_size": 250}
    job = {"model": {"kind": "logistic"}, "train": SGD | settings, "reveal": {"model": [0]}}
    with workers(3):
        run = run_committed(tmp_path, "additive2", inputs, task="train", data=data, **job)
    np.testing.assert_allclose(outputs(run.results[0]), follow(settings), atol=2e-4)


HARD = {
    "plain": {"max_steps": 6},
    "stopping": {"balanced": True, "stop_below": 1e-3, "momentum": 0.5},
    "sweep": {"learning_rate": [0.1, 0.01], "clip_norm": 1},
}


@pytest.mark.parametrize(
    ("setup", "case"),
    [
        ("additive2", "plain"),
        pytest.param("additive2", "stopping", marks=pytest.mark.slow),
        pytest.param("replicated", "sweep", marks=pytest.mark.slow),
        pytest.param("fantastic4", "stopping", marks=pytest.mark.slow),
    ],
)
def test_a_dry_run_counts_the_steps_that_repeat(tmp_path, monkeypatch, setup, case):
    x, y = DICE.normal(size=(400, 1, 3, 3)), np.arange(400) % 2
    layers = [{"conv2d": {"out_channels": 1, "kernel_size": 2}}, "flatten"]
    layers[1:1] = ["batch_norm2d"] * (case != "plain")
    job = {
        "protocol": "replicated",
        "task": "train",
        "data": {"owners": [0, 1], "split": "rows", "holdout": 0.1},
        "model": {"kind": "network", "layers": [*layers, {"linear": 2}]},
        "train": SGD | {"batch_size": 17, "max_steps": 16} | HARD[case],
        "reveal": {"stopping": case == "stopping"},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    job, learn, dry_steps = load_job(tmp_path / "job.yaml"), training.ParallelGradients.backward, []

    def program(party):
        own = {"train": (x[party.id :: 2], y[:200])} if party.id < 2 else {}
        task.run(party, job, task.load(job, party_file(tmp_path, party.id, own)), context_of(party))

    def counted(spread, *arguments):
        engine = Engine.current()
        dry_steps.append(engine.dry_run and engine.channel.id == 0)
        return learn(spread, *arguments)

    monkeypatch.setattr(training.ParallelGradients, "backward", counted)
    assert_planned_exactly(setup, program, workers=2)
    assert 0 < sum(dry_steps) <= (4 if case == "plain" else 13)
