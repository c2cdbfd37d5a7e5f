"""The hooks through which a run reports its inputs and results to the commitment ledger."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from mpcnet.kernels.jit import Words

if TYPE_CHECKING:
    from mpcnet.online.fixed import Fixed


class Opened(NamedTuple):
    """A secret that was revealed, under the name that the report gives it."""

    what: str
    to: tuple[int, ...]
    value: "Fixed"
    words: Words | None  # at a recipient


class Witness:
    """Receives a run's inputs and results as shares. This base class ignores them.

    Where `opened` is a list, it is part of the run's state: a checkpoint must save it.
    """

    opened: list[Opened] | None = None

    @contextmanager
    def admitting(
        self, name: str, owner: int, describe: Callable[[], str] | None = None
    ) -> Iterator[None]:
        """Attribute all that is shared in the block to the owner's input or model of that name."""
        yield

    def input(self, x: "Fixed", words: Words | None) -> None:
        """A value has been shared. Its owner has the words."""

    def reveal(self, x: "Fixed", to: Sequence[int], what: str, words: Words | None) -> None:
        """A value has been revealed. Its recipients have the words."""
