"""examples/receipts.py runs the whole way, and is what docs/how-to/receipts.md shows."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from support.manual import local_on_threads
from support.processes import run
from support.receipts import command

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/receipts.py"
FINDINGS = [
    "is the receipt of an audit under replicated",
    "train.json is the commitment to input 'train' of party 1",
    "model.safetensors is the model that training revealed",
    "clinic.csv is the input 'train' of party 0",
    "clinic-new.csv is the input 'predict' of party 0",
    "predictions.csv holds the predictions that were made, each in its own row",
]


def check(out, study):
    assert [finding for finding in FINDINGS if finding not in out] == []
    assert "Not checked" not in out
    assert len((study / "out/party0/audit.csv").read_text().splitlines()) == 1 + 30


def test_the_example_takes_the_steps_of_the_page(tmp_path, monkeypatch):
    steps, outs = set(), []

    def mpcnet(*arguments):
        steps.add(" ".join(["mpcnet", *arguments]))
        if arguments == ("local",):
            steps.add(Path("job.yaml").read_text())
            local_on_threads(Path())
        else:
            ended = command(*arguments)
            assert (ended.status, ended.err) == (0, "")
            outs.append(ended.out)

    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE))["main"]("study", mpcnet)
    check("".join(outs), tmp_path / "study")
    page = (ROOT / "docs/how-to/receipts.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```(sh|yaml)\n(.*?)```", page, re.DOTALL)
    shown = {x for kind, text in blocks for x in (text.splitlines() if kind == "sh" else [text])}
    assert len(shown) == 9
    assert shown <= steps


@pytest.mark.slow
def test_the_example_as_it_is(tmp_path):
    ended = run([sys.executable, EXAMPLE, "study"], tmp_path)
    assert (ended.status, ended.err) == (0, "")
    check(ended.out, tmp_path / "study")
