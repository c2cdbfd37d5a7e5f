"""Formulas that models spell out, as single steps, which cost less and lose no digits.

The rules are written in ONNX's names of operators, and serve PyTorch's traces too. A rule replaces
only a formula's last step. The others stay if anything else reads them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mpcnet.ml.importers.draft import Draft, Step

# A pattern is (operator, *operands), a constant's value, or a variable: a name for any value.
Pattern = Any
Rule = Callable[[Draft, Step], list[Step] | None]
Bound = dict[str, str]
Rules = list[tuple[Pattern, str, dict[str, Any]]]

_FLOATS = (1, 10, 11, 16)  # ONNX's numbers of these types
_ALIKE_STEPS = 3  # how far back two values are compared

_MOVING = ("Expand", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_ROOTS = {"ReduceMean": "RootMeanSquare", "ReduceSum": "RootSumSquare"}

_CUBES = [("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))]
_SMALL_SQUARE = ("Mul", ("Mul", 0.044715, "x"), "x")
_ROOT = math.sqrt(2 / math.pi)
_CURVES = [
    ("none", ("Erf", ("Div", "x", math.sqrt(2)))),
    ("none", ("Erf", ("Mul", "x", math.sqrt(0.5)))),
    *(("tanh", ("Tanh", ("Mul", _ROOT, ("Add", "x", ("Mul", 0.044715, x))))) for x in _CUBES),
    ("tanh", ("Tanh", ("Mul", ("Mul", "x", _ROOT), ("Add", 1, _SMALL_SQUARE)))),
]
_LATER_CURVE = ("Tanh", ("Mul", _ROOT, ("Add", "x", ("Mul", _SMALL_SQUARE, "x"))))
_LOGISTIC = ("Add", 1, ("Exp", ("Neg", "x")))


def _gelus(form: str, curve: Pattern) -> Rules:
    patterns = (
        ("Mul", 0.5, ("Mul", "x", ("Add", 1, curve))),
        ("Mul", "x", ("Mul", 0.5, ("Add", 1, curve))),
        ("Mul", ("Mul", 0.5, "x"), ("Add", 1, curve)),
    )
    return [(pattern, "Gelu", {"approximate": form}) for pattern in patterns]


def _quotients(divisor: Pattern) -> list[Pattern]:
    inverses = ("Reciprocal", divisor), ("Div", 1, divisor), ("Mul", ("Reciprocal", divisor), 1)
    return [("Div", "x", divisor), *(("Mul", "x", inverse) for inverse in inverses)]


def _over_roots(square: Pattern) -> list[Pattern]:
    return [*_quotients(("Sqrt", square)), *_quotients(("Pow", square, 0.5))] + [
        ("Mul", "x", inverse) for inverse in (("Rsqrt", square), ("Pow", square, -0.5))
    ]


# Blueprints of version 1 were made with the first of each pair alone.
_ACTIVATIONS: tuple[Rules, Rules] = (
    [
        *(rule for curve in _CURVES for rule in _gelus(*curve)),
        (("Mul", "x", ("Sigmoid", "x")), "Swish", {}),
    ],
    [
        *_gelus("tanh", _LATER_CURVE),
        (("Div", "x", _LOGISTIC), "Swish", {}),
        (("Div", 1, _LOGISTIC), "Sigmoid", {}),
        (("Reciprocal", _LOGISTIC), "Sigmoid", {}),
        (("Log", ("Add", 1, ("Exp", "x"))), "Softplus", {}),
    ],
)
_PADDED = ("Add", "variance", "epsilon")
_NORMALIZATIONS = _over_roots(_PADDED)[:3], [*_over_roots(_PADDED)[3:], *_over_roots("variance")]
_SQUARES = [("Pow", "x", 2), ("Mul", "x", "x")]
# An inverse is small where its operand is large, and has few digits then. A quotient has all.
_INVERSES: Rules = [
    *((pattern, "OverRoot", {}) for pattern in _over_roots("y") if pattern[0] == "Mul"),
    *((pattern, "Div", {}) for pattern in _quotients("y")[1:]),
]


def _maker(draft: Draft, name: str) -> Step | None:
    return draft.maker(_uncast(draft, name))


def _uncast(draft: Draft, name: str) -> str:
    step = draft.maker(name, "Cast") if draft.version > 1 else None
    return _uncast(draft, step.inputs[0]) if step and step.attributes["to"] in _FLOATS else name


def _alike(draft: Draft, first: str, second: str, steps: int = _ALIKE_STEPS) -> bool:
    """Whether two values are one, or are computed in the same way."""
    if _uncast(draft, first) == _uncast(draft, second):
        return True
    a, b = _maker(draft, first), _maker(draft, second)
    if not (a and b and steps and draft.version > 1 and a.op == b.op in ("ReduceMean", "Sub")):
        return False
    if a.op == "ReduceMean" and not (_axes(draft, a) and _axes(draft, a) == _axes(draft, b)):
        return False
    pairs = list(zip(a.inputs, b.inputs, strict=False))[: 1 + (a.op == "Sub")]
    return all(_alike(draft, *pair, steps - 1) for pair in pairs)


def _matches(draft: Draft, pattern: Pattern, name: str, bound: Bound) -> Iterator[Bound]:
    if isinstance(pattern, str):
        if _alike(draft, bound.get(pattern, name), name):
            yield {pattern: name, **bound}
    elif isinstance(pattern, tuple):
        if step := _maker(draft, name):
            yield from _step_matches(draft, pattern, step, bound)
    elif (value := draft.scalar(name)) is not None and len(draft.constants[name].shape) < 2:
        closeness = max(2e-5, float(np.finfo(np.result_type(draft.constants[name].dtype, "e")).eps))
        if math.isclose(value, pattern, rel_tol=closeness):
            yield bound


def _orders(step: Step) -> tuple[tuple[str, ...], ...]:
    """A step's operands, in each order that gives the same result."""
    return (step.inputs, step.inputs[::-1])[: 1 + (step.op in ("Add", "Mul"))]


def _step_matches(draft: Draft, pattern: Pattern, step: Step, bound: Bound) -> Iterator[Bound]:
    op, first, *rest = pattern
    if step.op != op or len(step.inputs) != 1 + len(rest):
        return
    for inputs in _orders(step):
        for found in _matches(draft, first, inputs[0], bound):
            yield from _matches(draft, rest[0], inputs[1], found) if rest else [found]


def _axes(draft: Draft, step: Step) -> tuple[int, ...] | None:
    """Those of a reduction that keeps them."""
    given = draft.constants.get(step.padded(2)[1])
    axes = tuple(given.read().ravel().tolist()) if given else step.attributes.get("axes")
    return axes if axes and step.attributes.get("keepdims", 1) else None


def _standardized(draft: Draft, found: Bound, output: str) -> Step | None:
    epsilon = draft.scalar(found["epsilon"]) if "epsilon" in found else 0.0
    x, total = found["x"], _maker(draft, found["variance"])
    sums = ("ReduceMean", "ReduceSum", "Variance")[: 3 if draft.version > 1 else 1]
    if epsilon is None or not 0 <= epsilon <= 1e-2 or not total or total.op not in sums:
        return None
    if not (axes := _axes(draft, total)):
        return None
    attributes = {"axes": axes, "epsilon": epsilon, "centred": 0}
    shift = _maker(draft, x)
    mean = _maker(draft, shift.inputs[1]) if shift and shift.op == "Sub" else None
    if shift and mean and mean.op == "ReduceMean" and _axes(draft, mean) == axes:
        attributes["centred"] = int(_alike(draft, mean.inputs[0], shift.inputs[0]))
    source = shift.inputs[0] if shift and attributes["centred"] else x
    if total.op == "Variance":
        fits = attributes["centred"] and any(_alike(draft, total.inputs[0], y) for y in (source, x))
        attributes["correction"] = total.attributes["correction"]
    else:
        fits = any(any(_matches(draft, square, total.inputs[0], {"x": x})) for square in _SQUARES)
        attributes |= {"summed": 1} if total.op == "ReduceSum" else {}
    return Step("Standardize", (source,), (output,), attributes) if fits else None


def _is_count(draft: Draft, name: str) -> bool:
    """Whether a value is a size, a size less one, or a constant of at least 1."""
    if (step := draft.maker(name)) is None:
        return (draft.scalar(name) or 0) >= 1
    lessens = step.op == "Sub" and draft.scalar(step.inputs[1]) == 1
    picks = lessens or step.op in (*_MOVING, "Cast", "Gather", "ReduceProd", "Slice")
    return step.op in ("Shape", "Size") or (picks and _is_count(draft, step.inputs[0]))


def _root_of(draft: Draft, variance: str, output: str, top: bool = False) -> list[Step]:
    """Steps for a variance's root that never round the variance, or none if it is no variance.

    Sums and means of squares count too. At the `top`, any term may be added, as `eps` is.
    """
    if not (step := draft.maker(variance)):
        return []
    if step.op == "Variance":
        return [replace(step, op="Deviation", outputs=(output,))]
    if step.op in _ROOTS:
        for found in (x for form in _SQUARES for x in _matches(draft, form, step.inputs[0], {})):
            return [
                Step(_ROOTS[step.op], (found["x"], *step.inputs[1:]), (output,), step.attributes)
            ]
    inner, factor = draft.fresh(), draft.fresh()
    if step.op in _MOVING and (steps := _root_of(draft, step.inputs[0], inner, top)):
        return [*steps, replace(step, inputs=(inner, *step.inputs[1:]), outputs=(output,))]
    for x, y in _orders(step) if step.op in ("Add", "Div", "Mul") else ():
        fits = top if step.op == "Add" else _is_count(draft, y)
        if fits and (steps := _root_of(draft, x, inner)):
            if step.op == "Add":
                return [*steps, Step("RootOfSum", (inner, y), (output,))]
            return [
                *steps,
                Step("Sqrt", (y,), (factor,)),
                Step(step.op, (inner, factor), (output,)),
            ]
    return []


def deviation(draft: Draft, step: Step) -> list[Step] | None:
    """The root of a variance, or a quotient by it. A small variance has few digits of its own."""
    power = draft.scalar(step.inputs[1]) if step.op == "Pow" else None
    if step.op == "Sqrt" or power == 0.5:
        return _root_of(draft, step.inputs[0], step.outputs[0], top=True) or None
    if step.op not in ("OverRoot", "Rsqrt") and power != -0.5:
        return None
    dividend = step.inputs[:1] if step.op == "OverRoot" else ()
    steps = _root_of(draft, step.inputs[len(dividend)], root := draft.fresh(), top=True)
    last = Step("Div" if dividend else "Reciprocal", (*dividend, root), step.outputs)
    return [*steps, last] if steps else None


def fuse(draft: Draft, step: Step) -> list[Step] | None:
    test = draft.maker(step.inputs[0], "IsNaN") if step.op == "Where" else None
    if test and test.inputs == step.inputs[2:] and draft.scalar(step.inputs[1]) is not None:
        return [Step("Identity", test.inputs, step.outputs)]
    for pattern, op, attributes in (x for xs in _ACTIVATIONS[: draft.version] for x in xs):
        for found in _step_matches(draft, pattern, step, {}):
            return [Step(op, (found["x"],), step.outputs, attributes)]
    for pattern in (x for xs in _NORMALIZATIONS[: draft.version] for x in xs):
        for found in _step_matches(draft, pattern, step, {}):
            if whole := _standardized(draft, found, step.outputs[0]):
                return [whole]
            # `gain * x / root` multiplies first.
            for parts in _matches(draft, ("Mul", "gain", "x"), found["x"], {}):
                if draft.version > 1 and (y := _standardized(draft, found | parts, draft.fresh())):
                    return [y, Step("Mul", (*y.outputs, parts["gain"]), step.outputs)]
    for pattern, op, _ in _INVERSES if draft.version > 1 else ():
        for found in _step_matches(draft, pattern, step, {}):
            if found["x"] not in draft.constants:
                return [Step(op, (found["x"], found["y"]), step.outputs)]
    return None


def rules(version: int) -> list[Rule]:
    """Each goes through the whole model before the next."""
    return [fuse, deviation] if version > 1 else [fuse]
