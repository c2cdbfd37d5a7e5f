"""The solver's chunks of rows, of which each worker takes one at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from mpcnet.data.batches import Joint
from mpcnet.data.own_data import Rows
from mpcnet.ml import nn
from mpcnet.models.parallel import worker_group
from mpcnet.models.parallel.work import Work, shared


class SolverWorkers:
    """A party's workers as a `glm.Workers`."""

    def __init__(self, group: worker_group.WorkerGroup) -> None:
        self.count, self._work = group.count, Work(group, nn.Identity(), _on_shares)

    def run(
        self, function: Callable[..., Any], tables: Sequence[Joint], chunks: Sequence[Rows]
    ) -> list[Any]:
        return self._work.run(
            [
                (function, *(self._work.group.portable(table.part(rows)) for table in tables))
                for rows in chunks
            ]
        )


def _on_shares(function: Callable[..., Any], *tables: Joint) -> Any:
    return function(*shared(*tables))
