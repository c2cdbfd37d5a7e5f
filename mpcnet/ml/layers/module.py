"""Modules and their parameters, as in `torch.nn`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

from mpcnet.errors import ProgramError, RangeError, ShapeError
from mpcnet.online import Tensor
from mpcnet.online.engine import Engine
from mpcnet.online.graph import no_grad
from mpcnet.online.ops.operands import Operand, dtype_of, public, to_fixed
from mpcnet.online.paired import Refined
from mpcnet.online.tensor import FLOAT

__all__ = ["Module", "Parameter"]

# If set, it makes every call of a module: around(module, its forward with the arguments bound).
around: ContextVar[Callable[["Module", "partial[Any]"], Any] | None] = ContextVar(
    "around", default=None
)


@contextmanager
def watching(wrapper: Callable[["Module", "partial[Any]"], Any]) -> Iterator[None]:
    """A block in which `around` is this wrapper."""
    token = around.set(wrapper)
    try:
        yield
    finally:
        around.reset(token)


def secret(values: Operand) -> Tensor:
    """Return a tensor unchanged, or make one from public values, that all parties agree on."""
    if isinstance(values, Tensor):
        return values
    engine, array = Engine.current(), public(values)
    engine.channel.note(f"a public array {array.shape}", operands=[array])
    return Tensor(to_fixed(engine, array, dtype_of(array)), dtype_of(array))


class Parameter(Tensor):
    """A copy of a tensor, or of public values, that a module trains."""

    __slots__ = ()

    def __init__(self, data: Operand, requires_grad: bool = True) -> None:
        with no_grad():
            value = secret(data).astype(FLOAT)
            super().__init__(value.precise if type(value.precise) is Refined else value.fixed)
        self.requires_grad_(requires_grad)

    def __deepcopy__(self, memo: Any) -> "Parameter":
        return Parameter(self, self.requires_grad)


class UnusedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _LayerRangeError(RangeError):
    """A `RangeError` whose message already names its layer."""


def in_layer(error: RangeError, name: str, layer: "Module") -> RangeError:
    """The error, with the name of the layer in which it arose, unless it has one."""
    if isinstance(error, _LayerRangeError):
        return error
    return _LayerRangeError(
        f"{f'layer {name}' if name else 'the model'} ({type(layer).__name__}): {error}"
    )


class Module:
    """A layer or a model. Its parameters and submodules are found among its attributes."""

    training = True
    _buffers: tuple[str, ...] = ()
    _constant_buffers = False  # if true, training leaves them alone, and checkpoints leave them out
    _runs_alone = False  # if true, a batch takes so much memory that no other shares its rounds

    def forward(self, *args: Any, **options: Any) -> Any:
        raise ProgramError(f"{type(self).__name__} needs a method `forward`")

    def __call__(self, *args: Any, **options: Any) -> Any:
        if (wrapper := around.get()) is None:
            return self.forward(*args, **options)
        return wrapper(self, partial(self.forward, *args, **options))

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise ProgramError(
                f"{name} is a parameter: give it an nn.Parameter, or set its values with .data"
            )
        super().__setattr__(name, value)

    def add_module(self, name: str, module: "Module") -> None:
        if not isinstance(module, Module):
            raise ProgramError(f"{type(self).__name__} holds modules, not {type(module).__name__}")
        if hasattr(self, name) and not isinstance(getattr(self, name), Module | None):
            raise ProgramError(f"a module cannot be named {name!r}: choose another name")
        setattr(self, name, module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        setattr(self, name, param)

    def register_buffer(self, name: str, tensor: Operand | None) -> None:
        """A tensor that is saved with the module, and not trained."""
        setattr(self, name, None if tensor is None else secret(tensor))
        self._buffers = (*(other for other in self._buffers if other != name), name)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return ((name, x) for name, x in vars(self).items() if isinstance(x, Module))

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def _walk(self, prefix: str) -> Iterator[tuple[str, "Module"]]:
        """Every module under each of its names, which end in a dot."""
        yield prefix, self
        for name, child in self.named_children():
            yield from child._walk(f"{prefix}{name}.")

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        return _once((prefix[:-1], module) for prefix, module in self._walk(""))

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self._walk(""):
            own = vars(module)
            names = [name for name, x in own.items() if isinstance(x, Parameter)]
            names += [name for name in module._buffers if own[name] is not None]
            yield from ((prefix + name, own[name]) for name in names)

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return _once((name, x) for name, x in self._tensors() if isinstance(x, Parameter))

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return _once((name, x) for name, x in self._tensors() if not isinstance(x, Parameter))

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and buffers under PyTorch's names, as they are at this moment."""
        return {name: tensor.snapshot() for name, tensor in self._tensors()}

    def load_state_dict(self, state_dict: Mapping[str, Operand], strict: bool = True) -> UnusedKeys:
        """Take secret tensors, or public arrays. If any does not fit, nothing is changed."""
        own = dict(self._tensors())
        unused = UnusedKeys(
            [name for name in own if name not in state_dict],
            [name for name in state_dict if name not in own],
        )
        if strict and any(unused):
            raise ProgramError(
                f"the state does not fit {type(self).__name__}: it lacks {unused.missing_keys}, "
                f"and has {unused.unexpected_keys} too many"
            )
        given = {name: secret(state_dict[name]) for name in own if name in state_dict}
        for name, value in given.items():
            if value.shape != own[name].shape:
                raise ShapeError(f"{name} has shape {own[name].shape}, and was given {value.shape}")
        with no_grad():
            for name, value in given.items():
                own[name][...] = value
        return unused

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """With False, freeze all parameters."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        for _, child in _once(self.named_children()):
            child.apply(fn)
        fn(self)
        return self

    def extra_repr(self) -> str:
        """The public settings, for `repr`."""
        simple = (int, float, str, tuple)
        settings = ((k, v) for k, v in vars(self).items() if isinstance(v, simple))
        return ", ".join(f"{k}={v!r}" for k, v in settings if k != "training" and k[0] != "_")

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self.named_children()]
        inner = "".join(f"\n{line}" for line in lines).replace("\n", "\n  ") + "\n" * bool(lines)
        return f"{type(self).__name__}({self.extra_repr()}{inner})"


@dataclass_transform(eq_default=False)
class FunctionLayer(Module):
    """A function as a module: `class ELU(FunctionLayer, function=elu)`.

    Its fields, as a dataclass has them, are the function's options under the same names.
    """

    _function: ClassVar[Callable[..., Tensor]]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None) -> None:
        if function:
            cls._function = function
        if cls.__module__.startswith(f"{__package__}."):  # a user's subclass keeps its constructor
            dataclass(cls, eq=False, repr=False)

    def _options(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in fields(self)}  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, **self._options())


def _once(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield each object only under its first name."""
    first: dict[int, tuple[str, Any]] = {}
    for name, value in named:
        first.setdefault(id(value), (name, value))
    return iter(first.values())
