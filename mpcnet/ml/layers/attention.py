"""Embeddings, attention and the transformer's encoder layer."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from mpcnet.errors import ProgramError, ShapeError
from mpcnet.ml.functions.activations import gelu, relu
from mpcnet.ml.functions.attention import attend, causal, embedding, padding_row
from mpcnet.ml.functions.bags import check_options, embedding_bag
from mpcnet.ml.functions.dropout import checked_rate
from mpcnet.ml.functions.linear import linear
from mpcnet.ml.layers import init
from mpcnet.ml.layers.basic import Linear, ModuleList
from mpcnet.ml.layers.dropout import Dropout
from mpcnet.ml.layers.module import Module, Parameter
from mpcnet.ml.layers.normalization import LayerNorm
from mpcnet.online import Tensor
from mpcnet.online.graph import no_grad
from mpcnet.online.ops.operands import Operand, as_array

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "MultiheadAttention",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": relu, "gelu": gelu}


def _pretrained(embeddings: Operand, freeze: bool) -> Parameter:
    if len(shape := np.shape(embeddings)) != 2:
        raise ShapeError(f"an embedding table has two axes, not shape {shape}")
    return Parameter(embeddings, not freeze)


class _Table(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        _weight: Parameter | None = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.weight = init.normal((num_embeddings, embedding_dim)) if _weight is None else _weight
        if _weight is None and padding_idx is not None:
            with no_grad():
                self.weight[padding_idx] = 0


class Embedding(_Table):
    """A table of vectors, read at secret or public indices."""

    @classmethod
    def from_pretrained(
        cls, embeddings: Operand, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        """A layer with this table. It spares the cost of drawing a random one."""
        weight = _pretrained(embeddings, freeze)
        return cls(weight.shape[0], weight.shape[1], padding_idx, _weight=weight)

    def forward(self, input: Operand) -> Tensor:
        return embedding(input, self.weight, self.padding_idx)


class EmbeddingBag(_Table):
    """The sum, mean or maximum of each bag of a table's vectors: see `embedding_bag`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Parameter | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        check_options(mode, max_norm, scale_grad_by_freq, sparse)
        super().__init__(num_embeddings, embedding_dim, padding_idx, _weight=_weight)
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Operand,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """A layer with this table. It spares the cost of drawing a random one."""
        weight = _pretrained(embeddings, freeze)
        rows, columns = weight.shape
        settings = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        return cls(rows, columns, *settings, weight, include_last_offset, padding_idx)

    def forward(
        self,
        input: Operand,
        offsets: Operand | None = None,
        per_sample_weights: Operand | None = None,
    ) -> Tensor:
        return embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )


def _xavier(rows: int, columns: int) -> Parameter:
    return init.uniform((rows, columns), math.sqrt(6 / (rows + columns)))


class MultiheadAttention(Module):
    """Masks are secret or public: booleans that are true where a key is hidden, or floats to add.

    `is_causal` hides later keys by itself, and needs no mask beside it.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ShapeError(f"{embed_dim} features cannot be divided among {num_heads} heads")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn = checked_rate(dropout), add_zero_attn
        self.batch_first = batch_first
        joint = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = _xavier(3 * embed_dim, embed_dim) if joint else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if joint else _xavier(embed_dim, size)
            for size in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = init.constant((3 * embed_dim,), 0) if bias else None
        self.bias_k, self.bias_v = (
            init.normal((1, 1, embed_dim), 1 / math.sqrt(embed_dim)) if add_bias_kv else None
            for _ in "kv"
        )
        self.out_proj = Linear(embed_dim, embed_dim, False)
        self.out_proj.bias = init.constant((embed_dim,), 0) if bias else None

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Any]:
        def thirds(x: Any, axis: int = 0) -> list[Any]:
            return [None] * 3 if x is None else np.split(x, 3, axis)

        joint, bias = self.in_proj_weight, self.in_proj_bias
        if joint is not None and query is key is value:
            return thirds(linear(query, joint, bias), -1)
        own = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        weights: list[Any] = own if joint is None else thirds(joint)
        triples = zip((query, key, value), weights, thirds(bias), strict=True)
        return query.engine.together(*(partial(linear, *triple) for triple in triples))

    def _extended(self, x: Any, learned: Parameter | None) -> Any:
        """Keys or values, and after them those that `add_bias_kv` and `add_zero_attn` ask for."""
        shape = (len(x), 1, self.embed_dim)
        more: list[Any] = [] if learned is None else [learned.expand(*shape)]
        more += [np.zeros(shape)] * self.add_zero_attn
        return np.concatenate([x, *more], 1) if more else x

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Operand | None = None,
        need_weights: bool = True,
        attn_mask: Operand | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        shapes, batched = (query.shape, key.shape, value.shape), query.ndim == 3
        widths, outer = (self.embed_dim, self.kdim, self.vdim), int(not self.batch_first)
        if (
            query.ndim not in (2, 3)
            or [(len(shape), *shape[-1:]) for shape in shapes] != [(query.ndim, w) for w in widths]
            or key.shape[:-1] != value.shape[:-1]
            or (batched and query.shape[outer] != key.shape[outer])
        ):
            raise ShapeError(
                f"query, key and value need widths {widths} and one batch, with batch_first="
                f"{self.batch_first}, not shapes {shapes}"
            )
        q, k, v = (
            x.swapaxes(0, outer) if batched else x[None] for x in self._projected(query, key, value)
        )
        batch, queries, keys, heads = len(q), q.shape[1], k.shape[1], self.num_heads
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)

        def fitted(mask: Operand, name: str, layouts: dict[Any, Any]) -> Any:
            given = as_array(mask)
            if given.shape not in layouts:
                allowed = " or ".join(map(str, layouts))
                raise ShapeError(f"{name} must have shape {allowed}, not {given.shape}")
            given = given.reshape(layouts[given.shape])
            if added := k.shape[1] - keys:
                zeros = np.zeros((*given.shape[:-1], added), given.dtype)
                given = np.concatenate([given, zeros], -1)
            return ~given if given.dtype.kind == "b" else given

        pairs = (queries, keys)
        by_pair = {pairs: pairs, (batch * heads, *pairs): (batch, heads, *pairs)}
        by_key = {(batch, keys) if batched else (keys,): (batch, 1, 1, keys)}
        given = [
            (key_padding_mask, "key_padding_mask", by_key),
            (attn_mask, "attn_mask", by_pair),
            (~causal(*pairs) if is_causal else None, "a causal mask", by_pair),
        ]
        masks = [fitted(mask, name, layouts) for mask, name, layouts in given if mask is not None]
        q, k, v = (x.reshape(*x.shape[:2], heads, self.head_dim).swapaxes(1, 2) for x in (q, k, v))
        rate = self.dropout if self.training else 0
        mixed, weights = attend(q, k, v, masks, rate, None, need_weights)
        output = self.out_proj(mixed.swapaxes(1, 2).reshape(batch, queries, self.embed_dim))
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        return output.swapaxes(0, outer) if batched else output[0], weights


class TransformerEncoderLayer(Module):
    """Self-attention and a feed-forward network. Masks are those of `MultiheadAttention`."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        if isinstance(activation, str) and activation not in _ACTIVATIONS:
            raise ProgramError(
                f"activation must be 'relu', 'gelu' or a function, not {activation!r}"
            )
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm_first = norm_first
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = _ACTIVATIONS[activation] if isinstance(activation, str) else activation

    def forward(
        self,
        src: Tensor,
        src_mask: Operand | None = None,
        src_key_padding_mask: Operand | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attention(x: Tensor) -> Any:
            mixed, _ = self.self_attn(
                x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal
            )
            return self.dropout1(mixed)

        def feed_forward(x: Tensor) -> Any:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        x = src
        for block, norm in ((attention, self.norm1), (feed_forward, self.norm2)):
            x = x + block(norm(x)) if self.norm_first else norm(x + block(x))
        return x


class TransformerEncoder(Module):
    """Copies of a layer, one after another. Padded positions are computed like any others."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        src: Tensor,
        mask: Operand | None = None,
        src_key_padding_mask: Operand | None = None,
        is_causal: bool | None = None,
    ) -> Any:
        for layer in self.layers:
            src = layer(src, mask, src_key_padding_mask, bool(is_causal))
        return src if self.norm is None else self.norm(src)
