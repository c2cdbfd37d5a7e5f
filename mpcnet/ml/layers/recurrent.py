"""Recurrent layers, and their cells, which take one step."""

from itertools import product
from typing import Any

import numpy as np

from mpcnet.errors import ProgramError, ShapeError, UnsupportedError
from mpcnet.ml.functions.convolution import sizes
from mpcnet.ml.functions.dropout import checked_rate, dropout
from mpcnet.ml.functions.recurrent import GATES, Weights, recurrent_layer
from mpcnet.ml.layers import init
from mpcnet.ml.layers.module import Module
from mpcnet.online import Tensor
from mpcnet.online.ops.operands import as_array

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]


class _Recurrent(Module):
    """A state is a tensor, or in an LSTM the pair of the hidden state and the cell state."""

    _kind = "RNN"
    nonlinearity: str

    def __init__(self, input_size: int, hidden_size: int) -> None:
        (self.input_size,) = sizes("input_size", input_size, 1)
        (self.hidden_size,) = sizes("hidden_size", hidden_size, 1)

    def _mode(self) -> str:
        if self._kind != "RNN":
            return self._kind
        if self.nonlinearity not in ("tanh", "relu"):
            raise ProgramError(f"nonlinearity must be 'tanh' or 'relu', not {self.nonlinearity!r}")
        return f"RNN_{self.nonlinearity.upper()}"

    def _start(self, suffix: str, inputs: int, bias: bool, projection: int = 0) -> None:
        size = self.hidden_size
        rows = GATES[self._mode()] * size
        shapes = [(rows, inputs), (rows, projection or size), (rows,), (rows,), (projection, size)]
        wanted = True, True, bias, bias, projection
        for name, shape, present in zip(Weights._fields, shapes, wanted, strict=True):
            if present:
                setattr(self, name + suffix, init.fan_in(shape, size))

    def _weights(self, suffix: str) -> Weights:
        return Weights._make(getattr(self, name + suffix, None) for name in Weights._fields)

    def _states(self, hx: Any, leading: tuple[int, ...], projection: int = 0) -> list[Any]:
        """The tensors of a given state, whose shapes must begin with `leading`."""
        if hx is None:
            return []
        name, lengths = type(self).__name__, [projection or self.hidden_size]
        if self._mode() != "LSTM":
            hx = [hx]
        elif isinstance(hx, tuple | list) and len(hx) == 2:
            lengths.append(self.hidden_size)
        else:
            raise ProgramError(f"the state of {name} is a pair: (hidden state, cell state)")
        states = [as_array(x) for x in hx]
        for state, length in zip(states, lengths, strict=True):
            if state.shape != (needed := (*leading, length)):
                raise ShapeError(f"{name} needs a state of shape {needed}, not {state.shape}")
        return states

    def _input(self, input: Any, batched: int) -> Any:
        x = as_array(input)
        if x.ndim not in (batched - 1, batched) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} needs {batched - 1} or {batched} axes, the last of size "
                f"{self.input_size}, not shape {x.shape}"
            )
        return x


class _Layers(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        super().__init__(input_size, hidden_size)
        (self.num_layers,) = sizes("num_layers", num_layers, 1)
        self.bias, self.batch_first, self.dropout = bias, batch_first, checked_rate(dropout)
        self.bidirectional = bidirectional
        (self.proj_size,) = sizes("proj_size", proj_size, 1, 0)
        if proj_size and self._mode() != "LSTM":
            raise UnsupportedError("only an LSTM can have a proj_size")
        if proj_size >= hidden_size:
            raise ShapeError(f"proj_size, {proj_size}, must be below hidden_size, {hidden_size}")
        outputs = (proj_size or hidden_size) * len(self._directions())
        for layer, direction in product(range(num_layers), self._directions()):
            self._start(f"_l{layer}{direction}", outputs if layer else input_size, bias, proj_size)

    def _directions(self) -> list[str]:
        return ["", "_reverse"] if self.bidirectional else [""]

    def flatten_parameters(self) -> None:
        """As in PyTorch without a GPU, there is nothing to do."""

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        x, count = self._input(input, 3), len(self._directions())
        batched = x.ndim == 3
        x = x[:, None] if not batched else x.swapaxes(0, 1) if self.batch_first else x
        leading = (self.num_layers * count, x.shape[1])[: 1 + batched]
        given = [z if batched else z[:, None] for z in self._states(hx, leading, self.proj_size)]
        finals = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training) if layer else x
            weights = [self._weights(f"_l{layer}{direction}") for direction in self._directions()]
            first = (state[layer * count : (layer + 1) * count] for state in given)
            x, *last = recurrent_layer(self._mode(), x, weights, *first)
            finals.append([state for state in last if state is not None])
        states = [np.concatenate(layers) for layers in zip(*finals, strict=True)]
        if not batched:
            x, states = x[:, 0], [state[:, 0] for state in states]
        elif self.batch_first:
            x = x.swapaxes(0, 1)
        return x, tuple(states) if len(states) > 1 else states[0]


class LSTM(_Layers):
    _kind = "LSTM"


class GRU(_Layers):
    _kind = "GRU"


class RNN(_Layers):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        self.nonlinearity = nonlinearity
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *settings)


class _Cell(_Recurrent):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__(input_size, hidden_size)
        self.bias = bias
        self._start("", input_size, bias)
        if not bias:
            self.bias_ih = self.bias_hh = None

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        x = self._input(input, 2)
        axes = (None,) * (3 - x.ndim)
        first = (state[axes] for state in self._states(hx, x.shape[:-1]))
        _, *last = recurrent_layer(self._mode(), x[axes], [self._weights("")], *first)
        states = [z.reshape(*x.shape[:-1], self.hidden_size) for z in last if z is not None]
        return tuple(states) if len(states) > 1 else states[0]


class LSTMCell(_Cell):
    _kind = "LSTM"


class GRUCell(_Cell):
    _kind = "GRU"


class RNNCell(_Cell):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh"
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, bias)
