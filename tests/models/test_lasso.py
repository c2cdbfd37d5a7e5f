"""`penalty: l1`, against scikit-learn, statsmodels and the conditions for an optimum."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import statsmodels.api as sm
from scipy.special import expit
from sklearn import datasets, linear_model
from sklearn.preprocessing import scale
from support.regressions import cohort, fitted
from support.runs import setups

DIABETES = datasets.load_diabetes(return_X_y=True, scaled=False)
CANCER = datasets.load_breast_cancer(return_X_y=True)


def lasso(folder, kind, x, y, C, setup="emulated", split="columns", **more):
    """The weights on the standardized features, and the outputs."""
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y, **more)
    job = {"model": {"penalty": "l1", "C": C}, "reveal": {"model": [0]}}
    first, *_ = fitted(folder, kind, frame, setup, split, **job)
    model = safetensors.numpy.load(first.files["model.safetensors"])
    return model["weight"] * x.std(0), x @ model["weight"].T + model.get("bias", 0)


def assert_same(found, exact, within):
    assert 0 < np.count_nonzero(exact) < exact.size
    np.testing.assert_array_equal(found == 0, np.atleast_2d(exact) == 0)
    np.testing.assert_allclose(found, np.atleast_2d(exact), atol=within)


def assert_optimal(weights, pulls):
    """`pulls` is C times the gradient of the log-likelihood."""
    kept = weights != 0
    assert 0 < kept.sum() < len(kept)
    np.testing.assert_allclose(pulls[kept], np.sign(weights[kept]), atol=5e-3)
    assert np.abs(pulls[~kept]).max() < 1.001


@setups(["emulated", "replicated", "additive2"], ["replicated", "additive2"])
@pytest.mark.parametrize("split", ["columns", "rows"])
def test_least_squares(tmp_path, setup, split):
    x, y = DIABETES
    exact = linear_model.Lasso(1 / (0.001 * len(x)), tol=1e-12).fit(scale(x), y)
    assert_same(lasso(tmp_path, "linear", x, y, 0.001, setup, split)[0], exact.coef_, 5e-3)


def test_row_weights(tmp_path):
    (x, y), w = DIABETES, np.random.default_rng(0).gamma(2, 5, 442)
    exact = linear_model.Lasso(1 / (1e-4 * w.sum()), tol=1e-12).fit(scale(x), y, w)
    assert_same(lasso(tmp_path, "linear", x, y, 1e-4, w=w)[0], exact.coef_, 5e-3)


@pytest.mark.parametrize("C", [0.01, 1, pytest.param(10, marks=pytest.mark.slow)])
def test_correlated_features_meet_the_conditions_for_an_optimum(tmp_path, C):
    x, y = CANCER
    (weights,), logits = lasso(tmp_path, "logistic", x, y, C)
    assert_optimal(weights, C * scale(x).T @ (y - expit(logits[:, 0])))


def test_several_classes(tmp_path):
    x, y = datasets.load_wine(return_X_y=True)
    exact = linear_model.LogisticRegression(
        C=0.1, l1_ratio=1, solver="saga", tol=1e-8, max_iter=10_000, random_state=0
    )
    assert_same(lasso(tmp_path, "logistic", x, y, 0.1)[0], exact.fit(scale(x), y).coef_, 1e-3)


@pytest.mark.parametrize("kind", ["poisson", "cox"])
def test_the_other_families(tmp_path, kind):
    frame = cohort(kind, 120)
    x = np.c_[frame.age, frame.dose, np.random.default_rng(1).normal(size=(120, 3))]
    (weights,), outputs = lasso(tmp_path, kind, x, frame.y, 0.08, **frame.filter(["t"]))
    if kind == "cox":
        pulls = sm.PHReg(frame.t, scale(x), frame.y, ties="efron").score(weights)
    else:
        pulls = scale(x).T @ (frame.y - np.exp(outputs[:, 0]))
    assert_optimal(weights, 0.08 * pulls)
