"""Tables of texts as people save them."""

import pytest

from mpcnet.config.data_section import Data
from mpcnet.data.tables.texts import read_texts
from mpcnet.errors import InputError

CLEAN = 'id,text,y\n1,"Good, ""very""\ngood",2\n2,a 5" disk; 1|2,0.5\n'
TEXTS = ['Good, "very"\ngood', 'a 5" disk; 1|2']


def read(folder, content, measured=False, **data):
    (path := folder / "t.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return read_texts(path, Data(**{"owners": [0], "text": "text", **data}), "y", measured)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Text\n\n" + CLEAN + ",,\n\n",
        "Reviews, by text,\n" + CLEAN.replace("id,text,y", "ID,Text ,Y,"),
        'id, text, y\n1, "Good, ""very""\ngood", 2\n2, a 5" disk; 1|2, 0.5',
        'y;x;x;text;id\n2;;;"Good, ""very""\ngood";1\n0,5;a,b;c;"a 5"" disk; 1|2";2\n',
        '\tid\ttext\ty\n7\t1\t"Good, ""very""\ngood"\t2\n3\t2\ta 5" disk; 1|2\t0.5\n',
    ],
)
def test_every_spelling_gives_the_same_table(tmp_path, content):
    table = read(tmp_path, content, measured=True, id="id")
    assert table.features[:, 0].tolist() == TEXTS
    assert (table.ids, table.labels.tolist()) == (["1", "2"], [2, 0.5])


def test_with_one_column_each_line_is_a_text(tmp_path):
    table = read(tmp_path, 'text\nyes, 1; no\n\n"two\nlines"\n""\n text, "too" \n1.5\n')
    assert table.features[:, 0].tolist() == ["yes, 1; no", "two\nlines", "", ' text, "too" ', "1.5"]
    assert table.lines.tolist() == [2, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "id,text\n1,secret, with a comma\n",
            "row 2: more cells than .* quote cells that hold commas",
        ),
        ("id,text,\n1,secret, with a comma\n", "row 2: more cells than"),
        ("id,text\n1,a\nsecret\n", "row 3, column 'text': the row ends early"),
        ('text\na\n"secret" is\n', "row 3: a quotation mark is misplaced"),
        ('text\n"secret\nb\n', "row 2: a quotation mark is misplaced or never closed"),
        ("text\n" + "secret" * 30_000, "row 2: .* over the limit of 131,072 characters"),
        ("secret\nsecret\n", "has no header with 'text'"),
        ("text,Text\na,b\n", "columns 1 and 2 have the same name"),
        ("text\n\n", "has no rows"),
        ("text\nsecret é".encode("cp1252"), "is not UTF-8"),
        ("text\nsecret".encode("utf-16-le"), "NUL bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_faults(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path, content)
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")
