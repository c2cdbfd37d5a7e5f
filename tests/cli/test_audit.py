"""An audit in real processes, from a preprocessing store."""

import csv

import pytest
from support.processes import Study, finish, mpcnet

TABLES = ["data/clinic.csv", "data/lab.csv"]


def name_inputs(study, *names):
    for party, table in enumerate(TABLES):
        output = f"out/party{party}"
        paths = {"model": f"{output}/model.shares", "receipt": f"{output}/receipt.json"}
        study.edit(f"party{party}.yaml", inputs={name: paths.get(name, table) for name in names})


@pytest.mark.slow
def test_one_audit_after_another_from_a_store(tmp_path):
    with Study(tmp_path, "additive", 2, "dealer") as study:
        study.edit("job.yaml", commit=True, train={"epochs": 1})
        assert study.local().status == 0
        data = {"owners": [0, 1], "split": "columns", "id": "patient"}
        job = {"data": data, "model": {"kind": "trained"}, "train": None}
        study.edit("job.yaml", task="predict", reveal={"predictions": [0]}, **job)
        name_inputs(study, "model", "predict")
        assert study.local().status == 0
        for audit, lines, more in (
            ({"kind": "kernel_shap", "rows": [1, 2], "background": 80}, 60, ["train"]),
            ({"kind": "knn_shapley", "ids": "P007", "detail": "rows"}, 455, ["train"]),
            ({"kind": "robustness", "rows": [5, 6, 7, 8], "sigma": 1, "samples": 50}, 4, []),
        ):
            study.edit("job.yaml", task="audit", audit=audit, reveal={"audit": [1]})
            name_inputs(study, "model", "receipt", "predict", *more)
            making = [study.start("offline", "--id", party) for party in range(3)]
            assert [(x.status, x.err) for x in map(finish, making)] == [(0, "")] * 3
            running = [study.party(party) for party in (0, 1)]
            assert [(x.status, x.err) for x in map(finish, running)] == [(0, "")] * 2
            assert study.report(1)["material"]["made_on_the_fly"] == 0
            with (study.output(1) / "audit.csv").open(newline="") as file:
                assert len(list(csv.DictReader(file))) == lines
            assert [len(list(study.output(x).glob("audit.*"))) for x in (0, 1)] == [0, 2]
            assert mpcnet("verify", study.output(1) / "receipt.json", cwd=tmp_path).status == 0
