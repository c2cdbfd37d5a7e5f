"""Audits of models that were trained and used under commitments, against their revealed twins."""

import csv
import io
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from scipy import special, stats
from support.committed import run_committed, run_study, write_study
from support.jobs import columns_of
from support.shapley import exact_values, knn_values, mixed_worth

from mpcnet.commitments import pedersen, receipts
from mpcnet.commitments.owner import Owner
from mpcnet.config.job_file import load_job
from mpcnet.config.party_file import load_party
from mpcnet.data import matching
from mpcnet.errors import ConfigError, InputError, IntegrityError
from mpcnet.ml.training import shuffled
from mpcnet.net import Link
from mpcnet.observer import Observer
from mpcnet.plan.sizes import Sizes
from mpcnet.plan.study import plan_study
from mpcnet.tasks.audit import chart, knn_shapley, selection, task

NETWORK = {"kind": "network", "layers": [{"linear": 6}, "relu", {"linear": 3}], "owner": 0}
PLANTED = [3, 20, 41, 55]
SHAP = {"kind": "kernel_shap", "rows": 1, "background": 1}
SMOOTH = {"kind": "robustness", "rows": 1, "sigma": 1, "samples": 10}


class Study:
    """A model that is trained, revealed to party 0, and used. Each audit gets a fresh folder."""

    def __init__(self, folder, setup, tables, new, data, more=(), to=(0,), **sections):
        self.folder, self.setup, self.tables, self.new, self.to = folder, setup, tables, new, to
        owners = [party for party, table in enumerate(tables) if table is not None]
        inputs = [{} if table is None else {"train": table} for table in tables]
        inputs[0] |= dict(more)
        self.data = {"owners": owners, **{k: x for k, x in data.items() if k in ("split", "id")}}
        job = {"data": self.data | {"label": "y"} | data, "reveal": {"model": [0]}, **sections}
        trained = run_committed(folder, setup, inputs, task="train", **job).results
        self.trained = [each for each in trained if each is not None]
        self.weights = safetensors.numpy.load(trained[0].files["model.safetensors"])
        self.predicted = self.predict()

    def inputs(self, **named):
        """Each party's model and examples, and its entry of each list."""
        named = {
            "model": [x.files["model.shares"] for x in self.trained],
            "predict": self.new,
        } | named
        return [
            {k: x[party] for k, x in named.items() if party < len(x) and x[party] is not None}
            for party in range(len(self.trained))
        ]

    def predict(self, to=None):
        job = {
            "data": self.data,
            "model": {"kind": "trained"},
            "reveal": {"predictions": to or self.to},
        }
        results = run_committed(
            self.folder, self.setup, self.inputs(), task="predict", **job
        ).results
        return [x.files["receipt.json"] for x in results if x is not None]

    def write(self, folder, audit, to=(0,), data=(), **named):
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        tables = [] if audit["kind"] == "robustness" else self.tables
        inputs = self.inputs(**{"receipt": self.predicted, "train": tables} | named)
        job = {"data": self.data | dict(data), "model": {"kind": "trained"}, "audit": audit}
        write_study(folder, self.setup, inputs, task="audit", reveal={"audit": to}, **job)

    def audit(self, folder, audit, **options):
        self.write(folder, audit, **options)
        return run_study(folder, self.setup).results

    def probability(self, chosen, x):
        return special.softmax(self.logits(x), 1)[:, chosen]

    def hidden(self, x):
        return np.maximum(x @ self.weights["0.weight"].T + self.weights["0.bias"], 0)

    def logits(self, x):
        if "weight" in self.weights:
            return x @ self.weights["weight"].T + self.weights["bias"]
        return self.hidden(x) @ self.weights["2.weight"].T + self.weights["2.bias"]


def table(result):
    header, *lines = csv.reader(io.StringIO(result.files["audit.csv"].decode(), ""))
    return dict(zip(header, map(list, zip(*lines, strict=True)), strict=True))


def floats(cells):
    return np.array(cells, float)


def answers(result):
    """All that was opened, but for the checks' verdicts and flags."""
    opened = (
        x for x in result.revealed if not x["what"].startswith(("whether", "which", "the ids"))
    )
    return [(x["shape"], x["to"]) for x in opened]


@pytest.fixture(autouse=True)
def no_drawing(request, monkeypatch):
    if "drawing" not in request.node.name:
        monkeypatch.setattr(chart, "draw", lambda panels: b"")


def by_rows(folder, setup):
    """Three clusters of eight features at two owners, with some wrong labels."""
    rng, truth = np.random.default_rng(0), np.arange(84) % 3
    x = (3 * rng.normal(size=(3, 8))[truth] + rng.normal(size=(84, 8))) * np.logspace(-1, 2, 8) + 5
    y = truth.copy()
    y[PLANTED] = (y[PLANTED] + 1) % 3

    def part(some, **more):
        return columns_of(x, range(8), some, patient=[f"=p{i}" for i in range(84)[some]], **more)

    tables = [part(some, y=y[some].tolist()) for some in (slice(35), slice(35, 66))]
    new, data = [part(slice(66, 70)), part(slice(70, 84))], {"split": "rows", "id": "patient"}
    train = {"epochs": 6, "learning_rate": 0.03}
    shapes = {"0.weight": (6, 8), "0.bias": 6, "2.weight": (3, 6), "2.bias": 3}
    start = safetensors.numpy.save({k: rng.uniform(-0.35, 0.35, x) for k, x in shapes.items()})
    study = Study(
        folder, setup, tables, new, data, {"model": start}, [0, 1], model=NETWORK, train=train
    )
    study.x, study.y = x, y
    return study


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    return by_rows(tmp_path_factory.mktemp("clusters"), "replicated")


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """Columns at two owners, one of categories. The tables overlap in part, in their own orders."""
    rng = np.random.default_rng(1)
    age, dose, town = rng.normal(50, 9, 52), rng.normal(size=52), rng.integers(0, 3, 52)
    y = (age - 50) / 9 - dose + (town == 1) > 0.3

    def tables(first, second, labelled):
        label = {"y": y[second].astype(int).tolist()} if labelled else {}
        towns = np.array(["Ash", "Elm", "Oak"])[town[first]].tolist()
        return [
            {"patient": [f"p{i:02}" for i in first], "=age": age[first].tolist(), "town $": towns},
            {"patient": [f"p{i:02}" for i in second], "dose": dose[second].tolist(), **label},
        ]

    order = rng.permutation(42)
    study = Study(
        tmp_path_factory.mktemp("people"),
        "replicated",
        tables(order, np.arange(2, 44), True),
        tables([51, 44, 47, 46, 50], [45, 46, 47, 50, 51], False),
        {"split": "columns", "id": "patient", "holdout": 0.25},
        train={"epochs": 8, "learning_rate": 0.2, "seed": 4},
    )
    study.x, study.y, study.order = np.column_stack([age, np.eye(3)[town], dose]), y, order
    study.training = 2 + np.sort(shuffled(40, 4, "holdout", 0)[10:])
    return study


def check_shap(study, folder):
    audit = {"kind": "kernel_shap", "owner": 1, "rows": [2, 10], "background": 4, "seed": 7}
    results = study.audit(folder, audit)
    got, background = table(results[0]), study.x[shuffled(66, 7, "background", 0)[:4]]
    assert got["row"] == ["2"] * 8 + ["10"] * 8
    assert got["feature"] == [f"x{j}" for j in range(8)] * 2
    found = floats(got["contribution"]).reshape(2, 8)
    for example, values in zip(study.x[[71, 79]], found, strict=True):
        score = partial(study.probability, study.logits(example).argmax())
        exact = exact_values(mixed_worth(score, example, background), 8)
        assert np.abs(exact).max() > 0.01
        assert values == pytest.approx(exact, abs=2e-4)
    return results


def test_kernel_shap_of_a_network_and_its_receipt_and_drawing(clusters, tmp_path):
    first, second, _ = check_shap(clusters, tmp_path)
    assert "id" not in table(first)  # they are party 1's
    assert first.files["audit.png"].startswith(b"\x89PNG")
    assert (list(second.files), "summary" in second.report["audit"]) == (["receipt.json"], False)
    assert answers(second) == [([2, 8], [0])]
    statement = receipts.decode(first.files["receipt.json"], "").statement
    earlier = clusters.trained[0].files["receipt.json"], clusters.predicted[0]
    digests = [receipts.decode(each, "").digest for each in earlier]
    assert [statement.links["training"], statement.links["prediction"]] == digests
    assert [(x.what, [item.shape for item in x.items]) for x in statement.outputs] == [
        ("answer", [(2, 8)])
    ]

    clusters.write(tmp_path, SMOOTH, receipt=[first.files["receipt.json"]])
    job, file = load_job(tmp_path / "job.yaml"), load_party(tmp_path / "party0.yaml", 0)
    assert task.load(job, file).prediction.receipt.digest == digests[1]
    file.inputs["receipt"].write_bytes(earlier[0])
    with pytest.raises(InputError, match="is the receipt of a run of task 'train'"):
        task.load(job, file)


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["emulated", "additive2", "ot2", "fantastic4"])
def test_each_kind_on_the_other_protocols(tmp_path_factory, tmp_path, setup):
    study = by_rows(tmp_path_factory.mktemp(setup), setup)
    check_shap(study, tmp_path)
    test_knn_shapley_ranks_planted_rows_lowest_and_sums_by_owner(study, tmp_path, None)
    audit = {"kind": "robustness", "rows": 1, "sigma": 0.01, "samples": 20}
    assert table(study.audit(tmp_path, audit)[0])["kept"] == ["20"]


def test_a_column_of_categories_is_one_player_and_names_reach_only_recipients(people, tmp_path):
    people.write(tmp_path, {"kind": "kernel_shap", "ids": "p50", "background": "mean"}, to=[2])
    run = run_study(tmp_path, people.setup)
    got, example = table(run.results[2]), people.x[50]
    side = np.sign(people.logits(example))
    worth = mixed_worth(
        lambda x: special.expit(side * people.logits(x)),
        example,
        people.x[people.training].mean(0, keepdims=True),
        [0, 1, 1, 1, 2],
    )
    assert floats(got.pop("contribution")) == pytest.approx(exact_values(worth, 3), abs=2e-4)
    assert got == {"id": ["p50"] * 3, "owner": list("001"), "feature": ["'=age", "town $", "dose"]}
    assert [any(b"town $" in x for _, x in run.heard[party]) for party in (1, 2)] == [False, True]


def test_knn_shapley_ranks_planted_rows_lowest_and_sums_by_owner(clusters, tmp_path, monkeypatch):
    if monkeypatch:  # three passes over several blocks
        monkeypatch.setattr(knn_shapley, "SORTED_AT_ONCE", 5 * 66)
        monkeypatch.setattr(knn_shapley, "MEASURED_AT_ONCE", 5 * 40)
    audit = {"kind": "knn_shapley", "owner": 1, "rows": "all", "detail": "rows"}
    result = clusters.audit(tmp_path, audit)[0]
    x, got = clusters.x, table(result)
    classes = clusters.logits(x[70:]).argmax(1)
    points, queries = clusters.hidden(x[:66]), clusters.hidden(x[70:])
    expected = knn_values(points, clusters.y[:66], queries, classes, 5)
    assert floats(got["value"]) == pytest.approx(expected, abs=2e-4)
    assert sorted(np.argsort(floats(got["value"]))[:4]) == PLANTED
    assert got["owner"] == ["0"] * 35 + ["1"] * 31
    assert got["row"] == [str(1 + row) for row in (*range(35), *range(31))]
    assert got["id"] == [f"'=p{row}" for row in range(35)] + [""] * 31
    sums = [float(line.split()[0]) for line in result.report["audit"]["summary"][1:3]]
    assert sums == pytest.approx([expected[:35].sum(), expected[35:].sum()], abs=1e-3)


@pytest.mark.parametrize(
    ("detail", "opened"),
    [
        ("owners", [([2], [1, 2])]),
        pytest.param("own_rows", [([2], [1, 2]), ([31], [1])], marks=pytest.mark.slow),
    ],
)
def test_knn_shapley_opens_only_the_detail_that_is_asked(clusters, tmp_path, detail, opened):
    audit = {"kind": "knn_shapley", "ids": ["=p67"], "detail": detail, "neighbours": 3}
    _, owner, helper = clusters.audit(tmp_path, audit, to=[1, 2])
    assert answers(helper) == opened
    x, got = clusters.x, table(helper)
    chosen = [clusters.logits(x[67]).argmax()]
    values = knn_values(clusters.hidden(x[:66]), clusters.y, clusters.hidden(x[67:68]), chosen, 3)
    assert floats(got.pop("value")) == pytest.approx(
        [values[:35].sum(), values[35:].sum()], abs=2e-3
    )
    assert got == {"owner": ["0", "1"], "rows": ["35", "31"]}
    assert table(owner)["owner"] == (["1"] * 31 if detail == "own_rows" else ["0", "1"])


@pytest.mark.slow
def test_knn_shapley_names_matched_rows_as_the_recipients_file_has_them(people, tmp_path):
    got = table(people.audit(tmp_path, {"kind": "knn_shapley", "rows": 3, "detail": "rows"})[0])
    seen = people.x[people.training]
    x = (people.x - seen.mean(0)) / seen.std(0)
    chosen = people.logits(people.x[47]) > 0
    values = knn_values(x[people.training], people.y[people.training], x[47:48], chosen, 5)
    expected = {f"p{i:02}": value for i, value in zip(people.training, values, strict=True)}
    assert dict(zip(got["id"], floats(got["value"]), strict=True)) == pytest.approx(expected)
    assert got["id"] == [f"p{people.order[int(row) - 1]:02}" for row in got["row"]]


def test_an_id_of_two_columns_names_the_audited_row(tmp_path_factory, tmp_path):
    x = np.random.default_rng(0).normal(size=(12, 2))
    ids = {"site": ["a", "b"] * 6, "n": np.arange(12) // 2}
    new = [{**ids, "a": x[:, 0]}, {**ids, "b": x[:, 1]}]
    tables, data = [new[0] | {"y": [0, 1, 1] * 4}, new[1]], {"split": "columns", "id": [*ids]}
    folder = tmp_path_factory.mktemp("sites")
    study = Study(folder, "emulated", tables, new, data, train={"epochs": 1})
    audit = {"kind": "kernel_shap", "ids": [["b", 2]], "background": 1}
    got = table(study.audit(tmp_path, audit)[0])
    assert (set(got["id"]), set(got["row"])) == ({"b|2"}, {"6"})


def test_robustness_follows_the_margins_and_needs_no_matplotlib(people, tmp_path, monkeypatch):
    notices = []
    monkeypatch.setattr(chart, "available", lambda: False)
    monkeypatch.setattr(Observer, "notice", lambda _, text: notices.append(text))
    audit = {"kind": "robustness", "rows": "all", "sigma": 2, "samples": 400, "confidence": 0.99}
    result = people.audit(tmp_path, audit)[0]
    got, slopes = table(result), people.weights["weight"] * people.x[people.training].std(0)
    assert (got["row"], got["id"]) == (list("4351"), ["p46", "p47", "p50", "p51"])
    assert answers(result) == [([4], [0])]
    assert set(result.files) == {"audit.csv", "receipt.json"}
    assert sum("pip install 'mpcnet[plot]'" in text for text in notices) == 1
    margins = np.abs(people.logits(people.x[[46, 47, 50, 51]])[:, 0]) / np.linalg.norm(slopes)
    for margin, kept, radius in zip(margins, map(int, got["kept"]), got["radius"], strict=True):
        assert stats.binomtest(kept, 400, stats.norm.cdf(margin / 2)).pvalue > 1e-9
        bound = stats.beta.ppf(0.01, kept, 401 - kept)
        assert float(radius or 0) == pytest.approx(max(2 * stats.norm.ppf(bound), 0), abs=1e-6)
    assert got["verdict"] == ["certified" if x else "abstain" for x in got["radius"]]


@pytest.mark.slow
def test_a_measurement_is_explained_in_its_own_unit(tmp_path_factory, tmp_path):
    x = np.random.default_rng(2).normal(size=(21, 2))
    tables, new = (
        [columns_of(x, (0, 1), slice(20), y=(x[:20] @ [4e8, -1e8]).tolist())],
        [columns_of(x, (0, 1), slice(20, 21))],
    )
    options = {"model": {"kind": "linear"}, "train": {"epochs": 3, "learning_rate": 0.2}}
    study = Study(tmp_path_factory.mktemp("linear"), "emulated", tables, new, {}, **options)
    got = table(study.audit(tmp_path, {"kind": "kernel_shap", "rows": 1, "background": 99})[0])
    expected = study.weights["weight"][0] * (x[20] - x[:20].mean(0))
    assert floats(got["contribution"]) == pytest.approx(expected, abs=1e4)
    for audit in ({"kind": "knn_shapley"}, {"kind": "robustness", "sigma": 1}):
        with pytest.raises(ConfigError, match="needs classes, and the model gives measurements"):
            study.audit(tmp_path, audit | {"rows": 1})


@pytest.mark.slow
def test_an_image_is_explained_by_patches(tmp_path_factory, tmp_path):
    x = np.random.default_rng(3).integers(0, 256, (13, 2, 25, 22), np.uint8)
    tables, train = [(x[:12], np.arange(12) % 2)], {"epochs": 1, "learning_rate": 0.003}
    study = Study(tmp_path_factory.mktemp("images"), "emulated", tables, [x[12:]], {}, train=train)
    audit = {"kind": "kernel_shap", "rows": 1, "background": "mean"}
    got = table(study.audit(tmp_path, audit | {"patch": 12})[0])
    assert got["feature"][1::4] == ["rows 1-12, columns 13-22", "rows 25-25, columns 13-22"]
    flat = x.reshape(13, -1) / 255
    groups = np.broadcast_to(np.arange(25)[:, None] // 12 * 2 + np.arange(22) // 12, x.shape[1:])
    side = np.sign(study.logits(flat[12]))
    worth = mixed_worth(
        lambda x: special.expit(side * study.logits(x)), flat[12], flat[:12].mean(0), groups.ravel()
    )
    assert floats(got["contribution"]) == pytest.approx(exact_values(worth, 6), abs=1e-4)
    with pytest.raises(ConfigError, match=r"audit\.patch: 550 patches are over the limit of 512"):
        study.audit(tmp_path, audit)
    with pytest.raises(ConfigError, match=r"audit\.samples: 143 patches need 286 or more"):
        study.audit(tmp_path, audit | {"patch": 2, "samples": 285})


@pytest.mark.parametrize(
    ("audit", "options", "message"),
    [
        (SHAP | {"rows": 6}, {}, "audit.rows: .* has 5 rows, and no row 6"),
        (SHAP | {"rows": 2}, {}, "audit.rows: 2 found no match"),
        (SHAP | {"rows": None, "ids": "P50"}, {}, "audit.ids: .* has no id 'P50'"),
        (SHAP | {"rows": "all"}, {"to": [2]}, "party 2 has no ids to tell the predictions by"),
        (SHAP | {"patch": 2}, {}, "audit.patch: is for images"),
        pytest.param(SHAP | {"samples": 5}, {}, "3 columns need 6 or more", marks=pytest.mark.slow),
        (
            SHAP,
            {"data": {"id": "key"}},
            "data.id: the prediction was made with 'patient'; set that",
        ),
        (SHAP, {"train": []}, "inputs.train: is missing"),
        ({"kind": "knn_shapley", "rows": 1}, {}, "audit.detail: .* set `detail: rows`"),
        ({"kind": "knn_shapley", "rows": 1, "detail": "rows"}, {"to": [2]}, "party 2 has no ids"),
    ],
)
def test_a_job_that_does_not_fit_the_earlier_runs(people, tmp_path, audit, options, message):
    with pytest.raises(ConfigError, match=message):
        people.audit(tmp_path, audit, **options)


def test_receipts_that_do_not_belong(people, clusters, tmp_path):
    good = people.predicted
    for given, message in (
        (good[1].replace(b'"predict"', b'"predicT"', 1), "is not as mpcnet wrote it"),
        (clusters.predicted[1], "of party 1 is the receipt of a prediction by another model"),
        (people.predict()[1], r"party 1 \(site1\) has the receipt of another prediction"),
    ):
        with pytest.raises(IntegrityError, match=message):
            people.audit(tmp_path, SMOOTH, receipt=[good[0], given, good[2]])


@pytest.mark.parametrize("name", ["train", "predict"])
def test_a_changed_table_stops_its_owner(people, tmp_path, name):
    first, second = people.tables if name == "train" else people.new
    changed = second | {"dose": [*second["dose"][:-1], 0.125]}
    with pytest.raises(IntegrityError, match=f"{name}1.csv, as this job reads it, differs"):
        people.audit(tmp_path, SHAP, **{name: [first, changed]})


def test_a_lost_opening_of_the_predictions(people, tmp_path):
    people.write(tmp_path, SMOOTH)
    (record,) = receipts.decode(people.predicted[0], "").statement.outputs
    (tmp_path / f"out2/commitments/{record.digest}.opening").unlink()
    with pytest.raises(IntegrityError, match=r"has no opening of party 2 .* to the predictions"):
        run_study(tmp_path, people.setup)


def test_an_owner_that_skips_its_own_check_is_named(people, tmp_path, monkeypatch):
    def fitting(owner, opening, make):
        return make(pedersen.salt(opening.seeds[owner.id]))

    monkeypatch.setattr(Owner, "fitting", fitting)
    first, second = people.tables
    flipped = second | {"y": [1 - second["y"][0], *second["y"][1:]]}
    with pytest.raises(IntegrityError, match=r"party 1 \(site1\) has shared an input 'train' that"):
        people.audit(tmp_path, SHAP, train=[first, flipped])


def test_a_row_that_is_left_out_of_the_matching_is_noticed(people, tmp_path, monkeypatch):
    def match(*arguments, honest=matching.match):
        count, places = honest(*arguments)
        return count - 1, places[1:]

    monkeypatch.setattr(matching, "match", match)
    with pytest.raises(IntegrityError, match="matches other rows than in the run of task predict"):
        people.audit(tmp_path, SMOOTH)


def test_an_owner_cannot_have_another_row_audited(people, clusters, tmp_path, monkeypatch):
    find = selection.find
    monkeypatch.setattr(selection, "find", lambda *given: find(*given) ^ 1)
    by_id = {"kind": "robustness", "ids": ["p47"], "sigma": 1, "samples": 10}
    for study, audit in [(people, by_id), (clusters, SMOOTH)]:
        with pytest.raises(IntegrityError, match=r"party 0 .* other rows to audit than the job"):
            study.audit(tmp_path / study.data["split"], audit)


@pytest.mark.slow
def test_a_class_is_found_among_several_owners_committed_predictions(clusters, tmp_path):
    audit = {"kind": "robustness", "owner": 1, "rows": "all", "sigma": 0.001, "samples": 10}
    got = table(clusters.audit(tmp_path, audit, to=[2], receipt=clusters.predict(to=[2]))[2])
    assert (got["row"], got["kept"]) == ([str(row) for row in range(1, 15)], ["10"] * 14)


def test_the_pages_job_runs_as_it_is_planned(people, tmp_path):
    page = (Path(__file__).parents[3] / "docs/how-to/audits.md").read_text("utf-8")
    people.write(tmp_path, SHAP)
    (tmp_path / "job.yaml").write_text(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    (tmp_path / "party2.yaml").rename(tmp_path / "elsewhere")
    plan = plan_study(tmp_path, Link.parse("loopback"), Sizes())
    assert "each column's contribution (with the columns' names)" in str(plan["learnt"]["revealed"])
    (tmp_path / "elsewhere").rename(tmp_path / "party2.yaml")
    run = run_study(tmp_path, people.setup)
    assert table(run.results[0])["id"] == ["p47"] * 3
    assert plan["revealed"] == run.results[0].revealed
    (tmp_path / "train1.csv").unlink()
    with pytest.raises(ConfigError, match="the inputs of party 1 are not on this machine"):
        plan_study(tmp_path, Link.parse("loopback"), Sizes())


@pytest.mark.slow
def test_convolutions_and_test_inputs_under_the_guard(tmp_path_factory, tmp_path):
    x = np.random.default_rng(4).integers(0, 256, (25, 6, 6), np.uint8)
    y, folder = np.arange(25) % 2, tmp_path_factory.mktemp("convolutions")
    layers = [{"conv2d": {"out_channels": 2, "kernel_size": 3}}, "relu", "flatten", {"linear": 2}]
    options = {"model": {"kind": "network", "layers": layers}, "train": {"epochs": 1}}
    tables, test = [(x[:20], y[:20])], [(x[20:24], y[20:24])]
    study = Study(folder, "replicated", tables, [x[24:]], {}, {"test": test[0]}, **options)
    audit = {"kind": "knn_shapley", "rows": 1, "detail": "rows"}
    study.write(tmp_path, audit, test=test)
    got = table(run_study(tmp_path, study.setup, {"guard": True}).results[0])
    windows = np.lib.stride_tricks.sliding_window_view(x / 255, (3, 3), (1, 2))
    maps = np.einsum("nhwij,cij->nchw", windows, study.weights["0.weight"][:, 0])
    hidden = np.maximum(maps + study.weights["0.bias"][:, None, None], 0).reshape(25, -1)
    chosen = (hidden[24:] @ study.weights["3.weight"].T + study.weights["3.bias"]).argmax(1)
    expected = knn_values(hidden[:20], y, hidden[24:], chosen, 5)
    assert floats(got["value"]) == pytest.approx(expected, abs=1e-8)
    got = table(study.audit(tmp_path, SHAP | {"patch": 3}, test=test)[0])
    assert len(got["contribution"]) == 4
    with pytest.raises(ConfigError, match=r"inputs\.test: is missing"):
        study.audit(tmp_path, audit)
