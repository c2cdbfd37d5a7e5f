"""The computation graph from which gradients are computed. `autograd` walks it.

An operation on a tensor that requires a gradient is recorded in one of three ways:
- it has a *rule*, which computes it and says how a gradient passes back;
- it only rearranges elements, and a gradient goes back to where each came from;
- it is made of other operations, which record themselves. If it also reads a value directly, part
  of its gradient would be lost, so its result refuses to be differentiated.

Rules see snapshots of their operands, so later writes never change a gradient.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import wraps
from itertools import count, repeat
from typing import Any, NamedTuple

import numpy as np

from mpcnet.kernels.bilinear import Shape
from mpcnet.online.engine import Engine

_enabled: ContextVar[bool] = ContextVar("recording", default=True)
_reads: ContextVar[list[None] | None] = ContextVar("reads", default=None)

is_grad_enabled = _enabled.get
clock = count().__next__  # it differs between parties, so only its order may be used


class _Recording:
    """Turns recording on or off, as a block or a decorator. It is faster than `contextmanager`."""

    def __init__(self, mode: bool) -> None:
        self._mode = mode

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def run(*args: Any, **options: Any) -> Any:
            with _Recording(self._mode):
                return function(*args, **options)

        return run

    def __enter__(self) -> None:
        self._token = _enabled.set(self._mode)

    def __exit__(self, *exception: object) -> None:
        _enabled.reset(self._token)


def no_grad() -> Any:
    """A block, or a decorated function, whose operations are not recorded."""
    return _Recording(False)


def enable_grad() -> Any:
    """Undo `no_grad` for a block."""
    return _Recording(True)


class Node:
    """The operation that produced one result. `recipe` is None once a backward pass has freed it.

    A node keeps the leaves among its parents alive. Else the work of a backward pass, and so its
    traffic, would depend on when each party collects its garbage.
    """

    __slots__ = ("born", "leaves", "name", "parents", "recipe")

    def __init__(self, name: str, parents: Sequence["Node"], recipe: Any) -> None:
        self.name = name
        self.parents = parents
        self.recipe = recipe
        self.born = clock()
        self.leaves = [node.recipe.tensor() for node in parents if type(node.recipe) is Leaf]


class Leaf(NamedTuple):
    """The recipe of a tensor that accumulates its gradient. It holds the tensor weakly."""

    tensor: Callable[[], Any]


class Pulls(NamedTuple):
    """The recipe of a rule: for each parent, its shape and what gives its gradient."""

    prepare: Callable[[Any], Any] | None
    pulls: list[tuple[Shape, Callable[[Any], Any]]]


class Gather(NamedTuple):
    """The recipe of a rearrangement: its operands' shapes, and which of them are the parents."""

    function: Callable[..., Any]
    shapes: list[Shape]
    tracked: list[int]


UNDEFINED = "undefined"


class Secret:
    """The interface of `Tensor` that the modules below it use."""

    __slots__ = ()

    engine: Engine
    number: int
    dtype: np.dtype[Any]

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def node(self) -> Node | None:
        """The tensor's node in the graph, if it requires a gradient."""
        raise NotImplementedError

    def snapshot(self, node: Node | None = None) -> Any:
        """A new tensor with the current value and the given node."""
        raise NotImplementedError


def note_read() -> None:
    """Called when the value of a tensor that requires a gradient is read directly."""
    if (reads := _reads.get()) is not None and _enabled.get():
        reads.append(None)


def gathered(function: Callable[..., Any], operands: Sequence[Any]) -> Node | None:
    """The node of a rearrangement of operands, secret or public."""
    if not _enabled.get():
        return None
    nodes = [x.node if isinstance(x, Secret) else None for x in operands]
    if not any(nodes):
        return None
    shapes = [x.shape if isinstance(x, Secret) else np.shape(x) for x in operands]
    tracked = [index for index, node in enumerate(nodes) if node]
    return Node("a rearrangement", list(filter(None, nodes)), Gather(function, shapes, tracked))


Rule = Callable[..., Any]

named_rules: dict[str, Rule] = {}  # for operations of the layers above, which cannot be imported


def record(
    name: str, function: Callable[..., Any], rule: Rule | None, args: Any, options: dict[str, Any]
) -> Any:
    """Run an operation of which an operand requires a gradient.

    A rule is called as rule(function, *args, **options). It returns the result, a list of
    (operand, pull), and optionally a step that all pulls need first. A pull takes the result's
    gradient, and returns the operand's, before any broadcast is summed out, or a pair of that and a
    public factor. Of several results the first has the gradient, unless a dict stands for the list:
    it gives each result's place a tuple of its own list and optional step.

    A rule may also return NotImplemented, to leave this call to the operation's parts, or a
    function with the operation's parameters, whose parts then stand in for them.
    """
    if rule := rule or named_rules.get(name):
        nodes: dict[int, Node | None] = {}

        def freeze(x: Secret) -> Any:
            snapshot = x.snapshot()
            nodes[id(snapshot)] = x.node
            return snapshot

        with no_grad():
            outcome = rule(function, *copied(args, freeze), **options and copied(options, freeze))
        if callable(outcome):
            function = outcome
        elif outcome is not NotImplemented:
            result, pulls, *prepare = outcome
            ways = pulls if isinstance(pulls, dict) else {0: (pulls, *prepare)}
            return _placed(result, name, {at: _node(name, nodes, *ways[at]) for at in ways})
    reads: list[None] = []
    token = _reads.set(reads)
    try:
        result = function(*args, **options)
    finally:
        _reads.reset(token)
    if not reads:
        return result
    with no_grad():
        return _placed(result, name, {})


def _node(name: str, nodes: dict[int, Node | None], pulls: Any, prepare: Any = None) -> Node | None:
    edges = [(node, x.shape, pull) for x, pull in pulls if (node := nodes.get(id(x)))]
    recipe = Pulls(prepare, [edge[1:] for edge in edges])
    return Node(name, [edge[0] for edge in edges], recipe) if edges else None


def copied(value: Any, copy: Callable[[Secret], Any]) -> Any:
    """A copy of the arguments that later writes do not affect. `copy` is called on each tensor."""
    if isinstance(value, Secret):
        return copy(value)
    if type(value) in (list, tuple):
        return type(value)(map(copied, value, repeat(copy)))
    if type(value) is dict:
        return {key: copied(item, copy) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value


def _placed(result: Any, name: str, nodes: dict[int, Node | None], at: int = 0) -> Any:
    """Attach the nodes to the results. A float without a node cannot be differentiated."""
    if isinstance(result, Secret):
        node = nodes[at] if at in nodes else Node(name, (), UNDEFINED)
        return result.snapshot(node) if result.dtype.kind == "f" else result
    if not isinstance(result, tuple | list):
        return result
    items = [_placed(item, name, nodes, at) for at, item in enumerate(result)]
    return getattr(type(result), "_make", type(result))(items)
