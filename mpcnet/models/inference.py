"""`coefficients.csv`: the estimates in the columns' own units, with their standard errors.

Only the estimates, their variances, the marks, and a linear model's degrees of freedom are opened.
A recipient computes the intervals and p-values from them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.data.batches import joined
from mpcnet.data.dataset import Dataset
from mpcnet.data.own_data import OwnExamples
from mpcnet.ml import glm, scaling
from mpcnet.ml.glm import information
from mpcnet.ml.scaling import Floats, Unit
from mpcnet.models import clear_model, distributions, feature_names, predictions_file
from mpcnet.models.feature_names import Feature
from mpcnet.online import Party
from mpcnet.online.fixed import Fixed
from mpcnet.online.functions import powers

ESTIMATES, ERRORS = "the coefficients", "the coefficients' squared standard errors"
MARKS, FREEDOM = "which coefficients are identified", "the residual degrees of freedom"

_NUMBERS = ("estimate", "std_error", "ci_low", "ci_high", "p_value")


class Units(NamedTuple):
    """What takes a fit from the solver's labels and weights to the owners' own."""

    shift: Fixed | None = None  # is added to the intercept
    label: Unit | None = None  # then multiplies every estimate
    dispersion: Unit | None = None  # multiplies every variance, unless the errors give it


def files(
    party: Party,
    job: Job,
    data: Dataset,
    optimum: glm.Optimum,
    units: Units,
    own: OwnExamples | None,
) -> dict[str, bytes]:
    assert data.scaling is not None
    to, intercept = job.reveal.inference, optimum.problem.intercept
    found = information.estimates(optimum, data.scaling.center)
    values, unit = found.values, Unit(data.scaling.mantissa, data.scaling.exponent)
    if intercept:
        one, zero = (Fixed.public(party.engine, [x], 0) for x in (1, 0))
        unit = Unit(joined([unit.mantissa, one]), joined([unit.exponent, zero]))
    if units.shift is not None:
        values = joined([values[:-1], values[-1:] + units.shift])
    unit = unit if units.label is None else unit.times(units.label)
    squared, dispersion = unit.times(unit), units.dispersion
    if found.squares is not None and found.freedom is not None:
        inverse = scaling.unit_of(powers.reciprocal(found.freedom, 56))
        dispersion = scaling.unit_of(found.squares).times(inverse)
    squared = squared if dispersion is None else squared.times(dispersion)
    squared = squared._replace(exponent=squared.exponent + found.exponents)

    estimates = clear_model.open_scaled(values.product(found.identified), unit, to, ESTIMATES)
    variances = clear_model.open_scaled(found.variances, squared, to, ERRORS)
    marks = found.identified.reveal(to, MARKS)
    freedom = None if found.freedom is None else found.freedom.reveal(to, FREEDOM)
    features = feature_names.gathered(party, job, data, own, to)
    if estimates is None or variances is None or marks is None:
        return {}
    notes = ["" if mark else "not identified" for mark in marks]
    for at in np.flatnonzero(_references(features)):
        notes[at] = "reference"
    features += [Feature(None, "intercept", None)] * intercept
    degrees = math.inf if freedom is None else max(int(freedom[0]), 1)
    return {"coefficients.csv": _table(features, estimates, variances, notes, degrees)}


def _references(features: Sequence[Feature]) -> list[bool]:
    """For each feature, whether it is that of its column's first category."""
    before = [None, *(x[:2] for x in features)]
    return [x.category is not None and x[:2] != y for x, y in zip(features, before, strict=False)]


def _table(
    features: Sequence[Feature],
    estimates: Floats,
    variances: Floats,
    notes: Sequence[str],
    freedom: float,
) -> bytes:
    reach, rows = distributions.critical_value(0.05, freedom), []
    for estimate, variance, note in zip(estimates, variances, notes, strict=True):
        row = ["0" * (note == "reference"), "", "", "", ""]
        if not note:
            error = math.sqrt(max(variance, 0))
            chance = distributions.two_sided(estimate / error, freedom) if error else 1
            numbers = estimate, error, estimate - reach * error, estimate + reach * error
            row = [*(f"{x:.10g}" for x in numbers), f"{chance:.4g}"]
        rows.append(row)
    columns = [
        *feature_names.columns(features),
        *([name, *cells] for name, cells in zip(_NUMBERS, zip(*rows, strict=True), strict=True)),
        ["note", *notes],
    ]
    return predictions_file.encode(columns)
