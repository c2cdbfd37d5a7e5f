"""Functions of a sum m + r, written as inner products of a function of m and a function of r.

m and r are *phases*: words that count 2⁻⁶⁴ of a period. The *features* of r are dealt as shares,
and each party multiplies its shares by the *coefficients* of m. All parties need the very same
coefficients, so only operations whose results IEEE 754 fixes are used, and no library function.
"""

import math

import numpy as np
from numba import types

from mpcnet.kernels.jit import INT, WORD, Words, inline, kernel, reads, writes

CELLS = 4  # of an exponential's period

_TILE = 256
_FLOATS = types.Array(types.float64, 2, "C", readonly=True)
_ROUNDER = 1.5 * 2.0**52  # adding this leaves the nearest integer in a float's low bits
_ROUNDER_BITS = np.float64(_ROUNDER).view(np.uint64)
_ONE_BITS = np.float64(1).view(np.uint64)
_LN2 = 0.6931471805599453
_TAYLOR = tuple(1 / math.factorial(power) for power in range(14))
_TOP, _TWO, _MANTISSA, _EXPONENT = (np.uint64(bits) for bits in (62, 2, 12, 52))


@inline
def _word(value: float) -> np.uint64:
    """The nearest integer, for a value within ±2⁵¹."""
    return np.float64(value + _ROUNDER).view(np.uint64) - _ROUNDER_BITS


@inline
def _centred(phase: np.uint64) -> float:
    """A phase as a fraction of the period, less a half."""
    return float(np.uint64(phase >> _MANTISSA | _ONE_BITS).view(np.float64) - 1.5)


@inline
def _begin(phases: Words, step: int, state: np.ndarray) -> None:
    """Fill the state's rows with the cosine and sine of the phases, and of `step` times those."""
    cosine, sine, across, up = state[0], state[1], state[2], state[3]
    for i in range(phases.size):
        z = _centred(phases[i]) * (math.pi / 2)  # a quarter of the angle, less an eighth of a turn
        square, c, s = -z * z, _TAYLOR[12], _TAYLOR[13]
        for power in (10, 8, 6, 4, 2, 0):
            c, s = c * square + _TAYLOR[power], s * square + _TAYLOR[power + 1]
        s *= z
        c, s = c * c - s * s, 2 * c * s
        cosine[i], sine[i] = s * s - c * c, -2 * c * s
    for i in range(phases.size):
        c, s = cosine[i], sine[i]
        across[i], up[i] = (c, s) if step == 1 else (c * c - s * s, 2 * c * s)


@inline
def _rotate(count: int, state: np.ndarray) -> None:
    cosine, sine, across, up = state[0], state[1], state[2], state[3]
    for i in range(count):
        c, s = cosine[i], sine[i]
        cosine[i], sine[i] = c * across[i] - s * up[i], s * across[i] + c * up[i]


@kernel((reads(), INT, INT, writes(2)))
def harmonics(phases: Words, step: int, scale: int, out: Words) -> None:
    """Features: the cosine and the sine of 1, 1 + step, 1 + 2·step, … times each phase."""
    state, unit = np.empty((4, _TILE)), float(1 << scale)
    for start in range(0, phases.size, _TILE):
        block = phases[start : start + _TILE]
        _begin(block, step, state)
        for row in range(out.shape[0]):
            source, target = state[row % 2], out[row, start:]
            for i in range(block.size):
                target[i] = _word(source[i] * unit)
            if row % 2:
                _rotate(block.size, state)


@kernel((reads(), reads(2), INT, _FLOATS, WORD, writes()))
def add_harmonics(
    phases: Words, features: Words, step: int, weights: np.ndarray, factor: np.uint64, out: Words
) -> None:
    """Add `factor` times the sum of a·cos(k(m + r)) + b·sin(k(m + r)), for each row (a, b)."""
    state, total = np.empty((4, _TILE)), np.empty(_TILE, np.uint64)
    cosine, sine = state[0], state[1]
    for start in range(0, phases.size, _TILE):
        block = phases[start : start + _TILE]
        _begin(block, step, state)
        total[:] = 0
        for row in range(weights.shape[0]):
            a, b = weights[row, 0], weights[row, 1]
            even, odd = features[2 * row, start:], features[2 * row + 1, start:]
            for i in range(block.size):
                c, s = cosine[i], sine[i]
                total[i] += _word(a * c + b * s) * even[i] + _word(b * c - a * s) * odd[i]
            _rotate(block.size, state)
        target = out[start:]
        for i in range(block.size):
            target[i] += total[i] * factor


@inline
def _within_cell(phase: np.uint64, bits: int) -> float:
    """2^(bits · (f - ½)), for the fraction f of its cell at which a phase lies. bits ≤ 12."""
    z, power = _centred(phase << _TWO) * (bits * _LN2 / 16), _TAYLOR[9]
    for degree in (8, 7, 6, 5, 4, 3, 2, 1, 0):
        power = power * z + _TAYLOR[degree]
    for _ in range(4):
        power *= power
    return power


@inline
def _two_to(exponent: int) -> float:
    return float(np.uint64(np.uint64(exponent + 1023) << _EXPONENT).view(np.float64))


@kernel((reads(), INT, INT, writes(2)))
def powers(phases: Words, bits: int, scale: int, out: Words) -> None:
    """Features, for an even number of `bits`: 2^(bits · f) in the row of the phase's cell."""
    values, unit = np.empty(_TILE, np.uint64), _two_to(scale + bits // 2)
    for start in range(0, phases.size, _TILE):
        block = phases[start : start + _TILE]
        for i in range(block.size):
            values[i] = _word(_within_cell(block[i], bits) * unit)
        for cell in range(CELLS):
            target = out[cell, start:]
            for i in range(block.size):
                target[i] = values[i] if block[i] >> _TOP == np.uint64(cell) else np.uint64(0)


@kernel((reads(), reads(2), INT, INT, writes()))
def add_powers(phases: Words, features: Words, bits: int, scale: int, out: Words) -> None:
    """Add 2^(scale + bits · u), where u = m + r counts cells and is from 0 to 3.

    u is the sum of both fractions and a whole number from -1 to 2, which the two cells determine.
    """
    values = np.empty(_TILE)
    for start in range(0, phases.size, _TILE):
        block, target = phases[start : start + _TILE], out[start:]
        for i in range(block.size):
            values[i] = _within_cell(block[i], bits)
        for cell in range(CELLS):
            own = features[cell, start:]
            for i in range(block.size):
                whole = int(np.int64(block[i] >> _TOP) + cell + 1 & CELLS - 1) - 1
                coefficient = _word(values[i] * _two_to(scale + bits // 2 + bits * whole))
                target[i] += coefficient * own[i]
