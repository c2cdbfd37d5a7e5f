"""Quantized models. Scales and zero points derive from weights, so all that follows is secret.

Every quantized operator is first spelled out as DequantizeLinear, a float operator and
QuantizeLinear. Such groups, a file's own too, then run on integers or in units of their result's
step, so that their accuracy does not depend on how small the scales are.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpcnet.ml.importers.blueprint import Array
from mpcnet.ml.importers.draft import Draft, Step, Stored
from mpcnet.ml.importers.onnx.operators.elementwise import DTYPES
from mpcnet.ml.importers.onnx.operators.scaling import quantizer, step_size

_CONTRIBUTED = ["Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid"]

# For each operator with quantized operands and a quantized result, the one on floats.
QUANTIZED = {
    "QLinearConv": "Conv",
    "QLinearMatMul": "MatMul",
    "com.microsoft.QGemm": "Gemm",
    "com.microsoft.QLinearSoftmax": "Softmax",
    **{f"com.microsoft.QLinear{op}": op for op in _CONTRIBUTED},
}
ON_INTEGERS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}

_PRODUCTS = {"Conv": 1, "Gemm": -1, "MatMul": -1, "Mul": -1}  # the result's axis of channels
_PICKING = {"Flatten", "GlobalMaxPool", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_PROPORTIONAL = {"Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Relu", "Sub"}


def _aligned(values: Array, axis: int, ndim: int) -> Array:
    return (
        values.reshape(-1, *[1] * (ndim - 1 - axis % ndim)) if values.size > 1 else values.flat[0]
    )


@dataclass(frozen=True, repr=False)
class Grid:
    """The numbers that a QuantizeLinear or DequantizeLinear step's integers stand for."""

    scale: Array
    zero: Array
    axis: int

    @staticmethod
    def of(draft: Draft, step: Step) -> "Grid | None":
        """None, and a fault, unless the step is supported."""
        _, scale, zero = step.padded(3)
        given = step.attributes
        if given.get("block_size"):
            draft.faults.add(f"{step.op} in blocks")
        elif any(name and name not in draft.constants for name in (scale, zero)):
            draft.faults.add(f"{step.op} with a scale or zero point that is computed")
        elif sum(size > 1 for size in draft.constants[scale].shape) > 1:
            draft.faults.add("quantization with scales along several axes")
        elif (dtype := DTYPES.get(given.get("output_dtype") or 2)) is None:
            draft.faults.add(f"{step.op} with output_dtype={given['output_dtype']}")
        else:
            scales = draft.constants[scale].read().astype(np.float64).ravel()
            if not ((scales > 0) & (scales < np.inf)).all():
                raise ValueError("a quantization scale is not a positive number")
            own = dtype if step.op == "QuantizeLinear" else "uint8"
            zeros = draft.constants[zero].read().ravel() if zero else np.zeros(1, own)
            return Grid(scales, np.broadcast_to(zeros, scales.shape), given.get("axis", 1))
        return None

    def steps(self, levels: Array) -> Array:
        return levels.astype(np.int64) - _aligned(self.zero, self.axis, levels.ndim)

    def values(self, levels: Array) -> Array:
        return self.steps(levels) * _aligned(self.scale, self.axis, levels.ndim)

    def levels(self, values: Array) -> Array:
        scale, zero = (_aligned(x, self.axis, values.ndim) for x in (self.scale, self.zero))
        steps, info = np.rint(values / scale.astype(values.dtype)), np.iinfo(zero.dtype)
        return np.asarray(np.clip(steps + zero, info.min, info.max), zero.dtype)


def spelled_out(draft: Draft, step: Step) -> list[Step] | None:
    """A quantized operator as ONNX's plain ones."""
    if step.op in ("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"):
        return [replace(step, op=step.op.rpartition(".")[2])]
    if step.op in ON_INTEGERS:
        return _on_integers(draft, step)
    if (op := QUANTIZED.get(step.op)) is None:
        return None
    inputs, bias = step.padded(max(len(step.inputs), 9)), ""
    match op:
        case "Concat":
            result = inputs[:2]
            operands = [inputs[at : at + 3] for at in range(2, len(step.inputs), 3)]
        case "Gemm":
            operands, bias, result = [inputs[:3], inputs[3:6]], inputs[6], inputs[7:9]
        case "Conv" | "MatMul" | "Add" | "Mul":
            operands, result, bias = [inputs[:3], inputs[3:6]], inputs[6:8], inputs[8]
        case _:
            operands, result = [inputs[:3]], inputs[3:5]
    given = step.attributes
    if given.get("channels_last"):
        draft.faults.add(f"{step.op} with channels_last=1")
    attributes = step.without("channels_last", "opset").attributes
    if given.get("opset", 13) < 13:
        attributes["flat"] = 1
    axes = {"Conv": (1, 0), "MatMul": (-2, -1), "Gemm": (0, 1 - given.get("transB", 0))}
    steps = [
        Step("DequantizeLinear", operand, (draft.fresh(),), {"axis": axes.get(op, (1, 1))[at > 0]})
        for at, operand in enumerate(operands)
    ]
    if bias and all(grids := [Grid.of(draft, each) for each in steps]):
        left, right = (grid.scale for grid in grids if grid)
        scale = draft.add(left * right * given.get("alpha", 1))
        steps.append(Step("DequantizeLinear", (bias, scale), (draft.fresh(),), {"axis": -1}))
    if op == "Conv" and (weight := draft.constants.get(inputs[3])):
        attributes["kernel_shape"] = weight.shape[2:]
    middle = (draft.fresh(),) if result[0] else step.outputs
    steps.append(Step(op, tuple(each.outputs[0] for each in steps), middle, attributes))
    if result[0]:
        steps.append(Step("QuantizeLinear", (*middle, *result), step.outputs, {"axis": -2}))
    return steps


def _on_integers(draft: Draft, step: Step) -> list[Step]:
    op, (x, w, *zeros), steps = ON_INTEGERS[step.op], step.padded(4), []
    weight, attributes = draft.constants.get(w), dict(step.attributes)
    operands: list[str] = []
    if op == "Conv" and weight:
        attributes["kernel_shape"] = weight.shape[2:]
    for name, zero in zip((x, w), zeros, strict=True):
        offsets = draft.constants.get(zero)
        if offsets and len(offsets.shape) == 1 and (name == x) == (op == "MatMul"):
            spare = 1 if op == "MatMul" else len(weight.shape) - 1 if weight else 3
            zero = draft.add(offsets.read().reshape(-1, *[1] * spare))
        steps.append(Step("Cast", (name,), (draft.fresh(),), {"to": 6}))
        if zero:
            steps.append(Step("Cast", (zero,), (draft.fresh(),), {"to": 6}))
            pair = steps[-2].outputs + steps[-1].outputs
            steps.append(Step("Sub", pair, (draft.fresh(),)))
        operands += steps[-1].outputs
    return [*steps, Step(op, tuple(operands), step.outputs, attributes)]


def _lazy(source: Stored, function: Any, dtype: str) -> Stored:
    return Stored(lambda: np.asarray(function(source.read()), dtype), source.shape, np.dtype(dtype))


def _quantize(draft: Draft, x: str, grid: Grid, outputs: tuple[str, ...], whole: bool) -> Step:
    levels: Any = grid.zero.dtype.name
    if levels not in ("int8", "uint8", "int16", "uint16"):
        draft.faults.add(f"QuantizeLinear to {levels}")
        levels = "int8"
    factors = [*quantizer(grid.scale, grid.zero, levels, whole), grid.zero]
    attributes = {"levels": levels, "axis": grid.axis}
    return Step("Quantize", (x, *map(draft.add, factors)), outputs, attributes)


def _dequantize(draft: Draft, x: str, grid: Grid, output: str) -> list[Step]:
    if source := draft.constants.get(x):
        draft.constants[output] = _lazy(source, grid.values, "float64")
        return []
    inputs = x, draft.add(step_size(grid.scale)), draft.add(grid.zero)
    return [Step("Dequantize", inputs, (output,), {"axis": grid.axis})]


def _product(
    draft: Draft, step: Step, sources: list[tuple[str, Grid]], end: Step, grid: Grid
) -> Any:
    """An exact sum of products of integers, and one multiplier for each channel."""
    (_, left), (w, right), *biases = sources
    given, weight = step.attributes, draft.constants.get(w)
    if right.scale.size > 1:
        channels = {"Conv": 0, "Gemm": 1 - given.get("transB", 0), "MatMul": -1}.get(step.op)
        if not weight or channels is None or (right.axis - channels) % len(weight.shape):
            return None
    if (
        left.scale.size > 1
        or max(left.zero.itemsize, right.zero.itemsize) > 1
        or given.get("alpha", 1) <= 0
        or any(name not in draft.constants for name, _ in biases)
    ):
        return None
    unit, steps, inputs = left.scale * right.scale * given.get("alpha", 1), [], []
    for name, own in sources[:2]:
        if source := draft.constants.get(name):
            inputs.append(draft.add(_lazy(source, own.steps, "int16")))
        else:
            inputs.append(draft.fresh())
            steps.append(Step("Sub", (name, draft.add(own.zero[0])), (inputs[-1],)))
    for name, own in biases:
        sums = np.rint(own.values(draft.constants[name].read()) * given.get("beta", 1) / unit)
        if np.abs(sums).max(initial=0) > 2**31 - 1:
            raise ValueError("a quantized bias does not fit 32 bits at the scale of its sums")
        inputs.append(draft.add(sums.astype(np.int32)))
    sums_name = draft.fresh()
    steps.append(
        Step(step.op, tuple(inputs), (sums_name,), step.without("alpha", "beta").attributes)
    )
    target = Grid(grid.scale / unit, np.broadcast_to(grid.zero, unit.shape), _PRODUCTS[step.op])
    return [*steps, _quantize(draft, sums_name, target, end.outputs, whole=True)]


def fuse(draft: Draft, end: Step) -> list[Step] | None:
    """The whole group that a QuantizeLinear ends, if it has a better form."""
    step = draft.maker(end.inputs[0]) if end.op == "QuantizeLinear" else None
    if not step or step.op not in (*_PRODUCTS, *_PICKING, *_PROPORTIONAL):
        return None
    names = step.inputs[:1] if step.op in _PICKING else step.inputs
    makers = [draft.maker(name, "DequantizeLinear") for name in names]
    sources = [(x.inputs[0], own) for x in makers if x and (own := Grid.of(draft, x))]
    if len(sources) < len(names) or not (grid := Grid.of(draft, end)) or grid.scale.size > 1:
        return None
    if step.op in _PRODUCTS:
        steps: list[Step] | None = _product(draft, step, sources, end, grid)
        return steps
    if step.op in _PICKING and makers[0] and makers[0].inputs[1:] == end.inputs[1:] != ():
        return [replace(step, inputs=(sources[0][0], *step.inputs[1:]), outputs=end.outputs)]
    inputs, result, steps = [draft.fresh() for _ in names], draft.fresh(), []
    for (name, own), output in zip(sources, inputs, strict=True):
        steps += _dequantize(draft, name, replace(own, scale=own.scale / grid.scale), output)
    steps.append(replace(step, inputs=(*inputs, *step.inputs[len(names) :]), outputs=(result,)))
    return [*steps, _quantize(draft, result, replace(grid, scale=np.ones(1)), end.outputs, False)]


def lower(draft: Draft, step: Step) -> list[Step] | None:
    """A QuantizeLinear or DequantizeLinear that stands alone. That of a constant is folded."""
    if step.op not in ("QuantizeLinear", "DequantizeLinear"):
        return None
    if (grid := Grid.of(draft, step)) is None:
        return [Step("Identity", step.inputs[:1], step.outputs)]
    if step.op == "DequantizeLinear":
        return _dequantize(draft, step.inputs[0], grid, step.outputs[0])
    return [_quantize(draft, step.inputs[0], grid, step.outputs, whole=False)]


def fold(draft: Draft, step: Step) -> list[Step] | None:
    """Quantization-aware training leaves float weights, and a QuantizeLinear for each."""
    source = draft.constants.get(step.inputs[0]) if step.op == "QuantizeLinear" else None
    if not source or not (grid := Grid.of(draft, step)):
        return None
    draft.constants[step.outputs[0]] = _lazy(source, grid.levels, grid.zero.dtype.name)
    return []
