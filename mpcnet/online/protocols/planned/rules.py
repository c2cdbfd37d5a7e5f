"""What each protocol's steps send, take and compute. Tests hold these rules to the protocols.

Bytes, rounds and material are exact. Work and memory are rough counts of the arrays in a step.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import permutations
from typing import Any

from mpcnet.crypto.streams import SEED_BYTES
from mpcnet.kernels import wide
from mpcnet.kernels.bilinear import MATMUL, Bilinear, Shape
from mpcnet.kernels.jit import Words
from mpcnet.online.protocols.additive import _KEEP_OPENING
from mpcnet.online.protocols.base import Bits, Share
from mpcnet.online.protocols.masking import Masking
from mpcnet.online.protocols.planned.base import Held, Opening, Planned, products
from mpcnet.online.protocols.planned.blanks import blank
from mpcnet.online.protocols.planned.channel import PlannedChannel
from mpcnet.online.protocols.planned.fantastic import PlannedFantastic
from mpcnet.online.protocols.planned.trace import Finish, Parties
from mpcnet.online.protocols.replicated import HELPER, ONE_MASK, Replicated, wide_carries
from mpcnet.preproc.kinds import (
    Address,
    BitTriple,
    DaBits,
    EdaBits,
    Kind,
    Part,
    SelectTriple,
    Triple,
    TruncationPair,
)


def packed(parts: Iterable[Part]) -> int:
    """The bytes in which these parts are sent."""
    return sum(part.packed_bytes for part in parts)


class _Masking(Planned, Masking):
    """It runs the circuits of `Masking` as a party that holds no bits does."""

    _holds = _first = False
    _take: Any = None  # these would deal in values
    _share: Any = None

    def __init__(self, stage: PlannedChannel, holders: Parties) -> None:
        super().__init__(stage)
        self._holders = holders
        stage.turn(dict.fromkeys(permutations(stage.group, 2), SEED_BYTES))

    @abstractmethod
    def _use(self, kind: Kind, opened: Sequence[Part]) -> None:
        """Count an item, and the round in which these parts are opened under its masks."""

    @abstractmethod
    def _reshare(self, shape: Shape) -> Share:
        """A share, from summands at the holders."""

    def _swap(self, parts: Iterable[Part]) -> None:
        size, count = packed(parts), len(self._holders)
        self._work(count * size // 8, 0, self._holders)
        buffers = Held(self, (count + 1) * size)
        self.stage.turn(dict.fromkeys(permutations(self._holders, 2), size))
        del buffers

    def _digits(self, x: Share, low: int, high: int, offsets: Words) -> tuple[Words, Words, Words]:
        count, (_, mask) = high - low, self._summands(x, low, high)
        self._work(count * offsets.size * (words := mask.shape[1]), 0, self._holders)
        public, digits = (count, offsets.size, words), (2, count // 2, offsets.size * words)
        return blank(public), mask[:count], blank(digits)

    def and_(self, x: Bits, y: Bits, repeat: int = 1) -> Bits:
        kind = BitTriple(len(y), len(x), repeat, x.parts[0].shape[1])
        self._use(kind, kind.masks())
        return Bits((blank(kind.derived()[0].shape),), x.shape)

    def b2a(self, x: Bits, table: Words | None = None) -> Share:
        kind = DaBits(len(x), math.prod(x.shape))
        self._use(kind, kind.masks())
        if table is not None:
            self._work(0, products(MATMUL, table.shape, (kind.rows, kind.size)), self._holders)
        return self._reshare((len(x if table is None else table), *x.shape))

    @staticmethod
    def _selection(condition: Bits, x: Share) -> SelectTriple:
        rows = math.prod(x.shape[: len(x.shape) - len(condition.shape)])
        return SelectTriple(rows, math.prod(condition.shape))


class _Replicated(_Masking):
    name, parts, copies = "replicated", 2, 2
    truncated_product, multiplies_wide = Replicated.truncated_product, True

    def __init__(self, stage: PlannedChannel) -> None:
        super().__init__(stage, (0, 1))
        for party in self._holders:
            stage.stream((HELPER, party), SEED_BYTES)

    def _deal(self, parts: Sequence[Part]) -> None:
        self._work(2 * sum(part.size for part in parts))
        self.stage.stream((HELPER, 1), packed(parts))

    def _use(self, kind: Kind, opened: Sequence[Part]) -> None:
        material = Held(self, 8 * kind.words())
        self._deal(kind.derived())
        self._swap(opened)
        del material

    def _reshare(self, shape: Shape) -> Share:
        share = self._new(shape)
        self._swap([Part(shape)])
        return share

    def _open(self, size: int, to: Sequence[int]) -> None:
        self.stage.turn({(int(party == 0), party): 8 * size for party in to})

    def input(self, owner: int, shape: Shape, values: Words | None) -> Share:
        size = math.prod(shape)
        self._work(3 * size)
        if owner == HELPER:
            self._deal([Part(shape)])
            return self._new(shape)
        self.stage.turn({(owner, 1 - owner): 8 * size})
        share = self._new(shape)
        share.opening = ONE_MASK
        return share

    def multiply_wide(self, x: Share, y: Share, shift: int) -> Share:
        fields = Part((wide.FIELDS + sum(wide_carries(x, y)), *x.shape), width=shift)
        material = Held(self, 8 * fields.size)
        self._deal([Part(x.shape), fields])
        del material
        return self._reshare(x.shape)

    def bilinear(self, operation: Bilinear, x: Share, y: Share, shift: int = 0) -> Share:
        return self._finish(self._multiply(operation, x, y, shift), shift)

    def begin(self, operation: Bilinear, x: Share, y: Share, shift: int) -> Share:
        return self._new(self._multiply(operation, x, y, shift))

    def finish(self, begun: Share, shift: int) -> Share:
        return self._finish(begun.shape, shift)

    def _multiply(self, operation: Bilinear, x: Share, y: Share, shift: int) -> Shape:
        words = math.prod(x.shape) + math.prod(y.shape)
        operands = Held(self, 8 * words)
        self._work(words, products(operation, x.shape, y.shape) * (1 if shift else 2))
        del operands
        return operation.shape(x.shape, y.shape)

    def _finish(self, shape: Shape, shift: int) -> Share:
        self._swap([Part(shape)])
        if shift:
            return self._truncate(shape, shift + 1)
        self._deal([Part(shape)])
        return self._new(shape)

    def truncate(self, x: Share, shift: int) -> Share:
        return self._truncate(x.shape, shift)

    def _truncate(self, shape: Shape, shift: int) -> Share:
        share, small = self._new(shape), Part(shape, width=shift)
        self._deal([Part(shape), small])
        self._swap([small])
        return share

    def _summands(self, x: Share, low: int, high: int) -> tuple[Words, Words]:
        size = math.prod(x.shape)
        (planes,) = EdaBits(size, low, high).derived()
        self._work(2 * size)
        self._deal([planes])
        return blank((size,)), blank(planes.shape)

    def select(self, condition: Bits, x: Share) -> Share:
        kind = self._selection(condition, x)
        self._use(kind, kind.masks()[:1])
        return self._reshare(x.shape)


class _Additive(_Masking):
    name, parts = "additive", 1

    def __init__(self, stage: PlannedChannel) -> None:
        super().__init__(stage, stage.group)

    def _use(self, kind: Kind, opened: Sequence[Part], *borrowed: Address | None) -> None:
        trace, material = self.stage.trace, Held(self, 8 * kind.words())
        serial = trace.take(kind, *borrowed)
        self._work(2 * kind.words())
        if opened:
            self._swap(opened)
        trace.add(Finish(trace.items - serial))
        del material

    def _reshare(self, shape: Shape) -> Share:
        return self._new(shape)

    def _open(self, size: int, to: Sequence[int]) -> None:
        ways = permutations(self._holders, 2)
        self.stage.turn({way: 8 * size for way in ways if way[1] in to})

    def input(self, owner: int, shape: Shape, values: Words | None) -> Share:
        self._work(len(self._holders) * math.prod(shape))
        return self._new(shape)

    def bilinear(self, operation: Bilinear, x: Share, y: Share, shift: int = 0) -> Share:
        kept = [share.opening and share.opening.address for share in (x, y)]
        new = [(index, share) for index, share in enumerate((x, y)) if not kept[index]]
        serial, parts = self.stage.trace.items, [Part(share.shape) for _, share in new]
        self._use(Triple(operation, x.shape, y.shape), parts, *kept)
        for (index, share), part in zip(new, parts, strict=True):
            if part.size >= _KEEP_OPENING:
                share.opening = Opening(self, 8 * part.size, (serial, index))
        self._work(0, 2 * products(operation, x.shape, y.shape))
        result = self._new(operation.shape(x.shape, y.shape))
        return self.truncate(result, shift) if shift else result

    def truncate(self, x: Share, shift: int) -> Share:
        kind = TruncationPair(math.prod(x.shape), shift)
        self._use(kind, kind.masks())
        return self._new(x.shape)

    def _summands(self, x: Share, low: int, high: int) -> tuple[Words, Words]:
        kind = EdaBits(math.prod(x.shape), low, high)
        self._use(kind, [Part((kind.size,), width=high)])
        return blank((kind.size,)), blank(kind.derived()[0].shape)

    def select(self, condition: Bits, x: Share) -> Share:
        kind = self._selection(condition, x)
        self._use(kind, kind.masks())
        return self._new(x.shape)


RULES: dict[str, Callable[[PlannedChannel], Planned]] = {
    "replicated": _Replicated,
    "additive": _Additive,
    "fantastic4": PlannedFantastic,
}
