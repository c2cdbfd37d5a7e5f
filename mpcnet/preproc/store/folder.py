"""The store on disk: a locked folder with a state, an index and records.

Invariants:
- The state is replaced whole, and is durable when `save` returns.
- Use is recorded in the ledger first, and `load` adds what the ledger knows to an older state.
- The bytes that a state describes are durable before the state is. Files without a state are
  ignored.
- Every byte read from the index or the records has just passed a check of its own.
- The stores of a party's workers are deleted whenever its own is spent or replaced.
"""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from blake3 import blake3

from mpcnet.errors import BusyError, ConfigError, IntegrityError, OutputError
from mpcnet.kernels.memory import require
from mpcnet.net.frames import Bytes
from mpcnet.preproc.store.ledger import Ledger, sync
from mpcnet.preproc.store.state import MAX_BYTES, Binding, Extent, OtherVersion, State

STATE, INDEX, RECORDS = "stock.state", "stock.index", "stock.records"
TAG_BYTES = 16
WAYS_OUT = "run `mpcnet offline` at every party, or give each --no-stock to run without it"
WORKER_PATIENCE = 10.0  # seconds for a worker on another machine to end

_LOCK, _STAGED, _CACHE_TAG = "stock.lock", "stock.state.new", "CACHEDIR.TAG"
_FILES, _WORKER = (STATE, INDEX, RECORDS, _LOCK, _STAGED, _CACHE_TAG), "stock.lane"
_CACHE_NOTE = (
    b"Signature: 8a477f597d28d172789f06886806bc55\n"
    b"# This is a store of mpcnet. It is secret and serves one run, so do not back it up.\n"
)
_CHUNK = 1 << 20
_SPARE_BYTES = 1 << 20  # of disk, for the state and the file system's own needs


def damaged(path: Path, fault: str = "is cut short or changed") -> IntegrityError:
    return IntegrityError(f"the store is damaged: {path} {fault}; {WAYS_OUT}")


def worker_folder(store: Path, worker: int) -> Path:
    return store / f"{_WORKER}{worker}"


def read_state(folder: Path) -> State | None:
    """The state as last saved, or None where there is no store. It needs no lock."""
    path = folder / STATE
    try:
        with path.open("rb") as file:
            return State.decode(file.read(MAX_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise _unreadable(path, error) from None
    except OtherVersion as error:
        raise ConfigError(
            f"{path} is of format {error}, which this release cannot read; upgrade mpcnet, or "
            f"delete the files stock.* in {folder}"
        ) from None
    except ValueError:
        raise damaged(path) from None


class TaggedFile:
    """A file of pieces, each with a MAC that binds it to its offset, party and generation."""

    def __init__(self, file: BinaryIO, path: Path, generation: bytes, party: int) -> None:
        self.file, self.path = file, path
        self._key = blake3(generation + f"{party} {path.name}".encode()).digest()

    def write(self, offset: int, buffers: Sequence[Any]) -> list[Any]:
        """Write one piece from flat buffers of bytes, and return all that was written."""
        written = [*buffers, self._tag(offset, buffers)]
        if self.file.tell() != offset:
            self.file.seek(offset)
        for buffer in written:
            self.file.write(buffer)
        return written

    def read(self, offset: int, size: int) -> Bytes:
        """A piece of `size` bytes, as a fresh array. Raises IntegrityError unless it is whole."""
        try:
            if offset + size > self._size:
                raise damaged(self.path)
            require(size, f"reading {self.path}")
            piece = np.empty(size + TAG_BYTES, np.uint8)
            self.file.seek(offset)
            count = self.file.readinto(piece)  # type: ignore[attr-defined]
        except OSError as error:
            raise _unreadable(self.path, error) from None
        if count != len(piece) or self._tag(offset, [piece[:size]]) != piece[size:].tobytes():
            raise damaged(self.path)
        return piece[:size]

    @cached_property
    def _size(self) -> int:
        """The file's size, which is cached since a file does not grow while it is read."""
        return os.fstat(self.file.fileno()).st_size

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def _tag(self, offset: int, buffers: Sequence[Any]) -> bytes:
        hasher = blake3(offset.to_bytes(8, "little"), key=self._key)
        for buffer in buffers:
            hasher.update(buffer)
        return hasher.digest(TAG_BYTES)


class Store(contextlib.ExitStack):
    """One party's store, which no other process can take until this is closed.

    Only a worker on another machine has no `ledger`. Its main process records its use: see `lend`.
    """

    def __init__(self, folder: Path, binding: Binding, ledger: Ledger | None) -> None:
        super().__init__()
        self.folder, self.binding, self._ledger = folder, binding, ledger
        with self.writing():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            # A folder that holds other things is the user's, and keeps its mode.
            others = {
                x for x in os.listdir(folder) if x not in _FILES and not x.startswith(_WORKER)
            }
            if not others:
                with contextlib.suppress(OSError):  # a mounted volume may have another owner
                    folder.chmod(0o700)
            self._home = os.fsencode(folder.resolve()), folder.stat().st_ino
            lock = self.enter_context(open(folder / _LOCK, "ab", opener=_private))  # noqa: SIM115
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.close()
                raise BusyError(
                    f"the store {folder} is in use by another mpcnet process; wait for that to "
                    "end, or give each party and study a `store` of its own"
                ) from None
            self._mark_as_cache(others <= {"lost+found"})

    def _mark_as_cache(self, wanted: bool) -> None:
        """Backup programs skip a marked folder, so one that holds other things is not marked."""
        path = self.folder / _CACHE_TAG
        note = path.read_bytes() if path.exists() else b""
        if wanted and not note:
            with open(path, "wb", opener=_private) as file:
                file.write(_CACHE_NOTE)
        elif not wanted and note == _CACHE_NOTE:
            path.unlink()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an `OSError` in the block into an `OutputError` that says what to do."""
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"cannot write to the store {self.folder}: {error.strerror}; mend that, or set "
                "another `store` in the party file, and start again"
            ) from None

    def load(self) -> State | None:
        """The saved state, if any.

        That of another party or study is refused, so that it is not lost.
        """
        state = read_state(self.folder)
        if state is None or state.spent:
            return state
        if state.binding.party != self.binding.party:
            raise ConfigError(
                f"the store {self.folder} belongs to party {state.binding.party}; give each "
                "party a `store` of its own"
            )
        if set(state.binding.roster).isdisjoint(self.binding.roster):
            raise ConfigError(
                f"the store {self.folder} belongs to another study, as it has no certificate "
                "in common with this one; give each study a `store` of its own, or delete the "
                "files stock.* there"
            )
        return self._updated(state)

    def misfit(self, state: State) -> str | None:
        """How the store differs from this run, as text that completes "was made ...", or None."""
        made, now = state.binding, self.binding
        if made.roster != now.roster:
            return "for other parties or certificates"
        for key, wanted in now.parameters.items():
            if (then := made.parameters.get(key)) != wanted and key != "release":
                if key == "generation":
                    return "along with another store of the main process"
                return f"with `{key}: {then}`, and the job has `{key}: {wanted}`"
        home, inode = Path(os.fsdecode(state.home[0])), state.home[1]
        with contextlib.suppress(OSError, ValueError):  # a store that was moved left nothing there
            stays = home.stat().st_ino == inode and (home / STATE).exists()
            if stays and not home.samefile(self.folder):
                return f"in {home} and copied, and only that one may be used"
        return None

    def require_fit(self, state: State) -> None:
        if misfit := self.misfit(state):
            raise ConfigError(
                f"the store {self.folder} was made {misfit}; run `mpcnet offline` at every "
                "party to replace it, or give each --no-stock to leave it unused"
            )

    def for_worker(self, worker: int, state: State, remote: bool = False) -> "WorkerStore":
        """The place where a worker keeps the store that belongs with this one.

        A `remote` worker cannot read the ledger, so its state on disk is brought up to date here.
        """
        more = {"lane": worker, "generation": state.generation.hex()}
        binding = self.binding.model_copy(update={"parameters": self.binding.parameters | more})
        place = WorkerStore(
            self.folder.absolute(), worker, binding, None if remote else self._ledger
        )
        if remote and (saved := place.peek()) and (known := self._updated(saved)) != saved:
            with place.open() as store:
                store.save(known)
        return place

    def lend(self, place: "WorkerStore") -> None:
        """Record a remote worker's whole store as used, and its true position when this is closed.

        If this process is killed before that, the rest of the worker's store is lost.
        """
        if self._ledger and (lent := place.peek()) and not lent.spent:
            self._ledger.advance(lent, lent.used)
            self._ledger.lend(lent)
            self.callback(_take_back, self._ledger, place, lent)

    def touched(self, workers: int) -> bool:
        """Whether a run has used any of the store, here or in a worker."""
        folders = [self.folder, *(worker_folder(self.folder, worker) for worker in range(workers))]
        states = map(self._updated, filter(None, map(read_state, folders)))
        return any(state.used or state.spent for state in states)

    def use(self, state: State, used: int) -> State:
        """Record durably that the items below `used` are consumed.

        Call it before using any of them.
        """
        if self._ledger:
            self._ledger.advance(state, used)
        return self.save(state.but(used=used))

    def save(self, state: State) -> State:
        state = state.but(home=self._home)
        with self.writing():
            with open(self.folder / _STAGED, "wb", opener=_private) as file:
                file.write(state.encode())
                file.flush()
                os.fsync(file.fileno())
            os.replace(self.folder / _STAGED, self.folder / STATE)
            sync(self.folder)
        return state

    def spend(self, state: State) -> None:
        """Retire a generation. Its seeds and records are deleted, and its state says so."""
        self.save(state.retired())
        if self._ledger:
            with contextlib.suppress(ConfigError):  # it already has every item that was used
                self._ledger.spend(state)
        self._empty()

    def check_room(self, needed: int) -> None:
        """Raise OutputError unless the disk holds `needed` bytes in place of the present files."""
        with self.writing():
            paths = (x / name for x in (self.folder, *self._workers()) for name in (INDEX, RECORDS))
            room = sum(path.stat().st_size for path in paths if path.exists())
            room += shutil.disk_usage(self.folder).free
        if needed + _SPARE_BYTES > room:
            raise OutputError(
                f"the store needs {(needed + _SPARE_BYTES) / 1e6:,.1f} MB in {self.folder}, and "
                f"there is room for {room / 1e6:,.1f} MB; free some space, or set another `store` "
                "in the party file"
            )

    def clear(self) -> None:
        self._remove(STATE)
        self._empty()

    @contextlib.contextmanager
    def sealed(self, name: str, generation: bytes, mode: str = "rb") -> Iterator[TaggedFile]:
        path = self.folder / name
        try:
            file: Any = open(path, mode, 1 << 16, opener=_private)  # noqa: SIM115
        except OSError as error:
            if mode != "rb":
                raise
            raise _unreadable(path, error) from None
        try:
            yield TaggedFile(file, path, generation, self.binding.party)
        finally:
            with contextlib.suppress(OSError):  # what was not synced is not vouched for
                file.close()

    def hash(self, name: str, length: int) -> blake3:
        """A hasher that has read the file's first `length` bytes, which must be there."""
        hasher, path = blake3(), self.folder / name
        try:
            with path.open("rb") as file:
                if (size := os.fstat(file.fileno()).st_size) < length:
                    raise damaged(path, f"is cut short, to {size:,} of its {length:,} bytes")
                while length and (chunk := file.read(min(length, _CHUNK))):
                    hasher.update(chunk)
                    length -= len(chunk)
        except OSError as error:
            raise _unreadable(path, error) from None
        return hasher

    def verify(self, state: State) -> None:
        """Check the files against the state's checksums. Raises IntegrityError if they differ."""
        extents: dict[str, Extent] = {INDEX: state.index, RECORDS: state.records}
        for name, extent in extents.items():
            if self.hash(name, extent.length).digest() != extent.checksum:
                raise damaged(self.folder / name, "has changed")

    def _updated(self, state: State) -> State:
        return self._ledger.updated(state) if self._ledger else state

    def _workers(self) -> list[Path]:
        return [path for path in self.folder.glob(f"{_WORKER}*") if path.is_dir()]

    def _empty(self) -> None:
        workers = self._workers()
        self._remove(
            *(f"{folder.name}/{name}" for folder in workers for name in _FILES), INDEX, RECORDS
        )
        for folder in workers:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _remove(self, *names: str) -> None:
        with self.writing():
            for name in names:
                (self.folder / name).unlink(missing_ok=True)
            sync(self.folder)


class WorkerStore(NamedTuple):
    """A worker's part of the store at `home`. The worker may run on another machine."""

    home: Path
    worker: int
    binding: Binding
    ledger: Ledger | None

    def open(self) -> Store:
        """Open the store, if the main process's lock shows that both see the same folder."""
        cause = "it finds another folder there, or one whose locks the machines do not share"
        try:
            with open(self.home / _LOCK, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return Store(worker_folder(self.home, self.worker), self.binding, self.ledger)
        except OSError as error:
            cause = str(error.strerror)
        raise ConfigError(
            f"worker {self.worker} cannot use the store {self.home}: {cause}; set `store` in the "
            "party file to a folder that all nodes of the cluster mount at that path, with file "
            "locks, and run them as one user"
        )

    def made(self, plan: bytes | str) -> int:
        """How many items the worker has of an unused store for the plan with this digest."""
        with contextlib.suppress(ConfigError):  # which is the worker's to say
            state = self.peek()
            if state and (state.binding, state.plan, state.used) == (self.binding, plan, 0):
                return state.made
        return 0

    def peek(self) -> State | None:
        """The state as last saved, or None if it is damaged. The worker reports the damage."""
        with contextlib.suppress(IntegrityError):
            return read_state(worker_folder(self.home, self.worker))
        return None


def _take_back(ledger: Ledger, place: WorkerStore, lent: State) -> None:
    """Record a worker's final position once its lock is free. On failure, all counts as used."""
    deadline = time.monotonic() + WORKER_PATIENCE
    with contextlib.suppress(ConfigError, OutputError):
        while place.peek() and time.monotonic() < deadline:
            with contextlib.suppress(BusyError), place.open():
                if (state := place.peek()) and state.generation == lent.generation:
                    ledger.take_back(state)
                return
            time.sleep(0.05)


def _private(path: str, flags: int) -> int:
    """Open a file with access for this user only, even if a copy had loosened its mode."""
    handle = os.open(path, flags, 0o600)
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.fchmod(handle, 0o600)
    return handle


def _unreadable(path: Path, error: OSError) -> IntegrityError | ConfigError:
    """The error for a failed read. Only a missing file is damage, which `offline` would replace."""
    if isinstance(error, FileNotFoundError):
        return damaged(path, "is missing")
    advice = "mend that, or delete the store's files stock.*"
    if isinstance(error, PermissionError):
        advice = "run as the user who made it"
    return ConfigError(f"cannot read {path}: {error.strerror}; {advice}")
