"""A split network's public side: who has which layers. It is plain, checked data."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mpcnet.config import layers
from mpcnet.config.job_file import Job
from mpcnet.config.layer_kinds import Fit, Layer, Linear, Size
from mpcnet.config.layers import Layers
from mpcnet.config.split_section import MAX_WIDTH, Activation, Width
from mpcnet.config.yaml_file import Fault, Key, PartyId, Section
from mpcnet.data.own_data import Classes, Form, Layout
from mpcnet.ml import nn
from mpcnet.models import architecture
from mpcnet.models.description import outputs_for
from mpcnet.models.split.paillier.interactive import HostActivations
from mpcnet.models.split.paillier.network import GuestNetwork, OwnWeights

_MOST_WHITENED = 1024  # features
_USUAL_BOTTOM = (
    Linear(kind="Linear", out_features=64),
    Layer(kind="ReLU"),
    Linear(kind="Linear", out_features=8),
)


class Bottom(Section):
    shape: Annotated[tuple[Size, ...], Field(min_length=1)]  # of an example, as the layers take it
    layers: Layers
    whitens: bool = False  # whether a table's columns are decorrelated first

    def fit(self, key: Key = ()) -> Fit:
        fit = layers.fit_all(self.layers, self.shape, key)
        if len(fit.shape) > 1 or fit.shape[0] > MAX_WIDTH:
            raise Fault(
                (*key, len(self.layers) - 1),
                f"a bottom network must end in one row of at most {MAX_WIDTH:,} values, not in "
                f"shape {fit.shape}; end it with a flatten and a linear layer",
            )
        return fit

    def build(self) -> nn.Module:
        return architecture.sequence(self.layers, self.shape)


class Design(Section):
    kind: Literal["split"] = "split"
    guest: PartyId
    form: Form
    bottoms: dict[PartyId, Bottom]  # of every party that has features
    size: Width
    activation: Activation
    top: Layers
    classes: Classes | None = None  # or the model gives a measurement

    @classmethod
    def of(cls, job: Job, layouts: dict[int, Layout], classes: list[str] | None) -> Self:
        """The job's model for such examples. A Fault names what does not fit."""
        model, bottoms = job.model, bottoms_of(job, layouts)
        (guest,) = (owner for owner, layout in layouts.items() if layout.labelled)
        for owner in sorted(layouts.keys() - {guest, *bottoms}):
            raise Fault(("data", "owners"), f"party {owner} has no feature columns; add some")
        made = cls.model_construct(
            guest=guest,
            form=layouts[next(iter(bottoms))].form,
            bottoms=bottoms,
            size=model.interactive.size,
            activation=model.interactive.activation,
            top=top_of(job, classes),
            classes=classes,
        )
        made._check_top()
        return made

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_top()
        if not self.hosts:
            raise ValueError("there is no host")
        return self

    def _check_top(self) -> None:
        architecture.check_end(self.top, self._top.shape, self.classes, ("model", "top"))

    @property
    def _top(self) -> Fit:
        return layers.fit_all(self.top, (self.size,), ("model", "top"))

    @property
    def outputs(self) -> int:
        return self._top.shape[0]

    @property
    def hosts(self) -> dict[int, HostActivations]:
        return {
            party: HostActivations(bottom.fit().shape[0], layers.trainable(bottom.layers))
            for party, bottom in self.bottoms.items()
            if party != self.guest
        }

    @property
    def layers(self) -> list[Layer]:
        return [layer for x in self.bottoms.values() for layer in x.layers] + list(self.top)

    @property
    def rows_at_once(self) -> int:
        """A batch size for running the model, which bounds its memory."""
        values = max(x.fit().values + math.prod(x.shape) for x in self.bottoms.values())
        return min(max((1 << 18) // (values + self._top.values + self.size), 1), 512)

    @property
    def deviation(self) -> float:
        """Of the interactive layer's first weights: He's, over all activations."""
        return math.sqrt(2 / sum(bottom.fit().shape[0] for bottom in self.bottoms.values()))

    def check_job(self, job: Job) -> None:
        """Raises ConfigError if the job names other parties or layers than this saved model has."""
        assert job.data is not None
        parties = sorted({self.guest, *self.bottoms})
        if list(job.data.owners) != parties:
            problem = f"the saved model is of parties {parties}; list those"
            raise job.error(("data", "owners"), problem)
        check_layers(job, self.bottoms, self.size, self.activation, self.top)

    def network(self, party: int, dropout: float) -> nn.Module:
        """The layers that a party holds in the clear."""
        if party != self.guest:
            return nn.Sequential({"bottom": self.bottoms[party].build()})
        own, row = self.bottoms.get(party), (self.size,)
        return GuestNetwork(
            own.build() if own else None,
            OwnWeights(own.fit().shape[0] if own else 0, self.size, self.deviation),
            nn.Sequential(architecture.sequence(self.activation, row), nn.Dropout(dropout)),
            architecture.sequence(self.top, row),
        )


def bottom_key(job: Job, party: int) -> Key:
    """Where in `model` this party's bottom is set."""
    return ("bottoms", str(party)) if party in job.model.bottoms else ("bottom",)


def bottom_layers(job: Job, party: int) -> tuple[Layer, ...]:
    return job.model.bottoms.get(party, job.model.bottom) or _USUAL_BOTTOM


def bottoms_of(job: Job, layouts: Mapping[int, Layout]) -> dict[int, Bottom]:
    """Of every owner that has features. A Fault names what does not fit."""
    bottoms = {}
    for owner, layout in layouts.items():
        key = "model", *bottom_key(job, owner)
        if layout.width:
            bottoms[owner] = _bottom(job, bottom_layers(job, owner), layout)
            bottoms[owner].fit(key)
        elif owner in job.model.bottoms:
            raise Fault(key, f"party {owner} has no features; remove its bottom")
    return bottoms


def _bottom(job: Job, given: tuple[Layer, ...], layout: Layout) -> Bottom:
    shape = layout.shape
    if given is _USUAL_BOTTOM:
        whitens = not job.protocol_spec.shares and layout.form == "table"
        return Bottom.model_construct(
            shape=(math.prod(shape),), layers=given, whitens=whitens and shape[0] <= _MOST_WHITENED
        )
    return Bottom.model_construct(shape=architecture.as_taken(given, shape), layers=given)


def top_of(job: Job, classes: list[str] | None) -> tuple[Layer, ...]:
    return job.model.top or (Linear(kind="Linear", out_features=outputs_for(classes)),)


def check_layers(
    job: Job, bottoms: Mapping[int, Bottom], size: int, activation: Layers, top: Layers
) -> None:
    """Raises ConfigError if the job names other layers than these, which are a saved model's."""
    model, interactive = job.model, {"size": size, "activation": activation}
    saved = {party: bottom.layers for party, bottom in bottoms.items()}
    given = dict.fromkeys(saved if model.bottom else (), model.bottom) | model.bottoms
    same: dict[Key, bool] = {
        ("top",): model.top in (None, top),
        **{bottom_key(job, party): False for party in given if given[party] != saved.get(party)},
        **{
            ("interactive", key): getattr(model.interactive, key) == interactive[key]
            for key in sorted(model.interactive.model_fields_set & interactive.keys())
        },
    }
    for key in (key for key in same if not same[key]):
        raise job.error(("model", *key), "differs from the saved model's; remove it to keep that")
