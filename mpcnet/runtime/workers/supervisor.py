"""A party's workers for one attempt, from its main process: started, joined, called and ended.

Invariants:
- The main waits for its workers only in ways that notice a failure on the main mesh.
- A worker that has lost a peer is no lost worker until the main mesh has had time to give a better
  reason, such as that the whole party is gone.
- A worker at work answers every POLL, so one that is frozen is found in whatever it does.
- A failed check, or an error of this party's own, always counts before a lost worker.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from mpcnet import net
from mpcnet.config.party_file import PartyFile
from mpcnet.errors import (
    CheatError,
    DisagreementError,
    IntegrityError,
    LostWorkerError,
    PeerError,
    WorkersFailedError,
)
from mpcnet.models.parallel.worker_group import Arguments, Reply, Spent, WorkerGroup, charge
from mpcnet.online.engine import Engine
from mpcnet.runtime.session import Session
from mpcnet.runtime.workers import endpoints
from mpcnet.runtime.workers.pool import Gone, Pool
from mpcnet.runtime.workers.worker import POLL, JoinRequest, OfflineWork, Supply

GRACE = 2.0  # seconds for the main mesh to say why a peer's worker has stopped
MOMENT = 0.3  # and for the workers to say what they have found, once something has failed
STARTING = 60.0  # and at least for a worker's first answer, before which its process must start


class Supervisor:
    """The workers of a `pool`, which is its maker's to close."""

    def __init__(self, pool: Pool, session: Session, own: PartyFile) -> None:
        self._pool, self._session, self._own = pool, session, own
        self._futures: dict[int, Future[Any]] = {}  # of the last call, by worker
        self._attendants = ThreadPoolExecutor(pool.count, "mpcnet-attendant")
        self._answered: set[int] = set()
        self.count = pool.count

    def join(
        self,
        channel: net.Channel,
        present: Collection[int],
        supply: Callable[[int], Supply] | None = None,
        offline_work: Sequence[OfflineWork] = (),
    ) -> None:
        """Mesh the workers of the parties that are `present`. `supply` gives a worker its store."""
        endpoint, ports = self._session.endpoint, list(self._own.lane_ports or [0])
        hosts = [self._host(channel, worker) for worker in range(self.count)]
        here = endpoint.listening[0]
        places = [(endpoint.id, x or here, ports[k:] + ports[:k]) for k, x in enumerate(hosts)]
        heard = zip(hosts, self.ask(channel, "listen", places), strict=True)
        own = [entry._replace(host=host) for host, entry in heard]
        absent = tuple(member.id for member in endpoint.members if member.id not in present)
        link = self._session.link and self._session.link.shared_by(self.count)
        common = absent, self._session.settings, endpoint.timeout, link
        allowed, requests = [entry.lane_hosts for entry in self._own.parties], []
        for k, roster in enumerate(endpoints.swap(channel, present, own, allowed)):
            work = supply and supply(k), offline_work[k] if offline_work else None
            requests.append((JoinRequest(endpoint.id, k, roster, *common, *work),))
        self.ask(channel, "join", requests)

    def send(
        self, channel: net.Channel, offline_work: Sequence[OfflineWork], tick: Callable[[], None]
    ) -> list[Any]:
        """Mesh all parties' workers for their offline work, and `tick` until they are done."""
        self.join(channel, range(len(channel.members)), offline_work=offline_work)
        self._submit("finish", [()] * self.count)
        futures = self._futures.values()
        while channel.offload(wait, futures, POLL, FIRST_EXCEPTION).not_done and not self._errors():
            tick()
        return self._results(channel)

    def worker_group(self, engine: Engine) -> WorkerGroup:
        return _SupervisedGroup(engine, self)

    @contextmanager
    def dealing(self, channel: net.Channel) -> Iterator[list[Spent]]:
        """A block in which the dealer's workers serve. After it, the list has what each spent."""
        spent: list[Spent] = []
        self._submit("finish", [()] * self.count)
        yield spent
        spent += [reply.spent for reply in self._results(channel)]
        charge(channel, spent)

    def ask(self, channel: net.Channel, method: str, arguments: Arguments) -> list[Any]:
        """Call a method of each worker, all at once. This belongs inside `watched`."""
        self._submit(method, arguments)
        return self._results(channel)

    @contextmanager
    def watched(self, channel: net.Channel) -> Iterator[None]:
        """A block whose failure, on any mesh, is raised as its likeliest cause."""
        try:
            yield
        except _WorkerFailed:
            raise self._cause(channel, None) from None
        except PeerError as heard:
            if (cause := self._cause(channel, heard)) is heard:
                raise
            raise cause from heard

    def _host(self, channel: net.Channel, worker: int) -> str | None:
        try:
            return channel.offload(self._pool.host, worker)
        except Gone as fate:
            raise LostWorkerError.of(channel.members, channel.id, worker, f"it {fate}") from None

    def _submit(self, method: str, arguments: Arguments) -> None:
        self._futures = {
            worker: self._attendants.submit(self._attend, worker, method, given)
            for worker, given in enumerate(arguments)
            if given is not None
        }

    def _attend(self, worker: int, method: str, arguments: tuple[Any, ...]) -> Any:
        least = POLL if worker in self._answered else STARTING
        patience = max(self._session.endpoint.timeout, least)
        answer = self._pool.submit(worker, "begin", method, arguments)
        while True:
            # In steps, so that time for which this process stood still is not held against it.
            if not any(wait([answer], POLL).done for _ in range(1 + math.ceil(patience / POLL))):
                raise Gone(f"gave no sign of life for {patience:g} s, so it is frozen or cut off")
            if (result := answer.result()) is not None:
                self._answered.add(worker)
                return result[0]
            answer = self._pool.submit(worker, "poll")

    def _results(self, channel: net.Channel) -> list[Any]:
        futures = self._futures
        channel.offload(wait, futures.values(), None, FIRST_EXCEPTION)
        if self._errors():
            raise _WorkerFailed
        return [futures[k].result() if k in futures else None for k in range(self.count)]

    def _errors(self) -> dict[int, BaseException]:
        ended = {worker: x.exception() for worker, x in self._futures.items() if x.done()}
        return {worker: error for worker, error in ended.items() if error is not None}

    def _cause(self, channel: net.Channel, heard: PeerError | None) -> BaseException:
        """The likeliest cause of a failure. `heard` is what ended the main mesh, if anything."""
        if isinstance(heard, IntegrityError):
            return heard
        if not any(map(_is_firsthand, self._errors().values())):
            wait(self._futures.values(), MOMENT)
        errors = self._errors()
        if own := list(filter(_is_firsthand, errors.values())):
            return max(own, key=lambda error: isinstance(error, IntegrityError))
        gone = [worker for worker, error in errors.items() if isinstance(error, Gone)]
        if heard is None and not gone:
            try:
                channel.offload(time.sleep, GRACE)
            except PeerError as error:
                return self._cause(channel, error)
        if failed := [error for error in errors.values() if isinstance(error, IntegrityError)]:
            return failed[0]
        if heard is not None and not (gone and isinstance(heard, LostWorkerError)):
            return heard
        if gone:
            return LostWorkerError.of(channel.members, channel.id, gone[0], f"it {errors[gone[0]]}")
        if unmet := [error for error in errors.values() if isinstance(error, WorkersFailedError)]:
            return unmet[0]
        worker, lost = next(iter(errors.items()))
        party = lost.party if isinstance(lost, PeerError) else None
        fate = f"on its mesh, {lost}"
        return LostWorkerError.of(
            channel.members, channel.id if party is None else party, worker, fate
        )


class _WorkerFailed(Exception):
    """A worker's call has failed."""


def _is_firsthand(error: BaseException) -> bool:
    """Whether an error has a cause of its own, beyond the stop of some process."""
    telling = CheatError | DisagreementError
    return isinstance(error, telling) or not isinstance(error, PeerError | Gone)


class _SupervisedGroup(WorkerGroup):
    def __init__(self, engine: Engine, supervisor: Supervisor) -> None:
        super().__init__(engine, supervisor.count)
        self._supervisor = supervisor

    def ask(self, name: str, arguments: Arguments) -> list[Reply | None]:
        return self._supervisor.ask(self.engine.channel, name, arguments)
