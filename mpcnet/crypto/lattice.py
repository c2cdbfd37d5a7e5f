"""Lattice encryption of polynomials modulo 2⁶⁴: BFV, with products by plaintexts alone.

A ciphertext is two polynomials modulo q, and its *phase* under the key s is c₀ + c₁·s: q / 2⁶⁴
times the message, plus noise. A key's owner encrypts, a peer multiplies and replies, and the two
end with additive shares of the coefficients that the peer chose to keep.

- A reply shows its reader nothing but uniform shares, provided that the reader encrypted honestly.
- Decryption cannot fail by chance: every term of the noise has a worst-case bound.
- Every random value comes from a stream that is keyed from the OS and used once.

docs/design/lattice.md derives the bounds.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from mpcnet.crypto.streams import SEED_BYTES, Stream, new_seed
from mpcnet.kernels import bits, residues
from mpcnet.kernels.jit import Words
from mpcnet.kernels.residues import (
    DEGREE,
    FRACTION_LIMBS,
    LANES,
    MODULUS,
    PRIME_BITS,
    PRIMES,
    Fractions,
    Residues,
    add_integers,
)
from mpcnet.kernels.threads import split

Bytes = npt.NDArray[np.uint8]
Places = npt.NDArray[np.intp]

ERROR_COINS = 21  # an error is the difference of two sums of this many coins: σ = 3.24
FLOOD_BITS = 151  # the flood is uniform over 2¹⁵¹ integers around zero
MAX_CIPHERTEXTS = 128  # summed into one reply, whose noise thus has 2²⁰ terms at most
# In units of 2⁻⁸⁰·q: the flood, the rounding of c₁ times the key, and all else. 2¹⁵ would fail.
NOISE_LIMIT = (1 << 79 + FLOOD_BITS) // MODULUS + DEGREE // 2 + 3

_BODY_BYTES = DEGREE * LANES * PRIME_BITS // 8
_UNIFORM_WORDS = 5  # reduced modulo q, with a bias below 2⁻¹⁰⁴
_OVER_WORD = pow(1 << 64, -1, MODULUS)
_FRACTION_UNIT = MODULUS >> 16 * FRACTION_LIMBS
_REPLIES_AT_ONCE = 16  # which share a pass over the ciphertexts
_FACTORS_AT_ONCE = 1 << 18  # unless one reply has more coefficients of plaintext


class Malformed(ValueError):
    """A peer's data is invalid. Its text completes "the peer sent ..."."""


class SecretKey(NamedTuple):
    """A ternary polynomial, transformed, as the factor of a `dot` of one term."""

    factor: Residues

    def __repr__(self) -> str:
        return "SecretKey()"


def ciphertext_bytes(count: int) -> int:
    """The size of what `encrypt` gives for this many messages."""
    return SEED_BYTES + count * _BODY_BYTES


def reply_bytes(kept: int) -> int:
    """The size of one reply that keeps this many coefficients."""
    return 2 * FRACTION_LIMBS * (DEGREE + kept)


def new_key() -> SecretKey:
    return SecretKey(_ternary())


def public_key(key: SecretKey) -> Bytes:
    """An encryption of zero, for `expand`."""
    return encrypt(key, np.zeros((1, DEGREE), np.uint64))


def encrypt(key: SecretKey, messages: Words) -> Bytes:
    """Encrypt each row, a polynomial's lowest coefficients. One seed stands for every c₁."""
    seed, out = new_seed(), np.empty(ciphertext_bytes(len(messages)), np.uint8)
    out[:SEED_BYTES] = np.frombuffer(seed, np.uint8)
    bodies = out[SEED_BYTES:].view(np.uint64).reshape(len(messages), _BODY_BYTES // 8)

    def one(index: int) -> None:
        body = _add_error(residues.zeros(DEGREE))
        _add_message(body[: messages.shape[1]], messages[index])
        minus = _add_uniform(residues.zeros(DEGREE), seed, index, -1)
        _add_times_key(residues.forward(body), minus, key)
        bodies[index] = bits.pack(body.astype(np.uint64), PRIME_BITS)

    _each(one, len(messages))
    return out


def expand(data: Bytes) -> Residues:
    """The ciphertexts that `encrypt` sent, transformed. Raises `Malformed`."""
    seed, bodies = data[:SEED_BYTES].tobytes(), data[SEED_BYTES:].reshape(-1, _BODY_BYTES)
    out = residues.zeros(len(bodies), 2, DEGREE)
    limits = np.tile(np.array(PRIMES, np.uint64), DEGREE)

    def one(index: int) -> None:
        body = bits.unpack(bodies[index].view(np.uint64), PRIME_BITS, DEGREE * LANES)
        if (body >= limits).any():
            raise Malformed("a ciphertext with a number beyond its modulus")
        out[index, 0] = body.reshape(DEGREE, LANES)
        _add_uniform(out[index, 1], seed, index, 1)

    _each(one, len(bodies))
    return out


def reply(
    public: Residues, ciphertexts: Residues, factors: Words, spacing: int, kept: Places
) -> tuple[Fractions, Words]:
    """For each j, the sum over i of `ciphertexts[i]` times `factors[j, i]`, as two shares.

    A factor is the lowest coefficients of a polynomial in X^spacing, for a power of two. Returns
    the replies for `decrypt`, and this side's shares of the coefficients in `kept`.
    """
    if len(ciphertexts) > MAX_CIPHERTEXTS:
        raise ValueError(f"the flood hides a sum of at most {MAX_CIPHERTEXTS} ciphertexts")
    replies = np.empty((len(factors), len(kept) + DEGREE, FRACTION_LIMBS), np.uint16)
    masks = _random(len(factors), len(kept))
    fit = _FACTORS_AT_ONCE * spacing // (len(ciphertexts) * DEGREE)
    step = min(max(fit, 1), _REPLIES_AT_ONCE)

    def some(number: int) -> None:
        first = number * step
        products = multiply(ciphertexts, factors[first : first + step], spacing)
        for index, product in enumerate(products, first):
            replies[index] = residues.fractions(conceal(product, public, kept, masks[index]))

    _each(some, -(-len(factors) // step))
    return replies, -masks


def multiply(ciphertexts: Residues, factors: Words, spacing: int) -> Residues:
    """The sums of a `reply` before re-randomization, so they still leak the (signed) factors."""
    count, terms, length = factors.shape
    padded = np.zeros((count, terms, DEGREE // spacing, 1), np.uint64)
    padded[:, :, :length, 0] = factors
    padded ^= np.uint64(1 << 63)
    plain = residues.forward(add_integers(residues.zeros(*padded.shape[:3]), padded, -1 << 63))
    return residues.dot(ciphertexts, plain, residues.zeros(count, 2, DEGREE))


def conceal(product: Residues, public: Residues, kept: Places, mask: Words) -> Residues:
    """Re-randomize a product, and use it up. Returns c₀ where kept, masked and flooded, and c₁."""
    residues.dot(public, _ternary(), product[None])
    body, rest = residues.inverse(product)
    body = _add_flood(_add_message(body.take(kept, 0), mask))
    return np.concatenate([body, _add_error(rest)])


def decrypt(key: SecretKey, replies: Fractions, kept: Places) -> Words:
    """The key owner's shares. Raises `Malformed` if the noise is more than an honest reply has."""
    out = np.empty((len(replies), len(kept)), np.uint64)

    def one(index: int) -> None:
        lifted = add_integers(residues.zeros(replies.shape[1]), replies[index], 0, _FRACTION_UNIT)
        rest = residues.forward(lifted[len(kept) :])
        phase = residues.inverse(_add_times_key(residues.zeros(DEGREE), rest, key)).take(kept, 0)
        limbs = residues.fractions(
            add_integers(phase, replies[index, : len(kept)], 0, _FRACTION_UNIT)
        )
        noise = limbs[:, 0].astype(np.int16)
        if (np.abs(noise, dtype=np.int32) > NOISE_LIMIT).any():
            raise Malformed("a reply that does not decrypt")
        out[index] = np.ascontiguousarray(limbs[:, 1:], "<u2").view("<u8")[:, 0] + (noise < 0)

    _each(one, len(replies))
    return out


def _each(work: Callable[[int], None], count: int) -> None:
    split(lambda start, stop: [*map(work, range(start, stop))], count)


def _random(*shape: int) -> Words:
    return Stream("lattice/secret", new_seed()).words(0, 0, shape)


def _ternary() -> Residues:
    digits = _random(1, 1, DEGREE, 1) % np.uint64(3)
    return residues.forward(add_integers(residues.zeros(1, 1, DEGREE), digits.astype(np.uint8), -1))


def _add_times_key(out: Residues, x: Residues, key: SecretKey) -> Residues:
    residues.dot(x[None, None], key.factor, out[None, None])
    return out


def _add_uniform(out: Residues, seed: bytes, index: int, sign: int) -> Residues:
    words = Stream("lattice/public", seed).words(index, 0, (DEGREE, _UNIFORM_WORDS))
    return add_integers(out, words, 0, sign)


def _add_error(out: Residues) -> Residues:
    heads = np.bitwise_count(_random(len(out), 1) >> np.uint64(64 - 2 * ERROR_COINS))
    return add_integers(out, heads, -ERROR_COINS)


def _add_flood(out: Residues) -> Residues:
    words = _random(len(out), -(-FLOOD_BITS // 64))
    words[:, -1] >>= np.uint64(-FLOOD_BITS % 64)
    return add_integers(out, words, -1 << FLOOD_BITS - 1)


def _add_message(out: Residues, message: Words) -> Residues:
    """Add q·m / 2⁶⁴, rounded at random so that the rounding has mean zero whatever m is.

    With a uniform word u and r = q·m + u modulo 2⁶⁴, that is (q·m + u - r) / 2⁶⁴, and q·m is zero.
    """
    dither = _random(len(out), 1)
    remainder = message[:, None] * np.uint64(MODULUS % (1 << 64)) + dither
    return add_integers(add_integers(out, dither, 0, _OVER_WORD), remainder, 0, -_OVER_WORD)
