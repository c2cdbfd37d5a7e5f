"""Comparisons, logic, and choices between secrets.

Floats are compared as encoded. A public number is rounded as an input would be, so a secret 0.1
equals 0.1, but never to zero, so a secret 0 is below 1e-9. Integers are compared exactly with any
public number. A public NaN is an error.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from mpcnet.errors import RangeError, UnsupportedError
from mpcnet.online.dispatch import implements
from mpcnet.online.fixed import CAPACITY, Fixed, Integers, encode
from mpcnet.online.functions import exact
from mpcnet.online.ops import masks
from mpcnet.online.ops.operands import (
    Operand,
    bound_of,
    cast,
    dtype_of,
    finite,
    is_finer,
    is_masked,
    public,
    rearranged,
    to_fixed,
    unify,
)
from mpcnet.online.protocols.base import Bits
from mpcnet.online.tensor import BOOL, FLOAT, Tensor


def _boolean(x: Fixed, bits: Bits) -> Tensor:
    return Tensor(Fixed.from_bits(x.engine, bits)[0], BOOL)


def _clamped(values: Any, edge: Any) -> Any:
    return np.asarray(np.maximum(np.minimum(values, edge), -edge))


def neighbours(x: Tensor, operand: Operand) -> tuple[Integers, Integers]:
    """The integers of x's scale just below and above public numbers, cut back to just outside x."""
    scale, edge = x.precise.scale, x.precise.bound + 1
    if type(operand) is int:
        integer = np.array(max(-edge, min(operand << scale, edge)))
        return integer, integer
    values = public(operand)
    if values.dtype.kind != "f" and not scale:
        wide = np.minimum(values, np.uint64(edge)) if values.dtype.kind == "u" else values
        floor = ceiling = wide.astype(np.int64)
    else:
        if np.isnan(values).any():
            raise RangeError("a public operand is NaN")
        limit = np.ldexp(1.0, 62 - scale)
        units = np.ldexp(_clamped(values.astype(np.float64), limit), scale)
        if x.dtype == FLOAT:
            units = np.where(np.abs(units) > 0.5, np.rint(units), units)
        floor, ceiling = np.floor(units).astype(np.int64), np.ceil(units).astype(np.int64)
    return _clamped(floor, edge), _clamped(ceiling, edge)


def _beyond(x: Tensor, integers: Integers) -> Fixed:
    """x less public integers, in units of its last place."""
    share = x.engine.protocol.constant(integers.view(np.uint64))
    bound = int(np.abs(integers).max(initial=0))
    return x.precise.gap(Fixed(x.engine, share, 0, bound)).shifted(x.precise.scale)


def _difference(x: Tensor, y: Tensor) -> Fixed:
    """Integers with the sign of x - y."""
    if x.precise.scale < y.precise.scale:
        return -_difference(y, x)
    if is_finer(x) and bound_of(y) * 2**x.precise.scale > CAPACITY:
        return exact.difference(x.precise, y.precise)
    (left, right), _ = unify(x, y)
    return left.gap(right).shifted(left.scale)


@implements(np.less)
@masks.in_comparison
def less(x: Operand, y: Operand) -> Tensor:
    if not isinstance(x, Tensor):
        assert isinstance(y, Tensor)
        difference = -_beyond(y, neighbours(y, x)[0])
    elif isinstance(y, Tensor):
        difference = _difference(x, y)
    else:
        difference = _beyond(x, neighbours(x, y)[1])
    return _boolean(difference, difference.negative())


@implements(np.greater)
def greater(x: Operand, y: Operand) -> Tensor:
    return less(y, x)


@implements(np.greater_equal)
def greater_equal(x: Operand, y: Operand) -> Tensor:
    return logical_not(less(x, y))


@implements(np.less_equal)
def less_equal(x: Operand, y: Operand) -> Tensor:
    return logical_not(less(y, x))


@implements(np.equal)
@masks.in_comparison
def equal(x: Operand, y: Operand) -> Tensor:
    if dtype_of(x, y) == BOOL:
        return logical_not(logical_xor(x, y))
    if not isinstance(x, Tensor):
        x, y = y, x
    assert isinstance(x, Tensor)
    if isinstance(y, Tensor):
        difference = _difference(x, y)
    else:
        floor, ceiling = neighbours(x, y)
        difference = _beyond(x, np.where(floor == ceiling, floor, x.precise.bound + 1))
    below = difference.below([0, 1])
    return _boolean(difference, below[:1] ^ below[1:])


@implements(np.not_equal)
def not_equal(x: Operand, y: Operand) -> Tensor:
    return logical_not(equal(x, y))


@implements(np.logical_not)
def logical_not(x: Tensor) -> Tensor:
    if x.dtype != BOOL:
        return equal(x, 0)
    return Tensor((-x.precise).plus(1).assume(1), BOOL)


def _truths(x: Operand, y: Operand) -> tuple[Fixed, Fixed, Fixed]:
    """The truth values of x, of y, and of both."""
    p, q = (cast(z, BOOL) for z in ((x, y) if isinstance(x, Tensor) else (y, x)))
    both = p.fixed.product(q.fixed) if isinstance(q, Tensor) else p.fixed.times(q)
    return p.fixed, to_fixed(p.engine, q, BOOL), both


@implements(np.logical_and)
def logical_and(x: Operand, y: Operand) -> Tensor:
    return Tensor(_truths(x, y)[2], BOOL)


@implements(np.logical_or)
def logical_or(x: Operand, y: Operand) -> Tensor:
    left, right, both = _truths(x, y)
    return Tensor((left + right - both).assume(1), BOOL)


@implements(np.logical_xor)
def logical_xor(x: Operand, y: Operand) -> Tensor:
    left, right, both = _truths(x, y)
    return Tensor((left + right - both - both).assume(1), BOOL)


def _on_booleans(bitwise: np.ufunc, logical: np.ufunc) -> None:
    @implements(bitwise)
    def run(*operands: Operand) -> Tensor:
        if dtype_of(*operands) != BOOL:
            raise UnsupportedError(f"{bitwise.__name__} is supported on booleans only")
        result: Tensor = logical(*operands)
        return result


_on_booleans(np.bitwise_and, np.logical_and)
_on_booleans(np.bitwise_or, np.logical_or)
_on_booleans(np.bitwise_xor, np.logical_xor)
_on_booleans(np.invert, np.logical_not)


@implements(np.where)
@masks.in_choice
def where(condition: Operand, x: Any = None, y: Any = None) -> Tensor:
    """Both choices are needed. A public infinity becomes a number far beyond the range."""
    if x is None or y is None:
        raise UnsupportedError("where needs both choices: a secret's places cannot be listed")
    holds = cast(condition, BOOL)
    if not isinstance(holds, Tensor):
        return rearranged(partial(np.where, holds.copy()), x, y)
    engine = holds.engine
    (first, second), dtype = unify(x, y, engine=engine)
    if isinstance(x, Tensor) or isinstance(y, Tensor):
        gap = first.gap(second)
        step = holds.fixed.product(gap, bound=gap.bound)
    else:
        words = [encode(finite(engine, z), first.scale)[0].view(np.uint64) for z in (x, y)]
        step = holds.fixed.rearrange(partial(np.multiply, np.subtract(*words)))
    return Tensor(second.toward(first, step), dtype)


@implements("masked_fill")
def masked_fill(x: Tensor, mask: Operand, value: Operand) -> Tensor:
    """PyTorch's, with a public or secret mask and value. `-inf` works before softmax and max."""
    if dtype_of(mask) != BOOL:
        raise UnsupportedError("masked_fill needs a boolean mask")
    return where(mask, cast(value, x.dtype), x)


def rivals(x: Tensor, y: Operand, sign: int) -> list[Fixed]:
    """Operands of a maximum, or with a sign of -1 a minimum.

    A public number that never wins is cut back to just outside x, which keeps the comparison short.
    """
    if isinstance(y, Tensor) and (is_masked(x) or is_masked(y)):
        return [masks.beyond(x, y), masks.beyond(y, x)]
    if not isinstance(y, Tensor) and dtype_of(x, y) == FLOAT:
        unit = math.ldexp(1, -max(x.precise.scale, x.engine.precision))
        edge = min(float(bound_of(x)) * (1 + 2**-20) + unit, (CAPACITY - 1023) * unit)
        y = sign * np.maximum(sign * public(y).astype(np.float64), -edge)
    return unify(x, y)[0]


def _extreme(x: Operand, y: Operand, sign: int) -> Tensor:
    """The greater of the two, or with a sign of -1 the lesser."""
    if not isinstance(x, Tensor):
        x, y = y, x
    assert isinstance(x, Tensor)
    dtype = dtype_of(x, y)
    if dtype == BOOL:
        return logical_or(x, y) if sign > 0 else logical_and(x, y)
    first, second = rivals(x, y, sign)
    bound = max(first.bound, second.bound)
    if not isinstance(y, Tensor):  # a public number that never wins does not widen the result
        values = public(y)
        reach = values.max(initial=0) if sign > 0 else values.min(initial=0)
        if abs(float(reach)) < math.ldexp(second.bound, -second.scale):
            bound = max(first.bound, encode(reach, second.scale)[1])
    result = first.maximum(second) if sign > 0 else -(-first).maximum(-second)
    return Tensor(result.assume(bound), dtype)


@implements(np.maximum, np.fmax)
def maximum(x: Operand, y: Operand) -> Tensor:
    return _extreme(x, y, 1)


@implements(np.minimum, np.fmin)
def minimum(x: Operand, y: Operand) -> Tensor:
    return _extreme(x, y, -1)


@implements(np.absolute)
def absolute(x: Tensor) -> Tensor:
    return Tensor(
        x.precise if x.dtype == BOOL else x.precise.negate_where(x.precise.negative()), x.dtype
    )


@implements(np.fabs)
def fabs(x: Tensor) -> Tensor:
    result: Tensor = cast(absolute(x), FLOAT)
    return result
