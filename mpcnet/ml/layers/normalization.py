"""Normalization layers."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np

from mpcnet.errors import ProgramError, ShapeError
from mpcnet.ml.functions.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    rescaled,
    rms_norm,
)
from mpcnet.ml.layers import init
from mpcnet.ml.layers.convolution import ConvTranspose1d, ConvTranspose2d
from mpcnet.ml.layers.module import Module, Parameter
from mpcnet.online import Tensor
from mpcnet.online.graph import no_grad

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
]

Layer = TypeVar("Layer", bound=Module)


class _ByChannel(Module):
    _ranks: ClassVar[tuple[int, ...]]
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = init.constant((num_features,), 1) if affine else None
        self.bias = init.constant((num_features,), 0) if affine else None
        self.reset_running_stats()

    def reset_running_stats(self) -> None:
        ones = np.ones(self.num_features)
        starts: dict[str, Any] = {
            "running_mean": 0 * ones,
            "running_var": ones,
            "num_batches_tracked": 0,
        }
        for name, start in starts.items():
            self.register_buffer(name, start if self.track_running_stats else None)

    def _operands(self, input: Tensor) -> tuple[Any, ...]:
        """Running statistics, weight and bias, and whether the input's own moments are used."""
        if input.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ShapeError(f"{type(self).__name__} needs {ranks} axes, not shape {input.shape}")
        idle = self.training and not self.track_running_stats
        running = (None, None) if idle else (self.running_mean, self.running_var)
        return *running, self.weight, self.bias, self.training or self.running_mean is None


class _BatchNorm(_ByChannel):
    def forward(self, input: Tensor) -> Tensor:
        operands = self._operands(input)
        tracking = self.training and self.running_mean is not None and self.track_running_stats
        momentum: Any = self.momentum or 0.0
        if tracking and self.momentum is None:
            momentum = 1 / (self.num_batches_tracked + 1)
        arguments: Any = (*operands, momentum, self.eps)
        output = batch_norm(input, *arguments)
        if tracking:
            self.num_batches_tracked += 1
        return output

    def fold_into(self, layer: Layer) -> Layer:
        """A copy of a linear or convolution layer that also does what this one does in eval mode.

        This layer must follow that one directly, and normalize its output features.
        """
        source: Any = layer
        if self.running_mean is None:
            raise ProgramError("only a layer with running statistics can be folded")
        if not isinstance(getattr(layer, "weight", None), Tensor) or source.weight.ndim < 2:
            raise ProgramError(f"cannot fold into {type(layer).__name__}: it has no weight matrix")
        shape = source.weight.shape
        transposed = isinstance(layer, ConvTranspose1d | ConvTranspose2d)
        groups = source.groups if transposed else 1
        if (outputs := groups * shape[1] if transposed else shape[0]) != self.num_features:
            raise ShapeError(f"cannot fold {self.num_features} channels into {outputs} outputs")
        # Axes: groups, inputs before the outputs, outputs, the rest.
        grouped = (groups, -1, outputs // groups, math.prod(shape[1 + transposed :]))

        def scaled(x: Any, layout: tuple[int, ...]) -> Tensor:
            variance = self.running_var.reshape(groups, 1, -1, 1)
            weight = None if self.weight is None else self.weight.reshape(variance.shape)
            return rescaled(x.reshape(layout), variance, weight, self.eps).reshape(x.shape)

        folded: Any = copy.copy(layer)
        with no_grad():
            offset = -self.running_mean if source.bias is None else source.bias - self.running_mean
            weight, bias = offset.engine.together(
                partial(scaled, source.weight, grouped), partial(scaled, offset, (groups, 1, -1, 1))
            )
            folded.weight = Parameter(weight, source.weight.requires_grad)
            bias = bias if self.bias is None else bias + self.bias
            folded.bias = Parameter(bias, source.weight.requires_grad)
        return folded  # type: ignore[no-any-return]


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class _InstanceNorm(_ByChannel):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Tensor) -> Tensor:
        arguments: Any = (*self._operands(input), self.momentum or 0.0, self.eps)
        batch = input[None] if input.ndim == self._ranks[0] else input
        return instance_norm(batch, *arguments).reshape(input.shape)


class InstanceNorm1d(_InstanceNorm):
    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    _ranks = (4, 5)


class LayerNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        shape = tuple(np.ravel(normalized_shape).tolist())
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        self.weight = init.constant(shape, 1) if elementwise_affine else None
        self.bias = init.constant(shape, 0) if elementwise_affine and bias else None

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        shape = tuple(np.ravel(normalized_shape).tolist())
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        self.weight = init.constant(shape, 1) if elementwise_affine else None

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ShapeError(f"{num_channels} channels cannot be divided into {num_groups} groups")
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self.weight = init.constant((num_channels,), 1) if affine else None
        self.bias = init.constant((num_channels,), 0) if affine else None

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
