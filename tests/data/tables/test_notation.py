"""Numbers, dates, totals and headers as spreadsheets and databases write them."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest

from mpcnet.config.table_options import Reading
from mpcnet.data import faults
from mpcnet.data.tables import sheet
from mpcnet.data.tables.reader import read_table
from mpcnet.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(text, id_column="id", gaps=False, **stated):
        (path := tmp_path / "t.csv").write_text(text, "utf-8")
        options = {"reading": Reading(**stated), "kinds": {}, "gaps": gaps}
        return read_table(path, id_column=id_column, label="y", **options)

    return read


@pytest.fixture(params=[1, 10**6], ids=["a block for each row", "one block"])
def column(request, read, monkeypatch):
    monkeypatch.setattr(sheet, "BLOCK_CHARACTERS", request.param)

    def column(cells, separator=",", **stated):
        rows = (f'p{n}{separator}"{cell}"\n' for n, cell in enumerate(cells))
        return read(f"id{separator}c\n{''.join(rows)}", **stated).features[:, 0].tolist()

    return column


def days(*moment):
    return datetime(*moment, tzinfo=UTC).timestamp() / 86400


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$83,020.00", "$950.00", "-$5.10", "$-7"], [83020, 950, -5.1, -7]),
        (["($1,200.50)", "$ (3.00)", "$ -", "12.50-"], [-1200.5, -3, 0, -12.5]),
        (["$83,021", "$1,001"], [83021, 1001]),
        (["83,020", "950"], [83020, 950]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["12,34,567.5", "1,001"], [1234567.5, 1001]),
        (["83.020", "950", "1.234,5"], [83020, 950, 1234.5]),
        (["1.234,50 €", "−0,5 €"], [1234.5, -0.5]),
        (["1 234,5", "1\u00a0000", "2\u202f000\u202f000"], [1234.5, 1000, 2e6]),
        (["CHF 1'234.50", "CHF 1’000"], [1234.5, 1000]),
        (["12 EUR", "EUR 7"], [12, 7]),
        (["24.2%", "0", "-4.9 %", "1,234%"], [0.242, 0, -0.049, 12.34]),
        (["24,2%", "100%"], [0.242, 1]),
        (["1.125", "2", "−1e-3"], [1.125, 2, -0.001]),
        (["83.020", "950.000"], [83.02, 950]),
    ],
)
def test_a_number_has_its_value_in_every_spelling(column, cells, expected):
    assert column(cells) == expected


@pytest.mark.parametrize("separator", ",;\t")
def test_thousands_beside_a_whole_number_need_a_statement(column, separator):
    cells = ["83.020", "950", "47.949"]
    with pytest.raises(InputError, match=r"row 2, column 'c': .* thousands.*`decimal: comma`"):
        column(cells, separator)
    assert column(cells, separator, decimal="comma") == [83020, 950, 47949]
    assert column(cells, separator, decimal=".") == [83.02, 950, 47.949]


def test_another_column_settles_the_mark_unless_the_column_speaks_against_it(read):
    assert read("id;a;b\np;83.020;0,5\nq;950;1\n").features[:, 0].tolist() == [83020, 950]
    with pytest.raises(InputError, match="column 'a': the point may mark"):
        read("id;a;b\np;83.020;0.5\nq;950;1\n")


@pytest.mark.parametrize(
    ("cells", "stated", "message"),
    [
        (["1,234", "2,345"], {}, "row 2, .* the comma may mark decimals or thousands"),
        (["€1.234", "€2.345"], {}, "row 2, .* the point may mark decimals or thousands"),
        (["$5", "$6", "€7"], {}, "row 4, .* another currency"),
        (["5%", "0.07", "6%"], {}, "row 3, .* percent sign"),
        (["1", "(2", "3"], {}, "row 3, .* not a number"),
        (["1", "12,34,5", "3"], {}, "row 3, .* not a number"),
        (["1", "0.5"], {"decimal": "comma"}, "row 3, .* `decimal` is comma"),
    ],
)
def test_a_number_in_doubt_is_refused(column, cells, stated, message):
    with pytest.raises(InputError, match=message):
        column(cells, **stated)


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%-m/%-d/%Y", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y"),
        *("%B %-d, %Y", "%a, %d %b %Y", "%d%b%Y", "%Y年%-m月%-d日", "%Y-%m-%d 00:00:00"),
    ],
)
def test_a_date_is_a_number_of_days(column, form):
    dates = [date(2024, 2, 1), date(1969, 12, 31), date(2023, 9, 3)]
    assert column([x.strftime(form) for x in dates]) == [(x - date(1970, 1, 1)).days for x in dates]


@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("2024-01-31T08:00:00Z", (2024, 1, 31, 8)),
        ("2024-01-31 08:00:00.5+01", (2024, 1, 31, 7, 0, 0, 500_000)),
        ("2024-01-31 08:00:00 UTC", (2024, 1, 31, 8)),
        ("31/01/2024 8:05", (2024, 1, 31, 8, 5)),
        ("1/31/2024 8:05:07 PM", (2024, 1, 31, 20, 5, 7)),
        ("2024-02", (2024, 2, 1)),
    ],
)
def test_a_time_is_a_fraction_of_its_day(column, cell, moment):
    assert column([cell]) == pytest.approx([days(*moment)], abs=1e-9)


@pytest.mark.parametrize(
    ("cell", "form", "moment"),
    [
        ("01/02/2024", "%d/%m/%Y", (2024, 2, 1)),
        ("01/02/2024 12:00", "%m/%d/%Y", (2024, 1, 2, 12)),
        ("1/31/24", "%m/%d/%y", (2024, 1, 31)),
        ("31-Jan-24", "%d-%b-%y", (2024, 1, 31)),
    ],
)
def test_a_date_in_doubt_needs_a_statement(column, cell, form, moment):
    with pytest.raises(InputError, match=r"row 2, column 'c': .*`dates`"):
        column([cell])
    assert column([cell], dates=form) == [days(*moment)]


def test_a_statement_of_dates_leaves_other_columns_as_they_are(read):
    table = read("id,a,b,c\np,19700201,1970-01-03,5\n", dates="%Y%m%d")
    assert table.features.tolist() == [[31, 2, 5]]
    assert table.notices[0].endswith("read as days from 1970: 'a', 'b'")
    assert read("id,a\np,19700201\n").features.tolist() == [[19700201]]


@pytest.mark.parametrize(
    ("cells", "stated", "row"),
    [
        (["13/01/2024", "14/01/2024", "01/13/2024"], {}, 4),
        (["13/01/2024", "14/01/2024", "2024-02-01"], {}, 4),
        (["2024-02-28", "2024-02-30"], {}, 3),
        (["2024-02-28", "2024-02-27", "45000"], {}, 4),
        (["2024-02-28", ""], {}, 3),
        (["01/02/2024", "01/13/2024"], {"dates": "%d/%m/%Y"}, 3),
        (["01/02/24"], {"dates": "%d/%m/%Y"}, 2),
        (["08:30", "09:00"], {}, 2),
    ],
)
def test_a_bad_date_is_named(column, cells, stated, row):
    with pytest.raises(InputError, match=f"row {row}, column 'c'"):
        column(cells, **stated)


def test_gaps_in_dates_and_an_empty_column_are_nan(read):
    table = read("id,a,b\np,1970-01-02,\nq,NULL,\n", gaps=True)
    np.testing.assert_equal(table.features, [[1, np.nan], [np.nan, np.nan]])


def test_a_table_as_it_is_saved_has_the_features_of_the_clean_one(read):
    rng = np.random.default_rng(0)
    bands = ["< 0 EUR", "1 - 200 EUR", ">= 200 EUR", "unknown"]
    clean, saved = ["id,income,rate,opened,balance,y"], ["id,income,rate,opened,balance,y"]
    for n, (income, rate, day, band) in enumerate(
        rng.integers([500, 1, 18_000, 0], [90_000, 300, 20_000, 4], (120, 4)).tolist()
    ):
        opened = date(1970, 1, 1) + timedelta(day)
        clean.append(f"{n},{income},{rate / 1000},{day},{'abcd'[band]},{n % 2}")
        saved.append(f'{n},"${income:,}.00",{rate / 10}%,{opened},{bands[band]},{n % 2}')
    np.testing.assert_equal(read("\n".join(saved)).features, read("\n".join(clean)).features)


ROWS = [f"{n},{'ab'[n % 2]},{1000 + n * n * 7},{n % 7 / 4},{n % 2}" for n in range(30)]
INCOME = sum(1000 + n * n * 7 for n in range(30))
RATE = sum(n % 7 / 4 for n in range(30))


def table_of(*rows):
    return "\n".join(["id,town,income,rate,y", *rows]) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        table_of(*ROWS, f"Gesamt,,{INCOME},{RATE},15"),
        table_of(*ROWS, ",,,,", f",合计,{INCOME},,"),
        table_of(*ROWS, f'Итого,,"{INCOME + 2:,}",0.7,'),
        table_of(f"Total,,{INCOME},{RATE},15", *ROWS),
    ],
    ids=["last", "with gaps", "rounded, beside a mean", "first"],
)
def test_a_row_of_totals_is_left_out_in_any_language(read, text):
    table, clean = read(text), read(table_of(*ROWS))
    np.testing.assert_equal(table.features, clean.features)
    assert (table.ids, table.spellings) == (clean.ids, clean.spellings)
    assert table.labels.tolist() == clean.labels.tolist()
    assert "holds totals, and is left out" in table.notices[0]


@pytest.mark.parametrize(
    ("text", "row"),
    [
        (table_of(*ROWS, f"Moyenne,a,{INCOME / 30:.2f},{RATE / 30:.2f},1"), 32),
        (table_of(*ROWS, f"Summe,a,{INCOME},{RATE},1", "Anzahl,a,30,30,1"), 32),
        ("id,a\n1,10\n2,20\n3,30\nSumme,60\n", 5),
        ("id,a,b\np,111,3\nq,200,4\nr,311,7\ns,420,8\nt,52,9\nu,472,17\nv,783,24\n", 8),
    ],
    ids=["a mean", "a row below", "few rows", "subtotals"],
)
def test_a_row_that_may_sum_up_others_is_refused(read, text, row):
    with pytest.raises(InputError, match=f"row {row}: the row seems to hold totals"):
        read(text, gaps=True)


def test_rows_of_data_are_not_taken_for_totals(read):
    rng = np.random.default_rng(0)
    tables = [np.outer([1, 2, 3], [1, 2, 10, 1.5]), 2.0 ** np.arange(12)[:, None]]
    for rows in (3, 4, 6, 10, 40) * 20:
        tables += [rng.integers(0, 3, (rows, 12)), rng.lognormal(3, 2, (rows, 3)).round(1)]
    for values in tables:
        lines = [f"p{n}," + ",".join(map(str, row)) for n, row in enumerate(values.tolist())]
        header = ",".join(["id", *(f"x{j}" for j in range(values.shape[1]))])
        np.testing.assert_equal(read("\n".join([header, *lines])).features, values)


@pytest.mark.parametrize(
    "text",
    [
        "39, secret, 77516, low\n50, private, 83311, high\n38, private, 215646, low\n",
        "39,secret,y\n50,private,n\n38,private,y\n",
        "secret,$5,2024-01-31\nprivate,$7,2024-02-01\n",
        "secret,red,low\nprivate,red,high\nsecret,blue,low\n",
    ],
)
@pytest.mark.parametrize("id_column", [None, "id"])
def test_a_file_without_a_header_is_refused_and_never_quoted(read, text, id_column):
    with pytest.raises(InputError, match=r"row 1: .* no header.*`columns`") as caught:
        read(text, id_column)
    assert "secret" not in str(caught.value)


def test_a_cell_that_is_spelt_as_the_label_makes_no_header(read):
    table = read("age,smokes\n39,n\n50,y\n38,y\n", None)
    assert (table.columns, table.lines.tolist()) == (["age", "smokes"], [2, 3, 4])


def test_thousands_that_are_not_quoted_are_too_many_cells(read):
    with pytest.raises(InputError, match="row 2: more cells than row 1 has names"):
        read("a,b\n1,$83,020\n2,$4,500\n", None)


def test_years_beside_a_column_of_words_are_names(read):
    assert read("land,2023,2024\nPeru,1,2\nMali,3,4\n", None).columns == ["land", "2023", "2024"]


@pytest.mark.parametrize("header", ["", "No;Job;Age;y\n"])
def test_columns_names_the_columns_of_a_file(read, header):
    stated = {"columns": ["no", "job", "age", "y"], "rename": {"no": "id"}}
    table = read(header + "7;cook;39;1\n8;clerk;50,5;0\n", **stated)
    assert (table.ids, table.features.tolist()) == (["7", "8"], [[0, 39], [1, 50.5]])
    with pytest.raises(InputError, match="has 3 columns, but `columns` names 4"):
        read("7,cook,39\n", **stated)
    with pytest.raises(InputError, match=r"row 1: more cells .* under `columns`"):
        read("7,cook,39,1,1\n", **stated)


def test_the_faults_of_a_file_are_listed_together(read):
    text = "id,a,b,c\n1,1,x,01/02/2024\n2,oops,x,03/02/2024\n2,3,,03/02/2024\n4,4,x,,9\n5,5,,\n"
    with pytest.raises(InputError) as caught:
        read(text, ignore="d")
    lines = str(caught.value).splitlines()
    assert [line.partition("t.csv")[2].partition(":")[0].partition(";")[0] for line in lines] == [
        " has no feature column 'd'",
        ", row 2, column 'c'",
        ", row 3, column 'a'",
        ", row 4, column 'b'",
        ", row 4, column 'id'",
        ", row 5",
        ", row 5, column 'c'",
    ]
    assert lines[3].endswith("(also in row 6)")


def test_the_list_of_faults_is_bounded(read):
    header = ",".join(f"x{j}" for j in range(30))
    with pytest.raises(InputError) as caught:
        read(f"id,{header}\n" + "".join(f"{n}{',' * 30}\n" for n in range(9)))
    lines = str(caught.value).splitlines()
    assert lines[faults.MAX_LISTED :] == ["and 10 more, which are not listed"]
    assert lines[0].endswith("(also in rows 3, 4, 5 and 5 more)")
