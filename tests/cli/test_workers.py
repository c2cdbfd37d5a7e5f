"""Real parties with real workers, which are killed, frozen and stopped."""

import contextlib
import csv
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.processes import Study, alive, finish, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are found through /proc")

TRAIN = {"epochs": 3, "batch_size": 64, "learning_rate": 0.05, "checkpoint_every": 2}
SETUPS = [("replicated",), ("additive", None, "dealer"), ("additive", None, "ot"), ("fantastic4",)]


def descendants(pid):
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                yield child
                yield from descendants(child)


def workers_of(*processes):
    """The ids of the living workers below these processes, by party and worker."""
    found = {}
    for pid in (pid for process in processes for pid in descendants(process.pid)):
        with contextlib.suppress(OSError, IndexError):
            title = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[4].split()
            if title[3] == "worker":
                found[int(title[2]), int(title[4])] = pid
    return found


def with_workers(folder, *setup, **train):
    study = Study(folder, *setup)
    study.edit("job.yaml", workers=2, train=TRAIN | train)
    return study


def await_checkpoint(study, *processes):
    def saved():
        assert all(each.poll() is None for each in processes), list(map(finish, processes))
        return len(list(study.output(0).glob("checkpoints/*/*.shares"))) > 1

    wait_until(saved)


def succeed(*processes):
    ended = list(map(finish, processes))
    assert [(each.status, each.err) for each in ended] == [(0, "")] * len(ended), ended
    return ended[0].out


def trained(study):
    tensors = safetensors.numpy.load_file(study.output(0) / "model.safetensors")
    return tensors["weight"], study.report(0)["metrics"]["accuracy"]


def assert_trained_as(study, weights, accuracy):
    np.testing.assert_allclose(trained(study)[0], weights, 0.02, 0.002 * abs(weights).max())
    assert trained(study)[1] == accuracy


def with_one_worker(study, result):
    study.edit("job.yaml", workers=1)
    succeed(study.start("local"))
    study.edit("job.yaml", workers=2)
    return result(study)


@pytest.mark.slow
def test_local_outlives_a_killed_worker_of_the_dealer(tmp_path):
    with with_workers(tmp_path, "additive", None, "dealer", epochs=2) as study:
        study.edit_parties(lane_ports="9200-9201", cluster={"ray": "127.0.0.1:9"})  # both unused
        local = study.start("local")
        await_checkpoint(study, local)
        workers = workers_of(local)
        os.kill(workers[2, 1], signal.SIGKILL)
        out = succeed(local)
    assert "worker 1 of party 2 (dealer) was lost: it was ended by signal 9" in out
    assert "2 workers at each party took" in out
    assert "this was attempt 2" in out
    assert study.report(0)["resumed_from"] >= 2
    assert trained(study)[1] > 0.9
    assert len(workers) == 6
    assert not any(map(alive, workers.values()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status", "phrase"),
    [
        (signal.SIGKILL, -9, "closed its connection without notice"),
        (signal.SIGTERM, 143, "was stopped with SIGTERM"),
        (signal.SIGINT, 130, "was interrupted"),
    ],
)
def test_a_party_that_ends_is_named_and_leaves_no_worker(tmp_path, number, status, phrase):
    with with_workers(tmp_path, epochs=1000) as study:
        parties = study.parties()
        await_checkpoint(study, *parties)
        workers, began = workers_of(*parties), time.monotonic()
        parties[1].send_signal(number)
        for peer in parties[::2]:
            assert f"party 1 (lab) {phrase}" in peer.stderr.readline()
        print(f"named after {time.monotonic() - began:.2f} s")
        ended = list(map(finish, parties))
    assert [each.status for each in ended] == [3, status, 3]
    assert not any("Trying again" in each.out for each in ended)
    wait_until(lambda: not any(map(alive, workers.values())))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_worker_outlives_local(tmp_path, number):
    with with_workers(tmp_path, epochs=1000) as study:
        local = study.start("local")
        await_checkpoint(study, local)
        family = list(descendants(local.pid))
        local.send_signal(number)
        finish(local)
    assert len(family) == 9
    wait_until(lambda: not any(map(alive, family)))


@pytest.mark.slow
def test_a_frozen_worker_is_timed_out_and_the_receipt_verifies(tmp_path):
    with with_workers(tmp_path) as study:
        study.edit("job.yaml", commit=True)
        study.edit_parties(timeout=15)
        local = study.start("local", "--network", "lan")
        await_checkpoint(study, local)
        os.kill(frozen := workers_of(local)[1, 0], signal.SIGSTOP)
        assert "worker 0 of party 1 (lab) was lost" in succeed(local)
        assert not alive(frozen)
        assert study.report(0)["attempts"] == 2
        for owner in range(2):
            succeed(study.start("verify", study.output(owner) / "receipt.json", "--id", owner))


def predicted(study):
    with (study.output(0) / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [row["patient"] for row in rows], [float(row["p_1"]) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: setup[-1])
def test_two_workers_train_and_predict_as_one_does(tmp_path, setup):
    with with_workers(tmp_path, *setup) as study:
        expected = with_one_worker(study, trained)
        succeed(study.start("local"))
        assert_trained_as(study, *expected)
        for party in range(study.count - ("dealer" in setup)):
            shutil.copy(study.output(party) / "model.shares", tmp_path / f"{party}.shares")
            table = {"predict": f"data/{('clinic', 'lab')[party]}.csv"} if party < 2 else {}
            study.edit(f"party{party}.yaml", inputs={"model": f"{party}.shares", **table})
        data = {"owners": [0, 1], "split": "columns", "id": "patient", "label": "malignant"}
        job = {"data": data, "model": {"kind": "trained"}, "reveal": {"predictions": [0]}}
        study.edit("job.yaml", task="predict", train=None, **job)
        ids, chances = with_one_worker(study, predicted)
        succeed(study.start("local"))
        assert predicted(study)[0] == ids
        np.testing.assert_allclose(predicted(study)[1], chances, atol=1e-3)
        print(setup, expected[1], np.abs(np.subtract(predicted(study)[1], chances)).max())


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS[:2], ids=lambda setup: setup[-1])
def test_kills_of_random_workers_at_random_moments_lose_nothing(tmp_path, setup):
    """Nine for each protocol, three to a run, each after one of the lines that party 0 prints."""
    dice, seen, worst = random.Random(setup[0]), Counter(), 0
    moments = {"loading kernels": 2, "starting 2 workers": 0.3, "computing": 3, "evaluating": 0.2}
    with with_workers(tmp_path, *setup, epochs=6) as study:
        weights, accuracy = with_one_worker(study, trained)
        while seen.total() < 9:
            parties, kills = study.parties(), 0
            while kills < 3:
                moment = dice.choice([*moments, "computing"])
                if not any(moment in line for line in parties[0].stdout):
                    break
                time.sleep(dice.uniform(0, moments[moment]))
                with contextlib.suppress(IndexError, ProcessLookupError):
                    os.kill(dice.choice(sorted(workers_of(*parties).values())), signal.SIGKILL)
                if not any("Trying again" in line for line in parties[0].stdout):
                    break  # it came too late
                kills += 1
                seen[moment] += 1
            succeed(*parties)
            assert [study.report(party)["attempts"] for party in range(3)] == [kills + 1] * 3
            assert_trained_as(study, weights, accuracy)
            worst = max(worst, np.abs(trained(study)[0] / weights - 1).max())
            assert not list(tmp_path.glob("out/*/checkpoints/*"))
    print(setup, dict(seen), f"accuracy {accuracy:.4f}, weights within {worst:.1e}")
