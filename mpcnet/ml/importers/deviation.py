"""How far fixed point is from floating point, layer by layer, in an emulated run."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mpcnet.errors import ConfigError, RangeError
from mpcnet.ml.importers.blueprint import Array, Clear
from mpcnet.ml.layers.module import Module, in_layer, watching
from mpcnet.ml.training import mode
from mpcnet.online import Tensor
from mpcnet.online.graph import no_grad
from mpcnet.online.tensor import FLOAT


def compare(module: Module, clear: Clear | None, *inputs: Tensor) -> list[dict[str, Any]] | None:
    """A row for each layer of `clear.reference`, in eval mode. All parties call it.

    A row has `name`, `type`, the `largest` magnitude in floating point, the largest
    `absolute_error`, and `relative_error`, which is the one over the other. Parties that pass no
    `clear` get None. A layer that overflows is named in the RangeError.
    """
    engine = inputs[0].engine
    if engine.protocol.hides_values:
        raise ConfigError(
            "layers can be compared with floating point only in an emulated run, on sample data"
        )
    given = [_peek(x) for x in inputs]
    ours = results(module, inputs)
    if clear is None:
        return None
    expected = engine.channel.offload(clear.reference, *given)
    return [_row(name, *ours[name], expected[name]) for name in expected if name in ours]


def _peek(x: Tensor) -> Array:
    integers = np.asarray(x.engine.protocol.peek((value := x.precise).share))
    return np.array(np.ldexp(integers, -value.scale) if x.dtype == FLOAT else integers, x.dtype)


def entries(result: Any) -> list[Any]:
    """Those of a layer that gives several."""
    if not isinstance(result, Mapping | list | tuple):
        return [result]
    return [
        x for y in (result.values() if isinstance(result, Mapping) else result) for x in entries(y)
    ]


def first(result: Any) -> Any:
    """The entry that counts."""
    return next(iter(entries(result)), result)


def named(name: str, result: Any) -> dict[str, Any]:
    """A layer's first entry under its name. The model's is "", and its others count too."""
    if name:
        return {name: first(result)}
    return {f"output {at + 1}" if at else "": x for at, x in enumerate(entries(result))}


def is_output(name: str) -> bool:
    return not name or name.startswith("output ")


def numbered(name: str, calls: Counter[str]) -> str:
    """Count a call of a layer, and name it: a second one is `name#2`."""
    calls[name] += 1
    return name if calls[name] == 1 else f"{name}#{calls[name]}"


def results(module: Module, inputs: Sequence[Tensor]) -> dict[str, tuple[str, Array]]:
    """Each call's type of layer and result."""
    names = {id(layer): name for name, layer in module.named_modules()}
    calls: Counter[str] = Counter()
    found = {}

    def watch(layer: Module, forward: Callable[[], Any]) -> Any:
        if (name := names.get(id(layer))) is None:
            return forward()
        kind = type(layer).__name__
        try:
            result = forward()
            for key, x in named(name, result).items():
                if isinstance(x, Tensor):
                    found[numbered(key, calls)] = kind, _peek(x)
        except RangeError as error:
            raise in_layer(error, name, layer) from None
        return result

    with watching(watch), mode(module, False), no_grad():
        module(*(x.copy() for x in inputs))
    return found


def _row(name: str, kind: str, result: Array, expected: Array) -> dict[str, Any]:
    finite = np.isfinite(expected)  # an infinite entry is a mask
    largest = float(np.abs(expected[finite]).max(initial=0))
    error = float(np.abs(result.reshape(expected.shape) - expected)[finite].max(initial=0))
    return {
        "name": name,
        "type": kind,
        "largest": largest,
        "absolute_error": error,
        "relative_error": error / largest if largest else float(error > 0),
    }
