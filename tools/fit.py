"""Fit the polynomials and the series of the fixed-point functions, and write their table.

The table is stored, not fitted at start-up, because all parties need the very same numbers.
Run `python tools/fit.py` from the repository's root.
"""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
from fit_series import series
from numpy.polynomial import Polynomial
from numpy.polynomial.polynomial import polyval

TABLE = Path("mpcnet/online/functions/coefficients.json")
GRID = 1 / 8  # of the knots
SLACK = 1 / 32  # by which a value may lie above its segment

erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def slope(function):
    return lambda x: (function(x + 1e-5) - function(x - 1e-5)) / 2e-5


def silu(x):
    return x * sigmoid(x)


def arctan_ratio(square):
    """arctan(r) / r, as a function of r²."""
    r = np.sqrt(np.maximum(square, 1e-30))
    return np.arctan(r) / r


def mish(x):
    return x * np.tanh(np.logaddexp(0, x))


# name: function, centre, half-width
SMOOTH = {
    "reciprocal": (lambda m: 1 / m, 1.5, 0.5),
    "sqrt": (np.sqrt, 1.5, 0.5),
    "rsqrt": (lambda m: m**-0.5, 1.5, 0.5),
    "log": (np.log, 1.5, 0.5),
    "sine": (lambda t: np.sin(np.pi / 2 * t), 0.0, 1.0),
    "arctan_ratio": (arctan_ratio, 0.5, 0.5),
}

# name: base. The fit is of base^(2t) for |t| ≤ 1, by relative error.
EXPONENTIAL = {"exp": math.e, "exp2": 2.0}

# name: function. The fit is of function(-a) for a = 2t + 2 in [0, 4].
DIPS = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "gelu_slope": lambda x: slope(gelu)(x) - 0.5,
    "gelu_tanh_slope": lambda x: slope(gelu_tanh)(x) - 0.5,
}

# name: function, largest error, degree, value far to the left, and to the right (None: x itself);
# and perhaps the largest error relative to the distance from those values, and the last distance
PIECEWISE = {
    "sigmoid": (sigmoid, 3e-6, 4, 0, 1),
    "tanh": (np.tanh, 6e-6, 4, -1, 1),
    "erf": (erf, 3e-6, 4, -1, 1),
    "softplus": (lambda x: np.logaddexp(0, x), 4e-6, 4, 0, None),
    "silu": (silu, 2e-5, 4, 0, None),
    "mish": (mish, 2e-5, 4, 0, None),
    # Newton's method needs the slope of the tails too, so these are within 1% down to 3e-7.
    "sigmoid_with_tails": (sigmoid, 3e-6, 4, 0, 1, 0.01, 3e-7),
    # Halved, since a piecewise function stays within ±1.
    "erf_half_slope": (lambda x: slope(erf)(x) / 2, 2e-5, 4, 0, 0),
    "silu_half_slope": (lambda x: slope(silu)(x) / 2, 2e-5, 4, 0, 0.5),
    "mish_half_slope": (lambda x: slope(mish)(x) / 2, 2e-5, 4, 0, 0.5),
}


# name: function, largest error, parity about its value at 0, and the values of its two tails
SATURATING = {
    "sigmoid": (sigmoid, 2e-6, "odd", 0, 1),
    "tanh": (np.tanh, 4e-6, "odd", -1, 1),
    "erf": (erf, 2e-6, "odd", -1, 1),
    "softplus": (lambda x: np.logaddexp(0, x), 3e-6, "even", 0, None),
    "silu": (silu, 1.6e-5, "even", 0, None),
    "sigmoid_with_tails": (sigmoid, 2e-6, "odd", 0, 1, 0.004, 3e-7),
    "erf_half_slope": (lambda x: slope(erf)(x) / 2, 1.6e-5, "even", 0, 0),
    "silu_half_slope": (lambda x: slope(silu)(x) / 2, 1.6e-5, "odd", 0, 0.5),
    "gelu": (gelu, 1e-4, "even", 0, None, None, 1.3e-4),
    "gelu_tanh": (gelu_tanh, 1e-4, "even", 0, None, None, 1e-4),
    "gelu_slope": (slope(gelu), 1e-4, "odd", 0, 1, None, 1e-4),
    "gelu_tanh_slope": (slope(gelu_tanh), 1e-4, "odd", 0, 1, None, 1e-4),
}
NOISE = 2.0**-22  # the most that rounding moves such a series by


def minimax(function, low, high, origin, degree, relative=False):
    """Coefficients in powers of x - origin, exact at the origin, and the largest error."""
    x = low + (high - low) * (1 - np.cos(np.linspace(0, np.pi, 200))) / 2
    constant = float(function(np.float64(origin)))
    powers = (x - origin)[:, None] ** np.arange(1, degree + 1)
    target = function(x) - constant
    if relative:
        powers, target = powers / function(x)[:, None], target / function(x)
    weights = np.ones_like(x)
    for _ in range(40):  # Lawson's reweighting
        root = np.sqrt(weights)
        fitted = np.linalg.lstsq(powers * root[:, None], target * root)[0]
        errors = np.abs(powers @ fitted - target)
        weights *= errors + 1e-30
        weights /= weights.sum()
    return [round(float(c), 12) for c in (constant, *fitted)], errors.max()


def segment(function, near, far, degree):
    """The fit between two knots.

    It is anchored at 0, or else at its outer end. Where the function is monotone, a fit counts only
    if it stays on the same side of its anchor. Then no rounding can push a tail across its limit.
    """
    low, high = min(near, far), max(near, far) + SLACK
    origin = 0.0 if near == 0 else low if far < 0 else high
    terms, error = minimax(function, low, high, origin, degree)
    x = np.linspace(low, high, 2000)
    if (np.diff(function(x)) > 0).all() and polyval(x - origin, terms[1:]).min() < 2.0**-22:
        error = math.inf
    return origin, terms, error


def side(function, tolerance, degree, tail, step, relative=None, last=None):
    """The longest segments from 0 outwards, until the tail is close enough."""

    def distance(knot):
        x = knot + SLACK * (step < 0) + step * np.arange(64)
        return np.abs(function(x) - (x if tail is None else tail)).max()

    def at_tail(knot):
        return distance(knot) < (last or tolerance / 2)

    def fits(near, far):
        allowed = min(tolerance, relative * distance(far)) if relative else tolerance
        return segment(function, near, far, degree)[2] < allowed

    near, found = 0.0, []
    while not at_tail(near):
        far = near + step
        while not at_tail(far) and fits(near, far + step):
            far += step
        found.append((far, *segment(function, near, far, degree)[:2]))
        near = far
    return found


def piecewise(function, tolerance, degree, left, right, *tails):
    lower = side(function, tolerance, degree, left, -GRID, *tails)[::-1]
    upper = side(function, tolerance, degree, right, GRID, *tails)
    flat = [0.0] * degree
    return {
        "knots": [knot for knot, _, _ in lower] + [0.0] + [knot for knot, _, _ in upper],
        "origins": [0.0, *(origin for _, origin, _ in lower + upper), 0.0],
        "coefficients": [[left, *flat], *(c for _, _, c in lower + upper), [right or 0, *flat]],
        "identity_tail": right is None,
    }


def dip(function):
    """Coefficients on the grid of the evaluation, which add up to exactly 0 at t = -1."""
    terms, error = minimax(lambda a: function(-a), -SLACK, 4 + SLACK, 0.0, 8)
    terms = np.ldexp(np.rint(np.ldexp(Polynomial(terms)(Polynomial([2, 2])).coef, 28)), -28)
    terms[0] -= polyval(-1, terms)
    return terms.tolist(), error


def smooth():
    """Each single polynomial's name, coefficients and error."""
    for name, (function, centre, half) in SMOOTH.items():
        yield name, *minimax(function, centre - half, centre + half, centre, 8)
    for name, base in EXPONENTIAL.items():
        yield name, *minimax(lambda t, base=base: base ** (2 * t), -1, 1 + SLACK / 2, 0.0, 8, True)
    for name, function in DIPS.items():
        yield name, *dip(function)


def saturating(function, tolerance, parity, left, right, relative=0.5, last=None):
    """A series up to where the tails are close enough.

    A monotone function's error is at most a fraction of its distance from the tail, so no rounding
    can push it across its limit.
    """

    def distance(x):
        return np.abs(function(x) - (x if right is None else right))

    ends = GRID * np.arange(1, 200)
    end = next(x for x in ends if distance(x + ends - GRID).max() < (last or tolerance * 0.75))
    monotone = relative and (np.diff(function(np.linspace(-end, end))) > 0).all()

    def allowed(x):
        return np.minimum(tolerance, relative * distance(x) if monotone else np.ones_like(x))

    noise = min(NOISE, relative * distance(end + SLACK)) if last and relative else NOISE
    rates = np.unique(np.rint(np.linspace(0.15, 0.3, 16) / end * 1024)) / 1024
    reach = math.ceil(np.abs(function(np.linspace(-end, end + SLACK, 600))).max())
    trend = 0.5 * (right is None)
    fitted = series(function, -end, end + SLACK, allowed, noise, rates.tolist(), parity, trend)
    return {**fitted, "end": end, "tails": [left, right], "reach": reach}


def mantissa(function, centre, half):
    """A series with half the polynomial's error. Its rate must be whole at a scale of 61 bits."""
    error = minimax(function, centre - half, centre + half, centre, 8)[1]
    allowed, rates = partial(np.full_like, fill_value=error / 2), [0.125, 0.25, 0.375, 0.5]
    return series(lambda t: function(centre + t), -half, half + 2**-10, allowed, 2**-26, rates)


def sine(t):
    """Just below the sine, so that rounding leaves it within ±1."""
    return (1 - 2**-25) * np.sin(np.pi / 2 * t)


def wide_rsqrt(t):
    """Adam's inverse root, for 2.5 + t from 0.96 to 4."""
    return (2.5 + t) ** -0.5


def all_series():
    """Each series' name and table."""
    for name in [name for name in SMOOTH if name != "sine"]:
        yield name, mantissa(*SMOOTH[name])
    yield "sine", series(sine, -1, 1, np.ones_like, 2**-26, [0.25], "odd")
    wide = series(wide_rsqrt, -1.55, 1.51, lambda t: 2e-4 * wide_rsqrt(t), 2**-16, [0.125])
    yield "wide_rsqrt", wide
    for name, settings in SATURATING.items():
        yield name, saturating(*settings)


def main():
    table = {}
    for name, terms, error in smooth():
        table[name] = terms
        print(f"{name}: error {error:.1e}")
    for name, settings in PIECEWISE.items():
        table[name] = piecewise(*settings)
        print(f"{name}: {len(table[name]['knots'])} knots")
    for name, entry in all_series():
        table[f"{name} series"] = entry
        print(f"{name}: {len(entry['weights'])} harmonics of {entry['rate']}, bits {entry['bits']}")
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in table.items()]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
