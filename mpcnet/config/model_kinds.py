"""The table of model kinds: the values of `model.kind`, and what a job may ask of each.

A kind's code is a `models.kind.ModelKind`, named as "module:class" and imported on first use.
"""

from dataclasses import dataclass
from typing import Literal

# The form in which a model takes a table. A "standardized" one has a feature for each category.
# A "raw" one has numbers alone, as they are; its model may also take texts or images, and has
# labels that are not standardized either. With "keys", the features are those of a standardized
# table, but each is an integer from `ml.trees.keys`, and a number may stay missing.
Features = Literal["standardized", "raw", "keys"]


@dataclass(frozen=True)
class KindSpec:
    """What a job file's checks need to know about a model kind."""

    code: str | None  # None for a kind that stands for whatever model.shares holds
    labels: Literal["classes", "measurements"] | None = None  # if it takes only one of the two
    keys: tuple[str, ...] = ()  # its own keys of `model`; kinds that do not list one refuse it
    train_keys: tuple[str, ...] | None = None  # those that it follows beside `seed`, unless all
    convex: bool = False  # whether Newton's method can solve it
    penalized: bool = False  # whether Newton's method adds the L2 penalty by default
    weighted: bool = False  # whether it follows `data.weight`
    timed: bool = False  # whether it needs `data.time`
    counts: bool = False  # whether no label may be negative
    metrics: tuple[str, ...] | None = None  # if it has its own, which are then the default too
    features: Features = "standardized"
    brings: Literal["weights", "model"] = "weights"  # the input of `model.owner`
    text: bool = False  # whether its models may read and write text
    discloses: tuple[str, ...] = ()  # what all parties learn of it beyond the job, for a plan
    importances: bool = False  # whether training tells how much each feature counts
    title: str | None = None  # in report.html, where that is not just its name
    ratio: str | None = None  # what a coefficient is the logarithm of a ratio of, such as "odds"
    split: bool = False  # whether each owner has layers of its own
    saved: bool = False  # whether a prediction may name this kind to run a saved model

    @property
    def trainable(self) -> bool:
        return self.code is not None


_LINEAR = "mpcnet.models.linear:Linear"
_NEWTON = ("checkpoint_every", "max_iter", "optimizer")

MODEL_KINDS = {
    "logistic": KindSpec(
        _LINEAR,
        "classes",
        convex=True,
        penalized=True,
        weighted=True,
        title="Logistic regression",
        ratio="odds",
    ),
    "linear": KindSpec(
        _LINEAR, "measurements", convex=True, weighted=True, title="Linear regression"
    ),
    "poisson": KindSpec(
        "mpcnet.models.log_linear:Poisson",
        "measurements",
        train_keys=_NEWTON,
        convex=True,
        weighted=True,
        counts=True,
        metrics=("rmse", "loss"),
        title="Poisson regression",
        ratio="rate",
    ),
    "cox": KindSpec(
        "mpcnet.models.log_linear:Cox",
        "measurements",
        train_keys=_NEWTON,
        convex=True,
        timed=True,
        metrics=("concordance",),
        title="Cox regression",
        ratio="hazard",
    ),
    "network": KindSpec("mpcnet.models.network:Network", keys=("layers",), title="Neural network"),
    "boosted_trees": KindSpec(
        "mpcnet.models.trees.kind:BoostedTrees",
        keys=(
            *("n_estimators", "max_depth", "learning_rate"),
            *("max_bins", "reg_lambda", "min_child_weight"),
        ),
        train_keys=("balanced", "checkpoint_every", "loss"),
        features="keys",
        weighted=True,
        importances=True,
    ),
    "imported": KindSpec(
        "mpcnet.models.imported.kind:ImportedKind",
        keys=("head", "freeze"),
        features="raw",
        brings="model",
        text=True,
        title="Fine-tuned model",
        discloses=(
            "the model's architecture, labels, and tokenizer or image settings, but no weight",
        ),
    ),
    "trained": KindSpec(None, keys=("receipt",), saved=True),
    "split": KindSpec(
        "mpcnet.models.split.on_shares:SplitNetwork",
        keys=("bottom", "bottoms", "interactive", "top"),
        title="Split neural network",
        split=True,
        saved=True,
    ),
}
