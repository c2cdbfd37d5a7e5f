"""Jobs with a party that sends only valid messages, but of values that its code would not give.

Bounds are proved from what an owner's code guarantees, so a lie that the guard did not check would
overflow unnoticed, though every word is in range.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import yaml
from support.examples import predicted, trained
from support.jobs import columns_of, run_job
from support.runs import evaluate

from mpcnet.commitments import encoding
from mpcnet.config.job_file import load_job
from mpcnet.data import shares_file
from mpcnet.errors import CheatError, InputError, RangeError
from mpcnet.ml import scaling
from mpcnet.ml.importers.hub.inputs import unpack
from mpcnet.online.fixed import Fixed
from mpcnet.plan import disclosure

GUARD = {"guard": True}
X = np.random.default_rng(0).normal(size=(8, 2))
Y = np.arange(8) % 2
COLUMNS = [columns_of(X, [0], y=Y), columns_of(X, [1])]


def caught(lies=True):
    return pytest.raises(RangeError, match="the guard found") if lies else nullcontext()


def share_instead(monkeypatch, liar, change):
    """Party `liar` shares `change(values, scale)` in place of each of its arrays."""
    honest = Fixed.input

    def shared(engine, owner, shape, values, scale, bound):
        if owner == liar == engine.channel.id:
            values = change(np.array(values), scale)
        return honest(engine, owner, shape, values, scale, bound)

    monkeypatch.setattr(Fixed, "input", staticmethod(shared))


@pytest.mark.parametrize(
    "run", [run_job, pytest.param(None, marks=pytest.mark.slow)], ids=["plain", "committed"]
)
def test_an_owner_that_goes_on_when_it_is_shown_that_a_value_is_far(tmp_path, monkeypatch, run):
    models = trained(tmp_path, "fantastic4", COLUMNS, {"split": "columns"}, run=run)

    def predict(factor):
        tables = [columns_of(X, [0]), columns_of(X * factor, [1])]
        return predicted(tmp_path, "fantastic4", models, tables, {"split": "columns"}, GUARD, run)

    if run:
        assert len(predict(1)["prediction"]) == 8
        with pytest.raises(InputError, match="column 'x1'"):
            predict(1e7)
    reveal = Fixed.reveal

    def unseen(x, to, what):
        flags = reveal(x, to, what)
        return None if what.startswith("which features") else flags

    monkeypatch.setattr(Fixed, "reveal", unseen)
    with caught():
        predict(1e7)


@pytest.mark.parametrize("lies", [False, True])
def test_an_owner_of_rows_that_fits_a_unit_but_not_the_next(tmp_path, monkeypatch, lies):
    def gapped(values, scale):
        if lies and values.dtype == bool:
            values[-2] = False
        return values

    share_instead(monkeypatch, 1, gapped)
    tables = [columns_of(X, [0], rows, y=Y[rows]) for rows in (slice(4), slice(4, None))]
    with caught(lies):
        assert trained(tmp_path, "fantastic4", tables, {"split": "rows"}, GUARD, run_job)


@pytest.mark.parametrize("mantissa", [0.5, 2**-20, 0, -0.5])
def test_a_label_whose_scale_has_a_false_mantissa(tmp_path, monkeypatch, mantissa):
    def false(values, scale):
        return np.full_like(values, mantissa) if scale == scaling._MANTISSA else values

    share_instead(monkeypatch, 1, false)
    tables, job = [columns_of(X, [0]), {"y": X[:, 1]}], {"model": {"kind": "linear"}}
    with caught(mantissa != 0.5):
        assert trained(tmp_path, "fantastic4", tables, {"split": "columns"}, GUARD, run_job, **job)


@pytest.mark.parametrize(("end", "step"), [(0, 0), (0, 1), (1, -1)])
def test_a_committed_range_that_leaves_out_a_value(tmp_path, monkeypatch, end, step):
    encode = encoding.encode

    def narrowed(*arguments):
        plain = encode(*arguments)
        plain.arrays["numbers.range"].integers[end] += step
        return plain

    monkeypatch.setattr(encoding, "encode", narrowed)
    with caught(step):
        assert trained(tmp_path, "replicated", COLUMNS[:1], {}, GUARD)


@pytest.mark.parametrize(("mask", "kind"), [(1, 1), (2, 0), (-1, 0), (1, 2)])
def test_a_mask_or_a_type_of_token_that_is_no_bit(mask, kind):
    tokens = np.array([[[7, 9], [1, mask], [0, kind]]], np.int16)
    with caught((mask, kind) != (1, 1)):
        found = evaluate("fantastic4", unpack, tokens, **GUARD)
        assert np.array_equal(np.stack(found, 1), tokens)


def test_a_changed_copy_of_any_part_of_a_saved_weight_stops_the_run(tmp_path):
    models = trained(tmp_path, "fantastic4", COLUMNS[:1], {}, run=run_job)
    saved = models[2].files["model.shares"]
    for part in range(3):
        header, tensors = shares_file.decode(saved, "")
        tensors["weight"] = weight = tensors["weight"].copy()
        weight[part] += 1
        models[2].files["model.shares"] = shares_file.encode(header, tensors)
        with pytest.raises(CheatError) as stop:
            predicted(tmp_path, "fantastic4", models, [columns_of(X, [0])], {}, run=run_job)
        assert 2 in stop.value.suspects


@pytest.mark.parametrize(
    ("guard", "split", "caveats"),
    [(True, "columns", []), (False, "columns", ["With"]), (True, "rows", ["Classes"])],
)
def test_a_plan_says_what_a_cheat_can_still_do(tmp_path, guard, split, caveats):
    data = {"owners": [0, 1], "split": split, "label": "y"}
    job = {"protocol": "fantastic4", "task": "train", "data": data, "guard": guard}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    lines = disclosure.trust(load_job(tmp_path / "job.yaml"), [])
    assert [line.split()[0] for line in lines[2:]] == caveats
