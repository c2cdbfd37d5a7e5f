"""Commitments in a dry run: the same messages and shares are counted, and no value is read."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpcnet.commitments import encoding
from mpcnet.commitments.examples import Committed
from mpcnet.commitments.records import Array, Item, Plain
from mpcnet.data.batches import Source
from mpcnet.data.own_data import Own, Rows
from mpcnet.data.shape_only import ShapeOnly
from mpcnet.online.protocols.planned.blanks import blank


class ShapeOnlyCommitted(ShapeOnly, Committed):
    """The dry run of committed examples. It never shows the place of a real row that is matched."""

    def _make(self, salt: bytes) -> Plain:
        own, me = self.read, self.party.id
        assert own is not None
        about = encoding.describe(self.job, own, self.imported)
        if self.coding and own.coding is None and own.columns:  # a plan has the model's features
            widths = {place: x.shape[0] for place, x in sorted(self.categories(me).items())}
            shape = (about.shape[0] + len(widths) - sum(widths.values()),)
            update = {"shape": shape, "worded": tuple(widths), "gaps": self.fills(me) is not None}
            about = about.model_copy(update=update)
        items = about.items(self.job.precision)
        arrays = {x.name: Array(blank(x.shape, np.int8), x.scale, x.top) for x in items}
        return Plain(arrays, about.model_dump(mode="json"))

    def _expected_matches(self) -> int:
        """As many as the earlier run matched, unless an unknown part of those were test rows."""
        fact: Any = self._earlier and self._earlier.facts.get(f"matched {self.job.task}")
        if not fact or any(record.about.get("test_rows") for record in self._wanted):
            return super()._expected_matches()
        return min(int(fact["rows"]), *(layout.train_rows for layout in self.layouts.values()))

    def _own_places(self) -> Rows:
        layout = self.layouts[self.party.id]
        places = np.arange(layout.rows)
        places[layout.train_rows :] += (
            self.parts[self.party.id].about.train_rows - layout.train_rows
        )
        return places

    def find_rows(self, find: Callable[[Own], Rows], count: int) -> Rows:
        if not self.data.matches:
            return super().find_rows(find, count)
        return np.arange(count) % self.layouts[self.party.id].rows

    def require_as_earlier(self, same: bool, deed: str) -> None:
        """Other rows than the earlier run's stand in for those that match."""

    def _check_spreads(self, training: Rows) -> None:
        """The spreads follow from the values."""

    def _integers(self, source: Source, item: Item) -> np.ndarray:
        return blank(item.shape, np.int8)
