"""What is changed for the length of a trace, and put back after it.

Python's and PyTorch's functions that would not know a symbol are stood in for. The stand-ins do
what the originals do with anything else, so other threads are not affected.
"""

import inspect
import math
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from math import sqrt
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import finfo, nn

from mpcnet.ml.importers.pytorch.symbols import Root, Sealed, Symbol, Untraceable

_TAKING_SIZES = {
    torch: "empty ones rand randn zeros",
    torch.Tensor: "expand new_empty new_ones new_zeros",
}


def _isinstance(value: Any, classes: Any) -> bool:
    if not isinstance(value, Symbol):
        return isinstance(value, classes)
    if value.is_size and (issubclass(int, classes) or issubclass(torch.Size, classes)):
        raise Untraceable("isinstance() of a size")
    return not value.is_size and issubclass(torch.Tensor, classes)


class _Kind(type):
    """`type` in a model's files: the built-in, but that a symbol's class is a tensor's."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        if cls is not _Type:
            return super().__call__(*args, **options)
        if len(args) == 1 and isinstance(args[0], Symbol):
            if args[0].is_size:
                raise Untraceable("type() of a size")
            return torch.Tensor
        return type(*args, **options)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type) if cls is _Type else super().__instancecheck__(value)


class _Type(type, metaclass=_Kind):
    pass


def _len(value: Any) -> Any:
    return value.tracer.record("len", value) if isinstance(value, Symbol) else len(value)


def _sqrt(value: Any) -> Any:
    if isinstance(value, Symbol) and value.is_size:
        return value.tracer.record("sqrt", value)
    return Root(sqrt(value)) if isinstance(value, int) else sqrt(value)


def _finfo(*dtype: Any) -> Any:
    return finfo(*(torch.float32 if isinstance(x, Symbol) else x for x in dtype))


def _packing(function: Callable[..., Any], skip: int) -> Callable[..., Any]:
    """Several sizes go as a tuple, or PyTorch would take a leading symbol for all of them."""

    @wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        if len(args) > skip + 1 and isinstance(args[skip], Symbol):
            args = (*args[:skip], args[skip:])
        return function(*args, **options)

    return run


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
    elif content or container:
        container.clear()
        container.update(content)


def _files(modules: Iterable[nn.Module]) -> list[dict[str, Any]]:
    """The globals of a model's code: its own packages, and all files that are not installed."""
    found = [getattr(inspect.unwrap(module.forward), "__globals__", {}) for module in modules]
    packages = {str(names.get("__name__")).partition(".")[0] for names in found}
    installed = (sys.prefix, sys.base_prefix)
    for name, file in list(sys.modules.items()):
        # A lazy module would be imported by a look at its attributes.
        names = vars(file) if type(file) is ModuleType else {}
        package = name.partition(".")[0]
        path = str(names.get("__file__") or sys.prefix)
        loose = not path.startswith(installed) and "-packages" not in path
        if package not in ("mpcnet", "numpy", "torch") and (loose or package in packages):
            found.append(names)
    return list({id(names): names for names in found}.values())


@contextmanager
def patched(modules: Collection[nn.Module], call: Callable[..., Any]) -> Iterator[None]:
    """Each module's `forward` is `call(module, ...)`, and its attributes are put back after."""
    thread, apply = threading.get_ident(), vars(torch.autograd.Function)["apply"].__func__

    def refuse(function: Any, *args: Any, **options: Any) -> Any:
        if threading.get_ident() == thread:  # its own gradient would be lost
            raise Untraceable(f"{function.__name__}, a torch.autograd.Function")
        return apply(function, *args, **options)

    with ExitStack() as stack:
        files = _files(modules)
        for module in modules:
            own = vars(module)
            for container in (*own.values(), own):
                if isinstance(container, list | dict | set):
                    stack.callback(_refill, container, container.copy())
            own.update({name: x.view(Sealed) for name, x in own.items() if type(x) is np.ndarray})
            own["forward"] = partial(call, module)
            if isinstance(module, nn.RNNBase):
                own["flatten_parameters"] = lambda: None
        for names in files:
            for name, stand_in in (("isinstance", _isinstance), ("len", _len), ("type", _Type)):
                if name not in names:
                    names[name] = stand_in
                    stack.callback(names.pop, name)
            if names.get("sqrt") is sqrt:
                names["sqrt"] = _sqrt
                stack.callback(names.update, sqrt=sqrt)
        for home, listed in _TAKING_SIZES.items():
            for name in listed.split():
                packing = _packing(getattr(home, name), home is torch.Tensor)
                stack.enter_context(patch.object(home, name, packing))
        stack.enter_context(patch.object(math, "sqrt", _sqrt))
        stack.enter_context(patch.object(torch, "finfo", _finfo))
        stack.enter_context(
            patch.object(torch, "is_tensor", lambda x: _isinstance(x, torch.Tensor))
        )
        stack.enter_context(patch.object(torch.autograd.Function, "apply", classmethod(refuse)))
        stack.enter_context(torch.random.fork_rng([]))
        yield
