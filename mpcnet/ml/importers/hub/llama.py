"""Llama (Touvron et al., 2023), and Mistral and Qwen2, which differ only in their options."""

from typing import Any

import numpy as np

from mpcnet.ml import nn, rotary
from mpcnet.ml.importers.hub import decoders
from mpcnet.ml.importers.hub.blocks import Block, Layout, encode
from mpcnet.ml.importers.hub.configs import Rotary
from mpcnet.ml.importers.hub.layers import RMSNorm, embedding

_LAYOUT = Layout(
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj",
    ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    ("input_layernorm", "post_attention_layernorm"),
    norm_first=True,
    norm=RMSNorm,
)


class Decoder(decoders.Decoder):
    config: Rotary

    def __init__(self, config: Rotary) -> None:
        self.config, stack = config, config.stack()
        self.embed_tokens = embedding(config.vocab_size, stack.width, config.pad_token_id)
        self.layers = nn.ModuleList(Block(_LAYOUT, stack) for _ in range(stack.depth))
        self.norm = RMSNorm(stack.width, stack.eps)

    def decode(self, ids: Any, present: Any, caches: list[list[Any]] | None = None) -> Any:
        """Only distances matter, so padding before a text needs no secret positions."""
        count, config = ids.shape[1], self.config
        places = np.arange(present.shape[1])[-count:]
        rotation = rotary.table(config.rope_parameters, config.stack().size, places)
        masks = [decoders.earlier(present, count, getattr(config, "sliding_window", None))]
        x = decoders.look_up(self.embed_tokens, ids)
        return self.norm(encode(self.layers, x, masks, caches=caches, rotation=rotation))
