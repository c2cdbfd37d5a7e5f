"""Plans of split networks under paillier, against runs with real keys."""

import numpy as np
import pytest
from support.jobs import FEW
from support.memory import run_in_memory
from support.processes import Study
from support.runs import context_of
from typer.testing import CliRunner

from mpcnet.cli.commands import app
from mpcnet.errors import ConfigError
from mpcnet.models.split.paillier.engines import NoShares
from mpcnet.net import Link
from mpcnet.online import Party
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.runtime.study import load_study
from mpcnet.tasks.loading import load_task

SMALL = {"kind": "split", "bottom": [{"linear": 2}], "interactive": {"size": 2}}


def study_of(folder, count, model=SMALL, **train):
    """Ten rows with the same ids at every party. Party 0 is the guest."""
    study, owners = Study(folder / "study", "paillier", count), list(range(count))
    for party in owners:
        x = np.random.default_rng(party).normal(1e9, 3, (10, 2))
        lines = [f"p{at},{a},{b}" + f",{at % 2}" * (party == 0) for at, (a, b) in enumerate(x)]
        header = f"id,a{party},b{party}" + ",y" * (party == 0)
        (study.folder / f"{party}.csv").write_text("\n".join([header, *lines]))
        study.edit(f"party{party}.yaml", inputs={"train": f"{party}.csv"}, threads=1)
    study.data = {"owners": owners, "split": "columns", "id": "id"}
    data = study.data | {"label": "y", "holdout": 0.3, **FEW}
    reveal = {"labels": owners[1:], "activations": [0], "metrics": [1]}
    reveal |= {"stopping": True} if "stop_below" in train else {}
    train = {"epochs": 2, "batch_size": 4, **train}
    study.edit("job.yaml", data=data, model=model, train=train, reveal=reveal)
    return study


def assert_plan_is_the_run(study):
    """Returns the plan, and each party's files."""
    job, files = load_study(study.folder)

    def body(channel):
        party = Party(channel, NoShares(channel), {})
        outcome = load_task(job, files[channel.id]).run(party, context_of(party))
        party.finish()
        return channel.bytes_sent, channel.rounds, party.revealed, outcome.files

    planned = plan_study(study.folder, Link(), Sizes())
    sent, rounds, revealed, written = zip(*run_in_memory([body] * len(files)).results, strict=True)
    assert [party["bytes_sent"] for party in planned["parties"]] == list(sent)
    assert (planned["rounds"], planned["revealed"]) == (rounds[0], revealed[0])
    return planned, written


def use_models(study, written, table):
    for party, files in enumerate(written):
        (study.folder / f"{party}.shares").write_bytes(files["model.shares"])
        study.edit(f"party{party}.yaml", inputs={table: f"{party}.csv", "model": f"{party}.shares"})


def test_training_and_prediction_are_planned_exactly(tmp_path):
    study = study_of(tmp_path, 2)
    planned, written = assert_plan_is_the_run(study)
    assert (planned["rows"], planned["steps"], planned["material"]) == (10, 4, {})
    use_models(study, written, "predict")
    reveal = {"activations": [0], "predictions": [0, 1]}
    study.edit("job.yaml", task="predict", data=study.data, train=None, reveal=reveal)
    planned, _ = assert_plan_is_the_run(study)
    (study.folder / "party1.yaml").unlink()
    assert plan_study(study.folder, Link(), Sizes())["bytes_sent"] == planned["bytes_sent"]
    (study.folder / "0.shares").unlink()
    with pytest.raises(ConfigError, match=r"no party's model\.shares is on this machine"):
        plan_study(study.folder, Link(), Sizes())


@pytest.mark.slow
def test_selective_steps_a_host_without_weights_and_further_training(tmp_path):
    model = SMALL | {"bottoms": {2: ["relu"]}}
    study = study_of(tmp_path, 3, model, selective=0.5, stop_below=1e-4)
    planned, written = assert_plan_is_the_run(study)
    assert "Training may stop early. The figures are for all its epochs." in planned["caveats"]
    use_models(study, written, "train")
    assert_plan_is_the_run(study)


def test_the_command_says_what_is_learnt_and_what_is_estimated(tmp_path):
    study = Study(tmp_path / "study", "paillier")
    arguments = ["plan", str(study.folder), "--rows", "2000"]
    text = " ".join(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.split())
    assert "Task train, 2,000 rows, 75 steps, under paillier." in text
    assert "a host with layers to train learns the labels" in text
    assert "The seconds are those of the encryption on one core" in text
