"""Indexing under PyTorch's rules, which differ from NumPy's in two ways.

Whole numbers pick first, and so do not count as arrays when the result's axes are ordered. And a
single element is a view too.
"""

from itertools import islice
from typing import Any

import numpy as np

from mpcnet.ml.importers.limits import allowed
from mpcnet.ml.importers.operators import infinite
from mpcnet.ml.layers.module import secret
from mpcnet.online import Tensor

_ARRAYS = Tensor | np.ndarray


def _is_whole(part: Any) -> bool:
    public = isinstance(part, np.ndarray) and not part.ndim and part.dtype.kind == "i"
    return public or type(part) is int


def _axes(part: Any) -> int:
    """How many of the input's axes a part of an index takes."""
    if part is None or part is ...:
        return 0
    return part.ndim if isinstance(part, _ARRAYS) and part.dtype.kind == "b" else 1


def _picked(input: Any, index: Any) -> tuple[Any, tuple[Any, ...]]:
    """A view by the index's whole numbers, and the rest of the index."""
    given = index if isinstance(index, tuple) else (index,)
    parts = [np.asarray(x) if isinstance(x, list | tuple | bool) else x for x in given]
    if not any(isinstance(part, _ARRAYS) for part in parts):
        return input, (given if any(part is ... for part in parts) else (*given, ...))
    spread = [slice(None)] * (input.ndim - sum(map(_axes, parts)))
    parts = [x for part in parts for x in (spread if part is ... else [part])]
    rest = tuple(part for part in parts if not _is_whole(part))
    if len(rest) == len(parts):
        return input, rest
    first = [x for p in parts for x in ([int(p)] if _is_whole(p) else [slice(None)] * _axes(p))]
    return input[(*first, ...)], rest or (...,)


def getitem(input: Any, index: Any) -> Any:
    if not isinstance(input, _ARRAYS):
        return input[index]
    view, rest = _picked(input, index)
    if places := [np.shape(x) for x in rest if isinstance(x, _ARRAYS) and x.dtype.kind != "b"]:
        lengths = iter(view.shape)
        taken = [(x, [*islice(lengths, _axes(x))]) for x in rest]
        kept = [len(range(n)[x]) for x, sizes in taken if isinstance(x, slice) for n in sizes]
        allowed([*kept, *lengths, *np.broadcast_shapes(*places)])
    return (secret(view) if any(isinstance(part, Tensor) for part in rest) else view)[rest]


def setitem(input: Any, index: Any, value: Any) -> Any:
    """A secret mask may choose where a single value goes."""
    if isinstance(input, Tensor) and isinstance(value, float | np.ndarray):
        value = infinite(input, value)[1]
    if not isinstance(input, _ARRAYS):
        input[index] = value
    elif isinstance(index, Tensor) and index.dtype.kind == "b" and not np.ndim(value):
        mask = index.reshape(index.shape + (1,) * (input.ndim - index.ndim))
        input[...] = np.where(mask, value, input)
    else:
        view, rest = _picked(input, index)
        view[rest] = value
    return input
