"""The arithmetic of Adam: moving averages of gradients and of their squares, and their quotient.

Gradients, from 10⁻⁶ to their bound, are kept at a scale of their own, whatever the precision is.
Their squares use all of the ring's capacity. Averages are kept with their bias already corrected,
which spares them tiny values.

A rate that changes from step to step is multiplied in at a scale that only its exponent decides, so
nearly all steps cost the same, and a plan can count them.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mpcnet.ml.schedules import rounded
from mpcnet.online.fixed import CAPACITY, EDGE, Fixed, sum_together
from mpcnet.online.functions import powers, series
from mpcnet.online.functions.exact import combination, units
from mpcnet.online.products import saves_a_round

Pair = tuple[float, float]

_ROOT_BITS = 31  # of a gradient whose square just fits
_FURTHER = 6  # bits of a gradient below those
_RATE_BITS = 14  # of the rate at which an average moves
_FACTOR_BITS = 20  # of a learning rate, so that hosts whose `cos` or `pow` differ still agree on it
_SLACK = 5  # a comparison may be off by 2⁻⁵ of its threshold
_SMALL_EPS = 2e-8
_FEW = 1 << 14  # values, up to which a search in two steps, not three, is worth 500 more bits each

# For z from 0.96 to 4 and t = z - 2.5, 1 / sqrt(z) is within 0.025% of a·q² + r₂·t² + r₁·t + r₀,
# where q = (t² + c)(t + b) + d. That is the minimax polynomial of degree 6, in three products.
_B, _C, _D = -1.15808879, 0.48076015, -2.87838409
_A, _R2, _R1, _R0 = 1.33073928e-3, 2.77748091e-2, -0.122733256, 0.616695216
_T, _Q, _TERM = 14, 16, 24  # the scales of t, of q and the result, and of the coefficients


def scale_for(bound: float) -> int:
    """The scale of gradients that are below a bound, which is raised to a power of two."""
    mantissa, exponent = math.frexp(bound)
    return _ROOT_BITS + _FURTHER - exponent + (mantissa == 0.5)


def steadily(x: Fixed, factor: float, exponent: int, bits: int) -> Fixed:
    """Multiply x by a factor of at most 2^exponent in size, rounded to 2^(exponent - bits).

    The cost and the result's bound do not depend on the factor.
    """
    whole, half = round(math.ldexp(factor, bits - exponent)), -(-bits // 2)
    limbs = [(whole, bits, 0)]
    if x.bits + bits > 62:
        x = x.within(CAPACITY >> half)
        limbs = [(whole >> half, bits - half, half), (whole % (1 << half), half, 0)]
    terms = (
        combination([(x, limb)], x.scale + bits - exponent - place, x.bound << width)
        for limb, width, place in limbs
    )
    return sum_together(x.engine, (partial(term.rescale, x.scale) for term in terms))


def _toward(x: Fixed, target: Fixed, rate: float) -> Fixed:
    """x + rate · (target - x), which lies between the two. Their gap must fit the capacity."""
    if rate == 1:
        return target
    gap, exponent = target.gap(x).assume(CAPACITY), math.frexp(rate)[1]
    if gap.bits + _RATE_BITS < 60:
        return x.toward(target, steadily(gap, rate, exponent, _RATE_BITS))
    if (shift := _RATE_BITS - exponent) > 44:
        return x
    if saves_a_round(gap, gap, shift):
        whole = Fixed.public(x.engine, rate, shift)
        whole = whole.like(whole.share, shift, 1 << _RATE_BITS)  # a bound that no rate changes
        return x.toward(target, gap.wide_product(whole, x.scale, bound=gap.bound))
    # The gap has no room for a factor, so its high part is multiplied without any rounding.
    high, low = gap.split(shift)
    terms = [(high, round(math.ldexp(rate, shift))), (steadily(low, rate, exponent, _RATE_BITS), 1)]
    return x.toward(target, combination(terms, x.scale, gap.bound))


def _square(x: Fixed, scale: int) -> Fixed:
    """x² at twice `scale`, within a unit and never negative."""
    if x.scale <= scale:
        return x.product(x, 2 * scale)
    high, low = x.split(x.scale - scale)
    whole, rest = x.engine.together(
        lambda: high.product(high), lambda: low.product(x + high, 2 * scale)
    )
    return combination([(whole, 1), (rest, 1)], 2 * scale, whole.bound)


def _raised(shift: int, count: int, pair: Any) -> Any:
    """What each of `count` further multiplications by 2^shift and by 4^shift adds to two rows."""
    exponents = np.outer([shift, 2 * shift], range(count + 1)).astype(np.uint64)
    return pair[:, None] * np.diff(np.uint64(1) << exponents)[..., None]


def _filled(both: Fixed, shift: int, count: int) -> Fixed:
    """Raise the rows up to `count` times, as long as the second has room in the ring."""
    skips = [62 - 2 * shift * k - _SLACK for k in range(1, count + 1)]
    small = both[1].below(tuple((1 << _SLACK) - 1 << skip for skip in skips), skips[-1])
    protocol = both.engine.protocol
    steps = both.like(protocol.linear(partial(_raised, shift, count), both.share), 0, 1 << 63)
    return both.toward(both, steps.choose(protocol.stacked(small)))  # no step that wraps is taken


def _search(x: Fixed) -> tuple[tuple[int, int], ...]:
    """The shift and count of each step of the search. With a dealer, a few wide steps pay."""
    if not x.engine.protocol.has_dealer:
        return (16, 1), (8, 1), (4, 1), (2, 1), (1, 1)
    return ((8, 3), (1, 7)) if x.shape[0] <= _FEW else ((16, 1), (4, 3), (1, 3))


def _inverse_root(y: Fixed, factor: float) -> Fixed:
    """factor / sqrt(y) at the scale `_Q`, for y from 0.96 to 4 and a factor within ±1."""
    centred = y.gap(Fixed.public(y.engine, 2.5, y.scale))
    if found := series.smooth(centred, "wide_rsqrt", _Q, factor):
        return found.assume(9 << _Q - 3)
    t = y.rescale(_T).plus(-2.5).assume(13 << _T - 3)
    square = t.product(t)
    q = square.plus(_C).product(t.plus(_B), _Q).plus(_D)
    at = 2 * _Q + _TERM
    terms = ((q.product(q), _A), (square, _R2), (t, _R1))
    total = combination(
        ((z, round(math.ldexp(c * factor, at - z.scale))) for z, c in terms), at, 1 << at - 1
    )
    return Fixed(y.engine, total.plus(_R0 * factor).share, at, 9 << at - 3).rescale(_Q)


def over_root(x: Fixed, y: Fixed, factor: float, scale: int) -> Fixed:
    """factor · x / sqrt(y) within 0.04%, for vectors, and y at an even scale and above 0.

    A search multiplies y by powers of 4, and x by their roots, until y fills the ring. The quotient
    x / sqrt(y) must be below 128.
    """
    found = 1 << 7 + x.scale + _ROOT_BITS - y.scale // 2
    both, numerator = Fixed(x.engine, units(x).stack(units(y)).share, 0, CAPACITY), units(x)
    for shift, count in _search(x):
        if numerator.bound << shift * count > CAPACITY:
            numerator = numerator.within(2 * found, 1)
        both = _filled(both, shift, count)
        numerator = both[0].assume(numerator.bound << shift * count)
    numerator = numerator.within(found + found // 2, 2)
    mantissa, exponent = math.frexp(factor)
    inverse = _inverse_root(both[1].shifted(-60), rounded(mantissa, _FACTOR_BITS))
    shifted = numerator.shifted(exponent - x.scale - 30 + y.scale // 2)
    return shifted.product(inverse, scale)


@dataclass(frozen=True)
class Moments:
    """The two averages, the largest second one so far, and each decay to the power of the steps.

    The powers come from products, which every host rounds alike.
    """

    mean: Fixed
    square: Fixed
    peak: Fixed
    unseen: Pair


def decayed(unseen: Pair, betas: Pair) -> Pair:
    """`Moments.unseen` after one more step."""
    return unseen[0] * betas[0], unseen[1] * betas[1]


def rates(unseen: Pair, betas: Pair, amsgrad: bool) -> tuple[float, float, float]:
    """How far the next step moves the two averages, and how far it lets the peak fade.

    The peak fades because PyTorch keeps the largest average before its correction.
    """
    first, second = decayed(unseen, betas)
    fading = 1 - (1 - unseen[1]) / (1 - second) if amsgrad else 0
    return (1 - betas[0]) / (1 - first), (1 - betas[1]) / (1 - second), fading


def advance(
    old: Moments | None, gradient: Fixed, scale: int, betas: Pair, amsgrad: bool
) -> Moments:
    """The moments after one more gradient, which may come at a scale coarser than `scale`."""
    engine, coarse = gradient.engine, scale - _FURTHER
    gradient = gradient.rescale(min(max(gradient.scale, coarse), scale))
    gradient = gradient.within((1 << _ROOT_BITS) - 1 << gradient.scale - coarse, EDGE)
    if old is None:
        square = _square(gradient, coarse)
        return Moments(gradient.rescale(scale), square, square, betas)
    unseen, (first, second, fading) = decayed(old.unseen, betas), rates(old.unseen, betas, amsgrad)

    def faded() -> Fixed:
        zero = Fixed.public(engine, np.zeros(()), old.peak.scale)
        return _toward(old.peak, zero, fading) if fading else old.peak

    mean, square, peak = engine.together(
        lambda: _toward(old.mean, gradient.rescale(scale), first),
        lambda: _toward(old.square, _square(gradient, coarse), second),
        faded,
    )
    if amsgrad:
        excess = square.gap(peak).assume(CAPACITY).relu()
        return Moments(mean, square, peak.toward(square, excess), unseen)
    return Moments(mean, square, square, unseen)


def update(moments: Moments, rate: float, eps: float) -> Fixed:
    """rate · mean / (sqrt(peak) + eps). One unit under the root stands in for a tiny `eps`."""
    square = moments.peak
    if eps > _SMALL_EPS:
        half = square.scale // 2
        root = powers.sqrt(square, half).assume(1 << _ROOT_BITS)
        square = square + root.times(2 * eps, square.scale).plus(eps * eps)
    square = square.plus(math.ldexp(1, -square.scale))
    return over_root(moments.mean, square, rate, square.engine.precision)
