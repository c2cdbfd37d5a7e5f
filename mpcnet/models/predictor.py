"""What `task: predict` needs of a model, whatever its kind."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpcnet.data.batches import Joint
from mpcnet.data.own_data import Own
from mpcnet.ml import functional as F
from mpcnet.ml import nn
from mpcnet.online import Tensor


@dataclass(frozen=True, repr=False)
class Predictor:
    module: nn.Module
    own: Own | None  # the rows that are used
    features: Joint
    rows_at_once: int
    open: Callable[[Joint, list[int]], Any]  # a batch's predictions, at the parties listed
    columns: Callable[[np.ndarray], Iterable[list[str]]]  # of the file, from all that was opened
    report: dict[str, Any] = field(default_factory=dict)


def open_probabilities(logits: Tensor, to: list[int]) -> Any:
    """Each class's probability. A single logit stands for two classes."""
    if logits.shape[1] > 1:
        return F.softmax(logits, 1).reveal(to, name="predictions")
    chance = F.sigmoid(logits).reveal(to, name="predictions")
    return None if chance is None else np.hstack([1 - chance, chance])
