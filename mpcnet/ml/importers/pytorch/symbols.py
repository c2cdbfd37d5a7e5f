"""One run of a `forward` on symbols, recorded in a `torch.fx` graph.

Invariant: while it runs, no operation on a real tensor is carried out. Each is recorded as if the
tensor were a symbol, and only its shape and dtype can be read. So no number in the graph, and no
choice between paths, comes from a tensor's values, and no tensor changes.
"""

import dis
import inspect
import math
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mpcnet.ml.importers.forms import is_infinite
from mpcnet.ml.importers.pytorch.operations import ARITHMETIC, OPERATIONS, WRITES
from mpcnet.ml.importers.pytorch.shapes import MAKERS, MEASURES

MAX_BRANCHES = 48  # on one path
TRIAL_SIZES = (2, 3)  # for which a loop over a size is traced, until a call has a real one

CONTROL_FLOW = (
    "control flow that depends on a tensor's values, which are secret (choose with torch.where)"
)
_NUMBER = "a tensor's value as a Python number, by .item(), float() or the like (keep it a tensor)"
_FROM_ARRAY = "a NumPy array's value as a Python number (keep it an array, or make it a list)"
_MASKED = "x[mask] with a secret mask, whose count is secret too (choose with torch.where)"
_BOOLEANS = ("eq", "ge", "gt", "le", "lt", "ne", "bool", "logical_and", "logical_not", "logical_or")
_NUMPY = np.ndarray | np.generic
_KEPT = "a tensor that is kept in an attribute between calls or modules (pass or return it)"
_PLAIN = int | float | str | None
_OPERATORS = "add and floordiv matmul mod mul or pow sub truediv xor"
_READERS = ("item", "tolist", "numpy", "__array__")
_FIXED = {"device": torch.device("cpu"), "is_cuda": False, "is_nested": False}
_LAYOUT = {*MEASURES, *_FIXED, "__len__", "__hash__", "nelement", "requires_grad"}
_UFUNCS = {"subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow"}
_UFUNCS |= {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}

# Operations whose operands may be secret as well as public.
_ON_NUMBERS = {*ARITHMETIC, "clamp", "clamp_max", "clamp_min", "clip", "fill", "full", "full_like"}
_ON_NUMBERS |= {"masked_fill", "new_full", "over_root", "scatter", "setitem", "where"}
_ON_NUMBERS |= {"exact_at_ties", "root_of_sum"}


class Private(float):
    """A number that is not written in `forward`, and so may come from the owner's data."""

    source: Any  # the object that it stands for
    place: tuple[Any, ...]  # where it is used in the trace


class Root(float):
    """The root of a whole number, as attention divides by. It is public, as whole numbers are."""


def numbers_in(op: str, args: Any, options: Any) -> list[tuple[int | str, Any]]:
    """The arguments that may be secret, by position or name."""
    given = [*enumerate(args), *options.items()]
    op = op.removesuffix("_")
    if op == "pow":  # a multiple of ½ says which function it is
        return [(at, x) for at, x in given if not (at and isinstance(x, float) and x % 0.5 == 0)]
    return given if op in _ON_NUMBERS else []


def put(node: fx.Node, place: int | str, x: Any) -> None:
    node.update_arg(place, x) if isinstance(place, int) else node.update_kwarg(place, x)


def is_private(x: Any) -> bool:
    """Whether it is a float that does not stand in the code that is being traced."""
    if not isinstance(x, float | np.floating) or is_infinite(x) or x is math.pi or type(x) is Root:
        return False
    frames = (frame for frame, _ in traceback.walk_stack(None))
    traced = takewhile(lambda frame: frame.f_code.co_name != "_enter_model", frames)
    return not any(x is written for frame in traced for written in frame.f_code.co_consts)


class Untraceable(TypeError):
    """The trace cannot go on. The text is the unsupported part."""


class Sealed(np.ndarray):
    """A module's NumPy array while it is traced. All that is taken from it is an array too."""

    def __array_function__(self, *args: Any, **options: Any) -> Any:
        result = super().__array_function__(*args, **options)
        return np.asarray(result).view(Sealed) if isinstance(result, _NUMPY) else result

    def __format__(self, spec: str) -> str:
        return "array"

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise Untraceable(_FROM_ARRAY)

    __bool__ = __complex__ = __float__ = __index__ = __int__ = item = tolist = _refuse
    flat = property(_refuse)


def _sealed(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: np.asarray(method(*args, **options)).view(Sealed)


for _name in ("__getitem__", "argmax", "argmin", "dot", "searchsorted", "take", "trace"):
    setattr(Sealed, _name, _sealed(getattr(np.ndarray, _name)))


def _ahead(frame: FrameType, count: int) -> list[dis.Instruction]:
    """The instruction that a frame is at, and those after it."""
    code = list(dis.get_instructions(frame.f_code))
    now = sum(x.offset <= frame.f_lasti for x in code) - 1
    return code[now : now + count]


class Symbol(fx.Proxy):
    """A tensor, or a size, of the call that the model will get."""

    tracer: "Recorder"

    @property
    def is_size(self) -> bool:
        return bool(self.node.meta["size"])

    def __getattr__(self, name: str) -> Any:
        if name in _FIXED:
            return _FIXED[name]
        if name.startswith("__") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if name in _READERS:
            self._read()
        if name == "dtype" and any(x.opname == "IS_OP" for x in _ahead(sys._getframe(1), 4)):
            raise Untraceable("a dtype compared by `is` (use ==)")
        if name == "dtype":
            return self.tracer.record(name, self, self.tracer.floats)
        if name == "is_floating_point" and self.node.target == "dtype":
            return self.tracer.record(name, self)
        if name == "where":
            return lambda condition, other: self.tracer.record(name, condition, self, other)
        record = partial(self.tracer.record, name, self)
        is_method = callable(getattr(torch.Tensor, name)) and name not in ("values", "indices")
        return record if is_method else record()

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(torch.Tensor, name):
            raise Untraceable(f"an assignment to a tensor's .{name}")
        super().__setattr__(name, value)

    def __getitem__(self, index: Any) -> Any:
        return self.tracer.record("getitem", self, index)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise Untraceable(_NUMBER)

    def _read(self) -> NoReturn:
        """It is noted too, since the model's own `except` may swallow it."""
        self.tracer.problems.append(_NUMBER)
        self._refuse()

    __array__ = __complex__ = __contains__ = _refuse

    def __index__(self) -> int:
        return self.tracer.to_number(self, sys._getframe(1)) if self.is_size else self._refuse()

    def __int__(self) -> int:
        return (
            int(self.tracer.record("trunc_size", self).__index__())
            if self.is_size
            else self._read()
        )

    def __float__(self) -> float:
        return float(self.__index__()) if self.is_size else self._read()

    def __len__(self) -> int:
        return int(self.tracer.record("len", self).__index__())

    def __format__(self, spec: str) -> str:
        return "tensor"

    def __iter__(self) -> Iterator[Any]:
        """The caller's instruction tells how many values it wants."""
        (now,) = _ahead(sys._getframe(1), 1)
        if now.opname == "UNPACK_SEQUENCE":
            return iter([self[index] for index in range(now.argval)])
        if self.is_size and now.opname in ("LIST_EXTEND", "CALL_FUNCTION_EX"):
            return iter([self.tracer.record("star", self)])
        return iter([self[index] for index in range(self.__len__())])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.tracer.record(_UFUNCS.get(ufunc.__name__, ufunc.__name__), *inputs, **options)

    @classmethod
    def __torch_function__(cls, *args: Any, **options: Any) -> NoReturn:
        raise Untraceable("an operation in another thread")  # in this one, `Watch` comes first

    def __hash__(self) -> int:
        if self.node.target == "dtype":
            raise Untraceable("a dtype looked up in a set or dict (compare it with ==)")
        return hash(self.__index__()) if self.is_size else id(self)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        return self.tracer.record(name, *((*others, self) if reflected else (self, *others)))

    return method


for _name in _OPERATORS.split():
    setattr(Symbol, f"__r{_name}__", _operator(_name, True))
    setattr(Symbol, f"__i{_name}__", _operator(f"{_name}_"))
for _name in ("ceil", "floor", "setitem"):
    setattr(Symbol, f"__{_name}__", _operator(_name))


class Recorder(fx.proxy.GraphAppendingTracer):
    """Every node calls an operation by name. `locate` gives the node of a real tensor."""

    def __init__(
        self, choices: Sequence[Any], locate: Callable[["Recorder", Any], Symbol], floats: str = ""
    ) -> None:
        super().__init__(fx.Graph())
        self.choices = list(choices)  # at branches: those given, and then False or a trial size
        self.floats = floats  # the type of the model's float weights
        self.problems: list[str] = []
        self.branches = 0
        self._locate = locate
        self._asked: list[tuple[FrameType, int, fx.Node, int]] = []  # for numbers, and by whom
        self._sizes: dict[str, fx.Node] = {}
        self._located: dict[int, tuple[Any, Symbol]] = {}

    def slot(self, is_size: bool) -> Symbol:
        node = self.graph.placeholder("argument")
        node.meta.update(size=is_size, private=False)
        return Symbol(node, self)

    def symbol(self, tensor: Any) -> Symbol:
        if id(tensor) not in self._located:
            self._located[id(tensor)] = tensor, self._locate(self, tensor)
        return self._located[id(tensor)][1]

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor | np.ndarray):
            a = self.symbol(a)
        if isinstance(a, Symbol):
            if a.tracer is not self:
                raise Untraceable(_KEPT)
            return a.node
        if isinstance(a, tuple):
            return tuple(map(self.create_arg, a))
        return super().create_arg(a) if isinstance(a, list | dict | slice) else a

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        """What fx's operators call."""
        name = target.__name__.strip("_") if getattr(operator, target.__name__, None) else target
        return self.record(name, *args, **kwargs)

    def record(self, op: str, /, *args: Any, **options: Any) -> Any:
        node = self.graph.call_method(op, self.create_arg(args), self.create_arg(options))
        on_sizes = all(x.meta["size"] for x in node.all_input_nodes)
        keeps_sizes = op.removesuffix("_") in (*ARITHMETIC, "getitem", "star")
        size = op in MEASURES or (on_sizes and keeps_sizes)
        node.meta.update(size=size, grad=torch.is_grad_enabled(), private=self._mark_private(node))
        if (
            size
            and (known := self._sizes.setdefault(repr((op, node.args, node.kwargs)), node))
            is not node
        ):
            self.graph.erase_node(node)  # so that a size is asked for only once
            return Symbol(known, self)
        if op in WRITES and _is_public(node.all_input_nodes[0]) and not _is_public(node):
            _make_secret(node.all_input_nodes[0])
        if op == "getitem" and any(map(_is_secret_mask, node.all_input_nodes[1:])):
            self.problems.append(_MASKED)
        result = Symbol(node, self)
        count = args[1] if len(args) > 1 else options.get("chunks")
        if op == "chunk" and isinstance(count, int):  # a tuple, so that a loop can go over it
            return tuple(result[index] for index in range(count))
        if op == "split" and isinstance(count, list | tuple):
            return tuple(result[index] for index in range(len(count)))
        return result

    def _mark_private(self, node: fx.Node) -> bool:
        """Whether a private number is among its operands, or in a size that is."""
        found = False
        for place, x in numbers_in(str(node.target), node.args, node.kwargs):
            found |= isinstance(x, fx.Node) and x.meta["size"] and x.meta["private"]
            if is_private(x):
                found, marked = True, Private(x)
                marked.source, marked.place = x, (node.name, place, *self.choices[: self.branches])
                put(node, place, marked)
        return found

    def to_number(self, size: Symbol, caller: FrameType) -> int:
        """A size's value on this path. All trial sizes of one path are the same."""
        if "size is" not in size.node.meta:
            self._asked.append((caller, caller.f_lasti, size.node, len(self.choices)))
        earlier = (x for x in self.choices if not isinstance(x, bool) and x in TRIAL_SIZES)
        value: int = self._choose(size, "size is", next(earlier, TRIAL_SIZES[0]))
        return value

    def take_back(self, caller: FrameType) -> None:
        """PyTorch tries a size as an index before it hands the call over, and drops the value."""
        asked = self._asked
        while asked and asked[-1][:2] == (caller, caller.f_lasti):
            *_, node, count = asked.pop()
            self.graph.erase_node(next(x for x in node.users if x.target == "size is"))
            del node.meta["size is"], self.choices[count:]
            self.branches -= 1
        asked.clear()

    def to_bool(self, obj: Any) -> bool:
        """Take one way at a branch. A branch on a secret is taken too, to find what else fails."""
        if not obj.is_size:
            self.problems.append(CONTROL_FLOW)
        return bool(self._choose(obj, "branch", False))

    def _choose(self, obj: Symbol, op: str, usual: Any) -> Any:
        if op in obj.node.meta:
            return obj.node.meta[op]
        if self.branches == MAX_BRANCHES:
            raise Untraceable(
                f"over {MAX_BRANCHES} tests of a tensor or its size (loop by range())"
            )
        if self.branches == len(self.choices):
            self.choices.append(usual)
        self.branches += 1
        self.record(op, obj)
        obj.node.meta[op] = way = self.choices[self.branches - 1]
        return way


def _sources(node: fx.Node) -> set[fx.Node]:
    """The nodes that a tensor's values come from, as far back as those that make arrays."""
    seen, waiting = set(), [node]
    while waiting:
        if (node := waiting.pop()) not in seen and not node.meta["size"]:
            seen.add(node)
            waiting += [] if node.target in MAKERS else node.all_input_nodes
    return seen


def _is_public(node: fx.Node) -> bool:
    return all(
        x.target in OPERATIONS
        and not str(x.target).startswith(("rand", "F.", "scatter", "index_add"))
        and not x.meta["private"]
        and "secret" not in x.kwargs
        for x in _sources(node)
    )


def _is_secret_mask(node: fx.Node) -> bool:
    while node.target in ("and", "invert", "or") and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node.target in _BOOLEANS and not _is_public(node)


def _make_secret(target: fx.Node) -> None:
    """A public array cannot take a secret, so what the target is a view of starts as a secret."""
    while target.target not in MAKERS:
        if not target.all_input_nodes:
            return
        target = target.all_input_nodes[0]
    target.update_kwarg("secret", True)


class Watch(TorchFunctionMode):
    """Hands all of PyTorch's operations in this thread to the innermost recorder."""

    def __init__(self, recorders: list[Recorder]) -> None:
        super().__init__()
        self._recorders = recorders

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        options, recorder = kwargs or {}, self._recorders[-1]
        recorder.take_back(sys._getframe(1))
        is_property = func.__name__ == "__get__"
        name = func.__self__.__name__ if is_property else func.__name__
        real = bool(args) and isinstance(args[0], torch.Tensor)
        if real and name in _LAYOUT:
            return func(*args, **options)
        if not any(isinstance(x, torch.Tensor | Symbol) for x in tree_leaves((args, options))):
            made = func(*args, **options)
            if not isinstance(made, torch.Tensor) or name in ("tensor", "as_tensor", "asarray"):
                return made
        if name == "_assert":
            return func(bool(args[0]), "")
        if name == "__repr__":
            return "tensor"
        special = name.startswith("__") or name in _READERS or func is torch.Tensor.where
        if real and (is_property or special):
            found = getattr(recorder.symbol(args[0]), name.replace("rdiv", "rtruediv"))
            result = found if is_property else found(*args[1:], **options)
        else:
            result = recorder.record(_name_of(func), *args, **_without_defaults(func, options))
        writes = name in WRITES or (name.startswith("__i") and f"{name[3:-2]}_" in WRITES)
        return args[0] if real and writes else result


def _name_of(func: Any) -> str:
    """`F.name` for what is in `torch.nn.functional`, as `torch` has others of the same names."""
    name: str = func.__name__
    if name == "log_sigmoid":
        return "F.logsigmoid"
    in_functional = getattr(torch.nn.functional, name, None) is func
    return f"F.{name}" if in_functional and name not in WRITES else name


def _without_defaults(func: Any, options: dict[str, Any]) -> dict[str, Any]:
    """PyTorch's own functions pass on every option, even those that mpcnet does not have."""
    if not inspect.isfunction(func):
        return options
    known = inspect.signature(func, follow_wrapped=False).parameters
    return {
        name: value
        for name, value in options.items()
        if not (isinstance(value, _PLAIN) and name in known and known[name].default == value)
    }
