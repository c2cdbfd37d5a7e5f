"""The tables equal those of pandas and lifelines."""

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test
from scipy import stats
from support.describing import describe, patients, read, tables_of, watch

from mpcnet.tasks.describe import joint, log_rank, ranks

FRAME = patients()
SURVIVAL = {"time": "days", "event": "died", "by": "arm"}
ALL = [
    "summary",
    "correlation",
    {"group_by": "region", "mean": ["income", "tiny", "huge", "offset"]},
    {"crosstab": ["region", "level"]},
    {"information_value": "died"},
    {"kaplan_meier": SURVIVAL},
]
both_splits = pytest.mark.parametrize("split", ["columns", "rows"])


def close(found, expected, rtol=1e-5, atol=0):
    np.testing.assert_allclose(np.float64(found), np.float64(expected), rtol, atol)


def check_summary(found, frame):
    found, numbers = found.set_index("column"), frame.select_dtypes("number")
    assert sorted(found.index) == sorted(frame)
    assert found["count"].to_dict() == frame.count().to_dict()
    assert found["missing"].to_dict() == frame.isna().sum().to_dict()
    middle = numbers.median()  # about which pandas keeps all digits
    expected, found = (numbers - middle).describe().T, found.loc[numbers.columns]
    close(found["std"], expected["std"])
    for ours, theirs in {"mean": "mean", "q25": "25%", "median": "50%", "q75": "75%"}.items():
        close(found[ours], expected[theirs] + middle, 1e-9)


def check_correlation(found, frame):
    found = found.set_index("column")
    numbers = frame[found.index]
    assert list(found) == list(found.index)
    close(found, (numbers - numbers.median()).corr(), atol=1e-7)


def evidence(column, outcome):
    """Events and other rows by bin, and the information value."""
    if column.dtype.kind in "if":
        cuts = column.quantile(np.arange(1, 10) / 10, interpolation="lower")
        below_the_top = column[column < column.nlargest(10).min()].max()
        column = pd.cut(column, [-np.inf, *np.unique(cuts.clip(upper=below_the_top)), np.inf])
    counts = pd.crosstab(column.astype(str), outcome)
    shares = counts.replace(0, 0.5) / counts.sum()
    weights = np.log(shares[0] / shares[1])
    return counts.assign(weight=weights), ((shares[0] - shares[1]) * weights).sum()


def check_evidence(found, frame, outcome):
    values = found["information_value"].set_index("column")["information_value"]
    assert sorted(values.index) == sorted(set(frame) - {outcome})
    assert values.is_monotonic_decreasing
    for name, bins in found["weight_of_evidence"].groupby("column"):
        counts, value = evidence(frame[name], frame[outcome])
        close(values[name], value, 3e-4)
        assert (bins["count"].sum(), bins["events"].sum()) == (len(frame), frame[outcome].sum())
        for row in bins[bins["bin"] != "(suppressed)"].itertuples():
            if row.bin.startswith("(") and "," in row.bin:
                low, high = map(float, row.bin[1:-1].split(","))
                written = frame[name].map(lambda x: float(f"{x:.15g}"))
                inside = written.between(low, high, "right")
            else:
                inside = frame[name].fillna("(missing)") == row.bin
            assert (row.count, row.events) == (inside.sum(), frame[outcome][inside].sum())
            assert np.isclose(counts["weight"], row.weight_of_evidence, 1e-5).any()


def check_survival(found, frame, time="days", event="died", by="arm"):
    frame = frame.dropna(subset=[time, event, by])
    assert set(found["kaplan_meier"]["group"]) == set(frame[by])
    for group, points in found["kaplan_meier"].groupby("group"):
        rows = frame[frame[by] == group]
        fitted = KaplanMeierFitter().fit(rows[time], rows[event])
        close(points["survival"], fitted.survival_function_at_times(points["time"]))
        interval = fitted.confidence_interval_.reindex(points["time"], method="ffill")
        close(points[["ci_low", "ci_high"]], interval, 1e-4)
        assert list(points["at_risk"]) == [(rows[time] >= x).sum() for x in points["time"]]
    test = multivariate_logrank_test(frame[time], frame[by], frame[event])
    expected = [test.test_statistic, test.degrees_of_freedom, test.p_value]
    close(found["log_rank"].iloc[0], expected, 1e-4)


def check_all(found, frame):
    check_summary(found["summary"], frame)
    check_correlation(found["correlation"], frame)
    assert len(found["correlation"]) == 8
    groups, expected = found["group_by_region"].set_index("region"), frame.groupby("region")
    assert groups.pop("count").to_dict() == expected.size().to_dict()
    close(groups, expected[[x.removeprefix("mean_") for x in groups]].mean(), 1e-8)
    table = found["crosstab_region_level"].set_index("region").rename(columns=int)
    assert table.to_dict() == pd.crosstab(frame["region"], frame["level"]).to_dict()
    assert list(table) == [1, 2, 10]
    check_evidence(found, frame, "died")
    check_survival(found, frame)


@both_splits
@pytest.mark.parametrize(
    "setup",
    [
        "replicated",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("additive2", "ot2", "fantastic4")),
    ],
)
def test_all_statistics(tmp_path, split, setup):
    check_all(describe(tmp_path, FRAME, split, *ALL, setup=setup), FRAME)


@both_splits
def test_tables_that_are_shared_in_several_pieces(tmp_path, monkeypatch, split):
    for module in (joint, ranks):
        monkeypatch.setattr(module, "CELLS", 5000)
    check_all(describe(tmp_path, FRAME, split, *ALL), FRAME)


def test_owners_whose_rows_differ_in_number_size_and_gaps(tmp_path):
    frame = FRAME.sort_values("huge").assign(far=np.repeat([1e-9, 5.0, -1e14], [30, 369, 1]))
    frame["far"] *= np.random.default_rng(0).uniform(1, 2, 400)
    frame.iloc[:30, :2] = np.nan  # so the first owner cannot tell that one holds categories
    tables = [frame[:30], frame[30:399], frame[399:]]
    files = watch(tmp_path, tables, "rows", ALL[:2], "additive3").results[0].files
    check_summary(read(files["summary.csv"]), frame)
    check_correlation(read(files["correlation.csv"]), frame)


@both_splits
def test_constant_empty_and_disjoint_columns(tmp_path, split):
    rng, first = np.random.default_rng(0), np.arange(100) < 50
    frame = pd.DataFrame({"same": 0.1, "zero": 0.0, "none": np.nan, "x": rng.normal(size=100)})
    frame["calls"] = np.where(first, rng.normal(size=100), np.nan)
    frame["late"] = np.where(first, np.nan, frame["x"] ** 3)
    frame["level"] = np.where(first, 7.3, frame["x"])  # constant where `calls` has a value
    frame["huge"] = np.where(first, 0, 1e9)
    groups = {"group_by": "huge", "mean": ["huge", "none"]}
    found = describe(tmp_path, frame, split, "summary", "correlation", groups)
    check_summary(found["summary"], frame)
    check_correlation(found["correlation"], frame)
    close(found["group_by_huge"], [[0, 50, 0, np.nan], [1e9, 50, 1e9, np.nan]], 1e-12)


@pytest.mark.slow
@both_splits
def test_sums_of_money_over_a_million_rows(tmp_path, split):
    rng, rows = np.random.default_rng(0), 1_000_000
    frame = pd.DataFrame({"money": np.exp(rng.normal(12, 3, rows)).round(2)})
    frame["huge"] = (frame["money"] + rng.normal(5e9, 1e7, rows)).round(2)
    frame["level"] = (frame["money"] > 1e3) * 1 + (frame["money"] > 1e9)
    tables = tables_of(frame, split) if split == "rows" else [frame[["money"]], frame.iloc[:, 1:]]
    statistics = ["summary", "correlation", {"group_by": "level", "mean": ["money", "huge"]}]
    data = {} if split == "rows" else {"id": None, "match": "position"}
    files = watch(tmp_path, tables, split, statistics, **data).results[0].files
    check_summary(read(files["summary.csv"]), frame)
    close(read(files["correlation.csv"]).set_index("column"), frame.corr(), 1e-4)
    close(read(files["group_by_level.csv"]).iloc[:, 2:], frame.groupby("level").mean(), 1e-5)


@both_splits
def test_empty_cells_count_half_and_a_common_value_has_its_own_bin(tmp_path, split):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"x": rng.normal(size=600), "calls": (rng.random(600) < 0.95) * 1})
    frame["died"] = (frame["x"] + frame["calls"] + rng.normal(0, 0.5, 600) > 1) * 1
    assert (evidence(frame["x"], frame["died"])[0] == 0).any(axis=None)
    words = frame.assign(died=frame["died"].map({0: "good", 1: "bad"}))
    found = describe(tmp_path, words, split, {"information_value": "died", "positive": "Bad"})
    check_evidence(found, frame, "died")
    assert found["information_value"]["information_value"].min() > 0.01


@both_splits
def test_survival_with_many_ties_groups_and_gaps(tmp_path, split):
    rng = np.random.default_rng(2)
    frame = pd.DataFrame({"arm": rng.integers(0, 7, 700), "died": (rng.random(700) < 0.8) * 1.0})
    frame["days"] = rng.geometric(0.1 + frame["arm"] / 50) / 10
    frame = frame.mask(rng.random(frame.shape) < 0.03)
    check_survival(describe(tmp_path, frame, split, {"kaplan_meier": SURVIVAL}), frame)


def test_a_group_that_is_never_at_risk_with_an_event_adds_no_degree_of_freedom(tmp_path):
    early = FRAME["arm"] == "b"
    frame = FRAME.assign(days=(FRAME["days"] + 1).mask(early, 0), died=FRAME["died"].mask(early, 0))
    found = describe(tmp_path, frame, "rows", {"kaplan_meier": SURVIVAL})
    check_survival(found, frame[~early])


def test_a_whole_curve_where_single_rows_may_show(tmp_path):
    frame = FRAME.assign(days=FRAME["days"] // 25, died=FRAME["died"] | (FRAME["days"] > 500))
    asked = {"kaplan_meier": {"time": "days", "event": "died"}}
    found = describe(tmp_path, frame, "columns", asked, min_group=1)
    fitted = KaplanMeierFitter().fit(frame["days"], frame["died"])
    steps = fitted.event_table["observed"] > 0
    assert list(found) == ["kaplan_meier"]
    close(found["kaplan_meier"]["time"], fitted.timeline[steps])
    close(found["kaplan_meier"]["survival"], fitted.survival_function_[steps].iloc[:, 0])
    assert found["kaplan_meier"]["survival"].iloc[-1] == 0


@pytest.mark.parametrize("freedom", [1, 2, 5, 40, 999])
def test_p_values(freedom):
    values = [0, 1e-3, freedom, 1.5 * freedom + 300]
    close([log_rank.p_value(x, freedom) for x in values], stats.chi2.sf(values, freedom), 1e-9)
