"""Numba kernels over `uint64` arrays: arithmetic modulo 2⁶⁴, and bit slices."""

import importlib


def warm() -> None:
    """Compile every kernel, or load it from the cache, so that none pauses a run midway."""
    for module in ("aes", "gates", "matmul", "projection", "series", "shares", "wide", "windows"):
        importlib.import_module(f"{__name__}.{module}")
    importlib.import_module(f"{__name__}.jit").load_all()
