"""The circuits of comparisons and conjunctions, against Python integers, and their layouts."""

import hashlib
import itertools

import numpy as np
import pytest
from support.ring import uniform, unsigned, words

from mpcnet.kernels import bits
from mpcnet.preproc import gates
from mpcnet.preproc.kinds import Comparison

NOTHING = np.empty((0, 1), np.uint64)
THRESHOLDS = [1, 2, 4, 8, 16, 32]  # each has circuits of its own


def top_plane(kind, public, mask):
    """The circuit's output at one party that holds everything."""
    masks = [mask, *(uniform(part.shape, 5) for part in kind.masks()[1:])]
    (digits, *layers), (monomials, *dealt) = kind.layers(), kind.derive(*masks)
    planes = bits.slice_bits(public, kind.low, kind.high, np.zeros(kind.thresholds, np.uint64))
    rows = digits.evaluate(planes.reshape(kind.planes, -1), monomials, NOTHING, NOTHING, True)
    for layer, hiding, own in zip(layers, masks[1:], dealt, strict=True):
        rows = layer.evaluate(rows[layer.opened] ^ hiding, hiding, own, rows, True)
    assert (len(layers), len(rows)) == (kind.depth, 1)
    return bits.spread(rows.reshape(kind.thresholds, -1), kind.size)


def carry_chains(planes):
    """Pairs in which a carry is made at each plane, and runs to the top or stops at one plane."""
    pairs = [(-1, 0), (0, -1)]
    for start, stop in itertools.combinations_with_replacement(range(planes), 2):
        pairs.append((-1 << start ^ (stop > start) << stop, 1 << start))
    left, right = words(pairs).T
    swapped = (left ^ right) & uniform(left.size)
    return [np.concatenate([z ^ swapped, uniform(64, at)]) for at, z in enumerate((left, right))]


@pytest.mark.parametrize(
    "thresholds", [pytest.param(x, marks=[pytest.mark.slow] * (x > 1)) for x in THRESHOLDS]
)
def test_every_comparison_gives_the_top_plane_of_the_sum(thresholds):
    for planes in range(2, 65):
        public, mask = carry_chains(planes)
        expected = (unsigned(public) + unsigned(mask)) >> planes - 1 & 1
        for depth in gates.depths(planes):
            result = top_plane(Comparison(mask.size, 0, planes, thresholds, depth), public, mask)
            assert np.all(result == expected.astype(np.uint64)), (planes, depth)


@pytest.mark.parametrize("depth", range(4))
def test_a_comparison_adds_every_pair_of_numbers(depth):
    public, mask = np.divmod(np.arange(1 << 18, dtype=np.uint64), np.uint64(512))
    result = top_plane(Comparison(mask.size, 0, 9, 1, depth), public, mask)
    np.testing.assert_array_equal(result[0], (public + mask) >> 8 & 1)


def test_only_nine_planes_or_fewer_need_no_round():
    assert [list(gates.depths(planes)) for planes in (9, 10)] == [[0, 1, 2, 3], [1, 2, 3]]


@pytest.mark.parametrize("inputs", range(2, gates.MAX_INPUTS + 1))
def test_a_conjunction_at_every_input_and_mask(inputs):
    numbers = np.divmod(np.arange(1 << 2 * inputs, dtype=np.uint64), np.uint64(1 << inputs))
    x, masks = (bits.slice_bits(z, 0, inputs, words([0]))[:, 0] for z in numbers)
    layer = gates.conjunction(inputs)
    assert len(layer.products) == 2**inputs - inputs - 1
    result = layer.evaluate(x ^ masks, masks, layer.dealt(masks), NOTHING, True)
    np.testing.assert_array_equal(result[0], np.bitwise_and.reduce(x))


def digest(layers):
    tables = [[x.inputs, x.opened.tolist(), x.products.tolist()] for x in layers]
    return hashlib.sha256(repr(tables).encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        ([1, 3, 40], "d7f399191d000a50"),
        pytest.param([0, *THRESHOLDS], "cafb852e7d30a80e", marks=pytest.mark.slow),
    ],
)
def test_the_layouts_of_stored_comparisons(thresholds, expected):
    """A stored item has the monomials in this order. Other circuits need a new kind of item."""
    circuits = (
        gates.comparison(planes, depth, count)
        for count in thresholds
        for planes in range(2, 65, 1 if 0 in thresholds else 4)
        for depth in gates.depths(planes)
    )
    assert digest(itertools.chain.from_iterable(circuits)) == expected


def test_the_layouts_of_stored_conjunctions():
    assert digest(map(gates.conjunction, range(2, gates.MAX_INPUTS + 1))) == "c97f329c72d8d6fd"
