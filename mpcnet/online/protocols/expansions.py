"""Functions that a protocol with a dealer evaluates on a masked value in one step.

For x = m + r, such a function is an inner product of coefficients, which follow from m, and of
features of r, which the dealer shares. `kernels.series` computes both. The result is a word within
±2⁶², which the protocol then truncates.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from mpcnet.kernels import series
from mpcnet.kernels.jit import Words
from mpcnet.preproc.kinds import Harmonics, Kind, Powers


@dataclass(frozen=True, eq=False)
class Expansion(ABC):
    """The function constant + slope·x + f(rate·x + phase) of a word x, modulo 2⁶⁴.

    The period of f is 2⁶⁴. Its features have `scale` fractional bits.
    """

    rate: np.uint64
    phase: np.uint64
    slope: np.uint64
    constant: np.uint64
    scale: int

    @abstractmethod
    def kind(self, size: int) -> Kind:
        """The kind of item that has the features."""

    @abstractmethod
    def add(self, phases: Words, features: Words, out: Words) -> None:
        """Add a share of f, from the masked phases and a share of their masks' features."""


@dataclass(frozen=True, eq=False)
class Fourier(Expansion):
    """A sum of cosines and sines, `step` harmonics apart, which fits in `width` bits."""

    width: int
    step: int
    weights: npt.NDArray[np.float64]  # of each harmonic's cosine and sine

    def kind(self, size: int) -> Kind:
        return Harmonics(size, self.scale, self.width, self.step, len(self.weights))

    def add(self, phases: Words, features: Words, out: Words) -> None:
        factor = np.uint64(1 << 64 - self.width)
        series.add_harmonics(phases, features, self.step, self.weights, factor, out)


@dataclass(frozen=True, eq=False)
class Exponential(Expansion):
    """A power of two whose exponent starts at `least`, and grows by `growth` in each quarter.

    It is right in the first three quarters of the period, and is never negative there.
    """

    least: int
    growth: int

    def kind(self, size: int) -> Kind:
        return Powers(size, self.scale, self.growth)

    def add(self, phases: Words, features: Words, out: Words) -> None:
        series.add_powers(phases, features, self.growth, self.least - self.scale, out)
