"""The claim that a product is right: projected when it is made, and tested later."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import MATMUL, Bilinear, Shape
from mpcnet.kernels.jit import Words
from mpcnet.online.fixed import Fixed
from mpcnet.online.guard.claims import Claim
from mpcnet.online.guard.coins import Coins
from mpcnet.online.guard.digits import digits
from mpcnet.online.guard.intervals import Test, joined
from mpcnet.online.guard.layouts import Form, Layout, layout
from mpcnet.online.guard.projections import Projections, cheapest
from mpcnet.online.monitor import Outcome
from mpcnet.online.protocols.base import Protocol, Share


class Product(NamedTuple):
    """The public part of a product's claim. `bounds` are those of the projected operands."""

    form: Form
    projections: Projections
    bounds: tuple[int, int]
    outcome: Outcome

    def tests(self, protocol: Protocol, claims: Sequence[Claim]) -> list[Test]:
        """Two rounds: one cuts the operands and the result, and one multiplies the digits."""
        x, y, z = (joined(protocol, [claim.shares[at] for claim in claims]) for at in range(3))
        projections, outcome = self.projections, self.outcome
        plan = digits(
            (*self.bounds, outcome.bound * projections.growth(projections.early)),
            self.form.terms(x.shape[2]),
            projections.growth(projections.late),
            outcome.shift,
            outcome.noise * projections.growth(),
            outcome.modulus,
        )
        if not plan.levels:
            return []
        weights = [claim.weights for claim in claims]
        if not projections.late or all(each is weights[0] for each in weights):
            weights = weights[:1]
        left, right, *results = protocol.channel.together(
            partial(_cut, protocol, x, plan.left),
            partial(_cut, protocol, y, plan.right),
            *(partial(self._result, protocol, z, level.cut, weights) for level in plan.levels),
        )
        products = self.form.multiply(protocol, left, right, plan.bound)
        counts, (stack, rows), columns = (len(plan.left), len(plan.right)), x.shape[:2], y.shape[1]

        def levels(part: Words) -> Words:
            pairs = part.reshape(stack, counts[0], rows, counts[1], columns, -1)
            by_pair = pairs.transpose(1, 3, 0, 2, 4, 5).reshape(counts[0] * counts[1], -1)
            return protocol.apply(MATMUL, plan.factors, by_pair)

        def excess(index: int, part: Words, *result: Words) -> Any:
            return part[index] - result[0].reshape(-1) if result else part[index]

        sums = protocol.linear(levels, products)
        return [
            (level.interval, protocol.linear(partial(excess, index), sums, *result))
            for index, (level, result) in enumerate(zip(plan.levels, results, strict=True))
        ]

    def _result(
        self, protocol: Protocol, z: Share, cut: int | None, weights: Sequence[Sequence[Words]]
    ) -> list[Share]:
        """z / 2^cut under all its projections, modulo 2⁶⁴, unless there is no cut.

        Its stack has an equal part for each set of `weights`.
        """
        if cut is None:
            return []

        def late(part: Words) -> Words:
            pieces = zip(part.reshape(len(weights), -1, *part.shape[1:]), weights, strict=True)
            return np.concatenate([self.projections.of_result(False, *pair) for pair in pieces])

        return [protocol.linear(late, _shifted(protocol, z, cut))]


def _shifted(protocol: Protocol, x: Share, cut: int) -> Share:
    if cut > 0:
        return protocol.truncate(x, cut)
    factor = np.uint64((1 << -cut) % (1 << 64))
    return protocol.linear(partial(np.multiply, factor), x) if cut else x


def _cut(protocol: Protocol, x: Share, starts: range) -> Share:
    """The digits of x, lowest first, concatenated along its second axis."""
    heads = protocol.channel.together(*(partial(_shifted, protocol, x, at) for at in starts))
    width = np.uint64(starts.step)

    def separate(*parts: Words) -> Words:
        lower = (low - (high << width) for low, high in pairwise(parts))
        return np.concatenate([*lower, parts[-1]], 1)

    return protocol.linear(separate, *heads)


@lru_cache(4096)
def _describe(
    operation: Bilinear, left: Shape, right: Shape, bounds: tuple[int, int], outcome: Outcome
) -> tuple[Layout, Product]:
    views = layout(operation, left, right)
    most = (1 << outcome.modulus - 4) // max(outcome.noise, 1)
    terms = operation.terms(left, right)
    projections = cheapest(views.shapes, terms, (*bounds, outcome.bound), most)
    first, second = (bound * x.growth for bound, x in zip(bounds, projections.sides, strict=True))
    return views, Product(views.form, projections, (first, second), outcome)


class Operands(NamedTuple):
    """The projected operands of a product. Those with equal keys add up, as their products do."""

    check: Product
    shares: tuple[Share, ...]
    weights: tuple[Words, ...]  # of each side
    layout: tuple[Bilinear, Shape, Shape]  # the arguments that give it
    protocol: Protocol

    @classmethod
    def of(
        cls, operation: Bilinear, x: Fixed, y: Fixed, outcome: Outcome, coins: Coins
    ) -> "Operands":
        protocol, given = x.engine.protocol, (operation, x.shape, y.shape)
        (_, views, _), check = _describe(*given, (x.bound, y.bound), outcome)
        sides = check.projections.sides
        weights = coins.weights(sides)

        def project(side: int, part: Words) -> Words:
            if sides[side].block == 1:  # a view would keep all of a larger array alive
                return views[side](part).copy()
            return sides[side].apply(views[side](part), 1, weights[side])

        left, right = (
            protocol.linear(partial(project, at), z.share) for at, z in enumerate((x, y))
        )
        return cls(check, (left, right), weights, given, protocol)

    @property
    def key(self) -> object:
        return self.check, *((*x.shape[:2], *x.shape[3:]) for x in self.shares)

    def plus(self, other: "Operands") -> "Operands":
        if not all(map(np.array_equal, self.weights, other.weights)):
            raise AssertionError("these operands were projected with different weights")
        join = partial(self.protocol.linear, lambda *parts: np.concatenate(parts, 2))
        return self._replace(shares=tuple(map(join, self.shares, other.shares)))

    def claim(self, z: Fixed) -> Claim:
        """The claim that z is their product."""
        project, view = self.check.projections.of_result, layout(*self.layout).views[2]
        result = self.protocol.linear(lambda x: project(True, view(x), self.weights), z.share)
        return Claim(self.check, (*self.shares, result), self.weights)
