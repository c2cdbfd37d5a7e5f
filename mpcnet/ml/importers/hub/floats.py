"""A model's results in floating point, against which its owner measures the fixed-point error.

The model's own modules run on arrays, except the layers that need secrets: each has a twin here.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mpcnet.ml import nn
from mpcnet.ml.importers.blueprint import Array
from mpcnet.ml.importers.hub import layers
from mpcnet.ml.importers.hub.blocks import Attention
from mpcnet.ml.importers.hub.sentences import Normalize
from mpcnet.ml.layers.module import watching


def _linear(layer: Any, x: Array) -> Any:
    return x @ layer.weight.T + (0 if layer.bias is None else layer.bias)


def _layer_norm(layer: Any, x: Array) -> Any:
    deviation = np.sqrt(x.var(-1, keepdims=True) + layer.eps)
    return (x - x.mean(-1, keepdims=True)) / deviation * layer.weight + layer.bias


def _rms_norm(layer: Any, x: Array) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + layer.eps) * layer.weight


def _batch_norm(layer: Any, x: Array) -> Any:
    gain = layer.weight / np.sqrt(layer.running_var + layer.eps)
    return ((x.swapaxes(1, 3) - layer.running_mean) * gain + layer.bias).swapaxes(1, 3)


def _windows(layer: Any, x: Array, fill: float) -> Array:
    settings = layer.kernel_size, layer.stride, layer.padding
    kernel, (down, across), (rows, columns) = (np.broadcast_to(z, 2).tolist() for z in settings)
    padded = np.pad(x, ((0, 0), (0, 0), (rows, rows), (columns, columns)), constant_values=fill)
    return sliding_window_view(padded, kernel, (2, 3))[:, :, ::down, ::across]


def _convolution(layer: Any, x: Array) -> Any:
    y = np.tensordot(_windows(layer, x, 0), layer.weight, ((1, 4, 5), (1, 2, 3)))
    return np.moveaxis(y if layer.bias is None else y + layer.bias, 3, 1)


def _gelu(layer: Any, x: Array) -> Any:
    if layer.approximate == "tanh":
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def _attention(layer: Any, query: Array, key: Array, value: Array, masks: Any) -> Any:
    """As on secrets, a query that sees no key gives zeros."""
    seen, *biases = masks or [True]
    scores = np.where(seen, sum(biases, query @ key.mT), -1e300)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) * seen @ value


_TWINS: dict[type[nn.Module], Callable[..., Any]] = {
    layers.Linear: _linear,
    layers.LayerNorm: _layer_norm,
    layers.RMSNorm: _rms_norm,
    layers.BatchNorm2d: _batch_norm,
    layers.Conv2d: _convolution,
    Attention: _attention,
    Normalize: lambda _, x: x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12),
    nn.Embedding: lambda layer, ids: layer.weight[ids],
    nn.MaxPool2d: lambda layer, x: _windows(layer, x, -np.inf).max((4, 5)),
    nn.Flatten: lambda _, x: x.reshape(len(x), -1),
    nn.GELU: _gelu,
    nn.ReLU: lambda _, x: np.maximum(x, 0),
    nn.SiLU: lambda _, x: x * (1 + np.tanh(x / 2)) / 2,
    nn.Tanh: lambda _, x: np.tanh(x),
}


def results(model: nn.Module, weight: Callable[[str], Array], *inputs: Any) -> dict[str, Array]:
    """Fill an empty model and run it. Gives what its steps, and the layers between them, give.

    The model's own result comes last, under the name "".
    """
    for name, module, attribute, _ in layers.slots(model):
        setattr(module, attribute, weight(name).astype(np.float64))
    names = {module: name for name, module in model.named_modules()}
    for step in model.modules():
        if isinstance(step, layers.Step):
            for child in step.children():
                for inner in child.modules():
                    del names[inner]
    found: dict[str, Array] = {}

    def call(module: nn.Module, forward: "partial[Any]") -> Any:
        twin = _TWINS.get(type(module))
        result = forward() if twin is None else twin(module, *forward.args)
        wanted = module is model or isinstance(module, layers.Step) or hasattr(module, "weight")
        if wanted and module in names:
            found[names[module]] = result[0] if isinstance(result, tuple) else result
        return result

    with watching(call):
        model(*inputs)
    return found
