"""Files that unpack to more than fits. Each is read under a limit, in case the guard fails."""

import gzip
import os
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest
from support.processes import COMMAND, Study, run

from mpcnet.data import file_memory
from mpcnet.data.arrays import read_input
from mpcnet.errors import InputError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="`ulimit -v` needs Linux")

READ = """
import sys
from pathlib import Path
from mpcnet.errors import Error
from mpcnet.data.arrays import read_input
for name in sys.argv[1:]:
    try:
        print(read_input(Path(name)).tolist())
    except Error as error:
        print(error.status, error)
"""
# Python runs this as it starts. It answers the call as macOS does.
LIKE_MACOS = """
import resource
def setrlimit(kind, limits, real=resource.setrlimit):
    if kind == resource.RLIMIT_DATA:
        raise ValueError("current limit exceeds maximum limit")
    real(kind, limits)
resource.setrlimit = setrlimit
"""


def limited(limit, command, folder, **options):
    script = f'ulimit -c 0 && ulimit {limit} && exec "$@"'
    env = os.environ | {"POLARS_MAX_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    return run(["sh", "-c", script, "sh", *command], folder, env=env, **options)


def constant_parquet(path, rows, columns):
    cells = (pl.repeat(1.0, rows).alias(f"c{column}") for column in range(columns))
    pl.LazyFrame().select(cells).sink_parquet(path)


def repeating_workbook(path, letters, rows):
    openpyxl.Workbook().save(clean := path.with_name("clean.xlsx"))
    with zipfile.ZipFile(clean) as parts, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as book:
        for name in (x for x in parts.namelist() if "sheet1" not in x and "shared" not in x):
            book.writestr(name, parts.read(name))
        cells = '<row><c t="s"><v>0</v></c></row>' * rows
        sheet = f"<worksheet><sheetData>{cells}</sheetData></worksheet>"
        book.writestr("xl/worksheets/sheet1.xml", sheet)
        book.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'x' * letters}</t></si></sst>")


def test_a_small_workbook_that_would_take_gigabytes_is_refused_on_any_machine(tmp_path):
    repeating_workbook(tmp_path / "t.xlsx", 10**6, 1300)
    ended = limited("-v 4000000", [sys.executable, "-c", READ, "t.xlsx"], tmp_path)
    assert (ended.status, ended.err) == (0, "")
    assert ended.out.startswith("2 t.xlsx would take about")
    assert "5,000 times its size" in ended.out


@pytest.mark.parametrize("limit", ["-v 1300000", pytest.param("-d 700000", marks=pytest.mark.slow)])
def test_every_format_heeds_the_limits_of_the_process(tmp_path, limit):
    constant_parquet(tmp_path / "t.parquet", 2_000_000, 10)
    repeating_workbook(tmp_path / "t.xlsx", 10**6, 140)
    with (tmp_path / "t.npy").open("wb") as file:
        file.truncate(10**9)
    (tmp_path / "small.csv").write_text("1,2\n")
    names = ["t.parquet", "t.xlsx", "t.npy"]
    ended = limited(limit, [sys.executable, "-c", READ, *names, "small.csv"], tmp_path)
    assert (ended.status, ended.err) == (0, "")
    *refusals, small = ended.out.splitlines()
    assert [x.split(" needs about")[0] for x in refusals] == [f"2 reading {x}" for x in names]
    assert small == "[[1.0, 2.0]]"


@pytest.mark.parametrize("ending", ["csv", "csv.gz", "tsv", "xlsx", "parquet", "npy", "npz"])
def test_all_formats_pass_the_same_guard(tmp_path, monkeypatch, ending):
    path = tmp_path / f"t.{ending}"
    path.write_bytes(gzip.compress(b"1\n") if ending == "csv.gz" else b"1\n")
    monkeypatch.setattr(file_memory, "MAX_ANY_FILE", 0)
    monkeypatch.setattr(file_memory, "MAX_EXPANSION", 0)
    with pytest.raises(InputError, match="0 times its size"):
        read_input(path)


def test_a_long_parquet_file_is_whole_across_its_slices(tmp_path):
    values = np.random.default_rng(0).normal(size=(250_100, 2))  # a slice has 500,000 cells
    pl.DataFrame(values, ["a", "b"]).write_parquet(tmp_path / "t.parquet")
    assert np.array_equal(read_input(tmp_path / "t.parquet"), values)


@pytest.fixture
def like_macos(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(LIKE_MACOS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def test_parquet_is_read_where_the_system_rejects_a_limit_on_data(tmp_path, like_macos):
    pl.DataFrame({"a": ["1", "2"]}).write_parquet(tmp_path / "t.parquet")
    assert read_input(tmp_path / "t.parquet").tolist() == [[1], [2]]


@pytest.mark.slow
def test_the_trial_is_still_bounded_there(tmp_path, like_macos):
    """The sheet has 65,536 rows of 400 cells, which take 800 MB."""
    text_at = struct.Struct("<4H")  # a record's type and length, and its cell's row and column
    content = (Path(__file__).parent / "fixtures/table.xls").read_bytes()
    far = content.replace(text_at.pack(253, 10, 2, 1), text_at.pack(253, 10, 65535, 400))
    (tmp_path / "t.xls").write_bytes(far)
    code = "import mpcnet.data.tables.unpacking as x\n"
    code += "print(x.text_bytes('xls', open(0, 'rb').read(), 0))"
    with (tmp_path / "t.xls").open() as file:
        ended = limited("-v 4000000", [sys.executable, "-c", code], tmp_path, stdin=file)
    assert ended.out == "None\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx"])
def test_a_party_exits_with_2_under_a_limit_of_4_gb(tmp_path, name):
    if name == "t.parquet":
        constant_parquet(tmp_path / name, 1_890_000, 100)
    else:
        repeating_workbook(tmp_path / name, 32_000, 40_000)
    Study(tmp_path).edit("party0.yaml", inputs={"train": name}, timeout=1)
    limited("-v 4000000", [*COMMAND, "party", "--id", 0], tmp_path).failed_with(2, name, "memory")
