"""Categories and missing values, against the same job on columns that scikit-learn has encoded."""

import json

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import expit
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder
from support.jobs import Stated, columns_of, predictions, run_job, run_training

from mpcnet.data import shares_file
from mpcnet.errors import ConfigError, DisagreementError, InputError
from mpcnet.observer import Observer

RNG = np.random.default_rng(0)
AGE = RNG.normal(50, 10, 40).round(1)
TOWN = RNG.choice(["Bern", "New York", "Oslo"], 40)
Y = ((AGE > 50) ^ (TOWN == "Oslo")).astype(int)
GAPS = np.arange(40) % 9 == 2


def train(folder, inputs, **data):
    sections = {"train": {"epochs": 2, "batch_size": 16}, "reveal": {"model": [0]}}
    return run_training(folder, "emulated", inputs, data, {"rounding": "nearest"}, **sections)


def model(outcome):
    tensors = safetensors.numpy.load(outcome.files["model.safetensors"])
    return np.append(tensors["weight"], tensors["bias"])


def features(outcome):
    return [tuple(x.values()) for x in json.loads(outcome.files["features.json"])]


def predict(folder, outcomes, tables, **data):
    inputs = [{"model": outcome.files["model.shares"]} for outcome in outcomes]
    for owner, table in tables.items():
        inputs[owner]["predict"] = table
    job = {"model": {"kind": "trained"}, "reveal": {"predictions": [min(tables)]}}
    data = {"owners": list(tables), **data}
    outcome = run_job(folder, "emulated", inputs, task="predict", data=data, **job)[min(tables)]
    return np.array(predictions(outcome)["p_1"], float)


def test_categories_are_one_hot_in_any_spelling_and_stay_with_their_owner(tmp_path):
    spelt = [x.upper().replace(" ", "  ") if n % 5 == 0 else x for n, x in enumerate(TOWN)]
    first = {"train": {"y": Y}}
    found = train(tmp_path, [first, {"train": {"town": spelt, "age": AGE}}], split="columns")
    x = np.c_[OneHotEncoder(sparse_output=False).fit_transform(TOWN[:, None]), AGE]
    plain = train(tmp_path, [first, {"train": columns_of(x, range(4))}], split="columns")
    assert (model(found[0]) == model(plain[0])).all()
    towns = [(1, "town", name) for name in ("Bern", "New York", "Oslo")]
    assert features(found[0]) == [*towns, (1, "age", None)]
    assert [b"Oslo" in outcome.files["model.shares"] for outcome in found] == [False, True]


@pytest.mark.parametrize(("rule", "strategy"), [("mean", "mean"), (-1.5, "constant")])
def test_a_fill_is_from_the_training_rows_and_the_same_when_predicting(tmp_path, rule, strategy):
    marks = iter(["", "NA", "n/a", "NaN", "null"])
    ages = [next(marks) if gap else age for age, gap in zip(AGE, GAPS, strict=True)]
    towns = np.where(np.roll(GAPS, 1), "", TOWN)
    test = {"Town": ["Rome", "oslo"], "age": [1e3, "?"], "y": [0, 1]}
    inputs = [{"train": {"age": ages, "town": towns, "y": Y}, "test": test}]
    found = train(tmp_path, inputs, missing=rule)
    imputer = SimpleImputer(strategy=strategy, fill_value=-1.5)
    encoder = OneHotEncoder(categories=[sorted(set(TOWN))], handle_unknown="ignore")
    x = np.c_[
        imputer.fit_transform(np.where(GAPS, np.nan, AGE)[:, None]),
        encoder.fit_transform(towns[:, None]).toarray(),
    ]
    plain = train(tmp_path, [{"train": columns_of(x, range(4), y=Y)}])
    assert model(found[0]) == pytest.approx(model(plain[0]), rel=1e-4)
    chances = predict(tmp_path, found, {0: {"TOWN": ["oslo", "-"], "age": ["", 70]}})
    rows = np.array([[imputer.statistics_[0], 0, 0, 1, 1], [70, 0, 0, 0, 1]])
    assert chances == pytest.approx(expit(rows @ model(found[0])), abs=1e-3)
    with pytest.raises(ConfigError, match=f"data.missing: the model was trained with {rule}"):
        predict(tmp_path, found, {0: test}, missing=3)


def test_an_unseen_category_is_refused_unless_the_job_ignores_it(tmp_path):
    zips = np.where(TOWN == "Oslo", "0150", "3000")
    table = {"name": [f"n{n}" for n in range(40)], "zip": zips, "y": Y}
    found = train(tmp_path, [{"train": Stated(table, {"categorical": "ZIP", "ignore": "name"})}])
    assert features(found[0]) == [(0, "zip", "0150"), (0, "zip", "3000")]
    new = {0: {"zip": ["3000.0", "9999"]}}
    with pytest.raises(InputError, match="row 3, column 'zip': no training row had") as caught:
        predict(tmp_path, found, new)
    assert "9999" not in str(caught.value)
    expected = expit(np.array([[0, 1, 1], [0, 0, 1]]) @ model(found[0]))
    assert predict(tmp_path, found, new, unseen="ignore") == pytest.approx(expected, abs=1e-3)
    with pytest.raises(InputError, match=r"row 3, column 'zip': the cell is empty"):
        predict(tmp_path, found, {0: {"zip": ["3000", "NA"]}})


def test_a_test_table_brings_no_new_category_and_its_owner_is_told(tmp_path, monkeypatch):
    notices, test = [], {"town": ["oslo", "Oslo."], "y": [0, 1]}
    monkeypatch.setattr(Observer, "notice", lambda _, text: notices.append(text))
    found = train(tmp_path, [{"train": {"town": TOWN, "y": Y}, "test": test}])
    assert [x[2] for x in features(found[0])] == sorted(set(TOWN))
    assert sum("no training row has, in 'town'" in text for text in notices) == 1


def test_a_test_label_must_be_a_class_of_the_training_rows(tmp_path):
    table = {"age": AGE, "y": np.where(Y, "yes", "no")}
    test = {"age": AGE, "y": np.where(Y, "yes.", "no.")}
    with pytest.raises(
        InputError, match=r"test0.csv, row 2, column 'y': no training row"
    ) as caught:
        train(tmp_path, [{"train": table, "test": test}])
    assert "yes" not in str(caught.value)


def test_a_test_label_may_stem_from_another_owners_training_rows(tmp_path):
    def owner(trained, tested):
        tables = {"train": trained, "test": tested}
        return {name: {"age": AGE[:12], "y": list(x) * 6} for name, x in tables.items()}

    found = train(tmp_path, [owner("ab", "ac"), owner("bc", "ab")], split="rows")
    assert found[0].report["classes"] == ["a", "b", "c"]
    with pytest.raises(InputError, match=r"test0.csv, row 3: no training row has this label"):
        train(tmp_path, [owner("ab", "ad"), owner("bc", "ab")], split="rows")


def test_a_test_label_whose_training_rows_found_no_match_is_refused(tmp_path):
    ours = {"id": range(12), "y": list("aaaabbbbcccc")}
    theirs = {"id": range(12), "age": AGE[:12]}
    fewer = {"id": range(8), "age": AGE[:8]}
    inputs = [{"train": ours, "test": ours}, {"train": fewer, "test": theirs}]
    with pytest.raises(InputError, match=r"test0.csv, row 12: no training row has this label"):
        train(tmp_path, inputs, split="columns", id="id")


@pytest.mark.parametrize("stated", [{}, {"na_values": "NA"}], ids=["category", "missing"])
def test_na_means_to_a_model_what_it_meant_in_training(tmp_path, stated):
    regions = np.select([TOWN == "Bern", TOWN == "Oslo"], ["EU", "NA"], "APAC")
    found = train(tmp_path, [{"train": Stated({"c": regions, "y": Y}, stated)}], missing="mean")
    assert [x[2] for x in features(found[0])] == ["APAC", "EU", "NA"][: 3 - len(stated)]
    *weights, bias = model(found[0])
    expected = expit([weights[1] + bias, bias if stated else weights[2] + bias])
    assert predict(tmp_path, found, {0: {"c": ["EU", "NA"]}}) == pytest.approx(expected, abs=1e-3)


def test_typographic_signs_make_no_new_category(tmp_path):
    bands = np.where(Y, "18-25", np.where(GAPS, "26–35", "26-35"))
    found = train(tmp_path, [{"train": {"c": bands, "y": Y}}])
    assert len(features(found[0])) == 2
    chances = predict(tmp_path, found, {0: {"c": ["18–25", "18-25"]}})
    assert chances[0] == pytest.approx(chances[1], abs=1e-4)


def test_serial_numbers_cannot_stand_for_the_dates_of_training(tmp_path):
    days = (AGE * 10).astype(int) + 19_000
    found = train(tmp_path, [{"train": {"day": days.astype("datetime64[D]"), "y": Y}}])
    expected = expit([19_723, 1] @ model(found[0]))
    for cell in ("1 Jan 2024", 19_723):
        assert predict(tmp_path, found, {0: {"day": [cell]}}) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(InputError, match="row 2, column 'day': a number stands where training"):
        predict(tmp_path, found, {0: {"day": [45_292]}})


def test_a_column_that_was_left_out_may_hold_anything_when_predicting(tmp_path):
    found = train(tmp_path, [{"train": {"a": [""] * 40, "age": AGE, "y": Y}}], missing="mean")
    chances = predict(tmp_path, found, {0: {"a": ["red", 7, ""], "age": [30] * 3}})
    assert chances == pytest.approx([chances[2]] * 3, abs=1e-4)


def test_faults_of_features_and_labels_are_listed_together(tmp_path):
    table = {"a": [1, "x", 3, 4], "y": [0, 1, "", "NA"]}
    with pytest.raises(InputError, match=r"row 3, column 'a'.*\n.*row 4, .*\n.*row 5, column 'y'"):
        train(tmp_path, [{"train": table}])


def test_owners_of_rows_unite_their_categories_and_columns_match_by_name(tmp_path):
    rows = [np.flatnonzero(TOWN != "Oslo")[:15], np.flatnonzero(TOWN != "Bern")[-15:]]
    tables = [
        {"age": AGE[rows[0]], "town": TOWN[rows[0]], "y": Y[rows[0]]},
        {"y": Y[rows[1]], " Town": np.char.lower(TOWN[rows[1]]), "AGE": AGE[rows[1]]},
    ]
    found = train(tmp_path, [{"train": table} for table in tables], split="rows")
    x = np.c_[AGE, OneHotEncoder(sparse_output=False).fit_transform(TOWN[:, None])]
    plain = [{"train": columns_of(x, range(4), some, y=Y[some])} for some in rows]
    assert (model(found[0]) == model(train(tmp_path, plain, split="rows")[0])).all()
    assert [each[2] for each in features(found[0])] == [None, "Bern", "New York", "oslo"]
    chances = predict(tmp_path, found, {1: {"town": TOWN, "age": AGE}})
    assert chances == pytest.approx(expit(np.c_[x, np.ones(40)] @ model(found[0])), abs=1e-3)
    tables[1][" Town"] = range(15)
    with pytest.raises(DisagreementError, match=r"'town' holds categories at party 0.* numbers"):
        train(tmp_path, [{"train": table} for table in tables], split="rows")


def test_a_party_that_brought_no_rows_can_predict_with_the_categories(tmp_path):
    found = train(
        tmp_path, [{"train": {"town": TOWN, "age": AGE, "y": Y}}], split="rows", missing="mean"
    )
    chance = predict(tmp_path, found, {1: {"town": ["Oslo"], "age": [30]}})
    assert chance == pytest.approx(expit([0, 0, 1, 30, 1] @ model(found[0])), abs=1e-3)


def test_an_owner_is_told_of_its_categories_and_fills(tmp_path, monkeypatch):
    notices = []
    monkeypatch.setattr(Observer, "notice", lambda self, text: notices.append(text))
    train(tmp_path, [{"train": {"town": np.where(GAPS, "", TOWN), "y": Y}}], missing=0)
    assert [text.partition("train0.csv")[2] for text in notices] == [
        " has columns of categories: 'town' (3)",
        ": missing values that are filled in: 5",
    ]


def test_shares_without_a_coding_take_columns_of_numbers(tmp_path):
    found = train(tmp_path, [{"train": {"age": AGE, "y": Y}}])
    for outcome in found:
        header, tensors = shares_file.decode(outcome.files["model.shares"], "shares")
        del header["coding"]
        outcome.files["model.shares"] = shares_file.encode(header, tensors)
    expected = expit([30, 1] @ model(found[0]))
    assert predict(tmp_path, found, {0: {"age": [30]}}) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"a": [1, 2, 3], "y": [0, "", 1]}, "row 3, column 'y': the label is empty"),
        ({"a": [1, 2, 3], "y": [0, "NA", 1]}, "row 3, column 'y': the label seems to be missing"),
    ],
)
def test_what_cannot_be_filled_is_refused(tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, [{"train": table}], missing="mean")


def test_amounts_and_codes_that_end_in_zeros_are_categories_of_their_own(tmp_path):
    codes = ["1", "1,000", "250.0", "250.00"]
    table = Stated({"c": codes * 10, "y": Y}, {"categorical": "c"})
    assert [x[2] for x in features(train(tmp_path, [{"train": table}])[0])] == codes
