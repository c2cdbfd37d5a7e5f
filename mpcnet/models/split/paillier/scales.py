"""The interactive layer's integers: their scales, and bounds that follow from public facts alone.

Nobody sees the weights, so nobody can check them. Instead a host checks its activations and the
guest checks its gradients and its step. That bounds how far one update moves a weight, and so
bounds the weights by the number of updates. Slots and masks widen with that bound, by a bit
whenever the number doubles, so no run is too long.
"""

import secrets
from dataclasses import dataclass

import numpy as np

from mpcnet.errors import RangeError
from mpcnet.ml.scaling import Floats
from mpcnet.models.split.paillier.packing import Integers

MASK_BITS = 40  # by which a mask is wider than the bound of what it hides

_VALUE_BITS = 15  # an activation or a row's gradient is below 2 to this
_STEP_BITS = 8  # and so is the sum, over a batch, of a unit's gradients times the rate
_GRAIN = 10  # random bits below the last place of activations and gradients
_STEP_GRAIN = 16  # further fractional bits of a gradient times the rate
_ADVICE = "training may have diverged: lower the learning rates"


def noise(shape: tuple[int, ...], bits: int) -> Integers:
    """Uniform integers of `bits` bits with the sign, from the operating system."""
    drawn = [secrets.randbits(bits) - (1 << bits - 1) for _ in np.ndindex(shape)]
    return np.array(drawn, object).reshape(shape)


def _integers(values: Floats, scale: int) -> Integers:
    return np.rint(np.ldexp(values, scale)).astype(np.int64).astype(object)


@dataclass(frozen=True)
class Scales:
    """Weights have `precision` fractional bits. `updates` is how many they have had."""

    precision: int
    updates: int = 0

    @property
    def weight_bits(self) -> int:
        """The bits that bound every weight's integer, also after the next update."""
        most = (1 << _VALUE_BITS + _STEP_BITS + self.precision) + 1  # 1 for the rounding
        return ((self.updates + 1) * most).bit_length()

    @property
    def shift(self) -> int:
        """The fractional bits that an update has beyond the weights'."""
        return self.precision + _GRAIN + _STEP_GRAIN

    @property
    def share_bits(self) -> int:
        """The bits of the guest's share of a weight, with its sign. A host's may have one more."""
        return self.weight_bits + 1 + MASK_BITS

    @property
    def mask_bits(self) -> int:
        """The bits of the mask on updated weights, whose high bits become the guest's share."""
        return self.share_bits + self.shift

    def product_bits(self, terms: int) -> int:
        """The bits of a sum of values times weights, with its noise and its sign."""
        return _VALUE_BITS + self.precision + _GRAIN + self.weight_bits + terms.bit_length() + 1

    def values(self, values: Floats, what: str) -> Integers:
        """Activations or gradients, each moved by at most half a unit."""
        if not (np.abs(values) < (1 << _VALUE_BITS) - 1).all():
            raise RangeError(f"{what} is beyond ±{(1 << _VALUE_BITS) - 1:,}; {_ADVICE}")
        return _integers(values, self.precision + _GRAIN) + noise(values.shape, _GRAIN)

    def steps(self, values: Floats) -> Integers:
        """What the activations are multiplied by to update the weights."""
        if not (np.abs(values).sum(0) < (1 << _STEP_BITS) - 1).all():
            raise RangeError(f"a step of the interactive layer is too large; {_ADVICE}")
        return _integers(values, self.precision + _STEP_GRAIN)

    def blur(self, shape: tuple[int, ...]) -> Integers:
        """Noise of at most one unit, since exact products could be factored to find the weights."""
        return noise(shape, self.precision + _GRAIN + 1)

    def floats(self, products: Integers) -> Floats:
        return np.ldexp(products.astype(np.float64), -2 * self.precision - _GRAIN)
