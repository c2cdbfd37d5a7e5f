"""PyTorch's layers that become mpcnet's own, and how each is made around given weights."""

from functools import cache
from typing import Any, NamedTuple

from mpcnet.ml import functional, nn
from mpcnet.ml.layers.module import Module


class Layer(NamedTuple):
    """Names of attributes, which are the same in both libraries."""

    settings: str = ""
    tensors: str = ""  # those that are not given are None
    children: str = ""
    bare: bool = False  # its constructor would draw weights, and is passed over


ACTIVATIONS = {"gelu": functional.gelu, "relu": functional.relu}

_WINDOW = "kernel_size stride padding"
_FILTERS = f"in_channels out_channels {_WINDOW} dilation groups"
_STATISTICS = "weight bias running_mean running_var num_batches_tracked"
_BY_AXES = {
    "AdaptiveAvgPool": Layer("output_size"),
    "BatchNorm": Layer(
        "num_features eps momentum affine track_running_stats", _STATISTICS, bare=True
    ),
    "Conv": Layer(f"{_FILTERS} padding_mode", "weight bias", bare=True),
    "ConvTranspose": Layer(f"{_FILTERS} output_padding", "weight bias", bare=True),
    "Dropout": Layer("p inplace"),
    "MaxPool": Layer(f"{_WINDOW} dilation ceil_mode"),
}
_BY_AXES["InstanceNorm"] = _BY_AXES["BatchNorm"]

_CELL = "input_size hidden_size bias"
_STACK = f"{_CELL} num_layers batch_first dropout bidirectional proj_size"
_GATES = "weight_ih weight_hh bias_ih bias_hh"

LAYERS = {
    **{f"{name}{axes}d": layer for name, layer in _BY_AXES.items() for axes in (1, 2, 3)},
    **dict.fromkeys(("GRU", "LSTM"), Layer(_STACK, bare=True)),
    **dict.fromkeys(("GRUCell", "LSTMCell"), Layer(_CELL, _GATES, bare=True)),
    **dict.fromkeys(("Identity", "ModuleList", "Sequential", "Sigmoid", "Tanh"), Layer()),
    **dict.fromkeys(("Hardsigmoid", "Hardswish", "ReLU", "ReLU6", "SiLU"), Layer("inplace")),
    **dict.fromkeys(("LogSoftmax", "Softmax"), Layer("dim")),
    "AvgPool1d": Layer(f"{_WINDOW} ceil_mode count_include_pad"),
    "AvgPool2d": Layer(f"{_WINDOW} ceil_mode count_include_pad divisor_override"),
    "AvgPool3d": Layer(f"{_WINDOW} ceil_mode count_include_pad divisor_override"),
    "Dropout": Layer("p inplace"),
    "Embedding": Layer("num_embeddings embedding_dim padding_idx", "weight", bare=True),
    "EmbeddingBag": Layer(
        "num_embeddings embedding_dim mode include_last_offset padding_idx", "weight", bare=True
    ),
    "Flatten": Layer("start_dim end_dim"),
    "GELU": Layer("approximate"),
    "Hardtanh": Layer("min_val max_val inplace"),
    "LayerNorm": Layer("normalized_shape eps elementwise_affine", "weight bias", bare=True),
    "LeakyReLU": Layer("negative_slope inplace"),
    "Linear": Layer("in_features out_features", "weight bias", bare=True),
    "MultiheadAttention": Layer(
        "embed_dim num_heads head_dim kdim vdim dropout add_zero_attn batch_first",
        "in_proj_weight q_proj_weight k_proj_weight v_proj_weight in_proj_bias bias_k bias_v",
        "out_proj",
        bare=True,
    ),
    "RNN": Layer(f"{_STACK} nonlinearity", bare=True),
    "RNNCell": Layer(f"{_CELL} nonlinearity", _GATES, bare=True),
    "TransformerEncoder": Layer("num_layers", "", "layers norm", bare=True),
    "TransformerEncoderLayer": Layer(
        "norm_first activation",
        "",
        "self_attn linear1 dropout linear2 norm1 norm2 dropout1 dropout2 activation",
        bare=True,
    ),
    "Unflatten": Layer("dim unflattened_size"),
}
del LAYERS["ConvTranspose3d"]

_CLASSES = {kind: getattr(nn, kind) for kind in LAYERS}


@cache
def _writing_back(layer: Any) -> Any:
    """The layer with PyTorch's `inplace=True`, on which the rest of a model may rely."""

    def forward(self: Module, input: Any) -> Any:
        if (result := layer.forward(self, input)) is not input:
            input[...] = result
        return input

    return type(layer.__name__, (layer,), {"forward": forward})


def make(kind: str, settings: dict[str, Any]) -> Module:
    """A layer that is yet to be given its tensors and children."""
    layer = _writing_back(_CLASSES[kind]) if settings.get("inplace") else _CLASSES[kind]
    module: Module = layer.__new__(layer) if LAYERS[kind].bare else layer(**settings)
    if LAYERS[kind].bare:
        vars(module).update(settings)
    if "activation" in settings:  # None if it is a child
        vars(module)["activation"] = ACTIVATIONS.get(settings["activation"])
    return module
