"""Arithmetic on tensors that hold infinities, as an imported model's attention masks do.

An operation is applied to the finite parts, and the infinities' signs are worked out beside it. So
a mask stays a mask, however small a factor or large a term it meets. An infinity times 0 is 0, and
so is the difference of two, as with the largest float that usually stands for one.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import numpy as np

from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import exact
from mpcnet.online.ops.operands import Operand, engine_of, is_masked, masked, real, unmasked
from mpcnet.online.paired import Masked
from mpcnet.online.tensor import BOOL, INT, Tensor

Function = Callable[..., Tensor]


def _sign(x: Operand) -> Any:
    if not isinstance(x, Tensor):
        return np.sign(np.asarray(x, float)).astype(np.int64)
    return Tensor(x.precise if x.dtype == BOOL else exact.sign(x.precise), INT)


def _keeping_masks(signs: Callable[..., Any], skipped: int = 0) -> Callable[[Function], Function]:
    """`signs` gets the operation and its operands. The first `skipped` of them cannot be masks."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def run(*operands: Any) -> Tensor:
            if not any(map(is_masked, operands)):
                return function(*operands)
            finite = [*operands[:skipped], *(unmasked(x)[0] for x in operands[skipped:])]
            tasks = partial(function, *finite), partial(signs, function, *operands)
            return masked(*engine_of(*operands).together(*tasks))

        return run

    return decorate


def _of_product(_: Function, x: Operand, y: Operand) -> Any:
    terms = (unmasked(a)[1] * _sign(b) for a, b in ((x, y), (y, x)) if is_masked(a))
    return reduce(operator.add, terms)


in_sum = _keeping_masks(lambda add, x, y: add(unmasked(x)[1], unmasked(y)[1]))
in_product = _keeping_masks(_of_product)
in_choice = _keeping_masks(lambda pick, by, x, y: pick(by, unmasked(x)[1], unmasked(y)[1]), 1)


def in_quotient(divide: Function) -> Function:
    kept = in_product(divide)

    @wraps(divide)
    def run(x: Operand, y: Operand) -> Tensor:
        if not is_masked(y):
            return kept(x, y)
        finite, signs = unmasked(y)
        infinite = signs != 0
        result: Tensor = kept(x, finite + infinite) * ~infinite
        return result

    return run


def in_comparison(compare: Function) -> Function:
    """Two infinities of one sign are equal, whatever has been added to them."""

    @wraps(compare)
    def run(x: Any, y: Any) -> Tensor:
        if not (is_masked(x) or is_masked(y)):
            return compare(x, y)
        (first, left), (second, right) = unmasked(x), unmasked(y)
        gap = masked((first - second) * (left == 0), left - right).precise
        return compare(Tensor(gap.like(gap.share, gap.scale, gap.bound)), 0)

    return run


def beyond(x: Tensor, other: Tensor) -> Fixed:
    """x, with stand-ins that lie beyond the other's finite values too."""
    if not isinstance(value := real(x), Masked):
        return value
    finite, signs = value.parts
    bound = max(finite.bound, real(unmasked(other)[0]).bound)
    return Masked.of(finite.like(finite.share, finite.scale, bound), signs)
