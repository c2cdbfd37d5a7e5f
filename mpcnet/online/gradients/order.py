"""Rules for sorting. A gradient runs back through the network, by the forward pass's swaps.

Equal values keep their order, which decides whose gradient is whose.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpcnet.online.dispatch import gradient
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import order
from mpcnet.online.gradients.tools import Recorded, Run
from mpcnet.online.ops.order import Ranked, check_kind, with_axis_first
from mpcnet.online.protocols.base import Bits
from mpcnet.online.tensor import INT, Tensor


def _swapped(rows: Fixed, layer: order.Layer, choose: Callable[[Fixed], Bits]) -> Fixed:
    gap = rows[:, layer[1]].gap(rows[:, layer[0]])
    step = gap.select(choose(gap))
    share = rows.engine.protocol.linear(partial(order.moved, layer), rows.share, step.share)
    return Fixed(rows.engine, share, rows.scale, rows.bound)


def _least(x: Fixed, keep: int) -> tuple[Fixed, Fixed, Callable[[Fixed], Fixed]]:
    """`order.least`, and what takes values like its result back to where those came from."""
    shape, bound, rows = x.shape, x.bound, order.with_positions(x)
    count, places = shape[0], np.arange(keep)
    layers = list(order.batcher(count)) if 2 * keep > count else []
    if 0 < 2 * keep <= count:
        layers, places = order.selection(count, keep)
    layers = [layer for layer in layers if layer[0].size]
    swaps: list[Bits] = []

    def compare(gap: Fixed) -> Bits:
        swaps.append(order.out_of_order(gap, bound, count))
        return swaps[-1]

    for layer in layers:
        rows = _swapped(rows, layer, compare)

    def place(part: Any) -> Any:
        whole = np.zeros((1, *shape), np.uint64)
        whole[0, places] = part
        return whole

    def back(g: Fixed) -> Fixed:
        g, earlier = g.rearrange(place), reversed(swaps)
        for layer in reversed(layers):
            g = _swapped(g, layer, lambda _: next(earlier))
        return g[0]

    values = rows[0, places].assume(bound).shifted(-x.scale)
    return values, rows[1, places].assume(max(count - 1, 0)), back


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
