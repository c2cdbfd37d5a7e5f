"""Each workload's synthetic inputs, and the result that NumPy gets from them.

Inputs come from a public seed, through the one generator whose stream NumPy keeps fixed, so that
parties on different hosts make the same.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import RandomState

from mpcnet.bench import plain
from mpcnet.bench.plain import Array, Arrays

BATCH = 128
ROUND_TRIPS = 20

OUTPUT_TOLERANCE = 5e-3  # of any one value
UPDATE_TOLERANCE = 0.15  # of the length of the weights' change


@dataclasses.dataclass(frozen=True)
class Answer:
    """The right results, and for a training workload the length of the change that led to them."""

    arrays: Sequence[Array]
    update: float | None = None

    @property
    def tolerance(self) -> float:
        return OUTPUT_TOLERANCE if self.update is None else UPDATE_TOLERANCE

    def error(self, results: Sequence[Array]) -> float:
        """The largest difference, or for training the distance as a part of the update."""
        if self.update is not None:
            return _distance(results, self.arrays) / self.update
        return max(float(np.abs(a - b).max()) for a, b in zip(results, self.arrays, strict=True))


@dataclasses.dataclass(frozen=True)
class Case:
    """Party 0 brings `data`, and party 1 `weights`. `batch` is the rows of a training step."""

    data: Arrays
    weights: Arrays
    answer: Answer
    batch: int = 0


def _distance(these: Sequence[Array], those: Sequence[Array]) -> float:
    return math.hypot(*(np.linalg.norm(a - b) for a, b in zip(these, those, strict=True)))


def _scaled(size: int, scale: float) -> int:
    return max(1, round(size * scale))


def _layers(random: RandomState, shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    """A weight of each shape and its bias, drawn as PyTorch draws them."""
    weights = {}
    for prefix, shape in shapes.items():
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        weights[f"{prefix}weight"] = random.uniform(-bound, bound, shape)
        weights[f"{prefix}bias"] = random.uniform(-bound, bound, shape[0])
    return weights


def _training(layers: Sequence[plain.Layer], data: Arrays, weights: Arrays, batch: int) -> Case:
    gradient = plain.binary_gradient if data["y"].dtype.kind == "f" else plain.class_gradient
    trained = plain.train(layers, gradient, data, weights, batch)
    return Case(data, weights, Answer(trained, _distance(trained, [*weights.values()])), batch)


def _multiply(random: RandomState, scale: float) -> Case:
    x, w = random.standard_normal((2, _scaled(1_000_000, scale)))
    return Case({"x": x}, {"w": w}, Answer([x * w]))


def _relu(random: RandomState, scale: float) -> Case:
    x = random.standard_normal(_scaled(1_000_000, scale))
    return Case({"x": x}, {}, Answer([np.maximum(x, 0)]))


def _matmul(random: RandomState, scale: float) -> Case:
    x, w = (random.standard_normal((rows, 512)) for rows in (_scaled(512, scale), 512))
    return Case({"x": x}, {"w": w}, Answer([x @ w]))


def _logistic(random: RandomState, scale: float) -> Case:
    x = random.standard_normal((_scaled(10_240, scale), 100))
    y = (x @ random.standard_normal((100, 1)) > 0).astype(float)
    return _training([plain.linear], {"x": x, "y": y}, _layers(random, {"0.": (1, 100)}), BATCH)


def _images(random: RandomState, count: int, *shape: int) -> Arrays:
    return {"x": random.standard_normal((count, *shape)), "y": random.randint(10, size=count)}


def _mlp(random: RandomState, scale: float) -> Case:
    batch = _scaled(BATCH, scale)
    weights = _layers(random, {"0.": (128, 784), "2.": (128, 128), "4.": (10, 128)})
    layers: list[plain.Layer] = [plain.linear, plain.relu, plain.linear, plain.relu, plain.linear]
    return _training(layers, _images(random, 10 * batch, 784), weights, batch)


def _lenet(random: RandomState, scale: float) -> Case:
    batch = _scaled(BATCH, scale)
    weights = _layers(
        random, {"0.": (20, 1, 5, 5), "3.": (50, 20, 5, 5), "7.": (500, 800), "9.": (10, 500)}
    )
    block: list[plain.Layer] = [plain.convolution, plain.pool, plain.relu]
    head: list[plain.Layer] = [plain.flatten, plain.linear, plain.relu, plain.linear]
    return _training(2 * block + head, _images(random, batch, 1, 28, 28), weights, batch)


def _bert_layer(random: RandomState, scale: float) -> Case:
    width = plain.HEAD_WIDTH * _scaled(12, min(scale, 1))
    shapes: dict[str, tuple[int, ...]] = {
        "self_attn.in_proj_": (3 * width, width),
        "self_attn.out_proj.": (width, width),
        "linear1.": (4 * width, width),
        "linear2.": (width, 4 * width),
    }
    weights = _layers(random, shapes)
    for norm in ("norm1", "norm2"):
        weights[f"{norm}.weight"] = random.normal(1, 0.1, width)
        weights[f"{norm}.bias"] = random.normal(0, 0.1, width)
    x = random.standard_normal((_scaled(128, scale), width))
    return Case({"x": x}, weights, Answer([plain.encoder_layer(x, weights)]))


def _trees(random: RandomState, scale: float) -> Case:
    x = random.randint(plain.LEVELS, size=(max(_scaled(24_000, scale), 2 * BATCH), 23))
    first, second, third = (x[:, :3] - plain.LEVELS / 2).T
    y = (first * second / 8 + third + random.normal(0, 3, len(x)) > 0).astype(np.int64)
    scores = plain.boosted(x, y)[:BATCH]
    return Case({"x": x, "y": y}, {}, Answer([scores], float(np.linalg.norm(scores))), BATCH)


def _latency(random: RandomState, scale: float) -> Case:
    x = random.standard_normal(1)
    return Case({"x": x}, {}, Answer([x]))


def _throughput(random: RandomState, scale: float) -> Case:
    w = random.standard_normal(_scaled(4_000_000, scale))
    return Case({}, {"w": w}, Answer([w]))


_MAKERS: dict[str, Callable[[RandomState, float], Case]] = {
    "latency": _latency,
    "throughput": _throughput,
    "multiply": _multiply,
    "relu": _relu,
    "matmul": _matmul,
    "logistic": _logistic,
    "mlp": _mlp,
    "lenet": _lenet,
    "bert-layer": _bert_layer,
    "trees": _trees,
}
WORKLOADS = tuple(_MAKERS)


def make(workload: str, scale: float = 1) -> Case:
    """The workload's case: the same at every call, and on every host."""
    return _MAKERS[workload](RandomState(0), scale)
