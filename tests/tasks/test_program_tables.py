"""Programs on the owners' tables."""

import io

import numpy as np
import pandas as pd
import pytest
from support.describing import data_of, inputs_of, patients, study_of, tables_of
from support.jobs import run_job
from support.manual import local_on_threads
from support.runs import run_program

from mpcnet.errors import ConfigError, DisagreementError, InputError
from mpcnet.net import Link
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study

FRAME = patients(60).assign(seen=pd.date_range("2020-02-01", periods=60).strftime("%Y-%m-%d"))
BY_ID = FRAME.loc[sorted(FRAME.index, key=str)]
SOURCE = "import numpy as np\n\ndef f(party):\n    return [x.reveal() for x in [{}]]\n"


def shown(folder, tensors, split="columns", setup="emulated", frame=FRAME, **data):
    (folder / "p.py").write_text(SOURCE.format(tensors))
    job = {"task": "program", "program": "p.py:f", "data": data_of(split, **data)}
    outcome = run_job(folder, setup, inputs_of(tables_of(frame, split)), **job)[0]
    assert outcome.report == {"rows": len(frame)}
    return list(np.load(io.BytesIO(outcome.files["result.npz"])).values())


def test_columns_of_every_kind_on_the_matched_rows(tmp_path):
    tensors = (
        "party.table(0, ['Seen', 'days', 'income']), party.table(1, 'huge', bound=1e12), "
        "party.table(1, 'tiny', bound=1e-5), party.table(0, 'region'), party.table(1, ['arm'])"
    )
    frame = FRAME.assign(huge=FRAME["huge"] / 8)
    found = shown(tmp_path, tensors, setup="replicated", frame=frame, missing="mean")
    filled = BY_ID.fillna(BY_ID[["income", "tiny"]].mean())
    days = (pd.to_datetime(BY_ID["seen"]) - pd.Timestamp(0)).dt.days
    np.testing.assert_allclose(found[0], np.c_[days, filled[["days", "income"]]], atol=1e-6, rtol=0)
    np.testing.assert_allclose(found[1], BY_ID["huge"] / 8)
    np.testing.assert_allclose(found[2], filled["tiny"], atol=1e-10)
    np.testing.assert_equal(found[3], BY_ID["region"].astype("category").cat.codes.values)
    np.testing.assert_equal(found[4], BY_ID["arm"].astype("category").cat.codes.values[:, None])
    assert [x.dtype.kind for x in found] == list("fffii")


def test_by_rows_each_owner_gives_its_own_with_common_codes(tmp_path):
    frame = FRAME.assign(arm=["b", "a", "c", "a"] * 15)
    tensors = (
        "party.table(1, ['days', 'income']), party.table(0, 'arm'), "
        "party.table(1, 'arm') == party.categories(0, 'arm').index('a')"
    )
    numbers, codes, flags = shown(tmp_path, tensors, "rows", "replicated", frame, missing=-1)
    np.testing.assert_allclose(numbers, FRAME[["days", "income"]][1::2].fillna(-1), atol=1e-6)
    assert (list(codes), flags.all()) == ([1, 2] * 15, True)


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        ("party.table(0, 'calls')", ConfigError, r"line 4: party 0 .*has no column 'calls'"),
        ("party.table(0, 'id')", ConfigError, "is data.id"),
        ("party.table(2, 'days')", ConfigError, "not among data.owners"),
        ("party.table(0, [])", ConfigError, "takes a column's name"),
        ("party.table(1, ['calls', 'arm'])", ConfigError, "'arm' holds categories"),
        ("party.categories(1, 'calls')", ConfigError, "'calls' holds numbers"),
        ("party.table(0, 'income')", InputError, r"row \d+, column 'income': the value is missing"),
        ("party.table(0, 'region')", InputError, "the value is missing"),
        ("party.table(1, 'huge')", InputError, "beyond ±2,097,152; give .* a larger `bound`"),
        ("party.table(1, ['calls', 'tiny'])", InputError, "'tiny': the values are so small"),
        ("party.table(0, ['days', 'seen'][party.id % 2])", DisagreementError, "operand"),
    ],
)
def test_what_is_refused(tmp_path, tensor, error, message):
    with pytest.raises(error, match=message):
        shown(tmp_path, tensor, frame=FRAME.fillna({"tiny": 0}))


def test_a_table_needs_a_data_section():
    with pytest.raises(ConfigError, match="need a job with a `data` section"):
        run_program("emulated", lambda party: party.table(0, "x"))


def test_the_plan_of_a_program_with_tables_and_another_input(tmp_path):
    tensors = "party.table(0, 'days') @ party.table(1, ['calls', 'level']) * party.input('w', 2)"
    job = {"task": "program", "program": "p.py:f", "data": data_of("columns", max_rows=60)}
    study = study_of(tmp_path, tables_of(FRAME, "columns"), **job)
    (tmp_path / "p.py").write_text(SOURCE.format(tensors))
    np.save(tmp_path / "w.npy", [1.0, -2.0])
    study.edit("party2.yaml", inputs={"w": "w.npy"})
    local_on_threads(tmp_path)
    expected = FRAME["days"] @ FRAME[["calls", "level"]] * [1, -2]
    np.testing.assert_allclose(np.load(study.output(2) / "result.npz")["arr_0"], expected)
    assert plan_study(tmp_path, Link(), Sizes())["rounds"] == study.report(0)["rounds"]
    (tmp_path / "table1.csv").unlink()
    plan = plan_study(tmp_path, Link(), Sizes.parse(columns=["1=6"]))
    assert (plan["rounds"], plan["complete"]) == (study.report(0)["rounds"], True)
