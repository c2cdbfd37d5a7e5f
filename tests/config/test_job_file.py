import hashlib
import re

import msgpack
import pytest
from support.settings import JOB, PARTY, write

from mpcnet.config.job_file import load_job
from mpcnet.config.model_kinds import MODEL_KINDS, KindSpec
from mpcnet.config.party_file import load_party
from mpcnet.errors import ConfigError

DEALT = JOB.replace("replicated", "additive\npreprocessing: dealer\ndealer: 2")
PROGRAM = "protocol: replicated\ntask: program\nprogram: score.py:score\n"
SOURCE = b"def score(party): ...\n"
PREDICT = """\
protocol: replicated
task: predict
data: {owners: [0, 1], split: columns, id: patient}
model: {kind: trained}
reveal: {predictions: [0]}
"""
AUDIT = PREDICT.replace("predictions", "audit").replace("task: predict", "task: audit")
AUDIT += "audit: {kind: kernel_shap, rows: 1}\n"
DIGEST = "ab" * 32
PINS = f"commitments: {{0: {{train: {DIGEST}}}}}\n"
PINNED = JOB + "commit: true\n" + PINS
AUDITED = PARTY.replace("{train:", "{model: m, receipt: r, predict: p, train:")
TWO = re.sub(r".*helper.*\n", "", PARTY)
HELPER = PARTY.replace("id: 0\n", "id: 2\n")


@pytest.fixture
def load(tmp_path):
    write(tmp_path / "score.py", SOURCE)
    return lambda text: load_job(write(tmp_path / "job.yaml", text))


def test_terms_hold_the_defaults_as_plain_data(load):
    terms = load(JOB).terms()
    assert terms == {
        "protocol": "replicated",
        "preprocessing": None,
        "dealer": None,
        "task": "train",
        "precision": 20,
        "rounding": "probabilistic",
        "guard": True,
        "range": "normal",
        "commit": False,
        "commitments": {},
        "workers": 1,
        "data": {
            "owners": [0, 1],
            "split": "columns",
            "id": "patient",
            "match": None,
            "label": "malignant",
            "text": None,
            "max_tokens": 128,
            "truncate": False,
            "classes": None,
            "holdout": 0.2,
            "folds": None,
            "max_rows": None,
            "min_rows": 50,
            "min_group": 10,
            "missing": "refuse",
            "unseen": "refuse",
        },
        "model": {
            "kind": "logistic",
            "layers": None,
            "owner": None,
            "receipt": None,
            "head": "keep",
            "freeze": [],
            "penalty": "l2",
            "C": 1,
            **{"n_estimators": 50, "max_depth": 4, "learning_rate": 0.2, "max_bins": 32},
            **{"reg_lambda": 1, "min_child_weight": None},
        },
        "predict": {"output": None, "max_new_tokens": 10, "temperature": 0, "batch_size": None},
        "train": {
            "epochs": None,
            "max_iter": None,
            "batch_size": 64,
            "checkpoint_every": None,
            "optimizer": "newton",
            "learning_rate": [0.01],
            "loss": "cross_entropy",
            **dict.fromkeys(["max_steps", "schedule", "clip_value", "clip_norm", "stop_below"]),
            **dict.fromkeys(["balanced", "amsgrad", "normalize", "stop_on_divergence"], False),
            "momentum": 0,
            "weight_decay": 0,
            "seed": 0,
        },
        "metrics": None,
        "top_k": 5,
        "audit": None,
        "reveal": {
            "model": [0],
            "metrics": [0, 1],
            "importances": [],
            "inference": [],
            "learning_rate": [],
            "stopping": False,
            "predictions": [],
            "audit": [],
            "statistics": [],
        },
    }
    assert msgpack.unpackb(msgpack.packb(terms)) == terms


def test_the_same_meaning_packs_to_the_same_bytes(load):
    other = JOB.replace("[0, 1]", "[1, 0]").replace("[0]", "0").replace("patient", "' PATIENT'")
    for ours, theirs in (
        ("", "train: {optimizer: newton, seed: 0}\nmodel: {penalty: l2, C: 1}\nguard: yes\n"),
        ("train: {optimizer: adam}\n", "train: {momentum: 0, epochs: 10}\n"),
    ):
        assert len({msgpack.packb(load(x).terms()) for x in (ours + JOB, theirs + other)}) == 1


@pytest.mark.parametrize(
    ("lines", "optimizer", "epochs"),
    [
        ("model: {kind: linear}", "newton", 10),
        ("train: {balanced: true, seed: 1, checkpoint_every: 2}", "newton", 10),
        ("train: {epochs: 10}", "adam", 10),
        ("train: {weight_decay: 0}", "adam", 10),
        ("train: {optimizer: sgd}", "sgd", 10),
        ("model: {owner: 0}", "adam", 10),
        ("model: {kind: linear}\ntrain: {loss: l1}", "adam", 200),
        ("model: {kind: network, layers: [{linear: 1}]}", "adam", 200),
        ("model: {kind: network, layers: [{linear: 1}]}\ntrain: {batch_size: 64}", "adam", 10),
    ],
)
def test_a_minibatch_key_keeps_the_training_as_it_is_set(load, lines, optimizer, epochs):
    job = load(JOB + lines)
    assert (job.optimizer, job.epochs(100), job.epochs(100_000)) == (optimizer, epochs, 10)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("train: {optimizer: newton, epochs: 3}", "train.optimizer.* train.epochs asks for mini"),
        ("train: {max_iter: 3, optimizer: adam}", "train.max_iter.* train.optimizer asks for"),
        ("train: {optimizer: newton, loss: l1}\nmodel: {kind: linear}", "train.loss asks for"),
        ("train: {learning_rate: 1}\nmodel: {C: 2}", "model.C.* train.learning_rate asks for"),
        ("model: {kind: network, layers: [relu], penalty: l2}", "model.penalty.*weight_decay"),
        ("model: {kind: linear, C: 2}", "model.C.*needs `penalty: l2`"),
        ("model: {penalty: none, C: 2}", "model.C.*needs `penalty: l2`"),
        ("model: {C: 0}", "model.C"),
    ],
)
def test_a_key_of_newtons_method_is_never_ignored(load, lines, message):
    with pytest.raises(ConfigError, match=message):
        load(JOB + lines)


def test_pins_and_audits_pack_alike_however_they_are_spelt(load):
    def packed(text):
        return msgpack.packb(load(text).terms())

    job = JOB + "model: {owner: 0}\ncommit: true\ncommitments: "
    train, model = f"train: {DIGEST}", f"model: {DIGEST}"
    one = f"{{0: {{{train}, {model}}}, 1: {{{train}}}}}"
    other = f"{{1: {{train: {DIGEST.upper()}}}, 0: {{{model}, {train}}}}}"
    assert packed(job + one) == packed(job + other)
    full = AUDIT.replace("rows: 1", "rows: [1], owner: 0, samples: 1024") + "commit: true"
    assert packed(AUDIT) == packed(full) != packed(full.replace("owner: 0", "owner: 1"))


def test_a_program_is_its_hash_and_keeps_the_bytes_that_were_hashed(load, tmp_path):
    job = load(PROGRAM)
    write(tmp_path / "score.py", "changed")
    assert (job.program.file, job.program.source) == (tmp_path / "score.py", SOURCE)
    digest = hashlib.sha256(SOURCE).hexdigest()
    assert job.terms()["program"] == {"function": "score", "sha256": digest}
    assert "score.py" not in repr(job.terms())
    assert load(PROGRAM).terms() != job.terms()


def test_the_dealer_does_not_compute(load):
    assert load(JOB).group(3) == (0, 1, 2)
    assert load(DEALT).group(4) == (0, 1, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB.replace("protocol: replicated", ""), "protocol: is missing"),
        (JOB.replace("replicated", "emulated"), "`mpcnet local --emulate`"),
        (JOB.replace("replicated", "replicate"), "did you mean replicated?"),
        (JOB.replace("replicated", "additive"), "preprocessing: is missing"),
        (DEALT.replace(": dealer", ": ot"), "dealer: has no use with `preprocessing: ot`"),
        (DEALT.replace("dealer: 2", ""), "dealer: is missing"),
        (JOB + "dealer: 2", "dealer: has no use with protocol replicated"),
        (JOB + PINS, "commitments: are checked only with `commit: true`"),
        (PINNED.replace(DIGEST, "abc"), "commitments.0.train: must be the 64 hex digits"),
        (PINNED.replace("{0:", "{clinic:"), "commitments: takes the ids of parties"),
        (PINNED.replace("{train", "{test"), "commitments.0.test: party 0 commits only to train"),
        (PINNED.replace("{0:", "{2:"), "commitments.2.train: party 2 commits to no input"),
        (PREDICT + "commit: true\n" + PINS, "party 0 commits only to predict"),
        (
            PREDICT.replace("trained", f"trained, receipt: {DIGEST}"),
            "receipt: is checked only with",
        ),
        (PINNED + f"model: {{receipt: {DIGEST}}}", "model.receipt: needs `kind: trained`"),
        (AUDIT.replace("trained", "trained, receipt: ab"), "model.receipt: must be the 64 hex"),
        (AUDIT + "commit: false", "commit: cannot be false"),
        (AUDIT + PINS, "commitments: has no use with task audit"),
        (AUDIT.replace("replicated", "paillier"), "task: needs shared data"),
        (AUDIT.replace("task: audit", "task: predict"), "audit: has no use with task predict"),
        (AUDIT.replace("{audit:", "{predictions:"), "predictions: has no use with task audit"),
        (AUDIT.replace("[0]}", "[]}"), "reveal.audit: is missing"),
        (AUDIT.replace("trained", "imported, owner: 1"), "an imported model is trained first"),
        (AUDIT.split("audit: {")[0], "audit: is missing"),
        (AUDIT.replace("kernel_shap", "kernelshap"), "did you mean kernel_shap?"),
        (AUDIT.replace(", rows: 1", ""), "audit.rows: is missing"),
        (AUDIT.replace("rows: 1", "rows: [0]"), "audit.rows: must be all, or numbers of rows from"),
        (AUDIT.replace("rows: 1", "rows: []"), "audit.rows: must be all, or numbers of rows from"),
        (AUDIT.replace("rows: 1", "rows: [1, 01]"), "audit.rows: has an entry twice"),
        (AUDIT.replace("rows: 1", "rows: 1, ids: a"), "audit.ids: clashes with audit.rows"),
        (AUDIT.replace("rows: 1", "ids: a").replace(", id: patient", ""), "ids: needs data.id"),
        (AUDIT.replace("rows: 1", "rows: 1, owner: 2"), "audit.owner: is not among data.owners"),
        (AUDIT.replace("rows: 1", "rows: 1, sigma: 1"), "sigma: has no use with kind kernel_shap"),
        (AUDIT.replace("rows: 1", "rows: 1, background: 0"), "background: must be mean, or a"),
        (AUDIT.replace("rows: 1", "rows: 1, samples: 65537"), "samples: must be at most 65,536"),
        (AUDIT.replace("kernel_shap", "robustness"), "audit.sigma: is missing"),
        (AUDIT.replace("kernel_shap", "robustness, sigma: 1, samples: 9"), "take 10 or more"),
        (JOB + "model: {kind: imported}", "model.owner: is missing"),
        (JOB + "model: {freeze: trunk}", "model.freeze: needs `kind: imported`"),
        (JOB + "predict: {output: logits}", "predict: has no use with task train"),
        (JOB.replace("holdout: 0.2", "text: note"), "data.text: needs a language model"),
        (JOB.replace("holdout: 0.2", "text: [a, A]"), "text: is the same column as data.text"),
        (JOB.replace("holdout: 0.2", "text: [a, b, c]"), "data.text: must be a list of at most 2"),
        (JOB.replace("holdout: 0.2", "truncate: true"), "data.truncate: needs data.text"),
        (PREDICT.replace(" split: columns,", ""), "data.split: is missing"),
        (PREDICT.replace("trained", "imported, owner: 1, head: new"), "head: has no use with task"),
        (JOB + "model: {kind: network}", "model.layers: is missing"),
        (JOB + "model: {layers: [relu]}", "model.layers: needs `kind: network`"),
        (JOB + "model: {kind: trained}", "trained needs `task: predict`"),
        (JOB + "train: {loss: mse}", "train.loss: is for measurements"),
        (JOB + "train: {stop_below: 0.1}", "allow that with `stopping: true` under `reveal`"),
        (JOB + "train: {optimizer: sgd, amsgrad: true}", "amsgrad: needs `optimizer: adam`"),
        (JOB + "train: {learning_rate: [0.1, 1e-1]}", "learning_rate: has an entry twice"),
        (JOB + "train: {learning_rate: 0}", "train.learning_rate: must be more than 0"),
        (JOB + "train: {schedule: step}", "train.schedule.gamma: is missing"),
        (JOB + "metrics: [rmse]", "metrics: rmse does not apply to classes"),
        (JOB + "top_k: 3", "top_k: needs top_k_accuracy"),
        (JOB.replace("holdout: 0.2", "classes: [a, A]"), "data.classes: names a class twice"),
        (JOB.replace("model", "predictions"), "reveal.predictions: has no use with task train"),
        (PREDICT + "train: {epochs: 1}", "train: has no use with task predict"),
        (PREDICT.replace("trained", "linear"), "needs `model: {kind: trained}`"),
        (PREDICT.replace("predictions", "model"), "reveal.model: has no use with task predict"),
        (PREDICT.replace("[0]", "[]"), "reveal.predictions: is missing"),
        (PREDICT.replace("[0]", "[2]"), "party 2 has no ids"),
        (JOB + "precision: 25", "precision: must be at most 24"),
        (JOB + "precision: 11", "precision: must be at least 12"),
        (JOB + "train: {momentum: 0.9}", "train.momentum: needs `optimizer: sgd`"),
        (JOB + "train: {batch_size: 0}", "train.batch_size: must be at least 1"),
        (JOB.replace("0.2", "20"), "data.holdout: must be less than 1"),
        (JOB.replace("owners: [0, 1]", "owners: []"), "data.owners: is empty"),
        (JOB.replace("owners: [0, 1]", "owners: [1, 1]"), "data.owners: names a party twice"),
        (JOB.replace("malignant", "Patient"), "data.label: is the same column as data.id"),
        (JOB + "program: score.py:score", "program: has no use with task train"),
        ("protocol: replicated\ntask: train", "data: is missing"),
        ("protocol: replicated\ntask: program", "program: is missing"),
        (PROGRAM + "reveal: {model: [0]}", "reveal: has no use with task program"),
        (PROGRAM.replace(":score", ""), "program: must be written as file.py:function"),
        (PROGRAM.replace("score.py", "absent.py"), "absent.py: No such file"),
    ],
    ids=lambda value: value[-30:],
)
def test_faults(load, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    ("job", "party", "message"),
    [
        (JOB, TWO, "replicated needs exactly 3 parties"),
        (JOB.replace("replicated", "fantastic4"), PARTY, "fantastic4 needs exactly 4 parties"),
        (PROGRAM + "commit: true\n" + PINS.replace("train", "x"), PARTY, "has no such input"),
        (AUDIT, AUDITED.replace("receipt: r, ", ""), "inputs.receipt: is missing"),
        (AUDIT.replace("kernel_shap", "robustness, sigma: 1"), AUDITED, "train: would not be read"),
        (DEALT, TWO, "dealer: there is no party 2"),
        (DEALT.replace("dealer: 2", "dealer: 1").replace("0, 1", "0"), TWO, "at least 2 parties"),
        (JOB.replace("[0]", "[3]"), PARTY, "reveal.model: there is no party 3"),
        (DEALT.replace("owners: [0, 1]", "owners: [0, 2]"), PARTY, "owners: party 2 is the dealer"),
        (DEALT.replace("cs: [0, 1]", "cs: [2]"), PARTY, "metrics: party 2 is the dealer"),
        (DEALT, HELPER, "inputs: party 2 is the dealer"),
        (DEALT.split("task")[0] + PROGRAM.split("\n", 1)[1], HELPER, "a dealer brings no data"),
        (JOB, HELPER, "party 2 is not among data.owners"),
        (JOB, PARTY.replace("train:", "test:"), "inputs.train: is missing"),
        (JOB, PARTY.replace("train:", "trian:"), "inputs.trian: would not be read"),
        (JOB, PARTY.replace("{train:", "{test: t.csv, train:"), "clashes with data.holdout"),
        (JOB + "model: {owner: 0}", PARTY, "inputs.model: is missing; party 0 is model.owner"),
        (
            JOB.replace("holdout: 0.2", "") + "train: {learning_rate: [1, 2]}",
            PARTY,
            "held-out rows",
        ),
        (PREDICT, PARTY, "inputs.train: would not be read; task predict reads only predict, model"),
        (PREDICT, re.sub("inputs.*", "", HELPER), "inputs.model: is missing"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_job_that_does_not_fit_the_party(load, tmp_path, job, party, message):
    party = load_party(write(tmp_path / "party.yaml", party), int(party[4]))
    job = load(job)
    with pytest.raises(ConfigError, match=re.escape(message)):
        job.check(party)


@pytest.mark.parametrize(
    ("job", "party"),
    [
        (DEALT, PARTY),
        (DEALT, re.sub("inputs.*", "", HELPER)),
        (JOB, re.sub("inputs.*", "", HELPER)),
        (JOB.replace("holdout: 0.2", ""), PARTY.replace("{train:", "{test: t.csv, train:")),
        (PROGRAM, HELPER.replace("train:", "x:")),
        (PINNED, PARTY),
        (AUDIT.replace("trained", f"trained, receipt: {DIGEST}"), AUDITED),
    ],
    ids=["owner", "dealer", "helper", "test table", "program", "pinned", "audit"],
)
def test_a_job_that_fits(load, tmp_path, job, party):
    party = load_party(write(tmp_path / "party.yaml", party), int(party[4]))
    assert load(job).check(party) is None


def test_a_kind_refuses_the_keys_of_train_that_it_does_not_follow(load, monkeypatch):
    monkeypatch.setitem(MODEL_KINDS, "toy", KindSpec("toy:Toy", train_keys=("balanced",)))
    toy = JOB + "model: {kind: toy}\n"
    assert load(toy + "train: {balanced: true, seed: 3}").train.seed == 3
    with pytest.raises(ConfigError, match=r"train\.epochs: has no use with `kind: toy`; remove it"):
        load(toy + "train: {balanced: true, epochs: 3}")
