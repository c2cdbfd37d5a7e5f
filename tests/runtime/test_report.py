"""`report.html`, from files as the tasks write them."""

import base64
import csv
import hashlib
import io
import json
import math
import re

import numpy as np
import pytest
import safetensors.numpy
import statsmodels.api as sm
import yaml
from support.manual import local_on_threads
from support.pages import Page
from support.processes import Study

from mpcnet.config.job_file import load_job
from mpcnet.models import predictions_file
from mpcnet.net import Member
from mpcnet.observer import Observer
from mpcnet.runtime.report import page as pages
from mpcnet.runtime.report import wording
from mpcnet.tasks.program import result_files

DATA = {"owners": [0, 1], "split": "columns", "id": "patient"}
TRAINING = {"task": "train", "data": DATA | {"label": "ill"}, "reveal": {"model": [0]}}
PREDICTING = {"task": "predict", "data": DATA, "model": {"kind": "trained"}}
PREDICTING["reveal"] = {"predictions": [0]}
DESCRIBING = {"task": "describe", "data": DATA, "reveal": {"statistics": [0]}}
DESCRIBING["statistics"] = [{"kaplan_meier": {"time": "days", "event": "died"}}]
SPENT = {"seconds": 150.0, "cpu_seconds": 1.5, "bytes_sent": 2_340_000, "rounds": 1200}
REPORT = {"version": "0.2.0", "party": 0, "network": None, "phases": {}, "revealed": [], **SPENT}
ESTIMATES = "owner,column,category,estimate,std_error,ci_low,ci_high,p_value,note"
HOSTILE = "<script>alert(1)</script>\"'><img src=x onerror=y>&amp;{{ 7 * 7 }}"


def table(head, *rows):
    head = head.split(",") if isinstance(head, str) else head
    text = io.StringIO()
    csv.writer(text).writerows([head, *rows])
    return text.getvalue().encode()


def estimate(column, value, error, category="", owner=0):
    ends = value - 1.96 * error, value + 1.96 * error
    return owner, column, category, value, error, *ends, math.erfc(abs(value) / error / 2**0.5), ""


@pytest.fixture
def render(tmp_path):
    def page(files, job=TRAINING, names=("clinic", "lab", "helper"), notice=pytest.fail, **entries):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump({"protocol": "replicated", **job}))
        job = load_job(tmp_path / "job.yaml")
        members = [Member(at, name, "10.1.2.3", 7000, b"") for at, name in enumerate(names)]
        report = {**REPORT, "protocol": job.protocol, "rows": 2000, **entries}
        return Page(pages.render(job, members, report, files, notice))

    return page


def listed(**kinds):
    return [{"file": f"{stem}.csv", "kind": kind, "title": stem} for stem, kind in kinds.items()]


def test_odds_ratios_are_statsmodels_and_fit_one_chart_whatever_their_units(render):
    generator = np.random.default_rng(0)
    x, units = generator.normal(size=(2000, 4)), np.array([12, 30_000, 1e-6, 1, 1])
    x[:, 3] = x[:, 3] > 1
    y = generator.random(2000) < 1 / (1 + np.exp(-x @ [0.5, -0.3, 0.4, 0]))
    fit = sm.Logit(y, sm.add_constant(x, prepend=False)).fit(disp=0)
    numbers = np.column_stack([fit.params, fit.bse, fit.conf_int(), fit.pvalues])
    numbers[:, :4] /= units[:, None]
    names = [(0, "age"), (0, "income"), (1, "dose"), (1, "smoker"), ("", "intercept")]
    rows = [(*name, "", *row, "") for name, row in zip(names, numbers, strict=True)]
    page = render({"coefficients.csv": table(ESTIMATES, *rows)}, classes=["no", "yes"])

    head, *body = page.rows()
    assert head[1] == "Odds ratio 95% interval"
    assert "the odds of “ill = yes”" in page.text
    assert [row[0] for row in body] == [
        "age per 10 more · clinic",
        "income per 10,000 more · clinic",
        "dose per 10⁻⁶ more · lab",
        "smoker per 1 more · lab",
    ]
    logarithms = numbers[:4, [0, 2, 3]] * [[10], [1e4], [1e-6], [1]]
    shown = [re.findall(r"[\d.]+", row[1]) for row in body]
    np.testing.assert_allclose(np.array(shown, float), np.exp(logarithms), atol=0.005)
    assert f"The intercept is {wording.number(fit.params[4])} " in page.text
    assert f"{(fit.pvalues[:4] < 0.05).sum()} of 4 estimates are significant" in page.text

    forest = page.all("table")[0]
    ticks = {float(x.text): float(x.attributes["x"][:-1]) for x in forest.all("text")}
    slope = (ticks[max(ticks)] - ticks[1]) / math.log(max(ticks))
    lines = [x.attributes for x in forest.all("line") if "class" not in x.attributes]
    dots = [x.attributes for x in forest.all("circle")]
    drawn = [[a["cx"], b["x1"], b["x2"]] for a, b in zip(dots, lines, strict=True)]
    drawn = np.char.rstrip(drawn, "%").astype(float)
    np.testing.assert_allclose(drawn, ticks[1] + slope * logarithms, atol=0.1)
    assert (drawn[:, 2] - drawn[:, 1]).min() > 3
    assert ["class" not in x for x in dots] == list(fit.pvalues[:4] < 0.05)


def test_references_and_unidentified_coefficients_get_no_ratio(render):
    rows = [
        (0, "town", "Bath", 0, "", "", "", "", "reference"),
        estimate("town", math.log(2), 0.1, "York"),
        (1, "twin", "", *[""] * 5, "not identified"),
        estimate("separates", 900, 2, "x"),
        estimate("age", 0.01, 0.1),
    ]
    page = render({"coefficients.csv": table(ESTIMATES, *rows)})
    assert [row[:2] for row in page.rows()[1:5]] == [
        ["town = Bath clinic", "reference"],
        ["town = York against Bath · clinic", "2.00 1.64 to 2.43"],
        ["twin lab", "not identified"],
        ["separates = x clinic", "over 10⁶ over 10⁶ to over 10⁶"],
    ]
    forest = page.all("table")[0]
    assert (len(forest.all("circle")), len(forest.all("path"))) == (2, 1)  # one is off the axis


@pytest.mark.parametrize(
    ("kind", "keys", "title"), [("poisson", {}, "Rate"), ("cox", {"time": "days"}, "Hazard")]
)
def test_each_kind_names_its_ratio(render, kind, keys, title):
    job = TRAINING | {"model": {"kind": kind}, "data": TRAINING["data"] | keys}
    rows = [estimate("smoker", math.log(1.5), 0.1)]
    estimated = render({"coefficients.csv": table(ESTIMATES, *rows)}, job).rows()
    assert [row[1] for row in estimated] == [f"{title} ratio 95% interval", "1.50 1.23 to 1.82"]
    revealed = render(model_files([[math.log(1.5)]], [(0, "smoker", None)]), job).rows()
    assert [row[2] for row in revealed] == [f"{title} ratio", "1.50"]


def test_a_linear_model_has_changes_and_no_ratios(render):
    rows = estimate("area", 2500, 40), estimate("garage", 9000, 2200)
    job = TRAINING | {"model": {"kind": "linear"}}
    scored = {"metrics": {"rmse": 50_000.0}, "metrics_on": "train"}
    page = render({"coefficients.csv": table(ESTIMATES, *rows)}, job, **scored)
    assert [row[:2] for row in page.rows()] == [
        ["Column", "Change in ill 95% interval"],
        ["area per 10 more · clinic", "25,000 24,216 to 25,784"],
        ["garage per 1 more · clinic", "9,000 4,688 to 13,312"],
    ]


def model_files(weight, features):
    tensors = {"weight": np.array(weight, float), "bias": np.ones(len(weight))}
    named = [dict(zip(("owner", "column", "category"), x, strict=True)) for x in features]
    return {
        "model.safetensors": safetensors.numpy.save(tensors),
        "features.json": json.dumps(named).encode(),
    }


def test_a_revealed_models_categories_are_compared_with_the_first(render):
    features = [(0, "income", None), (1, "town", "Bath"), (1, "town", "York")]
    assert render(model_files([[-8e-6, -0.5, 0.5]], features)).rows()[1:] == [
        ["income clinic", "per 10,000 more", f"{math.exp(-0.08):.2f}", "lower", "−8.00 × 10⁻⁶"],
        ["town = Bath lab", "reference", "−0.500"],
        ["town = York lab", "against Bath", f"{math.e:.2f}", "higher", "0.500"],
    ]


def test_many_features_and_classes_give_a_small_page_that_says_what_it_leaves_out(render):
    rows = [estimate(f"x{n}", n / 1e5, 0.01) for n in range(20_000)]
    shares = [(0, f"x{n}", "", n / 2e8) for n in range(20_000)]
    files = {
        "coefficients.csv": table(ESTIMATES, *rows),
        "importances.csv": table("owner,column,category,importance", *shares),
    }
    page = render(files)
    assert [row[0].split()[0] for row in page.rows()[1:]] == [
        f"x{n}" for n in range(19_960, 20_000)
    ]
    assert page.rows(1)[1][0] == "x19999 clinic"
    assert "Of 20,000 coefficients, this shows the 40 clearest. All are in coeffic" in page.text
    assert "Of 20,000 features, this shows the 20 most important." in page.text

    classes = [f"class {n}" for n in range(1000)]
    weights = model_files(np.ones((1000, 50)), [(0, f"x{n}", None) for n in range(50)])
    wide = render(weights, classes=classes)
    assert wide.rows()[0] == ["Column", *classes[:4]]
    assert "Of 1,000 classes, this shows the first 4." in wide.text
    assert "class 9 and 990 more" in wide.text
    assert max(wide.size, page.size) < 50_000


def test_metrics_and_curves(render):
    files = {
        "roc.csv": table(
            "threshold,false_positive_rate,true_positive_rate",
            (1, 0, 0),
            (0.3, 0.25, 0.75),
            (0, 1, 1),
        ),
        "calibration.csv": table("low,high,count,predicted,observed", (0, 1, 50, 0.025, 0.05)),
    }
    page = render(
        files,
        metrics={"accuracy": 0.875, "auc": None},
        metrics_on="folds",
        fold_metrics={"accuracy": [0.85, 0.9], "auc": [None, 0.5]},
        warnings=["Raise `train.epochs`."],
    )
    assert page.of("b") == ["87.5%", "undefined"]
    assert "From 85.0% to 90.0% in 2 folds." in page.text
    assert page.of("code")[0] == "train.epochs"
    roc, calibration = page.all("figure")
    assert roc.all("polyline")[0].attributes["points"] == "0,260 65,65 260,0"
    (dot,) = calibration.all("circle")  # whose axes end at 5%
    assert (float(dot.attributes["cx"]), float(dot.attributes["cy"])) == (130, 0)
    assert [x.text for x in calibration.all("text")][:6] == [f"{n}%" for n in range(6)]


def statistics(name):
    """A file of each kind, with this name wherever a user's text can be."""
    files = {
        "summary.csv": table(
            "owner,column,count,missing,mean,std,q25,median,q75",
            (1, name, 1990, 10, 1234567.891, 0.000012, -3, 0.5, ""),
        ),
        "correlation.csv": table(["column", name, "b"], (name, 1, -0.456), ("b", -0.456, "")),
        "groups.csv": table([name, "count", f"mean_{name}"], ("01234", 50, -2), (name, "", "")),
        "cross.csv": table([name, name, "count"], (name, 12, 0)),
        "values.csv": table("owner,column,information_value", (0, name, 0.1), (0, "b", 0.3)),
        "evidence.csv": table(
            "owner,column,bin,count,events,weight_of_evidence",
            (0, name, name, 90, 30, -0.5),
            (0, name, "(-inf, -2.5]", 40, 10, 0),
            (0, "b", "(1e-06, 1234567.5]", 20, 10, 1),
        ),
        "curves.csv": table(
            "group,time,at_risk,survival,ci_low,ci_high",
            *((name, 50, 80, 0.75, 0.5, 1), (name, 80, 20, 0.5, 0.25, 0.75)),
            *(("b", 50, 40, 0.25, 0, 0.5), ("b", 80, "", "", "", "")),
        ),
        "test.csv": table("statistic,degrees_of_freedom,p_value", (5.2, 1, 0.0226)),
    }
    tables = listed(
        summary="summary",
        correlation="correlation",
        groups="group_by",
        cross="crosstab",
        values="information_value",
        evidence="weight_of_evidence",
        curves="kaplan_meier",
        test="log_rank",
    )
    return files, tables


def test_statistics_show_their_numbers_and_explain_empty_cells(render):
    files, tables = statistics("a")
    page = render(files, DESCRIBING, tables=tables)
    assert [page.rows(n)[1:] for n in range(8)] == [
        [["a lab", "1,990", "10", "1,234,568", "1.200 × 10⁻⁵", "−3", "0.5000", "–"]],
        [["a", "1.00", "−0.46"], ["b", "−0.46", "–"]],
        [["01234", "50", "−2"], ["a", "–", "–"]],
        [["a", "12", "0"]],
        [["b clinic", "0.3000"], ["a clinic", "0.1000"]],
        [
            ["b clinic", "over 10⁻⁶, up to 1,234,567.5", "20", "10", "1.00"],
            ["a clinic", "a", "90", "30", "−0.50"],
            ["up to −2.5", "40", "10", "0.00"],
        ],
        [["a", "75.0% 80", "50.0% 20"], ["b", "25.0% 40", "–"]],
        [["5.20", "1", "0.023"]],
    ]
    assert (page.rows(2)[0], page.rows(3)[0]) == (["a", "Rows", "Mean of a"], ["a", "a", "count"])
    explained = ["fewer than 10 rows" in section.text for section in page.all("section")[:8]]
    assert explained == [True, True, True, False, False, False, True, False]
    curves = [x.attributes["points"] for x in page.all("figure")[0].all("polyline")[:2]]
    assert "days" in page.of("text")
    assert curves == ["0,0 400,65 640,130", "0,0 400,195"]


def test_large_statistics_are_cut_and_keep_their_strongest_correlations(render):
    matrix, names = np.eye(100), [f"x{n}" for n in range(100)]
    matrix[70, 90] = matrix[90, 70] = -0.8
    square = table(["column", *names], *((a, *row) for a, row in zip(names, matrix, strict=True)))
    curves = [(name, t, 10, 0.5, 0.4, 0.6) for name in names[:8] for t in range(1, 501)]
    files = {"a.csv": square, "b.csv": square}
    files["c.csv"] = table("group,time,at_risk,survival,ci_low,ci_high", *curves)
    page = render(files, DESCRIBING, tables=listed(a="correlation", b="crosstab", c="kaplan_meier"))
    assert page.rows(1)[1] == ["x70", "x90", "−0.80"]
    assert re.findall(r"Of (.*?), this shows (.*?)\.", page.text) == [
        ("100 columns", "the first 14"),
        ("100 rows", "the first 50"),
        ("100 columns of numbers", "the first 9"),
        ("500 times", "8 in its table"),
        ("8 groups", "the first 6"),
    ]
    assert page.size < 80_000


def trained(render, name):
    files = {
        "coefficients.csv": table(ESTIMATES, estimate(name, 1, 0.1, name)),
        "importances.csv": table("owner,column,category,importance", (0, name, name, 1)),
    }
    job, opened = TRAINING | {"data": DATA | {"label": name}}, [{"what": name, "to": [0]}]
    entries = {"classes": ["no", name], "phases": {name: SPENT}, "revealed": opened}
    return render(files, job, (name, "lab", "helper"), **entries)


def described(render, name):
    files, tables = statistics(name)
    job = DESCRIBING | {"statistics": [{"kaplan_meier": {"time": name, "event": "died"}}]}
    return render(files, job, tables=[x | {"title": name} for x in tables])


@pytest.mark.parametrize("page", [trained, described])
def test_names_stay_text_and_nothing_can_run_or_load(render, page):
    hostile, harmless = page(render, HOSTILE), page(render, "harmless")
    assert hostile.text == harmless.text.replace("harmless", HOSTILE)
    assert hostile.text.count(HOSTILE) > 10
    shapes = [[(x.tag, x.attributes) for x in each.all()] for each in (hostile, harmless)]
    assert shapes[0] == shapes[1]
    keys = {key for x in hostile.all() for key in x.attributes}
    assert not {key for key in keys if re.search("^on|src|href|style", key)}
    (style,) = hostile.all("style")[0].content
    assert not re.search(r"url\(|@import", style)
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    assert hostile.all("meta")[1].attributes == {
        "http-equiv": "Content-Security-Policy",
        "content": f"default-src 'none'; script-src 'none'; style-src 'sha256-{digest}'; "
        "base-uri 'none'; form-action 'none'",
    }


def test_a_name_is_shown_as_its_owner_wrote_it_on_one_short_line(render):
    names = ["=1+1", "'quoted", "a\u202eb\nc", "x" * 5000 + "end"]
    columns = [["owner", *"0000"], predictions_file.texts("column", names)]
    columns += [["category", *[""] * 4], ["importance", *"1111"]]
    shown = [row[0] for row in render({"importances.csv": predictions_file.encode(columns)}).rows()]
    cut = f"{'x' * 40}…{'x' * 36}end"
    assert shown[1:] == [f"{name} clinic" for name in ("=1+1", "'quoted", "a b c", cut)]


def test_predictions_are_counted_and_no_row_or_share_is_shown(render):
    rows = [(f"person{n}", "yes" if n < 30 else "odd", 0.7654) for n in range(33)]
    files = {"predictions.csv": table("patient,prediction,p_yes", *rows), "model.shares": b"hush"}
    page = render(files, PREDICTING)
    assert page.rows() == [["Predicted class", "Rows"], ["yes", "30"]]
    assert not re.search("person|odd|7654|hush|10.1.2.3", page.text)

    def numbers(values):
        rows = [*((n, x) for n, x in enumerate(values)), ("unmatched", "")]
        return render({"predictions.csv": table("patient,prediction", *rows)}, PREDICTING).of("b")

    assert numbers(range(1, 100)) == ["25", "50", "75"]
    assert numbers(range(39)) == numbers(["some text"] * 50) == []


@pytest.mark.parametrize(
    ("kind", "head", "rows", "expected"),
    [
        (
            "kernel_shap",
            "owner,feature,contribution",
            [(0, "age", 0.1), (1, "age", -0.5), (0, "age", -0.3), (1, "age", 0.1)],
            "age lab 0.300 age clinic 0.200",
        ),
        ("knn_shapley", "owner,value", [(0, 0.5), (1, -0.25), (0, 1)], "clinic 1.50 lab −0.250"),
        ("robustness", "verdict,radius", [("certified", 0.5), ("abstain", "")], "1 of 2"),
    ],
)
def test_an_audit_is_summed_up_without_its_ids(render, kind, head, rows, expected):
    answer = table(f"id,{head}", *(("person", *row) for row in rows))
    entry = {"kind": kind, "summary": ["What drove the prediction for person"]}
    job = PREDICTING | {"task": "audit", "audit": {"kind": "kernel_shap", "rows": "all"}}
    page = render({"audit.csv": answer}, job | {"reveal": {"audit": [0]}}, audit=entry, rows=2)
    assert expected in page.text
    assert "person" not in page.text


def test_a_program_shows_single_numbers_and_the_shapes_of_arrays(render, tmp_path):
    (tmp_path / "pay.py").write_bytes(source := b"def gap(party): pass")
    returned = {
        "mean": 2.5,
        "count": 1200,
        "fair": True,
        "each": np.full((3, 2), 4321),
        "one": [4321],
    }
    opened = [{"what": f"value {n}", "to": [1, 2]} for n in range(100)]
    job = {"task": "program", "program": "pay.py:gap"}
    page = render(result_files(returned), job, revealed=opened, phases={"train": SPENT})
    assert page.rows()[1:] == [
        ["mean", "2.50000"],
        ["count", "1,200"],
        ["fair", "yes"],
        ["each", "an array of 6 values, as 3 × 2"],
        ["one", "an array of 1 value"],
    ]
    assert page.rows(1)[1][0] == "lab and helper"
    assert "value 29 and 70 more" in page.text
    assert hashlib.sha256(source).hexdigest() in page.text
    assert page.rows(4)[1] == ["train", "2.5 min", "1.50 s", "2.3 MB", "1,200"]
    assert str(tmp_path) not in page.text


def test_a_dealer_does_not_claim_that_nothing_was_opened(render):
    job = TRAINING | {"protocol": "additive", "preprocessing": "dealer", "dealer": 2}
    page = render({}, job, ("", "lab", "notary"), party=2, rows=None)
    assert "Computed jointly by party 0 and lab. This is the copy of notary." in page.text
    assert page.rows() == [["For", "What"], ["party 0", "the trained model"]]
    assert "The dealer, notary, learns the job" in page.text
    assert "No result was opened" in render({}, job).text
    assert "No result was opened" not in page.text


def test_parties_go_by_their_names(render):
    opened = [{"what": "party 1's part of the activations", "to": [0]}]
    page = render({}, revealed=opened, learnt=["The guest, party 0 (clinic), learnt of party 1."])
    assert page.of("li")[:2] == [
        "lab's part of the activations",
        "The guest, clinic, learnt of lab.",
    ]


def test_a_trial_on_one_machine_says_so(render):
    found = [render({}), render({}, network="wan"), render({}, network="wan", protocol="emulated")]
    assert ["could read all their files" in page.text for page in found] == [False, True, False]
    assert ["every party saw all the data" in page.text for page in found] == [False, False, True]


def test_a_part_that_fails_leaves_the_rest(render):
    files, notices = {"coefficients.csv": table(ESTIMATES, [0, "age", "", *["hush"] * 5, ""])}, []
    page = render(files, notice=notices.append, metrics={"auc": 0.75}, metrics_on="test")
    assert notices == ["report.html lacks the coefficients, as mpcnet failed with ValueError"]
    assert page.of("h2")[:3] == ["Not shown", "How well the model predicts", "Who learnt what"]


def test_a_page_that_fails_costs_no_result_and_leaves_no_old_page(tmp_path, monkeypatch):
    notices = []
    monkeypatch.setattr(pages, "render", lambda *_: {}["hush"])
    monkeypatch.setattr(Observer, "notice", lambda _, text: notices.append(text))
    with Study(tmp_path) as study:
        study.use_program("def main(party): return 1")
        study.output(0).mkdir(parents=True)
        (study.output(0) / "report.html").write_text("an earlier run's")
        local_on_threads(tmp_path)
    assert {x.name for x in study.output(0).iterdir()} == {"earlier", "report.json", "result.npz"}
    assert (study.output(0) / "earlier/1/report.html").read_text() == "an earlier run's"
    said = "there is no report.html, as mpcnet failed with KeyError; the other results are complete"
    assert notices == [said] * 3


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *((0, "0"), (-0.0, "0"), (0.99996, "1.00"), (999.6, "1,000"), (-1234567.8, "−1,234,568")),
        *((0.00012345, "0.000123"), (9.999e-6, "1.00 × 10⁻⁵"), (3e20, "3.00 × 10²⁰")),
        *((math.inf, "∞"), (math.nan, "–"), (None, "–")),
    ],
)
def test_numbers(value, text):
    assert wording.number(value) == text
