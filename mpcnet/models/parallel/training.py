"""Training on workers: each finds the gradient of its rows of a batch, and the main adds them up.

Invariants:
- A worker's loss is the sum over its rows, divided by the rows of the whole batch. So the workers'
  gradients have the same public factor, and their plain sum is the batch's gradient.
- Between steps a worker keeps nothing of a batch, and no opening of a weight that is trained.
"""

import operator
from collections.abc import Sequence
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from mpcnet.data.batches import JointRows
from mpcnet.data.own_data import Rows
from mpcnet.ml import nn, no_grad, training
from mpcnet.ml.layers.module import around
from mpcnet.ml.layers.replicas import summed
from mpcnet.models.parallel import worker_group
from mpcnet.models.parallel.work import Work, shared
from mpcnet.online import Tensor, autograd
from mpcnet.online.autograd import Flow
from mpcnet.online.fixed import Fixed
from mpcnet.online.graph import Node, Pulls
from mpcnet.online.tensor import FLOAT
from mpcnet.online.unfinished import Unfinished

NORMALIZED_ROWS = 8  # the fewest that a worker gets, if the model normalizes by its batch

Gradient = tuple[Fixed | Unfinished, float]  # and its public factor


class _Step(NamedTuple):
    """What all workers are told of a step."""

    state: dict[str, Fixed]  # all of the model that may have changed, by name
    rows: int  # of the whole batch
    workers: int  # that have rows
    weights: Tensor | None  # of the classes
    valued: bool  # whether the loss is wanted


class _Found(NamedTuple):
    gradients: dict[str, Gradient]
    buffers: dict[str, Fixed]  # those that have changed
    losses: Tensor | None  # the sum over the rows, for each replica


class ParallelGradients:
    """The main process's side, which `ml.fit` takes as `workers` for tables that are `JointRows`.

    The model has so many `outputs`, and the loss is the mean of one term for each row.
    """

    def __init__(
        self, group: worker_group.WorkerGroup, model: nn.Module, loss: training.Loss, outputs: int
    ):
        self._group, self._model, self._loss, self.classes = group, model, loss, max(outputs, 2)
        self._fetching = group.engine.loop()
        self._trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self._buffers: dict[str, Tensor] = {}  # those that a step has changed
        self._layers = {
            x.number: layer
            for layer in model.modules()
            for x in vars(layer).values()
            if isinstance(x, nn.Parameter)
        }

    @cached_property
    def work(self) -> Work:
        """The model goes out once `fit` has resumed it and set its mode."""
        return Work(self._group, self._model, partial(_learn, self._model, self._loss))

    @cached_property
    def _least(self) -> int:
        kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
        normalizes = any(isinstance(x, kinds) and x.training for x in self._model.modules())
        return NORMALIZED_ROWS if normalizes else 1

    def fetch(self, x: JointRows, y: JointRows, rows: Rows) -> list[Any]:
        """Each worker's examples and labels. Rows are dealt in turn, to spread each owner's."""
        work, count = self.work, min(max(len(rows) // self._least, 1), self._group.count)
        rows = rows[np.argsort(x.rows[rows], kind="stable")]
        pairs: Any = [(x.part(rows[at::count]), y.part(rows[at::count])) for at in range(count)]

        ready = work.group.hand_out(pairs, self._fetching, work.fetch)
        return [table for pair in ready for table in pair]

    def backward(self, batch: list[Any], weights: Tensor | None, valued: bool) -> Tensor | None:
        pairs, engine = list(zip(batch[::2], batch[1::2], strict=True)), self._group.engine
        sizes = [len(x) for x, _ in pairs]
        with no_grad():
            state = {name: x.fixed for name, x in (self._trained | self._buffers).items()}
            step = _Step(state, sum(sizes), len(sizes), weights, valued)
            found: list[_Found] = self.work.run([(step, *pair) for pair in pairs])
            first = found[0]
            if first.buffers.keys() - self._buffers.keys():
                buffers = dict(self._model.named_buffers())
                self._buffers |= {name: buffers[name] for name in first.buffers}

            def loss() -> Any:
                sums: list[Any] = [x.losses for x in found]
                return reduce(operator.add, sums) * (1 / step.rows)

            mean: Tensor | None = engine.together(
                loss if valued else lambda: None,
                *(partial(self._collect, name, found) for name in first.gradients),
                *(partial(self._follow, name, found, sizes) for name in first.buffers),
            )[0]
        return mean

    def _collect(self, name: str, found: Sequence[_Found]) -> None:
        """Sum a parameter's gradients. The cost is charged to its layer, as with one worker."""
        parameter, charge = self._trained[name], around.get()
        add = partial(_total, [x.gradients[name] for x in found])
        flow = charge(self._layers[parameter.number], add) if charge else add()
        parameter.grad = Tensor.deferred(parameter.engine, parameter.shape, flow)

    def _follow(self, name: str, found: Sequence[_Found], sizes: Sequence[int]) -> None:
        """A running statistic becomes the mean of the workers', by their rows. Counts are alike."""
        buffer, (first, *rest) = self._buffers[name], (x.buffers[name] for x in found)
        if rest and buffer.dtype == FLOAT:
            pairs = zip(rest, sizes[1:], strict=True)
            pulls = (partial((x - first).times, size / sum(sizes)) for x, size in pairs)
            mean = reduce(operator.add, first.engine.together(*pulls), first)
            first = mean.within(max(x.bound for x in (first, *rest)))
        buffer.fixed = first


def _total(gradients: Sequence[Gradient]) -> Flow:
    """Only a model whose rows affect each other can give its workers different factors."""
    keys = {(x.scale if isinstance(x, Fixed) else x.key, factor) for x, factor in gradients}
    if len(keys) == 1:
        gradients = [(reduce(operator.add, (x for x, _ in gradients)), gradients[0][1])]
    flows = [Flow(Tensor(x if isinstance(x, Fixed) else x()), factor) for x, factor in gradients]
    return autograd.total(flows)


def _learn(model: nn.Module, loss: training.Loss, step: _Step, x: Any, y: Any) -> _Found:
    """A worker's part of a step."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for name, value in step.state.items():
        tensors[name].fixed = value
    before = {name: buffer.fixed for name, buffer in model.named_buffers()}
    batch, labels = shared(x, y)
    outputs, total = model(batch), None
    if step.weights is not None:
        outputs = training.weighted(outputs, labels, step.weights, isinstance(model, nn.Replicas))
    if outputs.node is not None:
        recipe = Pulls(None, [(outputs.shape, lambda gradient: (gradient, 1 / step.rows))])
        outputs = outputs.snapshot(Node("the batch's mean", [outputs.node], recipe))
    losses = training.losses_of(model, outputs, labels, partial(loss, reduction="sum"))
    whole = summed(losses)
    autograd.leave_unfinished(whole, step.workers)
    whole.backward()
    gradients: dict[str, Gradient] = {}
    with no_grad():
        if step.valued:
            total = training.gathered(model, losses).detach()
        for name, parameter in model.named_parameters():
            if flow := autograd.gradient_of(parameter):
                pending = flow.tensor.pending
                begun = pending if isinstance(pending, Unfinished) else flow.tensor.fixed
                gradients[name], parameter.grad = (begun, flow.factor), None
        buffers = {name: x.fixed for name, x in model.named_buffers()}
        for name in step.state:  # a new share has no opening
            tensors[name].fixed = tensors[name].fixed.rearrange(np.asarray)
    return _Found(gradients, {k: x for k, x in buffers.items() if x is not before[k]}, total)
