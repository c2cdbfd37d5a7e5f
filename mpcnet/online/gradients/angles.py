"""Rules for trigonometric functions."""

from functools import partial

import numpy as np

from mpcnet.online.dispatch import gradient
from mpcnet.online.functions.angles import Point, sine
from mpcnet.online.gradients.tools import Recorded, Run, beside, scaled
from mpcnet.online.ops.angles import point_of
from mpcnet.online.ops.operands import Operand, engine_of, real
from mpcnet.online.tensor import Tensor


@gradient(np.sin)
def _sin(run: Run, x: Tensor) -> Recorded:
    return beside(run, x, partial(sine, x.precise, x.engine.precision, 1))


@gradient(np.cos)
def _cos(run: Run, x: Tensor) -> Recorded:
    return beside(run, x, partial(sine, x.precise, x.engine.precision, 2))


@gradient(np.arctan)
def _arctan(run: Run, x: Tensor) -> Recorded:
    point, scale = Point.of(real(x)), x.engine.precision
    result, slope = x.engine.together(partial(point.angle, scale), partial(point.slope, scale))
    return Tensor(result), [(x, lambda g: scaled(g, Tensor(slope)))]


@gradient(np.arctan2)
def _arctan2(run: Run, y: Operand, x: Operand) -> Recorded:
    point, engine = point_of(y, x), engine_of(y, x)

    def both(g: Tensor) -> Tensor:
        return Tensor(g.fixed.wide_product(point.slopes(engine.precision), engine.precision))

    pulls = [(y, lambda pair: pair[0]), (x, lambda pair: pair[1])]
    return Tensor(point.angle(engine.precision)), pulls, both
