"""The product alone in a fresh environment, at its declared floors and at the newest releases.

The suite's own environment shows neither, since the packages for testing hold some releases back.
These tests need a package index, which pip finds by its own configuration.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import yaml
from support import hub
from support.imported import first_output, onnx_file, tokens
from support.processes import Study

from mpcnet.ml.importers.hub.text import Tokenizer

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REVIEWS = ["It is good, very good!", "a bad plot"]
TEXTS = [*REVIEWS, "Très bïen, İt is\tnot\n\u200bbad ", "好a 🙂 [MASK] <mask> <|endoftext|> it"]

TOKENIZE = """
import json, sys
from pathlib import Path
import tokenizers
from mpcnet.ml.importers.hub.text import read_tokenizer

folder, texts = Path(sys.argv[1]), json.loads(sys.argv[2])
for _ in range(2):
    tokenizer = read_tokenizer(folder)
    single = tokenizer.encode(texts, 64)
    pairs = tokenizer.encode(list(zip(texts, texts[::-1])), 13, truncate=True)
    decoded = tokenizer.decode([*single[0, 0, : single[0, 1].sum()], tokenizer.size + 5])
    print(json.dumps([tokenizer.model_dump(), single.tolist(), pairs.tolist(), decoded]))
    # Again, from the file that this release of the library writes.
    tokenizers.Tokenizer.from_str(tokenizer.definition).save(str(folder / "tokenizer.json"))
"""


class Environment:
    def __init__(self, folder, constraints):
        self.folder = folder
        shutil.copytree(
            ROOT / "mpcnet", folder / "source/mpcnet", ignore=shutil.ignore_patterns("__pycache__")
        )
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, folder / "source")
        (folder / "constraints.txt").write_text("\n".join(constraints))
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.install("")

    def install(self, extras):
        options = "--no-compile", "--only-binary", ":all:", "-c", "constraints.txt"
        self.run("pip", "install", *options, f"./source{extras}")

    def run(self, program, *arguments, cwd=None):
        own = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
        own |= {f"XDG_{kind}_HOME": str(self.folder / kind) for kind in ("CACHE", "STATE")}
        command = [self.folder / "venv/bin" / program, *arguments]
        ended = subprocess.run(
            command, cwd=cwd or self.folder, env=own, capture_output=True, text=True, timeout=1200
        )
        assert ended.returncode == 0, ended.stdout[-2000:] + ended.stderr[-4000:]
        return ended.stdout


@pytest.fixture(scope="module", params=["floors", "newest"])
def installed(request, tmp_path_factory):
    extras = (PROJECT["optional-dependencies"][name] for name in ("hub", "onnx", "plot"))
    declared = [*PROJECT["dependencies"], *(line for lines in extras for line in lines)]
    assert all(">=" in line for line in declared)
    floors = [line.replace(">=", "==") for line in declared]
    folder = tmp_path_factory.mktemp(request.param)
    yield Environment(folder, floors if request.param == "floors" else [])
    shutil.rmtree(folder)


def predictions(installed, study, data, inputs, model):
    job = {
        "protocol": "replicated",
        "task": "predict",
        "data": {"owners": [0], "id": "id", **data},
        "model": {"kind": "imported", "owner": 1},
        "reveal": {"predictions": [0]},
    }
    (study.folder / "job.yaml").write_text(yaml.safe_dump(job))
    for party, own in enumerate([{"predict": inputs}, {"model": model}, None]):
        study.edit(f"party{party}.yaml", inputs=own)
    installed.run("mpcnet", "local", cwd=study.folder)
    rows = list(csv.reader((study.output(0) / "predictions.csv").read_text().splitlines()))
    return np.array(rows)[1:]


def test_the_demo_needs_no_extra(installed):
    assert "Usage" in installed.run("mpcnet", "party", "--help")
    installed.run("mpcnet", "demo")
    assert (installed.folder / "mpcnet-demo/out/party0/report.json").is_file()
    assert "Odds ratio" in (installed.folder / "mpcnet-demo/out/party0/report.html").read_text()


def test_a_text_model_on_a_workbook(installed, tmp_path):
    installed.install("[hub]")
    with Study(tmp_path) as study:
        model = hub.save(tmp_path / "mine", "distilbert", num_hidden_layers=1)
        book = openpyxl.Workbook()
        for row in [("id", "review"), *enumerate(REVIEWS)]:
            book.active.append(row)
        book.save(tmp_path / "reviews.xlsx")
        data = {"text": "review", "max_tokens": 16}
        rows = predictions(installed, study, data, "reviews.xlsx", "mine")
    expected = first_output(model, tokens(tmp_path / "mine", REVIEWS)).softmax(1)
    np.testing.assert_allclose(rows[:, 2:].astype(float), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"truncation_side": "left", "do_lower_case": False}),
        ("roberta", {"add_prefix_space": True}),
        ("gpt2", {}),
    ],
)
def test_ids_are_those_of_transformers_here_and_at_a_peer(installed, tmp_path, family, options):
    installed.install("[hub]")
    hub.save(tmp_path, family, num_hidden_layers=1)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    theirs = hub.transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.pad_token = theirs.pad_token or theirs.eos_token
    expected = [
        theirs(TEXTS, padding="max_length", max_length=64),
        theirs(TEXTS, TEXTS[::-1], padding="max_length", max_length=13, truncation=True),
    ]
    lines = installed.run("python", "-c", TOKENIZE, tmp_path, json.dumps(TEXTS)).splitlines()
    assert len(lines) == 2
    for public, *encoded, decoded in map(json.loads, lines):
        for rows, wanted in zip(map(np.array, encoded), expected, strict=True):
            assert rows[:, 0].tolist() == wanted["input_ids"]
            np.testing.assert_array_equal(rows[:, 2], wanted.get("token_type_ids", 0))
        assert decoded == theirs.decode(expected[0]["input_ids"][0], skip_special_tokens=True)
        assert Tokenizer(**public).encode(TEXTS, 64).tolist() == encoded[0]


def test_an_onnx_model_and_a_plot(installed, tmp_path):
    installed.install("[hub,onnx,plot]")
    weights = np.arange(6, dtype=np.float32).reshape(3, 2)
    with Study(tmp_path) as study:
        onnx_file(tmp_path / "model.onnx", "y = MatMul(x, w)", w=weights)
        (tmp_path / "rows.csv").write_text("id,a,b,c\n7,1,2,3\n")
        rows = predictions(installed, study, {}, "rows.csv", "model.onnx")
    np.testing.assert_allclose(rows[0, -2:].astype(float), [1, 2, 3] @ weights, atol=1e-3)
    options = "--protocol", "replicated", "--scale", "0.01", "--repeat", "1", "--plot", "bench.png"
    installed.run("mpcnet", "bench", "logistic", *options)
    assert (installed.folder / "bench.png").read_bytes().startswith(b"\x89PNG")
