"""Tests the connections to the peers without joining a run, for `mpcnet check`.

Every message that opens a stream has the key "probe", and none is a greeting. A party answers it
with its greeting and changes nothing. Two probes that meet go on to measure their link, and to
tell each other how their own calls fared.

Invariants:
- No TLS alert is sent, since a party stops when a peer refuses its certificate.
- The holder of a wrong or flawed certificate is told the listed one's fingerprint and flaw alone.
- A party measures one link at a time. The lower id of a pair takes its turn first, so no two
  parties wait for each other.
"""

import asyncio
import contextlib
import dataclasses
import secrets
import socket
import ssl
from collections import deque
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

import uvloop

from mpcnet.net import identity, measurement, sockets, tls
from mpcnet.net.control import Malformed, printable
from mpcnet.net.message_stream import MessageStream
from mpcnet.net.roster import Endpoint, Member

CALL_SECONDS = 4.0  # to connect, and again for a handshake and for an answer
MEASURE_SECONDS = 30.0  # for one link
GRACE = 5.0  # seconds that a peer which is there gets to call this party
LINGER = 1.5  # seconds that a peer with a wrong certificate gets to find out the same
PAUSE = 0.25  # seconds between two calls
MAX_PENDING = 128

_WRONG_PLACE = ("foreign", "certificate", "flawed", "mute")
_PERMANENT = (*_WRONG_PLACE, "rejected")  # obstacles that waiting will not remove


@dataclasses.dataclass
class Contact:
    """What has been learned of a peer.

    `obstacle` is why the last call failed: "unresolved", "refused", "silent", "unreachable",
    "closed" or "stalled" (in the handshake), "foreign" (not TLS 1.3), "certificate" (not the listed
    one), "flawed", "mute" (this party has no key), "rejected" (closed on seeing this party's
    certificate) or "malformed".
    """

    obstacle: str | None = None
    presented: bytes | None = None  # the certificate at its address
    reached: bool = False  # it answered this party
    called: bool = False  # it called this party
    state: str | None = None  # "checking"; of a party, "waiting", "running" or "stopping"
    agenda: list[Any] | None = None
    excuses: bool = False  # it runs without this party
    faults: list[str] = dataclasses.field(default_factory=list)  # its own, by class of error
    its_call: tuple[str, str] | None = None  # the address that it dials, and the obstacle there
    objection: tuple[str, str] | None = None  # what it lists for this party, and any flaw
    figures: measurement.LinkFigures | None = None
    finished: bool = False
    broke_off: bool = False


class _Quiet(tls.Connection):
    def write(self, pieces: deque[memoryview]) -> bool:
        return self.error is None and super().write(pieces)


class Probe:
    """One party's side of the test.

    Without `keyed`, it only looks at who answers. A member's certificate may be empty.
    """

    def __init__(
        self, endpoint: Endpoint, agenda: list[Any], faults: list[str], keyed: bool
    ) -> None:
        self._endpoint, self._process = endpoint, secrets.token_bytes(16)
        self._hello = {"probe": 1, "token": self._process, "agenda": agenda, "faults": faults}
        self._contacts = [Contact() for _ in endpoint.members]
        self._server, self._client = None, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if keyed:
            self._server = tls.context(endpoint, server=True)
            self._client = tls.context(endpoint, server=False)
        self._client.minimum_version = ssl.TLSVersion.TLSv1_3
        self._client.check_hostname = False
        self._client.verify_mode = ssl.CERT_NONE  # `_call` compares it with the listed one
        self._listening = False
        self._answered: set[bytes] = set()  # tokens of the probes that answered this one's call
        self._met: set[bytes] = set()
        self._talks: list[int] = []  # the peer of each talk in progress
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def holder(self) -> str | None:
        """The state of the process on this party's own port, if it is one of this party's."""
        me, (host, port) = self._endpoint.members[self._endpoint.id], self._endpoint.listening
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        uvloop.run(self._call(dataclasses.replace(me, host=host, port=port)))
        return self._contacts[me.id].state

    def run(
        self,
        listener: socket.socket | None,
        patience: dict[int, float],
        on_wait: Callable[[Member, Contact], None],
        on_done: Callable[[Member, Contact], None],
    ) -> None:
        """Seek each peer for its seconds of `patience`, and report it once, as soon as possible."""

        async def main() -> None:
            if listener is not None and self._server is not None:
                self._listening = True
                self._spawn(self._accept(listener, self._server))
            members = self._endpoint.members
            await asyncio.gather(
                *(self._follow(members[p], patience[p], on_wait, on_done) for p in patience)
            )
            while self._talks:
                await asyncio.sleep(0.02)

        uvloop.run(main())

    async def _follow(
        self,
        member: Member,
        patience: float,
        on_wait: Callable[[Member, Contact], None],
        on_done: Callable[[Member, Contact], None],
    ) -> None:
        contact, deadline = self._contacts[member.id], monotonic() + patience
        found, announced = None, False
        self._spawn(self._seek(member))
        while not contact.finished:
            await asyncio.sleep(0.02)
            if member.id in self._talks or not (contact.reached or contact.obstacle):
                continue
            if contact.reached and contact.state != "checking" and not self.awaits(contact):
                break
            if contact.state or contact.obstacle in _PERMANENT:
                found = found or monotonic()
                explained = contact.objection or contact.obstacle in _WRONG_PLACE
                deadline = found + (LINGER if explained else GRACE)
            if monotonic() >= deadline:
                break
            if not found and not announced:
                announced = True
                on_wait(member, contact)
        on_done(member, contact)

    def awaits(self, contact: Contact) -> bool:
        """Whether a party that waits for this one has yet to call."""
        waits = contact.state == "waiting" and not contact.excuses
        return waits and self._listening and not contact.called

    async def _seek(self, member: Member) -> None:
        while not self._contacts[member.id].reached:
            await self._call(member)
            await asyncio.sleep(PAUSE)

    async def _call(self, member: Member) -> None:
        """Dial a member once, and record the outcome."""
        contact, stream, stage = self._contacts[member.id], None, "connect"
        try:
            async with asyncio.timeout(3 * CALL_SECONDS):  # a resolver has its own long waits
                sock = await sockets.connect(member.host, member.port, CALL_SECONDS)
            stream, stage = MessageStream(_Quiet(sock, self._client)), "handshake"
            async with asyncio.timeout(CALL_SECONDS):
                began = monotonic()
                contact.presented = await stream.handshake()
                trip = monotonic() - began
            if objection := self._objection(member, contact.presented):
                contact.obstacle, stage = objection, "objecting"
                await self._object(stream, member, contact.presented)
                return
            stage = "answer"
            async with asyncio.timeout(CALL_SECONDS):
                began = monotonic()
                stream.send(self._hello)
                theirs = await stream.receive()
                trip = min(trip, monotonic() - began)
            token = self._note(contact, theirs)
            contact.reached, contact.obstacle, stage = True, None, "talk"
            if token is None:
                contact.figures = contact.figures or measurement.LinkFigures(trip)
            elif member.id != self._endpoint.id:
                self._answered.add(token)
                await self._talk(stream, member, token)
        except (OSError, Malformed, UnicodeError) as error:
            left = contact.obstacle in _PERMANENT and stage != "answer"
            if stage not in ("objecting", "talk") and not (contact.reached or left):
                contact.obstacle = _obstacle(stage, error)
        finally:
            if stream is not None:
                stream.close()

    def _objection(self, member: Member, presented: bytes) -> str | None:
        if presented != member.certificate:
            return "certificate"
        if self._server is None:
            return "mute"
        return "flawed" if identity.flaw(presented) else None

    async def _object(self, stream: MessageStream, member: Member, presented: bytes) -> None:
        """Tell a peer why it is not trusted, which it could not learn from its own calls."""
        others = [other.certificate for other in self._endpoint.members if other.id != member.id]
        if self._server is not None and member.certificate and presented not in others:
            listed = identity.fingerprint(member.certificate)
            flaw = identity.flaw(member.certificate)
            stream.send({"probe": 1, "lists": listed, "lapse": flaw.text if flaw else ""})
            async with asyncio.timeout(CALL_SECONDS):
                await stream.receive()

    async def _accept(self, listener: socket.socket, context: ssl.SSLContext) -> None:
        pending: dict[asyncio.Task[Any], None] = {}
        while True:
            sock, _ = await sockets.accept(listener)
            if len(pending) >= MAX_PENDING:
                del pending[oldest := next(iter(pending))]
                oldest.cancel()
            pending[self._spawn(self._answer(sock, context, pending))] = None

    async def _answer(
        self, sock: socket.socket, context: ssl.SSLContext, pending: dict[Any, None]
    ) -> None:
        callers = {member.certificate: member for member in self._endpoint.members}
        with sock, contextlib.suppress(OSError, Malformed), contextlib.ExitStack() as held:
            held.callback(pending.pop, asyncio.current_task(), None)
            stream = held.enter_context(contextlib.closing(MessageStream(_Quiet(sock, context))))
            async with asyncio.timeout(2 * CALL_SECONDS):
                if (member := callers.get(await stream.handshake())) is None:
                    return
                pending.pop(asyncio.current_task(), None)
                theirs = await stream.receive()
                contact = self._contacts[member.id]
                token = self._note(contact, theirs)
                contact.called = True
                stream.send({"probe": 1} if token is None else self._hello)
                await stream.flushed.wait()
            if token is not None and member.id != self._endpoint.id:
                await self._talk(stream, member, token)

    def _note(self, contact: Contact, message: dict[str, Any]) -> bytes | None:
        """Record a peer's first message.

        Return its token if it is a probe that can measure the link.
        """
        match message:
            case {"probe": _, "lists": str(listed), "lapse": str(lapse)}:
                contact.state, contact.objection = "checking", (printable(listed), printable(lapse))
            case {"probe": _, "token": bytes(token), "agenda": list(agenda), "faults": list(own)}:
                contact.state, contact.agenda = "checking", agenda
                contact.faults = [printable(fault) for fault in own[:8]]
                return token
            case {"agenda": list() | None as agenda} if "probe" not in message:
                active = "running" if message.get("running") else "waiting"
                contact.state = "stopping" if message.get("stop") else active
                contact.agenda, without = agenda, message.get("without")
                contact.excuses = isinstance(without, list) and self._endpoint.id in without
            case {"again": _}:  # a party in a run, seeking the process that had this port
                contact.state = "running"
            case _:
                raise Malformed
        return None

    async def _talk(self, stream: MessageStream, member: Member, token: bytes) -> None:
        """Measure the link and swap dialling outcomes, on the stream that the lower id picks."""
        contact, lower = self._contacts[member.id], self._endpoint.id < member.id
        chosen = lower and token not in self._met
        self._met.add(token)
        self._talks.append(member.id)
        try:
            async with asyncio.timeout(MEASURE_SECONDS * len(self._contacts)):
                if lower and not chosen:
                    stream.send({"turn": False})
                    await stream.flushed.wait()
                    return
                if not lower and not (chosen := bool((await stream.receive()).get("turn"))):
                    return
                async with self._turn:
                    stream.send({"turn": True})
                    if lower:
                        await stream.receive()
                    async with asyncio.timeout(MEASURE_SECONDS):
                        contact.figures = await measurement.measure(stream, lower)
                if token not in self._answered:  # earlier calls may have come before it listened
                    await self._call(member)
                dialled = sockets.address(member.host, member.port)
                stream.send({"dialled": dialled, "obstacle": contact.obstacle})
                theirs = await stream.receive()
                await stream.flushed.wait()
                if obstacle := theirs.get("obstacle"):
                    contact.its_call = printable(theirs.get("dialled"), 300), printable(obstacle)
                contact.finished, contact.broke_off = True, False
        except (OSError, Malformed):
            if chosen:
                contact.finished = contact.broke_off = True
        finally:
            self._talks.remove(member.id)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _obstacle(stage: str, error: Exception) -> str:
    if stage == "connect":
        if isinstance(error, socket.gaierror | UnicodeError):
            return "unresolved"
        if isinstance(error, ConnectionError):
            return "refused"
        return "silent" if isinstance(error, TimeoutError) else "unreachable"
    if isinstance(error, TimeoutError):
        return "stalled"
    if stage == "handshake":
        return "foreign" if isinstance(error, ssl.SSLError) else "closed"
    return "malformed" if isinstance(error, Malformed) else "rejected"
