"""Detects that the control or the data connection to a peer is broken, and replaces it.

Either side dials. On each new stream both report what they find broken, and the lower id then
decides what the stream replaces. So it does no harm if both dial at once.

A new stream also supplies fresh TLS keys. A control connection whose key is half used is replaced
whole. The data connection keeps its socket, and takes the stream's session for the direction whose
key is spent. Neither counts as a reconnection.

Invariants:
- A stream is used only if its other end is the very process that was met when the mesh formed.
- Each replacement of a connection or a key begins a new *epoch*. A decision or a complaint from an
  earlier epoch is ignored.
- A peer counts as gone only once its control connection has failed too, so that its reason for
  aborting arrives first.
- Everything here runs on the control thread.
"""

import asyncio
from collections.abc import Awaitable
from time import monotonic
from typing import Any, Protocol

from mpcnet.net import handshake
from mpcnet.net.control import Malformed
from mpcnet.net.message_stream import BRIEF, MessageStream
from mpcnet.net.roster import Endpoint
from mpcnet.net.tls import Connection

# Seconds without a byte that is due, after which a connection counts as broken.
QUIET = 3.0
# Seconds for which a port must refuse. Meanwhile the peer may call, or another pass on its notice.
GONE = 0.4
# Seconds from one call to the next, if it has failed, and if it is still unanswered.
RETRY, OVERLAP = 0.2, 1.0
# After the control connection has failed, the data connection times out this much sooner.
_SPEEDUP = 6
_USES = ("watch", "data")
# New keys: for the data of the lower id, for that of the higher id, and for the control connection.
_DATA_KEYS = ("lower key", "higher key")
_WATCH_KEY = "watch key"
_ORDERS = (*_USES, *_DATA_KEYS, _WATCH_KEY)


class PeerEvents(Protocol):
    """Callbacks for a peer connection's events."""

    def listen(self, peer: int, stream: MessageStream) -> Awaitable[None]:
        """Read a peer's control connection until the peer sends its notice."""

    def lose(self, peer: int, code: str) -> None:
        """Declare a peer lost."""

    def review(self) -> None:
        """Check whether the run can start or end, or a connection needs repair."""


class PeerConnection:
    """The two connections to one peer. `process` is the random id of this party's process."""

    def __init__(
        self,
        endpoint: Endpoint,
        peer: int,
        process: bytes,
        caller: handshake.Handshaker,
        events: PeerEvents,
    ) -> None:
        self.control: MessageStream | None = None
        self.data: Connection | None = None
        self.has_control = False  # it has had a control connection
        self.confirmed = False  # the peer has shown that it has both connections
        self.finished = False  # the peer has said goodbye
        self.departed = False  # the peer has sent its notice, or was given up
        self.reconnections = 0
        self.patience = min(QUIET, endpoint.timeout / 3)
        self._member, self._leads = endpoint.members[peer], endpoint.id < peer
        self._process, self._handshaker, self._events = process, caller, events
        self._peer_process: bytes | None = None
        self._own_key = _DATA_KEYS[not self._leads]
        self._epochs = dict.fromkeys((*_USES, *_DATA_KEYS), 0)
        self._holders: dict[str, asyncio.Task[Any] | None] = {}
        self._complaints: dict[str, int] = {}  # the peer's
        self._quiet = dict.fromkeys(_USES, 0.0)  # on the present connection
        self._outage = dict.fromkeys(_USES, 0.0)  # on any
        self._due = 0  # data that the peer says it has sent
        self._counts = (0, 0)
        self._transfer: MessageStream | None = None
        self._expecting = False
        self._suspect_data = False  # no data has come since the control connection was replaced
        self._next_call = 0.0
        self._signs = 0  # of life, counted as they come from the peer

    def recognize(self, process: bytes) -> bool:
        """Whether this is the peer's process, which is the first to greet with its certificate."""
        if self._peer_process is None:
            self._peer_process = process
        return process == self._peer_process

    @property
    def present(self) -> bool:
        """Whether the peer has joined, and has neither stopped nor been given up."""
        return self.has_control and not self.departed

    @property
    def outage(self) -> float:
        """Seconds for which the peer has been silent, or its data could not move."""
        return max(self._outage.values())

    @property
    def broken(self) -> list[str]:
        """The connections that either side finds broken, and then the keys that are used up."""
        own = self._complain()
        uses = _ORDERS if self.data is not None and self.confirmed else ("watch", _WATCH_KEY)
        return [use for use in uses if use in own or self._asked(use)]

    def beat(self, stall: object = None) -> None:
        """Send a heartbeat, unless the previous one is still queued."""
        if self.control is not None and self.control.flushed.is_set():
            sent, received = (self.data.sent, self.data.receipt()) if self.data else (0, 0)
            self.control.send(
                {"beat": stall, "sent": sent, "received": received, "broken": self._complain()}
            )

    def receive(self, message: dict[str, Any]) -> int:
        """Handle a control message, and return how many bytes it newly acknowledges."""
        self._quiet["watch"] = self._outage["watch"] = 0.0
        self._signs += 1
        if "beat" in message:
            self._due, self._complaints = _count(message, "sent"), _complaints(message)
            if self._due and not self.confirmed:
                self.confirmed = True
                self._events.review()
        if "received" in message and self.data is not None:
            return self.data.acknowledge(_count(message, "received"))
        return 0

    def acknowledge(self) -> None:
        """Acknowledge received data before the next heartbeat, so that the peer can free it."""
        if self.control is not None and self.data is not None and self.control.flushed.is_set():
            self.control.send({"received": self.data.receipt()})

    def age(self, elapsed: float) -> None:
        """Advance the timers that detect a silent peer or a stuck connection."""
        self._quiet["watch"] += elapsed
        self._outage["watch"] += elapsed
        if (data := self.data) is None:
            return
        before, self._counts = self._counts, (data.received, data.acknowledged)
        if self._transfer is not None:
            hungry = self._expecting
        else:
            hungry = not data.probe() and self._due > data.received
        stuck = hungry and data.received == before[0]
        self._suspect_data = self._suspect_data and data.received == before[0]
        haste = _SPEEDUP if self._suspect_data else 1
        self._quiet["data"] = self._quiet["data"] + haste * elapsed if stuck else 0.0
        down = stuck or data.error is not None or data.spent or "data" in self.broken
        still = down and self._counts == before
        self._outage["data"] = self._outage["data"] + elapsed if still else 0.0

    def repair(self, spawn: handshake.Spawn) -> None:
        """Dial the peer if a connection is broken and the next attempt is due."""
        if self.data is not None and self.data.garbled:
            self._events.lose(self._member.id, "garbled")
        elif self.broken and (now := monotonic()) >= self._next_call:
            self._next_call = now + OVERLAP
            spawn(self._call(now))

    async def hold(self, stream: MessageStream) -> None:
        """Serve a control connection until it ends or is replaced."""
        self._take_over("watch")
        self.control, self.has_control = stream, True
        try:
            await self._events.listen(self._member.id, stream)
        except Malformed:
            self._events.lose(self._member.id, "malformed")
        except OSError:
            pass
        finally:
            if self.control is stream:
                self.control = self._holders["watch"] = None
                self._events.review()

    async def answer(self, stream: MessageStream, theirs: dict[str, Any]) -> str | None:
        """Reply to a call that replaces a connection, and return the use that is agreed."""
        stream.send({"process": self._process, "broken": self._complain()})
        if self._peer_process and (theirs["again"], theirs.get("process")) == (
            self._process,
            self._peer_process,
        ):
            return await self._agree(stream, theirs)
        await stream.flushed.wait()
        return None

    async def serve(self, stream: MessageStream, use: str | None) -> None:
        """Use a new stream as the connection, or for the key, that was agreed."""
        if use == "watch":
            self._suspect_data, self._next_call = True, 0.0
            self.reconnections += not self.finished  # it closes the connection once it leaves
            await self.hold(stream)
        elif use == _WATCH_KEY:
            self._next_call = 0.0
            await self.hold(stream)
        elif use == "data" and self.data is not None:
            await self._resume(stream, self.data)
        elif use in _DATA_KEYS and self.data is not None:
            await self._renew(stream, self.data, use)

    def _complain(self) -> dict[str, int]:
        """The epochs of the connections that this side finds broken, and of its used-up keys."""
        cut = {
            "watch": self.control is None,
            "data": self.data is not None and self.data.error is not None and not self._transfer,
        }
        uses = [use for use in _USES if cut[use] or self._quiet[use] >= self.patience]
        if self.data is not None and self.data.spent and not self._holders.get(self._own_key):
            uses.append(self._own_key)
        if self.control is not None and self.control.connection.worn:
            uses.append(_WATCH_KEY)
        return {use: self._epochs[_replaced(use)] for use in uses}

    def _asked(self, use: str) -> bool:
        """Whether the peer has reported this connection or key as broken in the current epoch."""
        if use in _DATA_KEYS:  # in any epoch, since only its writer knows if a renewal has worked
            return use in self._complaints and not self._holders.get(use)
        return self._complaints.get(use, -1) >= self._epochs[_replaced(use)]

    async def _call(self, began: float) -> None:
        peer = self._member.id
        await self._handshaker.call(self._member, self._greet)
        self._next_call = min(self._next_call, began + RETRY)
        if peer in self._handshaker.refusing and "watch" in self._complain():
            signs = self._signs
            await asyncio.sleep(GONE)
            if peer in self._handshaker.refusing and self._signs == signs:
                self._events.lose(peer, "closed")

    async def _greet(self, stream: MessageStream, peer: int) -> None:
        if peer != self._member.id:
            raise OSError("another party answers there")
        async with asyncio.timeout(handshake.HANDSHAKE_SECONDS):
            stream.send(
                {"again": self._peer_process, "process": self._process, "broken": self._complain()}
            )
            theirs = await stream.receive(BRIEF)
            if theirs.get("process") != self._peer_process:
                if "watch" in self._complain():
                    self._events.lose(peer, "restarted")
                raise OSError("another process answers there")
            use = await self._agree(stream, theirs)
        await self.serve(stream, use)

    async def _agree(self, stream: MessageStream, theirs: dict[str, Any]) -> str | None:
        self._complaints = _complaints(theirs)
        self._signs += 1
        if self._leads:
            use = next(iter(self.broken), None)
            epoch = 0 if use is None else self._epochs[_replaced(use)] + 1
            stream.send({"use": use, "epoch": epoch})
        else:
            order = await stream.receive(BRIEF)
            use, epoch = order.get("use"), _count(order, "epoch")
        if use not in _ORDERS or epoch <= self._epochs[_replaced(use)]:
            return None
        self._epochs[_replaced(use)] = epoch
        return use

    async def _resume(self, stream: MessageStream, data: Connection) -> None:
        """Resend what each side has missed, then move the data connection to the new socket."""
        self._take_over("data")
        self._transfer, self._expecting, self._suspect_data = stream, True, False
        data.sever()
        try:
            stream.send({"sent": data.sent, "received": data.received})
            theirs = await stream.receive(BRIEF)
            left = data.shortfall(_count(theirs, "sent"))
            stream.send_bytes(data.backlog(_count(theirs, "received")))
            while left:
                data.deliver(piece := await stream.receive_bytes(left))
                left -= len(piece)
            self._expecting = False
            await stream.flushed.wait()
            if stream.connection.error is None:
                data.splice(stream.detach())
                self._next_call = 0.0
                self.reconnections += 1
        except Malformed:
            self._events.lose(self._member.id, "malformed")
        finally:
            if self._transfer is stream:
                self._transfer = self._holders["data"] = None
                data.on_change()
                self._events.review()

    async def _renew(self, stream: MessageStream, data: Connection, use: str) -> None:
        """Rekey one direction of the data connection with this stream's TLS session, reader first.

        If the reader's reply is lost, the writer's key stays spent, and it asks again.
        """
        self._take_over(use)
        try:
            async with asyncio.timeout(self.patience):
                if use != self._own_key:
                    start = _count(await stream.receive(BRIEF), "start")
                    with data.expect(stream.connection, start):
                        stream.send({"start": start})
                    await stream.flushed.wait()
                elif data.spent:
                    stream.send({"start": data.encrypted()})
                    await stream.receive(BRIEF)
                    data.renew(stream.connection)
            self._next_call = 0.0
        except Malformed:
            self._events.lose(self._member.id, "malformed")
        finally:
            if self._holders[use] is asyncio.current_task():
                self._holders[use] = None
                self._complaints.pop(use, None)
                self._events.review()

    def _take_over(self, use: str) -> None:
        if (holder := self._holders.get(use)) is not None:
            holder.cancel()
        self._holders[use], self._quiet[use] = asyncio.current_task(), 0.0


def _replaced(use: str) -> str:
    """The connection or key that a use replaces, and whose epoch it therefore advances."""
    return "watch" if use == _WATCH_KEY else use


def _count(message: dict[str, Any], key: str) -> int:
    count = message.get(key)
    if type(count) is not int or count < 0:
        raise Malformed
    return count


def _complaints(message: dict[str, Any]) -> dict[str, int]:
    if not isinstance(named := message.get("broken"), dict):
        raise Malformed
    return {use: _count(named, use) for use in _ORDERS if use in named}
