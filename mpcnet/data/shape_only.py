"""The data source of a dry run, in which only the shapes of the examples count."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mpcnet.data import alignment, vocabulary
from mpcnet.data.labels import Labels
from mpcnet.data.own_data import Rows
from mpcnet.data.owner_held import OwnerHeld
from mpcnet.data.source import DataSource
from mpcnet.net import Channel
from mpcnet.online.protocols.planned import PlannedChannel


class ShapeOnly(DataSource):
    """Put before another source's class, it skips the steps that depend on the rows' values.

    It matches no ids, and keeps as many rows as could match. Those are not the rows that a run
    would use, so nothing is checked against them, and no name from them goes to a real peer.
    """

    @property
    def _channel(self) -> PlannedChannel:
        assert isinstance(self.engine.channel, PlannedChannel)
        return self.engine.channel

    @property
    def withholds_names(self) -> bool:
        return self.data.matches and isinstance(self._channel.public, Channel)

    def _match(self) -> None:
        if self.own is not None and isinstance(labels := self.own.labels, Labels):
            self.own = replace(self.own, labels=replace(labels, texts=None))  # keeps all classes
        super()._match()

    def _intersect(self, sizes: Mapping[int, int], test: bool) -> tuple[int, Rows]:
        from mpcnet.data import matching  # only now, since it loads libsodium

        count = min(sizes.values()) if test else self._expected_matches()
        matching.count_cost(self._channel, sizes, count)
        # Rows from all over a real table are the likeliest to have all its categories.
        size = sizes[self.party.id] if self.own and self.own.ids else count
        return count, np.arange(count) * size // count

    def _expected_matches(self) -> int:
        return alignment.most_matches(self.job, self.layouts)

    def _accepts_unseen(self) -> bool:
        return True

    def _agree_on_classes(self, labels: Labels | None) -> list[str]:
        """A sole owner of labels counts those of all its rows, as any of them may match."""
        if self.own and labels and len(self.labelled) > 1:
            labels = labels.first(self.own.layout.train_rows)
        return vocabulary.agree_on_classes(
            self.party, self.job, self.labelled, labels, numbered=self.withholds_names
        )


class ShapeOnlyHeld(ShapeOnly, OwnerHeld):
    """The dry run of examples that stay with their owners."""

    def _among(self, labels: Labels, classes: list[str]) -> Rows:
        return np.broadcast_to(np.intp(0), labels.codes.shape)
