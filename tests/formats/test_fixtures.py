"""Files of every stored format stay readable, and mean what docs/reference/formats.md says.

The fixtures are never changed once released. `tools/record_fixtures.py` made them.
"""

import base64
import csv
import gzip
import io
import json
import re
import shutil
import struct
import zlib
from hashlib import sha256
from types import SimpleNamespace

import msgpack
import numpy as np
import pandas
import pytest
import safetensors
import safetensors.numpy
import xgboost
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from py_arkworks_bls12381 import G1Point, Scalar
from support import describing, formats
from support.committed import run_committed
from support.formats import FIXTURES, Replay, predict_with, replayed, stored
from support.jobs import FEW, predictions
from support.processes import mpcnet
from support.runs import run_program

from mpcnet.commitments.signatures import Signer, verifies
from mpcnet.config.job_file import load_job
from mpcnet.config.party_file import load_party
from mpcnet.config.protocols import FOR_JOBS
from mpcnet.crypto.vectors import ORDER
from mpcnet.kernels import bits
from mpcnet.ml.importers import loading
from mpcnet.ml.layers.module import secret
from mpcnet.net import identity, terms
from mpcnet.runtime import outputs
from mpcnet.tasks.program import result_files
from mpcnet.tasks.verify.verifying import Request, examine

ROOT = FIXTURES.parents[2]
STUDY, COMMITTED = FIXTURES / "replicated", FIXTURES / "committed"
PAGE = (ROOT / "docs/reference/formats.md").read_text("utf-8")


def values(columns):
    named = [cells for name, cells in columns.items() if name.startswith("p_")]
    return np.array(named or [columns["prediction"]], float).T


def table(path):
    header, *rows = csv.reader(path.read_text("utf-8").splitlines())
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize("case", sorted(x.parent.name for x in FIXTURES.glob("*/predict.yaml")))
def test_stored_shares_predict_as_the_model_in_the_clear(tmp_path, committed_study, case):
    if case == "committed":
        outcome = SimpleNamespace(files=committed_study("predict.yaml", "model", "predict"))
    else:
        outcome = predict_with(case, tmp_path)[0]
    columns = predictions(outcome)
    np.testing.assert_allclose(values(columns), stored(f"{case}/expected.json"), atol=2e-3)


def test_stored_trees_load_into_xgboost_and_name_their_features():
    folder = FIXTURES / "trees"
    cells = table(folder / "examples0.csv") | table(folder / "examples1.csv")
    features = [(x["column"], x["category"]) for x in stored("trees/features.json")]
    x = [
        [cell == category if category else float(cell or "nan") for cell in cells[column]]
        for column, category in features
    ]
    model = xgboost.Booster({"nthread": 1}, model_file=folder / "model.json")
    found = model.predict(xgboost.DMatrix(np.transpose(x)))
    np.testing.assert_allclose(found, stored("trees/expected.json"), atol=1e-6)
    importances = table(folder / "importances.csv")
    assert sorted(importances["column"]) == sorted(column for column, _ in features)
    assert sum(map(float, importances["importance"])) == pytest.approx(1, abs=1e-4)


def test_the_stored_statistics_are_made_again(tmp_path):
    folder, asked = FIXTURES / "described", stored("described/statistics.json")
    tables = describing.tables_of(
        describing.read((folder / "examples.csv").read_bytes()), "columns"
    )
    outcome = describing.watch(tmp_path, tables, "columns", asked).results[0]
    assert outcome.report["tables"] == stored("described/tables.json")
    for name, content in outcome.files.items():
        then, now = map(describing.read, ((folder / name).read_bytes(), content))
        pandas.testing.assert_frame_equal(now[then.columns], then, rtol=1e-3)


def test_the_stored_curves_are_of_the_same_bins():
    roc, bins = (table(FIXTURES / f"trees/{name}.csv") for name in ("roc", "calibration"))
    assert roc["threshold"][:0:-1] == bins["low"]
    positives = np.array([bins["count"], bins["observed"]], float).prod(0)[::-1].cumsum()
    rates = np.array(roc["true_positive_rate"][1:], float)
    np.testing.assert_allclose(rates, positives / positives[-1], atol=1e-5)


def test_stored_coefficients_are_those_of_lifelines():
    columns = table(FIXTURES / "cox/coefficients.csv")
    assert (
        " ".join(columns) == "owner column category estimate std_error ci_low ci_high p_value note"
    )
    assert columns["note"] == ["", "", "reference", "", ""]
    plain = stored("cox/coefficients.json")
    for at, name in zip((0, 1, 3, 4), ("age", "dose", "arm_b", "arm_c"), strict=True):
        assert f"{columns['column'][at]}_{columns['category'][at]}".rstrip("_") == name
        found = {key: float(columns[key][at]) for key in plain[name]}
        assert found == pytest.approx(plain[name], rel=1e-3)


def opened(case):
    """A model's tensors, by the page's description alone."""
    paths = sorted((FIXTURES / case).glob("model?.shares"))
    files = list(map(safetensors.numpy.load_file, paths))
    with safetensors.safe_open(paths[0], "np") as file:
        header = json.loads(file.metadata()["header"])
    join = {
        "replicated": lambda a, b, _: a[0] + a[1] + b[1],
        "additive": lambda *shares: sum(share[0] for share in shares),
        "fantastic4": lambda a, b, *_: a.sum(0) + b[2],
        "emulated": lambda a, _: a[0],
    }[header["protocol"]]
    return {
        name: join(*(x[name][..., None] for x in files)).view(np.int64)[..., 0]
        / 2 ** entry["scale"]
        for name, entry in header["tensors"].items()
    }


def features():
    first, second = (table(STUDY / f"examples{party}.csv") for party in (0, 1))
    return np.array(
        [
            [float(x == each["category"] if each["category"] else x) for x in cells]
            for each in stored("replicated/features.json")
            for cells in [(first, second)[each["owner"]][each["column"]]]
        ]
    ).T


def test_the_page_is_enough_to_open_shares():
    model = opened("replicated")
    x = features() * model["mantissa"] * 2 ** model["exponent"] - model["center"]
    chances = 1 / (1 + np.exp(-(x @ model["weight"][0] + model["bias"])))
    np.testing.assert_allclose(
        chances, np.array(stored("replicated/expected.json"))[:, 1], atol=1e-4
    )
    assert opened("fantastic4")["1.num_batches_tracked"] == 12
    for case in ("additive", "emulated"):
        model = opened(case)
        labels = np.float64([table(FIXTURES / case / f"examples{n}.csv")["y"] for n in (0, 1)])
        scaled = labels * model["label.mantissa"] * 2 ** model["label.exponent"]
        assert (scaled.mean(), scaled.std()) == pytest.approx((*model["label.center"], 1), 1e-3)


def test_the_revealed_model_its_features_and_its_predictions_agree(tmp_path):
    with safetensors.safe_open(STUDY / "model.safetensors", "np") as file:
        metadata, weight, bias = file.metadata(), file.get_tensor("weight"), file.get_tensor("bias")
    assert (metadata["mpcnet.version"], json.loads(metadata["mpcnet.classes"])) == (
        "1",
        ["no", "yes"],
    )
    then, now = (
        table(STUDY / "predictions.csv"),
        predictions(predict_with("replicated", tmp_path)[0]),
    )
    chances = 1 / (1 + np.exp(-(features() @ weight[0] + bias)))
    for columns in (then, now):
        assert list(columns) == ["id", "prediction", "p_no", "p_yes"]
        assert columns["prediction"] == np.where(chances > 0.5, "yes", "no").tolist()
        np.testing.assert_allclose(values(columns)[:, 1], chances, atol=1e-3)


def outline(value):
    """Each key of nested JSON data, with its type."""
    if isinstance(value, dict):
        return {(key, *rest) for key, inner in value.items() for rest in outline(inner)}
    if isinstance(value, list):
        return {("[]", *rest) for inner in value for rest in outline(inner)}
    return {(type(value),)}


def test_a_stored_study_runs_and_its_results_keep_their_keys(tmp_path):
    shutil.copytree(STUDY, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("certs"))
    own = yaml.safe_load((STUDY / "party0.yaml").read_text())
    for party in range(3):  # with certificates that are valid today
        key, certificate = (tmp_path / f"certs/party{party}.{end}" for end in ("key", "pem"))
        identity.generate(party, key, certificate)
        inputs = {"train": f"examples{party}.csv"} if party < 2 else {}
        changes = {"id": party, "key": str(key), "inputs": inputs, "output": f"out{party}"}
        (tmp_path / f"party{party}.yaml").write_text(yaml.safe_dump(own | changes))
    job = yaml.safe_load((STUDY / "job.yaml").read_text())
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"data": job["data"] | FEW}))
    assert mpcnet("local", ".", cwd=tmp_path).status == 0
    then, now = (json.loads((x / "report.json").read_text()) for x in (STUDY, tmp_path / "out0"))
    assert outline(then) <= outline(now)
    assert (now["format"], now["rows"], now["steps"]) == (then["format"], 24, 12)
    assert json.loads((tmp_path / "out0/features.json").read_text()) == stored(
        "replicated/features.json"
    )
    with (
        safetensors.safe_open(STUDY / "model.safetensors", "np") as old,
        safetensors.safe_open(tmp_path / "out0/model.safetensors", "np") as new,
    ):
        assert old.metadata().items() <= new.metadata().items()
        np.testing.assert_allclose(new.get_tensor("weight"), old.get_tensor("weight"), rtol=0.02)


def test_the_job_file_the_party_file_and_the_keys():
    job, own = load_job(STUDY / "job.yaml"), load_party(STUDY / "party0.yaml", 0)
    job.check(own)
    assert (job.data.owners, job.precision, job.optimizer) == ((0, 1), 20, "adam")
    assert [member.name for member in own.parties] == ["clinic", "lab", "helper"]
    certificate = identity.read_certificate(STUDY / "certs/party0.pem")
    assert verifies(certificate, "a", b"b", Signer(own.key, certificate).sign("a", b"b"))


def test_a_programs_results():
    returned = np.array([2.25, 4.0]), np.array([True, False])
    for file in (STUDY / "result.npz", io.BytesIO(result_files(returned)["result.npz"])):
        with np.load(file, allow_pickle=False) as arrays:
            assert arrays.files == ["arr_0", "arr_1"]
            for name, expected in zip(arrays.files, returned, strict=True):
                np.testing.assert_array_equal(arrays[name], expected, strict=True)


@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "roberta", "gpt2", "vit", "resnet", "pytorch"]
)
def test_a_stored_blueprint_builds_the_same_model(family):
    blueprint = loading.decode((FIXTURES / f"blueprints/{family}.json").read_text())
    expected = stored(f"blueprints/{family}.expected.json")

    def program(party):
        weights = {
            name: secret(formats.weight(name, shape).astype(dtype))
            for name, (shape, dtype) in blueprint.weights().items()
        }
        y = blueprint.build(weights)(secret(np.array(expected["x"])))
        return (y if family == "pytorch" else y[0]).reveal().ravel()[:8]

    np.testing.assert_allclose(
        run_program("emulated", program).results[0], expected["y"], atol=5e-3
    )


def test_the_order_of_bits_in_a_stores_records():
    values = np.random.default_rng(0).integers(0, 8, 2 * 2048 + 130).astype(np.uint64)

    def run(fields):
        number = sum(int(field) << 3 * place for place, field in enumerate(fields))
        return np.frombuffer(number.to_bytes(-(-3 * len(fields) // 64) * 8, "little"), "<u8")

    whole = len(values) // (64 * 64) * 64 * 64
    blocks = [np.array([*map(run, x.T)]).T for x in values[:whole].reshape(-1, 64, 64)]
    assert bits.pack(values, 3).tolist() == [*np.ravel(blocks), *run(values[whole:])]
    plane = [
        sum(int(bit) << j for j, bit in enumerate(block[i::words] & 1))
        for block in np.split(values, [2048, 4096])
        for words in [-(-len(block) // 64)]
        for i in range(words)
    ]
    assert (
        bits.spread(np.array([plane], np.uint64), len(values))[0].tolist() == (values & 1).tolist()
    )


@pytest.fixture
def committed_study(tmp_path):
    """The parties' folders of commitments, and what each names. All certificates are renewed."""
    for party in range(3):
        shutil.copytree(COMMITTED / f"commitments{party}", tmp_path / f"out{party}/commitments")

    def run(job, *names):
        files = {"model": "model{}.shares", "receipt": "receipt.json"}
        paths = {name: files.get(name, "examples{}.csv") for name in names}
        inputs = [
            {k: path for k, x in paths.items() if (path := COMMITTED / x.format(party)).exists()}
            for party in range(3)
        ]
        settings = yaml.safe_load((COMMITTED / job).read_text())
        return run_committed(tmp_path, "replicated", inputs, **settings).results[0].files

    return run


def test_stored_commitments_bind_the_same_tables(committed_study):
    receipt = json.loads(committed_study("train.yaml", "train")["receipt.json"])
    standing = [stored(f"committed/commitments{party}/train.json")["record"] for party in (0, 1)]
    assert [each["record"] for each in receipt["inputs"]][:2] == standing


def test_a_stored_model_and_prediction_are_audited_as_they_were(committed_study, tmp_path):
    files = committed_study("audit.yaml", "model", "receipt", "train", "predict")
    (tmp_path / "audit.csv").write_bytes(files["audit.csv"])
    then, now = (table(folder / "audit.csv") for folder in (COMMITTED, tmp_path))
    contributions = [np.float64(columns.pop("contribution")) for columns in (then, now)]
    np.testing.assert_allclose(*contributions, atol=1e-3)
    assert then.items() <= now.items()


def test_stored_receipts_and_openings_vouch_for_the_stored_results():
    roster, given = sorted(COMMITTED.glob("*.pem")), [COMMITTED / "commitments0"]
    files = (COMMITTED / name for name in ("train.yaml", "model.safetensors", "predictions.csv"))
    request = Request(roster, next(files), given, *files, None, None, {})
    checked = "\n".join(examine(COMMITTED / "receipt.json", request)["checked"])
    for phrase in ("are the roster's", "is the job of", "is the model that", "predictions.csv"):
        assert phrase in checked


def test_the_page_is_enough_to_check_a_commitment():
    def canonical(value):
        return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()

    document = stored("committed/commitments0/train.json")
    der, raw = base64.b64decode(document["certificate"]), bytes.fromhex(document["signature"])
    message = canonical([1, sha256(canonical(document["record"])).hexdigest()])
    label = (
        b"mpcnet signature, version 1, made by:" + sha256(der).digest() + b"\x11mpcnet commitment"
    )
    signature = utils.encode_dss_signature(int.from_bytes(raw[:32]), int.from_bytes(raw[32:]))
    key = x509.load_der_x509_certificate(der).public_key()
    key.verify(signature, label + message, ec.ECDSA(hashes.SHA256()))

    (record,) = stored("committed/receipt.json")["outputs"]
    path = COMMITTED / f"commitments0/{sha256(canonical(record)).hexdigest()}.opening"
    with safetensors.safe_open(path, "np") as file:
        seeds, points = json.loads(file.metadata()["header"])["seeds"], file.get_tensor("points")
        summand = file.get_tensor("summand.0").ravel()

    def stream(label, party, size):
        key = sha256(b"mpcnet/v1/%s\0" % label + bytes.fromhex(seeds[party])).digest()[:16]
        return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(size))

    width = record["width"]
    summands = [
        summand[:width],
        *(np.frombuffer(stream(b"summand", n, 8 * width), "<u8") for n in "12"),
    ]
    blinder = sum(int.from_bytes(stream(b"blinders", n, 64), "little") for n in "012")
    factors = [blinder % ORDER, *np.array([x.tolist() for x in summands], object).sum(0)]
    tag, total = b"MPCNET-V01-CS01-with-BLS12381G1_XMD:SHA-256_SSWU_RO_", G1Point.identity()
    for at, factor in enumerate(factors):
        total += G1Point.hash_to_curve(at.to_bytes(4), tag) * Scalar(factor)
    assert bytes(total.to_compressed_bytes()) == points[:48].tobytes()
    assert sha256(points).hexdigest() == record["points"]


def recorded(party):
    return gzip.decompress((FIXTURES / f"wire/from{party}.bin.gz").read_bytes())


def test_a_party_answers_the_recorded_frames_with_the_recorded_ones():
    stream = Replay(recorded(1))
    buffers, heard, published = formats.conversation(channel := replayed(0, {1: stream}))
    channel.finish()
    assert buffers == [struct.pack("<QQ", 1, 2**64 - 1), struct.pack("<Q", 1), b"\2" * (2**20 + 3)]
    assert heard == {"from": 1, "sizes": [1.5, None, b"\xff"]}
    assert published == {0: "größe 0", 1: "größe 1"}
    assert stream.written == recorded(0)


def test_a_later_release_names_the_version_in_the_recorded_greeting(monkeypatch):
    monkeypatch.setattr(terms, "VERSION", "99.0")
    (reply,), error = formats.answered([(FIXTURES / "wire/greeting.msgpack").read_bytes()])
    assert "disagrees on mpcnet version: it is '0.1.0' there and '99.0' here" in str(error)
    reply = msgpack.unpackb(reply)
    assert (reply["id"], len(reply["process"]), reply["agenda"][0]["mpcnet version"]) == (
        1,
        16,
        "99.0",
    )


def test_the_page_is_enough_to_read_the_frames():
    data, headers, bodies = recorded(0), [], []
    while data:
        headers.append(struct.unpack("<BIIIQ", data[:21]))
        end = 21 + min(headers[-1][-1], 2**20)
        bodies.append(data[21:end])
        data = data[end:]
    digest, layout = zlib.crc32(b"add", 7), zlib.crc32(struct.pack("<QQ", 16, 8))
    assert headers[:3] == [
        (1, 1, digest, layout, 24),
        (2, 1, digest, 0, 2**20 + 3),
        (2, 1, digest, 0, 3),
    ]
    assert headers[4] == (3, 2, digest := zlib.crc32(b"publish", digest), 0, len(bodies[4]))
    assert msgpack.unpackb(bodies[4]) == "größe 0"
    assert headers[5:] == [(4, 2, zlib.crc32(b"the end of the program", digest), 0, 0)] * 2


def test_every_format_has_a_section_and_a_fixture():
    overview = PAGE.partition("\n## ")[0]
    rows = re.findall(r"^\| \[(.*)\]\(#.*\) \|.*\| `(.*)` \|$", overview, re.MULTILINE)
    assert len(rows) == overview.count("\n|") - 2
    assert [pattern for _, pattern in rows if not list((ROOT / "tests").glob(pattern))] == []
    named = " ".join(name for name, _ in rows)
    assert [name for name in outputs.RESULT_NAMES if f"`{name}`" not in named] == []
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "mpcnet").rglob("*.py"))
    containers = re.findall(r'Format\(\s*"(.*?)"', sources)
    assert containers
    assert [name for name in containers if f"`{name}`" not in PAGE] == []
    for protocol in FOR_JOBS:
        assert (FIXTURES / protocol / "model0.shares").exists()
