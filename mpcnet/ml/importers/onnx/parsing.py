"""From ONNX's protocol buffers to a draft."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import yaml
from onnx import AttributeProto, TensorProto, checker, defs, helper, numpy_helper

from mpcnet.ml.importers.blueprint import MAX_LABELS, Array
from mpcnet.ml.importers.draft import Draft, Step, Stored
from mpcnet.ml.importers.onnx.graph import MAX_NAME, OWN_NAMES, Input
from mpcnet.ml.importers.onnx.operators.elementwise import DTYPES

NEWEST_OPSET = 29
ML = "ai.onnx.ml."  # what the name of an operator of ONNX-ML starts with
TEXT_CONSTANTS = "constants of type string"

_LABEL_KEYS = ("id2label", "labels", "names", "classes", "class_names")
_LISTS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def public_name(name: str, size: int) -> str | None:
    """An initializer's name, unless it may spell the value, as exporters' names of scalars do."""
    if size == 1 and re.search(r"\d", name.rpartition(".")[2]):
        return None
    return name if name.isprintable() and len(name) < MAX_NAME and name not in OWN_NAMES else None


def _type_name(number: int) -> str:
    return str(TensorProto.DataType.Name(number)).lower()


def _array(tensor: TensorProto, dtype: np.dtype[Any]) -> Array:
    return numpy_helper.to_array(tensor).astype(dtype, copy=False)


def _stored(tensor: TensorProto, faults: set[str], name: str | None = None) -> Stored:
    """Checked now, and read again when it is needed."""
    shape = tuple(tensor.dims)
    if tensor.data_type not in DTYPES:
        faults.add(f"constants of type {_type_name(tensor.data_type)}")
        return Stored.of(np.ones(shape, np.int8))
    if tensor.data_location == TensorProto.EXTERNAL:
        raise ValueError("its external data is not loaded: give the path of its file")
    dtype = np.dtype(DTYPES[tensor.data_type])
    if np.isnan(_array(tensor, dtype)).any():
        raise ValueError(f"{f'weight {name!r}' if name else 'a constant'} holds NaN")
    name = name and public_name(name, math.prod(shape))
    return Stored(partial(_array, tensor, dtype), shape, dtype, name, bool(name))


def _attribute(attribute: AttributeProto, faults: set[str]) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        return _stored(value, faults)
    if attribute.name in _LISTS:
        return Stored.of(np.array(value, _LISTS[attribute.name]))
    if attribute.type == AttributeProto.STRING:
        return value.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return tuple(text.decode(errors="replace") for text in value)
    if attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS):
        return tuple(value)
    return value if attribute.type in (AttributeProto.INT, AttributeProto.FLOAT) else None


def _is_standard(node: onnx.NodeProto, opset: int, faults: set[str]) -> bool:
    """Whether ONNX defines the node's operator. Raises if the node is not a valid one of those."""
    if not defs.has(node.op_type, opset):
        return False
    schema = defs.get_schema(node.op_type, opset)
    unknown = [x.name for x in node.attribute if x.name not in schema.attributes]
    faults.update(f"{node.op_type} with the attribute {name}" for name in unknown)
    nested = any(x.g.node or x.graphs for x in node.attribute)
    if not (unknown or nested or schema.deprecated or node.op_type == "Constant"):
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset, "ai.onnx": opset}
        checker.check_node(node, context)
    return True


def _loop(node: onnx.NodeProto, opset: int, draft: Draft) -> Iterator[Step]:
    """The body between two steps, with new names for its own values."""
    body = helper.get_node_attr_value(node, "body")
    inner = list(_steps(body, opset, draft))
    own = [x.name for x in (*body.input, *body.initializer)] + [y for x in inner for y in x.outputs]
    names = {name: draft.fresh() for name in own if name}

    def renamed(given: Iterable[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in given)

    draft.constants.update({names[x.name]: _stored(x, draft.faults) for x in body.initializer})
    turn, going_on, *values = renamed(x.name for x in body.input)
    yield Step("Loop", tuple(node.input[:2]), (turn, going_on))
    for place, (first, name) in enumerate(zip(node.input[2:], values, strict=True)):
        yield Step("Carried", (first, turn), (name,), {"place": place})
    yield from (replace(x, inputs=renamed(x.inputs), outputs=renamed(x.outputs)) for x in inner)
    ends = (turn, *renamed(x.name for x in body.output))
    yield Step("EndLoop", ends, tuple(node.output), {"carried": len(values)})


def _steps(graph: onnx.GraphProto, opset: int, draft: Draft) -> Iterator[Step]:
    """Those of a subgraph come before its node, which reads them all, so that all are judged."""
    for node in graph.node:
        op, inputs, faults = node.op_type, list(node.input), draft.faults
        if node.domain not in ("", "ai.onnx"):
            op = f"{node.domain}.{op}"
        elif not _is_standard(node, opset, faults):
            op = f"ai.onnx.{op} in opset {opset}"
        if op == "Loop":
            yield from _loop(node, opset, draft)
            continue
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                for step in _steps(inner, opset, draft):
                    inputs += step.outputs
                    yield step
        while inputs and not inputs[-1]:
            inputs.pop()
        attributes = {x.name: _attribute(x, faults) for x in node.attribute}
        yield Step(op, tuple(inputs), tuple(node.output), attributes, opset)


def _input(value: onnx.ValueInfoProto, faults: set[str]) -> Input:
    tensor = value.type.tensor_type
    if tensor.elem_type not in DTYPES:
        kind = _type_name(tensor.elem_type) if tensor.elem_type else value.type.WhichOneof("value")
        faults.add(f"an input of type {kind}")
    kinds = {"b": "bool", "f": "float64"}
    dtype: Any = kinds.get(np.dtype(DTYPES.get(tensor.elem_type, "f4")).kind, "int64")
    shape = tuple(x.dim_value if x.dim_value > 0 else None for x in tensor.shape.dim)
    return Input(name=value.name, dtype=dtype, shape=shape if tensor.HasField("shape") else None)


def parse(model: onnx.ModelProto) -> tuple[Draft, list[Input]]:
    """Raises ValueError, or the checker's error, if the model is not valid."""
    graph, faults = model.graph, set[str]()
    opsets = [x.version for x in model.opset_import if x.domain in ("", "ai.onnx")]
    if not (model.opset_import and graph.output):
        raise ValueError("it has no graph with outputs, or no opset")
    opset = max(opsets, default=NEWEST_OPSET)
    if opset > NEWEST_OPSET:
        faults.add(f"opset {opset} (export with {NEWEST_OPSET} or lower)")
    if graph.sparse_initializer:
        faults.add("sparse initializers")
    constants = {x.name: _stored(x, faults, x.name) for x in graph.initializer}
    inputs = [_input(x, faults) for x in graph.input if x.name not in constants]
    draft = Draft(dict(constants), [], [x.name for x in graph.output])
    draft.faults, draft.ranks = faults, {x.name: len(x.shape or ()) for x in inputs}
    draft.steps = list(_steps(graph, opset, draft))
    known = {"", *constants, *(x.name for x in inputs)}
    known.update(x.values.name for x in graph.sparse_initializer)
    for node in graph.node:
        if not known.issuperset(node.input) or known.intersection(filter(None, node.output)):
            raise ValueError(
                f"a {node.op_type} node reads a value before it is made, or makes one again"
            )
        known.update(node.output)
    if not known.issuperset(draft.outputs):
        raise ValueError("no node makes one of its outputs")
    return draft, inputs


def labels(model: onnx.ModelProto) -> tuple[str, ...] | None:
    """Names from the metadata: a list, or a map from 0, 1, ..., as JSON or Python writes it."""
    texts = {entry.key.lower(): entry.value for entry in model.metadata_props}
    for key in filter(texts.__contains__, _LABEL_KEYS):
        try:
            found = yaml.load(texts[key], yaml.BaseLoader)  # gives only texts, lists and maps
        except (yaml.YAMLError, RecursionError):
            continue
        names = [found.get(str(n)) for n in range(len(found))] if type(found) is dict else found
        if (
            type(names) is list
            and 0 < len(names) <= MAX_LABELS
            and all(type(x) is str and 0 < len(x) <= MAX_NAME and x.isprintable() for x in names)
        ):
            return tuple(names)
    return None
