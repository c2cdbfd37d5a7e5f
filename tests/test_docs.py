"""The examples in the docs run, and their links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from support.processes import mpcnet, run

from mpcnet.ml import functional, nn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_shell_example(tmp_path):
    (block,) = blocks(ROOT / "docs/reference/commands.md", "sh")
    for line in block.splitlines():
        ended = mpcnet(*shlex.split(line)[1:], cwd=tmp_path)
        assert (ended.status, ended.err) == (0, "")
    assert "holdout accuracy" in ended.out


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(b, id=page.name)
        for page in PAGES
        for b in blocks(page, "python")
        if "print(" in b
    ],
)
def test_a_script_prints_what_its_last_comment_says(tmp_path, script):
    (tmp_path / "example.py").write_text(script)
    ended = run([sys.executable, "example.py"], tmp_path)
    assert script.endswith(f"  # {ended.out}"), ended
    assert ended.status == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_layers_page_names_only_what_exists():
    page = (ROOT / "docs/reference/layers.md").read_text(encoding="utf-8")
    modules = set(re.findall(r"`([A-Z]\w+)[`(]", page)) - {"MaxPool", "AvgPool", "AdaptiveAvgPool"}
    assert len(modules) > 40
    assert modules <= set(nn.__all__)
    assert set(re.findall(r"`F\.(\w+)", page)) <= set(functional.__all__)
