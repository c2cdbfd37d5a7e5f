"""The settings that parties must agree on before any secret is sent, and their comparison."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mpcnet.net import control, identity
from mpcnet.net.frames import WIRE_VERSION
from mpcnet.net.link import Link
from mpcnet.net.roster import Endpoint
from mpcnet.version import VERSION

_ABSENT = object()


def agenda(
    endpoint: Endpoint,
    group: Sequence[int],
    terms: Mapping[str, object],
    links: Mapping[tuple[int, int], Link],
) -> list[Any]:
    """The sections to compare, most basic first. Addresses are left out, since NAT changes them."""
    parties = [
        {"name": member.name, "certificate": identity.fingerprint(member.certificate)}
        for member in endpoint.members
    ]
    sections = [
        {"mpcnet version": VERSION, "wire version": WIRE_VERSION},
        {"number of parties": len(parties), "parties": parties},
        dict(terms),
        {"computing parties": list(group)},
        {f"the network from party {a} to party {b}": str(link) for (a, b), link in links.items()},
    ]
    as_received: list[Any] = control.unpack(control.pack(sections))
    return as_received


def differences(ours: Any, theirs: Any, key: str = "") -> Iterator[tuple[str, str, str]]:
    """Each dotted key whose values differ, with both values, all fit to be shown."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for name in {**ours, **theirs}:
            inner = f"{key}.{name}" if key else str(name)
            yield from differences(ours.get(name, _ABSENT), theirs.get(name, _ABSENT), inner)
    elif ours != theirs and (ours == ours or theirs == theirs):  # NaN agrees with NaN
        yield control.printable(key), _show(ours), _show(theirs)


def difference(ours: Any, theirs: Any) -> tuple[str, str, str] | None:
    """The first of the `differences`."""
    return next(differences(ours, theirs), None)


def _show(value: object) -> str:
    return "not set" if value is _ABSENT else control.printable(repr(value))
