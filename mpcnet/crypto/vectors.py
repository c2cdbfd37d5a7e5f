"""Pedersen's commitment to a vector of integers, in the group G1 of BLS12-381.

The generators are hashed to the curve (RFC 9380), so nobody knows a relation among them, and there
is no trusted set-up.
"""

from collections.abc import Iterable, Sequence
from functools import cache

from py_arkworks_bls12381 import G1Point, Scalar

ORDER = 0x73EDA753299D7D483339D80809A1D80553BDA402FFFE5BFEFFFFFFFF00000001
POINT_BYTES = 48

Point = G1Point

_DOMAIN = b"MPCNET-V01-CS01-with-BLS12381G1_XMD:SHA-256_SSWU_RO_"
_BYTES = [Scalar(value) for value in range(256)]


@cache
def _generator(index: int) -> Point:
    """Number 0 is the blinder's, and number n that of a vector's nth entry."""
    return G1Point.hash_to_curve(index.to_bytes(4, "big"), _DOMAIN)


@cache
def _generators(count: int) -> list[Point]:
    return list(map(_generator, range(1, count + 1)))


def combine(points: Sequence[Point], factors: Iterable[int]) -> Point:
    """The sum of the points, each times its factor, which is not negative."""
    scalars = [_BYTES[factor] if factor < 256 else Scalar(factor) for factor in factors]
    if len(scalars) != len(points):  # the library would drop the rest in silence
        raise ValueError("each point needs one factor")
    return G1Point.multiexp_unchecked(list(points), scalars)


def commit(values: Sequence[int], blinder: int) -> Point:
    """Commit to the values. This hides them if the blinder is uniform, and binds modulo `ORDER`."""
    generators = _generators(1 << len(values).bit_length() >> (len(values).bit_count() == 1))
    return combine(generators[: len(values)], values) + _generator(0) * Scalar(blinder)


def total(points: Iterable[Point]) -> Point:
    return sum(points, G1Point.identity())


def pack(points: Iterable[Point]) -> bytes:
    return b"".join(bytes(point.to_compressed_bytes()) for point in points)


def unpack(data: bytes) -> list[Point]:
    """Raises ValueError unless all are points of the group."""
    starts = range(0, len(data), POINT_BYTES)
    return [G1Point.from_compressed_bytes(data[at : at + POINT_BYTES]) for at in starts]
