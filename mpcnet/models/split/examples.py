"""A party's own examples for a split network. They never leave it, and it scales them itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpcnet.config import layers
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.data import own_data
from mpcnet.data.labels import Labels
from mpcnet.data.own_data import OwnExamples, Rows
from mpcnet.errors import InputError
from mpcnet.kernels.threads import cores
from mpcnet.ml.scaling import FAR, Floats, Moments
from mpcnet.models import architecture
from mpcnet.models.split import leaks, parts
from mpcnet.models.split.design import Design, bottom_layers
from mpcnet.models.split.parts import SavedPart

_LEAST_VARIANCE = 0.03


@dataclass(frozen=True, repr=False)
class Inputs:
    own: OwnExamples
    part: SavedPart | None  # to predict with, or to go on from
    threads: int
    start: Callable[..., AbstractContextManager[Any]] | None = None  # a plan's `running.started`


def load(job: Job, party_file: PartyFile) -> Inputs:
    """Read this party's files, and check them against each other. It needs no peer."""
    assert job.data is not None
    paths = party_file.inputs
    threads = party_file.threads if "threads" in party_file.model_fields_set else cores()
    if "model" not in paths:
        own = own_data.read(job, party_file, job.data.label)
        _check_leaks(job, party_file.id, own)
        return Inputs(own, None, threads)
    part = parts.read(paths["model"], job, party_file.id)
    header, design = part.header, part.header.model
    leaks.check_design(job, design)
    if job.trains:
        job = with_classes(job, design.classes)
    assert job.data is not None
    own = own_data.read(job, party_file, job.data.label or header.label, coding=header.own_coding)
    architecture.check_examples(own, design.form, header.own_shape)
    if job.trains and own.layout.labelled != (party_file.id == design.guest):
        raise InputError(
            f"{own.path}: party {design.guest} is the guest of the saved model, so it has the "
            "labels, and no other party has"
        )
    return Inputs(own, part, threads)


def _check_leaks(job: Job, party: int, own: OwnExamples) -> None:
    """Check `reveal` early. The guest knows all roles, and a host only its own."""
    assert job.data is not None
    owners = set(job.data.owners)
    guests, premise = {party}, f"party {party} has the labels, so it is the guest"
    if not own.layout.labelled:
        what = f"column {job.data.label!r}" if job.data.label else "labels"
        guests, premise = owners - {party}, f"party {party} has no {what}, so it is a host"
    learners = [owner for owner in owners if layers.trainable(bottom_layers(job, owner))]
    leaks.check(job, guests, learners, premise)


def with_classes(job: Job, classes: list[str] | None) -> Job:
    assert job.data is not None
    if job.measured != (classes is None):
        advice = "remove this key" if classes else "set mse, l1 or smooth_l1"
        what = "a class" if classes else "a number"
        raise job.error(("train", "loss"), f"the saved model predicts {what}; {advice}")
    if job.data.classes and list(job.data.classes) != classes:
        raise job.error(("data", "classes"), "differs from the saved model's; remove it")
    data = job.data.model_copy(update={"classes": classes and tuple(classes)})
    return job.model_copy(update={"data": data})


class Examples:
    """A table and a measurement are scaled by the training rows, or as a saved part says."""

    def __init__(
        self, own: OwnExamples, design: Design, party: int, start: SavedPart | Rows
    ) -> None:
        self.own, self._bottom, width = own, design.bottoms.get(party), len(own.columns)
        self.scaling: Moments | None = None
        self.label_scaling: Moments | None = None
        self.whitening: Floats | None = None
        whitens = self._bottom is not None and self._bottom.whitens
        if isinstance(start, SavedPart):
            if width:
                self.scaling = start.moments("", width)
                _check_reach(own, self.scaling.standardize(own.features))
            if whitens:
                self.whitening = start.tensor("whitening", (width, width))
            if party == design.guest and design.classes is None:
                self.label_scaling = start.moments("label.", 1)
        else:
            if width:
                self.scaling = Moments.of(own.features, start).without_constants()
            if whitens:
                self.whitening = _whitening(self.features(start))
            if isinstance(own.labels, np.ndarray):
                self.label_scaling = Moments.of(own.labels, start, True).never_constant()
        self.targets: np.ndarray = np.zeros(0)  # each row's class or measurement, at the guest
        if isinstance(own.labels, Labels):
            self.targets = own.labels.among(design.classes or ())
        elif own.labels is not None and self.label_scaling is not None:
            self.targets = self.label_scaling.standardize(own.labels).clip(-FAR, FAR)

    def features(self, rows: Rows) -> Floats:
        values = np.asarray(self.own.features[rows], np.float64)
        if self.own.layout.form == "pixels":
            values = values / 255
        if self.scaling is not None:
            values = self.scaling.standardize(values).clip(-FAR, FAR)
        if self.whitening is not None:
            values = values @ self.whitening
        return values.reshape(len(rows), *self._bottom.shape) if self._bottom else values

    def tensors(self) -> dict[str, Floats]:
        """What a saved part keeps of the scaling."""
        found = {} if self.whitening is None else {"whitening": self.whitening}
        for prefix, moments in (("", self.scaling), ("label.", self.label_scaling)):
            if moments is not None:
                found |= {f"{prefix}mean": moments.mean, f"{prefix}spread": moments.spread}
        return found


def _whitening(values: Floats) -> Floats:
    """The symmetric matrix that decorrelates standardized columns, so that few steps go far.

    It spares directions with hardly any variance, and more so the fewer rows there are to judge by.
    """
    variances, directions = np.linalg.eigh(values.T @ values / len(values))
    floor = _LEAST_VARIANCE + values.shape[1] / len(values)
    matrix: Floats = directions * np.sqrt((1 + floor) / (variances + floor)) @ directions.T
    return matrix


def _check_reach(own: OwnExamples, values: Floats) -> None:
    for row, column in np.argwhere(np.abs(values) > FAR)[:1]:
        raise InputError(
            f"{own.place(row)}, column {own.columns[column]!r}: the value is over {FAR:,} standard "
            "deviations from those that the model was trained on; correct it, or check its unit"
        )
