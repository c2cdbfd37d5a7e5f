"""`kind: robustness`: how far an example may move before its smoothed prediction changes.

This is randomized smoothing (Cohen, Rosenfeld and Kolter, 2019). The smoothed model names the class
that the model names most often under Gaussian noise. If one class has a chance p above a half, it
stays within a distance of sigma · Φ⁻¹(p).
"""

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from statistics import NormalDist

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.models import predictions_file
from mpcnet.online import Party, Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.tasks.audit import selection
from mpcnet.tasks.audit.case import Answer, Answering, Case
from mpcnet.tasks.audit.chart import MOST_BARS, Bars
from mpcnet.tasks.audit.classes import likeliest
from mpcnet.tasks.audit.evidence import Evidence

_NOISE_AT_ONCE = 1 << 17  # values
_UNITS = {
    "table": "standard deviations of the training rows",
    "pixels": "units of 255 grey levels",
    "images": "the unit of the pixels as the model's image settings prepare them",
}


def check(job: Job, evidence: Evidence) -> None:
    evidence.require_classes("robustness")


def answer(case: Case) -> Answering | None:
    audit, party, architecture = case.audit, case.party, case.model.architecture
    size = min(max(_NOISE_AT_ONCE // math.prod(architecture.shape), 1), architecture.rows_at_once)
    assert audit.sigma is not None
    assert case.classes is not None
    smoother = Smoother(party, case.model.module, audit.sigma, audit.budget, size)
    tick = case.counter(len(case.examples) * smoother.steps)
    first, *rest = (
        smoother.count(case.examples[at : at + 1][0], case.classes[at], tick)
        for at in range(len(case.examples))
    )
    kept = first.stack(*rest).reveal(case.to, "audit: how many noisy copies keep each prediction")
    return None if kept is None else partial(_presented, case, audit.sigma, kept.tolist())


def _presented(case: Case, sigma: float, kept: list[int]) -> Answer:
    samples, confidence = case.audit.budget, case.audit.confidence
    bound = cache(partial(lower_bound, samples=samples, confidence=confidence))
    bounds = [bound(count) for count in kept]
    radii = [radius(x, sigma) for x in bounds]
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


class Smoother:
    """The model runs on at most `rows_at_once` rows."""

    def __init__(
        self,
        party: Party,
        model: Callable[[Tensor], Tensor],
        sigma: float,
        samples: int,
        rows_at_once: int,
    ) -> None:
        self._model, self._random, self._sigma = model, party.random, sigma
        self._loop = party.engine.loop()
        self._sizes = [min(rows_at_once, samples - at) for at in range(0, samples, rows_at_once)]

    @property
    def steps(self) -> int:
        """How often one count runs the model, and calls `tick`."""
        return len(self._sizes)

    def count(self, example: Tensor, chosen: Tensor, tick: Callable[[], None]) -> Fixed:
        """How many noisy copies of the example get the class `chosen`. Nobody knows the noise."""
        counts = []
        for size in self._sizes:
            step = partial(self._kept, example, chosen, size)
            counts.append(self._loop.turn(partial(int, size), step))
            tick()
        return reduce(Fixed.__add__, counts)

    def _kept(self, example: Tensor, chosen: Tensor, size: int) -> Fixed:
        noise = self._random.normal(0, self._sigma, (size, *example.shape))
        kept: Tensor = likeliest(self._model(example + noise), 0) == chosen
        return kept.fixed.sum((0,))


def lower_bound(kept: int, samples: int, confidence: float) -> float:
    """Clopper and Pearson's one-sided bound: the chance at which `kept` or more are unlikely."""
    if not kept:
        return 0.0
    counts = np.arange(kept, samples + 1)
    first = math.lgamma(samples + 1) - math.lgamma(kept + 1) - math.lgamma(samples - kept + 1)
    ways = first + np.cumsum([0, *np.log((samples - counts[:-1]) / counts[1:])])
    low, high = 0.0, 1.0
    for _ in range(45):
        chance = (low + high) / 2
        tail = np.exp(ways + counts * math.log(chance) + (samples - counts) * math.log1p(-chance))
        low, high = (chance, high) if tail.sum() <= 1 - confidence else (low, chance)
    return low


def radius(bound: float, sigma: float) -> float | None:
    """The certified distance, or None to abstain."""
    return sigma * NormalDist().inv_cdf(bound) if bound > 0.5 else None
