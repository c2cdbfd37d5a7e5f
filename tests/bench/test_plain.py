"""The NumPy models that results are checked against, themselves against PyTorch."""

import numpy as np
import pytest
import torch
import xgboost
from torch import nn

from mpcnet.bench import cases

MODELS = {
    "logistic": lambda: [nn.Linear(100, 1)],
    "mlp": lambda: [
        *(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    ],
    "lenet": lambda: [
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    ],
}


def loaded(model, case):
    model.double().load_state_dict({k: torch.tensor(v) for k, v in case.weights.items()})
    return model


@pytest.mark.parametrize("workload", MODELS)
def test_training_is_pytorchs(workload):
    case = cases.make(workload, 0.03)
    model = loaded(nn.Sequential(*MODELS[workload]()), case)
    start = nn.utils.parameters_to_vector(model.parameters())
    loss = nn.BCEWithLogitsLoss() if workload == "logistic" else nn.CrossEntropyLoss()
    for x, y in zip(*(torch.tensor(case.data[k]).split(case.batch) for k in "xy"), strict=True):
        model.zero_grad()
        loss(model(x), y).backward()
        for weight in model.parameters():  # `torch.optim` takes seconds to import
            weight.data -= 0.1 * weight.grad
    for ours, theirs in zip(case.answer.arrays, model.parameters(), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-10)
    update = nn.utils.parameters_to_vector(model.parameters()) - start
    assert case.answer.update == pytest.approx(update.norm().item())


def test_the_encoder_layer_is_pytorchs():
    case = cases.make("bert-layer", 0.25)
    layer = nn.TransformerEncoderLayer(192, 3, 768, activation="gelu", layer_norm_eps=1e-12)
    expected = loaded(layer, case).eval()(torch.tensor(case.data["x"]))
    np.testing.assert_allclose(case.answer.arrays[0], expected.detach(), atol=1e-10)


def test_an_output_is_judged_by_its_worst_value():
    answer = cases.Answer([np.zeros(1000), np.ones(2)])
    assert answer.error([np.zeros(1000), np.array([1, 0.75])]) == 0.25
    assert answer.tolerance == 5e-3


def test_training_is_judged_by_its_update_and_not_by_its_weights():
    case = cases.make("lenet", 0.02)
    assert case.answer.error(list(case.weights.values())) == pytest.approx(1)
    assert case.answer.tolerance == 0.15


@pytest.mark.parametrize(
    ("workload", "shape"), [("multiply", (1_500_000,)), ("logistic", (15_360, 100))]
)
def test_scale_multiplies_the_rows(workload, shape):
    assert cases.make(workload, 1.5).data["x"].shape == shape
    assert len(cases.make(workload, 1e-9).data["x"]) == 1


def test_the_boosted_trees_are_xgboosts():
    case = cases.make("trees", 0.2)
    x, y = case.data["x"], case.data["y"]
    model = xgboost.XGBClassifier(
        n_estimators=10, max_depth=4, learning_rate=0.1, base_score=y.mean(), n_jobs=1
    )
    expected = model.fit(x, y).predict(x[: case.batch], output_margin=True)
    np.testing.assert_allclose(case.answer.arrays[0], expected, atol=1e-5)
