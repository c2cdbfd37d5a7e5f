"""The module that runs a graph. It keeps a value only until its last use."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from mpcnet.errors import Error, ShapeError, UnsupportedError
from mpcnet.ml.importers.limits import MAX_HELD, allowed
from mpcnet.ml.importers.onnx import calls
from mpcnet.ml.importers.onnx.graph import Graph, Node
from mpcnet.ml.importers.onnx.operators import OPERATORS
from mpcnet.ml.importers.onnx.operators.tables import FORESTS
from mpcnet.ml.layers.module import Module, Parameter, secret
from mpcnet.online import Tensor

MAX_COMPUTED = 1 << 28  # elements of all the public results of one call
MAX_WORK = 1 << 20  # nodes that one call runs, with those that its loops repeat


@dataclass
class _Turns:
    """A loop that is running."""

    start: int
    count: int
    last: list[Any] = field(default_factory=list)  # the values that the latest turn gave
    ends: list[list[Any]] = field(default_factory=list)  # those of each turn that are not carried


def _ends(loops: list[_Turns], node: Node, operands: list[Any]) -> bool:
    """Whether a turn is its loop's last. Then the operands that are not carried become stacks."""
    loop, carried = loops[-1], int(np.ravel(node.attributes["carried"])[0])
    loop.last, collected = operands[2:], operands[2 + carried :]
    loop.ends.append(collected)
    if [x.shape for x in collected] != [x.shape for x in loop.ends[0]]:
        raise ShapeError("the turns of the model's loop give results of different shapes")
    allowed([len(loop.ends), sum(x.size for x in collected)], MAX_HELD)
    if len(loop.ends) < loop.count and np.all(operands[1]):
        return False
    operands[2 + carried :] = map(np.stack, zip(*loops.pop().ends, strict=True))
    return True


class Operation(Module):
    """One node."""

    def __init__(self, name: str, node: Node) -> None:
        self._name, self._node, self._function = name, node, OPERATORS[node.op].for_node()
        self._runs_alone = node.op in FORESTS

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._node.attributes.items())

    def forward(self, first: Any, *rest: Any) -> Any:
        operator = OPERATORS[self._node.op]
        try:
            if isinstance(first, Tensor) or any(isinstance(x, Tensor) for x in rest):
                first = first if operator.plain else secret(first)
                return self._function(first, *rest, **self._node.attributes)
            if not operator.plain:
                return self._function(secret(first), *rest, **self._node.attributes)
            with np.errstate(all="raise", under="ignore"):
                return self._function(first, *rest, **self._node.attributes)
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            if isinstance(error, Error) and not isinstance(error, ShapeError | UnsupportedError):
                raise type(error)(f"the model's node {self._name}: {error}") from error
            shapes = [x.shape for x in (first, *rest)[:4] if x is not None]
            raise ShapeError(
                f"the model's node {self._name} cannot take shapes {shapes}: {error}"
            ) from error


class Network(Module):
    """Its weights are attributes under their full names, and its nodes are in `nodes`."""

    _constant_buffers = True

    def __init__(self, graph: Graph, weights: Mapping[str, Tensor]) -> None:
        self._graph, self.nodes = graph, Module()
        for name, node in zip(graph.names(), graph.nodes, strict=True):
            self.nodes.add_module(name, Operation(name, node))
        for x in graph.secrets:
            setattr(self, x.name, Parameter(weights[x.name]) if x.trained else weights[x.name])
        self._buffers = tuple(x.name for x in graph.secrets if not x.trained)
        given = len(graph.inputs) + len(graph.constants) + len(graph.secrets)
        starts = list(accumulate((node.results for node in graph.nodes), initial=given))
        last, depth, outside = {}, 0, list[int]()
        for at, node in enumerate(graph.nodes):
            last.update(dict.fromkeys([*node.inputs, *range(starts[at], starts[at + 1])], at))
            depth += (node.op == "Loop") - (node.op == "EndLoop")
            outside += [] if depth else [at]
        # For each node: its name, its first result, and the results that nothing needs after it.
        self._plan: list[tuple[str, int, list[int]]] = [
            (name, start, []) for name, start in zip(graph.names(), starts, strict=False)
        ]
        for number in last.keys() - graph.outputs:
            if number is not None and number >= given:
                self._plan[outside[bisect_left(outside, last[number])]][2].append(number)

    def forward(self, /, *args: Any, **options: Any) -> Any:
        """The graph's output, or a tuple of them. Inputs are secret tensors or public arrays."""
        graph = self._graph
        pairs = zip(calls.bind(graph, args, options), graph.inputs, strict=True)
        inputs = [secret(x).astype(declared.dtype) for x, declared in pairs]
        parts = calls.batches(graph, inputs)
        if parts[0] is inputs:
            results = self._run(inputs)
        else:
            runs = inputs[0].engine.together(*(partial(self._run, part) for part in parts))
            sizes = len(parts[0][0]), len(inputs[0])
            results = [calls.joined(each, *sizes) for each in zip(*runs, strict=True)]
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, inputs: list[Tensor]) -> list[Tensor]:
        graph, held, computed = self._graph, 0, 0
        values: list[Any] = [*inputs, *(x.array() for x in graph.constants)]
        values += [getattr(self, x.name) for x in graph.secrets]
        sizes: dict[int, int] = {}  # of the secret results
        loops: list[_Turns] = []
        at = work = 0
        while at < len(graph.nodes):
            node, (name, start, finished) = graph.nodes[at], self._plan[at]
            operands: list[Any] = [x if x is None else values[x] for x in node.inputs]
            at, work = at + 1, work + 1
            if work > MAX_WORK:
                raise ShapeError(f"one call of the model runs over {MAX_WORK:,} nodes")
            if node.op == "EndLoop" and not _ends(loops, node, operands):
                at, turn = loops[-1].start, self._plan[loops[-1].start - 1][1]
                values[turn] = np.asarray(len(loops[-1].ends))
                continue
            if node.op == "Carried" and loops[-1].ends:
                operands[0] = loops[-1].last[node.attributes["place"]]  # type: ignore[index]
            result = getattr(self.nodes, name)(*operands)
            if node.op == "Loop":
                loops.append(_Turns(at, int(np.ravel(operands[0])[0])))
            results = result if isinstance(result, tuple) else (result,)
            if len(results) < node.results:
                raise ShapeError(f"the model's node {name} gives too few results")
            for number, x in enumerate(results[: node.results], start):
                values[number : number + 1] = [x if isinstance(x, Tensor) else np.asarray(x)]
                held += x.size * isinstance(x, Tensor) - sizes.get(number, 0)
                sizes[number] = x.size * isinstance(x, Tensor)
                computed += x.size * (not isinstance(x, Tensor))
            if held > MAX_HELD or computed > MAX_COMPUTED:
                raise ShapeError(
                    f"at its node {name}, the model is over the limit of {MAX_HELD:,} secret or "
                    f"{MAX_COMPUTED:,} public values: use a smaller batch"
                )
            for number in finished:
                values[number], held = None, held - sizes.pop(number)
        return [secret(values[number]).copy() for number in graph.outputs]
