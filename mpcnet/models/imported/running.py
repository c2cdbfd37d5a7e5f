"""An imported model as a module that takes a job's batch and gives one tensor."""

from collections.abc import Iterator
from typing import Any, Self

from mpcnet.data.batches import JointRows
from mpcnet.data.own_data import Rows
from mpcnet.errors import ShapeError
from mpcnet.ml import nn
from mpcnet.ml.importers import deviation
from mpcnet.ml.importers.blueprint import Clear
from mpcnet.ml.importers.hub.inputs import unpack
from mpcnet.models.imported.description import Imported
from mpcnet.online import Party, Tensor
from mpcnet.online.tensor import INT

HEAD = "added_head"

_COMPARED_ROWS = 16
_COMPARED_BATCHES = 4


class ImportedModule(nn.Module):
    """An imported model with an optional new head, whose parameters' names start with `HEAD`."""

    def __init__(self, model: nn.Module, text: bool, order: Rows | None = None) -> None:
        """`order` has the batch's column for each of the model's features."""
        self.model, self.text, self._order = model, text, order
        self.head: nn.Module | None = None

    def _walk(self, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        yield from self.model._walk(prefix)
        if self.head is not None:
            yield from self.head._walk(f"{prefix}{HEAD}.")

    def train(self, mode: bool = True) -> Self:
        """What is frozen stays in eval mode, so that it keeps its statistics and drops nothing."""
        super().train(mode)
        for module in self.modules() if mode else ():
            trained = [parameter.requires_grad for parameter in module.parameters()]
            if trained and not any(trained) and module.training:
                module.eval()
        return self

    def arguments(self, batch: Tensor) -> tuple[Tensor, ...]:
        if self._order is not None:
            batch = batch[:, self._order]
        return unpack(batch) if self.text else (batch,)

    def marks(self, batch: Tensor) -> Tensor:
        """Which tokens may be in an entity or an answer."""
        bits = batch[:, 3].fixed.assume(1)
        batch.engine.monitor.input(bits)
        return Tensor(bits, INT)

    def embed(self, batch: Tensor) -> Tensor:
        """A vector for each example: the model's own, or else the mean over its real tokens, its
        patches or its pixels."""
        outputs = self.model(*(arguments := self.arguments(batch)))
        own: Tensor | None = getattr(outputs, "sentence_embedding", None)
        if own is not None:
            return own
        states: Any = deviation.first(outputs)
        if self.text and states.shape[:-1] == arguments[1].shape:
            mask: Any = arguments[1][..., None]
            states = (states * mask).sum(1) / mask.sum(1)
        elif states.ndim > 2:
            states = states.mean(1 if states.ndim == 3 else tuple(range(2, states.ndim)))
        result: Tensor = states.reshape(len(batch), -1)
        return result

    def forward(self, batch: Tensor) -> Any:
        if self.head is not None:
            return self.head(self.embed(batch))
        outputs = deviation.first(self.model(*self.arguments(batch)))
        if outputs.shape[:1] != batch.shape[:1]:
            if len(batch) > 1:
                raise ShapeError(
                    f"the model gives shape {outputs.shape} for {len(batch):,} examples, and not a "
                    "row for each; set the job's batch_size to 1"
                )
            outputs = outputs[None]
        # A score may lack its axis, and a network of convolutions may leave axes of length 1.
        wide = sum(size > 1 for size in outputs.shape[1:])
        return outputs.reshape(len(batch), -1) if wide <= 1 else outputs


def compare(
    party: Party, model: Imported, module: ImportedModule, clear: Clear | None, features: JointRows
) -> dict[str, Any]:
    """In an emulated run, each layer's error on the first rows, for the owner's report."""
    if party.engine.protocol.hides_values:
        return {}
    size = min(model.rows_at_once, _COMPARED_ROWS)
    count = min(len(features), _COMPARED_ROWS, size * _COMPARED_BATCHES)
    layers: dict[str, dict[str, Any]] = {}
    with party.phase("compare"):
        for start in range(0, count, size):
            batch = module.arguments(features[start : min(start + size, count)])
            for row in deviation.compare(module.model, clear, *batch) or ():
                kept = layers.setdefault(row["name"], row)
                for key in ("largest", "absolute_error"):
                    kept[key] = max(kept[key], row[key])
                if kept["largest"]:
                    kept["relative_error"] = kept["absolute_error"] / kept["largest"]
    return {} if clear is None else {"deviation": {"rows": count, "layers": [*layers.values()]}}
