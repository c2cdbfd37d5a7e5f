"""Layers with three spatial axes, against PyTorch."""

import numpy as np
import pytest
import torch
from support.gradcheck import check, normal
from support.modules import compare
from support.plans import assert_planned_exactly
from support.runs import SETUPS, cost, evaluate, setups

from mpcnet.errors import ShapeError
from mpcnet.ml import functional as F
from mpcnet.ml import nn


def once(layer, x):
    return layer(x)


def network(nn):
    layers = nn.Conv3d(2, 3, 2, padding=1), nn.BatchNorm3d(3), nn.MaxPool3d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1))


@setups(SETUPS, slow=set(SETUPS) - {"replicated", "additive2"})
def test_a_network(setup):
    compare(setup, network, once, normal(2, 2, 3, 2, 3))


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.Conv3d(4, 6, (3, 2, 1), (2, 1, 2), (2, 0, 1), (2, 1, 1), 2),
        lambda nn: nn.Conv3d(4, 4, 3, padding="same", groups=4, bias=False),
        lambda nn: nn.Conv3d(4, 2, (5, 1, 2), padding="valid"),
        lambda nn: nn.Conv3d(4, 2, 2, padding=(2, 1, 0), padding_mode="reflect"),
        lambda nn: nn.Conv3d(4, 2, 2, 2, 1, padding_mode="circular"),
        lambda nn: nn.MaxPool3d((3, 2, 2), 2, (1, 0, 1), ceil_mode=True),
        lambda nn: nn.AvgPool3d((3, 2, 2), 2, 1, True, False),
        lambda nn: nn.AvgPool3d(2, divisor_override=3),
        lambda nn: nn.AdaptiveAvgPool3d((3, None, 2)),
        lambda nn: nn.InstanceNorm3d(4, affine=True),
    ],
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_options(build, batch):
    compare("emulated", build, once, normal(*batch, 4, 5, 4, 3))


def test_a_public_input_or_weight():
    x, w = normal(2, 2, 3, 3, 3), normal(3, 2, 2, 2, 2)

    def both(conv3d, constant):
        return lambda a, b: conv3d(a, constant(w), padding=1) + conv3d(constant(x), b, padding=1)

    check("emulated", both(F.conv3d, np.array), both(torch.conv3d, torch.tensor), x, w)


def test_the_result_is_truncated_once():
    volume = cost("replicated", F.conv3d, normal(2, 3, 6, 6), normal(4, 2, 3, 3, 3))
    assert volume == cost("replicated", F.conv2d, normal(6, 6, 6), normal(4, 6, 3, 3))


def test_dropout_takes_whole_channels():
    kept = evaluate("emulated", nn.Dropout3d(), np.ones((8, 8, 2, 2, 2))).reshape(64, 8)
    assert set(kept.sum(1)) == {0, 16}


def test_a_dry_run_counts_exactly():
    def program(party):
        result = network(nn)(party.input("x", owner=0).requires_grad_()).sum()
        result.backward()
        result.reveal()

    assert_planned_exactly("replicated", program, [{"x": normal(2, 2, 11, 10, 10)}])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: nn.Conv3d(2, 2, 1)(x[0]), "depth, height, width"),
        (lambda x: nn.Conv3d(2, 2, (4, 1, 1))(x), "larger than the input"),
        (lambda x: nn.Conv3d(3, 2, 1)(x), "needs 3 channels"),
        (lambda x: nn.BatchNorm3d(2)(x), "5 axes"),
    ],
)
def test_refusals(function, words):
    with pytest.raises(ShapeError, match=words):
        evaluate("emulated", function, normal(2, 3, 3, 3))
