"""Sums, means and maxima of bags of embeddings.

Each index is looked up once, whatever its bag. Public offsets cost nothing more. Secret ones hide
the bags' sizes, for a comparison of each offset with each position.
"""

from typing import Any

import numpy as np

from mpcnet.errors import ProgramError, RangeError, ShapeError, UnsupportedError
from mpcnet.ml.functions.attention import embedding, padding_row
from mpcnet.ml.layers.module import secret
from mpcnet.online import Tensor
from mpcnet.online.ops.operands import Operand, as_array, bound_of

__all__ = ["embedding_bag"]

_BAD_OFFSETS = "the offsets of bags must start at 0, never fall, and not pass the input's length"


class _PublicBags:
    """Bag i has the positions from edges[i] up to edges[i + 1]."""

    def __init__(self, edges: Any, length: int) -> None:
        self._edges, self._sizes = edges, np.diff(edges)
        if edges[0] or (self._sizes < 0).any() or edges[-1] > length:
            raise RangeError(_BAD_OFFSETS)

    def sums(self, values: Any) -> Any:
        bags = np.repeat(np.arange(len(self._sizes)), self._sizes)
        total = np.zeros_like(values, shape=(len(self._sizes), *values.shape[1:]))
        np.add.at(total, bags, values[: len(bags)])
        return total

    def maxima(self, rows: Tensor) -> Any:
        """A short bag repeats its last row. An empty one gives zeros."""
        places = np.arange(self._sizes.max(initial=1))[:, None] + self._edges[:-1]
        places = np.minimum(places, self._edges[1:] - 1)
        return rows[places].max(0) * (self._sizes > 0)[:, None]


class _SecretBags:
    """As `_PublicBags`, for secret edges."""

    def __init__(self, edges: Any, length: int) -> None:
        def faults() -> Any:
            lower: Any = np.concatenate([[0], edges, edges[:1]])
            return (lower > np.concatenate([edges, [length, 0]])).sum()

        begun, wrong = edges.engine.together(lambda: edges[:, None] <= np.arange(length), faults)
        edges.engine.monitor.require(wrong.fixed, _BAD_OFFSETS)
        self._begun = begun.astype(int)
        self._members = self._begun[:-1] - self._begun[1:]

    def sums(self, values: Any) -> Any:
        return self._members @ values

    def maxima(self, rows: Any) -> Any:
        """A running maximum within each bag, whose reach doubles with each step."""
        bags, members, together = self._begun.sum(0), self._members, rows.engine.together
        reaches = [1 << step for step in range((len(rows) - 1).bit_length())]
        last, *shared = together(
            lambda: members * (1 - np.pad(members[:, 1:], [(0, 0), (0, 1)])),
            *(lambda reach=reach: bags[reach:] == bags[:-reach] for reach in reaches),
        )
        for reach, same in zip(reaches, shared, strict=True):
            earlier = np.where(same[:, None], rows[:-reach], rows[reach:])
            rows = np.concatenate([rows[:reach], np.stack([earlier, rows[reach:]]).max(0)])
        return last @ rows


def check_options(
    mode: str, max_norm: float | None, scale_grad_by_freq: bool, sparse: bool
) -> None:
    if mode not in ("sum", "mean", "max"):
        raise ProgramError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    given = {"max_norm": max_norm is not None, "scale_grad_by_freq": scale_grad_by_freq}
    for name, wanted in {**given, "sparse": sparse}.items():
        if wanted:
            raise UnsupportedError(f"an embedding bag does not support {name}")


def _edges(shape: tuple[int, ...], offsets: Operand | None, include_last_offset: bool) -> Any:
    """Where each bag begins in the flat input, and where the last one ends."""
    if len(shape) == 2 and offsets is None:
        return np.arange(shape[0] + 1) * shape[1]
    if len(shape) != 1 or offsets is None:
        raise ShapeError(
            "an embedding bag needs an input of two axes and no offsets, or of one axis with "
            f"offsets, not shape {shape} with{'out' * (offsets is None)} offsets"
        )
    starts = as_array(offsets)
    if starts.ndim != 1 or not starts.size:
        raise ShapeError(f"offsets need one axis and at least one entry, not shape {starts.shape}")
    if starts.dtype.kind not in "iu":
        raise UnsupportedError("an embedding bag's offsets must be integers: use astype(int)")
    starts = starts.astype(np.int64)
    return starts if include_last_offset else np.concatenate([starts, shape])


def embedding_bag(
    input: Operand,
    weight: Operand,
    offsets: Operand | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Operand | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or maximum of the table's rows in each bag. An empty bag gives zeros.

    A bag is a row of the input, or what lies from one offset to the next. Indices and offsets are
    secret or public. `norm_type` belongs to `max_norm`, which is refused.
    """
    check_options(mode, max_norm, scale_grad_by_freq, sparse)
    indices = as_array(input)
    table = as_array(weight) if isinstance(indices, Tensor) else secret(weight)
    edges = _edges(indices.shape, offsets, include_last_offset)
    if per_sample_weights is not None and mode != "sum":
        raise UnsupportedError(f"per_sample_weights need mode='sum', not {mode!r}")
    if per_sample_weights is not None and np.shape(per_sample_weights) != indices.shape:
        raise ShapeError(
            f"per_sample_weights must have the input's shape, {indices.shape}, "
            f"not {np.shape(per_sample_weights)}"
        )
    indices = indices.reshape(indices.size)
    together = (indices if isinstance(indices, Tensor) else table).engine.together

    def arrangement() -> tuple[Any, Any, Any]:
        """The bags, which indices count, and what a bag's result is divided or masked by."""
        bags, kept = together(
            lambda: (_SecretBags if isinstance(edges, Tensor) else _PublicBags)(
                edges, len(indices)
            ),
            lambda: (
                None if padding_idx is None else indices != padding_row(padding_idx, len(table))
            ),
        )
        if mode == "sum" or (mode == "max" and kept is None):
            return bags, kept, None
        sizes = bags.sums(np.ones(len(indices), int) if kept is None else kept.astype(int))[:, None]
        return bags, kept, np.maximum(sizes, 1) if mode == "mean" else sizes > 0

    rows, (bags, kept, by_bag) = together(lambda: embedding(indices, table), arrangement)
    if mode == "max" and len(rows):
        if kept is not None:
            rows = np.where(kept[:, None], rows, -float(bound_of(rows)) - 1)
        largest: Tensor = bags.maxima(rows) if kept is None else bags.maxima(rows) * by_bag
        return largest
    factors = kept
    if per_sample_weights is not None:
        factors = as_array(per_sample_weights).reshape(len(rows))
        factors = factors if kept is None else factors * kept
    sums = bags.sums(rows if factors is None else rows * factors[:, None])
    result: Tensor = sums / by_bag if mode == "mean" else sums
    return result
