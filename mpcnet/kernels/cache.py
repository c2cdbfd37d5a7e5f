"""The disk cache of compiled kernels, which takes the place of numba's own.

Numba's cache raises where it cannot write, trusts damaged files, and writes its index before the
code that the index vouches for. Here a kernel is one file, and every fault is a cache miss.

- A file begins with a digest of its content and of all that the code was compiled from. So a file
  that is damaged, or left from another release, is never loaded.
- A file holds machine code. It is used only if it and its folder belong to this user or to root,
  and nobody else can write them.
"""

import errno
import functools
import hashlib
import os
import pickle
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import config
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.misc.appdirs import user_cache_dir

_DIGEST_BYTES = 32
_PACKAGE = Path(__file__).absolute().parent
_VERSIONS = sys.version, numba.__version__, llvmlite.__version__, np.__version__


class KernelCache(NullCache):  # type: ignore[misc]
    """The cache of one function, with the interface that numba's dispatcher calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._package = Path(function.__code__.co_filename).absolute().parent
        self._sources = _sources_at_import(self._package)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The compiled function from the first folder that has it whole, or None."""
        # `context.refresh()`, which numba's cache calls here, imports the whole compiler and SciPy.
        rtsys.initialize(context)
        for folder in self._folders():
            with suppress(Exception):
                name, key = self._identify(signature, context.codegen())
                content = _read(folder, name)
                digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
                if digest == _digest(key, payload):
                    return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Store the compiled function in the first folder that takes it, if any does."""
        if compiled.library.has_dynamic_globals:  # addresses that hold only in this process
            return
        name, key = self._identify(signature, compiled.codegen)
        payload = dumps(compiled._reduce())
        for folder in self._folders():
            with suppress(OSError):
                return _write(folder, name, _digest(key, payload) + payload)

    def _folders(self) -> list[Path]:
        """There are none once an upgrade has replaced the sources that this process imported."""
        unchanged = self._sources is not None and self._sources == _sources(self._package)
        return folders(self._package) if unchanged else []

    def _identify(self, signature: Any, codegen: Any) -> tuple[str, bytes]:
        """The file's name, and its key. A new release takes the same name, so no files pile up."""
        function = self._function
        closure = dumps([cell.cell_contents for cell in function.__closure__ or ()])
        variant = repr((signature, codegen.magic_tuple(), sys.implementation.cache_tag)).encode()
        stem = f"{function.__module__}.{function.__qualname__}"
        name = f"{stem}-{_digest(variant, closure).hex()[:16]}"
        return name, repr((name, self._sources, _VERSIONS)).encode()


def folders(package: Path = _PACKAGE) -> list[Path]:
    """Where the kernels of the modules in `package` are looked for and stored, in order."""
    install = f"kernels-{_digest(os.fsencode(package)).hex()[:16]}"
    first = [Path(config.CACHE_DIR, f"mpcnet-{install}").absolute()] if config.CACHE_DIR else []
    places = *first, package / "__pycache__" / "kernels", Path(user_cache_dir("mpcnet"), install)
    return [place for place in places if place.is_absolute()]  # a user may have no home


def try_folder(folder: Path) -> None:
    """Raise the OSError for which kernels cannot be stored in a folder, if there is one."""
    name = f"trial-{secrets.token_hex(8)}"
    _write(folder, name, bytes(1 << 16))
    (folder / name).unlink()


def _sources(package: Path) -> bytes | None:
    """A digest of every module in a folder, since a kernel may inline code from any of them."""
    try:
        texts = [path.read_bytes() for path in sorted(package.glob("*.py"))]
    except OSError:
        return None
    return _digest(*texts) if texts else None


_sources_at_import = functools.cache(_sources)


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


@contextmanager
def _trusted(path: Path | str, flags: int, parent: int | None = None) -> Iterator[int]:
    """Open a file or folder. The descriptor is checked, so nobody can swap what was checked."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags, dir_fd=parent)
    try:
        status = os.fstat(descriptor)
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
            raise PermissionError(errno.EPERM, "other users can write it")
        yield descriptor
    finally:
        os.close(descriptor)


def _read(folder: Path, name: str) -> bytes:
    with (
        _trusted(folder, os.O_DIRECTORY) as parent,
        _trusted(name, os.O_NOFOLLOW, parent) as descriptor,
        open(descriptor, "rb", closefd=False) as file,
    ):
        return file.read()


def _write(folder: Path, name: str, content: bytes) -> None:
    folder.mkdir(0o755, parents=True, exist_ok=True)
    draft = f"{name}.{secrets.token_hex(8)}"
    with _trusted(folder, os.O_DIRECTORY) as parent:
        try:
            with open(
                draft, "xb", opener=functools.partial(os.open, mode=0o644, dir_fd=parent)
            ) as file:
                file.write(content)
            os.replace(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
        finally:
            with suppress(OSError):
                os.unlink(draft, dir_fd=parent)
