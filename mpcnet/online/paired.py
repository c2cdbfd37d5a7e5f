"""Secret values that keep the two parts from which they were put together.

Each is an ordinary `Fixed`, and is right as that. Its parts follow it through views and indexing,
and the few operations that know of them are cheaper or more exact for it.
"""

from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np

from mpcnet.kernels.jit import Words
from mpcnet.online.fixed import EDGE, Fixed

_CLEARANCE = 2  # bits by which a mask's stand-in lies beyond all that is finite


class Paired(Fixed):
    __slots__ = ("parts",)

    def __init__(self, whole: Fixed, parts: tuple[Fixed, Fixed]) -> None:
        super().__init__(whole.engine, whole.share, whole.scale, whole.bound)
        self.parts = parts

    def rearrange(self, function: Callable[[Words], Words]) -> Self:
        first, second = (part.rearrange(function) for part in self.parts)
        return type(self)(super().rearrange(function), (first, second))


class Refined(Paired):
    """A weight with twice the fractional bits: its rounded value, and what rounding left out.

    The further bits count in products and quotients, whose results have the usual precision, and in
    what is computed from such weights alone.
    """

    __slots__ = ()

    @classmethod
    def of(cls, rounded: Fixed, rest: Fixed) -> Self:
        return cls(rounded + rest, (rounded, rest))

    def rescale(self, scale: int) -> Fixed:
        rounded = self.parts[0]
        return rounded.rescale(scale) if scale <= rounded.scale else super().rescale(scale)


def _zeros(like: Fixed) -> Fixed:
    return Fixed.public(like.engine, np.zeros(like.shape, np.int64), 0)


class Masked(Paired):
    """Floats of which some are infinite: the finite part, and integers with each infinity's sign.

    As a whole, an infinity is a stand-in far beyond the finite part's bound.
    """

    __slots__ = ()

    @classmethod
    def joined(cls, function: Callable[..., Words], *values: Fixed) -> Self:
        """`linear` for a map that only picks elements, from values of which some are masked."""
        parts = (x.parts if isinstance(x, Masked) else (x, _zeros(x)) for x in values)
        return cls.of(*(first.linear(function, *rest) for first, *rest in zip(*parts, strict=True)))

    @classmethod
    def of(cls, finite: Fixed, signs: Fixed) -> Self:
        engine = finite.engine
        finite = finite.rescale(engine.precision)
        finite = finite.within((1 << 61 - _CLEARANCE - signs.bits) - 1, EDGE)
        if signs.shape != finite.shape:
            signs = signs.rearrange(partial(np.broadcast_to, shape=finite.shape))
        far = max(finite.bound, engine.bound).bit_length() + _CLEARANCE
        return cls(finite + signs.shifted(far - finite.scale), (finite, signs))
