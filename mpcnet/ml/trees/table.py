"""The training rows as boosting reads them: a secret 0 or 1 for every row and every cut.

An entry says whether the row's feature is below the cut. So the sums of all that a split would send
left, for every split at once, are one matrix product, and it is the only step that reads them all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from mpcnet.ml.trees import binning, keys
from mpcnet.ml.trees.forest import both_ways
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed, Integers
from mpcnet.online.functions import blocks
from mpcnet.online.functions.blocks import Block

Flags = npt.NDArray[np.bool_]

BLOCK = 1 << 21  # entries that are made, and multiplied, as one array
_ENTRY_BYTES = 16  # about, since protocols differ
_TOGETHER = 2  # blocks that are made in shared rounds


class Cuts:
    """The public order of a table's columns: each feature's cuts, rising.

    An indicator of a category has one cut, and any other feature `bins` - 1. If values may be
    `missing`, such a feature has one more cut, which all but the missing values are below.
    """

    def __init__(self, indicators: Flags, bins: int, missing: bool) -> None:
        self.indicators, self.bins, self.missing = indicators, bins, missing
        self.has_gaps: Flags = ~indicators & missing
        self.counts = np.where(indicators, 1, bins - 1 + missing)
        self.ends = np.cumsum(self.counts)
        self.feature = np.repeat(np.arange(len(indicators)), self.counts)
        self.place = np.arange(len(self.feature)) - (self.ends - self.counts)[self.feature]
        self.at_quantile: Flags = ~indicators[self.feature] & (self.place < bins - 1)

    def __len__(self) -> int:
        return len(self.feature)

    def spread(self, quantiles: np.ndarray) -> np.ndarray:
        """The quantiles of the features that are no indicators, in their columns. Others get 0."""
        values = np.zeros(len(self), quantiles.dtype)
        values[self.at_quantile] = quantiles.ravel()
        return values

    def others(self, missing: int) -> Integers:
        """The cuts that are no quantiles, in their columns. Those of indicators are for keys."""
        return np.where(self.indicators[self.feature], keys.ONE, missing) * ~self.at_quantile


class Table:
    """It takes the cuts' secret `thresholds`, and a function that makes a `block` of rows.

    `bin_numbers` has a column for each row, and the rows of `forest.both_ways`.
    """

    def __init__(
        self, cuts: Cuts, thresholds: Fixed, rows: int, block: Callable[[slice], Fixed]
    ) -> None:
        self.engine: Engine = thresholds.engine
        self.cuts, self.thresholds, self.rows = cuts, thresholds, rows
        self.largest = blocks.largest(rows)  # the bound of the values that `sums` takes
        what = (
            f"a table of {rows:,} rows and {len(cuts):,} cuts (lower max_bins, or use fewer rows)"
        )
        self.engine.protocol.require_memory(_ENTRY_BYTES * rows * len(cuts), what)

        def made(start: int) -> tuple[Block, Fixed]:
            entries = block(slice(start, min(start + size, rows)))
            return Block(entries), self._bin_numbers(entries)

        size = max(BLOCK // len(cuts), 1)
        tasks = [partial(made, start) for start in range(0, rows, size)]
        groups = (tasks[at : at + _TOGETHER] for at in range(0, len(tasks), _TOGETHER))
        parts = [part for group in groups for part in self.engine.together(*group)]
        self._blocks, numbers = zip(*parts, strict=True)
        self.bin_numbers = numbers[0].linear(lambda *x: np.concatenate(x, 1), *numbers[1:])

    @classmethod
    def of_secrets(
        cls, take: Callable[[Any], Fixed], rows: int, cuts: Cuts, missing: int, seed: int
    ) -> "Table":
        """The table of features that no party knows whole. `take` gives some rows' integers."""
        sample = take(binning.sample(rows, seed))[:, ~cuts.indicators]
        engine = sample.engine
        thresholds = Fixed.public(engine, cuts.others(missing), 0)
        if not cuts.indicators.all():
            quantiles = binning.in_secret(sample, cuts.bins, missing)
            thresholds = (thresholds + quantiles.rearrange(cuts.spread)).assume(missing)

        def block(some: slice) -> Fixed:
            below = take(some)[:, cuts.feature].gap(thresholds).negative()
            return Fixed.from_bits(engine, below)[0]

        return cls(cuts, thresholds, rows, block)

    def _bin_numbers(self, block: Fixed) -> Fixed:
        cuts = self.cuts
        starts, most = cuts.ends - cuts.counts, int(cuts.counts.max())
        passed = block.linear(lambda part: np.add.reduceat(part, starts, 1).T, growth=most)
        gaps = (-block.rearrange(lambda part: part[:, cuts.ends - 1].T)).plus(1)
        numbers = (-passed).plus(cuts.counts[:, None])
        return both_ways(numbers, gaps.times(cuts.has_gaps[:, None]), most)

    def sums(self, values: Fixed) -> Fixed:
        """For each cut, the sum along the last axis of the values of the rows that are below it."""
        return blocks.product(values, self._blocks)
