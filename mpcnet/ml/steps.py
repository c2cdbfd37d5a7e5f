"""Runs a model batch by batch, in a form that lets a dry run count the steps that repeat.

Two steps are alike if the batch, the modules' attributes and the optimizers' states are alike in
all that is public. State that is kept anywhere else must not change what a step costs.

Small batches are shared, and predicted, several at a time, since their time is that of their
rounds. How many follows from the public sizes of the batches before them.
"""

import math
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from mpcnet.ml.layers.module import Module, around, secret, watching
from mpcnet.ml.optim import Optimizer
from mpcnet.online import Tensor
from mpcnet.online.engine import Engine
from mpcnet.online.graph import no_grad
from mpcnet.online.loops import outline

T = TypeVar("T")
Rows = npt.NDArray[np.intp]

_STATE = Tensor, int, float, str

BATCHES_AT_ONCE = 8
_SHARED_AT_ONCE = 1 << 20  # values of the batches that are shared ahead of their steps
_COMPUTED_AT_ONCE = 1 << 21  # values in all layers of the batches that are predicted together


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


def split(x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Consecutive parts of x, with so many rows each."""
    if len(sizes) == 1:
        return [x]
    ends = pairwise([0, *accumulate(sizes)])
    return [Tensor(x.precise[start:end], x.dtype) for start, end in ends]


def _fitting(values: float, most: int) -> int:
    """How many batches of so many values each are taken at once."""
    return int(min(max(most // max(values, 1), 1), BATCHES_AT_ONCE))


def overlapped(
    function: Callable[[Tensor], Tensor], batches: Sequence[Tensor], size: int
) -> tuple[list[Tensor], int]:
    """The function of each batch, in shared rounds, and how many of `size` rows to give it next."""
    values: float = sum(x.size for x in batches)

    def watch(outer: Any, module: Module, forward: "partial[Any]") -> Any:
        """Count a module's values. `outer` is the wrapper that would have made this call."""
        nonlocal values

        def inside(*arguments: Any, **options: Any) -> Any:
            with watching(partial(watch, around.get())):
                return forward.func(*arguments, **options)

        call = partial(inside, *forward.args, **forward.keywords)
        with watching(outer):
            result = outer(module, call) if outer else call()
        values += _values(module, forward.args, result)
        return result

    def compute(batch: Tensor) -> Tensor:
        result = function(batch)
        getattr(result, "precise", None)  # a pending result takes its rounds beside the others
        return result

    with watching(partial(watch, around.get())):
        results = batches[0].engine.together(*(partial(compute, x) for x in batches))
    return results, _fitting(values * size / sum(map(len, batches)), _COMPUTED_AT_ONCE)


def _values(module: Module, arguments: Sequence[Any], result: Any) -> float:
    """The values that a call holds outside its submodules: results, weights and one-hot ids.

    A class of the user's own, or one traced from PyTorch, may hold any number, and may keep them in
    its attributes. So its batches run one at a time.
    """
    home, name = type(module).__module__, type(module).__name__
    if module._runs_alone or not (home.startswith("mpcnet.") and hasattr(sys.modules[home], name)):
        return math.inf
    results = result if isinstance(result, tuple | list) else [result]
    ids = sum(x.size for x in arguments[:1] if isinstance(x, Tensor))
    own = sum(x.size for x in (*results, *vars(module).values()) if isinstance(x, Tensor))
    return own + ids * getattr(module, "num_embeddings", 0)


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
        self._ready: deque[Sequence[Tensor]] = deque()
        self._ahead = 0  # batches that are shared with the one that is due

    def take(self, rows: Rows, later: Iterable[Rows]) -> Sequence[Tensor]:
        """These rows of each table. The next calls must ask for the `later` ones, in order."""
        if not self._ready:
            self._ready += self.fetch([rows, *islice(later, self._ahead)])
            if self._patterns(rows) and not all(isinstance(x, Tensor) for x in self._tables):
                values = sum(x.size for x in self._ready[0])
                self._ahead = _fitting(values, _SHARED_AT_ONCE) - 1
        return self._ready.popleft()

    def fetch(self, batches: Sequence[Rows]) -> list[Sequence[Tensor]]:
        """Each batch's rows of each table. A table of the user's own gets one batch at a time."""
        rows = np.concatenate(batches)
        if len(batches) > 1 and not self._patterns(rows):
            return [self.fetch([each])[0] for each in batches]
        fetched = self._fetching.turn(partial(self._patterns, rows), partial(self._fetch, rows))
        return list(zip(*(split(x, [*map(len, batches)]) for x in fetched), strict=True))

    def run(self, batch: Sequence[Tensor], step: Callable[..., T]) -> T:
        """`step` of these tensors."""

        def on_copies() -> T:
            """Run the step on copies, so that no cached opening outlives the step."""
            return step(*(Tensor(x.fixed.rearrange(np.asarray), x.dtype) for x in batch))

        return self.turn(batch, on_copies)

    def turn(self, batch: Sequence[Tensor], step: Callable[[], T]) -> T:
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

    def _outline(self, batch: Sequence[Tensor]) -> Hashable:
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
