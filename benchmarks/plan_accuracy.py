"""A plan's bytes, rounds and seconds beside those of `mpcnet local`, for three short jobs.

Usage: python benchmarks/plan_accuracy.py [--network LINK] [--setup S]... [JOB]...
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import yaml

from mpcnet.net import Link
from mpcnet.observer import Observer
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.runtime.study import run_study
from mpcnet.runtime.template import write_study

SETUPS = {
    "replicated": (3, "replicated", None),
    "fantastic4": (4, "fantastic4", None),
    "dealer": (2, "additive", "dealer"),
    "ot": (2, "additive", "ot"),
}
BERT_LAYER = """
from mpcnet.ml import functional as F

def main(party):
    x = party.input("x", owner=0)
    into, out, up, down = (party.input(name, owner=1) for name in ("into", "out", "up", "down"))
    heads = F.scaled_dot_product_attention(*(x @ into).reshape(128, 3, 12, 64).permute(1, 2, 0, 3))
    x = F.layer_norm(x + heads.permute(1, 0, 2).reshape(128, 768) @ out, (768,))
    return F.layer_norm(x + F.gelu(x @ up) @ down, (768,)).reveal(to=0)
"""


def edit(path, remove=(), **entries):
    kept = {k: v for k, v in yaml.safe_load(path.read_text()).items() if k not in remove}
    path.write_text(yaml.safe_dump(kept | entries))


def logistic(folder):
    """The study that `mpcnet init` writes, for one epoch."""
    edit(folder / "job.yaml", train={"epochs": 1})


def lenet(folder):
    """Two steps on 128 images each, which two owners share."""
    random = np.random.default_rng(0)
    for owner in (0, 1):
        images = random.integers(256, size=(128, 1, 28, 28), dtype=np.uint8)
        np.savez(folder / f"{owner}.npz", x=images, y=np.arange(128) % 10)
        edit(folder / f"party{owner}.yaml", inputs={"train": f"{owner}.npz"})
    blocks = [
        [{"conv2d": {"out_channels": width, "kernel_size": 5}}, {"maxpool2d": 2}, "relu"]
        for width in (20, 50)
    ]
    layers = [*blocks[0], *blocks[1], "flatten", {"linear": 500}, "relu", {"linear": 10}]
    edit(
        folder / "job.yaml",
        ["reveal"],
        data={"owners": [0, 1], "split": "rows"},
        model={"kind": "network", "layers": layers},
        train={"epochs": 1, "batch_size": 128, "optimizer": "sgd"},
    )


def bert_layer(folder):
    """One BERT-base layer on 128 tokens, with the sharing of its weights."""
    random = np.random.default_rng(0)
    shapes = {"into": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}
    for name, shape in {"x": (128, 768), **shapes}.items():
        np.save(folder / f"{name}.npy", random.normal(0, 0.03, shape))
    (folder / "layer.py").write_text(BERT_LAYER)
    edit(folder / "party0.yaml", inputs={"x": "x.npy"})
    edit(folder / "party1.yaml", inputs={name: f"{name}.npy" for name in shapes})
    sections = ["data", "model", "train", "reveal"]
    edit(folder / "job.yaml", sections, task="program", program="layer.py:main")


JOBS = {"logistic": logistic, "lenet": lenet, "bert-layer": bert_layer}


def compare(job, setup, network):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_study(folder, *SETUPS[setup])
        JOBS[job](folder)
        plan = plan_study(folder, Link.parse(network), Sizes())
        reports = [x.report for x in run_study(folder, Observer(), network=network).values()]
    cells = [job, setup]
    for key, join, form in (
        ("bytes_sent", sum, ","),
        ("rounds", max, ","),
        ("seconds", max, ".2f"),
    ):
        measured = join(report[key] for report in reports)
        cells += [f"{plan[key]:{form}}", f"{measured:{form}} ({plan[key] / measured - 1:+.1%})"]
    print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--setup", action="append", choices=SETUPS)
    parser.add_argument("--network", default="wan")
    arguments = parser.parse_args()
    print("| job | setup | bytes planned | sent | rounds planned | taken | s planned | taken |")
    print("| --- | --- |" + " ---: |" * 6)
    for job in arguments.jobs or JOBS:
        for setup in arguments.setup or ["replicated", "dealer"]:
            compare(job, setup, arguments.network)
