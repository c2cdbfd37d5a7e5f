"""What a commitment says, and what opens it.

A record is public and small. It names the committed arrays, and has the hash of the points that
bind their values, so its own digest stands for all of that.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

MAX_ITEMS = 1 << 17
MAX_WIDTH = 4096

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Name = Annotated[str, Field(max_length=1000)]


def canonical(value: object) -> bytes:
    """The one spelling of JSON data: ASCII, with sorted keys and no spaces."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Strict(BaseModel):
    """Data from a peer or a file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Item(Strict):
    """An array of integers within ±`top`, which stand for integer / 2^scale."""

    name: Name
    shape: Annotated[tuple[Annotated[int, Field(ge=0, le=1 << 36)], ...], Field(max_length=16)]
    scale: Annotated[int, Field(ge=-1100, le=1100)]
    top: Annotated[int, Field(ge=0, lt=1 << 62)]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Record(Strict):
    """A commitment to some arrays.

    An input has one holder, its owner. A result is held by all computing parties, each of which
    knows one summand of it. `content` is a keyed hash of an input and of what is private about it,
    such as column names and ids.
    """

    what: Name
    holders: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1, max_length=64)]
    items: Annotated[tuple[Item, ...], Field(max_length=MAX_ITEMS)]
    about: dict[str, JsonValue]
    content: Digest | None
    width: Annotated[int, Field(ge=1, le=MAX_WIDTH)]  # values under one point
    points: Digest

    @field_validator("items")
    @classmethod
    def _distinct(cls, items: tuple[Item, ...]) -> tuple[Item, ...]:
        if len({item.name for item in items}) < len(items):
            raise ValueError("two arrays have the same name")
        return items

    @field_validator("about")
    @classmethod
    def _finite(cls, about: dict[str, JsonValue]) -> dict[str, JsonValue]:
        canonical(about)  # pydantic lets NaN and infinity into a JsonValue
        return about

    @property
    def digest(self) -> str:
        return digest_of(canonical(self.model_dump(mode="json")))


class Array(NamedTuple):
    """Integers within ±`top`, of any integer dtype, which stand for integer / 2^scale."""

    integers: np.ndarray
    scale: int
    top: int


@dataclass(frozen=True, repr=False)
class Plain:
    """An owner's input as it is committed. The arrays' names, shapes and bounds become public."""

    arrays: Mapping[str, Array]
    about: dict[str, JsonValue] = field(default_factory=dict)  # public too
    private: JsonValue = None  # bound by the commitment, and shown to nobody

    @property
    def items(self) -> tuple[Item, ...]:
        return tuple(
            Item(name=name, shape=x.integers.shape, scale=x.scale, top=x.top)
            for name, x in self.arrays.items()
        )


@dataclass(frozen=True, repr=False)
class Opening:
    """What a party keeps of a commitment. All but the record and the points is secret.

    A holder's seed gives its blinders. For a result it also gives that holder's summand, except
    the first holder's, which is in `summand`. Whoever a result was revealed to has all seeds, and
    the `values`.
    """

    record: Record
    points: bytes
    seeds: Mapping[int, bytes]
    summand: Mapping[str, np.ndarray] | None = None
    values: Mapping[str, np.ndarray] | None = None
