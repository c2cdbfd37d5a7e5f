"""Rules for solvers: a gradient costs a solution of the transposed system.

It is the gradient of the exact solution, also where `cg` was stopped early.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpcnet.online.dispatch import gradient
from mpcnet.online.gradients.tools import Recorded, Run
from mpcnet.online.graph import named_rules
from mpcnet.online.ops.operands import as_array
from mpcnet.online.tensor import Tensor

Matrices = Callable[[Any], Any]


def _columns(b: Any) -> tuple[Matrices, Matrices]:
    """Two functions: one turns values shaped like b into matrices, and the other undoes that."""
    if np.ndim(b) == 1:
        return lambda x: x[..., None], lambda x: x[..., 0]
    return lambda x: x, lambda x: x


def _system(a: Any, b: Any, x: Tensor, adjoint: Matrices, finish: Matrices) -> Any:
    """The pulls of a · x = b. `adjoint` gives b's gradient, and a's is -finish(that · xᵀ)."""
    wrap, unwrap = _columns(b)
    pulls = [(a, lambda h: (finish(h @ wrap(x).mT), -1.0)), (b, unwrap)]
    return pulls, lambda g: adjoint(wrap(g))


def _triangle(x: Any, lower: bool, gap: int = 0) -> Any:
    return np.tril(x, -gap) if lower else np.triu(x, gap)


@gradient(np.linalg.solve)
def _solve(run: Run, a: Any, b: Any) -> Recorded:
    x = run(a, b)
    return x, *_system(a, b, x, lambda g: run(as_array(a).mT, g), lambda outer: outer)


@gradient(np.linalg.inv)
def _inv(run: Run, a: Tensor) -> Recorded:
    x = run(a)
    return x, [(a, lambda g: (x.mT @ g @ x.mT, -1.0))]


@gradient(np.linalg.cholesky)
def _cholesky(run: Run, a: Tensor, /, *, upper: bool = False) -> Recorded:
    """The gradient is symmetric, as PyTorch's is."""
    result = run(a, upper=upper)

    def pull(g: Any) -> Any:
        factor, g = (result.mT, g.mT) if upper else (result, g)
        inverse: Any = np.linalg.inv(factor)
        middle = (factor.mT @ g.tril()).tril()
        return inverse.mT @ (middle + middle.tril(-1).mT) @ inverse, 0.5

    return result, [(a, pull)]


@gradient(np.linalg.lstsq)
def _lstsq(run: Run, a: Any, b: Any, rcond: Any = None) -> Recorded:
    results = run(a, b, rcond)
    matrix, (wrap, unwrap) = as_array(a), _columns(b)
    x, (rows, columns) = wrap(results[0]), matrix.shape[-2:]

    def residual() -> Any:
        return wrap(as_array(b)) - matrix @ x

    def to_matrix(pair: tuple[Any, Any]) -> Any:
        g, h = pair
        if rows == columns:
            return h @ x.mT, -1.0
        if rows > columns:
            left, right = x.engine.together(residual, lambda: run(matrix, h)[0])
        else:
            left, right = x.engine.together(lambda: run(matrix.mT, x)[0], lambda: g - matrix.mT @ h)
        return np.concatenate([left, -h], -1) @ np.concatenate([right, x], -1).mT

    def adjoint(g: Tensor) -> tuple[Any, Any]:
        return wrap(g), run(matrix.mT, wrap(g))[0]

    solution: Any = [(a, to_matrix), (b, lambda pair: unwrap(pair[1]))], adjoint
    if rows <= columns:
        return results, {0: solution, 1: ([],)}
    sums = [(a, lambda h: (h @ x.mT, -2.0)), (b, lambda h: (unwrap(h), 2.0))]
    return results, {0: solution, 1: (sums, lambda g: residual() * g[..., None, :])}


def _solve_triangular(
    run: Run,
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    *args: Any,
    **options: Any,
) -> Recorded:
    x, plain = run(a, b, trans, lower, unit_diagonal, *args, **options), trans in (0, "N")
    return x, *_system(
        a,
        b,
        x,
        lambda g: run(a, g, int(plain), lower, unit_diagonal),
        lambda outer: _triangle(outer if plain else outer.mT, lower, int(unit_diagonal)),
    )


def _cho_solve(run: Run, c_and_lower: Any, b: Any, *args: Any, **options: Any) -> Recorded:
    x = run(c_and_lower, b, *args, **options)
    c, lower = c_and_lower

    def finish(outer: Tensor) -> Any:
        both, factor = outer + outer.mT, _triangle(c, lower)
        return _triangle(both @ factor if lower else factor @ both, lower)

    return x, *_system(c, b, x, partial(run, c_and_lower), finish)


def _cg(run: Run, A: Any, b: Any, x0: Any = None, **options: Any) -> Recorded:
    """The backward pass stops as the forward pass does, and opens what that opens."""
    x, info = run(A, b, x0, **options)
    return (x, info), *_system(A, b, x, lambda g: run(A, g, **options)[0], lambda outer: outer)


named_rules.update(solve_triangular=_solve_triangular, cho_solve=_cho_solve, cg=_cg)
