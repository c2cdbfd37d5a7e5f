"""Workers as actors on the party's own Ray cluster. `docs/how-to/ray.md` describes them."""

import os
import pickle
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from mpcnet import net
from mpcnet.children import Child, Gone, receive, send
from mpcnet.config.party_file import Address
from mpcnet.errors import ConfigError
from mpcnet.net.identity import fingerprint
from mpcnet.runtime.workers.pool import Pool
from mpcnet.runtime.workers.ray_actor import KEY_BYTES, Seal
from mpcnet.runtime.workers.ray_driver import ClusterRequest

DIAL = 5.0  # seconds for the head node's port to answer
CONNECT = 60.0  # and for Ray to be loaded and connected

_BROKEN = (OSError, EOFError, pickle.UnpicklingError)


class RayPool(Pool):
    """Each worker has a thread here, and a link to the child that is Ray's driver.

    Making the pool waits for the cluster to answer, and raises ConfigError if it cannot be used.
    So does `host`, if a worker finds no room within the endpoint's timeout, or its node is unfit.
    """

    def __init__(
        self,
        address: Address,
        count: int,
        threads: int,
        endpoint: net.Endpoint,
        notice: Callable[[str], None],
    ) -> None:
        probe(address)
        self.count, keys = count, [os.urandom(KEY_BYTES) for _ in range(count)]
        self._seals = [Seal(key, at_worker=False) for key in keys]
        peers = {fingerprint(member.certificate): str(member) for member in endpoint.members}
        del peers[own := fingerprint(endpoint.members[endpoint.id].certificate)]
        order = ClusterRequest(str(address), count, threads, endpoint.timeout, own, peers, keys)
        self._links: list[Connection] = []
        self._failures: dict[Connection, Exception] = {}
        self._talkers = [ThreadPoolExecutor(1, "mpcnet-worker") for _ in range(count)]
        title = f"party {endpoint.id} on Ray"
        self._driver = Child(title, 1, f"{__package__}.ray_driver:drive", str(count))
        try:
            if (free := self._start(order)) < count * threads:
                notice(
                    f"the Ray cluster has {free:g} free CPUs, too few for {order.wish}. Waiting "
                    f"up to {order.timeout:g} s for more"
                )
        except BaseException:
            self.close()
            raise
        pairs = zip(self._talkers, self._links, strict=True)
        self._hosts = [talker.submit(self._exchange, link) for talker, link in pairs]

    def submit(self, worker: int, method: str, *arguments: Any) -> Future[Any]:
        return self._talkers[worker].submit(self._call, worker, method, arguments)

    def host(self, worker: int) -> str:
        return str(self._hosts[worker].result())

    def close(self) -> None:
        self._driver.kill()
        for talker in self._talkers:
            talker.shutdown()
        for link in self._links:
            link.close()
        self._driver.close()

    def _start(self, order: ClusterRequest) -> float:
        """The number of CPUs that were free."""
        link, failed = self._driver.link, f"cannot use the Ray cluster at {order.address}"
        try:
            for _ in range(order.count):
                ours, theirs = Pipe()
                self._links.append(ours)
                with theirs:
                    send_handle(link, theirs.fileno(), self._driver.process.pid)
            send(link, order)
            if not link.poll(CONNECT):
                raise ConfigError(f"{failed}: Ray did not connect within {CONNECT:g} s")
            return float(self._exchange(link))
        except (Gone, OSError):
            raise ConfigError(
                f"{failed}: Ray's driver {self._driver.fate()}; check that `ray status` works here"
            ) from None

    def _call(self, worker: int, method: str, arguments: tuple[Any, ...]) -> Any:
        link, seal = self._links[worker], self._seals[worker]
        result, error = seal.unwrap(self._exchange(link, seal.wrap((method, arguments))))
        if error is not None:
            raise error
        return result

    def _exchange(self, link: Connection, call: bytes | None = None) -> Any:
        """The driver's next answer on a link. After a failure, that is the answer for good."""
        if link not in self._failures:
            try:
                if call is not None:
                    send(link, call)
                result, error = receive(link)
            except _BROKEN:
                error = Gone(f"went with Ray's driver, which {self._driver.fate()}")
            if error is None:
                return result
            self._failures[link] = error
        raise self._failures[link]


def probe(address: Address) -> None:
    """Raise ConfigError if Ray or the head node is absent. Ray itself would try for minutes."""
    if find_spec("ray") is None:
        raise ConfigError(
            "`cluster` in the party file needs Ray; install it with: pip install 'mpcnet[ray]'"
        )
    try:
        socket.create_connection(address, DIAL).close()
    except OSError as error:
        raise ConfigError(
            f"no Ray cluster answers at {address} ({error.strerror or error}); start it, and give "
            "`cluster.ray` the address that `ray start --head` prints"
        ) from None
