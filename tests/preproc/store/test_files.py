"""The store on disk: its format, its lock, its modes, and what damage does."""

import hashlib
import random
import shutil
import stat
import tracemalloc
from pathlib import Path

import msgpack
import pytest
from blake3 import blake3
from support.stores import EVERY_KIND, Listed, Stores

from mpcnet.errors import BusyError, ConfigError, IntegrityError
from mpcnet.preproc.kinds import DaBits, TruncationPair
from mpcnet.preproc.store import State, disk_bytes, read_state
from mpcnet.preproc.store.folder import INDEX, RECORDS, STATE

FILES = (STATE, INDEX, RECORDS)
FIXTURE = Path(__file__).parent / "fixtures/version1"
STORED = [*EVERY_KIND, TruncationPair(4100, 3)]  # the last is packed in more than one block
HEAD = b"mpcnet stock\n"


@pytest.fixture
def stores(tmp_path):
    """Two parties' stores of every kind, made by a dealer in two epochs."""
    return Stores(shutil.copytree(FIXTURE, tmp_path / "stores"))


def sealed(version, content):
    body = HEAD + version.to_bytes(2, "little") + msgpack.packb(content)
    return body + blake3(body).digest()


def test_a_store_of_the_first_format_gives_the_same_items(stores):
    assert len(stores.state(0).epochs) == 2
    serials, masks, facts = stores.draw(STORED)
    assert (serials, facts["made_on_the_fly"]) == (list(range(10)), 0)
    digest = hashlib.sha256(b"".join(mask.tobytes() for item in masks for mask in item))
    assert digest.hexdigest()[:16] == "3b40ec8843942298"


def test_files_are_private_even_after_a_careless_copy(stores):
    folder = stores.folders[1]
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    stores.draw(EVERY_KIND, finish=False)
    fresh = Stores(folder.parent / "fresh")
    fresh.fill(EVERY_KIND)
    for place in (folder, fresh.folders[1]):
        assert stat.S_IMODE(place.stat().st_mode) == 0o700
        assert [stat.S_IMODE(path.stat().st_mode) for path in place.iterdir()] == [0o600] * 5


def test_a_folder_with_other_things_keeps_its_mode_and_them(tmp_path):
    stores = Stores(tmp_path)
    stores.folders[0].mkdir(0o750)
    (stores.folders[0] / "notes.txt").write_text("mine")
    stores.fill(EVERY_KIND)
    stores.draw(EVERY_KIND)
    assert stat.S_IMODE(stores.folders[0].stat().st_mode) == 0o750
    assert (stores.folders[0] / "notes.txt").read_text() == "mine"


def test_a_volume_whose_mode_cannot_be_set_will_do(stores, monkeypatch):
    def refuse(path, mode):
        raise PermissionError

    monkeypatch.setattr(Path, "chmod", refuse)
    assert stores.draw(EVERY_KIND)[0] == list(range(9))


def test_a_store_is_taken_once_at_a_time(stores):
    with stores.open(0), pytest.raises(BusyError, match="in use by another"):
        stores.open(0)
    stores.open(0).close()


@pytest.mark.parametrize("name", FILES)
def test_any_changed_bit_or_lost_tail_is_found_before_an_item_is_used(stores, name):
    path, dice = stores.folders[1] / name, random.Random(name)
    whole = path.read_bytes()
    places = [0, len(whole) - 1, *dice.sample(range(len(whole)), 20)]
    flipped = [whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in places]
    for content in [*flipped, *(whole[:i] for i in places)]:
        path.write_bytes(content)
        with pytest.raises(IntegrityError, match=f"damaged: .*{name}.*mpcnet offline"):
            stores.draw(EVERY_KIND)
    path.write_bytes(whole)
    assert stores.draw(EVERY_KIND)[0] == list(range(9))


@pytest.mark.parametrize("name", [INDEX, RECORDS])
def test_a_missing_file_or_another_stores_is_damage(stores, name, tmp_path):
    (other := Stores(tmp_path / "other")).fill(EVERY_KIND)
    for change in (lambda path: shutil.copy(other.folders[1] / name, path), Path.unlink):
        change(stores.folders[1] / name)
        with pytest.raises(IntegrityError, match=name):
            stores.draw(EVERY_KIND)


@pytest.mark.parametrize(("name", "count"), [(INDEX, 2100), (RECORDS, 1)])
def test_damage_during_a_run_is_found_on_reading(tmp_path, name, count):
    stores, kinds = Stores(tmp_path), [DaBits(1, 8)] * count  # more than is read ahead
    stores.fill(kinds)

    def program(source, channel):
        if channel.id == 1:
            with (stores.folders[1] / name).open("r+b") as file:
                file.seek(-30, 2)
                file.write(b"\xff" * 8)
        for kind in kinds:
            source.take(kind)

    with pytest.raises(IntegrityError, match=name):
        stores.run(lambda _: Listed(kinds), program)


def test_a_state_with_a_right_checksum_and_wrong_content_is_refused(stores):
    good, path = stores.state(0).model_dump(), stores.folders[0] / STATE
    assert State.decode(sealed(1, good)) == stores.state(0)
    wrong = [None, [], {}, {**good, "more": 1}]
    wrong += [{**good, key: value} for key in good for value in (None, -1, [[1]], 2.5)]
    wrong += [good | change for change in ({"used": 11}, {"seeds": []}, {"spent": True})]
    for content in wrong:
        path.write_bytes(sealed(1, content))
        with pytest.raises(IntegrityError) as caught:
            read_state(path.parent)
        assert caught.value.__cause__ is None


def test_a_later_format_is_neither_read_nor_replaced(stores):
    (path := stores.folders[0] / STATE).write_bytes(later := sealed(2, {}))
    with pytest.raises(ConfigError, match=r"format 2.*upgrade"):
        stores.fill(EVERY_KIND)
    assert path.read_bytes() == later


def test_no_seed_shows_in_a_state(stores):
    state = stores.state(0)
    assert not any(repr(seed) in f"{state} {state!r}" for seed in state.seeds)


def test_sizes_on_disk_are_as_planned_and_memory_does_not_follow_them(tmp_path):
    stores, kinds, held = Stores(tmp_path), [DaBits(1, 8)] * 1024, []
    for own, folder, slots in zip(stores.fill(kinds), stores.folders, [(), (1,)], strict=True):
        assert own.bytes == sum((folder / name).stat().st_size for name in (INDEX, RECORDS))
        assert 0 < own.bytes - 1024 * disk_bytes(kinds[0], slots) < 100

    def program(source, channel):
        for serial, kind in enumerate(kinds):
            source.take(kind)
            if channel.id == 1 and serial in (520, 1023):
                held.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        stores.run(lambda _: Listed(kinds), program)
    finally:
        tracemalloc.stop()
    assert held[1] < held[0] + 8 * 500  # less than a pointer for each item
