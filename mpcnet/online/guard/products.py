"""The claim that a product is right: projected when it is made, and tested later."""

from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import Bilinear, Shape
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
    """What is public of such a claim. `tops` bound the operands once they are projected."""

    form: Form
    projections: Projections
    tops: tuple[int, int]
    outcome: Outcome

    def tests(self, protocol: Protocol, claims: Sequence[Claim]) -> list[Test]:
        """Two rounds: one cuts the operands and the result, and one multiplies the digits."""
        x, y, z = (joined(protocol, [claim.shares[at] for claim in claims]) for at in range(3))
        projections, outcome = self.projections, self.outcome
        plan = digits(
            (*self.tops, outcome.top * projections.growth(projections.early)),
            self.form.terms(x.shape[2]),
            projections.growth(projections.late),
            outcome.shift,
            outcome.noise * projections.growth(),
            outcome.modulus,
        )
        if not plan.levels:
            return []
        left, right, *results = protocol.channel.together(
            partial(_cut, protocol, x, plan.left),
            partial(_cut, protocol, y, plan.right),
            *(partial(self._result, protocol, z, level.cut, claims) for level in plan.levels),
        )
        products = self.form.multiply(protocol, left, right)
        stack, rows, columns = x.shape[0], x.shape[1], y.shape[1]
        places = np.add.outer(range(len(plan.left)), range(len(plan.right)))

        def level(place: int, part: Words, result: Words | None = None) -> Words:
            part = part.reshape(stack, len(plan.left), rows, len(plan.right), columns, -1)
            total = np.zeros_like(part[:, 0, :, 0])
            for (i, j), at in np.ndenumerate(places):
                if 0 <= (shift := int(at - place) * plan.width) < 64:
                    total += part[:, i, :, j] << np.uint64(shift)
            if result is not None:
                total -= result.reshape(total.shape)
            return total.ravel()

        return [
            (interval, protocol.linear(partial(level, place), products, *result))
            for (place, _, interval), result in zip(plan.levels, results, strict=True)
        ]

    def _result(
        self, protocol: Protocol, z: Share, cut: int | None, claims: Sequence[Claim]
    ) -> list[Share]:
        """z / 2^cut under all its projections, modulo 2⁶⁴, unless there is no cut."""
        if cut is None:
            return []
        z = _shifted(protocol, z, cut)
        for at, side in enumerate(self.projections.late):
            weights = np.stack([claim.weights[at] for claim in claims])
            weights = weights.repeat(z.shape[0] // len(claims), 0)
            project = partial(self.projections.sides[side].apply, protocol)
            z = protocol.linear(partial(project, axis=1 + side, weights=weights), z)
        return [z]


def _shifted(protocol: Protocol, x: Share, cut: int) -> Share:
    if cut > 0:
        return protocol.truncate(x, cut)
    return (
        protocol.linear(partial(np.multiply, np.uint64((1 << -cut) % (1 << 64))), x) if cut else x
    )


def _cut(protocol: Protocol, x: Share, starts: range) -> Share:
    """The digits of x, lowest first, end to end along its second axis."""
    heads = protocol.channel.together(*(partial(_shifted, protocol, x, at) for at in starts))
    width = np.uint64(starts.step)

    def separate(*parts: Words) -> Words:
        lower = (low - (high << width) for low, high in zip(parts, parts[1:], strict=False))
        return np.concatenate([*lower, parts[-1]], 1)

    return protocol.linear(separate, *heads)


@lru_cache(4096)
def _describe(
    operation: Bilinear, left: Shape, right: Shape, tops: tuple[int, int], outcome: Outcome
) -> tuple[Layout, Product]:
    views = layout(operation, left, right)
    most = (1 << outcome.modulus - 4) // max(outcome.noise, 1)
    terms = operation.terms(left, right)
    projections = cheapest(views.shapes, terms, (*tops, outcome.top), most)
    first, second = (top * x.growth for top, x in zip(tops, projections.sides, strict=True))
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
        (_, views, _), check = _describe(*given, (x.top, y.top), outcome)
        sides = check.projections.sides
        weights = tuple(coins.weights(at, p.count, p.block, p.reach) for at, p in enumerate(sides))

        def project(side: int, part: Words) -> Words:
            if sides[side].block == 1:  # a view would keep all of a larger array alive
                return views[side](part).copy()
            return sides[side].apply(protocol, views[side](part), 1, weights[side])

        shares = tuple(
            protocol.linear(partial(project, at), z.share) for at, z in enumerate((x, y))
        )
        return cls(check, shares, weights, given, protocol)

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
        projections, view = self.check.projections, layout(*self.layout).views[2]

        def along(part: Words, side: int) -> Words:
            return projections.sides[side].apply(self.protocol, part, 1 + side, self.weights[side])

        result = self.protocol.linear(lambda x: reduce(along, projections.early, view(x)), z.share)
        late = tuple(self.weights[side] for side in projections.late)
        return Claim(self.check, (*self.shares, result), late)
