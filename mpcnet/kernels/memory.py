"""The process's memory: keeping what is freed, and refusing what the machine cannot hold.

Linux grants an allocation that it cannot back, and kills the process once the pages are used. So a
size that comes from a peer or a file is held against the free memory first. Under `ulimit -v` or
`ulimit -d` an allocation fails instead, which some libraries answer with an abort.
"""

import contextlib
import ctypes
import os
import platform
import re
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from mpcnet.errors import OutOfMemoryError

_RESERVE = 32 << 20  # bytes for all else that the process does
_PROC, _GROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
_LIMITS = {resource.RLIMIT_AS: "VmSize", resource.RLIMIT_DATA: "VmData"}  # and what each counts
_UNTOUCHED = 128 << 20  # bytes that those count and nothing fills, such as new threads' stacks

_credit = 0  # bytes that may be required before the next look at the free memory


def keep_freed_memory() -> None:
    """Ask glibc to serve arrays of up to 256 MiB from its heap, and not to shrink it eagerly.

    Faulting in fresh pages costs more than computing on them.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_TOP_PAD, 16 << 20)


@cache
def save_address_space() -> None:
    """Under `ulimit -v`, stop glibc from reserving 64 MiB of addresses for each new thread."""
    limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if limited and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def require(size: int, what: str) -> None:
    """Raise OutOfMemoryError unless `size` more bytes fit. It is quick while much is free."""
    global _credit
    _credit -= size
    if _credit >= 0:
        return
    if size + _RESERVE > (free := _usable()):
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
        if size + _RESERVE > (free := _usable()):
            raise OutOfMemoryError.after(
                f"{what} needs about {(size + _RESERVE) / 1e6:,.0f} MB of memory, and "
                f"{free / 1e6:,.0f} MB are free"
            )
    _credit = (free - size) // 8


def available() -> int:
    """The bytes that this process and its children can still use, swap included.

    Off Linux, it is all that the machine has.
    """
    try:
        machine = _figures(_PROC / "meminfo")
        free, swap = (1024 * machine[name] for name in ("MemAvailable", "SwapFree"))
    except (OSError, KeyError):
        free, swap = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0
    return max(min([free + swap, *_room_in_version_1(swap), *_room_in_version_2(swap)]), 0)


def _usable() -> int:
    """What is available within this process's own limits. Each child has those anew."""
    free = available()
    for kind, name in _LIMITS.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            used = 0
            with contextlib.suppress(OSError, KeyError):
                used = 1024 * _figures(_PROC / "self/status")[name]
            free = min(free, limit - used - _UNTOUCHED)
    return max(free, 0)


def _room_in_version_1(swap: int) -> Iterator[int]:
    """What this process's control group has left, as in a container or a service."""
    with contextlib.suppress(OSError, KeyError):
        for name in _groups(r"\d+:(?:\w+,)*memory(?:,\w+)*"):
            group = _GROUPS / "memory" / name  # a container sees its own group as the root
            figures = _figures((group if group.exists() else _GROUPS / "memory") / "memory.stat")
            used = figures["total_rss"] + figures.get("total_shmem", 0)
            yield figures["hierarchical_memory_limit"] + swap - used
            yield figures["hierarchical_memsw_limit"] - used - figures["total_swap"]


def _room_in_version_2(swap: int) -> Iterator[int]:
    """The same for each control group around this process."""
    with contextlib.suppress(OSError, KeyError):
        for name in _groups("0:"):
            for group in (_GROUPS / folder for folder in (Path(name), *Path(name).parents)):
                if (limit := _limit(group / "memory.max")) is not None:
                    most = _limit(group / "memory.swap.max")
                    limit += swap if most is None else min(swap, most)
                    figures = _figures(group / "memory.stat")
                    yield limit - figures["anon"] - figures.get("shmem", 0)


def _groups(hierarchy: str) -> list[str]:
    return re.findall(f"(?m)^{hierarchy}:/(.*)", (_PROC / "self/cgroup").read_text())


def _limit(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (OSError, ValueError):  # absent, or "max"
        return None


def _figures(path: Path) -> dict[str, int]:
    text = path.read_text("ascii", "replace")
    return {name: int(n) for name, n in re.findall(r"(?m)^(\w+):?[ \t]+(\d+)", text)}
