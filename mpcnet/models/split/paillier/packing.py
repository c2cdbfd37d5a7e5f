"""How the integers of a matrix product lie in the slots of Paillier plaintexts.

A plaintext is Σ value · 2^(width · slot), modulo n. That is linear, so on the way a slot may spill
into its neighbours, or the whole may wrap: only the values that are unpacked have to fit.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[Any]  # of Python's integers

_SPARE = 41  # top bits that stay empty, so that a plaintext from nowhere is found out
_REPLY_COST = 8  # of a randomizer and a decryption, in encryptions by the key's owner


@dataclass(frozen=True)
class Packing:
    """For left @ right, where `left` is encrypted and `right` is not.

    A plaintext of the result is a tile of `down` rows by `across` columns. Each run of `down`
    values in a column of `left` is encrypted `across` times, shifted to each column of the tile.
    """

    rows: int
    inner: int
    columns: int
    width: int  # bits of a slot, with the sign
    down: int
    across: int

    @staticmethod
    @lru_cache(256)
    def cheapest(rows: int, inner: int, columns: int, width: int, key_bits: int) -> "Packing":
        slots = (key_bits - _SPARE) // width
        every = (
            Packing(rows, inner, columns, width, down, across)
            for down in range(1, min(rows, slots) + 1)
            for across in range(1, min(columns, slots // down) + 1)
        )
        return min(every, key=lambda packing: packing.offered + _REPLY_COST * packing.answered)

    @property
    def groups(self) -> int:
        return -(-self.rows // self.down)

    @property
    def bundles(self) -> int:
        return -(-self.columns // self.across)

    @property
    def offered(self) -> int:
        """Plaintexts of `left`."""
        return self.groups * self.inner * self.across

    @property
    def answered(self) -> int:
        """Plaintexts of the result."""
        return self.groups * self.bundles

    def spread(self, left: Integers) -> list[int]:
        """The plaintexts of `left`, group by group."""
        runs = _padded(left, self.groups * self.down, self.inner).reshape(-1, self.down, self.inner)
        packed = runs.transpose(0, 2, 1) @ self._places[: self.down]
        return list((packed[..., None] * self._places[:: self.down]).flat)

    def weights(self, right: Integers) -> list[list[int]]:
        """For each plaintext of a group's result, the weight of each of the group's plaintexts."""
        whole = _padded(right, self.inner, self.bundles * self.across)
        bundles = whole.reshape(self.inner, self.bundles, self.across).transpose(1, 0, 2)
        return list(bundles.reshape(self.bundles, -1).tolist())

    def pack(self, result: Integers) -> list[int]:
        """The plaintexts of a matrix of the result's shape."""
        whole = _padded(result, self.groups * self.down, self.bundles * self.across)
        tiles = whole.reshape(self.groups, self.down, self.bundles, self.across)
        return list(tiles.transpose(0, 2, 3, 1).reshape(self.answered, -1) @ self._places)

    def unpack(self, plaintexts: list[int], modulus: int) -> Integers | None:
        """The result, or None if these are not plaintexts of one."""
        half, places = 1 << self.width - 1, self._places
        raised = (np.array(plaintexts, object) + half * places.sum()) % modulus
        if any(raised >> self.width * len(places)):
            return None
        shifts = np.arange(len(places)).astype(object) * self.width
        slots = (raised[:, None] >> shifts & 2 * half - 1) - half
        tiles = slots.reshape(self.groups, self.bundles, self.across, self.down)
        whole: Integers = tiles.transpose(0, 3, 1, 2).reshape(self.groups * self.down, -1)
        return whole[: self.rows, : self.columns]

    @property
    def _places(self) -> Integers:
        return np.array([1 << self.width * slot for slot in range(self.down * self.across)], object)


def _padded(values: Integers, rows: int, columns: int) -> Integers:
    whole = np.zeros((rows, columns), object)
    whole[: len(values), : values.shape[1]] = values
    return whole
