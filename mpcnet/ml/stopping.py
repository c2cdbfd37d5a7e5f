"""The history that `fit` returns, and early stopping on the loss."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from mpcnet.errors import ConfigError
from mpcnet.ml.resuming import require
from mpcnet.online import Tensor
from mpcnet.online.engine import Engine

DIVERGENCE = 3.0
DIVERGED, LOW = "whether the loss has diverged", "whether the loss is low enough"


@dataclass
class History:
    """What `fit` did. The lists have an entry for each epoch, with a value for each replica.

    `loss` is filled only at the parties in `reveal_loss`. `validation` stays secret. `stopped` is
    None, "max_steps", "low loss" or "divergence".
    """

    steps: int = 0
    epochs: int = 0
    stopped: str | None = None
    loss: list[npt.NDArray[np.float64]] = field(default_factory=list)
    validation: list[dict[str, Tensor]] = field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        return {name: copy(value) for name, value in vars(self).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.epochs = state["steps"], state["epochs"]
        self.loss, self.validation = list(state["loss"]), list(state["validation"])


class LossMonitor:
    """Averages each epoch's loss, reveals it to the parties named, and decides when to stop."""

    def __init__(self, to: int | Sequence[int], low: float | None, growth: float) -> None:
        self._to, self._low, self._growth = np.ravel(to).tolist(), low, growth
        self._first: Any = None
        self._total: Any = 0.0
        self._rows = 0

    def add(self, losses: Tensor, rows: int) -> None:
        if self._first is None:
            self._first = losses
        self._total, self._rows = self._total + losses * rows, self._rows + rows

    def state_dict(self) -> dict[str, Any]:
        return {"first": self._first, "total": self._total, "rows": self._rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._first, self._total, self._rows = state["first"], state["total"], state["rows"]
        require(isinstance(self._first, Tensor), type(self._rows) is int, self._rows >= 0)
        require(self._total.shape == self._first.shape if self._rows else self._total == 0.0)

    def close(self, history: History) -> str | None:
        mean, self._total, self._rows = self._total * (1 / self._rows), 0.0, 0
        if self._to and (value := mean.reveal(self._to, name="an epoch's loss")) is not None:
            history.loss.append(value)
        # Sizes are compared, because a loss that has overflowed may have either sign.
        if self._growth:
            grown = (abs(mean) > abs(self._first) * self._growth).all()
            if grown.reveal(name=DIVERGED):
                return "divergence"
        if self._low is None:
            return None
        low = (abs(mean) < self._low).any().reveal(name=LOW)
        return "low loss" if low else None


def loss_monitor(
    to: int | Sequence[int] | None, low: float | None, divergence: float
) -> LossMonitor | None:
    growth = DIVERGENCE if divergence is True else float(divergence)
    if growth and not 1 <= growth < math.inf:
        raise ConfigError("stop_on_divergence must be True, or a factor of at least 1")
    if low is not None and not 0 < low < math.inf:
        raise ConfigError("stop_below must be a number above 0")
    if to is None:
        if growth or low is not None:
            raise ConfigError(
                "stopping on the loss tells every party when it happens: allow that with "
                "reveal_loss, a list of the parties that also see the loss, which may be empty"
            )
        return None
    if not set(np.ravel(to).tolist()) <= set(group := Engine.current().channel.group):
        raise ConfigError(f"reveal_loss must name computing parties, which are {list(group)}")
    return LossMonitor(to, low, growth)
