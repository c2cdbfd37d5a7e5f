"""Encodes control messages as msgpack of bounded size and nesting, and sanitizes peers' text."""

from itertools import count
from typing import Any, NoReturn

import msgpack

from mpcnet.errors import ProgramError

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
# An empty list takes one byte on the wire and some sixty in memory.
MAX_CONTAINERS = 1 << 20


class Malformed(ValueError):
    """A peer's bytes are not a message of this wire version."""


def pack(message: object) -> bytes:
    """Encode a message, refusing here what the peer's `unpack` would refuse."""
    try:
        packed: bytes = msgpack.packb(message)
    except (TypeError, ValueError, OverflowError):
        raise ProgramError(
            "a public message can hold only None, booleans, 64-bit numbers, text, bytes, "
            "and lists and dicts of these"
        ) from None
    if len(packed) > MAX_BYTES or _too_nested(message):
        raise ProgramError(
            f"a public message is limited to {MAX_BYTES >> 20} MiB and {MAX_DEPTH} levels of "
            f"nesting, with {MAX_CONTAINERS:,} lists and dicts; send it in parts"
        )
    return packed


def unpack(packed: bytes | bytearray) -> Any:
    """Decode a message. Tuples come back as lists."""
    numbers = count(1)

    def counted(container: object) -> object:
        if next(numbers) > MAX_CONTAINERS:
            raise Malformed
        return container

    hook = counted if len(packed) > MAX_CONTAINERS else None
    try:
        message = msgpack.unpackb(
            packed,
            strict_map_key=False,
            ext_hook=_refuse,
            max_ext_len=0,
            list_hook=hook,
            object_hook=hook,
        )
    except (TypeError, ValueError, msgpack.UnpackException):
        raise Malformed from None
    if _too_nested(message):
        raise Malformed
    return message


def _refuse(code: int, data: bytes) -> NoReturn:
    raise Malformed


def _too_nested(message: object) -> bool:
    containers = (list, tuple, dict)
    level: list[Any] = [message] if isinstance(message, containers) else []
    total = 0
    for _ in range(MAX_DEPTH):
        if not level or (total := total + len(level)) > MAX_CONTAINERS:
            break
        level = [
            item
            for outer in level
            for item in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(item, containers)
        ]
    return bool(level)


def printable(text: object, limit: int = 120) -> str:
    """At most `limit` characters of a peer's text, with no control characters."""
    whole = str(text)
    shown = "".join(filter(str.isprintable, whole[:limit]))
    return shown if len(whole) <= limit else shown[: limit - 3] + "..."
