"""The examples that committed jobs compute under MPC, against NumPy on the same cells."""

import numpy as np
import pytest
from support.examples import (
    CITIES,
    QUICK,
    open_examples,
    people,
    predicted,
    shuffled_rows,
    trained,
    with_gaps,
)
from support.jobs import Stated, columns_of, run_job

from mpcnet.commitments import checked_source, features, standardizing
from mpcnet.errors import InputError


@pytest.fixture
def seen(monkeypatch):
    return open_examples(monkeypatch)


def standardized(x, training, new=None):
    mean, spread = x[training].mean(0), x[training].std(0)
    spread = np.maximum(spread, np.abs(x - mean).max(0) / 500)
    varies = spread > np.abs(mean) / 2**20
    return ((x if new is None else new) - mean) / np.where(varies, spread, np.inf)


def close(result, expected, tolerance=3e-5):
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


def of_every_size(rows, seed=0):
    """Columns that are tiny, huge, far from 0, whole, constant, nearly so, and 0."""
    x = np.random.default_rng(seed).normal(size=(rows, 8))
    x = x * [1, 1e-9, 1e14, 3e3, 5, 0, 1e-3, 0] + [0, 0, 0, 1.7e9, 0, 7.25, 1e6, 0]
    x[:, 4] = np.rint(x[:, 4])
    return x


def one_hot(words, categories):
    return np.array([[word == x for x in categories] for word in words], float)


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("setup", "split"),
    [
        ("replicated", "columns"),
        ("additive2", "rows"),
        slow("fantastic4", "rows"),
        slow("ot2", "columns"),
    ],
)
def test_columns_of_any_size_are_standardized_by_the_training_rows(tmp_path, seen, setup, split):
    x, new = of_every_size(40), of_every_size(5, 1)
    y = (x[:, 0] > 0).astype(int)
    tables = [columns_of(x, range(3), y=y), columns_of(x, range(3, 8))]
    later = [columns_of(new, [2, 0, 1]), columns_of(new, range(3, 8))]
    if split == "rows":
        x[25:, 1] *= 1e5
        first, second = slice(25), slice(25, None)
        tables = [
            columns_of(x, range(8), first, y=y[first]),
            columns_of(x, range(7, -1, -1), second, y=y[second]),
        ]
        later = [columns_of(new, [3, 1, 2, 0, 4, 5, 6, 7])]
    models = trained(tmp_path, setup, tables, {"split": split, "holdout": 0.25})
    close(seen.x, standardized(x, seen.training))
    assert seen.y.tolist() == y.tolist()
    predicted(tmp_path, setup, models, later, {"split": split})
    close(seen.new, standardized(x, seen.training, new))


def test_a_held_out_outlier_lands_at_the_cap(tmp_path, seen):
    x = np.random.default_rng(0).normal(size=(24, 2))
    x[-1, 0], y = 1e8, [0, 1] * 12
    tables = {"train": columns_of(x, [0, 1], slice(20), y=y[:20])}
    tables["test"] = columns_of(x, [1, 0], slice(20, None), y=y[20:])
    trained(tmp_path, "emulated", [tables], {})
    close(seen.x, ((x - x[:20].mean(0)) / x[:20].std(0)).clip(-500, 500))
    assert seen.x.max() == pytest.approx(500, abs=0.01)


@pytest.mark.parametrize(
    ("split", "size", "offset"),
    [
        ("columns", 1e-9, 0),
        ("rows", 1e12, -3e14),
        slow("rows", 1e-9, 0),
        slow("columns", 1e12, -3e14),
        *(slow(split, 0, offset) for split in ("rows", "columns") for offset in (0, 5)),
    ],
)
def test_a_measured_label_comes_back_in_its_unit(tmp_path, split, size, offset):
    x = np.random.default_rng(0).normal(size=(32, 1))
    y = -2 * x[:, 0] * size + offset
    tables = [columns_of(x, [0], rows, y=y[rows]) for rows in (slice(20), slice(20, None))]
    if split == "columns":
        tables = [columns_of(x, [0]), {"y": y}]
    job = {"model": {"kind": "linear"}, "train": QUICK | {"batch_size": 32, "learning_rate": 0.5}}
    models = trained(tmp_path, "emulated", tables, {"split": split}, **job)
    found = predicted(tmp_path, "emulated", models, [columns_of(x, [0])], {"split": split})
    error = np.abs(np.array(found["prediction"], float) - y).max()
    assert error <= size * 1e-4 + abs(offset) * 1e-8 + 1e-18


@pytest.mark.parametrize(
    ("setup", "options"),
    [
        ("emulated", {}),
        slow("emulated", {"precision": 24}),
        slow("replicated", {"precision": 12}),
        ("replicated", {"guard": True, "rounding": "nearest"}),
        slow("additive3", {}),
        slow("fantastic4", {}),
    ],
)
def test_rows_are_matched_filled_and_encoded(tmp_path, seen, monkeypatch, setup, options):
    if setup == "emulated":  # so that all work is done in several pieces
        for module in (checked_source, features, standardizing):
            monkeypatch.setattr(module, "AT_ONCE", 50)
    age, pay, city, y, ids = people()
    age[0], city[1], gaps = 1e7, "Rome", np.arange(36) % 5 == 2  # the first two find no match
    first = {"id": ids, "age": age, "city": with_gaps(city, np.roll(gaps, 1)), "y": y}
    second = {"pay": with_gaps(pay, gaps), "id": ids}
    tables = [shuffled_rows(first, range(33)), shuffled_rows(second, range(2, 36))]
    data, tolerance = (
        {"split": "columns", "id": "id"},
        2 ** (5 - options.get("precision", 20)) + 1e-5,
    )
    models = trained(tmp_path, setup, tables, data | {"missing": "mean", "holdout": 0.2}, options)
    used = np.arange(2, 33)
    known = used[seen.training]
    pay[gaps] = pay[known[~gaps[known]]].mean()
    x = np.column_stack([age, one_hot(first["city"], sorted(CITIES, key=str.lower)), pay])
    close(seen.x, standardized(x[used], seen.training), tolerance)
    assert seen.y.tolist() == (used % 3).tolist()
    later = [shuffled_rows(first, [5, 7, 8, 9]), shuffled_rows(second, [7, 8, 9, 20, 21])]
    found = predicted(tmp_path, setup, models, later, data, options)
    close(seen.new, standardized(x[used], seen.training, x[7:10]), tolerance)
    assert [cell == "" for cell in found["prediction"]] == [x == "P05" for x in found["id"]]


def test_one_row_with_a_gap_and_an_unseen_category(tmp_path, seen, monkeypatch):
    age, pay, city, y, _ = people()
    table = {"age": age, "city": city, "pay": pay, "y": y}
    models = trained(tmp_path, "emulated", [table], {"missing": "mean"})
    row = {"pay": [""], "age": [30], "city": ["Rome"]}
    predicted(tmp_path, "emulated", models, [row], {"unseen": "ignore"})
    x = np.column_stack([age, one_hot(city, sorted(CITIES, key=str.lower)), pay])
    close(seen.new, standardized(x, slice(None), np.array([[30, 0, 0, 0, 0, pay.mean()]])))
    monkeypatch.undo()
    with pytest.raises(InputError, match="column 'city': no training row had this category"):
        predicted(tmp_path, "emulated", models, [row], {})
    for far in (1e5, -1e15):
        row = {"pay": [1.7e9, ""], "age": [40, far], "city": ["Oslo"] * 2}
        with pytest.raises(InputError, match="column 'age': a value is over 2,048 standard dev"):
            predicted(tmp_path, "emulated", models, [row], {})


@pytest.mark.parametrize("missing", ["mean", slow(-1)])
def test_owners_of_rows_get_what_they_get_without_commitments(tmp_path, seen, missing):
    age, pay, city, y, _ = people()
    city[:12], zips = np.where(city[:12] == "Lima", "OSLO", city[:12]), np.arange(36) % 3 + 10
    gaps = np.arange(36) % 5 == 2
    table = {"zip": zips, "age": with_gaps(age, gaps), "city": city, "pay": pay, "y": y}
    tables = [
        shuffled_rows(table, range(12)),
        dict(sorted(shuffled_rows(table, range(36)).items())),
    ]
    inputs = [{"train": Stated(x, {"categorical": ["zip"]})} for x in tables]
    data, results = {"split": "rows", "missing": missing, "holdout": 0.2}, []
    for run in (None, run_job):
        models = trained(tmp_path, "emulated", inputs, data, run=run)
        found = predicted(tmp_path, "emulated", models, tables, {"split": "rows"}, run=run)
        results.append((seen.x, seen.y, seen.new, np.array(found["p_emu"], float)))
    for committed, plain in zip(*results, strict=True):
        close(committed, plain, 2e-4)


def test_an_unmatched_value_that_would_drown_its_column_is_refused(tmp_path):
    age, pay, _, y, ids = people()
    age[0] = 1e12
    tables = [{"id": ids, "age": age, "y": y}, {"id": ids[1:], "pay": pay[1:]}]
    with pytest.raises(InputError, match="row 2, column 'age': the value is over a billion times"):
        trained(tmp_path, "emulated", tables, {"split": "columns", "id": "id"})


@pytest.mark.parametrize(
    ("kind", "precision", "tolerance"), [("u1", 20, 2e-5), ("u1", 12, 3e-4), slow("f4", 20, 1e-6)]
)
def test_arrays_are_used_as_they_were_committed(tmp_path, seen, kind, precision, tolerance):
    x = (np.random.default_rng(0).random((12, 1, 3, 2)) * 256).astype(kind)
    y, job = np.arange(12) % 3, {"model": {"kind": "network", "layers": ["flatten", {"linear": 3}]}}
    tables = [{"train": (x[rows], y[rows])} for rows in (slice(6), slice(6, None))]
    job |= {"train": QUICK | {"learning_rate": 1e-3}}
    options = {"precision": precision}
    models = trained(tmp_path, "replicated", tables, {"split": "rows"}, options, **job)
    expected = x / 255 if kind == "u1" else x
    assert np.abs(seen.x - expected).max() < tolerance
    assert seen.y.tolist() == y.tolist()
    if precision == 20:
        predicted(tmp_path, "replicated", models, [x[:2]], {"split": "rows"})
        assert np.abs(seen.new - expected[:2]).max() < tolerance


@pytest.mark.slow
def test_a_column_with_no_category_gives_no_feature(tmp_path, seen):
    age, _, _, y, _ = people()
    empty = {"kind": ["n/a"] * 36}
    tables = [{"age": age, "y": y, **empty}, empty]
    inputs = [{"train": Stated(x, {"categorical": ["kind"]})} for x in tables]
    models = trained(tmp_path, "emulated", inputs, {"split": "columns", "missing": "mean"})
    predicted(tmp_path, "emulated", models, tables, {"split": "columns"})
    for found in (seen.x, seen.new):
        close(found, standardized(age[:, None], slice(None)))


@pytest.mark.slow
def test_a_long_table_with_a_rare_value_and_a_column_of_gaps(tmp_path, seen):
    random = np.random.default_rng(0)
    x = random.normal(1e6, 2, (300_000, 2))
    x[:, 0], x[random.random(len(x)) < 0.999, 1] = np.arange(len(x)) == 5, np.nan
    tables = [{"train": (x, np.arange(len(x)) % 2)}]
    job = {"train": QUICK | {"max_steps": 1}, "reveal": {}}
    trained(tmp_path, "emulated", tables, {"missing": "mean"}, **job)
    close(seen.x, standardized(np.where(np.isnan(x), np.nanmean(x, 0), x), slice(None)))


def test_a_test_row_brings_no_new_class(tmp_path):
    table = {"city": ["Bern", "Oslo"] * 4, "y": list("aabb") * 2}
    inputs = [{"train": table, "test": table | {"y": [*"aabbaa", "new", "new"]}}] * 2
    with pytest.raises(InputError, match=r"row 8.*: no training row has this label"):
        trained(tmp_path, "emulated", inputs, {"split": "rows"})
