"""The class that a model's outputs name, in secret. One output stands for two classes."""

import numpy as np

from mpcnet.ml import functional as F
from mpcnet.online import Tensor


def likeliest(scores: Tensor, even: float) -> Tensor:
    """Each row's class, the first among ties. A single score above `even` names the second."""
    best: Tensor = scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > even).astype(int)
    return best


def probability(logits: Tensor, chosen: Tensor) -> Tensor:
    """Each row's probability of the one class `chosen`."""
    if logits.shape[1] == 1:
        return F.sigmoid(logits[:, 0] * (2 * chosen - 1))
    picked: Tensor = F.softmax(logits, 1) @ (chosen == np.arange(logits.shape[1]))
    return picked
