"""A loop's state as JSON and tensors, in the form that docs/reference/formats.md specifies."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpcnet.online import Tensor
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import CAPACITY, Fixed
from mpcnet.online.protocols.base import Share

_LARGEST_SCALE = 1 << 7


def flatten(state: object) -> tuple[Any, dict[str, np.ndarray]]:
    tensors: dict[str, np.ndarray] = {}

    def name(array: np.ndarray) -> str:
        tensors[key := str(len(tensors))] = array
        return key

    def secret(x: Fixed) -> list[Any]:
        return [name(x.export()), x.scale, x.bound]

    def walk(x: Any) -> Any:
        match x:
            case None | bool() | int() | float() | str():
                return x
            case list() | tuple():
                return {"list" if isinstance(x, list) else "tuple": list(map(walk, x))}
            case Mapping():
                return {"dict": [[walk(key), walk(value)] for key, value in x.items()]}
            case np.ndarray():
                return {"array": name(x)}
            case Fixed():
                return {"fixed": secret(x)}
            case Tensor(pending=None):  # computing one would take steps that no plan has
                return {"tensor": [*secret(x.precise), x.dtype.name]}
        raise TypeError(f"a state cannot hold this {type(x).__name__}")

    return walk(state), tensors


def restore(tree: Any, tensors: Mapping[str, np.ndarray]) -> Any:
    """Undo `flatten`, with secrets of the current engine. Raises ValueError or KeyError."""
    engine = Engine.current()
    parts = len(Fixed.public(engine, 0, 0).export())

    def secret(name: str, scale: int, top: int) -> Fixed:
        words = tensors[name]
        if words.dtype != np.uint64 or words.shape[:1] != (parts,):
            raise ValueError("no share of this protocol")
        if abs(scale) > _LARGEST_SCALE or not 0 <= top <= CAPACITY:
            raise ValueError("an impossible scale or bound")
        return Fixed(engine, Share(*map(np.array, words)), scale, top)

    def walk(x: Any) -> Any:
        match x:
            case None | bool() | int() | float() | str():
                return x
            case {"list": [*items]}:
                return list(map(walk, items))
            case {"tuple": [*items]}:
                return tuple(map(walk, items))
            case {"dict": [*pairs]}:
                return {walk(key): walk(value) for key, value in pairs}
            case {"array": str(name)}:
                return tensors[name]
            case {"fixed": [str(name), int(scale), int(top)]}:
                return secret(name, scale, top)
            case {
                "tensor": [str(name), int(scale), int(top), "bool" | "int64" | "float64" as kind]
            }:
                return Tensor(secret(name, scale, top), np.dtype(kind))
        raise ValueError("no part of a state")

    return walk(tree)
