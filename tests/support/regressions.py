"""Regression jobs on a data frame, and the same fits by statsmodels and lifelines."""

import io
import warnings

import numpy as np
import pandas as pd
from support.jobs import run_training

KINDS = ["logistic", "linear", "poisson", "cox"]


def cohort(kind, rows=300, seed=0):
    """Two columns of numbers, one of categories, and the label `y`, with times `t` for Cox."""
    rng = np.random.default_rng(seed)
    age, dose = rng.normal(60, 10, rows).round(1), rng.gamma(2, 1e-3, rows)
    arm = rng.choice(["a", "b", "c"], rows)
    frame = pd.DataFrame({"age": age, "dose": dose, "arm": arm})
    return labelled(frame, kind, (age - 60) / 20 - 200 * dose + 0.5 * (arm == "b"), rng)


def labelled(frame, kind, linear, rng):
    rows, linear = len(frame), np.asarray(linear)
    if kind == "cox":
        event, censoring = rng.exponential(np.exp(-linear)), rng.exponential(2, rows)
        return frame.assign(t=np.ceil(10 * np.minimum(event, censoring)), y=1 * (event < censoring))
    if kind == "poisson":
        return frame.assign(y=rng.poisson(np.exp(linear)))
    if kind == "linear":
        return frame.assign(y=linear + rng.normal(size=rows))
    return frame.assign(y=1 * (linear + rng.logistic(size=rows) > 0))


def owners(frame, split):
    """By columns, the first owner has the first column, the label, the times and the weights."""
    if split == "rows":
        parts = frame[: len(frame) // 3], frame[len(frame) // 3 :]
    else:
        first = [frame.columns[0], *(x for x in "tyw" if x in frame)]
        parts = frame[first], frame.drop(columns=first)
    return [{"train": part.to_dict("list")} for part in parts]


def keys_of(frame, split):
    named = {key: x for key, x in (("time", "t"), ("weight", "w")) if x in frame}
    return {"split": split, **named, **({"match": "position"} if split == "columns" else {})}


def fitted(folder, kind, frame, setup="emulated", split="columns", data=(), model=(), **job):
    """Each party's outcome."""
    job = {"reveal": {"inference": [0]}, "model": {"kind": kind, **dict(model)}, **job}
    return run_training(
        folder, setup, owners(frame, split), keys_of(frame, split) | dict(data), **job
    )


def table(content):
    """`coefficients.csv`, by the names that pandas gives to dummy columns."""
    found = pd.read_csv(io.BytesIO(content), dtype={"category": str})
    found.index = found["column"] + ("_" + found["category"]).fillna("")
    return found.assign(note=found["note"].fillna(""))


def design(frame):
    features = frame.drop(columns=[x for x in "tyw" if x in frame])
    return pd.get_dummies(features, drop_first=True, dtype=float)


def expected(kind, frame):
    """The plain fit's table. It is made on standardized columns, which its solvers need."""
    import statsmodels.api as sm
    from lifelines import CoxPHFitter

    x = design(frame)
    mean, spread = x.mean().to_numpy(), x.std().to_numpy()
    z, back = (x - mean) / spread, np.diag(1 / spread)
    with warnings.catch_warnings(action="ignore"):
        if kind == "cox":
            options = {"precision": 1e-10, "r_precision": 1e-14, "step_size": 0.5}
            fit = CoxPHFitter().fit(z.assign(t=frame.t, y=frame.y), "t", "y", fit_options=options)
            values, covariance, names = fit.params_, fit.variance_matrix_, x.columns
        else:
            z, weights = z.assign(intercept=1.0), frame.get("w", np.ones(len(frame)))
            family = sm.families.Poisson() if kind == "poisson" else sm.families.Binomial()
            if kind == "linear":
                fit = sm.WLS(frame.y, z, weights).fit()
            else:
                fit = sm.GLM(frame.y, z, family, var_weights=weights).fit(tol=1e-12)
            back = np.block([[back, np.zeros((len(mean), 1))], [-mean / spread, 1]])
            values, covariance, names = fit.params, fit.cov_params(), z.columns
    errors = np.sqrt(np.diag(back @ covariance.to_numpy() @ back.T))
    return pd.DataFrame({"estimate": back @ values.to_numpy(), "std_error": errors}, names)


def deviations(found, plain):
    """The largest of the estimates' in standard errors, and that of the standard errors."""
    found = found.loc[plain.index]
    off = (found.estimate - plain.estimate) / plain.std_error
    return np.abs(off.to_numpy()).max(), np.abs(
        (found.std_error / plain.std_error - 1).to_numpy()
    ).max()
