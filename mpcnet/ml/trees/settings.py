"""The settings of boosting, which have XGBoost's names and meanings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

MAX_ESTIMATORS = 10_000
MAX_TREE_DEPTH = 10
MAX_BINS = 256

LEAF_ROWS = 10  # the fewest rows of a leaf, unless `min_child_weight` or a job says otherwise

RANGES: dict[str, tuple[float, float]] = {
    "n_estimators": (1, MAX_ESTIMATORS),
    "max_depth": (1, MAX_TREE_DEPTH),
    "learning_rate": (0.001, 1.0),
    "max_bins": (2, MAX_BINS),
    "reg_lambda": (0.0, 1e6),
    "min_child_weight": (0.0, 1e6),
}


@dataclass(frozen=True)
class Settings:
    n_estimators: int = 50
    max_depth: int = 4
    learning_rate: float = 0.2
    max_bins: int = 32
    reg_lambda: float = 1.0
    min_child_weight: float = 0.0


USUAL = Settings()


def weight_of(rows: int, classes: int | None) -> float:
    """The largest sum of Hessians that so many rows can have. `classes` is None for numbers."""
    return rows * (1.0 if classes is None else 0.25 if classes == 2 else 0.5)


def chosen(given: Mapping[str, Any], classes: int | None, leaf_rows: int) -> Settings:
    """The settings that are given and not None, and the usual ones for the others."""
    usual = replace(USUAL, min_child_weight=weight_of(leaf_rows, classes))
    return replace(usual, **{name: given[name] for name in RANGES if given[name] is not None})
