"""The steps of L-BFGS, in a number of rounds that does not depend on its memory.

A pair is a step s and the change y of the gradient over it, both divided by the root of s·y. So all
pairs are of like size, however close the optimum is. With R the upper triangle of the products
sᵢ·yⱼ, the two loops of the usual recursion are products with R⁻¹ and its transpose, and a new pair
adds one column to R⁻¹. A pair that is too small to be told from rounding becomes zero.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from mpcnet.kernels.bilinear import MATMUL, Bilinear
from mpcnet.ml.glm.scales import COEFFICIENT, DECREMENT
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers
from mpcnet.online.functions.polynomials import scaled_smooth

VECTOR = 30  # the scale of a gradient

_STEP, _CHANGE, _INVERSE, _ROOT, _LENGTH = 18, 23, 20, 24, 20  # scales
_HALF_OCTAVES = range(-32, 30)  # of the curvatures that set the first guess of a step's length
_MOST_PAIRS, _MOST_WORDS = 64, 1 << 22

DOT = Bilinear("multiply", (0,))


def start(engine: Engine, size: int, iterations: int, length: float) -> dict[str, Fixed]:
    """The memory before any step. The first step is `length` times the gradient."""
    pairs = min(max(_MOST_WORDS // size, 4), _MOST_PAIRS, iterations)
    return {
        "steps": Fixed.public(engine, np.zeros((pairs, size)), _STEP),
        "changes": Fixed.public(engine, np.zeros((pairs, size)), _CHANGE),
        "inverse": Fixed.public(engine, np.eye(pairs), _INVERSE),
        "length": Fixed.public(engine, [length], _LENGTH),
    }


def _times(matrix: Fixed, vector: Fixed, scale: int = VECTOR) -> Fixed:
    return matrix.product(vector[:, None], scale, MATMUL)[:, 0]


def _combined(vector: Fixed, matrix: Fixed, scale: int = VECTOR) -> Fixed:
    return vector[None].product(matrix, scale, MATMUL)[0]


def _inverse_root(x: Fixed, least: float) -> Fixed:
    """1 / sqrt(x), and 0 for an x below about `least`."""

    def entry(e: int) -> float:
        return math.sqrt(math.ldexp(1, -e)) if math.ldexp(1, e) >= least else 0

    offset, (factor,), _ = powers.normalize(x, (entry, _ROOT))
    return scaled_smooth(factor, offset, "rsqrt", 1, _ROOT)


def _length(change: Fixed, old: Fixed) -> Fixed:
    """s·y / y·y within a fifth, or the old length if the pair is zero."""
    edges = [math.sqrt(math.ldexp(1, e)) for e in _HALF_OCTAVES]
    lengths = [0, *(0.84 / edge for edge in edges)]
    new, none = change.product(change, None, DOT).by_interval(
        edges, (lengths, _LENGTH), ([1, *[0] * len(edges)], 0)
    )
    return (new + old.product(none)).assume(max(new.bound, old.bound))


def _grown(inverse: Fixed, steps: Fixed, change: Fixed) -> Fixed:
    """R⁻¹ without the oldest pair and with the new one."""
    kept = inverse[1:, 1:]
    column = -_times(kept, _times(steps[1:], change), _INVERSE)

    def join(old: Any, new: Any) -> Any:
        return np.pad(np.column_stack([old, new]), ((0, 1), (0, 0)))

    corner = np.zeros(inverse.shape)
    corner[-1, -1] = 1
    return kept.linear(join, column).plus(corner).assume(max(inverse.bound, column.bound))


def remember(
    memory: dict[str, Fixed], step: Fixed, change: Fixed, least: float, adapts: bool
) -> dict[str, Fixed]:
    """The memory with one more pair. If it `adapts`, so does the first guess of the length."""
    engine, length = step.engine, memory["length"]
    root = _inverse_root(step.wide_product(change, DECREMENT, DOT), least)
    step, change = engine.together(
        partial(step.product, root, _STEP), partial(change.product, root, _CHANGE)
    )
    inverse, length = engine.together(
        partial(_grown, memory["inverse"], memory["steps"], change),
        partial(_length, change, length) if adapts else lambda: length,
    )
    steps, changes = (
        memory[name].linear(lambda old, new: np.concatenate([old[1:], new]), latest[None])
        for name, latest in (("steps", step), ("changes", change))
    )
    return {"steps": steps, "changes": changes, "inverse": inverse, "length": length}


def direction(memory: dict[str, Fixed], gradient: Fixed) -> Fixed:
    """The memory's estimate of Hessian⁻¹ · gradient."""
    steps, changes, inverse = memory["steps"], memory["changes"], memory["inverse"]
    first = _times(inverse, _times(steps, gradient))
    guess = (gradient - _combined(first, changes)).product(memory["length"], VECTOR)
    second = _combined(first - _times(changes, guess), inverse)
    return (guess + _combined(second, steps)).rescale(COEFFICIENT)
