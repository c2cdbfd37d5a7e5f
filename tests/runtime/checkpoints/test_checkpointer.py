"""A run that resumes does what an unbroken one does, and checkpoints change no run's traffic."""

import itertools
import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import safetensors.numpy
from support import hub
from support.imported import TEXTS, onnx_file
from support.jobs import write
from support.resuming import ROWS, Small, X, Y
from support.runs import run_program

from mpcnet.commitments import receipts
from mpcnet.errors import RangeError
from mpcnet.ml import steps
from mpcnet.models import architecture
from mpcnet.models.checkpoints import checkpointer, states
from mpcnet.net import Link
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.runtime.checkpoints import files

LAYERS = [{"linear": 3}, "batch_norm1d", "tanh", {"linear": 1}]
SETTINGS = {
    "adam": {"optimizer": "adam", "amsgrad": True, "schedule": "cosine", "balanced": True},
    "sweep": {"momentum": 0.9, "learning_rate": [0.01, 0.1], "max_steps": 11},
    "stopping": {"epochs": 4, "learning_rate": 0.5, "stop_below": 0.45, "stop_on_divergence": True},
}


@pytest.fixture
def often(monkeypatch):
    """Every second step has a poll, and a party's time is always up."""
    for name, value in (("SECONDS", 0), ("SLOWNESS", 0), ("POLL_STEPS", 2)):
        monkeypatch.setattr(checkpointer, name, value)


def with_network(study):
    """One that starts from the same weights each time."""
    shapes = {"0.weight": (3, 4), "0.bias": 3, "1.weight": 3, "1.bias": 3, "3.weight": (1, 3)}
    dice = np.random.default_rng(1)
    weights = {name: dice.uniform(-1, 1, shape) for name, shape in shapes.items()}
    weights |= {"3.bias": np.zeros(1), "1.running_mean": np.zeros(3), "1.running_var": np.ones(3)}
    weights["1.num_batches_tracked"] = np.zeros((), np.int64)
    safetensors.numpy.save_file(weights, study.folder / "start.safetensors")
    study.edit("party1.yaml", inputs={"train": "table1.csv", "model": "start.safetensors"})
    study.edit("job.yaml", model={"kind": "network", "layers": LAYERS, "owner": 1})


def opened(report):
    return Counter({x["what"]: x["times"] for x in report["revealed"]})


@pytest.mark.parametrize(
    "case", ["adam", "stopping", pytest.param("sweep", marks=pytest.mark.slow)]
)
def test_an_emulated_run_ends_in_the_very_same_model(tmp_path, case):
    study = Small(tmp_path, "additive", "ot", emulate=True)
    with_network(study)
    study.train(checkpoint_every=1, **SETTINGS[case])
    data = {"owners": [0, 1], "split": "columns", "label": "y"}
    study.edit(
        "job.yaml",
        data=data | ({"holdout": 0.2} if case == "sweep" else {}),
        reveal={"model": [0], "stopping": case == "stopping"},
    )
    unbroken, model = study.finish(), study.model()
    for step in (2, 6, 9):  # which leaves a checkpoint at the end of an epoch too
        study.crash(step)
    report = study.finish()
    assert study.logs[0].steps == list(range(9, unbroken["steps"] + 1))
    assert np.array_equal(study.model(), model)
    for key in ("steps", "stopped", "headroom"):
        assert report[key] == unbroken[key]
    assert opened(report) == opened(unbroken)
    assert (report["stopped"] == "low loss") == (case == "stopping")


@pytest.mark.parametrize(
    "protocol", ["replicated", "additive", pytest.param("fantastic4", marks=pytest.mark.slow)]
)
def test_a_secure_run_ends_within_rounding_and_with_other_shares(tmp_path, protocol):
    study = Small(tmp_path, protocol)
    study.train(epochs=2, optimizer="adam", checkpoint_every=3)
    study.finish()
    model = study.model()
    study.crash(7)
    first = files.read(study.checkpoints(0)[-1]).tensors["0"]
    study.checkpoints(0)[-1].unlink()
    study.crash(7)
    assert not (files.read(study.checkpoints(0)[-1]).tensors["0"] == first).any()
    assert study.finish()["resumed_from"] == 6
    assert np.abs(study.model() - model).max() < 2e-3 < np.abs(model).min()


@pytest.mark.slow
def test_owners_of_rows_scale_them_again_within_rounding(tmp_path):
    study = Small(tmp_path)
    for party, rows in enumerate((slice(25), slice(25, None))):
        write(tmp_path / f"table{party}", {"a": 1000 + X[rows, 0], "b": X[rows, 2], "y": Y[rows]})
    study.edit("job.yaml", data={"owners": [0, 1], "split": "rows", "label": "y"})
    study.train(epochs=1)
    study.finish()
    model = study.model()
    study.crash(3)
    assert study.finish()["resumed_from"] == 2
    np.testing.assert_allclose(study.model(), model, rtol=2e-3)


def test_no_checkpoint_is_written_after_an_overflow(tmp_path, monkeypatch):
    study, reach = Small(tmp_path), checkpointer.Checkpointer.reach
    study.train(max_steps=4, checkpoint_every=1)

    def overflowing(self, steps, state):
        if steps == 2:
            Fixed.public(self._engine, [5], 0).within(1)
        reach(self, steps, state)

    monkeypatch.setattr(checkpointer.Checkpointer, "reach", overflowing)
    assert {*map(type, study.run())} == {RangeError}
    assert {path.name.split("-")[1] for path in tmp_path.glob("out/*/checkpoints/*/step-*")} == {
        "1"
    }
    assert not list(tmp_path.glob("out/*/report.json"))


@pytest.mark.parametrize("guard", [False, True])
def test_the_guard_may_be_turned_off_for_a_checkpoint_but_not_on(tmp_path, guard):
    study = Small(tmp_path)
    study.train(max_steps=3, checkpoint_every=1)
    study.edit("job.yaml", guard=guard)
    study.crash(2)
    study.edit("job.yaml", guard=not guard)
    assert bool(study.run()[0].report["resumed_from"]) == guard


def test_one_partys_clock_decides_for_all_and_the_plan_stays_exact(tmp_path, monkeypatch, often):
    def monotonic():
        """Time passes at party 1 alone."""
        return next(seconds) if Engine.current().channel.id == 1 else 0

    study, seconds = Small(tmp_path), itertools.count()
    study.train(checkpoint_every=None, epochs=2)
    monkeypatch.setattr(checkpointer, "SECONDS", 1)
    monkeypatch.setattr(checkpointer, "time", SimpleNamespace(monotonic=monotonic))
    planned = plan_study(tmp_path, Link.parse("loopback"), Sizes())
    assert study.finish()["rounds"] == planned["rounds"]
    sent = [study.report(party)["bytes_sent"] for party in range(3)]
    assert sent == [party["bytes_sent"] for party in planned["parties"]]
    study.crash(9)
    assert study.steps(0)[-2:] == study.steps(1)[-2:] == study.steps(2)[-2:] == [6, 8]


def test_a_short_run_writes_none(tmp_path, monkeypatch):
    study = Small(tmp_path, "additive", "ot", emulate=True)
    study.train(checkpoint_every=None)
    monkeypatch.setattr(checkpointer, "POLL_STEPS", 1)
    study.crash(15)
    assert study.written() == []


def predicted(study, party=0):
    return (study.output(party) / "predictions.csv").read_text()


def probabilities(study):
    return np.loadtxt(study.output(0) / "predictions.csv", delimiter=",", skiprows=1, usecols=-1)


def test_predictions_are_saved_once_each_and_only_at_their_recipient(tmp_path, monkeypatch, often):
    study = Small(tmp_path, "additive", "ot", emulate=True)
    study.finish()
    study.predict([0])
    monkeypatch.setattr(architecture.Architecture, "rows_at_once", 4)
    monkeypatch.setattr(steps, "BATCHES_AT_ONCE", 1)
    unbroken, text = study.finish(), predicted(study)
    study.crash(5)
    study.crash(9)
    for party, rows in ((0, [8] * 4), (1, [])):
        saved = [files.read(path).tensors.values() for path in study.checkpoints(party)]
        assert [len(x) for tensors in saved for x in tensors if x.ndim] == rows
    study.checkpoints(0)[2].write_bytes(b"")  # which the one after it needs
    report = study.finish()
    assert (report["resumed_from"], report["rows"], predicted(study)) == (4, ROWS, text)
    assert opened(report)["predictions"] == opened(unbroken)["predictions"] == 10
    assert (study.output(0) / "model.shares").exists()


def test_batches_that_run_together_take_fewer_rounds_and_resume(tmp_path, monkeypatch, often):
    study = Small(tmp_path)
    study.train(max_steps=1)
    study.finish()
    study.predict([0])
    monkeypatch.setattr(architecture.Architecture, "rows_at_once", 2)
    together, expected = study.finish(), probabilities(study)
    plan = plan_study(tmp_path, Link(), Sizes())
    assert plan["rounds"] == together["rounds"]
    study.crash(17)
    assert (study.finish()["resumed_from"], study.logs[0].steps) == (9, [10, 18, 20])
    np.testing.assert_allclose(probabilities(study), expected, atol=1e-4)
    monkeypatch.setattr(steps, "BATCHES_AT_ONCE", 1)
    assert (
        study.finish()["phases"]["predict"]["rounds"] > 4 * together["phases"]["predict"]["rounds"]
    )
    np.testing.assert_allclose(probabilities(study), expected, atol=1e-4)


@pytest.mark.slow
def test_a_committed_prediction_that_resumed_has_a_receipt_for_all_rows(
    tmp_path, monkeypatch, often
):
    study = Small(tmp_path)
    study.edit("job.yaml", commit=True)
    study.crash(5)
    assert study.finish()["resumed_from"] == 4
    study.predict([0])
    monkeypatch.setattr(architecture.Architecture, "rows_at_once", 4)
    monkeypatch.setattr(steps, "BATCHES_AT_ONCE", 1)
    study.crash(5)
    assert study.finish()["resumed_from"] == 4
    receipt = receipts.decode((study.output(0) / "receipt.json").read_bytes(), "the receipt")
    (record,) = receipt.statement.outputs
    assert [item.shape[0] for item in record.items] == [ROWS]


def importing(study, table, model, data, **job):
    """Party 0 has the examples, and party 1 the model."""
    name = job.get("task", "train")
    study.edit("party0.yaml", inputs={name: write(study.folder / "table0", table).name})
    study.edit("party1.yaml", inputs={"model": model})
    job = {"model": {"kind": "imported", "owner": 1}, **job}
    study.edit("job.yaml", data={"owners": [0], **data}, **job)


def test_generation_resumes_unless_the_named_model_has_moved_on(tmp_path, monkeypatch, often):
    study = Small(tmp_path / "study", "additive", "ot", emulate=True)
    hub.save(folder := tmp_path / "a", "gpt2")
    monkeypatch.setattr(steps, "BATCHES_AT_ONCE", 1)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder)
    job = {"predict": {"batch_size": 1, "max_new_tokens": 2}, "reveal": {"predictions": [0]}}
    data = {"text": "prompt", "max_tokens": 4, "truncate": True}
    importing(study, {"prompt": TEXTS[:3]}, "some/gpt2", data, task="predict", train=None, **job)
    study.crash(3)
    folder = folder.rename(tmp_path / "b")
    assert study.finish()["resumed_from"] is None
    assert "the model has another revision" in study.said(1)
    text, folder = predicted(study), folder.rename(tmp_path / "a")
    study.crash(3)
    assert (study.finish()["resumed_from"], predicted(study)) == (2, text)


def test_frozen_weights_are_not_saved_and_so_must_not_change(tmp_path):
    study, path = Small(tmp_path, "additive", "ot", emulate=True), tmp_path / "m/model.onnx"
    dice = np.random.default_rng(2)
    weights = {"trunk": dice.normal(size=(3, 50)), "head": dice.normal(size=(50, 2)) / 9}
    onnx_file(path, "h = MatMul(x, trunk) r = Relu(h) y = MatMul(r, head)", **weights)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    table = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": Y}
    importing(study, table, "m/model.onnx", {"label": "y"})
    frozen = {"kind": "imported", "owner": 1, "freeze": ["trunk."]}
    study.edit("job.yaml", model=frozen, reveal={"metrics": [0]})
    unbroken = study.finish()
    study.crash(7)
    assert sum(x.size for x in files.read(study.checkpoints(0)[-1]).tensors.values()) == 100 + 1
    content = (tmp_path / "m/w").read_bytes()
    (tmp_path / "m/w").write_bytes(bytes(4) + content[4:])
    study.crash(1)
    assert "this party's input has changed since: model" in study.said(1)
    (tmp_path / "m/w").write_bytes(content)
    report = study.finish()
    assert (report["resumed_from"], report["metrics"]) == (6, unbroken["metrics"])


@pytest.mark.parametrize("emulate", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_split_network_resumes_training_and_predicting(tmp_path, monkeypatch, emulate, often):
    study = Small(tmp_path, "paillier", emulate=emulate)
    model = {"kind": "split", "bottom": [{"linear": 2}], "interactive": {"size": 3}}
    study.edit("job.yaml", model=model, reveal={"metrics": [0], "stopping": True})
    study.allow_leaks()
    study.edit_parties(threads=1)
    study.train(max_steps=1, stop_below=0.01)
    study.finish()
    for party in (0, 1):
        (study.output(party) / "model.shares").rename(tmp_path / f"{party}.start")
    study.tables("train", model="{}.start")
    study.train(epochs=2, optimizer="adam", schedule="cosine", stop_below=0.01)
    unbroken = study.finish()
    study.crash(3)
    study.crash(8)
    report = study.finish()
    assert (report["resumed_from"], opened(report)) == (6, opened(unbroken))
    assert report["metrics"]["loss"] == pytest.approx(unbroken["metrics"]["loss"], abs=1e-3)

    study.predict([0])
    monkeypatch.setattr("mpcnet.models.split.design.Design.rows_at_once", 8)
    study.finish()
    table = np.loadtxt(predicted(study).splitlines()[1:], delimiter=",")
    study.crash(5)
    assert study.finish()["resumed_from"] == 4
    again = np.loadtxt(predicted(study).splitlines()[1:], delimiter=",")
    np.testing.assert_allclose(again, table, atol=1e-4)


@pytest.mark.parametrize("setup", ["replicated", "additive2", "fantastic4"])
def test_a_state_comes_back_with_its_types_scales_and_bounds(setup):
    def program(party):
        x = party.input("x", 0)
        state = {0: (x > 0, x.fixed.shifted(-3)), "plain": [None, 0.1, 1 << 70, np.arange(2)]}
        tree, tensors = states.flatten(state)
        back = states.restore(json.loads(json.dumps(tree)), tensors)
        assert repr(back) == repr(state)
        flags, fixed = back[0]
        assert (fixed.scale, fixed.bound) == (23, x.fixed.bound)
        return flags.reveal().tolist(), fixed.reveal([0, 1], "x")

    flags, words = run_program(setup, program, [{"x": [-1.0, 2.0]}]).results[0]
    assert (flags, words.tolist()) == ([False, True], [-1 << 20, 2 << 20])
