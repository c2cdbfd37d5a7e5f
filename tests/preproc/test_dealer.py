"""Orders: what the dealer hears, what it refuses, and how far ahead it is kept."""

from functools import partial

import numpy as np
import pytest
from support.memory import run_in_memory
from support.runs import run_program

from mpcnet.errors import DisagreementError, PeerError, ShapeError
from mpcnet.net import control
from mpcnet.preproc import kinds, serve
from mpcnet.preproc.dealer import DealerSource
from mpcnet.preproc.kinds import DaBits, TruncationPair
from mpcnet.preproc.ordering import MAX_SPARES

SMALL = TruncationPair(8, 20)


def run(*programs):
    def party(program, channel):
        source = DealerSource(channel, len(programs))
        result = program(source, channel)
        source.close()
        return result

    bodies = [partial(party, program) for program in programs]
    return run_in_memory([*bodies, serve], range(len(programs)))


def taking(*wanted):
    return lambda source, _: [source.take(kind).derived() for kind in wanted]


def orders(outcome, party=0):
    heard = [control.unpack(message) for sender, message in outcome.heard[-1] if sender == party]
    assert heard.pop() is None
    return [(kinds.decode(kind), count) for kind, count in heard]


@pytest.mark.parametrize("odd", [[TruncationPair(8, 21)], [DaBits(1, 8)], [], [SMALL, SMALL]])
def test_the_dealer_names_a_party_that_orders_something_else(odd):
    with pytest.raises(DisagreementError, match="different correlated randomness") as caught:
        run(taking(SMALL), taking(*odd), taking(SMALL))
    assert caught.value.party == 1


def test_nothing_is_served_until_every_party_has_ordered_it():
    served = []

    def eager(source, _):
        served.append(source.take(SMALL).derived())

    with pytest.raises(DisagreementError, match="different correlated randomness"):
        run(taking(), eager)
    assert not served


@pytest.mark.parametrize(
    "order",
    [
        "more",
        [SMALL.encode()],
        [SMALL.encode(), 0],
        [SMALL.encode(), MAX_SPARES + 2],
        [SMALL.encode(), 1.0],
        [["Seeds"], 1],
        [["TruncationPair", 1 << 40, 20], 1],
        [["Triple", ["multiply", []], [1], [1], [0, 1 << 16], None], 1],
    ],
    ids=str,
)
def test_a_bad_order_is_refused(order):
    def party(_, channel):
        channel.send_public(2, order)

    with pytest.raises(PeerError, match="sent a bad order"):
        run(party, party)


def test_a_party_refuses_too_large_an_item_before_it_orders():
    with pytest.raises(ShapeError, match="smaller batches"):
        run(*[taking(TruncationPair(1 << 30, 20))] * 2)


def test_in_a_loop_items_are_ordered_turns_before_their_use():
    loop = [SMALL, DaBits(2, 8)]

    def party(source, channel):
        ordered, tell, leads = [], channel.send_public, []

        def noting(peer, order):
            ordered.extend([turn] * order[1] if order else [])
            tell(peer, order)

        channel.send_public = noting
        for turn in range(200):
            for kind in loop:
                item = source.take(kind)
                item.derived()
                leads.append(turn - ordered[item.serial])
        return leads

    outcome = run(party, party)
    leads = outcome.results[0]
    assert leads[:4] == [0] * 4
    assert min(leads[4:]) >= 1
    assert min(leads[200:]) >= MAX_SPARES // 2
    for kind in loop:
        assert 200 < sum(n for wanted, n in orders(outcome) if wanted == kind) <= 200 + MAX_SPARES


def test_one_use_and_large_items_get_no_spares():
    large = TruncationPair(1 << 18, 20)
    wanted = [SMALL, DaBits(1, 8), large, large, large]
    assert orders(run(*[taking(*wanted)] * 2)) == [(kind, 1) for kind in wanted]


def test_no_item_is_handed_out_twice():
    def party(source, _):
        items = [source.take([SMALL, DaBits(1, 8), SMALL][turn % 3]) for turn in range(150)]
        arrays = [array for item in items for array in (*item.masks, item.derived()[0])]
        return [item.serial for item in items], np.concatenate(arrays, None)

    (serials, first), (same_serials, last), _ = run(party, party).results
    assert serials == same_serials
    assert len(set(serials)) == 150
    assert len(np.unique([first, last])) == 2 * len(first)


def test_only_the_last_party_gets_more_than_its_seed():
    received = run(*[taking(SMALL)] * 3).received
    assert [[len(data) for _, data in inbox] for inbox in received] == [
        [32],
        [32],
        [32, 8 * 8, 8 * 3],
        [],
    ]
    assert len({inbox[0][1] for inbox in received[:3]}) == 3


def test_the_dealer_hears_only_orders_and_the_same_for_any_secret():
    def program(party):
        x = party.input("x", 0)
        for _ in range(3):
            x = np.maximum(x @ x, 0.5) / 7
        x.reveal()

    zeros, other = (
        run_program("additive3", program, [{"x": x}]) for x in (np.zeros((3, 3)), np.eye(3) - 2)
    )
    assert zeros.received[3] == other.received[3] == []
    assert zeros.heard[3] == other.heard[3]
    assert orders(zeros, 0) == orders(zeros, 1) == orders(zeros, 2) != []


def test_a_mark_gives_the_dealers_costs_since_the_last_and_keeps_no_spare():
    def party(source, _):
        costs, serials = [], []
        for count in (1, 9, 9, 0):
            serials += [source.take(SMALL).serial for _ in range(count)]
            costs.append(source.mark())
        return costs, serials

    (costs, serials), (same, _), _ = run(party, party).results
    one, nine, again, none = (cost["bytes_sent"] for cost in costs)
    assert costs == same
    assert 8 * 8 + 8 * 3 < one < 8 * 8 + 8 * 3 + 32
    assert nine == again > 9 * one
    assert none == costs[-1]["seconds"] == 0
    assert len(set(serials)) == 19
