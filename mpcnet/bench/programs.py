"""The workloads on secret tensors, written as a user would write them.

Each takes freshly shared inputs, builds its model, and returns the function that is timed.
"""

from collections.abc import Callable, Mapping

from mpcnet.bench.plain import HEAD_WIDTH, LEARNING_RATE, NORM_EPSILON, TREE_DEPTH, TREES
from mpcnet.ml import GradientBoostingClassifier, nn, no_grad, optim
from mpcnet.ml import functional as F
from mpcnet.online import Tensor

Tensors = Mapping[str, Tensor]
Work = Callable[[], list[Tensor]]


def _multiply(data: Tensors, weights: Tensors, batch: int) -> Work:
    return lambda: [data["x"] * weights["w"]]


def _relu(data: Tensors, weights: Tensors, batch: int) -> Work:
    return lambda: [F.relu(data["x"])]


def _matmul(data: Tensors, weights: Tensors, batch: int) -> Work:
    return lambda: [data["x"] @ weights["w"]]


def _epoch(model: nn.Module, loss: nn.Module, data: Tensors, weights: Tensors, batch: int) -> Work:
    model.load_state_dict(weights)
    optimizer = optim.SGD(model.parameters(), lr=LEARNING_RATE)
    x, y = data["x"], data["y"]

    def work() -> list[Tensor]:
        for row in range(0, len(x), batch):
            optimizer.zero_grad()
            loss(model(x[row : row + batch]), y[row : row + batch]).backward()
            optimizer.step()
        return list(model.parameters())

    return work


def _logistic(data: Tensors, weights: Tensors, batch: int) -> Work:
    return _epoch(nn.Sequential(nn.Linear(100, 1)), nn.BCEWithLogitsLoss(), data, weights, batch)


def _mlp(data: Tensors, weights: Tensors, batch: int) -> Work:
    model = nn.Sequential(
        nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    return _epoch(model, nn.CrossEntropyLoss(), data, weights, batch)


def _lenet(data: Tensors, weights: Tensors, batch: int) -> Work:
    model = nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    )
    return _epoch(model, nn.CrossEntropyLoss(), data, weights, batch)


def _bert_layer(data: Tensors, weights: Tensors, batch: int) -> Work:
    width = data["x"].shape[-1]
    layer = nn.TransformerEncoderLayer(
        width, width // HEAD_WIDTH, 4 * width, activation="gelu", layer_norm_eps=NORM_EPSILON
    )
    layer.eval().load_state_dict(weights)

    def work() -> list[Tensor]:
        with no_grad():
            return [layer(data["x"])]

    return work


def _trees(data: Tensors, weights: Tensors, batch: int) -> Work:
    model = GradientBoostingClassifier(
        n_estimators=TREES, max_depth=TREE_DEPTH, learning_rate=LEARNING_RATE, min_child_weight=1
    )
    return lambda: [model.fit(data["x"], data["y"]).decision_function(data["x"][:batch])]


PROGRAMS: dict[str, Callable[[Tensors, Tensors, int], Work]] = {
    "multiply": _multiply,
    "relu": _relu,
    "matmul": _matmul,
    "logistic": _logistic,
    "mlp": _mlp,
    "lenet": _lenet,
    "bert-layer": _bert_layer,
    "trees": _trees,
}
