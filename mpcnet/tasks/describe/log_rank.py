"""The log-rank test. Only its statistic and its degrees of freedom are opened."""

import math
from typing import Any

import numpy as np

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exact, powers
from mpcnet.online.tensor import INT
from mpcnet.tasks.describe import results
from mpcnet.tasks.describe.joint import Joint
from mpcnet.tasks.describe.moments import quotient

_SCALE = 30


def columns(
    joint: Joint, key: Fixed, events: Fixed, members: Fixed, at_risk: Fixed
) -> list[list[str]]:
    """From the sorted rows. A time's terms stand in the row of its first event."""
    engine, size = joint.engine, joint.size
    tied, total = _ties(key, events), at_risk.sum((1,)).assume(size)
    ones = Fixed.public(engine, np.ones((2, size)), 56)
    inverses = quotient(ones, total.stack(total.plus(-1).relu())).assume(2 << 56)
    shares = at_risk.product(inverses[0][:, None], _SCALE, bound=2 << _SCALE)
    weights = (total - tied).product(inverses[1], _SCALE, bound=2 << _SCALE)
    most = 2 * size << _SCALE
    weighted = shares.wide_product(weights.product(tied)[:, None], _SCALE, bound=most)
    observed, expected, covariances = engine.together(
        lambda: events[None].product(members, None, MATMUL)[0],
        lambda: tied[None].product(shares, None, MATMUL, bound=most)[0],
        lambda: weighted.rearrange(np.transpose).wide_product(shares, _SCALE, MATMUL, bound=most),
    )
    statistic, freedom = _quadratic_form(observed - expected, covariances)
    shown: Any = (Tensor(events.sum((0,), keepdims=True), INT) >= joint.least) & (freedom > 0)
    (value,) = results.floating(joint, "the log-rank test", shown, statistic, None, 20)
    (count,) = results.fixed(joint, "the log-rank test", shown, freedom.fixed)
    chance = math.nan if math.isnan(count) else p_value(value, round(count))
    names = "statistic", "degrees_of_freedom", "p_value"
    return [
        results.cells(name, [x], 6) for name, x in zip(names, (value, count, chance), strict=True)
    ]


def _ties(key: Fixed, events: Fixed) -> Fixed:
    """The events of all rows with one key, in the first of those rows, and 0 in the others."""
    size = key.shape[0]

    def later(x: Fixed, step: int) -> Fixed:
        return x.rearrange(lambda part: np.pad(part[step:], (0, step)))

    same = exact.count_below(key[1:].gap(key[:-1]), [1])  # as the next row's
    repeats = same.rearrange(lambda part: np.pad(part, (1, 0)))
    joins, sums = later(repeats, 1), events
    for step in (1 << bit for bit in range((size - 1).bit_length())):
        both = later(sums, step).stack(later(joins, step)).product(joins)
        sums, joins = (sums + both[0]).assume(size), both[1].assume(1)
    return sums.product((-repeats).plus(1).assume(1))


def _quadratic_form(excess: Fixed, links: Fixed) -> tuple[Fixed, Tensor]:
    """excess' V⁺ excess and the rank of V, by Gaussian elimination.

    V has minus `links` off its diagonal, and each of its rows adds up to 0. So a pivot is a sum of
    positive terms, and is exactly 0 for a group that is never at risk with one of the rest.
    """
    engine, bound = excess.engine, links.bound
    total, rank = Fixed.public(engine, [0], 24), Fixed.public(engine, [0], 0)
    for _ in range(excess.shape[0] - 1):
        row = links[0, 1:]
        pivot = row.sum((0,), keepdims=True).assume(bound)
        root = powers.rsqrt(pivot, 36)
        both = row.linear(lambda *parts: np.concatenate(parts), excess[:1]).wide_product(
            root, _SCALE
        )
        scaled, score = both[:-1], both[-1:]
        total = total + score.wide_product(score, 24)
        rank = rank + exact.count_below(-pivot, [0])
        excess = (excess[1:] + scaled.wide_product(score, _SCALE)).assume(bound)
        links = (links[1:, 1:] + scaled[:, None].wide_product(scaled, _SCALE)).assume(bound)
    return total, Tensor(rank, INT)


def p_value(statistic: float, freedom: int) -> float:
    """The chance that a chi-squared variable with so many degrees of freedom is above this."""
    if (half := statistic / 2) <= 0:
        return 1.0
    steps = np.arange(freedom % 2 / 2, freedom / 2).tolist()
    terms = (math.exp(x * math.log(half) - half - math.lgamma(x + 1)) for x in steps)
    return min(math.fsum(terms) + freedom % 2 * math.erfc(math.sqrt(half)), 1.0)
