"""Rules for sorting. A gradient runs back through the network, by the forward pass's swaps.

Equal values keep their order, which decides whose gradient is whose.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mpcnet.online.dispatch import gradient
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import order
from mpcnet.online.gradients.tools import Recorded, Run
from mpcnet.online.ops.order import Ranked, check_kind, with_axis_first
from mpcnet.online.tensor import INT, Tensor


def _least(x: Fixed, keep: int) -> tuple[Fixed, Fixed, Callable[[Fixed], Fixed]]:
    """`order.least`, and a function that moves a gradient back to the original positions."""
    shape, swaps = x.shape, order.Swaps()
    values, positions, places = order.least(x, keep, swaps)

    def place(part: Any) -> Any:
        whole = np.zeros((1, *shape), np.uint64)
        whole[0, places] = part
        return whole

    def back(g: Fixed) -> Fixed:
        g, decisions = g.rearrange(place), (wrong for _, wrong in reversed(swaps))
        for layer, _ in reversed(swaps):
            g = order.swapped(g, layer, lambda _: next(decisions))
        return g[0]

    return values, positions, back


@gradient(np.sort)
def _sort(
    run: Run, a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None
) -> Recorded:
    check_kind(kind, stable)
    (line, turn), shape = with_axis_first(a, axis), a.shape
    values, _, back = _least(line, line.shape[0])
    return Tensor(turn(values)), [(a, lambda g: Tensor(turn(back(turn(g.fixed))).reshape(shape)))]


@gradient("topk")
def _topk(
    run: Run, a: Tensor, k: int, axis: int = -1, largest: bool = True, sorted: bool = True
) -> Recorded:
    line, turn = with_axis_first(a, operator.index(axis))
    if not 0 <= (k := operator.index(k)) <= line.shape[0]:
        return NotImplemented
    values, positions, back = _least(-line if largest else line, k)
    result = Ranked(Tensor(turn(-values if largest else values)), Tensor(turn(positions), INT))
    return result, [(a, lambda g: Tensor(turn(back(turn(g.fixed)))))]
