"""Opens the cells that may be shown, and writes them as tables. Any other cell is 0 on shares.

All parties get arrays of the same shapes. A cell is NaN if it is suppressed or for another party.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mpcnet.data.columns import text
from mpcnet.ml.scaling import Floats, blurred_product
from mpcnet.models import predictions_file
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exact, powers
from mpcnet.tasks.describe.joint import Joint


class Table(NamedTuple):
    """A file of results. `stem` may hold any text, and `columns` start with their names."""

    stem: str
    kind: str
    title: str
    columns: list[list[str]]


def _opened(joint: Joint, what: str, shown: Tensor, *values: Fixed) -> list[Floats]:
    integers = exact.units(values[0]).stack(*map(exact.units, values[1:]))
    flags = shown.fixed.rearrange(lambda part: np.broadcast_to(part, (1, *values[0].shape)))
    masked = integers.product(flags).linear(lambda *parts: np.concatenate(parts), flags)
    opened = masked.reveal(joint.recipients, what)
    *rows, kept = np.zeros(masked.shape) if opened is None else opened
    pairs = zip(rows, values, strict=True)
    return [np.where(kept == 1, np.ldexp(row, -x.scale), np.nan) for row, x in pairs]


def fixed(joint: Joint, what: str, shown: Tensor, values: Fixed) -> Floats:
    """The values where they are `shown`."""
    return _opened(joint, what, shown, values)[0]


def flags(joint: Joint, what: str, bits: Tensor) -> np.ndarray:
    """The bits themselves, which are all false at another party."""
    opened = bits.fixed.reveal(joint.recipients, what)
    return np.zeros(bits.shape, bool) if opened is None else opened.astype(bool)


def floating(
    joint: Joint, what: str, shown: Tensor, values: Fixed, exponent: Fixed | None, bits: int
) -> Floats:
    """values · 2^exponent where they are `shown`, to so many bits. The exponent stays secret."""
    lifts = (lambda e: math.ldexp(1, -e)), powers.exponents(values)[-1]
    _, (lift, place, present), _ = powers.normalize(
        values, lifts, (lambda e: e, 0), (lambda e: 1, 0), signed=True
    )
    digits = blurred_product(values, lift, 56).assume(4 << 56)
    place = place if exponent is None else place + exponent.product(present)
    mantissas, places = _opened(joint, what, shown, digits.rescale(bits), place)
    return mantissas * np.exp2(places)


def cells(name: str, values: Iterable[float], digits: int = 12) -> list[str]:
    """A column of numbers, with its name first."""
    rounded = (float(f"{x:.{digits}g}") for x in values)
    return [*predictions_file.texts(name, ()), *("" if math.isnan(x) else text(x) for x in rounded)]
