"""The backward pass.

A gradient travels as a tensor and a public factor. A mean over a batch, or a product with a public
number, changes only the factor. That saves a truncation, and keeps small gradients clear of the
last place; optimizers fold the factor into the learning rate. The tensor is at most 256 times the
true gradient, so gradients have a range that much smaller than other values.

All nodes whose gradients are complete are processed together, in shared rounds.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mpcnet.errors import ProgramError, ShapeError, UnsupportedError
from mpcnet.kernels.bilinear import Shape
from mpcnet.online import graph, unfinished
from mpcnet.online.dispatch import implements
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed, sum_together
from mpcnet.online.graph import Gather, Leaf, Node, Pulls
from mpcnet.online.ops.operands import Operand, real, to_fixed
from mpcnet.online.tensor import FLOAT, Tensor

SMALLEST_FACTOR = 2.0**-8


@dataclass(slots=True, eq=False)
class Flow:
    """The gradient `tensor * factor`. Calling it gives that product."""

    tensor: Tensor
    factor: float

    def __call__(self) -> Fixed:
        return self.tensor.fixed if self.factor == 1 else self.tensor.fixed.times(self.factor)


class One(Tensor):
    """The gradient with which a backward pass starts: a 1 that need not be multiplied by."""

    __slots__ = ()


def gradient_of(parameter: Tensor) -> Flow | None:
    """A parameter's gradient, with its factor still apart unless someone has read `grad`."""
    if (grad := parameter.grad) is None:
        return None
    return grad.pending if isinstance(grad.pending, Flow) else Flow(grad, 1.0)


def _common_factor(flows: Sequence[Flow]) -> float:
    factor = max((flow.factor for flow in flows), key=abs, default=1.0)
    return math.copysign(min(max(abs(factor), SMALLEST_FACTOR), 1), factor)


def _settled(flows: Sequence[Flow]) -> bool:
    return len(flows) == 1 and SMALLEST_FACTOR <= abs(flows[0].factor) <= 1


def total(flows: Sequence[Flow]) -> Flow:
    """The sum, with a factor from `SMALLEST_FACTOR` to 1 in size."""
    if _settled(flows):
        return flows[0]
    factor = _common_factor(flows)
    parts = (Flow(flow.tensor, flow.factor / factor) for flow in flows)
    return Flow(Tensor(sum_together(flows[0].tensor.engine, parts)), factor)


def summed_axes(full: Shape, shape: Shape) -> tuple[int, ...]:
    """The axes along which `shape` was broadcast."""
    padded = (1,) * (len(full) - len(shape)) + shape
    return tuple(axis for axis, size in enumerate(padded) if size != full[axis])


def _summed_to(gradient: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from this shape."""
    if gradient.shape == shape and gradient.dtype == FLOAT:
        return gradient
    x = real(gradient)
    return Tensor(x.sum(summed_axes(x.shape, shape)).reshape(shape))


def _pull(recipe: Pulls, flow: Flow) -> list[Flow]:
    given = recipe.prepare(flow.tensor) if recipe.prepare else flow.tensor
    tasks = [partial(_pull_one, given, flow.factor, *pull) for pull in recipe.pulls]
    return flow.tensor.engine.together(*tasks)


def _pull_one(given: Any, factor: float, shape: Shape, pull: Callable[[Any], Any]) -> Flow:
    result = pull(given)
    tensor, own = result if isinstance(result, tuple) else (result, 1.0)
    return Flow(_summed_to(tensor, shape), own * factor)


def _written(view: Callable[[Any], Any], shape: Shape, part: Any) -> Any:
    """An array of this shape, with `part` in a view of it, and zeros elsewhere."""
    whole = np.empty if part.size == math.prod(shape) else np.zeros
    view(out := whole(shape, np.uint64))[...] = part
    return out


def _scatter(recipe: Gather, flow: Flow) -> list[Flow]:
    """Add each element's gradient to the position that the element came from."""
    function, shapes, tracked = recipe
    if len(shapes) == 1:
        probe = np.empty(shapes[0], np.uint64)
        view = function(probe)
        if np.may_share_memory(view, probe) and view.flags.writeable:  # so no place comes twice
            write = partial(_written, function, shapes[0])
            if view.size == probe.size:
                return [Flow(unfinished.permuted(flow.tensor, write), flow.factor)]
            return [Flow(Tensor(flow.tensor.fixed.rearrange(write)), flow.factor)]
    x = flow.tensor.fixed
    ends = np.cumsum([1, *map(math.prod, shapes)]).tolist()  # place 0 takes what came from nowhere
    numbers = [
        np.arange(start, end, dtype=np.uint64).reshape(shape)
        for start, end, shape in zip(ends, ends[1:], shapes, strict=False)
    ]
    places = np.ravel(function(*numbers)).astype(np.intp)

    def add(part: Any) -> Any:
        np.add.at(out := np.zeros(ends[-1], np.uint64), places, part.ravel())
        return out

    flat = x.linear(add, growth=int(np.bincount(places)[1:].max(initial=1)))
    pieces = (flat[ends[at] : ends[at + 1]].reshape(shapes[at]) for at in tracked)
    return [Flow(Tensor(piece), flow.factor) for piece in pieces]


def _collect(tensor: Tensor | None, flows: list[Flow]) -> None:
    """Add flows to a leaf's `grad`, to which another backward pass may add meanwhile."""
    if tensor is None or not tensor.requires_grad:
        return
    while True:
        if earlier := gradient_of(tensor):
            flows, tensor.grad = [Flow(earlier.tensor.snapshot(), earlier.factor), *flows], None
        flows = [total(flows)]
        if tensor.grad is None:
            tensor.grad = Tensor.deferred(tensor.engine, tensor.shape, flows[0])
            return


def _is_local(node: Node, flows: Sequence[Flow]) -> bool:
    """Whether a step is sure to take no round."""
    if not isinstance(node.recipe, Gather):
        return False
    return _settled(flows) or not any(flow.factor % _common_factor(flows) for flow in flows)


def _step(node: Node, flows: list[Flow], retain: bool) -> Sequence[Flow | None]:
    """The gradients of a node's parents. None stands for zero."""
    recipe = node.recipe
    if not flows:
        return [None] * len(node.parents)
    if isinstance(recipe, Leaf):
        _collect(recipe.tensor(), flows)
        return ()
    if isinstance(recipe, Gather):  # it holds no value, so a view of a parameter can be used again
        return _scatter(recipe, total(flows))
    if not retain:
        node.recipe = None
    return _pull(recipe, total(flows)) if isinstance(recipe, Pulls) else recipe(total(flows))


def _consumers(root: Node, ends: Collection[Node]) -> Counter[Node]:
    """How many edges lead to each node. Raises before anything is computed if one is unusable."""
    counts: Counter[Node] = Counter()
    stack = [root]
    while stack:
        if (node := stack.pop()) in ends:
            continue
        if node.recipe is graph.UNDEFINED:
            raise UnsupportedError(f"{node.name} has no gradient here: detach() its operands")
        if node.recipe is None:
            raise ProgramError(
                f"a backward pass has already gone through this {node.name}: compute it again, "
                "or give the first pass retain_graph=True"
            )
        for parent in node.parents:
            counts[parent] += 1
            if counts[parent] == 1:
                stack.append(parent)
    return counts


def propagate(
    root: Node, flow: Flow, retain: bool = False, ends: Collection[Node] = ()
) -> dict[Node, list[Flow]]:
    """Add to the `grad` of every leaf that the root depends on. Return what reaches the `ends`."""
    ends = set(ends)
    engine, waiting = flow.tensor.engine, _consumers(root, ends)
    flows, ready = {root: [flow]}, [root]
    with graph.no_grad():
        while ready := [node for node in ready if node not in ends]:
            # Local steps go first, so that a view in one branch does not cost it its turn.
            now = {node: None for node in ready if _is_local(node, flows.get(node, ()))}
            now = now or dict.fromkeys(ready)
            steps = [partial(_step, node, flows.pop(node, []), retain) for node in now]
            ready = [node for node in ready if node not in now]
            for node, gradients in zip(now, engine.together(*steps), strict=True):
                for parent, gradient in zip(node.parents, gradients, strict=True):
                    if gradient is not None:
                        flows.setdefault(parent, []).append(gradient)
                    waiting[parent] -= 1
                    if not waiting[parent]:
                        ready.append(parent)
    return flows


@implements("backward")
def backward(x: Tensor, gradient: Operand | None = None, retain_graph: bool = False) -> None:
    """Add to `grad` of each tensor that requires one. `gradient` is that of x, by default 1."""
    if x.node is None:
        raise ProgramError(
            "backward needs a result of tensors on which requires_grad_() was called"
        )
    engine = x.engine
    if gradient is None:
        if x.size != 1:
            raise ShapeError(f"backward needs a gradient for shape {x.shape}, or a sum or mean")
        unit = 1 << engine.precision
        share = engine.protocol.constant(np.array(unit, np.uint64).reshape(x.shape))
        seed: Tensor = One(Fixed(engine, share, engine.precision, unit))
    else:
        with graph.no_grad():
            seed = Tensor(to_fixed(engine, gradient, FLOAT))
        if seed.shape != x.shape:
            raise ShapeError(f"backward got a gradient of shape {seed.shape} for shape {x.shape}")
    propagate(x.node, Flow(seed, 1.0), retain_graph)


def leave_unfinished(x: Tensor, parts: int) -> None:
    """Make the backward pass from x leave weights' gradients `Unfinished`, as one of `parts` terms.

    That holds for a weight that is an operand of a single matrix product or convolution.
    """

    def is_weight(node: Node) -> bool:
        while isinstance(node.recipe, Gather) and len(node.recipe.shapes) == 1:
            (node,) = node.parents
        return isinstance(node.recipe, Leaf)

    for node in _consumers(x.node, ()) if x.node else ():
        if node.name in ("matmul", "convolution") and isinstance(node.recipe, Pulls):
            pulls = [
                (shape, unfinished.as_part(parts, pull) if is_weight(parent) else pull)
                for parent, (shape, pull) in zip(node.parents, node.recipe.pulls, strict=True)
            ]
            node.recipe = node.recipe._replace(pulls=pulls)


def _sources(root: Node, time: int) -> list[Node]:
    """The nodes older than `time` that the graph of `root` starts from."""
    seen, stack = {root: None}, [root]
    while stack:
        if (node := stack.pop()).born > time:
            stack += [parent for parent in dict.fromkeys(node.parents) if parent not in seen]
            seen.update(dict.fromkeys(node.parents))
    return [node for node in seen if node.born < time]


def checkpoint(function: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """Call `function(*args)` without keeping its intermediates. The backward pass recomputes them.

    That trades a second forward pass for memory. Random values, such as dropout's, are the same
    both times. The function returns one tensor. Neither it, nor any tensor that it uses beside its
    arguments, may change in between.
    """
    options.pop("use_reentrant", None)
    if not graph.is_grad_enabled():
        return function(*args, **options)

    def copies(arguments: Any) -> Any:
        return graph.copied(arguments, lambda x: x.snapshot(x.node))

    # Both runs are recorded, so that they take the same rounds, and draw in the same order.
    engine, saved, start = Engine.current(), copies((args, options)), graph.clock()
    with engine.taping(None) as tape:
        result = function(*args, **options)
    if not isinstance(result, Tensor):
        raise UnsupportedError("checkpoint needs a function that returns one tensor")
    if result.node is None:
        return result
    sources = _sources(result.node, start)

    def again(flow: Flow) -> list[Flow | None]:
        operands, settings = copies(saved)
        with graph.enable_grad(), engine.taping(tape):
            node = function(*operands, **settings).node
        if node is None or not set(_sources(node, start)) <= set(sources):
            raise ProgramError("a checkpointed function, or a tensor that it uses, has changed")
        flows = propagate(node, flow, ends=sources)
        return engine.together(*(partial(_total_or_none, flows.get(end)) for end in sources))

    return result.snapshot(Node("checkpoint", sources, again))


def _total_or_none(flows: list[Flow] | None) -> Flow | None:
    return total(flows) if flows else None
