"""Whole parties with workers, on threads: every protocol, and what follows from a lost worker."""

import csv
import threading
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support.clock import StoppedClock
from support.jobs import standardized, train_twin, zeroed
from support.resuming import ROWS, Small, X, Y
from support.thread_workers import FREEZE, KILL, on_threads

from mpcnet.errors import (
    CheatError,
    DisagreementError,
    IntegrityError,
    LostWorkerError,
    OutOfMemoryError,
    PeerError,
    WorkersFailedError,
)
from mpcnet.net import tls
from mpcnet.observer import Observer
from mpcnet.online.protocols.fantastic import checks
from mpcnet.runtime import runner, session
from mpcnet.runtime.workers import attempts, supervisor, worker
from mpcnet.runtime.workers.attempts import MAX_LOSSES, Attempts

STEPS = 5


@pytest.fixture(autouse=True)
def _no_full_collections(monkeypatch):
    monkeypatch.setattr(runner, "forget", lambda: None)


def with_workers(folder, *setup, **options):
    study = Small(folder, *setup, **options)
    study.edit("job.yaml", workers=2)
    study.train(epochs=1)
    return study


@pytest.fixture(scope="module")
def logits():
    """Of PyTorch's model after the same steps."""
    x, module = standardized(X, slice(None)), zeroed(4, 1)
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    train_twin(module, x, Y[:, None].astype(float), loss, optimizer, 1, ROWS // STEPS)
    return module(torch.tensor(x)).detach().numpy().ravel()


def assert_trained(study, logits):
    bias, *weights = study.model()
    np.testing.assert_allclose(X @ weights + bias, logits, atol=2e-3)


@pytest.mark.parametrize(
    ("setup", "emulate"),
    [
        (("replicated",), False),
        (("additive", "dealer"), True),
        pytest.param(("additive", "ot"), False, marks=pytest.mark.slow),
        (("fantastic4",), False),
    ],
)
def test_the_report_counts_the_workers_in(tmp_path, monkeypatch, logits, setup, emulate):
    pools = on_threads(monkeypatch)
    study = with_workers(tmp_path, *setup, emulate=emulate)
    report = study.finish()
    assert_trained(study, logits)
    assert (report["attempts"], len(report["lanes"])) == (1, 2)
    assert all(each["bytes_sent"] and each["rounds"] for each in report["lanes"])
    assert sum(each["bytes_sent"] for each in report["lanes"]) < report["bytes_sent"]
    assert study.logs[0].steps == list(range(1, STEPS + 1))
    assert all(pool.closed for pool in pools)


@pytest.mark.slow
def test_new_keys_on_workers_and_to_the_dealer_change_no_report(tmp_path, monkeypatch, logits):
    on_threads(monkeypatch)
    usual = with_workers(tmp_path / "usual", "additive", "dealer").finish()
    renew, threads = tls.Connection.renew, set()
    monkeypatch.setattr(tls, "MAX_RECORDS", 24)
    monkeypatch.setattr(
        tls.Connection,
        "renew",
        lambda *ends: threads.add(threading.current_thread()) or renew(*ends),
    )
    report = (study := with_workers(tmp_path / "renewed", "additive", "dealer")).finish()
    assert_trained(study, logits)
    assert len(threads) > 6  # one for each mesh of each party, of which three are the main ones
    for key in ("attempts", "reconnections", "bytes_sent", "rounds"):
        assert report[key] == usual[key]


@pytest.mark.parametrize(
    ("setup", "place", "resumed"),
    [
        pytest.param(("replicated",), (0, 1, "listen", 1), None, marks=pytest.mark.slow),
        (("replicated",), (2, 0, "join", 1), None),
        (("additive", "dealer"), (1, 0, "finish", 1), 4),
        (("additive", "dealer"), (2, 1, "finish", 1), None),  # the dealer's, as it starts to serve
        (("replicated",), (2, 1, "call", 4), 2),
    ],
)
def test_all_try_again_after_a_lost_worker(tmp_path, monkeypatch, logits, setup, place, resumed):
    pools = on_threads(monkeypatch, {(1, *place): KILL})
    study = with_workers(tmp_path, *setup)
    assert study.finish()["resumed_from"] == resumed
    assert_trained(study, logits)
    for party in range(study.count):
        assert study.report(party)["attempts"] == 2
        assert f"of party {place[0]} (" in study.said(party)
        assert "Trying again with new workers (attempt 2)" in study.said(party)
    assert [pool.closed for pool in pools] == [True] * 2 * study.count
    assert not list(tmp_path.glob("out/*/checkpoints"))


@pytest.mark.slow
def test_predictions_go_on_in_order(tmp_path, monkeypatch, logits):
    on_threads(monkeypatch, {(2, 1, 1, "call", 1): KILL})
    study = with_workers(tmp_path)
    study.finish()
    study.predict([0])
    assert study.finish()["attempts"] == 2
    with (study.output(0) / "predictions.csv").open() as file:
        found = [float(row["p_1"]) for row in csv.DictReader(file)]
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-logits)), atol=2e-3)


def test_a_frozen_worker_is_lost_also_before_it_has_a_mesh(tmp_path, monkeypatch):
    on_threads(monkeypatch, {(1, 1, 0, "listen", 1): FREEZE})
    monkeypatch.setattr(supervisor, "STARTING", 0)
    StoppedClock(monkeypatch)  # so the short timeout holds for workers' answers, and for no mesh
    study = with_workers(tmp_path, emulate=True)
    study.edit("party1.yaml", timeout=3)
    assert study.finish()["attempts"] == 2
    assert "worker 0 of party 1 (lab) was lost: it gave no sign of life for 3 s" in study.said(1)


def test_restart_holds_for_the_first_attempt_alone(tmp_path, monkeypatch):
    on_threads(monkeypatch, {(1, 0, 0, "call", 4): KILL})
    report = with_workers(tmp_path, emulate=True).finish(restart=[1])
    assert (report["attempts"], report["resumed_from"], report["restarted_by"]) == (2, 2, [1])


def test_no_attempt_holds_the_memory_of_the_one_before(tmp_path, monkeypatch):
    on_threads(monkeypatch, {(1, 0, 0, "call", 2): KILL})
    engines, make_group, held = {}, supervisor.Supervisor.worker_group, []
    lock = threading.Lock()

    def taking():
        with lock:
            yield

    def grouping(owner, engine):
        if earlier := engines.get(party := engine.channel.id):
            held.append(earlier() is not None)
        engines[party] = weakref.ref(engine)
        return make_group(owner, engine)

    monkeypatch.setattr(supervisor.Supervisor, "worker_group", grouping)
    alone = contextmanager(taking)  # the parties share one collector here
    monkeypatch.setattr(runner, "forget", alone()(attempts.forget))
    for module in (session, worker):
        monkeypatch.setattr(module, "prepare", alone()(module.prepare))
    with_workers(tmp_path, emulate=True).finish()
    assert held == [False] * 3


def test_all_give_up_together(tmp_path, monkeypatch):
    on_threads(monkeypatch, {(n, 2, 1, "listen", 1): KILL for n in range(1, 9)})
    monkeypatch.setattr(attempts, "MAX_LOSSES", 2)
    *computing, dealer = with_workers(tmp_path, "additive", "dealer").run()
    assert any(isinstance(error, WorkersFailedError) for error in computing)
    for error in (*computing, dealer):
        assert isinstance(error, PeerError)
        assert "lost 2 times" in str(error) or "lost again and again" in str(error)


def test_only_a_new_checkpoint_renews_the_allowance():
    def run(steps):
        def attempt():
            counted.agreed(steps[counted.count - 1])
            raise LostWorkerError("lost", 1)

        counted = Attempts(2, Observer())
        with pytest.raises(WorkersFailedError, match=f"lost {MAX_LOSSES} times"):
            counted.run(attempt)
        return counted.count

    assert run([None] * 20) == run([6] * 20) == MAX_LOSSES + 1
    assert run([None, 2, 2, 4] + [2, 4] * 10) == 3 + MAX_LOSSES + 1


def test_with_one_worker_no_peer_can_call_for_another_attempt():
    def attempt():
        raise LostWorkerError("lost", 1)

    with pytest.raises(LostWorkerError):
        Attempts(1, Observer()).run(attempt)


def test_a_cheat_that_has_its_result_gets_no_second_by_losing_a_worker(tmp_path, monkeypatch):
    pools = on_threads(monkeypatch, {(1, 0, 1, "finish", 1): KILL})
    for error in with_workers(tmp_path, "fantastic4").run():
        assert (type(error), error.status) == (PeerError, 3)
        assert "fantastic4 does not try again by itself" in str(error)
    assert len(pools) == 4
    assert not list(tmp_path.glob("out/*/*.*"))


def test_a_cheat_on_a_worker_ends_the_job_for_good(tmp_path, monkeypatch):
    pools, compare = on_threads(monkeypatch), checks.Checks._compare

    def comparing(self, mine, theirs, sender, hasher):
        on_a_worker = self._channel.members[0].certificate != listed
        altered = on_a_worker and self._id == 2 and len(study.logs[2].steps) == STEPS - 1
        compare(self, mine, theirs ^ altered, sender, hasher)

    study = with_workers(tmp_path, "fantastic4")
    listed = worker.identity.read_certificate(tmp_path / "certs/party0.pem")
    monkeypatch.setattr(checks.Checks, "_compare", comparing)
    assert [type(error) for error in study.run()] == [CheatError] * 4
    assert len(pools) == 4
    assert not list(tmp_path.glob("out/*/*.*"))


@pytest.mark.parametrize("error", [IntegrityError("damaged"), OutOfMemoryError("full")])
def test_a_graver_failure_beside_a_lost_worker_reaches_all(tmp_path, monkeypatch, error):
    both = threading.Barrier(2, timeout=60)

    class AtOnce(dict):
        """Else the loss could end the attempt before the other worker has come to its failure."""

        def get(self, call):
            if call in self:
                both.wait()
            return super().get(call)

    on_threads(monkeypatch, AtOnce({(1, 0, 0, "call", 2): KILL, (1, 1, 1, "call", 2): error}))
    monkeypatch.setattr(supervisor, "MOMENT", 1.0)
    ended = with_workers(tmp_path).run()
    assert ended[1] is error
    for heard in ended[::2]:
        assert str(heard) == f"party 1 (lab) {error.told}"
        assert heard.status == max(error.status, 3)


def test_the_failure_of_a_dealers_worker_reaches_those_who_try_again(tmp_path, monkeypatch):
    error = OutOfMemoryError("full")
    on_threads(monkeypatch, {(1, 2, 0, "finish", 1): error})
    monkeypatch.setattr(supervisor, "GRACE", 0.1)
    ended = with_workers(tmp_path, "additive", "dealer").run()
    assert ended[2] is error
    assert {str(heard) for heard in ended[:2]} == {f"party 2 (dealer) {error.told}"}


def test_a_party_that_fails_is_no_lost_worker(tmp_path, monkeypatch):
    pools = on_threads(monkeypatch)
    ended = with_workers(tmp_path, emulate=True).run(crash_at=2)
    assert [str(error) for error in ended[::2]] == ["party 1 (lab) failed"] * 2
    assert [pool.closed for pool in pools] == [True] * 3


def test_workers_that_cannot_meet_name_the_firewall(tmp_path, monkeypatch):
    pools = on_threads(monkeypatch)
    opening = closed_to_workers(worker.Handshaker.open, tmp_path, StoppedClock(monkeypatch))
    monkeypatch.setattr(worker.Handshaker, "open", opening)
    monkeypatch.setattr(supervisor, "GRACE", 0.1)
    study = with_workers(tmp_path, emulate=True)
    study.edit_parties(timeout=3)
    ended = study.run()
    assert all("workers could not meet" in str(x) or "`lane_ports`" in str(x) for x in ended), ended
    assert len(pools) == 3


def closed_to_workers(opened, folder, clock):
    """The workers of party 1 answer no call. The clock starts when the first of them should."""

    def opening(handshaker, *arguments):
        if handshaker._endpoint.id != 1 or handshaker._endpoint.key.is_relative_to(folder):
            opened(handshaker, *arguments)
        else:
            clock.start()

    return opening


def test_parties_must_agree_on_workers(tmp_path, monkeypatch):
    on_threads(monkeypatch)
    study = with_workers(tmp_path)
    job = (tmp_path / "job.yaml").read_text()
    (tmp_path / "other.yaml").write_text(job.replace("workers: 2", "workers: 3"))

    def start(party, config, job, *arguments, **options):
        job = job.with_name("other.yaml") if party == 1 else job
        return runner.run_party(party, config, job, *arguments, **options)

    ended = study.run(function=start)
    assert [type(error) for error in ended] == [DisagreementError] * 3
    assert "party 1 (lab) disagrees on workers: it is 3 there and 2 here" in str(ended[0])
