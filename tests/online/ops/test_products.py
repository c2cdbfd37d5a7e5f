from functools import partial

import numpy as np
import pytest
from support.numpy_cases import agree, either_side, inspect, narrowed, portion, random_shape, sample
from support.runs import cost, every_protocol

from mpcnet.errors import ShapeError


def _cases(rng):
    batch, (m, k, n) = random_shape(rng)[:2], rng.choice([0, 1, 2, 3, 3, 4], 3).tolist()
    left, right = narrowed(rng, batch), narrowed(rng, batch)
    shapes = [
        (np.matmul, (*left, m, k), (*right, k, n)),
        (np.matmul, (k,), (*right, k, n)),
        (np.matmul, (*left, m, k), (k,)),
        (np.matmul, (k,), (k,)),
        (np.dot, (*left, k), (*right, k, n)),
        (np.dot, (), right),
        (np.inner, (*left, k), (*right, k)),
        (np.outer, left, right),
        (np.vecdot, (*left, k), (*right, k)),
        (np.tensordot, (n, m, k), (m, k, *right)),
        (partial(np.tensordot, axes=0), left, (n,)),
        (partial(np.tensordot, axes=([0, -1], [2, 0])), (m, n, k), (k, 2, m)),
    ]
    cases = [c for f, *pair in shapes for c in either_side(f, *(sample(rng, s) for s in pair))]
    vectors = sample(rng, (*left, 3), "i"), sample(rng, (*right, 3), "f")
    columns = sample(rng, (3, m), "f"), sample(rng, (3, 1), "i")
    return (
        cases + either_side(np.cross, *vectors) + either_side(partial(np.cross, axis=0), *columns)
    )


@every_protocol
def test_random_shapes(setup):
    rng = np.random.default_rng(0)
    agree(setup, portion(setup, [case for _ in range(8) for case in _cases(rng)]))


@every_protocol
def test_integers_are_exact_and_floats_are_close(setup):
    rng = np.random.default_rng(1)
    whole, real = rng.integers(-(2**29), 2**29, (2, 3, 3)), rng.uniform(-500, 500, (2, 3, 3))
    for function in (np.matmul, np.vecdot, np.cross):
        agree(setup, either_side(function, *whole) + either_side(function, *real), 1e-3)


def test_a_sum_of_products_is_truncated_once():
    x = np.ones((64, 3))
    column = x.reshape(-1, 1)  # sums of one product each
    assert cost("replicated", np.cross, x, x) == cost("replicated", np.vecdot, column, column)
    assert cost("replicated", np.vecdot, x, x) == cost("replicated", np.vecdot, x[:, :1], x[:, :1])


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x @ x,
        lambda x: x @ 2,
        lambda x: np.vecdot(x, x[:, :1]),
        lambda x: np.tensordot(x, x.T),
        lambda x: np.cross(x.T, x.T),
        lambda x: np.stack([x] * 2) @ np.stack([x.T] * 3),
    ],
)
def test_shapes_that_do_not_fit(action):
    def check(x):
        with pytest.raises(ShapeError):
            action(x)

    inspect(check, np.ones((2, 3)))
