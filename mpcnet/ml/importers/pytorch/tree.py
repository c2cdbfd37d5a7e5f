"""A user's modules and tensors: which layer each module is, and what each tensor is called."""

import inspect
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from mpcnet.errors import InputError
from mpcnet.ml.importers.forms import Form
from mpcnet.ml.importers.pytorch.graph import Part
from mpcnet.ml.importers.pytorch.layers import ACTIVATIONS, LAYERS
from mpcnet.ml.importers.pytorch.lowering import encode
from mpcnet.ml.importers.pytorch.steps import Forward
from mpcnet.ml.importers.pytorch.symbols import Untraceable

_KINDS = {getattr(nn, kind): kind for kind in LAYERS}
_FREE_TO_OVERRIDE = ("__init__", "extra_repr", "reset_parameters", "_reset_parameters", "train")
_NO_EQUAL = ("max_norm", "return_indices", "scale_grad_by_freq")  # settings that mpcnet lacks


def native(module: nn.Module) -> tuple[str, dict[str, Any]] | None:
    """The layer of mpcnet that does just what this module does, and its settings, if one does."""
    classes = type(module).__mro__
    base = next((kind for kind in classes if kind in _KINDS), None)
    if base is None or any(vars(module).get(name) for name in _NO_EQUAL):
        return None
    layer = LAYERS[kind := _KINDS[base]]
    added = {name for x in (module, *classes[: classes.index(base)]) for name in vars(x)}
    methods = {name for name in added if inspect.isfunction(getattr(base, name, None))}
    computed = {name for name in added if name in layer.tensors.split()}
    if methods - set(_FREE_TO_OVERRIDE) or any(getattr(module, x) is not None for x in computed):
        return None
    if kind == "TransformerEncoder" and not all(
        map(native, module.get_submodule("layers").children())
    ):
        return None
    settings = {name: getattr(module, name) for name in layer.settings.split()}
    if settings.get("dim", 0) is None:  # the function chooses one
        return None
    if "activation" in settings:
        names = {getattr(nn.functional, name): name for name in ACTIVATIONS}
        if (
            not isinstance(activation := settings["activation"], nn.Module)
            and activation not in names
        ):
            return None
        settings["activation"] = names.get(activation)
    try:
        return kind, encode(settings)["dict"]
    except Untraceable:  # such as a tensor, which must stay secret
        return None


def _members(module: nn.Module) -> dict[str, torch.Tensor]:
    own = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in own.items() if tensor is not None}


class Tree:
    """A model as it stands before it is traced. `tensors` grows by the constants that it uses."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.paths = {module: path for path, module in root.named_modules()}
        self.modes = {module: module.training for module in self.paths}
        self.layers = {module: native(module) for module in self.paths}
        self.tensors: dict[str, Any] = {}
        self.names: dict[int, str] = {}  # by the id of a tensor
        self.attributes: set[int] = set()  # the ids of tensors that are merely attributes
        self._members = {module: _members(module) for module in self.paths}
        for module, path in self.paths.items():
            for name, tensor in self._members[module].items():
                first = self.names.setdefault(id(tensor), f"{path}.{name}".removeprefix("."))
                if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                    raise InputError(f"{first} has no values yet: run or load the model first")
                self.tensors[first] = tensor
            arrays = (x for x in vars(module).values() if isinstance(x, torch.Tensor | np.ndarray))
            self.attributes.update(map(id, arrays))
        self._unsaved = {module: set(module._non_persistent_buffers_set) for module in self.paths}
        self.gains = self._gains()
        self.forms: dict[str, Form] = {  # those that follow from a tensor's use alone
            self.names[id(members["running_var"])]: "wide"
            for module, members in self._members.items()
            if isinstance(module, _NormBase) and "running_var" in members
        }
        widths = (x.dtype for x in root.parameters() if x.is_floating_point())
        self.floats = str(next(widths, "")).removeprefix("torch.")
        self.places: dict[nn.Module, int] = {}  # among the parts

    def _gains(self) -> dict[str, Any]:
        """The layers with running statistics, by the names of weights that are theirs alone.

        One of mpcnet's layers that has no weight gets one of ones, which no `state_dict` lists.
        """
        uses = Counter(id(x) for members in self._members.values() for x in members.values())
        found = {}
        for module, members in self._members.items():
            if not (isinstance(module, _NormBase) and "running_var" in members):
                continue
            if "weight" not in members and self.layers[module]:
                members["weight"] = ones = torch.ones(module.num_features)
                self.names[id(ones)] = self.add_constant(ones)
                self._unsaved[module].add("weight")
            if "weight" in members and uses[id(members["weight"])] < 2:
                found[self.names[id(members["weight"])]] = module
        return found

    def below(self, top: nn.Module) -> dict[int, str]:
        """The paths from a module to its modules and tensors, by their ids."""
        found: dict[int, str] = {}
        for path, module in top.named_modules():
            for name, tensor in self._members.get(module, {}).items():
                found.setdefault(id(tensor), f"{path}.{name}".removeprefix("."))
            if path and module in self.paths:
                found[id(module)] = path
        return found

    def add_constant(self, tensor: Any) -> str:
        name = f"constant #{len(self.tensors)}"
        self.tensors[name] = tensor
        return name

    def parts(self, forwards: dict[nn.Module, Forward]) -> list[Part]:
        parts: list[Part] = []
        places = self.places = dict[nn.Module, int]()

        def add(module: nn.Module) -> int:
            if module not in places:
                children = {name: add(x) for name, x in module._modules.items() if x is not None}
                places[module] = len(parts)
                parts.append(self._part(module, children, forwards.get(module)))
            return places[module]

        add(self.root)
        return parts

    def _part(self, module: nn.Module, children: dict[str, int], forward: Forward | None) -> Part:
        layer = self.layers[module]
        name, settings = layer or (type(module).__name__, {})
        tensors = {key: self.names[id(tensor)] for key, tensor in self._members[module].items()}
        unsaved = self._unsaved[module]
        return Part(
            name=name,
            native=layer is not None,
            training=module.training,
            settings=settings,
            tensors={key: source for key, source in tensors.items() if key not in unsaved},
            unsaved={key: source for key, source in tensors.items() if key in unsaved},
            children=children,
            forward=None if layer else forward,
        )
