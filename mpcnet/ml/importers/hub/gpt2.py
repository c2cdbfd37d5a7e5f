"""GPT-2 (Radford et al., 2019)."""

import math
from functools import partial
from typing import Any

import numpy as np

from mpcnet.ml import nn
from mpcnet.ml.importers.hub import decoders
from mpcnet.ml.importers.hub.blocks import Block, Layout, encode
from mpcnet.ml.importers.hub.configs import Gpt2
from mpcnet.ml.importers.hub.layers import LayerNorm, TransposedLinear, embedding, together

_LAYOUT = Layout(
    ("attn.c_attn",),
    "attn.c_proj",
    ("mlp.c_fc", "mlp.c_proj"),
    ("ln_1", "ln_2"),
    norm_first=True,
    dense=TransposedLinear,
)


class Decoder(decoders.Decoder):
    def __init__(self, config: Gpt2) -> None:
        self.config, stack = config, config.stack()
        self.wte = embedding(config.vocab_size, stack.width)
        self.wpe = embedding(config.n_positions, stack.width)
        self.drop = nn.Dropout(config.embd_pdrop)
        scale = 1 / math.sqrt(stack.size) if config.scale_attn_weights else 1.0
        self.h = nn.ModuleList(
            Block(_LAYOUT, stack, scale / (at + 1 if config.scale_attn_by_inverse_layer_idx else 1))
            for at in range(stack.depth)
        )
        self.ln_f = LayerNorm(stack.width, stack.eps)

    def decode(self, ids: Any, present: Any, caches: list[list[Any]] | None = None) -> Any:
        """As in transformers, padding takes up positions except in generation."""
        count = ids.shape[1]
        places = (np.cumsum(present, 1) - present)[:, -count:] if caches else np.arange(count)
        tables = (partial(decoders.look_up, *x) for x in ((self.wte, ids), (self.wpe, places)))
        words, positions = together(ids, *tables)
        masks = [decoders.earlier(present, count)]
        return self.ln_f(encode(self.h, self.drop(words + positions), masks, caches=caches))
