"""The Newton-Schulz inverses, against NumPy."""

import numpy as np
import pytest
from support.runs import run_program

from mpcnet.ml.glm import inverses
from mpcnet.online.fixed import Fixed


def matrix_of(eigenvalues):
    basis, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(len(eigenvalues),) * 2))
    return basis * eigenvalues @ basis.T, basis


def computed(setup, function, *pairs):
    def program(party):
        shared = [
            Fixed.input(party.engine, 0, x.shape, x, scale, 16 << scale) for x, scale in pairs
        ]
        result = function(*shared)
        return np.ldexp(result.reveal(party.engine.channel.group, "result"), -result.scale)

    return run_program(setup, program).results[0]


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
@pytest.mark.parametrize(("size", "factor"), [(1, 0.25), (12, 1.0), (40, 2e-3)])
def test_a_system_is_solved_in_every_direction(setup, size, factor):
    matrix, basis = matrix_of(factor * np.geomspace(1, 2e-5, size))
    solution = basis.sum(1) * 10
    found = computed(
        setup,
        lambda a, b: inverses.solve(a, inverses.shrinking(a), b, 0),
        (matrix, 40),
        (matrix @ solution / 8, 36),
    )
    np.testing.assert_allclose(8 * found @ basis, 10, rtol=0.012)


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
def test_an_inverse_root_whitens_all_but_the_null_space(setup):
    matrix, _ = matrix_of(np.r_[np.geomspace(8, 1e-4, 17), 0, 0, 0])
    root = computed(setup, lambda a: inverses.inverse_root(a, 20), (matrix, 40))
    expected = np.r_[np.zeros(3), np.ones(17)]
    np.testing.assert_allclose(np.linalg.eigvalsh(root.T @ matrix @ root), expected, atol=0.012)
