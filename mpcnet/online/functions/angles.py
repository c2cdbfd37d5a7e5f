"""The sine, the cosine and the arctangent.

A sine's argument is turned into a word that counts 2⁻⁶⁴ of a full turn. Words wrap as angles do, so
that reduces an argument of any size, and needs no comparison.
"""

import math
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers, series
from mpcnet.online.functions.exact import combination, limbs, units
from mpcnet.online.functions.polynomials import INNER, smooth
from mpcnet.online.protocols.base import WORD

_TURN = 2 * Fraction("3.14159265358979323846264338327950288419716939937510")
_QUARTER = 1 << 62  # of a turn
_LIMB = 41  # bits of a part of an argument, whose angle is then right within 4e-7


def sine(x: Fixed, scale: int, quarters: int = 0) -> Fixed:
    """The sine of x plus `quarters` quarter turns."""
    one = Fixed.public(x.engine, 1, 0)
    parts = [(part, round(Fraction(2) ** (64 - part.scale) / _TURN)) for part in limbs(x, _LIMB)]
    angle = combination([*parts, (one, quarters * _QUARTER)], 0, WORD)
    if found := series.smooth(angle.shifted(-62), "sine", scale):
        return found.assume(1 << scale)
    # From a quarter of a turn to three quarters, the angle is mirrored to half a turn less itself.
    ahead = combination([(angle, 1), (one, _QUARTER)], 0, WORD)
    mirrored = x.engine.protocol.sign(ahead.share, 64)
    step = combination([(angle, -2), (one, 2 * _QUARTER - 1)], 0, WORD).select(mirrored)
    t = combination([(angle, 1), (step, 1)], 62, _QUARTER)
    return smooth(t, "sine", scale).assume(1 << scale)


class Point(NamedTuple):
    """A point (x, y). Its mirror image in the first quadrant has the angle π/4 + arctan(ratio)."""

    size: Fixed  # |x| + |y|
    ratio: Fixed  # (|y| - |x|) / size
    square: Fixed  # the square of the ratio
    sign: Fixed  # of y
    side: Fixed  # -1 where x is negative, and else 1

    @classmethod
    def of(cls, y: Fixed, x: Fixed | None = None) -> "Point":
        """The coordinates have one shape and scale. By default x is 1."""
        engine, protocol = y.engine, y.engine.protocol

        def vertical() -> tuple[Fixed, Fixed]:
            below = units(y).below([0, 1])
            rows = below[:1].above(protocol.invert(below[1:]))
            size, (sign,) = engine.together(
                partial(y.negate_where, below[:1]),
                lambda: Fixed.look_up(engine, rows, ([-1, 1], 0)),
            )
            return size, sign

        def horizontal() -> tuple[Fixed, Fixed]:
            if x is None:
                return Fixed.public(engine, 1, y.scale), Fixed.public(engine, 1, 0)
            left = x.negative()
            size, (step,) = engine.together(
                partial(x.negate_where, left), lambda: Fixed.look_up(engine, left, ([-2], 0))
            )
            return size, step.plus(1).assume(1)

        (height, sign), (width, side) = engine.together(vertical, horizontal)
        size = height + width
        ratio = powers.divide(height.gap(width).assume(size.bound), size, INNER, 2)
        ratio = ratio.assume((1 << INNER) + (1 << INNER - 10))
        return cls(size, ratio, ratio.product(ratio, INNER), sign, side)

    def angle(self, scale: int) -> Fixed:
        """arctan2(y, x)."""
        sign, side, engine = self.sign, self.side, self.size.engine

        def mirroring() -> tuple[Fixed, Fixed]:
            """The factor of the mirror image's angle, and the half turns that are added to it."""
            if not side.shape and sign.shape:  # x is the public 1
                return sign, Fixed.public(engine, 0, 0)
            factor, present = engine.together(
                lambda: sign.product(side), lambda: sign.product(sign)
            )
            # Twice the half turns are 0 on the right, and on the left -2 below the axis, or else 2.
            doubled = (sign - present).plus(1).product((-side).plus(1))
            return factor, doubled.assume(2)

        series, (factor, doubled) = engine.together(
            partial(smooth, self.square.plus(-0.5), "arctan_ratio", INNER),
            mirroring,
        )
        first = self.ratio.product(series, scale, bound=1 << scale).plus(math.pi / 4)
        half_turns = combination(
            [(doubled, round(math.ldexp(math.pi / 2, scale)))], scale, 4 << scale
        )
        return (first.product(factor) + half_turns).assume(4 << scale)

    def _inverse(self) -> Fixed:
        """1 / (1 + ratio²)."""
        values = smooth(self.square.plus(-0.5), "reciprocal", INNER)
        return values.assume(2 << INNER)

    def slope(self, scale: int) -> Fixed:
        """1 / (1 + y²), where x is 1."""
        return (-self.ratio.product(self._inverse(), scale, bound=1 << scale)).plus(0.5)

    def slopes(self, scale: int) -> Fixed:
        """x / (x² + y²) and -y / (x² + y²), along a new first axis. They are 0 at the origin."""
        both = (-self.ratio).stack(self.ratio).plus(1)
        inverse, signed = self.size.engine.together(
            self._inverse, lambda: both.product(self.side.stack(-self.sign))
        )
        return powers.divide(signed.product(inverse, INNER), self.size, scale)
