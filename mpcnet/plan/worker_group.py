"""A party's workers in a dry run. Each has its own engine and channel, and they take turns."""

import io
import math
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any

import cloudpickle

from mpcnet.data.batches import JointRows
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


class PlannedWorkerGroup(WorkerGroup):
    """`start` makes a worker's engine. Each call becomes a `Fork` in the main process's trace."""

    def __init__(
        self, engine: Engine, count: int, start: Callable[[PlannedChannel], Engine]
    ) -> None:
        super().__init__(engine, count)
        assert isinstance(engine.protocol, Planned)
        self._channel = engine.protocol.channel

        def new_worker() -> WorkerEngine:
            meter = Meter(channel := PlannedChannel(self._channel.public))
            own = start(channel)
            assert isinstance(own.protocol, Planned)
            self._channel.workers.append(own.protocol)
            return WorkerEngine(own, meter)

        contexts = [Context() for _ in range(count)]
        self._workers = [(context, context.run(new_worker)) for context in contexts]
        self._installed = 0  # bytes

    def ask(self, name: str, arguments: Arguments) -> list[Reply | None]:
        return [
            None if given is None else context.run(getattr(worker, name), *given)
            for (context, worker), given in zip(self._workers, arguments, strict=True)
        ]

    def charge(self, spent: Sequence[Spent]) -> None:
        """The trace has it all."""

    def install(self, handler: object) -> None:
        super().install(handler)
        self._installed = _size_of(handler)
        self._fork([self._installed] * self.count, [0] * self.count)

    def call(self, method: str, arguments: Arguments) -> list[Any]:
        """A run has no `fetch`: the rows that it shares here go with the step that takes them."""
        results = super().call(method, arguments)
        if method == "fetch":
            self._fork([0] * self.count, [0] * self.count)
        else:
            out = [
                sum(8 * x.size if isinstance(x, Tensor) else _size_of(x) for x in each or ())
                for each in arguments
            ]
            self._fork(out, [*map(_size_of, results)], True)
        return results

    def portable(self, joint: JointRows) -> JointRows:
        return rows.portable(joint, clear=False)

    def hand_out(
        self,
        tables: Sequence[Sequence[JointRows]],
        loop: Loop,
        share: Callable[[Arguments], list[Any]],
    ) -> list[Any]:
        """The rows are shared here, so that the steps are alike whoever has the rows."""
        patterns = tuple(table.pattern(slice(None)) for each in tables for table in each)
        pack = super().hand_out
        return loop.turn(lambda: patterns, lambda: share(pack(tables, loop, share)))

    def finish(self) -> None:
        super().finish()
        self._fork([0] * self.count, [0] * self.count)

    def _fork(self, out: list[int], back: list[int], step: bool = False) -> None:
        parts, main = [], self._channel.trace
        for worker, given in zip(self._channel.workers, out, strict=True):
            trace = worker.channel.trace
            trace.given = max(trace.given, step * self._installed + given)
            parts.append(trace.news())
        fork = Fork(tuple(parts), tuple(out), tuple(back), step)
        main.given = max(main.given, sum(back))
        main.add(fork)
        self._channel.skip(fork.rounds)


def _size_of(value: object) -> int:
    scale = _SizeCounter()
    scale.dump(value)
    return scale.bytes


class _SizeCounter(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds up the shares in a value, and the clear rows that their largest owner would send."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.bytes = 0
        self._seen: dict[int, object] = {}

    def persistent_id(self, value: Any) -> int | None:
        """Whatever has one is not looked into."""
        if isinstance(value, Tensor):
            value = value.fixed.share
        if isinstance(value, Share | JointRows) and id(value) not in self._seen:
            self._seen[id(value)] = value
            self.bytes += 8 * self._words(value)
        return 0 if isinstance(value, Share | Engine | Channel | Protocol) else None

    def _words(self, value: Share | JointRows) -> int:
        if isinstance(value, Share):
            return len(value.parts) * math.prod(value.shape)
        clear = (math.prod(x.shape) for x in value.sources.values() if x.held is None)
        return len(value) * max(clear, default=0)
