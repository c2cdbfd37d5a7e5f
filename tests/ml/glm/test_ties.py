"""Sums over secret groups of tied keys, against NumPy."""

import numpy as np
import pytest
from support.runs import evaluate

from mpcnet.ml.glm.ties import Ties
from mpcnet.online import Tensor


@pytest.mark.parametrize(
    ("setup", "rows", "distinct"),
    [
        *(("emulated", rows, distinct) for rows in (1, 16, 17, 300) for distinct in (1, 3, 1000)),
        ("emulated", 4100, 5),
        ("replicated", 300, 20),
        ("additive2", 300, 20),
    ],
)
def test_the_sums_before_and_through_each_group(setup, rows, distinct):
    rng = np.random.default_rng(rows)
    keys, x = np.sort(rng.integers(distinct, size=rows)), rng.integers(-99, 99, (rows, 2))

    def sums(keys, x):
        return [Tensor(each) for each in Ties(keys.fixed).sums(x.fixed)]

    before, through = evaluate(setup, sums, keys, x * 1.0)
    np.testing.assert_array_equal(before, (keys[:, None] > keys) @ x)
    np.testing.assert_array_equal(through, (keys[:, None] >= keys) @ x)
