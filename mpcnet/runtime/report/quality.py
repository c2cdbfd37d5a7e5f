"""How well a trained model predicts, and which features it relies on."""

from collections.abc import Iterator, Sequence

from mpcnet.runtime.report import charts, wording
from mpcnet.runtime.report.blocks import Block, Bullets, Cell, Section, Table, Text, Tiles
from mpcnet.runtime.report.view import View, feature, value

MOST_FEATURES = 20

METRICS = {
    "accuracy": ("Accuracy", "The share of rows whose class is predicted correctly."),
    "top_k_accuracy": ("Top-k accuracy", "The share of rows whose class is among the k likeliest."),
    "auc": ("AUC", "How well it tells the classes apart: 0.5 is chance, and 1 is perfect."),
    "concordance": (
        "Concordance",
        "How well it orders the times: 0.5 is chance, and 1 is perfect.",
    ),
    "precision": ("Precision", "Of the rows predicted to be positive, the share that are."),
    "recall": ("Recall", "Of the positive rows, the share that it finds."),
    "ks": ("Kolmogorov–Smirnov", "The gap between the classes' scores: 0 is none, 1 is perfect."),
    "average_precision": ("Average precision", "Precision over all thresholds: 1 is perfect."),
    "brier": ("Brier score", "The squared error of the probabilities: lower is better."),
    "loss": ("Loss", "The error that training reduces: lower is better."),
    "rmse": ("Root mean squared error", "The typical error, in the label's own unit."),
    "mae": ("Mean absolute error", "The average error, in the label's own unit."),
    "r2": ("R²", "The share of the variation that it explains: 1 is perfect."),
}
_SHARES = ("accuracy", "top_k_accuracy", "precision", "recall")
_ROWS = {
    "holdout": "Measured on rows that were kept out of training.",
    "test": "Measured on the owners' test tables, which training did not use.",
    "train": "Measured on the training rows, so the model is likely to do worse on new ones.",
    "folds": "Means over a cross-validation, in which each row is predicted by a model that was "
    "trained without it.",
}


def metrics(view: View) -> Iterator[Section]:
    report, blocks = view.report, list[Block]()
    if found := report.get("metrics"):
        folds = report.get("fold_metrics", {})
        blocks.append(Tiles([_tile(view, name, x, folds.get(name)) for name, x in found.items()]))
        positive = f" A row is positive if it has {view.event}." * (len(view.classes) == 2)
        blocks.append(Text(_ROWS[report["metrics_on"]] + positive, "note"))
    if report.get("warnings"):
        blocks += [
            Text("The training gave these warnings:", "warning"),
            Bullets(report["warnings"]),
        ]
    if points := _points(view, "roc.csv", "false_positive_rate", "true_positive_rate"):
        caption = (
            "ROC curve. Each dot is a threshold for calling a row positive. The nearer the curve "
            "is to the top left corner, the better; the diagonal is chance."
        )
        labels = "Negative rows called positive", "Positive rows found"
        blocks.append(charts.square(caption, *labels, points, joined=True))
    if points := _points(view, "calibration.csv", "predicted", "observed"):
        caption = (
            "Calibration. Each dot is a group of rows with similar predictions. On the diagonal, "
            "the predicted probability is what was observed."
        )
        labels = "Predicted probability", "Observed share of positive rows"
        blocks.append(charts.square(caption, *labels, points, joined=False))
    if blocks:
        yield Section("How well the model predicts", blocks)


def _tile(
    view: View, name: str, found: float | None, folds: Sequence[float] | None
) -> tuple[str, str, str]:
    title, meaning = METRICS.get(name, (name, ""))
    if name == "top_k_accuracy":
        k = view.job.top_k
        title, meaning = title.replace("-k", f"-{k}"), meaning.replace(" k ", f" {k} ")
    if found is None:
        return "undefined", title, "These rows have nothing that it could measure."
    show = wording.percent if name in _SHARES else wording.number
    if folds:
        meaning += f" From {show(min(folds))} to {show(max(folds))} in {len(folds)} folds."
    return show(found), title, meaning


def _points(view: View, file: str, across: str, up: str) -> list[charts.Point]:
    pairs = (
        ((value(x[across]), value(x[up])) for x in view.rows(file)) if file in view.files else ()
    )
    return [(x, y) for x, y in pairs if x is not None and y is not None]


def importances(view: View) -> Iterator[Section]:
    if (file := "importances.csv") not in view.files:
        return
    rows = sorted(view.rows(file), key=lambda row: -(value(row["importance"]) or 0))
    shares = [value(row["importance"]) for row in rows[:MOST_FEATURES]]
    body = [
        [
            Cell(feature(row), view.owner(row["owner"]), "inline"),
            Cell(wording.percent(share), style="number"),
            bar,
        ]
        for row, share, bar in zip(rows, shares, charts.bars(shares), strict=False)
    ]
    meaning = (
        "A feature's importance is its share of all that the trees gain by their splits. It does "
        "not say in which direction the feature acts."
    )
    table = Table([Cell("Feature"), Cell("Importance", style="number"), Cell()], body)
    more = wording.left_out(MOST_FEATURES, len(rows), "the {} most important", "features", file)
    yield Section("Which features matter", [Text(meaning), table, *more])
