"""What an audit works on once all is checked, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from mpcnet.config.audit_section import Audit
from mpcnet.config.job_file import Job
from mpcnet.data.batches import Joint
from mpcnet.data.dataset import Dataset
from mpcnet.data.own_data import Own
from mpcnet.models.architecture import Architecture
from mpcnet.models.saved_model import Header, Trained
from mpcnet.observer import Observer
from mpcnet.online import Party, Tensor
from mpcnet.tasks.audit.chart import Bars


@dataclass(frozen=True, repr=False)
class Case:
    """Examples are standardized, and have the shape that the model takes."""

    party: Party
    job: Job
    audit: Audit
    observer: Observer
    header: Header
    architecture: Architecture
    model: Trained
    examples: Joint  # those whose predictions are audited
    classes: Tensor | None  # their committed classes, unless the model gives measurements
    columns: Sequence[
        tuple[int | None, int]
    ]  # of a table: each feature's owner, and its column there
    named: dict[str, list[str]]  # the examples' rows and ids, as far as this party knows them
    training: Dataset | None
    own_training: Own | None

    @property
    def to(self) -> tuple[int, ...]:
        return self.job.reveal.audit

    def counter(self, total: int) -> Callable[[], None]:
        """What to call after each of so many steps."""
        done = count(1)
        return lambda: self.observer.progress(next(done), total, "auditing")


class Answer(NamedTuple):
    """At a recipient: the columns of the table, the panels of the chart, and a few lines."""

    table: list[list[str]]
    panels: list[Bars]
    summary: list[str]


Answering = Callable[[], Answer]  # which words what was revealed to this party
