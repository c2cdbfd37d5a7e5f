"""The distributions and the bounds on which the secrecy and the correctness rest."""

import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from mpcnet.crypto import lattice
from mpcnet.crypto.lattice import ERROR_COINS, FLOOD_BITS, MAX_CIPHERTEXTS
from mpcnet.kernels import residues
from mpcnet.kernels.residues import DEGREE, MODULUS, PRIMES

ALL = np.arange(DEGREE)
TERMS = MAX_CIPHERTEXTS * DEGREE
VARIANCE = ERROR_COINS / 2 + 1 / 4  # of a fresh coefficient's noise, at most
CRT = np.array([MODULUS // p * pow(MODULUS // p, -1, p) for p in PRIMES], object)


def words(seed, *shape):
    return np.random.default_rng(seed).integers(0, 2**64, shape, np.uint64)


def centered(numbers):
    return (numbers + MODULUS // 2) % MODULUS - MODULUS // 2


def integers(x):
    return centered(x.astype(object) @ CRT)


def noise(key, body, rest):
    """What lies between the phase and the nearest multiple of q / 2⁶⁴."""
    product = residues.dot(residues.forward(rest.copy())[None, None], key.factor, zero())
    phase = integers(body) + integers(residues.inverse(product)[0, 0])
    return (centered(phase << 64) / 2**64).astype(float)


def zero():
    return residues.zeros(1, 1, DEGREE)


def distance(these, those):
    """Kolmogorov and Smirnov's. With 8,192 values each, chance gives 0.08 less than once in 2⁶⁴."""
    points = np.concatenate([these, those])
    ranks = [np.searchsorted(np.sort(x), points, "right") / len(x) for x in (these, those)]
    return np.abs(ranks[0] - ranks[1]).max()


@pytest.fixture(scope="module")
def owner():
    key, message = lattice.new_key(), words(0, 1, DEGREE)
    public, ciphertext = map(
        lattice.expand, (lattice.public_key(key), lattice.encrypt(key, message))
    )
    return SimpleNamespace(key=key, message=message[0], public=public, ciphertext=ciphertext)


def concealed(owner, factor):
    (product,) = lattice.multiply(owner.ciphertext, factor[None, None], 1)
    return np.split(lattice.conceal(product, owner.public, ALL, words(1, DEGREE)), 2)


def test_the_key_is_ternary_and_is_not_shown(owner):
    coefficients = integers(residues.inverse(owner.key.factor.copy())[0, 0])
    values, counts = np.unique(coefficients, return_counts=True)
    assert values.tolist() == [-1, 0, 1]
    assert np.abs(counts - DEGREE / 3).max() < 300
    assert str(owner.key) == repr(owner.key) == "SecretKey()"


@pytest.mark.parametrize("which", ["public", "ciphertext"])
def test_a_fresh_ciphertext_is_uniform_and_has_the_stated_error(owner, which):
    body, rest = residues.inverse(getattr(owner, which)[0].copy())
    error = noise(owner.key, body, rest)
    assert np.abs(error).max() < ERROR_COINS + 1
    assert abs(error.mean()) < 0.25
    assert 3.05 < error.std() < 3.45
    for part in (body, rest):
        assert distance((integers(part) / MODULUS).astype(float), ALL / DEGREE - 0.5) < 0.08


def test_no_two_ciphertexts_share_their_randomness(owner):
    zeros = np.zeros((2, 5), np.uint64)
    sent = [lattice.encrypt(owner.key, zeros) for _ in range(2)]
    assert [len(data) for data in sent] == [lattice.ciphertext_bytes(2)] * 2
    four = residues.inverse(np.concatenate([*map(lattice.expand, sent)]))
    assert len({rest.tobytes() for _, rest in four}) == 4
    assert len({noise(owner.key, *one).tobytes() for one in four}) == 4


def test_a_messages_rounding_has_mean_zero():
    message = (2**62 + 12345) * pow(MODULUS, -1, 2**64) % 2**64  # q·m / 2⁶⁴ ends in a quarter
    encoded = lattice._add_message(residues.zeros(DEGREE), np.full(DEGREE, message, np.uint64))
    above = (integers(encoded) - (MODULUS * message >> 64)) % MODULUS
    assert set(above) == {0, 1}
    assert above.mean() == pytest.approx(0.25, abs=0.04)


def test_the_flood_hides_the_noise_of_two_to_the_36_coefficients():
    rerandomizing = 2 * DEGREE * ERROR_COINS + 1
    mean = math.sqrt(TERMS * VARIANCE) * 2**63 + rerandomizing
    assert 2**36 * mean / 2**FLOOD_BITS < 2**-40


def test_the_worst_noise_decrypts():
    unit = Fraction(MODULUS, 2**80)
    before = TERMS * (ERROR_COINS + 1) * 2**63 + 2 * DEGREE * ERROR_COINS + 1
    rounding = (DEGREE + 2) * (Fraction(1, 2) + Fraction(1, 2**15))  # c₁·s, c₀ and the phase
    lifting = (DEGREE + 1) * 2**80
    worst = (2 ** (FLOOD_BITS - 1) + before + lifting) / unit + rounding
    assert worst <= lattice.NOISE_LIMIT < 2**15


def test_the_longest_sum_has_the_derived_noise(owner):
    ciphertexts = lattice.expand(lattice.encrypt(owner.key, words(2, MAX_CIPHERTEXTS, DEGREE)))
    largest = np.uint64(2**63) - (words(3, 1, MAX_CIPHERTEXTS, DEGREE) & np.uint64(1))
    (product,) = residues.inverse(lattice.multiply(ciphertexts, largest, 1))
    spread = noise(owner.key, *product).std() / (math.sqrt(TERMS * VARIANCE) * 2**63)
    assert 0.9 < spread < 1.06
    with pytest.raises(ValueError, match="at most 128 ciphertexts"):
        lattice.reply(owner.public, [None] * (MAX_CIPHERTEXTS + 1), largest, 1, ALL)


def noises_differ(owner):
    factors = np.zeros(DEGREE, np.uint64), words(4, DEGREE)
    return distance(*(noise(owner.key, *concealed(owner, factor)) for factor in factors)) > 0.08


def test_a_replys_noise_does_not_depend_on_the_factor(owner):
    assert not noises_differ(owner)


def test_without_the_flood_it_does(owner, monkeypatch):
    monkeypatch.setattr(lattice, "_add_flood", lambda body: body)
    assert noises_differ(owner)


def test_the_flood_is_uniform_from_its_highest_bits_to_its_lowest():
    flood = integers(lattice._add_flood(residues.zeros(DEGREE))) + 2 ** (FLOOD_BITS - 1)
    assert set(flood >> FLOOD_BITS) == {0}
    ones = [(flood >> bit & 1).sum() for bit in range(FLOOD_BITS)]
    assert np.abs(np.array(ones) - DEGREE / 2).max() < 7 * math.sqrt(DEGREE) / 2


def test_a_replys_second_part_is_no_small_multiple_of_the_public_key(owner):
    """Without its error, dividing by the key would give the ternary factor, and then the matrix."""
    rest = residues.forward(concealed(owner, np.zeros(DEGREE, np.uint64))[1])
    quotient = zero()
    divisors = owner.public[0, 1, :, 0].tolist()
    inverses = np.array([pow(d, -1, PRIMES[0]) if d else 0 for d in divisors])
    quotient[0, 0, :, 0] = rest[:, 0] * inverses % PRIMES[0]
    found = residues.inverse(quotient)[0, 0, :, 0]
    assert distance(found / PRIMES[0], ALL / DEGREE) < 0.08
    assert distance(rest[:, 0] / PRIMES[0], ALL / DEGREE) < 0.08


@pytest.mark.parametrize("flood", [-(2 ** (FLOOD_BITS - 1)), 2 ** (FLOOD_BITS - 1) - 1])
def test_the_extreme_floods_decrypt(owner, monkeypatch, flood):
    def fixed(body):
        return residues.add_integers(body, np.zeros((len(body), 1), np.uint8), flood)

    monkeypatch.setattr(lattice, "_add_flood", fixed)
    factor = np.full((1, 1, 1), 2**63 + 1, np.uint64)
    replies, share = lattice.reply(owner.public, owner.ciphertext, factor, DEGREE, ALL)
    total = share + lattice.decrypt(owner.key, replies, ALL)
    np.testing.assert_array_equal(total, owner.message * factor[0])


@pytest.mark.parametrize("count", [1, 2])
def test_a_reply_has_only_the_kept_coefficients_and_they_are_masked(owner, kernel_threads, count):
    kernel_threads(count)
    kept, factors = ALL[::32], np.arange(32, dtype=np.uint64).reshape(32, 1, 1)
    replies, share = lattice.reply(owner.public, owner.ciphertext, factors, DEGREE, kept)
    assert replies.nbytes == 32 * lattice.reply_bytes(256) == 32 * 10 * (DEGREE + 256)
    seen = lattice.decrypt(owner.key, replies, kept)
    np.testing.assert_array_equal(seen + share, factors[:, 0] * owner.message[kept])
    assert len(np.unique(seen)) == DEGREE
    assert distance(seen.ravel() / 2**64, ALL / DEGREE) < 0.08
