"""One form for what opsets and exporters write in several. The results are still ONNX's nodes."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mpcnet.ml.importers.draft import Draft, Step, Stored
from mpcnet.ml.importers.onnx import quantizing
from mpcnet.ml.importers.onnx.operators.elementwise import DTYPES
from mpcnet.ml.importers.onnx.parsing import public_name


def simplify(draft: Draft) -> None:
    aliases: dict[str, str] = {}

    def rule(draft: Draft, step: Step) -> Iterable[Step]:
        step = replace(step, inputs=tuple(aliases.get(name, name) for name in step.inputs))
        if _folds(draft, step):
            return []
        if _changes_nothing(draft, step):
            aliases[step.outputs[0]] = step.inputs[0]
            return []
        return quantizing.spelled_out(draft, step) or [_modern(draft, step)]

    draft.rewrite(_count_pieces)
    draft.prune()
    draft.rewrite(rule)
    draft.outputs = [aliases.get(name, name) for name in draft.outputs]


def _folds(draft: Draft, step: Step) -> bool:
    """Make a constant of the step's result, if it is one."""
    source, name = draft.constants.get(step.padded(1)[0]), step.outputs[0]
    if step.op == "Constant":
        (value,) = step.attributes.values()
        if not isinstance(value, Stored):
            draft.faults.add("sparse constants, or constants of type string")
            return False
        draft.constants[name] = value
    elif step.op == "SequenceEmpty":
        draft.constants[name] = Stored.of(np.zeros(0))
    elif step.op == "Identity" and source:
        # PyTorch's exporter writes this for parameters that happen to be equal, which is a secret.
        own = source.name and public_name(name, source.size)
        draft.constants[name] = replace(source, name=own, trained=bool(own))
    elif step.op == "Cast" and source and not source.name and step.attributes["to"] in DTYPES:
        read, dtype = source.read, np.dtype(DTYPES[step.attributes["to"]])
        draft.constants[name] = Stored(lambda: read().astype(dtype), source.shape, dtype)
    else:
        return False
    return True


def _changes_nothing(draft: Draft, step: Step) -> bool:
    if step.op == "Cast" and (source := draft.constants.get(step.inputs[0])):
        return source.dtype.kind == np.dtype(DTYPES.get(step.attributes["to"], "V")).kind == "f"
    if step.op == "Dropout":
        if len(step.outputs) > 1:
            draft.faults.add("Dropout with its mask as an output")
        if (training := step.padded(3)[2]) and draft.scalar(training) != 0:
            draft.faults.add("Dropout in training mode (export the model in eval mode)")
    return step.op in ("Identity", "Dropout")


def _modern(draft: Draft, step: Step) -> Step:
    """Numbers that later opsets take as inputs become constants, so that one rule judges both."""
    given, inputs, outputs = step.attributes, step.inputs, step.outputs

    def constants(*names: str) -> list[str]:
        return [draft.add(given[name]) if name in given else "" for name in names]

    match step.op:
        case "ConstantOfShape":
            value = given.get("value") or Stored.of(np.float32(0))
            return Step("Expand", (draft.add(value.read().reshape(())), *inputs), outputs)
        case "Clip" if step.opset < 11:
            return Step("Clip", (*inputs, *constants("min", "max")), outputs)
        case "Pad" if "pads" in given:
            rest = step.without("pads", "value").attributes
            return Step("Pad", (*inputs, *constants("pads", "value")), outputs, rest)
        case "Softmax" | "LogSoftmax" if step.opset < 13:
            return Step(step.op, inputs, outputs, {"axis": 1, **given, "flat": 1})
        case "Upsample" | "Resize" if 7 <= step.opset < 11:
            scales = inputs[1:] or constants("scales")
            rest = step.without("scales").attributes | {
                "coordinate_transformation_mode": "asymmetric",
                "nearest_mode": "before_opset_11",
            }
            return Step("Resize", (inputs[0], "", *scales), outputs, rest)
        case "Resize":  # the region counts only in a mode that is not supported
            return replace(step, inputs=(inputs[0], "", *inputs[2:]))
        case "PRelu" if step.opset < 7:
            draft.faults.add("PRelu before opset 7")
        case "Conv" | "ConvTranspose" if weight := draft.constants.get(inputs[1]):
            return replace(step, attributes={**given, "kernel_shape": weight.shape[2:]})
        case "Conv" | "ConvTranspose":
            if max(draft.ranks.get(name, 0) for name in inputs) > (most := 4 + (step.op == "Conv")):
                draft.faults.add(f"{step.op} along more than {most - 2} axes")
        case "RNN" | "GRU" | "LSTM" if step.padded(5)[4]:
            draft.faults.add(f"{step.op} with sequence_lens")
        case "RNN" if len(set(given.get("activations", ()))) == 1:
            rest = step.without("activations").attributes | {"activation": given["activations"][0]}
            return replace(step, attributes=rest)
    return step


def _count_pieces(draft: Draft, step: Step) -> list[Step] | None:
    """Split's outputs say how many pieces it makes, so this comes before any is dropped."""
    if step.op != "Split" or len(step.inputs) > 1 or "split" in step.attributes:
        return None
    return [replace(step, attributes={"num_outputs": len(step.outputs), **step.attributes})]
