"""What `mpcnet check` says of workers."""

import os
import socket

import pytest
from support.processes import Study

from mpcnet.config.party_file import load_party
from mpcnet.runtime.check import checking
from mpcnet.runtime.check.report import Report
from mpcnet.runtime.check.workers import check_workers
from mpcnet.runtime.workers import ray_pool


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    return Study(tmp_path)


def checked(study, workers, **keys):
    study.edit("party0.yaml", **keys)
    own, shown = load_party(study.folder / "party0.yaml", 0), []
    check_workers(workers, own, own.endpoint(), Report(0, lambda *x: shown.append(" ".join(x))))
    return "\n".join(shown)


def test_the_command_checks_them(study):
    study.edit("job.yaml", workers=2)
    shown, paths = [], (study.folder / "party2.yaml", study.folder / "job.yaml")
    checking.check_party(2, *paths, 0, Report(2, lambda *line: shown.append(line)))
    assert ("ok", "workers", "2 will run on this machine") in shown


def test_more_threads_than_cores_get_a_warning(study):
    assert checked(study, 1) == ""
    assert checked(study, 2, threads=2) == "ok workers 2 will run on this machine"
    assert checked(study, 3).startswith("warning workers `workers` × `threads` is 6, and this")


def test_ports_that_are_taken_get_a_warning(study):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "warning worker ports fewer" in checked(study, 2, lane_ports=f"{port - 1}-{port}")
        assert "ok worker ports" in checked(study, 2, lane_ports=f"{port - 20}-{port}")


def test_peers_on_other_hosts_need_a_range(study):
    path = study.folder / "party0.yaml"
    path.write_text(
        path.read_text().replace('lab, address: "127.0.0.1', 'lab, address: "192.0.2.7')
    )
    assert "warning worker ports peers must be able to reach any port" in checked(study, 2)


def test_a_cluster_must_answer(study, monkeypatch):
    monkeypatch.setattr(ray_pool, "find_spec", lambda name: True)
    with socket.socket() as head:
        head.bind(("127.0.0.1", 0))
        cluster = {"ray": f"127.0.0.1:{head.getsockname()[1]}"}
        assert "`cluster` is not used" in checked(study, 1, cluster=cluster)
        assert checked(study, 64).startswith("error workers no Ray cluster answers")
        head.listen()
        assert checked(study, 64).startswith("ok workers 64 will run on Ray")
