import numpy as np
import pytest
import xgboost
from support.plans import assert_planned_exactly
from support.runs import evaluate, run_program

from mpcnet import ml
from mpcnet.errors import ConfigError, ProgramError, ShapeError
from mpcnet.ml.trees import table

# With so few values in each feature, XGBoost has the same cuts.
DRAW = np.random.default_rng(5)
X = DRAW.integers(0, 6, (500, 4)) * [1e-3, 1, -40, 1e4]
TRUTH = np.sin(X[:, 0] * 900) + X[:, 1] * X[:, 2] / 500 + X[:, 3] / 4e4 + DRAW.normal(0, 0.3, 500)
WEIGHTS = DRAW.uniform(0, 50, 500)
SETTINGS = {"n_estimators": 4, "max_depth": 3, "learning_rate": 0.4, "min_child_weight": 3}


def labels(classes):
    return np.digitize(TRUTH, np.sort(np.quantile(TRUTH, [0.7, 0.2, 0.45][: classes - 1])))


def gains(exact):
    found = exact.get_booster().get_score(importance_type="total_gain")
    return np.array([found.get(f"f{at}", 0) for at in range(4)]) / sum(found.values())


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("classes", "class_weight"), [(2, None), (2, "balanced"), (4, None)])
def test_a_classifier_is_xgboosts(classes, class_weight, weighted):
    y, given = labels(classes), [WEIGHTS] * weighted
    weights = WEIGHTS if weighted else np.ones(len(y))
    if class_weight:
        weights = weights / np.bincount(y, weights)[y]
    weights = weights / weights.mean()
    shares = np.bincount(y, weights) / len(y)
    start = (
        np.tile(np.log(shares), (len(y), 1))
        if classes > 2
        else np.full(len(y), np.log(shares[1] / shares[0]))
    )
    exact = xgboost.XGBClassifier(**SETTINGS, n_jobs=1).fit(
        X, y, sample_weight=weights, base_margin=start
    )

    def fit(x, y, *weights):
        model = ml.GradientBoostingClassifier(
            **SETTINGS, n_classes=classes, class_weight=class_weight
        )
        model.fit(x, y, *weights)
        return (
            model.predict_proba(x),
            model.feature_importances_,
            model.predict(x),
            model.score(x, y),
        )

    chances, importances, predicted, score = evaluate("replicated", fit, X, y, *given)
    np.testing.assert_allclose(chances, exact.predict_proba(X, base_margin=start), atol=1e-4)
    np.testing.assert_allclose(importances, gains(exact), atol=1e-4)
    np.testing.assert_array_equal(predicted, chances.argmax(1))
    assert score == pytest.approx((predicted == y).mean(), abs=1e-4)


@pytest.mark.parametrize(("unit", "weighted"), [(1, False), (1e-2, False), (3e4, True)])
def test_a_regressor_is_xgboosts(unit, weighted):
    y, given = (TRUTH + 20) * unit, [WEIGHTS] * weighted
    weights = WEIGHTS / WEIGHTS.mean() if weighted else np.ones(len(y))
    exact = xgboost.XGBRegressor(**SETTINGS, base_score=np.average(y, weights=weights), n_jobs=1)
    exact.fit(X, y, sample_weight=weights)

    def fit(x, y, *weights):
        model = ml.GradientBoostingRegressor(**SETTINGS).fit(x, y, *weights)
        return model.predict(x), model.feature_importances_, model.score(x, y)

    predicted, importances, score = evaluate("replicated", fit, X, y, *given)
    np.testing.assert_allclose(predicted, exact.predict(X), atol=1e-3 * unit)
    np.testing.assert_allclose(importances, gains(exact), atol=1e-3)
    assert score == pytest.approx(exact.score(X, y), abs=1e-3)


def test_a_table_in_many_blocks_gives_the_same_trees(monkeypatch):
    def fit(x, y):
        return ml.GradientBoostingRegressor(**SETTINGS).fit(x, y).predict(x)

    whole = evaluate("additive2", fit, X, TRUTH)
    monkeypatch.setattr(table, "BLOCK", 3000)
    np.testing.assert_allclose(evaluate("additive2", fit, X, TRUTH), whole, atol=1e-4)


def test_labels_that_are_all_alike_give_their_constant():
    def fit(x, y):
        models = (
            ml.GradientBoostingClassifier(n_estimators=2),
            ml.GradientBoostingRegressor(n_estimators=2),
        )
        classifier, regressor = (model.fit(x, y) for model in models)
        return (
            classifier.predict_proba(x)[:, 1],
            regressor.predict(x),
            regressor.feature_importances_,
        )

    chances, numbers, importances = evaluate("replicated", fit, X[:50], np.ones(50, int))
    np.testing.assert_allclose([chances, numbers], 1, atol=1e-4)
    assert not importances.any()


@pytest.mark.parametrize("setup", ["replicated", "additive2", "fantastic4"])
def test_a_plan_is_exact(setup):
    def program(party):
        x, y = party.input("x", 0), party.input("y", 1)
        model = ml.GradientBoostingClassifier(n_estimators=6, max_depth=2, max_bins=8).fit(x, y)
        model.predict(x).reveal()

    assert_planned_exactly(setup, program, [{"x": X[:200]}, {"y": labels(2)[:200]}])


@pytest.mark.parametrize("setup", ["replicated", "additive2", "fantastic4"])
def test_the_messages_sizes_do_not_depend_on_the_data(setup):
    def sizes(x, y):
        def program(party):
            model = ml.GradientBoostingClassifier(n_estimators=2, max_depth=3, max_bins=4)
            model.fit(party.input("x", 0), party.input("y", 1))

        outcome = run_program(setup, program, [{"x": x}, {"y": y}])
        return [[(sender, len(buffer)) for sender, buffer in each] for each in outcome.received[:2]]

    assert sizes(X[:100], labels(2)[:100]) == sizes(np.zeros((100, 4)), np.zeros(100, int))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_depth": 11}, "max_depth must be a whole number from 1 to 10"),
        ({"n_estimators": 2.5}, "n_estimators must be a whole number from 1 to 10,000"),
        ({"learning_rate": 0}, "learning_rate must be a number from 0.001 to 1"),
        ({"reg_lambda": np.nan}, "reg_lambda must be a number from 0 to"),
        ({"max_bins": None}, "max_bins must be a whole number from 2 to 256"),
        ({"n_classes": 1}, "n_classes"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        ml.GradientBoostingClassifier(**settings)


def test_a_model_must_be_fitted_and_get_its_features():
    def program(x, y):
        model = ml.GradientBoostingRegressor(n_estimators=1)
        with pytest.raises(ProgramError, match="call fit first"):
            model.predict(x)
        with pytest.raises(ShapeError, match="X has 3 features, and the model was fitted on 4"):
            model.fit(x, y).predict(x[:, :3])
        return y

    evaluate("emulated", program, X[:20], TRUTH[:20])
