"""Real parties that are killed, and started again."""

import os
import random
import re
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.processes import LIMIT, Study, finish, read_until, started, wait_until

TRAIN = {"epochs": 3, "batch_size": 64, "learning_rate": 0.05, "checkpoint_every": 2}


def result(study):
    """The revealed weights, and the accuracy."""
    tensors = safetensors.numpy.load_file(study.output(0) / "model.safetensors")
    return tensors["weight"], study.report(0)["metrics"]["accuracy"]


def succeed(parties):
    ended = list(map(finish, parties))
    assert [(each.status, each.err) for each in ended] == [(0, "")] * len(ended)
    return ended


def steps_saved(study):
    """Once a party has saved two, all have the first."""
    return {x.name for x in study.written() if x.suffix == ".shares" and x.name[0] != "."}


def await_two_more(study, before, *parties):
    def saved():
        assert all(party.poll() is None for party in parties), list(map(finish, parties))
        return len(steps_saved(study) - before) > 1

    wait_until(saved)


# The command, but it halts after seven steps, so that the job cannot end before it is killed.
HALTING = """
import itertools, threading
from mpcnet.cli import main
from mpcnet.cli.display import Display

def progress(display, done, total, activity="training", steps=itertools.count(1)):
    if activity == "training" and next(steps) == 7:
        threading.Event().wait()

Display.progress = progress
main()
"""


def test_a_killed_party_stops_all_and_the_same_command_goes_on(study):
    study.edit("job.yaml", train={**TRAIN, "epochs": 4})
    for victim in (2, 0):
        before, peers = steps_saved(study), [study.party(p) for p in range(3) if p != victim]
        with started([sys.executable, "-c", HALTING, "party", "--id", victim], study.folder) as own:
            await_two_more(study, before, own, *peers)
            own.kill()
            assert [finish(party).status for party in (own, *peers)] == [-9, 3, 3]
    for party, ended in enumerate(succeed(study.parties())):
        step = study.report(party)["resumed_from"]
        assert f"resuming from the checkpoint of step {step};" in ended.out
    assert result(study)[1] > 0.94
    assert not list(study.folder.glob("out/*/checkpoints"))


def being_written(folder, process, count):
    """Return once the party has begun so many files in this folder, or has ended."""
    seen, deadline = set(), time.monotonic() + LIMIT
    while len(seen) < count and process.poll() is None:
        assert time.monotonic() < deadline
        for _, folders, names in os.walk(folder):
            seen |= {name for name in (*names, *folders) if name.startswith(".partial-")}
            folders[:] = [name for name in folders if name != "earlier"]


def reports(study):
    """What tells the owners' reports from those of any other run."""
    paths = (study.output(party) / "report.json" for party in (0, 1))
    return {(path, path.stat().st_mtime_ns) for path in paths if path.exists()}


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["replicated", "additive"])
def test_kills_at_random_moments_each_end_in_the_model_of_an_unbroken_run(tmp_path, protocol):
    """Fifteen for each protocol. Every third is aimed at a checkpoint that is being written."""
    dice, seen = random.Random(protocol), Counter()
    with Study(tmp_path, protocol) as study:
        study.edit("job.yaml", train=TRAIN)
        study.edit_parties(timeout=2 * LIMIT)  # so that a run which waits for it counts as hung
        parties = study.parties()
        read_until(parties[0], "computing")
        start = time.monotonic()
        wait_until((study.output(0) / "report.json").exists)
        length = time.monotonic() - start
        succeed(parties)
        weights, accuracy = result(study)
        worst = 0
        while seen["kills"] < 15:
            before = reports(study)
            aimed, parties = seen["kills"] % 3 == 0, study.parties()
            victim = dice.randrange(2 if aimed and protocol == "additive" else 3)
            read_until(parties[0], "computing")
            if aimed:
                being_written(study.output(victim), parties[victim], dice.randrange(1, 11))
            else:
                time.sleep(dice.uniform(0, length))
            parties[victim].kill()
            statuses = [finish(party).status for party in parties]
            assert set(statuses) <= {0, 3, -9}
            if not before & reports(study):  # it came after the owners had written their results
                for party in range(3):  # some may not have tidied up
                    shutil.rmtree(study.output(party) / "checkpoints", ignore_errors=True)
                continue
            seen["kills"] += 1
            seen["half written"] += any(study.output(victim).rglob(".partial-*"))
            succeed(study.parties())
            seen["resumed"] += study.report(0)["resumed_from"] is not None
            worst = max(worst, np.abs(result(study)[0] / weights - 1).max())
            np.testing.assert_allclose(result(study)[0], weights, 0.02, 0.002 * abs(weights).max())
            assert result(study)[1] == accuracy
            assert not list(study.folder.glob("out/**/.partial-*"))
            # A run that was killed in its first checkpoint leaves that one at the other parties.
            left = study.folder.glob("out/*/checkpoints/*")
            assert all(len(list(folder.iterdir())) == 1 for folder in left)
    print(protocol, dict(seen), f"accuracy {accuracy:.4f}, weights within {worst:.2%}")
    assert seen["half written"]
    assert seen["resumed"] > 5


def resident(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1000


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["replicated", "additive"])
def test_memory_is_flat_over_twenty_thousand_steps(tmp_path, protocol):
    with Study(tmp_path, protocol) as study:
        train = {"epochs": 1000, "batch_size": 16, "checkpoint_every": 500, "schedule": "cosine"}
        train |= {"optimizer": "sgd", "momentum": 0.9, "learning_rate": 0.001, "max_steps": 20_400}
        study.edit("job.yaml", model={"kind": "linear"}, train=train)
        parties, sizes = study.parties(), []
        for step in range(1000, 20_001, 1000):
            while not any(study.output(0).glob(f"checkpoints/*/step-{step}-*")):
                assert parties[0].poll() is None, finish(parties[0])
                time.sleep(0.2)
            sizes.append(list(map(resident, parties)))
        succeed(parties)
    print(protocol, "MB at steps 1,000, 10,000 and 20,000:", sizes[0], sizes[9], sizes[-1])
    # The list of recent operations, which explains a divergence, takes a while to reach its limit.
    # So do the dealer's spare items for the guard's checks, which the last party holds.
    spares = np.array([0, 30 * (protocol == "additive"), 0])
    assert (np.max(sizes, 0) - sizes[0] < 12 + spares).all(), sizes
    assert (np.max(sizes, 0) - sizes[9] < 1 + spares / 2).all(), sizes
