import numpy as np
import pytest
from support.numpy_cases import agree, inspect, narrowed, portion, random_shape, sample
from support.runs import every_protocol

from mpcnet.errors import RangeError, ShapeError, UnsupportedError


def _index(rng, shape):
    if rng.random() < 0.15:
        return sample(rng, shape[: rng.integers(len(shape) + 1)], "b")

    def item(size):
        ends = [None, *rng.integers(-size - 1, size + 2, 2).tolist()]
        choices = [slice(*rng.choice(ends, 2), int(rng.choice([-2, -1, 1, 2]))), slice(None)]
        if size:
            choices += [int(rng.integers(-size, size)), rng.integers(-size, size, 2).tolist()]
            choices += [rng.integers(size, size=(3, 1)), np.int64(0)]
        return choices[rng.integers(len(choices))]

    items = [item(size) for size in shape]
    start, stop = sorted(rng.integers(len(shape) + 1, size=2))
    items[start:stop] = [...] if rng.random() < 0.4 else items[start:stop]
    if rng.random() < 0.3:
        items.insert(rng.integers(len(items) + 1), None)
    return tuple(items)


def _case(rng):
    x = sample(rng, random_shape(rng))
    index = _index(rng, x.shape)
    known = sample(rng, narrowed(rng, np.shape(x[index])))

    def run(x, value):
        first, second = x.copy(), x.copy()
        first[index], second[index] = value, known
        return x[index], first, second

    return run, x, sample(rng, known.shape)


@every_protocol
def test_reading_and_writing(setup):
    rng = np.random.default_rng(0)
    agree(setup, portion(setup, [_case(rng) for _ in range(100)]))


@every_protocol
def test_take_and_secret_masks(setup):
    def run(x):
        rows, cells, point = x.copy(), x.copy(), x[0, 0, ...].copy()
        rows[x[:, 0] > 0] = x[1]
        cells[1:][x[1:] < 0] = 0
        point[point > -9] = 4
        return [
            rows,
            cells,
            point,
            x[[]],
            np.take(x, [[0, -1]]),
            np.take(x, [7, -9], axis=1, mode="wrap"),
            np.take_along_axis(x, np.array([[0], [3], [-1]]), 1),
        ]

    rng = np.random.default_rng(1)
    agree(setup, [(run, sample(rng, (3, 4), kind)) for kind in "bif"])


def test_later_changes_to_an_index_reach_nothing():
    def run(x):
        rows, axes = np.array([0, 1]), [1, 0]
        picked, turned = x[rows], x.transpose(axes)
        rows[:], axes[:] = 2, [0, 1]
        x[0, 1] = 9
        return picked, turned

    agree("emulated", [(run, np.arange(9.0).reshape(3, 3))])


def test_overwriting_everything_drops_the_old_bound():
    def check(x):
        y = x.copy()
        x[:], y.T[...] = 1, 1
        assert x.fixed.bound == y.fixed.bound == 1

    inspect(check, np.ones((2, 3), int))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: x[x > 0], UnsupportedError, "how many"),
        (lambda x: x[x[0], x[0]], UnsupportedError, "only one index"),
        (lambda x: x[x * 0.5], UnsupportedError, "integers"),
        (lambda x: x.__setitem__(x[0], 1), UnsupportedError, "secret index"),
        (lambda x: x.__setitem__(x > 0, [1, 2, 3]), UnsupportedError, "one value"),
        (lambda x: x.__setitem__(x.T > 0, 1), ShapeError, "mask of shape"),
        (lambda x: x.__setitem__(0, [1, 2]), ShapeError, "broadcast"),
        (lambda x: x.__setitem__(0, np.nan), RangeError, "NaN"),
        (lambda x: x[2], IndexError, "out of bounds"),
    ],
)
def test_refusals(action, error, message):
    def check(x):
        with pytest.raises(error, match=message):
            action(x)

    inspect(check, np.ones((2, 3), int))
