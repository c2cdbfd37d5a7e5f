"""Owners that pass the check of their shares, and lie afterwards. And what all can see."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.examples import people, predicted, shuffled_rows, trained
from support.jobs import run_job

from mpcnet.commitments import encoding, receipts
from mpcnet.commitments.checked_source import CheckedSource
from mpcnet.data import coding, own_rows
from mpcnet.errors import IntegrityError
from mpcnet.ml.scaling import Moments

AGE, PAY, CITY, Y, IDS = people(12)
FIRST, SECOND = {"id": IDS, "age": AGE, "y": Y}, {"id": IDS, "pay": PAY, "city": CITY}
MATCHED = {"split": "columns", "id": "id"}


def lying(monkeypatch, change):
    """Party 1 changes its examples between its commitment and all that it says of them."""
    align = CheckedSource.align

    def changed(self):
        align(self, change(self.own) if self.party.id == 1 else None)

    monkeypatch.setattr(CheckedSource, "align", changed)


def with_layout(**update):
    return lambda own: replace(own, layout=own.layout.model_copy(update=update))


@pytest.mark.parametrize(
    ("setup", "kept", "problem"),
    [
        ("replicated", [1, 0, *range(2, 12)], "differ in their committed ids"),
        ("emulated", [1, 1, *range(2, 12)], r"party 1 .* or one of them twice"),
    ],
)
def test_wrong_matched_rows_are_caught(tmp_path, monkeypatch, setup, kept, problem):
    lying(monkeypatch, lambda own: replace(own, kept=np.array(kept)))
    with pytest.raises(IntegrityError, match=problem):
        trained(tmp_path, setup, [FIRST, SECOND], MATCHED)


def test_a_row_cannot_be_matched_under_another_id(tmp_path, monkeypatch):
    lying(monkeypatch, lambda own: replace(own, ids=[IDS.tolist()]))
    with pytest.raises(IntegrityError, match="differ in their committed ids"):
        trained(tmp_path, "additive2", [FIRST, SECOND | {"id": [*IDS[:-1], "P99"]}], MATCHED)


def test_a_test_row_cannot_be_trained_on(tmp_path, monkeypatch):
    lying(monkeypatch, lambda own: replace(own, kept=np.arange(24)[::-1]))
    tables = [{"train": x, "test": x} for x in (FIRST, SECOND)]
    with pytest.raises(IntegrityError, match=r"party 1 .* has named matched rows that it lacks"):
        trained(tmp_path, "emulated", tables, MATCHED)


@pytest.mark.parametrize(
    "change",
    [
        with_layout(train_rows=20, test_rows=4),
        with_layout(labelled=False),
        lambda own: own_rows.cut(own, np.arange(11), np.arange(12)),
    ],
)
def test_a_layout_is_held_to_the_record(tmp_path, monkeypatch, change):
    lying(monkeypatch, change)
    tables = [{"train": FIRST, "test": FIRST}] * 2
    with pytest.raises(IntegrityError, match=r"party 1 .* other examples than it committed to"):
        trained(tmp_path, "emulated", tables, {"split": "rows", "id": "id"})


def test_a_record_is_held_to_the_job(tmp_path, monkeypatch):
    encode = encoding.encode

    def wider(job, own, salt, features):
        plain = encode(job, own, salt, features)
        numbers = plain.arrays["numbers"]._replace(scale=40)
        return replace(plain, arrays={**plain.arrays, "numbers": numbers})

    monkeypatch.setattr(encoding, "encode", wider)
    with pytest.raises(IntegrityError, match=r"party 0 .* in another form than the job reads"):
        trained(tmp_path, "emulated", [FIRST], {"id": "id"})


@pytest.mark.parametrize("change", [lambda some: some[1:], lambda some: [*some, some[0]]])
def test_no_category_can_be_dropped_or_doubled(tmp_path, monkeypatch, change):
    present = coding.present
    monkeypatch.setattr(coding, "present", lambda *given: change(present(*given)))
    with pytest.raises(IntegrityError, match=r"party 1 .* has listed other categories"):
        trained(tmp_path, "emulated", [FIRST, SECOND], MATCHED)


def test_an_owner_cannot_drop_all_its_features(tmp_path, monkeypatch):
    monkeypatch.setattr(coding, "present", lambda *_: [])
    with pytest.raises(IntegrityError, match=r"party 1 .* has listed other categories"):
        trained(tmp_path, "emulated", [FIRST, {"id": IDS, "city": CITY}], MATCHED)


def test_no_class_can_be_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(CheckedSource, "classes", lambda *_: ["cat", "Dog"])
    with pytest.raises(IntegrityError, match=r"party 0 .* a label that is none of the classes"):
        trained(tmp_path, "emulated", [FIRST], {"id": "id"})


def test_nothing_that_an_owner_computes_in_the_clear_reaches_the_model(tmp_path, monkeypatch):
    tables, encoded = [FIRST, SECOND], own_rows.encoded
    models = trained(tmp_path, "emulated", tables, MATCHED, run=run_job)
    honest = predicted(tmp_path, "emulated", models, tables, MATCHED, run=run_job)

    def garbled(*given):
        own = encoded(*given)
        labels = own.labels and replace(own.labels, codes=own.labels.codes[::-1])
        columns = [
            x.model_copy(update={"categories": x.categories and x.categories[::-1]})
            for x in own.coding.columns
        ]
        other = own.coding.model_copy(update={"columns": columns}) if labels is None else own.coding
        return replace(own, features=own.features[::-1] * 3, labels=labels, coding=other)

    monkeypatch.setattr(own_rows, "encoded", garbled)
    monkeypatch.setattr(Moments, "of", lambda values, _: Moments(values[0], 1 + abs(values[0])))
    models = trained(tmp_path, "emulated", tables, MATCHED)
    found = predicted(tmp_path, "emulated", models, tables, MATCHED)
    np.testing.assert_allclose(np.double(found["p_cat"]), np.double(honest["p_cat"]), atol=1e-4)


def test_what_is_opened_and_what_the_receipt_tells(tmp_path):
    tables = [shuffled_rows(FIRST, range(11)), shuffled_rows(SECOND, range(1, 12))]
    outcome, *_ = trained(tmp_path, "emulated", tables, MATCHED, reveal={})
    opened = [x["what"] for x in outcome.revealed]
    assert [x for x in opened if not x.endswith(("what was committed", "committed model"))] == [
        "the ids that all `train` tables have",
        "whether the matched rows differ in their committed ids",
        "whether a committed category of party 1 has no feature",
        "whether a committed label of party 0 is of no class",
    ]
    text = outcome.files["receipt.json"]
    statement = receipts.decode(text, "the receipt").statement
    assert statement.facts["matched train"]["rows"] == 10
    assert sorted(x.record.what for x in statement.inputs) == ["categories", "train", "train"]
    assert not re.search(r'(?i)"(age|pay|city|oslo|P01)"', text.decode())
