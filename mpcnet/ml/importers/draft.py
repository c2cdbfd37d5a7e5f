"""A model at its owner while it is rewritten: steps on named values, and constants in the clear.

Nothing here is public. What rewriting does must follow from the graph's form, and from no constant
but those of a formula that it recognizes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from mpcnet.ml.importers.blueprint import VERSION, Array


@dataclass(frozen=True, repr=False)
class Stored:
    """A constant, which is read when it is needed. `name` may be published; None is made up."""

    read: Callable[[], Array]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    name: str | None = None
    trained: bool = False

    @staticmethod
    def of(values: Any) -> "Stored":
        array = np.asarray(values)
        return Stored(lambda: array, array.shape, array.dtype)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


@dataclass(frozen=True, repr=False)
class Step:
    """A node. An empty name is an omitted input. `opset` is the one that it is written in."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    opset: int = 21

    def padded(self, length: int) -> tuple[str, ...]:
        return (*self.inputs, *[""] * length)[:length]

    def without(self, *attributes: str) -> "Step":
        kept = {name: x for name, x in self.attributes.items() if name not in attributes}
        return replace(self, attributes=kept)


class Draft:
    def __init__(self, constants: dict[str, Stored], steps: list[Step], outputs: list[str]) -> None:
        self.constants, self.steps, self.outputs = constants, steps, outputs
        self.version = VERSION  # of the blueprint that is to be made
        self.faults: set[str] = set()
        self.ranks: dict[str, int] = {}  # of the inputs
        self._numbers = count()
        self._makers: dict[str, Step] = {}

    def fresh(self) -> str:
        return f"\0{next(self._numbers)}"

    def add(self, constant: Stored | Any) -> str:
        name = self.fresh()
        self.constants[name] = constant if isinstance(constant, Stored) else Stored.of(constant)
        return name

    def rewrite(self, rule: Callable[["Draft", Step], Iterable[Step] | None]) -> None:
        """Replace each step, in order, by those that the rule gives. None keeps it.

        While the rule runs, `maker` gives earlier steps as they have been rewritten.
        """
        self._makers, steps = {}, []
        for old in self.steps:
            new = rule(self, old)
            for step in [old] if new is None else new:
                steps.append(step)
                self.note(step)
        self.steps = steps

    def note(self, step: Step) -> None:
        self._makers.update(dict.fromkeys(step.outputs, step))

    def maker(self, name: str, op: str | None = None) -> Step | None:
        step = self._makers.get(name)
        return step if step and op in (None, step.op) else None

    def scalar(self, name: str) -> float | None:
        """A constant's one value."""
        constant = self.constants.get(name)
        return float(constant.read().item()) if constant and constant.size == 1 else None

    def prune(self) -> None:
        """Drop the steps, and the last results of a step, that no output needs."""
        needed, steps = set(self.outputs), []
        for step in reversed(self.steps):
            if used := [at for at, name in enumerate(step.outputs) if name and name in needed]:
                steps.append(replace(step, outputs=step.outputs[: used[-1] + 1]))
                needed.update(step.inputs)
        self.steps = steps[::-1]
