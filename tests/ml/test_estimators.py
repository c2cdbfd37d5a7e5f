import numpy as np
import pytest
from sklearn import datasets, linear_model
from support.runs import encoded, error, evaluate, every_protocol, run_program

import mpcnet
from mpcnet import Tensor, ml


def table(load, **options):
    x, y = load(return_X_y=True, **options)
    return encoded(x), y


CANCER, WINE = table(datasets.load_breast_cancer), table(datasets.load_wine)
IRIS, DIABETES = table(datasets.load_iris), table(datasets.load_diabetes, scaled=False)


def compare_logistic(setup, x, y, *weights, **options):
    exact = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10, **options)
    exact.fit(x, y, *weights)

    def fit(x, y, *weights):
        model = ml.LogisticRegression(n_classes=len(exact.classes_), **options)
        model.fit(x, y, *weights)
        results = model.decision_function(x), model.predict_proba(x), model.predict(x)
        return model.coef_, model.intercept_, *results, model.score(x, y)

    results = exact.decision_function(x), exact.predict_proba(x), exact.predict(x)
    expected = exact.coef_, exact.intercept_, *results, exact.score(x, y)
    for got, wanted in zip(evaluate(setup, fit, x, y, *weights), expected, strict=True):
        assert error(got, wanted) < 2e-3


@pytest.mark.parametrize(
    ("setup", "data"),
    [("replicated", CANCER), ("additive2", IRIS), ("emulated", WINE)],
    ids=["cancer", "iris", "wine"],
)
def test_logistic_regression_on_raw_tables_is_scikit_learns(setup, data):
    compare_logistic(setup, *data)


@pytest.mark.parametrize(
    "options",
    [
        {"C": 5, "class_weight": "balanced"},
        {"C": 1e-3, "class_weight": {0: 5, 2: 0.5}},
        {"fit_intercept": False},
    ],
    ids=str,
)
def test_logistic_regression_with_weights_and_options(options):
    weights = np.random.default_rng(0).integers(0, 9, 120)
    compare_logistic("emulated", IRIS[0][:120], IRIS[1][:120], weights, **options)


def test_separable_classes_without_a_penalty_stay_in_range():
    def fit(x, y):
        return ml.LogisticRegression(C=np.inf, n_classes=3, max_iter=30).fit(x, y).score(x, y)

    assert evaluate("emulated", fit, WINE[0][::9], WINE[1][::9]) == 1


def compare_linear(setup, x, y, *weights, unique=True, **options):
    exact = linear_model.LinearRegression(tol=1e-12, **options).fit(x, y, *weights)

    def fit(x, y, *weights):
        model = ml.LinearRegression(**options).fit(x, y, *weights)
        return model.predict(x), model.score(x, y), model.coef_, model.intercept_

    predicted, *found = evaluate(setup, fit, x, y, *weights)
    assert error(predicted / y.std(0), exact.predict(x) / y.std(0)) < 1e-4
    expected = exact.score(x, y), exact.coef_, exact.intercept_
    for got, wanted in list(zip(found, expected, strict=True))[: 3 if unique else 1]:
        assert error(got, wanted) < 1e-3


@every_protocol
def test_linear_regression_on_a_raw_table_is_scikit_learns(setup):
    compare_linear(setup, *DIABETES)


def test_linear_regression_with_weights_several_targets_and_no_intercept():
    x, y = DIABETES
    weights = encoded(np.random.default_rng(1).uniform(0, 300, len(y)))
    compare_linear("emulated", x[:, 1:], np.c_[y, x[:, 0]], weights)
    compare_linear("emulated", x, y, fit_intercept=False)


def test_linear_regression_with_extreme_constant_and_collinear_features():
    x, y = DIABETES
    compare_linear("emulated", encoded(x[:, :4] * [1e4, 1, 1e-3, 1] + [0, 1e6, 0, 0]), y * 5000)
    compare_linear("emulated", np.c_[x, x[:, 1] == 1, np.full(len(x), 3.5)], y, unique=False)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: ml.LogisticRegression(C=0), "C must"),
        (lambda x: ml.LogisticRegression(n_classes=1), "n_classes"),
        (lambda x: ml.LogisticRegression(class_weight={2: 1}), "classes 0 to 1"),
        (lambda x: ml.LogisticRegression(class_weight="auto"), "class_weight"),
        (lambda x: ml.LogisticRegression().fit(x, [0, 1, 2]), "set n_classes"),
        (lambda x: ml.LogisticRegression().predict(x), "call fit first"),
        (lambda x: ml.LinearRegression().coef_, "call fit first"),
        (lambda x: ml.LinearRegression().fit(x[0], [1, 2]), r"\(rows, features\)"),
        (lambda x: ml.LinearRegression().fit(x, [1, 2]), "each of 3 rows"),
        (lambda x: ml.LinearRegression().fit(x, [1, 2, 3], [1, -1, 1]), "sample_weight"),
        (lambda x: ml.LinearRegression().fit(x, [1, 2, 3]).predict(x.T), "fitted on 2"),
    ],
)
def test_wrong_uses_are_refused(use, message):
    with pytest.raises(mpcnet.Error, match=message):
        evaluate("emulated", use, np.arange(6.0).reshape(3, 2))


def test_a_small_coefficient_keeps_its_digits():
    random = np.random.default_rng(0)
    x = encoded(np.c_[random.normal(1e6, 3e5, 3000).clip(0, 2e6), random.normal(size=3000)])
    y = (random.logistic(size=3000) < 3e-7 * x[:, 0] + x[:, 1] - 0.5).astype(int)
    scales = np.array([1e-6, 1])
    exact = linear_model.LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10)
    coef = exact.fit(x * scales, y).coef_ * scales

    def fit(x, y):
        coef = ml.LogisticRegression(C=np.inf).fit(x, y).coef_
        return (
            coef,
            coef[0, [0]].copy(),
            coef.ravel() * 1e6,
            x[:5] @ coef.T,
            coef[0] * x[0],
            coef + 0,
        )

    *found, rounded = evaluate("replicated", fit, x, y)
    expected = coef, coef[0, :1], coef[0] * 1e6, x[:5] @ coef.T, coef[0] * x[0]
    assert coef[0, 0] < 2**-21
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3)
    np.testing.assert_allclose(rounded, coef, atol=1e-4)


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
def test_a_fit_that_has_not_converged_gives_no_result(setup):
    with pytest.raises(mpcnet.RangeError, match="has not converged"):
        evaluate(setup, lambda x, y: ml.LogisticRegression(max_iter=2).fit(x, y).coef_, *CANCER)


def test_coefficients_lie_on_no_grid_that_shows_a_spread():
    """Without noise, the classes' coefficients are multiples of 2⁻²² over the feature's spread."""
    x, y = (
        encoded(np.resize([-0.25, 0.25, 0.25, -0.25, -0.25, 0.25], (240, 1))),
        np.arange(240) % 40,
    )
    y[:100] = np.random.default_rng(0).integers(40, size=100)

    def fit(x, y):
        model = ml.LogisticRegression(n_classes=40)
        seen, keep = [], model._keep
        model._keep = lambda *given: (seen.append(given[2]), keep(*given))
        return model.fit(x, y).coef_, Tensor(seen[0])

    coef, factor = evaluate("replicated", fit, x, y)
    steps = coef / factor * 2**22
    assert np.abs(steps - np.rint(steps)).mean() > 0.1


def test_a_penalty_that_differs_between_the_parties_releases_nothing():
    def program(party):
        x, y = party.input("x", 0), party.input("y", 0)
        return ml.LogisticRegression(C=0.7 + 0.01 * party.id, max_iter=1).fit(x, y).coef_.reveal()

    inputs = [{"x": np.arange(8.0)[:, None], "y": np.arange(8) % 2}]
    with pytest.raises(mpcnet.DisagreementError, match=r"LogisticRegression\.fit"):
        run_program("emulated", program, inputs)
