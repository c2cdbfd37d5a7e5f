"""The job, its errors, its files, its plan and its store."""

import json

import numpy as np
import pytest
import yaml
from support.describing import data_of, describe, patients, read, study_of, tables_of, watch
from support.manual import local_on_threads
from support.processes import mpcnet

from mpcnet.config.job_file import load_job
from mpcnet.errors import ConfigError
from mpcnet.net import Link
from mpcnet.observer import Observer
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.runtime.outputs import write_outputs
from mpcnet.tasks.committing import commit_party

FRAME = patients(120)
ALL = [
    "summary",
    "correlation",
    {"group_by": "region", "mean": "tiny"},
    {"crosstab": ["region", "level"]},
    {"information_value": "died"},
    {"kaplan_meier": {"time": "days", "event": "died", "by": "arm"}},
]
JOB = {"task": "describe", "statistics": ALL, "reveal": {"statistics": [0]}}


def job_of(folder, **changes):
    job = {"protocol": "replicated", "data": data_of("columns"), **JOB, **changes}
    (folder / "job.yaml").write_text(yaml.safe_dump({k: x for k, x in job.items() if x}))
    return load_job(folder / "job.yaml")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"statistics": None}, "statistics: is missing"),
        ({"reveal": None}, "reveal.statistics: is missing"),
        ({"statistics": ["sumary"]}, r"statistics\[0\]: .*did you mean summary"),
        ({"statistics": ["crosstab"]}, "needs its columns"),
        ({"statistics": [{"crosstab": ["a", "A"]}]}, "names a column twice"),
        ({"statistics": [{"mean": "a"}]}, "names no statistic"),
        ({"statistics": [{"summary": "a", "mean": "a"}]}, "needs `group_by`"),
        ({"statistics": [{"summary": "a", "group_by": "a"}]}, "clashes with summary"),
        ({"statistics": ["summary", {"group_by": "ID"}]}, r"\[1\]: 'ID' is data.id"),
        ({"commit": True}, "commit: cannot be true"),
        ({"workers": 2}, "workers: cannot be over 1"),
        ({"protocol": "paillier"}, "no statistics"),
        ({"model": {"kind": "linear"}}, "model: has no use with task describe"),
        ({"data": data_of("rows", missing="mean")}, "data.missing: has no use"),
        ({"data": data_of("rows", label="y")}, "data.label: has no use"),
        ({"task": "train"}, "statistics: has no use with task train"),
    ],
)
def test_a_job_that_is_refused(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        job_of(tmp_path, **changes)


def test_jobs_agree_by_their_meaning(tmp_path):
    spellings = [["summary", {"group_by": "A"}], [{"summary": None}, {"group_by": "a", "mean": []}]]
    others = [["summary", {"group_by": "b"}], ["correlation", {"group_by": "a"}]]
    terms = [job_of(tmp_path, statistics=x).terms() for x in (*spellings, *others)]
    assert [x == terms[0] for x in terms] == [True, True, False, False]


@pytest.mark.parametrize("split", ["columns", "rows"])
@pytest.mark.parametrize(
    ("statistic", "message"),
    [
        ({"summary": "incme"}, "no owner has a column 'incme'"),
        ({"correlation": ["income", "arm"]}, "'arm' holds categories"),
        ({"group_by": "tiny"}, "'tiny' has too many distinct values"),
        ({"information_value": "level"}, "'level' has other values than 0 and 1"),
        ({"information_value": "arm", "positive": "d"}, "'arm' never has the value"),
        ({"kaplan_meier": {"time": "tiny", "event": "died"}}, "'tiny' has a negative time"),
    ],
)
def test_a_column_that_does_not_fit(tmp_path, split, statistic, message):
    with pytest.raises(ConfigError, match=rf"statistics\[1\]: .*{message}"):
        describe(tmp_path, FRAME, split, "summary", statistic)


def test_an_owner_cannot_commit_to_its_table(tmp_path):
    study_of(tmp_path, tables_of(FRAME, "rows"), data=data_of("rows"), **JOB)
    with pytest.raises(ConfigError, match="task describe cannot be committed"):
        commit_party(0, tmp_path / "party0.yaml", tmp_path / "job.yaml", Observer())


def test_too_few_rows(tmp_path):
    with pytest.raises(ConfigError, match="min_rows: is 50, and the owners have in common 49"):
        describe(tmp_path, FRAME[:49], "columns", "summary")


def test_a_column_that_two_owners_have(tmp_path):
    tables = tables_of(FRAME[["income", "calls"]], "columns")
    tables[1] = tables[1].rename(columns={"calls": "Income"})
    statistics = [{"summary": ["lab.income", "Clinic.income"]}, "correlation"]
    job = JOB | {"data": data_of("columns"), "statistics": [{"summary": "income"}]}
    study = study_of(tmp_path, tables, **job)
    with pytest.raises(ConfigError, match=r"clinic and lab each have .* as in clinic\.income"):
        plan_study(tmp_path, Link(), Sizes())
    study.edit("job.yaml", statistics=statistics)
    local_on_threads(tmp_path)
    found, pairs = (
        read((study.output(0) / x).read_bytes()) for x in ("summary.csv", "correlation.csv")
    )
    assert list(pairs) == ["column", "clinic.income", "lab.Income"]
    assert list(found["owner"]) == [1, 0]
    np.testing.assert_allclose(found["mean"], FRAME[["calls", "income"]].mean())


def test_names_stay_text_and_make_safe_files(tmp_path):
    long = "é" * 200
    frame = FRAME[["arm"]].assign(**{"../a b": "=1+1", "..\\A:B": "x", long: "y", "@x": 0.5})
    asked = [{"group_by": name, "mean": "@x"} for name in list(frame)[1:4]]
    asked += [{"crosstab": ["arm", "../a b"]}, "correlation"]
    outcome = watch(tmp_path, tables_of(frame, "columns"), "columns", asked).results[0]
    assert list(outcome.files) == [table["file"] for table in outcome.report["tables"]]
    assert list(outcome.files)[:3] == [
        "group_by_.._a_b.csv",
        "group_by_.._A_B_2.csv",
        f"group_by_{long[:55]}.csv",
    ]
    cells = [x for file in outcome.files.values() for x in file.replace(b"\r\n", b",").split(b",")]
    assert {b"'=1+1", b"'@x"} <= set(cells)
    assert [cell for cell in cells if cell.startswith((b"=", b"@"))] == []


def test_earlier_tables_move_and_other_files_stay(tmp_path):
    out = tmp_path / "out"
    listed = [{"file": name} for name in ("group_by_a.csv", "../outside.csv", "gone.csv")]
    write_outputs(
        out, {"group_by_a.csv": b"", "report.json": json.dumps({"tables": listed}).encode()}
    )
    for path in (out / "group_by_mine.csv", tmp_path / "outside.csv"):
        path.touch()
    earlier = write_outputs(out, {"report.json": b"{}"})
    assert sorted(x.name for x in earlier.iterdir()) == ["group_by_a.csv", "report.json"]
    assert (out / "group_by_mine.csv").exists()
    assert (tmp_path / "outside.csv").exists()


@pytest.mark.parametrize("split", ["columns", pytest.param("rows", marks=pytest.mark.slow)])
def test_the_plan_is_that_of_the_run(tmp_path, split):
    study = study_of(tmp_path, tables_of(FRAME, split), data=data_of(split, max_rows=120), **JOB)
    plan = plan_study(tmp_path, Link(), Sizes())
    local_on_threads(tmp_path)
    reports = [study.report(party) for party in range(3)]
    assert (plan["rounds"], plan["revealed"]) == (reports[0]["rounds"], reports[0]["revealed"])
    assert plan["bytes_sent"] == pytest.approx(sum(x["bytes_sent"] for x in reports), rel=0.05)
    assert "fewer than 10 rows is suppressed" in str(plan["learnt"]["revealed"])
    assert ["tables" in report for report in reports] == [True, False, False]
    assert [x.name for x in study.output(1).glob("*.csv")] == []


@pytest.mark.parametrize("split", ["columns", "rows"])
def test_a_plan_with_tables_that_are_elsewhere(tmp_path, split):
    study_of(tmp_path, tables_of(FRAME, split), data=data_of(split), **JOB)
    for party in (1, 0):
        (tmp_path / f"table{party}.csv").unlink()
    with pytest.raises(ConfigError, match="give --rows"):
        plan_study(tmp_path, Link(), Sizes())
    plan = plan_study(tmp_path, Link(), Sizes.parse(rows=["500"], columns=["8"]))
    assert plan["rows"] == 500 * (1 + (split == "rows"))


@pytest.mark.slow
@pytest.mark.parametrize("split", ["columns", "rows"])
def test_a_store_serves_the_whole_run_though_fewer_rows_match(tmp_path, split):
    tables, job = tables_of(FRAME, split), {"data": data_of(split), **JOB}
    study = study_of(tmp_path, tables, ("additive", None, "dealer"), **job)
    assert mpcnet("local", "--offline", cwd=tmp_path).status == 0
    ended = study.local()
    assert "summary.csv" in ended.out, ended
    assert study.report(0)["material"]["made_on_the_fly"] == 0
    for name, expected in describe(tmp_path, FRAME, split, *ALL).items():
        found = read((study.output(0) / f"{name}.csv").read_bytes())
        assert list(found) == list(expected)
        np.testing.assert_allclose(*(x.select_dtypes("number") for x in (found, expected)), 1e-3)
