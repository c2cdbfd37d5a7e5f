"""Convolutions and their gradients, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as reference
from support.gradcheck import check, normal
from support.runs import cost, error, evaluate, every_protocol, secure_protocols
from support.twins import losses_of_both

from mpcnet.errors import RangeError, ShapeError, UnsupportedError
from mpcnet.ml import functional, nn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

# the function, the shapes of its input, weight and bias, and its options
CASES = [
    ("conv2d", [(2, 3, 7, 6), (4, 3, 5, 5), (4,)], {"padding": 2}),
    ("conv2d", [(3, 4, 9, 8), (6, 2, 3, 2)], {"stride": (2, 3), "padding": (0, 2), "groups": 2}),
    ("conv2d", [(1, 2, 8, 7), (3, 2, 2, 4), (3,)], {"padding": "same", "dilation": (3, 1)}),
    ("conv2d", [(5, 6, 4), (2, 5, 1, 1), (2,)], {"padding": "valid", "stride": 2}),
    ("conv2d", [(2, 5, 7, 7), (5, 1, 3, 3)], {"stride": 2, "padding": 1, "groups": 5}),
    ("conv2d", [(2, 3, 5, 6), (6, 1, 2, 3), (6,)], {"dilation": 2, "padding": 4, "groups": 3}),
    ("conv1d", [(2, 3, 11), (5, 3, 4), (5,)], {"stride": 3, "padding": 2, "dilation": 2}),
    ("conv1d", [(4, 9), (2, 2, 2), (2,)], {"padding": "same", "groups": 2}),
    ("conv_transpose2d", [(2, 3, 4, 5), (3, 2, 3, 2), (2,)], {}),
    (
        "conv_transpose2d",
        [(2, 4, 3, 5), (4, 3, 3, 4), (6,)],
        {"stride": (3, 2), "padding": (1, 2), "output_padding": (2, 1), "groups": 2},
    ),
    ("conv_transpose2d", [(3, 4, 3), (3, 1, 2, 3)], {"dilation": 2, "stride": 2, "groups": 3}),
    ("conv_transpose1d", [(2, 3, 5), (3, 2, 3), (2,)], {"dilation": 3, "output_padding": 2}),
]


def both(name, **options):
    return [
        lambda *arrays, module=module: getattr(module, name)(*arrays, **options)
        for module in (functional, reference)
    ]


@every_protocol
@pytest.mark.parametrize(("name", "shapes", "options"), CASES, ids=str)
def test_values_and_gradients(setup, name, shapes, options):
    check(setup, *both(name, **options), *(normal(*shape) for shape in shapes), tolerance=1e-4)


@every_protocol
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_either_operand_may_be_public(setup, name):
    x, w, b = normal(2, 3, 6, 5), normal(3, 3, 3, 2), normal(3)
    ours, theirs = both(name, stride=2, padding=1)
    tx, tw, tb = map(torch.tensor, (x, w, b))
    check(setup, lambda x: ours(x, w, b), lambda x: theirs(x, tw, tb), x, tolerance=1e-4)
    check(setup, lambda w, b: ours(x, w, b), lambda w, b: theirs(tx, w, b), w, b, tolerance=1e-4)


def test_padding_may_differ_between_the_sides():
    check(
        "emulated",
        lambda x, w: functional.conv2d(x, w, stride=2, padding=((0, 1), (3, 2))),
        lambda x, w: reference.conv2d(reference.pad(x, (3, 2, 0, 1)), w, stride=2),
        normal(2, 2, 6, 5),
        normal(3, 2, 3, 3),
    )


@every_protocol
def test_integers_are_exact(setup):
    x, w = (np.rint(900 * normal(*shape)).astype(int) for shape in [(2, 3, 5, 4), (2, 3, 2, 2)])
    expected = reference.conv2d(torch.tensor(x), torch.tensor(w)).numpy()
    np.testing.assert_array_equal(evaluate(setup, functional.conv2d, x, w), expected, strict=True)


@every_protocol
def test_an_empty_batch(setup):
    check(setup, *both("conv2d"), np.zeros((0, 2, 4, 4)), normal(3, 2, 2, 2), normal(3))


@pytest.mark.parametrize(("setup", "guard"), [("emulated", False), ("replicated", True)])
def test_a_sum_out_of_range_is_found(setup, guard):
    x, w = np.full((1, 1, 3, 3), 700.0), np.full((1, 1, 3, 3), 700.0)
    assert evaluate(setup, functional.conv2d, x, w[..., :2, :2], guard=guard).max() == 4 * 700**2
    with pytest.raises(RangeError):
        evaluate(setup, functional.conv2d, 2 * x, 2 * w, guard=guard)  # a nearer sum may be right


@secure_protocols
def test_traffic_follows_the_arrays_and_not_the_windows(setup):
    """It is that of a matrix product with operands and a result of the same sizes."""
    found = cost(setup, both("conv2d", padding=2)[0], normal(4, 1, 8, 8), normal(3, 1, 5, 5))
    rounds, sent = cost(setup, np.matmul, normal(256, 1), normal(1, 3))
    assert found[0] == rounds
    more_weights = 2 * 8 * (75 - 3) * (setup == "additive2")
    assert abs(found[1] - sent - more_weights) <= 64  # an order for the dealer is longer


def test_no_gradient_is_computed_for_an_input_that_needs_none():
    def step(x, w, *leaves):
        for leaf in leaves:
            leaf.requires_grad_()
        functional.conv2d(x, w).backward(np.ones((8, 2, 6, 6)))

    x, w = normal(8, 4, 8, 8), normal(2, 4, 3, 3)
    forward = cost("replicated", functional.conv2d, x, w)[1]
    weights = cost("replicated", lambda x, w: step(x, w, w), x, w)[1]
    assert weights - forward < 40 * w.size
    assert cost("replicated", lambda x, w: step(x, w, x, w), x, w)[1] - weights > 24 * x.size


MODULES = [
    ("Conv2d", (4, 6, (3, 2)), {"stride": 2, "padding": 1, "groups": 2}, (2, 4, 6, 5)),
    ("Conv2d", (2, 3, 3), {"padding": (2, 1), "padding_mode": "reflect"}, (2, 2, 4, 5)),
    ("Conv2d", (2, 3, 4), {"padding": "same", "padding_mode": "circular"}, (2, 4, 5)),
    ("Conv1d", (3, 2, 3), {"padding": 3, "padding_mode": "replicate", "bias": False}, (2, 3, 7)),
    ("ConvTranspose2d", (4, 6, 3, 2, 1, 1, 2), {"dilation": (1, 2)}, (2, 4, 3, 4)),
    ("ConvTranspose1d", (2, 3, 4), {"stride": 3}, (2, 2, 5)),
]


@pytest.mark.parametrize(("name", "args", "options", "shape"), MODULES, ids=str)
def test_modules(name, args, options, shape):
    torch.manual_seed(0)
    twin = getattr(torch.nn, name)(*args, **options).double()

    def ours(x):
        module = getattr(nn, name)(*args, **options)
        module.load_state_dict({key: value.numpy() for key, value in twin.state_dict().items()})
        return module(x)

    check("replicated", ours, twin, normal(*shape))


def test_output_size_chooses_the_output_padding():
    def function(x):
        module = nn.ConvTranspose2d(1, 2, 3, stride=3, padding=1)
        with pytest.raises(ShapeError, match="10 to 12"):
            module(x, output_size=(13, 8))
        return module(x, output_size=(1, 2, 12, 8)), module.weight, module.bias

    x = normal(1, 1, 4, 3)
    result, *parameters = evaluate("emulated", function, x)
    expected = reference.conv_transpose2d(*map(torch.tensor, (x, *parameters)), 3, 1, (2, 1))
    assert error(result, expected.numpy()) < 1e-5


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_parameters_start_as_in_pytorch(name):
    twin = getattr(torch.nn, name)(64, 256, (2, 3), groups=4)
    found = evaluate(
        "replicated",
        lambda _: list(getattr(nn, name)(64, 256, (2, 3), groups=4).parameters()),
        np.zeros(1),
    )
    for ours, theirs in zip(found, twin.parameters(), strict=True):
        assert ours.shape == theirs.shape
        bound = twin.weight.abs().max().item()
        assert 0.75 * bound < min(ours.max(), -ours.min()) < 1.01 * bound


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: functional.conv2d(x[0, 0], w), r"\(batch, channels, height, width\)"),
        (lambda x, w: functional.conv2d(x, w[0]), "weight of 4 axes"),
        (lambda x, w: functional.conv2d(x[:, :3], w), "needs 4 channels"),
        (lambda x, w: functional.conv2d(x, w, groups=4), "into 4 groups"),
        (lambda x, w: functional.conv2d(x, w, np.ones(1)), r"bias must have shape \(6,\)"),
        (lambda x, w: functional.conv2d(x, w, dilation=3), "larger than the input"),
        (lambda x, w: functional.conv2d(x, w, stride=0), "stride must be"),
        (lambda x, w: functional.conv2d(x, w, stride=(1, 1, 1)), "stride must be"),
        (lambda x, w: functional.conv2d(x, w, dilation=1.5), "dilation must be"),
        (lambda x, w: functional.conv2d(x, w, padding=-1), "padding must be"),
        (lambda x, w: functional.conv2d(x, w, padding=(1, 1, 1, 1)), "does not fit 2 axes"),
        (lambda x, w: functional.conv2d(x, w, padding="full"), "'same', 'valid'"),
        (lambda x, w: functional.conv2d(x, w, padding="same", stride=2), "stride of 1"),
        (lambda x, w: functional.conv_transpose2d(x, w), "needs 6 channels"),
        (lambda x, w: functional.conv_transpose2d(x, w[:4], padding=4), "leaves nothing"),
        (lambda x, w: functional.conv_transpose2d(x, w[:4], output_padding=1), "below its stride"),
        (lambda x, w: nn.Conv2d(4, 6, 3, groups=4), "must divide"),
        (lambda x, w: nn.Conv1d(4, 6, (3, 3)), "kernel_size must be"),
    ],
)
def test_bad_arguments_are_named(function, message):
    with pytest.raises(ShapeError, match=message):
        evaluate("emulated", function, normal(2, 4, 5, 5), normal(6, 4, 3, 3))


def test_an_unknown_padding_mode_is_named():
    with pytest.raises(UnsupportedError, match="reflect"):
        nn.Conv2d(1, 1, 1, padding_mode="mirror")


class TorchResidual(torch.nn.Module):
    def __init__(self, body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = body, shortcut or torch.nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def resnet(nn, residual):
    def unit(*args, **options):
        return [nn.Conv2d(*args, bias=False, **options), nn.BatchNorm2d(args[1])]

    def body(inputs, outputs, stride):
        first, second = unit(inputs, outputs, 3, stride, 1), unit(outputs, outputs, 3, 1, 1)
        return nn.Sequential(*first, nn.ReLU(), *second)

    return nn.Sequential(
        *unit(1, 4, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        residual(body(4, 4, 1)),
        nn.ReLU(),
        residual(body(4, 6, 2), nn.Sequential(*unit(4, 6, 1, stride=2))),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6, 3),
    )


def test_a_small_resnet_learns_as_in_pytorch():
    torch.manual_seed(0)
    labels = np.arange(12) % 3
    ours, theirs = losses_of_both(
        "replicated",
        lambda: resnet(nn, nn.Residual),
        resnet(torch.nn, TorchResidual),
        lambda model, x, y: functional.cross_entropy(model(x), y),
        lambda model, x, y: reference.cross_entropy(model(x), y),
        normal(12, 1, 9, 9) + 2 * normal(3, 1, 9, 9)[labels],
        labels,
        steps=6,
        lr=0.2,
    )
    assert theirs[-1] < 0.7 * theirs[0]
    np.testing.assert_allclose(ours, theirs, rtol=0.02)
