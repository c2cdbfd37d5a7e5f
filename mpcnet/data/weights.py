"""Row weights of any magnitude, divided in secret by their mean over all training rows.

No owner's sum is opened. All parties learn one bit: whether every training row has the weight 0.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mpcnet.data.batches import joined
from mpcnet.data.own_data import Rows
from mpcnet.ml import estimating, scaling
from mpcnet.ml.scaling import Floats, Unit
from mpcnet.online import Tensor
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import maxima, powers, squares, wide
from mpcnet.online.functions.polynomials import scaled_smooth

ALL_ZERO = "whether the weights of all training rows are 0"

_SCALE, _INVERSE = 48, 24  # of a weight within 0..1, and of the mean's inverse mantissa
_PART = 30  # the scale of the fraction of the rows that are no padding
_LEAST_EXPONENT = -300


class OwnerWeights(NamedTuple):
    """An owner's training rows have the weights `values` · 2^`exponent`."""

    values: Fixed  # within 0..1
    exponent: Fixed  # of shape (1,)


def share(engine: Engine, owner: int, count: int, own: Floats | None) -> OwnerWeights:
    """Share so many weights, which the owner gives as `own`."""
    values = exponent = None
    if own is not None:
        exponent = np.frexp([max(own.max(), math.ldexp(0.5, _LEAST_EXPONENT))])[1]
        values = np.ldexp(own, -exponent)
    return OwnerWeights(
        *engine.together(
            partial(Fixed.input, engine, owner, (count,), values, _SCALE, 1 << _SCALE),
            partial(Fixed.input, engine, owner, (1,), exponent, 0, -_LEAST_EXPONENT),
        )
    )


def normalized(parts: Sequence[OwnerWeights], count: int) -> tuple[Fixed, Unit] | None:
    """All weights in one row over their mean, and 1 over that mean. None if it is 0.

    Any after the first `count` are padding, which gives the shapes that a store was filled for.
    """
    engine = parts[0].values.engine
    for part in parts:
        engine.monitor.ordered(Fixed.public(engine, 0, _SCALE), part.values)
    values, unit = parts[0]
    if parts[1:]:
        exponents = joined([part.exponent[None] for part in parts], 0)
        unit = maxima.largest(exponents).reshape((1,))
        halving = partial(math.ldexp, 1), _SCALE
        (down,) = scaling.look_up(exponents - unit, range(-_SCALE, 1), halving)
        tasks = (partial(x.values.wide_product, down[at], _SCALE) for at, x in enumerate(parts))
        values = joined(engine.together(*tasks)).assume((1 << _SCALE) + 8)
    values = values.times(np.arange(size := values.shape[0]) < count)
    # A few units are the rounding of zeros.
    mean = squares.mean(values, (0,), _SCALE).assume(2 << _SCALE)
    zero = Fixed.from_bits(engine, mean.below([math.ldexp(16, -_SCALE)]))[0]
    if np.any(zero.reveal(engine.channel.group, ALL_ZERO)):
        return None
    tables = (lambda e: math.ldexp(1, -e), 2), (lambda e: -e, 0)
    offset, (lift, exponent), _ = powers.normalize(mean, *tables)
    real = Fixed(engine, Fixed.public(engine, [count / size], _PART).share, _PART, 1 << _PART)
    inverse = scaled_smooth(real, offset, "reciprocal", 1, _INVERSE)
    most = size + size // 1024 + 1
    lifted = values.wide_product(lift, _INVERSE).assume(2 * most << _INVERSE)
    weights = lifted.wide_product(inverse, engine.precision).assume(most << engine.precision)
    return weights, Unit(inverse.assume(2 << _INVERSE), exponent - unit)


def spread(weights: Fixed, training: Rows, count: int) -> Fixed:
    """The weights of `count` rows, which are 0 but for the `training` rows."""

    def placed(part: np.ndarray) -> np.ndarray:
        whole = np.zeros(count, part.dtype)
        whole[training] = part
        return whole

    return weights.rearrange(placed)


def require_resolved(labels: Tensor, weights: Tensor) -> None:
    """Refuse standardized labels whose spread is nearly all due to rows that hardly count.

    Such rows, as with a placeholder for a label and the weight 0, leave the others too few digits.
    """
    weights = weights * len(weights) / weights.sum()
    centred = labels - estimating.mean_under(labels, weights)
    weighted, plain = labels.engine.together(
        *(partial(estimating.spread_under, centred, x) for x in (weights, None))
    )
    least = math.ldexp(1, min(10 - labels.engine.precision, -6))
    complaint = (
        "rows of little or no weight have labels that are far from all others, which then keep too "
        "few digits: remove those rows, or correct their labels"
    )
    wide.require((weighted < least * plain).fixed, complaint)
