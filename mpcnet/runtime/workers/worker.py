"""The inside of a worker: its own key, port, mesh and engine, behind plain methods that block.

Invariants:
- The key is made here for one attempt. It never leaves, and is in a file only while TLS loads it.
- The mesh runs on a thread of its own, so it keeps its connections alive between calls.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from mpcnet import net, preproc
from mpcnet.errors import ConfigError, PeerError, WorkersFailedError
from mpcnet.models.parallel.worker_group import Reply, WorkerEngine
from mpcnet.net import identity, sockets
from mpcnet.net.handshake import Handshaker
from mpcnet.net.transport import resolve
from mpcnet.online.meter import Meter
from mpcnet.preproc.source import Source
from mpcnet.preproc.store import StoreSource
from mpcnet.runtime.session import prepare
from mpcnet.tasks.settings import Settings

POLL = 0.5  # seconds after which a worker that is at work says so

Supply = Callable[[net.Channel], AbstractContextManager[Source]]
OfflineWork = Callable[[net.Channel], Any]


class WorkerEndpoint(NamedTuple):
    """Where a worker listens, and its certificate. With no `host`, it is at its party's address."""

    host: str | None
    port: int
    certificate: bytes


@dataclass(frozen=True)
class JoinRequest:
    """All that a worker needs to join its mesh. `supply` opens its store, if it has one.

    A worker with `offline_work` does that alone, and `finish` gives its value.
    """

    party: int
    worker: int
    members: tuple[net.Member, ...]
    absent: tuple[int, ...]  # a dealer that is not needed
    settings: Settings
    timeout: float
    link: net.Link | None
    supply: Supply | None
    offline_work: OfflineWork | None


class Worker:
    """Its methods are called in the order in which they stand here, `install` and `call` often."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Future[Reply], str, tuple[Any, ...]]] = SimpleQueue()
        self._joined: Future[None] = Future()
        self._source: Future[Source | None] = Future()

    def begin(self, method: str, arguments: tuple[Any, ...]) -> tuple[Any] | None:
        """Call one of the methods below on a thread, and `poll`."""
        self._due = _aside(getattr(self, method), *arguments)
        return self.poll()

    def poll(self) -> tuple[Any] | None:
        """That method's result, alone in a tuple. None shows that this process is still at work."""
        return (self._due.result(),) if wait([self._due], POLL).done else None

    def warm(self, threads: int, modules: Sequence[str]) -> None:
        """Begin the slow part of starting."""

        def load() -> None:
            for module in modules:
                import_module(module)
            prepare(threads)

        self._warm = _aside(load)

    def listen(self, party: int, host: str, ports: Sequence[int]) -> WorkerEndpoint:
        """Take the first of these ports that is free, where 0 is any, and make a key."""
        self._warm.result()
        self._listener = _listener(party, host, ports)
        with _key_files() as (key, certificate):
            identity.generate(party, key, certificate)
            self._identity = key.read_bytes(), certificate.read_bytes()
            return WorkerEndpoint(
                None, self._listener.getsockname()[1], identity.read_certificate(certificate)
            )

    def join(self, request: JoinRequest) -> None:
        """Return once the mesh is complete. A dealer's worker then serves it."""
        with _key_files() as files:
            for path, content in zip(files, self._identity, strict=True):
                path.touch(0o600)
                path.write_bytes(content)
            endpoint = net.Endpoint(request.party, request.members, *files, timeout=request.timeout)
            handshaker = Handshaker(endpoint)
        handshaker.listen(self._listener)
        began = time.monotonic()
        self._ended = _aside(self._run, request, endpoint, handshaker)
        try:
            self._await(self._joined)
        except PeerError as error:
            if time.monotonic() - began < request.timeout / 2:  # a peer's may run out first
                raise
            raise WorkersFailedError(
                f"worker {request.worker} did not meet its peers: {str(error).partition('. ')[0]}. "
                "Behind a firewall or NAT, each party must set `lane_ports` and open those ports",
                error.party,
            ) from None
        if request.supply:
            self._await(self._source)  # so that no item is used unless every store is in order

    def install(self, *arguments: Any) -> Reply:
        return self._ask("install", arguments)

    def call(self, *arguments: Any) -> Reply:
        return self._ask("call", arguments)

    def finish(self) -> Reply:
        """Return once all workers of the mesh have passed its closing barrier."""
        return self._ask("finish", ())

    def drawn(self) -> dict[str, int]:
        """What it took of its store."""
        source = self._source.result()
        return source.counts() if isinstance(source, StoreSource) else {}

    def _ask(self, name: str, arguments: tuple[Any, ...]) -> Reply:
        answer: Future[Reply] = Future()
        self._tasks.put((answer, name, arguments))
        reply: Reply = self._await(answer)
        return reply

    def _await(self, answer: Future[Any]) -> Any:
        wait([answer, self._ended], return_when=FIRST_COMPLETED)
        return (answer if answer.done() else self._ended).result()

    def _run(self, request: JoinRequest, endpoint: net.Endpoint, handshaker: Handshaker) -> Any:
        settings = request.settings

        def body(channel: net.Channel) -> Any:
            self._joined.set_result(None)
            if request.offline_work:
                return request.offline_work(channel)
            if channel.id == settings.dealer:
                meter = Meter(channel)
                if not settings.spec.emulated:
                    preproc.serve(channel)
                return Reply(meter.read())
            with request.supply(channel) if request.supply else nullcontext() as source:
                self._source.set_result(source)
                return self._work(channel, request, source)

        return net.run(
            endpoint,
            {"command": "lane", "lane": request.worker},
            body,
            group=[member.id for member in request.members if member.id != settings.dealer],
            link=request.link,
            without=request.absent,
            handshaker=handshaker,
        )

    def _work(self, channel: net.Channel, request: JoinRequest, source: Source | None) -> Reply:
        meter = Meter(channel)
        party = request.settings.party(channel, {}, request.settings.start(channel, source))
        engine = WorkerEngine(party.engine, meter)
        while True:
            answer, name, arguments = channel.offload(self._tasks.get)
            if name == "finish":
                return engine.finish()
            try:
                answer.set_result(getattr(engine, name)(*arguments))
            except Exception as error:
                answer.set_exception(error)  # so that the main hears before the peers do
                raise


def _aside(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Unlike an executor's, this thread does not keep its process from ending."""
    outcome: Future[Any] = Future()
    call = partial(function, *arguments)
    threading.Thread(target=resolve, args=(outcome, call), daemon=True).start()
    return outcome


def _listener(party: int, host: str, ports: Sequence[int]) -> socket.socket:
    for port in ports:
        with suppress(sockets.PortInUseError):
            return sockets.listen(party, host, port)
    raise ConfigError(
        f"a worker finds no free port on {host} from {min(ports)} to {max(ports)}; "
        "widen `lane_ports` in the party file"
    )


@contextmanager
def _key_files() -> Iterator[tuple[Path, Path]]:
    with TemporaryDirectory(prefix="mpcnet-worker-") as folder:
        yield Path(folder, "worker.key"), Path(folder, "worker.pem")
