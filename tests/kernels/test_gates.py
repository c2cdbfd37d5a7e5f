"""Boolean polynomials from tables, against NumPy."""

import numpy as np
import pytest
from support.ring import uniform

from mpcnet.kernels import bits, gates

PRODUCTS = np.array([[1, 2], [3, 4], [2, 3]], np.uint64)  # ab, abc and bc
widths = pytest.mark.parametrize("width", [0, 1, 31, 32, 33, 70])


def monomials_of(a, b, c):
    return [a, b, c, a & b, a & b & c, b & c]


@widths
@pytest.mark.parametrize("rows", [0, 3, 6])
def test_the_last_monomials(width, rows):
    planes = uniform((3, width))
    expected = np.array(monomials_of(*planes))[6 - rows :]
    np.testing.assert_array_equal(gates.monomials(planes, PRODUCTS, rows), expected, strict=True)


@widths
@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("first", [False, True])
def test_terms_are_added_up_and_narrow_shares_are_repeated(width, repeats, first):
    public, earlier = uniform((3, repeats * width), 1), uniform((2, repeats * width), 2)
    shared, dealt = uniform((3, width), 3), uniform((3, width), 4)
    ones = ~np.zeros(repeats * width, np.uint64)
    known = [ones, *monomials_of(*public)]
    own = [ones * first, *np.tile(shared, repeats), *np.tile(dealt, repeats), *earlier]
    terms = np.random.default_rng(0).integers(0, [3, 7, 9], (60, 3), np.uint64)
    assert set(terms[:, 2].tolist()) == set(range(9))
    expected = np.zeros((4, repeats * width), np.uint64)  # the last output has no term
    for output, left, right in terms:
        expected[output] ^= known[left] & own[right]
    out = uniform(expected.shape)
    gates.evaluate(public, shared, dealt, earlier, PRODUCTS, terms, first, out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("rows", "size", "into"),
    [
        (1, 0, 3),
        (2, 70, 2),
        (6, 1, 1),
        (1, 6, 6),
        (2, 64, 1),
        (3, 700, 1),
        (1, 6300, 3),
        (3, bits.BLOCK, 1),
        (1, 2 * bits.BLOCK, 2),
        (1, bits.BLOCK, 2),
        (2, bits.BLOCK // 2, 1),
    ],
)
def test_regrouped_planes_keep_their_values_in_order_whatever_their_padding_is(rows, size, into):
    planes, length = uniform((rows, bits.words_for(size))), rows * size // into
    result = bits.regroup(planes, size, into)
    assert result.shape == (into, bits.words_for(length))
    expected = bits.spread(planes, size).reshape(into, length)
    np.testing.assert_array_equal(bits.spread(result, length), expected)
