"""Child processes: a study's parties, a party's workers, and Paillier's workers.

Invariants:
- A child is a fresh interpreter. Pickles pass through one private socket pair, and nowhere else.
- It dies with its parent, however that ends, and on Linux with the thread that started it.
- It has a session of its own, so Ctrl-C reaches the parent alone.
"""

import contextlib
import ctypes
import json
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from mpcnet.errors import Error

_BOOT = (
    "import json, sys; path, *order = json.loads(sys.argv[2]); sys.path[:] = path; "
    "from mpcnet.children import boot; boot(*order)"
)
_POOLS = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS")
_PR_SET_PDEATHSIG = 1


class Gone(Exception):
    """A process has ended. The message follows its name, as "was killed" does."""


class Child:
    """A process that runs `main(link, *arguments)`, where `main` is named as "module:function".

    `title` is for lists of processes, and `threads` sizes the libraries' pools.
    """

    def __init__(self, title: str, threads: int, main: str, *arguments: str) -> None:
        path = [entry for entry in sys.path if isinstance(entry, str)]
        self.link, theirs = Pipe()
        watched, self._lifeline = Pipe(duplex=False)
        with theirs, watched:
            descriptors = [theirs.fileno(), watched.fileno()]
            order = json.dumps([path, *descriptors, main, *arguments])
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, f"mpcnet {title}", order],
                stdin=subprocess.DEVNULL,
                env=dict.fromkeys(_POOLS, str(threads)) | dict(os.environ),
                pass_fds=descriptors,
                start_new_session=True,
            )

    def fate(self) -> str:
        """How the child ended, once its link has closed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        status = self.process.returncode
        if status is None:
            return "closed its link to this process before it had finished"
        if status >= 0:
            return f"ended with status {status} before it had finished"
        advice = "; if nobody killed it, check for a lack of memory" * (status == -signal.SIGKILL)
        return f"was ended by signal {-status} ({signal.strsignal(-status)}){advice}"

    def kill(self) -> None:
        """End the child, and whatever it started. A thread that waits for it is woken."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        """`kill`, once no thread uses the link, and release all."""
        self.kill()
        self.process.wait()
        self.link.close()
        self._lifeline.close()


class Servant(Child):
    """A child that holds one object of the class `kind`, which is named as "module:class"."""

    def __init__(self, title: str, threads: int, kind: str) -> None:
        super().__init__(title, threads, f"{__name__}:serve", kind)

    def call(self, method: str, *arguments: Any) -> Any:
        """What the object's method returns or raises, or Gone. One thread may call at a time."""
        try:
            send(self.link, (method, arguments))
            result, error = receive(self.link)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise Gone(self.fate()) from None
        if error is not None:
            raise error
        return result


def boot(descriptor: int, lifeline: int, main: str, *arguments: str) -> NoReturn:
    """The start of every child."""
    if sys.platform == "linux":  # this works even while a long call holds the interpreter's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    for each in (descriptor, lifeline):
        os.set_inheritable(each, False)
    threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
    pkgutil.resolve_name(main)(Connection(descriptor), *arguments)
    os._exit(0)


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # nothing is ever written, so this returns when the parent's end closes
    os.killpg(0, signal.SIGKILL)


def serve(link: Connection, kind: str) -> None:
    """The inside of a Servant."""
    held = pkgutil.resolve_name(kind)()
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        while True:
            send(link, outcome(held, *receive(link)))


def outcome(held: object, method: str, arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    """What the method returns or raises, in a form that another process can take."""
    try:
        return getattr(held, method)(*arguments), None
    except MemoryError:
        return None, MemoryError()
    except Error as error:
        return None, error
    except Exception:  # a fault of mpcnet's own, whose class the parent may be unable to rebuild
        return None, RuntimeError(f"a child process failed:\n{traceback.format_exc()}")


def send(link: Connection, value: object) -> None:
    """Large arrays go from their own memory straight to the socket."""
    with open(link.fileno(), "wb", closefd=False) as stream:
        pickle.dump(value, stream, 5)


def receive(link: Connection) -> Any:
    """The two sides take turns, so nothing is read ahead."""
    with open(link.fileno(), "rb", closefd=False) as stream:
        return pickle.load(stream)
