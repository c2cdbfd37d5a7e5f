"""The examples in the docs run, and their links lead somewhere."""

import contextlib
import csv
import re
import runpy
import shlex
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import yaml
from sklearn.datasets import load_breast_cancer
from sklearn.neighbors import NearestCentroid
from support.manual import local_on_threads
from support.pages import Page
from support.processes import Study, mpcnet, run
from support.receipts import command

from mpcnet.config.job_file import Job, load_job
from mpcnet.config.model_kinds import MODEL_KINDS, KindSpec
from mpcnet.config.party_file import PartyFile
from mpcnet.config.table_options import Input
from mpcnet.ml import functional, nn
from mpcnet.net import Link
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *ROOT.glob("[bce]*/**/README.md")])
REFERENCE = runpy.run_path(str(ROOT / "tools/write_reference.py"))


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


@pytest.mark.parametrize("threads", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_first_study(tmp_path, threads):
    page = DOCS / "getting-started/first-study.md"
    assert blocks(page, "sh") == ["mpcnet init study\ncd study\n", *["mpcnet local\n"] * 2]
    training, predicting, *inputs = blocks(page, "yaml")
    study = tmp_path / "study"
    assert command("init", study).status == 0
    assert yaml.safe_load(training) == yaml.safe_load((study / "job.yaml").read_text())

    if threads:
        local_on_threads(study)
    else:
        printed = mpcnet("local", cwd=study).out
        assert re.sub(r"[\d.,]+", "", printed).endswith(
            re.sub(r"[\d.,]+", "", *blocks(page, "text"))
        )

    (study / "job.yaml").write_text(predicting)
    for block in inputs:
        file = study / re.match(r"# (\S+)", block)[1]
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | yaml.safe_load(block)))
    local_on_threads(study)
    truth, predicted = (
        [row[column] for row in csv.DictReader((study / name).read_text().splitlines())]
        for name, column in [
            ("data/clinic.csv", "malignant"),
            ("out/party0/predictions.csv", "prediction"),
        ]
    )
    assert np.mean(np.array(truth) == np.array(predicted)) > 0.95


def test_the_first_program_as_a_job(tmp_path):
    page = DOCS / "getting-started/first-program.md"
    job, inputs = blocks(page, "yaml")
    with Study(tmp_path) as study:
        (tmp_path / "pay.py").write_text(*blocks(page, "python"))
        (tmp_path / "job.yaml").write_text(job)
        for party, pay in enumerate([[100.0, 200.0], [900.0]]):
            np.save(tmp_path / f"pay{party}.npy", pay)
            study.edit(f"party{party}.yaml", **yaml.safe_load(inputs.replace("0", str(party))))
    local_on_threads(tmp_path)
    results = [list(np.load(tmp_path / f"out/party{n}/result.npz").values()) for n in range(2)]
    assert results == [pytest.approx([400, 1], abs=0.01), pytest.approx([400], abs=0.01)]


def test_the_model_kind_that_contributing_adds(tmp_path, monkeypatch):
    page = ROOT / "CONTRIBUTING.md"
    module = types.ModuleType("mpcnet.models.centroids")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(*blocks(page, "python"), vars(module))
    ((name, spec),) = eval("{" + blocks(page, "text")[0] + "}", {"KindSpec": KindSpec}).items()
    monkeypatch.setitem(MODEL_KINDS, name, spec)

    with Study(tmp_path) as study:
        study.edit("job.yaml", **yaml.safe_load(*blocks(page, "yaml")))
        data = yaml.safe_load((tmp_path / "job.yaml").read_text())["data"]
        study.edit("job.yaml", data=data | {"holdout": None})
        local_on_threads(tmp_path)
        report = study.report(0)
    x, y = load_breast_cancer(return_X_y=True)
    x = (x - x.mean(0)) / x.std(0)
    expected = NearestCentroid().fit(x, y).score(x, y)
    assert report["metrics"]["accuracy"] == pytest.approx(expected, abs=0.002)
    assert plan_study(tmp_path, Link(), Sizes())["rounds"] == report["rounds"]


def test_the_first_study_with_trees(tmp_path):
    with Study(tmp_path) as study:
        study.edit("job.yaml", **yaml.safe_load(*blocks(DOCS / "how-to/trees.md", "yaml")))
        local_on_threads(tmp_path)
        assert study.report(1)["metrics"]["auc"] > 0.98
        assert {"model.json", "importances.csv"} <= {x.name for x in study.output(0).iterdir()}


def test_the_first_study_is_described_and_given_to_a_program(tmp_path):
    frame = load_breast_cancer(as_frame=True).frame
    worst = frame[["worst radius", "worst texture"]]
    means, page = worst.groupby(1 - frame["target"]).mean(), DOCS / "reference/tensors.md"
    Study(tmp_path)
    (tmp_path / "job.yaml").write_text(*blocks(DOCS / "how-to/describing.md", "yaml"))
    local_on_threads(tmp_path)
    out = tmp_path / "out/party0"
    found = np.loadtxt(out / "group_by_malignant.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(found, np.c_[[0, 1], [357, 212], means["worst radius"]])
    assert ["1", "212", f"{means['worst radius'][1]:.2f}"] in Page(
        (out / "report.html").read_bytes()
    ).rows(2)
    assert b"Not shown" not in (out / "report.html").read_bytes()
    (tmp_path / "job.yaml").write_text(*blocks(page, "yaml"))
    (tmp_path / "gap.py").write_text(next(x for x in blocks(page, "python") if "def gap" in x))
    local_on_threads(tmp_path)
    np.testing.assert_allclose(
        np.load(out / "result.npz")["arr_0"], means.loc[1] - worst.mean(), 1e-4
    )
    assert (len(list(out.glob("*.csv"))), len(list(out.glob("earlier/1/*.csv")))) == (0, 5)


def test_the_cox_study(tmp_path):
    page = DOCS / "how-to/inference.md"
    with Study(tmp_path) as study, contextlib.chdir(tmp_path):
        exec(*blocks(page, "python"), {})
        study.edit("job.yaml", **yaml.safe_load(*blocks(page, "yaml")))
        local_on_threads(tmp_path)
        _, *rows = csv.reader((study.output(0) / "coefficients.csv").read_text().splitlines())
    shown = [[*row[:3], *(x and f"{float(x):.2g}" for x in row[3:8]), row[8]] for row in rows]
    assert "\n".join(f"| {' | '.join(row)} |" for row in shown) in page.read_text()
    head, *body = Page((study.output(0) / "report.html").read_bytes()).rows()
    assert (head[1], len(body)) == ("Hazard ratio 95% interval", len(rows))


def test_each_protocol_to_choose_from_gives_a_study(tmp_path):
    (block,) = blocks(DOCS / "how-to/choosing-a-protocol.md", "sh")
    with contextlib.chdir(tmp_path):
        for _, *arguments in map(shlex.split, block.splitlines()):
            assert command(*arguments).status == 0
            assert load_job(Path(arguments[1], "job.yaml")).protocol == arguments[3]


@pytest.mark.parametrize("page", REFERENCE["PAGES"], ids=lambda page: page.name)
def test_the_generated_tables_are_current(page):
    assert page.read_text("utf-8") == REFERENCE["written"](page), "run tools/write_reference.py"


@pytest.mark.parametrize(
    ("name", "prefix", "model"),
    [("job", "", Job), ("party", "", PartyFile), ("party", "inputs.NAME.", Input)],
)
def test_the_reference_has_every_key(name, prefix, model):
    def keys(properties, prefix):
        for key, value in properties.items():
            yield prefix + key
            for inner in set(re.findall(r"#/\$defs/(\w+)", str(value))) - {"Layer", "Program"}:
                yield from keys(schema["$defs"][inner].get("properties", {}), f"{prefix}{key}.")

    schema = model.model_json_schema()
    page = (DOCS / f"reference/{name}-file.md").read_text("utf-8")
    assert [key for key in keys(schema["properties"], prefix) if f"| `{key}` |" not in page] == []


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_index_lists_every_page():
    assert set(DOCS.resolve().glob("*/*.md")) <= {page for page, _ in links(DOCS / "README.md")}


def test_the_paths_that_pages_and_source_name_exist():
    sources = [path for name in ("mpcnet", "examples") for path in (ROOT / name).rglob("*.py")]
    named = {
        name for path in sources for name in re.findall(r"docs/\S+?\.md", path.read_text("utf-8"))
    }
    for page in PAGES:
        named |= set(
            re.findall(r"(?<=[` ])(?:mpcnet|tests|tools|benchmarks)/[\w/]+\.py", prose(page))
        )
    named.remove("mpcnet/models/centroids.py")  # which the reader writes
    assert [name for name in sorted(named) if not (ROOT / name).exists()] == []


def test_the_layers_page_names_only_what_exists():
    page = (ROOT / "docs/reference/layers.md").read_text(encoding="utf-8")
    modules = set(re.findall(r"`([A-Z]\w+)[`(]", page)) - {"MaxPool", "AvgPool", "AdaptiveAvgPool"}
    assert len(modules) > 40
    assert modules <= set(nn.__all__)
    assert set(re.findall(r"`F\.(\w+)", page)) <= set(functional.__all__)
