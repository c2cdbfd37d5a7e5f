"""Values that are columns of a model's input, each under a monotone function: imputed and scaled.

A forest that reads them gets thresholds for the raw columns, so that none of this is computed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpcnet.ml.importers.blueprint import Array
from mpcnet.ml.trees import keys

_NEUTRAL = {"fill": np.nan, "subtract": 0, "multiply": 1, "divide": 1}
LARGEST_KEY = int(keys.of(np.finfo(np.float32).max))


def _neutral(stages: int, width: int) -> Array:
    return np.tile(np.array([*_NEUTRAL.values()])[:, None], (stages, 1, width))


@dataclass(frozen=True, repr=False)
class Columns:
    """Each stage fills in missing values, subtracts, multiplies and divides, in this order."""

    sources: Array  # each column's place in the input
    stages: Array  # by stage, operation and column
    double: bool = False  # whether the model computes them in float64

    @staticmethod
    def raw(sources: Array, double: bool = False) -> "Columns":
        return Columns(sources, _neutral(0, len(sources)), double)

    @staticmethod
    def joined(parts: Sequence["Columns"]) -> "Columns":
        most = max(len(x.stages) for x in parts)
        stages = [np.vstack([x.stages, _neutral(most - len(x.stages), len(x))]) for x in parts]
        sources = np.concatenate([x.sources for x in parts])
        return Columns(sources, np.concatenate(stages, -1), any(x.double for x in parts))

    def __len__(self) -> int:
        return len(self.sources)

    def picked(self, places: Array) -> "Columns":
        if ((places < 0) | (places >= len(self))).any():
            raise ValueError("a node reads a feature that the model does not have")
        return replace(self, sources=self.sources[places], stages=self.stages[..., places])

    def then(self, **operands: Any) -> "Columns":
        """With one more stage. An operand is one number, or one for each column."""
        stage = _neutral(1, len(self))
        for name, values in operands.items():
            stage[0, list(_NEUTRAL).index(name)] = np.ravel(values)
        if not np.isfinite(stage[0, 1:]).all() or not stage[0, 3].all():
            raise ValueError("it scales a feature by a number that is not finite")
        return replace(self, stages=np.vstack([self.stages, stage]))

    def of(self, raw: Array) -> Array:
        """The values for a row of raw ones, rounded at each step as onnxruntime rounds them."""
        x = raw.astype(np.float32)
        with np.errstate(all="ignore"):
            for fill, subtract, multiply, divide in self.stages.astype(np.float32):
                x = (np.where(np.isnan(x), fill, x) - subtract) * multiply / divide
        return x

    def affine(self) -> tuple[Array, Array, Array]:
        """The factor and the shift of each column, and what a missing value becomes."""
        factor, shift, filled = np.ones(len(self)), np.zeros(len(self)), np.full(len(self), np.nan)
        for fill, subtract, multiply, divide in self.stages:
            filled, gain = np.where(np.isnan(filled), fill, filled), multiply / divide
            factor, shift, filled = factor * gain, *((x - subtract) * gain for x in (shift, filled))
        return factor, shift, filled

    def split(self, test: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
        """A monotone test of each column, as a test of the raw column's key.

        It gives the threshold, whether the test holds below it, and whether missing values go with
        those below it. Bisection finds the very float32 at which the outcome changes.
        """
        low, high = np.full(len(self), -LARGEST_KEY), np.full(len(self), LARGEST_KEY + 1)
        holds_below = test(self.of(keys.values(low)))
        while (high - low > 1).any():
            middle = (low + high) // 2
            same = test(self.of(keys.values(middle))) == holds_below
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        return high, holds_below, test(self.of(np.full(len(self), np.nan))) == holds_below
