"""Runs all computing parties' dry runs in this one process, so that no peer has to run."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from mpcnet.errors import DisagreementError, Error, PeerError
from mpcnet.net import Member, control
from mpcnet.online.protocols.planned import PublicChannel
from mpcnet.online.protocols.planned.trace import Way

T = TypeVar("T")


@dataclass
class _LocalChannel:
    """A `PublicChannel` on queues. A party that has to wait yields to the others."""

    id: int
    members: tuple[Member, ...]
    group: tuple[int, ...]
    _queues: Mapping[Way, deque[bytes]]
    _scheduler: greenlet = field(default_factory=getcurrent)

    def publish(self, value: object) -> dict[int, object]:
        for party in self.group:
            self.send_public(party, value)
        return {party: self.receive_public(party) for party in self.group}

    def send_public(self, peer: int, message: object) -> None:
        self._queues[self.id, peer].append(control.pack(message))

    def receive_public(self, peer: int) -> object:
        if not (queue := self._queues[peer, self.id]):
            self._scheduler.switch((getcurrent(), queue))
        return control.unpack(queue.popleft())

    def flush(self) -> None:
        pass

    def offload(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)


def simulate(
    members: tuple[Member, ...], group: tuple[int, ...], body: Callable[[PublicChannel], T]
) -> dict[int, T]:
    """Run `body` as each party. If some fail, raise the error of one that is at fault."""
    queues: defaultdict[Way, deque[bytes]] = defaultdict(deque)
    results: dict[int, T] = {}
    errors: list[Error] = []

    def act(public: PublicChannel) -> None:
        try:
            results[public.id] = body(public)
        except Error as error:
            errors.append(error)

    waiting = {id: greenlet(act).switch(_LocalChannel(id, members, group, queues)) for id in group}
    while ready := [id for id, wait in waiting.items() if wait and wait[1]]:
        for id in ready:
            waiting[id] = waiting[id][0].switch()
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerError))
    if len(results) < len(group):
        raise divergence_error(members[min(set(group) - results.keys())])
    return results


def divergence_error(member: Member) -> Error:
    return DisagreementError(
        f"{member} takes other steps than its peers. Every party must do the same secret "
        "operations, whatever its id and whatever is revealed to it alone",
        member.id,
    )
