"""The vision transformer (Dosovitskiy et al., 2021), under the names that its files use."""

from typing import Any

import numpy as np

from mpcnet.ml import nn
from mpcnet.ml.importers.hub import layers
from mpcnet.ml.importers.hub.blocks import ALL, FIRST, Block, Layout, encode
from mpcnet.ml.importers.hub.configs import Vit
from mpcnet.ml.importers.hub.layers import Linear, Logits, States, place, slot
from mpcnet.online.ops.operands import Operand

_LAYOUT = Layout(
    ("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    "attention.output.dense",
    ("intermediate.dense", "output.dense"),
    ("layernorm_before", "layernorm_after"),
    norm_first=True,
)


class Patches(layers.Step):
    patch_embeddings: Any

    def __init__(self, config: Vit) -> None:
        width, patch = config.hidden_size, config.patch_size
        self.cls_token = slot(1, 1, width)
        self.position_embeddings = slot(1, 1 + config.patches, width)
        place(
            self,
            "patch_embeddings.projection",
            layers.Conv2d(config.num_channels, width, patch, patch),
        )
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, pixels: Any) -> Any:
        grid = self.patch_embeddings.projection(pixels)
        batch, width, rows, columns = grid.shape
        first = np.broadcast_to(self.cls_token, (batch, 1, width))
        x = np.concatenate([first, grid.reshape(batch, width, rows * columns).mT], 1)
        return self.dropout(x + self.position_embeddings)


class Encoder(layers.Trunk):
    encoder: Any

    def __init__(self, config: Vit, pooler: bool) -> None:
        stack = config.stack()._replace(biases=(config.qkv_bias, True, True))
        self.image = config.image
        self.embeddings = Patches(config)
        blocks = (Block(_LAYOUT, stack) for _ in range(stack.depth))
        place(self, "encoder.layer", nn.ModuleList(blocks))
        self.layernorm = layers.LayerNorm(stack.width, stack.eps)
        outputs = config.pooler_output_size or stack.width
        self.pooler = layers.Pooler(stack.width, outputs) if pooler else None

    def forward(self, pixel_values: Operand, *, kept: slice = ALL) -> States:
        x = self.embeddings(layers.images(pixel_values, self.image))
        x = self.layernorm(encode(self.encoder.layer, x, [], kept))
        return States(x, self.pooler and self.pooler(x))


class Classifier(layers.Headed):
    def __init__(self, config: Vit, classes: int) -> None:
        super().__init__(config.prefix, Encoder(config, pooler=False))
        self.classifier = Linear(config.hidden_size, classes)

    def forward(self, pixel_values: Operand) -> Logits:
        return Logits(self.classifier(self.base_model(pixel_values, kept=FIRST)[0][:, 0]))
