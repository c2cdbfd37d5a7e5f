"""The transformer's block. Families differ in its parts' names, and in where it normalizes."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from operator import attrgetter, mul
from typing import Any, NamedTuple

import numpy as np

from mpcnet.errors import ShapeError
from mpcnet.ml import nn, rotary
from mpcnet.ml.functions.attention import attend
from mpcnet.ml.importers.hub import layers
from mpcnet.ml.importers.hub.configs import Stack, Text
from mpcnet.ml.importers.hub.layers import LayerNorm, Linear, Step, place, together
from mpcnet.online.ops.operands import Operand, as_array

ALL, FIRST, LAST = slice(None), slice(1), slice(-1, None)  # of the tokens


class Layout(NamedTuple):
    """The names of a block's parts."""

    projections: tuple[str, ...]  # of queries, keys and values, or one for all three
    output: str
    network: tuple[str, ...]  # the wider layer, or a gate and that, and then the narrower one
    norms: tuple[str, str]
    norm_first: bool = False
    dense: Callable[..., nn.Module] = Linear
    norm: Callable[..., nn.Module] = LayerNorm


def activation(name: str) -> nn.Module:
    if name.startswith("gelu"):
        return nn.GELU("none" if name in ("gelu", "gelu_python") else "tanh")
    others = {"relu": nn.ReLU(), "tanh": nn.Tanh(), "identity": nn.Identity()}
    return nn.SiLU() if name in ("silu", "swish") else others[name]


class Attention(nn.Module):
    """A mask is true where a query sees a key, or has floats to add to the scores."""

    def __init__(self, dropout: float) -> None:
        self.dropout = nn.Dropout(dropout)

    def forward(self, query: Any, key: Any, value: Any, masks: Sequence[Any]) -> Any:
        rate: Any = self.dropout.p if self.dropout.training else 0
        return attend(query, key, value, masks, rate, 1)[0]


class Block(Step):
    def __init__(self, layout: Layout, stack: Stack, scale: float | None = None) -> None:
        self._layout, self.scale = layout, scale or 1 / math.sqrt(stack.size)
        self.heads, self.size, width = stack.key_heads or stack.heads, stack.size, stack.width
        queries, keys = stack.heads * self.size, self.heads * self.size
        sizes = (queries, keys, keys) if len(layout.projections) == 3 else (3 * queries,)
        for name, size in zip(layout.projections, sizes, strict=True):
            place(self, name, layout.dense(width, size, stack.biases[0]))
        place(self, layout.output, layout.dense(queries, width, stack.biases[1]))
        for name in layout.network[:-1]:
            place(self, name, layout.dense(width, stack.inner, stack.biases[2]))
        place(self, layout.network[-1], layout.dense(stack.inner, width, stack.biases[2]))
        for name in layout.norms:
            place(self, name, layout.norm(width, stack.eps))
        self.attend, self.activation = Attention(stack.dropouts[0]), activation(stack.activation)
        self.dropout1, self.dropout2 = map(nn.Dropout, stack.dropouts[1:])

    def _run(self, name: str, x: Any) -> Any:
        return attrgetter(name)(self)(x)

    def _split(self, x: Any) -> Any:
        """To (group, batch, heads, tokens, size). A group of queries shares its keys and values."""
        return x.reshape(*x.shape[:2], self.heads, -1, self.size).transpose(3, 0, 2, 1, 4)

    def _attention(self, masks: Any, kept: slice, cache: Any, rotation: Any, x: Any) -> Any:
        if len(names := self._layout.projections) == 1:
            parts = np.split(self._run(names[0], x), 3, -1)
        else:
            inputs = zip(names, (x[:, kept], x, x), strict=True)
            parts = together(x, *(partial(self._run, *pair) for pair in inputs))
        query, key, value = map(self._split, (parts[0][:, kept], *parts[1:]))
        if rotation is None:
            query = query * self.scale
        else:
            pairs = (query, rotation[kept] * self.scale), (key, rotation)
            query, key = together(x, *(partial(rotary.rotate, *pair) for pair in pairs))
        if cache:
            key, value = (
                np.concatenate(pair, -2) for pair in zip(cache, (key, value), strict=True)
            )
        if cache is not None:
            cache[:] = key, value
        mixed = self.attend(query, key, value, [mask[..., kept, :] for mask in masks])
        mixed = mixed.transpose(1, 3, 2, 0, 4).reshape(len(x), query.shape[-2], -1)
        return self.dropout1(self._run(self._layout.output, mixed))

    def _network(self, x: Any) -> Any:
        first, *gated, last = self._layout.network
        wide, *factors = together(x, *(partial(self._run, name, x) for name in (first, *gated)))
        return self.dropout2(self._run(last, reduce(mul, factors, self.activation(wide))))

    def forward(self, x: Any, masks: Any, kept: slice, cache: Any, rotation: Any) -> Any:
        """The `kept` tokens' results. `cache` has earlier keys and values, and gets those of x."""
        branches: Any = partial(self._attention, masks, kept, cache, rotation), self._network
        for name, branch in zip(self._layout.norms, branches, strict=True):
            if self._layout.norm_first:
                x = x[:, kept] + branch(self._run(name, x))
            else:
                x = self._run(name, x[:, kept] + branch(x))
        return x


def encode(
    blocks: Iterable[nn.Module],
    x: Any,
    masks: Sequence[Any],
    kept: slice = ALL,
    caches: Sequence[list[Any]] | None = None,
    rotation: Any = None,
) -> Any:
    """Run the blocks. The last one computes only the `kept` tokens, or with `caches` the last."""
    blocks, kept = list(blocks), LAST if caches else kept
    for at, block in enumerate(blocks):
        x = block(x, masks, kept if block is blocks[-1] else ALL, caches and caches[at], rotation)
    return x


def beside(ids: Any, name: str, values: Operand) -> Any:
    """An input that has an entry for each token."""
    if (shape := np.shape(values)) != ids.shape:
        raise ShapeError(f"{name} must have the shape of input_ids, {ids.shape}, not {shape}")
    return as_array(values)


class TextTrunk(layers.Trunk):
    config: Text
    pooler: nn.Module | None = None
    sentence: nn.Module | None = None  # sentence-transformers' modules

    def checked(self, input_ids: Operand, attention_mask: Operand | None) -> tuple[Any, Any]:
        """The ids, and where there is a token and not padding."""
        ids, positions = as_array(input_ids), self.config.positions
        if ids.ndim != 2 or not ids.size:
            raise ShapeError(f"input_ids must have shape (batch, tokens), not {ids.shape}")
        if ids.shape[1] > positions:
            raise ShapeError(f"the model takes at most {positions} tokens, not {ids.shape[1]}")
        mask = np.ones(ids.shape, bool) if attention_mask is None else attention_mask
        return ids, beside(ids, "attention_mask", mask).astype(bool)

    def states(self, ids: Any, present: Any, types: Operand | None, kept: slice) -> Any:
        raise NotImplementedError

    def forward(
        self,
        input_ids: Operand,
        attention_mask: Operand | None = None,
        token_type_ids: Operand | None = None,
        *,
        kept: slice = ALL,
    ) -> layers.TextStates:
        ids, present = self.checked(input_ids, attention_mask)
        x = self.states(ids, present, token_type_ids, kept)
        result = layers.TextStates(x, self.pooler and self.pooler(x))
        result.sentence_embedding = self.sentence and self.sentence(x, present)
        return result
