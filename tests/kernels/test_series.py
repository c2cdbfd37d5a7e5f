"""Features and coefficients of series, against NumPy, and their bits on this host."""

import hashlib

import numpy as np
import pytest
from support.ring import EDGES, RING, uniform, unsigned, words

from mpcnet.kernels import series

PHASES = np.concatenate([words(EDGES), uniform(600)])
WEIGHTS = np.array([[0.75, -0.5], [0, 0.25], [-0.125, 0]])


def turns(phases):
    return np.array(unsigned(phases), float) / RING


def harmonics(phases, step, scale, count):
    out = np.empty((2 * count, phases.size), np.uint64)
    series.harmonics(phases, step, scale, out)
    return out


def powers(phases, bits, scale):
    out = np.empty((series.CELLS, phases.size), np.uint64)
    series.powers(phases, bits, scale, out)
    return out


def every_pair(left, right):
    return np.repeat(left, right.size), np.tile(right, left.size)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(("scale", "count"), [(0, 1), (22, 64), (29, 21)])
def test_harmonics_are_rounded_to_the_nearest(step, scale, count):
    multiples = np.arange(1, 1 + step * count, step, np.uint64)[:, None] * PHASES
    angles = 2 * np.pi * turns(multiples)
    expected = np.stack([np.cos(angles), np.sin(angles)], 1).reshape(2 * count, -1) * 2.0**scale
    assert np.abs(harmonics(PHASES, step, scale, count).view(np.int64) - expected).max() < 0.55


@pytest.mark.parametrize("step", [1, 2])
def test_shares_of_harmonics_give_a_series_of_the_sum(step):
    masked, mask = every_pair(PHASES[:40], PHASES[:40])
    share, out = uniform((6, mask.size), 1), np.full(mask.size, 1 << 50, np.uint64)
    for own in (share, harmonics(mask, step, 28, 3) - share):
        series.add_harmonics(masked, own, step, WEIGHTS * 2.0**29, np.uint64(4), out)
    angles = 2 * np.pi * np.outer(turns(masked + mask), 1 + step * np.arange(3))
    expected = np.cos(angles) @ WEIGHTS[:, 0] + np.sin(angles) @ WEIGHTS[:, 1] + 2.0**-9
    assert np.abs(out.view(np.int64) / 2.0**59 - expected).max() < 2.0**-27


@pytest.mark.parametrize("bits", [2, 6, 12])
def test_a_power_stands_in_the_row_of_its_cell(bits):
    cell, fraction = PHASES >> np.uint64(62), np.array(unsigned(PHASES) % (1 << 62), float) / 2**62
    result, expected = powers(PHASES, bits, 21), 2 ** (21 + bits * fraction)
    assert np.array_equal(result != 0, np.arange(series.CELLS)[:, None] == cell)
    assert np.all(np.abs(result.sum(0) - expected) < 0.5 + expected * 2e-11)


@pytest.mark.parametrize(("bits", "features", "scale"), [(2, 28, 28), (12, 21, 5)])
def test_shares_of_powers_give_the_power_of_the_sum_in_three_cells(bits, features, scale):
    totals = np.concatenate([words([3 * 2**62 - 1]), PHASES[PHASES < 3 << 62][:40]])
    total, mask = every_pair(totals, PHASES[:40])
    share, out = uniform((series.CELLS, mask.size), 1), np.zeros(mask.size, np.uint64)
    for own in (share, powers(mask, bits, features) - share):
        series.add_powers(total - mask, own, bits, scale, out)
    expected = 2 ** (features + scale + bits * series.CELLS * turns(total))
    allowed = expected * 2.0 ** -(features + 1) * 1.01 + 2.0 ** (features + bits - 1)
    assert np.all(np.abs(out - expected) <= allowed)


def test_no_phases():
    none = words([])
    series.add_harmonics(none, harmonics(none, 1, 20, 3), 1, WEIGHTS, np.uint64(1), none)
    series.add_powers(none, powers(none, 2, 20), 2, 20, none)
    assert harmonics(none, 1, 20, 3).shape == (6, 0)


def outputs(kernel):
    """Results with so many bits that another rounding of any float shows."""
    phases = np.arange(300, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    waves, cells = np.empty((6, 300), np.uint64), np.empty((4, 300), np.uint64)
    totals = np.zeros((2, 300), np.uint64)
    kernel("harmonics")(phases, 2, 50, waves)
    kernel("powers")(phases, 12, 38, cells)
    kernel("add_harmonics")(phases, waves, 1, WEIGHTS * 2.0**50, np.uint64(1), totals[0])
    kernel("add_powers")(phases, cells, 2, 44, totals[1])
    return np.concatenate([waves, cells, totals]).astype("<u8")


def test_compiled_kernels_round_every_operation_as_python_does():
    """A fused multiply-add, or a sum in another order, would give parties other coefficients."""
    with np.errstate(over="ignore"):
        interpreted = outputs(lambda name: getattr(series, name).__wrapped__)
    np.testing.assert_array_equal(outputs(lambda name: getattr(series, name)), interpreted)


def test_every_host_gets_the_same_bits():
    result = outputs(lambda name: getattr(series, name))
    assert hashlib.sha256(result.tobytes()).hexdigest()[:16] == "5843091df59ad662"
