"""Big-number arithmetic on several cores.

It uses processes. Most of the work is products of a few microseconds each, and threads that hand
Python's lock over so often are slower than one thread alone.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Self, TypeVar

from mpcnet.children import Gone, Servant
from mpcnet.errors import Error
from mpcnet.models.split.paillier import worker
from mpcnet.online.meter import count_cpu

T = TypeVar("T")
Task = Callable[[], list[int]]

MAX_WORKERS = 32

_LOT = 8  # randomizers that are made in one go
_AHEAD = 1024  # the most that are kept ready for a key
_WORKER = f"{worker.__name__}:Worker"


def portions(items: Sequence[T], count: int) -> list[Sequence[T]]:
    """At most `count` runs of about one length."""
    size = -(-len(items) // count)
    return [items[at : at + size] for at in range(0, len(items), size)]


class Workers:
    """A pool for one run, which starts its processes as they are needed. One worker is a thread."""

    def __init__(self, count: int) -> None:
        self.count = min(count, MAX_WORKERS)
        self._pool = ThreadPoolExecutor(self.count, "mpcnet-paillier")
        self._children: dict[int, Servant] = {}  # by the thread that talks to each

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for child in list(self._children.values()):
            child.kill()
        self._pool.shutdown(wait=self.count > 1)
        for child in self._children.values():
            child.close()

    def submit(self, task: Task) -> Future[list[int]]:
        return self._pool.submit(task if self.count == 1 else partial(self._in_child, task))

    def run(self, tasks: Iterable[Task]) -> list[list[int]]:
        return [future.result() for future in list(map(self.submit, tasks))]

    def map(self, function: Callable[[int], int], items: Sequence[int]) -> list[int]:
        tasks = (partial(worker.apply, function, list(x)) for x in portions(items, self.count))
        return [result for results in self.run(tasks) for result in results]

    def _in_child(self, task: Task) -> list[int]:
        try:
            if (child := self._children.get(threading.get_ident())) is None:
                child = self._children[threading.get_ident()] = Servant("worker", 1, _WORKER)
            results, seconds = child.call("run", task)
        except (OSError, Gone):
            raise Error(
                "a worker process could not start or was killed, perhaps for want of memory; "
                "lower `threads` in the party file"
            ) from None
        count_cpu(seconds)
        return list(results)


class Reserve:
    """Paillier randomizers that are precomputed while the peer works. Each is used once."""

    def __init__(self, make: Callable[[], int], workers: Workers) -> None:
        self._order = partial(workers.submit, partial(worker.repeat, make, _LOT))
        self._ordered: deque[Future[list[int]]] = deque()
        self._ready: list[int] = []
        self._usual = 0  # the most that were taken at once

    def take(self, count: int) -> list[int]:
        self._usual = min(max(self._usual, count), _AHEAD)
        self._fill(count)
        while len(self._ready) < count:
            self._ready += self._ordered.popleft().result()
        taken, self._ready = self._ready[:count], self._ready[count:]
        return taken

    def refill(self) -> None:
        """Call this before waiting for the peer, so that no urgent work queues behind it."""
        self._fill(2 * self._usual)

    def _fill(self, count: int) -> None:
        while len(self._ready) + _LOT * len(self._ordered) < count:
            self._ordered.append(self._order())
