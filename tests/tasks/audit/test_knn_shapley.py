import numpy as np
import pytest
from support.runs import encoded, evaluate, every_protocol
from support.shapley import exact_values, knn_values

from mpcnet.online import Tensor
from mpcnet.tasks.audit import knn_shapley


def valued(setup, points, labels, queries, classes, neighbours, **options):
    def run(points, labels, queries, classes):
        ticks = []
        blocks = (
            knn_shapley.sort_keys(points[at : at + 700], labels[at : at + 700], queries, classes)
            for at in range(0, len(points), 700)
        )
        values = knn_shapley.row_values(blocks, neighbours, len(queries), lambda: ticks.append(1))
        assert len(ticks) == knn_shapley.steps(len(points))
        return Tensor(values)

    labels, classes = np.asarray(labels, np.int8), np.asarray(classes, np.int8)
    return evaluate(setup, run, points, labels, queries, classes, **options)


@pytest.mark.parametrize(("count", "neighbours"), [(1, 1), (2, 1), (3, 5), (7, 1), (8, 3), (9, 9)])
def test_the_values_are_those_of_the_definition(count, neighbours):
    rng = np.random.default_rng(count)
    points, labels = rng.normal(size=(count, 2)), rng.integers(0, 2, count) | (count < 3)
    order = np.argsort(np.linalg.norm(points, axis=1))

    def worth(some):
        return labels[order][some[order]][:neighbours].sum() / neighbours

    exact = exact_values(worth, count)
    values = valued("emulated", points, labels, np.zeros((1, 2)), [1], neighbours)
    assert values == pytest.approx(exact, abs=1e-12)
    assert knn_values(points, labels, np.zeros((1, 2)), [1], neighbours) == pytest.approx(exact)


@every_protocol
def test_planted_wrong_labels_rank_lowest(setup):
    rng = np.random.default_rng(0)
    centres, truth, classes = 5 * np.eye(3), np.arange(90) % 3, np.arange(12) % 3
    points, queries = (centres[x] + rng.normal(size=(len(x), 3)) for x in (truth, classes))
    planted, labels = [4, 17, 33, 50, 88], truth.copy()
    labels[planted] = (truth[planted] + 1) % 3
    expected = knn_values(points, labels, queries, classes, 5)
    values = valued(setup, points, labels, queries, classes, 5)
    assert sorted(np.argsort(values)[:5]) == sorted(np.argsort(expected)[:5]) == planted
    assert values == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("size", [1e-4, 1, 9e3])
@pytest.mark.parametrize("rounding", ["probabilistic", "nearest"])
def test_distances_whose_squares_are_out_of_range(size, rounding):
    rng = np.random.default_rng(1)
    points = encoded(rng.permutation(200)[:40, None] * rng.uniform(0.5, 1, 30) * size)
    labels, queries = rng.integers(0, 2, 40), encoded(np.full((1, 30), -size))
    values = valued("emulated", points, labels, queries, [0], 3, rounding=rounding)
    assert values == pytest.approx(knn_values(points, labels, queries, [0], 3), abs=1e-12)


def test_the_far_rows_of_thousands_are_told_apart():
    rng = np.random.default_rng(2)
    points, labels = rng.permutation(3000)[:, None] / 7, rng.integers(0, 10, 3000)
    values = valued("emulated", points, labels, np.zeros((1, 1)), [4], 5)
    assert values == pytest.approx(knn_values(points, labels, np.zeros((1, 1)), [4], 5), abs=1e-13)


def test_ties_fall_in_an_order_that_ignores_the_labels():
    """The nearest row alone decides the sum, so the sum tells whether it is the first."""
    for labels in np.eye(6, dtype=int):
        values = valued("emulated", np.zeros((6, 2)), labels, np.zeros((1, 2)), [1], 1)
        assert values.sum() == pytest.approx(labels[0])
