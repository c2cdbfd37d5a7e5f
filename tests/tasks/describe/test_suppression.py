"""What rests on few rows is not opened, and cannot be found by subtraction."""

import numpy as np
import pandas as pd
import pytest
from support.describing import describe, patients, tables_of, watch

from mpcnet.net import Channel, control
from mpcnet.online.fixed import Fixed

both_splits = pytest.mark.parametrize("split", ["columns", "rows"])


def of_counts(**counts):
    return np.repeat(list(counts), list(counts.values()))


@both_splits
def test_a_summary(tmp_path, split):
    line = np.arange(100) / 7
    columns = {
        "few": np.where(line < 1, line, np.nan),
        "three_gaps": np.where(np.arange(100) < 3, np.nan, line),
        "thirty": np.where(np.arange(100) < 30, line, np.nan),
        "one_rich": np.r_[np.zeros(99), 987.5],
        "calls": np.r_[np.zeros(8), np.ones(17), [np.nan] * 75],  # whose q25 is the minimum
        "level": np.r_[np.zeros(40), np.ones(60)],
    }
    found = describe(tmp_path, pd.DataFrame(columns), split, "summary")["summary"]
    shown = found.set_index("column").drop(columns="owner").notna()
    assert {name: " ".join(shown.columns[row]) for name, row in shown.iterrows()} == {
        "few": "",
        "three_gaps": "mean std q25 median q75",
        "thirty": "count missing mean std median",
        "one_rich": "count missing q25 median q75",
        "calls": "count missing median q75",
        "level": "count missing mean std q25 median q75",
    }


@both_splits
@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"a": 40, "b": 20, "c": 30, "rare": 3}, {"a": 40, "b": 0, "c": 30}),
        ({"a": 40, "b": 20, "c": 30, "": 9}, {"a": 40, "b": 0, "c": 30}),
        ({"a": 40, "b": 10, "rare": 9, "rarer": 1}, {"a": 40, "b": 10}),
    ],
)
def test_a_small_group_takes_the_next_with_it(tmp_path, split, counts, expected):
    frame = pd.DataFrame({"region": of_counts(**counts)}).assign(calls=lambda x: x.index / 3)
    found = describe(tmp_path, frame, split, {"group_by": "region", "mean": "calls"})
    found = found["group_by_region"].set_index("region")
    assert found["count"].fillna(0).to_dict() == expected
    assert list(found["mean_calls"].isna()) == list(found["count"].isna())


@both_splits
def test_a_mean_rests_on_its_own_rows(tmp_path, split):
    frame = pd.DataFrame({"region": of_counts(a=20, b=30, c=25), "calls": np.arange(75) / 3})
    frame["tiny"] = frame["calls"].where(frame.index >= 16)
    asked = {"group_by": "region", "mean": ["calls", "tiny"]}
    found = describe(tmp_path, frame, split, asked, {"correlation": ["calls", "tiny"]})
    assert found["group_by_region"].isna().sum().to_list() == [0, 0, 0, 2]
    assert found["group_by_region"]["mean_tiny"][1] == pytest.approx(34.5 / 3)
    frame["calls"] = frame["calls"].where(frame.index < 25)
    found = describe(tmp_path, frame, split, {"correlation": ["calls", "tiny"]})["correlation"]
    np.testing.assert_equal(found.iloc[:, 1:].to_numpy(), [[1, np.nan], [np.nan, 1]])


@pytest.mark.parametrize("seed", range(6))
def test_no_margin_gives_a_suppressed_cell_of_a_cross_table(tmp_path, seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(10, 30, (4, 3))
    counts.flat[rng.choice(12, seed // 2 + 1, replace=False)] = seed % 2 * 4
    cells = np.repeat(np.arange(12), counts.ravel())
    frame = pd.DataFrame({"region": cells // 3, "level": cells % 3})
    found = describe(tmp_path, frame, ["rows", "columns"][seed % 2], {"crosstab": list(frame)})
    found = found["crosstab_region_level"].to_numpy()[:, 1:]
    hidden = np.isnan(found)
    assert hidden[counts < 10].all()
    assert not hidden.all()
    np.testing.assert_equal(found[~hidden], counts[~hidden])
    rows, columns = np.nonzero(hidden)
    margins = np.vstack([np.eye(4)[rows].T, np.eye(3)[columns].T])
    for cell in np.eye(len(rows)):
        assert np.linalg.matrix_rank(np.vstack([margins, cell])) > np.linalg.matrix_rank(margins)


@both_splits
def test_a_rare_category_is_no_margin_less_the_shown_cells(tmp_path, split):
    frame = pd.DataFrame({"region": of_counts(a=50, b=40, c=60)})
    frame["level"] = np.where(frame.index < 5, "rare", np.where(frame.index % 3, "x", "y"))
    asked = [{"crosstab": list(frame)}, {"crosstab": list(frame)[::-1]}]
    found = describe(tmp_path, frame, split, *asked)
    table = found["crosstab_region_level"].set_index("region")
    assert table.count().to_dict() == {"x": 3, "y": 0}
    np.testing.assert_equal(found["crosstab_level_region"].iloc[:, 1:].to_numpy(), table.T.values)


@both_splits
def test_bins_and_points_rest_on_enough_events(tmp_path, split):
    frame = patients(300)
    frame["days"] += np.random.default_rng(0).random(300)
    survival = {"time": "days", "event": "died", "by": "arm"}
    asked = [{"kaplan_meier": survival | x} for x in ({}, {"times": [1, 100, 101, 5000]})]
    found = describe(tmp_path, frame, split, {"information_value": "died"}, *asked)
    bins = found["weight_of_evidence"]
    assert "(suppressed)" in set(bins["bin"])
    assert min(bins["events"].min(), (bins["count"] - bins["events"]).min()) >= 10
    assert not set(found["kaplan_meier"]["time"]) & set(frame["days"])
    for arm, points in found["kaplan_meier"].groupby("group"):
        deaths = frame["days"][(frame["arm"] == arm) & (frame["died"] == 1)]
        assert np.diff([0, *((deaths <= x).sum() for x in points["time"])]).min() >= 10
        assert points["at_risk"].min() >= 10
    assert list(found["kaplan_meier_2"]["survival"].notna()) == [False, True, False, False] * 3


@both_splits
def test_suppressed_cells_are_zeros_when_they_are_opened(tmp_path, monkeypatch, split):
    opened, disclose = [], Fixed.disclose

    def noting(x, to, what):
        opened.append((tuple(to), what, integers := disclose(x, to, what)))
        return integers

    monkeypatch.setattr(Fixed, "disclose", noting)
    statistics = [
        "summary",
        "correlation",
        {"group_by": "region", "mean": "tiny"},
        {"crosstab": ["arm", "level"]},
        {"information_value": "died"},
        {"kaplan_meier": {"time": "days", "event": "died", "by": "arm"}},
    ]
    watch(tmp_path, tables_of(patients(60), split), split, statistics, min_group=61)
    assert len(opened) > 30
    assert {to for to, what, _ in opened} == {(0,)}
    assert [what for _, what, x in opened if x is not None and x.any()] == []


@both_splits
def test_who_hears_which_names(tmp_path, monkeypatch, split):
    heard, publish, receive = [b""] * 3, Channel.publish, Channel.receive_public

    def note(channel, message):
        heard[channel.id] += control.pack(message)
        return message

    monkeypatch.setattr(Channel, "publish", lambda me, x: dict(note(me, [*publish(me, x).items()])))
    monkeypatch.setattr(Channel, "receive_public", lambda me, x: note(me, receive(me, x)))
    frame = patients(100)
    frame.loc[:2, "region"] = "leprosy colony"
    statistics = ["summary", {"group_by": "region"}, {"information_value": "died"}]
    run = watch(tmp_path, tables_of(frame, split), split, statistics, "replicated", to=[2])
    assert [bool(x.files) for x in run.results] == [False, False, True]
    assert b"north" in run.results[2].files["group_by_region.csv"]
    assert b"leprosy" not in b"".join([*heard, *run.results[2].files.values()])
    assert b"income" in heard[2]
    if split == "columns":
        assert [word for word in (b"income", b"north") if word in heard[1]] == []
