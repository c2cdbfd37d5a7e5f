"""Joining the mesh: greeting each peer, comparing terms, and sorting connections by their use.

Each pair has two connections. The lower id dials the control connection (named "watch" on the wire)
and the higher id the data connection, so two parties meet whichever ids they claim. Every
connection starts with a greeting each way, the caller's first. A greeting carries its sender's
notice if that has stopped, which is how a party tells peers that it has no control connection to. A
pair is joined once a heartbeat shows that the peer has both connections, so a greeting that was
lost is simply sent again.

A party outside the computing group can be *excused* by any one member, in its greetings. No mesh is
complete before every member's greeting, so all members leave out the same parties.
"""

import asyncio
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

from mpcnet.errors import DisagreementError, PeerError
from mpcnet.net import peer_connection, terms
from mpcnet.net.control import Malformed
from mpcnet.net.handshake import Handshaker
from mpcnet.net.message_stream import MessageStream
from mpcnet.net.notices import Notice, twins
from mpcnet.net.roster import Endpoint
from mpcnet.net.tls import Connection

# Calls of one member that may be in their greeting at once.
MAX_GREETINGS = 16


class MeshEvents(peer_connection.PeerEvents, Protocol):
    """Callbacks for the events of joining the mesh."""

    notice: Notice | None

    def adopt(self, peer: int, data: Connection) -> None:
        """Start to monitor a new data connection."""

    def stop(self, notice: Notice, source: int, error: PeerError | None = None) -> None:
        """End the run because of a notice from party `source`."""


class Mesh:
    """One party's state while it joins. `agenda` is None for a party that only withdraws."""

    def __init__(
        self,
        endpoint: Endpoint,
        handshaker: Handshaker,
        agenda: list[Any] | None,
        events: MeshEvents,
        group: Collection[int],
        without: Collection[int],
    ) -> None:
        self.peers = [m.id for m in endpoint.members if m.id not in (endpoint.id, *without)]
        self.excused = set(without)
        self._group, self._without = group, sorted(without)
        self.data: dict[int, Connection] = {}
        self.told: set[int] = set()  # peers known to be stopping
        self.complete = False
        self._endpoint, self._handshaker = endpoint, handshaker
        self._agenda, self._events = agenda, events
        self._process = secrets.token_bytes(16)
        self.connections = {
            p: peer_connection.PeerConnection(endpoint, p, self._process, handshaker, events)
            for p in self.peers
        }
        self._greetings: dict[int, list[asyncio.Task[Any]]] = {}
        self._arrived = {peer: asyncio.Event() for peer in self.peers}

    def missing(self) -> list[int]:
        """The peers that are not known to share both connections with this party."""
        whole = [
            p
            for p, connection in self.connections.items()
            if connection.present and connection.confirmed
        ]
        return [p for p in self.peers if p not in self.data or p not in whole]

    async def dial(self, peer: int) -> None:
        """Call a peer until it has both connections or is known to be stopping."""
        member, pause = self._endpoint.members[peer], 0.02
        while not self.complete and peer not in self.told and peer in self.missing():
            self._arrived[peer].clear()
            if refusal := await self._handshaker.call(member, partial(self._greet, peer)):
                self.told.add(peer)
                error = PeerError(f"{member} {refusal}", peer)
                self._events.stop(Notice(self._endpoint.id, "refused"), self._endpoint.id, error)
            pause = min(2 * pause, 0.4)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._arrived[peer].wait()

    async def answer(self, stream: MessageStream, peer: int) -> None:
        """Greet a member that called."""
        ours = None
        with self._among_greetings(peer):
            async with asyncio.timeout(self._endpoint.timeout):
                theirs = await stream.receive()
                if "again" in theirs and peer in self.connections:
                    use = await self.connections[peer].answer(stream, theirs)
                else:
                    use = self._welcome(theirs, peer)
                    stream.send(ours := self._greeting(peer, use))
                    await stream.flushed.wait()
        if "probe" in theirs:  # `mpcnet check` only looks
            return
        if ours is None:
            await self.connections[peer].serve(stream, use)
            return
        if peer in self._arrived and use:
            self._arrived[peer].set()
        await self._settle(stream, peer, ours, use)

    @contextmanager
    def _among_greetings(self, peer: int) -> Iterator[None]:
        task, tasks = asyncio.current_task(), self._greetings.setdefault(peer, [])
        assert task is not None
        tasks.append(task)
        if len(tasks) > MAX_GREETINGS:
            tasks.pop(0).cancel()
        try:
            yield
        finally:
            with suppress(ValueError):
                tasks.remove(task)

    def _welcome(self, theirs: dict[str, Any], peer: int) -> str | None:
        """The use of the connection that a caller asks for, or None if it is refused."""
        me = self._endpoint.id
        if self.complete or "again" in theirs or "probe" in theirs or not self._judge(theirs, peer):
            return None
        if peer not in self.peers or self.connections[peer].confirmed:
            return None
        use = "watch" if peer < me else "data"  # again, if the reply to an earlier call was lost
        return use if (theirs.get("to"), theirs.get("use")) == (me, use) else None

    async def _greet(self, target: int, stream: MessageStream, peer: int) -> None:
        ours = self._greeting(target, self._need(target))
        async with asyncio.timeout(self._endpoint.timeout):
            stream.send(ours)
            theirs = await stream.receive()
        if self.complete:
            return
        if "probe" in theirs:
            self._handshaker.obstacles[target] = "it runs `mpcnet check`, not the job"
            return
        if theirs.get("running") and self._endpoint.id not in self._excusing(theirs, peer):
            self._handshaker.obstacles[target] = (
                f"it is in another run, so {twins(self._endpoint.id)}"
            )
            return
        self._judge(theirs, peer)
        if peer != target:
            self._handshaker.obstacles[target] = f"{self._endpoint.members[peer]} answers there"
            return
        self._handshaker.obstacles[target] = "it answered, but must also be able to call this party"
        # The callee keeps a connection that it agreed to, and would take its closing for a crash.
        agreed = theirs.get("use") == ours["use"]
        await self._settle(stream, peer, ours, ours["use"] if agreed else None)

    def _need(self, peer: int) -> str | None:
        """The use of the connection that this party still has to dial to a peer, if any."""
        if peer not in self.peers:
            return None
        if self._endpoint.id < peer:
            return None if self.connections[peer].has_control else "watch"
        return None if peer in self.data else "data"

    def _greeting(self, to: int, use: str | None) -> dict[str, Any]:
        notice = self._events.notice
        return {
            "id": self._endpoint.id,
            "to": to,
            "process": self._process,
            "use": use,
            "running": self.complete,
            "agenda": self._agenda,
            "without": self._without,
            "stop": notice and notice.fields,
        }

    async def _settle(
        self, stream: MessageStream, peer: int, ours: dict[str, Any], use: object
    ) -> None:
        if ours["stop"]:
            self.told.add(peer)
        elif use == "watch":
            await self.connections[peer].hold(stream)
        elif use == "data" and peer in self.peers:
            if peer in self.data:
                self.data[peer].close()
            self.data[peer] = self.connections[peer].data = stream.detach()
            self._events.adopt(peer, self.data[peer])
        self._events.review()

    def _judge(self, greeting: dict[str, Any], peer: int) -> bool:
        """Act on a greeting under `peer`'s certificate. Return whether the run can go on."""
        me, members, stop = self._endpoint.id, self._endpoint.members, self._events.stop
        claimed, process = greeting.get("id"), greeting.get("process")
        if not isinstance(claimed, int) or not isinstance(process, bytes):
            raise Malformed
        if process == self._process or peer in self.excused:
            return False
        if me in (claimed, peer):
            self.told.add(peer)
            stop(Notice(me, "twin"), me)
        elif not self.connections[peer].recognize(process):
            stop(Notice(peer, "twin"), me)
        elif difference := self._difference(greeting.get("agenda"), claimed, peer):
            self.told.add(peer)
            error = DisagreementError(f"{members[peer]} {difference}", peer)
            stop(Notice(peer, "differs"), me, error)
        elif greeting.get("stop") is not None:
            notice = Notice.parse(greeting["stop"], len(members))
            self.told.add(peer)
            stop(notice, peer)
        elif greeting.get("agenda") is None:
            raise Malformed
        elif me in (excused := self._excusing(greeting, peer)):
            self.told.add(peer)
            stop(Notice(me, "excused"), peer)
        else:
            self._excuse(excused)
        return self._events.notice is None

    def _excusing(self, greeting: dict[str, Any], peer: int) -> list[int]:
        """The parties that `peer` runs without, among those that it is allowed to excuse."""
        named = greeting.get("without")
        if peer not in self._group or not isinstance(named, list):
            return []
        return [m.id for m in self._endpoint.members if m.id in named and m.id not in self._group]

    def _excuse(self, parties: list[int]) -> None:
        self.excused.update(parties)
        self.peers = [peer for peer in self.peers if peer not in parties]
        for party in self.excused & self.data.keys():
            self.connections[party].data = None
            self.data.pop(party).close()

    def _difference(self, agenda: object, claimed: int, peer: int) -> str | None:
        if claimed != peer:
            return f"takes another id: two parties both claim id {claimed}, or the rosters differ"
        if self._agenda is None or agenda is None:
            return None
        if not isinstance(agenda, list):
            raise Malformed
        for sections in zip(self._agenda, agenda, strict=False):
            if found := terms.difference(*sections):
                key, ours, theirs = found
                return (
                    f"disagrees on {key}: it is {theirs} there and {ours} here; "
                    "make them the same and start again"
                )
        if len(agenda) != len(self._agenda):
            raise Malformed
        return None
