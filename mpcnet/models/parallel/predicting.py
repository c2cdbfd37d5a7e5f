"""A model's results for many rows, of which each worker takes an equal run."""

from functools import partial
from typing import Any

import numpy as np

from mpcnet.data.batches import JointRows
from mpcnet.ml import nn, no_grad, training
from mpcnet.models.parallel import worker_group
from mpcnet.models.parallel.work import Work
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call
from mpcnet.online.loops import Loop


def spread(work: Work, loop: Loop, batch: JointRows, *arguments: object) -> list[Any]:
    """One turn of a loop: the work's result for each run of the batch's rows, in their order."""
    runs = np.array_split(np.arange(len(batch)), min(work.group.count, len(batch)))

    def step() -> list[Any]:
        return work.run([(work.group.portable(batch.part(rows)), *arguments) for rows in runs])

    return loop.turn(lambda: (*map(batch.pattern, runs), repr(arguments)), step)


def outputs(
    model: nn.Module, features: JointRows, batch_size: int, group: worker_group.WorkerGroup | None
) -> Tensor:
    """`ml.predict`, in the workers if there are any."""
    if group is None:
        return training.predict(model, features, batch_size=batch_size)
    work, loop, parts = Work(group, model, partial(_outputs, model)), features.engine.loop(), []
    for rows in training.batches_of(np.arange(len(features)), group.count * batch_size):
        parts += spread(work, loop, features.part(rows))
    joined: Tensor = call(np.concatenate, parts, int(isinstance(model, nn.Replicas)))
    return joined


def _outputs(model: nn.Module, batch: JointRows) -> Any:
    with training.mode(model, False), no_grad():
        return model(batch[:])
