import numpy as np
import pytest
from support.runs import evaluate, setups
from support.trees import Reference

from mpcnet.ml.trees import binning, keys
from mpcnet.ml.trees.boosting import Booster
from mpcnet.ml.trees.forest import NO_SPLIT, Forest
from mpcnet.ml.trees.settings import Settings
from mpcnet.ml.trees.table import Cuts, Table
from mpcnet.online import Tensor

SETTINGS = {
    "n_estimators": 3,
    "max_depth": 3,
    "learning_rate": 0.3,
    "max_bins": 8,
    "reg_lambda": 1.0,
    "min_child_weight": 2.0,
}
INDICATORS = np.array([False, False, True, False, False])


def rows(count, classes, seed=0):
    """Features of very different sizes. The second and the fourth have gaps that tell the label."""
    draw = np.random.default_rng(seed)
    x = draw.normal(size=(count, 5))
    x[:, 2], x[:, 4] = x[:, 2] > 0.5, draw.poisson(1.5, count)
    gaps = draw.random((count, 2)) < 0.2
    y = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 3]) + x[:, 2] + 0.3 * x[:, 4] + gaps @ [1.5, -1.5]
    y += 0.3 * draw.normal(size=count)
    x[:, [1, 3]] = np.where(gaps, np.nan, x[:, [1, 3]])
    x = (x * [1e-9, 1e12, 1, 50, 1]).astype(np.float32)
    if classes:
        return x, np.digitize(y, np.quantile(y, np.linspace(0, 1, classes + 1)[1:-1] ** 0.7))
    return x, (y - y.mean()) / y.std()


def boost(setup, x, y, classes, weights, settings, new, **options):
    """The trees' arrays, the outputs for `new` rows, and the importances."""
    outputs = classes if classes and classes > 2 else 1
    chosen = Settings(**settings)

    def fit(x, targets, new, *weights):
        values = x.fixed.assume(keys.MISSING)
        cuts = Cuts(INDICATORS, chosen.max_bins, missing=True)
        table = Table.of_secrets(values.__getitem__, len(x), cuts, keys.MISSING, 0)
        booster = Booster(table, chosen, targets, *weights)
        booster.fit()
        forest = Forest(5, chosen.n_estimators * outputs, chosen.max_depth, outputs, keys.MISSING)
        booster.load_into(forest)
        scores = forest(Tensor(new.fixed.assume(keys.MISSING), new.dtype))
        tests = forest.feature, forest.threshold, forest.missing_left
        return *tests, scores, Tensor(booster.importances()())

    targets = np.eye(classes, dtype=int)[y] if classes else y[:, None]
    given = [] if weights is None else [weights / weights.mean()]
    return evaluate(setup, fit, keys.of(x), targets, keys.of(new), *given, **options)


def reference(x, y, classes, weights, settings):
    quantiles = keys.values(binning.in_the_clear(keys.of(x), settings["max_bins"], keys.MISSING))
    cuts = [[1] if flag else each for flag, each in zip(INDICATORS, quantiles, strict=True)]
    return Reference(x, y, cuts, classes, weights, **settings)


def compare(setup, classes, weighted=False, count=400, options=None, **changes):
    """On the first of some tables in which no two splits tie."""
    settings, (new, _) = SETTINGS | changes, rows(100, classes, 100)
    new[::3, 0] = np.nan  # which no training row lacks
    weights = np.random.default_rng(2).exponential(size=count).round(1) if weighted else None
    for seed in range(30):
        x, y = rows(count, classes, seed)
        if (exact := reference(x, y, classes, weights, settings)).margin > 5e-4:
            break
    assert exact.margin > 5e-4
    found = boost(setup, x, y, classes, weights, settings, new, **options or {})
    splits = [[x or (NO_SPLIT, 0, False) for x in each] for _, each, _ in exact.trees]
    feature, threshold, missing_left = np.array(splits, float).transpose(2, 0, 1)
    threshold = np.where(threshold == np.inf, keys.MISSING, keys.of(threshold))
    np.testing.assert_array_equal(found[:3], [feature, threshold, missing_left])
    np.testing.assert_allclose(found[3], exact.scores(new), atol=1e-4)
    np.testing.assert_allclose(found[4], exact.gains / (exact.gains.sum() or 1), atol=1e-4)


@setups(["emulated", "replicated", "additive2", "additive3", "fantastic4", "ot2"], slow=["ot2"])
@pytest.mark.parametrize("classes", [None, 2, 3])
def test_the_trees_are_those_of_plain_boosting(setup, classes):
    compare(setup, classes)


@pytest.mark.parametrize("classes", [None, 2, 3])
def test_rows_count_by_their_weights(classes):
    compare("replicated", classes, weighted=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"max_depth": 1},
        {"max_depth": 5, "n_estimators": 2, "min_child_weight": 4.0},
        {"reg_lambda": 0.0},
        {"reg_lambda": 300.0},
        {"min_child_weight": 0.0, "max_depth": 2},
        {"min_child_weight": 1e6},
        {"max_bins": 2},
        {"max_bins": 256, "n_estimators": 1, "max_depth": 2},
        {"learning_rate": 1.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("classes", [None, 2])
def test_each_setting_has_its_meaning(classes, changes):
    compare("replicated", classes, **changes)


@pytest.mark.parametrize(
    "options", [{"rounding": "nearest"}, {"precision": 24}, {"guard": False}], ids=str
)
def test_the_engines_settings_change_no_tree(options):
    compare("replicated", 2, options=options)


def test_many_trees_leave_room_for_a_large_leaf():
    """Only the first of them is grown. One row's label is 20 spreads from the mean."""
    x = np.arange(401)[:, None] == 0
    y = (x - x.mean()) / x.std()

    class Stop(Exception):
        pass

    def stop(done, count):
        raise Stop

    def first_scores(x, y):
        table = Table.of_secrets(
            x.fixed.assume(1).__getitem__, len(x), Cuts(np.zeros(1, bool), 2, False), 3, 0
        )
        booster = Booster(table, Settings(n_estimators=10_000, max_depth=1), y)
        with pytest.raises(Stop):
            booster.fit(progress=stop)
        return Tensor(booster._state()["scores"][0, :2])

    found = evaluate("replicated", first_scores, x.astype(int), y, precision=24)
    np.testing.assert_allclose(found, [0.2 * 20 / 2, 0.2 * -20 / 401], atol=1e-4)
