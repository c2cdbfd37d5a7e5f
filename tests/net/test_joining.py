"""Who gets into the mesh, and what the others are told."""

import socket
import ssl
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest
from support.processes import wait_until

from mpcnet.errors import DisagreementError, InputError, PeerError
from mpcnet.net import handshake, identity, run, terms, withdraw


def body(channel):
    return sum(channel.publish(1).values())


def waiting(start, endpoint, **options):
    """Start a party, and return once it listens."""
    listening = threading.Event()
    wait = start(run, endpoint, {}, body, on_wait=lambda line: listening.set(), **options)
    assert listening.wait(10)
    return wait


def moved(endpoint, endpoints):
    """The same party, on a port that its peers do not know."""
    return replace(endpoint, listen=("127.0.0.1", endpoints(1)[0].members[0].port))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_parties_start_in_any_order(endpoints, start, order):
    parties = endpoints()
    waits = [waiting(start, parties[i]) for i in order[:2]]
    assert [run(parties[order[2]], {}, body), *(wait() for wait in waits)] == [3] * 3


def test_an_absent_party_is_announced_and_named(endpoints, start):
    first, second, _ = endpoints(timeout=1.5)
    lines = []
    patient = waiting(start, replace(second, timeout=600))
    for error in (start(run, first, {}, body, on_wait=lines.append)(), patient()):
        assert (type(error), error.party) == (PeerError, 2)
        assert str(error).startswith("party 2 (helper) did not join in time (127.0.0.1:")
    assert lines.count("waiting for party 2 (helper)") == 1


def test_a_different_job_is_named_by_its_key_even_to_a_latecomer(endpoints, start):
    parties = endpoints()
    jobs = [{"job": {"train": {"rate": 0.1, "epochs": epochs}}} for epochs in (5, 5, 6)]
    waits = {i: start(run, parties[i], jobs[i], body) for i in (0, 2)}
    time.sleep(0.5)
    waits[1] = start(run, parties[1], jobs[1], body)
    for i in (0, 1):
        error = waits[i]()
        assert (type(error), error.party) == (DisagreementError, 2)
        assert "(helper) disagrees on job.train.epochs: it is 6 there and 5 here" in str(error)
    assert "job.train.epochs: it is 5 there and 6 here" in str(waits[2]())


def test_versions_names_and_groups_are_compared(endpoints, start, monkeypatch):
    first, second = endpoints(2)
    renamed = replace(second, members=(first.members[0], replace(first.members[1], name="x")))
    for key, other, group in [("parties.1.name", renamed, None), ("computing", second, [0])]:
        waits = [start(run, first, {}, body), start(run, other, {}, body, group=group)]
        assert all(f"disagrees on {key}" in str(wait()) for wait in waits)
    wait = waiting(start, first)
    monkeypatch.setattr(terms, "VERSION", "99.0")
    assert "mpcnet version" in str(start(run, second, {}, body)())
    assert "mpcnet version: it is '99.0' there" in str(wait())


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ({"a": float("nan"), "b": 1}, {"b": 1, "a": float("nan")}, None),
        ({"a": None}, {}, ("a", "None", "not set")),
        ({}, {"a\x1b\n": "\x07"}, ("a", "not set", "'\\x07'")),
        ({"a": [{"b": 1}]}, {"a": [{"b": "1"}]}, ("a.0.b", "1", "'1'")),
        ({"a": [1]}, {"a": [1, 2]}, ("a", "[1]", "[1, 2]")),
    ],
)
def test_differences(ours, theirs, expected):
    assert terms.difference(ours, theirs) == expected


def test_two_parties_that_each_list_themselves_first(endpoints, start):
    first, second = endpoints(2)
    swapped = tuple(replace(member, id=1 - member.id) for member in reversed(first.members))
    waits = [start(run, p, {}, body) for p in (first, replace(second, id=0, members=swapped))]
    assert all("two parties both claim id 0" in str(wait()) for wait in waits)


@pytest.mark.parametrize("twin", [0, 2])
def test_one_identity_started_twice(endpoints, start, twin):
    parties = endpoints()
    waits = [waiting(start, parties[twin]), waiting(start, parties[1])]
    waits.append(start(run, moved(parties[twin], endpoints), {}, body))
    assert all(f"two parties both claim id {twin}" in str(wait()) for wait in waits)


def test_a_late_twin_does_not_end_a_run(endpoints, start, clock):
    parties, running, done = endpoints(2), threading.Event(), threading.Event()

    def long(channel):
        channel.publish(None)
        running.set()
        return channel.offload(done.wait, 20)

    waits = [start(run, party, {}, long) for party in parties]
    assert running.wait(10)
    twin = replace(moved(parties[0], endpoints), timeout=1)
    refused = start(run, twin, {}, body, handshaker=(calls := handshake.Handshaker(twin)))
    wait_until(lambda: calls.obstacles)
    clock.start()
    error = refused()
    done.set()
    assert "two parties both claim id 0" in str(error)
    assert [wait() for wait in waits] == [True, True]


def knock(address, version, identity=None):
    """What a TLS client gets to read from a party."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = version
    if identity:
        context.load_cert_chain(identity.certificate, identity.key)
    with (
        suppress(ssl.SSLError, ConnectionError),
        socket.create_connection(address, 10) as sock,
        context.wrap_socket(sock) as client,
    ):
        return client.recv(100)
    return b""


def test_strangers_are_dropped_and_do_not_end_the_wait(endpoints, start):
    first, second = endpoints(2)
    address = first.members[0].host, first.members[0].port
    wait = waiting(start, first)
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, 10)) for _ in range(300)]
        assert idle[300 - handshake.MAX_PENDING - 1].recv(1) == b""
        idle[-1].sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert knock(address, ssl.TLSVersion.TLSv1_2, second) == b""
        assert knock(address, ssl.TLSVersion.TLSv1_3) == b""
        assert knock(address, ssl.TLSVersion.TLSv1_3, endpoints(1)[0]) == b""
        assert [run(second, {}, body), wait()] == [2, 2]


def test_the_timeout_mentions_what_was_refused(endpoints, start, monkeypatch, clock):
    first, second = endpoints(2, timeout=1.5)
    address = first.members[0].host, first.members[0].port
    wait = waiting(start, first, handshaker=(calls := handshake.Handshaker(first)))
    knock(address, ssl.TLSVersion.TLSv1_2, second)
    knock(address, ssl.TLSVersion.TLSv1_3)
    wait_until(lambda: len(calls.refusals) == 2)
    monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 0.4)
    with socket.create_connection(address, 10) as idle:
        assert idle.recv(1) == b""
    clock.start()
    assert all(f"({why})" in str(wait()) for why in ("not TLS 1.3", "no certificate", "no answer"))


def test_a_party_with_an_unknown_certificate_is_told_so(endpoints, start, clock):
    *others, third = endpoints(timeout=2)
    new = endpoints(1)[0]
    member = replace(third.members[2], certificate=identity.read_certificate(new.certificate))
    third = replace(
        third, members=(*third.members[:2], member), key=new.key, certificate=new.certificate
    )
    waits = [waiting(start, party) for party in others]
    assert "refused this party's certificate" in str(start(run, third, {}, body)())
    clock.start()
    for error in (wait() for wait in waits):
        assert (type(error), error.party) == (PeerError, 2)
        assert "refused connections from 127.0.0.1 (an unknown certificate)" in str(error)


def test_a_member_at_anothers_address_is_not_taken_for_it(endpoints, start, clock):
    first, second, _ = endpoints(timeout=1.5)
    wrong = replace(first.members[2], port=first.members[1].port)
    other = start(run, second, {}, body)
    first = replace(first, members=(*first.members[:2], wrong))
    misled = start(run, first, {}, body, handshaker=(calls := handshake.Handshaker(first)))
    wait_until(lambda: "answers there" in calls.obstacles.get(2, ""))
    clock.start()
    error = misled()
    assert "party 1 (lab) answers there" in str(error)
    assert (error.party, other().party) == (2, 2)


@pytest.mark.parametrize("who", [0, 2])
def test_a_party_that_withdraws_tells_early_and_late_peers(endpoints, start, who):
    parties = endpoints()
    early = waiting(start, parties[1])
    leaving = start(withdraw, parties[who], InputError("row 7"), 600)
    time.sleep(0.2)
    for error in (start(run, parties[2 - who], {}, body)(), early()):
        assert error.party == who
        assert str(error) == f"{parties[0].members[who]} stopped because its input failed"
    assert leaving() is None


def test_withdrawing_gives_up_when_nobody_comes(endpoints, start):
    assert start(withdraw, endpoints(timeout=600)[0], InputError(), 0.2)() is None
