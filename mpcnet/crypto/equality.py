"""A private equality test: CPace, the password-authenticated key exchange, with key confirmation.

Each side hashes its value to a point of Curve25519, and sends a random multiple of that. Their
Diffie-Hellman keys are the same exactly if their values are. A semi-honest side learns that one
bit, however little entropy the values have. A malicious one can test one guess.

It uses X25519 and not `groups`, since every run needs it, and libsodium can be loaded only from a
temporary folder that allows execution.
"""

import hashlib
import os
from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from gmpy2 import powmod_sec

MESSAGE_BYTES = 32

_P, _A = (1 << 255) - 19, 486662


def elligator2(r: int) -> int:
    """The u-coordinate of the point on Curve25519 for a field element (RFC 9380, section 6.7.1)."""
    u = -_A * powmod_sec(1 + 2 * r * r, _P - 2, _P) % _P
    square = powmod_sec(u * (u * u + _A * u + 1) % _P, _P >> 1, _P) == 1
    return int((-_A - u, u)[square] % _P)


class EqualityTest:
    """One party's side of one test, with any number of peers. `offer` is its first message."""

    def __init__(self, value: bytes) -> None:
        r = int.from_bytes(hashlib.sha512(b"mpcnet/v1/equality\0" + value).digest()) % _P
        self._scalar = X25519PrivateKey.from_private_bytes(os.urandom(32))
        self.offer = self._multiply(elligator2(r).to_bytes(MESSAGE_BYTES, "little"))

    def _multiply(self, point: bytes) -> bytes:
        return self._scalar.exchange(X25519PublicKey.from_public_bytes(point))

    def confirmations(self, offer: bytes) -> tuple[bytes, bytes]:
        """The second message for the peer that made this offer, and the one to expect of it.

        An offer that is a reflection, or a point of small order, matches no value.
        """
        key = b""
        with suppress(ValueError):
            key = self._multiply(offer)
        if not key or offer == self.offer:
            return os.urandom(MESSAGE_BYTES), os.urandom(MESSAGE_BYTES)
        ours, theirs = self.offer + offer, offer + self.offer
        return hashlib.sha256(key + ours).digest(), hashlib.sha256(key + theirs).digest()
