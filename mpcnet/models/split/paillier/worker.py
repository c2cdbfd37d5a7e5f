"""Big-number arithmetic, as a child process does it for its parent."""

import time
from collections.abc import Callable


def repeat(make: Callable[[], int], count: int) -> list[int]:
    return [make() for _ in range(count)]


def apply(function: Callable[[int], int], items: list[int]) -> list[int]:
    return list(map(function, items))


class Worker:
    _told = 0.0

    def run(self, task: Callable[[], list[int]]) -> tuple[list[int], float]:
        """Return the function's result, and the CPU seconds used since the last call."""
        result = task()
        before, self._told = self._told, time.process_time()
        return result, self._told - before
