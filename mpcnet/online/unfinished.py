"""Products that are left unfinished, so that a sum of them is shared and truncated only once.

Invariants:
- A begun product is this party's local summand, and is not masked. It reaches a peer only through
  `finish`.
- The parts' bounds show that their sum cannot overflow, or else the sum is claimed as one product.
"""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mpcnet.kernels.bilinear import Bilinear, Shape
from mpcnet.kernels.jit import Words
from mpcnet.online import products
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.protocols.base import PRODUCT, Share, zeros
from mpcnet.online.size_limits import room_for_product
from mpcnet.online.tensor import Tensor

# Unless it is 0, a matrix product or a convolution is left as one of so many parts of a sum.
parts: ContextVar[int] = ContextVar("parts", default=0)


@dataclass(frozen=True, repr=False, eq=False)
class Unfinished:
    """A product before resharing and truncation. Calling it finishes it and applies its `moves`.

    Its integers at `scale` are within ±`bound`. With no `bound`, it is claimed by its `operands`.
    """

    engine: Engine
    begun: Share
    scale: int
    bound: int | None
    operands: Any
    shape: Shape
    moves: tuple[Callable[[Words], Words], ...] = ()

    @property
    def key(self) -> Hashable:
        """Terms of one sum can be added if their keys are equal."""
        claim = None if self.operands is None else self.operands.key
        return self.scale, self.bound is None, claim, self.begun.shape, len(self.moves)

    def __add__(self, other: "Unfinished") -> "Unfinished":
        bound = None if self.bound is None or other.bound is None else self.bound + other.bound
        if other.key != self.key or (bound or 0) > PRODUCT:
            raise AssertionError("these products are not parts of one sum")
        begun = self.engine.protocol.linear(np.add, self.begun, other.begun)
        operands = None if self.operands is None else self.operands.plus(other.operands)
        return replace(self, begun=begun, bound=bound, operands=operands)

    def __call__(self) -> Fixed:
        engine, shift = self.engine, _shift(self.engine, self.scale)
        share = engine.protocol.finish(self.begun, shift)
        z = Fixed(engine, share, self.scale - shift, -(-(self.bound or 0) >> shift))
        if self.bound is None:
            outcome = products.truncated(engine, self.scale - engine.precision)
            z = products.finished(z, self.scale, outcome, self.operands)
        z = z.rescale(engine.precision)
        for move in self.moves:
            z = z.rearrange(move)
        return z

    def tensor(self) -> Tensor:
        return Tensor.deferred(self.engine, self.shape, self)


def wanted(x: Fixed, y: Fixed) -> bool:
    """Whether a matrix product or a convolution of these is to be left unfinished.

    A sum's claim needs the same coins for every part, and each input gets new ones where it is
    checked.
    """
    engine = x.engine
    usual = x.scale == y.scale == engine.precision and not engine.wide
    return bool(parts.get()) and usual and not engine.monitor.distrusts


def product(x: Fixed, y: Fixed, operation: Bilinear) -> Tensor:
    """operation(x, y) as a tensor that is finished only when it is read."""
    engine, scale = x.engine, x.scale + y.scale
    room_for_product(engine, operation, x.shape, y.shape)
    bound: int | None = products.bound_of(operation, x, y)
    operands = None
    if (bound or 0) > PRODUCT // parts.get():
        outcome = products.truncated(engine, engine.precision)
        bound, operands = None, engine.monitor.operands(operation, x, y, outcome)
    begun = engine.protocol.begin(operation, x.share, y.share, _shift(engine, scale))
    return Unfinished(engine, begun, scale, bound, operands, begun.shape).tensor()


def _shift(engine: Engine, scale: int) -> int:
    """The bits that the protocol drops. Rounding to the nearest needs the exact product."""
    return 0 if engine.nearest else scale - engine.precision


def permuted(x: Tensor, function: Callable[[Words], Words]) -> Tensor:
    """Reorder or reshape the elements. An unfinished product stays unfinished."""
    if not isinstance(whole := x.pending, Unfinished):
        return Tensor(x.fixed.rearrange(function))
    shape = function(zeros(whole.shape)).shape
    return replace(whole, shape=shape, moves=(*whole.moves, function)).tensor()


def as_part(count: int, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The function, with its product left as one of `count` parts."""
    return partial(_as_part, count, function)


def _as_part(count: int, function: Callable[[Any], Any], argument: Any) -> Any:
    token = parts.set(count)
    try:
        return function(argument)
    finally:
        parts.reset(token)
