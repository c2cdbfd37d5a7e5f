"""ResNet (He et al., 2016), with basic or bottleneck blocks."""

from functools import partial
from typing import Any

from mpcnet.ml import nn
from mpcnet.ml.importers.hub import layers
from mpcnet.ml.importers.hub.configs import ResNet
from mpcnet.ml.importers.hub.layers import Kept, Logits, States, Step, place, together
from mpcnet.online import Tensor
from mpcnet.online.ops.operands import Operand


class Normalized(nn.Module):
    """A convolution and its batch normalization.

    While neither changes, the second is folded into a copy of the first, and then costs nothing.
    Folding costs as much for each weight as normalizing does for each output. So a layer with more
    weights than outputs is folded only once a second batch comes.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        self.convolution = layers.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.normalization = layers.BatchNorm2d(outputs)
        self._folded, self._used = Kept(), False

    def forward(self, x: Any) -> Any:
        layer, norm = self.convolution, self.normalization
        weights: Any = layer.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var
        if not isinstance(layer.weight, Tensor) or norm.training or layers.learning(*weights):
            self._folded, self._used = Kept(), False
        else:
            used, self._used = self._used, True
            outputs = x.size // layer.in_channels * layer.out_channels // layer.stride[0] ** 2
            if used or outputs >= layer.weight.size:
                fold = partial(norm.fold_into, layer)
                return self._folded.get(lambda: fold().requires_grad_(False), *weights).forward(x)
        return norm(layer(x))


class Stem(Step):
    def __init__(self, config: ResNet) -> None:
        self.embedder = Normalized(config.num_channels, config.embedding_size, 7, 2)
        self.pooler, self.activation = nn.MaxPool2d(3, 2, 1), nn.ReLU()

    def forward(self, x: Any) -> Any:
        """Pooling comes first, which gives the same result with fewer comparisons."""
        return self.activation(self.pooler(self.embedder(x)))


class Block(Step):
    def __init__(self, config: ResNet, inputs: int, outputs: int, stride: int) -> None:
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else Normalized(inputs, outputs, 1, stride)
        if config.layer_type == "basic":
            sizes = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        else:
            first, second = (stride, 1) if config.downsample_in_bottleneck else (1, stride)
            neck = outputs // 4
            sizes = [(inputs, neck, 1, first), (neck, neck, 3, second), (neck, outputs, 1, 1)]
        self.layer = nn.ModuleList(Normalized(*size) for size in sizes)
        self.activation = nn.ReLU()

    def _body(self, x: Any) -> Any:
        for at, layer in enumerate(self.layer):
            x = layer(self.activation(x) if at else x)
        return x

    def forward(self, x: Any) -> Any:
        body, shortcut = together(x, partial(self._body, x), partial(self.shortcut, x))
        return self.activation(body + shortcut)


class Encoder(layers.Trunk):
    encoder: Any

    def __init__(self, config: ResNet) -> None:
        self.image, inputs = config.image, config.embedding_size
        self.embedder = Stem(config)
        place(self, "encoder.stages", nn.ModuleList())
        for at, (width, depth) in enumerate(zip(config.hidden_sizes, config.depths, strict=True)):
            stride = 2 if at or config.downsample_in_first_stage else 1
            sizes = [(inputs, width, stride), *[(width, width, 1)] * (depth - 1)]
            blocks = nn.ModuleList(Block(config, *size) for size in sizes)
            place(self.encoder.stages, f"{at}.layers", blocks)
            inputs = width

    def forward(self, pixel_values: Operand) -> States:
        x = self.embedder(layers.images(pixel_values, self.image))
        for stage in self.encoder.stages:
            for block in stage.layers:
                x = block(x)
        return States(x, x.mean((2, 3), keepdims=True))


class Classifier(layers.Headed):
    def __init__(self, config: ResNet, classes: int) -> None:
        super().__init__(config.prefix, Encoder(config))
        self.classifier = nn.Sequential(
            nn.Flatten(), layers.Linear(config.hidden_sizes[-1], classes)
        )

    def forward(self, pixel_values: Operand) -> Logits:
        return Logits(self.classifier(self.base_model(pixel_values).pooler_output))
