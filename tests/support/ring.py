"""Python integers on one side, and words, shares and shared bits on the other."""

import numpy as np

RING = 1 << 64

# Words at which a carry, a sign or a wrap changes.
EDGES = sorted({(quarter << 62) + step & RING - 1 for quarter in range(4) for step in (-1, 0, 1)})


def words(integers):
    """Integers of any size and sign, modulo 2⁶⁴."""
    return np.array(np.array(integers, object) % RING, object).astype(np.uint64)


def unsigned(array):
    """Words as an array of Python integers."""
    assert array.dtype == np.uint64
    return array.astype(object)


def signed(array):
    """Words as an array of Python integers in [-2⁶³, 2⁶³)."""
    assert array.dtype == np.uint64
    return array.view(np.int64).astype(object)


def uniform(shape, seed=0):
    return np.random.default_rng(seed).integers(0, RING, shape, np.uint64)


def fitting(width, shape, seed=0):
    """Signed Python integers of `width` bits."""
    return np.array(signed(uniform(shape, seed)) >> 64 - width, object)


def secret(protocol, integers, owner=0):
    values = words(integers)
    return protocol.input(owner, values.shape, values if protocol.channel.id == owner else None)


def opened(protocol, share):
    return signed(protocol.open(share, protocol.channel.group))


def secret_bits(protocol, rows, owner=0):
    """An array of 0 and 1 as shared bits, with a row for each index of its first axis."""
    packed = sum(np.array(row, object) << place for place, row in enumerate(rows))
    return protocol.decompose(secret(protocol, packed, owner), len(rows))


def opened_bits(protocol, bits):
    return opened(protocol, protocol.b2a(bits))


def same(result, expected):
    """Fail unless both have one shape, and are equal modulo 2⁶⁴."""
    result, expected = words(result), words(expected)
    assert result.shape == expected.shape
    np.testing.assert_array_equal(result, expected)
