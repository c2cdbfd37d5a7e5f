"""Copies of a model that run, and are trained, side by side in the rounds of one."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from mpcnet.errors import ProgramError, ShapeError
from mpcnet.ml.layers.module import Module, Parameter
from mpcnet.ml.utils import whole
from mpcnet.online import Tensor
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import sum_together
from mpcnet.online.graph import Node, Pulls, is_grad_enabled

__all__ = ["Replicas"]


def _fork(name: str, shape: tuple[int, ...], nodes: Iterable[Node | None]) -> Node | None:
    """A node that hands its gradient to all of these."""
    parents = [node for node in nodes if node]
    if not parents:
        return None
    return Node(name, parents, Pulls(None, [(shape, lambda g: g)] * len(parents)))


def summed(losses: Sequence[Tensor]) -> Tensor:
    """The sum of scalar losses. Like theirs, its value is computed only if it is read."""
    if any(not isinstance(loss, Tensor) or loss.shape for loss in losses):
        raise ShapeError("a loss must give one secret number: use the reduction mean or sum")
    engine, values = losses[0].engine, [loss.snapshot() for loss in losses]
    total = partial(sum_together, engine, [partial(getattr, value, "fixed") for value in values])
    node = _fork("sum of losses", (), (loss.node for loss in losses)) if is_grad_enabled() else None
    return Tensor.deferred(engine, (), total).snapshot(node)


class _Linked(Parameter):
    """A copy of a parameter, whose gradient is added to the original's too."""

    __slots__ = ("_original",)

    def __init__(self, original: Parameter) -> None:
        self._original = original
        super().__init__(original, original.requires_grad)

    @property
    def node(self) -> Node | None:
        return self._node and _fork("clone", self.shape, (self._node, self._original.node))

    @property
    def is_leaf(self) -> bool:
        return True


def _count(k: int) -> range:
    return range(whole("the number of replicas", k))


class Replicas(Module):
    """Modules on the same input, whose results are stacked along a new first axis.

    A `trunk` runs once before them. It is frozen, and stays in eval mode.
    """

    def __init__(self, modules: Iterable[Module], trunk: Module | None = None) -> None:
        given = list(modules)
        if not given or not all(isinstance(module, Module) for module in given):
            raise ProgramError("Replicas needs a list of one module or more")
        self.trunk = None if trunk is None else trunk.requires_grad_(False).eval()
        self._count = len(given)
        for index, module in enumerate(given):
            self.add_module(str(index), module)

    @classmethod
    def of(cls, factory: Callable[[], Module], k: int, trunk: Module | None = None) -> Self:
        """k results of `factory`, each with its own random start."""
        return cls(Engine.current().together(*(factory for _ in _count(k))), trunk)

    @classmethod
    def cloned(
        cls, model: Module, k: int, trunk: Module | None = None, *, linked: bool = False
    ) -> Self:
        """k copies of a model. If `linked`, their gradients are added to the model's too."""

        def clone() -> Module:
            links = {id(p): _Linked(p) for p in model.parameters()} if linked else {}
            return copy.deepcopy(model, links)

        return cls([clone() for _ in _count(k)], trunk)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Module:
        module: Module = getattr(self, str(range(self._count)[operator.index(index)]))
        return module

    def __iter__(self) -> Iterator[Module]:
        return (self[index] for index in range(self._count))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.trunk is not None:
            self.trunk.eval()
        return self

    def forward(self, *args: Any, **options: Any) -> Any:
        if self.trunk is not None:
            args, options = (self.trunk(*args, **options),), {}
        tasks = (partial(replica, *args, **options) for replica in self)
        return np.stack(Engine.current().together(*tasks))

    def losses(self, loss: Callable[..., Tensor], outputs: Tensor, *args: Any) -> list[Tensor]:
        """`loss(output, *args)` for each replica's output, in shared rounds."""
        if outputs.shape[:1] != (self._count,):
            raise ShapeError(f"{self._count} replicas cannot have outputs of shape {outputs.shape}")
        return outputs.engine.together(*(partial(loss, output, *args) for output in outputs))

    def loss(self, loss: Callable[..., Tensor], outputs: Tensor, *args: Any) -> Tensor:
        """The sum of `losses`, whose `backward` gives each replica its own gradients."""
        return summed(self.losses(loss, outputs, *args))
