"""Which constants become public, and the form in which the others are shared.

A constant is public only if a shape, axis, pad, slice bound or resize scale is made from it, or if
it is a single index, or a single exponent that is a multiple of ½. All others are secret.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mpcnet.ml.importers import forms
from mpcnet.ml.importers.blueprint import Array
from mpcnet.ml.importers.draft import Draft, Step, Stored
from mpcnet.ml.importers.onnx.graph import MAX_CONSTANT
from mpcnet.ml.importers.onnx.operators import OPERATORS
from mpcnet.ml.importers.onnx.operators.elementwise import DTYPES
from mpcnet.ml.importers.onnx.operators.scaling import fine
from mpcnet.ml.importers.onnx.operators.table import Known, Shaped
from mpcnet.online.party import MAX_AXES

_SETTINGS = 2 * MAX_AXES  # the most that a shape or its pads are made from

# These give the same result for any operand that is far enough out, and those pass it on.
_SATURATING = {"Attention", "Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_SATURATING |= {"ArgMax", "ArgMin", "LogSoftmax", "Max", "MaxPool", "Min", "Quantize", "ReduceMax"}
_SATURATING |= {"ReduceLogSumExp", "ReduceMin", "Sigmoid", "Softmax", "Tanh"}
_PASSING = {"Add", "Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Mul", "Neg", "Pad"}
_PASSING |= {"Reshape", "Slice", "Squeeze", "Sub", "Tile", "Transpose", "Trilu", "Unsqueeze"}
_PASSING |= {"Scale", "Where"}
_EXACT = _PASSING | {"Abs", "Clip", "Max", "Min", "ReduceMax", "ReduceMin", "Relu", "Split"}

_KINDS: dict[forms.Kind, str] = {
    "factor": "Div ExactAtTies Mod Mul OverRoot PRelu RootOfSum",
    "matrix": "Einsum MatMul",
    "layer": "Conv ConvTranspose GRU Gemm LSTM RNN",
    "normalization": "Dequantize Sigmoid Softmax Standardize Tanh",
}
_KIND = {op: kind for kind, ops in _KINDS.items() for op in ops.split()}


def _operands(step: Step) -> Iterator[tuple[str, Any]]:
    """The inputs whose values are read, and their roles."""
    roles = OPERATORS[step.op].roles(len(step.inputs)) if step.op in OPERATORS else []
    return (
        (x, role) for x, role in zip(step.inputs, roles, strict=False) if x and role is not Shaped
    )


def _is_setting(draft: Draft, step: Step) -> bool:
    value = draft.scalar(step.inputs[1]) if step.op in ("Gather", "Pow") else None
    return value is not None and (2 * value).is_integer()


def public_constants(draft: Draft) -> set[str]:
    """Notes a fault where a shape would need a secret."""
    needs: dict[str, str] = {}  # a value that must be public, and an operator that needs it

    def refuse(op: str, cause: str) -> None:
        draft.faults.add(f"{op} with a shape, axis or size that depends on {cause}")

    for step in reversed(draft.steps):
        user = next(filter(None, [needs.pop(name, None) for name in step.outputs]), None)
        if user and step.op in OPERATORS and not OPERATORS[step.op].plain:
            refuse(user, step.op)
            user = None
        for name, role in _operands(step):
            if user or role is Known:
                needs[name] = user or step.op
        if _is_setting(draft, step):
            needs[step.inputs[1]] = step.op
    for name, op in needs.items():
        if (constant := draft.constants.get(name)) is None:
            refuse(op, "the values of an input")
        elif constant.size > (
            most := MAX_CONSTANT if op.startswith(("Scatter", "Split")) else _SETTINGS
        ):
            refuse(op, f"a constant of over {most:,} elements, which may be a weight")
        elif not np.isfinite(constant.read()).all():
            refuse(op, "an infinite constant")
    return set(needs)


def mark_rounded(draft: Draft) -> None:
    """Make the products and quotients that are rounded to whole numbers exact at their ties."""
    rounded: set[str] = set()
    for at, step in reversed(list(enumerate(draft.steps))):
        to_whole = step.op == "Cast" and "int" in DTYPES.get(step.attributes["to"], "")
        wanted = not rounded.isdisjoint(step.outputs)
        if wanted and step.op in ("Div", "Mul") and not step.attributes:
            divides = {"divides": int(step.op == "Div")}
            draft.steps[at] = replace(step, op="ExactAtTies", attributes=divides)
        elif to_whole or step.op in ("Ceil", "Floor", "Round") or (wanted and step.op in _EXACT):
            rounded.update(step.inputs)


def refine(draft: Draft, step: Step, public: set[str]) -> list[Step] | None:
    """A divisor that is not trained is inverted by its owner. Version 1 has `Scale` for both."""
    if step.op == "BatchNormalization":
        return [_with_inverse_root(draft, step)]
    if step.op not in ("Mul", "Div"):
        return None
    for x, name in (step.inputs, step.inputs[::-1])[: 1 + (step.op == "Mul")]:
        source = draft.constants.get(name)
        if source and source.dtype.kind == "f" and not source.trained and name not in public:
            if draft.version > 1:
                return _by_inverse(draft, step, source) if step.op == "Div" else None
            factor = _fine(source, np.reciprocal if step.op == "Div" else np.positive)
            return [Step("Scale", (x, draft.add(factor)), step.outputs, step.attributes)]
    return None


def _by_inverse(draft: Draft, step: Step, divisor: Stored) -> list[Step] | None:
    factor = forms.inverted(divisor.read())
    inputs = None if factor is None else (step.inputs[0], draft.add(factor))
    return inputs and [Step("Mul", inputs, step.outputs)]


def _fine(source: Stored, function: Any, name: str | None = None) -> Stored:
    def read() -> Array:
        with np.errstate(divide="ignore", invalid="raise"):
            return fine(function(source.read().astype(np.float64)))

    return Stored(read, (*source.shape, 2), np.dtype(np.float64), name)


def _with_inverse_root(draft: Draft, step: Step) -> Step:
    *inputs, mean, variance = step.inputs
    if mean in draft.constants:
        draft.constants[mean] = replace(draft.constants[mean], trained=False)
    epsilon, step = step.attributes.get("epsilon", 1e-5), step.without("epsilon", "momentum")
    if (source := draft.constants.get(variance)) is None:
        return replace(step, attributes={**step.attributes, "epsilon": epsilon})
    if not (source.read().astype(np.float64) + epsilon > 0).all():
        raise ValueError("a variance of BatchNormalization, with its epsilon, is not positive")
    root = _fine(source, lambda x: 1 / np.sqrt(x + epsilon), source.name and f"{source.name}.rsqrt")
    return replace(step, inputs=(*inputs, mean, draft.add(root)))


def exposed(draft: Draft) -> set[str]:
    """The values whose size matters however large it is, as that of a mask does not."""
    names = set(draft.outputs)
    for step in reversed(draft.steps):
        passes = step.op in _PASSING and names.isdisjoint(step.outputs)
        if not passes and step.op not in _SATURATING:
            names.update(name for name, _ in _operands(step))
    return names


def forms_of(draft: Draft, public: set[str]) -> tuple[forms.Factors, dict[str, forms.Form]]:
    """The secret constants that are shared in two parts. A factor that is not trained always is."""
    used = {name for step in draft.steps for name, _ in _operands(step)} - public
    secrets = {
        name: x for name, x in draft.constants.items() if name in used and x.dtype.kind == "f"
    }
    factors = forms.Factors({name: x.shape for name, x in secrets.items()})
    origins = {name: forms.Origin(weights=frozenset([name])) for name in secrets}
    origins |= dict.fromkeys(draft.ranks, forms.Origin(forms.RAW))
    scales, shown = set[str](), exposed(draft)
    for step in draft.steps:
        kind = "normalization" if step.op.endswith("Normalization") else _KIND.get(step.op, "other")
        operands = [origins.get(name, forms.Origin()) for name, _ in _operands(step)]
        origin = factors.through(kind, operands)
        if step.op == "Gather" and operands[0].weights:  # an embedding
            origin = origin._replace(level=min(origin.level, forms.HIDDEN))
        origins |= dict.fromkeys(step.outputs, origin)
        scales.update(step.inputs if step.op in ("ExactAtTies", "Mod", "Mul", "RootOfSum") else ())
    found = {}
    for name, x in secrets.items():
        is_fine = factors.is_fine(name) or (name in scales and not x.trained)
        form = forms.by_values(x.read(), not x.trained or name not in shown)
        if form := form or ("fine" if is_fine else None):
            found[name] = form
    return factors, found
