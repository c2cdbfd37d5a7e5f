"""`kind: robustness`: how far an example may move before its smoothed prediction changes."""

import math
from functools import cache, partial

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.models import predictions_file
from mpcnet.tasks.audit import selection, smoothing
from mpcnet.tasks.audit.case import Answer, Answering, Case
from mpcnet.tasks.audit.chart import MOST_BARS, Bars
from mpcnet.tasks.audit.evidence import Evidence

_NOISE_AT_ONCE = 1 << 17  # values
_UNITS = {
    "table": "standard deviations of the training rows",
    "pixels": "units of 255 grey levels",
    "images": "the unit of the pixels as the model's image settings prepare them",
}


def check(job: Job, evidence: Evidence) -> None:
    evidence.require_real_inputs("robustness")
    evidence.require_classes("robustness")


def answer(case: Case) -> Answering | None:
    audit, party, architecture = case.audit, case.party, case.model.architecture
    size = min(max(_NOISE_AT_ONCE // math.prod(architecture.shape), 1), architecture.rows_at_once)
    assert audit.sigma is not None
    assert case.classes is not None
    smoother = smoothing.Smoother(party, case.model.module, audit.sigma, audit.budget, size)
    tick = case.counter(len(case.examples) * smoother.steps)
    first, *rest = (
        smoother.count(case.examples[at : at + 1][0], case.classes[at], tick)
        for at in range(len(case.examples))
    )
    kept = first.stack(*rest).reveal(case.to, "audit: how many noisy copies keep each prediction")
    return None if kept is None else partial(_worded, case, audit.sigma, kept.tolist())


def _worded(case: Case, sigma: float, kept: list[int]) -> Answer:
    samples, confidence = case.audit.budget, case.audit.confidence
    bound = cache(partial(smoothing.lower_bound, samples=samples, confidence=confidence))
    bounds = [bound(count) for count in kept]
    radii = [smoothing.radius(x, sigma) for x in bounds]
    table = [
        *selection.as_columns(case.named),
        ["verdict", *("abstain" if x is None else "certified" for x in radii)],
        ["radius", *("" if x is None else f"{x:.9g}" for x in radii)],
        ["kept", *map(str, kept)],
        ["samples", *[str(samples)] * len(kept)],
        predictions_file.numbers("lower_bound", np.array(bounds)),
    ]
    order = np.argsort(kept, kind="stable")[:MOST_BARS]
    names = [selection.in_words(case.named, at) for at in order]
    verdicts = ["abstain" if radii[at] is None else f"{radii[at]:.3g}" for at in order]
    notes = [
        f"{x} ({kept[at]:,} of {samples:,} kept)" for x, at in zip(verdicts, order, strict=True)
    ]
    title = f"Certified radius at sigma {sigma:g} and confidence {confidence}"
    some = f" (the least {len(order)} of {len(kept):,})" * (len(order) < len(kept))
    form = case.source.form
    raw = form == "values" or (form == "table" and case.model.scaling is None)
    unit = "in the values' own unit" if raw else f"in {_UNITS[form]}"
    lines = [f"  {name}: {note}" for name, note in zip(names[:5], notes, strict=False)]
    if len(kept) > 1:
        certified = len(kept) - radii.count(None)
        lines.insert(0, f"  {certified:,} of {len(kept):,} are certified; least:")
    bars = Bars(title + some, f"radius, {unit}", names, [radii[at] or 0 for at in order], notes)
    return Answer(table, [bars], [f"{title}, {unit}:", *lines])
