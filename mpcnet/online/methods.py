"""A tensor's operators and methods. Each hands over to an operation in `ops`."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from mpcnet.errors import ShapeError, UnsupportedError
from mpcnet.online.dispatch import Target, call
from mpcnet.online.graph import Secret
from mpcnet.online.habits import Habits

if TYPE_CHECKING:
    from mpcnet.online.tensor import Tensor

_TORCH_NAMES = {"dim": "axis", "dims": "axis", "keepdim": "keepdims"}


class _MissingError(UnsupportedError, AttributeError):
    """Raised for an array attribute that tensors lack. `hasattr` returns False for it."""


def _operator(target: Callable[..., Any]) -> tuple[Callable[..., "Tensor"], ...]:
    """An operator's plain, reflected and in-place methods."""

    def plain(self: "Tensor", *other: Any) -> "Tensor":
        result: Tensor = call(target, self, *other)
        return result

    def reflected(self: "Tensor", other: Any) -> "Tensor":
        result: Tensor = call(target, other, self)
        return result

    def in_place(self: "Tensor", other: Any) -> "Tensor":
        result: Tensor = call(target, self, other)
        if not self.shape and not self.is_view and (result.shape or result.dtype != self.dtype):
            return result  # as for a NumPy scalar
        if result.shape != self.shape:
            raise ShapeError(
                f"{target.__name__} in place cannot turn shape {self.shape} into {result.shape}"
            )
        call(np.copyto, self, result)
        return self

    return plain, reflected, in_place


def _method(target: Target) -> Callable[..., Any]:
    def method(self: "Tensor", *args: Any, **options: Any) -> Any:
        if options:
            renamed = {_TORCH_NAMES.get(key, key): value for key, value in options.items()}
            if len(renamed) < len(options):
                raise UnsupportedError(f"{method.__name__} got one argument under two names")
            options = renamed
        return call(target, self, *args, **options)

    if isinstance(target, str):
        method.__name__, method.__doc__ = target, f"As `torch.Tensor.{target}`."
    else:
        method.__name__, method.__doc__ = target.__name__, f"As `numpy.{target.__name__}`."
    return method


_tensor_method: Callable[[Target], Callable[..., "Tensor"]] = _method


def _run(target: Target, *args: Any, **options: Any) -> "Tensor":
    result: Tensor = call(target, *args, **options)
    return result


def _sizes(arguments: tuple[Any, ...]) -> Any:
    """The sizes from arguments given either as `f(2, 3)` or as `f((2, 3))`."""
    several = len(arguments) == 1 and isinstance(arguments[0], Sequence | np.ndarray)
    return arguments[0] if several else arguments


class Methods(Secret, Habits):
    """The base class of `Tensor` that has its operators and methods, and no state."""

    __slots__ = ()

    @property
    def T(self) -> "Tensor":
        return _run(np.transpose, self)

    @property
    def mT(self) -> "Tensor":
        return _run(np.matrix_transpose, self)

    def __len__(self) -> int:
        if not self.shape:
            raise UnsupportedError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(
            "a secret tensor has no value in the clear: call reveal() on it, choose between "
            "secrets with np.where, or index a public table with index.look_up(table)"
        )

    __bool__ = __float__ = __int__ = __index__ = __complex__ = __array__ = _refuse
    __contains__ = _refuse

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UnsupportedError(
            "a secret tensor cannot be pickled or leave its run: use the result of its reveal()"
        )

    def __hash__(self) -> int:
        return self.number

    def __copy__(self) -> "Tensor":
        return self.copy()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":
            return call(f"{ufunc.__name__}.{method}", *inputs, **options)
        if "out" not in options:
            return call(ufunc, *inputs, **options)
        out, *others = options.pop("out")
        if others:
            raise UnsupportedError(f"{ufunc.__name__} is not supported on secret tensors")
        call(np.copyto, out, call(ufunc, *inputs, **options))
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return call(function, *args, **options)

    __getitem__ = _operator(operator.getitem)[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        call(operator.setitem, self, index, value)

    __add__, __radd__, __iadd__ = _operator(np.add)
    __sub__, __rsub__, __isub__ = _operator(np.subtract)
    __mul__, __rmul__, __imul__ = _operator(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operator(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operator(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operator(np.remainder)
    __divmod__, __rdivmod__ = _operator(np.divmod)[:2]
    __pow__, __rpow__, __ipow__ = _operator(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operator(np.matmul)
    __and__, __rand__, __iand__ = _operator(np.bitwise_and)
    __or__, __ror__, __ior__ = _operator(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operator(np.bitwise_xor)
    __lt__, __le__ = _operator(np.less)[0], _operator(np.less_equal)[0]
    __gt__, __ge__ = _operator(np.greater)[0], _operator(np.greater_equal)[0]
    __eq__ = _operator(np.equal)[0]  # type: ignore[assignment]
    __ne__ = _operator(np.not_equal)[0]  # type: ignore[assignment]
    __neg__, __pos__ = _operator(np.negative)[0], _operator(np.positive)[0]
    __abs__, __invert__ = _operator(np.absolute)[0], _operator(np.invert)[0]
    __lshift__, __rlshift__, __ilshift__ = _operator(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operator(np.right_shift)

    abs = _tensor_method(np.absolute)
    all = _tensor_method(np.all)
    any = _tensor_method(np.any)
    arctan = atan = _tensor_method(np.arctan)
    arctan2 = atan2 = _tensor_method(np.arctan2)
    argmax = _tensor_method(np.argmax)
    argmin = _tensor_method(np.argmin)
    argsort = _tensor_method(np.argsort)
    astype = _tensor_method(np.astype)
    ceil = _tensor_method(np.ceil)
    copy = _tensor_method(np.copy)
    cos = _tensor_method(np.cos)
    cumprod = _tensor_method(np.cumprod)
    cumsum = _tensor_method(np.cumsum)
    diag = _tensor_method(np.diag)
    diagonal = _tensor_method(np.diagonal)
    dot = _tensor_method(np.dot)
    erf = _tensor_method("erf")
    exp = _tensor_method(np.exp)
    flip = _tensor_method(np.flip)
    floor = _tensor_method(np.floor)
    log = _tensor_method(np.log)
    log1p = _tensor_method(np.log1p)
    log_softmax = _tensor_method("log_softmax")
    logsumexp = _tensor_method("logsumexp")
    masked_fill = _tensor_method("masked_fill")
    matmul = _tensor_method(np.matmul)
    max = _tensor_method(np.max)
    mean = _tensor_method(np.mean)
    min = _tensor_method(np.min)
    norm = _tensor_method("norm")
    pow = _tensor_method(np.power)
    prod = _tensor_method(np.prod)
    quantile = _tensor_method(np.quantile)
    ravel = _tensor_method(np.ravel)
    reciprocal = _tensor_method(np.reciprocal)
    relu = _tensor_method("relu")
    repeat = _tensor_method(np.repeat)
    roll = _tensor_method(np.roll)
    round = _tensor_method(np.round)
    rsqrt = _tensor_method("rsqrt")
    searchsorted = _tensor_method(np.searchsorted)
    sigmoid = _tensor_method("sigmoid")
    sign = _tensor_method(np.sign)
    sin = _tensor_method(np.sin)
    softmax = _tensor_method("softmax")
    sqrt = _tensor_method(np.sqrt)
    square = _tensor_method(np.square)
    squeeze = _tensor_method(np.squeeze)
    std = _tensor_method(np.std)
    sum = _tensor_method(np.sum)
    swapaxes = _tensor_method(np.swapaxes)
    take = _tensor_method(np.take)
    tanh = _tensor_method(np.tanh)
    trace = _tensor_method(np.trace)
    tril = _tensor_method(np.tril)
    triu = _tensor_method(np.triu)
    unsqueeze = _tensor_method(np.expand_dims)
    var = _tensor_method(np.var)
    chunk, split, topk = _method("chunk"), _method("split"), _method("topk")
    backward = _method("backward")
    clone = copy

    def __round__(self, decimals: int = 0) -> "Tensor":
        return self.round(decimals)

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> "Tensor":
        return _run(np.clip, self, min, max, **options)

    clamp = clip

    def reshape(self, *shape: Any, **options: Any) -> "Tensor":
        return _run(np.reshape, self, _sizes(shape), **options)

    def view(self, *shape: Any) -> "Tensor":
        """PyTorch's `view`, which copies where `reshape` would. No dtype can be given."""
        if shape and isinstance(shape[0], type | str | np.dtype):
            raise UnsupportedError("view as a dtype is not supported on secret tensors: use astype")
        return self.reshape(*shape) if shape else self[...]

    def flatten(self, start_dim: int | str = 0, end_dim: int = -1, order: str = "C") -> "Tensor":
        """A copy with one axis, as in NumPy; or with these axes merged, as in PyTorch."""
        if isinstance(start_dim, str):
            return self.flatten(0, end_dim, start_dim)
        return _run("flatten", self, start_dim, end_dim, order)

    def transpose(self, *axes: Any) -> "Tensor":
        return _run(np.transpose, self, _sizes(axes) if axes and axes[0] is not None else None)

    permute = transpose

    def expand(self, *sizes: Any) -> "Tensor":
        """PyTorch's `expand`: a read-only broadcast, where -1 keeps an axis as it is."""
        return _run("expand", self, _sizes(sizes))

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **options: Any) -> None:
        """Sort in place, as in NumPy. `np.sort` gives a copy."""
        self[...] = _method(np.sort)(self, *args, **options)

    def look_up(self, table: Any) -> "Tensor":
        """`table[self]` for a public table too, which NumPy would not hand over to a tensor."""
        return _run(np.take, table, self, 0)


def _missing(name: str) -> property:
    def refuse(self: Methods) -> NoReturn:
        raise _MissingError(f"{name} is not supported on secret tensors")

    return property(refuse)


for _name in dir(np.ndarray):
    if not _name.startswith("_") and not hasattr(Methods, _name):
        setattr(Methods, _name, _missing(_name))
