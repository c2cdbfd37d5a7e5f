"""Whole models, exported from PyTorch or built by hand, against onnxruntime and PyTorch."""

import io
import math
import warnings

import numpy as np
import onnx
import pytest
import torch
from support import hub
from support.marks import slow
from support.networks import most_alive
from support.onnx_models import constant, in_clear, in_secret, model_of, node, with_model
from support.runs import error
from torch import nn

import mpcnet.ml
from mpcnet.errors import ProgramError, ShapeError
from mpcnet.ml import functional as F
from mpcnet.ml.importers.deviation import compare
from mpcnet.ml.importers.onnx.reading import read

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(3, 3, 8, 8)).astype(np.float32)
ROWS = RNG.normal(size=(3, 4)).astype(np.float32)
TEXT = {
    "input_ids": RNG.integers(2, 30, (3, 5)),
    "attention_mask": 1 * (np.arange(5) < np.array([[5], [3], [1]])),
}


def export(module, inputs, opset=17, dynamic=True, **options):
    file, examples = io.BytesIO(), tuple(torch.from_numpy(x[:2]) for x in inputs.values())
    axes = {name: {0: "batch"} | {1: "length"} if name in TEXT else {0: "batch"} for name in inputs}
    options |= {"input_names": list(inputs), "dynamic_axes": axes if dynamic else None}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), examples, file, dynamo=False, opset_version=opset, **options
        )
    return onnx.load_from_string(file.getvalue())


def operators(model):
    return [each.op for each in read(model).blueprint.nodes]


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4), nn.SiLU())
        self.up = nn.Sequential(nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.InstanceNorm2d(2))
        self.head = nn.Linear(6, 3)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.norm(self.stem(x).tanh()), 3, 2, ceil_mode=True)
        x = x + self.block(x)
        wide = nn.functional.interpolate(x, scale_factor=2.0, mode="bilinear")
        x = torch.cat([nn.functional.relu6(wide), nn.functional.hardswish(self.up(x))], 1)
        x = nn.functional.adaptive_avg_pool2d(nn.functional.pad(x, (1, 0, 0, 1)), 1)
        return self.head(x.view(x.size(0), -1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(30, 8), nn.Embedding(9, 8)
        self.qkv, self.inner, self.head = nn.Linear(8, 24), nn.Linear(8, 8), nn.Linear(8, 3)
        self.first, self.second = nn.LayerNorm(8, 1e-12), nn.LayerNorm(8, 1e-12)

    def forward(self, ids, mask):
        x = self.first(self.words(ids) + self.places(torch.arange(ids.size(1))))
        q, k, v = (y.view(*ids.shape, 2, 4).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        hidden = (1.0 - mask[:, None, None].float()) * torch.finfo(torch.float32).min
        weights = (q @ k.transpose(-1, -2) / math.sqrt(4) + hidden).softmax(-1)
        x = x + (weights @ v).transpose(1, 2).reshape(x.shape)
        x = self.second(x + nn.functional.gelu(self.inner(x)))
        return self.head(nn.functional.gelu(x[:, 0], approximate="tanh"))


@pytest.mark.parametrize(
    ("setup", "opset"), [("replicated", 11), ("emulated", 20), *slow(("additive2", 20))]
)
@pytest.mark.parametrize(
    ("kind", "inputs"), [(Convolutional, {"x": IMAGES}), (Transformer, TEXT)], ids=["cnn", "text"]
)
def test_an_exported_model(kind, inputs, setup, opset):
    model = export(kind(), inputs, opset)
    (expected,) = in_clear(model, **inputs)
    assert error(in_secret(model, setup, **inputs)[0], expected) < 1e-3
    assert error(read(model).reference(*inputs.values())[""], expected) < 1e-5


def test_spelled_out_layers_become_single_nodes():
    found = operators(export(Transformer(), TEXT, 11))
    assert (found.count("Standardize"), found.count("Gelu")) == (2, 2)
    assert not {"Pow", "Sqrt", "Erf", "Tanh", "ReduceMean"} & set(found)
    assert "Swish" in operators(export(Convolutional(), {"x": IMAGES}))


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda x: nn.functional.layer_norm(x, (4,), eps=1e-12), "Standardize"),
        (lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), "Standardize"),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), "Gelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "Gelu"),
    ],
)
def test_formulas_do_not_overflow(function, fused):
    x = ROWS * np.float32([[3e5], [1], [0.01]])
    model = export(Formula(function), {"x": x}, 13)
    assert fused in operators(model)
    assert error(in_secret(model, x=x)[0], in_clear(model, x=x)[0]) < 5e-4


def test_attention_as_pytorch_exports_it():
    attend = nn.functional.scaled_dot_product_attention
    model = export(Formula(lambda x: attend(x, x, x, x > -1)), {"x": IMAGES})
    assert "IsNaN" in {each.op_type for each in model.graph.node} - set(operators(model))
    assert error(in_secret(model, x=IMAGES)[0], in_clear(model, x=IMAGES)[0]) < 1e-3


def test_a_formula_with_another_constant_is_left_alone():
    model = export(Formula(lambda x: 0.5 * x * (1 + torch.erf(x / 1.5))), {"x": ROWS})
    assert error(in_secret(model, x=ROWS)[0], in_clear(model, x=ROWS)[0]) < 1e-4


@pytest.mark.parametrize("precision", [20, 24])
@pytest.mark.parametrize("far", [-np.inf, -3.4e38, -1e9])
def test_masks(far, precision):
    nodes = [
        constant("far", far),
        node("Where", ["seen", "x", "far"], ["chosen"]),
        node("Softmax", ["chosen"], ["first"]),
        node("Not", ["seen"], ["hidden"]),
        node("Cast", ["hidden"], ["ones"], to=1),
        node("Mul", ["ones", "far"], ["mask"]),
        node("Add", ["x", "mask"], ["sum"]),
        node("Softmax", ["sum"], ["second"]),
    ]
    inputs = {"x": ROWS, "seen": np.tri(3, 4, dtype=bool)}
    model = model_of(nodes, inputs, ["first", "second"])
    expected = torch.from_numpy(np.where(inputs["seen"], ROWS, -np.inf)).softmax(-1).numpy()
    for result in in_secret(model, options={"precision": precision, "guard": True}, **inputs):
        assert error(result, expected) < 1e-4


@pytest.mark.parametrize(("op", "value"), [("Mul", 1e-6), ("Div", 255), ("Div", 3e6), ("Mul", 4e6)])
def test_constant_factors_keep_their_digits(op, value):
    x = ROWS * 1e5
    model = model_of([constant("c", value), node(op, ["x", "c"], ["y"])], {"x": x})
    assert error(in_secret(model, x=x)[0], in_clear(model, x=x)[0]) < 5e-5


@pytest.mark.parametrize("opset", [7, 9, 15])
def test_batch_normalization_with_any_variance(opset):
    variance = np.array([0, 3e-8, 1, 1e10])
    x = (np.rint(ROWS * np.sqrt(variance + 1e-7) * 2**20) / 2**20).astype(np.float32)
    nodes = [node("BatchNormalization", ["x", "w", "b", "m", "v"], ["y"], epsilon=1e-7)]
    weights = {"w": ROWS[0], "b": ROWS[1], "m": np.zeros(4), "v": variance}
    model = model_of(nodes, {"x": x}, opset=opset, **weights)
    (expected,) = in_clear(model, x=x)
    assert error(in_secret(model, x=x)[0], expected) < 1e-4
    assert error(read(model).reference(x)[""], expected) < 1e-5


SCALES = np.array([1, 1, 1.5, 0.6])
KERNEL = RNG.normal(size=(3, 2, 3, 2))


@pytest.mark.parametrize(
    ("op", "opset", "weights", "attributes"),
    [
        ("Softmax", 11, [], {}),
        ("LogSoftmax", 11, [], {"axis": -2}),
        ("Clip", 7, [], {"min": -0.5}),
        ("Pad", 7, [], {"pads": [0, 0, 1, 0, 0, 0, 2, 1], "value": 1.5}),
        ("Slice", 9, [], {"starts": [1, -3], "ends": [99, -1], "axes": [2, 3]}),
        ("Unsqueeze", 11, [], {"axes": [0, -1]}),
        ("ReduceSum", 11, [], {"axes": [1, -1], "keepdims": 0}),
        ("Split", 11, [], {"axis": 2, "split": [3, 5]}),
        ("Split", 13, [], {"axis": 2}),
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 1.5]}),
        ("Upsample", 9, [np.array([1, 1, 2.0, 2])], {"mode": "linear"}),
        ("Resize", 10, [SCALES], {}),
        ("GroupNormalization", 21, [ROWS[:, 0], ROWS[:, 1]], {"num_groups": 3}),
        ("Conv", 11, [KERNEL[:, :1]], {"auto_pad": "SAME_LOWER", "strides": [3, 2], "group": 3}),
        ("Conv", 11, [KERNEL[:, :1]], {"pads": [0, 2, 1, 0], "dilations": [2, 3], "group": 3}),
        ("ConvTranspose", 11, [KERNEL], {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
        ("ConvTranspose", 11, [KERNEL], {"output_shape": [14, 15], "strides": [2, 2]}),
        (
            "ConvTranspose",
            11,
            [KERNEL, ROWS[0, :2]],
            {"pads": [1, 0, 2, 0], "strides": [3, 2], "output_padding": [2, 1]},
        ),
        ("LRN", 13, [], {"size": 3, "alpha": 2.0, "bias": 1.5}),
        ("AveragePool", 11, [], {"kernel_shape": [3, 2], "auto_pad": "VALID", "strides": [2, 3]}),
    ],
)
def test_attributes_and_older_opsets(op, opset, weights, attributes):
    named = {f"w{at}": values for at, values in enumerate(weights)}
    outputs = ["y", "unused"][: 1 + (op == "Split")]
    nodes = [node(op, ["x", *named], outputs, **attributes)]
    model = model_of(nodes, {"x": IMAGES}, opset=opset, **named)
    (expected,) = in_clear(model, x=IMAGES)
    assert error(in_secret(model, x=IMAGES)[0], expected) < 1e-4
    assert error(read(model).reference(IMAGES)[""], expected) < 1e-4


@pytest.mark.parametrize(
    ("kind", "inputs"), [(Convolutional, {"x": IMAGES}), (Transformer, TEXT)], ids=["cnn", "text"]
)
def test_training_follows_pytorch(kind, inputs):
    twin, labels = kind().eval(), np.array([0, 2, 1])
    model = export(twin, inputs, 14, do_constant_folding=False)
    losses = []
    for _ in range(3):
        twin.zero_grad()
        scores = twin(*map(torch.from_numpy, inputs.values()))
        losses.append(nn.functional.cross_entropy(scores, torch.from_numpy(labels)))
        losses[-1].backward()
        for parameter in twin.parameters():
            parameter.data -= 0.2 * parameter.grad

    def train(module, **secrets):
        optimizer, losses = mpcnet.ml.optim.SGD(module.parameters(), lr=0.2), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(module(**secrets), labels))
            losses[-1].backward()
            optimizer.step()
        weights = {name: x.reveal() for name, x in module.named_parameters()}
        return [x.reveal() for x in losses], weights, dict(module.named_buffers()).keys()

    found, weights, buffers = with_model(model, train, inputs=inputs)
    np.testing.assert_allclose(found, [x.item() for x in losses], rtol=2e-3)
    assert weights.keys() == dict(twin.named_parameters()).keys()
    for name, parameter in twin.named_parameters():
        assert error(weights[name], parameter.detach().numpy()) < 2e-3, name
    assert kind is Transformer or {"norm.running_mean", "norm.running_var.rsqrt"} <= buffers


def test_a_graph_for_one_size_of_batch_takes_any():
    twin = Convolutional()
    model = export(twin, {"x": IMAGES}, dynamic=False)
    expected = twin(torch.from_numpy(IMAGES)).detach().numpy()
    assert error(in_secret(model, x=IMAGES)[0], expected) < 1e-3
    assert error(read(model).reference(IMAGES)[""], expected) < 1e-5


def test_text_is_taken_in_one_order():
    nodes = [
        node("Sub", ["token_type_ids", "attention_mask"], ["gap"]),
        node("Mul", ["gap", "input_ids"], ["product"]),
        node("Add", ["product", "position_ids"], ["y"]),
    ]
    ids, mask = TEXT.values()
    names = "token_type_ids", "position_ids", "attention_mask", "input_ids"
    model = model_of(nodes, dict.fromkeys(names, ids))

    def run(module, input_ids, attention_mask):
        for args, options in [((), {}), ((ids,), {"input_ids": ids}), ((ids,), {"mask": mask})]:
            with pytest.raises(ProgramError, match="the model takes input_ids, attention_mask"):
                module(*args, **options)
        with pytest.raises(ShapeError, match=r"input_ids needs shape \(any, 5\), not \(3, 4\)"):
            module(input_ids[:, :4], mask, ids, ids)
        with pytest.raises(ShapeError, match="input_ids needs integers"):
            module(input_ids * 1.0)
        return module(input_ids, attention_mask, 3 * mask).reveal(), module(ids).reveal()

    full, short = with_model(model, run, inputs=TEXT)
    assert read(model).blueprint.use().takes == "text"
    np.testing.assert_array_equal(full, 2 * mask * ids + np.arange(5))
    np.testing.assert_array_equal(short, np.arange(5) - ids)


@pytest.mark.parametrize(
    ("key", "text", "labels"),
    [
        ("names", "{1: 'no', 0: \"it's\", 2: '3'}", ("it's", "no", "3")),
        ("id2label", '{"0": "a", "1": "b", "2": "c"}', ("a", "b", "c")),
        ("Labels", '["a", "b", "c"]', ("a", "b", "c")),
        ("names", "{1: 'a'}", None),
        ("labels", "[[", None),
    ],
)
def test_labels_come_from_the_metadata(key, text, labels):
    model = model_of(
        [node("ReduceSum", ["x"], ["y"], axes=[2, 3], keepdims=0)], {"x": IMAGES}, opset=11
    )
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["batch", 3]))
    onnx.helper.set_model_props(model, {key: text})
    gives = "classes" if labels else "unknown"
    assert read(model).blueprint.use() == ("images", gives, labels, (3, 8, 8))


def test_probabilities_are_scores():
    model = model_of([node("Softmax", ["x"], ["y"])], {"x": ROWS})
    assert read(model).blueprint.use() == ("values", "scores", None, (4,))


def test_layers_have_costs_and_references():
    model = export(Transformer(), TEXT, 11)
    clear = read(model)

    def run(module, **secrets):
        return compare(module, clear, *secrets.values())

    rows = {row["name"]: row for row in with_model(model, run, inputs=TEXT)}
    assert {"", "nodes.Standardize_1", "nodes.Softmax_0", "nodes.Gelu_0"} <= rows.keys()
    assert max(row["absolute_error"] for row in rows.values()) < 2e-3
    model = export(Convolutional(), {"x": IMAGES})
    costs = with_model(model, lambda module: mpcnet.ml.summary(module, IMAGES), "replicated")
    assert costs.layers["nodes.Conv_0"]["shape"] == (3, 4, 8, 8)
    assert costs.layers["nodes.MaxPool_0"]["rounds"] > 0


def test_values_are_freed_after_their_last_use():
    nodes = [node("Neg", [f"v{at}"], [f"v{at + 1}"]) for at in range(9)]
    model = model_of(nodes, {"v0": ROWS}, ["v9"])
    assert with_model(model, lambda module, v0: most_alive(module, v0), inputs={"v0": ROWS}) == 1


class Logits(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, mask=None):
        return (self.inner(x) if mask is None else self.inner(x, attention_mask=mask)).logits


@pytest.mark.slow
@pytest.mark.parametrize("opset", [11, 13, 17, 20, "the new exporter"])
@pytest.mark.parametrize("family", hub.FAMILIES)
def test_an_export_of_transformers(family, opset, tmp_path):
    inner = hub.make(family, use_cache=False)
    if opset in (11, 13) and family != "resnet":
        inner.set_attn_implementation("eager")
    pixels = {"x": np.tile(IMAGES, (2, 2))}
    inputs, outer = pixels if family in hub.PREPROCESSORS else TEXT, Logits(inner).eval()
    if isinstance(opset, int):
        model = export(outer, inputs, opset)
    else:
        model, examples = tmp_path / "model.onnx", [torch.tensor(x[:2]) for x in inputs.values()]
        axes = [{0: "batch", 1: "length"} if name in TEXT else {0: "batch"} for name in inputs]
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                outer, tuple(examples), model, input_names=list(inputs), dynamic_shapes=axes
            )
    assert error(in_secret(model, "replicated", **inputs)[0], in_clear(model, **inputs)[0]) < 5e-3


@pytest.mark.slow
def test_minilm():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.enable_padding(length=16)
    texts = tokenizer.encode_batch(["The patient has had a fever since Monday.", "Good news!"])
    inputs = {
        "input_ids": np.array([text.ids for text in texts]),
        "attention_mask": np.array([text.attention_mask for text in texts]),
        "token_type_ids": np.array([text.type_ids for text in texts]),
    }
    path = hf_hub_download(name, "onnx/model.onnx")
    (result,), (expected,) = in_secret(path, "replicated", **inputs), in_clear(path, **inputs)
    assert np.abs(result - expected).max() < 0.05
    assert np.abs(result - expected).mean() < 0.002
