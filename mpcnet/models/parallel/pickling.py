"""Pickles between a party's main process and its own workers. None is ever sent to a peer.

Invariants:
- An engine, and its channel and protocol, arrive as those of the receiving side.
- A tensor arrives as a leaf that owns its elements, with no gradient.
- How a share was masked never travels, and neither does a stream: both belong to one worker.
"""

import io
import pickle
from contextvars import ContextVar
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from mpcnet.ml.layers.module import Parameter
from mpcnet.net import Channel
from mpcnet.online import Party, Tensor
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.protocols.base import Protocol, Share
from mpcnet.online.tensor import DType

_receiver: ContextVar[Engine] = ContextVar("receiver")


class Pickled(NamedTuple):
    """A pickle, and beside it the bytes of its arrays, which are not copied."""

    head: bytes
    buffers: list[np.ndarray]

    def __repr__(self) -> str:
        return f"Pickled(arrays={len(self.buffers)})"


def pack(value: object) -> Pickled:
    """Pickle a value. This computes deferred tensors, so all parties must pack alike."""
    head, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(head, 5, buffers.append).dump(value)
    return Pickled(head.getvalue(), [np.frombuffer(x.raw(), np.uint8) for x in buffers])


def unpack(parcel: Pickled, engine: Engine) -> Any:
    """The value, on this engine. Its arrays take over the parcel's buffers where they can."""
    token = _receiver.set(engine)
    try:
        usable = (x.flags.writeable and x.ctypes.data % 8 == 0 for x in parcel.buffers)
        buffers = [x if fit else x.copy() for x, fit in zip(parcel.buffers, usable, strict=True)]
        return pickle.loads(parcel.head, buffers=buffers)
    finally:
        _receiver.reset(token)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return _array(value)
        if isinstance(value, Share):
            return Share, value.parts
        if isinstance(value, Tensor):
            kind = Parameter if isinstance(value, Parameter) else Tensor
            return _tensor, (kind, value.precise, value.dtype, value.requires_grad)
        if isinstance(value, Engine):
            return _own, (None,)
        if isinstance(value, Channel | Protocol):
            return _own, ("channel" if isinstance(value, Channel) else "protocol",)
        if isinstance(value, Party):
            raise TypeError("a party cannot go to a worker: give it the party's engine")
        return super().reducer_override(value)


def _array(array: np.ndarray) -> Any:
    """An axis along which an array only repeats itself travels once."""
    if all(stride or size < 2 for stride, size in zip(array.strides, array.shape, strict=True)):
        return NotImplemented
    once = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return np.broadcast_to, (once, array.shape)


def _own(part: str | None) -> Any:
    return _receiver.get() if part is None else getattr(_receiver.get(), part)


def _tensor(kind: type[Tensor], fixed: Fixed, dtype: DType, requires_grad: bool) -> Tensor:
    tensor = kind.__new__(kind)
    Tensor.__init__(tensor, fixed, dtype)
    return tensor.requires_grad_(requires_grad)
