"""Sums over all rows of some tables, of which only one chunk is shared at a time."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from mpcnet.ml import steps
from mpcnet.ml.layers.module import secret
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.loops import outline

Chunk = TypeVar("Chunk")


class Workers(Protocol):
    """Worker processes that each take one chunk, in parallel."""

    count: int

    def run(
        self, function: Callable[..., Any], tables: Sequence[Any], chunks: Sequence[steps.Rows]
    ) -> list[Any]:
        """For each chunk, the function of those rows of every table, as tensors."""


class Rows(Generic[Chunk]):
    """The rows, in chunks of one size. `prepare(size, *tensors)` pads a chunk to that size.

    The number and the size of the chunks follow from `capacity`, which is at least the number of
    rows. So a run on fewer rows than were planned has the planned shapes.
    """

    def __init__(
        self,
        tables: Sequence[Any],
        prepare: Callable[..., Chunk],
        capacity: int,
        at_once: int,
        workers: Workers | None,
    ) -> None:
        self._engine, self._tables, self._workers = Engine.current(), tables, workers
        width = workers.count if workers else 1
        count = -(-capacity // (at_once * width)) * width
        self._prepare = partial(prepare, -(-capacity // count))
        chunks = [x for x in np.array_split(np.arange(len(tables[0])), count) if len(x)]
        self._turns = [chunks[start : start + width] for start in range(0, len(chunks), width)]
        self._patterns = [
            tuple(steps.pattern(table, rows) for table in tables for rows in turn)
            for turn in self._turns
        ]
        self._only: Chunk | None = None  # a table of one chunk is shared once

    def total(self, function: Callable[..., list[Fixed]], *arguments: Fixed) -> list[Fixed]:
        """The sums over all chunks of `function(chunk, *arguments)`."""

        def key(patterns: tuple[Hashable, ...]) -> Hashable:
            return None if None in patterns else (patterns, *map(outline, arguments))

        loop, totals = self._engine.loop(), list[Fixed]()
        for turn, patterns in zip(self._turns, self._patterns, strict=True):
            step = partial(self._turn, turn, function, arguments)
            for terms in loop.turn(partial(key, patterns), step):
                totals = list(map(operator.add, totals, terms)) if totals else terms
        return totals

    def _turn(
        self,
        chunks: list[steps.Rows],
        function: Callable[..., list[Fixed]],
        arguments: Sequence[Fixed],
    ) -> list[list[Fixed]]:
        if self._workers:
            work = partial(_apply, self._prepare, function, arguments)
            return self._workers.run(work, self._tables, chunks)
        if (chunk := self._only) is None:
            fetches = (partial(_fetch, table, chunks[0]) for table in self._tables)
            chunk = self._prepare(*self._engine.together(*fetches))
            self._only = chunk if len(self._turns) == 1 else None
        return [function(chunk, *arguments)]


def _fetch(table: Any, rows: steps.Rows) -> Any:
    return secret(table[rows])


def _apply(
    prepare: Callable[..., Any],
    function: Callable[..., list[Fixed]],
    arguments: Sequence[Fixed],
    *tensors: Any,
) -> list[Fixed]:
    return function(prepare(*tensors), *arguments)
