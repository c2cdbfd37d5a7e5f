"""All that a step may do: PyTorch's operators, functions and methods, by name.

An operand is a secret, a public array, or a public size. A peer's word is only ever looked up in
`OPERATIONS`.
"""

import inspect
import math
import operator
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import numpy as np

from mpcnet.ml import functional
from mpcnet.ml.importers import operators as shared
from mpcnet.ml.importers.limits import allowed
from mpcnet.ml.importers.operators import infinite
from mpcnet.ml.importers.pytorch.functions import CHOICES, FUNCTIONS, on_secrets
from mpcnet.ml.importers.pytorch.indexing import setitem
from mpcnet.ml.importers.pytorch.shapes import MAKERS, MEASURES, SHAPES, Table, cast
from mpcnet.online import Tensor

_ARRAYS = Tensor | np.ndarray | np.generic
_MAX_SIZES = 64  # in a list of them
_GROWING = (operator.mul, operator.mod, operator.pow)


class _Extremes(NamedTuple):
    values: Any
    indices: Any


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float)


def _broadcast(*operands: Any) -> tuple[Any, ...]:
    """The operands, unless they are over the limit once broadcast."""
    allowed(np.broadcast_shapes(*map(np.shape, operands)))
    return operands


def _outer(input: Any, other: Any) -> Any:
    allowed([np.size(input), np.size(other)])
    return np.outer(input, other)


def _binary(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """An operator that cannot make a huge number or list out of sizes."""

    def run(input: Any, other: Any) -> Any:
        if isinstance(input, _ARRAYS) or isinstance(other, _ARRAYS):
            return function(*infinite(*_broadcast(input, other)))
        if function in _GROWING and not (_is_number(input) and _is_number(other)):
            count = next((x for x in (input, other) if isinstance(x, int)), None)
            if function is not operator.mul or count is None or count > _MAX_SIZES:
                raise ValueError("a list of sizes is too large, or is not made of sizes")
        if function is operator.pow and isinstance(other, int) and other > _MAX_SIZES:
            input = float(input)
        result = function(input, other)
        if isinstance(result, list | tuple | str) and len(result) > _MAX_SIZES:
            raise ValueError("a list of sizes is too long")
        if isinstance(result, int) and abs(result) >> 63:
            raise ValueError("a size is too large")
        return result

    return run


def _scaled(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def run(input: Any, other: Any, *, alpha: Any = 1) -> Any:
        unscaled = _is_number(alpha) and alpha == 1
        return function(input, other if unscaled else _BINARY["mul"](alpha, other))

    return run


def _unary(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda input: function(input)


def _of_sizes(exact: Callable[[Any], Any], function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda input: (function if isinstance(input, _ARRAYS) else exact)(input)


def _axes(dim: Any) -> Any:
    return (tuple(dim) or None) if isinstance(dim, list | tuple) else dim


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        return function(cast(input, dtype), _axes(dim), keepdims=keepdim)

    return run


def _spread(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(
        input: Any,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        ddof = int(unbiased) if correction is None else correction
        return function(input, _axes(dim), ddof=ddof, keepdims=keepdim)

    return run


def _extreme(reduce: Any, find: Any, pairwise: Any) -> Callable[..., Any]:
    def run(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, _ARRAYS):
            return pairwise(*_broadcast(input, dim))
        values = reduce(input, dim, keepdims=keepdim)
        return values if dim is None else _Extremes(values, find(input, dim, keepdims=keepdim))

    return run


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    return np.clip(*_broadcast(input, min, max))


def _masked_fill(input: Any, mask: Any, value: Any) -> Any:
    input, mask, value = infinite(*_broadcast(input, mask, value))
    if isinstance(input, Tensor):
        return input.masked_fill(mask, value)
    return np.where(mask, value, input)


def _norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return input.norm(2 if p == "fro" else p, _axes(dim), keepdim)


def _vector_norm(x: Any, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    return x.norm(2 if ord is None else ord, _axes(dim), keepdim)


def _weight_norm(v: Any, g: Any, dim: int = 0) -> Any:
    return g * functional.normalize(v, 2, tuple(axis for axis in range(v.ndim) if axis != dim))


def _index_add(input: Any, dim: int, index: Any, source: Any) -> Any:
    places = index.reshape(-1, *[1] * (source.ndim - 1 - dim % source.ndim))
    places = np.broadcast_to(places, source.shape)
    return functional.scatter(input, dim, places, source, reduce="add")


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    """It writes its result into its first operand, unless that is a size."""

    @wraps(function)
    def run(input: Any, *args: Any, **options: Any) -> Any:
        result = function(input, *args, **options)
        return setitem(input, ..., result) if isinstance(input, Tensor | np.ndarray) else result

    return run


_OPERATORS = "add and_ eq floordiv ge gt le lt mod mul ne or_ pow sub truediv xor"
_BINARY = {name.strip("_"): _binary(getattr(operator, name)) for name in _OPERATORS.split()}

# Of sizes, these give sizes.
ARITHMETIC: Table = {
    **_BINARY,
    "abs": _unary(abs),
    "add": _scaled(_BINARY["add"]),
    "ceil": _of_sizes(math.ceil, np.ceil),
    "div": _BINARY["truediv"],
    "floor": _of_sizes(math.floor, np.floor),
    "neg": _unary(operator.neg),
    "pos": _unary(operator.pos),
    "sqrt": _of_sizes(math.sqrt, np.sqrt),
    "sub": _scaled(_BINARY["sub"]),
}

_ALIKE = "arctan cos exp expm1 invert log log10 log1p log2 logical_not reciprocal round sign sin"
_ALIKE += " square tanh trunc"
_PAIRS = "arctan2 logical_and logical_or maximum minimum"

_ELEMENTWISE: Table = {
    **ARITHMETIC,
    **{name: _unary(getattr(np, name)) for name in _ALIKE.split()},
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "atan": _unary(np.arctan),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "clamp_min": lambda input, min: _clamp(input, min),
    "erf": on_secrets(_unary(Tensor.erf)),
    "exact_at_ties": lambda x, y, divides: _binary(partial(shared.exact_at_ties, divides=divides))(
        x, y
    ),
    "masked_fill": _masked_fill,
    "relu": on_secrets(_unary(functional.relu)),
    "rsqrt": on_secrets(_unary(Tensor.rsqrt)),
    "sigmoid": on_secrets(_unary(functional.sigmoid)),
}

_SCATTERS: Table = {
    "index_add": _index_add,
    "scatter": lambda input, dim, index, src=None, *, value=None, reduce=None: functional.scatter(
        input, dim, index, value if src is None else src, reduce=reduce
    ),
    "scatter_add": lambda input, dim, index, src: functional.scatter(
        input, dim, index, src, reduce="add"
    ),
}

# These change their first operand.
WRITES: Table = {
    **{f"{name}_": _in_place(function) for name, function in (_ELEMENTWISE | _SCATTERS).items()},
    "copy_": lambda input, src: setitem(input, ..., src),
    "fill_": lambda input, value: setitem(input, ..., value),
    "setitem": setitem,
    "zero_": lambda input: setitem(input, ..., 0),
}

OPERATIONS: Table = {
    **FUNCTIONS,
    **MAKERS,
    **MEASURES,
    **SHAPES,
    **WRITES,
    **_ELEMENTWISE,
    **_SCATTERS,
    **{name: _binary(getattr(np, name)) for name in _PAIRS.split()},
    **{
        name: _reduction(getattr(np, name))
        for name in ("all", "amax", "amin", "any", "argmax", "argmin", "mean", "prod", "sum")
    },
    **dict.fromkeys(("bmm", "mm"), lambda input, mat2: shared.matmul(input, mat2)),
    **dict.fromkeys(("data", "detach"), on_secrets(_unary(Tensor.detach))),
    "_weight_norm": _weight_norm,
    "addmm": lambda input, mat1, mat2: _BINARY["add"](input, shared.matmul(mat1, mat2)),
    "atan2": _binary(np.arctan2),
    "cdist": on_secrets(lambda x1, x2, p=2.0, compute_mode=None: functional.cdist(x1, x2, p)),
    "cumsum": lambda input, dim: np.cumsum(input, dim),
    "einsum": shared.einsum,
    "indices": lambda input: input.indices,
    "linalg_norm": on_secrets(
        lambda input, ord=None, dim=None, keepdim=False: np.linalg.norm(
            input, ord, _axes(dim), keepdim
        )
    ),
    "linalg_vector_norm": on_secrets(_vector_norm),
    "log_softmax": FUNCTIONS["F.log_softmax"],
    "logsumexp": on_secrets(functional.logsumexp),
    "matmul": shared.matmul,
    "max": _extreme(np.max, np.argmax, np.maximum),
    "min": _extreme(np.min, np.argmin, np.minimum),
    "norm": on_secrets(_norm),
    "outer": _outer,
    "over_root": shared.over_root,
    "root_mean_square": _reduction(partial(shared.root_of_squares, mean=True)),
    "root_sum_square": _reduction(shared.root_of_squares),
    "root_of_sum": _binary(shared.root_of_sum),
    "softmax": FUNCTIONS["F.softmax"],
    "standardize": on_secrets(shared.standardized),
    "std": _spread(np.std),
    "topk": on_secrets(
        lambda input, k, dim=-1, largest=True, sorted=True: input.topk(k, dim, largest)
    ),
    "values": lambda input: input.values,
    "var": _spread(np.var),
    "where": lambda condition, input, other: np.where(
        *infinite(*_broadcast(condition, input, other))
    ),
}


@cache
def signature(name: str) -> inspect.Signature:
    return inspect.signature(OPERATIONS[name])


def objection(name: str, args: list[Any], options: dict[str, Any]) -> str | None:
    """What is unsupported in a call, if anything, as words that follow the function's name."""
    if name not in OPERATIONS:
        return ""
    try:
        given = signature(name).bind(*args, **options).arguments
    except TypeError:
        unknown = sorted(options.keys() - signature(name).parameters.keys())
        return f" with {', '.join(unknown) or 'these arguments'}"
    if name == "F.one_hot" and given.get("num_classes", -1) == -1:
        return " without num_classes"
    for key, choices in CHOICES.get(name, {}).items():
        if key in given and given[key] not in choices:
            return f" with {key}={given[key]!r}"
    return None
