"""The fused steps, played for all parties at once, against Python integers."""

import numpy as np
import pytest
from support.ring import EDGES, RING, fitting, same, uniform, unsigned, words

from mpcnet.kernels import bits, shares

sizes = pytest.mark.parametrize("size", [0, 1, 67])


def numbers(count, *shape):
    return [unsigned(uniform(shape, seed)) for seed in range(count)]


def halves(value, seed):
    first = uniform(value.shape, 100 + seed)
    return first, words(value) - first


def cases(shift):
    """Values and masks, where either the mask or the masked value is at an edge."""
    values = [0, 1, -1, -1 << 62, (1 << 62) - 1, -1 << shift, (1 << shift) - 1, *fitting(63, 3)]
    edges = [*EDGES, 1 << shift, (1 << shift) - 1, *unsigned(uniform(3))]
    pairs = [(x, mask % RING) for x in values for e in edges for mask in (e, x - e, e - x)]
    return np.array(pairs, object).T


@sizes
@pytest.mark.parametrize(("mix", "factor"), [(2, 1), (-1, -2)])
def test_mixed_product(size, mix, factor):
    x0, x1, y0, y1, start = numbers(5, size)
    out = words(start)
    shares.add_mixed_product(*map(words, (x0, x1, y0, y1)), *words([mix, factor]), out)
    same(out, start + factor * (x0 + mix * x1) * (y0 + mix * y1))


@sizes
def test_beaver_product(size):
    x, y, a, b = numbers(4, size)
    a_, b_, out = halves(a, 0), halves(b, 1), halves(a * b, 2)
    for party in (0, 1):
        shares.add_beaver(a_[party], b_[party], words(x - a), words(y - b), party == 0, out[party])
    same(sum(out), x * y)


@sizes
def test_adding_a_multiple(size):
    x, y = numbers(2, size)
    shares.add_multiple(words(x), words(y), *words([-2]), out := uniform(size))
    same(out, x - 2 * y)


@pytest.mark.parametrize(
    ("shift", "size"), [*((x, 0) for x in range(1, 63)), (21, 9001), (40, 8192)]
)
def test_truncation_of_a_masked_value_and_its_mask(shift, size):
    x, mask = (np.resize(each, size or len(each)) for each in cases(shift))
    masked = words(x - mask)
    kept, pad0, pad1, top0 = (uniform(x.shape, seed) for seed in range(4))
    top1, sent0, sent1 = uniform((3, bits.words_for(len(x) * shift)))
    skip, top0 = (32, pad0) if shift <= 32 else (0, top0)
    rest = pad1.copy()
    shares.shift_mask(words(mask), kept, pad0, top0, shift, skip, rest, top1)
    assert np.array_equal(top1, bits.pack(words((mask >> 63) - (unsigned(top0) >> skip)), shift))
    shares.add_wrap(masked, top0, 64, skip, shift, pad0, sent0)
    shares.add_wrap(masked, top1, shift, 0, shift, pad1, sent1)
    for result, theirs in (pad0.copy(), sent1), (pad1.copy(), sent0):
        shares.shift_masked(masked, theirs, shift, result)
        same(result + kept + rest, (x - mask >> shift) - (-mask >> shift))
    assert np.array_equal(sent0, bits.pack(pad0, shift))


@pytest.mark.parametrize("shift", range(1, 63))
def test_truncation_of_an_opened_value(shift):
    x, mask = cases(shift)
    high, top = halves(mask >> shift, 0), halves(mask >> 63, 1)
    for party in (0, 1):
        short = words(unsigned(top[party]) % (1 << shift))
        shares.shift_opened(words(x + mask), short, shift, party == 0, high[party])
    same(sum(high), (x + mask >> shift) - (mask >> shift))


@sizes
def test_unmasking_bits(size):
    bit, coin = (value & 1 for value in numbers(2, size))
    out = halves(coin, 0)
    for party in (0, 1):
        shares.unmask_bits(words(bit ^ coin), party == 0, out[party])
    same(sum(out), bit)


def plane(values):
    return bits.slice_bits(words(values), 0, 1, words([0]))[0, 0]


@pytest.mark.parametrize("size", [0, 1, 67, 2 * bits.BLOCK + 70])
@pytest.mark.parametrize("adds_masked", [False, True])
def test_selection(size, adds_masked):
    bit, coin = (value & 1 for value in numbers(2, size))
    x, mask = numbers(2, 3, size)
    shares.multiply_by_bits(plane(coin), product := words(mask))
    same(product, coin * mask)
    coins, out = halves(coin, 0), halves(coin * mask, 2)
    own, masked = halves(mask if adds_masked else x, 1), words(x - mask)
    for party in (0, 1):
        adds = adds_masked and party == 0
        shares.finish_select(plane(bit ^ coin), coins[party], masked, own[party], adds, out[party])
    same(sum(out), bit * x)


def test_signed_words_and_a_read_only_result_are_refused():
    values, frozen = uniform(3), uniform(3)
    frozen.flags.writeable = False
    with pytest.raises(TypeError):
        shares.add_multiple(values.view(np.int64), values, values[0], values.copy())
    with pytest.raises(TypeError):
        shares.add_multiple(values, values, values[0], frozen)
