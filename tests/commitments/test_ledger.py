"""Committed jobs from file to receipt, with owners that skip their own check."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import yaml
from support.committed import run_committed, run_study, write_study
from support.jobs import columns_of, predictions
from support.runs import every_protocol

from mpcnet.commitments import encoding, pedersen, receipts
from mpcnet.commitments.owner import Owner
from mpcnet.commitments.records import Plain
from mpcnet.commitments.store import Store
from mpcnet.data import shares_file
from mpcnet.errors import ConfigError, InputError, IntegrityError, RangeError
from mpcnet.observer import Observer
from mpcnet.tasks.committing import commit_party

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(3, 2, (24, 4)).round(3)
Y = (X[:, 0] + X[:, 3] > 6).astype(int)
WEIGHTS = {"weight": RANDOM.normal(size=(1, 4)), "bias": np.ones(1)}
DATA = {"owners": [0, 1], "split": "columns", "label": "y"}
TRAINING = {
    "task": "train",
    "data": DATA,
    "train": {"epochs": 1, "batch_size": 24},
    "reveal": {"model": [0]},
}
PREDICTING = {
    "task": "predict",
    "data": DATA,
    "model": {"kind": "trained"},
    "reveal": {"predictions": [1]},
}
SECURE = pytest.mark.parametrize("setup", ["replicated", "additive2"])


def tables(x=X, name="train"):
    return [{name: columns_of(x, [0, 1], y=Y.tolist())}, {name: columns_of(x, [2, 3])}]


def commit(folder, party):
    config = folder / f"party{party}.yaml"
    return {x.name: x for x in commit_party(party, config, folder / "job.yaml", Observer())}


def receipt_of(run):
    (text,) = {result.files["receipt.json"] for result in run.results if result}
    return receipts.decode(text, "the receipt")


@pytest.fixture
def careless(monkeypatch):
    """Owners skip their own check. What this returns has them also alter what they encode."""
    alter = [lambda plain: plain]

    def fitting(self, opening, make):
        plain = make(pedersen.salt(opening.seeds[self.id]))
        return alter[0](plain) if self.id == 1 else plain

    monkeypatch.setattr(Owner, "fitting", fitting)
    return lambda function: alter.insert(0, function)


def off_by(amount):
    def alter(plain):
        name, array = max(plain.arrays.items(), key=lambda entry: entry[1].integers.size)
        words = pedersen.as_words(array.integers).copy()
        words.reshape(-1)[5:6] += np.uint64(amount)
        return Plain({**plain.arrays, name: array._replace(integers=words)}, plain.about)

    return alter


@SECURE
@pytest.mark.parametrize("lie", ["one unit", "2**63", "a cell", "swapped rows"])
def test_the_check_catches_an_owner_that_skips_its_own(tmp_path, careless, setup, lie):
    write_study(tmp_path, setup, tables(), **TRAINING)
    commit(tmp_path, 0), commit(tmp_path, 1)
    x = X.copy()
    if lie == "a cell":
        x[7, 2] += 0.001
    elif lie == "swapped rows":
        x[[3, 4], 2:] = X[[4, 3], 2:]
    else:
        careless(off_by(1 if lie == "one unit" else 1 << 63))
    with pytest.raises(
        IntegrityError, match=r"^party 1 \(site1\) has shared an input 'train' that"
    ):
        run_committed(tmp_path, setup, tables(x), **TRAINING)
    assert not list(tmp_path.glob("out*/commitments/*.receipt.json"))


@SECURE
def test_the_check_catches_swapped_starting_weights(tmp_path, careless, setup):
    def inputs(weights):
        first, second = tables()
        return [first, second | {"model": safetensors.numpy.save(weights)}]

    job = TRAINING | {"model": {"kind": "logistic", "owner": 1}}
    write_study(tmp_path, setup, inputs(WEIGHTS), **job)
    made = commit(tmp_path, 1)
    signed = receipt_of(run_study(tmp_path, setup)).statement.inputs
    assert made["model"].digest in [each.record.digest for each in signed]
    with pytest.raises(IntegrityError, match=r"party 1 \(site1\) has shared an input 'model'"):
        run_committed(tmp_path, setup, inputs(WEIGHTS | {"bias": np.zeros(1)}), **job)


def test_under_the_guard_no_receipt_is_signed_for_values_out_of_range(tmp_path, monkeypatch):
    """They are the ones that were committed, and no reveal gives the guard its turn."""
    encode = encoding.encode
    monkeypatch.setattr(encoding, "encode", lambda *given: off_by(1 << 60)(encode(*given)))
    job = TRAINING | {"data": {"owners": [0]}, "model": {"kind": "linear"}, "reveal": {}}
    with pytest.raises(RangeError, match="the guard found"):
        run_committed(tmp_path, "replicated", [{"train": (X, X[:, 0])}], **job)
    assert not list(tmp_path.glob("out*/commitments/*.receipt.json"))


@pytest.mark.parametrize("number", ["NaN", "1e999"])
def test_a_commitment_with_a_number_that_json_lacks_is_refused(tmp_path, monkeypatch, number):
    spell = receipts.SignedRecord.model_dump_json
    monkeypatch.setattr(
        receipts.SignedRecord,
        "model_dump_json",
        lambda signed: spell(signed).replace('"test_rows":0', f'"test_rows":{number}'),
    )
    with pytest.raises(IntegrityError, match=r"party 0 .* sent no valid commitment"):
        run_committed(tmp_path, "emulated", tables(), **TRAINING)


def test_an_owner_finds_its_own_change_before_it_meets_anyone(tmp_path):
    write_study(tmp_path, "emulated", tables(), **TRAINING)
    before = commit(tmp_path, 1)["train"]
    assert (before.new, commit(tmp_path, 1)["train"].new) == (True, False)
    write_study(tmp_path, "emulated", tables(X + 1), **TRAINING)
    with pytest.raises(IntegrityError, match=r"train1.csv.* differs from .*mpcnet commit --id 1"):
        run_study(tmp_path, "emulated", before=pytest.fail)
    after = commit(tmp_path, 1)["train"]
    store = Store(tmp_path / "out1/commitments")
    assert store.standing("train").digest == after.digest != before.digest
    assert store.opening(before.digest).record.digest == before.digest
    assert store.opening_path(after.digest).stat().st_mode & 0o777 == 0o600


def test_a_pin_holds_an_owner_to_one_commitment(tmp_path, monkeypatch):
    write_study(tmp_path, "emulated", tables(), **TRAINING)
    pinned = commit(tmp_path, 1)["train"].digest
    job = TRAINING | {"commitments": {1: {"train": pinned}}}
    write_study(tmp_path, "emulated", tables(X + 1), **job)
    commit(tmp_path, 1)
    with pytest.raises(IntegrityError, match="and pin that"):
        run_study(tmp_path, "emulated")
    signed = receipt_of(run_committed(tmp_path, "emulated", tables(), **job)).statement.inputs
    assert signed[1].record.digest == pinned
    monkeypatch.setattr(Owner, "bound", lambda *_: None)
    with pytest.raises(IntegrityError, match=r"party 1 .* another commitment .* the job pins"):
        run_study(tmp_path, "emulated")


def test_a_lost_opening_is_named(tmp_path):
    write_study(tmp_path, "emulated", tables(), **TRAINING)
    made = commit(tmp_path, 0)["train"]
    (made.path.parent / f"{made.digest}.opening").unlink()
    with pytest.raises(IntegrityError, match=r"has no opening of party 0 .* restore the folder"):
        run_study(tmp_path, "emulated")
    assert commit(tmp_path, 0)["train"].new


def test_a_party_without_inputs_has_nothing_to_commit_to(tmp_path):
    write_study(tmp_path, "replicated", tables(), **TRAINING)
    with pytest.raises(ConfigError, match="party 2 brings no data or model"):
        commit(tmp_path, 2)


def with_models(files):
    inputs = [{} for _ in files]
    inputs[0]["predict"], inputs[1]["predict"] = (columns_of(X[:5], x) for x in ([0, 1], [2, 3]))
    return [own | {"model": file} for own, file in zip(inputs, files, strict=True)]


def trained(folder, setup, **job):
    run = run_committed(folder, setup, tables(), **TRAINING | job)
    return run, [result.files["model.shares"] for result in run.results if result]


@every_protocol
def test_a_prediction_is_tied_to_its_training(tmp_path, setup):
    training, files = trained(tmp_path, setup)
    run = run_committed(tmp_path, setup, with_models(files), **PREDICTING)
    first, second = receipt_of(training), receipt_of(run).statement
    assert [x.what for x in first.statement.outputs] == ["model", "revealed model"]
    assert second.links == {"training": first.digest}
    assert second.facts["model"] == first.statement.outputs[0].digest
    assert [(x.record.what, x.record.holders) for x in second.inputs] == [
        ("predict", (0,)),
        ("predict", (1,)),
    ]
    model = safetensors.numpy.load(training.results[0].files["model.safetensors"])
    expected = 1 / (1 + np.exp(-(X[:5] @ model["weight"][0] + model["bias"])))
    given = np.array(predictions(run.results[1])["p_1"], float)
    np.testing.assert_allclose(given, expected, atol=1e-3)

    (record,) = second.outputs
    other, opening = (
        Store(tmp_path / f"out{x}/commitments").opening(record.digest) for x in (0, 1)
    )
    assert pedersen.opens(record, opening.values, opening.seeds, opening.points)
    opened = np.ldexp(opening.values["predictions"], -record.items[0].scale)
    np.testing.assert_allclose(opened[:, 0], given, atol=1e-5)
    assert (other.values, list(other.seeds)) == (None, [0])

    for result in (training.results[0], run.results[0]):
        parts = [result.phases[name]["rounds"] for name in ("load and check", "compute", "commit")]
        assert min(parts) > 0
        bits = [x for x in result.revealed if x["what"].startswith("whether")]
        assert {np.prod(x["shape"]) for x in bits} == {1}


def rewritten(file, change):
    header, tensors = shares_file.decode(file, "")
    tensors = {name: x.copy() for name, x in tensors.items()}
    change(header, tensors)
    return shares_file.encode(header, tensors)


@SECURE
def test_the_check_catches_a_swapped_model(tmp_path, setup):
    _, files = trained(tmp_path, setup)
    _, others = trained(tmp_path, setup, train={"epochs": 2})

    def refused(files, message="do not hold the model that training committed to"):
        with pytest.raises(IntegrityError, match=message):
            run_committed(tmp_path, setup, with_models(files), **PREDICTING)

    def swap(other):
        weight = shares_file.decode(other, "")[1]["weight"]
        return lambda _, tensors: tensors.update(weight=weight)

    def nudge(_, tensors):
        tensors["bias"][-1] += np.uint64(1 << 63)

    refused([rewritten(file, swap(other)) for file, other in zip(files, others, strict=True)])
    refused([files[0], rewritten(files[1], nudge), *files[2:]])
    refused([rewritten(x, lambda header, _: header["model"]["classes"].reverse()) for x in files])
    refused([files[0], others[1], *files[2:]], r"party 1 \(site1\) stem from different runs")


def test_a_job_can_pin_the_model(tmp_path):
    run, files = trained(tmp_path, "emulated")
    _, others = trained(tmp_path, "emulated")
    job = PREDICTING | {"model": {"kind": "trained", "receipt": receipt_of(run).digest}}
    assert receipt_of(run_committed(tmp_path, "emulated", with_models(files), **job))
    with pytest.raises(IntegrityError, match="another model than the job pins"):
        run_committed(tmp_path, "emulated", with_models(others), **job)


def test_a_model_without_a_commitment_cannot_be_checked(tmp_path):
    _, files = trained(tmp_path, "emulated", commit=False)
    with pytest.raises(InputError, match="was trained without `commit: true`"):
        run_committed(tmp_path, "emulated", with_models(files), **PREDICTING)


@pytest.mark.parametrize(("then", "now"), [(True, False), (True, True), (False, False)])
def test_a_prediction_says_if_it_leaves_a_commitment_unchecked(tmp_path, monkeypatch, then, now):
    (_, files), said = trained(tmp_path, "emulated", commit=then), []
    monkeypatch.setattr(Observer, "notice", lambda _, text: said.append(text))
    run_committed(tmp_path, "emulated", with_models(files), **PREDICTING, commit=now)
    assert sum("this run does not check it" in text for text in said) == 2 * (then and not now)


def test_a_commitment_outlives_its_certificate(tmp_path):
    write_study(tmp_path, "emulated", tables(), **TRAINING)
    digest = commit(tmp_path, 0)["train"].digest
    shutil.move(tmp_path / "0.key", tmp_path / "old.key"), (tmp_path / "0.pem").unlink()
    run = run_committed(tmp_path, "emulated", tables(), **TRAINING)
    assert receipt_of(run).statement.inputs[0].record.digest == digest


PROGRAM = """
import mpcnet.ml

def score(party):
    x = party.input("X/1", owner=0)
    model = mpcnet.ml.load(party, "model", owner=1)
    return [model(x[at : at + 2]).reveal(to=0) for at in (0, 2)] + [x.sum().reveal()]
"""


def test_a_programs_arrays_and_models_are_checked(tmp_path, careless):
    def export(seed):
        torch.manual_seed(seed)
        module, path = torch.nn.Linear(4, 2), tmp_path / "model.onnx"
        with pytest.warns(DeprecationWarning, match="."):
            torch.onnx.export(module, torch.zeros(2, 4), path, dynamo=False)
        return path

    def write(x, seed, **more):
        np.save(tmp_path / "x.npy", x)
        inputs = [dict.fromkeys(["X/1", "spare"], tmp_path / "x.npy"), {"model": export(seed)}]
        write_study(tmp_path, "replicated", inputs, task="program", program="p.py:score", **more)

    (tmp_path / "p.py").write_text(PROGRAM)
    write(X, 0)
    made = commit(tmp_path, 0) | commit(tmp_path, 1)
    spare = made.pop("spare").digest
    assert made["X/1"].path.parent == tmp_path / "out0/commitments"
    assert yaml.safe_load(f"{made['X/1'].key}: 1") == {"X/1": 1}
    statement = receipt_of(run_study(tmp_path, "replicated")).statement
    assert [x.record.digest for x in statement.inputs] == [x.digest for x in made.values()]
    assert [(x.about["to"], x.items[0].shape) for x in statement.outputs] == [
        ([0], (4, 2)),
        ([0, 1, 2], ()),
    ]
    for x, seed, more, kind, message in [
        (X, 1, {}, IntegrityError, r"party 1 .* an input 'model' that is not what it committed"),
        (X[::-1], 0, {}, IntegrityError, r"party 0 .* an input 'X/1' that is not"),
        (X[:9], 0, {}, IntegrityError, r"party 0 .* 'X/1' of another form"),
        (X, 0, {"commitments": {0: {"spare": spare}}}, ConfigError, "which the run never used"),
    ]:
        write(x, seed, **more)
        with pytest.raises(kind, match=message):
            run_study(tmp_path, "replicated")
