"""Puts a run's results into its output folder.

No result is ever overwritten or deleted, and none is seen half written. `report.json` is the
first to leave and the last to arrive, so the results beside a report are always its own, but for
those that the run only used. A folder serves one party, which `claimed` enforces.
"""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mpcnet.config.tasks import TASKS
from mpcnet.data.atomic import sync
from mpcnet.errors import OutputError

REPORT, PAGE = "report.json", "report.html"
RESULT_NAMES = (REPORT, PAGE, *(x for task in TASKS.values() for x in task.files), "receipt.json")
EARLIER, CHECKPOINTS = "earlier", "checkpoints"

_PARTIAL, _CLAIM = ".partial-", ".in-use-by-party"
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, RecursionError, SafetensorError)


@contextlib.contextmanager
def claimed(folder: Path, party: int) -> Iterator[None]:
    """A block in which no other party can use the folder. Raises OutputError if one does.

    The claim is an empty folder inside it, so it shows under any path and from any host. It is
    made before the others are looked for, so of two parties at least one is refused. A party's own
    processes share its claim, and the last to leave removes it.
    """
    claim = folder / f"{_CLAIM}{party}"

    def release(handle: int) -> None:
        with contextlib.suppress(OSError), alone_in(folder):
            fcntl.flock(handle, fcntl.LOCK_UN)
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            claim.rmdir()

    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with alone_in(folder) as locks:
                claim.mkdir(exist_ok=True)
                held.callback(os.close, handle := os.open(claim, os.O_RDONLY))
                if locks:
                    fcntl.flock(handle, fcntl.LOCK_SH)
                    held.callback(release, handle)
                else:
                    held.callback(shutil.rmtree, claim, ignore_errors=True)
                require_own(folder, party)
        except OSError as error:
            raise _failure(folder, error) from None
        yield


def require_own(folder: Path, party: int) -> None:
    """Raises OutputError if another party is using the folder, or has its results there."""
    advice = "give each party an `output` of its own in its party file"
    for claim in folder.glob(f"{_CLAIM}*"):
        if (other := claim.name.removeprefix(_CLAIM)) != str(party):
            raise OutputError(
                f"party {other} is using the folder {folder}; {advice}. If that party was killed "
                f"and now has another folder, remove {claim}"
            )
    for path in (folder / REPORT, folder / "model.shares"):
        if (writer := _writer(path)) not in (None, party):
            raise OutputError(
                f"the folder {folder} holds the {path.name} of party {writer}; {advice}, or move "
                "that party's results away"
            )


def _writer(path: Path) -> int | None:
    """The party that a report or a file of shares names, if it is there and can be read."""
    with contextlib.suppress(*_UNREADABLE):
        if not path.is_file():
            return None
        if path.name == REPORT:
            return int(json.loads(path.read_bytes())["party"])
        with safe_open(path, "np") as file:
            return int(json.loads(file.metadata()["header"])["party"])
    return None


def prepare(folder: Path) -> None:
    """Makes the folder and proves that results can be written there, or raises OutputError."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = folder / EARLIER
        with alone_in(folder) as surely:
            for place in (folder, earlier) if os.path.lexists(earlier) else (folder,):
                for stale in place.glob(f"{_PARTIAL}*") if surely else ():  # of a killed run
                    shutil.rmtree(stale, ignore_errors=True)
                with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=place) as staging:
                    _write(Path(staging, "probe"), b"\0")
    except OSError as error:
        raise _failure(folder, error) from None


def write_outputs(
    folder: Path, files: Mapping[str, bytes], keep: Collection[str] = ()
) -> Path | None:
    """Writes `files`, readable by this user alone, and returns where the previous results went.

    Those named in `keep` stay. On an OutputError all previous results are where they were.
    """
    for name in files:
        if Path(name).name != name or name in ("", "..", EARLIER, CHECKPOINTS):
            raise ValueError(f"{name!r} is not a name for a result file")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with alone_in(folder), tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=folder) as staging:
            for name, content in files.items():
                _write(Path(staging, name), content)
            names = sorted(files, key=lambda name: name == REPORT)
            return _swap(folder, Path(staging), names, keep)
    except OSError as error:
        raise _failure(folder, error) from None


def _tables(folder: Path) -> list[str]:
    """The files that the folder's report lists as tables, whose names follow from a job."""
    with contextlib.suppress(*_UNREADABLE):
        if (folder / REPORT).is_file():
            listed = {
                table["file"] for table in json.loads((folder / REPORT).read_bytes())["tables"]
            }
            return sorted(path.name for path in folder.glob("*.csv") if path.name in listed)
    return []


def _swap(folder: Path, staging: Path, names: list[str], keep: Collection[str]) -> Path | None:
    """Moves the old results out and the staged ones in; on any failure, moves all back."""
    known = (*RESULT_NAMES, *_tables(folder))
    leaving = dict.fromkeys([*(name for name in known if name not in keep), *names])
    old = [name for name in leaving if os.path.lexists(folder / name)]
    archive = None
    with contextlib.ExitStack() as undo:

        def move(name: str, source: Path, target: Path) -> None:
            os.rename(source / name, target / name)
            undo.callback(os.rename, target / name, source / name)

        if old:
            archive = _new_archive(folder / EARLIER)
            undo.callback(archive.rmdir)
            for name in old:
                move(name, folder, archive)
            sync(archive, archive.parent, folder)
        for name in names:
            move(name, staging, folder)
            sync(folder)
        undo.pop_all()
    return archive


def _new_archive(earlier: Path) -> Path:
    earlier.mkdir(exist_ok=True)
    taken = (int(entry.name) for entry in earlier.iterdir() if entry.name.isdecimal())
    archive = earlier / str(max(taken, default=0) + 1)
    archive.mkdir()
    return archive


def _write(path: Path, content: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def alone_in(folder: Path) -> Iterator[bool]:
    """Runs take turns in such a block. It yields False where the file system has no locks."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        locked = False
        with contextlib.suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX)
            locked = True
        yield locked
    finally:
        os.close(handle)


def _failure(folder: Path, error: OSError) -> OutputError:
    in_the_way = isinstance(error, FileExistsError | NotADirectoryError)
    cause = f"a file stands where it or its {EARLIER}/ belongs" if in_the_way else error.strerror
    return OutputError(
        f"cannot write results to the folder {folder}: {cause}; "
        "mend that, or set another `output` in the party file"
    )
