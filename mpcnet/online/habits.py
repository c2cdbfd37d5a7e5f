"""Methods that users of PyTorch reach for by habit."""

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from mpcnet.errors import UnsupportedError

if TYPE_CHECKING:
    from mpcnet.online.tensor import Tensor

_DEVICES = "cpu", "cuda", "mps"
_PREFIXES = {"float": np.float64, "bfloat": np.float64, "int": np.int64, "uint": np.int64}


class Size(int):
    """NumPy's `size`, the number of elements. Called, it is PyTorch's `size()` or `size(dim)`."""

    lengths: tuple[int, ...]

    def __call__(self, dim: int | None = None) -> Any:
        return self.lengths if dim is None else self.lengths[dim]

    def __reduce__(self) -> Any:
        return int, (int(self),)


def _dtype(target: Any) -> Any:
    """The dtype that an argument of `to` asks for, or None for a device."""
    if hasattr(target, "shape") and not isinstance(target, type | np.dtype):
        target = target.dtype
    name = str(target)
    if target is None or name.partition(":")[0] in _DEVICES:
        return None
    if not name.startswith("torch."):
        return target
    name = name.removeprefix("torch.")
    return _PREFIXES.get(name.rstrip("0123456789"), name)


def _conversion(dtype: type) -> Any:
    def convert(self: "Tensor") -> Any:
        return self.to(dtype)

    return convert


def _in_the_clear(name: str, instead: str) -> Any:
    def refuse(self: "Tensor", *args: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(
            f"a secret tensor has no value in the clear: for x.{name}(), write {instead}, which "
            "opens it to all parties, or name the parties in reveal(to=...)"
        )

    return refuse


class Habits:
    """A base class of `Tensor`. All floats have one dtype, and so have all integers."""

    __slots__ = ()

    def to(self: Any, *targets: Any, dtype: Any = None, device: Any = None) -> Any:
        """Convert to a dtype of NumPy's, PyTorch's or another tensor's. A device is ignored."""
        for wanted in map(_dtype, (*targets, dtype)):
            if wanted is not None and np.dtype(wanted).kind != self.dtype.kind:
                return self.astype(wanted)
        return self

    type_as = to

    def cpu(self: Any) -> Any:
        return self

    contiguous = cpu

    def dim(self: Any) -> Any:
        return self.ndim

    def numel(self: Any) -> Any:
        return +self.size

    def t(self: Any) -> Any:
        return self.T

    def view_as(self: Any, other: Any) -> Any:
        return self.reshape(other.shape)

    reshape_as = view_as

    def expand_as(self: Any, other: Any) -> Any:
        return self.expand(other.shape)

    item = _in_the_clear("item", "x.reveal().item()")
    tolist = _in_the_clear("tolist", "x.reveal().tolist()")
    numpy = _in_the_clear("numpy", "x.reveal()")
    float = double = half = _conversion(np.float64)
    long = int = _conversion(np.int64)
    bool = _conversion(np.bool_)
