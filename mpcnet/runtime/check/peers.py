"""What `mpcnet check` makes of its contact with each peer."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from mpcnet import errors
from mpcnet.config.party_file import PartyFile
from mpcnet.errors import DisagreementError, Error, PeerError
from mpcnet.net import Endpoint, Member, identity, sockets, terms
from mpcnet.net.probe import Contact, Probe
from mpcnet.runtime.check.report import Report

MAX_DIFFERENCES = 8  # that are shown for one peer

_FAULTS = {
    "settings": errors.ConfigError,
    "input": errors.InputError,
    "output": errors.OutputError,
    "program": errors.ProgramError,
    "stored or committed files": errors.IntegrityError,
}
# What a call met, and what to do; true whichever side called.
_OBSTACLES = {
    "unresolved": ("the host name is not known", "check its spelling, and the caller's DNS"),
    "refused": (
        "the connection is refused",
        "check the address, and that `mpcnet check` or `mpcnet party` runs and listens there",
    ),
    "silent": (
        "there is no answer",
        "check the address, and that firewalls and NAT let that TCP port through",
    ),
    "unreachable": ("there is no route to it", "check the address, the routes and the firewalls"),
    "closed": (
        "something accepts the connection and closes it",
        "if that is a forwarder, check where it leads and that the party runs there",
    ),
    "stalled": (
        "something accepts the connection and stays silent",
        "it is frozen or is not an mpcnet party, so check what has that port",
    ),
    "foreign": ("what answers is not an mpcnet party", "check the address, and what has that port"),
    "malformed": ("the answer is not mpcnet's", "check that all have the same `mpcnet --version`"),
    "certificate": ("another certificate answers", "check the address, and compare fingerprints"),
    "rejected": ("the caller's certificate is refused", "compare fingerprints and clocks"),
}
_STATES = {
    "waiting": "its `mpcnet party` is waiting for the others",
    "running": "its `mpcnet party` is in a run",
    "stopping": "its `mpcnet party` is stopping",
}


def fault_names(found: Sequence[Error]) -> list[str]:
    """The kinds of a party's own errors, which is all that its peers are told of them."""
    return [name for name, kind in _FAULTS.items() if any(isinstance(e, kind) for e in found)]


@dataclasses.dataclass
class Judge:
    """Turns contacts into findings. `needless` is a dealer that this party runs without."""

    own: PartyFile
    endpoint: Endpoint
    agenda: list[Any]
    probe: Probe
    patience: dict[int, float]
    needless: int | None
    report: Report

    def waiting(self, member: Member, contact: Contact) -> None:
        what, _ = _OBSTACLES[str(contact.obstacle)]
        seconds = f"up to {self.patience[member.id]:g} s"
        self.report.show("waiting", str(member), f"{seconds}; so far, at {_at(member)} {what}")

    def conclude(self, member: Member, contact: Contact) -> None:
        report, subject, figures = self.report, str(member), contact.figures
        report.peers.append(
            {
                "id": member.id,
                "name": member.name,
                "state": contact.state,
                "reached": contact.reached,
                "round_trip_seconds": figures and figures.round_trip,
                "bits_per_second_to": figures and figures.sending,
                "bits_per_second_from": figures and figures.receiving,
            }
        )
        if member.id == self.needless and not contact.reached:
            report.ok(subject, "is not there, and a run from the store needs no dealer")
            return
        if figures is not None:
            text = f"round trip {figures.round_trip * 1e3:,.2f} ms"
            if figures.sending and figures.receiving:
                text += f", {_rate(figures.sending)} to it, {_rate(figures.receiving)} from it"
            else:
                text += f"; {_STATES.get(str(contact.state))}, so bandwidth is not measured"
            report.ok(subject, text)
        if contact.obstacle == "mute":
            report.ok(subject, f"answers at {_at(member)}; without a usable key, no more is known")
        elif contact.obstacle == "certificate" and not member.certificate:
            report.ok(subject, f"{_at(member)} answers with {_fingerprint(contact.presented)}")
        else:
            for text in itertools.chain(self._calls(member, contact), self._own_word(contact)):
                report.fail(subject, PeerError(text, member.id))
        for text in itertools.islice(self._differences(contact), MAX_DIFFERENCES):
            report.fail(subject, DisagreementError(text, member.id))

    def _calls(self, member: Member, contact: Contact) -> Iterator[str]:
        """What is wrong with the connections in either direction."""
        me = self.endpoint.members[self.endpoint.id]
        resend = f"send it {self.endpoint.certificate}"
        if contact.obstacle == "certificate":
            yield self._other_certificate(member, contact.presented)
        elif contact.obstacle == "flawed":
            found = identity.flaw(member.certificate)  # None, if it has just become valid
            yield f"answers, but its certificate {found.text if found else 'was not valid yet'}"
        elif contact.obstacle == "rejected":
            if not contact.objection:
                yield (
                    f"refuses this party's certificate, {_fingerprint(me.certificate)}; it lists "
                    f"another or a clock is wrong, so {resend}, or have it run `mpcnet check` too"
                )
        elif contact.obstacle:
            what, advice = _OBSTACLES[contact.obstacle]
            if contact.called:
                yield f"reaches this party, but not the reverse: at {_at(member)} {what}; {advice}"
            else:
                yield f"is not reached: at {_at(member)} {what}; {advice}"
        if contact.objection:
            listed, flaw = contact.objection
            if listed != identity.fingerprint(me.certificate):
                yield (
                    f"lists another certificate for this party: {listed}, and this party's is "
                    f"{_fingerprint(me.certificate)}; {resend}"
                )
            else:
                dated = flaw.startswith(("expired", "is not valid"))
                advice = "check both clocks, or renew it" if dated else "replace it"
                yield f"says that this party's certificate {flaw}; {advice}"
        one_way = "is reached, but cannot call this party"
        if contact.its_call:
            dialled, obstacle = contact.its_call
            what, advice = _OBSTACLES.get(obstacle, _OBSTACLES["malformed"])
            yield f"{one_way}: at {dialled} {what}; {advice}, and `listen` here"
        elif contact.reached and self.probe.awaits(contact):
            yield (
                f"{one_way}, though it waits for it; check the address that it lists for {me}, "
                "`listen` here, and the firewalls and NAT between"
            )

    def _other_certificate(self, member: Member, presented: bytes | None) -> str:
        for other in self.endpoint.members:
            if other.certificate == presented:
                return (
                    f"at {_at(member)}, the certificate of {other} answers; check the addresses "
                    f"and certificates in {self.own.path}"
                )
        return (
            f"at {_at(member)}, the certificate {_fingerprint(presented)} answers, and "
            f"{self.own.parties[member.id].certificate} is {_fingerprint(member.certificate)}; "
            "check the address, or get its certificate anew and confirm the fingerprint by a call"
        )

    def _own_word(self, contact: Contact) -> Iterator[str]:
        if faults := [name for name in _FAULTS if name in contact.faults]:
            yield f"finds a fault in its own {' and '.join(faults)}; its own check says what to do"
        if contact.state == "stopping":
            yield "is stopping after a failure; start it again once that is mended"
        elif contact.broke_off or (
            contact.reached and contact.state == "checking" and not contact.finished
        ):
            yield "left before the link was checked, or the link broke; check again"

    def _differences(self, contact: Contact) -> Iterator[str]:
        """Compare versions, roster and job. If the versions differ, the rest may not compare."""
        unread = {f"parties.{m.id}.certificate" for m in self.endpoint.members if not m.certificate}
        for place, (ours, theirs) in enumerate(
            zip(self.agenda, contact.agenda or (), strict=False)
        ):
            if isinstance(theirs, dict) and "command" in theirs:  # a run's terms hold more
                if theirs["command"] not in ("party", "offline"):
                    return
                theirs = {key: theirs[key] for key in ours if key in theirs}
            if "parties" in ours and isinstance(theirs, dict):
                ours, theirs = _common_parties(ours, theirs)
            found = [each for each in terms.differences(ours, theirs) if each[0] not in unread]
            what = ("version", "roster", "job", "job")[place]
            for key, here, there in found:
                yield (
                    f"its {what} differs in {key}: it is {there} there and {here} here; make them "
                    "the same"
                )
            if found and what != "roster":
                return


def _common_parties(ours: dict[str, Any], theirs: dict[str, Any]) -> tuple[Any, Any]:
    """Two rosters, cut to the same length. The number of parties has a key of its own."""
    if not isinstance(listed := theirs.get("parties"), list):
        return ours, theirs
    count = min(len(ours["parties"]), len(listed))
    return ours | {"parties": ours["parties"][:count]}, theirs | {"parties": listed[:count]}


def _at(member: Member) -> str:
    return sockets.address(member.host, member.port)


def _fingerprint(certificate: bytes | None) -> str:
    return identity.fingerprint(certificate or b"")


def _rate(bits: float) -> str:
    for unit, size in (("Gbit/s", 1e9), ("Mbit/s", 1e6)):
        if bits >= size:
            return f"{bits / size:.{0 if bits >= 100 * size else 1}f} {unit}"
    return f"{bits / 1e3:.0f} kbit/s"
