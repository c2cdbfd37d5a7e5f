"""A job's list of layers: how it is spelt, how layers nest, and whether they fit each other."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny

from mpcnet.config.capsule_kinds import CAPSULES, Capsules
from mpcnet.config.layer_kinds import (
    MAX_VALUES,
    PLAIN,
    Conv,
    Encoder,
    Fit,
    Layer,
    Linear,
    Shape,
    axis_of,
)
from mpcnet.config.yaml_file import Fault, Key, suggest

MAX_LAYERS = 1000  # nested ones included
MAX_PARAMETERS = 250_000_000

_PER_AXIS = ("kernel_size", "stride", "padding", "dilation", "output_padding", "output_size")


def _parse(given: object) -> Layer:
    """A layer from `relu`, `{linear: 128}`, `{linear: {…}}` or `{kind: linear, …}`."""
    settings: Any
    if isinstance(given, str):
        name, settings = given, None
    elif isinstance(given, dict) and (keys := [key for key in ("kind", "type") if key in given]):
        settings = dict(given)
        name = settings.pop(keys[0])
    elif isinstance(given, dict) and len(given) == 1:
        ((name, settings),) = given.items()
    else:
        raise ValueError(
            "must be one layer, such as relu, {linear: 128} or {kind: linear, out_features: 128}"
        )
    kinds = {kind.lower(): kind for kind in KINDS}
    word = str(name).strip().lower().replace("_", "")
    if word in ("softmax", "logsoftmax"):
        raise ValueError("a network ends in logits, and the loss applies softmax; remove this")
    if word not in kinds:
        raise ValueError(f"unknown layer; {suggest(word, kinds)}")
    kind, model = kinds[word], KINDS[kinds[word]]
    if settings is not None and not isinstance(settings, dict):
        if model.short is None:
            raise ValueError(f"{word} takes no value; write its name alone, or name its arguments")
        settings = {model.short: settings}
    settings = {key: value for key, value in (settings or {}).items() if value is not None}
    return _validate(model, {**settings, "kind": kind}, model.axes_in(kind))


def _validate(model: type[Layer], settings: dict[str, Any], axes: int) -> Layer:
    """Gives every argument that is per axis one number for each."""
    word = str(settings.get("padding")).strip().lower() if model is Conv else None
    if word in ("same", "valid"):
        del settings["padding"]
    for key in filter(model.model_fields.__contains__, _PER_AXIS):
        value = settings.get(key, model.model_fields[key].default)
        if isinstance(value, str | tuple):  # a tuple is a default, for one axis
            settings[key] = [value if isinstance(value, str) else value[0]] * axes
        elif isinstance(value, list) and len(value) != axes:
            raise Fault((key,), "must be a number" + ", or a list of two" * (axes == 2))
    layer = model.model_validate(settings)
    if word == "same" and isinstance(layer, Conv):
        spans = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=True)]
        if max(layer.stride) > 1 or any(span % 2 for span in spans):
            raise Fault(("padding",), "`same` needs stride 1 and an odd kernel; give a number")
        return layer.model_copy(update={"padding": tuple(span // 2 for span in spans)})
    return layer


Layers = Annotated[
    tuple[Annotated[SerializeAsAny[Layer], BeforeValidator(_parse)], ...],
    BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
    Field(min_length=1, max_length=MAX_LAYERS),
]


def fit_all(layers: Sequence[Layer], shape: Shape, key: Key = ()) -> Fit:
    """Layers in sequence. A Fault blames the first that does not fit, or passes a limit."""
    parameters = values = 0
    for index, layer in enumerate(layers):
        try:
            fit = layer.fit(shape)
            for name, value in fit.inferred.items():
                if getattr(layer, name) not in (None, value):
                    raise ValueError(f"its {name} would be {value}; correct that or leave it out")
            parameters += fit.parameters
            values += fit.values + math.prod(fit.shape)
            if parameters > MAX_PARAMETERS:
                raise ValueError(f"the model passes the limit of {MAX_PARAMETERS:,} parameters")
            if math.prod(fit.shape) > MAX_VALUES:
                raise ValueError(f"its result passes the limit of {MAX_VALUES:,} values an example")
        except Fault as inner:
            raise Fault((*key, index, *inner.key), str(inner)) from None
        except ValueError as error:
            problem = f"{layer.kind} gets examples of shape {shape}, but {error}"
            raise Fault((*key, index), problem) from None
        shape = fit.shape
    return Fit(shape, {}, parameters, values)


def walk(layers: Sequence[Layer]) -> list[Layer]:
    """All layers in order, each before those that it holds."""
    found = []
    for layer in layers:
        found.append(layer)
        for branch in layer.parts().values() if isinstance(layer, Container) else ():
            found += walk(branch)
    return found


def trainable(layers: Sequence[Layer]) -> bool:
    """Whether any layer has a parameter to train, whatever the shape of the examples."""
    return any(
        isinstance(layer, Linear | Conv | Encoder | Capsules)
        or any(getattr(layer, key, False) for key in ("affine", "elementwise_affine"))
        for layer in walk(layers)
    )


class Container(Layer):
    """A layer that holds sequences of layers, which all get its input."""

    def parts(self) -> dict[Key, tuple[Layer, ...]]:
        raise NotImplementedError

    def _join(self, shapes: list[Shape], given: Shape) -> Shape:
        return shapes[0]

    def fit(self, shape: Shape) -> Fit:
        fits = [fit_all(layers, shape, key) for key, layers in self.parts().items()]
        parameters, values = sum(fit.parameters for fit in fits), sum(fit.values for fit in fits)
        return Fit(self._join([fit.shape for fit in fits], shape), {}, parameters, values)


class Sequential(Container):
    short = "layers"
    layers: Layers

    def parts(self) -> dict[Key, tuple[Layer, ...]]:
        return {("layers",): self.layers}


class Residual(Container):
    short = "body"
    body: Layers
    shortcut: Layers | None = None

    def parts(self) -> dict[Key, tuple[Layer, ...]]:
        return {("body",): self.body, **({("shortcut",): self.shortcut} if self.shortcut else {})}

    def _join(self, shapes: list[Shape], given: Shape) -> Shape:
        body, shortcut, *_ = *shapes, given
        if body != shortcut:
            raise ValueError(f"its body gives {body} and its shortcut {shortcut}; make them equal")
        return body


class Concatenate(Container):
    short = "branches"
    branches: Annotated[tuple[Layers, ...], Field(min_length=1)]
    dim: int = 1

    def parts(self) -> dict[Key, tuple[Layer, ...]]:
        return {("branches", index): branch for index, branch in enumerate(self.branches)}

    def _join(self, shapes: list[Shape], given: Shape) -> Shape:
        axis = axis_of(self.dim, first := shapes[0])
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise ValueError(f"its branches give {shapes}, which may differ only along its dim")
        return (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])


KINDS: dict[str, type[Layer]] = {
    **PLAIN,
    **CAPSULES,
    "Sequential": Sequential,
    "Residual": Residual,
    "Concatenate": Concatenate,
}
