"""From commitments through training, a prediction and its audit, to verifying it all.

    python examples/receipts.py study

It writes `mpcnet init`'s study to that folder, and shows each command as it runs it there.
docs/how-to/receipts.md explains the steps.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

PREDICT = """\
protocol: replicated
task: predict
commit: true
data: {owners: [0, 1], split: columns, id: patient}
model: {kind: trained}
reveal: {predictions: [0]}
"""
AUDIT = """\
protocol: replicated
task: audit
data: {owners: [0, 1], split: columns, id: patient}
model: {kind: trained}
audit: {kind: kernel_shap, rows: [3], samples: 256, background: 8}
reveal: {audit: [0]}
"""
OWNERS = {0: "clinic", 1: "lab"}


def mpcnet(*arguments):
    print("\n$ mpcnet", *arguments, flush=True)
    command = [sys.executable, "-m", "mpcnet", *arguments]
    if status := subprocess.run(command, check=False).returncode:
        sys.exit(status)


def name_inputs(at_owners, at_all):
    """Set `inputs` in each party file."""
    for party in range(3):
        path = Path(f"party{party}.yaml")
        settings = yaml.safe_load(path.read_text())
        inputs = {**(at_owners if party in OWNERS else {}), **at_all}
        settings["inputs"] = {
            name: file.format(id=party, name=OWNERS.get(party)) for name, file in inputs.items()
        }
        path.write_text(yaml.safe_dump(settings, sort_keys=False))


def main(folder, run=mpcnet):
    def step(line):
        run(*line.split())

    run("init", str(folder))
    os.chdir(folder)
    job = Path("job.yaml")

    # Each owner commits to its table, and the parties train on what was committed.
    job.write_text(job.read_text() + "\ncommit: true\n")
    step("commit --id 0")
    step("commit --id 1")
    step("local")
    shutil.copy(job, "train.yaml")

    # The tables' first five patients stand in for new ones.
    for name in OWNERS.values():
        lines = Path(f"data/{name}.csv").read_text().splitlines(keepends=True)
        Path(f"data/{name}-new.csv").write_text("".join(lines[:6]))
    tables, model = {"predict": "data/{name}-new.csv"}, {"model": "out/party{id}/model.shares"}
    job.write_text(PREDICT)
    name_inputs(tables, model)
    step("local")
    shutil.copy(job, "predict.yaml")

    # Which features drove the third prediction?
    job.write_text(AUDIT)
    name_inputs(
        {**tables, "train": "data/{name}.csv"}, {**model, "receipt": "out/party{id}/receipt.json"}
    )
    step("local")

    # The audit's receipt links to the two before it, so it stands for all three runs.
    verify = "verify out/party0/receipt.json"
    step(f"{verify} --roster certs --job train.yaml --with out/party1/commitments/train.json")
    step(f"{verify} --roster certs --model out/party0/model.safetensors")
    step(f"{verify} --id 0 --job train.yaml")
    step(f"{verify} --id 0 --job predict.yaml --predictions out/party0/predictions.csv")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(sys.argv[1])
