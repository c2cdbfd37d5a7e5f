"""Trigonometric functions, against NumPy."""

import numpy as np
import pytest
from support.plans import assert_planned_exactly
from support.runs import SETUPS, encoded, error, evaluate, run_program, setups

from mpcnet.errors import RangeError

SIZES = np.geomspace(1e-6, 2e6, 60)
X = encoded(np.r_[0, np.arange(-8, 9) * np.pi / 4, np.linspace(-7, 7, 57), SIZES, -SIZES])


def all_of(x):
    return [np.sin(x), np.cos(x), np.arctan(x), np.arctan2(x, x[::-1])]


@setups(SETUPS, slow=set(SETUPS) - {"emulated", "replicated", "additive2"})
def test_values(setup):
    found = np.array(evaluate(setup, all_of, X))
    assert error(found, all_of(X)) < 4e-6
    assert np.abs(found[:2]).max() <= 1
    assert found[0, 0] == found[2, 0] == 0


@pytest.mark.parametrize(
    ("setup", "options"),
    [
        ("replicated", {"rounding": "nearest"}),
        ("emulated", {"precision": 12}),
        ("emulated", {"precision": 24}),
    ],
)
def test_other_settings(setup, options):
    precision = options.get("precision", 20)
    x = encoded(X[np.abs(X) < 8000], precision) + 0.0  # the sum has no negative zero
    assert (
        error(np.array(evaluate(setup, all_of, x, **options)), all_of(x)) < 2e-6 + 3 / 2**precision
    )


@pytest.mark.parametrize("setup", ["replicated", "additive2"])
@pytest.mark.parametrize("bound", [1e-9, 0.01, 1e12])
def test_any_size(setup, bound):
    def program(party):
        x = party.input("x", owner=0, bound=bound)
        return x.reveal(), [result.reveal() for result in all_of(x)]

    x = np.random.default_rng(0).uniform(-bound, bound, 40)
    if bound > 1:  # revealed floats must hold all of their bits
        x = np.rint(x * 64) / 64
    held, found = run_program(setup, program, [{"x": x}]).results[0]
    assert error(np.array(found), all_of(held)) < 5e-6


def test_integers():
    x = np.array([0, 1, -3, 355, 2**40 + 1, -(2**52) - 1, 2**61])
    found = evaluate("replicated", lambda x: [x.sin(), x.cos(), x[:4].arctan()], x)
    assert error(np.array(found[:2]), [np.sin(x), np.cos(x)]) < 4e-6
    assert error(found[2], np.arctan(x[:4])) < 4e-6


def test_the_axes_public_coordinates_and_no_axis():
    x = np.array([-2.0, -(2**-20), 0, 2**-20, 3])

    def angles(z):
        grids = np.arctan2(z[:, None], x), np.arctan2(x[:, None], z)
        return [*grids, *all_of(z[:0]), np.sin(z[0]), np.arctan(z[0]), np.arctan2(z[0], -1)]

    for found, expected in zip(evaluate("emulated", angles, x), angles(x), strict=True):
        assert error(found, expected) < 4e-6
    with pytest.raises(RangeError, match="infinite"):
        evaluate("emulated", lambda z: np.arctan2(z, np.inf), x)


def test_a_dry_run_counts_exactly():
    def program(party):
        result = sum(all_of(party.input("x", owner=0).requires_grad_())).sum()
        result.backward()
        result.reveal()

    assert_planned_exactly("replicated", program, [{"x": X[:5]}])
