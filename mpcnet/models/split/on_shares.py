"""A split network under the sharing protocols: one more architecture, with all of it in secret."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from pydantic import Field

from mpcnet.config import layers
from mpcnet.config.job_file import Job
from mpcnet.config.layer_kinds import Fit, Layer
from mpcnet.config.split_section import Activation, Width
from mpcnet.config.yaml_file import Fault, PartyId
from mpcnet.data import alignment
from mpcnet.data.dataset import Dataset
from mpcnet.data.own_data import Layout
from mpcnet.ml import nn
from mpcnet.models.architecture import Architecture, check_batches, check_end, linear_end, sequence
from mpcnet.models.kind import ModelKind
from mpcnet.models.split.design import Bottom, bottom_key, bottoms_of, check_layers, top_of
from mpcnet.online import Tensor

_TOP = ("model", "top")


class Bottoms(nn.Module):
    """Each owner's layers on its own part of the examples, in shared rounds, and then joined."""

    def __init__(self, bottoms: Mapping[int, Bottom]) -> None:
        self._parts = [(part, bottoms[owner].shape) for owner, part in _parts(bottoms).items()]
        for owner in sorted(bottoms):
            self.add_module(str(owner), bottoms[owner].build())

    def forward(self, input: Tensor) -> Any:
        rows = input.reshape(len(input), -1)
        tasks = (
            partial(bottom, rows[:, part].reshape(len(input), *shape))
            for bottom, (part, shape) in zip(self.children(), self._parts, strict=True)
        )
        return np.concatenate(input.engine.together(*tasks), 1)


class SplitArchitecture(Architecture):
    """`layers` are those of the top network, and `shape` is that of all owners' parts together."""

    bottoms: dict[PartyId, Bottom] = Field(min_length=1)  # of every owner that has features
    size: Width
    activation: Activation
    dropout: float = Field(ge=0, lt=1)

    @classmethod
    def of_owners(cls, job: Job, layouts: dict[int, Layout], classes: list[str] | None) -> Self:
        """The job's model for such examples. A Fault names what does not fit."""
        bottoms, interactive = bottoms_of(job, layouts), job.model.interactive
        made = cls.model_construct(
            kind=job.model.kind,
            layers=top_of(job, classes),
            form=layouts[next(iter(bottoms))].form,
            shape=alignment.example_shape(job, layouts),
            classes=classes,
            bottoms=bottoms,
            size=interactive.size,
            activation=interactive.activation,
            dropout=interactive.dropout,
        )
        made.check()
        return made

    def check(self) -> None:
        check_end(self.layers, self.fit.shape, self.classes, _TOP)
        if sum(math.prod(x.shape) for x in self.bottoms.values()) != math.prod(self.shape):
            raise Fault(("model", "bottoms"), "do not take all features of an example")
        if self.fit.parameters > layers.MAX_PARAMETERS:
            raise Fault(("model",), f"passes the limit of {layers.MAX_PARAMETERS:,} parameters")

    def check_job(self, job: Job) -> None:
        check_layers(job, self.bottoms, self.size, self.activation, self.layers)

    @property
    def _joined(self) -> int:
        return sum(bottom.fit().shape[0] for bottom in self.bottoms.values())

    @property
    def fit(self) -> Fit:
        top = layers.fit_all(self.layers, (self.size,), _TOP)
        interactive = Fit((self.size,), {}, (self._joined + 1) * self.size, 3 * self.size)
        fits = [*(bottom.fit() for bottom in self.bottoms.values()), interactive, top]
        return Fit(top.shape, {}, sum(x.parameters for x in fits), sum(x.values for x in fits))

    @property
    def every_layer(self) -> list[Layer]:
        return [*(layer for x in self.bottoms.values() for layer in x.layers), *self.layers]

    def ends(self, job: Job) -> tuple[dict[str, slice], str | None]:
        firsts, last = {}, None
        for owner, part in _parts(self.bottoms).items() if self.form == "table" else ():
            key = "model", *bottom_key(job, owner)
            firsts[f"bottoms.{owner}.{linear_end(self.bottoms[owner].layers, 0, key)}."] = part
        if self.classes is None:
            last = f"top.{linear_end(self.layers, -1, _TOP)}."
        return firsts, last

    def build(self) -> nn.Module:
        row = (self.size,)
        return nn.Sequential(
            {
                "bottoms": Bottoms(self.bottoms),
                "interactive": nn.Linear(self._joined, self.size),
                "activation": sequence(self.activation, row)[0],
                "dropout": nn.Dropout(self.dropout),
                "top": sequence(self.layers, row),
            }
        )


class SplitNetwork(ModelKind):
    description = SplitArchitecture

    def describe(self, job: Job, data: Dataset) -> SplitArchitecture:
        made = SplitArchitecture.of_owners(job, data.layouts, data.classes)
        check_batches(job, made.every_layer, len(data.training))
        return made


def _parts(bottoms: Mapping[int, Bottom]) -> dict[int, slice]:
    """Where each owner's values lie in a flattened example."""
    owners = sorted(bottoms)
    edges = accumulate((math.prod(bottoms[owner].shape) for owner in owners), initial=0)
    return {owner: slice(*pair) for owner, pair in zip(owners, pairwise(edges), strict=True)}
