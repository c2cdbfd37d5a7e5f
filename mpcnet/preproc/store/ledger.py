"""The record of how far each preprocessing store has been used, kept in the user's state folder.

A store can be replaced by an older copy of itself, which knows nothing of later runs. The ledger
lies outside the study, so it still knows. It has one file for each generation and party, to which
lines are only appended. A line that a crash cut short can overstate the use, but never lower it.
"""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import platformdirs

from mpcnet.errors import BusyError, ConfigError
from mpcnet.preproc.store.state import State

_SPENT, _LENT, _RETURNED = b"spent", b"lent", b"returned"


class Ledger(NamedTuple):
    folder: Path

    @classmethod
    def of_user(cls, *study: Path) -> Self:
        """This user's ledger. Raises ConfigError unless it is writable, and outside the study."""
        try:
            folder = platformdirs.user_state_path("mpcnet") / "stocks"
        except RuntimeError:
            folder = Path()
        if not folder.is_absolute():
            raise _unusable("this user has no known state folder")
        for path in map(Path.resolve, study):
            if path != path.parent and folder.resolve().is_relative_to(path):
                raise _unusable(f"the state folder {folder} lies within {path}")
        ledger = cls(folder)
        with ledger._explained():
            ledger._create()
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"\n")
        return ledger

    def updated(self, state: State) -> State:
        """The state, with all use that is recorded here."""
        with self._explained():
            try:
                lines = self._path(state).read_bytes()
            except FileNotFoundError:
                return state
        if _SPENT in lines:
            return state.retired()
        return state.but(used=max(state.used, _position(lines, state.count)))

    def advance(self, state: State, used: int) -> None:
        """Record that the items from `state.used` up to `used` are about to be used."""
        self._append(state, b"%d" % used, exclusive=True)

    def spend(self, state: State) -> None:
        self._append(state, _SPENT)

    def lend(self, state: State) -> None:
        """Count the whole store as used until `take_back`, since its user cannot write here."""
        self._append(state, _LENT, exclusive=True)

    def take_back(self, state: State) -> None:
        """Record the state in which a store that was lent has been left."""
        self._append(state, _SPENT if state.spent else b"%d\n%b" % (state.used, _RETURNED))

    def _append(self, state: State, line: bytes, exclusive: bool = False) -> None:
        """Append a line durably.

        If `exclusive`, refuse if another copy of the store was used further.
        """
        with self._explained():
            self._create()
            with self._path(state).open("a+b") as file:
                with contextlib.suppress(OSError):  # some file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(0)
                lines = file.read()
                if exclusive and (_SPENT in lines or _position(lines, state.count) > state.used):
                    raise BusyError(
                        "another run on this host is using a copy of this store; run "
                        "`mpcnet offline` at every party to make a new one"
                    )
                file.write(line + b"\n")
                file.flush()
                os.fsync(file.fileno())
            sync(self.folder)

    def _create(self) -> None:
        for folder in reversed([x for x in (self.folder, *self.folder.parents) if not x.is_dir()]):
            folder.mkdir(0o700, exist_ok=True)
            sync(folder.parent)

    def _path(self, state: State) -> Path:
        return self.folder / f"{state.generation.hex()}-party{state.binding.party}"

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise _unusable(f"{self.folder}: {error.strerror}") from None


def sync(folder: Path) -> None:
    """Make a folder's list of files durable."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _position(lines: bytes, count: int) -> int:
    if lines.rfind(_LENT) > lines.rfind(_RETURNED):
        return count
    return min(count, max(map(int, re.findall(rb"\d{1,20}", lines)), default=0))


def _unusable(cause: str) -> ConfigError:
    return ConfigError(
        f"cannot record the use of a store outside the study ({cause}), so a restored copy could "
        "use its masks twice; set XDG_STATE_HOME to a writable folder that lasts and is not "
        "restored with the study, or give each party --no-stock to run without a store"
    )
