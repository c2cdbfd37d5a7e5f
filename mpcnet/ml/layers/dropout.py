"""Dropout layers."""

from collections.abc import Callable
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from mpcnet.ml.functions.dropout import checked_rate, dropout, dropout1d, dropout2d, dropout3d
from mpcnet.ml.layers.module import Module
from mpcnet.online import Tensor
from mpcnet.online.engine import Engine

__all__ = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d"]


class Dropout(Module):
    """`p` is a rate, or a function that gives the rate for a step. It may be assigned to.

    `step` counts this layer's calls in training while `p` is a function, from 0. `inplace` has no
    effect.
    """

    _function: ClassVar[Callable[..., Tensor]] = dropout

    def __init__(self, p: float | Callable[[int], float] = 0.5, inplace: bool = False) -> None:
        self.p = p if callable(p) else checked_rate(p)
        self.step = 0
        self._marks: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the record of calls, since a copy replays none of them."""
        return {name: value for name, value in vars(self).items() if name != "_marks"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _marks=WeakValueDictionary())

    def extra_repr(self) -> str:
        return f"p={'schedule' if callable(self.p) else self.p}"

    def _next_step(self, engine: Engine) -> int:
        """The step of this call.

        One that `checkpoint` replays draws the same word, and keeps its step.
        """
        mark = engine.random((1,)).parts[0]
        for step, earlier in self._marks.items():
            if earlier is mark:
                return step
        self._marks[self.step] = mark
        self.step += 1
        return self.step - 1

    def forward(self, input: Tensor) -> Tensor:
        rate = self.p
        if callable(rate):
            rate = rate(self._next_step(input.engine)) if self.training else 0
        return type(self)._function(input, rate, self.training)


class Dropout1d(Dropout):
    _function = dropout1d


class Dropout2d(Dropout):
    _function = dropout2d


class Dropout3d(Dropout):
    _function = dropout3d
