"""The one memory guard for tables and arrays, whatever their format.

Polars and the workbook's reader abort the process when an allocation fails. So each reader works
out what its next step will take, and asks here first.
"""

from pathlib import Path

from mpcnet.errors import InputError
from mpcnet.kernels import memory

# A step may take any memory that is free up to the first, and beyond it only so many times the
# file's size. Deflate packs at most 1,032 to 1, so a gzipped table of numbers stays below that.
MAX_ANY_FILE = 2**30
MAX_EXPANSION = 5000


def require(path: Path, size: int) -> None:
    """Refuses the file unless `size` more bytes fit, and are in proportion to it."""
    if size > MAX_ANY_FILE and size > MAX_EXPANSION * path.stat().st_size:
        raise InputError(
            f"{path} would take about {size / 1e6:,.0f} MB of memory, which is over the limit of "
            f"{MAX_EXPANSION:,} times its size; remove the columns that repeat one value, or save "
            "it as plain CSV"
        )
    memory.save_address_space()
    memory.require(size, f"reading {path}")
