"""The settings that parties must agree on before any secret is sent, and their comparison."""

from collections.abc import Mapping, Sequence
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


def difference(ours: Any, theirs: Any, key: str = "") -> tuple[str, str, str] | None:
    """The first dotted key whose values differ, with both values, all fit to be shown."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        names = {**ours, **theirs}
        pairs = [(name, ours.get(name, _ABSENT), theirs.get(name, _ABSENT)) for name in names]
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        pairs = list(zip(range(len(ours)), ours, theirs, strict=True))
    elif ours == theirs or (ours != ours and theirs != theirs):  # NaN agrees with NaN
        return None
    else:
        return control.printable(key), _show(ours), _show(theirs)
    for name, a, b in pairs:
        if found := difference(a, b, f"{key}.{name}" if key else str(name)):
            return found
    return None


def _show(value: object) -> str:
    return "not set" if value is _ABSENT else control.printable(repr(value))
