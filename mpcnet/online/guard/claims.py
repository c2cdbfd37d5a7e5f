"""Claims that wait to be checked. Each has a public description and the shares that it concerns."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple
from typing import Protocol as Interface

from mpcnet.kernels.bilinear import Shape
from mpcnet.kernels.jit import Words
from mpcnet.online.guard.intervals import Interval, Test, joined
from mpcnet.online.protocols.base import CAPACITY, Bits, Protocol, Share

OVERHEAD = 256  # words that a claim counts for, besides its shares


def elements(shares: Sequence[Share]) -> int:
    return sum(map(math.prod, map(attrgetter("shape"), shares)))


class Check(Interface):
    """How claims of one kind, with equal sizes and bounds, are tested together."""

    def tests(self, protocol: Protocol, claims: Sequence["Claim"]) -> list[Test]: ...


class Claim(NamedTuple):
    """One claim. Without a `check` it has been tested, and holds a verdict or `failed` bits."""

    check: Check | None
    shares: tuple[Share, ...] = ()
    weights: tuple[Words, ...] = ()  # of a product's projections
    function: Callable[..., Words] | None = None  # of a sum
    failed: Bits | None = None

    @property
    def key(self) -> Any:
        """All that the cost of checking it depends on."""
        bits = None if self.failed is None else self.failed.parts[0].shape
        return type(self.check), self.check, *(x.shape for x in self.shares), bits

    @property
    def words(self) -> int:
        """The claim's size, counted against the batch. A verdict needs no work, and counts as 0."""
        if self.check is None and self.failed is None:
            return 0
        bits = 0 if self.failed is None else self.failed.parts[0].size
        return OVERHEAD + bits + elements(self.shares)


class Bound(NamedTuple):
    """Checks that one flat share lies in an interval."""

    interval: Interval

    def tests(self, protocol: Protocol, claims: Sequence[Claim]) -> list[Test]:
        return [(self.interval, claim.shares[0]) for claim in claims]


class Sum(NamedTuple):
    """Checks that a linear function of values within ±bound does not wrap.

    The function enlarges values up to `growth` times. The check applies it to the values' leading
    bits, on which it cannot wrap.
    """

    bound: int
    growth: int
    shape: Shape  # of the result

    def tests(self, protocol: Protocol, claims: Sequence[Claim]) -> list[Test]:
        cut = (self.bound * self.growth).bit_length() - 61
        most = (CAPACITY >> cut) + 1 + self.growth
        interval = Interval(-most, most, 1 << 61 - cut, 1 << 62)
        linear, tests, start = protocol.linear, [], 0
        flat = [linear(_flat, x) for claim in claims for x in claim.shares]
        leading = protocol.truncate(joined(protocol, flat), cut)
        for claim in claims:
            assert claim.function is not None
            values = []
            for x in claim.shares:
                values.append(linear(partial(_piece, start, x.shape), leading))
                start += math.prod(x.shape)
            tests.append((interval, linear(_flat, linear(claim.function, *values))))
        return tests


def _flat(part: Words) -> Words:
    return part.reshape(-1)


def _piece(start: int, shape: Shape, part: Words) -> Words:
    return part[start : start + math.prod(shape)].reshape(shape)
