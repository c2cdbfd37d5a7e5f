"""How far fixed point is from floating point, layer by layer, in an emulated run."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mpcnet.errors import ConfigError, RangeError
from mpcnet.ml.importers.blueprint import Array, Clear
from mpcnet.ml.layers.module import Module, around, in_layer
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.graph import no_grad
from mpcnet.online.tensor import FLOAT


def compare(module: Module, clear: Clear | None, *inputs: Tensor) -> list[dict[str, Any]] | None:
    """A row for each layer of `clear.reference`, in eval mode. All parties call it.

    A row has `name`, `type`, the `largest` magnitude in floating point, the largest
    `absolute_error`, and `relative_error`, which is the one over the other. Parties that pass no
    `clear` get None. A layer that overflows is named in the RangeError.
    """
    engine = inputs[0].engine
    if engine.protocol.name != "emulated":
        raise ConfigError(
            "layers can be compared with floating point only in an emulated run, on sample data"
        )
    given = [_peek(x.fixed) if x.dtype == FLOAT else _integers(x) for x in inputs]
    results = _results(module, inputs)
    if clear is None:
        return None
    expected = engine.channel.offload(clear.reference, *given)
    return [_row(name, *results[name], expected[name]) for name in expected if name in results]


def _peek(x: Fixed) -> Array:
    return np.asarray(np.ldexp(np.asarray(x.engine.protocol.peek(x.share)), -x.scale))


def _integers(x: Tensor) -> Array:
    return np.array(x.engine.protocol.peek(x.fixed.share), x.dtype)


def first(result: Any) -> Any:
    """The entry that counts, of a layer that gives several."""
    while isinstance(result, Mapping | list | tuple) and result:
        result = next(iter(result.values() if isinstance(result, Mapping) else result))
    return result


def numbered(name: str, calls: Counter[str]) -> str:
    """Count a call of a layer, and name it: a second one is `name#2`."""
    calls[name] += 1
    return name if calls[name] == 1 else f"{name}#{calls[name]}"


def _results(module: Module, inputs: tuple[Tensor, ...]) -> dict[str, tuple[str, Fixed]]:
    """Each call's type of layer and result."""
    names = {id(layer): name for name, layer in module.named_modules()}
    calls: Counter[str] = Counter()
    results = {}

    def watch(layer: Module, forward: Callable[[], Any]) -> Any:
        if (name := names.get(id(layer))) is None:
            return forward()
        kind = type(layer).__name__
        try:
            result = forward()
            if isinstance(x := first(result), Tensor):
                results[numbered(name, calls)] = kind, x.fixed
        except RangeError as error:
            raise in_layer(error, name, layer) from None
        return result

    modes = [(layer, layer.training) for layer in module.modules()]
    token = around.set(watch)
    try:
        with no_grad():
            module.eval()(*(x.copy() for x in inputs))
    finally:
        around.reset(token)
        for layer, mode in modes:
            layer.training = mode
    return results


def _row(name: str, kind: str, result: Fixed, expected: Array) -> dict[str, Any]:
    finite = np.isfinite(expected)  # an infinite entry is a mask
    largest = float(np.abs(expected[finite]).max(initial=0))
    error = float(np.abs(_peek(result).reshape(expected.shape) - expected)[finite].max(initial=0))
    return {
        "name": name,
        "type": kind,
        "largest": largest,
        "absolute_error": error,
        "relative_error": error / largest if largest else float(error > 0),
    }
