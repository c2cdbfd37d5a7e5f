"""Random programs around the edges of the range, against exact arithmetic."""

import random
from fractions import Fraction

import numpy as np
import pytest
from support.runs import encoded, evaluate

import mpcnet

UNIT = 2.0**-20
NORMAL, WIDE = 2.0**21, 2.0**42
SIZE = 6

exact = np.frompyfunc(Fraction, 1, 1)


class Known:
    """Exact values, how far rounding may move each, and the largest part of a range in use."""

    def __init__(self, values, slack, used, limit=WIDE):
        self.values, self.slack = values, slack
        self.size = np.abs(values).astype(float) + slack
        self.used = max(used, self.size.max() / limit)


def _multiplied(product, limit):
    def step(x, y):
        slack = product(x.size, y.slack) + product(x.slack, y.size) + UNIT
        return Known(product(x.values, y.values), slack, max(x.used, y.used), limit)

    return step


def _linear(function):
    return lambda x, y: Known(
        function(x.values, y.values),
        np.abs(function(x.slack, 0 * y.slack)) + np.abs(function(0 * x.slack, y.slack)),
        max(x.used, y.used),
    )


def _scaled(factor):
    def step(x, y):
        slack = (x.slack + 4e-6 * x.size) * abs(factor) + 8 * UNIT
        return Known(x.values * Fraction(factor), slack, x.used)

    return step


def steps(wide):
    """For each, the function on tensors and the one on what is known."""
    linear = [np.add, np.subtract, lambda x, y: x.sum(0) + y, lambda x, y: np.cumsum(x, 1)]
    return [
        *[(np.multiply, _multiplied(np.multiply, WIDE))] * 3,
        *[(np.matmul, _multiplied(np.matmul, WIDE if wide else NORMAL))] * 2,
        *((function, _linear(function)) for function in linear),
        *((lambda x, y, k=k: x * k, _scaled(k)) for k in (7, -0.3, 1e3, 2.0**-12)),
    ]


def case(seed):
    """A program, its inputs, its options, and what is known of its result.

    The inputs are scaled until the program uses a random part of its range, from 0.1 to 100.
    """
    rng, wide = random.Random(seed), seed % 3 == 0
    code = [
        (rng.choice(steps(wide)), rng.randrange(2 + at), 1 + at) for at in range(rng.randint(1, 4))
    ]
    shapes = np.random.default_rng(seed).uniform(-1, 1, (2, SIZE, SIZE)) ** rng.choice([1, 9])

    def run(side, values):
        for functions, first, second in code:
            values.append(functions[side](values[second], values[first]))
        return values

    goal = rng.choice([0.1, 0.5, 0.89, 0.99, 1.01, 1.5, 2.5, 4, 8, 100])
    low, high = 0.01, NORMAL - 1
    for _ in range(14):
        middle = (low * high) ** 0.5
        arrays = encoded(shapes * middle)
        known = run(1, [Known(exact(x), np.zeros(x.shape), 0) for x in arrays])
        used = max(x.used for x in known)
        low, high = (middle, high) if used < goal else (low, middle)
    options = {"range": "wide" if wide else "normal"}
    return lambda *values: run(0, list(values))[-1], arrays, options, known[-1], used


@pytest.mark.parametrize(
    ("setup", "seeds"),
    [
        ("emulated", range(20)),
        ("replicated", range(40)),
        ("additive2", range(40, 60)),
        ("fantastic4", range(60, 80)),
        *(
            pytest.param(setup, range(100, 100 + count), marks=pytest.mark.slow)
            for setup, count in {
                "replicated": 600,
                "additive3": 150,
                "fantastic4": 150,
                "ot2": 40,
            }.items()
        ),
    ],
    ids=str,
)
def test_a_result_is_right_or_refused_and_never_refused_inside_the_range(setup, seeds):
    refused = 0
    for seed in seeds:
        program, arrays, options, known, used = case(seed)
        try:
            result = evaluate(setup, program, *arrays, **options)
        except mpcnet.RangeError:
            assert used > 0.9, seed
            refused += 1
        else:
            off = np.abs(exact(result) - known.values).astype(float)
            assert (off <= known.slack + 1e-15 * known.size).all(), seed
    assert 0 < refused < len(seeds)
