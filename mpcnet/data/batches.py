"""The owners' rows as one secret array, of which only the rows that are asked for are shared.

So memory follows the batch, unless the rows are committed: those are held as shares from the start.
Which rows are asked for is public, and so is whose they are.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mpcnet.data.own_data import Rows
from mpcnet.online import Tensor
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.tensor import FLOAT, INT


def joined(parts: Sequence[Fixed], axis: int = -1) -> Fixed:
    first, *rest = parts
    return first.linear(lambda *each: np.concatenate(each, axis), *rest) if rest else first


@dataclass(frozen=True, repr=False)
class OwnerValues:
    """The values that an owner holds for each of its rows."""

    shape: tuple[int, ...]
    scale: int
    largest: float
    take: Callable[[Rows], np.ndarray] | None  # set at the owner only
    held: Callable[[Rows], Fixed] | None = None  # for values that are shared already


@dataclass(frozen=True, repr=False)
class JointRows:
    """`joint[rows]` shares those rows afresh, all owners in one round, and gives a tensor.

    With `starts`, each owner has the rows from its start to the next; without, each has some
    columns of every row. `affine` is a factor and a shift for each column, with a row for each
    owner if there are `starts`. With `channels_last`, an example's first axis is moved to its end.

    With `starts` and `fills`, an owner's values may be NaN. It shares a flag beside every value,
    and each missing one comes out as its column's secret fill, to which `affine` does not apply.
    """

    engine: Engine
    sources: Mapping[int, OwnerValues]
    starts: Rows | None
    rows: Rows
    shape: tuple[int, ...]  # of an example
    affine: tuple[Fixed, Fixed] | None = None
    channels_last: bool = False
    fills: Fixed | None = None  # one row

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, rows: Any) -> "JointRows":
        """A selection of the rows. Nothing is shared yet."""
        return replace(self, rows=self.rows[rows])

    def sides(self) -> dict[int, slice]:
        """Each owner's features among those of an example."""
        widths = [source.shape[0] for source in self.sources.values()]
        ends = pairwise([0, *accumulate(widths)]) if self.starts is None else zip(widths)
        return {owner: slice(*x) for owner, x in zip(self.sources, ends, strict=True)}

    def pattern(self, index: Any) -> Hashable:
        """A key that is equal for two indices if sharing their rows costs the same."""
        rows = self.rows[index]
        if self.starts is None:
            return len(rows)
        whose = np.searchsorted(self.starts, rows, "right") - 1
        return tuple(np.bincount(whose, minlength=len(self.starts)).tolist())

    def __getitem__(self, index: Any) -> Tensor:
        engine, rows = self.engine, self.rows[index]
        affine, gaps = self.affine, None
        if self.starts is None:
            shared = engine.together(*(partial(self._share, o, rows) for o in self.sources))
            values = joined([part for (part,) in shared], 1)
        else:
            whose = np.searchsorted(self.starts, rows, "right") - 1
            tasks = [
                partial(self._share, owner, rows[whose == place] - self.starts[place])
                for place, owner in enumerate(self.sources)
                if place in whose
            ]
            back = np.argsort(np.argsort(whose, kind="stable"))
            values, *flags = (
                first.linear(lambda *parts: np.concatenate(parts)[back], *rest)
                for first, *rest in zip(*engine.together(*tasks), strict=True)
            )
            gaps = flags[0] if flags else None
            affine = affine and (affine[0][whose], affine[1][whose])
        if gaps is not None:
            values = self._filled(values, gaps, affine)
        elif affine is not None:
            values = values.product(affine[0], engine.precision) + affine[1]
        if self.channels_last:
            values = values.linear(lambda part: np.moveaxis(part, 1, -1))
        return Tensor(values.reshape((len(rows), *self.shape)), FLOAT if values.scale else INT)

    def _filled(self, values: Fixed, gaps: Fixed, affine: tuple[Fixed, Fixed] | None) -> Fixed:
        """Put the secret fills where `gaps` is 1. The values are 0 there."""
        fills = self.fills
        assert fills is not None
        if affine is None:
            return values + gaps.product(fills)
        factor, shift = affine
        scaled, step = self.engine.together(
            partial(values.product, factor, self.engine.precision),
            partial(gaps.product, fills - shift),
        )
        result: Fixed = scaled + shift + step
        return result

    def _share(self, owner: int, rows: Rows) -> list[Fixed]:
        """Share the values and, if some may be missing, their flags. Integers are never missing."""
        source = self.sources[owner]
        if source.held is not None:
            return [source.held(rows)]
        values = source.take(rows) if source.take and owner == self.engine.channel.id else None
        top = int(math.ldexp(source.largest, source.scale))
        share = partial(Fixed.input, self.engine, owner, (len(rows), *source.shape))
        if self.fills is None or not source.scale:
            return [share(values, source.scale, top)]
        gaps = None
        if values is not None:
            gaps, values = np.isnan(values), np.nan_to_num(values)
        return self.engine.together(
            partial(share, values, source.scale, top), partial(share, gaps, 0, 1)
        )
