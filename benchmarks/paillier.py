"""A split network's training step against the same with `phe`: `python benchmarks/paillier.py`.

mpcnet runs the example study in two processes over TLS. Its figure is both parties' CPU time for
keys and training, local networks and randomizers included, divided by the steps. `phe` does the
interactive layer alone, value by value, with its key made beforehand.
"""

import argparse
import secrets
import tempfile
import time
from pathlib import Path

import numpy as np
import phe
import yaml

from mpcnet.observer import Observer
from mpcnet.runtime.study import run_study
from mpcnet.runtime.template import write_study


def with_mpcnet(rows, width, size, bits, steps):
    """CPU seconds and megabytes of a step."""
    with tempfile.TemporaryDirectory() as name:
        write_study(folder := Path(name), 2, "paillier", None)
        for table in folder.glob("data/*.csv"):  # whole batches only
            header, *lines = table.read_text().splitlines(keepends=True)
            table.write_text("".join([header, *lines[: len(lines) // rows * rows]]))
        job = yaml.safe_load((folder / "job.yaml").read_text())
        del job["reveal"]["metrics"], job["data"]["holdout"]
        job["train"] |= {"batch_size": rows, "epochs": steps, "max_steps": steps}
        job["model"]["bottom"] = [{"linear": 64}, "relu", {"linear": width}]
        job["model"]["interactive"] = {"size": size, "key_bits": bits}
        (folder / "job.yaml").write_text(yaml.safe_dump(job))
        reports = [finished.report for finished in run_study(folder, Observer()).values()]
    phases = [report["phases"][name] for report in reports for name in ("keys", "train")]
    seconds, sent = (sum(phase[key] for phase in phases) for key in ("cpu_seconds", "bytes_sent"))
    return seconds / steps, sent / steps / 1e6


def with_phe(rows, width, size, bits):
    """The same two figures. Its numbers are shorter than mpcnet's, which favours it."""
    public, private = phe.generate_paillier_keypair(n_length=bits)
    sent = []

    def draw(shape, length):
        return np.array([secrets.randbits(length) for _ in np.ndindex(shape)], object).reshape(
            shape
        )

    def send(number):
        sent.append(number.ciphertext(be_secure=True))  # re-randomizes a computed one
        return number

    encrypt = np.frompyfunc(lambda value: send(public.encrypt(value)), 1, 1)
    decrypt = np.frompyfunc(lambda number: private.decrypt(send(number)), 1, 1)
    activations, gradients = draw((rows, width), 22), draw((rows, size), 20)
    guest, host = draw((width, size), 62), draw((width, size), 62)
    masks = draw((rows, size), 128), draw((width, size), 128)

    start = time.process_time()
    hidden = encrypt(activations)
    forward = decrypt(hidden @ guest + masks[0]) + activations @ host - masks[0]
    update = decrypt(hidden.T @ gradients + masks[1]) - masks[1]
    backward = decrypt(gradients @ (encrypt(host) + guest).T)
    seconds = time.process_time() - start

    assert (forward == activations @ (guest + host)).all()
    assert (update == activations.T @ gradients).all()
    assert (backward == gradients @ (guest + host).T).all()
    return seconds, len(sent) * bits / 4 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32, help="of a batch, at most 569")
    parser.add_argument("--width", type=int, default=8, help="the host's activations")
    parser.add_argument("--size", type=int, default=16, help="the interactive layer's outputs")
    parser.add_argument("--key-bits", type=int, default=2048, choices=(2048, 3072, 4096))
    parser.add_argument("--steps", type=int, default=20, help="that mpcnet's figure is a mean of")
    given = parser.parse_args()
    sizes = given.rows, given.width, given.size, given.key_bits
    print("{} rows, {} activations, {} outputs, {} bits".format(*sizes))
    ours, theirs = with_mpcnet(*sizes, given.steps), with_phe(*sizes)
    for name, (seconds, megabytes) in (("mpcnet", ours), ("phe", theirs)):
        print(f"{name:8}{seconds:8.2f} CPU s a step{megabytes:8.3f} MB")
    print(f"mpcnet is {theirs[0] / ours[0]:.0f} times faster")


if __name__ == "__main__":
    main()
