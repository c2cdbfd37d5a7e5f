"""`offline` on workers, and runs from its stores, with whole parties on threads."""

import csv
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.jobs import standardized, train_twin, zeroed
from support.resuming import ROWS, Log, Small, X, Y
from support.thread_workers import KILL, on_threads
from support.transfers import quick_base_transfers

from mpcnet.errors import ConfigError, DisagreementError, OutputError, PeerError, WorkersFailedError
from mpcnet.net import Link
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.preproc.store import Binding, Store, drawing, folder, read_state, worker_folder
from mpcnet.runtime import runner
from mpcnet.runtime.held_store import HeldStore
from mpcnet.runtime.offline import OfflineResult, offline_party
from mpcnet.runtime.workers import attempts, supervisor

STEPS = 5


class OnWorkers(Small):
    def __init__(self, path, source="dealer"):
        super().__init__(path, "additive", source)
        self.edit("job.yaml", workers=2)
        self.train(epochs=1)

    def offline(self):
        ended = self.run(function=offline_party)
        assert all(isinstance(each, OfflineResult) for each in ended), ended
        return ended

    def store(self, party, worker=None):
        home = self.output(party) / "store"
        return home if worker is None else worker_folder(home, worker)

    def states(self, party):
        return [read_state(self.store(party, worker)) for worker in (None, 0, 1)]

    def refusal(self):
        """What both parties say."""
        errors = self.run(parties=(0, 1))
        assert all(isinstance(error, ConfigError) for error in errors), errors
        return str(errors[0])

    def assert_trained(self):
        x, module = standardized(X, slice(None)), zeroed(4, 1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        train_twin(module, x, Y[:, None].astype(float), loss, optimizer, 1, ROWS // STEPS)
        bias, *weights = self.model()
        expected = module(torch.tensor(x)).detach().numpy().ravel()
        np.testing.assert_allclose(X @ weights + bias, expected, atol=2e-3)


@pytest.fixture
def faults(monkeypatch):
    """Attempts count on through the commands of a test."""
    monkeypatch.setattr(attempts.gc, "unfreeze", lambda: None)
    monkeypatch.setattr(runner, "PATIENCE", 0)
    on_threads(monkeypatch, faults := {"none": None})
    return faults


@pytest.fixture
def study(tmp_path, faults):
    return OnWorkers(tmp_path)


@pytest.fixture
def masks(monkeypatch):
    """How often each party's share of each new mask is handed out."""
    seen, take = Counter(), drawing.StoreSource.take

    def noting(self, kind):
        item = take(self, kind)
        fresh = (mask for slot, mask in enumerate(item.masks) if not kind.borrowed(slot))
        seen.update(mask.tobytes() for mask in fresh if mask.size)
        return item

    monkeypatch.setattr(drawing.StoreSource, "take", noting)
    return seen


@pytest.mark.parametrize("source", ["dealer", pytest.param("ot", marks=pytest.mark.slow)])
def test_a_store_is_made_and_used_as_planned(tmp_path, faults, masks, monkeypatch, source):
    monkeypatch.setattr(drawing, "MIN_STRIDE", 16)
    bar = []
    monkeypatch.setattr(Log, "progress", lambda log, *told: bar.append((log, *told)))
    study = OnWorkers(tmp_path, source)
    plan = plan_study(study.folder, Link(), Sizes())
    made, items = study.offline(), plan["stock"]["items"]
    shown = [told for log, *told in bar if log is study.logs[0]]
    assert shown == sorted(shown)
    assert {total for _, total, _ in shown} == {items} == {shown[-1][0]}
    assert {each.made for each in made} == {items}
    for party in (0, 1):
        planned, stored = plan["parties"][party], plan["stock"]["parties"][party]
        counts = [x["items"] for x in (planned["main"], *planned["lanes"])]
        assert [state.made for state in study.states(party)] == counts
        assert made[party].disk_bytes == pytest.approx(stored["disk_bytes"], 0.02, 6000)
        assert study.store(party, 1).stat().st_mode & 0o777 == 0o700
    assert [each.made for each in study.offline()] == [0] * study.count

    study.finish(parties=(0, 1))
    study.assert_trained()
    assert set(masks.values()) == {1}
    for party in (0, 1):
        report, stored = study.report(party), plan["stock"]["parties"][party]
        assert (report["bytes_sent"], report["rounds"]) == (
            stored["online_bytes_sent"],
            plan["rounds"],
        )
        workers = zip(stored["lanes"], plan["parties"][party]["lanes"], strict=True)
        assert [(x["bytes_sent"], x["rounds"]) for x in report["lanes"]] == [
            (sent["online_bytes_sent"], x["rounds"]) for sent, x in workers
        ]
        used = report["material"]
        assert (used["stocked"], used["drawn"], used["made_on_the_fly"]) == (items, items, 0)
        assert {x.name for x in study.store(party).glob("stock.*")} == {"stock.lock", "stock.state"}


@pytest.mark.slow
def test_predictions_from_a_store(study):
    study.finish()
    bias, *weights = study.model()
    (study.output(2) / "model.shares").touch()
    study.predict([0])
    study.edit("party2.yaml", inputs=None)
    study.offline()
    assert study.finish(parties=(0, 1))["material"]["made_on_the_fly"] == 0
    with (study.output(0) / "predictions.csv").open() as file:
        found = [float(row["p_1"]) for row in csv.DictReader(file)]
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-X @ weights - bias)), atol=2e-3)


def test_a_store_for_other_workers_is_refused_and_replaced(study):
    study.offline()
    study.edit("job.yaml", workers=1)
    assert "made with `workers: 2`, and the job has `workers: 1`; run" in study.refusal()
    study.offline()
    assert "making a new store, as the last one was made with `workers: 2`" in study.said(0)
    assert not study.store(0, 0).exists()


def test_a_worker_with_no_store_stops_the_run_before_any_item_is_used(study):
    study.offline()
    kept = study.states(0)
    for party in (0, 1):
        shutil.rmtree(study.store(party, 1))
    assert "is short, as `mpcnet offline` did not make the part of worker 1" in study.refusal()
    assert study.states(0) == [*kept[:2], None]
    assert study.offline()[0].made == kept[2].count


def test_a_worker_that_is_lost_in_offline_costs_nothing_that_was_made(study, faults):
    faults[1, 1, 0, "finish", 1] = faults[2, 2, 1, "listen", 1] = KILL
    made = study.offline()[0]
    assert "Trying again with new workers (attempt 3)" in study.said(0)
    assert made.made <= made.count - study.states(0)[0].count
    assert study.finish(parties=(0, 1))["material"]["drawn"] == made.count
    study.assert_trained()


def test_offline_gives_up_on_workers_that_never_make_anything(study, faults, monkeypatch):
    monkeypatch.setattr(attempts, "MAX_LOSSES", 2)
    faults.update({(attempt, 0, 0, "listen", 1): KILL for attempt in range(1, 4)})
    *errors, dealer = study.run(function=offline_party)
    assert any(isinstance(error, WorkersFailedError) for error in errors)
    assert all(isinstance(error, PeerError) for error in (*errors, dealer))


@pytest.mark.parametrize(
    "fault",
    [
        ("call", 4),
        ("finish", 1),
        *(pytest.param((x, 1), marks=pytest.mark.slow) for x in ("call", "drawn")),
    ],
)
def test_a_retry_uses_no_item_twice(study, faults, masks, monkeypatch, fault):
    monkeypatch.setattr(drawing, "MIN_STRIDE", 16)
    study.offline()
    faults[2, 1, 0, *fault] = KILL
    assert study.finish(parties=(0, 1))["attempts"] == 2
    assert "an earlier attempt used a part of the store" in study.said(0)
    assert set(masks.values()) == {1}
    study.assert_trained()


def test_workers_do_not_outlive_a_store_that_a_peer_knows_to_be_spent(
    study, tmp_path, state_folder
):
    study.offline()
    shutil.copytree(study.store(0), tmp_path / "backup")
    study.finish(parties=(0, 1))
    shutil.copytree(tmp_path / "backup", study.store(0), dirs_exist_ok=True)
    shutil.rmtree(state_folder)  # as when the whole host is restored
    assert any(isinstance(error, DisagreementError) for error in study.run())
    assert study.states(0)[0].spent
    assert study.states(0)[1:] == [None, None]


@pytest.mark.parametrize("remote", [pytest.param(False, marks=pytest.mark.slow), True])
def test_restored_copies_of_the_workers_stores_use_no_item_twice(study, masks, monkeypatch, remote):
    """The checkpoints stay, so the run makes do with what it takes to be left."""
    opening = HeldStore.open

    def on_a_cluster(stored, own, *arguments):
        opening(stored, own.model_copy(update={"cluster": object()}), *arguments)

    if remote:
        monkeypatch.setattr(HeldStore, "open", on_a_cluster)
    monkeypatch.setattr(drawing, "MIN_STRIDE", 16)
    study.offline()
    for party in (0, 1):
        shutil.copytree(study.store(party), study.folder / f"copy{party}")
    study.crash(3, parties=(0, 1))
    for party in (0, 1):
        shutil.copytree(study.folder / f"copy{party}", study.store(party), dirs_exist_ok=True)
    with quick_base_transfers():
        assert study.finish(parties=(0, 1))["material"]["drawn"] > 0
    assert set(masks.values()) == {1}
    study.assert_trained()


def test_all_stores_must_fit_on_the_disk_together(study, monkeypatch):
    planned = plan_study(study.folder, Link(), Sizes())["stock"]["parties"][1]
    free = folder._SPARE_BYTES + planned["disk_bytes"] - 100
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    monkeypatch.setattr(supervisor, "GRACE", 0)
    assert isinstance(study.run(function=offline_party)[1], OutputError)
    assert study.states(0) == [None] * 3


def test_a_worker_must_see_the_folder_that_its_main_has_locked(tmp_path):
    binding = Binding(party=0, roster=("a",), parameters={})
    state = SimpleNamespace(generation=bytes(32))
    with Store(tmp_path / "store", binding, None) as store:
        place = store.for_worker(1, state)
        with place.open() as own:
            assert own.folder == tmp_path / "store/stock.lane1"
        shutil.copytree(store.folder, tmp_path / "copy")
        for other, cause in (("copy", "finds another folder"), ("absent", "No such file")):
            with pytest.raises(ConfigError, match=f"worker 1 cannot use .*{cause}.* all nodes"):
                place._replace(home=tmp_path / other).open()
    assert not (tmp_path / "absent").exists()
