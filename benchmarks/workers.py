"""How `workers` divides a job's CPU time and bytes: LeNet on made-up images, in `mpcnet local`.

Usage: python benchmarks/workers.py [--images N] [--batch-size B] [--workers K]...

Figures come from the reports, and are summed over the three parties of `replicated`. They leave
out the start of the processes, which only the command's seconds have. The first K is the base.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from plan_accuracy import edit, lenet

from mpcnet.runtime.template import write_study

PARTIES = range(3)
KEYS = {"cpu_seconds": ("CPU s", 1), "bytes_sent": ("MB", 1e6)}


def training(folder, images):
    lenet(folder)
    for owner in (0, 1):
        np.savez(folder / f"{owner}.npz", x=made_up(images // 2), y=np.arange(images // 2) % 10)


def predicting(folder, images):
    """With the model just trained, on twice as many images, which takes about as long."""
    np.save(folder / "new.npy", made_up(2 * images))
    for party in PARTIES:
        shutil.copy(folder / f"out/party{party}/model.shares", folder / f"{party}.shares")
        own = {"predict": "new.npy"} if party == 0 else {}
        edit(folder / f"party{party}.yaml", inputs={"model": f"{party}.shares", **own})
    job = {"data": {"owners": [0], "split": "rows"}, "reveal": {"predictions": [0]}}
    edit(folder / "job.yaml", ["train"], task="predict", model={"kind": "trained"}, **job)


def made_up(count):
    return np.random.default_rng().integers(256, size=(count, 1, 28, 28), dtype=np.uint8)


def run(folder, workers):
    """The command's seconds, and the reports."""
    edit(folder / "job.yaml", workers=workers)
    began, command = time.perf_counter(), [sys.executable, "-P", "-m", "mpcnet", "local", folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - began
    paths = [folder / f"out/party{party}/report.json" for party in PARTIES]
    return seconds, [json.loads(path.read_text()) for path in paths]


def shares(reports, base, key):
    """The whole, the main process's and each worker's part, and the largest part of the base."""
    whole, first = (sum(report[key] for report in each) for each in (reports, base))
    by_worker = zip(*(report.get("lanes", ()) for report in reports), strict=True)
    parts = [sum(worker[key] for worker in parties) for parties in by_worker]
    return [
        f"{whole / KEYS[key][1]:,.1f} ({whole / first:.0%})",
        f"{1 - sum(parts) / whole:.0%}",
        ", ".join(f"{part / whole:.0%}" for part in parts),
        f"{max(parts) / first:.0%}" if parts else "",
    ]


def main(images, batch_size, workers):
    titles = ["job", "K", "s", "command s"]
    for unit, _ in KEYS.values():
        titles += [f"{unit} (of K = {workers[0]})", "main", "workers"]
        titles += [f"a worker, of K = {workers[0]}"]
    print("|", " | ".join(titles), "|\n| --- |" + " ---: |" * (len(titles) - 1))
    with tempfile.TemporaryDirectory() as name:
        write_study(folder := Path(name), 3, "replicated", None)
        for job in training, predicting:
            job(folder, images)
            if job is training:
                train = {"epochs": 1, "batch_size": batch_size, "optimizer": "sgd"}
                edit(folder / "job.yaml", train=train)
            base = None
            for count in workers:
                seconds, reports = run(folder, count)
                base, slowest = base or reports, max(report["seconds"] for report in reports)
                cells = [job.__name__, str(count), f"{slowest:.1f}", f"{seconds:.1f}"]
                cells += [cell for key in KEYS for cell in shares(reports, base, key)]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1024, help="to train on")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--workers", type=int, action="append")
    arguments = parser.parse_args()
    main(arguments.images, arguments.batch_size, arguments.workers or [1, 2, 4])
