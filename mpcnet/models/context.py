"""What a task has of the run that it is part of, and what it gives back."""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np


class Outcome(NamedTuple):
    """The files that a party is to write, and its task's entries for the report."""

    files: dict[str, bytes]
    report: dict[str, Any]

    def __repr__(self) -> str:
        return f"Outcome({', '.join(self.files)})"


class CheckpointStore(Protocol):
    """Where a loop's states are kept between runs."""

    carried: dict[str, Any]

    def states(self) -> Iterator[tuple[Path, Any]]:
        """The files to go on from, in order, each with its header and tensors."""

    def save(self, step: int, state: Any, tensors: Mapping[str, np.ndarray], adds: bool) -> None:
        """Write a checkpoint. If it only `adds`, it needs the one before it."""

    def confirm(self) -> None:
        """Every party has been heard from since it wrote the last checkpoint."""


current: ContextVar[CheckpointStore | None] = ContextVar("checkpoints", default=None)


def carried() -> dict[str, Any]:
    """Public JSON that goes into each checkpoint, and at first is that of the one resumed."""
    return {} if (store := current.get()) is None else store.carried
