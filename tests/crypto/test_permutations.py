import itertools

import numpy as np

from mpcnet.crypto.permutations import permutations


class Listed:
    """A stream with these words in its slots."""

    def __init__(self, *slots):
        self.slots = slots

    def words(self, serial, slot, shape):
        return np.array(self.slots[slot], np.uint64).reshape(shape)


def test_each_choice_of_remainders_gives_another_permutation():
    choices = list(itertools.product(*(range(size) for size in range(1, 6))))
    found = permutations(Listed(choices), 0, 120, 5) - np.arange(0, 600, 5, np.uint64)[:, None]
    assert sorted(map(tuple, found.tolist())) == list(itertools.permutations(range(5)))


def test_only_a_word_that_would_favour_a_remainder_is_drawn_again():
    top = 2**64 - 1  # 2⁶⁴ is one more than a multiple of 3
    again = permutations(Listed([top, top, top], [top], [top - 1]), 0, 1, 3)
    assert again.tolist() == permutations(Listed([0, 1, (top - 1) % 3]), 0, 1, 3).tolist()
