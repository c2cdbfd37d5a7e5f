"""Runs that start, over real TLS, with a thread for each party."""

import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from support.memory import run_in_memory
from support.processes import wait_until

from mpcnet.errors import (
    CheatError,
    DisagreementError,
    InputError,
    IntegrityError,
    PeerError,
    RangeError,
)
from mpcnet.net import control_thread, run, tls, transport, withdraw


@pytest.fixture
def play(endpoints, start):
    def play(*bodies, timeout=15.0, **options):
        parties = endpoints(len(bodies), timeout)
        waits = [start(run, p, {}, bodies[p.id], **options) for p in parties]
        return [wait() for wait in waits]

    return play


def everyone(channel, value):
    peers = [peer for peer in channel.group if peer != channel.id]
    got = channel.exchange(dict.fromkeys(peers, (value,)), dict.fromkeys(peers, (value.nbytes,)))
    return {peer: got[peer][0].view(value.dtype) for peer in peers}


def forever(channel):
    while True:
        everyone(channel, np.zeros(1))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_tls_gives_the_results_bytes_and_rounds_of_memory(play, count):
    def body(channel):
        sums = [
            sum(int(v.sum()) for v in everyone(channel, np.full(size, channel.id)).values())
            for size in (0, 1, 5000, 200_000)
        ]
        return sums, channel.publish(channel.id), channel.rounds, channel.bytes_sent

    results = play(*[body] * count)
    assert results == run_in_memory([body] * count).results
    assert results[0][0] == [size * sum(range(count)) for size in (0, 1, 5000, 200_000)]


def test_all_send_large_tensors_at_once(play):
    base = np.arange(5_000_000, dtype=np.uint64)

    def body(channel):
        got = everyone(channel, base + channel.id)
        return all(np.array_equal(value, base + peer) for peer, value in got.items())

    assert play(body, body, body) == [True] * 3


def test_the_same_ports_serve_run_after_run(endpoints, start):
    def many(endpoint):
        return [run(endpoint, {"run": i}, lambda c: sum(c.publish(1).values())) for i in range(8)]

    waits = [start(many, endpoint) for endpoint in endpoints()]
    assert [wait() for wait in waits] == [[3] * 8] * 3


def test_a_sender_runs_ahead_only_as_far_as_the_buffers_go(play):
    megabyte, pushed = np.ones(1 << 20, np.uint8), []

    def sender(channel):
        for i in range(128):
            channel.push(1, [megabyte])
            pushed.append(i)

    def receiver(channel):
        channel.receive_public(2)
        ahead = len(pushed)
        return ahead, sum(int(channel.pull(0, [1 << 20])[0][-1]) for _ in range(128))

    def slow(channel):
        wait_until(lambda: len(pushed) >= tls.READ_AHEAD >> 20)
        time.sleep(1.5)  # in which a sender that nothing holds back would go further
        channel.send_public(1, None)

    ahead, total = play(sender, receiver, slow)[1]
    assert total == 128
    assert tls.READ_AHEAD >> 20 <= ahead < 80


def test_parties_that_push_to_each_other_get_on(play):
    def body(channel):
        channel.push(1 - channel.id, [np.full(12 << 20, channel.id, np.uint8)])
        return int(channel.pull(1 - channel.id, [12 << 20])[0].sum())

    assert play(body, body) == [12 << 20, 0]


def test_an_exchange_leaves_nothing_behind_while_its_caller_computes(play):
    arrived = threading.Event()

    def sender(channel):
        channel.exchange({1: [np.zeros(30 << 20, np.uint8)]}, {})
        return arrived.wait(10)

    def receiver(channel):
        channel.exchange({}, {0: [30 << 20]})
        arrived.set()

    assert play(sender, receiver) == [True, None]


def test_a_busy_party_is_not_taken_for_dead(play, monkeypatch):
    monkeypatch.setattr(control_thread, "HEARTBEAT", 0.05)  # a pause counts as two at most

    def busy(channel):
        time.sleep(2.5)
        return channel.publish(1)

    def offloading(channel):
        return channel.publish(channel.offload(lambda seconds: time.sleep(seconds) or 2, 2))

    lines = []
    bodies = busy, offloading, lambda channel: channel.publish(3)
    results = play(*bodies, timeout=2.4, on_news=lines.append)
    assert not lines
    assert results == [{0: 1, 1: 2, 2: 3}] * 3


def test_offload_and_pull_inside_together_do_not_switch_tasks(play):
    def body(channel):
        order = []

        def first():
            channel.offload(time.sleep, 0.01)
            if channel.id:
                channel.pull(0, [8])
            else:
                channel.push(1, [np.zeros(1)])
            order.append("first")
            with pytest.raises(ZeroDivisionError):
                channel.offload(divmod, 1, 0)
            everyone(channel, np.zeros(2))

        channel.together(first, lambda: (order.append("second"), everyone(channel, np.zeros(1))))
        return order, channel.rounds

    assert play(body, body) == [(["first", "second"], 1)] * 2


@pytest.mark.parametrize(
    ("error", "phrase"),
    [
        (InputError("salary 91234 in row 7"), "stopped because its input failed"),
        (ValueError("91234"), "failed"),
        (MemoryError(), "stopped because it has too little memory"),
        (KeyboardInterrupt(), "was interrupted"),
    ],
)
def test_peers_learn_who_stopped_and_only_the_phrase(play, error, phrase):
    def failing(channel):
        everyone(channel, np.zeros(1))
        raise error

    *others, own = play(forever, forever, failing)
    assert own is error
    for other in others:
        assert (type(other), other.party) == (PeerError, 2)
        assert str(other) == f"party 2 (helper) {phrase}"


def test_a_failed_integrity_check_has_status_4_everywhere(play, endpoints, start):
    def failing(channel):
        raise IntegrityError("row 7")

    first, second = endpoints(2)
    leaving = start(withdraw, second, IntegrityError("row 7"), 10)
    for error in (play(forever, failing)[0], start(run, first, {}, forever)()):
        assert isinstance(error, IntegrityError)
        assert (error.status, error.party) == (4, 1)
        assert str(error) == "party 1 (lab) stopped because an integrity check failed"
    leaving()


def test_everyone_names_the_three_who_may_have_cheated(play):
    def receiver(channel):
        raise CheatError.among(channel.members, 2, 0, channel.id)

    for error in play(forever, receiver, forever, forever):
        assert (type(error), error.status, error.suspects) == (CheatError, 4, (2, 0, 1))
        assert "party 2 (helper) sent to party 1 (lab)" in str(error)
        assert "hash from party 0 (clinic). Any of the three may be the cheat" in str(error)


def test_a_protocol_confirms_what_was_published(play):
    def body(channel):
        seen = []
        channel.confirm = lambda packed: seen.append((packed, everyone(channel, np.ones(1)).keys()))
        return channel.publish(channel.id + 5), seen, channel.rounds

    assert play(body, body)[0] == ({0: 5, 1: 6}, [({0: b"\5", 1: b"\6"}, {1})], 2)


def test_a_failure_reaches_offload_local_work_and_the_barrier(play):
    release = threading.Event()

    def local(channel):
        while True:
            channel.note("add")
            time.sleep(0.001)

    def failing(channel):
        time.sleep(0.3)
        raise InputError

    results = play(lambda c: c.offload(release.wait), local, lambda c: "done", failing)
    release.set()
    assert [(type(error), error.party) for error in results[:3]] == [(PeerError, 3)] * 3


def test_parties_that_stop_on_one_public_value_each_raise_their_own_error(play, monkeypatch):
    monkeypatch.setattr(transport, "GRACE", 20.0)  # for the slowest to end its round

    def body(channel):
        channel.publish(None)
        raise RangeError

    assert [type(error) for error in play(body, body, body)] == [RangeError] * 3


def reveal(to):
    def body(channel):
        channel.note(f"reveal to {to}")
        if channel.id == to:
            channel.exchange({}, {1 - to: [8]})
        else:
            channel.exchange({to: [np.zeros(1)]} if channel.id == 1 - to else {}, {})

    return body


def test_waiting_for_each_other_shows_both_operations_to_all(play):
    errors = play(reveal(0), reveal(1), reveal(0))
    assert [(type(error), error.party) for error in errors] == [
        (DisagreementError, party) for party in (1, 0, 1)
    ]
    assert all('"reveal to 0"' in str(e) and '"reveal to 1"' in str(e) for e in errors)


def test_a_deadlock_with_the_dealer_is_an_error(play):
    errors = play(
        lambda c: c.pull(2, [8]), lambda c: None, lambda c: c.receive_public(0), group=[0, 1]
    )
    assert all(isinstance(error, DisagreementError) for error in errors)
    assert all("party 0 (clinic) waits for party 2 (helper)" in str(error) for error in errors)


def test_pushing_more_to_each_other_than_any_buffer_holds_is_an_error(play):
    def body(channel):
        channel.push(1 - channel.id, [np.zeros(200 << 20, np.uint8)])

    assert all("waits to send to" in str(error) for error in play(body, body))


def test_a_sender_far_ahead_still_shows_where_it_differed(play):
    def body(channel):
        for step in range(10_000):
            channel.note("scale", 7 + (channel.id == 2 and step == 40))
            if channel.id == 2:
                channel.push(1, [np.zeros(1)])
            elif channel.id == 1:
                channel.pull(2, [8])

    errors = play(body, body, body)
    assert all("operation 41" in str(e) and "public operands differ" in str(e) for e in errors)
    assert [error.party for error in errors[:2]] == [2, 2]


def test_nobody_returns_if_one_party_ends_elsewhere(play):
    errors = play(lambda c: c.note("add"), lambda c: c.note("add"), lambda c: None)
    assert all('"add" where party 2 (helper) ran "the end' in str(error) for error in errors)


def test_nobody_returns_if_two_others_leave_data_unread(play):
    errors = play(lambda c: c.push(1, [np.zeros(1)]), lambda c: None, lambda c: None)
    assert [type(error) for error in errors] == [DisagreementError] * 3


def test_addresses_may_differ_by_viewpoint(endpoints, start):
    first, second = endpoints(2)
    own = first.members[0]
    hidden = (replace(own, host="localhost", port=1), replace(first.members[1], host="localhost"))
    first = replace(first, members=hidden, listen=(own.host, own.port))
    waits = [start(run, party, {}, lambda channel: channel.id) for party in (first, second)]
    assert [wait() for wait in waits] == [0, 1]
