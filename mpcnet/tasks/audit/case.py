"""What an audit works on once all is checked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from mpcnet.commitments.examples import Committed
from mpcnet.config.audit_section import Audit
from mpcnet.config.job_file import Job
from mpcnet.data.batches import JointRows
from mpcnet.data.dataset import Dataset
from mpcnet.data.own_data import OwnExamples
from mpcnet.models.saved_model import Header, Trained
from mpcnet.observer import Observer
from mpcnet.online import Party, Tensor
from mpcnet.tasks.audit.chart import Bars


@dataclass(frozen=True, repr=False)
class Case:
    """The checked inputs of an audit. The examples are in the form that the model takes."""

    party: Party
    job: Job
    observer: Observer
    header: Header
    model: Trained
    source: Committed  # of the predicted examples
    examples: JointRows  # those whose predictions are audited
    classes: Tensor | None  # their committed classes, unless the model gives measurements
    named: dict[str, list[str]]  # the examples' rows and ids, as far as this party knows them
    background: JointRows | None  # the training rows, if the audit reads them
    training: Dataset | None  # those with their labels, if the audit reads those too
    own_training: OwnExamples | None

    @property
    def audit(self) -> Audit:
        return self.job.audit_section

    @property
    def to(self) -> tuple[int, ...]:
        return self.job.reveal.audit

    def counter(self, total: int) -> Callable[[], None]:
        """A function that reports progress after each of `total` steps."""
        done = count(1)
        return lambda: self.observer.progress(next(done), total, "auditing")


class Answer(NamedTuple):
    """At a recipient: the columns of the table, the panels of the chart, and a few lines."""

    table: list[list[str]]
    panels: list[Bars]
    summary: list[str]


Answering = Callable[[], Answer]  # which words what was revealed to this party
