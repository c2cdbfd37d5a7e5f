"""One recurrent layer, in one direction or both.

The inputs of all time steps are projected in one product. A step then takes both directions as one
batch, and computes its gates in shared rounds. In the backward pass, a weight's gradient is one
product over all steps, so it is sent and truncated once, however long the sequence is.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpcnet.errors import ProgramError, ShapeError
from mpcnet.ml.functions.activations import relu, sigmoid, tanh
from mpcnet.ml.layers.module import secret
from mpcnet.online import Tensor
from mpcnet.online.dispatch import gradient, operation
from mpcnet.online.gradients.tools import Recorded, Run
from mpcnet.online.graph import is_grad_enabled
from mpcnet.online.ops.operands import Operand, as_array

# PyTorch's modes, and how many gates each has. Their order is i, f, g, o in an LSTM, and r, z, n in
# a GRU.
GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}

Step = Callable[[Any, Any], tuple[Any, Any]]  # from the hidden and cell states to the next ones


class Weights(NamedTuple):
    """The weights of one layer in one direction, secret or public, with PyTorch's shapes."""

    weight_ih: Operand
    weight_hh: Operand
    bias_ih: Operand | None = None
    bias_hh: Operand | None = None
    weight_hr: Operand | None = None


def _unstacked(x: Any) -> Iterator[Any]:
    """x[0], x[1] and so on.

    The gradient of a slice is as large as what it was cut from, so halving keeps the backward pass
    from taking time and memory with the square of the length.
    """
    if (half := len(x) // 2) > 1:
        yield from _unstacked(x[:half])
        yield from _unstacked(x[half:])
    else:
        yield from x


@operation("recurrent offsets")
def _offsets(offsets: Tensor, weight: Tensor, inputs: Callable[[], Any]) -> Tensor:
    """Return the offsets unchanged. The rule computes the weight's gradient from theirs."""
    return offsets.snapshot()


@gradient(_offsets)
def _offsets_rule(run: Run, offsets: Tensor, weight: Tensor, inputs: Callable[[], Any]) -> Recorded:
    def rows(x: Tensor) -> Tensor:
        steps, directions, batch, size = x.shape
        return x.transpose(1, 0, 2, 3).reshape(directions, steps * batch, size)

    pulls = [(offsets, lambda g: g), (weight, lambda g: rows(g).mT @ rows(inputs()))]
    return run(offsets, weight, inputs), pulls


@operation("recurrent product")
def _product(x: Tensor, transposed: Any, weight: Any) -> Any:
    """x @ weight.mT. Both forms of the weight are kept, so that a protocol masks each only once."""
    return x @ transposed


@gradient(_product)
def _product_rule(run: Run, x: Tensor, transposed: Any, weight: Any) -> Recorded:
    return run(x, transposed, weight), [(x, lambda g: g @ weight)]


def _affine(weight: Any, offsets: Tensor) -> Callable[[Tensor], Tensor]:
    """A function whose call number t gives x @ weight.mT + offsets[t].

    The offsets have the shape (steps, directions, batch, outputs).
    """
    inputs: list[Tensor] = []
    trained = isinstance(weight, Tensor) and weight.requires_grad and is_grad_enabled()
    if trained:
        offsets = _offsets(offsets, weight, partial(np.stack, inputs))
        weight = weight.detach()
    transposed, rest = weight.mT, _unstacked(offsets)

    def apply(x: Tensor) -> Any:
        if trained:
            inputs.append(x.snapshot())
        return _product(x, transposed, weight) + next(rest)

    return apply


def _repeated(bias: Any, like: Tensor) -> Any:
    """A bias, or zeros, for each step and sample of `like`."""
    return np.broadcast_to(secret(bias), (*like.shape[:-1], bias.shape[-1]))


def _lstm(projected: Tensor, weight: Any, bias: Any, projection: Any) -> Step:
    gates, size = _affine(weight, projected + bias), projected.shape[-1] // 4
    project = None
    if projection is not None:
        project = _affine(projection, _repeated(np.zeros(projection.shape[1]), projected))
    saturating = np.r_[: 2 * size, 3 * size : 4 * size]

    def step(h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        x, together = gates(h), h.engine.together
        opened, g = together(
            lambda: sigmoid(x[..., saturating]), lambda: tanh(x[..., 2 * size : 3 * size])
        )
        i, f, o = np.split(opened, 3, -1)
        kept, added = together(lambda: f * c, lambda: i * g)
        c = kept + added
        h = o * tanh(c)
        return project(h) if project else h, c

    return step


def _gru(projected: Tensor, weight: Any, bias: Any, linear_before_reset: bool) -> Step:
    size = projected.shape[-1] // 3
    both, last = slice(2 * size), slice(2 * size, None)
    gates = _affine(weight[:, both], projected[..., both] + bias[..., both])
    linear = _affine(weight[:, last], _repeated(bias[..., last], projected))
    inputs = _unstacked(projected[..., last])

    def step(h: Tensor, c: None) -> tuple[Tensor, None]:
        opened, early = h.engine.together(
            lambda: sigmoid(gates(h)), lambda: linear(h) if linear_before_reset else None
        )
        r, z = np.split(opened, 2, -1)
        n = tanh(next(inputs) + (r * early if linear_before_reset else linear(r * h)))
        return n + z * (h - n), None

    return step


def _elman(projected: Tensor, weight: Any, bias: Any, activation: Callable[..., Tensor]) -> Step:
    linear = _affine(weight, projected + bias)
    return lambda h, c: (activation(linear(h)), None)


def _stacked(mode: str, weights: Sequence[Weights], features: int) -> list[Any]:
    """Each weight for all directions, along a new first axis. A missing bias is zeros."""
    if mode not in GATES:
        raise ProgramError(f"mode must be one of {', '.join(GATES)}, not {mode!r}")
    if len(weights) not in (1, 2):
        raise ShapeError(f"a recurrent layer has one direction or two, not {len(weights)}")
    if len(shape := np.shape(weights[0].weight_hh)) != 2 or shape[0] % GATES[mode]:
        raise ShapeError(f"weight_hh of shape {shape} does not hold the gates of {mode}")
    rows, hidden = shape[0], shape[0] // GATES[mode]
    projects = any(each.weight_hr is not None for each in weights)
    if projects and mode != "LSTM":
        raise ProgramError("only an LSTM can have a projection")
    outputs = shape[1] if projects else hidden
    shapes = [(rows, features), (rows, outputs), (rows,), (rows,), (outputs, hidden)]
    stacks = []
    for name, needed in zip(Weights._fields, shapes[: 4 + projects], strict=False):
        given = [getattr(each, name) for each in weights]
        if name.startswith("bias"):
            given = [np.zeros(rows) if x is None else x for x in given]
        for x in given:
            if np.shape(x) != needed:
                raise ShapeError(
                    f"{mode} on {features} features needs {name} of shape {needed}, "
                    f"not {np.shape(x)}"
                )
        stacks.append(np.stack([as_array(x) for x in given]))
    return stacks if projects else [*stacks, None]


def _state(name: str, given: Operand | None, shape: tuple[int, ...]) -> Tensor:
    if given is not None and np.shape(given) != shape:
        raise ShapeError(f"the initial {name} must have shape {shape}, not {np.shape(given)}")
    return secret(np.zeros(shape) if given is None else given)


def recurrent_layer(
    mode: str,
    input: Operand,
    weights: Sequence[Weights],
    hidden: Operand | None = None,
    cell: Operand | None = None,
    *,
    reverse: bool = False,
    linear_before_reset: bool = True,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the last hidden state, and an LSTM's last cell state.

    The input has the shape (steps, batch, features), the output (steps, batch, directions · size),
    and a state (directions, batch, size). Initial states are zeros unless they are given.
    `weights` has an entry for each direction. The second runs backwards, and with `reverse` the
    only one does. Without `linear_before_reset`, a GRU resets its state before it multiplies that
    by the weight, as ONNX's does by default.
    """
    x = secret(input)
    if x.ndim != 3 or not len(x):
        raise ShapeError(
            f"{mode} needs (steps, batch, features) with at least one step, not shape {x.shape}"
        )
    (steps, batch, features), directions = x.shape, len(weights)
    weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = _stacked(mode, weights, features)
    if reverse and directions > 1:
        raise ProgramError("only a layer with one direction can be reversed")
    if cell is not None and mode != "LSTM":
        raise ProgramError("only an LSTM has a cell state")
    _, rows, size = weight_hh.shape
    h = _state("hidden state", hidden, (directions, batch, size))
    c = _state("cell state", cell, (directions, batch, rows // 4)) if mode == "LSTM" else None
    orders = [slice(None, None, -1 if reverse or back else 1) for back in range(directions)]

    flat = x.reshape(steps * batch, features) @ weight_ih.reshape(directions * rows, features).T
    joint = flat.reshape(steps, batch, directions, rows) + bias_ih
    projected: Any = np.stack([joint[order, :, at] for at, order in enumerate(orders)], 1)
    operands = projected, weight_hh, bias_hh[:, None]
    if mode == "LSTM":
        step = _lstm(*operands, weight_hr)
    elif mode == "GRU":
        step = _gru(*operands, linear_before_reset)
    else:
        step = _elman(*operands, tanh if mode == "RNN_TANH" else relu)
    states = []
    for _ in range(steps):
        h, c = step(h, c)
        states.append(h)
    whole: Any = np.stack(states)
    output: Any = np.concatenate([whole[order, at] for at, order in enumerate(orders)], -1)
    return output, h, c
