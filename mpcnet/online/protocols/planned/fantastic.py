"""What the steps of `fantastic4` send and compute. Its circuits run as they do in a real run."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import permutations

from mpcnet.crypto.streams import SEED_BYTES
from mpcnet.kernels.bilinear import MATMUL, Bilinear, Shape
from mpcnet.kernels.bits import words_for
from mpcnet.kernels.jit import Words
from mpcnet.online.protocols.base import Bits, Share
from mpcnet.online.protocols.fantastic.checks import CONFIRMATION, HASH_BYTES, PARTIES, others
from mpcnet.online.protocols.fantastic.circle import NUMBERS, PLANES, SALT_BYTES, SHIFTED, Ring
from mpcnet.online.protocols.fantastic.steps import Fantastic, lanes
from mpcnet.online.protocols.planned.base import Held, Planned, products
from mpcnet.online.protocols.planned.blanks import blank
from mpcnet.online.protocols.planned.channel import PlannedChannel
from mpcnet.online.protocols.planned.trace import Way

_SHARING_STEPS = 3  # its masks and hashes take as long as so many other steps, whatever the size


def _joint(sender: int, hasher: int, words: int) -> dict[Way, int]:
    """Words for the sender's next party, and their hash."""
    sender, hasher, receiver = sender % 4, hasher % 4, (sender + 1) % 4
    return {(sender, receiver): 8 * words, (hasher, receiver): HASH_BYTES}


class PlannedFantastic(Planned, Fantastic):
    parts = 3

    def __init__(self, stage: PlannedChannel) -> None:
        super().__init__(stage)
        self._among_all(3 * SEED_BYTES)
        self._among_all(2 * HASH_BYTES)
        stage.confirm = lambda _: self._among_all(2 * HASH_BYTES)

    def close(self) -> None:
        pass

    def _among_all(self, size: int) -> None:
        self.stage.turn(dict.fromkeys(permutations(PARTIES, 2), size))

    def _share(self, ring: Ring, terms: int | None = None, halves: Sequence[int] = ()) -> None:
        """`Circle.share` of so many words: in a term, and in the even and the odd side's halves."""
        messages: Counter[Way] = Counter()
        for party in PARTIES if terms is not None else ():
            messages.update(_joint(party, party - 1, terms or 0))
        for sender, words in zip(ring.senders, halves, strict=False):
            messages.update(_joint(sender, sender + 2, words))
        if (operands := self.stage.operands).status.unchecked:
            operands.status = operands.status._replace(unchecked=False)
            messages.update(dict.fromkeys(permutations(PARTIES, 2), SALT_BYTES))
        words = 5 * (terms or 0) + 3 * max(halves, default=0)
        self.stage.trace.work(self.stage.group, _SHARING_STEPS, 3 * words // 2, 0)
        buffers = Held(self, 8 * words)
        self.stage.turn(messages)
        del buffers

    def input(self, owner: int, shape: Shape, values: Words | None) -> Share:
        size, neighbours = math.prod(shape), others(owner, (owner + 2) % 4)
        self._work(3 * size)
        self.stage.turn({(owner, party): 8 * size for party in neighbours})
        self.stage.turn(dict.fromkeys(permutations(neighbours, 2), HASH_BYTES))
        return self._new(shape)

    def _open(self, size: int, to: Sequence[int]) -> None:
        self._among_all(CONFIRMATION.nbytes)
        self.stage.turn({w: n for p in to for w, n in _joint(p - 1, p - 2, size).items()})
        self._among_all(CONFIRMATION.nbytes)

    def bilinear(self, operation: Bilinear, x: Share, y: Share, shift: int = 0) -> Share:
        return self._finish(self._multiply(operation, x, y), shift)

    def begin(self, operation: Bilinear, x: Share, y: Share, shift: int) -> Share:
        return self._new(self._multiply(operation, x, y))

    def finish(self, begun: Share, shift: int) -> Share:
        return self._finish(begun.shape, shift)

    def _multiply(self, operation: Bilinear, x: Share, y: Share) -> Shape:
        words = math.prod(x.shape) + math.prod(y.shape)
        operands = Held(self, 8 * words)
        self._work(3 * words // 2, 3 * products(operation, x.shape, y.shape))
        del operands
        return operation.shape(x.shape, y.shape)

    def _finish(self, shape: Shape, shift: int) -> Share:
        size = math.prod(shape)
        self._share(NUMBERS, size, () if shift else (size, size))
        return self._shift(shape, shift) if shift else self._new(shape)

    def and_(self, x: Bits, y: Bits, repeat: int = 1) -> Bits:
        product = blank((len(y), *x.parts[0].shape))
        self._share(PLANES, product.size, [product.size] * 2)
        return Bits((product,), x.shape)

    def truncate(self, x: Share, shift: int) -> Share:
        self._work(math.prod(x.shape))
        return self._shift(x.shape, shift)

    def _shift(self, shape: Shape, shift: int) -> Share:
        share, size = self._new(shape), math.prod(shape)
        count, dtype = lanes(size, shift)
        tops = count * dtype.itemsize // 8
        self._share(SHIFTED, halves=[size + tops] * 2)
        self._share(NUMBERS, tops)
        return share

    def _digits(
        self, x: Share, low: int, high: int, offsets: Words, singles: slice
    ) -> tuple[Bits, Bits]:
        count, words = high - low, words_for(math.prod(x.shape))
        pairs, row = (count - 1) // 2, (offsets.size, words)
        planes, digits = blank((count, *row)), blank((2, pairs + len(range(count)[singles]), *row))
        self._work(math.prod(x.shape) * (1 + offsets.size))
        self._share(PLANES, halves=[(count + pairs) * words * each for each in (offsets.size, 1)])
        self._share(PLANES, digits.size)
        return Bits((planes,), x.shape), Bits((digits,), x.shape)

    def b2a(self, x: Bits, table: Words | None = None) -> Share:
        size, rows = math.prod(x.shape), len(x if table is None else table)
        self._share(NUMBERS, halves=[len(x) * size] * 2)
        if table is not None:
            self._work(0, 2 * products(MATMUL, table.shape, (len(x), size)))
        self._share(NUMBERS, rows * size)
        return self._new((rows, *x.shape))

    def select(self, condition: Bits, x: Share) -> Share:
        size = math.prod(x.shape)
        self._share(NUMBERS, halves=[math.prod(condition.shape) + size] * 2)
        self._share(NUMBERS, size)
        return self._new(x.shape)
