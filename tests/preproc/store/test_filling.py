"""Making a store: from either source, again, and after interruptions."""

import errno
import os
import random
import shutil
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from support.memory import run_in_memory
from support.stores import EVERY_KIND, Crash, Stores, product

from mpcnet.errors import ConfigError, DisagreementError, OutputError, PeerError
from mpcnet.preproc import dealer
from mpcnet.preproc.kinds import DaBits
from mpcnet.preproc.store import filling, serve_store
from mpcnet.preproc.store.folder import RECORDS

LONG = [*EVERY_KIND, *[DaBits(1, 8), product((0, 0))] * 10]


@pytest.fixture
def often(monkeypatch):
    """Commit every item, and make few at a time."""
    monkeypatch.setattr(filling, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(filling, "BATCH_ITEMS", 4)


def crashing(victim, at):
    def progress(party, done):
        if party == victim and done >= at:
            raise Crash

    return progress


def contents(stores):
    return {path: path.read_bytes() for folder in stores.folders for path in folder.iterdir()}


@pytest.mark.parametrize(("count", "source"), [(2, "dealer"), (4, "dealer"), (2, "ot")])
def test_every_kind_survives_an_interruption_and_the_disk(tmp_path, often, count, source):
    stores = Stores(tmp_path, count, source)
    with pytest.raises(Crash):
        stores.fill(EVERY_KIND, crashing(count - 1, 5))
    made = min(stores.state(party).made for party in range(count))
    assert 4 <= made <= 5
    assert {filled.made for filled in stores.fill(EVERY_KIND)} == {9 - made}
    assert stores.notices == [f"resuming: all parties hold {made} of 9 items"] * count
    serials, _, facts = stores.draw(EVERY_KIND)
    assert (serials, facts["made_on_the_fly"]) == (list(range(9)), 0)


def test_all_but_the_last_party_keep_only_seeds_of_a_dealers_store(tmp_path):
    (stores := Stores(tmp_path, 3)).fill(EVERY_KIND)
    sizes = [(folder / RECORDS).stat().st_size for folder in stores.folders]
    assert sizes[:2] == [0, 0] != sizes[1:]


def test_a_full_store_is_left_alone(tmp_path):
    (stores := Stores(tmp_path)).fill(EVERY_KIND)
    before = contents(stores)
    assert [(filled.count, filled.made) for filled in stores.fill(EVERY_KIND)] == [(9, 0)] * 2
    assert contents(stores) == before


def test_a_job_that_needs_nothing_has_an_empty_store(tmp_path):
    (stores := Stores(tmp_path)).fill([])
    assert stores.draw([])[2]["stocked"] == 0


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda s: s.draw(EVERY_KIND), "the last one is spent"),
        (lambda s: s.draw(EVERY_KIND, EVERY_KIND[:1], finish=False), "partly used"),
        (lambda s: s.fill(LONG), "for another job"),
        (lambda s: setattr(s, "roster", ("a", "z")), "for other parties or certificates"),
        (lambda s: s.parameters.update(precision=16), "the job has `precision: 16`"),
        (lambda s: (s.folders[1] / RECORDS).write_bytes(b""), "damaged"),
        (lambda s: shutil.rmtree(s.folders[1]), "not every party has this one"),
    ],
)
def test_a_store_that_will_not_do_is_replaced_with_fresh_seeds(tmp_path, change, phrase):
    (stores := Stores(tmp_path)).fill(EVERY_KIND)
    old = [stores.state(party) for party in (0, 1)]
    change(stores)
    stores.notices.clear()
    assert [filled.made for filled in stores.fill(EVERY_KIND)] == [9, 9]
    assert any(phrase in notice for notice in stores.notices)
    for party, before in enumerate(old):
        assert stores.state(party).generation != before.generation
        assert not set(stores.state(party).seeds) & set(before.seeds)
    stores.draw(EVERY_KIND)


def test_a_restored_copy_of_a_used_store_is_not_topped_up(tmp_path):
    (stores := Stores(tmp_path)).fill(EVERY_KIND)
    restore = stores.back_up(0)
    _, before, _ = stores.draw(EVERY_KIND)
    restore()
    stores.fill(EVERY_KIND)
    assert not np.array_equal(stores.draw(EVERY_KIND)[1][0][0], before[0][0])


def test_another_partys_store_is_not_replaced(tmp_path):
    (stores := Stores(tmp_path)).fill(EVERY_KIND)
    before = contents(stores)
    stores.folders.reverse()
    with pytest.raises(ConfigError, match=r"belongs to party [01]; give each"):
        stores.fill(EVERY_KIND)
    assert contents(stores) == before


def test_another_studys_store_is_not_replaced(tmp_path):
    (stores := Stores(tmp_path)).fill(EVERY_KIND)
    before = contents(stores)
    stores.roster = ("y", "z")
    with pytest.raises(ConfigError, match="belongs to another study"):
        stores.fill(EVERY_KIND)
    assert contents(stores) == before


def test_a_store_that_cannot_be_read_for_a_while_is_not_replaced(tmp_path, monkeypatch):
    def stale(handle):
        raise OSError(errno.ESTALE, "Stale file handle")

    (stores := Stores(tmp_path)).fill(EVERY_KIND)
    monkeypatch.setattr(os, "fstat", stale)
    with pytest.raises(ConfigError, match="Stale file handle"):
        stores.fill(EVERY_KIND)
    monkeypatch.undo()
    assert stores.fill(EVERY_KIND)[0].made == 0


def test_a_copied_study_gets_a_store_of_its_own_and_a_moved_one_keeps_its(tmp_path):
    (first := Stores(tmp_path / "first")).fill(EVERY_KIND)
    copy = Stores(shutil.copytree(tmp_path / "first", tmp_path / "copy"))
    _, masks, _ = first.draw(EVERY_KIND)
    first.fill(EVERY_KIND)
    assert copy.fill(EVERY_KIND)[0].made == 9
    assert "first/party0 and copied" in min(copy.notices)
    assert not np.array_equal(copy.draw(EVERY_KIND)[1][0][0], masks[0][0])

    (tmp_path / "link").symlink_to(tmp_path / "first")
    assert Stores(tmp_path / "link").fill(EVERY_KIND)[0].made == 0
    moved = Stores((tmp_path / "first").rename(tmp_path / "moved"))
    first.fill(EVERY_KIND)
    assert moved.fill(EVERY_KIND)[0].made == 0


@pytest.mark.parametrize("seed", range(3))
def test_crashes_and_restored_copies_never_deal_a_seed_and_serial_twice(
    tmp_path, often, monkeypatch, seed
):
    dice, stores, copies, dealt = random.Random(seed), Stores(tmp_path, 3), [], []
    deal, fsync = dealer.deal, os.fsync

    def noting(streams, kind, serial):
        dealt.extend(stream.words(serial, 999, (2,)).tobytes() for stream in streams)
        return deal(streams, kind, serial)

    def sometimes(handle):
        if dice.random() < 0.02:
            raise Crash

    monkeypatch.setattr(dealer, "deal", noting)
    monkeypatch.setattr(os, "fsync", sometimes)
    for _ in range(8):
        with suppress(Crash):
            stores.fill(LONG)
        copies.append(stores.back_up(dice.randrange(3)))
        if dice.random() < 0.4:
            dice.choice(copies)()
    monkeypatch.setattr(os, "fsync", fsync)
    stores.fill(LONG)
    assert stores.draw(LONG)[2]["made_on_the_fly"] == 0
    assert len(set(dealt)) == len(dealt) >= 3 * len(LONG)


def test_too_little_room_at_one_party_costs_nobody_the_old_store(tmp_path, monkeypatch):
    (stores := Stores(tmp_path)).fill(EVERY_KIND)
    before = contents(stores)
    free = dict(zip(stores.folders, (1 << 40, 2_000_000), strict=True))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free[path]))
    with pytest.raises(OutputError, match=r"needs 9\.0 MB in .*party1, and there is room for 2\.0"):
        stores.fill([DaBits(1, 1_000_000)])
    assert contents(stores) == before


def test_a_disk_that_fills_up_is_explained_and_loses_nothing(tmp_path, often, monkeypatch):
    def full(handle):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def progress(party, done):
        if (party, done) == (1, 12):
            patch.setattr(os, "fsync", full)

    stores = Stores(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OutputError, match="No space left"):
        stores.fill(LONG, progress)
    assert stores.fill(LONG)[0].made == len(LONG) - 12
    stores.draw(LONG)


def test_parties_with_different_plans_make_nothing(tmp_path):
    with pytest.raises(DisagreementError, match="needs other preprocessing"):
        Stores(tmp_path).fill(iter(EVERY_KIND))  # the first party alone gets the items


@pytest.mark.parametrize(
    ("epochs", "orders"),
    [
        *((epochs, None) for epochs in ("more", [], [1], [0, 0], [0, 5, 3], [0, 1.0], [0, [1]])),
        *(([0], orders) for orders in (7, [["Seeds"]], [product((0, 0)).encode()])),
    ],
    ids=str,
)
def test_the_dealer_refuses_bad_orders(epochs, orders):
    def party(channel):
        channel.send_public(2, epochs)
        channel.push(2, [np.zeros(32, np.uint8)])
        channel.send_public(2, orders)

    with pytest.raises(PeerError, match="sent a bad order"):
        run_in_memory([party, party, serve_store], (0, 1))
