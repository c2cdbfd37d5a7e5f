"""Fit Fourier series to functions on an interval, for `fit.py`.

The period is longer than the interval, and the function is free outside it, so few harmonics do.
"""

import math

import numpy as np

LARGEST_WEIGHTS = 8  # in all, since the weights magnify the features' rounding


def _minimax(basis, target, allowed):
    """The weights with the least largest error, in units of what is allowed, and that error."""
    basis, target = basis / allowed[:, None], target / allowed
    emphasis = np.full(len(target), 1 / len(target))
    for _ in range(25):  # Lawson's reweighting
        root = np.sqrt(emphasis)
        weights = np.linalg.lstsq(basis * root[:, None], target * root)[0]
        errors = np.abs(basis @ weights - target)
        if emphasis @ errors**2 > 1:  # a lower bound on the least largest error
            break
        emphasis *= errors + 1e-30
        emphasis /= emphasis.sum()
    return weights, errors.max()


def _attempt(x, target, allowed, rate, count, parity):
    """A fit with so many harmonics. An odd or an even function has only the odd ones."""
    step = 2 if parity else 1
    angles = 2 * np.pi * rate * np.outer(x, 1 + step * np.arange(count))
    # Both kinds of column are 0 at 0, so the fit is exact there.
    sides = {"even": [0], "odd": [1], None: [0, 1]}[parity]
    columns = np.cos(angles) - 1, np.sin(angles)
    found, error = _minimax(np.hstack([columns[side] for side in sides]), target, allowed)
    weights = np.zeros((count, 2))
    weights[:, sides] = found.reshape(-1, count).T
    return error if np.abs(weights).sum() <= LARGEST_WEIGHTS else math.inf, rate, step, weights


def _bits(weights, noise, most):
    """Fractional bits of features and of coefficients: few, and at `most` so many in all."""
    size, count = np.hypot(*weights.T).sum(), len(weights)

    def rank(pair):
        return max((size / 2 ** pair[0] + count / 2 ** pair[1]) / math.sqrt(2), noise), sum(pair)

    return min(((one, other) for one in range(most) for other in range(most + 1 - one)), key=rank)


def series(function, low, high, allowed, noise, rates, parity=None, slope=0.0):
    """The shortest series of function(x) - slope · x whose error is within `allowed(x)`.

    `rates` are the frequencies to try for its first harmonic, in turns for each unit of x. `noise`
    bounds the error of rounding the features and the coefficients, as far as a word has room.
    """
    x = np.linspace(0 if parity else low, high, 600)
    origin = float(function(np.float64(0)))
    target = function(x) - origin - slope * x
    for count in range(1, 65):
        attempts = (_attempt(x, target, allowed(x), rate, count, parity) for rate in rates)
        error, rate, step, weights = min(attempts, key=lambda attempt: attempt[0])
        if error < 1:
            break
    weights = weights.round(13)
    whole = max(math.frexp(np.abs(function(x)).max() * 1.01)[1], 1)
    return {
        "rate": rate,
        "step": step,
        "weights": weights.tolist(),
        "constant": round(origin - weights[:, 0].sum(), 13),
        "slope": slope,
        "bits": [whole, *_bits(weights, noise, 62 - whole)],
    }
