"""A dry run of inputs with a `bound`, and of what is computed from them."""

import numpy as np
import pytest
from support.plans import assert_planned_exactly

from mpcnet.ml import functional as F


@pytest.mark.parametrize("setup", ["replicated", "additive2"])
def test_bounds_are_planned_exactly(setup):
    def program(party):
        x, y = party.input("x", 0, bound=1e-6), party.input("y", 1, bound=1e12)
        return ((x * 1e7).exp() / y + y.var() + (x < y) + F.normalize(y, dim=0)).reveal()

    assert_planned_exactly(setup, program, [{"x": np.array([1e-7, 4e-7])}, {"y": np.ones(2)}])
