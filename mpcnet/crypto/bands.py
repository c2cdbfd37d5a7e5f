"""An oblivious key-value store: a random band matrix, solved over GF(2).

A key is pseudorandom bytes, which name a place in the table and a band of 128 bits. Its value is
the XOR of the cells that the band picks from that place on. The table is uniform among all that
give the values, so with uniform values it is uniform, and tells nothing of the keys or their order.
The table is half empty, so a band of w bits depends on the others with a chance near 2²⁻ʷ. Encoding
then fails, and is not tried again.
"""

import os

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]

VALUE_BYTES = 16
KEY_BYTES = 8 + 16

_BAND = 128


def table_bytes(keys: int) -> int:
    return (2 * keys + _BAND) * VALUE_BYTES


def _starts(keys: Bytes, cells: int) -> npt.NDArray[np.intp]:
    words = np.ascontiguousarray(keys[:, :8]).view("<u8")[:, 0]
    return np.asarray(words % np.uint64(cells - _BAND + 1), np.intp)


def encode(keys: Bytes, values: Bytes) -> Bytes:
    """The table for distinct keys and their values, one to a row."""
    fresh = bytearray(os.urandom(table_bytes(len(keys))))
    table = np.frombuffer(fresh, np.uint64).reshape(-1, 2)
    pivots: dict[int, tuple[int, int]] = {}
    for start, key, given in zip(_starts(keys, len(table)).tolist(), keys, values, strict=True):
        band, value = (int.from_bytes(x.tobytes(), "little") for x in (key[8:], given))
        while band:
            skipped = (band & -band).bit_length() - 1
            start, band = start + skipped, band >> skipped
            if start not in pivots:
                break
            band, value = band ^ pivots[start][0], value ^ pivots[start][1]
        else:
            raise ValueError("the keys are not distinct")
        pivots[start] = band, value
    for start in sorted(pivots, reverse=True):
        band, value = pivots[start]
        bits = np.frombuffer(band.to_bytes(_BAND // 8, "little"), np.uint8)
        fresh[start * VALUE_BYTES : (start + 1) * VALUE_BYTES] = value.to_bytes(16, "little")
        picked = start + np.unpackbits(bits, bitorder="little").nonzero()[0]
        table[start] = np.bitwise_xor.reduce(table.take(picked, 0))
    return table.view(np.uint8).ravel()


def decode(table: Bytes, keys: Bytes) -> Bytes:
    """The value of each key. A key that was not encoded gets a meaningless value."""
    cells = table.view(np.uint64).reshape(-1, 2)
    starts, values = _starts(keys, len(cells)), np.zeros((len(keys), 2), np.uint64)
    for offset, bits in enumerate(np.unpackbits(keys[:, 8:], 1, bitorder="little").T):
        values ^= cells.take(starts + offset, 0) * bits[:, None]
    return values.view(np.uint8)
