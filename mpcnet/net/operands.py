"""A running hash of the numbers and arrays that a program has used as public operands.

One of them may be private by mistake, and could then be guessed from any hash of it. So this hash
never leaves its party: it is used only in private equality tests among the parties.
"""

from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from blake3 import blake3

from mpcnet.net.divergence import HISTORY, Entry
from mpcnet.net.frames import Array

Operand = str | Array

_NAMED = 3  # operations in a message


class Status(NamedTuple):
    """Whether new operands were used since each of the two equality tests. This is public."""

    unsettled: bool  # the test before a result is released
    unchecked: bool  # the test that `fantastic4` adds to its next round


SETTLED, NEW = Status(False, False), Status(True, True)


class Operands:
    """The hash of a party's public operands.

    `log` has the operations whose operands have not been compared yet, each with the hash after it.
    """

    def __init__(self) -> None:
        self.status = SETTLED
        self.log: deque[tuple[Entry, bytes]] = deque(maxlen=HISTORY)
        self._hasher = blake3()
        self.digest = self._hasher.digest()

    def add(self, entry: Entry, operands: Iterable[Operand]) -> None:
        update = self._hasher.update
        for operand in operands:
            if isinstance(operand, str):
                update(f"{len(operand)} {operand}".encode(errors="surrogatepass"))
            else:
                update(f"array {operand.shape} {operand.itemsize} ".encode())
                update(operand.ravel().view("u1").data)
        self.digest = digest = self._hasher.digest()
        self.log.append((entry, digest))
        self.status = NEW

    def latest(self) -> str:
        """The last operations whose operands are unsettled, for an error message."""
        entries = (entry for entry, _ in islice(reversed(self.log), _NAMED))
        names = [f'"{text[:50]}" (operation {number})' for number, text, _ in entries]
        return ", or ".join(names + ["an earlier one"] * (len(self.log) > _NAMED))
