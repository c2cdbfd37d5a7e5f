"""A party's workers as its tasks see them, and what each worker does with what it is sent.

Invariants:
- Every party makes the same calls, with the same public arguments.
- After a call, the main engine knows all that the workers revealed, claimed and spent.
- A worker reveals nothing while the main engine's guard has claims to settle.
- Public operands that the parties have yet to compare go with each call, and with each answer.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpcnet.data.batches import JointRows
from mpcnet.kernels.jit import Words
from mpcnet.models.parallel import rows
from mpcnet.models.parallel.pickling import Pickled, pack, unpack
from mpcnet.net import Channel
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.loops import Loop
from mpcnet.online.meter import Meter, count_cpu
from mpcnet.online.monitor import MonitorContext
from mpcnet.online.witness import Opened, Witness

Arguments = Sequence[tuple[Any, ...] | None]  # for each worker; None leaves it idle
Spent = dict[str, float]  # as a Meter reads


def charge(channel: Channel, spent: Sequence[Spent]) -> None:
    """Add what workers spent side by side to the main's counters, so that every meter sees it.

    Their rounds are the same at all parties, so the main channels stay in step.
    """
    count_cpu(sum(x["cpu_seconds"] for x in spent))
    channel.bytes_sent += sum(int(x["bytes_sent"]) for x in spent)
    channel.rounds += max((int(x["rounds"]) for x in spent), default=0)


class Reply(NamedTuple):
    """A worker's answer. `spent` counts from its last reply, and leaves out idle seconds."""

    spent: Spent
    value: Pickled | None = None
    gathered: Pickled | None = None


class WorkerGroup(ABC):
    """The `count` workers of the party that has this `engine`. Each has a `WorkerEngine`."""

    def __init__(self, engine: Engine, count: int) -> None:
        self.engine, self.count = engine, count
        self.spent: list[Counter[str]] = [Counter() for _ in range(count)]

    @abstractmethod
    def ask(self, name: str, arguments: Arguments) -> list[Reply | None]:
        """Call this method of each worker's `WorkerEngine`, all at once."""

    def install(self, handler: object) -> None:
        """Give each worker its own copy of `handler`, in place of the last."""
        self._account(self.ask("install", [(pack(handler),)] * self.count))

    def call(self, method: str, arguments: Arguments) -> list[Any]:
        """Worker k runs `handler.method(*arguments[k])`. An idle worker's result is None.

        If the method reveals anything, call `engine.monitor.settle()` first.
        """
        engine = self.engine
        if len(arguments) != self.count:
            raise ValueError("there must be arguments, or None, for each worker")
        engine.channel.note(f"workers {method} {[x is not None for x in arguments]}")
        parcels = [None if x is None else pack(x) for x in arguments]
        state = engine.witness.opened is not None, engine.monitor.worker_context()
        operands = engine.agreement.unsettled()
        replies = self.ask("call", [x and (method, x, *state, operands) for x in parcels])
        self._account(replies)
        for reply in replies:
            if reply and reply.gathered:
                self._merge(*unpack(reply.gathered, engine))
        return [x and x.value and unpack(x.value, engine) for x in replies]

    def portable(self, joint: JointRows) -> JointRows:
        """These rows in a form that can be sent to a worker."""
        return rows.portable(joint)

    def hand_out(
        self,
        tables: Sequence[Sequence[JointRows]],
        loop: Loop,
        share: Callable[[Arguments], list[Any]],
    ) -> list[Any]:
        """Each worker's tables for a training step. A worker shares them itself as its step begins.

        A dry run has them shared at once, by `share` in a turn of `loop`, at the same cost.
        """
        return [tuple(map(self.portable, each)) for each in tables]

    def finish(self) -> None:
        """End the workers' program: called by the runner, never by a task."""
        self._account(self.ask("finish", [()] * self.count))

    def charge(self, spent: Sequence[Spent]) -> None:
        """Put what the workers spent in one call on the main engine's account."""
        charge(self.engine.channel, spent)

    def _account(self, replies: Sequence[Reply | None]) -> None:
        for total, reply in zip(self.spent, replies, strict=True):
            total.update(reply.spent if reply else {})
        self.charge([reply.spent for reply in replies if reply])

    def _merge(
        self, revealed: Counter[Any], opened: list[Opened], claims: Any, operands: bytes | None
    ) -> None:
        engine = self.engine
        engine.agreement.take_over(operands, "a worker's operations")
        engine.revealed.update(revealed)
        if engine.witness.opened is not None:
            engine.witness.opened += opened
        engine.monitor.take_over(claims)


class WorkerEngine:
    """One worker's engine and handler. Its methods run in the context in which the engine was made.

    `meter` has counted what it cost to set the engine up.
    """

    def __init__(self, engine: Engine, meter: Meter) -> None:
        self._engine, self._meter = engine, meter
        self._told: Spent = dict.fromkeys(meter.read(), 0)
        self._handler: object = None
        self._witness = engine.witness = _RecordingWitness()

    def install(self, handler: Pickled) -> Reply:
        began, self._handler = time.perf_counter(), unpack(handler, self._engine)
        return self._reply(began)

    def call(
        self,
        method: str,
        arguments: Pickled,
        keep: bool,
        briefing: MonitorContext,
        operands: bytes | None,
    ) -> Reply:
        """`keep` asks for what is opened."""
        began, engine, monitor = time.perf_counter(), self._engine, self._engine.monitor
        self._witness.opened = [] if keep else None
        monitor.follow(briefing)
        engine.agreement.take_over(operands, "the main process's operations")
        value = pack(getattr(self._handler, method)(*unpack(arguments, engine)))
        unsettled = monitor.hand_over(), engine.agreement.hand_over()
        gathered = pack((engine.revealed, self._witness.opened or [], *unsettled))
        engine.revealed.clear()
        return self._reply(began, value, gathered)

    def finish(self) -> Reply:
        self._engine.channel.note("the end of the program")
        self._engine.protocol.close()
        return self._reply(time.perf_counter())

    def _reply(self, began: float, *parcels: Pickled) -> Reply:
        self._engine.channel.flush()
        told, self._told = self._told, self._meter.read()
        spent = {key: x - told[key] for key, x in self._told.items()}
        return Reply(spent | {"seconds": time.perf_counter() - began}, *parcels)


class _RecordingWitness(Witness):
    def reveal(self, x: Fixed, to: Sequence[int], what: str, words: Words | None) -> None:
        if self.opened is not None:
            kept = None if words is None else words.copy()
            self.opened.append(Opened(what, tuple(sorted(to)), x, kept))
