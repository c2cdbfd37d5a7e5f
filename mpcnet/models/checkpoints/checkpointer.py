"""When a loop's state is saved, and what of the engine's goes with it.

Clocks differ, so the parties *poll*: one round, in which each says in one byte whether its time is
up. Which steps have a poll follows from public sizes alone, and a run polls whether or not it keeps
checkpoints. So a plan is exact. A party writes before it goes on, so a poll also shows that all
have written the checkpoint before it. The guard settles before each poll, so a diverged run stops
there, and no checkpoint holds an overflow.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from mpcnet.errors import ConfigError, IntegrityError
from mpcnet.ml.resuming import State
from mpcnet.models import context
from mpcnet.models.checkpoints import states
from mpcnet.online.engine import Engine
from mpcnet.online.plaintext_monitor import PlaintextMonitor
from mpcnet.online.protocols.planned import PlannedChannel
from mpcnet.online.witness import Opened

SECONDS = 180.0  # between checkpoints, unless the job gives a number of steps
SLOWNESS = 10  # times as long as a checkpoint took, at least, before the next

# A poll comes after so many steps, rounds or multiply-adds, whichever are reached first.
POLL_STEPS, POLL_ROUNDS, POLL_PRODUCTS = 256, 1024, 1 << 27

_REVEALED = TypeAdapter(dict[tuple[str, tuple[int, ...], tuple[int, ...]], int])


class Checkpointer:
    """The checkpoints of a run's one long loop, as `ml.resuming.Checkpoints`.

    `products` is about the multiply-adds of a step, and `every` the job's number of steps. If the
    loop's state only `adds` to the one that it gave last, all are loaded, in order.
    """

    def __init__(
        self,
        engine: Engine,
        store: context.CheckpointStore | None,
        products: int,
        every: int | None = None,
        *,
        adds: bool = False,
    ) -> None:
        self._engine, self._channel, self._every, self._adds = engine, engine.channel, every, adds
        self._keeper = store
        self._patience = min(max(POLL_PRODUCTS // max(products, 1), 1), POLL_STEPS)
        self._step, self._rounds = 0, self._channel.rounds  # at the last poll
        self._opened = len(engine.witness.opened or ())  # those before are in no state to come
        self._due = time.monotonic() + SECONDS
        self._source: Path | None = None  # of the last state that was loaded

    def resume(self, load: Callable[[State], None]) -> None:
        engine, last = self._engine, None
        saved = self._keeper.states() if self._keeper else iter(())
        while found := self._channel.offload(next, saved, None):
            self._source, (header, tensors) = found
            with self.checking():
                last = states.restore(header.state, tensors)
                load(last["loop"])
                if engine.witness.opened is not None:
                    engine.witness.opened += [Opened(**entry) for entry in last["opened"]]
            self._step = header.mark.step
        if last is not None:
            with self.checking():
                engine.revealed.update(_REVEALED.validate_python(last["revealed"]))
                self._load_monitor(last["monitor"])
        self._skip_opened()

    @contextmanager
    def checking(self) -> Iterator[None]:
        """A block that uses loaded state. Errors in it are reported as a foreign checkpoint."""
        try:
            yield
        except (ConfigError, LookupError, TypeError, ValueError, AttributeError, RecursionError):
            if self._source is None:
                raise
            raise IntegrityError(
                f"{self._source} holds no state of this job; remove it, or give --restart"
            ) from None

    def reach(self, steps: int, state: Callable[[], State]) -> None:
        if self._every:
            polls = steps > self._step and steps % self._every == 0
        else:
            rounds = self._channel.rounds - self._rounds
            polls = steps - self._step >= self._patience or rounds >= POLL_ROUNDS
        if not polls or self._channel.branched:  # loops in shared rounds have no checkpoints
            return
        self._engine.monitor.settle()
        due = self._poll(self._every is not None or time.monotonic() >= self._due)
        self._step, self._rounds = steps, self._channel.rounds
        self._channel.note("a poll", due)  # so that no party can tell its peers different things
        if self._keeper is not None:
            self._keeper.confirm()
            if due:
                self._save(self._keeper, steps, state())

    def _poll(self, due: bool) -> bool:
        """Whether any party's time is up."""
        channel = self._channel
        if isinstance(channel, PlannedChannel):
            channel.record_round(dict.fromkeys(permutations(channel.group, 2), 1))
            return False
        peers = [party for party in channel.group if party != channel.id]
        heard = channel.exchange(
            dict.fromkeys(peers, (np.array([due], np.uint8),)), dict.fromkeys(peers, (1,))
        )
        return due or any(buffer[0] for (buffer,) in heard.values())

    def _save(self, kept_by: context.CheckpointStore, steps: int, loop: State) -> None:
        engine, start = self._engine, time.monotonic()
        state = {
            "loop": loop,
            "opened": [x._asdict() for x in (engine.witness.opened or ())[self._opened :]],
            "revealed": dict(engine.revealed),
            "monitor": self._monitor(),
        }
        tree, tensors = states.flatten(state)
        self._channel.offload(kept_by.save, steps, tree, tensors, self._adds)
        self._skip_opened()
        end = time.monotonic()
        self._due = end + max(SECONDS, SLOWNESS * (end - start))

    def _skip_opened(self) -> None:
        if self._adds:
            self._opened = len(self._engine.witness.opened or ())

    def _monitor(self) -> Any:
        """An emulated run's headroom."""
        monitor = self._engine.monitor
        return np.array(monitor.headroom) if isinstance(monitor, PlaintextMonitor) else None

    def _load_monitor(self, saved: Any) -> None:
        """Release 0.1.0 kept the guard's secret count of failures here."""
        monitor = self._engine.monitor
        if isinstance(monitor, PlaintextMonitor):
            monitor.headroom = min(monitor.headroom, float(saved))
        elif saved is not None:
            monitor.require(saved, "a value had left the range before the checkpoint")
