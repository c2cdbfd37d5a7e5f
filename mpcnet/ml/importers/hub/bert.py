"""BERT (Devlin et al., 2019), and its relatives: DistilBERT, RoBERTa, XLM-RoBERTa and MPNet."""

from functools import partial
from typing import Any

import numpy as np

from mpcnet.ml import nn
from mpcnet.ml.importers.hub import blocks, layers
from mpcnet.ml.importers.hub.blocks import Block, Layout
from mpcnet.ml.importers.hub.configs import Bert, DistilBert, Encoding, Head, MpNet
from mpcnet.ml.importers.hub.layers import Headed, Linear, Logits, Span, embedding, place
from mpcnet.online.ops.operands import Operand

_BERT = Layout(
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention.output.dense",
    ("intermediate.dense", "output.dense"),
    ("attention.output.LayerNorm", "output.LayerNorm"),
)
_DISTILLED = Layout(
    ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "attention.out_lin",
    ("ffn.lin1", "ffn.lin2"),
    ("sa_layer_norm", "output_layer_norm"),
)
_MPNET = _BERT._replace(
    projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    output="attention.attn.o",
    norms=("attention.LayerNorm", "output.LayerNorm"),
)
# The least distance in each of MPNet's buckets after the first. From 8 on they grow by √2.
_DISTANCES = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91]


def buckets(count: int) -> Any:
    """For each query and key, MPNet's row of biases. The second 16 are for later keys."""
    ahead = np.arange(count) - np.arange(count)[:, None]
    return np.searchsorted(_DISTANCES, abs(ahead), "right") + 16 * (ahead > 0)


class Embeddings(layers.Step):
    def __init__(self, config: Encoding) -> None:
        stack, pad = config.stack(), config.pad_token_id
        types = getattr(config, "type_vocab_size", 0)
        self.word_embeddings = embedding(config.vocab_size, stack.width, pad)
        self.position_embeddings = embedding(
            config.max_position_embeddings, stack.width, pad if config.skips_padding else None
        )
        self.token_type_embeddings = embedding(types, stack.width) if types else None
        self.LayerNorm = layers.LayerNorm(stack.width, stack.eps)
        self.dropout = nn.Dropout(stack.dropouts[2])

    def _positions(self, ids: Any) -> Any:
        """RoBERTa counts only the tokens that are not padding, so its positions are secret."""
        if (pad := self.position_embeddings.padding_idx) is None:
            return self.position_embeddings(np.arange(ids.shape[1]))
        real = ids != pad
        return self.position_embeddings(np.cumsum(real, 1) * real + pad)

    def _types(self, ids: Any, types: Operand | None) -> Any:
        if self.token_type_embeddings is None:
            return 0
        given = [0] if types is None else blocks.beside(ids, "token_type_ids", types)
        return self.token_type_embeddings(given)

    def forward(self, ids: Any, types: Operand | None) -> Any:
        words, positions, kinds = layers.together(
            ids,
            partial(self.word_embeddings, ids),
            partial(self._positions, ids),
            partial(self._types, ids, types),
        )
        return self.dropout(self.LayerNorm(words + positions + kinds))


class Encoder(blocks.TextTrunk):
    def __init__(self, config: Encoding, pooler: bool) -> None:
        self.config, stack = config, config.stack()
        self.embeddings = Embeddings(config)
        layout = {"distilbert": _DISTILLED, "mpnet": _MPNET}.get(config.model_type, _BERT)
        self._stack = "transformer" if layout is _DISTILLED else "encoder"
        made = nn.ModuleList(Block(layout, stack) for _ in range(stack.depth))
        place(self, f"{self._stack}.layer", made)
        if isinstance(config, MpNet):
            place(self, "encoder.relative_attention_bias", embedding(32, stack.heads))
        self.pooler = layers.Pooler(stack.width, stack.width) if pooler else None

    def states(self, ids: Any, present: Any, types: Operand | None, kept: slice) -> Any:
        x = self.embeddings(ids, types)
        stack, masks = getattr(self, self._stack), [present[:, None, None]]
        if biases := getattr(stack, "relative_attention_bias", None):
            masks.append(biases(buckets(ids.shape[1])).transpose(2, 0, 1))
        return blocks.encode(stack.layer, x, masks, kept)


def _head(config: Encoding, kind: Head, outputs: int) -> dict[str, nn.Module]:
    width = config.stack().width
    dense, last = Linear(width, width), Linear(width, outputs)
    rate: Any = getattr(config, "classifier_dropout", None)
    rate = config.stack().dropouts[2] if rate is None else rate
    if kind == "answers":
        return {"dropout": nn.Dropout(getattr(config, "qa_dropout", 0)), "qa_outputs": last}
    if kind == "entities" or isinstance(config, Bert):
        return {"dropout": nn.Dropout(rate), "classifier": last}
    if isinstance(config, DistilBert):
        first = {"pre_classifier": dense, "activation": nn.ReLU()}
        return first | {"dropout": nn.Dropout(config.seq_classif_dropout), "classifier": last}
    inner = {"dropout1": nn.Dropout(rate), "dense": dense, "activation": nn.Tanh()}
    return {"classifier": nn.Sequential(inner | {"dropout2": nn.Dropout(rate), "out_proj": last})}


class Predictor(Headed):
    """A class for each sequence, a class for each token, or the start and the end of an answer."""

    def __init__(self, config: Encoding, kind: Head, classes: int) -> None:
        pooler = kind == "classifier" and isinstance(config, Bert)
        super().__init__(config.prefix, Encoder(config, pooler))
        head = _head(config, kind, 2 if kind == "answers" else classes)
        self._kind, self._head = kind, tuple(head)
        for name, layer in head.items():
            self.add_module(name, layer)

    def forward(self, *inputs: Any, **named: Any) -> Logits | Span:
        kept = blocks.FIRST if self._kind == "classifier" else blocks.ALL
        x, pooled = self.base_model(*inputs, **named, kept=kept)
        if self._kind == "classifier":
            x = x[:, 0] if pooled is None else pooled
        for name in self._head:
            x = getattr(self, name)(x)
        return Span(x[..., 0], x[..., 1]) if self._kind == "answers" else Logits(x)
