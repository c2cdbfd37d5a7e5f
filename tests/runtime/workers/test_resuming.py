"""A run goes on from a checkpoint with another number of workers."""

import numpy as np
import pytest
from scipy.special import expit
from support.resuming import ROWS, Small, X
from support.thread_workers import on_threads

from mpcnet.commitments import receipts
from mpcnet.ml import steps
from mpcnet.models import architecture
from mpcnet.models.checkpoints import checkpointer
from mpcnet.runtime.workers import attempts


@pytest.fixture(autouse=True)
def _threads_that_save_often(monkeypatch):
    on_threads(monkeypatch)
    monkeypatch.setattr(attempts.gc, "unfreeze", lambda: None)
    for name, value in (("SECONDS", 0), ("SLOWNESS", 0), ("POLL_STEPS", 2)):
        monkeypatch.setattr(checkpointer, name, value)


def test_training_ends_in_one_workers_model(tmp_path):
    study = Small(tmp_path, "additive", "ot", emulate=True)
    study.train(epochs=2, batch_size=7, momentum=0.9, balanced=True)
    study.finish()
    unbroken = study.model()
    for workers, step in ((3, 3), (1, 7)):
        study.edit("job.yaml", workers=workers)
        study.crash(step)
    study.edit("job.yaml", workers=2)
    assert study.finish()["resumed_from"] == 6
    np.testing.assert_allclose(study.model(), unbroken, atol=1e-4)


@pytest.mark.parametrize("commit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_prediction_is_made_once_and_in_its_place(tmp_path, monkeypatch, commit):
    study = Small(tmp_path) if commit else Small(tmp_path, "additive", "ot", emulate=True)
    study.edit("job.yaml", commit=commit)
    study.train(epochs=1)
    study.finish()
    bias, *weights = study.model()
    study.predict([0])
    monkeypatch.setattr(architecture.Architecture, "rows_at_once", 3)
    monkeypatch.setattr(steps, "BATCHES_AT_ONCE", 1)
    for workers, step in ((3, 6), (1, 8)):
        study.edit("job.yaml", workers=workers)
        study.crash(step)
    study.edit("job.yaml", workers=2)
    report = study.finish()
    assert (report["resumed_from"], study.logs[0].steps) == (7, [9, 11, 13, 14])
    opened = [x["shape"][0] * x["times"] for x in report["revealed"] if x["what"] == "predictions"]
    assert sum(opened) == ROWS
    table = np.genfromtxt(study.output(0) / "predictions.csv", delimiter=",", names=True)
    np.testing.assert_allclose(table["p_1"], expit(X @ weights + bias), atol=2e-4)
    if commit:
        receipt = receipts.decode((study.output(0) / "receipt.json").read_bytes(), "the receipt")
        assert [x.shape[0] for x in receipt.statement.outputs[0].items] == [ROWS]
