"""The dense layer, and layers that only arrange others or their results."""

import copy
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from mpcnet.ml.functions.linear import linear
from mpcnet.ml.functions.rearranging import pixel_shuffle
from mpcnet.ml.layers import init
from mpcnet.ml.layers.module import FunctionLayer, Module
from mpcnet.online import Tensor

__all__ = [
    "Concatenate",
    "Flatten",
    "Identity",
    "Linear",
    "ModuleList",
    "PixelShuffle",
    "Residual",
    "Sequential",
    "Unflatten",
]


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = init.fan_in((out_features, in_features), in_features)
        self.bias = init.fan_in((out_features,), in_features) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Identity(Module):
    def forward(self, input: Tensor) -> Tensor:
        return input


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(Module):
    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        axis = normalize_axis_index(self.dim, input.ndim)
        return input.reshape(*input.shape[:axis], *self.unflattened_size, *input.shape[axis + 1 :])


class PixelShuffle(FunctionLayer, function=pixel_shuffle):
    upscale_factor: int


class _Ordered(Module):
    """Modules in order, named by their positions unless they come as a dict."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def append(self, module: Any) -> Self:
        unused = (name for name in map(str, count(len(self))) if name not in vars(self))
        self.add_module(next(unused), module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return self.children()

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        named = list(self.named_children())
        if not isinstance(index, slice):
            return named[operator.index(index)][1]
        part = copy.copy(self)
        for name, _ in named:
            delattr(part, name)
        vars(part).update(named[index])
        return part

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(list(self.named_children())[operator.index(index)][0], module)


class ModuleList(_Ordered):
    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__(*modules)


class Sequential(_Ordered):
    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class Residual(Module):
    """body(x) + shortcut(x), in shared rounds. The shortcut is by default x itself."""

    def __init__(self, body: Module, shortcut: Module | None = None) -> None:
        self.body, self.shortcut = body, Identity() if shortcut is None else shortcut

    def forward(self, input: Tensor) -> Tensor:
        branches = (partial(branch, input) for branch in (self.body, self.shortcut))
        result: Tensor = operator.add(*input.engine.together(*branches))
        return result


class Concatenate(_Ordered):
    """The branches' results on one input, joined along `dim`. The branches share their rounds."""

    def __init__(self, *branches: Module, dim: int = 1) -> None:
        super().__init__(*branches)
        self.dim = dim

    def forward(self, input: Tensor) -> Any:
        results = input.engine.together(*(partial(branch, input) for branch in self))
        return np.concatenate(results, self.dim)
