"""A clock for the parties' timeouts that stands still until a test is ready for them."""

import time

from support.processes import LIMIT

from mpcnet.net import control_thread, session


class StoppedClock:
    """No party in this process times out, or gives up telling its peers, before `start`.

    A test with a short timeout can thus wait for all that must happen first, however long it takes.
    """

    def __init__(self, monkeypatch):
        self._started = None
        monkeypatch.setattr(control_thread, "monotonic", self._now)
        monkeypatch.setattr(session, "LINGER", LIMIT)  # which also bounds a wait in real time

    def start(self):
        self._started = self._started or time.monotonic()

    def _now(self):
        return max(time.monotonic() - self._started, 0.0) if self._started else 0.0
