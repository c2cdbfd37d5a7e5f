"""Rules for sorts and shuffles. A gradient goes back to the position that its value came from.

Equal values keep their order, which decides whose gradient is whose.
"""

import operator
from typing import Any

import numpy as np

from mpcnet.online.dispatch import gradient
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import order
from mpcnet.online.gradients.tools import Recorded, Run
from mpcnet.online.ops import groups
from mpcnet.online.ops.order import Ranked, check_kind, with_axis_first
from mpcnet.online.tensor import INT, Tensor


@gradient(np.sort)
def _sort(
    run: Run, a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None
) -> Recorded:
    check_kind(kind, stable)
    (line, turn), shape = with_axis_first(a, axis), a.shape
    values, _, back = order.reversibly(line, line.shape[0])
    return Tensor(turn(values)), [(a, lambda g: Tensor(turn(back(turn(g.fixed))).reshape(shape)))]


@gradient("topk")
def _topk(
    run: Run, a: Tensor, k: int, axis: int = -1, largest: bool = True, sorted: bool = True
) -> Recorded:
    line, turn = with_axis_first(a, operator.index(axis))
    if not 0 <= (k := operator.index(k)) <= line.shape[0]:
        return NotImplemented
    values, positions, back = order.reversibly(-line if largest else line, k)
    result = Ranked(Tensor(turn(-values if largest else values)), Tensor(turn(positions), INT))
    return result, [(a, lambda g: Tensor(turn(back(turn(g.fixed)))))]


@gradient(groups.shuffle)
def _shuffle(run: Run, *arrays: Any) -> Recorded:
    first = groups.tables(*arrays)[0]
    *results, positions = run(
        *arrays, Tensor(Fixed.public(first.engine, range(len(first)), 0), INT)
    )

    def pull(g: Tensor) -> Tensor:
        return Tensor(order.move_to(positions.precise, g.fixed)[0])

    ways = {at: ([(x, pull)],) for at, x in enumerate(arrays)}
    return tuple(results) if results[1:] else results[0], ways
