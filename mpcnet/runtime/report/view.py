"""All that a page is made from."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mpcnet.config.job_file import Job
from mpcnet.models.predictions_file import original
from mpcnet.net import Member
from mpcnet.runtime.report.wording import listed, short

Row = dict[str, str]


class View:
    """One party's view of a finished run."""

    def __init__(
        self,
        job: Job,
        members: Sequence[Member],
        report: Mapping[str, Any],
        files: Mapping[str, bytes],
    ) -> None:
        self.job, self.report, self.files = job, report, files
        given = [member.name for member in members]
        self.names = [
            short(x.name if x.name and given.count(x.name) == 1 else str(x)) for x in members
        ]
        self._members = members
        self.party: int = report["party"]
        self.name = self.names[self.party]
        self.deals = self.party == job.dealer
        self.label = short(job.data.label) if job.data and job.data.label else "the label"
        self.classes: Sequence[str] = report.get("classes") or ()

    @property
    def event(self) -> str:
        """What a classifier of two classes gives the probability of."""
        return f"{self.label} = {short(self.classes[1])}" if len(self.classes) == 2 else self.label

    def named(self, parties: Iterable[int]) -> str:
        return listed([self.names[party] for party in parties])

    def by_name(self, sentence: str) -> str:
        """One of mpcnet's own sentences, with names for the parties' numbers."""
        names = {str(x): self.names[x.id] for x in self._members}
        names |= {f"party {x.id}": self.names[x.id] for x in self._members}
        pattern = rf"(?<![\w'])({'|'.join(map(re.escape, names))})(?!\d)"
        return re.sub(pattern, lambda found: names[found[0]], sentence)

    def owner(self, cell: str) -> str:
        """The party in a file's column `owner`, which is empty where all have the column."""
        return self.names[int(cell)] if cell.isdecimal() else short(cell)

    def lines(self, file: str) -> Iterator[list[str]]:
        return csv.reader(io.TextIOWrapper(io.BytesIO(self.files[file]), "utf-8", newline=""))

    def rows(self, file: str) -> list[Row]:
        head = next(lines := self.lines(file))
        return [dict(zip(head, line, strict=True)) for line in lines]


def text(cell: str) -> str:
    """A file's cell of text, ready to be shown."""
    return short(original(cell))


def value(cell: str) -> float | None:
    """A file's cell that has a number, unless it is empty."""
    return found if cell and math.isfinite(found := float(cell.removeprefix("'"))) else None


def feature(row: Row) -> str:
    category = row.get("category")
    return text(row["column"]) + (f" = {text(category)}" if category else "")
