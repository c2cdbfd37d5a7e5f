"""Paillier's encryption, with the generator n + 1: a ciphertext is (1 + m·n) · randomizer mod n².

A public key also has a random n-th residue, its `base`, and every randomizer is a power of that,
read from tables. The exponents are not short: they cover the whole group, so a randomizer is within
2⁻⁶⁴ of uniform among the base's powers. Two things follow.

- Secrecy needs no assumption but Paillier's own, decisional composite residuosity. Were the base
  any unit, which that says nobody can tell, a uniform power of it would hide the message outright.
- A product of ciphertexts times a fresh randomizer tells even the key's owner its plaintext alone,
  if their randomizers are powers of the base too. Those powers are not all n-th residues: with any
  other, the owner would read the weights modulo small numbers, such as 2, from the result.

A randomizer must be used once. All randomness comes from the operating system.
"""

import secrets
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import gmpy2

from mpcnet.crypto import powers

_SLACK = 64  # bits by which a random exponent passes the group's order
_SMALL_PRIMES = 1 << 16  # a peer's modulus is tried for factors up to here
_PRIME_TESTS = 40


def to_bytes(numbers: Iterable[int], size: int) -> bytes:
    return b"".join(number.to_bytes(size, "little") for number in numbers)


def from_bytes(data: bytes, size: int) -> list[int]:
    return [int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size)]


class PublicKey:
    """A public key, which encrypts and computes on ciphertexts."""

    def __init__(self, n: int, base: int) -> None:
        self.n, self.base = int(n), base
        self.bits = self.n.bit_length()
        self.ciphertext_bytes = -(-self.bits // 4)
        self._square = gmpy2.mpz(n) ** 2
        self._powers: powers.FixedBase | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _known, (PublicKey, self.n, self.base)

    def encode(self) -> bytes:
        return to_bytes((self.n, self.base), self.ciphertext_bytes)

    @staticmethod
    def decode(data: bytes, bits: int) -> "PublicKey | None":
        """A peer's key, or None if it is clearly not a valid key of this size."""
        if len(data) != 2 * -(-bits // 4):
            return None
        key = PublicKey(*from_bytes(data, len(data) // 2))
        sound = (
            key.bits == bits
            and gmpy2.gcd(key.n, gmpy2.primorial(_SMALL_PRIMES)) == 1
            and not gmpy2.is_power(key.n)
            and not gmpy2.is_prime(key.n)
            and key.accepts([key.base, key.base**2 % key._square - 1])
        )
        return key if sound else None

    def accepts(self, ciphertexts: Iterable[int]) -> bool:
        """Whether all are units modulo n², as every ciphertext is."""
        return all(0 < c < self._square and gmpy2.gcd(c, self.n) == 1 for c in ciphertexts)

    def randomizer(self) -> int:
        """A fresh randomizer. The first call builds the tables of powers."""
        bits = self.bits + _SLACK
        self._powers = self._powers or powers.FixedBase(self.base, self._square, bits)
        return self._powers.power(secrets.randbits(bits))

    def encrypt(self, message: int, randomizer: int) -> int:
        """The message counts modulo n."""
        return self.add(1 + message % self.n * self.n, randomizer)

    def add(self, first: int, second: int) -> int:
        """A ciphertext of the two plaintexts' sum."""
        total: int = gmpy2.mpz(first) * second % self._square
        return total

    def combine(self, groups: Sequence[Sequence[int]], rows: Sequence[Sequence[int]]) -> list[int]:
        """For each group of ciphertexts and each row of integers, one of the weighted sum.

        These leak the weights to the key's owner until a fresh ciphertext is added to each.
        """
        return powers.products(groups, rows, self._square)


class _Half:
    """A private key's work modulo the square of one prime, which is about a sixth of the whole."""

    def __init__(self, prime: Any, other: Any, base: int) -> None:
        self.prime, self.square = prime, prime * prime
        self._undo = gmpy2.invert(-other, prime)
        self._base = base
        self._powers: powers.FixedBase | None = None

    def power(self, exponent: int) -> int:
        bits = self.prime.bit_length()
        self._powers = self._powers or powers.FixedBase(self._base, self.square, bits)
        return self._powers.power(exponent % (self.prime - 1))

    def decrypt(self, ciphertext: int) -> Any:
        plain = gmpy2.powmod(ciphertext, self.prime - 1, self.square) // self.prime
        return plain * self._undo % self.prime


class PrivateKey:
    """Decrypts, and makes the owner's randomizers, by the Chinese remainder theorem."""

    def __init__(self, p: int, q: int, base: int | None = None) -> None:
        n = p * q
        base = base or int(gmpy2.powmod(secrets.randbelow(n), n, n * n))
        self.public = PublicKey(n, base)
        self._p, self._q = (_Half(gmpy2.mpz(a), b, base) for a, b in ((p, q), (q, p)))
        self._over_q, self._over_square = gmpy2.invert(q, p), gmpy2.invert(q * q, p * p)

    def __reduce__(self) -> tuple[Any, ...]:
        return _known, (PrivateKey, int(self._p.prime), int(self._q.prime), self.public.base)

    @staticmethod
    def generate(bits: int) -> "PrivateKey":
        """A key whose modulus has exactly this even number of bits."""
        return PrivateKey(_prime(bits // 2), _prime(bits // 2))

    def randomizer(self) -> int:
        exponent, p, q = secrets.randbits(self.public.bits + _SLACK), self._p, self._q
        low = q.power(exponent)
        whole: int = low + (p.power(exponent) - low) * self._over_square % p.square * q.square
        return whole

    def decrypt(self, ciphertext: int) -> int:
        """The plaintext, from 0 to n - 1."""
        p, q = self._p, self._q
        low = q.decrypt(ciphertext)
        return int(low + (p.decrypt(ciphertext) - low) * self._over_q % p.prime * q.prime)


@cache
def _known(kind: Any, *numbers: int) -> Any:
    """Unpickle a key once in each worker process, so that its tables are built only once there."""
    return kind(*numbers)


def _prime(bits: int) -> int:
    """Uniform among the primes with their two top bits set."""
    while True:
        candidate = secrets.randbits(bits) | 3 << bits - 2 | 1
        if gmpy2.is_prime(candidate, _PRIME_TESTS):
            return candidate
