"""Operands, secret or public, and NumPy's rules for their dtypes.

A float tensor's `fixed` is at the engine's precision. Integers and booleans are at scale 0. Where a
float has more bits, as a fitted coefficient does, rearrangements and products read them all.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from mpcnet.errors import RangeError, UnsupportedError
from mpcnet.kernels.bilinear import MULTIPLY, Bilinear
from mpcnet.online import graph
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.tensor import BOOL, FLOAT, INT, DType, Tensor

Operand = Tensor | npt.ArrayLike

_DTYPES = {"b": BOOL, "i": INT, "u": INT, "f": FLOAT}

_INFINITE = np.float64(1e20)  # from here on, a public number is taken for a mask value


def public(value: Any) -> npt.NDArray[Any]:
    """A public operand as an array of real numbers."""
    array = np.asarray(float(value) if type(value) is int and abs(value) >> 63 else value)
    if array.dtype.kind not in _DTYPES:
        raise UnsupportedError(f"secret tensors do not combine with {type(value).__name__}")
    return array


def as_dtype(dtype: Any) -> DType:
    """Which of the three dtypes holds values of this one."""
    if np.dtype(dtype).kind not in _DTYPES:
        raise UnsupportedError(f"a secret tensor cannot have dtype {np.dtype(dtype)}")
    return _DTYPES[np.dtype(dtype).kind]


def dtype_of(*operands: Operand) -> DType:
    """The dtype that holds all the operands."""
    kinds = [(x if isinstance(x, Tensor) else public(x)).dtype.kind for x in operands]
    return FLOAT if "f" in kinds else INT if "i" in kinds or "u" in kinds else BOOL


def engine_of(*operands: Operand) -> Engine:
    for x in operands:
        if isinstance(x, Tensor):
            return x.engine
    raise UnsupportedError("a size, count or axis must be public, not a secret tensor")


def as_array(x: Operand) -> Any:
    """A tensor as it is, and anything else as a public array."""
    return x if isinstance(x, Tensor) else public(x)


def cast(x: Operand, dtype: DType) -> Any:
    """An operand in a dtype, as NumPy converts a value that is assigned to an array."""
    if isinstance(x, Tensor):
        return x if x.dtype == dtype else x.astype(dtype)
    values = public(x)
    if (
        dtype == INT
        and values.dtype.kind in "uf"
        and not (np.abs(values) < np.float64(2**62)).all()
    ):
        raise RangeError("an integer tensor cannot hold NaN, infinity or numbers beyond ±2⁶²")
    return values.astype(dtype, copy=False)


def refuse(**arguments: Any) -> None:
    """Raise if any of these arguments of NumPy's was given."""
    for name, value in arguments.items():
        if value is not None:
            raise TypeError(f"the argument {name!r} is not supported on secret tensors")


def scale_of(engine: Engine, dtype: DType) -> int:
    return engine.precision if dtype == FLOAT else 0


def finite(engine: Engine, operand: Operand, beside: int = 0) -> npt.NDArray[Any]:
    """A public operand, with stand-ins for its mask values: infinities, and sizes from 1e20.

    A stand-in is an ordinary number, eight times beyond both the range and `beside`, which is the
    bound of the secrets that it meets. It is revealed, and compares, as that number.
    """
    values = public(operand)
    if type(operand) is float and abs(operand) < _INFINITE:
        return values
    if values.dtype.kind == "f" and (huge := np.abs(values) >= _INFINITE).any():
        far = np.ldexp(1.0, min(max(beside, engine.top).bit_length() + 3, 61) - engine.precision)
        values = np.where(huge, np.copysign(far, values), values)
    return values


def to_fixed(engine: Engine, operand: Operand, dtype: DType, beside: int = 0) -> Fixed:
    """An operand at the scale of a dtype that holds it. Public mask values are made `finite`."""
    scale = scale_of(engine, dtype)
    if isinstance(operand, Tensor):
        return operand.fixed.rescale(scale)
    return Fixed.public(engine, finite(engine, operand, beside), scale)


def unify(*operands: Operand, engine: Engine | None = None) -> tuple[list[Fixed], DType]:
    """The operands at the scale of their common dtype. If all may be public, name the engine."""
    engine = engine or engine_of(*operands)
    dtype = dtype_of(*operands)
    scale = scale_of(engine, dtype)
    values = [x.precise for x in operands if isinstance(x, Tensor)]
    tops = [x.top << scale >> x.scale for x in values]
    return [to_fixed(engine, x, dtype, max(tops, default=0)) for x in operands], dtype


def real(x: Tensor) -> Fixed:
    """A tensor of any dtype at the engine's precision."""
    return x.fixed.rescale(x.engine.precision)


def is_finer(x: Operand) -> bool:
    return isinstance(x, Tensor) and x.precise.scale > x.engine.precision


def product_of(x: Fixed, y: Fixed, scale: int, operation: Bilinear = MULTIPLY) -> Fixed:
    """The product of tensors' precise values. Only a sum of products may have the normal range."""
    engine = x.engine
    if operation == MULTIPLY or engine.wide or max(x.scale, y.scale) > engine.precision:
        return x.wide_product(y, scale, operation)
    engine.monitor.activities.add("matrix product")
    return x.product(y, scale, operation)


def rearranged(function: Callable[..., Any], *operands: Operand) -> Tensor:
    """A new tensor, each of whose elements is zero or an element of an operand.

    `function` does the picking, on arrays of any dtype, and leaves its arguments unchanged.
    """
    if engine_of(*operands).records and (node := graph.gathered(function, operands)):
        with graph.no_grad():
            return rearranged(function, *operands).snapshot(node)
    if len(operands) == 1 and isinstance(x := operands[0], Tensor):
        return Tensor(x.precise.rearrange(function), x.dtype)
    if all(map(is_finer, operands)):
        first, *rest = (x.precise for x in operands if isinstance(x, Tensor))
        return Tensor(first.linear(function, *rest))
    (first, *rest), dtype = unify(*operands)
    return Tensor(first.linear(function, *rest), dtype)
