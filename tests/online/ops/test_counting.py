import numpy as np
import pytest
from support.numpy_cases import agree, either_side, inspect, sample
from support.runs import evaluate, setups

from mpcnet.errors import RangeError, ShapeError, UnsupportedError

rng = np.random.default_rng(0)
both = setups(["emulated", "replicated", "additive2"], slow=["additive2"])
SIZES = [(0, 3), (1, 4), (7, 0), (9, 30), (600, 500)]  # the last is found by sorting


@both
@pytest.mark.parametrize(("count", "size"), SIZES)
def test_searches(setup, count, size):
    def run(a, v):
        rising = [np.digitize(v, a, right) for right in (False, True)]
        sides = [np.searchsorted(a, v, side) for side in ("left", "right")]
        return *sides, *rising, np.digitize(v, a[::-1])

    table, wanted = np.sort(sample(rng, count, "f")), sample(rng, (1, size), "if"[count % 2])
    agree(setup, either_side(run, table, wanted))


def test_a_search_for_one_value_and_among_infinite_edges():
    edges = [-np.inf, -1e9, 0.5, 2.0**61, np.inf]
    cases = [
        (lambda x: np.digitize(x, edges), np.array([-(2**62) + 1, 0, 1, 2**61])),
        (lambda a: a.searchsorted(2.5), np.arange(5)),
    ]
    agree("emulated", cases)


def test_a_search_by_sorting_compares_integers_exactly_with_public_floats():
    near = np.sort(np.r_[np.add.outer(np.arange(99), [-1e-9, 0, 1e-9]).ravel(), -np.inf, 1e30])
    whole = np.sort(np.r_[rng.integers(0, 99, 300), 2**61])

    def run(x):
        pairs = (near, x), (x, near)
        return [np.searchsorted(*pair, side) for pair in pairs for side in ("left", "right")]

    agree("emulated", [(run, whole)])


@both
@pytest.mark.parametrize(("count", "bins"), [(0, 2), (40, 1), (40, 5), (1100, 64)])
def test_histograms(setup, count, bins):
    x, w = sample(rng, (count, 1), "f"), rng.integers(0, 10**7, (count, 1)) / 8

    def plain(x):
        edges = [-np.inf, -1, -1, 0.125, 2]
        return np.histogram(x, bins, (-2, 2))[0], np.histogram(x, edges)[0]

    def weighted(x, w):
        return np.histogram(x, bins, (-2, 2), weights=w)[0]

    def counted(labels, w):
        return np.bincount(labels, w, bins)

    labels = rng.integers(0, bins, count)
    counts = either_side(counted, labels, w[:, 0]) if count else []
    agree(setup, [(plain, x), *either_side(weighted, x, w), *counts])
    agree(setup, [(lambda x: np.bincount(x, minlength=bins), labels)])


@pytest.mark.parametrize("bins", [4, 64])  # the second is found by sorting
@pytest.mark.parametrize("weight", [1 / 30_000, 1e-9, 1e5 / 3])
def test_the_errors_of_public_weights_do_not_add_up(bins, weight):
    labels, w = rng.integers(0, bins - 1, 1100), np.full(1100, weight)

    def run(x):
        ways = (np.histogram(x, bins, (0, bins), density, w)[0] for density in (False, True))
        return np.bincount(x, w, bins), *ways

    *sums, density = evaluate("emulated", run, labels)
    np.testing.assert_allclose(sums, run(labels)[:2], 1e-9)
    np.testing.assert_allclose(density, run(labels)[2], 0, 4e-6)


def test_a_density_of_small_secret_weights_in_wide_bins():
    def run(x, w):
        return np.histogram(x, 4, (0, 400), True, w)[0]

    agree("emulated", [(run, rng.integers(0, 400, 50), rng.integers(1, 9, 50) / 2**20)], 2e-6)


def test_a_density_and_its_edges():
    def run(x):
        density, edges = np.histogram(x, 4, (0, 2**-6), density=True)
        np.testing.assert_array_equal(edges, np.arange(5) / 256)
        return density

    agree("replicated", [(run, rng.integers(0, 20, 77) / 1024)], 4e-6)


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: np.bincount(x, minlength=3), "outside 0 to 2"),
        (lambda x: np.bincount(x - 1, x * 0, 9), "outside 0 to 8"),
        (lambda x: np.digitize(1, x), "not in order"),
    ],
)
def test_secret_values_that_numpy_would_treat_otherwise_are_refused(setup, action, message):
    with pytest.raises(RangeError, match=message):
        evaluate(setup, action, np.array([0, 3, 1]), guard=False)


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (np.histogram, UnsupportedError, "a range"),
        (lambda x: np.histogram(x, "auto", (0, 1)), UnsupportedError, "a range"),
        (lambda x: np.histogram(x, x), UnsupportedError, "public bins"),
        (lambda x: np.histogram(x, 3, (0, x.max())), UnsupportedError, "public bins"),
        (lambda x: np.histogram(x, [2, 1]), ShapeError, "monotonically"),
        (lambda x: np.histogram(x, [1, 2], weights=x[1:]), ShapeError, "weights have shape"),
        (np.bincount, ShapeError, "needs minlength"),
        (lambda x: np.bincount(x / 2, minlength=2), UnsupportedError, "takes integers"),
        (lambda x: np.searchsorted(x, 1, sorter=[0, 1, 2]), UnsupportedError, "sorter"),
        (lambda x: np.searchsorted(x, 1, "middle"), ShapeError, "side"),
        (lambda x: np.searchsorted(x[None], 1), ShapeError, "one axis"),
        (lambda x: np.digitize(x, [1, 3, 2]), ShapeError, "monotonically"),
    ],
)
def test_refusals(action, kind, message):
    def check(x):
        with pytest.raises(kind, match=message):
            action(x)

    inspect(check, np.arange(3))
