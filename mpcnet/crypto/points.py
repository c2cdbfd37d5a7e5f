"""Encodes bytes as points of ristretto255, and maps functions over many points in parallel."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from mpcnet.crypto.groups import POINT_BYTES
from mpcnet.kernels.threads import cores

# Only now, since `groups` explains a libsodium that cannot be loaded.
import rbcl  # isort: skip

T = TypeVar("T")
R = TypeVar("R")

IDENTITY = bytes(POINT_BYTES)
CARRIED_BYTES = POINT_BYTES - 2

_GRAIN = 64  # items that are worth a thread


def hashed(domain: bytes, message: bytes) -> bytes:
    """A point with an unknown logarithm: RFC 9496's element derivation, from SHA-512."""
    digest = hashlib.sha512(bytes([len(domain)]) + domain + message).digest()
    return bytes(rbcl.crypto_core_ristretto255_from_hash(digest))


def inverse(scalar: bytes) -> bytes:
    return bytes(rbcl.crypto_core_ristretto255_scalar_invert(scalar))


def is_point(encoding: bytes) -> bool:
    """Whether the bytes encode a point, which may be the identity."""
    return len(encoding) == POINT_BYTES and rbcl.crypto_core_ristretto255_is_valid_point(encoding)


def carrying(content: bytes) -> bytes:
    """A point other than the identity whose encoding holds `CARRIED_BYTES` bytes."""
    tries = (bytes([2 * (n % 128), *content, 1 + n // 128]) for n in range(128 * 127))
    return next(filter(is_point, tries))  # about one in four is


def carried(point: bytes) -> bytes:
    return point[1:-1]


def on_all_cores(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The results in order. rbcl calls libsodium through ctypes, which releases the GIL."""
    threads = min(cores(), len(items) // _GRAIN)
    if threads <= 1:
        return list(map(function, items))
    size = -(-len(items) // threads)
    parts = (items[start : start + size] for start in range(0, len(items), size))
    with ThreadPoolExecutor(threads, thread_name_prefix="mpcnet-points") as pool:
        done = pool.map(lambda part: list(map(function, part)), parts)
        return [result for part in done for result in part]
