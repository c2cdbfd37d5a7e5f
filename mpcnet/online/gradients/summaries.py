"""Rules for quantiles, weighted means and correlations."""

from typing import Any

import numpy as np

from mpcnet.online.dispatch import gradient
from mpcnet.online.gradients.tools import Recorded, Run
from mpcnet.online.ops import statistics, summaries
from mpcnet.online.ops.operands import as_array
from mpcnet.online.tensor import Tensor


@gradient(summaries.interpolate)
def _interpolate(run: Run, low: Tensor, high: Tensor, part: np.ndarray) -> Recorded:
    return run(low, high, part), [(low, lambda g: g * (1 - part)), (high, lambda g: g * part)]


@gradient(summaries.weighted_mean)
def _weighted_mean(run: Run, a: Any, weights: Any, axes: tuple[int, ...]) -> Recorded:
    mean, w = run(a, weights, axes), as_array(weights)
    total = w.sum(axes, keepdims=True)
    return mean, [
        (a, lambda g: np.broadcast_to(g * (w / total), np.shape(a))),
        (weights, lambda g: g * ((a - mean) / total)),
    ]


@gradient(np.corrcoef)
def _corrcoef(run: Run, x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    def parts(x: Any, y: Any = None, *args: Any, **options: Any) -> Any:
        rows = summaries.variables(x, y, rowvar)
        unit = statistics.normalize(rows - rows.mean(1, keepdims=True), 2, 1, 0)
        return (unit @ unit.T).squeeze()

    return parts if dtype is None else NotImplemented
