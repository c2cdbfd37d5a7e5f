"""Streams, against AES on single blocks."""

import copy
import hashlib
import os
import pickle
import re
import struct

import numpy as np
import pytest
from cryptography.exceptions import AlreadyFinalized
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from mpcnet.crypto.streams import SEED_BYTES, Stream, new_seed
from mpcnet.kernels import aes

ONE, TWO = bytes(range(32)), bytes(range(32, 64))


@pytest.fixture(autouse=True, params=["vaes", "openssl"])
def cipher(request, monkeypatch):
    if request.param == "openssl":
        monkeypatch.setattr(aes, "SUPPORTED", False)
    elif not aes.SUPPORTED:
        pytest.skip("this CPU has no VAES")


def expected(serial, slot, size):
    key = hashlib.sha256(b"mpcnet/v1/test\0" + ONE + TWO).digest()[:16]
    start = serial << 64 | slot << 48
    counters = b"".join((start + block).to_bytes(16, "big") for block in range(size // 2 + 1))
    return Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)[: 8 * size]


@pytest.mark.parametrize("size", [0, 1, 2, 3, 31, 32, 33, 8191, 8192, 8193, 20001])
def test_words_are_aes_of_their_address_in_any_order(size):
    stream = Stream("test", ONE, TWO)
    for serial, slot in [(7, 1), (0, 0), (2**64 - 1, 2**16 - 1), (1, 7), (7, 1)]:
        assert stream.words(serial, slot, (size,)).tobytes() == expected(serial, slot, size)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 5)])
def test_each_draw_is_a_fresh_array_of_the_shape(shape):
    stream = Stream("test", ONE, TWO)
    stream.words(1, 2, shape)[...] = 0
    words = stream.words(1, 2, shape)
    assert (words.shape, words.dtype) == (shape, np.uint64)
    assert words.tobytes() == expected(1, 2, words.size)


def test_addresses_labels_and_seeds_do_not_overlap():
    keys = [("a", ONE), ("b", ONE), ("a", TWO), ("a", ONE, TWO), ("a", TWO, ONE)]
    draws = [
        Stream(*key).words(serial, slot, (1000,))
        for key in keys
        for serial in (0, 1, 1 << 16)
        for slot in (0, 1, 256)
    ]
    assert len(np.unique(draws)) == 45_000


@pytest.mark.parametrize(("serial", "slot"), [(-1, 0), (2**64, 0), (0, -1), (0, 2**16)])
def test_an_address_never_wraps_onto_another(serial, slot):
    with pytest.raises(struct.error):
        Stream("test", ONE).words(serial, slot, (1,))


@pytest.mark.parametrize("seeds", [(), (b"",), (ONE[:16],), (ONE, TWO + b"!")])
def test_a_short_or_missing_seed_is_refused(seeds):
    with pytest.raises(ValueError, match="seeds of 32 bytes"):
        Stream("test", *seeds)


def test_seeds_are_fresh():
    seeds = {new_seed() for _ in range(100)}
    assert len(seeds) == 100
    assert set(map(len, seeds)) == {SEED_BYTES}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_stream_cannot_be_copied(duplicate):
    with pytest.raises(TypeError, match="cannot be copied"):
        duplicate(Stream("test", ONE))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_loses_its_parents_streams_and_can_make_its_own():
    stream = Stream("test", ONE, TWO)
    if (child := os.fork()) == 0:
        status = 1
        try:
            stream.words(0, 0, (1,))
        except AlreadyFinalized:
            status = int(Stream("test", ONE, TWO).words(0, 0, (1,)).tobytes() != expected(0, 0, 1))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert stream.words(0, 0, (1,)).tobytes() == expected(0, 0, 1)


def test_a_long_draw_under_many_keys_is_that_of_openssl():
    for label, size in [*((str(number), 64) for number in range(200)), ("long", 300_001)]:
        key = hashlib.sha256(f"mpcnet/v1/{label}\0".encode() + ONE).digest()[:16]
        counter = (5 << 64 | 3 << 48).to_bytes(16, "big")
        wanted = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor().update(bytes(8 * size))
        assert Stream(label, ONE).words(5, 3, (size,)).tobytes() == wanted


def test_no_repr_depends_on_the_key():
    shown = (repr([x, vars(x)]) for x in (Stream("test", ONE), Stream("test", TWO)))
    assert len({re.sub("0x[0-9a-f]+", "", text) for text in shown}) == 1
