"""Reads arrays, as `task: program` takes them. Nothing is unpickled, and no value is quoted."""

import contextlib
import stat
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError

import numpy as np

from mpcnet.config.column_names import canonical
from mpcnet.config.table_options import TABLES, Reading, table_suffix
from mpcnet.data import file_memory
from mpcnet.errors import InputError

MAX_BYTES = 32 * 2**30  # of an array, unpacked

# NumPy parses a header as a Python literal, and lets the parser's errors through.
_BAD_HEADER = (SyntaxError, TokenError, TypeError, OverflowError)
_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, *_BAD_HEADER)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the operating system's errors about a file into InputErrors."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or "it is damaged"
        raise InputError(f"cannot read {path}: {cause}; check the path") from None
    except MemoryError:
        raise InputError(f"{path} is damaged or too large for this machine's memory") from None


def read_input(path: Path | str, stated: Reading | None = None) -> np.ndarray | Path | str:
    """The array in a .npy or .npz file, or in a table. Any other path must exist, and is returned.

    So is text, which is a model's name.
    """
    if isinstance(path, str):
        return path
    suffix = table_suffix(path)
    with reading(path):
        if suffix in TABLES:
            return _read_matrix(path, stated)
        path.stat()
        if suffix not in (".npy", ".npz"):
            return path
        named = read_numpy(path)
    if len(named) != 1:
        raise InputError(
            f"{path} holds {len(named)} arrays; save one to a file, and name each file "
            "under `inputs`"
        )
    (array,) = named.values()
    if array.dtype.kind not in "biuf":
        raise InputError(f"{path} does not hold real numbers; save booleans, integers or floats")
    return array


def _read_matrix(path: Path, stated: Reading | None) -> np.ndarray:
    # Imported here so that a party with no table does not pay for loading Polars.
    from mpcnet.data.tables.cells import Numbers, Unnamed
    from mpcnet.data.tables.header import find_matrix
    from mpcnet.data.tables.reader import apply_reading
    from mpcnet.data.tables.table_file import TableFile

    sheet = find_matrix(TableFile(path, stated))
    unnamed = Unnamed(sheet) if any(sheet.names) else None
    places = {canonical(x): at for at, x in enumerate(sheet.file.reading.renamed(sheet.names))}
    with sheet.faults:
        left_out = {*apply_reading(sheet, places, False), *(unnamed.columns if unnamed else ())}
        numbers = Numbers(sheet, sorted(set(range(len(sheet.names))) - left_out))
        for block in sheet.blocks():
            if unnamed:
                unnamed.add(block)
            numbers.add(block)
        return numbers.matrix()


def read_numpy(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a .npz file by their names, or that of a .npy file."""
    check_file(path)
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if not isinstance(loaded, np.lib.npyio.NpzFile):
                return {"": loaded}
            assert loaded.zip is not None
            check_size(path, sum(entry.file_size for entry in loaded.zip.infolist()))
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except (*_DAMAGE, RuntimeError):  # RuntimeError: a zip file that is encrypted
        raise InputError(
            f"{path} is damaged, holds Python objects or is no NumPy file; "
            "save an array of numbers with numpy.save"
        ) from None


def read_bytes(path: Path, limit: int = -1) -> bytes:
    """The content of a regular file, or its first `limit` bytes."""
    with reading(path):
        check_file(path)
        with path.open("rb") as file:
            return file.read(limit)


def check_file(path: Path) -> None:
    """Refuses a folder, a pipe, and a file that is too large for the limit or the memory."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file; name the file itself")
    check_size(path, status.st_size)


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB; use a part of it")
    file_memory.require(path, size)
