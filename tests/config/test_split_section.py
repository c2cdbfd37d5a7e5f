"""What a job may say of a split network, and what the commands say where it cannot serve."""

import json
import re
from pathlib import Path

import pytest
import yaml
from support.processes import mpcnet

from mpcnet import run_local
from mpcnet.config.job_file import load_job
from mpcnet.config.party_file import load_party
from mpcnet.errors import ConfigError
from mpcnet.observer import Observer
from mpcnet.runtime.study import offline_study
from mpcnet.runtime.template import write_study

PAGE = (Path(__file__).parents[2] / "docs/how-to/split-networks.md").read_text(encoding="utf-8")
JOB, SETTINGS, INPUTS, PREDICT = map(yaml.safe_load, re.findall("```yaml\n(.*?)```", PAGE, re.S))
SHARED = {"protocol": "replicated", "reveal": None}


def job_with(folder, **sections):
    (folder / "job.yaml").write_text(yaml.safe_dump({**JOB, **sections}))
    return load_job(folder / "job.yaml")


def split(**keys):
    return {"model": {"kind": "split", **keys}}


@pytest.mark.parametrize(
    ("sections", "problem"),
    [
        ({"protocol": "replicated"}, "reveal.labels: has no use with protocol replicated"),
        (SHARED | {"reveal": {"activations": [0]}}, "reveal.activations: has no use with protocol"),
        (SHARED | split(interactive={"key_bits": 2048}), "key_bits: has no use with protocol"),
        (SHARED | split(interactive={"learning_rate": 0.1}), "learning_rate: has no use with"),
        (SHARED | {"data": {"owners": [0, 1], "split": "rows"}}, "data.split: a split network"),
        (SHARED | split(bottoms={2: "relu"}), "model.bottoms: party 2 is not among data.owners"),
        (PREDICT | SHARED | split(owner=0), "model.owner: has no use with task predict"),
        ({"reveal": {"labels": [1]}}, "reveal.activations: is missing; under paillier the guest"),
        (PREDICT | {"reveal": {"predictions": [0]}}, "reveal.activations: is missing"),
        (
            PREDICT | {"train": None, "reveal": PREDICT["reveal"] | {"labels": [1]}},
            "reveal.labels: has no use with task predict",
        ),
        ({"model": None}, "model.kind: protocol paillier needs `model: {kind: split}`"),
        ({"model": {"top": "relu"}}, "model.top: needs `kind: split`"),
        (
            {"protocol": "replicated", "model": None, "train": {"selective": 0.5}},
            "train.selective: needs `protocol: paillier`",
        ),
        ({"task": "program"}, "task: paillier trains and runs split networks, no programs"),
        ({"data": {"owners": [0]}}, "data.owners: must list a guest and at least one host"),
        ({"data": {"owners": [0, 1], "split": "rows"}}, "data.split: a split network joins"),
        ({"reveal": {"model": [0]}}, "reveal.model: nobody may hold a whole split network"),
        ({"train": {"learning_rate": [0.1, 0.2]}}, "train.learning_rate: must be one number"),
        ({"train": {"selective": 0}}, "train.selective: must be more than 0"),
        ({"guard": True}, "guard: has no use with paillier"),
        ({"rounding": "nearest"}, "rounding: has no use with paillier"),
        ({"preprocessing": "ot"}, "preprocessing: has no use with protocol paillier"),
        (split(owner=0), "model.owner: has no use with paillier"),
        (split(bottoms={2: "relu"}), "model.bottoms: party 2 is not among data.owners"),
        (split(bottoms=["relu"]), "model.bottoms: must be a set of `key: value` pairs"),
        (split(bottoms={"lab": "relu"}), "model.bottoms: takes the ids of parties as its keys"),
        (split(bottoms={"1": "relu", "01": "tanh"}), "model.bottoms: names a party twice"),
        (split(interactive={"key_bits": 1024}), "key_bits: must be 2048, 3072 or 4096"),
        (split(interactive={"activation": "dropout"}), "activation: must be one of relu,"),
        (split(interactive={"sise": 3}), "did you mean size?"),
        (
            {**PREDICT, "train": None, **split(interactive={"dropout": 0.1})},
            "dropout: has no use with task predict",
        ),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, sections, problem):
    with pytest.raises(ConfigError, match=re.escape(problem)):
        job_with(tmp_path, **sections)


@pytest.mark.parametrize("protocol", [{}, SHARED], ids=["paillier", "replicated"])
def test_the_parties_agree_on_every_setting(tmp_path, protocol):
    terms = [
        json.dumps(job_with(tmp_path, **protocol, **sections).terms())
        for sections in (
            {},
            split(interactive={"activation": "ReLU"}, bottoms={}),
            split(interactive={"activation": {"leaky_relu": 0.1}}),
            split(interactive={"activation": {"leaky_relu": 0.2}}),
            split(bottoms={1: [{"linear": 2}]}),
            split(bottoms={1: [{"linear": 3}]}),
        )
    ]
    assert terms[0] == terms[1]
    assert len(set(terms)) == 5


def test_init_gives_every_host_its_own_columns(tmp_path):
    assert write_study(tmp_path, 4, "paillier", None) == ["clinic", "lab", "lab2", "lab3"]
    job, headers = load_job(tmp_path / "job.yaml"), []
    for party in range(4):
        job.check(own := load_party(tmp_path / f"party{party}.yaml", party))
        headers += own.inputs["train"].read_text().partition("\n")[0].split(",")[1:]
    assert len(headers) == len(set(headers)) == 31
    with pytest.raises(ConfigError, match="every party is the guest or a host"):
        job_with(tmp_path).check(own)


def test_what_has_no_meaning_under_paillier_says_so(tmp_path):
    with pytest.raises(ConfigError, match="paillier has no shared tensors"):
        run_local(print, [{}, {}], "paillier")
    for parties, source, problem in (
        (1, None, "has 2 to 21 parties"),
        (2, "ot", "no preprocessing"),
    ):
        with pytest.raises(ConfigError, match=problem):
            write_study(tmp_path, parties, "paillier", source)
    write_study(tmp_path, None, "paillier", None)
    assert offline_study(tmp_path, Observer()) == {}


def local(folder, *flags):
    ended = mpcnet("local", *flags, cwd=folder)
    assert (ended.status, ended.err) == (0, "")
    return json.loads((folder / "out/party0/report.json").read_text())


@pytest.mark.slow
def test_the_command_trains_under_keys_of_full_size(tmp_path):
    write_study(tmp_path, None, "paillier", None)
    quick = {"train": {"max_steps": 1, "batch_size": 4}}
    job_with(tmp_path, **SETTINGS | quick, reveal={"labels": [1], "activations": [0]})
    report = local(tmp_path)
    assert (report["protocol"], report["steps"], report["rows"]) == ("paillier", 1, 569)
    assert report["phases"]["train"]["rounds"] == 5
    host = json.loads((tmp_path / "out/party1/report.json").read_text())
    assert host["phases"]["keys"]["bytes_sent"] // 512 > 2 + 6 + 8  # its key, and its first matrix


@pytest.mark.slow
def test_the_page_s_jobs(tmp_path):
    assert mpcnet("init", ".", "--protocol", "paillier", cwd=tmp_path).status == 0
    job_with(tmp_path, **SETTINGS)
    emulated, real = local(tmp_path, "--emulate"), local(tmp_path)
    assert emulated["revealed"] == real["revealed"]
    assert emulated["phases"]["train"]["bytes_sent"] == real["phases"]["train"]["bytes_sent"]
    job_with(tmp_path)
    assert local(tmp_path)["metrics"]["auc"] > 0.97
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(PREDICT))
    for party, name in enumerate(["clinic", "lab"]):
        path = tmp_path / f"party{party}.yaml"
        inputs = yaml.safe_dump(INPUTS).replace("party0", f"party{party}").replace("clinic", name)
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | yaml.safe_load(inputs)))
    local(tmp_path)
    found, given = (
        (tmp_path / name).read_text().splitlines()[1:]
        for name in ("out/party0/predictions.csv", "data/clinic.csv")
    )
    right = [a.split(",")[1] == b.split(",")[-1] for a, b in zip(found, given, strict=True)]
    assert sum(right) > 0.94 * 569
