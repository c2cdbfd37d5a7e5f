"""Checkpoints of format 1, which every later release must go on from."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.resuming import Small

from mpcnet.runtime.checkpoints import binding, files

FIXTURES = Path(__file__).parent / "fixtures/version1"


def weights(study):
    return study.model()


def predictions(study):
    return np.loadtxt(study.output(0) / "predictions.csv", delimiter=",", skiprows=1)


def loss(study):
    return study.report(0)["metrics"]["loss"]


@pytest.mark.parametrize(
    ("kind", "protocol", "inputs", "step", "result"),
    [
        ("training", "replicated", {"name": "train"}, 3, weights),
        ("predicting", "replicated", {"name": "predict", "model": "{}.shares"}, 4, predictions),
        ("split", "paillier", {"name": "train", "model": "{}.shares"}, 3, loss),
    ],
)
def test_format_1_is_resumed(tmp_path, monkeypatch, kind, protocol, inputs, step, result):
    # Certificates expire, so the files name none.
    monkeypatch.setattr(binding, "identity", SimpleNamespace(fingerprint=lambda _: "any"))
    study = Small(tmp_path, protocol, emulate=protocol == "paillier")
    study.tables(**inputs)
    shutil.copytree(FIXTURES / kind, tmp_path, dirs_exist_ok=True)
    study.upgrade()
    assert study.finish()["resumed_from"] == step
    resumed = result(study)
    assert study.finish()["resumed_from"] is None
    np.testing.assert_allclose(resumed, result(study), atol=1e-3)


def test_a_checkpoint_of_a_later_release_is_named_and_left(tmp_path):
    study = Small(tmp_path, "additive", "ot", emulate=True)
    study.train(max_steps=1)
    (path := study.output(0) / "checkpoints/run/step-1-a.shares").parent.mkdir(parents=True)
    path.write_bytes(files.Format(files.FORMAT.name, 2, "", "").encode({}, {}))
    assert study.finish()["resumed_from"] is None
    assert f"{path} has format version 2, and this mpcnet reads version 1" in study.said(0)
    assert path.exists()
