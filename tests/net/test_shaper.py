"""The shaper's arithmetic on a fake clock, then lower bounds and correctness over real TLS."""

import random
import threading
import time
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
from support.memory import run_in_memory

from mpcnet.errors import ConfigError, DisagreementError, InputError, PeerError
from mpcnet.net import Link, run
from mpcnet.net.shaper import SOCKET_BUFFER, Shaped, Wire

MEGABYTE_A_SECOND = Link(0.08, 8e6)


class Pipe:
    """A connection to itself, which moves at most `step()` bytes a call, and a clock."""

    def __init__(self, step=lambda: 1 << 30):
        self.bytes, self.step, self.now, self.ahead_limit = bytearray(), step, 100.0, 0

    def shaped(self, link):
        return Shaped(self, link, link, lambda: self.now)

    def write(self, pieces):
        room = self.step()
        while pieces and room:
            piece = pieces.popleft()
            self.bytes += piece[:room]
            if len(piece) > room:
                pieces.appendleft(piece[room:])
            room -= min(room, len(piece))
        return not pieces

    def read(self, view):
        count = min(len(view), len(self.bytes), self.step())
        view[:count] = self.bytes[:count]
        del self.bytes[:count]
        return count

    def read_ahead(self):
        return False


def pieces(*contents):
    return deque(map(memoryview, contents))


def test_messages_queue_for_the_bandwidth_and_overlap_in_the_delay():
    wire = Wire(MEGABYTE_A_SECOND)
    arrivals = [wire.send(size, now) for size, now in [(1000, 5), (3000, 5), (10, 5.01), (500, 9)]]
    assert arrivals == pytest.approx([5.041, 5.044, 5.05001, 9.0405], abs=1e-9)


def test_jitter_spreads_evenly_and_never_reorders():
    wire = Wire(Link(0.08, 1e12, 0.005), random.Random(1).uniform)
    delays = [wire.send(1, now) - now for now in range(2000)]
    assert np.quantile(delays, [0, 0.5, 1]) == pytest.approx([0.035, 0.04, 0.045], abs=3e-4)
    close = [wire.send(1, 3000 + i * 1e-4) for i in range(2000)]
    assert close == sorted(close)
    assert close[-1] < 3000.2 + 0.045


def test_bytes_arrive_at_their_time_while_the_sender_does_nothing():
    pipe, place = Pipe(), memoryview(bytearray(100_000))
    stream = pipe.shaped(MEGABYTE_A_SECOND)
    assert stream.write(pieces(bytes(100_000)))
    assert (stream.read(place), stream.readable_at) == (0, pytest.approx(100.045))
    for pipe.now, count in [(100.0449, 0), (100.0901, 50_000), (100.1399, 45_000), (101, 5000)]:
        assert stream.read(place) == count
    assert stream.readable_at is None


def test_a_sender_is_ahead_by_the_bytes_in_flight_and_one_buffer():
    pipe, total = Pipe(), 6 << 20
    stream, queue = pipe.shaped(MEGABYTE_A_SECOND), pieces(bytes(total))
    assert not stream.write(queue)
    assert stream.writable_at == pytest.approx(100 + SOCKET_BUFFER / 4e6, abs=0.005)
    pipe.now = 101.1001
    assert not stream.write(queue)
    ahead = total - len(queue[0]) - stream.read(memoryview(bytearray(total)))
    assert ahead == pytest.approx(SOCKET_BUFFER + 40_000, abs=5000)


@pytest.mark.parametrize("link", [Link(0.08, 8e6, 0.04), Link(0, 1e3), Link()], ids=str)
def test_any_cuts_give_the_same_bytes(link):
    rng = random.Random(2)
    pipe = Pipe(lambda: rng.choice([0, 1, 5, 13, 4000, 90_000]))
    contents = [rng.randbytes(rng.choice([1, 21, 1460, 5000, 70_000])) for _ in range(30)]
    stream, queue, got = pipe.shaped(link), pieces(*contents), bytearray()
    while not stream.write(queue) or pipe.bytes:
        place = memoryview(bytearray(rng.choice([1, 21, 50_000])))
        got += place[: stream.read(place)]
        pipe.now = stream.readable_at or pipe.now
    assert got == b"".join(contents)


@pytest.fixture
def play(endpoints, start):
    def play(link, *bodies, timeout=15.0):
        link = Link.parse(link) if isinstance(link, str) else link
        parties = endpoints(len(bodies), timeout)
        waits = [start(run, p, {}, bodies[p.id], link=link) for p in parties]
        return [wait() for wait in waits]

    return play


@pytest.mark.parametrize(
    "link", ["lan", "10ms,2gbit,jitter=5ms", {(0, 1): Link(0.01, 2e9), (1, 0): Link()}], ids=str
)
def test_a_link_changes_no_result_byte_count_or_round(play, link):
    def body(channel):
        peers, right = set(channel.group) - {channel.id}, []
        for size in (0, 1, 5000, 200_000):
            base = np.arange(size)
            send = dict.fromkeys(peers, (base + channel.id,))
            got = channel.exchange(send, dict.fromkeys(peers, (base.nbytes,)))
            right += [np.array_equal(got[p][0].view(base.dtype), base + p) for p in peers]
        return all(right), channel.publish(channel.id), channel.rounds, channel.bytes_sent

    results = play(link, body, body, body)
    assert results == run_in_memory([body] * 3).results
    assert all(result[0] for result in results)


@pytest.mark.parametrize(
    ("link", "size", "least"),
    [
        ("lan", 8, 0.0005),
        ("wan", 6_000_000, 0.02 + 0.24),
        ("1.6s,1gbit", 8, 0.8),  # the closing barrier waits twice as long again
        ("0ms,80kbit", 18_000, 1.8),
    ],
)
def test_nothing_is_early_and_no_wait_is_a_deadlock_or_a_silence(play, clock, link, size, least):
    def sender(channel):
        clock.start()
        sent = time.monotonic()
        channel.push(1, [np.ones(size, np.uint8)])
        return sent

    def receiver(channel):
        return int(channel.pull(0, [size])[0].sum()), time.monotonic()

    one_way = {(0, 1): Link.parse(link), (1, 0): Link()}
    sent, (total, arrived) = play(one_way, sender, receiver, timeout=1.5)
    assert total == size
    assert arrived - sent >= least


def test_bytes_travel_while_their_sender_is_busy(play):
    arrived = threading.Event()

    def sender(channel):
        channel.push(1, [np.zeros(1 << 20, np.uint8)])
        return arrived.wait(10)

    def receiver(channel):
        channel.pull(0, [1 << 20])
        arrived.set()

    assert play("wan", sender, receiver) == [True, None]


def test_a_failure_does_not_queue_behind_the_data(play):
    def failing(channel):
        channel.push(0, [np.zeros(100_000, np.uint8)])  # more than 13 minutes of this link
        raise InputError

    def pushing(channel):
        channel.push(0, [np.zeros(8 << 20, np.uint8)])

    errors = play("10s,1kbit", lambda c: c.pull(2, [100_000]), pushing, failing)
    assert [(type(error), error.party) for error in errors[:2]] == [(PeerError, 2)] * 2


def test_a_real_deadlock_is_still_found(play):
    def body(channel):
        channel.publish(None)
        channel.receive_public(1 - channel.id)

    assert all("deadlock" in str(error) for error in play("wan", body, body))


def test_parties_must_agree_on_the_link(endpoints, start):
    links = [Link.parse("wan"), None]
    waits = [start(run, p, {}, lambda c: None, link=links[p.id]) for p in endpoints(2)]
    errors = [wait() for wait in waits]
    assert [type(error) for error in errors] == [DisagreementError] * 2
    assert all("the network from party 0 to party 1" in str(error) for error in errors)


def test_a_link_between_hosts_is_refused(endpoints):
    own = endpoints(2)[0]
    own = replace(own, members=(own.members[0], replace(own.members[1], host="127.0.0.2")))
    with pytest.raises(ConfigError, match="only within one machine"):
        run(own, {}, lambda channel: None, link=Link.parse("lan"))
