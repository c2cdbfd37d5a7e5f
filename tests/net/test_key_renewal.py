"""No TLS key protects more records than it may, and changing keys leaves no trace."""

import random
import ssl
import time
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from support.memory import run_in_memory
from support.processes import wait_until
from support.relay import Network

from mpcnet.errors import PeerError
from mpcnet.net import Link, control_thread, message_stream, peer_connection, run, tls

LIMIT = 40  # records


@pytest.fixture(autouse=True)
def records(monkeypatch):
    """The records that each session has encrypted, counted from their headers."""
    monkeypatch.setattr(tls, "MAX_RECORDS", LIMIT, raising=False)
    monkeypatch.setattr(control_thread, "HEARTBEAT", 0.05)
    monkeypatch.setattr(peer_connection, "RETRY", 0.04)
    counts, wrap = Counter(), ssl.SSLContext.wrap_bio

    def counting(context, incoming, outgoing, server):
        session = wrap(context, incoming, outgoing, server)

        def write(data):
            before, count = outgoing.read(), ssl.SSLObject.write(session, data)
            fresh, at = outgoing.read(), 0
            while at < len(fresh):
                at += 5 + int.from_bytes(fresh[at + 3 : at + 5], "big")
                counts[session] += 1
            outgoing.write(before + fresh)
            return count

        session.write = write
        return session

    monkeypatch.setattr(ssl.SSLContext, "wrap_bio", counting)
    yield counts
    assert max(counts.values(), default=0) <= LIMIT


def words(sender, step, size):
    return np.random.default_rng([sender, step]).integers(0, 1 << 63, size, np.uint64)


def program(sizes):
    """Parties 0 and 1 swap arrays. Party 2 is a dealer, which sends all its arrays ahead."""

    def body(channel):
        if channel.id == 2:
            for step, size in enumerate(sizes):
                channel.push(0, [words(2, step, size)])
            return channel.bytes_sent
        peer = 1 - channel.id
        for step, size in enumerate(sizes):
            got = channel.exchange({peer: (words(channel.id, step, size),)}, {peer: (8 * size,)})
            assert np.array_equal(got[peer][0].view(np.uint64), words(peer, step, size))
        for step, size in enumerate(sizes * (channel.id == 0)):
            (got,) = channel.pull(2, [8 * size])
            assert np.array_equal(got.view(np.uint64), words(2, step, size))
        return channel.bytes_sent, channel.rounds

    return body


def test_the_limit_is_within_that_of_rfc_8446(monkeypatch):
    monkeypatch.undo()
    assert tls.MAX_RECORDS < 2**24.5


@pytest.mark.parametrize(
    ("sizes", "link"),
    [([1] * 100, None), ([150_000, 7, 30_000], None), ([100_000, 1], Link.parse("2ms,2gbit"))],
    ids=["short records", "full records", "shaped"],
)
def test_keys_change_with_no_trace_in_results_counts_or_news(endpoints, start, sizes, link):
    body, news = program(sizes), []

    def counted(channel):
        return body(channel), channel.reconnections

    options = {"group": [0, 1], "link": link, "on_news": news.append}
    waits = [start(run, party, {}, counted, **options) for party in endpoints()]
    expected = run_in_memory([body] * 3, [0, 1]).results
    assert [wait() for wait in waits] == [(result, 0) for result in expected]
    assert not [text for text in news if "reconnected" in text]


def test_heartbeats_get_new_keys_too(endpoints, start, records, monkeypatch):
    monkeypatch.setattr(control_thread, "HEARTBEAT", 0.02)

    def body(channel):
        wait_until(lambda: sum(list(records.values())) > 3 * LIMIT)
        return channel.reconnections

    waits = [start(run, party, {}, body) for party in endpoints(2)]
    assert [wait() for wait in waits] == [0, 0]


@pytest.mark.parametrize(("lost", "refusing"), [("use", 0), ("start", 0), ("reply", 1)])
def test_a_renewal_that_breaks_off_is_repeated(endpoints, start, monkeypatch, refusing, lost):
    """Only one party can dial, and every other message of one kind is lost with its line."""
    receive, seen, asked = message_stream.MessageStream.receive, Counter(), set()
    send = message_stream.MessageStream.send

    def sending(self, message):
        if "start" in message:
            asked.add(self)
        send(self, message)

    async def lossy(self, *limit):
        message = await receive(self, *limit)
        kind = "reply" if self in asked else "start" if "start" in message else None
        if kind is None and message.get("use") in ("lower key", "higher key"):
            kind = "use"
        seen[kind] += 1
        if kind == lost and seen[kind] % 2:
            raise ConnectionResetError
        return message

    monkeypatch.setattr(message_stream.MessageStream, "send", sending)
    monkeypatch.setattr(message_stream.MessageStream, "receive", lossy)
    with closing(Network(endpoints(2))) as net:

        def body(channel):
            net.relays[refusing].refuse()
            peer, own = 1 - channel.id, words(channel.id, 0, 100_000)
            got = channel.exchange({peer: (own,)}, {peer: (own.nbytes,)})
            return np.array_equal(got[peer][0].view(np.uint64), words(peer, 0, 100_000))

        waits = [start(run, party, {}, body) for party in net.parties]
        assert [wait() for wait in waits] == [True, True]
    assert seen[lost] >= 3


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))]
)
def test_a_replay_may_span_keys(endpoints, start, monkeypatch, seed):
    monkeypatch.setattr(peer_connection, "QUIET", 0.6)
    monkeypatch.setattr(peer_connection, "OVERLAP", 0.2)
    body, draw = program([1, 60_000, 5000] * (5 if seed else 2)), random.Random(seed)
    with closing(Network(endpoints())) as net:
        for relay in net.relays:
            relay.budget = lambda: int(2 ** draw.uniform(10.5, 21))
        waits = [start(run, party, {}, body, group=[0, 1]) for party in net.parties]
        assert [wait() for wait in waits] == run_in_memory([body] * 3, [0, 1]).results


def test_with_no_way_to_a_new_key_the_run_ends_and_the_old_one_is_not_used(endpoints, start, clock):
    with closing(Network(endpoints(2, timeout=1.0))) as net:

        def body(channel):
            for relay in net.relays:
                relay.holding = True
            clock.start()
            program([100_000])(channel)

        began = time.monotonic()
        for wait in [start(run, party, {}, body) for party in net.parties]:
            assert isinstance(error := wait(), PeerError)
            assert "stopped answering" in str(error)
        assert time.monotonic() - began < 15
