"""`fit`, `evaluate` and `predict`, as in Keras, for any module and for `Replicas`.

Which rows form a batch is public. Nothing is opened, and no loss's value is computed, unless the
caller asks for that. Nothing of a batch outlives its step.
"""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from mpcnet.crypto.streams import Stream
from mpcnet.errors import ConfigError, ShapeError
from mpcnet.ml import metrics as scoring
from mpcnet.ml import resuming, steps
from mpcnet.ml.layers.module import Module, secret
from mpcnet.ml.layers.replicas import Replicas, summed
from mpcnet.ml.stopping import History, loss_monitor
from mpcnet.ml.utils import whole
from mpcnet.online import Tensor
from mpcnet.online.dispatch import call
from mpcnet.online.engine import Engine
from mpcnet.online.graph import Node, Pulls, enable_grad, no_grad

Rows = npt.NDArray[np.intp]
Loss = Callable[..., Tensor]

_COUNTED_AT_ONCE = 1 << 14  # labels


def shuffled(count: int, seed: int, purpose: str, number: int) -> Rows:
    """A public permutation, the same on every host and with every version of NumPy."""
    stream = Stream(f"order/{purpose}", hashlib.sha256(str(seed).encode()).digest())
    return np.argsort(stream.words(number, 0, (count,)), kind="stable")


@dataclass(frozen=True, repr=False)
class _RowSubset:
    """A subset of a table's rows."""

    data: Any
    rows: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Rows) -> Any:
        return self.data[self.rows[rows]]

    def pattern(self, rows: Rows) -> Hashable:
        return steps.pattern(self.data, self.rows[rows])


def _tables(*given: Any) -> list[Any]:
    """Public data as arrays, since a data frame would take row numbers for labels."""
    public = [isinstance(x, list | tuple) or hasattr(x, "__array__") for x in given]
    tables = [
        np.asarray(x) if plain and not isinstance(x, Tensor) else x
        for x, plain in zip(given, public, strict=True)
    ]
    lengths = [len(table) for table in tables]
    if not lengths[0] or len(set(lengths)) > 1:
        raise ShapeError(f"the data needs a row or more, and a target for each, not {lengths} rows")
    return tables


def batches_of(order: Rows, size: int) -> list[Rows]:
    return np.split(order, range(size, len(order), size))


@contextmanager
def mode(model: Module, training: bool) -> Iterator[None]:
    """A block in training or eval mode, after which each module is as it was."""
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was in before:
            module.training = was


def _each(model: Module, outputs: Tensor, function: Callable[[Tensor], Any]) -> list[Any]:
    """The function of each replica's outputs in shared rounds, or of a plain model's."""
    parts = outputs if isinstance(model, Replicas) else [outputs]
    return outputs.engine.together(*(partial(function, part) for part in parts))


def gathered(model: Module, values: Sequence[Tensor]) -> Tensor:
    """One value for each replica as one tensor, with those that are pending computed together."""
    values[0].engine.together(*(partial(getattr, value, "fixed") for value in values))
    return scoring.stacked(values) if isinstance(model, Replicas) else values[0]


def _column(outputs: Tensor, targets: Tensor) -> Tensor:
    """Give the targets a last axis of length 1 if the outputs have one."""
    return targets[..., None] if outputs.shape == (*targets.shape, 1) else targets


def _outputs(model: Module, batch_size: int, x: Any, *others: Any) -> list[Tensor]:
    """The model's outputs for all rows, and the other tables as tensors."""
    tables, size = _tables(x, *others), whole("batch_size", batch_size)
    batches, waiting = steps.Steps(model, tables), batches_of(np.arange(len(tables[0])), size)
    results: list[Sequence[Tensor]] = []
    count = 1
    with mode(model, False), no_grad():
        while group := waiting[len(results) : len(results) + count]:
            inputs, *rest = zip(*batches.fetch(group), strict=True)
            found, count = batches.run(inputs, lambda *each: steps.overlapped(model, each, size))
            results += zip(found, *rest, strict=True)
        outputs, *columns = zip(*results, strict=True)
        joined = call(np.concatenate, outputs, int(isinstance(model, Replicas)))
        return [joined, *(call(np.concatenate, column) for column in columns)]


def predict(model: Module, x: Any, *, batch_size: int = 256) -> Tensor:
    """The model's secret outputs, in eval mode and batch by batch."""
    return _outputs(model, batch_size, x)[0]


def _names(metrics: Iterable[str]) -> list[str]:
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    known = dict.fromkeys(name for offered in scoring.NAMES.values() for name in offered)
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"there is no metric {unknown[0]!r}, only {', '.join(known)}")
    return names


def evaluate(
    model: Module,
    x: Any,
    y: Any,
    *,
    loss: Loss | None = None,
    metrics: Iterable[str] = (),
    kind: str | None = None,
    top_k: int = 5,
    batch_size: int = 256,
) -> dict[str, Tensor]:
    """The mean `loss` and the `metrics`, as secrets. For `Replicas`, each has a value per replica.

    `kind` is as in `metrics.compute`. By default `rmse`, `mae` or `r2` means regression, and
    otherwise the shape of the outputs decides.
    """
    names = [name for name in _names(metrics) if name != "loss" or loss is None]
    if loss is None and not names:
        raise ConfigError("evaluate needs a loss or metrics")
    outputs, targets = _outputs(model, batch_size, x, y)

    def score(output: Tensor) -> dict[str, Tensor]:
        guess = "binary" if output.size == len(output) else "multiclass"
        guess = "regression" if {*scoring.NAMES["regression"]} & {*names} - {"loss"} else guess
        tasks: list[Callable[[], dict[str, Tensor]]] = []
        if loss is not None:
            tasks.append(
                lambda: {"loss": scoring.mean_loss(loss, output, _column(output, targets))}
            )
        if names:
            tasks.append(partial(scoring.compute, names, output, targets, kind or guess, top_k))
        return {k: v for part in output.engine.together(*tasks) for k, v in part.items()}

    with no_grad():
        scores = _each(model, outputs, score)
        return {name: gathered(model, [each[name] for each in scores]) for name in scores[0]}


def _resampled(labels: npt.NDArray[Any], seed: int, epoch: int) -> Rows:
    """As many rows as there are labels, taken from the classes in turn."""
    if labels.size != len(labels):
        labels = labels.argmax(1)
    classes = np.unique(labels)
    turns = -(-len(labels) // len(classes))
    columns = []
    for index in shuffled(len(classes), seed, "classes", epoch):
        members = np.flatnonzero(labels == classes[index])
        order = members[shuffled(len(members), seed, f"class {index}", epoch)]
        columns.append(np.resize(order, turns))
    return np.stack(columns, 1).ravel()[: len(labels)]


class _Balance:
    """Gives secret classes equal weight, by scaling the gradient of each row's outputs."""

    def __init__(self, labels: Any) -> None:
        self._labels = labels
        self._weights: Tensor | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights = weights = state["weights"]
        resuming.require(weights is None or (isinstance(weights, Tensor) and weights.ndim == 1))

    def weights(self, classes: int) -> Tensor:
        if self._weights is None:
            counts = class_counts(self._labels, classes)
            self._weights = len(self._labels) / (counts * (counts > 0).sum())
        return self._weights

    def __call__(self, outputs: Tensor, labels: Tensor, stacked: bool) -> Tensor:
        shape = outputs.shape[stacked:]
        if len(shape) > 2:
            raise ShapeError("balanced needs outputs of shape (rows,) or (rows, classes)")
        return weighted(outputs, labels, self.weights(max(math.prod(shape[1:]), 2)), stacked)


def _members(labels: Tensor, classes: int) -> Any:
    if labels.shape[1:] == (classes,):
        return labels
    if labels.size != len(labels):
        raise ShapeError("balanced needs one class for each row")
    return call("one_hot", labels.ravel().astype(int), classes)


def class_counts(labels: Any, classes: int) -> Any:
    """The secret number of rows of each class."""
    parts = batches_of(np.arange(len(labels)), _COUNTED_AT_ONCE)
    with no_grad():
        return sum(_members(secret(labels[part]), classes).sum(0) for part in parts)


def weighted(outputs: Tensor, labels: Tensor, weights: Tensor, stacked: bool) -> Tensor:
    """The outputs, with the gradient of each row's scaled by the weight of its class."""
    with no_grad():
        each = _members(labels, len(weights)) @ weights
        each = each.reshape(-1, *(1 for _ in outputs.shape[stacked + 1 :]))
    if outputs.node is None:
        return outputs
    recipe = Pulls(None, [(outputs.shape, lambda gradient: gradient * each)])
    return outputs.snapshot(Node("balancing", [outputs.node], recipe))


def losses_of(model: Module, outputs: Tensor, labels: Tensor, loss: Loss) -> list[Tensor]:
    """The loss of each replica's outputs, or of a plain model's."""
    return _each(model, outputs, lambda output: loss(output, _column(output, labels)))


def _split(x: Any, y: Any, share: float) -> tuple[Any, Any, tuple[Any, Any]]:
    """The first rows, and the last `share` of them."""
    kept = math.floor(len(x) * (1 - share)) if 0 < share < 1 else 0
    if not 0 < kept < len(x):
        raise ConfigError("validation_split must be between 0 and 1, and leave rows on both sides")

    def part(data: Any, rows: Rows) -> Any:
        return data[rows] if isinstance(data, np.ndarray) else _RowSubset(data, rows)

    first, last = np.arange(kept), np.arange(kept, len(x))
    return part(x, first), part(y, first), (part(x, last), part(y, last))


class Epochs:
    """The loop over epochs and their batches, with its checkpoints and its reason for stopping."""

    def __init__(self, rows: int, batch_size: int, epochs: int, max_steps: int | None) -> None:
        self.history, self._batch_size = History(), whole("batch_size", batch_size)
        self._per_epoch = -(-rows // self._batch_size)
        self.total = self._planned = whole("epochs", epochs, 0) * self._per_epoch
        if max_steps is not None:
            self.total = min(self._planned, whole("max_steps", max_steps, 0))
        self._checkpoint: Callable[[], None] = lambda: None
        self.later: deque[Rows] = deque()  # the epoch's batches after the one that is running

    def resume(self, checkpoints: resuming.Checkpoints, state: resuming.Whole) -> None:
        """Load the last checkpoint, and keep new ones. `state` must restore `history` too."""
        history = self.history

        def load(saved: resuming.State) -> None:
            state.load_state_dict(saved)
            resuming.check_position(history.steps, history.epochs, self._per_epoch, self.total)

        checkpoints.resume(load)
        self._checkpoint = lambda: checkpoints.reach(history.steps, state.state_dict)

    def run(
        self,
        order: Callable[[int], Rows],
        step: Callable[[Rows], None],
        end_epoch: Callable[[], str | None],
        progress: Callable[[int, int], None] | None,
    ) -> None:
        """`order` gives an epoch's rows, and `end_epoch` returns the reason to stop, if any."""
        history, total = self.history, self.total
        while history.steps < total and not history.stopped:
            first = history.epochs * self._per_epoch
            batches = batches_of(order(history.epochs), self._batch_size)
            self.later = deque(batches[history.steps - first : total - first])
            while self.later:
                self._checkpoint()
                step(self.later.popleft())
                history.steps += 1
                if progress:
                    progress(history.steps, total)
            history.epochs += 1
            history.stopped = end_epoch()
        if not history.stopped and total < self._planned:
            history.stopped = "max_steps"


def fit(
    model: Module,
    x: Any,
    y: Any,
    *,
    loss: Loss,
    optimizer: Any,
    epochs: int = 1,
    batch_size: int = 32,
    shuffle: bool = True,
    seed: int = 0,
    balanced: bool = False,
    validation_data: tuple[Any, Any] | None = None,
    validation_split: float = 0.0,
    metrics: Iterable[str] = (),
    max_steps: int | None = None,
    scheduler: Any = None,
    schedule_by: str = "epoch",
    reveal_loss: int | Sequence[int] | None = None,
    stop_below: float | None = None,
    stop_on_divergence: bool | float = False,
    progress: Callable[[int, int], None] | None = None,
    checkpoints: resuming.Checkpoints | None = None,
    workers: steps.GradientWorkers | None = None,
) -> History:
    """Train a model. `docs/reference/ml.md` describes the options.

    `x` and `y` are tensors, public arrays, or anything with a length that gives a tensor for an
    array of row numbers. `optimizer` and `scheduler` may be lists.
    """
    engine, (x, y), names = Engine.current(), _tables(x, y), _names(metrics)
    if validation_split:
        if validation_data is not None:
            raise ConfigError("give validation_data or validation_split, not both")
        x, y, validation_data = _split(x, y, validation_split)
    if validation_data is not None:
        _tables(*validation_data)
    elif names:
        raise ConfigError("metrics are computed on validation_data or validation_split: give one")
    if schedule_by not in ("epoch", "step"):
        raise ConfigError("schedule_by must be epoch or step")
    optimizers, schedulers = (
        [] if given is None else list(given) if isinstance(given, Sequence) else [given]
        for given in (optimizer, scheduler)
    )
    if not optimizers or not all(hasattr(each, "zero_grad") for each in optimizers):
        raise ConfigError("optimizer must be one of mpcnet.ml.optim, or a list of them")
    if not callable(loss):
        raise ConfigError("loss must be a function or a module, such as nn.CrossEntropyLoss()")
    loop = Epochs(len(x), batch_size, epochs, max_steps)
    watch = loss_monitor(reveal_loss, stop_below, stop_on_divergence)
    resample = balanced and isinstance(y, np.ndarray)
    balance = _Balance(y) if balanced and not resample else None

    batches = steps.Steps(model, [x, y], optimizers, loss)

    def step(batch: Tensor, labels: Tensor) -> Any:
        outputs = model(batch)
        if balance:
            outputs = balance(outputs, labels, isinstance(model, Replicas))
        losses = losses_of(model, outputs, labels, loss)
        summed(losses).backward()
        return update(lambda: gathered(model, losses).detach())

    def step_on(workers: steps.GradientWorkers, batch: list[Any]) -> Any:
        weights = balance.weights(workers.classes) if balance else None
        losses = workers.backward(batch, weights, watch is not None)
        return update(lambda: losses)

    def update(losses: Callable[[], Any]) -> Any:
        tasks = [each.step for each in optimizers]
        if watch:
            tasks.append(losses)
        with no_grad():
            done = engine.together(*tasks)
        forget()
        return done[-1]

    def forget() -> None:
        for each in optimizers:
            each.zero_grad()

    def schedule(moment: str) -> None:
        for each in schedulers if moment == schedule_by else ():
            each.step()

    def order(epoch: int) -> Rows:
        if resample:
            return _resampled(y, seed, epoch)
        return shuffled(len(x), seed, "epoch", epoch) if shuffle else np.arange(len(x))

    def learn(rows: Rows) -> None:
        if workers is None:
            losses = batches.run(batches.take(rows, loop.later), step)
        else:
            batch = workers.fetch(x, y, rows)
            losses = batches.turn(batch, partial(step_on, workers, batch))
        if watch:
            watch.add(losses, len(rows))
        schedule("step")

    def end_epoch() -> str | None:
        schedule("epoch")
        if validation_data is not None:
            history.validation.append(
                evaluate(model, *validation_data, loss=loss, metrics=names, batch_size=batch_size)
            )
        return watch.close(history) if watch else None

    history = loop.history
    state = resuming.Whole(
        history=[history],
        model=[resuming.Learnt(model)],
        optimizers=optimizers,
        schedulers=schedulers,
        watch=[watch] if watch else [],
        balance=[balance] if balance else [],
    )
    if checkpoints is not None:
        loop.resume(checkpoints, state)
    forget()
    with mode(model, True), enable_grad():
        loop.run(order, learn, end_epoch, progress)
    return history
