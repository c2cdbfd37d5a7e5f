"""What `Products` will cost, from shapes alone."""

import functools
from typing import NamedTuple

from mpcnet.crypto.lattice import ciphertext_bytes
from mpcnet.kernels.bilinear import Bilinear, Shape
from mpcnet.net import frames
from mpcnet.preproc.lattice import lowering
from mpcnet.preproc.lattice.packing import WAVE, Packing, choose
from mpcnet.preproc.lattice.products import GREETING_BYTES

# CPU seconds of each step, on the machine that docs/design/lattice.md names.
_ENCRYPT, _EXPAND, _REPLY, _PRODUCT, _TRANSFORM = 0.0007, 0.00045, 0.0025, 0.00003, 0.0002


class Cost(NamedTuple):
    """Exact counts. Every party sends the same share of the bytes, and does the same work."""

    bytes: int = 0  # of all parties, with framing
    swaps: int = 0
    encryptions: int = 0  # by one party, as are the following
    expansions: int = 0  # of a peer's ciphertext
    replies: int = 0  # made, and as many decrypted
    products: int = 0  # of a ciphertext and a factor
    transforms: float = 0  # of factors, in units of a full polynomial

    @property
    def seconds(self) -> float:
        """An estimate of one party's CPU time."""
        rates = _ENCRYPT, _EXPAND, _REPLY, _PRODUCT, _TRANSFORM
        return sum(count * rate for count, rate in zip(self[2:], rates, strict=True))


def setup_cost(parties: int) -> Cost:
    """The cost of the keys, which the first `Products.cross` adds to its own."""
    return Cost(parties * (parties - 1) * frames.framed(GREETING_BYTES), 1, 1, parties - 1)


@functools.lru_cache(maxsize=4096)
def cost(operation: Bilinear, left: Shape, right: Shape, parties: int) -> Cost:
    """The cost of one `Products.cross` on operands of these shapes."""
    total = Cost()
    for stack, repeat in lowering.stacks(operation, left, right).items():
        one = _stack_cost(choose(stack), parties)
        total = Cost._make(x + repeat * y for x, y in zip(total, one, strict=True))
    return total


def _runs(total: int, step: int) -> list[tuple[int, int]]:
    """The lengths of the steps through a range, each with how often it comes."""
    return [(step, total // step), (total % step, int(total % step > 0))]


def _stack_cost(packing: Packing, parties: int) -> Cost:
    size = swaps = 0
    for sums, waves in _runs(packing.sums, packing.sums_per_wave):
        size += waves * frames.framed(ciphertext_bytes(sums * packing.terms))
        swaps += waves
        for replies, messages in _runs(packing.replies, WAVE):
            size += waves * messages * frames.framed(sums * replies * packing.reply_bytes)
            swaps += waves * messages
    peers, ciphertexts = parties - 1, packing.sums * packing.terms
    products = peers * ciphertexts * packing.replies
    return Cost(
        parties * peers * size,
        swaps,
        ciphertexts,
        peers * ciphertexts,
        peers * packing.sums * packing.replies,
        products,
        products / packing.rows,
    )
