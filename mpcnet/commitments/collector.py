"""A program's input or a model, as the words in which it is shared."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mpcnet.commitments.records import Array, Plain, digest_of
from mpcnet.kernels.jit import Words
from mpcnet.online.fixed import Fixed
from mpcnet.online.protocols.base import zeros
from mpcnet.online.witness import Witness


class Collector(Witness):
    """The arrays of one input are numbered in the order in which they are shared.

    This class keeps the last input as `plain`, and a ledger checks it against its commitment.
    """

    _shared: list[tuple[Fixed, Words | None]] | None = None

    @contextmanager
    def admitting(
        self, name: str, owner: int, describe: Callable[[], str] | None = None
    ) -> Iterator[None]:
        self._shared = shared = list[tuple[Fixed, Words | None]]()
        try:
            yield
        finally:
            self._shared = None
        arrays = {
            str(place): Array(zeros(x.shape) if words is None else words, x.scale, x.bound)
            for place, (x, words) in enumerate(shared)
        }
        plain = Plain(arrays, {"architecture": digest_of(describe().encode())} if describe else {})
        self.collected(name, owner, [x for x, _ in shared], plain)

    def input(self, x: Fixed, words: Words | None) -> None:
        if self._shared is not None:
            self._shared.append((x, words))

    def collected(self, name: str, owner: int, shares: list[Fixed], plain: Plain) -> None:
        """An input has been shared. `plain` has its values at the owner, and zeros elsewhere."""
        self.plain = plain
