"""What a disk can hold: shares, checkpoints and a store, with their checksums made anew."""

import hashlib
import json
import shutil
import tempfile
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgpack
import numpy as np
import safetensors.numpy
import yaml
from blake3 import blake3
from support.formats import FIXTURES, predict_with
from support.fuzz.choices import Choices
from support.jobs import FEW
from support.memory import run_in_memory
from support.runs import start
from support.stores import EVERY_KIND, Listed, Stores

from mpcnet.config.job_file import load_job
from mpcnet.config.party_file import load_party
from mpcnet.data import shares_file
from mpcnet.errors import Error
from mpcnet.models import saved_model
from mpcnet.models.context import RunContext
from mpcnet.observer import Observer
from mpcnet.online import Party
from mpcnet.preproc.kinds import TruncationPair
from mpcnet.runtime.checkpoints import binding
from mpcnet.runtime.checkpoints.manager import CheckpointManager
from mpcnet.tasks.loading import load_task

STORE = FIXTURES.parents[1] / "preproc/store/fixtures/version1"
CHECKPOINTS = FIXTURES.parents[1] / "runtime/checkpoints/fixtures/version1"
STORED = [*EVERY_KIND, TruncationPair(4100, 3)]


def container(choose):
    """Whatever is read without a new checksum is what was written."""
    header = {"party": 1, "names": ["größe", None]}
    tensors = {"a": np.arange(4, dtype="u8").reshape(2, 2), "b": np.ones(2), "c": np.zeros(0, "u1")}
    data = shares_file.encode(header, tensors)
    end = 8 + int.from_bytes(data[:8], "little")
    table = json.dumps(choose.changed(json.loads(data[8:end]), json=True)).encode()
    data = len(table).to_bytes(8, "little") + table + data[end:]
    try:
        found = shares_file.decode(choose.pick([data, data, choose.damaged(data)]), "a file")
    except Error:
        return False
    assert repr((found[0], sorted(found[1].items()))) == repr((header, sorted(tensors.items())))
    return True


def changed_container(choose, data):
    """The container with its header or a tensor changed, under a right checksum."""
    end = 8 + int.from_bytes(data[:8], "little")
    metadata, tensors = json.loads(data[8:end])["__metadata__"], safetensors.numpy.load(data)
    header = json.loads(metadata["header"])
    inner = header.get("model")
    if choose.below(4) == 3 and tensors:
        name = choose.pick(sorted(tensors))
        x = np.atleast_1d(tensors.pop(name))
        with np.errstate(all="ignore"):  # a tensor may hold infinities
            options = [x[:0], x[None], x.ravel(), x.astype("i8"), x.astype("f4"), x * 0]
        options += [x[..., :1], np.full(x.shape, np.nan), np.zeros((), x.dtype)]
        tensors[choose.pick([name, name, name, "other"])] = np.array(
            choose.pick(options), order="C"
        )
    elif isinstance(inner, dict) and "text" in inner and choose.below(2):
        inner["text"] = json.dumps(choose.changed(json.loads(inner["text"]), json=True))
    elif choose.below(2):
        header = choose.changed(header, json=True)
    else:  # a small part is changed as often as a large one
        key = choose.pick(list(header))
        header[key] = choose.changed(header[key], json=True)
    return sealed(metadata, header, tensors)


def sealed(metadata, header, tensors):
    text, names = json.dumps(header), sorted(tensors)
    layout = [[name, tensors[name].dtype.name, tensors[name].shape] for name in names]
    preamble = [metadata["format"], metadata["version"], text, layout]
    content = json.dumps(preamble, separators=(",", ":")).encode()
    checksum = hashlib.sha256(content + b"".join(tensors[name].tobytes() for name in names))
    return safetensors.numpy.save(
        tensors, metadata | {"header": text, "checksum": checksum.hexdigest()}
    )


def models(choose):
    """Each party predicts with its changed file, as if the parties' headers were the same."""
    case = choose.pick(["emulated", "replicated", "fantastic4", "paillier", "onnx", "bert"])
    tape, files = choose.bytes(48), sorted((FIXTURES / case).glob("model?.shares"))
    changed = [changed_container(Choices(tape), path.read_bytes()) for path in files]
    with tempfile.TemporaryDirectory() as folder:
        try:
            with mock.patch.object(saved_model, "check_one_run"):
                predict_with(case, Path(folder), changed)
        except Error:
            return False
    return True


@cache
def _store(party):
    """The state, the index's table, its pages, and the records."""
    state, index, records = (
        (STORE / f"party{party}/stock.{name}").read_bytes()
        for name in ("state", "index", "records")
    )
    size = int.from_bytes(index[:8], "little")
    table, pages, at = msgpack.unpackb(index[24 : 24 + size]), [], 40 + size
    for _, _, count in table:
        pages.append(np.frombuffer(index[at : at + 32 * count], "<u8").tolist())
        at += 32 * count + 16
    return msgpack.unpackb(state[15:-32]), table, pages, records


def _write_store(choose, party, folder):
    """Returns whether anything but plain damage was done."""
    state, table, pages, records = _store(party)
    part, key = choose.below(4), blake3(state["generation"] + b"%d stock.index" % party).digest()
    table = msgpack.packb(choose.changed(table) if part == 0 else table)
    pages = [list(page) for page in pages]
    if part == 1:
        page = choose.pick(pages)
        page[choose.below(len(page))] = choose.pick([choose.below(32), 2**63, 2**64 - 1, 2**40])
    index = b""
    for piece in (len(table).to_bytes(8, "little"), table, *(np.array(x, "<u8") for x in pages)):
        index += bytes(piece) + blake3(
            len(index).to_bytes(8, "little") + bytes(piece), key=key
        ).digest(16)
    state = state | {"index": {"length": len(index), "checksum": blake3(index).digest()}}
    body = b"mpcnet stock\n\1\0" + msgpack.packb(choose.changed(state) if part == 2 else state)
    files = {"state": body + blake3(body).digest(), "index": index, "records": records}
    if part == 3:
        name = choose.pick(sorted(files))
        files[name] = choose.damaged(files[name])
    folder.mkdir()
    for name, content in files.items():
        (folder / f"stock.{name}").write_bytes(content)
    return part != 3


def stock(choose):
    """Damage gives no wrong item. Whoever can also write the checksums can write any."""
    tape, both, filling = choose.bytes(32), choose.below(2), choose.below(4) == 3

    def program(source, _):
        return [source.take(kind).derived() for kind in STORED]

    with tempfile.TemporaryDirectory() as folder:
        stores = Stores(Path(folder))
        for party, path in enumerate(stores.folders):
            forged = _write_store(Choices(tape if party or both else b""), party, path)
        try:
            if filling:
                stores.fill(STORED)
            if forged:
                stores.run(lambda _: Listed(STORED), program)
            else:
                stores.draw(STORED)  # which checks each item's relation
        except Error:
            return False
    return True


def checkpoints(choose):
    """All parties' newest checkpoints get the same change, and the job is started again."""
    kind, tape = choose.pick(["training", "predicting", "split"]), choose.bytes(48)
    count, protocol = (2, "emulated") if kind == "split" else (3, "replicated")

    def body(folder, channel):
        job, own = (
            load_job(folder / "job.yaml"),
            load_party(folder / f"{channel.id}.yaml", channel.id),
        )
        with CheckpointManager(job, own, Observer(), False) as keeper:
            task = load_task(job, own)
            keeper.open(channel, protocol)
            keeper.agree(channel, False)
            task.run(
                Party(channel, start(channel, protocol), {}), RunContext(checkpoints=keeper.store)
            )
            return keeper.facts["resumed_from"] is not None

    with tempfile.TemporaryDirectory() as temporary:
        folder = shutil.copytree(CHECKPOINTS / kind, Path(temporary, "study"))
        job = yaml.safe_load((folder / "job.yaml").read_text())
        job["data"] |= FEW
        job["reveal"] |= {"labels": [1], "activations": [0]} if kind == "split" else {}
        (folder / "job.yaml").write_text(json.dumps(job))
        roster = [
            {"id": n, "name": "p", "address": f"h:{n + 1}", "certificate": f"{n}.pem"}
            for n in range(count)
        ]
        for n in range(count):
            files = {"predict" if kind == "predicting" else "train": f"table{n}.csv"}
            files = {
                k: x for k, x in (files | {"model": f"{n}.shares"}).items() if (folder / x).exists()
            }
            own = {
                "id": n,
                "key": "k",
                "parties": roster,
                "inputs": files,
                "output": f"out/party{n}",
            }
            (folder / f"{n}.yaml").write_text(json.dumps(own))
            path = max(folder.glob(f"out/party{n}/checkpoints/*/*.shares"))
            path.write_bytes(changed_container(Choices(tape), path.read_bytes()))
        try:
            with mock.patch.object(
                binding, "identity", SimpleNamespace(fingerprint=lambda _: "any")
            ):
                return run_in_memory([partial(body, folder)] * count).results[0]
        except Error:
            return False
