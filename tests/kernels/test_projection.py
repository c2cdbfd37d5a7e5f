"""Projections against NumPy's own products of words."""

import numpy as np
import pytest
from support.ring import uniform

from mpcnet.kernels.projection import project


@pytest.mark.parametrize("shape", [(2, 21, 37), (1, 9, 1), (3, 16, 32), (0, 5, 2)])
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("block", [5, 19])
def test_each_block_becomes_its_weighted_sums_in_any_layout(shape, axis, block):
    values, weights = uniform(shape), uniform((3, block), 1)
    doubled = values.repeat(2, 2)
    for array in values, np.asfortranarray(values), doubled[..., ::2], values[:, ::-1]:
        lines = np.moveaxis(array, axis, -1)
        pieces = (lines[..., at : at + block] for at in range(0, shape[axis], block))
        sums = np.concatenate([x @ weights[:, : x.shape[-1]].T for x in pieces], -1)
        assert np.array_equal(project(array, axis, weights), np.moveaxis(sums, -1, axis))


@pytest.mark.parametrize("word", [0, 7])
def test_one_repeated_word(word):
    weights = uniform((2, 4))
    sums = project(np.broadcast_to(np.uint64(word), (1, 4, 3)), 1, weights)
    assert np.array_equal(sums[0], weights @ np.full((4, 3), word, np.uint64))
