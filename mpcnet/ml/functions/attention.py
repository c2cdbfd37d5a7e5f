"""Embeddings and attention."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from mpcnet.errors import RangeError, ShapeError, UnsupportedError
from mpcnet.ml.functions.activations import softmax
from mpcnet.ml.functions.dropout import dropout
from mpcnet.online import Tensor
from mpcnet.online.functions.exact import size_of
from mpcnet.online.graph import is_grad_enabled
from mpcnet.online.ops.operands import Operand, as_array, bound_of, engine_of

__all__ = ["embedding", "scaled_dot_product_attention"]

_REACH = 6  # times the range: the bound of a matrix product


def padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise ShapeError(f"padding_idx {padding_idx} is outside a table of {rows} rows")
    return padding_idx % rows


def embedding(input: Operand, weight: Operand, padding_idx: int | None = None) -> Tensor:
    """The table's rows at secret or public indices. The row `padding_idx` gets no gradient."""
    indices, table = as_array(input), as_array(weight)
    engine_of(indices, table)
    if table.ndim != 2:
        raise ShapeError(f"an embedding table has two axes, not shape {table.shape}")
    if indices.dtype.kind not in "iu":
        raise UnsupportedError("an embedding's indices must be integers: use astype(int)")
    if not isinstance(indices, Tensor) and ((indices < 0) | (indices >= len(table))).any():
        raise RangeError(f"an embedding's index is outside 0 to {len(table) - 1}")
    if padding_idx is not None:
        row = padding_row(padding_idx, len(table))
        if isinstance(table, Tensor) and table.requires_grad and is_grad_enabled():
            table = np.concatenate([table[:row], table[row : row + 1].detach(), table[row + 1 :]])
    result: Tensor = table[indices] if isinstance(table, Tensor) else indices.look_up(table)
    return result


def causal(queries: int, keys: int) -> Any:
    """True where a key is not later than the query."""
    return np.tri(queries, keys, dtype=bool)


def attend(
    query: Tensor,
    key: Any,
    value: Any,
    masks: Sequence[Operand],
    rate: float,
    scale: float | None = None,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Attention's result, and its weights if needed. A boolean mask is true where a key is seen."""
    shapes = query.shape, key.shape, value.shape
    if (
        min(map(len, shapes)) < 2
        or shapes[0][-1] != shapes[1][-1]
        or key.shape[-2] != shapes[2][-2]
    ):
        raise ShapeError(
            f"attention needs shapes (..., L, E), (..., S, E) and (..., S, V), not {shapes}"
        )
    engine = query.engine
    # Scaling comes first, so that only the scaled scores have to be in range.
    factor = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    scores, seen = query * factor @ key.mT, []
    if (reach := float(bound_of(scores))) > _REACH * engine.limit and masks:
        reach = float(size_of(scores.fixed.in_range()))
    far = math.ceil(max(2.1 * reach, 4 * engine.limit))  # lowers a score below all others
    for mask in map(as_array, masks):
        sizes = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
        if mask.ndim > scores.ndim or any(size not in (1, full) for size, full in sizes):
            raise ShapeError(f"a mask of shape {mask.shape} does not fit scores of {scores.shape}")
        if mask.dtype.kind == "b":
            seen.append(mask)
            mask = ~mask * -float(far)
        elif mask.dtype.kind != "f":
            raise UnsupportedError("a mask holds booleans, or floats to add: use astype(bool)")
        elif not isinstance(mask, Tensor):
            seen.append(mask != -np.inf)
            mask = np.maximum(mask.astype(np.float64), -far)
        scores = scores + mask

    def sighted() -> Any:
        """Which queries see any key, unless it is public that all do."""
        if not seen:
            return None
        rows = reduce(operator.and_, seen)
        rows = rows.any(-1, keepdims=True) if rows.ndim else rows
        return rows if isinstance(rows, Tensor) or not rows.all() else None

    weights, rows = engine.together(lambda: dropout(softmax(scores, -1), rate), sighted)
    if rows is None:
        return weights @ value, weights if need_weights else None
    if need_weights:
        weights = weights * rows
        return weights @ value, weights
    return weights @ value * rows, None


def scaled_dot_product_attention(
    query: Tensor,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """softmax(query · keyᵀ · scale + mask) · value. Only the scaled scores must be in range.

    The mask is secret or public: booleans that are true where a key is seen, or floats to add. A
    query from which booleans or a public -inf hide every key gives zeros.
    """
    key, value = as_array(key), as_array(value)
    masks = [] if attn_mask is None else [attn_mask]
    if is_causal and min(query.ndim, np.ndim(key)) >= 2:
        masks.append(causal(query.shape[-2], np.shape(key)[-2]))
    return attend(query, key, value, masks, dropout_p, scale)[0]
