"""Which features drove a prediction: KernelSHAP (Lundberg and Lee, 2017).

A coalition's worth is the model's mean output on the background rows, with the coalition's
features taken from the example. Which coalitions are tried is public, and their worths are not.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np
import numpy.typing as npt

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.loops import Loop
from mpcnet.tasks.audit.coalitions import Design, Members

Score = Callable[[Tensor], Tensor]  # a number for each example
Tick = Callable[[], None]

_FINER = 8  # further bits of the weighted sums
_COALITIONS_AT_ONCE = 2048


class Explainer:
    """`groups` has the player of each value of an example. No batch is over `rows_at_once`."""

    def __init__(
        self, design: Design, groups: npt.NDArray[np.intp], background: Tensor, rows_at_once: int
    ) -> None:
        self._design, self._groups, self._background = design, groups, background
        ends = np.repeat([[False], [True]], len(design.shares), 1)
        self._members = np.vstack([ends, design.members])
        self._rows = min(len(background), rows_at_once)
        self._coalitions = rows_at_once // self._rows
        self._loop: Loop = background.engine.loop()

    @property
    def steps(self) -> int:
        """How often one explanation runs the model, and calls `tick`."""
        blocks = -(-len(self._background) // self._rows)
        return blocks * -(-len(self._members) // self._coalitions)

    def explain(self, score: Score, example: Tensor, tick: Tick) -> Fixed:
        """Each player's value. They add up to the example's score less the background's mean.

        Every call must have a `score` of the same cost.
        """
        design, precision = self._design, example.engine.precision
        first, *rest = self._totals(score, example, tick)
        totals = first.linear(lambda *parts: np.concatenate(parts), *rest)
        gains = (totals[1:] - totals[:1]).times(1 / len(self._background))[None]
        terms = [gains[:, :1].times(design.shares, precision + _FINER)]
        sums = []
        for at in range(0, len(design.members), _COALITIONS_AT_ONCE):
            some = slice(at, at + _COALITIONS_AT_ONCE)
            weighted = design.members[some] * design.weights[some, None]
            sums.append(gains[:, 1:][:, some].times(weighted, precision + _FINER, MATMUL))
        if sums:
            terms.append(reduce(Fixed.__add__, sums).times(design.spread, None, MATMUL))
        return reduce(Fixed.__add__, terms)[0].rescale(precision)

    def _totals(self, score: Score, example: Tensor, tick: Tick) -> Iterator[Fixed]:
        """The coalitions' scores, summed over the background."""
        for at in range(0, len(self._members), self._coalitions):
            members, sums = self._members[at : at + self._coalitions], []
            for start in range(0, len(self._background), self._rows):
                rows = self._background[start : start + self._rows]
                step = partial(self._total, score, example, members, rows)
                key = len(members), len(rows), bool(members.any())
                sums.append(self._loop.turn(partial(tuple, key), step))
                tick()
            yield reduce(Fixed.__add__, sums)

    def _total(self, score: Score, example: Tensor, members: Members, rows: Tensor) -> Fixed:
        mixed = rows + members[:, None, self._groups] * (example - rows)
        top = max(example.fixed.bound, rows.fixed.bound)  # each value is one of the two
        inputs = Tensor(mixed.fixed.assume(top)).reshape(-1, *example.shape)
        return score(inputs).reshape(len(members), len(rows)).fixed.sum((1,))
