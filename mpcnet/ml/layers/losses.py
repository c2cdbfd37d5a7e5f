"""Losses as modules. Each call also takes the keyword `sample_weight`."""

from collections.abc import Callable
from typing import Any, ClassVar

from mpcnet.ml.functions import losses
from mpcnet.ml.layers.module import Module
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


class _Loss(Module):
    """A loss function as a module, whose attributes are the function's options.

    Weights are buffers. Until one is changed, public values that it was made from are used in its
    place, because they are cheaper and do not end at the last place.
    """

    _function: ClassVar[Callable[..., Tensor]]
    reduction: str

    def __init__(self, **options: Any) -> None:
        self._options = list(options)
        vars(self).update(options)
        self._choices: dict[str, Callable[[Any], Any]] = {}
        for name in ("weight", "pos_weight"):
            if (values := options.get(name)) is not None:
                self.register_buffer(name, values)
                if not isinstance(values, Tensor):
                    self._choices[name] = _unless_changed(
                        getattr(self, name), public(values).copy()
                    )

    def forward(self, *operands: Any, **named: Any) -> Tensor:
        options = {name: getattr(self, name) for name in self._options}
        options |= {name: choose(options[name]) for name, choose in self._choices.items()}
        return type(self)._function(*operands, **options, **named)


class BCELoss(_Loss):
    _function = losses.binary_cross_entropy

    def __init__(self, weight: Operand | None = None, *, reduction: str = "mean") -> None:
        super().__init__(weight=weight, reduction=reduction)


class BCEWithLogitsLoss(_Loss):
    _function = losses.binary_cross_entropy_with_logits

    def __init__(
        self,
        weight: Operand | None = None,
        *,
        reduction: str = "mean",
        pos_weight: Operand | None = None,
    ) -> None:
        super().__init__(weight=weight, reduction=reduction, pos_weight=pos_weight)


class CrossEntropyLoss(_Loss):
    _function = losses.cross_entropy

    def __init__(
        self,
        weight: Operand | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        approximate: str = "none",
    ) -> None:
        super().__init__(
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            approximate=approximate,
        )


class NLLLoss(_Loss):
    _function = losses.nll_loss

    def __init__(
        self, weight: Operand | None = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(weight=weight, ignore_index=ignore_index, reduction=reduction)


class MSELoss(_Loss):
    _function = losses.mse_loss

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)


class L1Loss(_Loss):
    _function = losses.l1_loss

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)


class SmoothL1Loss(_Loss):
    _function = losses.smooth_l1_loss

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction, beta=beta)


class HuberLoss(_Loss):
    _function = losses.huber_loss

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction, delta=delta)


class HingeEmbeddingLoss(_Loss):
    _function = losses.hinge_embedding_loss

    def __init__(self, margin: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)


class CosineEmbeddingLoss(_Loss):
    _function = losses.cosine_embedding_loss

    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)


class MarginRankingLoss(_Loss):
    _function = losses.margin_ranking_loss

    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)
