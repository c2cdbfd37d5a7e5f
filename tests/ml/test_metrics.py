from functools import partial

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import ks_2samp
from sklearn import metrics as sk
from support.runs import cost, encoded, evaluate, every_protocol

import mpcnet
from mpcnet.ml import metrics

# The others are quotients of counts.
TOLERANCES = {"loss": 1e-3, "average_precision": 1e-5, "brier": 1e-5}


def computed(setup, kind, outputs, targets, names=None, **options):
    names = names or metrics.NAMES[kind]

    def function(x, y):
        return list(metrics.compute(names, x, y, kind, top_k=2).values())

    return dict(zip(names, evaluate(setup, function, outputs, targets, **options), strict=True))


def assert_close(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert found[name].shape == ()
        assert found[name] == pytest.approx(value, abs=TOLERANCES.get(name, 2e-6)), name


@every_protocol
@pytest.mark.parametrize("dtype", [bool, np.int64, float])
def test_binary_metrics_with_many_ties(setup, dtype):
    rng = np.random.default_rng(0)
    y = rng.random(77) < 0.4
    x = np.round(rng.normal(size=77) + y) / 2
    expected = {
        "accuracy": sk.accuracy_score(y, x > 0),
        "precision": sk.precision_score(y, x > 0),
        "recall": sk.recall_score(y, x > 0),
        "auc": sk.roc_auc_score(y, x),
        "ks": ks_2samp(x[y], x[~y]).statistic,
        "average_precision": sk.average_precision_score(y, x),
        "brier": sk.brier_score_loss(y, 1 / (1 + np.exp(-x))),
        "loss": sk.log_loss(y, 1 / (1 + np.exp(-x))),
    }
    assert_close(computed(setup, "binary", x[:, None], y.astype(dtype)), expected)


@every_protocol
def test_metrics_of_several_classes(setup):
    rng = np.random.default_rng(1)
    y = rng.integers(0, 5, 60)
    x = encoded(rng.normal(size=(60, 5)) + np.eye(5)[y])
    expected = {
        "accuracy": sk.accuracy_score(y, x.argmax(1)),
        "top_k_accuracy": sk.top_k_accuracy_score(y, x, k=2),
        "precision": sk.precision_score(y, x.argmax(1), average="macro"),
        "recall": sk.recall_score(y, x.argmax(1), average="macro"),
        "auc": sk.roc_auc_score(y, softmax(x, 1), multi_class="ovr"),
        "ks": np.mean([ks_2samp(p[y == c], p[y != c])[0] for c, p in enumerate(softmax(x, 1).T)]),
        "average_precision": sk.average_precision_score(y, softmax(x, 1)),
        "brier": sk.brier_score_loss(y, softmax(x, 1)),
        "loss": sk.log_loss(y, softmax(x, 1)),
    }
    assert_close(computed(setup, "multiclass", x, y), expected)


@pytest.mark.parametrize(("unit", "error"), [(1, 0.3), (1e5, 0.3), (1, 30), (0.01, 1e7)])
def test_metrics_of_numbers(unit, error):
    rng = np.random.default_rng(4)
    y = encoded(rng.normal(size=50) * unit + 100)
    x = encoded(y + rng.normal(size=50) * unit * error)
    found = computed("replicated", "regression", x, y, ["mae", "r2"])
    assert found["mae"] == pytest.approx(sk.mean_absolute_error(y, x), rel=1e-4)
    assert found["r2"] == pytest.approx(max(sk.r2_score(y, x), 1 - 1e6), rel=1e-4)


def test_absent_classes_are_left_out_of_a_mean():
    y, said = np.array([0, 0, 1, 1, 1, 4]), np.array([0, 2, 1, 1, 0, 1])
    x = np.eye(5)[said] * 3 + encoded(np.random.default_rng(2).random((6, 5)))
    options = {"average": "macro", "zero_division": 0}
    expected = {
        "precision": sk.precision_score(y, said, **options),
        "recall": sk.recall_score(y, said, **options),
        "auc": np.mean([sk.roc_auc_score(y == c, softmax(x, 1)[:, c]) for c in (0, 1, 4)]),
    }
    assert_close(computed("emulated", "multiclass", x, y, list(expected)), expected)


def test_the_first_of_tied_classes_is_better_and_no_class_is_never_right():
    x, y = np.zeros((5, 4)), np.array([0, 1, 2, 3, 9])

    def accuracies(*given):
        return [metrics.top_k_accuracy(*given, k) for k in (1, 3, 9)]

    with pytest.raises(mpcnet.RangeError, match="outside 0 to 3"):
        evaluate("replicated", accuracies, x, y)
    found = evaluate("replicated", accuracies, x, y, guard=False)
    np.testing.assert_allclose(found, [0.2, 0.6, 0.8], atol=1e-6)


@pytest.mark.parametrize(
    ("x", "y", "area"),
    [
        ([2.0] * 9, [True, False, False] * 3, 0.5),
        ([-2e6, 2e6], [False, True], 1),
        ([0, 2**-20, -(2**-20)], [False, True, True], 0.5),
    ],
)
def test_areas_at_the_edges(x, y, area):
    assert evaluate("replicated", metrics.auc, x, y) == area


@pytest.mark.parametrize(
    ("metric", "x", "y"),
    [
        (metrics.auc, [1.0], [True]),
        (metrics.auc, [1.0, -2.0], [False, False]),
        (metrics.auc, [[1.0, 0, 0], [0, 1, 0]], [2, 2]),
        (metrics.ks, [1.0, -2.0], [True, True]),
        (metrics.average_precision, [1.0, -2.0], [False, False]),
        (metrics.r2, [1.0, -2.0, 0], [0.1] * 3),
        (metrics.precision, [-1.0, -2.0], [True, False]),
        (metrics.recall, [1.0, -2.0], [False, False]),
    ],
)
def test_a_metric_with_nothing_to_count_is_revealed_as_nan(metric, x, y):
    def scores(x, y):
        score = metric(x, y)
        return score, metrics.stacked([score, score]), score + 1

    alone, stacked, raised = evaluate("replicated", scores, x, y)
    assert np.isnan([alone, *stacked]).all()
    assert raised == 1


@every_protocol
@pytest.mark.parametrize("precision", [12, 20, 24])
def test_a_quotient_depends_on_its_value_alone(setup, precision):
    rng = np.random.default_rng(3)
    wholes = np.concatenate(
        [3 * np.array([1, 7, 1000, 10**11]), rng.integers(1, 10**6, 50), [5, 0]]
    )
    parts = np.concatenate([wholes[:4] // 3, rng.integers(0, wholes[4:54]), [5, 0]])

    def ratio(*counts):
        return metrics._ratio(*(mpcnet.Tensor(x.fixed.assume(1 << 40), x.dtype) for x in counts))

    found = evaluate(setup, ratio, parts, wholes, precision=precision) * 2**precision
    pairs = zip(parts.tolist(), np.maximum(wholes, 1).tolist(), strict=True)
    assert found.tolist() == [((a << precision + 1) + b) // (2 * b) for a, b in pairs]


@every_protocol
def test_regression_with_errors_whose_squares_are_beyond_the_range(setup):
    rng = np.random.default_rng(4)
    x, y = encoded(rng.normal(size=(2, 50)) * 3e4)
    found = computed(setup, "regression", x[:, None], y, ["rmse"])
    assert found["rmse"] == pytest.approx(sk.root_mean_squared_error(y, x), rel=1e-4)
    found = computed(setup, "regression", x / 1024, y / 1024, ["loss"])
    assert found["loss"] == pytest.approx(sk.mean_squared_error(y, x) / 2**20, rel=1e-4)


def test_the_area_of_ten_thousand_rows():
    rng = np.random.default_rng(5)
    y = rng.random(10_000) < 0.3
    x = np.round(rng.normal(size=10_000) + y, 2)
    assert evaluate("replicated", metrics.auc, x, y) == pytest.approx(
        sk.roc_auc_score(y, x), abs=1e-6
    )


def test_metrics_share_their_rounds():
    x, y = np.arange(8.0), np.arange(8) > 2
    every = partial(metrics.compute, ["accuracy", "recall", "auc"], kind="binary")
    assert cost("replicated", every, x, y)[0] == cost("replicated", metrics.auc, x, y)[0]


@pytest.mark.parametrize(
    ("name", "kind", "shape", "error", "message"),
    [
        ("f1", "binary", (3,), mpcnet.ConfigError, "no metric 'f1', only accuracy"),
        ("auc", "ranking", (3,), mpcnet.ConfigError, "kind must be"),
        ("auc", "binary", (3, 2), mpcnet.ShapeError, "not binary"),
        ("auc", "binary", (4,), mpcnet.ShapeError, "a target for each row"),
        ("rmse", "regression", (3, 3), mpcnet.ShapeError, "targets of that shape"),
    ],
)
def test_what_does_not_fit_is_refused(name, kind, shape, error, message):
    with pytest.raises(error, match=message):
        computed("emulated", kind, np.zeros(shape), np.zeros(3, int), [name])
