import csv
import gzip
import io
import os
import random
import traceback

import numpy as np
import pytest

from mpcnet.config.column_names import canonical
from mpcnet.data.tables import sheet, table_file
from mpcnet.data.tables.cells import LIMIT
from mpcnet.data.tables.reader import read_table
from mpcnet.errors import InputError

CLEAN = "id,y,income,rate\n007,1,52000.5,0.001\n7,0,1234,-0.25\nJosé,1,900,1.125\n"
FEATURES = [[52000.5, 0.001], [1234, -0.25], [900, 1.125]]
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def read(tmp_path):
    def read(content, id_column="id", label="y", name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, id_column=id_column, label=label)

    return read


def each_line(change, text=CLEAN):
    return "".join(change(n, line) + "\n" for n, line in enumerate(text.splitlines()))


def quoted(text, separator):
    return each_line(lambda _, line: ",".join(f'"{c}"' for c in line.split(separator)), text)


SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "decimal commas and tabs": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": quoted(SEMICOLONS.replace(".", ","), ";"),
    "all quoted": quoted(CLEAN, ","),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": "Patients, spring 2024\n\n" + CLEAN,
    "padded title": "Patients;;;\nExported;2024-03-01;;\n;;;\n" + SEMICOLONS,
    "title that is the id's name": "ID\n" + CLEAN,
    "title on two lines": '"Patients\nof 2024"\n' + CLEAN,
    "title with an inch mark": 'Patients over 70"\n' + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "spaces": CLEAN.replace(",", " , "),
    "header in capitals": CLEAN.replace("id,y", " ID,Y "),
    "decomposed id": CLEAN.replace("é", "e\u0301"),
    "true minus": CLEAN.replace("-", "−"),
    "exponents": CLEAN.replace("0.001", "1E-03"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on data": each_line(lambda n, line: line + "," * bool(n)),
    "pandas index": each_line(lambda n, line: f"{n - 1 if n else ''},{line}"),
    "pandas index read back": each_line(lambda n, line: f"{n - 1 if n else 'Unnamed: 0'},{line}"),
    "R row names": each_line(lambda n, line: f'"{n or ""}",{line}'),
    "empty first column": each_line(lambda _, line: "," + line),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_usual_way_of_saving_gives_the_same_table(read, form):
    table = read(SAVED[form])
    assert table.columns == ["income", "rate"]
    assert table.features.tolist() == FEATURES
    assert table.ids == ["007", "7", "José"]
    assert table.labels.tolist() == ["1", "0", "1"]
    assert table.features.dtype == np.float64
    assert table.features.flags.c_contiguous


@pytest.mark.parametrize("above", ["", "Title\n", "Title,,\n\n", "Made by,me\n"])
def test_the_header_is_found_without_any_known_name(read, above):
    table = read(above + "age,2023,2024\n1,2,3\n4,5,6\n", id_column=None)
    assert table.columns == ["age", "2023", "2024"]
    assert table.features.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert table.ids is None
    assert table.labels is None


def test_a_value_equal_to_the_labels_name_is_no_header(read):
    table = read("a,b\n2024,5\n6,7\n", id_column=None, label="2024")
    assert table.features.tolist() == [[2024, 5], [6, 7]]


def test_quoted_cells_and_row_numbers_are_a_spreadsheets(read):
    table = read('Title\n\nid,"Size, in ""cm""",y\n"Doe, J;",1,0\n\n"a\nb",2,1\nc,3,1\n')
    assert table.columns == ['Size, in "cm"']
    assert table.ids == ["Doe, J;", "a\nb", "c"]
    assert table.lines.tolist() == [4, 6, 7]


def test_tables_of_one_column_or_no_feature(read):
    assert read("x\n1\n\n2\n", id_column=None).features.tolist() == [[1], [2]]
    table = read("id,y\na,yes\nb,no\n")
    assert table.features.shape == (2, 0)
    assert table.labels.tolist() == ["yes", "no"]


def test_measured_labels_share_the_tables_decimal_mark(tmp_path):
    (tmp_path / "a.csv").write_text("y;a\n1,234;0,5\n")
    table = read_table(tmp_path / "a.csv", id_column=None, label="y", measured=True)
    assert (table.features.tolist(), table.labels.tolist()) == ([[0.5]], [1.234])


def test_the_limit_itself_is_allowed(read):
    assert read("id,x\na,1e15\nb,-1e15\n").features.tolist() == [[LIMIT], [-LIMIT]]


def test_one_clear_cell_settles_the_decimal_mark(read):
    assert read("id;a;b\nr;1,234;0,5\n").features.tolist() == [[1.234, 0.5]]
    assert read("id;a;b\nr;1.234;0.5\n").features.tolist() == [[1.234, 0.5]]
    assert read("id,a\nr,1.234\n").features.tolist() == [[1.234]]


def test_names_match_across_case_spaces_and_unicode_form():
    assert canonical(" GRÖSSE\u00a0") == canonical("gro\u0308ße")
    assert canonical("x2") != canonical("x²")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("p,1,NaN,1", "row 5, column 'income': .* marks a missing value.*data.missing"),
        ("p,1,1,-inf", "row 5, column 'rate': not a finite number"),
        ("p,1,1,4242e999", "row 5, column 'rate': not a finite number"),
        ("p,1,,1", "row 5, column 'income': the cell is empty"),
        ("p,1,4242", "row 5, column 'rate': the cell is empty .* or the row ends early"),
        ("p,1,secret,1", "row 5, column 'income': text where a number belongs"),
        ("p,1,4242 kg,1", "row 5, column 'income': not a number"),
        ('p,1,"42,42.5",1', "row 5, column 'income': not a number"),
        ('p,1,"4242,5",1', "row 5, column 'income': .* use one decimal mark"),
        ("p,1,4242e12,1", "row 5, column 'income': beyond the limit"),
        ("p,1,1,secret\nq,1,secret,1", "row 5, column 'rate'"),
        ("p,1,1,1,4242", "row 5: more cells"),
        ('"a\nb",1,1,1\np,1,1,1,secret,4242,1,1', "row 6: more cells"),
        ('p,1,"secret,1\nq,1,1,1', "row 5: a quotation mark"),
        ('p,1,"secret"x,1', "row 5: a quotation mark"),
        (" ,1,1,1", "row 5, column 'id': the id is empty"),
        ("NaN,1,1,1", "row 5, column 'id': the id is empty or marks a missing value"),
        ("\\N,1,1,1", "row 5, column 'id': the id is empty or marks a missing value"),
        ("1.4242E+11,1,1,1", "row 5, column 'id': the id was rounded"),
        ("secret,1,1,1\n\n secret ,0,2,2", "row 7, column 'id': the same id as in row 5"),
        ("Jose\u0301,1,1,1", "row 5, column 'id': the same id as in row 4"),
        ("Total,1,4242,1", "row 5, column 'id': the last row seems to hold totals"),
    ],
)
def test_a_bad_row_is_named_and_never_quoted(read, tmp_path, row, message):
    with pytest.raises(InputError, match=f"table.csv, {message}") as caught:
        read(CLEAN + row + "\n")
    shown = "".join(traceback.format_exception(caught.value.with_traceback(None)))
    for content in ("secret", "4242", "Jos"):
        assert content not in shown.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is it empty"),
        ("id,y,x\n\n", "no rows of data"),
        ("id;x\na;1,234\nb;17\n", "row 2, column 'x': the comma may mark decimals or thousands"),
        ("id;x\na;17\nb;1.234\n", "row 3, column 'x': the point may mark decimals or thousands"),
        ("id;x;z\na;1.23;0,5\n", "use one decimal mark"),
        ("id,x,X \na,1,2\n", "columns 2 and 3 have the same name"),
        ("idx,y,x\na,1,2\n", "no id column 'id'; is it column 1"),
        ("id y x\na 1 2\n", "no id column 'id'; .* separate the cells"),
        ("a,1,2.5\nb,0,3.5\n", "row 1: values stand where the header belongs"),
        ("1,1,2\n2,0,3\n", "row 1: values stand where the header belongs"),
        ("1,1,2\nid,y,x\n2,0,3\n", "row 1: values stand where the header belongs"),
        (",id,x\n5,a,1\n2,b,2\n", "row 2, column 1: .* index=False"),
        (",id,x\n0,a,1\n2,b,2\n", "row 3, column 1: .* no name"),
        ("id,,x\na,0,1\nb,1,2\n", "row 2, column 2: .* no name"),
        ("id,x\n1,a,5\n2,b,6\n", "row 2: more cells"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("id,x\na,1\n".encode("utf-16-le"), "NUL bytes"),
        (gzip.compress(CLEAN.encode(), mtime=0), "not UTF-8"),
    ],
)
def test_a_file_in_doubt_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_path_is_only_ever_one_local_file(read, tmp_path):
    read(CLEAN, name="a.csv")
    assert read("id,x\nr,5\n", name="[a].csv").features.tolist() == [[5]]
    os.mkfifo(tmp_path / "pipe.csv")
    for name, message in [
        ("*.csv", "No such file"),
        (".", "not a regular file"),
        ("pipe.csv", "not a regular file"),
        ("book.json", "not a CSV"),
    ]:
        with pytest.raises(InputError, match=message):
            read_table(tmp_path / name, id_column=None, label=None)


@pytest.mark.parametrize(
    "limit",
    ["BYTES", "ROWS", "COLUMNS", "CELLS", "ROW_CHARACTERS", "NAME_CHARACTERS"],
)
def test_limits_are_enforced(read, monkeypatch, limit):
    monkeypatch.setattr(table_file if limit == "BYTES" else sheet, f"MAX_{limit}", 3)
    with pytest.raises(InputError, match="over the limit"):
        read(CLEAN)


def test_a_hundred_rows_may_stand_above_the_header(read):
    assert read("note\n" * sheet.MAX_TITLE_ROWS + CLEAN).lines.tolist() == [102, 103, 104]


def test_ids_that_were_all_saved_as_floats_are_whole_numbers(read):
    assert read("id,x\n7.0,1\n-80.0,2\n").ids == ["7", "-80"]
    assert read("id,x\n7.0,1\n7,2\n").ids == ["7.0", "7"]


def test_repr_shows_no_value(read):
    assert repr(read(CLEAN)).endswith("table.csv: 3 rows, 2 features>")


@pytest.mark.parametrize("seed", range(24))
def test_random_tables_survive_any_cut_into_blocks(read, monkeypatch, seed):
    pick = random.Random(seed)
    monkeypatch.setattr(sheet, "BLOCK_CHARACTERS", pick.choice([1, 60, 400, 10**6]))
    separator, mark = pick.choice(",;\t"), pick.choice(".,")
    values = np.random.default_rng(seed).normal(size=(20, 3)) * [1e-6, 1, 1e9]
    ids = ["a" + "".join(pick.choices(',;\t"\n x', k=3)) + str(n) for n in range(20)]
    out, lines = io.StringIO(), []
    writer = csv.writer(out, delimiter=separator)
    writer.writerow(["", "a", "id", "b", "c"])
    for n, row in enumerate(values.tolist()):
        gap = pick.choice([0, 0, 2])
        writer.writerows([[]] * gap)
        a, b, c = (repr(value).replace(".", mark) for value in row)
        writer.writerow([n, a, ids[n], b, c])
        lines.append((lines[-1] if lines else 1) + gap + 1)
    table = read(out.getvalue())
    assert table.features.tolist() == values.tolist()
    assert table.ids == ids
    assert table.lines.tolist() == lines
