"""Whether training on minibatches has left the model underfitted, for those who get the metrics.

Two bits say whether the loss on the measured rows was still falling over the last quarter of the
steps, and whether it is no better than a constant's. No loss is opened for them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from mpcnet.config.job_file import Job
from mpcnet.data.own_data import Rows
from mpcnet.ml import functional as F
from mpcnet.ml import metrics, nn, no_grad
from mpcnet.ml.resuming import Checkpoints, Learnt, State
from mpcnet.online import Tensor
from mpcnet.online.engine import Engine

WHAT = "whether the loss was still falling, and whether it is no better than a constant's"

_MOST_ROWS = 1 << 15  # that are compared with a constant
_MOST_AGAIN = 2048  # that the model is run on twice
_FALL = 0.01  # of the final loss and the constant's together


def step_to_compare(steps: int) -> int:
    return 3 * steps // 4


def _evenly(rows: int, most: int) -> Rows:
    count = min(rows, most)
    return np.arange(count) * rows // count


def sample(rows: int, trained: int) -> Rows:
    """The places of the measured rows to compare, few enough to cost little beside training."""
    return _evenly(rows, min(max(trained // 8, 1), _MOST_AGAIN))


class Snapshot:
    """Checkpoints that also keep what the model had learnt before one step."""

    def __init__(self, checkpoints: Checkpoints, model: nn.Module, step: int) -> None:
        self._checkpoints, self._learnt, self._step = checkpoints, Learnt(model), step
        self.tensors: Mapping[str, Tensor] | None = None

    def resume(self, load: Callable[[State], None]) -> None:
        def both(state: State) -> None:
            self.tensors = state.get("snapshot")
            load(state)

        self._checkpoints.resume(both)

    def reach(self, steps: int, state: Callable[[], State]) -> None:
        if self.tensors is None and steps >= self._step:
            self.tensors = {  # as new shares, on which later steps leave no opening
                name: Tensor(x.fixed.rearrange(np.asarray), x.dtype)
                for name, x in self._learnt.state_dict()["tensors"].items()
            }
        self._checkpoints.reach(steps, lambda: {**state(), "snapshot": self.tensors})


@contextmanager
def rewound(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """A block in which the module has the tensors of a snapshot."""
    learnt = Learnt(module)
    now = learnt.state_dict()
    learnt.load_state_dict({**now, "tensors": tensors})
    try:
        yield
    finally:
        learnt.load_state_dict(now)


def _losses(job: Job, targets: Any, *outputs: Any) -> list[Any]:
    """The best constant's loss, and that of each of the outputs. For numbers it is the RMSE."""
    engine: Engine = targets.engine
    if job.measured:
        return engine.together(
            targets.std, *(lambda x=x: metrics.rmse(x, targets) for x in outputs)
        )
    width, targets = outputs[0].shape[1], targets.ravel()
    members: Any = F.one_hot(targets, max(width, 2))
    counts = members.sum(0)
    shares = counts / len(targets)
    if job.train.balanced:
        present = counts > 0
        shares = present / present.sum()

    def constant() -> Any:
        return -(shares * shares.clip(2**-engine.precision).log()).sum()

    def loss(x: Any) -> Any:
        if width == 1:
            each = F.binary_cross_entropy_with_logits(x.ravel(), targets, reduction="none")
        else:
            each = F.cross_entropy(x, targets, reduction="none")
        return (each @ members / counts.clip(1) * shares).sum()

    return engine.together(constant, *(lambda x=x: loss(x) for x in outputs))


def verdicts(
    job: Job, outputs: Tensor, targets: Tensor, places: Rows, earlier: Tensor | None
) -> Tensor:
    """The two bits. `earlier` has the snapshot's outputs for the rows at these `places`."""

    def falling() -> Any:
        if earlier is None:
            return False
        constant, now, before = _losses(job, targets[places], outputs[places], earlier)
        return before - now > _FALL * (constant + now)

    def useless() -> Any:
        rows = _evenly(len(outputs), _MOST_ROWS)
        constant, now = _losses(job, targets[rows], outputs[rows])
        return (now >= constant) & (constant > 2**-10)  # rows of one class prove nothing

    with no_grad():
        bits: Any = np.stack(outputs.engine.together(falling, useless))
    return bits  # type: ignore[no-any-return]


def warnings(job: Job, bits: Any) -> list[str]:
    """What the two bits, once opened, tell the user."""
    exact = ", or remove the minibatch keys of `train` to reach the optimum"
    exact *= job.model.spec.convex and not job.automatic and job.model.owner is None
    longer = "train.max_steps" if job.train.max_steps else "train.epochs"
    texts = (
        f"The loss was still falling when training ended; raise {longer}{exact}.",
        "The loss is no better than that of a constant prediction; check the data and "
        f"train.learning_rate{exact}.",
    )
    return [text for text, bit in zip(texts, bits, strict=True) if bit]
