"""Who takes part in a run, and which of them this process is."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Member:
    """One party as the others know it. `certificate` is in DER form."""

    id: int
    name: str
    host: str
    port: int
    certificate: bytes = field(repr=False)

    def __str__(self) -> str:
        return f"party {self.id} ({self.name})" if self.name else f"party {self.id}"


@dataclass(frozen=True)
class Endpoint:
    """This party's place in a run. `members` holds the ids 0 to n - 1, in order.

    `listen` is for a party whose own address differs from the one that peers dial. `timeout` is
    how many seconds to wait for an absent or silent peer.
    """

    id: int
    members: tuple[Member, ...]
    key: Path
    certificate: Path
    listen: tuple[str, int] | None = None
    timeout: float = 60.0

    @property
    def listening(self) -> tuple[str, int]:
        """The host and port on which this party listens."""
        return self.listen or (self.members[self.id].host, self.members[self.id].port)
