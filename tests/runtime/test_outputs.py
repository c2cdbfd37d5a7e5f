import errno
import itertools
import os
import shutil

import pytest
from support.formats import FIXTURES
from support.resuming import Small

from mpcnet.config.tasks import TASKS
from mpcnet.errors import OutputError, PeerError
from mpcnet.runtime import runner
from mpcnet.runtime.outputs import claimed, prepare, write_outputs

FIRST = {"report.json": b"1", "model.shares": b"shares 1", "model.safetensors": b"model 1"}
SECOND = {"report.json": b"2", "result.npz": b"result 2"}


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_a_first_run_leaves_just_its_private_files(tmp_path):
    folder = tmp_path / "out" / "party0"
    prepare(folder)
    assert os.listdir(folder) == []
    assert write_outputs(folder, FIRST) is None
    assert content(folder) == FIRST
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}


def test_what_a_killed_run_had_staged_is_removed(tmp_path):
    (tmp_path / ".partial-abc").mkdir()
    (tmp_path / ".partial-abc/model.shares").write_bytes(b"half")
    prepare(tmp_path)
    assert os.listdir(tmp_path) == []


def test_an_audit_keeps_what_it_explains_and_goes_with_the_next_run(tmp_path):
    used = dict.fromkeys(["model.shares", "predictions.csv", "receipt.json"], b"1")
    write_outputs(tmp_path, {**used, "report.json": b"1"})
    audit = dict.fromkeys(["report.json", "audit.csv", "audit.png"], b"2")
    write_outputs(tmp_path, audit, TASKS["audit"].keeps)
    assert content(tmp_path) == {**used, **audit, "earlier/1/report.json": b"1"}
    assert content(write_outputs(tmp_path, SECOND)) == {**used, **audit}


def test_the_run_before_moves_aside_whole_and_other_files_stay(tmp_path):
    write_outputs(tmp_path, FIRST)
    (tmp_path / "notes.txt").write_bytes(b"mine")
    assert write_outputs(tmp_path, SECOND) == tmp_path / "earlier" / "1"
    earlier = {f"earlier/1/{name}": data for name, data in FIRST.items()}
    assert content(tmp_path) == {**SECOND, **earlier, "notes.txt": b"mine"}
    (tmp_path / "earlier" / "1").rename(tmp_path / "earlier" / "9")
    (tmp_path / "earlier" / "best").mkdir()
    assert write_outputs(tmp_path, FIRST) == tmp_path / "earlier" / "10"
    assert content(tmp_path / "earlier" / "10") == SECOND


def test_a_report_only_ever_lies_beside_its_own_results(tmp_path, monkeypatch):
    write_outputs(tmp_path, FIRST)
    rename, seen = os.rename, []

    def watched(source, target):
        rename(source, target)
        seen.append({path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()})

    monkeypatch.setattr(os, "rename", watched)
    write_outputs(tmp_path, SECOND)
    assert [state for state in seen if "report.json" in state] == [SECOND]


@pytest.mark.parametrize("call", ["fsync", "rename", "mkdir"])
def test_a_full_disk_at_any_step_loses_nothing(tmp_path, monkeypatch, call):
    real, failures = getattr(os, call), 0
    for step in range(8):
        folder, calls = tmp_path / str(step), itertools.count()
        write_outputs(folder, FIRST)

        def failing(*args, calls=calls, step=step):
            if next(calls) == step:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            try:
                write_outputs(folder, SECOND)
            except OutputError:
                failures += 1
                assert content(folder) == FIRST
    assert failures >= 3


@pytest.mark.parametrize(
    ("blocker", "folder"), [("out", "out"), ("out", "out/party0"), ("earlier", ".")]
)
def test_a_file_in_the_way_is_found_before_the_run(tmp_path, blocker, folder):
    (tmp_path / blocker).write_bytes(b"mine")
    with pytest.raises(OutputError, match="a file stands where"):
        prepare(tmp_path / folder)
    assert content(tmp_path) == {blocker: b"mine"}


def test_a_name_cannot_leave_the_folder(tmp_path):
    with pytest.raises(ValueError, match="not a name"):
        write_outputs(tmp_path / "out", {"../report.json": b""})


def test_parties_that_share_a_folder_compute_and_write_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "PATIENCE", 0.2)
    study = Small(tmp_path, emulate=True)
    (tmp_path / "link").symlink_to("out")
    (tmp_path / "out").mkdir()
    for party, spelling in enumerate(["out", "link", "certs/../out"]):
        study.edit(f"party{party}.yaml", output=spelling, timeout=1)
    errors = study.run()
    assert all(isinstance(error, OutputError | PeerError) for error in errors)
    assert any("give each party an `output` of its own" in str(error) for error in errors)
    assert [log.steps for log in study.logs] == [[]] * 3
    assert os.listdir(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("replicated/report.json", "report.json"),
        ("replicated/model0.shares", "model.shares"),
        ("paillier/model0.shares", "model.shares"),
    ],
)
def test_a_folder_with_another_partys_results_is_refused(tmp_path, source, name):
    shutil.copy(FIXTURES / source, tmp_path / name)
    with pytest.raises(OutputError, match=f"holds the {name} of party 0"), claimed(tmp_path, 1):
        pass
    with claimed(tmp_path, 0):
        pass
    assert os.listdir(tmp_path) == [name]


def test_a_claim_lasts_until_the_partys_last_process_leaves(tmp_path):
    (tmp_path / ".in-use-by-party0").mkdir()  # of one that was killed
    (tmp_path / "report.json").write_text("[not a report")
    with claimed(tmp_path, 0):
        with claimed(tmp_path, 0):
            pass
        with pytest.raises(OutputError, match="party 0 is using"), claimed(tmp_path, 1):
            pass
    with claimed(tmp_path, 1):
        pass
