"""The state of a party's store, its encoding on disk, and the public part that peers receive."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Annotated, Self

import msgpack
from blake3 import blake3
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mpcnet.errors import PeerError
from mpcnet.net import Channel

MAGIC = b"mpcnet stock\n"
VERSION = 1
MAX_BYTES = 16 << 20

Natural = Annotated[int, Field(ge=0, lt=1 << 62)]
Bytes32 = Annotated[bytes, Field(min_length=32, max_length=32)]


class OtherVersion(ValueError):
    """The bytes are intact, but of a format that this release does not know."""


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class Binding(_Model):
    """What a store is bound to: its party, all parties' certificates, and the run's settings."""

    party: Natural
    roster: tuple[str, ...]
    parameters: dict[str, str | int | bool | None]


class Extent(_Model):
    """The first `length` bytes of a file, and their BLAKE3 hash."""

    length: Natural
    checksum: Bytes32


class Status(_Model):
    """The public part of a state.

    Of `count` items, those below `made` are on disk, and those below `used` may have been used. An
    epoch is its first serial and a nonce that all parties drew together when it began.
    """

    generation: Bytes32
    count: Natural
    epochs: tuple[tuple[Natural, Bytes32], ...] = Field(min_length=1)
    made: Natural
    used: Natural
    spent: bool

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        firsts = [first for first, _ in self.epochs]
        if firsts[0] or firsts != sorted(set(firsts)) or firsts[-1] > self.made:
            raise ValueError("the epochs are out of order")
        if max(self.made, self.used) > self.count:
            raise ValueError("a position is beyond the end")
        return self


class State(Status):
    """All of a store but its index and records. It has a seed for each epoch until it is spent."""

    binding: Binding
    plan: bytes | str
    seeds: tuple[Bytes32, ...] = Field(repr=False)
    index: Extent
    records: Extent
    home: tuple[bytes, int] = (b"", 0)  # the path and inode of the folder that it was saved in

    @model_validator(mode="after")
    def _has_its_seeds(self) -> Self:
        if len(self.seeds) != (0 if self.spent else len(self.epochs)):
            raise ValueError("the seeds do not fit the epochs")
        return self

    def but(self, **changes: object) -> "State":
        return State.model_validate(dict(self) | changes)

    def retired(self) -> "State":
        return self.but(used=self.count, spent=True, seeds=())

    def encode(self) -> bytes:
        body: bytes = MAGIC + VERSION.to_bytes(2, "little") + msgpack.packb(self.model_dump())
        return body + blake3(body).digest()

    @classmethod
    def decode(cls, data: bytes) -> "State":
        """Undo `encode`. Raises OtherVersion, or ValueError for anything else."""
        body, start = data[:-32], len(MAGIC) + 2
        if not body.startswith(MAGIC) or blake3(body).digest() != data[-32:]:
            raise ValueError("the checksum fails")
        if (version := int.from_bytes(body[len(MAGIC) : start], "little")) != VERSION:
            raise OtherVersion(version)
        try:
            return cls.model_validate(msgpack.unpackb(body[start:]))
        except (TypeError, ValueError, msgpack.UnpackException):
            raise ValueError("not a state") from None


def exchange_statuses(channel: Channel, own: State | None) -> dict[int, Status | None]:
    """Broadcast this party's status in one round, and return every computing party's."""
    told = None if own is None else own.model_dump(include=set(Status.model_fields))
    statuses: dict[int, Status | None] = {}
    for party, heard in channel.publish(told).items():
        try:
            statuses[party] = None if heard is None else Status.model_validate(heard)
        except ValidationError:
            raise PeerError(
                f"{channel.members[party]} described an impossible store", party
            ) from None
    return statuses


def held_by_all(statuses: Mapping[int, Status | None]) -> int | None:
    """How many items all parties hold from the same epochs, or None if their stores differ."""
    stores = [status for status in statuses.values() if status is not None]
    if len(stores) < len(statuses) or not _alike((s.generation, s.count) for s in stores):
        return None
    made = min(status.made for status in stores)
    for epochs in zip_longest(*(status.epochs for status in stores)):
        if not _alike(epochs):
            return min(made, *(epoch[0] for epoch in epochs if epoch))
    return made


def _alike(values: Iterable[object]) -> bool:
    return len(set(values)) == 1
