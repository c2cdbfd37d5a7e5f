"""Comparisons of a chosen depth, and series with known values."""

import numpy as np
from support.ring import RING, unsigned, words

from mpcnet.online.protocols import tradeoffs
from mpcnet.online.protocols.expansions import Exponential, Fourier
from mpcnet.preproc import gates
from mpcnet.preproc.kinds import Comparison


def force_depth(monkeypatch, depth):
    """Give every dealt comparison this many layers of gates, or one if it cannot do with none."""

    def comparison(size, low, high, thresholds):
        return Comparison(size, low, high, thresholds, max(depth, gates.depths(high - low)[0]))

    monkeypatch.setattr(tradeoffs, "comparison", comparison)


WEIGHTS = np.array([[0.5, -0.25], [0, 0.125], [-0.0625, 0.03125]])


def fourier(rate=1, slope=0, step=1, width=58):
    """A series whose values are `fourier_values`, within 2⁻²⁴ of their unit of 2⁶⁰."""
    rate, phase, slope, constant = words([rate, 12345 << 40, slope, -1 << 58])
    return Fourier(rate, phase, slope, constant, 27, width, step, WEIGHTS * 2.0 ** (width - 31))


def turns(expansion, x):
    """The fraction of its period at which an expansion is evaluated."""
    phases = (unsigned(words(x)) * int(expansion.rate) + int(expansion.phase)) % RING
    return np.array(phases, float) / RING


def fourier_values(expansion, x):
    angles = 2 * np.pi * np.multiply.outer(turns(expansion, x), 1 + expansion.step * np.arange(3))
    waves = np.cos(angles) @ WEIGHTS[:, 0] + np.sin(angles) @ WEIGHTS[:, 1]
    return waves - 0.25 + np.array(x, float) * int(expansion.slope) / 2.0**60


def exponential(rate=1):
    """2^(55 + 8t) for t from 0 to ¾ of the period, within a factor of 1 ± 2⁻²⁴."""
    return Exponential(*words([rate, 1 << 50, 0, 0]), scale=27, least=55, growth=2)


def exponential_values(expansion, x):
    return 2 ** (55 + 8 * turns(expansion, x))
