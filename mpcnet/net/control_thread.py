"""The thread that joins the mesh, keeps the heartbeats, and decides why a run has failed.

Invariants:
- The first notice of a failure is final. A party passes it to every peer before it closes any
  connection, so a party that only reacts to a failure is never taken for its cause.
- A lost worker is the run's error only if no peer stops for another reason, or is gone.
- A party's final message is a notice or a goodbye. It is sent again on each new control connection.
- A party that has finished stays until its peers have, since they may still lack some of its data.
- Other threads call only `start`, `post`, `reconnections` and `end`.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import uvloop

from mpcnet.errors import LostWorkerError, PeerError
from mpcnet.net import divergence, identity, stalls
from mpcnet.net.control import Malformed, printable
from mpcnet.net.handshake import Handshaker
from mpcnet.net.mesh import Mesh
from mpcnet.net.message_stream import BRIEF, MessageStream
from mpcnet.net.notices import Notice
from mpcnet.net.peer_connection import PeerConnection
from mpcnet.net.roster import Endpoint
from mpcnet.net.tls import STRIDE, Connection

HEARTBEAT = 0.25
# Seconds that a stopping party stays for peers that lack its notice. After a disagreement it
# stays longer, since a peer that comes late could otherwise report only an absence.
LINGER = 1.0
# After a lost worker too, since the parties go on only if each knows that all others do.
REGROUP = 5.0
_LONGER = {"differs": 5.0, "refused": 5.0, "invalid": 5.0, "diverged": 5.0, "twin": 1.5}
# Heartbeats over which all stalls must stay the same to count as a deadlock.
_STEADY = 3
# Control messages that a peer may send, besides those that acknowledge a stride of data.
PER_SECOND, BURST = 100, 2000


class ControlThread:
    """Runs the control connections on an event loop of its own.

    `settled` is set once the mesh is complete or the thread has ended. `news` collects messages for
    the user, each with a flag that says whether it announces a wait.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        handshaker: Handshaker,
        agenda: list[Any] | None,
        group: Sequence[int],
        without: Collection[int] = (),
    ) -> None:
        self.settled = threading.Event()
        self.notice: Notice | None = None
        self.error: PeerError | None = None
        self.on_failure: Callable[[PeerError], None] = lambda error: None
        self.history: divergence.History = divergence.History(maxlen=divergence.HISTORY)
        self.stall: stalls.Stall | None = None  # written by the program's thread
        self.news: deque[tuple[bool, str]] = deque(maxlen=64)
        self.mesh = Mesh(endpoint, handshaker, agenda, self, group, without)
        self._endpoint, self._handshaker, self._group = endpoint, handshaker, group
        self._final_message: dict[str, Any] | None = None
        self._source = endpoint.id
        self._earliest, self._deadline = 0.0, float("inf")
        self._missed: set[int] = set()  # peers that the user was told of waiting for
        self._reconnections = dict.fromkeys(self.mesh.connections, 0)  # that the user was told of
        self._stalls: dict[int, tuple[stalls.Stall | None, int]] = {}
        self._histories: dict[int, list[divergence.Entry]] = {}
        self._symptom = ""
        self._credit = dict.fromkeys(self.mesh.connections, (float(BURST), monotonic()))
        self._tasks: set[asyncio.Task[None]] = set()
        self._over = asyncio.Event()
        self._loop = uvloop.new_event_loop()
        self._loop.set_exception_handler(lambda loop, context: None)
        self._thread = threading.Thread(target=self._run, name="mpcnet-watch", daemon=True)

    def start(self) -> None:
        """Begin to join the mesh."""
        self._thread.start()

    def post(self, function: Callable[..., None], *args: Any) -> None:
        """Call a method on the control thread, unless that has ended."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *args)

    def end(
        self, notice: Notice | None, patience: float, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """Give peers the notice, or a goodbye, within `patience` seconds; then close everything."""
        try:
            self.post(self._leave, notice, patience)
            deadline = monotonic() + patience + LINGER
            while self._thread.is_alive() and monotonic() < deadline:
                meanwhile()
                self._thread.join(HEARTBEAT)
            meanwhile()
        finally:
            self.post(self._over.set)
            for connection in list(self.mesh.data.values()):
                connection.close()

    def reconnections(self) -> int:
        """How many connections have been made again."""
        return sum(connection.reconnections for connection in self.mesh.connections.values())

    def withdraw(self, notice: Notice, patience: float) -> None:
        """Make this thread only deliver a notice to the peers. Call it before `start`."""
        self.notice, self._final_message = notice, {"stop": notice.fields}
        self._deadline = monotonic() + patience

    def stop(self, notice: Notice, source: int, error: PeerError | None = None) -> None:
        """End the run.

        `error` is this party's own description of the cause, if it has a fuller one.
        """
        me = self._endpoint.id
        if (notice.culprit if source == me else source) in self.mesh.excused:
            return  # but a peer that stops because of an excused party does end the run
        if notice.code == "excused" and notice.culprit != me:
            return  # the greeting of whoever excused it is still to come
        if self._final_message is None:
            self.notice, self._source = notice, source
            self.error = error or notice.error(self._endpoint.members, me, source)
            if notice.code == "absent" and notice.culprit in self.mesh.missing():
                self.error = self._absence(notice.culprit)
            words: dict[str, Any] = {"stop": notice.fields}
            if notice.code == "diverged":
                entries = [(n, text[:120], digest) for n, text, digest in self.history.copy()]
                if me in self._group:
                    self._histories[me] = words["history"] = entries
                words["symptom"] = self._symptom
            else:
                self.on_failure(self.error)
            if notice.code == "twin":  # the second process is not among the peers that are counted
                self._earliest = monotonic() + LINGER
            self._send_final(
                words, _LONGER.get(notice.code, LINGER if notice.worker is None else REGROUP)
            )
        elif error and self.notice and self.notice.code in _LONGER and self._source != me:
            self.error, self._source = error, me
        elif (
            isinstance(self.error, LostWorkerError)
            and notice.worker is None
            and notice.code != "restarted"  # which is the peer's next attempt
        ):
            self.error = notice.error(self._endpoint.members, me, source)
        self.review()

    def diverge(self, peer: int, symptom: str) -> None:
        """End the run because a peer is out of step, after exchanging histories with the peers."""
        self._symptom = self._symptom or symptom
        self.stop(Notice(peer, "diverged"), self._endpoint.id)

    def review(self) -> None:
        """Let the program start, or this thread end, if it is time to."""
        if self._over.is_set():
            return
        mesh, notice, now = self.mesh, self.notice, monotonic()
        for connection in self._awaited().values():
            connection.repair(self._spawn)
        if self._final_message is None:
            if not mesh.missing():
                mesh.complete = True
                self._handshaker.ignore_dates()
                self.settled.set()
            return
        awaited = set(self._awaited())
        if not mesh.complete:
            awaited |= set(mesh.peers) - mesh.told
        if notice is not None and notice.unreachable:
            awaited.discard(notice.culprit)
        if now >= self._deadline or (not awaited and now >= self._earliest):
            self._over.set()

    def adopt(self, peer: int, data: Connection) -> None:
        """Start to monitor a new data connection."""
        data.on_break = data.on_spent = partial(self.post, self.review)
        data.on_stride = partial(self.post, self.mesh.connections[peer].acknowledge)
        data.retain()
        self.mesh.connections[peer].beat()

    def lose(self, peer: int, code: str) -> None:
        """Declare a peer lost, which ends the run unless this party has finished."""
        connection = self.mesh.connections[peer]
        if not connection.departed and not self._over.is_set():
            connection.departed = True
            self.mesh.told.add(peer)
            me, members, notice = self._endpoint.id, self._endpoint.members, Notice(peer, code)
            error = notice.error(members, me, me)
            if code == "silent" and peer in self._handshaker.obstacles:
                error.args = (f"{error} ({self._handshaker.absence(members[peer])})",)
            self.stop(notice, me, error if self._final_message is None else None)
            self.review()

    async def listen(self, peer: int, stream: MessageStream) -> None:
        """Read a peer's control connection until the peer sends its notice."""
        connection, parties = self.mesh.connections[peer], len(self._endpoint.members)
        connection.beat()
        if self._final_message is not None:
            stream.send(self._final_message)
        self.review()
        while "stop" not in (message := await stream.receive()):
            if connection.receive(message) < STRIDE // 2:
                self._charge(peer)
            if stream.size > BRIEF:
                raise Malformed
            if "beat" in message:
                self._record(peer, stalls.parse(message["beat"], peer, parties))
            elif "goodbye" in message:
                connection.finished = True
                self.review()
            elif "received" not in message:
                raise Malformed
        notice = Notice.parse(message["stop"], parties)
        if "history" in message:
            self._histories[peer] = divergence.parse(message["history"])
        self._symptom = self._symptom or printable(message.get("symptom", ""), 400)
        self.stop(notice, peer)
        await stream.flushed.wait()
        connection.departed = True
        self.mesh.told.add(peer)

    def _charge(self, peer: int) -> None:
        """Count a message against the rate limit.

        Messages that queued during a long gap are allowed.
        """
        (credit, then), now = self._credit[peer], monotonic()
        gain = (now - then) * PER_SECOND
        credit = max(credit, gain, min(credit + gain, BURST)) - 1
        if credit < 0:
            raise Malformed
        self._credit[peer] = credit, now

    def _awaited(self) -> dict[int, PeerConnection]:
        """The peers that are in the run, or have yet to exchange final messages with this party."""
        connections, leaving = self.mesh.connections, self._final_message is not None
        return {
            peer: connection
            for peer in self.mesh.peers
            if (connection := connections[peer]).present and not (leaving and connection.finished)
        }

    def _record(self, party: int, stall: stalls.Stall | None) -> None:
        before, beats = self._stalls.get(party, (None, 0))
        self._stalls[party] = stall, beats + 1 if stall == before else 1

    def _leave(self, notice: Notice | None, patience: float) -> None:
        if notice is not None:
            self.stop(notice, self._endpoint.id)
        elif self._final_message is None:
            self._send_final({"goodbye": True}, patience)
        self._deadline = min(self._deadline, monotonic() + patience)
        self.review()

    def _send_final(self, words: dict[str, Any], patience: float) -> None:
        self._final_message, self._deadline = words, monotonic() + patience
        for connection in self.mesh.connections.values():
            if connection.control is not None:
                connection.control.send(words)

    def _check_certificates(self) -> None:
        """Stop waiting for a peer whose listed certificate can make no connection.

        A party outside the group may yet be excused, until all of the group have joined.
        """
        missing = self.mesh.missing()
        for peer in [peer for peer in missing if peer in self._group] or missing:
            member = self._endpoint.members[peer]
            if flaw := identity.flaw(member.certificate):
                text = (
                    f"the certificate that is listed for {member} {flaw.text}; {flaw.remedy}, or "
                    "ask its owner for a new one"
                )
                self.stop(Notice(peer, "invalid"), self._endpoint.id, PeerError(text, peer))
                return

    def _absence(self, culprit: int) -> PeerError:
        members = self._endpoint.members
        text = "; ".join(
            f"{members[peer]} did not join in time ({self._handshaker.absence(members[peer])})"
            for peer in self.mesh.missing()
        )
        if self._handshaker.refusals:
            text += f"; refused connections from {', '.join(self._handshaker.refusals)}"
        advice = "Check that it runs, with the listed address and certificate, or raise `timeout`."
        return PeerError(f"{text}. {advice}", culprit)

    async def _beat(self) -> None:
        me, timeout = self._endpoint.id, self._endpoint.timeout
        interval, waited = min(HEARTBEAT, max(timeout / 8, 2 / PER_SECOND)), 0.0
        while True:
            before = monotonic()
            await asyncio.sleep(interval)
            # Time for which this process itself stood still is not held against a peer.
            elapsed = min(monotonic() - before, 2 * interval)
            waited += elapsed
            if self.notice is None:
                self._record(me, stall := self.stall)
                for peer, connection in self._awaited().items():
                    connection.age(elapsed)
                    if connection.outage >= timeout:
                        self.lose(peer, "silent")
                    elif self.mesh.complete and not connection.broken:
                        self._handshaker.obstacles.pop(peer, None)
                for connection in self.mesh.connections.values():
                    connection.beat(stall)
                self._queue_news()
            if self._final_message is None and not self.mesh.complete:
                self._check_certificates()
            if self._final_message is None:
                if not self.mesh.complete and waited >= timeout and self.mesh.missing():
                    self.stop(Notice(self.mesh.missing()[0], "absent"), me)
                self._look_for_deadlock()
            self.review()

    def _queue_news(self) -> None:
        for peer in self.mesh.peers if self.notice is None else ():
            connection, member = self.mesh.connections[peer], self._endpoint.members[peer]
            if connection.outage >= connection.patience:
                if peer not in self._missed:
                    self._missed.add(peer)
                    self.news.append((True, f"waiting for {member}"))
            elif connection.reconnections > self._reconnections[peer]:
                self._reconnections[peer] = connection.reconnections
                self._missed.discard(peer)
                self.news.append((False, f"reconnected to {member}"))
            elif peer in self._missed:
                self._missed.discard(peer)
                self.news.append((False, f"{member} is back"))

    def _look_for_deadlock(self) -> None:
        members = self._endpoint.members
        steady = {p: stall for p, (stall, n) in self._stalls.items() if stall and n >= _STEADY}
        if self._endpoint.id in steady and (symptom := stalls.deadlock(steady, members)):
            own = steady[self._endpoint.id]
            self.diverge(max(own, key=lambda peer: own[peer].reading or own[peer].writing), symptom)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        """End the run if a task has raised, since this thread cannot be trusted after that."""
        self._tasks.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            error = PeerError(f"the network layer failed with {type(fault).__name__}")
            error.__cause__ = fault
            self.stop(Notice(self._endpoint.id, "Error"), self._endpoint.id, error)
            self._over.set()

    async def _main(self) -> None:
        self._handshaker.open(self._spawn, self.mesh.answer)
        self._spawn(self._beat())
        for peer in self.mesh.peers:
            self._spawn(self.mesh.dial(peer))
        self.review()
        await self._over.wait()
        self._queue_news()
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.05)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._main())
            if self.notice is not None and self.notice.code == "diverged":
                me, members = self._endpoint.id, self._endpoint.members
                suspect = self._source if self.notice.culprit == me else self.notice.culprit
                self.error = divergence.explain(
                    me, members, self._histories, suspect, self._symptom
                )
        finally:
            self._handshaker.close()
            if self.error is not None:
                self.on_failure(self.error)
            self.settled.set()
            self._loop.close()
