"""The table of operators. A function's signature says what its operator accepts.

Positional parameters are the node's inputs, and their annotations are their roles. Keyword-only
parameters are its attributes, and their annotations are the values that are supported.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from mpcnet.errors import ShapeError
from mpcnet.ml.importers.limits import MAX_RESULT, allowed
from mpcnet.online import Tensor

Value = Annotated[Any, "a secret tensor or a public array"]
Known = Annotated[Any, "must be public, and may also be given as an attribute"]
Shaped = Annotated[Any, "only its shape and dtype are read"]

Flag = Literal[0, 1]
Count = Annotated[int, Field(ge=1, le=1 << 20)]
Real = Annotated[float, Field(allow_inf_nan=False)]
Epsilon = Annotated[float, Field(ge=0, le=1)]
Integers = Annotated[tuple[int, ...], Field(max_length=1024)]

MAX_PUBLIC = 1 << 24  # elements of one public result

F = TypeVar("F", bound=Callable[..., Any])

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass(frozen=True)
class Operator:
    """`plain` ones give a public result from public inputs: every host rounds those alike."""

    function: Callable[..., Any]
    plain: bool
    results: int

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.for_node()).parameters

    def for_node(self) -> Callable[..., Any]:
        """The function. If it is a class, each node has an object of its own to call."""
        return self.function() if isinstance(self.function, type) else self.function

    def roles(self, count: int) -> list[Any]:
        """Of the first `count` inputs, or of as many as there can be."""
        roles = []
        for parameter in self._parameters.values():
            if parameter.kind != parameter.KEYWORD_ONLY:
                several = parameter.kind == parameter.VAR_POSITIONAL
                roles += [parameter.annotation] * (count if several else 1)
        return roles[:count]

    def faults(
        self, given: Sequence[bool], results: int, attributes: Mapping[str, Any]
    ) -> Iterator[str]:
        """What is not supported of a node. `given` is false for each input that it omits."""
        if results > self.results:
            yield f"with {results} outputs"
        if len(self.roles(len(given))) < len(given):
            yield f"with {len(given)} inputs"
        for name in attributes.keys() - self._parameters.keys():
            yield f"with the attribute {name}"
        for at, (name, parameter) in enumerate(self._parameters.items()):
            role, positional = parameter.annotation, parameter.kind != parameter.KEYWORD_ONLY
            if name in attributes:
                if positional and (role is not Known or at < len(given)):
                    yield f"with the attribute {name}"
                    continue
                try:
                    kind = Integers | int if positional else role
                    _adapter(kind).validate_python(attributes[name], strict=True)
                except ValidationError:
                    yield f"with {name}={attributes[name]!r:.40}"
            elif parameter.kind == parameter.VAR_POSITIONAL:
                if not all(given[at:]):
                    yield "with an omitted input"
            elif parameter.default is parameter.empty and not (positional and any(given[at:][:1])):
                yield f"without {name}"


OPERATORS: dict[str, Operator] = {}


def operator(name: str, *, plain: bool = False, results: int = 1) -> Callable[[F], F]:
    """Unless an operator is `plain`, its first input is always a secret tensor."""

    def register(function: F) -> F:
        OPERATORS[name] = Operator(function, plain, results)
        return function

    return register


def family(members: Mapping[str, Any], plain: bool = False, results: int = 1) -> Callable[[F], F]:
    """Operators that differ only in their function's first argument, by their names."""

    def register(function: F) -> F:
        for name, member in members.items():
            OPERATORS[name] = Operator(partial(function, member), plain, results)
        return function

    return register


def integers(values: Any) -> list[int]:
    """A public shape, axis or the like, as Python's integers. None is empty."""
    array = np.ravel([] if values is None else values)
    if array.size > 1024 or (array.size and array.dtype.kind not in "iu"):
        raise ShapeError("a shape, axis or size must be a short list of whole numbers")
    return [int(value) for value in array]


def bounded(shape: Sequence[int], *operands: Any) -> None:
    """Raise, before it is made, if a result of these operands is over the limit."""
    allowed(shape, MAX_RESULT if any(isinstance(x, Tensor) for x in operands) else MAX_PUBLIC)


def broadcast(*operands: Any) -> None:
    """`bounded`, for operands that are broadcast together. Omitted ones are None."""
    bounded(np.broadcast_shapes(*(x.shape for x in operands if x is not None)), *operands)


def along(values: Any, axis: int, x: Any) -> Any:
    """One value, or one for each place on an axis of x, shaped to broadcast against x."""
    if values.size == 1:
        return values.reshape(())
    return values.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis % x.ndim))
