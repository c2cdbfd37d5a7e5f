import re

import pytest
import torch
from support.settings import JOB, write
from torch import nn

from mpcnet.config.job_file import load_job
from mpcnet.config.layers import fit_all
from mpcnet.config.yaml_file import Fault
from mpcnet.errors import ConfigError
from mpcnet.models.architecture import Architecture


@pytest.fixture
def load(tmp_path):
    return lambda layers: load_job(
        write(tmp_path / "job.yaml", f"{JOB}model: {{kind: network, layers: {layers}}}")
    )


@pytest.mark.parametrize(
    "layers",
    [
        "[{Conv2d: {out_channels: 2, kernel_size: 3, padding: same}}, {MaxPool2d: 2}, ReLU]",
        "[conv_2d: {out_channels: 2, kernel_size: [3, 3], padding: 1}, max_pool_2d: 2, relu: ]",
        "[{kind: CONV2D, out_channels: 2, kernel_size: 3, padding: [1, 1], stride: 1},"
        " {type: maxpool2d, kernel_size: 2}, {relu: {}}]",
    ],
)
def test_spellings_mean_the_same(load, layers):
    plain = "[{conv2d: {out_channels: 2, kernel_size: 3, padding: 1}}, {max_pool2d: 2}, relu]"
    assert load(layers).terms() == load(plain).terms()
    assert load(layers).terms() != load(plain.replace("padding: 1", "padding: 2")).terms()


@pytest.mark.parametrize(
    ("layer", "twin"),
    [
        (
            "conv2d: {out_channels: 6, kernel_size: [3, 2], stride: 2, padding: [2, 0], groups: 2}",
            nn.Conv2d(4, 6, (3, 2), 2, (2, 0), groups=2),
        ),
        (
            "conv_transpose2d: {out_channels: 2, kernel_size: 3, stride: 2, output_padding: 1}",
            nn.ConvTranspose2d(4, 2, 3, 2, output_padding=1),
        ),
        ("max_pool2d: {kernel_size: 2, dilation: 3}", nn.MaxPool2d(2, dilation=3)),
        (
            "avg_pool2d: {kernel_size: 2, padding: 1, ceil_mode: true}",
            nn.AvgPool2d(2, padding=1, ceil_mode=True),
        ),
        ("adaptive_avg_pool2d: [2, 3]", nn.AdaptiveAvgPool2d((2, 3))),
        ("layer_norm: [9, 8]", nn.LayerNorm((9, 8))),
        ("linear: {out_features: 3, bias: false}", nn.Linear(8, 3, bias=False)),
        ("flatten: {start_dim: -2}", nn.Flatten(-2)),
        ("unflatten: [2, 2]", nn.Unflatten(1, (2, 2))),
    ],
)
def test_shapes_and_parameters_are_pytorchs(load, layer, twin):
    fit = fit_all(load(f"[{layer}]").model.layers, (4, 9, 8))
    assert fit.shape == twin(torch.zeros(1, 4, 9, 8)).shape[1:]
    assert fit.parameters == sum(p.numel() for p in twin.parameters())


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("[]", "model.layers: must be a list of at least 1"),
        ("[relu, liner: 3]", "layers[1]: unknown layer; did you mean linear?"),
        ("[linear]", "layers[0].out_features: is missing"),
        ("[linear: {out_feature: 3}]", "did you mean out_features?"),
        ("[linear: 0]", "layers[0].out_features: must be at least 1"),
        ("[relu: 3]", "relu takes no value"),
        ("[{linear: 3, relu: }]", "layers[0]: must be one layer"),
        ("[linear: 3, softmax]", "layers[1]: a network ends in logits"),
        ("[max_pool2d: [1, 2, 3]]", "kernel_size: must be a number, or a list of two"),
        ("[conv1d: {out_channels: 1, kernel_size: 2, padding: same}]", "`same` needs stride 1"),
        ("[residual: [relu, dropout: 1]]", "layers[0].body[1].p: must be less than 1"),
        (f"[sequential: &a [{'relu, ' * 600}], sequential: *a]", "limit of 1,000 layers"),
    ],
    ids=lambda value: value[:30],
)
def test_faults(load, layers, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(layers)


@pytest.mark.parametrize(
    ("layers", "form", "key", "message"),
    [
        ("[flatten, linear: 4]", "pixels", (1,), "ends in 4 values, but there are 3 classes"),
        ("[linear: 3]", "pixels", (0,), "put a flatten"),
        ("[relu, max_pool2d: 9]", "pixels", (1,), r"shape \(1, 8, 8\), but its kernel is larger"),
        ("[flatten, max_pool2d: 2]", "pixels", (1,), "needs .channels, height, width"),
        ("[linear: {in_features: 5, out_features: 3}]", "table", (0,), "in_features would be 8"),
        ("[residual: [linear: 3]]", "table", (0,), r"body gives \(3,\) and its shortcut \(8,\)"),
        ("[residual: [unflatten: [3, 3]]]", "table", (0, "body", 0), "does not multiply to 8"),
        ("[linear: 20000, linear: 20000]", "table", (1,), "limit of 250,000,000 parameters"),
        ("[batch_norm1d, linear: 3]", "table", (0,), "a revealed model takes a table's raw"),
    ],
)
def test_a_misfit_is_named_by_its_layer(load, layers, form, key, message):
    job, shape = load(layers), (8,) if form == "table" else (8, 8)
    with pytest.raises(Fault, match=message) as caught:
        Architecture.of(job, form, shape, list("abc")).ends(job)
    assert caught.value.key == ("model", "layers", *key)
