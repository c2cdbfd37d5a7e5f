"""The job's keys for a split network, and the other keys that it cannot honour."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from mpcnet.config.layer_kinds import Layer
from mpcnet.config.layers import Layers
from mpcnet.config.yaml_file import Fault, Key, PartyId, Section

if TYPE_CHECKING:
    from mpcnet.config.data_section import Data
    from mpcnet.config.job_file import Job

MAX_WIDTH = 1024  # of the interactive layer, and of a host's activations

_ACTIVATIONS = ("ReLU", "LeakyReLU", "GELU", "SiLU", "Tanh", "Sigmoid", "Square", "Identity")
_KEY_BITS = (2048, 3072, 4096)
_SHARING = "use protocol replicated or additive"
_LEAKS = ("labels", "activations")  # keys of `reveal`
_ENCRYPTED = {  # keys of `model.interactive`, and why they mean nothing on shares
    "learning_rate": "train.optimizer and train.learning_rate apply to every layer",
    "key_bits": "there is no Paillier key",
}

_Rule = tuple[object, Key, str]  # whether it is broken, the key to blame, and the problem


def _activation(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    if len(layers) > 1 or layers[0].kind not in _ACTIVATIONS:
        raise ValueError(f"must be one of {', '.join(_ACTIVATIONS).lower()}")
    return layers


def _key_bits(bits: int) -> int:
    if bits not in _KEY_BITS:
        raise ValueError("must be 2048, 3072 or 4096")
    return bits


def by_party(example: str, given: object) -> object:
    """A mapping whose keys are the ids of parties, in their order."""
    if not isinstance(given, dict):
        return given
    if not all(key.isdecimal() and len(key) < 5 for key in given):
        raise ValueError(f"takes the ids of parties as its keys, as in {example}")
    if len(set(map(int, given))) < len(given):
        raise ValueError("names a party twice; list each once")
    return dict(sorted(given.items(), key=lambda item: int(item[0])))


Bottoms = Annotated[dict[PartyId, Layers], BeforeValidator(partial(by_party, "{1: [{linear: 8}]}"))]
Activation = Annotated[Layers, AfterValidator(_activation)]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]


class Interactive(Section):
    size: Width = 16
    """The number of the layer's outputs."""
    activation: Activation = (Layer(kind="ReLU"),)
    """`relu`, `leaky_relu`, `gelu`, `silu`, `tanh`, `sigmoid`, `square` or `identity`."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The rate of dropout after the activation."""
    learning_rate: float = Field(default=0.1, gt=0, le=100)
    """Under `paillier`, the layer's own learning rate."""
    key_bits: Annotated[int, AfterValidator(_key_bits)] = _KEY_BITS[0]
    """Under `paillier`, the key's length: 2048, 3072 or 4096."""


class Networks(Section):
    """The keys of `model` that belong to `kind: split`."""

    bottom: Layers | None = None
    """Each owner's layers in a split network, by default `[{linear: 64}, relu, {linear: 8}]`."""
    bottoms: Bottoms = Field(default_factory=dict)
    """Other bottom layers for some owners, by their ids."""
    interactive: Interactive = Field(default_factory=Interactive)
    top: Layers | None = None
    """A split network's last layers, by default one linear layer."""


def unused(job: "Job") -> dict[str, Any]:
    """The keys of a split network that are no part of this job's terms, by section."""
    if not job.protocol_spec.shares:
        return {}
    shared = job.model.kind == "split"
    return {
        "model": {"interactive": set(_ENCRYPTED)} if shared else set(Networks.model_fields),
        "train": {"selective"},
        "reveal": set(_LEAKS),
    }


def check(job: "Job") -> None:
    """Raises a Fault unless the protocol, the model and the other keys go together."""
    model = job.model
    rules: list[_Rule] = [
        (
            key in model.model_fields_set,
            ("model", key),
            "needs `kind: split`; set that or remove it",
        )
        for key in Networks.model_fields
        if model.kind != "split"
    ]
    encrypted = not job.protocol_spec.shares
    if encrypted and job.task_spec.table is None:
        raise Fault(("task",), f"paillier trains and runs split networks, no programs; {_SHARING}")
    if job.data is not None and (encrypted or model.kind == "split"):
        rules += _network_rules(job, job.data)
    if not encrypted:
        rules += _sharing_rules(job)
    elif job.data is not None:
        rules += _paillier_rules(job)
    for broken, key, problem in rules:
        if broken:
            raise Fault(key, problem)


def _network_rules(job: "Job", data: "Data") -> list[_Rule]:
    model, training = job.model, job.trains
    idle = model.interactive.model_fields_set & {"dropout", "learning_rate"}
    strangers = set(model.bottoms) - set(data.owners)
    return [
        (
            model.kind != "split" and (training or model.kind != "trained"),
            ("model", "kind"),
            f"protocol paillier needs `model: {{kind: split}}`; set that, or {_SHARING}",
        ),
        (len(data.owners) < 2, ("data", "owners"), "must list a guest and at least one host"),
        (
            data.split != "columns",
            ("data", "split"),
            "a split network joins the columns of the same rows; for rows, use `kind: network` "
            "under protocol replicated or additive",
        ),
        (
            strangers,
            ("model", "bottoms"),
            f"party {min(strangers, default=0)} is not among data.owners; remove it here",
        ),
        (
            idle and not training,
            ("model", "interactive", min(idle, default="")),
            f"has no use with task {job.task}; remove it",
        ),
        (
            model.owner is not None and not training,
            ("model", "owner"),
            f"has no use with task {job.task}, where each party has shares; remove it",
        ),
    ]


def _sharing_rules(job: "Job") -> list[_Rule]:
    return [
        (job.train.selective, ("train", "selective"), "needs `protocol: paillier`; remove it"),
        *(
            (
                key in job.model.interactive.model_fields_set,
                ("model", "interactive", key),
                f"has no use with protocol {job.protocol}, where {reason}; remove it",
            )
            for key, reason in _ENCRYPTED.items()
        ),
        *(
            (
                key in job.reveal.model_fields_set,
                ("reveal", key),
                f"has no use with protocol {job.protocol}, which opens no {key}; remove it",
            )
            for key in _LEAKS
        ),
    ]


def _paillier_rules(job: "Job") -> list[_Rule]:
    return [
        (job.model.owner is not None, ("model", "owner"), "has no use with paillier; remove it"),
        (
            job.reveal.model,
            ("reveal", "model"),
            "nobody may hold a whole split network: a host's weights would undo the guest's "
            "view of its data; remove this, and use the model with `task: predict`",
        ),
        (
            job.train.sweeps,
            ("train", "learning_rate"),
            "must be one number with protocol paillier; try each rate with --emulate",
        ),
        (
            job.guard and "guard" in job.model_fields_set,
            ("guard",),
            "has no use with paillier, which checks all ranges; remove it",
        ),
        *(
            (key in job.model_fields_set, (key,), "has no use with paillier; remove it")
            for key in ("rounding", "range", "predict")
        ),
        (not job.reveal.activations, ("reveal", "activations"), _unnamed(job)),
    ]


WITHOUT_LEAKS = (
    "For no such leak, train under protocol replicated, additive or fantastic4, which run the same "
    "`model` section on secret shares"
)


def _unnamed(job: "Job") -> str:
    """The error for a paillier job without `reveal.activations`. It holds for any guest."""
    training = job.trains
    labels = ", and each host with layers to train learns the labels" * training
    hosts = ", and those hosts under reveal.labels" * training
    return (
        "is missing; under paillier the guest (the party with the labels) learns the hosts' "
        f"activations{labels}. To allow that, list the guest here{hosts}. {WITHOUT_LEAKS}"
    )
