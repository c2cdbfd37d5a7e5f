"""Train a network on Fashion-MNIST, its rows split between two owners, beside its PyTorch twin.

    apt-get install dataset-fashion-mnist
    python examples/fashion_mnist.py /usr/share/datasets/fashion-mnist mlp --optimizer adam

It writes a study, runs `mpcnet local` on it, trains the twin in the clear from the same weights and
batches, and prints both test accuracies. `mlp` trains for one epoch, and `lenet` for 100 steps. It
needs PyTorch. The data is by Xiao, Rasul and Vollgraf of Zalando Research, under the MIT licence.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import yaml
from safetensors.torch import save_file
from torch import nn

from mpcnet.data.images import read_examples, read_labels
from mpcnet.ml.training import shuffled

SEED, BATCH = 0, 128
RATES = {"sgd": 0.1, "adam": 0.001}
STEPS = {"mlp": None, "lenet": 100}
LAYERS = {
    "mlp": "[flatten, linear: 128, relu, linear: 128, relu, linear: 10]",
    "lenet": """[conv2d: {out_channels: 20, kernel_size: 5}, max_pool2d: 2, relu,
                 conv2d: {out_channels: 50, kernel_size: 5}, max_pool2d: 2, relu,
                 flatten, linear: 500, relu, linear: 10]""",
}


def twin_of(name):
    if name == "mlp":
        hidden = [nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    )


def read(folder, part, rows=None):
    images, _ = read_examples(folder / f"{part}-images-idx3-ubyte.gz", None)
    return images[:rows], read_labels(folder / f"{part}-labels-idx1-ubyte.gz")[:rows]


def mpcnet(*arguments, **options):
    command = [sys.executable, "-m", "mpcnet", *map(str, arguments)]
    if status := subprocess.run(command, check=False, **options).returncode:
        sys.exit(status)


def write_study(study, data, twin, options):
    """Parties 0 and 1 each get half of the rows. Party 0 also brings the starting weights."""
    mpcnet("init", study, "--protocol", options.protocol, stdout=subprocess.DEVNULL)
    save_file(twin.state_dict(), study / "data/start.safetensors")
    for owner in (0, 1):
        inputs = {"model": "data/start.safetensors"} if owner == 0 else {}
        for name, arrays in data.items():
            x, y = (np.array_split(array, 2)[owner] for array in arrays)
            inputs[name] = f"data/{name}{owner}.npz"
            np.savez(study / inputs[name], x=x, y=y)
        edit(study / f"party{owner}.yaml", inputs=inputs)
    edit(
        study / "job.yaml",
        data={"owners": [0, 1], "split": "rows", "classes": list(range(10))},
        model={"kind": "network", "layers": yaml.safe_load(LAYERS[options.network]), "owner": 0},
        train={
            "epochs": 1,
            "max_steps": options.steps,
            "batch_size": BATCH,
            "optimizer": options.optimizer,
            "learning_rate": RATES[options.optimizer],
            "seed": SEED,
        },
        reveal={"metrics": [0]},
    )


def edit(path, **changes):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes, sort_keys=False))


def twin_accuracy(twin, data, options):
    (x, y), (test_x, test_y) = (
        (torch.tensor(images)[:, None] / 255, torch.tensor(labels).long())
        for images, labels in data.values()
    )
    kind = torch.optim.SGD if options.optimizer == "sgd" else torch.optim.Adam
    optimizer = kind(twin.parameters(), RATES[options.optimizer])
    for batch in torch.tensor(shuffled(len(x), SEED, "epoch", 0)).split(BATCH)[: options.steps]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x[batch]), y[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        guesses = torch.cat([twin(part).argmax(1) for part in test_x.split(1000)])
    return (guesses == test_y).double().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where the four IDX files are")
    parser.add_argument("network", choices=LAYERS)
    parser.add_argument("--optimizer", choices=RATES, default="sgd")
    parser.add_argument("--protocol", choices=["replicated", "additive"], default="replicated")
    parser.add_argument("--steps", type=int, help="stop after so many steps")
    parser.add_argument("--test-rows", type=int, help="test on the first so many images")
    parser.add_argument("--study", type=Path, help="a new folder in which to keep the study")
    options = parser.parse_args()
    options.steps = options.steps or STEPS[options.network]

    data = {
        "train": read(options.folder, "train"),
        "test": read(options.folder, "t10k", options.test_rows),
    }
    torch.manual_seed(SEED)
    twin = twin_of(options.network)
    with tempfile.TemporaryDirectory() as scratch:
        study = options.study or Path(scratch, "study")
        write_study(study, data, twin, options)
        mpcnet("local", study)
        report = json.loads((study / "out/party0/report.json").read_text())
    print(f"mpcnet's test accuracy: {report['metrics']['accuracy']:.4f}")
    print(f"PyTorch's test accuracy: {twin_accuracy(twin, data, options):.4f}")


if __name__ == "__main__":
    main()
