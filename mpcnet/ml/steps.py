"""Runs a model batch by batch, in a form that lets a dry run count the steps that repeat.

Two steps are alike if the batch, the modules' attributes and the optimizers' states are alike in
all that is public. State that is kept anywhere else must not change what a step costs.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from mpcnet.ml.layers.module import Module, secret
from mpcnet.ml.optim import Optimizer
from mpcnet.online import Tensor
from mpcnet.online.engine import Engine
from mpcnet.online.graph import no_grad
from mpcnet.online.loops import outline

T = TypeVar("T")
Rows = npt.NDArray[np.intp]

_STATE = Tensor, int, float, str


class GradientWorkers(Protocol):
    """Worker processes that compute the gradients of `fit`'s model and loss."""

    classes: int

    def fetch(self, x: Any, y: Any, rows: Rows) -> list[Any]:
        """A batch for `backward`. In a dry run it is made of tensors."""

    def backward(self, batch: list[Any], weights: Tensor | None, valued: bool) -> Tensor | None:
        """Set each `grad`, under these weights of the classes. If `valued`, give the mean loss."""


def pattern(table: Any, rows: Rows) -> Hashable:
    """All that the cost and the bound of `table[rows]` depend on, or None if that is unknown."""
    if isinstance(table, Tensor):
        return None if table.pending else (len(rows), outline(table.fixed))
    return table.pattern(rows) if hasattr(table, "pattern") else None


def _tensor(x: Tensor) -> Hashable:
    """A tensor's part of a step's key.

    A pending tensor must not be computed, so it matches no other.
    """
    return x.number if x.pending else (outline(x.fixed), x.requires_grad)


def _attributes(module: Module) -> Hashable:
    """A module's part of a step's key.

    The count of batches matters only where there is no momentum.
    """
    own = vars(module)
    return tuple(
        _tensor(value) if isinstance(value, Tensor) else value
        for name, value in own.items()
        if isinstance(value, _STATE)
        and (name != "num_batches_tracked" or own.get("momentum") is None)
    )


class Steps:
    """The steps of one model on some tables."""

    def __init__(
        self, model: Module, tables: Sequence[Any], optimizers: Sequence[Any] = (), loss: Any = None
    ) -> None:
        self._engine = Engine.current()
        self._tables, self._optimizers = tables, optimizers
        self._modules = [*model.modules(), *(loss.modules() if isinstance(loss, Module) else ())]
        self._fetching, self._stepping = self._engine.loop(), self._engine.loop()

    def run(self, rows: Rows, step: Callable[..., T]) -> T:
        """`step` of these rows of each table, as tensors."""
        fetched = self._fetching.turn(partial(self._patterns, rows), partial(self._fetch, rows))

        def on_copies() -> T:
            """Run the step on copies, so that no cached opening outlives the step."""
            return step(*(Tensor(x.fixed.rearrange(np.asarray), x.dtype) for x in fetched))

        return self.turn(fetched, on_copies)

    def turn(self, batch: list[Tensor], step: Callable[[], T]) -> T:
        """Run a step on a batch that has already been fetched."""
        return self._stepping.turn(partial(self._outline, batch), step, self._skip)

    def _patterns(self, rows: Rows) -> Hashable:
        patterns = tuple(pattern(table, rows) for table in self._tables)
        return None if None in patterns else patterns

    def _fetch(self, rows: Rows) -> list[Tensor]:
        def rows_of(table: Any) -> Tensor:
            return secret(table[rows])

        with no_grad():
            return self._engine.together(*(partial(rows_of, table) for table in self._tables))

    def _outline(self, batch: list[Tensor]) -> Hashable:
        if not all(isinstance(each, Optimizer) for each in self._optimizers):
            return None
        return (
            tuple((outline(x.fixed), x.dtype) for x in batch),
            tuple(map(_attributes, self._modules)),
            tuple(each.outline() for each in self._optimizers),
        )

    def _skip(self) -> None:
        for each in self._optimizers:
            each.skip()
