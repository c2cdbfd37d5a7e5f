"""Loops and recurrent layers, and the sequences in which loops collect their results.

A loop's body stands in the graph between `Loop` and `EndLoop`, and the network repeats it. A
sequence is one tensor, with its entries along a new first axis.
"""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from mpcnet.errors import ShapeError
from mpcnet.ml.functions.recurrent import Weights, recurrent_layer
from mpcnet.ml.importers.onnx.operators.table import (
    Count,
    Flag,
    Known,
    Value,
    bounded,
    family,
    operator,
)

Place = Annotated[int, Field(ge=0)]

# For each of PyTorch's gates, its place among ONNX's.
_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}


@operator("Loop", plain=True, results=2)
def loop(count: Known, going_on: Known = None) -> Any:
    """The number of the first turn, and the condition."""
    if np.ravel(count)[0] < 1 or not (going_on is None or going_on):
        raise ShapeError("a loop must have at least one turn")
    return np.int64(0), np.True_


@operator("Carried")
def carried(first: Value, turn: Known, *, place: Place) -> Any:
    """What the first turn starts with. A later one gets that operand of `EndLoop` instead."""
    return first


@operator("EndLoop", results=1024)
def end_loop(turn: Known, going_on: Known, *values: Value, carried: Place) -> Any:
    """The network gives it the values after the `carried` ones as stacks of all turns'."""
    return values


@operator("SequenceInsert")
def appended(sequence: Value, x: Value) -> Any:
    bounded([sequence.size + x.size], x)
    return np.concatenate([sequence, x[None]]) if len(sequence) else x[None]


@operator("ConcatFromSequence")
def joined(sequence: Value, *, axis: int, new_axis: Flag = 0) -> Any:
    return (np.stack if new_axis else np.concatenate)(list(sequence), axis)


@family({"GRU": "GRU", "RNN": "RNN"}, results=2)
@family({"LSTM": "LSTM"}, results=3)
def recurrent(
    name: str,
    x: Value,
    w: Value,
    r: Value,
    b: Value = None,
    sequence_lens: Value = None,
    h: Value = None,
    c: Value = None,
    *,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: Count = 1,
    input_forget: Literal[0] = 0,
    layout: Literal[0] = 0,
    linear_before_reset: Flag = 0,
    activation: Literal["Tanh", "Relu"] = "Tanh",
) -> Any:
    if sequence_lens is not None:
        raise ShapeError("it takes no sequence_lens")
    bounded([*x.shape[:2], *w.shape[:2]], x)
    rows = np.arange(w.shape[1]).reshape(-1, r.shape[2])[_GATES[name]].ravel()
    biases = [] if b is None else np.split(b, 2, 1)
    weights = [Weights(*(z[at][rows] for z in (w, r, *biases))) for at in range(len(w))]
    mode = f"RNN_{activation.upper()}" if name == "RNN" else name
    reverse, early = direction == "reverse", linear_before_reset == 1
    y, *states = recurrent_layer(mode, x, weights, h, c, reverse=reverse, linear_before_reset=early)
    return y.reshape(*x.shape[:2], len(w), -1).swapaxes(1, 2), *states
