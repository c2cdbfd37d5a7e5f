"""SIGTERM and SIGSTOP, at real processes of the command."""

import os
import signal
from contextlib import suppress

import pytest
from support.processes import Study, alive, finish, read_until, recorded_pids

PROGRAM = """
import os, pathlib, time

def main(party):
    try:
        pathlib.Path(f"{party.id}.pid").write_text(str(os.getpid()))
        while True:
            party.engine.channel.publish(None)
            time.sleep(0.05)
    finally:
        time.sleep(0.2)  # long enough for a second signal
        pathlib.Path(f"{party.id}.unwound").touch()
"""


@pytest.fixture
def study(tmp_path):
    with Study(tmp_path / "study", "additive", 2, "ot") as study:
        study.use_program(PROGRAM)
        yield study


def unwound(study):
    return len(list(study.folder.glob("*.unwound")))


@pytest.mark.slow
def test_sigterm_at_a_party_is_named_by_its_peer(study):
    clinic, lab = study.parties()
    recorded_pids(study.folder, 2)
    lab.terminate()
    finish(lab).failed_with(143, "stopped by SIGTERM")
    finish(clinic).failed_with(3, "party 1 (lab) was stopped with SIGTERM")
    assert (unwound(study), study.written()) == (2, [])


def test_local_tells_of_a_frozen_child_and_sigterm_unwinds_all(study):
    process = study.start("local")
    pids = recorded_pids(study.folder, 2)
    os.kill(pids[0], signal.SIGSTOP)
    read_until(process, "party 1 (lab): waiting for party 0 (clinic)")
    for pid in (process.pid, *pids):  # as systemd does
        with suppress(ProcessLookupError):  # `local` may have ended it already
            os.kill(pid, signal.SIGTERM)
    finish(process).failed_with(143, "stopped by SIGTERM")
    assert (unwound(study), study.written()) == (2, [])
    assert not any(map(alive, pids))


@pytest.mark.slow
def test_local_names_a_child_that_got_sigterm(study):
    process = study.start("local")
    os.kill(recorded_pids(study.folder, 2)[1], signal.SIGTERM)
    finish(process).failed_with(3, "party 1 (lab) was ended by signal 15")
    assert unwound(study) == 2
