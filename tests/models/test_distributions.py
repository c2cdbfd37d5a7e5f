"""Student's t and the normal distribution, against SciPy."""

import math

import pytest
from scipy import stats

from mpcnet.models import distributions


@pytest.mark.parametrize("freedom", [1, 2, 7, 300, 10**5, 10**8, math.inf])
def test_tails_and_critical_values(freedom):
    for t in (0, 1e-9, -0.3, 1, 1.72, 1.74, -2.5, 8, 30, 1e9):
        expected = 2 * stats.t.sf(abs(t), freedom)
        assert distributions.two_sided(t, freedom) == pytest.approx(expected, rel=1e-5, abs=1e-300)
    expected = stats.t.isf(0.025, freedom)
    assert distributions.critical_value(0.05, freedom) == pytest.approx(expected, rel=1e-6)
