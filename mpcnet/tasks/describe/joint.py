"""The owners' tables as one, of which a statistic shares only what it needs.

What an owner can compute alone, it computes in the clear. Such results have a first axis of
*parts*: one for each owner in a split by rows, and else a single one.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpcnet.config import class_names
from mpcnet.data import alignment, columns
from mpcnet.data.batches import joined
from mpcnet.data.own_data import OwnExamples
from mpcnet.data.source import DataSource
from mpcnet.kernels.bilinear import MATMUL, Shape
from mpcnet.ml.scaling import Floats
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.tensor import INT
from mpcnet.tasks.describe.catalogue import Catalogue, Column

CELLS = 1 << 22  # that are shared at a time


class Field(NamedTuple):
    """The shape, scale and bound of what an owner shares for each of its columns."""

    shape: Shape
    scale: int
    bound: int


class Block(NamedTuple):
    """So many integers for each row, which the column's holders `take` for some of their rows."""

    column: Column
    width: int
    bound: int
    take: Callable[[slice], np.ndarray]  # of shape (width, rows)


class Joint:
    """All parties call the same methods in the same order.

    In a run from a store, rows with nothing but missing values make up the planned `size`.
    """

    def __init__(self, source: DataSource, catalogue: Catalogue) -> None:
        self.source, self.party, self.engine = source, source.party, source.engine
        self.job, self.catalogue, self.rows = source.job, catalogue, source.rows
        self.by_rows, self.least = source.data.split == "rows", source.data.min_group
        self.recipients = self.job.reveal.statistics
        self.size = alignment.padded(self.job, source.layouts, self.rows, self.engine.from_store)
        self.sizes = {k: x.rows if self.by_rows else self.size for k, x in source.layouts.items()}
        self.parts = len(self.sizes) if self.by_rows else 1
        rows = Fixed.public(self.engine, [self.rows], 0)
        self.total = Tensor(
            rows.like(rows.share, 0, self.size), INT
        )  # which costs the same for any

    def holds(self, column: Column) -> bool:
        return self.party.id in (self.sizes if self.by_rows else [column.owner])

    def own(self, column: Column) -> tuple[OwnExamples, int]:
        """At a holder: its table, and the column's place there."""
        assert self.source.own is not None
        return self.source.own, self.catalogue.mine[column.place]

    def padded(self, cells: Floats) -> Floats:
        return np.pad(cells, (0, self.size - self.rows), constant_values=np.nan)

    def cells(self, column: Column) -> Floats:
        own, at = self.own(column)
        return self.padded(own.features[:, at])

    def outcome(self, column: Column, positive: str | None) -> Floats:
        """At a holder: 1 for an event, 0 for none, and NaN where that is missing."""
        spellings, cells = columns.spelt(*self.own(column))
        flags = [class_names.key(x) == class_names.key(positive or "1") for x in spellings]
        return np.array([*flags, np.nan]).take(
            np.nan_to_num(self.padded(cells), nan=-1).astype(int)
        )

    def compute(self, owner: int, make: Callable[..., Any], *arguments: Any) -> Any:
        """What the owner makes in the clear. It is None elsewhere, and in a dry run."""
        if owner != self.party.id:
            return None
        made = partial(self.engine.channel.offload, make, *arguments)
        return self.engine.protocol.on_values(made, lambda: None)

    def inputs(self, *each: tuple[int, Any, Field]) -> list[Fixed]:
        """Share the values of these owners, in one round."""
        return self.engine.together(
            *(
                partial(Fixed.input, self.engine, owner, shape, values, scale, bound)
                for owner, values, (shape, scale, bound) in each
            )
        )

    def share(
        self, wanted: Sequence[Column], make: Callable[[Column], Sequence[Any]], *fields: Field
    ) -> list[Fixed]:
        """What the holders `make` of each column. Each field gets axes for parts and columns."""
        held = {x: [y for y in wanted if self.by_rows or y.owner == x] for x in self.sizes}
        requests = []
        for owner, some in ((owner, some) for owner, some in held.items() if some):
            made = self.compute(owner, list, map(make, some))
            for at, field in enumerate(fields):
                values = made and np.array([each[at] for each in made])
                requests.append((owner, values, field._replace(shape=(len(some), *field.shape))))
        shared = self.inputs(*requests)
        by_field = [shared[at :: len(fields)] for at in range(len(fields))]
        if self.by_rows:
            return [first.stack(*rest) for first, *rest in by_field]
        order = [column for some in held.values() for column in some]
        places = np.array(list(map(order.index, wanted)))
        return [joined(parts, 0)[places][None] for parts in by_field]

    def matrices(self, blocks: Sequence[Block], rows: slice | None = None) -> list[Fixed]:
        """The blocks in secret. By columns, `rows` may pick some."""
        alike = defaultdict[tuple[int, int], list[Block]](list)
        for block in blocks:
            for owner in self.sizes if self.by_rows else [block.column.owner]:
                alike[owner, block.bound].append(block)
        requests = []
        for (owner, bound), some in alike.items():
            span = rows or slice(0, self.sizes[owner])
            shape = sum(block.width for block in some), span.stop - span.start
            requests.append(
                (owner, self.compute(owner, _taken, some, span), Field(shape, 0, bound))
            )
        parts = defaultdict[Block, list[Fixed]](list)
        for some, matrix in zip(alike.values(), self.inputs(*requests), strict=True):
            for block, end in zip(some, np.cumsum([x.width for x in some]).tolist(), strict=True):
                parts[block].append(matrix[end - block.width : end])
        return [joined(parts[block]) for block in blocks]

    def products(self, left: Sequence[Block], right: Sequence[Block]) -> Fixed:
        """For each part, the sums over its rows of all products of a left and a right integer.

        They are exact modulo 2⁶⁴, and have the bound of counts until the caller gives them theirs.
        """
        shape = sum(x.width for x in left), sum(x.width for x in right)
        step, protocol = max(CELLS // sum(shape), 1), self.engine.protocol
        protocol.require_memory(64 * shape[0] * shape[1], "a table of statistics")

        def spans(size: int) -> list[slice]:
            return [slice(start, min(start + step, size)) for start in range(0, size, step)]

        def in_the_clear(size: int) -> np.ndarray:
            pairs = ((_taken(left, x), _taken(right, x).T.copy()) for x in spans(size))
            sums = (MATMUL.apply(a.view(np.uint64), b.view(np.uint64)) for a, b in pairs)
            return sum(sums, np.zeros(shape, np.uint64))

        if self.by_rows:
            made = {x: self.compute(x, in_the_clear, size) for x, size in self.sizes.items()}
            shares = self.engine.together(
                *(partial(protocol.input, x, shape, made[x]) for x in made)
            )
            return Fixed(
                self.engine, protocol.linear(lambda *x: np.array(x), *shares), 0, self.size
            )
        total = protocol.constant(np.zeros(shape, np.uint64))
        blocks = list(dict.fromkeys([*left, *right]))
        for span in spans(self.size):
            shared = dict(zip(blocks, self.matrices(blocks, span), strict=True))
            a, b = (joined([shared[block] for block in side], 0) for side in (left, right))
            product = protocol.bilinear(MATMUL, a.share, b.rearrange(np.transpose).share)
            total = protocol.linear(np.add, total, product)
        return Fixed(self.engine, total, 0, self.size)[None]

    def bounded(self, x: Fixed, scale: int, bound: int) -> Fixed:
        """Some of `products` at their scale, under a bound that holds if the owners are honest."""
        x = x.like(x.share, scale, bound)
        self.engine.monitor.input(x)
        return x

    def counts(self, x: Fixed) -> Tensor:
        """Some of `products` that count rows, summed over the parts."""
        return Tensor(summed(self.bounded(x, 0, max(self.size, 2))), INT)

    def ones(self, column: Column) -> Block:
        return Block(column, 1, 1, lambda rows: np.ones((1, rows.stop - rows.start), bool))

    def present(self, column: Column) -> Block:
        """1 where the column has a value."""
        flags = ~np.isnan(self.cells(column)) if self.holds(column) else np.zeros(0)
        return Block(column, 1, 1, lambda rows: flags[None, rows])


def summed(x: Fixed) -> Fixed:
    """The sum over the parts, which is within the same bound."""
    return x.linear(lambda part: part.sum(0))


def _taken(blocks: Sequence[Block], rows: slice) -> np.ndarray:
    return np.concatenate([block.take(rows) for block in blocks]).astype(np.int64, copy=False)
