"""Finds and runs the operation for a function on tensors.

Every operation is recorded on the channel before it runs. Parties that differ in its name, or in
its tensors' shapes or numbers, find out at their next message. The values of its public operands
are compared in private, before anything is released: see `agreement.py`.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar, cast
from zlib import crc32

import numpy as np
from greenlet import getcurrent

from mpcnet.errors import (
    DisagreementError,
    Error,
    ProgramError,
    RangeError,
    ShapeError,
    UnsupportedError,
)
from mpcnet.net import round_scheduler
from mpcnet.net.operands import Operand
from mpcnet.online import graph
from mpcnet.online.graph import Rule, Secret

F = TypeVar("F", bound=Callable[..., Any])
Target = Callable[..., Any] | str

_PACKAGE = str(Path(__file__).parents[1] / "_")[:-1]
_SEQUENCES = list, tuple
_VALUES = int, float, str, slice, range
_KINDS = type, np.dtype, type(None), type(...)  # these belong to the program, and are never data
_SHAPE, _NODE = attrgetter("shape"), attrgetter("node")

_handlers: dict[Target, Callable[..., Any]] = {}
_rules: dict[Callable[..., Any], Rule] = {}


def user_frame() -> tuple[FrameType | None, int]:
    """The nearest caller outside mpcnet, perhaps outside a `together`, and its stack level.

    A job's built-in task has no such caller, since the code that started the party does not count.
    """
    frame: FrameType | None = sys._getframe()
    fiber, level = getcurrent(), 0
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        in_together = frame.f_code.co_filename == round_scheduler.__file__
        frame, level = frame.f_back, level + 1
        if frame is None and in_together and (fiber := fiber.parent) is not None:
            frame = fiber.gr_frame
    return frame, level


def user_line() -> str:
    """The position of the user's calling line, as ` at file.py:12`, or an empty string."""
    frame, _ = user_frame()
    return f" at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


def _survey(
    values: Iterable[Any], secrets: list[Secret], operands: list[Operand], checksum: int
) -> int:
    """Collect the tensors and the public operands among arguments.

    The checksum is of how they are arranged. It is sent, so no operand's value may enter it.
    """
    for value in values:
        if isinstance(value, Secret):
            secrets.append(value)
            checksum = crc32(value.number.to_bytes(8), checksum)
        elif isinstance(value, _SEQUENCES):
            checksum = crc32(b")", _survey(value, secrets, operands, checksum))
        elif isinstance(value, _KINDS) or (
            type(value) is slice and value.start is value.stop is value.step is None
        ):
            checksum = crc32(str(value).encode(), checksum)
        elif isinstance(value := value.item() if isinstance(value, np.generic) else value, _VALUES):
            operands.append(f"{checksum} {value}")
        elif (array := _numbers(value)) is not None:
            operands += f"{checksum}", array
    return checksum


def _numbers(value: Any) -> Operand | None:
    """What NumPy takes for an array of real numbers, such as a pandas column, as that array."""
    if callable(value):
        return None
    try:
        array = np.asarray(value)
    except (Error, ValueError, TypeError, RuntimeError):  # the operation says what is wrong
        return None
    return array if array.dtype.kind in "biuf" else None


@functools.lru_cache(4096)
def _described(name: str, *shapes: tuple[int, ...]) -> str:
    return " ".join([name, *map(str, shapes)])


def operation(name: str) -> Callable[[F], F]:
    """Make a function an operation: recorded, and named in the errors that it raises."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def run(*args: Any, **options: Any) -> Any:
            secrets: list[Secret] = []
            operands: list[Operand] = []
            checksum = _survey(args, secrets, operands, 0)
            for key in sorted(options) if options else ():
                checksum = _survey([options[key]], secrets, operands, crc32(key.encode(), checksum))
            if not secrets:
                raise UnsupportedError(f"{name} needs a secret tensor among its operands")
            engine = secrets[0].engine
            for secret in secrets:
                if secret.engine is not engine:
                    raise ProgramError(f"{name} got tensors of different runs")
            described = _described(name, *map(_SHAPE, secrets[:4]))
            engine.channel.note(described, checksum, operands)
            try:
                if engine.records and graph.is_grad_enabled() and any(map(_NODE, secrets)):
                    return graph.record(name, function, _rules.get(run), args, options)
                return function(*args, **options)
            except RangeError as error:
                cause = error.__cause__ if isinstance(error.__cause__, RangeError) else error
                raise RangeError(f"{name}{user_line()}: {cause}") from cause
            except DisagreementError as error:
                # The dealer may find the difference first, and cannot name an operation.
                latest = engine.channel.operands.latest()
                if latest and "public operands" not in str(error):
                    error.args = (f"{error}. Perhaps the public operands differ in {latest}",)
                raise
            except (Error, IndexError):
                raise
            except ValueError as error:
                raise ShapeError(f"{described}: {error}") from error
            except TypeError as error:
                raise UnsupportedError(f"{described}: {error}") from error

        return run  # type: ignore[return-value]

    return decorate


def _name(target: Target) -> str:
    return target if isinstance(target, str) else target.__name__


def implements(*targets: Target) -> Callable[[F], F]:
    """Make a function the operation that stands for these NumPy functions, or these names."""

    def decorate(function: F) -> F:
        run = operation(_name(targets[0]))(function)
        _handlers.update(dict.fromkeys(targets, run))
        return run

    return decorate


def gradient(*targets: Target) -> Callable[[F], F]:
    """Make a function the gradient rule of operations, or of those that stand for these targets."""

    def decorate(rule: F) -> F:
        _rules.update({_handlers.get(target) or cast(Rule, target): rule for target in targets})
        return rule

    return decorate


def call(target: Target, *args: Any, **options: Any) -> Any:
    """Run the operation that stands for a function. Other libraries' ufuncs go by their names."""
    handler = _handlers.get(target)
    if handler is None and isinstance(target, np.ufunc):
        handler = _handlers.get(target.__name__)
    if handler is None:
        raise UnsupportedError(f"{_name(target)} is not supported on secret tensors")
    return handler(*args, **options)
