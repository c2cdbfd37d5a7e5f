"""The table of model kinds: the values of `model.kind`, and what a job may ask of each.

A kind's code is a `models.kind.ModelKind`, named as "module:class" and imported on first use.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class KindSpec:
    """What a job file's checks need to know about a model kind."""

    code: str | None  # None for a kind that stands for whatever model.shares holds
    labels: Literal["classes", "measurements"] | None = None  # if it takes only one of the two
    convex: bool = False  # whether Newton's method can solve it
    imported: bool = False  # whether an owner brings the whole model, with its way to read examples
    saved: bool = False  # whether a prediction may name this kind to run a saved model

    @property
    def trainable(self) -> bool:
        return self.code is not None


MODEL_KINDS = {
    "logistic": KindSpec("mpcnet.models.linear:Linear", "classes", convex=True),
    "linear": KindSpec("mpcnet.models.linear:Linear", "measurements", convex=True),
    "network": KindSpec("mpcnet.models.network:Network"),
    "imported": KindSpec("mpcnet.models.imported.kind:ImportedKind", imported=True),
    "trained": KindSpec(None, saved=True),
    "split": KindSpec("mpcnet.models.split.on_shares:SplitNetwork", saved=True),
}
