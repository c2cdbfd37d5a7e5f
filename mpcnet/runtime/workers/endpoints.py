"""How the main processes tell each other of their workers, and what they accept of that.

Invariants:
- A worker dials a peer's listed host, or an address among the `lane_hosts` that this party's own
  file gives for that peer, and no port below 1024.
- The computing parties hear the same from each of them, so none can mix up the workers of others.
"""

import ipaddress
import ssl
from collections.abc import Collection, Sequence
from dataclasses import replace

from cryptography import x509

from mpcnet import net
from mpcnet.config.party_file import WORKER_PORTS, Network
from mpcnet.errors import ConfigError, PeerError
from mpcnet.runtime.workers.worker import WorkerEndpoint

MAX_CERTIFICATE_BYTES = 2048


def swap(
    channel: net.Channel,
    present: Collection[int],
    own: Sequence[WorkerEndpoint],
    allowed: Sequence[Sequence[Network]],
) -> list[tuple[net.Member, ...]]:
    """Each worker's roster. `allowed` has every party's `lane_hosts`."""
    me, computing = channel.id, channel.id in channel.group
    message = [list(entry) for entry in own]
    heard = channel.publish(message) if computing else {}
    apart = [party for party in present if party != me and party not in heard]
    for party in apart:
        channel.send_public(party, message)
    heard |= {party: channel.receive_public(party) for party in apart}
    rosters = [list(channel.members) for _ in own]
    holders = {member.certificate: member for member in channel.members}
    for party in sorted(present, key=lambda party: party != me):
        member = channel.members[party]
        listed = own if party == me else _parse(heard[party], len(own), member, allowed[party])
        for roster, (host, port, certificate) in zip(rosters, listed, strict=True):
            if certificate in holders:
                raise PeerError(
                    f"{member} named a certificate for a worker that {holders[certificate]} has "
                    "too; each worker needs its own"
                )
            holders[certificate] = member
            roster[party] = replace(
                member, host=host or member.host, port=port, certificate=certificate
            )
    return list(map(tuple, rosters))


def _parse(
    heard: object, count: int, member: net.Member, allowed: Sequence[Network]
) -> list[WorkerEndpoint]:
    try:
        if not isinstance(heard, list) or len(heard) != count:
            raise ValueError
        listed = list(map(_parse_endpoint, heard))
    except (ValueError, x509.InvalidVersion, ssl.SSLError):
        raise PeerError(f"{member} sent no valid list of {count} workers", member.id) from None
    for host, _, _ in listed:
        if host is not None and host != member.host:
            address = ipaddress.ip_address(host)
            if not any(address in network for network in allowed):
                raise ConfigError(
                    f"{member} has a worker at {host}, and is listed at {member.host}; if its "
                    "operator confirms that, add that address or its network to `lane_hosts` in "
                    "its entry of `parties`"
                )
    return listed


def _parse_endpoint(heard: object) -> WorkerEndpoint:
    """Raises unless it is well formed, with one whole certificate that TLS can load."""
    match heard:
        case [str() | None as host, int(port), bytes(certificate)] if (
            port in WORKER_PORTS
            and len(certificate) <= MAX_CERTIFICATE_BYTES
            and "%" not in (host or "")  # a zone may be any text
        ):
            x509.load_der_x509_certificate(certificate)
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificate)
            return WorkerEndpoint(
                None if host is None else str(ipaddress.ip_address(host)), port, certificate
            )
    raise ValueError
