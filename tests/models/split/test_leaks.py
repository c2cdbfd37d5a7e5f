"""Under paillier, a job must name who learns the labels and the activations."""

import contextlib
import re
from types import SimpleNamespace

import pytest
import yaml
from support.jobs import columns_of
from support.processes import Study, mpcnet
from support.resuming import Small, X, Y
from support.runs import run_program
from support.split import run_split, with_models

from mpcnet.cli.summary import summarize
from mpcnet.config import layers
from mpcnet.config.job_file import load_job
from mpcnet.config.party_file import load_party
from mpcnet.errors import LeakError
from mpcnet.models import architecture
from mpcnet.models.split import examples
from mpcnet.models.split.design import Bottom
from mpcnet.models.split.paillier.interactive import HostSide
from mpcnet.tasks.loading import load_task

OFFER = "replicated, additive or fantastic4"
INPUTS = [
    {"train": columns_of(X, [0], y=Y.tolist())},
    *({"train": columns_of(X, [j])} for j in (1, 2)),
]
FIXED = {"kind": "split", "bottom": [{"linear": 2}], "bottoms": {2: "identity"}}


def refusals(study):
    """The key that each party refuses on its own files, as `check` and a run load them."""
    job, keys = load_job(study.folder / "job.yaml"), []
    for party in range(study.count):
        try:
            load_task(job, load_party(study.folder / f"party{party}.yaml", party))
            keys.append(None)
        except LeakError as error:
            keys.append(re.search(rf"reveal\.(\w+): does not name.*{OFFER}", str(error))[1])
    return keys


@pytest.mark.parametrize(
    ("reveal", "bottoms", "keys"),
    [
        ({"labels": [1, 2], "activations": [0]}, {}, [None] * 3),
        ({"labels": [1], "activations": [0]}, {2: ["tanh"]}, [None] * 3),
        ({"activations": [0]}, {1: "identity", 2: "identity"}, [None] * 3),
        ({"activations": [0]}, {}, ["labels"] * 3),
        ({"labels": [1], "activations": [0]}, {2: [{"residual": "layer_norm"}]}, ["labels"] * 3),
        ({"labels": [0, 2], "activations": [1]}, {}, ["activations", "activations", None]),
    ],
)
def test_each_party_refuses_what_it_can_see_before_it_meets_a_peer(tmp_path, reveal, bottoms, keys):
    study = Study(tmp_path, "paillier", 3)
    study.edit("job.yaml", reveal=reveal, model={"kind": "split", "bottoms": bottoms})
    assert refusals(study) == keys


def test_a_host_that_cannot_see_the_fault_hears_its_cause(tmp_path):
    study = Small(tmp_path, "paillier", emulate=True)
    with Study(tmp_path / "three", "paillier", 3) as three:
        study.folder, study.count = three.folder, 3
        study.edit("job.yaml", reveal={"labels": [0, 2], "activations": [1]})
        ended = study.run()
    assert all("reveal.activations" in str(error) for error in ended), ended
    assert not study.written()


def test_a_host_does_not_depend_on_the_check_of_the_guest(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "leaks", SimpleNamespace(check=lambda *_: None))
    monkeypatch.setattr(HostSide, "__init__", None)
    with pytest.raises(LeakError, match="does not name party 1,"):
        run_split(tmp_path, INPUTS, model=FIXED, reveal={"labels": [2]})


def test_the_saved_model_says_who_learns_and_predicting_leaks_no_labels(tmp_path):
    job = {"train": {"max_steps": 1}, "reveal": {"labels": [1], "activations": [0]}}
    trained = run_split(tmp_path, INPUTS, model=FIXED, **job)
    run_split(tmp_path, with_models(INPUTS, trained), **job)
    with pytest.raises(LeakError, match=r"reveal.labels: does not name party 1,"):
        run_split(tmp_path, with_models(INPUTS, trained), reveal={"labels": [2]})
    asking, reveal = with_models(INPUTS, trained, "predict"), {"predictions": [0]}
    with pytest.raises(LeakError, match=r"reveal.activations: .*party 0 is the guest"):
        run_split(tmp_path, asking, task="predict", reveal=reveal | {"activations": [1]})
    predicted = run_split(tmp_path, asking, task="predict", reveal=reveal | {"activations": [0]})
    for outcomes, labels in ((trained, [False, True, False]), (predicted, [False, False])):
        assert all(x.report["learnt"] == outcomes[0].report["learnt"] for x in outcomes)
        assert ["labels" in line for line in outcomes[0].report["learnt"]] == labels


def test_a_host_without_an_entry_does_not_hear_which_rows_are_hardest(tmp_path, monkeypatch):
    heard, chosen = [], HostSide.chosen
    monkeypatch.setattr(HostSide, "chosen", lambda *x: heard.append(rows := chosen(*x)) or rows)
    train = {"max_steps": 1, "batch_size": 8, "selective": 0.25}
    run_split(tmp_path, INPUTS, model=FIXED, train=train, reveal={"labels": [1]})
    assert sorted(map(len, heard)) == [2, 8]


def test_a_bottom_counts_as_trainable_exactly_if_its_module_has_parameters():
    needed = {"out_features", "out_channels", "out_capsules", "out_dim", "kernel_size", "nhead"}
    needed |= {"output_size"}
    given = [
        {"kind": kind, **dict.fromkeys(needed & model.model_fields.keys(), "1"), **more}
        for kind, model in layers.KINDS.items()
        if not issubclass(model, layers.Container) and kind != "Unflatten"
        for flags in [{"affine", "elementwise_affine"} & model.model_fields.keys()]
        for more in [{key: on} for key in flags for on in (True, False)] or [{}]
    ]

    def program(party):
        for layer in given:
            parsed = Bottom(shape=[1], layers=[layer]).layers
            for shape in ((2,) * axes for axes in range(1, 5)):
                with contextlib.suppress(ValueError):
                    module = architecture.sequence(parsed, shape)
                    break
            else:
                raise AssertionError(layer)
            assert layers.trainable(parsed) == bool(list(module.parameters())), layer

    run_program("emulated", program)


def test_the_summary_says_what_was_learnt(tmp_path):
    study = Small(tmp_path, "paillier", emulate=True)
    study.edit("job.yaml", reveal={"labels": [1], "activations": [0]})
    study.train(max_steps=1)
    said = "\n".join(summarize({"party 1": study.run()[1]}))
    assert "party 1 (lab) learnt the training rows' labels" in said
    assert re.search(r"party 0 \(clinic\), learnt .* activations of party 1 \(lab\)", said)


def test_init_writes_the_keys_and_says_what_they_mean(tmp_path):
    said = mpcnet("init", ".", "--protocol", "paillier", "--parties", 3, cwd=tmp_path).out
    reveal = yaml.safe_load((tmp_path / "job.yaml").read_text())["reveal"]
    assert (reveal["labels"], reveal["activations"]) == ([1, 2], [0])
    assert re.search(r"reveal.labels: .*labels: party 1 \(lab\), party 2", said)
    assert re.search(r"reveal.activations: .*party 0 \(clinic\)", said)
    assert OFFER in said
    assert "hint" not in said


@pytest.mark.slow
@pytest.mark.parametrize("reveal", [{"metrics": [0]}, {"activations": [0]}])
def test_the_commands_refuse(tmp_path, reveal):
    with Study(tmp_path, "paillier") as study:
        study.edit("job.yaml", reveal=reveal)
        study.local().failed_with(2, "reveal.labels", OFFER)
        for party in (0, 1):
            ended = mpcnet("check", "--id", party, "--wait", 0, cwd=tmp_path)
            assert ended.status == 2
            assert "reveal.labels" in ended.out + ended.err
    assert not study.written()
