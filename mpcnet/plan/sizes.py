"""Sizes that a user gives in place of files which are not on this machine."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from mpcnet.errors import ConfigError

T = TypeVar("T")

MAX_ROWS = 100_000_000
MAX_VALUES = 1 << 31  # of an example, or of a program's input

_TYPES = ("float64", "float32", "bool", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
_NUMBER = re.compile(r"[0-9]{1,12}|[0-9]{1,3}([,_][0-9]{3}){1,3}")


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Sizes:
    """The sizes by owner. The entry under None applies to all owners that have no other."""

    rows: dict[int | None, int] = field(default_factory=dict)
    test_rows: dict[int | None, int] = field(default_factory=dict)
    examples: dict[int | None, Array] = field(default_factory=dict)
    inputs: dict[tuple[int | None, str], Array] = field(default_factory=dict)
    classes: int | None = None
    labels: int | None = None  # the owner that has them
    model: str | None = None

    @classmethod
    def parse(
        cls,
        *,
        rows: Sequence[str] = (),
        test_rows: Sequence[str] = (),
        columns: Sequence[str] = (),
        shape: Sequence[str] = (),
        inputs: Sequence[str] = (),
        classes: int | None = None,
        labels: int | None = None,
        model: str | None = None,
    ) -> "Sizes":
        """From the flags of `mpcnet plan`. Raises ConfigError for one that cannot be read."""
        tables = _by_owner("--columns", columns, lambda x: Array((_count(x, 0),), "float64"))
        arrays = _by_owner("--shape", shape, _example)
        if tables.keys() & arrays.keys():
            raise ConfigError("--columns and --shape are given for the same owner; keep one")
        return cls(
            _by_owner("--rows", rows, lambda text: _count(text, 1)),
            _by_owner("--test-rows", test_rows, lambda text: _count(text, 0)),
            tables | arrays,
            dict(_read("--input", text, _input) for text in inputs),
            classes,
            labels,
            model,
        )


def of_owner(entries: dict[int | None, T], owner: int) -> T | None:
    return entries.get(owner, entries.get(None))


def _read(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise ConfigError(f"cannot use {flag} {text!r:.80}: {error}") from None


def _by_owner(flag: str, texts: Sequence[str], parse: Callable[[str], T]) -> dict[int | None, T]:
    def entry(text: str) -> tuple[int | None, T]:
        owner, _, value = text.rpartition("=")
        return _owner(owner), parse(value)

    entries = dict(_read(flag, text, entry) for text in texts)
    if len(entries) < len(texts):
        raise ConfigError(f"{flag} is given twice for the same owner; write each as OWNER=…")
    return entries


def _owner(text: str) -> int | None:
    if text.strip() and not re.fullmatch(r"[0-9]{1,3}", text.strip()):
        raise ValueError("a party is named by its id, such as 1")
    return int(text) if text.strip() else None


def _count(text: str, least: int, most: int = MAX_ROWS) -> int:
    count = int(text.replace(",", "")) if _NUMBER.fullmatch(text.strip()) else -1
    if not least <= count <= most:
        raise ValueError(f"give a whole number from {least} to {most:,}")
    return count


def _array(text: str) -> Array:
    sizes, _, dtype = (part.strip() for part in text.lower().partition(":"))
    if dtype and dtype not in _TYPES:
        raise ValueError(f"the type after the colon is one of {', '.join(_TYPES)}")
    try:
        shape = tuple(_count(size, 1, MAX_VALUES) for size in re.split("[x×]", sizes) if sizes)
    except ValueError:
        raise ValueError("write a shape as 1000x30, or with its type as 1x28x28:uint8") from None
    if len(shape) > 16 or math.prod(shape) > MAX_VALUES:
        raise ValueError(f"the limit is {MAX_VALUES:,} values in 16 axes")
    return Array(shape, dtype or "float64")


def _example(text: str) -> Array:
    example = _array(text)
    if not 1 <= len(example.shape) <= 3:
        raise ValueError("an example has 1 to 3 axes, as in 1x28x28:uint8; leave out the rows")
    return example


def _input(text: str) -> tuple[tuple[int | None, str], Array]:
    match = re.fullmatch(r"(?:\s*([0-9]+):)?(.+)=([^=]*)", text)
    if not match:
        raise ValueError("write it as NAME=SHAPE or PARTY:NAME=SHAPE, such as x=1000x30")
    return (_owner(match[1] or ""), match[2].strip()), _array(match[3])
