"""What is done to a recorded graph before it becomes steps: formulas, and secret numbers.

A formula or number at a node depends only on the nodes before it, so paths that agreed still do.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import fx

from mpcnet.ml.importers import forms, rewrites
from mpcnet.ml.importers.draft import Draft, Step
from mpcnet.ml.importers.pytorch.lowering import usual
from mpcnet.ml.importers.pytorch.operations import ARITHMETIC, WRITES, objection, signature
from mpcnet.ml.importers.pytorch.shapes import SHAPES
from mpcnet.ml.importers.pytorch.steps import BRANCHES
from mpcnet.ml.importers.pytorch.symbols import Private, numbers_in, put

_ALIKE = "add div erf exp log mul neg pow reciprocal rsqrt sigmoid sqrt sub tanh"
_NAMES = {name: name.title() for name in _ALIKE.split()} | {
    "truediv": "Div",
    "over_root": "OverRoot",
}
_MOVING = ("flatten", "reshape", "squeeze", "unsqueeze", "view")
_OF_SIZES = dict.fromkeys(("len", "numel", "shape", "size"), "Shape") | {"getitem": "Gather"}
_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "var": "Variance"}
_ROOTS = {"Deviation": "std", "RootMeanSquare": "root_mean_square"}
_ROOTS |= {"RootSumSquare": "root_sum_square"}
_CASTS = ("double", "float", "half", "to", "type_as")
_FUSED = {new: old for old, new in _NAMES.items()} | _ROOTS
_FUSED |= {"Gelu": "F.gelu", "RootOfSum": "root_of_sum"}
_FUSED |= {"Softplus": "F.softplus", "Standardize": "standardize", "Swish": "F.silu"}
_ROUNDINGS = ("ceil", "floor", "int", "long", "round", "trunc")
_EXACT = {
    *SHAPES,
    "abs",
    "add",
    "amax",
    "amin",
    "maximum",
    "minimum",
    "neg",
    "relu",
    "sub",
    "where",
}
_EXACT |= {"clamp", "clamp_max", "clamp_min", "clip", "detach", "masked_fill", "setitem"}

# A secret constant among their operands needs further bits.
SCALING = ("div", "exact_at_ties", "floordiv", "mod", "mul", "root_of_sum", "truediv")

# Steps that do nothing but give their result.
PURE = {*ARITHMETIC, *_NAMES, *_MOVING, *_REDUCTIONS, *_CASTS, *_ROOTS.values()}
PURE |= {"clone", "held", "root_of_sum", "square"}


def _to_whole(node: fx.Node) -> bool:
    given = *node.args, *node.kwargs.values()
    return any(isinstance(x, torch.dtype) and not x.is_floating_point for x in given)


def _viewed(node: fx.Node, name_of: Callable[[Any], str]) -> Step | None:
    """A node as the rewrites know it. One that only moves elements is kept as an attribute."""
    op, args, outputs = str(node.target).removeprefix("F."), node.args, (node.name,)
    if node.meta["size"] and op != "sub":
        return Step(_OF_SIZES[op], (name_of(args[0]),), outputs) if op in _OF_SIZES else None
    if op in _CASTS:
        floats = not _to_whole(node)
        return Step("Cast", (name_of(args[0]),), outputs, {"to": 1}) if floats else None
    if op in _MOVING and args:
        return Step("Reshape", (name_of(args[0]),), outputs, {"node": node})
    if op in (*_NAMES, "square") and not node.kwargs:
        inputs = tuple(map(name_of, args * (1 + (op == "square"))))
        return Step(_NAMES.get(op, "Mul"), inputs, outputs)
    if op not in _REDUCTIONS or objection(op, list(args), usual(node.kwargs)) is not None:
        return None
    given = signature(op).bind(*args, **usual(node.kwargs)).arguments
    axes = np.ravel(given.get("dim", ())).tolist()
    keepdims, correction = (
        given.get("keepdim", False),
        given.get("correction", given.get("unbiased", 1)),
    )
    known = all(type(x) is int for x in axes) and type(keepdims) is bool
    if not known or correction not in (0, 1):
        return None
    attributes = {"axes": tuple(axes), "keepdims": keepdims, "correction": int(correction)}
    return Step(_REDUCTIONS[op], (name_of(given["input"]),), outputs, attributes)


def _become(node: fx.Node, step: Step, operands: tuple[Any, ...]) -> None:
    """The reverse of `_viewed`."""
    options = step.attributes
    if original := options.get("node"):
        target, operands, options = original.target, operands + original.args[1:], original.kwargs
    else:
        target = _FUSED[step.op]
    if step.op in _ROOTS:
        more = {"correction": options["correction"]} if step.op == "Deviation" else {}
        options = {"dim": options["axes"], "keepdim": options["keepdims"], **more}
    node.target, node.args, node.kwargs = target, operands, options


def rewrite(graph: fx.Graph, rule: rewrites.Rule, scalar: Callable[[str], float | None]) -> None:
    """`scalar` gives the value of a tensor that `forward` has made of one number."""
    draft, nodes, grad = Draft({}, [], []), {x.name: x for x in graph.nodes}, True

    def name_of(x: Any) -> str:
        if isinstance(x, fx.Node):
            return x.name
        nodes[name := draft.add(x) if isinstance(x, int | float) else draft.fresh()] = x
        return name

    for node in graph.nodes:
        if node.op == "placeholder":
            continue
        if node.meta["size"]:
            if step := _viewed(node, name_of):
                draft.note(step)
            continue
        writes = node.target in (*WRITES, "call") or node.kwargs.get("inplace")
        if writes or node.meta["grad"] != grad:  # what was computed before may have changed
            draft, grad = Draft({}, [], []), node.meta["grad"]
        source = node.all_input_nodes[0] if node.all_input_nodes else node
        value = scalar(node.args[0]) if node.target == "held" else draft.scalar(source.name)
        if value is not None and node.target in ("clone", "held", "sqrt"):
            value = abs(value) ** 0.5 if node.target == "sqrt" else value
            draft.constants[node.name] = draft.constants[draft.add(value)]
        elif step := _viewed(node, name_of):
            draft.note(step)
            for new in rule(draft, step) or ():
                draft.note(new)
                if new.outputs != step.outputs:
                    with graph.inserting_before(node):
                        nodes[new.outputs[0]] = graph.node_copy(node)
                _become(nodes[new.outputs[0]], new, tuple(nodes[x] for x in new.inputs))


def mark_rounded(graph: fx.Graph, choices: list[Any], places: set[tuple[Any, ...]]) -> None:
    """Make the products and quotients that are rounded to whole numbers exact at their ties.

    `places` collects them from all paths, by their positions and the choices before them.
    """
    nodes, rounded = list(graph.nodes), set[fx.Node]()
    passed = list(accumulate(x.target in BRANCHES for x in nodes))
    for at, node in reversed(list(enumerate(nodes))):
        op, place = (
            str(node.target).removeprefix("F.").removesuffix("_"),
            (at, *choices[: passed[at]]),
        )
        writes = node.target in WRITES and not rounded.isdisjoint(node.all_input_nodes[:1])
        if node.meta["size"] or node.op == "placeholder":
            continue
        if op in ("div", "mul", "truediv") and len(node.args) == 2 and not node.kwargs:
            if writes or node in rounded or place in places:
                places.add(place)
                node.target = str(node.target).replace(op, "exact_at_ties")
                node.kwargs = {"divides": int(op != "mul")}
        elif op in _ROUNDINGS or (op in _EXACT and (writes or node in rounded or _to_whole(node))):
            rounded.update(node.all_input_nodes)


def hide_numbers(graph: fx.Graph, constant: Callable[[Private, float, forms.Form], str]) -> None:
    """Put a secret in the place of each private number that meets a tensor.

    `constant` gives its name, from the number, the value that is needed and that value's form.
    """

    def add(op: str, args: tuple[Any, ...], **options: Any) -> fx.Node:
        node: fx.Node = graph.call_method(op, args, options)
        node.meta.update(size=False, grad=False, private=False)
        return node

    def hide(node: fx.Node) -> None:
        for place, x in numbers_in(str(node.target), node.args, node.kwargs):
            op = str(node.target).removesuffix("_")
            if isinstance(x, Private):
                factor = forms.inverted(np.array(x)) if op in ("div", "truediv") and place else None
                if factor is not None:
                    node.target = str(node.target).replace(op, "mul")
                scales = op in SCALING or place == "alpha"
                # A term of a weight alone, as `eps` is of a stored variance, may be as small.
                scales |= op == "add" and [y.target for y in node.all_input_nodes] == ["own"]
                value = float(x if factor is None else factor)
                with graph.inserting_before(node):
                    x = add("held", (constant(x, value, "fine" if scales else "wide"),))
            elif isinstance(x, fx.Node) and x.meta["size"] and x.meta["private"]:
                with graph.inserting_before(node):  # a product of a size and such a number, say
                    x = add(str(x.target).removesuffix("_"), x.args, **x.kwargs)
                hide(x)
            put(node, place, x)

    for node in list(graph.nodes):
        if node.op != "placeholder" and not node.meta["size"]:
            hide(node)
