"""Tails of Student's t in the clear. With infinite degrees of freedom it is the normal."""

import math


def two_sided(t: float, freedom: float) -> float:
    """The probability of a value that is further from 0 than t."""
    if math.isinf(freedom) or not t:
        return math.erfc(abs(t) / math.sqrt(2))
    return _beta(freedom / (freedom + t * t), t * t / (freedom + t * t), freedom / 2, 0.5)


def critical_value(chance: float, freedom: float) -> float:
    """The t whose `two_sided` probability is `chance`, which is at least 0.001."""
    low, high = 0.0, 1024.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if two_sided(middle, freedom) > chance else (low, middle)
    return high


def _beta(x: float, rest: float, a: float, b: float) -> float:
    """The regularized incomplete beta function at x = 1 - rest, by DLMF's fraction 8.17.22."""
    if x > (a + 1) / (a + b + 2):
        return 1 - _beta(rest, x, b, a)
    if not x:
        return 0.0
    fraction = 1.0
    for m in range(200, -1, -1):
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        fraction = 1 + odd / (1 + even / fraction)
    front = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)
    return math.exp(front + a * math.log(x) + b * math.log(rest)) / (a * fraction)
