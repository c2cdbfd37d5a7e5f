"""Workbooks, Parquet files and stated encodings give what the clean CSV file gives."""

import datetime
import gzip
import struct
import zipfile
from decimal import Decimal
from pathlib import Path

import openpyxl
import polars as pl
import pytest

from mpcnet.config.data_section import Data
from mpcnet.config.party_file import load_party
from mpcnet.config.table_options import Reading
from mpcnet.data.arrays import read_input
from mpcnet.data.tables import table_file
from mpcnet.data.tables.reader import read_table
from mpcnet.data.tables.texts import read_texts
from mpcnet.errors import ConfigError, InputError, OutOfMemoryError
from mpcnet.kernels import memory

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = [
    ["id", "y", "size", "town"],
    [7, True, 1e-12, "Zürich; a, b"],
    [123456789012345, False, 0.1234567890123, 'the "big"\none'],
    [-3, True, 1.234, "Zürich; a, b"],
]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        page = book.create_sheet(name)
        page.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            page.append(row)
    book.save(path)
    return path


def frame(rows=ROWS):
    return pl.DataFrame(rows[1:], schema=rows[0], orient="row")


def read(path, **stated):
    return read_table(path, id_column="id", label="y", reading=Reading(**stated), kinds={})


def check(table):
    assert table.ids == ["7", "123456789012345", "-3"]
    assert table.labels.tolist() == ["true", "false", "true"]
    assert table.features.tolist() == [[1e-12, 0], [0.1234567890123, 1], [1.234, 0]]
    assert table.spellings == {"town": ["Zürich; a, b", 'the "big"\none']}


def test_a_workbook_with_a_title_and_margins_keeps_every_digit(tmp_path):
    rows = [[], ["Survey 2024"], [], *([None, *row] for row in ROWS)]
    table = read(workbook(tmp_path / "t.XLSX", empty=[], data=rows, hidden=[[1]]))
    check(table)
    assert table.lines.tolist() == [5, 6, 7]


def test_text_and_dates_in_a_workbook_stay_what_they_show(tmp_path):
    rows = [["id", "x"], ["007", "2.50"], [datetime.date(2024, 1, 31), 3], ["7.0", 4.0]]
    table = read(workbook(tmp_path / "t.xlsx", data=rows))
    assert (table.ids, table.features.tolist()) == (["007", "2024-01-31", "7.0"], [[2.5], [3], [4]])


def test_one_of_several_sheets_has_the_jobs_columns_or_must_be_named(tmp_path):
    path = workbook(tmp_path / "t.xlsx", notes=[["see data"]], Data=ROWS)
    check(read(path))
    workbook(path, notes=[["ID", "the patient"]], Data=ROWS)
    check(read(path, sheet="data"))
    with pytest.raises(InputError, match="has several sheets; name one of 'notes', 'Data'"):
        read(path)
    with pytest.raises(InputError, match="has no sheet 'other'; name one of 'notes', 'Data'"):
        read(path, sheet="other")
    with pytest.raises(InputError, match="is it empty"):
        read(workbook(path, a=[], b=[]))


@pytest.mark.parametrize("kind", [pl.Int64, pl.Float64, pl.String, pl.Decimal(20, 2)])
def test_parquet_ids_have_no_decimals_and_pandas_index_is_left_out(tmp_path, kind):
    columns = pl.col("id").cast(kind), pl.col("town").cast(pl.Categorical)
    frame().with_columns(*columns, __index_level_0__=5).write_parquet(tmp_path / "t.parquet")
    check(read(tmp_path / "t.parquet"))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (datetime.time(8), "row 2, column 'c': a date or time"),
        (None, "row 2, column 'c': the cell is empty"),
        ([1, 2], "column 'c': holds neither numbers nor text"),
        (b"\xff", "column 'c': holds neither numbers nor text"),
    ],
)
def test_a_parquet_column_that_is_no_feature_is_named(tmp_path, value, message):
    frame().with_columns(c=pl.Series([value] * 3)).write_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(InputError, match=message):
        read(path)
    check(read(path, ignore="C"))


def test_a_period_of_pandas_is_named_or_ignored():
    """pandas wrote the fixture. Its column `month` has the type period[M]."""
    with pytest.raises(InputError, match="column 'month': holds neither numbers nor text"):
        read(FIXTURES / "period.parquet")
    table = read(FIXTURES / "period.parquet", ignore="month")
    assert (table.ids, table.features.tolist()) == (["7", "8"], [[1.5], [-2.25]])


def test_typed_dates_and_numbers_need_no_statement(tmp_path):
    days = [datetime.date(1970, 1, 3), datetime.date(1970, 2, 1)]
    times = [datetime.datetime(1970, 1, 2, 6), datetime.datetime(1970, 1, 1)]
    weights = [Decimal("83.020"), Decimal("950.000")]
    rows = [["id", "day", "time", "weight", "size"]]
    rows += map(list, zip([1, 2], days, times, weights, [1.234, 950.0], strict=True))
    frame(rows).write_parquet(tmp_path / "t.parquet")
    for path in (tmp_path / "t.parquet", workbook(tmp_path / "t.xlsx", data=rows)):
        assert read(path).features.tolist() == [[2, 1.25, 83.02, 1.234], [31, 0, 950, 950]]


def test_a_workbooks_number_is_never_taken_for_thousands(tmp_path):
    path = workbook(tmp_path / "t.xlsx", data=[["id", "a", "b"], [1, 1.234, "0,5"]])
    for stated in ({}, {"decimal": "comma"}):
        with pytest.raises(InputError, match=r"row 2, .* is written for a decimal"):
            read(path, **stated)
    workbook(path, data=[["id", "a"], [1, "83.020"], [2, "950"]])
    with pytest.raises(InputError, match="may mark decimals or thousands"):
        read(path)
    assert read(path, decimal="comma").features.tolist() == [[83020], [950]]


def test_a_gzipped_table_is_read_within_the_limit(tmp_path, monkeypatch):
    packed = gzip.compress(frame().write_csv().encode() + b"\n" * 5000)
    (path := tmp_path / "t.CSV.gz").write_bytes(packed)
    check(read(path))
    assert party_file(tmp_path, "{path: t.csv.gz, ignore: a}").reading("train").ignore == ("a",)
    (tmp_path / "m.tsv.gz").write_bytes(gzip.compress(b"1\t2\n"))
    assert read_input(tmp_path / "m.tsv.gz").tolist() == [[1, 2]]
    with monkeypatch.context() as patch:
        patch.setattr(table_file, "MAX_BYTES", 1000)
        with pytest.raises(InputError, match=r"t\.CSV\.gz is over the limit of .* unpacked"):
            read(path)
    for content in (packed[:-9], packed[:20] + packed[30:], b"id,y\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged or no gzip file"):
            read(path)


@pytest.mark.parametrize("encoding", ["cp1252", "UTF-16", "utf-16-le", "gb18030", "UTF8"])
def test_an_encoding_is_stated_and_never_guessed(tmp_path, encoding):
    (path := tmp_path / "t.csv").write_text(frame().write_csv(), encoding)
    check(read(path, encoding=encoding))
    with pytest.raises(InputError, match=r"is not ascii text|NUL bytes"):
        read(path, encoding="ascii")
    if encoding != "UTF8":
        with pytest.raises(InputError, match="state its encoding"):
            read(path)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_a_damaged_or_huge_file_is_refused(tmp_path, monkeypatch, name):
    workbook(tmp_path / "t.xlsx", data=ROWS)
    frame().write_parquet(tmp_path / "t.parquet")
    whole = (path := tmp_path / name).read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(table_file, "MAX_CONVERTED_CELLS", 11)
        with pytest.raises(InputError, match="over the limit of 11 cells"):
            read(path)
    for content in (b"", b"id,y\n1,2\n", whole[:-30], whole[:60] + whole[300:]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="is damaged"):
            read(path)


@pytest.mark.parametrize(
    "far",
    [
        '<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>',
        '<row r="1048575"/><row>' + "<c/>" * 16383 + '<c t="inlineStr"><is><t>a</t></is></c></row>',
    ],
    ids=["placed", "counted"],
)
def test_a_stray_value_far_out_in_a_sheet_is_refused_before_loading(tmp_path, far):
    def with_row(row):
        with (
            zipfile.ZipFile(workbook(tmp_path / "clean.xlsx", data=ROWS)) as clean,
            zipfile.ZipFile(tmp_path / "t.xlsx", "w") as changed,
        ):
            for name in clean.namelist():
                part = clean.read(name).replace(b"</sheetData>", f"{row}</sheetData>".encode())
                changed.writestr(name, part)
        return tmp_path / "t.xlsx"

    with pytest.raises(InputError, match=r"row 1,048,576 and column 16,384, .* stray value"):
        read(with_row(far))
    check(read(with_row('<row r="1048576"><c r="XFD1048576" s="0"/></row>')))  # a format alone


def test_a_shared_text_counts_in_every_cell_of_a_workbook(tmp_path):
    """openpyxl may write texts inline, so these parts are written out."""

    def repeated(count):
        cells = '<row><c t="s"><v>0</v></c></row>' + '<row><c t="s"><v>1</v></c></row>' * count
        with (
            zipfile.ZipFile(workbook(tmp_path / "clean.xlsx", data=[])) as clean,
            zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as changed,
        ):
            for name in (x for x in clean.namelist() if "sheet1" not in x and "shared" not in x):
                changed.writestr(name, clean.read(name))
            sheet = f"<worksheet><sheetData>{cells}</sheetData></worksheet>"
            changed.writestr("xl/worksheets/sheet1.xml", sheet)
            texts = f"<sst><si><t>t</t></si><si><t>{'x' * 10**6}</t></si></sst>"
            changed.writestr("xl/sharedStrings.xml", texts)
        return table_file.TableFile(tmp_path / "t.xlsx")

    with repeated(2).open() as file:
        assert file.read().split() == ["t", *["x" * 10**6] * 2]
    with pytest.raises(InputError, match="limit of 4 GiB of text"), repeated(5000).open():
        pass


def test_a_repeated_text_counts_in_every_row_of_a_parquet_file(tmp_path):
    """The fixture has a text of 1,000,000 letters in 100,000 rows, and takes 441 bytes."""
    categories = pl.DataFrame({"id": ["x" * 10**6]}, {"id": pl.Categorical})[[0] * 5000]
    categories.write_parquet(tmp_path / "t.parquet", statistics=False)
    for path in (FIXTURES / "repeated.parquet", tmp_path / "t.parquet"):
        with pytest.raises(InputError, match="limit of 4 GiB of text"):
            read(path)


def test_an_xls_file_is_read_unless_it_would_fill_the_memory(tmp_path):
    content = (FIXTURES / "table.xls").read_bytes()
    (path := tmp_path / "t.xls").write_bytes(content)
    table = read(path)
    assert (table.ids, table.features.tolist()) == (["7", "8"], [[1.5], [-2.25]])
    text_at = struct.Struct("<4H")  # a record's type and length, and its cell's row and column
    path.write_bytes(
        content.replace(text_at.pack(253, 10, 2, 1), text_at.pack(253, 10, *[65535] * 2))
    )
    with pytest.raises(InputError, match="unpacks to more than the limit of 1 GiB"):
        read(path)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet", "t.npy"])
def test_a_file_beyond_the_free_memory_is_refused(tmp_path, monkeypatch, name):
    (tmp_path / name).write_text("1,2")
    monkeypatch.setattr(memory, "available", lambda: 0)
    with pytest.raises(OutOfMemoryError):  # after which the free memory is looked at again
        memory.require(1 << 62, "too much")
    with pytest.raises(OutOfMemoryError, match=f"reading .*{name} needs about"):
        read_input(tmp_path / name)


def test_programs_and_texts_take_the_same_formats(tmp_path):
    numbers = [["0", "1", "note"], [1, Decimal("2.5"), "a"], [3, Decimal("4.0"), "b"]]
    frame(numbers).write_parquet(tmp_path / "m.parquet")
    assert read_input(tmp_path / "m.parquet", Reading(ignore="note")).tolist() == [[1, 2.5], [3, 4]]
    assert read_input(workbook(tmp_path / "m.xlsx", a=[[1, 2], [3, 4]])).tolist() == [
        [1, 2],
        [3, 4],
    ]
    pl.DataFrame({"x": [1, None, 3]}).write_parquet(tmp_path / "m.parquet")
    with pytest.raises(InputError, match="row 3, column 'x': the cell is empty"):
        read_input(tmp_path / "m.parquet")
    frame().select("town").write_parquet(tmp_path / "t.parquet")
    for path in (tmp_path / "t.parquet", workbook(tmp_path / "t.xlsx", a=[["Towns"], *ROWS])):
        texts = read_texts(path, Data(owners=[0], text="town"), None, False).features
        assert texts[:, 0].tolist() == [row[3] for row in ROWS[1:]]


def party_file(folder, entry):
    parties = ", ".join(
        f"{{id: {n}, name: p, address: 'h:{n + 1}', certificate: c{n}}}" for n in (0, 1)
    )
    text = f"id: 0\nkey: k\noutput: o\nparties: [{parties}]\ninputs:\n  train: {entry}\n"
    (folder / "party.yaml").write_text(text)
    return load_party(folder / "party.yaml", 0)


def test_the_party_file_states_how_an_input_is_read(tmp_path):
    file = party_file(tmp_path, "{path: a.csv, encoding: cp1252, categorical: zip, ignore: [a, 1]}")
    reading = file.reading("train")
    assert file.inputs == {"train": tmp_path / "a.csv"}
    assert (reading.encoding, reading.categorical, reading.ignore) == (
        "cp1252",
        ("zip",),
        ("a", "1"),
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{encoding: cp1252}", "path: is missing"),
        ("{path: a.csv, encodng: x}", "encodng: unknown key; did you mean encoding"),
        ("{path: a.csv, encoding: zip}", "encoding: is unknown"),
        ("{path: a.csv, sheet: 1}", "sheet: has no use"),
        ("{path: a.xlsx, encoding: utf-8}", "encoding: has no use"),
        ("{path: a.npy, ignore: x}", "ignore: has no use"),
        ("{path: a.csv, ignore: x, categorical: X}", "ignore: names a column that is also"),
        ("{path: a.csv, rename: {a: b}, ignore: a, numeric: b}", "ignore: names a column that"),
        ("{path: a.csv, rename: {a: c, b: C}}", "rename: has a name twice"),
        ("{path: a.csv, columns: [a, A]}", "columns: has a name twice"),
        ("{path: a.parquet, columns: [a]}", "columns: has no use"),
        ("{path: a.csv, dates: dd/mm/yyyy}", "dates: must be a format"),
        ("{path: a.csv, decimal: dot}", "decimal: unknown value"),
    ],
)
def test_a_bad_statement_is_named(tmp_path, entry, message):
    with pytest.raises(ConfigError, match=f"line 6: inputs.train.{message}"):
        party_file(tmp_path, entry)
