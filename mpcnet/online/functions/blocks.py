"""A large secret matrix of 0 and 1 that is kept in blocks of rows, and is multiplied many times."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate

import numpy as np

from mpcnet.kernels.bilinear import MATMUL
from mpcnet.online.fixed import Fixed
from mpcnet.online.protocols.base import PRODUCT, Share

_TOGETHER = 16  # blocks whose products share their rounds, and whose masks are held at once


class Block:
    """Some rows of the matrix, in the form that takes the least memory."""

    def __init__(self, rows: Fixed) -> None:
        assert (rows.scale, rows.bound) == (0, 1)
        self.share = rows.engine.protocol.as_factor(rows.share)


def largest(rows: int) -> int:
    """The largest bound of values that `product` takes, for a matrix of so many rows."""
    return PRODUCT // (2 * rows)


def product(values: Fixed, blocks: Sequence[Block]) -> Fixed:
    """values @ matrix, exactly. The blocks' parts are added up before anything is sent for them."""
    engine, protocol, rows = values.engine, values.engine.protocol, values.shape[-1]
    assert values.bound <= largest(rows)
    # A product that is truncated takes less arithmetic. That of doubled values is still exact.
    doubled = values.reshape((-1, rows)).times(2)
    ends = accumulate(block.share.shape[0] for block in blocks)
    tasks = [
        partial(protocol.begin, MATMUL, doubled[:, end - x.share.shape[0] : end].share, x.share, 1)
        for x, end in zip(blocks, ends, strict=True)
    ]
    begun: list[Share] = []
    for at in range(0, len(tasks), _TOGETHER):
        parts = engine.together(*tasks[at : at + _TOGETHER])
        begun = [protocol.linear(lambda *each: reduce(np.add, each), *begun, *parts)]
    found = values.like(protocol.finish(begun[0], 1), values.scale, values.bound * rows)
    return found.reshape((*values.shape[:-1], found.shape[1]))
