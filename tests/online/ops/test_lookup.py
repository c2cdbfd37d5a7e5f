import numpy as np
import pytest
from support.numpy_cases import agree, portion, random_shape, sample
from support.runs import cost, evaluate, every_protocol, run_program, secure_protocols

from mpcnet.errors import RangeError, ShapeError
from mpcnet.online.dispatch import call


def _one_hot(x, count):
    return np.eye(count, dtype=int)[x] if isinstance(x, np.ndarray) else call("one_hot", x, count)


def _case(rng):
    known = sample(rng, random_shape(rng, 1, 1))
    axis = int(rng.integers(known.ndim))
    count = known.shape[axis]
    aligned = (*known.shape[:axis], 2, *known.shape[axis + 1 :])

    def run(table, index, along):
        return [
            np.take(table, index, axis - known.ndim),
            np.take(table, index),
            table[(*[slice(None)] * axis, index)],
            np.moveaxis(table, axis, -1)[None, ..., index, None],
            np.take_along_axis(table, along, axis),
            np.take_along_axis(known, along, axis),
            np.moveaxis(known, axis, 0)[index]
            if isinstance(index, np.ndarray)
            else index.look_up(np.moveaxis(known, axis, 0)),
        ]

    indices = (np.asarray(rng.integers(-count, count, s)) for s in (random_shape(rng), aligned))
    return run, sample(rng, known.shape), *indices


@every_protocol
def test_random_tables(setup):
    rng = np.random.default_rng(0)
    agree(setup, portion(setup, [_case(rng) for _ in range(15)]))


@every_protocol
def test_a_secret_index_beside_public_ones(setup):
    def run(x, i):
        rows = np.arange(3)
        return [
            x[rows, i],
            x[i, :, rows],
            x[1, i],
            x[..., i[:, None], [0, 1]],
            x[None, 1:, ..., rows, i],
            x[np.eye(3, 4, dtype=bool), i],
            x[i[0], -1],
            np.take_along_axis(x, i, None),
        ]

    agree(setup, [(run, np.arange(60.0).reshape(3, 4, 5), np.array([2, -3, 1]))])


@every_protocol
def test_every_class_of_every_small_count(setup):
    counts = [1, 2, 3, 4, 5, 8, 9, 17]
    cases = [(lambda x, n=n: _one_hot(x, n), np.arange(n)) for n in counts]
    cases += [(lambda t, i: t[i], np.arange(n) - 0.5, np.arange(-n, n)) for n in counts]
    cases += [(lambda x: _one_hot(x.argmax(0), 5), np.eye(5))]
    cases += [(lambda t, i: t[i], np.array([2**62 - 1, -(2**62) + 1]), np.array([1, 0]))]
    cases += [(lambda t, i: t[i], np.arange(300), np.array([0, 255], np.uint8))]
    agree(setup, cases)


@every_protocol
@pytest.mark.parametrize("shape", [(64,), (257,), (301, 2), (1000, 3, 2)])
def test_long_tables(setup, shape):
    table = np.random.default_rng(2).integers(-(2**62) + 1, 2**62, shape)
    index = np.arange(-len(table), len(table)).reshape(2, -1)
    found = evaluate(setup, lambda t, i: (t[i], i.look_up(table), t.T[..., i]), table, index)
    for result, expected in zip(found, [table[index]] * 2 + [table.T[..., index]], strict=True):
        assert np.array_equal(result, expected)


@secure_protocols
def test_traffic_grows_with_the_root_of_a_tables_length(setup):
    index = np.arange(256)
    short, long = (cost(setup, lambda i, n=n: i.look_up(np.ones(n)), index) for n in (400, 40_000))
    assert long[1] < 12 * short[1]
    outside = evaluate(setup, lambda i: i.look_up(np.ones(100)), index - 128, guard=False)
    assert np.array_equal(outside, (index >= 28) & (index < 228))


@secure_protocols
def test_many_classes(setup):
    labels = np.random.default_rng(1).integers(30_000, size=64)
    hot = evaluate(setup, lambda x: _one_hot(x, 30_000), labels)
    assert np.array_equal(np.argwhere(hot), np.column_stack([np.arange(64), labels]))
    rounds, sent = cost(setup, lambda x: _one_hot(x, 30_000), labels)
    assert rounds <= 13
    assert sent < 25 * hot.size


@secure_protocols
def test_an_index_out_of_range_gives_zeros_without_the_guard(setup):
    def run(table, index):
        return table[index], index.look_up([4, 5, 6]), _one_hot(index, 3).sum(1)

    index = np.array([3, -4, 8, 2**40, -(2**62) + 1, -1])
    found = evaluate(setup, run, np.array([1, 2, 3]), index, guard=False)
    assert [result.tolist() for result in found] == [[0] * 5 + [last] for last in (3, 6, 0)]


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_loud(index):
    arrays = np.ones(3), np.array([0, index])
    with pytest.raises(RangeError, match=r"getitem at test_lookup.*outside -3 to 2"):
        evaluate("emulated", lambda t, i: t[i], *arrays)
    with pytest.raises(RangeError, match="guard"):
        evaluate("replicated", lambda t, i: t[i], *arrays, guard=True)


def test_an_index_in_range_passes_and_takes_no_headroom():
    def program(party):
        return party.input("i", 0).look_up([4, 5, 6]).reveal().tolist(), party.facts

    inputs = [{"i": np.array([-3, 2])}]
    assert run_program("emulated", program, inputs).results[0] == ([4, 6], {"headroom": None})
    assert run_program("replicated", program, inputs, guard=True).results[0][0] == [4, 6]


def test_the_number_of_classes_is_needed():
    with pytest.raises(ShapeError, match="num_classes"):
        evaluate("emulated", lambda x: _one_hot(x, -1), np.arange(3))


@every_protocol
@pytest.mark.parametrize("count", [20_000, 20_003])
def test_a_long_secret_table_is_read_exactly(setup, count):
    rng = np.random.default_rng(count)
    index = np.array([0, 777, 19_999, count - 2, count - 1, -1, -count])
    floats = rng.integers(1 - 2**41, 2**41, (count, 40)) / 2**20
    integers = rng.integers(1 - 2**62, 2**62, (count, 40))
    found = evaluate(setup, lambda a, i, b: (a[i], b[i]), floats, index, integers)
    assert np.array_equal(found[0], floats[index])
    assert np.array_equal(found[1], integers[index])
