"""The models in NumPy and float64, to check the secret results against.

Weights have PyTorch's names and layouts. Nothing here shares code with `mpcnet.ml`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

Array = npt.NDArray[Any]
Arrays = Mapping[str, Array]

# A layer returns its output, and the map from that output's gradient to those of its arguments.
_Pull = Callable[[Array], tuple[Array, ...]]
Layer = Callable[..., tuple[Array, _Pull]]

LEARNING_RATE = 0.1
HEAD_WIDTH = 64
NORM_EPSILON = 1e-12
TREES, TREE_DEPTH, LEVELS = 10, 4, 16


def linear(x: Array, weight: Array, bias: Array) -> tuple[Array, _Pull]:
    return x @ weight.T + bias, lambda g: (g @ weight, g.T @ x, g.sum(0))


def relu(x: Array) -> tuple[Array, _Pull]:
    return np.maximum(x, 0), lambda g: (g * (x > 0),)


def flatten(x: Array) -> tuple[Array, _Pull]:
    return x.reshape(len(x), -1), lambda g: (g.reshape(x.shape),)


def convolution(x: Array, weight: Array, bias: Array) -> tuple[Array, _Pull]:
    windows = sliding_window_view(x, weight.shape[2:], (2, 3))

    def pull(g: Array) -> tuple[Array, ...]:
        height, width = g.shape[2:]
        back = np.zeros_like(x)
        for i, j in np.ndindex(weight.shape[2:]):
            tap = np.einsum("nohw,oc->nchw", g, weight[:, :, i, j], optimize=True)
            back[:, :, i : i + height, j : j + width] += tap
        return back, np.einsum("nohw,nchwij->ocij", g, windows, optimize=True), g.sum((0, 2, 3))

    y = np.einsum("nchwij,ocij->nohw", windows, weight, optimize=True)
    return y + bias[:, None, None], pull


def pool(x: Array) -> tuple[Array, _Pull]:
    """The maximum of each 2 × 2 block, which must have no tie."""
    blocks = x.reshape(*x.shape[:2], x.shape[2] // 2, 2, x.shape[3] // 2, 2)
    top = blocks.max((3, 5), keepdims=True)
    return top.squeeze((3, 5)), lambda g: (
        (g.reshape(top.shape) * (blocks == top)).reshape(x.shape),
    )


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    result: Array = powers / powers.sum(-1, keepdims=True)
    return result


def binary_gradient(logits: Array, labels: Array) -> Array:
    """Of the mean binary cross-entropy."""
    result: Array = (1 / (1 + np.exp(-logits)) - labels) / len(logits)
    return result


def class_gradient(logits: Array, labels: Array) -> Array:
    """Of the mean cross-entropy."""
    result: Array = (softmax(logits) - np.eye(logits.shape[1])[labels]) / len(logits)
    return result


def train(
    layers: Sequence[Layer],
    gradient: Callable[[Array, Array], Array],
    data: Arrays,
    start: Arrays,
    batch: int,
) -> list[Array]:
    """The weights after one epoch of SGD on `data`, whose entries are `x` and `y`."""
    weights = dict(start)
    for row in range(0, len(data["x"]), batch):
        x, tape = data["x"][row : row + batch], []
        for place, layer in enumerate(layers):
            names = [name for name in weights if name.startswith(f"{place}.")]
            x, pull = layer(x, *(weights[name] for name in names))
            tape.append((pull, names))
        flow = gradient(x, data["y"][row : row + batch])
        for pull, names in reversed(tape):
            flow, *slopes = pull(flow)
            for name, slope in zip(names, slopes, strict=True):
                weights[name] = weights[name] - LEARNING_RATE * slope
    return list(weights.values())


def encoder_layer(x: Array, weights: Arrays) -> Array:
    """BERT's layer on one sequence: attention and a GELU network, each followed by a norm."""

    def dense(x: Array, prefix: str) -> Array:
        return linear(x, weights[f"{prefix}weight"], weights[f"{prefix}bias"])[0]

    def norm(x: Array, prefix: str) -> Array:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + NORM_EPSILON)
        result: Array = x * weights[f"{prefix}weight"] + weights[f"{prefix}bias"]
        return result

    projected = dense(x, "self_attn.in_proj_").reshape(len(x), 3, -1, HEAD_WIDTH)
    q, k, v = projected.transpose(1, 2, 0, 3)
    mixed = softmax(q @ k.swapaxes(1, 2) / math.sqrt(HEAD_WIDTH)) @ v
    x = norm(x + dense(mixed.swapaxes(0, 1).reshape(x.shape), "self_attn.out_proj."), "norm1.")
    hidden = dense(x, "linear1.")
    hidden = hidden * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2
    return norm(x + dense(hidden, "linear2."), "norm2.")


def boosted(x: Array, y: Array) -> Array:
    """Each row's logit after logistic boosting, for features that are whole and below `LEVELS`.

    The penalty and the least weight of a child are 1.
    """
    scores = np.full(len(y), math.log(y.mean() / (1 - y.mean())))
    below = (x[:, :, None] < np.arange(LEVELS)).reshape(len(x), -1)
    for _ in range(TREES):
        chance, node = 1 / (1 + np.exp(-scores)), np.zeros(len(y), np.intp)
        both = np.stack([chance - y, chance * (1 - chance)])
        for _ in range(TREE_DEPTH):
            choice = np.zeros(node.max() + 1, np.intp)  # nothing is below the first cut
            for at in np.unique(node):
                left = both[:, node == at] @ below[node == at]
                right = both[:, node == at].sum(1, keepdims=True) - left
                gain = left[0] ** 2 / (left[1] + 1) + right[0] ** 2 / (right[1] + 1)
                gain[1:] *= np.minimum(left[1], right[1])[1:] >= 1
                choice[at] = gain.argmax()
            node = 2 * node + below[np.arange(len(x)), choice[node]]
        g, h = (np.bincount(node, each) for each in both)
        scores -= LEARNING_RATE * (g / (h + 1))[node]
    return scores
