"""Who is named, and with what status, when a run fails."""

import os
import signal
import socket
import sys

import numpy as np
import pytest
import yaml
from support.marks import slow
from support.processes import alive, finish, mpcnet, read_until, recorded_pids, run, wait_until

from mpcnet.net import identity

ENDLESS = """
    import os, pathlib

    def main(party):
        pathlib.Path(f"{party.id}.pid").write_text(str(os.getpid()))
        x = party.input("x", owner=0)
        while True:
            (x * x).reveal()
"""


@pytest.fixture
def endless(study):
    study.use_program(ENDLESS)
    np.save(study.folder / "x.npy", np.ones(2))
    study.edit("party0.yaml", inputs={"x": "x.npy"})
    return study


def spoil_a_cell(study, text):
    path = study.folder / "data/lab.csv"
    rows = [line.split(",") for line in path.read_text().splitlines()]
    rows[6][2] = text
    path.write_text("".join(",".join(row) + "\n" for row in rows))


def test_an_absent_party_is_named(study):
    study.edit_parties(timeout=4)
    for process in study.at_once(0, 1):
        finish(process).failed_with(3, "party 2 (helper)")


def test_a_party_with_an_unknown_certificate_is_named(study):
    study.edit_parties(timeout=4)
    identity.generate(2, study.folder / "new.key", study.folder / "new.pem")
    roster = yaml.safe_load((study.folder / "party2.yaml").read_text())["parties"]
    roster[2]["certificate"] = "new.pem"
    study.edit("party2.yaml", key="new.key", parties=roster)
    clinic, lab, helper = map(finish, study.at_once(0, 1, 2))
    clinic.failed_with(3, "party 2 (helper)", "certificate")
    lab.failed_with(3, "party 2 (helper)", "certificate")
    helper.failed_with(3, "certificate")


def test_a_difference_in_the_job_is_named_by_its_key(study):
    job = (study.folder / "job.yaml").read_text()
    (study.folder / "other.yaml").write_text(job + "train: {max_iter: 11}\n")
    peers = [study.party(0), study.party(2)]
    for process in peers:
        read_until(process, "waiting for")
    lab, clinic, helper = map(finish, [study.party(1, "--job", "other.yaml"), *peers])
    clinic.failed_with(3, "train.max_iter", "party 1 (lab)")
    helper.failed_with(3, "train.max_iter", "party 1 (lab)")
    lab.failed_with(3, "train.max_iter")
    assert not study.written()


def test_a_killed_party_is_named_by_both_others(endless):
    endless.edit_parties(timeout=1000)  # so only the closed connection can end them in time
    clinic, lab, helper = endless.parties()
    recorded_pids(endless.folder, 3)
    helper.kill()
    for process in (clinic, lab):
        finish(process).failed_with(3, "party 2 (helper)")
    assert not endless.written()


def test_a_bad_cell_is_named_at_its_owner_alone(study):
    spoil_a_cell(study, "confidential")
    peers = [study.party(0), study.party(2)]
    for process in peers:
        read_until(process, "waiting for")
    lab = finish(study.party(1))
    lab.failed_with(2, "lab.csv", "row 7", "texture_error")
    assert "confidential" not in lab.err + lab.out
    for peer in map(finish, peers):
        peer.failed_with(3, "party 1 (lab)", "its input failed")
        assert not any(word in peer.err for word in ("lab.csv", "row", "texture"))


@pytest.mark.parametrize("cell", ["1e300", *slow("NaN", "inf")])
def test_local_shows_the_root_cause(study, cell):
    spoil_a_cell(study, cell)
    study.local().failed_with(2, "party 1 (lab)", "lab.csv", "row 7", "texture_error")


def test_a_dealer_with_inputs_is_refused(dealt):
    dealt.edit("party2.yaml", inputs={"train": "data/lab.csv"})
    dealt.local().failed_with(2, "party 2 (dealer)", "inputs", "dealer brings no data")


def test_a_bad_job_is_shown_at_once_and_ctrl_c_ends_the_wait_to_tell_peers(study):
    study.edit("job.yaml", trian={})
    process = study.party(0)
    assert "trian" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    ended = finish(process)
    assert ended.status in (2, 130)  # 130 only if the signal came before the wait began
    assert ended.err == ""


def test_a_port_in_use_is_this_partys_fault(study):
    with socket.create_server(study.address(0)):
        finish(study.party(0)).failed_with(2, str(study.address(0)[1]))


def test_local_checks_the_study_before_it_starts(study, tmp_path):
    mpcnet("local", cwd=tmp_path).failed_with(2, "job.yaml", "mpcnet init")
    study.local("--network", "wifi").failed_with(2, "'wifi'", "loopback, lan, wan")
    study.edit("party2.yaml", output="out/party0")
    study.local().failed_with(2, "party0.yaml", "party2.yaml", "output")


def test_ctrl_c_at_a_party_ends_its_peers(endless):
    clinic, lab, helper = endless.parties()
    recorded_pids(endless.folder, 3)
    lab.send_signal(signal.SIGINT)
    ended = finish(lab)
    assert (ended.status, ended.err) == (130, "")
    for process in (clinic, helper):
        finish(process).failed_with(3, "party 1 (lab)")


def test_ctrl_c_at_local_leaves_no_process(endless):
    process = endless.start("local", start_new_session=True)
    pids = recorded_pids(endless.folder, 3)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    ended = finish(process)
    assert (ended.status, ended.err) == (130, "")
    assert not any(map(alive, pids))


def test_killing_local_leaves_no_process(endless):
    process = endless.start("local")
    pids = recorded_pids(endless.folder, 3)
    process.kill()
    assert wait_until(lambda: not any(map(alive, pids)))


def test_local_names_a_killed_party(endless):
    process = endless.start("local")
    pids = recorded_pids(endless.folder, 3)
    os.kill(pids[2], signal.SIGKILL)
    finish(process).failed_with(3, "mpcnet: party 2 (helper) was ended by signal 9")
    assert not any(map(alive, pids))


def test_an_internal_error_shows_no_variables(study):
    (study.folder / "faulty.py").write_text(
        "from mpcnet.cli import main\n"
        "from mpcnet.runtime import runner\n"
        "def fault(*_):\n"
        "    cell = 'CONFIDENTIAL'.lower()\n"
        "    raise ZeroDivisionError\n"
        "runner.load_party = fault\n"
        "main()\n"
    )
    ended = run([sys.executable, "faulty.py", "party", "--id", 0], study.folder)
    assert ended.status == 1
    assert "ZeroDivisionError" in ended.err
    assert "confidential" not in ended.err
