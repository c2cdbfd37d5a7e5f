"""What a party accepts of the workers that a peer names. Nothing here is dialled."""

import ssl
from ipaddress import ip_network

import pytest
from support.memory import run_in_memory

from mpcnet.errors import CheatError, ConfigError, PeerError
from mpcnet.net import Member, identity
from mpcnet.online.protocols.fantastic import Checks
from mpcnet.runtime.workers import endpoints
from mpcnet.runtime.workers.worker import WorkerEndpoint

WORKERS = 2


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """For each party, its own and then its workers'."""

    def make(party):
        folder = tmp_path_factory.mktemp("identity")
        identity.generate(party, folder / "key", folder / "pem")
        return identity.read_certificate(folder / "pem")

    return [[make(party) for _ in range(1 + WORKERS)] for party in range(4)]


@pytest.fixture
def swap(certificates):
    def own(party):
        return [
            WorkerEndpoint(None, 9200 + 10 * party + k, x)
            for k, x in enumerate(certificates[party][1:])
        ]

    def run(named=None, allowed=(), group=(0, 1, 2), count=3):
        """Each party's rosters. Party 1 sends `named(its posts)`, and the others have `allowed`."""
        members = [Member(i, "", f"192.0.2.{i}", 9100, certificates[i][0]) for i in range(count)]
        networks = [(), list(map(ip_network, allowed)), (), ()]

        def body(channel):
            channel.members = tuple(members)
            if count == 4:
                Checks(channel)
            if channel.id != 1 or named is None:
                return endpoints.swap(channel, range(count), own(channel.id), networks)
            return named(channel, [list(post) for post in own(1)])

        return run_in_memory([body] * count, group).results

    return run


def first(field, value):
    def named(channel, message):
        message[0][WorkerEndpoint._fields.index(field)] = value
        channel.publish(message)

    return named


@pytest.mark.parametrize("group", [(0, 1, 2), (0, 1)])
def test_all_get_the_same_rosters(swap, certificates, group):
    rosters, *others = swap(group=group)
    assert others == [rosters, rosters]
    assert [[(x.host, x.port, x.certificate) for x in roster] for roster in rosters] == [
        [(f"192.0.2.{i}", 9200 + 10 * i + k, certificates[i][1 + k]) for i in range(3)]
        for k in range(WORKERS)
    ]


@pytest.mark.parametrize(
    ("host", "allowed"),
    [("192.0.2.1", []), ("198.51.100.9", ["198.51.100.0/24"]), ("2001:db8::7", ["2001:db8::/64"])],
)
def test_a_worker_may_be_at_the_listed_host_or_among_the_worker_hosts(swap, host, allowed):
    assert swap(first("host", host), allowed)[0][0][1].host == host


@pytest.mark.parametrize("host", ["127.0.0.1", "192.0.2.2", "203.0.113.1", "::ffff:198.51.100.9"])
def test_any_other_host_is_refused(swap, host):
    with pytest.raises(ConfigError, match=r"party 1 has a worker at .* `lane_hosts`"):
        swap(first("host", host), ["198.51.100.0/24"])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("host", x) for x in ("lab.example.org", "", "2001:db8::7%\x1b[2J", 7, b"192.0.2.1")),
        *(("port", x) for x in (22, 1023, 65536, -1, True, "9200", 9200.0)),
        *(("certificate", x) for x in (b"", b"0" * 400, "text", None)),
    ],
)
def test_a_malformed_post_is_the_peers_fault(swap, field, value):
    with pytest.raises(PeerError, match="party 1 sent no valid list of 2 workers") as raised:
        swap(first(field, value), ["::/0", "0.0.0.0/0"])
    assert raised.value.party == 1


@pytest.mark.parametrize("change", [lambda x: x[:1], lambda x: x * 2, lambda x: None, str])
def test_a_peer_names_as_many_workers_as_the_job(swap, change):
    with pytest.raises(PeerError, match="party 1 sent no valid list of 2 workers"):
        swap(lambda channel, message: channel.publish(change(message)))


@pytest.mark.parametrize(("party", "at"), [(0, 0), (1, 0), (1, 2), (0, 1), (2, 2)])
def test_no_certificate_serves_twice(swap, certificates, party, at):
    with pytest.raises(PeerError, match="each worker needs its own"):
        swap(first("certificate", certificates[party][at]))


def test_no_second_certificate_can_be_slipped_in(swap, certificates):
    with pytest.raises(PeerError, match="no valid list"):
        swap(first("certificate", certificates[1][1] + certificates[3][1]))


@pytest.mark.filterwarnings("ignore::cryptography.utils.CryptographyDeprecationWarning")
def test_a_damaged_certificate_is_refused_unless_tls_can_load_it(certificates):
    whole, member, refused = certificates[1][1], Member(1, "", "192.0.2.1", 9100, b""), 0
    for at in range(len(whole)):
        damaged = whole[:at] + bytes([whole[at] ^ 5]) + whole[at + 1 :]
        try:
            endpoints._parse([[None, 9200, damaged]], 1, member, ())
        except PeerError:
            refused += 1
        else:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(cadata=damaged)
    assert 0 < refused < len(whole)


def test_under_fantastic4_all_must_hear_the_same(swap):
    def two_faced(channel, message):
        put = channel._put

        def putting(peer, kind, buffers):
            channel._put = put
            other = buffers[0].copy()
            other[4] ^= 1  # in the first port
            put(peer, kind, [other])

        channel._put = putting
        channel.publish(message)

    with pytest.raises(CheatError):
        swap(two_faced, group=range(4), count=4)
