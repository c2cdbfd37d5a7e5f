"""The ROC curve and the calibration curve of a classifier of two classes, as files."""

from collections.abc import Collection

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.ml import ranking
from mpcnet.ml.training import shuffled
from mpcnet.models import predictions_file
from mpcnet.online import Tensor

NAMES = ("roc", "calibration")

_BINS = 20


def files(job: Job, names: Collection[str], logits: Tensor, labels: Tensor) -> dict[str, bytes]:
    """Both curves have the same bins of rows, so together they tell of no smaller group."""
    if not {*names} & {*NAMES}:
        return {}
    logits = logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits[:, 0]
    to, count = job.reveal.metrics, len(logits) // job.data_section.min_group
    order = shuffled(len(logits), job.train.seed, "ties", 0)
    found = ranking.bins(logits, labels, min(max(count, 1), _BINS), order)
    positives = found.positives.reveal(
        to, name="how many rows are positive in each bin of the curves"
    )
    edges = found.edges.reveal(to, name="the probabilities between those bins")
    means = None
    if "calibration" in names:
        means = found.means.reveal(to, name="the mean probability in each bin")
    if positives is None or edges is None:
        return {}
    edges, tables = np.array([1, *edges.clip(0, 1), 0]), {}
    if "roc" in names:
        false, true = (np.cumsum([0, *x]) for x in (found.sizes - positives, positives))
        with np.errstate(invalid="ignore"):  # a rate is undefined on rows of one class
            rates = {
                "false_positive_rate": false / false[-1],
                "true_positive_rate": true / true[-1],
            }
        tables["roc.csv"] = {"threshold": edges, **rates}
    if means is not None:
        observed = positives / found.sizes
        rows = {"low": edges[1:], "high": edges[:-1], "count": found.sizes, "predicted": means}
        tables["calibration.csv"] = {k: x[::-1] for k, x in (rows | {"observed": observed}).items()}
    return {
        name: predictions_file.encode([_column(*each) for each in table.items()])
        for name, table in tables.items()
    }


def _column(name: str, values: np.ndarray) -> list[str]:
    return [name, *("" if np.isnan(x) else f"{round(float(x), 6):.10g}" for x in values)]
