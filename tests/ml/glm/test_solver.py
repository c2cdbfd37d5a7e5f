"""The solver on data that is hard for it, against scikit-learn."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import datasets, linear_model
from sklearn.preprocessing import scale
from support.runs import run_program

from mpcnet.ml import glm
from mpcnet.ml.glm import problem as sizes
from mpcnet.online import Tensor

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 4))
Y = (X @ [1, -2, 0.5, 0] + RANDOM.logistic(size=600) > 0).astype(int)
HOT = np.eye(3)[RANDOM.integers(3, size=600)]
COLLINEAR = scale(np.c_[X, X[:, 0], np.ones(600), HOT])
WINE = scale(datasets.load_wine().data), datasets.load_wine().target


def solved(x, y, setup="emulated", *, rows=None, C=1.0, iterations=None, options=(), **keys):
    """The outputs for the rows, the coefficients, and whether the fit failed."""
    classes = int(y.max()) + 1 if y.dtype == int else None
    problem = glm.Problem(
        rows or len(x), x.shape[1], classes, C=C, standardized=keys.pop("standardized", True)
    )

    def program(party):
        features, targets = party.input("x", 0), party.input("y", 1)
        solver = glm.Solver(problem, [features, targets if classes else targets[:, None]], **keys)
        coefficients, failed = solver.solve(iterations or problem.iterations)
        return Tensor(coefficients).reveal(), failed.reveal([0], "failed")

    inputs = [{"x": x}, {"y": y.astype(np.uint8) if classes else y}]
    weights, failed = run_program(setup, program, inputs, **dict(options)).results[0]
    return x @ weights[:, :-1].T + weights[:, -1], weights, bool(failed)


def compare(x, y, setup="emulated", within=1e-4, C=1.0, balanced=False, **keys):
    logits, _, failed = solved(x, y, setup, C=C, balanced=balanced, **keys)
    chances = expit(np.c_[-logits, logits]) if logits.shape[1] == 1 else softmax(logits, 1)
    exact = linear_model.LogisticRegression(
        C=C, solver="newton-cholesky", tol=1e-10, class_weight="balanced" if balanced else None
    )
    assert not failed
    np.testing.assert_allclose(chances, exact.fit(x, y).predict_proba(x), atol=within)


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
def test_separable_classes_and_collinear_columns(setup):
    compare(COLLINEAR, Y, setup)
    compare(COLLINEAR, (X[:, 0] > 0.3).astype(int), setup)
    compare(COLLINEAR, HOT.argmax(1), setup)


def test_a_step_that_goes_too_far_is_shortened():
    """Newton's method without a safeguard diverges on these heavy tails."""
    x, y = heavy_tails()
    design, weights = np.c_[x, np.ones(len(x))], np.zeros(x.shape[1] + 1)
    penalty = np.diag([*[0.01] * x.shape[1], 1e-9])
    for _ in range(30):
        chances = expit(design @ weights)
        hessian = design.T * chances * (1 - chances) @ design + penalty
        weights -= np.linalg.solve(hessian, design.T @ (chances - y) + penalty @ weights)
    assert np.abs(weights).max() > 1000
    compare(x, y, C=100)


def heavy_tails():
    random = np.random.default_rng(1462)
    x = scale(random.standard_t(1, size=(100, 5)))
    y = x @ random.normal(size=5) * 30 + random.logistic(size=100) > 3
    return x, (y ^ (np.arange(100) < 2)).astype(int)


def test_probabilities_far_in_the_tail_still_converge():
    x = scale(np.random.default_rng(1).normal(size=(150_000, 1)))
    compare(x, (np.arange(len(x)) < 2).astype(int), within=1e-6)


@pytest.mark.parametrize("C", [1e-6, 1e3])
def test_the_strongest_penalty_and_a_weak_one(C):
    compare(*WINE, C=C, within=5e-4)


def test_a_class_of_one_outlier_is_balanced():
    x, y = X.copy(), (np.arange(600) == 7).astype(int)
    x[7, 0] = 1e4
    compare(scale(x), y, balanced=True)
    compare(*WINE, "replicated", balanced=True)


def test_features_that_are_not_standardized():
    compare(X * [100, 1, 0.01, 20] + [0, 30, 0, -200], Y, standardized=False, within=5e-4)


@pytest.mark.parametrize(
    "options",
    [{"precision": 12}, {"precision": 24}, {"rounding": "nearest"}, {"guard": True}],
    ids=str,
)
def test_each_arithmetic_option(options):
    compare(WINE[0][::3, :4], WINE[1][::3], "replicated", 1e-3, options=options)


@pytest.mark.parametrize("balanced", [False, True])
def test_chunks_and_padding_change_nothing(monkeypatch, balanced):
    monkeypatch.setattr(sizes, "_WORDS_AT_ONCE", 1 << 15)
    assert glm.Problem(500, 13, 3).rows_at_once < 100
    compare(*WINE, rows=500, balanced=balanced)


@pytest.mark.parametrize("whitened", [True, False])
def test_lbfgs_reaches_the_optimum(monkeypatch, whitened):
    monkeypatch.setattr(sizes, "_MOST_DENSE", 0)
    monkeypatch.setattr(sizes, "_MOST_WHITENED", 100 * whitened)
    compare(*WINE, within=1e-3)
    compare(COLLINEAR, Y, "replicated", within=1e-3)


@pytest.mark.slow
def test_digits_have_too_many_coefficients_for_a_hessian():
    x, y = datasets.load_digits(return_X_y=True)
    assert not glm.Problem(*x.shape, 10).dense
    compare(scale(x), y, "replicated", 2e-3)


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
@pytest.mark.parametrize("C", [np.inf, 0.01])
def test_least_squares_on_collinear_columns_is_near_the_shortest_solution(setup, C):
    y = scale(COLLINEAR @ np.arange(9.0) + X[::-1, 0])
    exact = linear_model.Ridge(max(1 / C, 1e-6)).fit(COLLINEAR, y)
    outputs, weights, failed = solved(COLLINEAR, y, setup, C=C)
    assert not failed
    np.testing.assert_allclose(outputs[:, 0], exact.predict(COLLINEAR), atol=1e-4)
    np.testing.assert_allclose(weights[0, :-1], exact.coef_, atol=0.15)


def test_too_few_iterations_and_a_missing_optimum_are_failures():
    assert solved(COLLINEAR, Y, iterations=2)[2]
    assert solved(scale(X), (X[:, 0] + X[:, 1] > 0.3).astype(int), C=np.inf, iterations=12)[2]
