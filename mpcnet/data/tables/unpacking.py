"""How much text a Parquet or xls file unpacks to, found in a process with bounded memory.

A few hundred bytes of either can stand for terabytes, and their readers abort the process when
memory runs out. The trial gets the file's bytes, and gives back one number.
"""

import io
import os
import resource
import subprocess
import sys
import threading
import time

from mpcnet.kernels import memory

_START = 512 << 20  # bytes of address space that the libraries take before they read
_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024  # of `ru_maxrss`, in bytes


def text_bytes(kind: str, content: bytes, limit: int) -> int | None:
    """The bytes of its texts, or None if reading takes over `limit` bytes or the free memory.

    A file that its reader refuses has 0, and the caller meets the same refusal.
    """
    cap = min(limit + _START, max(memory.available(), _START))
    ended = subprocess.run(
        [sys.executable, "-P", "-m", __name__, kind, str(cap)],
        input=content,
        capture_output=True,
        env=os.environ | {"POLARS_MAX_THREADS": "1"},
        check=False,
    )
    return None if ended.returncode else int(ended.stdout.split()[-1])


def _parquet(content: bytes) -> int:
    import polars as pl

    lengths = [
        pl.col(pl.String).str.len_bytes(),
        pl.selectors.by_dtype(pl.Categorical, pl.Enum).as_expr().cat.len_bytes(),
    ]
    sums = pl.scan_parquet(io.BytesIO(content)).select(x.cast(pl.UInt64).sum() for x in lengths)
    return sum(sums.collect(engine="streaming").row(0))


def _xls(content: bytes) -> int:
    import fastexcel

    book = fastexcel.read_excel(content)
    sheets = (book.load_sheet(x, header_row=None, dtypes="string") for x in book.sheet_names)
    return sum(int(sheet.to_polars().estimated_size()) for sheet in sheets)


def _bound(cap: int) -> None:
    """See that this process ends if it takes more than `cap` bytes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = cap if soft == resource.RLIM_INFINITY else min(cap, soft)
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    except (ValueError, OSError):  # as on macOS
        threading.Thread(target=_watch, args=(_peak() + cap,), daemon=True).start()


def _watch(most: int) -> None:
    while _peak() <= most:
        time.sleep(0.01)
    os._exit(1)


def _peak() -> int:
    return _PEAK_UNIT * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _try(kind: str, cap: int) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the table
    memory.save_address_space()
    _bound(cap)
    try:
        return {"parquet": _parquet, "xls": _xls}[kind](sys.stdin.buffer.read())
    except MemoryError:
        raise
    except Exception:
        return 0


if __name__ == "__main__":
    print(_try(sys.argv[1], int(sys.argv[2])), flush=True)
    os._exit(0)
