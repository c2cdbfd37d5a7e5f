"""From a call's arguments to a graph's inputs, for secret tensors and clear arrays alike."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from mpcnet.errors import ProgramError, ShapeError
from mpcnet.ml.importers.onnx.graph import OPTIONAL, TEXT, Graph, Input
from mpcnet.online.ops.operands import as_array


def bind(graph: Graph, args: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """The graph's inputs in its order. A model of text takes those in the order of `TEXT`."""
    names = [TEXT[0], *OPTIONAL] if graph.takes_text() else [x.name for x in graph.inputs]
    given = dict(zip(names, args, strict=False))
    usage = f"the model takes {', '.join(names)}"
    if len(args) > len(names) or options.keys() - names[len(args) :]:
        raise ProgramError(f"{usage}, each once and nothing else")
    given = {name: as_array(x) for name, x in {**given, **options}.items() if x is not None}
    if graph.takes_text() and TEXT[0] in given:
        shape = given[TEXT[0]].shape
        for name, fill in zip(OPTIONAL, (1, 0, np.indices(shape)[-1:]), strict=True):
            given.setdefault(name, np.full((1, *shape), fill, np.int64)[0])
    for declared in graph.inputs:
        if (x := given.get(declared.name)) is None:
            raise ProgramError(f"{usage}, and {declared.name} is missing")
        if x.dtype.kind == "f" and declared.dtype != "float64":
            raise ShapeError(f"the model's input {declared.name} needs integers: use astype(int)")
        if (wanted := declared.shape) is not None and not (
            len(wanted) == x.ndim
            and all(n in (None, size) for n, size in zip(wanted[1:], x.shape[1:], strict=True))
        ):
            sizes = ", ".join("any" if n is None else str(n) for n in wanted)
            raise ShapeError(
                f"the model's input {declared.name} needs shape ({sizes}), not {x.shape}"
            )
    return [given[declared.name] for declared in graph.inputs]


def in_order(graph: Graph) -> list[Input]:
    """The inputs that a call can give by position."""
    inputs = {x.name: x for x in graph.inputs}
    names = [TEXT[0], *OPTIONAL] if graph.takes_text() else inputs
    return [inputs[name] for name in takewhile(inputs.__contains__, names)]


def batches(graph: Graph, inputs: list[Any]) -> list[list[Any]]:
    """The inputs whole, or in parts if the graph was exported for another size of batch.

    The last part is filled up with the first examples.
    """
    pairs = [
        (x.shape and x.shape[0], y.shape[:1]) for x, y in zip(graph.inputs, inputs, strict=True)
    ]
    if all(not size or (size,) == given for size, given in pairs):
        return [inputs]
    size, given = pairs[0]
    if len(set(pairs)) > 1 or not size or not given[0]:
        raise ShapeError(
            f"the model needs inputs of shapes {[x.shape for x in graph.inputs]}, "
            f"not {[x.shape for x in inputs]}"
        )
    rows = np.arange(-(-given[0] // size) * size).reshape(-1, size) % given[0]
    return [[x[part] for x in inputs] for part in rows]


def joined(parts: Sequence[Any], size: int, count: int) -> Any:
    """One result for `count` examples, from those of `batches` of this size."""
    if parts[0].shape[:1] != (size,):
        raise ShapeError(f"the model was exported for batches of {size}: give it exactly so many")
    return np.concatenate(parts)[:count]
