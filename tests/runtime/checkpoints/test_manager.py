"""Which checkpoint a run goes on from, and what becomes of the others."""

import errno
import json
import os
import shutil
import sys

import numpy as np
import pytest
from support.resuming import Small

from mpcnet.config.job_file import load_job
from mpcnet.errors import BusyError, IntegrityError, OutputError, PeerError
from mpcnet.net import identity
from mpcnet.runtime import outputs, runner
from mpcnet.runtime.checkpoints import files
from mpcnet.runtime.checkpoints.binding import Binding
from mpcnet.runtime.offline import offline_party
from mpcnet.runtime.runner import Finished


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A study that failed after step 7, and the model of an unbroken run."""
    study = Small(tmp_path_factory.mktemp("made"), "additive", "ot", emulate=True)
    study.finish()
    model = study.model()
    shutil.rmtree(study.folder / "out")
    study.crash(7)
    return study, model


@pytest.fixture
def study(made, tmp_path):
    study = Small.__new__(Small)
    vars(study).update(vars(made[0]), folder=shutil.copytree(made[0].folder, tmp_path / "study"))
    study.unbroken = made[1]
    return study


def damage(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_a_run_goes_on_from_the_newest_and_the_next_from_the_start(study):
    assert study.steps(0) == study.steps(1) == [2, 4, 6]
    for path in study.checkpoints(0):
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    study.train(checkpoint_every=5)
    assert study.finish()["resumed_from"] == 6
    assert study.logs[0].steps == list(range(7, 16))
    assert study.said(1) == "resuming from the checkpoint of step 6; --restart starts over"
    assert np.array_equal(study.model(), study.unbroken)
    assert not list(study.folder.glob("out/*/checkpoints"))
    assert (study.finish()["resumed_from"], study.said(0)) == (None, "")


def test_only_the_two_newest_that_all_hold_and_later_ones_are_kept(study):
    study.checkpoints(1)[-1].unlink()
    study.crash(5)
    assert (study.steps(0), study.steps(1)) == ([2, 4, 6], [2, 4])
    study.crash(13)
    assert study.steps(0) == study.steps(1) == [8, 10, 12]


def test_a_step_that_two_attempts_wrote_is_not_mixed_up(study):
    study.checkpoints(1)[-1].unlink()
    first = study.checkpoints(0)[-1]
    study.crash(7)
    (second,) = set(study.checkpoints(0)[-2:]) - {first}
    second.unlink()
    assert study.steps(0) == study.steps(1) == [2, 4, 6]
    assert study.finish()["resumed_from"] == 4


@pytest.mark.parametrize("harm", [damage, lambda path: os.truncate(path, 100)])
def test_a_damaged_one_gives_way_to_the_one_before(study, harm):
    harm(path := study.checkpoints(1)[-1])
    assert study.finish()["resumed_from"] == 4
    assert f"{path} is damaged" in study.said(1)
    assert np.array_equal(study.model(), study.unbroken)


@pytest.mark.parametrize("change", [('["epochs", 1]', '["epochs", 2]'), ('["0", 20', '["0", 21')])
def test_a_state_that_does_not_fit_is_refused(study, change):
    header, tensors = files.read(path := study.checkpoints(0)[-1])
    changed = json.loads(json.dumps(header.model_dump()).replace(*change))
    path.write_bytes(files.FORMAT.encode(changed, tensors))
    error, _ = study.run()
    assert type(error) is IntegrityError
    assert f"{path} holds no state of this job" in str(error)


def test_a_restart_at_one_party_holds_for_all_and_for_later_attempts(study):
    study.crash(1, restart=[1])
    for party in (0, 1):
        assert "starting over, as party 1 (lab) was given --restart" in study.said(party)
        assert study.steps(party) == [2, 4, 6]
    assert (study.finish()["resumed_from"], study.said(0)) == (None, "")
    assert not list(study.folder.glob("out/*/checkpoints"))


def other_job(study):
    study.train(learning_rate=0.2)


def other_data(study):
    path = study.folder / "table1.csv"
    path.write_text(path.read_text().replace("1", "2", 1))


def other_reading(study):
    study.edit("party1.yaml", inputs={"train": {"path": "table1.csv", "ignore": "d"}})


def other_roster(study):
    paths = [study.folder / f"certs/party0.{ending}" for ending in ("key", "pem")]
    for path in paths:
        path.unlink()
    identity.generate(0, *paths)


def other_party(study):
    study.edit("party0.yaml", output="out/party1")
    study.edit("party1.yaml", output="out/party0")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (other_job, "they are of another job, which differs in train.learning_rate;"),
        (other_data, "this party's input has changed since: train;"),
        (other_reading, "this party's input has changed since: train;"),
        (other_roster, "they were made with other parties or certificates;"),
        (other_party, "they are those of party 0;"),
    ],
)
def test_those_of_anything_else_are_not_used_and_stay(study, change, reason):
    before = study.checkpoints(0), study.checkpoints(1)
    change(study)
    assert study.finish()["resumed_from"] is None
    assert f"up to step 6, are not used, as {reason}" in study.said(1)
    assert (study.checkpoints(0), study.checkpoints(1)) == before


@pytest.mark.parametrize("restart", [[], [0]])
def test_a_job_resumes_once_a_changed_file_is_put_back(study, restart):
    folder = study.checkpoints(0)[0].parent
    other_data(study)
    study.crash(3, restart=restart)
    assert study.finish()["resumed_from"] == 2
    assert f"MB of checkpoints of other runs stay in {folder.parent} ({folder.name})" in study.said(
        0
    )
    study.tables("train")
    assert study.finish()["resumed_from"] == 6
    assert np.array_equal(study.model(), study.unbroken)
    assert not list(study.folder.glob("out/*/checkpoints"))


def test_the_number_of_workers_does_not_make_another_job(study):
    study.edit("job.yaml", workers=2)
    own, endpoint = runner.locate(0, study.folder / "party0.yaml", None)
    binding = Binding.of(load_job(study.folder / "job.yaml"), own, endpoint, "emulated")
    assert binding.misfit(files.read(study.checkpoints(0)[-1]).header.binding) is None


def test_a_job_resumes_after_another_has_run_in_its_folder(study):
    other_job(study)
    study.finish(restart=[0])
    study.train()
    assert study.finish()["resumed_from"] == 6


def test_a_real_run_never_takes_an_emulated_ones(study):
    study.emulate = False
    study.edit("job.yaml", train={"epochs": 1, "max_steps": 1, "optimizer": "sgd"})
    study.crash(1)
    assert "are not used, as they were made under emulated" in study.said(0)


def test_a_peer_whose_data_changed_is_only_said_to_lack_them(study):
    other_data(study)
    study.crash(1)
    assert study.said(0) == (
        "starting from the beginning, as no checkpoint is common to all: party 0 (clinic) has one "
        "of step 6, and party 1 (lab) lacks it, or cannot use it and says why"
    )
    study.tables("train")
    assert study.finish()["resumed_from"] == 6


def test_a_folder_that_no_run_made_is_left_alone(study):
    """As on a disk that is mounted there. Only a run's own folder goes once it is empty."""
    root = study.output(0) / "checkpoints"
    for name in ("lost+found", "0123456789abcdef"):
        (root / name).mkdir()
    assert study.finish()["resumed_from"] == 6
    assert [path.name for path in root.iterdir()] == ["lost+found"]


def test_a_second_process_is_refused_and_changes_nothing(study):
    folder = study.checkpoints(0)[0].parent
    (folder / ".partial-abc").write_bytes(b"being written")
    before, holder = set(folder.iterdir()), files.Folder(folder)
    (error,) = study.run(parties=[0])
    holder.close()
    assert type(error) is BusyError
    assert set(folder.iterdir()) == before
    study.crash(7)
    assert not (folder / ".partial-abc").exists()


@pytest.mark.parametrize(
    "failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()]
)
def test_a_write_that_fails_leaves_the_last_checkpoint_whole(study, monkeypatch, failure):
    write = type(files.FORMAT).write

    def half(self, file, header, tensors):
        write(self, file, header, tensors)
        if header["binding"]["party"] == 1:
            file.truncate(200)
            raise failure

    with monkeypatch.context() as patch:
        patch.setattr(type(files.FORMAT), "write", half)
        peer, own = study.run()
    assert isinstance(peer, PeerError)
    if isinstance(failure, OSError):
        assert (type(own), own.status) == (OutputError, 2)
        assert "cannot write checkpoints in" in str(own)
        assert "No space left on device" in str(own)
        assert str(peer) == "party 1 (lab) stopped because it cannot write its results"
    assert sorted(study.checkpoints(1)[0].parent.iterdir()) == study.checkpoints(1)
    assert study.finish()["resumed_from"] == 6
    assert np.array_equal(study.model(), study.unbroken)


def test_they_stay_at_a_party_that_finished_until_all_have(study, monkeypatch):
    write = outputs.write_outputs

    def fails_at_one(folder, *arguments):
        if folder == study.output(1):
            raise OutputError("no room")
        return write(folder, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write_outputs", fails_at_one)
        assert list(map(type, study.run())) == [Finished, OutputError]
    assert "the results are written, but party 1 (lab) stopped" in study.said(0)
    assert study.finish()["resumed_from"] == 14


def test_an_input_that_changes_while_it_is_read_is_refused(study, monkeypatch):
    load = runner.load_task

    def overtaken(job, own):
        loaded = load(job, own)
        os.utime(own.inputs["train"], (0, 0))
        return loaded

    monkeypatch.setattr(runner, "load_task", overtaken)
    monkeypatch.setattr(runner, "PATIENCE", 0.01)
    assert "table0.csv changed while it was being read" in str(study.run(parties=[0])[0])


def test_the_dealer_can_ask_for_a_restart(tmp_path):
    study = Small(tmp_path, "additive", emulate=True)
    study.crash(3)
    report = study.finish(restart=[2])
    assert (report["resumed_from"], report["restarted_by"]) == (None, [2])


@pytest.mark.parametrize("refilled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_from_a_store_resumes_with_no_dealer(tmp_path, monkeypatch, refilled):
    monkeypatch.setattr("sys.stdout", sys.stdout)  # dry runs in threads mix it up
    monkeypatch.setattr("mpcnet.preproc.store.drawing.MIN_STRIDE", 1)
    study = Small(tmp_path, "additive")
    study.train(epochs=1)
    study.finish()
    unbroken = study.model()
    study.run(function=offline_party)
    study.crash(3, parties=[0, 1])
    if refilled:
        study.run(function=offline_party)
    report = study.finish(parties=[0, 1])
    assert report["resumed_from"] == 2
    assert np.abs(study.model() - unbroken).max() < 1e-3
    assert (report["material"]["made_on_the_fly"] == 0) == refilled
    assert ("made for the whole job" if refilled else "used a part of the store") in study.said(0)
