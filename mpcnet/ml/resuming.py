"""The state of a loop between two steps, from which it resumes exactly.

A state is made of dicts, lists, tuples, plain numbers and texts, public arrays and secrets. Taking
one sends nothing, and later steps do not change it. Loading one that does not fit raises
ValueError, LookupError or TypeError.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from mpcnet.ml.layers.dropout import Dropout
from mpcnet.ml.layers.module import Module
from mpcnet.online import Tensor

State = Mapping[str, Any]


class Checkpoints(Protocol):
    """The interface through which a loop saves and restores its states."""

    def resume(self, load: Callable[[State], None]) -> None:
        """Called once, before the loop. It calls `load` if there is a state to go on from."""

    def reach(self, steps: int, state: Callable[[], State]) -> None:
        """Called before each step, with the number that are done."""


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> None: ...


def require(*conditions: object) -> None:
    if not all(conditions):
        raise ValueError("the state does not fit")


def check_position(steps: Any, epochs: Any, per_epoch: int, total: int) -> None:
    """Of a training that has a step left."""
    require(type(steps) is type(epochs) is int, 0 <= steps < total, epochs == steps // per_epoch)


class Whole:
    """Combines the states of several named lists of objects into one."""

    def __init__(self, **parts: Sequence[Stateful]) -> None:
        self._parts = parts

    def state_dict(self) -> State:
        return {name: [x.state_dict() for x in part] for name, part in self._parts.items()}

    def load_state_dict(self, state: State) -> None:
        for name, part in self._parts.items():
            for each, saved in zip(part, state[name], strict=True):
                each.load_state_dict(saved)


class Learnt:
    """The state that training changes in a module, without frozen parameters and constants.

    Unlike the module's own `load_state_dict`, it restores each scale and bound too.
    """

    def __init__(self, module: Module) -> None:
        self._module = module

    def _tensors(self) -> dict[str, Tensor]:
        trained = {name: x for name, x in self._module.named_parameters() if x.requires_grad}
        modules = (x for x in self._module.modules() if x._constant_buffers)
        constant = {id(buffer) for module in modules for buffer in module.buffers()}
        buffers = self._module.named_buffers()
        return trained | {name: x for name, x in buffers if id(x) not in constant}

    def _dropouts(self) -> dict[str, Dropout]:
        return {name: x for name, x in self._module.named_modules() if isinstance(x, Dropout)}

    def state_dict(self) -> State:
        return {
            "tensors": {name: x.snapshot() for name, x in self._tensors().items()},
            "dropout_steps": {name: x.step for name, x in self._dropouts().items()},
        }

    def load_state_dict(self, state: State) -> None:
        for name, tensor in self._tensors().items():
            saved = state["tensors"][name]
            require(saved.shape == tensor.shape, saved.precise.scale == tensor.fixed.scale)
            tensor.fixed = saved.fixed
        for name, layer in self._dropouts().items():
            layer.step = operator.index(state["dropout_steps"][name])
