"""What a run does, as public events, for all parties at once.

A trace is a list of *stretches*, which are sequences of events. A stretch does not depend on its
position, so one that repeats is stored once. Items of correlated randomness are numbered by their
place among all `Take`s.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from mpcnet.preproc.kinds import Address, Kind, Triple

Way = tuple[int, int]  # a sender and a receiver
Parties = tuple[int, ...]


class Round(NamedTuple):
    """The parties send, and then wait for what is sent to them. Sizes include the framing."""

    messages: tuple[tuple[Way, int], ...]


@dataclass(frozen=True)
class Push:
    """Messages outside the rounds, for which their receivers wait. It never equals a `Round`."""

    messages: tuple[tuple[Way, int], ...]


class Work(NamedTuple):
    """The local work of each of these parties: steps, words of 64 bits, and multiply-adds."""

    parties: Parties
    steps: int
    words: int
    products: int


class Take(NamedTuple):
    """An item is taken from the source. Its borrowed masks are named in `loans`, not in `kind`.

    The serial number of a loan counts back from this item if it is negative.
    """

    kind: Kind
    loans: tuple[Address | None, ...] = ()

    def at(self, serial: int) -> Kind:
        """The kind, for the item with this serial number."""
        if not self.loans:
            return self.kind
        assert isinstance(self.kind, Triple)
        left, right = (x and (x[0] + serial * (x[0] < 0), x[1]) for x in self.loans)
        return replace(self.kind, left_mask=left, right_mask=right)


class Finish(NamedTuple):
    """The derived values of the item that was taken `back` items ago are needed."""

    back: int


class Fork(NamedTuple):
    """The main process sends `out` bytes to each worker, waits for its part, and gets `back` bytes.

    `step` is true for the job's own work, and false for setting the workers up.
    """

    parts: tuple[tuple["Stretch", ...], ...]
    out: tuple[int, ...]
    back: tuple[int, ...]
    step: bool

    @property
    def rounds(self) -> int:
        return max(sum(stretch.rounds for stretch in part) for part in self.parts)


Event = Round | Push | Work | Take | Finish | Fork


@dataclass(frozen=True, eq=False)
class Stretch:
    events: tuple[Event, ...]

    @cached_property
    def takes(self) -> list[Take]:
        return [event for event in self.events if isinstance(event, Take)]

    @cached_property
    def forks(self) -> list[Fork]:
        return [event for event in self.events if isinstance(event, Fork)]

    @cached_property
    def rounds(self) -> int:
        """The rounds of the stretch. Workers run in parallel, so only the longest part counts."""
        own = sum(isinstance(event, Round) for event in self.events)
        return own + sum(fork.rounds for fork in self.forks)

    @cached_property
    def loans(self) -> set[Address]:
        """The masks that it borrows from before its start."""
        return {loan for take in self.takes for loan in take.loans if loan and loan[0] >= 0}

    @cached_property
    def sent(self) -> Counter[Way]:
        total: Counter[Way] = Counter()
        for event in self.events:
            if isinstance(event, Round | Push):
                total.update(dict(event.messages))
        return total


@dataclass
class Trace:
    """The events of a run.

    It is complete after a `cut`. Equal events and stretches are stored once.
    """

    stretches: list[Stretch] = field(default_factory=list)
    items: int = 0
    peak: int = (
        0  # the most bytes of shares, correlated randomness and messages that a party holds at once
    )
    given: int = 0  # and of what its main process or its workers have sent it
    _told: int = 0  # the stretches that `news` has returned
    _start: int = 0  # the serial number of the open stretch's first item
    _open: list[Event] = field(default_factory=list)
    _work: dict[Parties, list[int]] = field(default_factory=dict)
    _events: dict[Event, Event] = field(default_factory=dict)
    _known: dict[tuple[int, ...], Stretch] = field(default_factory=dict)

    def add(self, event: Event) -> None:
        if self._work and isinstance(event, Round | Push | Finish | Fork):
            self._add_work()
        self._open.append(self._events.setdefault(event, event))

    def work(self, parties: Parties, steps: int, words: int, products: int) -> None:
        sums = self._work.setdefault(parties, [0, 0, 0])
        sums[:] = sums[0] + steps, sums[1] + words, sums[2] + products

    def _add_work(self) -> None:
        for parties, sums in self._work.items():
            self.add(Work(parties, *sums))
        self._work.clear()

    def take(self, kind: Kind, *borrowed: Address | None) -> int:
        """Add an item, and return its serial number."""
        serial = self.items
        loans = tuple(x and (x[0] - serial * (x[0] >= self._start), x[1]) for x in borrowed)
        self.add(Take(kind, loans if any(loans) else ()))
        self.items += 1
        return serial

    def cut(self) -> Stretch:
        """End the open stretch, and return it."""
        self._add_work()
        key = tuple(map(id, self._open))
        if key not in self._known:
            self._known[key] = Stretch(tuple(self._open))
        self.items = self._start
        self._open.clear()
        self.repeat(self._known[key])
        return self._known[key]

    def repeat(self, stretch: Stretch) -> None:
        """List a stretch, right after a cut."""
        if stretch.events:
            self.stretches.append(stretch)
        self._start = self.items = self.items + len(stretch.takes)

    def news(self) -> tuple[Stretch, ...]:
        """Cut, and return the stretches since the last time."""
        self.cut()
        told, self._told = self._told, len(self.stretches)
        return tuple(self.stretches[told:])

    def replay(self, news: tuple[Stretch, ...]) -> None:
        """List earlier `news` again."""
        for stretch in news:
            self.repeat(stretch)
        self._told = len(self.stretches)

    def kinds(self) -> Iterator[Kind]:
        takes = (take for stretch in self.stretches for take in stretch.takes)
        return (take.at(serial) for serial, take in enumerate(takes))

    def rounds(self) -> int:
        return sum(stretch.rounds for stretch in self.stretches)

    def sent(self) -> Counter[Way]:
        """The computing parties' bytes to each other, without those of their workers."""
        total: Counter[Way] = Counter()
        for stretch, times in Counter(self.stretches).items():
            total.update({way: size * times for way, size in stretch.sent.items()})
        return total
