"""A pinned certificate that TLS would refuse is named, with the cause, at both ends."""

import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from support.certificates import DAY, FLAWED, issue
from support.processes import wait_until

from mpcnet.errors import ConfigError, PeerError
from mpcnet.net import control_thread, identity, run, tls


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(control_thread, "HEARTBEAT", 0.03)
    monkeypatch.setitem(control_thread._LONGER, "invalid", 0.05)
    monkeypatch.setitem(control_thread._LONGER, "refused", 0.05)


def reissued(parties, **options):
    """The parties, once the last has a certificate from a CA."""
    *members, last = parties[0].members
    certificate = issue(parties[-1].key, parties[-1].certificate, **options)
    roster = (*members, replace(last, certificate=certificate))
    return [replace(party, members=roster) for party in parties]


def body(channel):
    return channel.id


@pytest.mark.parametrize(("options", "cause"), FLAWED)
def test_both_ends_name_the_cause_and_neither_waits(endpoints, start, options, cause):
    peer, holder = reissued(endpoints(2, timeout=600), **options)
    theirs, own = start(run, peer, {}, body)(), start(run, holder, {}, body)()
    assert (type(theirs), theirs.party, type(own)) == (PeerError, 1, ConfigError)
    assert f"listed for party 1 (lab) {cause}" in str(theirs)
    assert f"party1.pem {cause}" in str(own)


@pytest.mark.parametrize(
    ("options", "seen", "told"),
    [
        (FLAWED[0][0], "an expired certificate", "as expired"),
        (FLAWED[1][0], "a certificate that is not valid yet", "as not valid yet"),
    ],
)
def test_what_only_the_handshake_finds_is_named_too(
    endpoints, start, monkeypatch, clock, options, seen, told
):
    """As when the holder's clock is wrong."""
    monkeypatch.setattr(identity, "flaw", lambda certificate: None)
    peer, holder = reissued(endpoints(2, timeout=1), **options)
    theirs, own = start(run, peer, {}, body), start(run, replace(holder, timeout=20), {}, body)
    assert f"party 0 (clinic) refused this party's certificate {told}" in str(own())
    clock.start()
    assert seen in str(theirs())


def test_a_dealers_certificate_matters_only_if_it_is_needed(endpoints, start):
    *parties, _ = reissued(endpoints(timeout=600), **FLAWED[0][0])
    early = start(run, parties[0], {}, body, group=[0, 1])
    time.sleep(0.15)
    late = start(run, parties[1], {}, body, group=[0, 1], without=[2])
    assert (early(), late()) == (0, 1)
    for wait in [start(run, party, {}, body, group=[0, 1]) for party in parties]:
        assert wait().party == 2
        assert "expired" in str(wait())


@pytest.mark.slow
def test_a_run_outlasts_its_certificates(endpoints, start, monkeypatch):
    monkeypatch.setattr(tls, "MAX_RECORDS", 40)
    parties, met = reissued(endpoints(2), seconds=(-DAY, 4)), threading.Barrier(2)

    def late(channel):
        wait_until(lambda: identity.flaw(parties[0].members[1].certificate))
        time.sleep(1)
        met.wait(20)
        peer, own = 1 - channel.id, np.zeros(1 << 20, np.uint8)
        return len(channel.exchange({peer: (own,)}, {peer: (own.nbytes,)})[peer][0])

    assert [wait() for wait in [start(run, party, {}, late) for party in parties]] == [1 << 20] * 2


def test_a_certificate_from_a_ca_with_both_roles_serves(endpoints, start):
    waits = [start(run, party, {}, body) for party in reissued(endpoints(2))]
    assert [wait() for wait in waits] == [0, 1]
