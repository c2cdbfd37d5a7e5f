"""How the parties of a run compute."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mpcnet import net

if TYPE_CHECKING:
    from mpcnet.config.job_file import Job
    from mpcnet.online import Party
    from mpcnet.online.protocols.base import Protocol


@dataclasses.dataclass(frozen=True)
class Settings:
    """How the parties compute. `dealer` is the listed party, if any, that takes no part in it."""

    protocol: str
    preprocessing: str | None
    dealer: int | None
    precision: int
    rounding: str
    guard: bool
    range: str = "normal"
    committed: bool = False

    @classmethod
    def of(cls, job: "Job", emulate: bool = False) -> "Settings":
        protocol = "emulated" if emulate else job.protocol
        arithmetic = job.precision, job.rounding, job.guard, job.range
        return cls(protocol, job.preprocessing, job.dealer, *arithmetic, job.commit)

    def party(
        self, channel: net.Channel, inputs: Mapping[str, Any], protocol: "Protocol | None" = None
    ) -> "Party":
        """A party with these settings. It sets its protocol up, unless it is given one."""
        from mpcnet.online import Party

        return Party(
            channel,
            protocol or self.protocol,
            inputs,
            dealer=None if self.protocol == "emulated" else self.dealer,
            precision=self.precision,
            rounding=self.rounding,
            guard=self.guard,
            range=self.range,
            committed=self.committed,
        )
