"""Where a party's workers run. A pool starts them, calls them and ends them, and knows no more."""

from abc import ABC, abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from mpcnet.children import Gone as Gone
from mpcnet.children import Servant
from mpcnet.errors import ConfigError, OutOfMemoryError
from mpcnet.kernels import memory

WORKER_BYTES = 100_000_000  # that an idle worker shares with no other process


class Pool(ABC):
    """`count` objects of `worker.Worker`, each made without arguments in a process of its own.

    A pool serves one attempt. Making it starts the processes, and does not wait for them.
    """

    count: int

    @abstractmethod
    def submit(self, worker: int, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of that worker, after its earlier calls, without waiting.

        The future raises what the method raises, in its own class, or `Gone`.
        """

    def host(self, worker: int) -> str | None:
        """The address on which that worker listens and is dialled, if it is not the party's own.

        This may wait, and raise `Gone`.
        """
        return None

    @abstractmethod
    def close(self) -> None:
        """End the workers at once, whatever they do. No future stays pending. It never raises."""


class LocalPool(Pool):
    """Workers as child processes, each with a thread here that talks to it."""

    def __init__(self, party: int, count: int, threads: int) -> None:
        if (needed := count * WORKER_BYTES) > (free := memory.available()):
            raise OutOfMemoryError(
                f"{count} workers need {needed / 1e6:,.0f} MB of memory before any data, and "
                f"{free / 1e6:,.0f} MB are free; lower `workers` in the job"
            )
        self.count = count
        self._children: list[Servant] = []
        self._talkers = [ThreadPoolExecutor(1, "mpcnet-worker") for _ in range(count)]
        try:
            for worker in range(count):
                title = f"party {party} worker {worker}"
                self._children.append(Servant(title, threads, f"{__package__}.worker:Worker"))
        except OSError as error:
            self.close()
            raise ConfigError(
                f"cannot start {count} workers here: {error.strerror}; lower `workers` in the job"
            ) from None

    def submit(self, worker: int, method: str, *arguments: Any) -> Future[Any]:
        return self._talkers[worker].submit(self._children[worker].call, method, *arguments)

    def close(self) -> None:
        for child in self._children:
            child.kill()
        for child, talker in zip(self._children, self._talkers, strict=False):
            talker.shutdown()
            child.close()
