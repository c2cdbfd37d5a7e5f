"""SIGTERM as an exception, so that peers are told and no file is left half written."""

import os
import signal
from time import monotonic

from mpcnet.errors import Terminated

# Seconds for which another SIGTERM does nothing, so that it cannot cut the clean-up short.
CLEAN_UP = 5.0


class Sigterm:
    """From here on, SIGTERM raises Terminated in the main thread."""

    def __init__(self) -> None:
        self.received = False
        self._deaf_until = 0.0
        signal.signal(signal.SIGTERM, self._handle)
        # The workers of a user's own pool are ended with this signal.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def _handle(self, number: int, frame: object) -> None:
        if monotonic() >= self._deaf_until:
            self.received, self._deaf_until = True, monotonic() + CLEAN_UP
            raise Terminated
