"""`coefficients.csv`, against statsmodels and lifelines."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from support.committed import run_committed
from support.jobs import run_training, write
from support.manual import local_on_threads
from support.regressions import (
    KINDS,
    cohort,
    design,
    deviations,
    expected,
    fitted,
    keys_of,
    labelled,
    owners,
    table,
)
from support.resuming import Small

from mpcnet.errors import ConfigError, ConvergenceError, InputError
from mpcnet.models import inference, linear
from mpcnet.net import Link
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.runtime.offline import offline_party

SLOW = pytest.mark.slow
FEATURES = ["age", "dose", "arm"]


def coefficients(*arguments, **options):
    return table(fitted(*arguments, **options)[0].files["coefficients.csv"])


def assert_close(found, plain, within=(1e-3, 1e-3)):
    estimates, errors = deviations(found, plain)
    assert estimates < within[0]
    assert errors < within[1]


def marked(found):
    return list(found.index[found.note == "not identified"])


def cases(kinds, quick):
    """Each kind on both splits, of which only these run by default."""
    return [
        pytest.param(kind, split, marks=[SLOW] * ((kind, split) not in quick))
        for kind in kinds
        for split in ("columns", "rows")
    ]


@pytest.mark.parametrize("split", ["columns", "rows"])
@pytest.mark.parametrize("kind", KINDS)
def test_units_from_a_millionth_to_a_trillion(tmp_path, kind, split):
    frame = cohort(kind)
    frame = frame.assign(age=frame.age * 1e8 + 1e12, dose=frame.dose * 1e-3 + 1e-4)
    found = coefficients(tmp_path, kind, frame, split=split)
    assert_close(found, expected(kind, frame))
    assert found.loc["arm_a"].dropna().tolist()[-2:] == [0, "reference"]
    assert ("intercept" in found.index) == (kind != "cox")


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        pytest.param(kind, setup, marks=[SLOW] * ((kind, setup) != ("logistic", "replicated")))
        for kind in KINDS
        for setup in ("replicated", "additive2", "additive3", "fantastic4", "ot2")
    ],
)
def test_what_is_opened_and_to_whom(tmp_path, kind, setup):
    frame = cohort(kind, 60)
    first, second, *_ = fitted(tmp_path, kind, frame, setup, reveal={"inference": [1]})
    assert_close(table(second.files["coefficients.csv"]), expected(kind, frame))
    assert "coefficients.csv" not in first.files
    opened = {x["what"].split(" (")[0]: list(x["to"]) for x in first.revealed}
    del opened["whether any value left the range"], opened[linear.CONVERGED]
    names = [inference.ESTIMATES, inference.ERRORS, inference.MARKS]
    assert opened == {name: [1] for name in names + [inference.FREEDOM] * (kind == "linear")}


@pytest.mark.parametrize("kind", ["logistic", "linear"])
def test_intervals_and_p_values(tmp_path, kind):
    frame = cohort(kind, 12 if kind == "linear" else 300)
    x = design(frame).assign(intercept=1.0)
    fit = sm.OLS(frame.y, x).fit() if kind == "linear" else sm.Logit(frame.y, x).fit(disp=0)
    found = coefficients(tmp_path, kind, frame).loc[x.columns]
    np.testing.assert_allclose(found[["ci_low", "ci_high"]], fit.conf_int(), rtol=1e-3)
    np.testing.assert_allclose(found.p_value, fit.pvalues, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "split"), cases(KINDS, [("linear", "rows"), ("logistic", "rows"), ("cox", "columns")])
)
def test_constant_empty_and_collinear_columns_are_marked(tmp_path, kind, split):
    frame, rng = cohort(kind), np.random.default_rng(1)
    frame = frame.assign(u=rng.integers(1990, 2020, len(frame)))
    given = frame.assign(v=2 * frame.u + 1000 * frame.dose, same=7.5, empty="", site="north")
    found = coefficients(tmp_path, kind, given, split=split, data={"missing": "mean"})
    assert marked(found) == ["dose", "u", "v", "same", "empty"]
    assert found.loc[marked(found), "estimate":"p_value"].isna().all(axis=None)
    assert_close(found, expected(kind, frame).drop(["dose", "u"]))


@pytest.mark.parametrize("kind", ["logistic", "linear"])
def test_a_year_and_its_square_are_identified(tmp_path, kind):
    years = np.random.default_rng(1).integers(1990, 2021, 300)
    frame = cohort(kind).assign(year=years, square=years**2)
    assert_close(coefficients(tmp_path, kind, frame), expected(kind, frame), (5e-3, 5e-3))


@pytest.mark.parametrize("rare", [False, True])
@pytest.mark.parametrize(
    ("kind", "split"),
    cases(["logistic", "poisson", "cox"], [("logistic", "columns"), ("poisson", "rows")]),
)
def test_a_category_with_no_event_is_marked_and_the_rest_is_right(tmp_path, kind, split, rare):
    frame = cohort(kind)
    spared = np.arange(len(frame)) % (100 if rare else 3) == 1
    given = frame.assign(arm=np.where(spared, "z", frame.arm), y=frame.y * ~spared)
    found = coefficients(tmp_path, kind, given, split=split)
    assert marked(found) == ["arm_z"]
    assert_close(found, expected(kind, frame[~spared]))


def test_a_reference_level_with_no_event_marks_all_that_is_compared_with_it(tmp_path):
    frame = cohort("logistic")
    found = coefficients(tmp_path, "logistic", frame.assign(y=frame.y * (frame.arm != "a")))
    assert marked(found) == ["arm_b", "arm_c", "intercept"]


def test_a_category_whose_events_all_come_first_is_marked(tmp_path):
    frame = cohort("cox")
    frame = frame.assign(t=np.where(frame.arm == "c", frame.t / 1000, frame.t))
    assert marked(coefficients(tmp_path, "cox", frame)) == ["arm_c"]


def test_separable_classes_are_an_error(tmp_path):
    frame = cohort("logistic", 600)
    with pytest.raises(ConvergenceError, match="the features tell the classes apart"):
        fitted(tmp_path, "logistic", frame.assign(y=1 * (frame.age > 60)))


def test_a_linear_model_with_no_degrees_of_freedom_is_marked(tmp_path):
    frame = cohort("linear", 3).drop(columns="arm")
    assert marked(coefficients(tmp_path, "linear", frame)) == ["age", "dose", "intercept"]


@pytest.mark.parametrize("kind", KINDS[:3])
def test_weights_are_variance_weights_and_a_row_without_any_does_not_count(tmp_path, kind):
    frame = cohort(kind, 80)
    frame["w"] = np.random.default_rng(1).gamma(2, 30, 80) * (np.arange(80) % 4 > 0)
    found = coefficients(tmp_path, kind, frame, split="rows")
    assert_close(found, expected(kind, frame[frame.w > 0]))


@pytest.mark.parametrize(
    ("rows", "level", "slope", "within"),
    [(300, 13, 0.05, 0.02), (3000, -6, 0.07, 1e-3), (300, 3, 0.2, 0.02)],
    ids=["millions", "rare", "wide"],
)
def test_counts_of_any_size(tmp_path, rows, level, slope, within):
    x = cohort("poisson", rows)[FEATURES[:2]]
    frame = labelled(x, "poisson", level + slope * (x.age - 60), np.random.default_rng(1))
    found = coefficients(tmp_path, "poisson", frame)
    assert_close(found, expected("poisson", frame), (within, 1e-3))


def test_a_rare_category_with_a_thousand_times_the_rate(tmp_path):
    x = cohort("poisson")[FEATURES].assign(arm=np.where(np.arange(300) % 100, "a", "z"))
    frame = labelled(x, "poisson", 7 * (x.arm == "z"), np.random.default_rng(1))
    assert_close(coefficients(tmp_path, "poisson", frame), expected("poisson", frame))


@pytest.mark.parametrize(
    "case", ["three times", pytest.param("few events", marks=SLOW), "large predictors"]
)
def test_hard_survival_data(tmp_path, case):
    frame, rng = cohort("cox"), np.random.default_rng(1)
    changes = {
        "three times": {"t": np.minimum(frame.t // 8, 2)},
        "few events": {"y": frame.y * (rng.random(300) < 0.08)},
        "large predictors": {"t": pd.Series(rng.exponential(np.exp(60 - frame.age))).rank()},
    }
    frame = frame.assign(**changes[case])
    assert_close(coefficients(tmp_path, "cox", frame), expected("cox", frame))


@pytest.mark.parametrize(("kind", "split"), cases(KINDS, [("cox", "columns")]))
def test_committed_tables(tmp_path, kind, split):
    frame = cohort(kind, 80)
    data = {"owners": [0, 1], "label": "y", **keys_of(frame, split)}
    job = {"task": "train", "data": data, "model": {"kind": kind}, "reveal": {"inference": [0]}}
    first, _ = run_committed(tmp_path, "emulated", owners(frame, split), **job).results
    assert_close(table(first.files["coefficients.csv"]), expected(kind, frame))
    assert "receipt.json" in first.files


def study_of(folder, kind, *arguments, **options):
    """Two shuffled tables, of which 5 rows each have no match. Also gives the matched rows."""
    study, frame = Small(folder, *arguments, **options), cohort(kind, 130)
    frame = frame.assign(id=[f"p{at}" for at in range(130)])
    first = ["id", "age", *(x for x in "ty" if x in frame)]
    write(folder / "table0", frame[first][:-5].sample(frac=1, random_state=0).to_dict("list"))
    write(folder / "table1", frame[["id", "dose", "arm"]][5:][::-1].to_dict("list"))
    data = {"owners": [0, 1], "split": "columns", "label": "y", "id": "id"}
    data |= {"time": "t"} if kind == "cox" else {}
    study.edit("job.yaml", data=data, model={"kind": kind}, train=None, reveal={"inference": [0]})
    return study, frame[5:-5].drop(columns="id")


def written(folder):
    (path,) = folder.glob("out/*/coefficients.csv")
    return table(path.read_bytes())


@SLOW
@pytest.mark.parametrize("protocol", [("replicated",), ("additive", "dealer")], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_mpcnet_local_on_shuffled_tables(tmp_path, kind, protocol):
    _, frame = study_of(tmp_path, kind, *protocol)
    local_on_threads(tmp_path)
    assert_close(written(tmp_path), expected(kind, frame))


@SLOW
@pytest.mark.parametrize("kind", KINDS)
def test_a_store_serves_a_run_on_fewer_rows_than_were_planned(tmp_path, kind):
    study, frame = study_of(tmp_path, kind, "additive", "dealer")
    assert not any(isinstance(each, Exception) for each in study.run(function=offline_party))
    material = study.finish(parties=[0, 1])["material"]
    assert (material["drawn"], material["made_on_the_fly"]) == (material["stocked"], 0)
    assert_close(written(tmp_path), expected(kind, frame))


@SLOW
@pytest.mark.parametrize("kind", ["poisson", "cox"])
def test_a_resumed_fit_has_the_same_result(tmp_path, kind):
    study, frame = study_of(tmp_path, kind, "additive", "ot", emulate=True)
    study.edit("job.yaml", train={"checkpoint_every": 2})
    study.crash(3)
    assert study.finish()["resumed_from"] == 2
    assert_close(written(tmp_path), expected(kind, frame))


@SLOW
@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_has_the_rounds_of_the_run(tmp_path, kind):
    study, _ = study_of(tmp_path, kind)
    frame = cohort(kind, 60)
    for party, own in enumerate(owners(frame, "columns")):
        write(tmp_path / f"table{party}", own["train"])
    data = {"owners": [0, 1], "label": "y", **keys_of(frame, "columns")}
    study.edit("job.yaml", data=data, reveal={"inference": [0], "metrics": [1]})
    assert plan_study(tmp_path, Link(), Sizes())["rounds"] == study.finish()["rounds"]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"model": {"penalty": "l2"}}, "model.penalty: clashes with reveal.inference"),
        ({"model": {"penalty": "l1"}}, "model.penalty: clashes with reveal.inference"),
        ({"model": {"C": 10}}, "model.C: clashes with reveal.inference"),
        ({"train": {"balanced": True}}, "train.balanced: clashes with reveal.inference"),
        ({"precision": 16}, "precision: clashes with reveal.inference"),
        ({"train": {"epochs": 3}}, "reveal.inference: is for Newton's method"),
        ({"model": {"kind": "boosted_trees"}}, "reveal.inference: needs `kind: logistic`"),
    ],
)
def test_settings_that_would_make_it_wrong_are_refused(tmp_path, job, message):
    with pytest.raises(ConfigError, match=message):
        fitted(tmp_path, "logistic", cohort("logistic", 20), **job)


def test_tables_that_it_cannot_take_are_refused(tmp_path):
    frame = cohort("logistic", 30)
    with pytest.raises(ConfigError, match="inference: takes two classes, and there are 3"):
        fitted(tmp_path, "logistic", frame.assign(y=np.arange(30) % 3))
    gaps = frame.assign(arm=np.where(np.arange(30) == 4, "", frame.arm))
    with pytest.raises(InputError, match="row 6, column 'arm': the category is missing"):
        fitted(tmp_path, "logistic", gaps, data={"missing": "mean"})
    wide = [{"train": (np.ones((30, 512)), frame.y.to_numpy())}]
    with pytest.raises(ConfigError, match="takes up to 512 coefficients, and the model has 513"):
        run_training(tmp_path, "emulated", wide, {"label": None}, reveal={"inference": [0]})
