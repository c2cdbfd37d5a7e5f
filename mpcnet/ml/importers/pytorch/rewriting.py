"""What is done to a recorded graph before it becomes steps: formulas, and secret numbers.

A change at a node depends only on the nodes before it, so paths that agreed still do.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx

from mpcnet.ml.importers import forms, rewrites
from mpcnet.ml.importers.draft import Draft, Step
from mpcnet.ml.importers.pytorch.lowering import usual
from mpcnet.ml.importers.pytorch.operations import ARITHMETIC, WRITES, objection, signature
from mpcnet.ml.importers.pytorch.symbols import Private, numbers_in, put

_ALIKE = "add div erf exp log mul neg pow reciprocal rsqrt sigmoid sqrt sub tanh"
_NAMES = {name: name.title() for name in _ALIKE.split()} | {"truediv": "Div"}
_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "var": "Variance"}
_CASTS = ("double", "float", "half", "to", "type_as")
_FUSED = {"Div": "truediv", "Gelu": "F.gelu", "OverRoot": "over_root", "Sigmoid": "sigmoid"}
_FUSED |= {"Mul": "mul", "Softplus": "F.softplus", "Standardize": "standardize", "Swish": "F.silu"}

# Steps that do nothing but give their result.
PURE = {*ARITHMETIC, *_NAMES, *_REDUCTIONS, *_CASTS, "clone", "held", "over_root", "square"}


def _viewed(node: fx.Node, name_of: Callable[[Any], str]) -> Step | None:
    """A node as the rewrites know it."""
    op, args, outputs = str(node.target).removeprefix("F."), node.args, (node.name,)
    if op in _CASTS:
        floats = all(not isinstance(x, torch.dtype) or x.is_floating_point for x in args)
        return Step("Cast", (name_of(args[0]),), outputs, {"to": 1}) if floats else None
    if op in (*_NAMES, "square") and not node.kwargs:
        inputs = tuple(map(name_of, args * (1 + (op == "square"))))
        return Step(_NAMES.get(op, "Mul"), inputs, outputs)
    if op not in _REDUCTIONS or objection(op, list(args), usual(node.kwargs)) is not None:
        return None
    given = signature(op).bind(*args, **usual(node.kwargs)).arguments
    axes, correction = (
        np.ravel(given.get("dim", ())),
        given.get("correction", given.get("unbiased", 1)),
    )
    if axes.dtype.kind != "i" or correction not in (0, 1) or given.get("keepdim") is not True:
        return None
    attributes = {"axes": tuple(axes.tolist()), "correction": int(correction)}
    return Step(_REDUCTIONS[op], (name_of(given["input"]),), outputs, attributes)


def fuse(graph: fx.Graph, scalar: Callable[[str], float | None]) -> None:
    """`scalar` gives the value of a tensor that `forward` has made of one number."""
    draft, nodes, grad = Draft({}, [], []), {x.name: x for x in graph.nodes}, True

    def name_of(x: Any) -> str:
        if isinstance(x, fx.Node):
            return x.name
        nodes[name := draft.add(x) if isinstance(x, int | float) else draft.fresh()] = x
        return name

    for node in graph.nodes:
        if node.op == "placeholder" or node.meta["size"]:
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
            for new in rewrites.fuse(draft, step) or ():
                draft.note(new)
                if new.outputs != step.outputs:
                    with graph.inserting_before(node):
                        nodes[new.outputs[0]] = graph.node_copy(node)
                own = nodes[new.outputs[0]]
                own.target, own.args = _FUSED[new.op], tuple(nodes[x] for x in new.inputs)
                own.kwargs = new.attributes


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
                scales = op in ("div", "mul", "truediv") or place == "alpha"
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
