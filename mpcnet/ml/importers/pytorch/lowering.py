"""From a recorded graph to steps, and the parts of it that have none."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx

from mpcnet.ml.importers.pytorch.operations import objection
from mpcnet.ml.importers.pytorch.shapes import DTYPES
from mpcnet.ml.importers.pytorch.steps import Step
from mpcnet.ml.importers.pytorch.symbols import Symbol, Untraceable

_STRUCTURE = ("branch", "call", "held", "own", "return", "size is", "star")
_IGNORED = ("_stacklevel", "device", "layout", "memory_format", "non_blocking", "pin_memory")
_IGNORED_IF_UNSET = (
    "out",
    "recompute_scale_factor",
    "requires_grad",
    "return_indices",
    "rounding_mode",
)
_RENAMED = {"axis": "dim", "keepdims": "keepdim", "exponent": "other"}


def _refuse(value: Any) -> Any:
    raise Untraceable(f"a {type(value).__name__} as an argument or result")


def encode(value: Any, other: Callable[[Any], Any] = _refuse) -> Any:
    """A value as JSON. `other` is asked for what is not plain data."""
    if isinstance(value, np.generic):
        value = value.item()
    match value:
        case float() if math.isinf(value):
            return {"special": str(value)}
        case float() if not math.isnan(value):
            return float(value)
        case None | int() | str():
            return value
        case torch.device() | torch.memory_format():
            return None
        case torch.dtype() if (name := str(value).removeprefix("torch.")) in DTYPES:
            return name
        case list() | range():
            return [encode(item, other) for item in value]
        case tuple():
            return {"tuple": encode(list(value), other)}
        case slice():
            return {"slice": encode([value.start, value.stop, value.step], other)}
        case Mapping() if all(isinstance(key, str) for key in value):
            return {"dict": {key: encode(item, other) for key, item in value.items()}}
    return {"special": "..."} if value is ... else other(value)


def pattern_of(value: Any) -> Any:
    """A value as JSON, with a slot for each tensor and size."""

    def slot(x: Any) -> Any:
        if not isinstance(x, Symbol | torch.Tensor | np.ndarray):
            _refuse(x)
        return {"slot": "size" if isinstance(x, Symbol) and x.is_size else "tensor"}

    return encode(value, slot)


def rebuilt(
    value: Any, make: Callable[[Any, tuple[Any, ...]], Any], at: tuple[Any, ...] = ()
) -> Any:
    """A copy of a value with `make(x, the keys that lead to x)` for each tensor and size."""
    if isinstance(value, Symbol | torch.Tensor | np.ndarray):
        return make(value, at)
    if isinstance(value, Mapping):
        return {key: rebuilt(item, make, (*at, key)) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*rebuilt([value.start, value.stop, value.step], make, at))
    if not isinstance(value, list | tuple):
        return value
    items = [rebuilt(item, make, (*at, index)) for index, item in enumerate(value)]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def lower(graph: fx.Graph) -> tuple[list[Step], list[str]]:
    """The steps, whose branches are yet to be told where they lead, and the unsupported parts."""
    refs: dict[fx.Node, dict[str, int]] = {}
    steps: list[Step] = []
    problems: list[str] = []
    slots = 0

    def ref(x: Any) -> Any:
        return refs[x] if isinstance(x, fx.Node) else _refuse(x)

    for node in graph.nodes:
        op = str(node.target)
        if op == "star":
            refs[node] = {"star": refs[node.all_input_nodes[0]]["ref"]}
            continue
        refs[node] = {"ref": slots + len(steps)}
        if node.op == "placeholder":
            slots += 1
            continue
        given = node.kwargs if op == "call" else usual(node.kwargs)
        try:
            args, options = encode(list(node.args), ref), encode(given, ref)["dict"]
            fault = None if op in _STRUCTURE else objection(op, args, options)
        except Untraceable as error:
            args, options, fault = [], {}, f" with {error}"
        if fault is not None:
            problems.append(_shown(op) + fault)
        steps.append(Step(op=op, args=args, options=options, grad=node.meta["grad"]))
    return steps, problems


def usual(options: Mapping[str, Any]) -> dict[str, Any]:
    """An operation's options under their usual names, without those that mean nothing here."""
    return {
        _RENAMED.get(name, name): value
        for name, value in options.items()
        if name not in _IGNORED and (value or name not in _IGNORED_IF_UNSET)
    }


def _shown(op: str) -> str:
    if op in _STRUCTURE or op.startswith("F."):
        return op
    return f"torch.{op}" if hasattr(torch, op) or not hasattr(torch.Tensor, op) else f"Tensor.{op}"
