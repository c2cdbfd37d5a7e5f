"""The layers that hold weights, and what the models of all families have in common.

A model is first made empty, with a `Weight` in the place of each tensor, which costs nothing and
needs no run. It is then filled with secrets, or at its owner with arrays. So the modules that hold
no weight themselves use only what tensors and arrays both have.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mpcnet.errors import ShapeError
from mpcnet.ml import nn
from mpcnet.ml.importers.blueprint import Weight
from mpcnet.online import Tensor
from mpcnet.online.graph import is_grad_enabled, no_grad
from mpcnet.online.ops.operands import Operand, as_array

BATCH_NORM_EPS = 1e-5


class States(NamedTuple):
    last_hidden_state: Any
    pooler_output: Any = None


class TextStates(States):
    """`sentence_embedding` is no entry, so this unpacks as two values for every model."""

    sentence_embedding: Any


class Span(NamedTuple):
    start_logits: Any
    end_logits: Any


class Logits(NamedTuple):
    logits: Any


def slot(*shape: int) -> Any:
    return Weight(shape)


def slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Weight]]:
    """An empty model's places: the full name, the module and its attribute, and what goes there."""
    for path, module in model.named_modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Weight):
                yield f"{path}.{name}".lstrip("."), module, name, value


def place(parent: nn.Module, path: str, module: nn.Module) -> None:
    """Put a module under a dotted name. The modules on the way only give it that name."""
    *groups, name = path.split(".")
    for group in groups:
        if not hasattr(parent, group):
            parent.add_module(group, nn.Module())
        parent = getattr(parent, group)
    parent.add_module(name, module)


def together(x: Any, *tasks: Callable[[], Any]) -> list[Any]:
    """The tasks' results, in shared rounds if x is secret."""
    return x.engine.together(*tasks) if isinstance(x, Tensor) else [task() for task in tasks]


def images(pixel_values: Operand, shape: tuple[int | None, ...]) -> Any:
    """A batch of images of this shape, in which None is any size."""
    x = as_array(pixel_values)
    if x.ndim != 4 or any(a not in (None, b) for a, b in zip(shape, x.shape[1:], strict=True)):
        names = zip(shape, ("channels", "height", "width"), strict=True)
        wanted = ", ".join(str(size or name) for size, name in names)
        raise ShapeError(f"pixel_values must have shape (batch, {wanted}), not {x.shape}")
    return x


def learning(*weights: Tensor) -> bool:
    return is_grad_enabled() and any(weight.requires_grad for weight in weights)


class Kept:
    """What was computed from some weights, for as long as they stay the same."""

    def __init__(self) -> None:
        self._sources: list[Any] = []
        self._value: Any = None

    def __deepcopy__(self, memo: Any) -> "Kept":
        return Kept()

    def get(self, compute: Callable[[], Any], *weights: Tensor) -> Any:
        if (sources := [weight.fixed for weight in weights]) != self._sources:
            with no_grad():
                self._value, self._sources = compute(), sources
        return self._value


class Trunk(nn.Module):
    """A model without a head."""

    @property
    def base_model(self) -> nn.Module:
        return self


class Headed(nn.Module):
    """A trunk under its family's name for it, and a head."""

    def __init__(self, name: str, trunk: Trunk) -> None:
        self._trunk = name
        self.add_module(name, trunk)

    @property
    def base_model(self) -> Any:
        return getattr(self, self._trunk)


class Step(nn.Module):
    """A part of a model whose error is measured as a whole."""


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = slot(out_features, in_features)
        self.bias = slot(out_features) if bias else None
        self._transposed = Kept()

    def forward(self, input: Tensor) -> Tensor:
        if learning(self.weight):
            self._transposed = Kept()
            return super().forward(input)
        # A protocol that masks an operand does so once, if it gets the very same one again.
        result: Tensor = input @ self._transposed.get(lambda: self.weight.T, self.weight)
        return result if self.bias is None else result + self.bias


class TransposedLinear(nn.Module):
    """GPT-2's dense layer, whose weight has a row for each input."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = slot(in_features, out_features)
        self.bias = slot(out_features) if bias else None

    def forward(self, input: Any) -> Any:
        return input @ self.weight + (0 if self.bias is None else self.bias)


class LayerNorm(nn.LayerNorm):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps, elementwise_affine=False)
        self.weight, self.bias, self.elementwise_affine = slot(width), slot(width), True


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps, elementwise_affine=False)
        self.weight, self.elementwise_affine = slot(width), True


class Conv2d(nn.Conv2d):
    def _start(self, first: int, second: int, bias: bool) -> None:
        self.weight = slot(first, second, *self.kernel_size)
        self.bias = slot(first) if bias else None


class BatchNorm2d(nn.BatchNorm2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, BATCH_NORM_EPS, affine=False, track_running_stats=False)
        self.affine = self.track_running_stats = True
        self.weight = self.bias = self.running_mean = self.running_var = slot(channels)
        self.num_batches_tracked = Weight((), "int64")


def embedding(rows: int, width: int, padding: int | None = None) -> nn.Embedding:
    return nn.Embedding(rows, width, padding, _weight=slot(rows, width))


class Pooler(Step):
    """A summary of a sequence, from its first token."""

    def __init__(self, width: int, outputs: int) -> None:
        self.dense, self.activation = Linear(width, outputs), nn.Tanh()

    def forward(self, states: Any) -> Any:
        return self.activation(self.dense(states[:, 0]))
