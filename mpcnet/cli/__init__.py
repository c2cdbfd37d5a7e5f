"""The `mpcnet` command."""

import contextlib
import os
import sys
from typing import NoReturn

from mpcnet.cli.commands import app
from mpcnet.cli.display import complain, prepare_streams, say
from mpcnet.errors import Error, OutOfMemoryError, Terminated
from mpcnet.runtime.signals import Sigterm

__all__ = ["main"]

INTERRUPTED = 130  # the status that Typer gives to Ctrl-C


def main() -> None:
    """Run the command. An expected failure is one message, and its class gives the exit status."""
    prepare_streams()
    sigterm = Sigterm()
    try:
        _run()
    except KeyboardInterrupt:
        if sigterm.received:
            say("mpcnet: stopped by SIGTERM", sys.stderr)
        _exit_at_once(Terminated.status if sigterm.received else INTERRUPTED)


def _run() -> None:
    try:
        app(prog_name="mpcnet")
    except (Error, MemoryError) as caught:
        error = caught if isinstance(caught, Error) else OutOfMemoryError.after()
        complain(error)
        _exit_at_once(error.status)
    except SystemExit as leaving:
        if leaving.code == INTERRUPTED:
            raise KeyboardInterrupt from None
        raise


def _exit_at_once(status: int) -> NoReturn:
    """Skip the orderly exit, which could crash a thread that is still in the compiler."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
