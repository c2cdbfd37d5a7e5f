"""The swaps of the Fisher-Yates shuffle."""

import numpy as np

from mpcnet.kernels.jit import Words, kernel, writes


@kernel((writes(2),))
def swap_in_turn(choices: Words) -> None:
    """Turn each row of choices, of which entry i is at most i, into a permutation of its places.

    Places are numbered through the whole array. Different choices give different permutations.
    """
    lines, count = choices.shape
    for line in range(lines):
        row = choices[line]
        for place in range(count):
            other = min(np.int64(row[place]), place)
            row[place] = row[other]
            row[other] = line * count + place
