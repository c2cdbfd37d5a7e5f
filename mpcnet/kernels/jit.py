"""How kernels are compiled: cached on disk, free of the GIL, and each for one signature.

Importing a kernel compiles nothing. Its one signature is compiled, or loaded from the cache, on
its first call or by `warm`. Arguments of other types are refused, so a stray `int64` array raises
a TypeError instead of turning the arithmetic into `float64`.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numba
import numpy as np
import numpy.typing as npt
from numba import types
from numba.extending import register_jitable

from mpcnet.kernels.cache import KernelCache

Words = npt.NDArray[np.uint64]

P = ParamSpec("P")
R = TypeVar("R")

INT = types.int64
WORD = types.uint64

_loaders: list[Callable[[], object]] = []
_loading = threading.Lock()


def reads(ndim: int = 1, layout: str = "C") -> Any:
    """The type of a `uint64` array that a kernel only reads. Layout "A" takes any strides."""
    return types.Array(WORD, ndim, layout, readonly=True)


def writes(ndim: int = 1, layout: str = "C") -> Any:
    """The type of a `uint64` array that a kernel writes."""
    return types.Array(WORD, ndim, layout)


def kernel(signature: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function a kernel for Python to call. `signature` is a tuple of argument types."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        compiled: Any = None
        cache = KernelCache(function)

        def load() -> Any:
            nonlocal compiled
            with _loading:
                if compiled is None:
                    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
                    dispatcher._cache = cache  # where `cache=True` would put numba's own
                    dispatcher.compile(signature)
                    dispatcher.disable_compile()
                    compiled = dispatcher
            return compiled

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return (compiled or load())(*args)

        _loaders.append(load)
        return call  # type: ignore[return-value]

    return decorate


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function callable from kernels. Keep it in their folder, which the cache watches.

    Unlike `njit`, this builds no wrapper for Python to call, which is most of the compile time.
    """
    helper: Callable[P, R] = register_jitable(forceinline=True, error_model="numpy")(function)
    return helper


def load_all() -> None:
    """Compile or load every kernel imported so far."""
    for load in _loaders:
        load()
