"""Which metrics a training has, and how a report gives them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.config.yaml_file import Fault
from mpcnet.models import curves

_USUAL_METRICS = {
    "binary": ("accuracy", "auc", "loss"),
    "multiclass": ("accuracy", "loss"),
    "regression": ("rmse", "loss"),
}


def problem_of(classes: list[str] | None) -> str:
    """The kind of problem, under the name that `ml.metrics` uses."""
    if classes is None:
        return "regression"
    return "binary" if len(classes) == 2 else "multiclass"


def metric_names(job: Job, classes: list[str] | None) -> tuple[str, ...]:
    usual = job.model.spec.metrics or _USUAL_METRICS[problem_of(classes)]
    names, count = job.metrics or usual, len(classes or ())
    if "top_k_accuracy" in names and count <= max(job.top_k, 2):
        problem = f"needs more than two classes and more than top_k, and there are {count}"
        raise Fault(("metrics",), f"top_k_accuracy {problem}; remove it, or lower top_k")
    for name in (name for name in curves.NAMES if name in names and count > 2):
        raise Fault(("metrics",), f"{name} needs two classes, and there are {count}; remove it")
    return names


def reported(scores: Mapping[str, Any]) -> dict[str, float | None]:
    """Revealed metrics as a report has them: one that is undefined is null."""
    values = {name: float(np.asarray(x).item()) for name, x in scores.items() if x is not None}
    return {name: None if math.isnan(x) else x for name, x in values.items()}
