"""Crowds at the handshaker, peers that break the limits, and the forms that an address can take."""

import os
import socket
import ssl
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import pytest
from support.processes import wait_until
from support.relay import Network

from mpcnet.errors import PeerError
from mpcnet.net import control, handshake, mesh, message_stream, peer_connection, run, tls


def body(channel):
    return sum(channel.publish(1).values())


def client_hello():
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="party").do_handshake()
    return outgoing.read()


@contextmanager
def crowd(address, count=200):
    """Idle, garbled, dripping and stalled callers. One that is dropped calls again."""
    hello, over, gathered = client_hello(), threading.Event(), threading.Event()
    scripts = [[], [b"GET / HTTP/1.1\r\n\r\n"], [bytes([byte]) for byte in hello], [hello]]
    callers = {}

    def step(number):
        if number not in callers:
            callers[number] = socket.create_connection(address), iter(scripts[number % 4])
        sock, script = callers[number]
        sock.sendall(next(script, b""))
        with suppress(BlockingIOError):
            if not sock.recv(1 << 16, socket.MSG_DONTWAIT):
                raise ConnectionResetError

    def pester():
        while not over.wait(0.02):
            for number in range(count):
                try:
                    step(number)
                except OSError:
                    if number in callers:
                        callers.pop(number)[0].close()
            if len(callers) > count // 2:
                gathered.set()

    (thread := threading.Thread(target=pester)).start()
    try:
        assert gathered.wait(20)
        yield
    finally:
        over.set()
        thread.join()
        for sock, _ in callers.values():
            sock.close()


def descriptors():
    return len(os.listdir("/dev/fd"))


@pytest.mark.parametrize("room", [handshake.MAX_PENDING, 100])
def test_a_crowd_keeps_no_peer_out_at_the_start_or_later(endpoints, start, monkeypatch, room):
    monkeypatch.setattr(handshake, "MAX_PENDING", room)
    net = Network(endpoints(2))
    first, second = net.parties

    def dropping(channel):
        body(channel)
        if channel.id == 1:
            net.relays[1].holding = True  # so that both connections must pass the crowd
            net.cut()
        return body(channel), wait_until(lambda: channel.reconnections >= 2), descriptors()

    before = descriptors()
    with ExitStack() as stack:
        stack.callback(net.close)
        waits = [start(run, first, {}, dropping)]
        stack.enter_context(crowd(first.listen))
        waits.append(start(run, second, {}, dropping))
        for total, reconnected, held in (wait() for wait in waits):
            assert (total, reconnected) == (2, True)
            assert held < before + 200 + min(room, 200) + 90


def test_a_member_cannot_take_every_handshake_slot_or_send_an_endless_handshake(endpoints, start):
    first, second = endpoints(2)
    address, context = (first.members[0].host, first.members[0].port), tls.contexts(second)[0]
    listening = threading.Event()
    wait = start(run, first, {}, body, on_wait=lambda text: listening.set())
    assert listening.wait(10)
    with ExitStack() as stack:
        calls = [
            stack.enter_context(context.wrap_socket(socket.create_connection(address, 10)))
            for _ in range(mesh.MAX_GREETINGS + 2)
        ]
        assert calls[0].recv(1) == b""
        long = stack.enter_context(socket.create_connection(address, 5))
        record = b"\x16\x03\x01\x40\x00"  # a hello that declares 120 KiB, in records of 16 KiB
        with suppress(ConnectionError):
            long.sendall(record + b"\x01\x01\xe0\x00" + bytes(16380) + (record + bytes(16384)) * 5)
            assert long.recv(1) == b""
        assert [run(second, {}, body), wait()] == [2, 2]


@pytest.mark.parametrize(
    "messages",
    [
        [{"received": 0}] * 5000,
        [{"received": 0, "padding": bytes(message_stream.BRIEF)}],
        [{"received": -1}],
        [{"beat": None, "sent": 0, "received": 0, "broken": {"data": "0"}}],
        [{"other": 1}],
    ],
)
def test_a_peer_that_floods_or_garbles_its_watch_line_is_refused(
    endpoints, start, monkeypatch, messages
):
    beat, queued = peer_connection.PeerConnection.beat, list(messages)

    def flooding(self, stall=None):
        while self._member.id == 0 and self.confirmed and queued:
            self.control.send(queued.pop())
        beat(self, stall)

    def idle(channel):
        while True:
            channel.note("add")
            time.sleep(0.01)

    monkeypatch.setattr(peer_connection.PeerConnection, "beat", flooding)
    errors = [wait() for wait in [start(run, party, {}, idle) for party in endpoints(2)]]
    assert [type(error) for error in errors] == [PeerError] * 2
    assert str(errors[0]) == "party 1 (lab) sent a message that breaks the protocol"


def test_a_message_cannot_unfold_into_millions_of_lists(monkeypatch):
    monkeypatch.setattr(control, "MAX_CONTAINERS", 100)
    assert control.unpack(control.pack([[]] * 99)) == [[]] * 99
    for empty in (b"\x90", b"\x80"):
        with pytest.raises(control.Malformed):
            control.unpack(b"\xdc\x00\x64" + empty * 100)


def moved(parties, host, listen=None):
    members = tuple(replace(member, host=host) for member in parties[0].members)
    return [
        replace(party, members=members, listen=listen and (listen, members[party.id].port))
        for party in parties
    ]


def cutting(channel):
    """Break the data connection under the program."""
    body(channel)
    if channel.id == 0:
        channel._streams[1].socket.shutdown(socket.SHUT_RDWR)
    return body(channel), wait_until(lambda: channel.reconnections)


@pytest.mark.parametrize(
    ("host", "listen"), [("localhost", None), ("::1", None), ("::1", "::"), ("127.0.0.1", "::")]
)
def test_names_and_ipv6_serve_at_the_start_and_later(endpoints, start, host, listen):
    waits = [start(run, party, {}, cutting) for party in moved(endpoints(2), host, listen)]
    assert [wait() for wait in waits] == [(2, 1)] * 2


def test_a_name_is_looked_up_at_each_call_and_every_address_is_tried(endpoints, start, monkeypatch):
    """The parties listen at 127.0.0.1. An address that always refused does not show them gone."""
    known, failures = ["::1", "127.0.0.1"], []

    async def resolve(host, port):
        assert host == "party.example"
        with suppress(IndexError):
            raise failures.pop()
        return [socket.getaddrinfo(each, port, type=socket.SOCK_STREAM)[0] for each in known]

    def failing_names(channel):
        body(channel)
        if channel.id == 0:
            failures.extend([socket.gaierror] * 6)
        return cutting(channel)

    monkeypatch.setattr(handshake.sockets, "resolve", resolve)
    parties = moved(endpoints(2), "party.example", "127.0.0.1")
    waits = [start(run, party, {}, failing_names) for party in parties]
    assert [wait() for wait in waits] == [(2, 1)] * 2
    assert not failures
