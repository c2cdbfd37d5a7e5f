"""What was run and by whom, who learnt what, and what it cost."""

from collections.abc import Iterator, Mapping
from typing import Any

from mpcnet.config.protocols import EMULATED
from mpcnet.plan import disclosure
from mpcnet.runtime.report import charts, wording
from mpcnet.runtime.report.blocks import Block, Bullets, Cell, Heading, Section, Table, Text
from mpcnet.runtime.report.quality import METRICS
from mpcnet.runtime.report.view import View
from mpcnet.runtime.report.wording import counted, listed, sentence, short

MOST_GROUPS, MOST_OPENED, MOST_PHASES, MOST_CLASSES = 32, 30, 30, 10

_TASKS = {
    "predict": "Predictions of a model",
    "audit": "Audit of a model's predictions",
    "describe": "Statistics of the joint data",
}
_PHASES = {
    "load": "Loading the data",
    "train": "Training",
    "cross-validate": "Cross-validating",
    "evaluate": "Measuring the model",
    "inference": "Standard errors",
    "save": "Saving and opening results",
    "predict": "Predicting",
    "match": "Matching the rows",
    "summary": "Summary",
    "correlation": "Correlations",
    "group_by": "Groups",
    "crosstab": "Cross tables",
    "information_value": "Information values",
    "kaplan_meier": "Survival curves",
    "audit": "Auditing",
    "load and check": "Checking the inputs' commitments",
    "compute": "Computing on them",
    "commit": "Committing to the results",
    "keys": "Making keys",
}
_RESULTS = {
    "model": "the trained model",
    "metrics": "the model's metrics",
    "inference": "the coefficients with their intervals",
    "importances": "the features' importances",
    "learning_rate": "the best learning rate",
    "predictions": "the predictions",
    "audit": "the audit's answer",
    "statistics": "the statistics",
    "labels": "the labels",
    "activations": "the hosts' activations",
}
_FILES = {
    "model.shares": "This party's part of the model, which it keeps to itself.",
    "model.safetensors": "The trained model.",
    "model.json": "The trained trees.",
    "features.json": "The names of the model's features.",
    "coefficients.csv": "The coefficients with their intervals.",
    "importances.csv": "The features' importances.",
    "roc.csv": "The ROC curve.",
    "calibration.csv": "The calibration curve.",
    "predictions.csv": "The prediction for each row.",
    "result.npz": "What the program returned.",
    "audit.csv": "The audit's answer.",
    "audit.png": "A chart of the audit's answer.",
    "receipt.json": "The signed record of the job and its inputs.",
    "report.json": "The run's figures, for other software.",
}


def title(view: View) -> str:
    job = view.job
    if job.program is not None:
        return f"The program {short(job.program.function)}"
    if not job.trains:
        return _TASKS.get(job.task, sentence(job.task))
    kind = job.model.spec.title or sentence(job.model.kind.replace("_", " "))
    return f"{kind} for “{view.label}”" if job.data_section.label else kind


def introduction(view: View) -> list[Text]:
    rows = f" on {counted(view.report['rows'], 'row')}" if view.report.get("rows") else ""
    who = view.named(view.job.group(len(view.names)))
    lines = [Text(f"Computed jointly by {who}{rows}. This is the copy of {view.name}.", "byline")]
    if view.report["protocol"] == EMULATED:
        warning = (
            "This run was emulated: it used no cryptography, and every party saw all the data."
        )
        lines.append(Text(warning, "warning"))
    return lines


def no_result(view: View) -> Section:
    """What stands first at a party that has nothing else to show."""
    if view.deals:
        text = f"As the dealer, {view.name} supplied random numbers, and got no data and no result."
    elif {"model.safetensors", "model.json"} & {*view.files}:
        text = f"The model was trained, and {view.name} was given it."
    else:
        text = f"The run was completed. It gave {view.name} no result to show here."
    return Section("Result", [Text(text, "lead")])


def learnt(view: View) -> Iterator[Section]:
    job, blocks = view.job, list[Block]()
    if view.deals:
        text = "The dealer is not told what the others open."
        allowed = [
            [Cell(view.named(to)), Cell(_RESULTS.get(key, key))]
            for key, to in job.reveal
            if isinstance(to, tuple) and to
        ]
        blocks.append(Text(text + " The job names these results." * bool(allowed)))
        blocks += [Table([Cell("For"), Cell("What")], allowed, "facts")] if allowed else []
    elif groups := disclosure.opened(job, view.report["revealed"]):
        body = [
            [Cell(view.named(to)), Cell(items=_opened(view, names))]
            for to, names in list(groups.items())[:MOST_GROUPS]
        ]
        blocks.append(Table([Cell("Opened to"), Cell("What")], body, "facts"))
        blocks += wording.left_out(
            MOST_GROUPS, len(groups), "the first {}", "groups", "report.json"
        )
    else:
        blocks.append(Text("No result was opened to anybody."))
    if view.report.get("learnt"):
        blocks.append(Bullets([*map(view.by_name, view.report["learnt"])]))
    public = [*disclosure.public(job), *disclosure.of_imported(job, view.report)]
    blocks += [Heading("What every computing party learnt"), Bullets(public)]
    blocks.append(Heading("Who had to be trusted"))
    if view.report["protocol"] == EMULATED:
        blocks.append(Text("Everybody, as this run was emulated. In a real run of the job:"))
    elif view.report["network"] is not None:
        text = "All parties ran on one machine, whose user could read all their files. Otherwise:"
        blocks.append(Text(text))
    yield Section("Who learnt what", [*blocks, Bullets(disclosure.trust(job, view.names))])


def _opened(view: View, names: list[str]) -> list[str]:
    scores = [x for x in names if x in METRICS and view.job.trains]
    words = [x if len(x) < 300 else short(x) for x in names if x not in scores]
    if view.job.program is None:  # the words are mpcnet's own
        table = "training " * view.job.trains
        words = [view.by_name(x.replace("`train` ", table).replace("`", "")) for x in words]
    if scores:
        words.append(f"the model's metrics ({', '.join(METRICS[x][0] for x in scores)})")
    more = [f"and {len(words) - MOST_OPENED:,} more, which report.json lists"]
    return words[:MOST_OPENED] + more * (len(words) > MOST_OPENED)


def what_ran(view: View) -> Iterator[Section]:
    parties = [
        [Cell(name, "this copy" * (party == view.party), "inline"), Cell(_role(view, party))]
        for party, name in enumerate(view.names)
    ]
    facts = [[Cell(name), Cell(fact)] for name, fact in _facts(view) if fact]
    tables = [
        Table([Cell("Party"), Cell("Role")], parties, "facts"),
        Table([Cell("The job"), Cell()], facts, "facts"),
    ]
    yield Section("What was run, and by whom", tables)


def _role(view: View, party: int) -> str:
    job = view.job
    if party == job.dealer:
        return "the dealer, which supplies random numbers and sees no data"
    if job.data is None:
        return "ran the program"
    brought = ["data"] * (party in job.data.owners) + ["a model"] * (party == job.model.owner)
    return (
        f"brought {listed(brought)}, and computed" if brought else "computed, and brought no data"
    )


def _facts(view: View) -> Iterator[tuple[str, str | None]]:
    job, report = view.job, view.report
    if job.program is not None:
        yield "Program", f"{short(job.program.function)} in {short(job.program.file.name)}"
        yield "Its SHA-256", job.terms()["program"]["sha256"]
    if (data := job.data) is not None and len(data.owners) > 1:
        by = listed([*map(short, data.id_columns)] or ["their position"])
        columns = f"The owners have different columns. Rows were matched by {by}."
        yield "Data", columns if data.split == "columns" else "The owners have different rows."
    if data is not None and data.holdout:
        yield "Held out", f"{wording.plain(100 * data.holdout)}% of the rows"
    if data is not None and data.time:
        yield "Follow-up time", short(data.time)
    if data is not None and data.weight:
        yield "Row weights", short(data.weight)
    if view.classes:
        yield "Classes", listed([*map(short, view.classes)], MOST_CLASSES)
    if job.trains and report.get("steps"):
        yield "Training", _training(view)
    how = {"dealer": ", with a dealer", "ot": ", with no dealer"}.get(job.preprocessing or "", "")
    yield "Protocol", report["protocol"] + how
    if report["network"] is not None:
        yield "Network", f"{report['network']}, on one machine"
    yield "Receipt", report.get("receipt")
    yield "Software", f"mpcnet {report['version']}"


def _training(view: View) -> str:
    job, report = view.job, view.report
    if job.model.spec.importances:
        text = f"{counted(report['steps'], 'round')} of boosting"
    elif job.optimizer == "newton":
        model = job.terms()["model"]
        penalty = (
            f"an {model['penalty'].upper()} penalty (C = {model['C']:g})" if model["C"] else None
        )
        text = f"{counted(report['steps'], 'iteration')} of Newton's method, with "
        text += penalty or "no penalty"
    else:
        text = counted(report["steps"], "step")
        text += f" of {report['optimizer']}" if report.get("optimizer") else ""
    if "learning_rate" in report:
        text += f", at the best learning rate, {report['learning_rate']:g}"
    return text + (f"; stopped early by {report['stopped']}" if report.get("stopped") else "")


def cost(view: View) -> Iterator[Section]:
    report, names = view.report, {} if view.job.program else _PHASES
    phases = list(report["phases"].items())[:MOST_PHASES]

    def line(name: str, spent: Mapping[str, Any], bar: Cell, style: str = "") -> list[Cell]:
        times = (wording.duration(spent[key]) for key in ("seconds", "cpu_seconds"))
        figures = (*times, wording.size(spent["bytes_sent"]), f"{spent['rounds']:,}")
        return [Cell(name, style=style), bar, *(Cell(x, style=f"number {style}") for x in figures)]

    drawn = charts.bars([spent["seconds"] for _, spent in phases])
    body = [
        line(names.get(name) or short(str(name)), spent, bar)
        for (name, spent), bar in zip(phases, drawn, strict=True)
    ]
    head = [Cell(x, style="number") for x in ("Time", "CPU time", "Sent", "Rounds")]
    note = f"These figures are those of {view.name}. A round is one exchange of messages."
    if sum(spent["rounds"] for _, spent in phases) > report["rounds"]:
        note += " Some phases are parts of others."
    if report.get("resumed_from"):
        note += f" The run resumed from step {report['resumed_from']:,}, and they count from there."
    table = Table(
        [Cell("Phase"), Cell(), *head], [*body, line("Whole run", report, Cell(), "strong")]
    )
    more = wording.left_out(
        MOST_PHASES, len(report["phases"]), "the first {}", "phases", "report.json"
    )
    yield Section("What it cost", [table, *more, Text(note, "note")])


def files(view: View) -> Iterator[Section]:
    known = _FILES | {x["file"]: short(x["title"]) for x in view.report.get("tables", ())}
    body = [[Cell(short(name)), Cell(known.get(name, ""))] for name in sorted(view.files)]
    yield Section("The files beside this page", [Table([], body, "facts")])
