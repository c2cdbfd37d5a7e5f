import numpy as np
import pytest
from scipy import stats
from support.numpy_cases import inspect
from support.plans import assert_planned_exactly
from support.runs import error, evaluate, setups

import mpcnet
from mpcnet.errors import RangeError, ShapeError, UnsupportedError
from mpcnet.online.autograd import checkpoint

rng = np.random.default_rng(0)
each = setups(["emulated", "replicated", "additive3", "ot2", "fantastic4"], slow=[])


@each
def test_the_rows_of_all_arrays_get_one_new_order(setup):
    table, flags, names = rng.integers(-99, 99, (20, 2, 3)) / 4, rng.random(20) < 0.5, np.arange(20)
    *moved, places = evaluate(setup, lambda x, y: mpcnet.shuffle(x, y, names), table, flags)
    assert sorted(places) == list(names) != list(places)
    for found, array in zip(moved, (table, flags), strict=True):
        np.testing.assert_array_equal(found, array[places], strict=True)


def test_random_keys_give_every_order_alike():
    """A checkpointed function shuffles by them. It fails by chance once in 10¹⁰ runs."""

    def run(x):
        with x.engine.taping(None):
            return np.stack([mpcnet.shuffle(x) for _ in range(150)])

    _, counts = np.unique(evaluate("emulated", run, np.arange(3)), axis=0, return_counts=True)
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > 1e-10


@pytest.mark.parametrize("count", [0, 1])
def test_there_is_one_order_of_so_few_rows(count):
    assert evaluate("replicated", mpcnet.shuffle, np.ones((count, 2))).tolist() == [[1, 1]] * count


@pytest.mark.parametrize("count", [12, 1024])
@pytest.mark.parametrize("call", [lambda f, x: f(x), checkpoint])
def test_a_gradient_goes_back_through_a_shuffle(count, call):
    def run(x):
        moved = call(lambda x: mpcnet.shuffle(x, -x)[1], x.requires_grad_())
        (moved * np.arange(count)).sum().backward()
        return moved, x.grad

    moved, gradient = evaluate("emulated", run, np.arange(count) / 1)
    np.testing.assert_array_equal(gradient, -np.argsort(-moved))


def check_groups(setup, keys, values):
    present, *columns = evaluate(setup, mpcnet.group_by, keys, values)
    assert not any(column[~present].any() for column in columns)
    rows = np.flatnonzero(present)[np.argsort(columns[0][present])]
    names, counts, sums, means = (column[rows] for column in columns)
    np.testing.assert_array_equal(names, np.unique(keys), strict=True)
    groups = [values[keys == name] for name in names]
    np.testing.assert_array_equal(counts, list(map(len, groups)), strict=True)
    np.testing.assert_array_equal(sums, [group.sum(0) for group in groups], strict=True)
    assert error(means, np.array([group.mean(0) for group in groups])) < 4e-6
    return rows


@each
def test_groups_have_their_counts_sums_and_means(setup):
    check_groups(setup, rng.integers(-2, 3, 11) / 2, rng.integers(-(10**6), 10**6, (11, 2)) / 8)


def test_many_groups_come_in_no_order():
    keys = rng.integers(0, 200, 1200) * 10**15
    rows = check_groups("replicated", keys, rng.integers(0, 10**8, 1200))
    assert rows.max() > 600
    assert 50 < (np.diff(rows) < 0).sum() < 150


@pytest.mark.parametrize("keys", [[True], [4] * 5, [3, 1, 2]])
def test_one_row_one_group_and_a_group_for_each_row(keys):
    check_groups("emulated", np.array(keys), np.arange(len(keys)) != 1)


def test_a_sum_that_overflows_is_refused():
    with pytest.raises(RangeError):
        evaluate("replicated", mpcnet.group_by, np.zeros(4), np.full(4, 2**62 - 1), guard=True)


@pytest.mark.parametrize("setup", ["replicated", "additive2"])
def test_groups_are_planned_exactly(setup):
    def program(party):
        x = party.input("x", owner=0)
        mpcnet.group_by(x[:, 0], x).sums.reveal()

    assert_planned_exactly(setup, program, [{"x": rng.integers(0, 9, (1024, 2), np.int8)}])


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda x: mpcnet.shuffle(x, x[1:]), ShapeError, "same number of rows"),
        (lambda x: mpcnet.shuffle(x[0]), ShapeError, "same number of rows"),
        (lambda x: mpcnet.shuffle(np.ones(3)), UnsupportedError, "needs a secret"),
        (lambda x: mpcnet.group_by(x[None], x), ShapeError, "one key for each row"),
        (lambda x: mpcnet.group_by(x, x[1:]), ShapeError, "same number of rows"),
        (lambda x: mpcnet.group_by([1, 2, 3], x), UnsupportedError, "np.add.at"),
    ],
)
def test_refusals(action, kind, message):
    def check(x):
        with pytest.raises(kind, match=message):
            action(x)

    inspect(check, np.ones(3))


def test_the_errors_of_public_values_do_not_add_up():
    keys, values = np.arange(90) % 2, np.full(90, 1 / 300_000)
    found = evaluate("emulated", lambda x: mpcnet.group_by(x, values).sums, keys)
    np.testing.assert_allclose(np.sort(found)[-2:], values[::2].sum(), 1e-9)
