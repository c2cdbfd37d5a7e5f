"""Losses as modules. Each call also takes the keyword `sample_weight`."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

from mpcnet.ml.functions import losses
from mpcnet.ml.layers.module import FunctionLayer
from mpcnet.online import Tensor
from mpcnet.online.ops.operands import Operand, public

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CosineEmbeddingLoss",
    "CrossEntropyLoss",
    "HingeEmbeddingLoss",
    "HuberLoss",
    "L1Loss",
    "MSELoss",
    "MarginRankingLoss",
    "NLLLoss",
    "SmoothL1Loss",
]


def _unless_changed(buffer: Tensor, values: Any) -> Callable[[Any], Any]:
    start = buffer.fixed
    return lambda now: values if isinstance(now, Tensor) and now.fixed is start else now


class _Loss(FunctionLayer):
    """A loss function as a module.

    Weights are buffers. Until one is changed, public values that it was made from are used in its
    place, because they are cheaper and do not end at the last place.
    """

    def __post_init__(self) -> None:
        self._choices: dict[str, Callable[[Any], Any]] = {}
        for name in ("weight", "pos_weight"):
            if (values := getattr(self, name, None)) is not None:
                self.register_buffer(name, values)
                if not isinstance(values, Tensor):
                    self._choices[name] = _unless_changed(
                        getattr(self, name), public(values).copy()
                    )

    def forward(self, *operands: Any, **named: Any) -> Tensor:
        options = self._options()
        options |= {name: choose(options[name]) for name, choose in self._choices.items()}
        return type(self)._function(*operands, **options, **named)


class BCELoss(_Loss, function=losses.binary_cross_entropy):
    weight: Operand | None = None
    _: KW_ONLY
    reduction: str = "mean"


class BCEWithLogitsLoss(_Loss, function=losses.binary_cross_entropy_with_logits):
    weight: Operand | None = None
    _: KW_ONLY
    reduction: str = "mean"
    pos_weight: Operand | None = None


class CrossEntropyLoss(_Loss, function=losses.cross_entropy):
    weight: Operand | None = None
    _: KW_ONLY
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    approximate: str = "none"


class NLLLoss(_Loss, function=losses.nll_loss):
    weight: Operand | None = None
    _: KW_ONLY
    ignore_index: int = -100
    reduction: str = "mean"


class MSELoss(_Loss, function=losses.mse_loss):
    _: KW_ONLY
    reduction: str = "mean"


class L1Loss(_Loss, function=losses.l1_loss):
    _: KW_ONLY
    reduction: str = "mean"


class SmoothL1Loss(_Loss, function=losses.smooth_l1_loss):
    _: KW_ONLY
    reduction: str = "mean"
    beta: float = 1.0


class HuberLoss(_Loss, function=losses.huber_loss):
    reduction: str = "mean"
    delta: float = 1.0


class HingeEmbeddingLoss(_Loss, function=losses.hinge_embedding_loss):
    margin: float = 1.0
    _: KW_ONLY
    reduction: str = "mean"


class CosineEmbeddingLoss(_Loss, function=losses.cosine_embedding_loss):
    margin: float = 0.0
    _: KW_ONLY
    reduction: str = "mean"


class MarginRankingLoss(_Loss, function=losses.margin_ranking_loss):
    margin: float = 0.0
    _: KW_ONLY
    reduction: str = "mean"
