"""Loops whose turns a rehearsal can count without running them."""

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
    """In a rehearsal, all that the cost of working with this value depends on."""
    return x.shape, x.scale, x.bound, getattr(x.share.opening, "address", x.share.opening)


class Loop:
    """The turns of one loop."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def turn(self, key: Key, step: Callable[[], T], instead: Callable[[], None] | None = None) -> T:
        """Call `step`. A rehearsal may call `instead` and return an earlier turn's result.

        `key()` must stand for all that the cost of the step and its result depend on, and for all
        that the step changes, but for what `instead` changes alike. None stands for no two turns.
        A result may be kept, but is multiplied only as a copy.
        """
        monitor = self._engine.monitor
        monitor.make_room()
        return self.once(key, partial(monitor.turn, step), instead)

    def once(self, key: Key, step: Callable[[], T], instead: Callable[[], None] | None = None) -> T:
        """`turn`, without telling the monitor."""
        return step()


class _Turn(NamedTuple):
    stretch: "Stretch"
    result: Any
    revealed: Counter[Any]
    lenders: list["ref[Opening]"]  # the kept openings from before the turn
    claims: Sequence[Any]  # that it made, unless it checked any
    waiting: Hashable  # if it did: the monitor's outline, before and after
    proven: bool
    statuses: tuple[Status, ...]  # of the public operands afterwards, here and in the lanes


class CountedLoop(Loop):
    """A turn is counted once two with its key have done the same, and have left no trace.

    That is: the key was the same afterwards, and no opening that they kept outlived them. The
    openings that the lanes keep are a part of every key. A turn that checked no claims makes its
    claims again, and one that did must find, and leave, the same ones waiting. Turns are alike
    only if they begin with the same tests of public operands due.
    """

    def __init__(self, engine: "Engine", protocol: "Planned") -> None:
        super().__init__(engine)
        self._protocol, self._channel = protocol, protocol.channel
        self._turns: dict[Hashable, _Turn] = {}

    def once(self, key: Key, step: Callable[[], T], instead: Callable[[], None] | None = None) -> T:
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
        """Do to the monitor what the turn did, if it would do the same now."""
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
