"""Distinguishes a deadlock from a slow peer, by the byte counts of the stalled parties.

Counts only grow, and a stalled party moves only when bytes move. So if every party reports a stall
and nothing that one has sent can still reach another, none will ever move again.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpcnet.net.control import Malformed
from mpcnet.net.roster import Member


class Flow(NamedTuple):
    """A stalled party's view of its data connection to one peer."""

    sent: int
    received: int
    reading: bool
    writing: bool
    full: bool  # it takes nothing more until its program asks


Stall = dict[int, Flow]


def parse(fields: object, sender: int, parties: int) -> Stall | None:
    """Check the stall, or lack of one, in a heartbeat."""
    if fields is None:
        return None
    if not isinstance(fields, dict) or not fields:
        raise Malformed
    if not set(fields) <= set(range(parties)) - {sender}:
        raise Malformed
    for flow in fields.values():
        if not isinstance(flow, list) or list(map(type, flow)) != [int, int, bool, bool, bool]:
            raise Malformed
    return {peer: Flow(*flow) for peer, flow in fields.items()}


def deadlock(stalls: Mapping[int, Stall], members: Sequence[Member]) -> str | None:
    """Who waits for whom, if the stalls of all parties show that they will do so for ever."""
    if any({party, *stall} != set(stalls) for party, stall in stalls.items()):
        return None
    waits = []
    for party, stall in sorted(stalls.items()):
        for peer, ours in stall.items():
            theirs = stalls[peer][party]
            drained = ours.sent == theirs.received and not ours.writing
            if not drained and not (theirs.full and ours.sent >= theirs.received):
                return None
            if ours.reading or ours.writing:
                verb = "for" if ours.reading else "to send to"
                waits.append(f"{members[party]} waits {verb} {members[peer]}")
    return "deadlock, as " + ", ".join(waits)
