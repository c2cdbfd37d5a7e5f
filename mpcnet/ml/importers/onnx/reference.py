"""The original model in floating point, by onnxruntime."""

from collections.abc import Collection

import onnx
import onnxruntime

from mpcnet.errors import UnsupportedError
from mpcnet.ml.importers.blueprint import Array
from mpcnet.ml.importers.onnx.operators.elementwise import DTYPES

_IR_VERSION = 10  # onnxruntime refuses a file that states a later one than it knows


def evaluate(
    original: onnx.ModelProto, batches: list[dict[str, Array]], wanted: Collection[str]
) -> list[dict[str, Array]]:
    """For each batch, the outputs, and the wanted values that a node of the main graph makes."""
    model, options = onnx.ModelProto(), onnxruntime.SessionOptions()
    model.CopyFrom(original)
    model.ir_version, graph = min(model.ir_version, _IR_VERSION), model.graph
    known = [x.name for x in graph.output]
    more = [x for node in graph.node for x in node.output if x in wanted and x not in known]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, more))
    kinds = {x.name: DTYPES.get(x.type.tensor_type.elem_type) for x in graph.input}
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    feeds = [{name: x.astype(kinds[name]) for name, x in batch.items()} for batch in batches]
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return [dict(zip(known + more, session.run(None, x), strict=True)) for x in feeds]
    except Exception as error:  # its errors have no other class in common
        raise UnsupportedError(
            "onnxruntime cannot run this model on these inputs, so there is nothing to compare with"
        ) from error
