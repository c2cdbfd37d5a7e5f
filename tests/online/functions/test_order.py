"""Sorts that begin with a shuffle: their results, what they open, and what they cost."""

from functools import partial

import numpy as np
import pytest
from scipy import stats
from support.numpy_cases import agree
from support.plans import assert_planned_exactly, planned
from support.runs import SETUPS, evaluate, run_program, setups

from mpcnet.errors import RangeError
from mpcnet.online.functions import insertion, order
from mpcnet.online.tensor import Tensor

GUARD = "whether any value left the range"
rng = np.random.default_rng(0)
TIED = rng.integers(-40, 40, (1100, 2)) / 8
HUGE = rng.integers(-1, 2, 1030) * (2**62 - 1)

shuffling = setups(
    ["emulated", "replicated", "additive2", "additive3", "fantastic4"], slow=["additive3"]
)


@pytest.fixture
def short(monkeypatch):
    """Lets a few values take the way of many."""
    monkeypatch.setattr(order, "SHUFFLED_SORT", 4)


def sorts(x):
    return np.sort(x, 0), np.argsort(x, 0, stable=True)


def opened(party):
    return [(entry["what"], entry["shape"], entry["times"]) for entry in party.revealed]


@shuffling
def test_long_lines_are_sorted_stably(setup):
    agree(setup, [(sorts, TIED), (sorts, HUGE)])


def test_a_line_that_is_in_order_or_constant_or_one_of_none():
    agree("replicated", [(sorts, x) for x in (np.arange(1024), HUGE * 0, np.ones((1024, 0)))])


def test_comparisons_are_made_in_parts(monkeypatch):
    monkeypatch.setattr(order, "_AT_ONCE", 640)
    agree("emulated", [(sorts, TIED)])


@setups(SETUPS, slow=["ot3", "additive5"])
@pytest.mark.usefixtures("short")
def test_columns_follow_their_key_and_move_back(setup):
    def run(key, *columns):
        positions = key * 0 + np.arange(len(key))
        moved = order.sort_by(*(x.precise for x in (key, positions, *columns)))
        results = [*moved, *order.move_to(*moved[1:])]
        return [Tensor(x, np.dtype(float if x.scale else int)) for x in results]

    key, columns = rng.integers(-3, 3, 9), [TIED[:9, 0], HUGE[:54].reshape(9, 2, 3), TIED[:9, :0]]
    places = np.argsort(key, stable=True)
    expected = [key[places], places, *(x[places] for x in columns), *columns]
    for found, wanted in zip(evaluate(setup, run, key, *columns), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@setups(["replicated", "additive2", "ot2"], slow=[])
@pytest.mark.usefixtures("short")
@pytest.mark.parametrize("keep", [3, 5, 9])
def test_a_gradient_goes_back_to_where_its_value_came_from(setup, keep):
    x, weights = TIED[:18].reshape(9, 4), rng.integers(1, 99, (keep, 4))

    def run(x):
        values, _ = x.requires_grad_().topk(keep, 0, largest=False)
        (values * weights).sum().backward()
        return x.grad

    expected = np.zeros(x.shape)
    np.put_along_axis(expected, np.argsort(x, 0, stable=True)[:keep], weights, 0)
    np.testing.assert_array_equal(evaluate(setup, run, x), expected)


def test_only_a_long_sort_opens_anything_and_it_is_listed_once():
    def program(party):
        x = party.input("x", owner=0)
        np.sort(x[:1023], 0), x.topk(5, 0)
        before = opened(party)
        np.sort(x, 0)
        return before, opened(party)

    found = run_program("emulated", program, [{"x": TIED}]).results[0]
    assert found == ([], [(order.OPENED, [1100, 2], 1)])


@pytest.mark.parametrize("setup", ["replicated", "fantastic4"])
def test_no_comparison_is_opened_after_an_overflow(monkeypatch, setup):
    def program(party):
        x = party.input("x", owner=0)
        with pytest.raises(RangeError, match="left the range"):
            np.sort(x + x)
        assert opened(party) == [(GUARD, [], 1)]

    monkeypatch.setattr(insertion, "sort", None)
    with pytest.raises(RangeError):
        run_program(setup, program, [{"x": HUGE}], guard=True)


@pytest.mark.usefixtures("short")
def test_a_worker_that_may_not_settle_the_guard_uses_the_network():
    def program(party):
        x, monitor = party.input("x", owner=0), party.engine.monitor
        monitor.barred = True
        result = np.sort(x, 0)
        monitor.barred = False
        assert not opened(party)
        return result.reveal()

    found = run_program("replicated", program, [{"x": TIED[:9]}], guard=True).results[0]
    np.testing.assert_array_equal(found, np.sort(TIED[:9], 0))


@pytest.mark.usefixtures("short")
@pytest.mark.parametrize("guard", [True, False])
def test_nothing_is_opened_of_inputs_that_a_malicious_party_could_have_put_out_of_range(guard):
    def program(party):
        np.sort(party.input("x", owner=0), 0)
        return [what for what, _, _ in opened(party)]

    found = run_program("fantastic4", program, [{"x": TIED[:9]}], guard=guard).results[0]
    assert found == [GUARD, order.OPENED] * guard


@pytest.mark.usefixtures("short")
@pytest.mark.parametrize("line", [[0, 0, 0, 0], [1, 2, 3, 4], [5, 0, 5, 0]])
def test_the_open_order_is_uniform_whatever_the_values(monkeypatch, line):
    """Equal lines get independent orders too. It fails by chance once in 10¹⁰ runs."""
    seen, sort = [], insertion.sort
    monkeypatch.setattr(insertion, "sort", lambda *args: seen.append(x := sort(*args)) or x)
    evaluate("replicated", np.sort, np.tile(line, (2400, 1)))
    _, counts = np.unique(seen[0] % 4, axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 1e-10


def sorted_with_gradient(party):
    x = party.input("x", owner=0).requires_grad_()
    first, _ = party.engine.together(partial(np.sort, x * x, 0), partial(np.argsort, x * 3, 0))
    first[:7].sum().backward()


@setups(["replicated", "additive2", "additive3", "fantastic4"], slow=["additive3"])
def test_a_sort_is_planned_exactly(setup):
    assert_planned_exactly(setup, sorted_with_gradient, [{"x": TIED}])


@pytest.mark.parametrize(
    ("setup", "by_network"),
    [
        ("replicated", 5_414_087_774),
        pytest.param("additive2", 6_434_688_740, marks=pytest.mark.slow),
        pytest.param("fantastic4", 12_670_350_525, marks=pytest.mark.slow),
    ],
)
def test_a_million_values_take_a_fifth_of_the_networks_bytes(setup, by_network):
    plan = planned(setup, lambda party: np.sort(party.input("x", 0)), [{"x": np.zeros(10**6)}])
    assert sum(plan.sent) <= by_network / 5
