import hashlib
import random

import numpy as np
import pytest
from support.memory import run_in_memory

from mpcnet.crypto import groups, points
from mpcnet.data import matching
from mpcnet.errors import PeerError
from mpcnet.online.protocols.planned import PlannedChannel
from mpcnet.plan import simulator


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(matching, "CHUNK", 16)


def run(lists, progress=lambda done, total: None, change_first=lambda channel: None):
    """A list for each party, or None for one without a table. Party 0's channel may be changed."""
    sizes = {party: len(ids) for party, ids in enumerate(lists) if ids is not None}

    def program(channel):
        if channel.id == 0:
            change_first(channel)
        return matching.match(channel, sizes, lists[channel.id] or (), progress)

    return run_in_memory([program] * len(lists))


def drawn(*sizes):
    rng = random.Random(sum(filter(None, sizes)))
    return [size and [f"id-{n}" for n in rng.sample(range(50), size)] for size in sizes]


@pytest.mark.parametrize(
    "sizes", [(40, 33), (16, None, 32), (None, 45, 1), (50, 50), (40, 35, 45), (45, 45, 40, 48)]
)
def test_owners_find_the_common_ids_and_others_their_number(sizes):
    lists = drawn(*sizes)
    common = set.intersection(*(set(ids) for ids in lists if ids))
    for ids, found in zip(lists, run(lists).results, strict=True):
        assert found == (len(common), [at for at, id in enumerate(ids or ()) if id in common])


def test_ids_are_text_and_an_overlap_may_be_empty():
    assert run([["007", "é", "a"], ["7", "A", "é"]]).results == [(1, [1]), (1, [2])]
    assert run([["a", "b"], ["b", "c"], ["c", "a"]]).results == [(0, [])] * 3


def test_a_party_without_ids_hears_one_number():
    outcome = run([list("abc"), None, list("bcd")])
    assert outcome.received[1] == []
    assert outcome.heard[1] == [(0, b"\x02"), (2, b"\x00")]


def test_only_the_names_of_common_ids_are_the_same_in_two_runs():
    lists = drawn(30, 40, 35)
    common = set.intersection(*map(set, lists))
    first, second = (
        {
            x[at : at + 16]
            for got in run(lists).received
            for _, x in got
            for at in range(0, len(x), 16)
        }
        for _ in range(2)
    )
    assert first & second == {matching._short(id.encode()) for id in common}


def test_the_asker_cannot_tell_an_id_that_some_have_from_one_that_none_has():
    seen = []  # what the asker looks up in each table

    def watch(channel):
        def offload(function, *arguments):
            if isinstance(result := function(*arguments), np.ndarray):
                seen.append(result)
            return result

        channel.offload = offload

    others = [*"vwx", "all", "first"], [*"xyz", "all", "second"]
    run([["all", "first", "second", "none"], *others], change_first=watch)
    assert len(seen) == 2
    values = [value.tobytes() for table in seen for value in table]
    assert bytes(16) not in values
    assert len(set(values)) == 7  # the two shares of the common id alone are alike


def test_the_asker_shuffles_its_ids(monkeypatch):
    key = groups.new_scalar()
    monkeypatch.setattr(groups, "new_scalar", lambda: key)
    ids = list(map(str, range(16)))
    sent = matching._split(np.frombuffer(run([ids, ids]).received[1][0][1], np.uint8), 32)
    plain = [groups.multiply(key, points.hashed(b"mpcnet/v1/matching", x.encode())) for x in ids]
    assert sorted(sent) == sorted(plain)
    assert sent != plain


@pytest.mark.parametrize("bad", [bytes(32), b"\xff" * 32, (1).to_bytes(32, "little")])
def test_a_point_outside_the_group_is_its_senders_fault(bad):
    def lie(channel):
        exchange, point = channel.exchange, [np.frombuffer(bad, np.uint8)]
        channel.exchange = lambda send, sizes: exchange(dict.fromkeys(send, point), sizes)

    with pytest.raises(PeerError, match=r"party 0.* sent no valid point") as caught:
        run([["a"], ["a", "b"]], change_first=lie)
    assert caught.value.party == 0


def test_progress_counts_the_steps():
    steps = []
    run(drawn(20, 40), lambda *step: steps.append(step))
    assert sorted(steps) == sorted([(done, 4) for done in (1, 2, 3, 4)] * 2)


def test_a_dry_run_has_the_bytes_and_rounds_of_a_run():
    lists, sizes = drawn(40, None, 20, 33), {0: 40, 2: 20, 3: 33}

    def real(channel):
        found = matching.match(channel, sizes, lists[channel.id] or ())
        return found.size, channel.rounds, channel.bytes_sent

    outcome = run_in_memory([real] * 4)
    counts, rounds, sent = zip(*outcome.results, strict=True)

    def counted(post):
        matching.count_cost(stage := PlannedChannel(post), sizes, counts[0])
        stage.trace.cut()
        return stage.trace

    trace = simulator.simulate(outcome.channels[0].members, (0, 1, 2, 3), counted)[0]
    assert (trace.rounds(), trace.sent().total()) == (rounds[0], sum(sent))


def test_the_hash_to_the_group_is_separated_by_domain():
    import rbcl

    digest = hashlib.sha512(b"\x02abc").digest()
    assert points.hashed(b"ab", b"c") == rbcl.crypto_core_ristretto255_from_hash(digest)
    assert points.hashed(b"a", b"bc") != points.hashed(b"ab", b"c")


def test_work_on_all_cores_keeps_its_order(monkeypatch):
    monkeypatch.setattr(points, "cores", lambda: 3)
    assert points.on_all_cores(str, range(1000)) == list(map(str, range(1000)))
