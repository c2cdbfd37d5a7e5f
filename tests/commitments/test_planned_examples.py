"""Plans of committed jobs on tables, against real runs of them."""

from dataclasses import replace

import numpy as np
import pytest
from support.committed import write_study
from support.examples import QUICK, people, with_gaps
from support.plans import planned, real
from support.runs import context_of

from mpcnet.net import Link
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.runtime.study import load_study
from mpcnet.tasks.loading import load_task

AGE, PAY, CITY, _, IDS = people(18)
FIRST = {"id": IDS, "age": with_gaps(AGE, np.arange(18) == 3), "y": np.arange(18) % 3}
SECOND = {"id": IDS, "city": CITY, "pay": PAY}


def run_as_planned(folder, setup, inputs, tolerance=0, **job):
    """Each party's files. The plan has stand-ins, and the dry run for a store the real rows."""
    write_study(folder, setup, inputs, **job)
    job, files = load_study(folder)
    tasks, written = [load_task(job, own) for own in files], {}

    def program(party):
        party.engine.channel.members = tuple(
            replace(x, host="memory") for x in files[party.id].endpoint().members
        )
        written[party.id] = tasks[party.id].run(party, context_of(party))[0]

    options = {"guard": job.guard, "committed": job.commit}
    dry_run = planned(setup, program, (), job.workers, **options)
    plan, ran = (
        plan_study(folder, Link(), Sizes()),
        real(setup, program, (), job.workers, **options),
    )
    assert (dry_run.kinds, dry_run.rounds) == (ran.kinds, ran.rounds)
    assert (plan["rounds"], plan["revealed"]) == (ran.rounds, ran.revealed)
    assert sum(x["items"] for x in plan["material"].values()) == sum(
        map(len, [ran.kinds, *ran.worker_kinds])
    )
    for sent in (dry_run.sent, [x["bytes_sent"] for x in plan["parties"]]):
        np.testing.assert_allclose(sent, ran.sent, tolerance)
    return [written[party] for party in sorted(written)]


@pytest.mark.parametrize(
    ("setup", "split", "guard", "workers"),
    [
        ("additive2", "columns", False, 1),
        pytest.param("additive2", "rows", False, 2, marks=pytest.mark.slow),
        pytest.param("replicated", "rows", True, 1, marks=pytest.mark.slow),
        pytest.param("fantastic4", "columns", False, 1, marks=pytest.mark.slow),
    ],
)
def test_training_and_predicting_are_planned_exactly(tmp_path, setup, split, guard, workers):
    tables = [FIRST, SECOND] if split == "columns" else [FIRST | SECOND] * 2
    data = {"owners": [0, 1], "split": split, "id": "id", "label": "y"}
    job = {"task": "train", "data": data | {"missing": "mean", "holdout": 0.2}, "train": QUICK}
    both = {"guard": guard, "workers": workers}
    models = run_as_planned(tmp_path, setup, [{"train": x} for x in tables], **both, **job)
    inputs = [{"model": files["model.shares"]} for files in models]
    for own, table in zip(inputs, tables, strict=False):
        own["predict"] = table
    job = {"task": "predict", "model": {"kind": "trained"}, "reveal": {"predictions": [0]}}
    run_as_planned(tmp_path, setup, inputs, 2e-3, data=data, **both, **job)


@pytest.mark.parametrize("commit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_joint_means_and_an_empty_column_are_planned_exactly(tmp_path, commit):
    tables = [FIRST | SECOND | {"city": [""] * 18}, FIRST | SECOND]
    data = {"owners": [0, 1], "split": "rows", "id": "id", "label": "y"}
    job = {"task": "train", "data": data | {"missing": "mean"}, "train": QUICK, "commit": commit}
    models = run_as_planned(tmp_path, "additive2", [{"train": x} for x in tables], **job)
    inputs = [
        {"model": files["model.shares"], "predict": table}
        for files, table in zip(models, tables, strict=True)
    ]
    job = {"task": "predict", "model": {"kind": "trained"}, "reveal": {"predictions": [0]}}
    run_as_planned(tmp_path, "additive2", inputs, 2e-3, data=data, commit=commit, **job)


@pytest.mark.slow
def test_a_folder_of_images_is_planned_exactly(tmp_path):
    from PIL import Image
    from support import hub

    hub.save(tmp_path / "model", "resnet")
    (tmp_path / "images").mkdir()
    for number in range(3):
        Image.new("RGB", (20 + number, 30)).save(tmp_path / f"images/{number}.png")
    inputs = [{"predict": tmp_path / "images"}, {"model": tmp_path / "model"}]
    job = {"model": {"kind": "imported", "owner": 1}, "reveal": {"predictions": [0]}}
    run_as_planned(tmp_path, "replicated", inputs, task="predict", data={"owners": [0]}, **job)
