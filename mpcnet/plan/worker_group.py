"""A party's lanes in a rehearsal: each has a desk and a stage of its own, and they take turns."""

import io
import math
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any

import cloudpickle

from mpcnet.data.batches import Joint
from mpcnet.models.parallel import rows
from mpcnet.models.parallel.worker_group import Arguments, Reply, Spent, WorkerEngine, WorkerGroup
from mpcnet.net import Channel
from mpcnet.online import Tensor
from mpcnet.online.engine import Engine
from mpcnet.online.loops import Loop
from mpcnet.online.meter import Meter
from mpcnet.online.protocols.base import Protocol, Share
from mpcnet.online.protocols.planned import Planned, PlannedChannel
from mpcnet.online.protocols.planned.trace import Fork


class RehearsedTeam(WorkerGroup):
    """`start` makes a lane's engine. Each call becomes a `Fork` in the main's trace."""

    def __init__(
        self, engine: Engine, count: int, start: Callable[[PlannedChannel], Engine]
    ) -> None:
        super().__init__(engine, count)
        assert isinstance(engine.protocol, Planned)
        self._stage = engine.protocol.channel

        def desk() -> WorkerEngine:
            meter = Meter(stage := PlannedChannel(self._stage.public))
            own = start(stage)
            assert isinstance(own.protocol, Planned)
            self._stage.workers.append(own.protocol)
            return WorkerEngine(own, meter)

        contexts = [Context() for _ in range(count)]
        self._desks = [(context, context.run(desk)) for context in contexts]
        self._installed = 0  # bytes

    def ask(self, name: str, arguments: Arguments) -> list[Reply | None]:
        return [
            None if given is None else context.run(getattr(desk, name), *given)
            for (context, desk), given in zip(self._desks, arguments, strict=True)
        ]

    def charge(self, spent: Sequence[Spent]) -> None:
        """The trace has it all."""

    def install(self, handler: object) -> None:
        super().install(handler)
        self._installed = _weigh(handler)
        self._fork([self._installed] * self.count, [0] * self.count)

    def call(self, method: str, arguments: Arguments) -> list[Any]:
        """A run has no `fetch`: the rows that it shares here go with the step that takes them."""
        results = super().call(method, arguments)
        if method == "fetch":
            self._fork([0] * self.count, [0] * self.count)
        else:
            out = [
                sum(8 * x.size if isinstance(x, Tensor) else _weigh(x) for x in each or ())
                for each in arguments
            ]
            self._fork(out, [*map(_weigh, results)], True)
        return results

    def portable(self, joint: Joint) -> Joint:
        return rows.portable(joint, clear=False)

    def hand_out(
        self, tables: Sequence[Sequence[Joint]], loop: Loop, share: Callable[[Arguments], list[Any]]
    ) -> list[Any]:
        """The rows are shared here, so that the steps are alike whoever has the rows."""
        patterns = tuple(table.pattern(slice(None)) for each in tables for table in each)
        pack = super().hand_out
        return loop.turn(lambda: patterns, lambda: share(pack(tables, loop, share)))

    def finish(self) -> None:
        super().finish()
        self._fork([0] * self.count, [0] * self.count)

    def _fork(self, out: list[int], back: list[int], step: bool = False) -> None:
        parts, main = [], self._stage.trace
        for lane, given in zip(self._stage.workers, out, strict=True):
            trace = lane.channel.trace
            trace.given = max(trace.given, step * self._installed + given)
            parts.append(trace.news())
        fork = Fork(tuple(parts), tuple(out), tuple(back), step)
        main.given = max(main.given, sum(back))
        main.add(fork)
        self._stage.skip(fork.rounds)


def _weigh(value: object) -> int:
    scale = _Scale()
    scale.dump(value)
    return scale.bytes


class _Scale(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds up the shares in a value, and the clear rows that their largest owner would send."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.bytes = 0
        self._seen: dict[int, object] = {}

    def persistent_id(self, value: Any) -> int | None:
        """Whatever has one is not looked into."""
        if isinstance(value, Tensor):
            value = value.fixed.share
        if isinstance(value, Share | Joint) and id(value) not in self._seen:
            self._seen[id(value)] = value
            self.bytes += 8 * self._words(value)
        return 0 if isinstance(value, Share | Engine | Channel | Protocol) else None

    def _words(self, value: Share | Joint) -> int:
        if isinstance(value, Share):
            return len(value.parts) * math.prod(value.shape)
        clear = (math.prod(x.shape) for x in value.sources.values() if x.held is None)
        return len(value) * max(clear, default=0)
