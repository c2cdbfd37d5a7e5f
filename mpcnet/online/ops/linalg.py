"""`numpy.linalg`'s solvers. A public operand is computed on like a secret one.

Inverting it in floating point would be quicker, but hosts may round that differently.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpcnet.errors import RangeError, ShapeError, UnsupportedError
from mpcnet.online.dispatch import implements
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import EDGE, Fixed
from mpcnet.online.functions import cholesky as factoring
from mpcnet.online.functions import solving
from mpcnet.online.functions.wide import transposed
from mpcnet.online.ops.operands import Operand, engine_of, public
from mpcnet.online.tensor import Tensor

_PUBLIC_BITS = 46  # of a public operand's largest entry


def operand(engine: Engine, x: Operand) -> Fixed:
    """A tensor at its own scale, or public values at one that suits their size."""
    if isinstance(x, Tensor):
        return x.precise
    values = public(x).astype(np.float64)
    if not np.isfinite(values).all():
        raise RangeError("a public operand is NaN or infinite")
    exponent = math.frexp(np.abs(values).max(initial=0))[1]
    return Fixed.public(engine, values, min(max(_PUBLIC_BITS - exponent, 0), 120))


def square(name: str, a: Fixed) -> Fixed:
    if len(a.shape) < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{name} needs a square matrix or a stack of them, not shape {a.shape}")
    return a


def with_axes(x: Fixed, count: int) -> Fixed:
    return x.reshape((1,) * (count - len(x.shape)) + x.shape)


def _zeros(engine: Engine, shape: tuple[int, ...]) -> Fixed:
    return Fixed.public(engine, np.zeros(shape), engine.precision)


def system(name: str, a: Fixed, b: Fixed, solver: Callable[[Fixed, Fixed], Fixed]) -> Tensor:
    """solver(a, b) with b as matrices. As in NumPy, b is a vector only if it has one axis."""
    if len(a.shape) < 2:
        raise ShapeError(f"{name} needs a matrix or a stack of them, not shape {a.shape}")
    vector = len(b.shape) == 1
    right = b[:, None] if vector else b
    if not b.shape or right.shape[-2] != a.shape[-2]:
        raise ShapeError(
            f"{name} got a matrix of shape {a.shape} and a right-hand side of shape {b.shape}, "
            f"which must be ({a.shape[-2]},) or (..., {a.shape[-2]}, k)"
        )
    try:
        batch = np.broadcast_shapes(a.shape[:-2], right.shape[:-2])
    except ValueError:
        raise ShapeError(
            f"{name} cannot broadcast the leading axes of {a.shape} and {b.shape}"
        ) from None
    if 0 in a.shape or 0 in right.shape:
        x = _zeros(a.engine, (*batch, a.shape[-1], right.shape[-1]))
    else:
        x = solver(with_axes(a, len(batch) + 2), with_axes(right, len(batch) + 2))
    return Tensor(x[..., 0] if vector else x)


@implements(np.linalg.solve)
def solve(a: Operand, b: Operand) -> Tensor:
    engine = engine_of(a, b)
    return system("solve", square("solve", operand(engine, a)), operand(engine, b), solving.solve)


@implements(np.linalg.inv)
def inv(a: Tensor) -> Tensor:
    identity = Fixed.public(a.engine, np.eye(square("inv", a.precise).shape[-1]), 0)
    return system("inv", a.precise, identity, solving.solve)


@implements(np.linalg.lstsq)
def lstsq(a: Operand, b: Operand, rcond: Any = None) -> tuple[Tensor, Tensor, int, None]:
    """The solution, the sums of squared residuals, the full rank, and None for singular values."""
    if rcond is not None and rcond > 1 / solving.CONDITION:
        raise UnsupportedError(
            "lstsq cannot drop small singular values: leave rcond out, and add a ridge term"
        )
    engine = engine_of(a, b)
    left, right = operand(engine, a), operand(engine, b)
    sums = _zeros(engine, (0,))

    def solver(a: Fixed, b: Fixed) -> Fixed:
        nonlocal sums
        if a.shape[-2] <= a.shape[-1]:
            return solving.solve(a, b)
        x, total = solving.least_squares(a, b)
        sums = total[..., 0, :]
        return x

    x = system("lstsq", left, right, solver)
    # The sums are claimed only if they are used, since the solution does not depend on them.
    checked = Tensor.deferred(engine, sums.shape, lambda: sums.within(solving.RESIDUALS, EDGE))
    return x, checked, min(left.shape[-2:]), None


@implements(np.linalg.cholesky)
def cholesky(a: Tensor, /, *, upper: bool = False) -> Tensor:
    matrix = square("cholesky", a.precise)
    if not a.size:
        return Tensor(_zeros(a.engine, a.shape))
    if upper:
        return Tensor(transposed(factoring.cholesky(transposed(matrix))))
    return Tensor(factoring.cholesky(matrix))
