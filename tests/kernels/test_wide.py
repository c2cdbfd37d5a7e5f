"""The wide product, played for all three parties, against Python integers."""

import numpy as np
import pytest
from support.ring import RING, uniform, unsigned, words

from mpcnet.kernels import bits, wide


@pytest.mark.parametrize("size", [1, 300, 4096, 5001])
@pytest.mark.parametrize("carries", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("shift", [20, 47])
def test_the_summands_add_up_to_the_shifted_product(size, carries, shift):
    values = [(unsigned(uniform(size, seed)) >> 1) - (1 << 62) for seed in (0, 1)]
    nothing, operands = np.broadcast_to(np.uint64(0), size), []
    for seed, value, carry in zip((2, 4), values, carries, strict=True):
        masks = uniform(2 * size, seed)[::2], uniform(size, seed + 1) if carry else nothing
        operands.append((words(value) - masks[0] - masks[1], *masks))
    (m, x0, x1), (n, y0, y1) = operands
    fields = (wide.FIELDS + sum(carries)) * size
    kept = uniform(bits.words_for(fields * shift), 6), uniform(size, 7)
    sent = [array.copy() for array in kept]
    wide.deal(*sent, x0, x1, y0, y1, shift, *carries)
    assert np.array_equal(sent[0], bits.pack(bits.unpack(sent[0], shift, fields), shift))
    wide.summand(*kept, True, m, x0, n, y0, shift, *carries)
    wide.summand(*sent, False, m, x1, n, y1, shift, *carries)
    excess = (unsigned(kept[1] + sent[1]) - (values[0] * values[1] >> shift)) % RING
    assert set(excess) <= {0, 1}
