"""Whether rows of bits, each with a bit for every one of `SAMPLES` samples, are jointly uniform."""

import numpy as np

from mpcnet.kernels import bits

SAMPLES = 4096


def planes_of(values, width=64):
    """A row for each of the low bits of each run of `SAMPLES` words."""
    zero = np.zeros(1, np.uint64)
    runs = [bits.slice_bits(run, 0, width, zero)[:, 0] for run in values.reshape(-1, SAMPLES)]
    return np.concatenate([np.empty((0, SAMPLES // 64), np.uint64), *runs])


def rows_of(part, values):
    return values.reshape(-1, SAMPLES // 64) if part.boolean else planes_of(values, part.width)


def is_uniform(rows):
    """Uniform rows fail with probability below 2⁻¹⁰⁰⁰ + 3,000² · e⁻⁵³."""
    assert len(rows) < 3000
    for index, row in enumerate([np.uint64(0), *rows]):
        ones = np.bitwise_count(rows[index:] ^ row).sum(1, np.int16)
        if np.any(np.abs(ones - SAMPLES // 2) >= 330):
            return False
    basis = {SAMPLES: (1 << SAMPLES) - 1}
    for row in rows:
        vector = int.from_bytes(row.tobytes())
        while (lead := vector.bit_length()) in basis:
            vector ^= basis[lead]
        if not vector:
            return False
        basis[lead] = vector
    return True
