"""Activation modules, against PyTorch."""

import pytest
import torch
from support.gradcheck import check, normal
from support.modules import compare
from support.runs import evaluate, every_protocol

from mpcnet.errors import ShapeError
from mpcnet.ml import nn


@every_protocol
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ReLU", ()),
        ("LeakyReLU", (0.2,)),
        ("GELU", ("tanh",)),
        ("SiLU", ()),
        ("Tanh", ()),
        ("Sigmoid", ()),
        ("Softmax", (1,)),
        ("LogSoftmax", (0,)),
        ("Square", ()),
    ],
)
def test_values_and_gradients(setup, name, arguments):
    theirs = torch.square if name == "Square" else getattr(torch.nn, name)(*arguments)
    check(setup, getattr(nn, name)(*arguments), theirs, 2 * normal(2, 3, 5), tolerance=2e-3)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda nn: nn.ELU(0.5), (7,)),
        (lambda nn: nn.SELU(), (7,)),
        (lambda nn: nn.Mish(), (7,)),
        (lambda nn: nn.GLU(1), (3, 4, 2)),
        (lambda nn: nn.PReLU(), ()),
        (lambda nn: nn.PReLU(3), (2, 3, 4)),
        (lambda nn: nn.PixelShuffle(2), (2, 8, 3, 2)),
    ],
)
def test_further_layers(build, shape):
    compare("emulated", build, lambda layer, x: layer(x), 2 * normal(*shape))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (nn.GLU, "even size"),
        (lambda: nn.PReLU(2), "3 channels"),
        (lambda: nn.PixelShuffle(2), "of 4"),
    ],
)
def test_shapes_that_do_not_fit(build, words):
    with pytest.raises(ShapeError, match=words):
        evaluate("emulated", lambda x: build()(x), normal(2, 3, 3))
