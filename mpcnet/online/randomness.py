"""Secret random tensors. They come from the protocol's joint randomness, so no party knows them."""

import math
import operator
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from mpcnet.errors import ProgramError, RangeError, ShapeError
from mpcnet.kernels.bilinear import Shape
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers
from mpcnet.online.functions.exact import combination
from mpcnet.online.functions.polynomials import INNER, smooth
from mpcnet.online.ops.operands import public
from mpcnet.online.protocols import circuits
from mpcnet.online.tensor import BOOL, Tensor

Size = int | Sequence[int] | None
Floats = npt.NDArray[np.float64]

_UNIFORM = 32  # bits of a uniform value before it is scaled
_TAIL = 44  # bits of the uniform value that decides how far out a normal one lies
_NORMAL = 26  # the scale of a normal value before it is scaled


class Random:
    """The type of `party.random`. Arguments are public and broadcast. There is no seed."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def uniform(
        self, low: npt.ArrayLike = 0.0, high: npt.ArrayLike = 1.0, size: Size = None
    ) -> Tensor:
        """Values spread evenly from low to high. Rounding may give either end, within two units."""
        shape, (low, high) = self._begin("uniform", size, low, high)
        if (low > high).any():
            raise ProgramError("uniform needs low ≤ high")
        values = symmetric(self._engine, shape, _UNIFORM).times(
            (high - low) / 2, self._engine.precision
        )
        return Tensor(values.plus((low + high) / 2))

    def normal(
        self, loc: npt.ArrayLike = 0.0, scale: npt.ArrayLike = 1.0, size: Size = None
    ) -> Tensor:
        """Normal values, by Box and Muller's method. The tails end at 7.9 deviations."""
        shape, (loc, scale) = self._begin("normal", size, loc, scale)
        if (scale < 0).any():
            raise ProgramError("normal needs scale ≥ 0")

        def radius() -> Fixed:
            odd = symmetric(self._engine, shape, _TAIL - 1).plus(1).shifted(-1).rescale(_TAIL + 1)
            # One unit keeps it from 0, and is too little to show anywhere else.
            logs = powers.log(odd.plus(math.ldexp(1, -_TAIL - 1)), INNER, -2)
            return powers.sqrt(logs, _NORMAL).assume(8 << _NORMAL)

        def sine() -> Fixed:
            return smooth(symmetric(self._engine, shape, INNER), "sine", INNER)

        length, side = self._engine.together(radius, sine)
        values = length.product(side, _NORMAL, bound=8 << _NORMAL)
        return Tensor(values.times(scale, self._engine.precision).plus(loc))

    def bernoulli(self, p: npt.ArrayLike = 0.5, size: Size = None) -> Tensor:
        """Booleans that are true at the rate p, which is kept to 2⁻⁶³."""
        shape, (p,) = self._begin("bernoulli", size, p)
        if ((p < 0) | (p > 1)).any():
            raise ProgramError("bernoulli needs a rate from 0 to 1")
        protocol, common = self._engine.protocol, p > 0.5
        # A word is below a limit of at most 2⁶³ if its top bit is clear, and set after subtracting.
        limit = np.ldexp(np.where(common, 1 - p, p), 64).astype(np.uint64)
        word = self._engine.random(shape)
        lowered = protocol.linear(np.subtract, word, protocol.constant(np.asarray(limit)))
        high, crossed = self._engine.together(
            lambda: protocol.sign(word, 64), lambda: protocol.sign(lowered, 64)
        )
        rare = Fixed.from_bits(
            self._engine, circuits.both(protocol, crossed, protocol.invert(high))
        )
        return Tensor(rare[0].times(np.where(common, -1, 1)).plus(common).assume(1), BOOL)

    def _begin(
        self, name: str, size: Size, *arguments: npt.ArrayLike
    ) -> tuple[Shape, list[Floats]]:
        """Check the arguments, and record them, so that the parties must agree on them."""
        values = [public(argument).astype(np.float64) for argument in arguments]
        if not all(
            (np.abs(value) < math.ldexp(1, 60 - self._engine.precision)).all() for value in values
        ):
            raise RangeError(f"{name} got a parameter that is NaN, infinite or beyond the range")
        try:
            shape = np.broadcast_shapes(*(value.shape for value in values))
            if size is not None:
                wanted = tuple(map(operator.index, np.ravel(size)))
                shape = np.broadcast_to(np.broadcast_to(0, shape), wanted).shape
        except (ValueError, TypeError) as error:
            raise ShapeError(f"{name} cannot have size {size} with these parameters") from error
        self._engine.channel.note(f"{name} {shape}", operands=values)
        return shape, values


def symmetric(engine: Engine, shape: Shape, scale: int) -> Fixed:
    """Values spread evenly over [-1, 1]: a word without its top bit, centred and rounded."""
    word = Fixed(engine, engine.random(shape), 0, 1 << 63)
    high = Fixed.from_bits(engine, engine.protocol.sign(word.share, 64))[0]
    terms = (word, 1), (high, 1 << 63), (Fixed.public(engine, 1, 0), -1 << 62)
    return combination(terms, 62, 1 << 62).rescale(scale)
