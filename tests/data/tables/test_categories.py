import numpy as np
import pytest

from mpcnet.config.table_options import Reading
from mpcnet.data.tables import sheet
from mpcnet.data.tables.reader import read_table
from mpcnet.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(cells, gaps=False, **stated):
        lines = ["id;c;x", *(f"{n};{cell};{n},5" for n, cell in enumerate(cells))]
        (path := tmp_path / "t.csv").write_text("\n".join(lines), "utf-8")
        options = {"reading": Reading(**stated), "kinds": {}, "gaps": gaps}
        return read_table(path, id_column="id", label=None, **options)

    return read


def test_words_are_categories_across_blocks_and_keep_their_place(read, monkeypatch):
    monkeypatch.setattr(sheet, "BLOCK_CHARACTERS", 20)
    table = read(["red", "None", "", "Type 2", " red ", "N/A", "T1"], gaps=True)
    assert table.spellings == {"c": ["red", "None", "Type 2", "T1"]}
    np.testing.assert_equal(table.features[:, 0], [0, 1, np.nan, 2, 0, np.nan, 3])
    assert table.features[:, 1].tolist() == [n + 0.5 for n in range(7)]


def test_marks_of_missing_numbers_decide_nothing(read):
    table = read(["NA", "n.a.", "#N/A", "2,25", "None", "-", "NaN"], gaps=True)
    assert table.spellings == {}
    np.testing.assert_equal(table.features[:, 0], [np.nan] * 3 + [2.25] + [np.nan] * 3)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "l2", "4"], "row 4, column 'c': text where a number belongs"),
        (["1", "two"], "row 3, column 'c': text where a number belongs"),
        (["a", "b", "3", "a"], "row 4, column 'c': a number or date stands among words"),
        (["a", "b", "#REF!", "a"], "row 4, column 'c': a number or date stands among words"),
        (["a", "", "b"], "row 3, column 'c': the cell is empty.*data.missing"),
        (["a", "a", "Total"], "row 4, column 'c': the last row seems to hold totals"),
        (["x" * 201, "a"], "row 2, column 'c': over the limit of 200 characters"),
        ([f"name {n}" for n in range(8)], "row 1, column 'c': .* as names or free text do"),
        ([f"k{n}" for n in range(101)] * 3, "row 102, column 'c': .* limit of 100 categories"),
    ],
)
def test_a_column_in_doubt_is_refused(read, cells, message):
    with pytest.raises(InputError, match=message):
        read(cells)


@pytest.mark.parametrize("cell", ["12 kg", "12kg", "1.5 km", "$5K", "approx. 1.5", "1.2.3.4"])
def test_quantities_are_categories_only_if_their_owner_says_so(read, cell):
    with pytest.raises(InputError, match=r"row 2, column 'c': .*`categorical`"):
        read([cell] * 3)
    assert read([cell] * 3, categorical="c").spellings == {"c": [cell]}


@pytest.mark.parametrize(
    "cells",
    [
        ["11th", "1st-4th", "9th", "HS-grad"],
        ["< 0 EUR", "1 - 200 EUR", ">= 200 EUR"],
        ["18-25", "26–35", "65+", "<18"],
        ["(0.0, 2.5]", "[10-20)", "0.5-1.0"],
        ["1 year", "2 years", "3 years", "10+ years"],
        ["3G", "4WD", "2a", "E11.9", "rs123"],
        ["$0-$25,000", "25k to 50k", "<=50K"],
    ],
)
def test_categories_may_have_digits(read, cells):
    assert read(cells * 3).spellings == {"c": cells}


def test_a_bound_among_measurements_makes_no_categories(read):
    with pytest.raises(InputError, match="row 3, column 'c': not a number"):
        read(["12", "<5", "7"])


@pytest.mark.parametrize("gaps", [False, True])
def test_na_is_a_category_among_codes(read, gaps):
    table = read(["EU", "NA", "APAC", "NA"], gaps=gaps)
    assert table.spellings == {"c": ["EU", "NA", "APAC"]}
    assert table.features[:, 0].tolist() == [0, 1, 2, 1]
    assert "`NA` is read as a category" in table.notices[0]


@pytest.mark.parametrize(
    ("cells", "stated"),
    [
        (["red", "NA", "blue"], {}),
        (["M", "NA", "F"], {}),
        (["EU", "NA", "US"], {"na_values": "NA"}),
    ],
)
def test_na_is_missing_among_other_words_or_if_stated(read, cells, stated):
    table = read(cells, gaps=True, **stated)
    assert table.spellings == {"c": cells[::2]}
    np.testing.assert_equal(table.features[:, 0], [0, np.nan, 1])
    with pytest.raises(InputError, match="row 3, column 'c': the cell is empty or marks"):
        read(cells, **stated)


def test_free_text_is_refused_though_most_rows_have_none(read):
    notes = [f"called back about invoice {n}" for n in range(9)]
    for rest in ("", "none"):
        with pytest.raises(InputError, match=r"column 'c': .*free text.*`ignore`.*`numeric`"):
            read(notes + [rest] * 50, gaps=True)


def test_a_stated_column_must_exist(read):
    with pytest.raises(InputError, match="no feature column 'd'; correct `ignore`"):
        read(["a"], ignore="d")


@pytest.mark.parametrize("note", ["Source: the registry", "```"])
def test_a_note_below_the_table_is_no_row_of_gaps(tmp_path, note):
    (path := tmp_path / "t.csv").write_text(f"id,c,x\n1,a,1\n2,b,2\n{note}\n")
    with pytest.raises(InputError, match=r"row 4, column 'id': .* a note"):
        read_table(path, id_column="id", label=None, kinds={}, gaps=True)
