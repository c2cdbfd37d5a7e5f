"""The open part of a sort after a shuffle, on values in the clear."""

import math

import numpy as np
import pytest
from scipy.special import logsumexp

from mpcnet.online.functions import insertion


def sort(values, less=np.less):
    sizes, flat = [], values.ravel()

    def counted(first, second):
        sizes.append(len(first))
        return less(flat[first], flat[second])

    return insertion.sort(*values.shape, counted), sizes


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (3, 7), (1, 1024), (40, 1100), (1, 50_000)])
def test_random_lines_are_sorted_in_the_planned_batches(shape):
    values = np.random.default_rng(0).random(shape)
    places, sizes = sort(values)
    np.testing.assert_array_equal(values.ravel()[places], np.sort(values))
    assert sizes == list(insertion.batches(*shape))


def test_too_many_pairs_take_further_batches_of_the_same_size():
    places, sizes = sort(np.arange(1500.0)[None, ::-1])
    np.testing.assert_array_equal(places[0], np.arange(1500)[::-1])
    planned = list(insertion.batches(1, 1500))
    assert len(sizes) > len(planned)
    assert set(sizes) == set(planned)


def test_answers_that_contradict_each_other_still_give_a_permutation():
    rng = np.random.default_rng(1)
    places, _ = sort(np.zeros((3, 2000)), lambda x, _: rng.random(len(x)) < 0.5)
    np.testing.assert_array_equal(np.sort(places), np.arange(6000).reshape(3, -1))


def odds_of_too_many_pairs(lines, start, stop, pairs):
    """Chernoff's bound, as a power of two.

    The gaps' counts are uniform among all with their sum. So they are negatively associated, and
    none is likelier to be large than a geometric count.
    """
    gaps, q = lines * (start + 1), (stop - start) / stop
    best = 0
    for odds in (42, 44, 48):
        most = math.ceil((odds + math.log2(gaps)) / -math.log2(q))
        counts, rates = np.arange(most + 1), np.geomspace(1e-8, 1, 200)[:, None]
        chances = counts * math.log(q) + math.log1p(-q) * (counts < most)
        moments = logsumexp(chances + rates * (counts * (counts - 1) / 2), 1)
        tail = (gaps * moments - rates[:, 0] * pairs).min() / math.log(2)
        best = min(best, np.logaddexp2(tail, -odds))
    return best


@pytest.mark.parametrize("lines", [1, 7, 1000])
@pytest.mark.parametrize("count", [1024, 1500, 6000, 32_769, 10**6, 10**8])
def test_too_many_pairs_are_all_but_impossible(lines, count):
    for start, stop, pairs in insertion.blocks(lines, count):
        if pairs < lines * math.comb(stop - start, 2):
            assert odds_of_too_many_pairs(lines, start, stop, pairs) < -40
