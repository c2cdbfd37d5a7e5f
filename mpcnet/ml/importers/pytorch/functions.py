"""The functions of `torch.nn.functional` that a traced model may call."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from mpcnet.ml import functional
from mpcnet.ml.functions.convolution import sizes
from mpcnet.ml.importers import operators as shared
from mpcnet.ml.importers.limits import allowed
from mpcnet.ml.importers.pytorch.shapes import Table, cast
from mpcnet.ml.layers.module import secret
from mpcnet.online import Tensor

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}

# The only values that these arguments may have.
CHOICES = {"F.interpolate": {"mode": ("nearest", "linear", "bilinear")}}


def on_secrets(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that needs a secret operand, for public arrays too."""

    @wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        if args and not any(isinstance(x, Tensor) for x in (*args, *options.values())):
            args = (secret(args[0]), *args[1:])
        return function(*args, **options)

    return run


def _pad(input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """Pairs of margins from the last axis backwards. Two of the modes crop last."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (input.ndim - len(pairs)) + pairs
    if mode in ("reflect", "replicate"):
        input = shared.pad(input, np.maximum(pairs, 0).tolist(), _PAD_MODES[mode])
        pairs = np.minimum(pairs, 0).tolist()
    return shared.pad(input, pairs, _PAD_MODES.get(mode, mode), value)


def _interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Any:
    lengths = input.shape[2:]
    if size is None:
        factors = np.broadcast_to(scale_factor, len(lengths)).tolist()
        size = [math.floor(old * factor) for old, factor in zip(lengths, factors, strict=True)]
    size = sizes("size", size, len(lengths))
    small = len(size) == 2 and sum(size) <= 128
    for axis, new in enumerate(size, 2):
        old = input.shape[axis]
        allowed([max(input.size // max(old, 1), old), new])
        places = np.arange(new)
        # For these sizes, PyTorch does not look at the factor.
        plain = (old, 2 * old)[: 2 * small] if mode == "nearest" else (old,)
        step = old / new if scale_factor is None or new in plain else 1 / factors[axis - 2]
        if mode == "nearest":  # PyTorch finds the places in single precision
            places = (places.astype(np.float32) * np.float32(step)).astype(int)
            input = np.take(input, np.minimum(places, old - 1), axis)
            continue
        at = places * (old - 1) / max(new - 1, 1) if align_corners else (places + 0.5) * step - 0.5
        input = shared.interpolated(input, axis, at)
    return input


def _adaptive_max_pool(axes: int, pool: Callable[..., Any]) -> Callable[..., Any]:
    def run(input: Any, output_size: Any) -> Any:
        old = input.shape[-axes:]
        window, rest = np.divmod(old, sizes("output_size", output_size, axes))
        if rest.any():
            raise ValueError(f"output_size must divide the input's size, {old}")
        return pool(input, window.tolist())

    return run


def _along_classes(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(input: Any, dim: int | None = None, dtype: Any = None) -> Any:
        usual = int(input.ndim not in (0, 1, 3))
        return function(cast(input, dtype), usual if dim is None else dim)

    return run


_ALL: Table = {
    **{name: getattr(functional, name) for name in functional.__all__},
    "adaptive_max_pool1d": _adaptive_max_pool(1, functional.max_pool1d),
    "adaptive_max_pool2d": _adaptive_max_pool(2, functional.max_pool2d),
    "interpolate": _interpolate,
    "log_softmax": _along_classes(functional.log_softmax),
    "pad": _pad,
    "softmax": _along_classes(functional.softmax),
}
FUNCTIONS: Table = {f"F.{name}": on_secrets(function) for name, function in _ALL.items()}
