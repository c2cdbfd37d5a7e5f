"""Rules for choices. The comparison bits of the forward pass are kept, and not computed again."""

from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from mpcnet.online.dispatch import gradient
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions.exact import combination, units
from mpcnet.online.gradients.tools import Recorded, Run
from mpcnet.online.ops import rounding
from mpcnet.online.ops.comparisons import rivals
from mpcnet.online.ops.operands import Operand, cast, public, refuse, unify
from mpcnet.online.ops.reductions import Axes, axes_first, axes_of
from mpcnet.online.protocols.base import Bits
from mpcnet.online.tensor import BOOL, FLOAT, Tensor


@gradient("relu")
def _relu(run: Run, x: Tensor) -> Recorded:
    positive = x.precise.positive()
    return Tensor(x.precise.select(positive)), [(x, lambda g: Tensor(g.fixed.select(positive)))]


@gradient(np.where)
def _where(run: Run, condition: Operand, x: Any = None, y: Any = None) -> Recorded:
    holds = cast(condition, BOOL)

    def split(g: Tensor) -> tuple[Tensor, Tensor]:
        first = g * holds
        return first, Tensor(g.fixed.gap(first.fixed).assume(g.fixed.bound))

    return run(holds, x, y), [(x, lambda pair: pair[0]), (y, lambda pair: pair[1])], split


def _selections(x: Fixed, *conditions: Bits) -> list[Fixed]:
    return x.engine.together(*(partial(x.select, condition) for condition in conditions))


def _without(whole: Fixed, part: Fixed) -> Fixed:
    """The values that a selection did not take."""
    return whole.gap(part).assume(whole.bound)


@gradient(np.absolute, np.fabs)
def _absolute(run: Run, x: Tensor) -> Recorded:
    below = units(x.precise).below([0, 1])

    def pull(g: Tensor) -> Tensor:
        return Tensor(_without(*_selections(g.fixed, positive, below[:1])))

    positive = x.engine.protocol.invert(below[1:])
    return Tensor(x.precise.negate_where(below[:1])), [(x, pull)]


def _rivals(x: Operand, y: Operand, sign: int) -> list[Fixed]:
    if isinstance(x, Tensor):
        return rivals(cast(x, FLOAT), y, sign)
    return rivals(cast(y, FLOAT), x, sign)[::-1]


def _choice(sign: int) -> Any:
    def rule(run: Run, x: Operand, y: Operand) -> Recorded:
        """Equal operands get half of the gradient each."""
        first, second = _rivals(x, y, sign)
        step = second.gap(first)
        lead = units(-step if sign > 0 else step).below([0, 1])  # x loses; x does not win

        def split(g: Tensor) -> tuple[Fixed, Fixed]:
            loses, fails = _selections(g.fixed, lead[:1], lead[1:])
            return _without(g.fixed, loses) + _without(g.fixed, fails), loses + fails

        result = Tensor(first.toward(second, step.select(lead[:1])))
        pulls = [(x, lambda h: (Tensor(h[0]), 0.5)), (y, lambda h: (Tensor(h[1]), 0.5))]
        return result, pulls, split

    return rule


gradient(np.maximum)(_choice(1))
gradient(np.minimum)(_choice(-1))


def _between(a: Tensor, low: Operand, high: Operand) -> Recorded:
    (x, least, most), _ = unify(a, np.minimum(public(low), public(high)), high)
    shape = np.broadcast_shapes(x.shape, least.shape)
    x = x.rearrange(lambda part: np.broadcast_to(part, shape))

    def excess(gap: Fixed) -> tuple[Bits, Fixed]:
        outside = gap.negative()
        return outside, gap.select(outside)

    (under, up), (over, down) = a.engine.together(
        partial(excess, x.gap(least)), partial(excess, most.gap(x))
    )
    inside = a.engine.protocol.invert(under ^ over)
    result = combination([(x, 1), (up, -1), (down, 1)], x.scale, max(least.bound, most.bound))
    return Tensor(result), [(a, lambda g: Tensor(g.fixed.select(inside)))]


@gradient(np.clip)
def _clip(run: Run, a: Any, a_min: Any = None, a_max: Any = None, **named: Any) -> Recorded:
    """A value that equals a limit keeps its gradient."""
    low = named.pop("min", None) if a_min is None else a_min
    high = named.pop("max", None) if a_max is None else a_max
    if any(value is not None for value in named.values()):
        return NotImplemented
    low, high = rounding.limits(a, low, high)
    if not any(limit is None or isinstance(limit, Tensor) for limit in (low, high)):
        return _between(a, low, high)
    limits = [(limit, sign) for limit, sign in ((low, 1), (high, -1)) if limit is not None]
    shape = np.broadcast_shapes(np.shape(a), *(np.shape(limit) for limit, _ in limits))
    result: Any = np.broadcast_to(a, shape)
    reached: list[tuple[Any, Bits]] = []
    for limit, sign in limits:
        if not isinstance(result, Tensor) and not isinstance(limit, Tensor):
            result = np.maximum(result, limit) if sign > 0 else np.minimum(result, limit)
            continue
        first, second = _rivals(result, limit, sign)
        step = second.gap(first)
        reached.append((limit, (-step if sign > 0 else step).negative()))
        result = Tensor(first.toward(second, step.select(reached[-1][1])))

    def split(g: Tensor) -> list[Tensor]:
        rest, parts = g.fixed, []
        for _, beyond in reversed(reached):
            parts.append(rest.select(beyond))
            rest = _without(rest, parts[-1])
        return [Tensor(part) for part in (rest, *reversed(parts))]

    operands = [a, *(limit for limit, _ in reached)]
    return result, [(x, itemgetter(at)) for at, x in enumerate(operands)], split


def _tournament(x: Fixed) -> tuple[Fixed, list[tuple[int, Bits]]]:
    """The maximum along the first axis, with each step's size and where the later value won."""
    steps = []
    while (count := x.shape[0]) > 1:
        earlier, later = x[0 : count - 1 : 2], x[1::2]
        won = (gap := later.gap(earlier)).positive()
        best = earlier.toward(later, gap.select(won))
        x = best.linear(lambda *parts: np.concatenate(parts), x[-1:]) if count % 2 else best
        steps.append((count, won))
    return x[0], steps


def _to_winners(g: Fixed, steps: list[tuple[int, Bits]]) -> Fixed:
    g = g[None]
    for count, won in reversed(steps):

        def deal(whole: Any, later: Any, count: int = count) -> Any:
            out = np.empty((count, *whole.shape[1:]), np.uint64)
            out[0::2], out[1::2] = whole, later
            out[0 : count - 1 : 2] -= later
            return out

        g = g.linear(deal, g[: count // 2].select(won))
    return g


def _extreme(sign: int) -> Any:
    def rule(
        run: Run, a: Tensor, axis: Axes = None, out: None = None, keepdims: bool = False
    ) -> Recorded:
        """As in PyTorch's `max`, ties share the gradient, but along an axis the first gets it."""
        refuse(out=out)
        if axis is None:
            result = run(a, keepdims=keepdims)
            return result, [(a, lambda g: (tied := a == result) * (g / tied.sum()))]
        line, axes = axes_first(a, axis, keepdims).precise, axes_of(a, axis)
        if not line.shape[0]:
            return NotImplemented
        best, steps = _tournament(line if sign > 0 else -line)
        order = [*axes, *(index for index in range(a.ndim) if index not in axes)]
        moved = [a.shape[index] for index in order]

        def pull(g: Tensor) -> Tensor:
            back = _to_winners(g.fixed, steps)
            return Tensor(back.rearrange(lambda x: x.reshape(moved).transpose(np.argsort(order))))

        return Tensor(best if sign > 0 else -best), [(a, pull)]

    return rule


gradient(np.max)(_extreme(1))
gradient(np.min)(_extreme(-1))
