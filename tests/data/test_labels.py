import pytest

from mpcnet.data.labels import Labels, ordered
from mpcnet.errors import InputError


def read(texts, classes=None):
    return Labels.of(texts, classes, "row {}".format)


@pytest.mark.parametrize(
    ("texts", "pair"),
    [
        (["1", "0", "1"], ["0", "1"]),
        (["1.0", "0.000e+00", "1,0"], ["0", "1"]),
        (["Yes", "no", "YES"], ["No", "Yes"]),
        (["TRUE", "FALSE", "TRUE"], ["FALSE", "TRUE"]),
        (["Yes", "FALSE", "1"], ["0", "1"]),
    ],
)
def test_every_spelling_of_0_and_1_is_the_same(texts, pair):
    labels = read(texts)
    assert labels.pair() == pair
    assert labels.among(pair).tolist() == [1, 0, 1]


def test_one_class_of_a_pair_stands_for_both():
    assert read(["no"]).pair() == ["no", "yes"]


def test_classes_are_in_order_of_size_and_then_of_letters():
    given = ["dog", "10.0", "Cat", "-1", "2", "cat", "-0"]
    assert ordered(given) == ["-1", "0", "2", "10", "Cat", "dog"]
    labels = read(["dog", "Cat", "cat ", "DOG"])
    assert labels.pair() is None
    assert labels.among(["eel", "dog", "cat"]).tolist() == [1, 2, 2, 1]


@pytest.mark.parametrize(
    ("texts", "classes", "message"),
    [
        (["0", "1", ""], None, "row 2: the label is empty"),
        (["0", "1", "NaN", "nan"], None, "row 2: the label seems to be missing"),
        *((["a", "b", x, x], None, "row 2: .* missing") for x in ("<NA>", "\\N", "n.a.", "—")),
        (["0", "1", "4242.5", "4242.5"], None, "row 2: .* looks like a measurement.*kind: linear"),
        ([str(4242 + n) for n in range(9)], None, "row 0: .* measurements or ids"),
        (["0", "1", "4242"], None, "row 2: no other row has this label.*data.classes"),
        (["a", "b"] * 15 + ["secret"], None, "row 30: no other row has this label"),
        (["secret"] * 20 + ["secrte"] * 2, None, "row 20: a much commoner label"),
        (["a", "secret"], ["A", "B"], "row 1: the label is not among data.classes"),
    ],
)
def test_what_is_no_class_is_refused_and_never_quoted(texts, classes, message):
    with pytest.raises(InputError, match=message) as caught:
        read(texts, classes)
    assert "4242" not in str(caught.value)
    assert "secr" not in str(caught.value)


def test_rare_classes_that_are_listed_or_numbered_or_in_few_rows_are_kept():
    assert read(["a", "b", "b", "c"]).names == ["a", "b", "c"]
    assert read(["0.5", "NA"], ["na", ".50"]).among(["na", ".50"]).tolist() == [1, 0]
    assert read(["stage 1"] * 30 + ["stage 2"] * 2).names == ["stage 1", "stage 2"]
