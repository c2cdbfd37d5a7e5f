"""`mpcnet check`. Most parties here are threads."""

import contextlib
import hashlib
import json
import shutil
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from support.certificates import FLAWED, issue
from support.processes import Study, finish, wait_until

from mpcnet.errors import IntegrityError
from mpcnet.net import identity, measurement, probe, sockets, terms
from mpcnet.observer import Observer
from mpcnet.runtime import runner
from mpcnet.runtime.check import checking
from mpcnet.runtime.check.report import Report
from mpcnet.runtime.offline import offline_party

LAB, CLINIC, HELPER = "party 1 (lab)", "party 0 (clinic)", "party 2 (helper)"


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(measurement, "MAX_BYTES", 1 << 18)
    monkeypatch.setattr(probe, "PAUSE", 0.03)
    monkeypatch.setattr(checking, "LITTLE_ROOM", 1)


@pytest.fixture
def pair(tmp_path):
    with Study(tmp_path, "additive", 2, "ot") as study:
        study.use_program("def main(party): pass")
        yield study


class Checked:
    def __init__(self, study, party, wait=20, job="job.yaml", ready=None):
        def show(*line):
            self.shown.append(line)
            if ready and line[1] == "port":
                ready.wait(120)

        self.shown = []
        report = Report(party, show)
        config = study.folder / f"party{party}.yaml"
        checking.check_party(party, config, study.folder / job, wait, report)
        document = report.document()
        self.status, self.peers = document["status"], document["peers"]

    def texts(self, level, subject=""):
        return [text for at, about, text in self.shown if at == level and about.startswith(subject)]

    def has(self, level, subject, *phrases):
        texts = self.texts(level, subject)
        assert any(all(p in text for p in phrases) for text in texts), self.shown


def together(study, parties=None, jobs=None, wait=20):
    """Checks that begin to call each other at the same time."""
    parties = parties or range(study.count)
    ready = threading.Barrier(len(parties))
    with ThreadPoolExecutor(4) as pool:
        started = [
            pool.submit(Checked, study, party, wait, (jobs or {}).get(party, "job.yaml"), ready)
            for party in parties
        ]
    return [each.result() for each in started]


def relist(study, party, peer, **changes):
    """Change what one party's file says of a peer."""
    name = f"party{party}.yaml"
    roster = yaml.safe_load((study.folder / name).read_text())["parties"]
    roster[peer] |= changes
    study.edit(name, parties=roster)


def fingerprint(path):
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(path.read_text())).digest().hex(":").upper()


def other_certificate(study):
    identity.generate(1, study.folder / "other.key", study.folder / "other.pem")
    return fingerprint(study.folder / "other.pem")


def reissue(study, party, days_from_now, monkeypatch):
    """A new identity, as `keygen` makes it on another day."""
    paths = [study.folder / f"certs/party{party}.{ending}" for ending in ("key", "pem")]
    for path in paths:
        path.unlink()
    with monkeypatch.context() as patch:
        day = datetime.now(UTC) + timedelta(days_from_now)
        patch.setattr(identity, "datetime", SimpleNamespace(now=lambda zone: day))
        identity.generate(party, *paths)


@contextlib.contextmanager
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_a_sound_study_is_measured_one_link_at_a_time_and_left_as_it_was(study, monkeypatch):
    before, measure = sorted(study.folder.rglob("*")), measurement.measure
    busy, overlaps, sent = set(), [], []

    async def watched(line, first):
        overlaps.append(threading.get_ident() in busy)
        busy.add(threading.get_ident())
        figures = await measure(line, first)
        busy.remove(threading.get_ident())
        sent.append(line.connection.sent)
        return figures

    monkeypatch.setattr(measurement, "measure", watched)
    checks = together(study)
    for party, checked in enumerate(checks):
        assert (checked.status, checked.texts("warning")) == (0, []), checked.shown
        assert [peer["id"] for peer in checked.peers] == [p for p in range(3) if p != party]
        assert all(peer["round_trip_seconds"] > 0 for peer in checked.peers)
    checks[0].has("ok", LAB, "round trip", "bit/s to it", "bit/s from it")
    assert checks[0].peers[0]["bits_per_second_to"] == checks[1].peers[0]["bits_per_second_from"]
    assert overlaps == [False] * 6
    assert max(sent) < measurement.MAX_BYTES + 10_000
    assert sorted(study.folder.rglob("*")) == before


def test_all_own_faults_are_found_at_once_and_peers_learn_only_their_kinds(study):
    table = study.folder / "data/lab.csv"
    header, rows = table.read_text().split("\n", 1)
    table.write_text(header + "\n" + rows.replace(",", ",confidential,", 40))
    (study.folder / "certs/party1.key").chmod(0o644)
    study.edit("party1.yaml", output="job.yaml/out")
    clinic, lab = together(study, [0, 1], wait=1)
    assert (clinic.status, lab.status) == (3, 2)
    lab.has("error", "data", "lab.csv")
    lab.has("error", "output", "a file stands")
    lab.has("warning", "key", "0644", "chmod 600")
    lab.has("ok", CLINIC, "round trip")
    for checked in (clinic, lab):
        checked.has("waiting", HELPER, "up to 1 s")
        checked.has("error", HELPER, "is not reached", "refused")
    clinic.has("error", LAB, "its own input and output")
    assert "confidential" not in str(clinic.shown + lab.shown)
    assert "lab.csv" not in str(clinic.shown)


def test_each_fault_of_a_table_and_each_notice_is_a_finding(study):
    table = study.folder / "data/lab.csv"
    table.write_text("patient,a,b\np1,1,oops\np2,,2\np3,3,3\n")
    first, second = Checked(study, 1, wait=0).texts("error", "data")
    assert "row 2, column 'b'" in first
    assert "row 3, column 'a'" in second
    table.write_text("patient,day\np1,2024-01-31\n")
    Checked(study, 1, wait=0).has("warning", "data", "days from 1970: 'day'")


def test_a_failed_integrity_check_outranks_the_rest(pair, monkeypatch):
    def load_task(job, own):
        raise IntegrityError("x.csv differs from its commitment")

    monkeypatch.setattr(checking, "load_task", load_task)
    pair.edit("party0.yaml", key="absent.key")
    checked = Checked(pair, 0, wait=0)
    assert checked.status == 4
    checked.has("error", "key", "cannot read the key")


def test_without_a_party_file_the_job_is_still_checked(pair):
    pair.edit("party0.yaml", timout=3)
    pair.edit("job.yaml", protocol="other")
    checked = Checked(pair, 0)
    assert [line[:2] for line in checked.shown] == [("error", "party file"), ("error", "job")]


def test_warnings_alone_are_status_0(pair, monkeypatch):
    reissue(pair, 1, -815, monkeypatch)
    monkeypatch.setattr(checking, "LITTLE_ROOM", 10**18)
    clinic, lab = together(pair)
    assert (clinic.status, lab.status) == (0, 0)
    day = f"{datetime.now(UTC) + timedelta(10):%Y-%m-%d}"
    clinic.has("warning", f"certificate of {LAB}", day, "ask its owner")
    lab.has("warning", f"certificate of {LAB}", day, "mpcnet keygen")
    lab.has("warning", "output", "which is little")


@pytest.mark.parametrize(("days", "phrase"), [(-900, "expired on"), (30, "is not valid before")])
def test_a_certificate_out_of_its_dates(pair, monkeypatch, days, phrase):
    reissue(pair, 1, days, monkeypatch)
    clinic, lab = together(pair)
    assert (clinic.status, lab.status) == (3, 2)
    clinic.has("error", LAB, "answers, but", phrase)
    lab.has("error", f"certificate of {LAB}", phrase, "mpcnet keygen")
    lab.has("error", CLINIC, "says that this party's certificate", phrase)


@pytest.mark.parametrize(("options", "cause"), FLAWED[2:4])
def test_a_certificate_for_one_role_only(pair, options, cause):
    issue(pair.folder / "certs/party1.key", pair.folder / "certs/party1.pem", **options)
    clinic, lab = together(pair)
    assert (clinic.status, lab.status) == (3, 2)
    for checked in (clinic, lab):
        checked.has("error", f"certificate of {LAB}", cause, "have it issued with")
    lab.has("error", CLINIC, "says that this party's certificate", cause)


def test_the_kernel_cache_is_tried(tmp_path, monkeypatch):
    blocked, shared, own = folders = [tmp_path / x for x in ("file/cache", "shared", "own")]
    blocked.parent.touch()
    shared.mkdir()
    shared.chmod(0o777)
    monkeypatch.setattr("mpcnet.kernels.cache.folders", lambda: folders)
    shown = []
    for _ in range(2):
        checking._check_kernel_cache(Report(0, lambda *line: shown.append(line)))
        folders.pop()
    assert [level for level, _, _ in shown] == ["ok", "warning"]
    assert f"stored in {own}" in shown[0][2]
    assert f"{blocked}: not a directory; {shared}: other users can write it" in shown[1][2]
    assert not list(own.iterdir())


def test_a_wrong_certificate_is_explained_on_both_sides(pair):
    stale, real = other_certificate(pair), fingerprint(pair.folder / "certs/party1.pem")
    relist(pair, 0, 1, certificate="other.pem")
    clinic, lab = together(pair)
    assert (clinic.status, lab.status) == (3, 3)
    clinic.has("error", LAB, f"certificate {real} answers", f"other.pem is {stale}")
    lab.has("error", CLINIC, f"for this party: {stale}", f"this party's is {real}")
    assert len(clinic.texts("error") + lab.texts("error")) == 2


def test_the_holder_of_a_wrong_certificate_is_not_told_the_job(pair, monkeypatch):
    other_certificate(pair)
    relist(pair, 0, 1, certificate="other.pem")
    heard = []

    class Overheard(probe.MessageStream):
        async def receive(self, *limit):
            heard.append(message := await super().receive(*limit))
            return message

    monkeypatch.setattr(probe, "MessageStream", Overheard)
    together(pair)
    assert {key for message in heard for key in message} == {"probe", "lists", "lapse"}


def test_peers_are_still_looked_for_without_a_usable_key_or_their_certificate(study):
    other_certificate(study)
    study.edit("party0.yaml", key="other.key")
    relist(study, 0, 2, certificate="absent.pem")
    clinic, *_ = together(study, wait=1)
    assert clinic.status == 2
    clinic.has("error", "key", "does not match")
    clinic.has("error", f"certificate of {HELPER}", "absent.pem")
    clinic.has("ok", LAB, "answers at")
    clinic.has("ok", HELPER, fingerprint(study.folder / "certs/party2.pem"))


def test_swapped_addresses(study):
    addresses = ["{}:{}".format(*study.address(party)) for party in range(3)]
    for peer in (1, 2):
        relist(study, 0, peer, address=addresses[3 - peer])
    clinic, lab, _ = together(study)
    clinic.has("error", LAB, f"the certificate of {HELPER} answers")
    lab.has("error", CLINIC, "cannot call this party", "another certificate answers")


@pytest.mark.parametrize("caller", [0, 1])
def test_one_direction_only_is_explained_on_both_sides(pair, caller):
    with closed_port() as nowhere:
        relist(pair, caller, 1 - caller, address=nowhere)
        checks = together(pair)
    checks[caller].has("error", "party", "but not the reverse", nowhere, "refused")
    checks[1 - caller].has("error", "party", "cannot call this party", nowhere, "refused")
    for checked in checks:
        checked.has("ok", "party ", "bit/s")


def test_every_difference_of_job_and_roster_is_named(study):
    job = yaml.safe_load((study.folder / "job.yaml").read_text())
    study.edit("job.yaml", train={"epochs": 10})
    job["train"] = {"epochs": 11, "seed": 7}
    (study.folder / "other.yaml").write_text(yaml.safe_dump(job))
    stale = other_certificate(study)
    relist(study, 1, 2, name="aide", certificate="other.pem")
    clinic, lab = together(study, [0, 1], {1: "other.yaml"}, wait=1)
    clinic.has("error", LAB, "job differs in train.epochs: it is 11 there and 10 here")
    lab.has("error", CLINIC, "job differs in train.seed: it is 0 there and 7 here")
    clinic.has("error", LAB, "roster differs in parties.2.name", "'aide' there")
    clinic.has("error", LAB, "roster differs in parties.2.certificate", stale)
    assert len(clinic.texts("error", LAB)) == 4


def test_another_version_and_a_peers_text_stays_inert(pair, monkeypatch):
    agenda = terms.agenda

    def newer(endpoint, *rest):
        sections = agenda(endpoint, *rest)
        if endpoint.id:
            sections[0] |= {"mpcnet version": "9.0", "\x1b[2J\nok": 1}
            sections[2] = {}
        return sections

    monkeypatch.setattr(terms, "agenda", newer)
    clinic, _ = together(pair)
    clinic.has("error", LAB, "version differs in mpcnet version: it is '9.0' there")
    assert [text.isprintable() for text in clinic.texts("error")] == [True, True]


@pytest.mark.parametrize(
    ("reply", "phrase"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "is not an mpcnet party"),
        (b"", "accepts the connection and closes it"),
        (None, "stays silent"),
    ],
)
def test_another_program_at_a_peers_address_or_on_the_own_port(pair, monkeypatch, reply, phrase):
    monkeypatch.setattr(probe, "CALL_SECONDS", 0.3 if reply is None else 5)

    def serve():
        with contextlib.suppress(OSError):
            while reply is not None:
                with server.accept()[0] as connection:
                    connection.recv(4096)
                    connection.sendall(reply)

    with socket.create_server(pair.address(1)) as server:
        threading.Thread(target=serve, daemon=True).start()
        Checked(pair, 0, wait=0).has("error", LAB, phrase)
        lab = Checked(pair, 1, wait=0)
        server.shutdown(socket.SHUT_RDWR)
    assert lab.status == 2
    lab.has("error", "port", "already in use", "another program")


@pytest.mark.parametrize(
    ("error", "phrase"),
    [
        (socket.gaierror(), "the host name is not known"),
        (TimeoutError(), "there is no answer"),
        (OSError(113, "No route to host"), "there is no route"),
    ],
)
def test_a_peer_out_of_reach(pair, monkeypatch, error, phrase):
    async def fail(*_):
        raise error

    monkeypatch.setattr(sockets, "resolve", fail)
    checked = Checked(pair, 0, wait=0)
    assert checked.status == 3
    checked.has("error", LAB, phrase)


def test_an_address_that_is_not_this_hosts_needs_listen(pair):
    host, port = pair.address(0)
    relist(pair, 0, 0, address="192.0.2.1:9100")  # never dialled: it is the party's own
    Checked(pair, 0, wait=0).has("error", "port", "192.0.2.1:9100", "`listen`", "0.0.0.0:9100")
    pair.edit("party0.yaml", listen=f"{host}:{port}")
    assert [checked.status for checked in together(pair)] == [0, 0]


def test_host_names_and_ipv6(pair):
    ports = [pair.address(party)[1] for party in (0, 1)]
    for party in (0, 1):
        relist(pair, party, 0, address=f"localhost:{ports[0]}")
        relist(pair, party, 1, address=f"[::1]:{ports[1]}")
    clinic, lab = together(pair)
    assert (clinic.status, lab.status) == (0, 0)
    lab.has("ok", "port", f"[::1]:{ports[1]}")


def test_a_name_that_means_loopback_at_its_own_host_gets_a_warning(pair, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
    relist(pair, 0, 0, address=f"clinic.example.org:{pair.address(0)[1]}")
    Checked(pair, 0, wait=0).has("warning", "port", "clinic.example.org", "listen")


GATED = """
    import time
    from pathlib import Path

    def main(party):
        x = party.input("x", 0)
        Path({folder!r}, f"{{party.id}}.running").touch()
        while not Path({folder!r}, "go").exists():
            time.sleep(0.02)
        return (x * x).reveal()
"""


def test_no_check_disturbs_a_party_that_waits_or_runs(study):
    folder = study.folder
    study.use_program(GATED.format(folder=str(folder)))
    np.save(folder / "x.npy", [3.0])
    study.edit("party0.yaml", inputs={"x": "x.npy"})
    (folder / "other.yaml").write_text((folder / "job.yaml").read_text() + "precision: 16\n")
    sound = (folder / "party1.yaml").read_text()
    stale, waits = other_certificate(study), threading.Event()
    observer = Observer()
    observer.waiting = lambda text: waits.set()

    def start(party):
        files = folder / f"party{party}.yaml", folder / "job.yaml"
        return pool.submit(runner.run_party, party, *files, observer)

    with ThreadPoolExecutor(3) as pool, contextlib.ExitStack() as stack:
        stack.callback((folder / "go").touch)
        runs = [start(0)]
        assert waits.wait(60)
        lab = Checked(study, 1, wait=0, job="other.yaml")
        lab.has("ok", CLINIC, "round trip", "is waiting for the others")
        assert [("precision" in text) for text in lab.texts("error", CLINIC)] == [True]
        Checked(study, 0, wait=0).has("warning", "port", "own run has it, and is waiting")

        relist(study, 1, 0, certificate="other.pem")
        Checked(study, 1, wait=0).has("error", CLINIC, stale)
        (folder / "party1.yaml").write_text(sound)
        relist(study, 1, 1, certificate="other.pem")
        study.edit("party1.yaml", key="other.key")
        Checked(study, 1, wait=0).has("error", CLINIC, "refuses this party's certificate", stale)
        (folder / "party1.yaml").write_text(sound)
        with closed_port() as elsewhere:
            study.edit("party1.yaml", listen=elsewhere.replace(".1:", ".2:"))
            Checked(study, 1, wait=0).has("error", CLINIC, "cannot call this party")
        (folder / "party1.yaml").write_text(sound)

        runs += [start(1), start(2)]
        wait_until(lambda: len(list(folder.glob("*.running"))) == 3 or any(r.done() for r in runs))
        for checked in together(study):
            assert checked.status == 0, checked.shown
            assert [peer["state"] for peer in checked.peers] == ["running"] * 2
            assert [peer["bits_per_second_to"] for peer in checked.peers] == [None] * 2
    for run in runs:
        assert np.load(run.result().folder / "result.npz")["arr_0"] == pytest.approx([9], abs=1e-4)


def test_a_store_is_checked_and_not_used_and_needs_no_dealer(dealt, monkeypatch):
    dealt.use_program("def main(party): (party.input('x', 0) ** 2).reveal()")
    np.save(dealt.folder / "x.npy", [3.0])
    dealt.edit("party0.yaml", inputs={"x": "x.npy"})
    with ThreadPoolExecutor(3) as pool:
        for party in range(3):
            files = dealt.folder / f"party{party}.yaml", dealt.folder / "job.yaml"
            pool.submit(offline_party, party, *files, Observer())
    before = {path: path.read_bytes() for path in dealt.written()}
    for checked in together(dealt, [0, 1]):
        assert checked.status == 0, checked.shown
        checked.has("ok", "party 2", "needs no dealer")
    assert {path: path.read_bytes() for path in dealt.written()} == before
    reissue(dealt, 1, 0, monkeypatch)
    Checked(dealt, 0, wait=0).has("error", "stock", "other parties or certificates")


def test_the_command_as_text_and_json(pair):
    pair.use_program("print('loading')\ndef main(party): pass")
    shutil.copy(pair.folder / "job.yaml", pair.folder / "other.yaml")
    pair.edit("other.yaml", precision=16)
    text = pair.start("check", "--id", 0, "--job", "other.yaml")
    lab, clinic = finish(pair.start("check", "--id", 1, "--json")), finish(text)
    document = json.loads(lab.out)
    assert (clinic.status, lab.status, document["status"]) == (3, 3, 3)
    assert document["peers"][0]["bits_per_second_to"] > 0
    cause = f"{LAB}: its job differs in precision: it is 20 there and 16 here; make them the same\n"
    assert f"\nerror    {cause}Found 1 error and " in clinic.out
    assert clinic.err == f"loading\nmpcnet: {cause}"
