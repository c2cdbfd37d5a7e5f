"""Loops whose repeated iterations, or *turns*, a dry run can count without running them."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from weakref import ref

from mpcnet.net.operands import Operands, Status

if TYPE_CHECKING:
    from mpcnet.online.engine import Engine
    from mpcnet.online.fixed import Fixed
    from mpcnet.online.protocols.planned import Planned
    from mpcnet.online.protocols.planned.base import Opening
    from mpcnet.online.protocols.planned.trace import Stretch

T = TypeVar("T")
Key = Callable[[], Hashable]


def outline(x: "Fixed") -> Hashable:
    """All the public properties of a value that its cost depends on, for a dry run."""
    return x.shape, x.scale, x.bound, getattr(x.share.opening, "address", x.share.opening)


class Loop:
    """Runs every turn of one loop, as a real run does."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def turn(self, key: Key, step: Callable[[], T], instead: Callable[[], None] | None = None) -> T:
        """Call `step`. A dry run may call `instead` and return an earlier turn's result.

        `key()` must capture all that the step's cost and result depend on, and all that the step
        changes, except what `instead` changes in the same way. A key of None matches no other turn.
        The caller may keep a result, but must copy it before multiplying it.
        """
        monitor = self._engine.monitor
        monitor.make_room()
        return self.once(key, partial(monitor.turn, step), instead)

    def once(self, key: Key, step: Callable[[], T], instead: Callable[[], None] | None = None) -> T:
        """Like `turn`, but without telling the monitor. No posted message crosses its ends."""
        drain = self._engine.channel.drain

        def whole() -> T:
            result = step()
            drain()
            return result

        drain()
        return self._once(key, whole, instead)

    def _once(self, key: Key, step: Callable[[], T], instead: Callable[[], None] | None) -> T:
        return step()


class _Turn(NamedTuple):
    stretch: "Stretch"
    result: Any
    revealed: Counter[Any]
    lenders: list["ref[Opening]"]  # the kept openings from before the turn
    claims: Sequence[Any]  # that it made, unless it checked any
    waiting: Hashable  # if it did: the monitor's outline, before and after
    proven: bool
    statuses: tuple[Status, ...]  # of the public operands afterwards, here and in the workers


class CountedLoop(Loop):
    """Skips a turn once two turns with its key have done the same and had no side effect.

    No side effect means that the key was the same afterwards, and that no opening that they kept
    outlived them. The openings that the workers keep are a part of every key. A turn that checked
    no claims makes its claims again, and one that did must find, and leave, the same ones waiting.
    Turns are alike only if they begin with the same tests of public operands due.
    """

    def __init__(self, engine: "Engine", protocol: "Planned") -> None:
        super().__init__(engine)
        self._protocol, self._channel = protocol, protocol.channel
        self._turns: dict[Hashable, _Turn] = {}

    def _once(self, key: Key, step: Callable[[], T], instead: Callable[[], None] | None) -> T:
        channel, engine, monitor = self._channel, self._engine, self._engine.monitor
        if channel.branched or channel.looping or (given := key()) is None:
            return step()
        channel.flush()  # which raises a peer's failure
        channel.trace.cut()
        whole = given, (lent := self._lent()), self._statuses()
        last = self._turns.get(whole)
        if last and last.proven and all(lender() for lender in last.lenders) and self._again(last):
            channel.repeat(last.stretch)
            engine.revealed.update(last.revealed)
            for operands, status in zip(self._operands(), last.statuses, strict=True):
                operands.status = status
            if instead:
                instead()
            result: T = last.result
            return result
        revealed, start = engine.revealed.copy(), channel.trace.items
        checks, waiting, count = monitor.checks, monitor.outline(), len(monitor.claims)
        channel.looping = True
        try:
            result = step()
        finally:
            channel.looping = False
        stretch = channel.trace.cut()
        kept = {opening.address: opening for opening in self._protocol.openings}
        parts = (pair for fork in stretch.forks for pair in zip(fork.parts, lent, strict=True))
        checked = monitor.checks != checks
        if (
            (key(), self._lent()) == (given, lent)
            and (not checked or monitor.outline() == waiting)
            and stretch.loans <= kept.keys()
            and all(each.loans <= masks for part, masks in parts for each in part)
            and all(serial < start for serial, _ in kept)
        ):
            lenders = [ref(kept[loan]) for loan in stretch.loans]
            proven = last is not None and last.stretch is stretch
            claims, needs = ((), waiting) if checked else (monitor.claims[count:], None)
            opened = engine.revealed - revealed
            self._turns[whole] = _Turn(
                stretch, result, opened, lenders, claims, needs, proven, self._statuses()
            )
        return result

    def _again(self, turn: _Turn) -> bool:
        """Replay the turn's effect on the monitor. Return False if it would now be different."""
        monitor = self._engine.monitor
        if turn.waiting is None:
            return monitor.repeat(turn.claims)
        return monitor.outline() == turn.waiting

    def _operands(self) -> list[Operands]:
        return [
            self._channel.operands,
            *(worker.channel.operands for worker in self._channel.workers),
        ]

    def _statuses(self) -> tuple[Status, ...]:
        return tuple(operands.status for operands in self._operands())

    def _lent(self) -> tuple[frozenset[tuple[int, int]], ...]:
        return tuple(
            frozenset(x.address for x in worker.openings) for worker in self._channel.workers
        )
