"""Measures the time, bytes and rounds that a part of a run costs this party."""

import threading
import time

from mpcnet.net import Channel

_lock = threading.Lock()
_elsewhere = 0.0


def count_cpu(seconds: float) -> None:
    """Add the time of a process that works for this one."""
    global _elsewhere
    with _lock:
        _elsewhere += seconds


class Meter:
    """Counts costs from the moment of its creation."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._start = self._now()

    def _now(self) -> dict[str, float]:
        return {
            "seconds": time.perf_counter(),
            "cpu_seconds": time.process_time() + _elsewhere,
            "bytes_sent": self._channel.bytes_sent,
            "rounds": self._channel.rounds,
        }

    def read(self) -> dict[str, float]:
        """`seconds`, `cpu_seconds`, `bytes_sent` and `rounds` so far."""
        return {key: value - self._start[key] for key, value in self._now().items()}
