"""Small ONNX models, and running them on secrets and with onnxruntime."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from support.runs import run_program

import mpcnet.ml

node = helper.make_node


def model_of(nodes, inputs, /, outputs=("y",), opset=17, **initializers):
    """`inputs` has an example array for each input. Its first axis may have any size."""

    def declared(name, x):
        kind = helper.np_dtype_to_tensor_dtype(x.dtype)
        return helper.make_tensor_value_info(name, kind, ["batch", *x.shape[1:]][: x.ndim])

    def stored(name, values):
        array = np.asarray(values)
        return numpy_helper.from_array(array.astype("f4") if array.dtype == "f8" else array, name)

    graph = helper.make_graph(
        nodes,
        "test",
        [declared(*item) for item in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [stored(*item) for item in initializers.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def constant(name, value, dtype=np.float32):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.array(value, dtype)))


def in_clear(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if hasattr(model, "graph") else model
    return onnxruntime.InferenceSession(source, options).run(None, inputs)


def with_model(model, function, setup="emulated", inputs=None, **options):
    """`function(module, **secret inputs)` at party 0. The model is party 1's."""

    def program(party):
        module = mpcnet.ml.load(party, "model", owner=1)
        return function(module, **{name: party.input(name, owner=0) for name in inputs or {}})

    return run_program(setup, program, [inputs or {}, {"model": model}], **options).results[0]


def in_secret(model, setup="emulated", options=None, **inputs):
    """The model's outputs, as a list."""

    def run(module, **secrets):
        with mpcnet.ml.no_grad():
            result = module(**secrets)
        return [x.reveal() for x in (result if isinstance(result, tuple) else [result])]

    return with_model(model, run, setup, inputs, **options or {})


def documented_operators():
    """The names in the table of operators in the documentation."""
    text = (Path(__file__).parents[2] / "docs/reference/onnx.md").read_text()
    table = text.partition("## Operators")[2].partition("\n## ")[0]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")]
    return re.findall(r"`([\w.]+)`", " ".join(rows))
