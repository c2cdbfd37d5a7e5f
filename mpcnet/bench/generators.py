"""The generators of correlated randomness to measure, and their sizes. This loads no kernel."""

import math

GROUP = "generators"  # the name that stands for all of them
TRANSFERS, MATRIX, CONVOLUTION = "ots", "matrix-triples", "convolution-triples"

# At scale 1: items, or the rows of the one matrix triple, or the images of the one convolution.
_SIZES = {
    TRANSFERS: 1 << 21,
    "boolean-triples": 1 << 22,
    "arithmetic-triples": 1 << 16,
    "dabits": 1 << 21,
    "edabits": 1 << 16,
    "truncation-pairs": 1 << 16,
    MATRIX: 128,
    CONVOLUTION: 16,
}
NAMES = tuple(_SIZES)

INNER, COLUMNS = 784, 128  # of the matrix triple
CHANNELS, FILTERS, SIDE, KERNEL = 20, 50, 12, 5  # of the convolution, which is LeNet's second
OUTPUT_SIDE = SIDE - KERNEL + 1

_MULTIPLY_ADDS = {
    MATRIX: INNER * COLUMNS,
    CONVOLUTION: CHANNELS * FILTERS * (KERNEL * OUTPUT_SIDE) ** 2,
}
_GILBOA_BYTES = sum(range(1, 65)) // 8  # bit i of a word carries 64 - i bits of the other


def exists(name: str, preprocessing: str | None) -> bool:
    return preprocessing == "ot" or (preprocessing == "dealer" and name != TRANSFERS)


def size(name: str, scale: float) -> int:
    """Counts of items fill whole words of bits."""
    unit = 1 if name in _MULTIPLY_ADDS else 64
    return unit * max(1, round(_SIZES[name] * scale / unit))


def items(name: str, size: int, parties: int) -> int:
    """Transfers run both ways between every two parties."""
    if name in _MULTIPLY_ADDS:
        return 1
    return size * (math.perm(parties, 2) if name == TRANSFERS else 1)


def bytes_by_transfers(name: str, size: int, parties: int) -> int | None:
    """For a matrix or convolution triple, the payloads alone of Gilboa's method."""
    if name not in _MULTIPLY_ADDS:
        return None
    return math.perm(parties, 2) * size * _MULTIPLY_ADDS[name] * _GILBOA_BYTES
