import operator

import numpy as np
import pytest
from support.numpy_cases import agree, either_side, inspect, narrowed, portion, random_shape, sample
from support.runs import cost, evaluate, every_protocol

from mpcnet.errors import RangeError, UnsupportedError

ORDERS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
BINARY = [*ORDERS, np.logical_and, np.logical_or, np.logical_xor, np.maximum, np.minimum]
LARGEST = 2**62 - 1


def _pair(rng, kind=None):
    shape = random_shape(rng)
    return [sample(rng, narrowed(rng, shape), kind) for _ in range(2)]


@every_protocol
def test_random_operands(setup):
    rng = np.random.default_rng(0)
    cases = portion(setup, [case for f in BINARY * 4 for case in either_side(f, *_pair(rng))])
    for function in (*BINARY, operator.and_, operator.or_, operator.xor):
        cases += either_side(function, np.array([[False], [True]]), np.array([False, True]))
    for kind in "bif":
        cases += [(lambda x: (abs(x), np.fabs(x), np.logical_not(x)), sample(rng, 9, kind))]
    agree(setup, [*cases, (operator.invert, np.array([True, False]))])


@every_protocol
def test_where(setup):
    rng = np.random.default_rng(1)

    def case():
        shape = random_shape(rng)
        c, x, y = arrays = [sample(rng, narrowed(rng, shape)) for _ in range(3)]

        def run(secret_c, secret_x, secret_y):
            choices = [
                (p, q, r) for p in (secret_c, c) for q in (secret_x, x) for r in (secret_y, y)
            ]
            return [np.where(*choice) for choice in choices[:-1]]

        return run, *arrays

    agree(setup, portion(setup, [case() for _ in range(20)]))


@every_protocol
def test_any_public_bound_compares_as_in_python(setup):
    bounds = [0, 2.5, -2.5, 1e-9, -1e-9, 1e13, 2**62, -1e300, np.inf, -np.inf, 10**30]
    bounds += [LARGEST, np.uint64(2**64 - 1), np.int64(-(2**63)), np.float32(3)]
    for values in (
        np.array([-LARGEST, -3, -2, 0, 2, 3, LARGEST - 1, LARGEST]),
        np.array([-128, 0, 2, 127], np.int8),
        np.array([-2e6, -2.5, -(2.0**-20), 0, 2.0**-20, 2.5, 2e6]),
        np.array([False, True]),
    ):
        found = evaluate(
            setup, lambda x: np.stack([f(x, b) for f in ORDERS for b in bounds]), values
        )
        exact = [b.item() if isinstance(b, np.generic) else b for b in bounds]
        expected = [[f(x, b) for x in values.tolist()] for f in ORDERS for b in exact]
        assert found.tolist() == expected


@every_protocol
def test_the_ends_of_the_range(setup):
    def run(x):
        y = x[:, None]
        return [*(f(x, y) for f in BINARY), np.where(x < y, x, y), abs(x), np.maximum(x, 0)]

    ends = np.array([-LARGEST, -1, 0, LARGEST]), np.array([-1, 0, 1]) * (2.0**21 - 2.0**-20)
    agree(setup, [(run, values) for values in ends])


def test_a_public_float_is_rounded_like_an_input():
    agree("emulated", [(lambda x: [f(x, 0.1) for f in ORDERS], np.array([0.1, 0.3]))])


@every_protocol
def test_infinities_as_masks_and_bounds(setup):
    def run(x):
        keep = np.array([True, False, True, False])
        written = x.copy()
        written[~keep] = -np.inf
        masked = [
            written,
            np.where(keep, x, -np.inf),
            np.where(x < 0, x, np.finfo(np.float32).min),
            x + np.where(keep, 0, -np.inf),
            x + np.where(x > 0, -np.inf, 0),
        ]
        return [
            *(y.max() for y in masked),
            *(y.argmax() for y in masked),
            np.where(keep, np.inf, x).min(),
            np.maximum(x, -np.inf),
            np.minimum(np.inf, x),
            np.maximum(np.full_like(x, -np.inf), x),
        ]

    agree(setup, [(run, np.array([-2e6, 2e6, -1.5e6, 3]))])


def test_bounds_stay_tight():
    def check(x):
        assert np.maximum(x, -np.inf).fixed.bound == np.minimum(x, 1e9).fixed.bound == x.fixed.bound
        assert np.where(x > 0, 3, -5).fixed.bound == 5

    inspect(check, np.ones(2))


def test_rounds_and_free_choices():
    x = np.ones(64)
    assert cost("replicated", lambda x: x > 0, x) == cost("replicated", lambda x: x < 0, x)
    assert cost("replicated", lambda c: np.where(c, 1.5, -np.inf), x > 0) == (0, 0)
    assert cost("replicated", lambda a, b: a == b, x > 0, x > 0)[0] == 1


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: x < np.nan, RangeError, "NaN"),
        (lambda x: np.maximum(x, np.nan), RangeError, "NaN"),
        (lambda x: np.where(x > 0, x, 1e13), RangeError, "beyond"),
        (np.where, UnsupportedError, "both choices"),
        (lambda x: x & 1, UnsupportedError, "booleans only"),
        (lambda x: x.masked_fill(x, 0), UnsupportedError, "boolean mask"),
    ],
)
def test_refusals(action, error, message):
    def check(x):
        with pytest.raises(error, match=message):
            action(x)

    inspect(check, np.ones(2))
