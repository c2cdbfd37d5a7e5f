"""A party outside the computing group that the others run without."""

import threading

import pytest

from mpcnet.errors import ConfigError, DisagreementError, ExcusedError
from mpcnet.net import control_thread, run, withdraw
from mpcnet.net.mesh import Mesh


def body(channel):
    return sum(channel.publish(1).values())


@pytest.mark.parametrize("excusing", [(0, 1), (0,), (1,)])
def test_the_mesh_forms_without_it_on_any_members_word(endpoints, start, excusing):
    parties = endpoints()
    waits = [
        start(run, parties[i], {}, body, group=(0, 1), without=[2] * (i in excusing))
        for i in (0, 1)
    ]
    assert [wait() for wait in waits] == [2, 2]


def test_one_that_was_there_first_is_sent_away(endpoints, start):
    parties, met, gone = endpoints(), threading.Event(), threading.Event()

    def staying(channel):
        assert gone.wait(10)
        return body(channel)

    dealer = start(run, parties[2], {}, body, group=(0, 1))
    first = start(run, parties[0], {}, staying, group=(0, 1), on_wait=lambda _: met.set())
    assert met.wait(10)
    second = start(run, parties[1], {}, staying, group=(0, 1), without=[2])
    assert type(dealer()) is ExcusedError
    gone.set()
    assert (first(), second()) == (2, 2)


@pytest.mark.parametrize(("terms", "kind"), [({}, ExcusedError), ({"a": 1}, DisagreementError)])
def test_one_that_comes_late_ends_and_disturbs_nobody(endpoints, start, terms, kind):
    parties, running, gone = endpoints(), threading.Event(), threading.Event()

    def staying(channel):
        running.set()
        assert gone.wait(10)
        return body(channel)

    waits = [start(run, parties[i], {}, staying, group=(0, 1), without=[2]) for i in (0, 1)]
    assert running.wait(10)
    assert type(start(run, parties[2], terms, body, group=(0, 1))()) is kind
    gone.set()
    assert [wait() for wait in waits] == [2, 2]


def test_a_peer_that_stops_because_of_it_is_not_waited_for(endpoints, start, monkeypatch, clock):
    parties, stop = endpoints(), control_thread.ControlThread.stop

    def stopping(*arguments):
        stop(*arguments)
        clock.start()  # party 1 has heard the dealer, which may now leave

    monkeypatch.setattr(control_thread.ControlThread, "stop", stopping)
    monkeypatch.setattr(control_thread, "LINGER", 40.0)  # party 1 stays until party 0 has come
    dealer = start(withdraw, parties[2], ConfigError("a bad file"), 0.5)
    needy = start(run, parties[1], {}, body, group=(0, 1))
    dealer()
    error = start(run, parties[0], {}, body, group=(0, 1), without=[2])()
    assert str(error) == str(needy()) == "party 2 (helper) " + ConfigError.told


def test_no_member_of_the_group_can_be_excused(endpoints):
    parties = endpoints()
    with pytest.raises(ValueError, match="outside the group"):
        run(parties[0], {}, body, group=(0, 1), without=[1])
    mesh = Mesh(parties[0], None, None, None, (0, 1), ())
    assert mesh._excusing({"without": [0, 1, 2, 3, "2"]}, 1) == [2]
    assert mesh._excusing({"without": [1, 2]}, 2) == []


def test_a_deadlock_is_found_without_it(endpoints, start):
    def stuck(channel):
        channel.receive_public(1 - channel.id)

    parties = endpoints()
    for wait in [start(run, parties[i], {}, stuck, group=(0, 1), without=[2]) for i in (0, 1)]:
        assert "deadlock" in str(wait())
