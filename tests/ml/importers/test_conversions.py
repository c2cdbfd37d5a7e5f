"""Modules that are easy to convert wrongly, through both importers and against PyTorch."""

import json
import math
import warnings
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
import yaml
from support.conversions import Calls, both_importers, converted, exported, original
from support.networks import seeded
from support.runs import encoded, error, every_protocol, run_program
from torch import nn
from torch.nn import functional as F

import mpcnet
from mpcnet import ml
from mpcnet.ml.importers import loading
from mpcnet.ml.importers.blueprint import Clear
from mpcnet.ml.importers.onnx.operators import OPERATORS
from mpcnet.ml.importers.onnx.operators.table import Operator
from mpcnet.ml.importers.pytorch.operations import OPERATIONS

RNG = np.random.default_rng(0)


def floats(values):
    return np.float32(encoded(np.asarray(values, float)))


ROWS, STEPS = floats(RNG.normal(size=(3, 4))), floats(RNG.normal(size=(2, 5, 4)))
INCOMES = floats([[52_000, 1.2e6], [31_000, -4e5]])


def check(importer, module, x, within=1e-3, **options):
    assert error(converted(importer, module.eval(), x, **options), original(module, x)) < within


def text_of(importer, module, x):
    return loading.encode(
        loading.read(exported(module, x) if importer == "onnx" else module).blueprint
    )


def with_weights(layer, weight):
    layer.weight.data = torch.tensor(weight).reshape(layer.weight.shape)
    return layer


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float32", "float64"])
def test_a_branch_on_a_dtype_goes_as_in_pytorch(dtype):
    def forward(_, x):
        x = x[1:].flip(0)
        y = x.float() / 255 if x.dtype == torch.uint8 else x
        marks = [x.dtype.is_floating_point, x.dtype == torch.float64, x.long().dtype == torch.int64]
        return y + sum(2 ** (at + 1) for at, mark in enumerate(marks) if mark)

    check("pytorch", Calls(forward), np.array([9, 0, 128, 255], dtype))


MASKED = {
    "over": lambda s, x: (x.masked_fill(x == 0, -math.inf) / s.t).softmax(-1),
    "times": lambda s, x: (x.masked_fill(x == 0, torch.finfo().min) * (1 / s.t)).softmax(-1),
    "added": lambda s, x: ((x + (x == 0) * torch.finfo().min)[None] / s.t / 2)[0].softmax(-1),
    "buffer": lambda s, x: (torch.cat([x + s.mask, x], -1)[:, :4] / s.t).softmax(-1),
}


@both_importers
@pytest.mark.parametrize("form", MASKED)
@pytest.mark.parametrize("temperature", [0.7, 0.004, 2e6])
def test_a_mask_stays_a_mask_through_products_and_quotients(importer, form, temperature):
    mask = torch.tensor([0, 0.25, -math.inf, -math.inf])
    module = Calls(MASKED[form], t=nn.Parameter(torch.tensor(temperature)), mask=mask)
    check(importer, module, floats([[0.1, 0.2, 0, 0]] * np.array(min(temperature, 1))))


@both_importers
def test_a_mask_lies_beyond_wide_values(importer):
    def forward(s, x):
        masked = x * x + s.mask
        return torch.stack(
            [masked.argmax(-1), (masked < -1e10).sum(-1), (x * x).minimum(-s.mask)[:, 1].long()]
        )

    module = Calls(forward, mask=torch.tensor([0, -math.inf, 0]))
    check(importer, module, floats([[3, 9e4, 5], [7e3, 2e4, 1]]), within=1e-6)


def test_masks_that_are_written_in_place():
    def forward(_, x):
        y = x * 1
        y[:, 0] = -math.inf
        y.masked_fill_(x < 0, -math.inf)
        y /= 1e8
        return y.softmax(-1) + (y == -math.inf)

    check("pytorch", Calls(forward), floats([[1, 2, -1, 3]]))


def centred(x):
    return x - x.mean(-1, keepdim=True)


FORMULAS = {
    "rms": lambda _, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "cast": lambda _, x: x * ((x.double() ** 2).mean(-1, keepdim=True) + 1e-6).rsqrt().float(),
    "power": lambda _, x: ((x * x).mean(dim=-1, keepdim=True) + 1e-6) ** -0.5 * x,
    "length": lambda _, x: x / (x.square().sum(-1, keepdim=True) + 1e-8).sqrt(),
    "layer": lambda _, x: centred(x) / (centred(x).pow(2).mean(-1, keepdim=True) + 1e-6).sqrt(),
    "gain": lambda _, x: (x[:1] > 0) * 1.5 * x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "std": lambda _, x: centred(x) / x.std(-1, keepdim=True) + x / x.std(1, False)[:, None],
    "gelu": lambda _, x: (
        0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3))))
    ),
    "cubed": lambda _, x: 0.5 * x * (1 + (0.797885 * (x + 0.044715 * x * x * x)).tanh()),
    "logistic": lambda _, x: 1 / (1 + torch.exp(-x)) + x / (1 + (-x).exp()),
    "inverse": lambda _, x: x * torch.rsqrt(x * x + 1) + x * (x.abs() + 1).reciprocal(),
}
SPREAD = floats([[2500, 1, -2], [0.001, -0.002, 0.0015], [200, -200, 3], [9e4, -7e4, 0]])


@both_importers
@pytest.mark.parametrize("formula", FORMULAS)
def test_formulas_are_right_for_large_and_small_values(importer, formula):
    check(importer, Calls(FORMULAS[formula]), SPREAD)


@pytest.mark.parametrize("unbiased", [False, True])
def test_a_layer_normalization_by_var(unbiased):
    def forward(s, x):
        root = torch.sqrt(x.var(-1, unbiased=unbiased, keepdim=True) + s.eps)
        return centred(x) / root + s.gain * centred(x) / root

    check("pytorch", model := Calls(forward, eps=1e-6, gain=0.7), SPREAD)
    assert yaml.safe_load(ml.disclosure(model))["numbers"] == [1e-6]


@pytest.mark.slow
def test_a_small_deviation_from_the_newer_exporter():
    model, x = Calls(FORMULAS["std"]).eval(), torch.tensor(SPREAD)
    with warnings.catch_warnings(action="ignore"):
        graph = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
    assert error(converted("as it is", graph, SPREAD), original(model, SPREAD)) < 1e-3


ROOTS = {
    "all": lambda _, x: torch.sqrt(x[1].var() + 1e-5),
    "rows": lambda s, x: torch.sqrt(s.eps + x.var(-1)),
    "buffer": lambda s, x: (x.var(-1, unbiased=False) + s.stored) ** 0.5,
    "negative term": lambda s, x: (x.var(-1) + -s.stored / 8).sqrt(),
    "layer": lambda s, x: centred(x) / torch.sqrt(x.var(-1, keepdim=True) + s.eps),
    "uncentred": lambda _, x: x * torch.rsqrt(x.var(-1).unsqueeze(-1) + 1e-5),
    "inverse": lambda _, x: (x[:3].var(1) + 1e-6) ** -0.5,
    "by hand": lambda _, x: ((centred(x) ** 2).sum(-1) / (x.size(-1) - 1) + 1e-6).sqrt(),
    "length": lambda _, x: (x * x).sum(-1).sqrt() + (x.square().mean(1) + 1e-6).sqrt(),
}
FAINT = floats(np.random.default_rng(1).normal(size=(4, 8)) * [[1], [0.003], [0.004], [3e4]])


def rooted(form):
    return Calls(ROOTS[form], eps=1e-5, stored=torch.tensor(4e-6)).eval()


def check_root(form, result):
    """Within three last places. A layer divides its mean's last place by a root of 0.003."""
    near = 3e-4 if form == "layer" else 3e-6
    np.testing.assert_allclose(result, original(rooted(form), FAINT), 1e-3, near)


@both_importers
@pytest.mark.parametrize("form", ROOTS)
def test_the_root_of_a_small_variance_keeps_its_digits(importer, form):
    check_root(form, converted(importer, rooted(form), FAINT))


@both_importers
def test_roots_of_squares_of_integers_and_of_public_values(importer):
    def forward(_, x):
        grid, lengths = torch.arange(2.0 * x.size(0)).view(-1, 2), torch.zeros(x.size(0))
        lengths[:] = (grid * grid).sum(-1).sqrt() + (grid.var(-1) + 1e-5).sqrt()
        return lengths + (x * x).float().mean(-1).sqrt() + (x * x).float().sum(-1).sqrt()

    check(importer, Calls(forward), np.array([[1, 2], [3, 5], [0, 7]]))


def test_the_root_of_a_variance_keeps_its_term_secret_and_has_a_gradient():
    def program(party):
        x = party.input("x", 0).requires_grad_()
        ml.load(party, "m", 1)(x).sum().backward()
        return x.grad.reveal()

    model, x = rooted("rows"), torch.tensor(FAINT[:3], requires_grad=True)
    model(x).sum().backward()
    result = run_program("emulated", program, [{"x": FAINT[:3]}, {"m": model}]).results[0]
    assert error(result, x.grad.numpy()) < 2e-3
    assert yaml.safe_load(ml.disclosure(model))["numbers"] == []


def roundings(x, divisor):
    quotients = [(x / divisor).floor(), (x / divisor).ceil(), (x / divisor).round()]
    quotients += [(x / divisor).long().float(), (x / divisor + 0.5).clamp(-9, 9).floor()]
    return torch.stack([*quotients, (x / -divisor).abs().floor(), (x * (1 / divisor)).floor()])


def multiples(divisor):
    """Of half the divisor, and values just beside them."""
    exact = np.array([-15, -4, -1, 0, 1, 2, 3, 6, 10, 14, 22, 40]) * (divisor / 2)
    return np.float32(exact + np.array([[0], [-1], [1]]) * max(divisor / 2**16, 2**-12))


@both_importers
@pytest.mark.parametrize("kind", ["written", "attribute"])
@pytest.mark.parametrize("divisor", [3.0, 0.1, 86400.0])
def test_roundings_of_a_quotient_are_right_at_exact_multiples(importer, kind, divisor):
    written = {3.0: lambda x: roundings(x, 3.0), 0.1: lambda x: roundings(x, 0.1)}
    written[86400.0] = lambda x: roundings(x, 86400)
    model = Calls(lambda s, x: written[divisor](x) if kind == "written" else roundings(x, s.by))
    model.by, x = divisor, multiples(divisor)
    np.testing.assert_array_equal(converted(importer, model, x), original(model, x))


@both_importers
def test_whole_division_and_remainders_at_exact_multiples(importer):
    def forward(s, x):
        whole = [x.abs() // 3.0, x.abs() // s.by, (x / s.stored).floor(), (x / x[:1, 5:6]).floor()]
        return torch.stack([*whole, x % 3.0, x % s.by, x % s.stored, (x / 7 + 1).long().float()])

    model = Calls(forward, by=1.5, stored=torch.tensor(3.0))
    x = np.concatenate([multiples(3.0), floats(np.arange(1999998, 1999974, -2)[None])])
    np.testing.assert_array_equal(converted(importer, model, x), original(model, x))


def test_roundings_in_place_and_after_a_branch():
    def forward(s, x):
        y, early = x * 1, x / s.by
        y /= 7
        assert x.dim() == 2
        rows = [early[at].floor() for at in range(x.size(0))]
        return torch.stack([y.add_(1).floor_(), x.div(7).clamp_(min=-9).long(), torch.stack(rows)])

    model, x = Calls(forward, by=7.0), np.tile(multiples(7.0), (2, 1))
    np.testing.assert_array_equal(converted("pytorch", model, x), original(model, x))


def test_a_rounded_quotient_keeps_its_gradient():
    def forward(_, x):
        return (y := x / 3.0) + (y.round() - y).detach()

    def program(party):
        x = party.input("x", 0).requires_grad_()
        ml.load(party, "m", 1)(x).sum().backward()
        return x.grad.reveal()

    result = run_program("emulated", program, [{"x": ROWS}, {"m": Calls(forward)}]).results[0]
    assert error(result, np.full(ROWS.shape, 1 / 3)) < 1e-5


@pytest.mark.slow
@every_protocol
@both_importers
def test_roundings_and_roots_on_every_protocol(importer, setup):
    model, x = Calls(lambda s, x: roundings(x, s.by), by=3.0), multiples(3.0)
    np.testing.assert_array_equal(converted(importer, model, x, setup), original(model, x))
    check_root("layer", converted(importer, rooted("layer"), FAINT, setup))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_roundings_and_roots_from_the_newer_exporter(dynamic):
    def result(model, x):
        sizes = ({0: "rows", 1: "columns"},) if dynamic else None
        with warnings.catch_warnings(action="ignore"):
            made = torch.onnx.export(
                model, (torch.tensor(x),), dynamo=True, verbose=False, dynamic_shapes=sizes
            )
        return converted("as it is", made.model_proto, x)

    model = Calls(lambda _, x: torch.stack([(x / 3.0).trunc(), x // 3.0, x % 3.0])).eval()
    np.testing.assert_array_equal(result(model, x := multiples(3.0)), original(model, x))
    for form in ("all", "layer", "uncentred", "by hand"):
        check_root(form, result(rooted(form), FAINT))


def test_a_formula_whose_operand_changes_is_left_alone():
    def forward(_, x):
        gate = (x := x * 1).sigmoid()
        x += 1
        return x * gate

    check("pytorch", Calls(forward), ROWS)


SMALL = {
    "linear": lambda: nn.Sequential(with_weights(nn.Linear(2, 1), [2.3e-5, -1.4e-6]), nn.Sigmoid()),
    "mixed": lambda: with_weights(nn.Linear(2, 2), [3e-7, 0.0, 0.01, -4.3e-4]),
    "second": lambda: nn.Sequential(
        with_weights(nn.Linear(2, 2), [1.0, 0, 0, 1]),
        nn.ReLU(),
        with_weights(nn.Linear(2, 1), [3e-7, 2e-7]),
    ),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2)), with_weights(nn.Conv1d(1, 1, 2), [2.3e-5, -1.4e-6])
    ),
    "view": lambda: Calls(
        lambda s, x: x * s.w.view(1, -1) + x @ s.v.t(),
        w=nn.Parameter(torch.tensor([3e-7, 1.4e-6])),
        v=torch.eye(2) * 2e-7,
    ),
    "divisor": lambda: Calls(lambda s, x: x / 1e6 / s.w, w=torch.tensor([3e-6, 1.4e-6])),
    "recurrent": lambda: Calls(lambda s, x: s.a(x[None])[0], a=shrunk(nn.GRU(2, 2))),
}


def shrunk(layer):
    layer.weight_ih_l0.data *= 2e-6
    return layer


@both_importers
@pytest.mark.parametrize("kind", SMALL)
def test_small_weights_keep_their_digits(importer, kind):
    check(importer, seeded(SMALL[kind]).float(), INCOMES)


@every_protocol
def test_small_weights_and_masks_on_every_protocol(setup):
    def forward(s, x):
        return (s.a(x).masked_fill(x < 0, -math.inf) * s.t).softmax(-1)

    layer = with_weights(nn.Linear(2, 2), [2.3e-5, -1.4e-6, 0.0, 4e-7])
    check("pytorch", Calls(forward, a=layer, t=0.7), INCOMES, setup=setup)


@both_importers
def test_the_blueprint_does_not_tell_how_small_weights_are(importer):
    small, usual = (with_weights(nn.Linear(2, 1), w) for w in ([2.3e-9, -1.4e-6], [0.5, 3.0]))
    assert text_of(importer, small, INCOMES) == text_of(importer, usual, INCOMES)


def test_a_large_model_has_fine_weights_only_where_its_input_enters():
    model = nn.Sequential(nn.Linear(4, 600), nn.ReLU(), nn.Linear(600, 600), nn.Linear(600, 2))
    assert [x for x in loading.read(model).blueprint.weights() if "second" in x] == [
        f"{at}.weight (second part)" for at in (0, 3)
    ]
    model[2].weight.data *= 1e-5
    with pytest.raises(mpcnet.Error, match=r"'2.weight' is so small|cannot read its model"):
        converted("pytorch", model, ROWS)


@both_importers
def test_a_large_running_variance(importer):
    layer = nn.BatchNorm1d(2)
    layer.running_mean[:], layer.running_var[:] = (
        torch.tensor([5e4, 3e5]),
        torch.tensor([8e8, 4e11]),
    )
    check(importer, layer, INCOMES)


@pytest.mark.parametrize("precision", [12, 24])
def test_a_large_attribute_fills_a_mask_at_any_precision(precision):
    def program(party):
        return ml.load(party, "m", 0)(party.input("x", 0)).reveal()

    def run(fill):
        return run_program("emulated", program, [{"m": masking(fill), "x": x}], precision=precision)

    def masking(fill):
        return Calls(lambda s, x: x.masked_fill(x < 0, s.fill).softmax(-1), fill=fill)

    x = floats([[1, -1, 2]])
    assert error(run(-1e9).results[0], original(masking(-1e9), x)) < 2e-3
    with pytest.raises(mpcnet.Error, match=r"math\.inf|party 0"):
        run(1e16)


def test_a_limit_beyond_all_values_is_cut_back_through_onnx():
    check("onnx", Calls(lambda _, x: x.clamp(-0.5, 1e15)), ROWS)


def test_a_variance_that_rounds_to_zero_is_refused():
    spread = torch.tensor([3e-4, 3e-3, 1, 3e5])
    layer = seeded(lambda: nn.Linear(4, 4)).float()
    model = Calls(lambda s, x: s.a(x / s.variance.sqrt()), a=layer, variance=spread**2)
    assert "gives other results" in str(errors_at_load(model)[1])


@both_importers
@pytest.mark.parametrize("eps", ["written", "attribute"])
def test_a_spelled_out_normalization_by_small_stored_variances(importer, eps):
    def forward(s, x):
        return x / torch.sqrt(s.variance + (1e-6 if eps == "written" else s.eps))

    module = Calls(forward, variance=torch.tensor([4e-7, 1.4e-6, 3e-5, 1]), eps=1.1e-6)
    check(importer, module, floats(ROWS / 100))


def test_a_revealed_state_keeps_small_weights_and_large_variances():
    model = nn.Sequential(with_weights(nn.Linear(2, 1), [2.3e-5, -1.4e-6]), nn.BatchNorm1d(1))
    model[1].running_var[:] = 8e8

    def program(party):
        return {name: x.reveal() for name, x in ml.load(party, "m", 0).state_dict().items()}

    state = run_program("emulated", program, [{"m": model}]).results[0]
    assert state.keys() == model.state_dict().keys()
    np.testing.assert_allclose(state["0.weight"], [[2.3e-5, -1.4e-6]], 1e-6)
    np.testing.assert_allclose(state["1.running_var"], [8e8])


def standardizing(data):
    mean, spread, top = float(data.mean()), data.std(), float(data.max())

    def forward(s, x):
        y = (x - s.mean) / s.statistics["std"] + x.clamp(max=s.config.top) * (1 / top)
        y = y + s.inner(x, mean) / math.sqrt(s.variance) + x / (x.size(0) * s.limits[1])
        y = y + torch.where(x > s.mean, s.limits[0], 0.5) / top + torch.full((1,), spread) / top
        y = y.add(x / top, alpha=mean / top) + x.size(0) * (mean / top) * (x.abs() + 1).rsqrt()
        made = torch.zeros(x.shape)
        made[0] = s.mean
        return y + made / s.statistic() + (x / top).abs() ** (mean / top)

    class Shift(nn.Module):
        def forward(self, x, by):
            return x - by

    class Statistic(nn.Module):
        def forward(self):
            return mean

    numbers = {"mean": mean, "statistics": {"std": spread}, "variance": float(data.var())}
    numbers |= {"config": SimpleNamespace(top=top), "limits": [float(data.min()), top]}
    return Calls(forward, inner=Shift(), statistic=Statistic(), **numbers).eval()


def test_numbers_from_the_owners_data_stay_secret():
    first, second = (standardizing(RNG.normal(mean, 9e3, 20)) for mean in (5e4, 8e4))
    check("pytorch", first, INCOMES)
    assert text_of("pytorch", first, None) == text_of("pytorch", second, None)
    assert yaml.safe_load(ml.disclosure(first))["numbers"] == [0.5]


def test_a_disclosure_has_all_that_the_blueprint_has():
    model = Calls(lambda s, x: F.leaky_relu(x, s.slope) * s.gain + 0.25, slope=0.3, gain=0.7)
    listed = yaml.safe_load(ml.disclosure(model))
    assert listed == {
        "numbers": [0.25, 0.3],
        "blueprint": json.loads(text_of("pytorch", model, None)),
    }


def test_a_numpy_number_may_stand_first_in_a_comparison():
    def forward(s, x):
        return (s.cut < x) + 2 * (s.cut <= x) + 4 * (s.cut > x) + 8 * (s.cut >= x)

    model = Calls(forward, cut=np.float64(0.25))
    result = converted("pytorch", model, floats([0, 0.25, 1]))
    assert result.tolist() == [12, 10, 3]


def test_a_forward_of_too_many_steps_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("mpcnet.ml.importers.pytorch.tracing.MAX_STEPS", 8)
    with pytest.raises(mpcnet.UnsupportedError, match="over 8 steps"):
        loading.read(Calls(lambda _, x: sum(x[at] for at in range(5))))


def test_float_attributes_are_no_part_of_the_state():
    def program(party):
        return list(ml.load(party, "m", 0).state_dict())

    model = Calls(lambda s, x: s.a(x * s.gain), a=nn.Linear(2, 2), gain=0.7)
    assert run_program("emulated", program, [{"m": model}]).results[0] == ["a.weight", "a.bias"]


INDEX = torch.tensor([[2, 0, 1, 1]])
NEW = {
    "lstm": lambda: Calls(
        lambda s, x: s.a(x)[0], a=nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)
    ),
    "state": lambda: Calls(lambda s, x: s.a(x)[1][1][-1], a=nn.LSTM(4, 3)),
    "gru": lambda: Calls(lambda s, x: s.a(x)[0], a=nn.GRU(4, 3, batch_first=True)),
    "rnn": lambda: Calls(lambda s, x: s.a(x)[0], a=nn.RNN(4, 3, nonlinearity="relu")),
    "glu": nn.GLU,
    "conv3d": lambda: nn.Sequential(
        nn.Unflatten(2, (2, 1, 2)), nn.Conv3d(5, 2, (2, 1, 1), padding=1)
    ),
    "angles": lambda: Calls(lambda _, x: torch.sin(100 * x) + x.cos() + torch.atan(x)),
    "scatter": lambda: Calls(
        lambda _, x: x[0].scatter_add(0, INDEX, x[1]).scatter(1, INDEX[:, :3], x[1])
    ),
    "written": lambda: Calls(lambda _, x: written(x)),
}


def written(x):
    y = torch.zeros(2, 5, 4)
    y[:, 1:3] = x[:, :2]
    return y


@both_importers
@pytest.mark.parametrize("kind", NEW)
def test_layers_and_functions(importer, kind):
    check(importer, seeded(NEW[kind]).float(), STEPS)


@both_importers
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(importer, mode):
    check(
        importer,
        seeded(lambda: nn.EmbeddingBag(6, 3, mode=mode)).float(),
        RNG.integers(6, size=(3, 4)),
    )


def test_an_imported_lstm_trains():
    def steps(module, x, optim):
        optimizer = optim.SGD(module.parameters(), lr=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            (module(x) ** 2).mean().backward()
            optimizer.step()
        return module.state_dict()

    def forward(s, x):
        s.lstm.flatten_parameters()
        y, (h, _) = s.lstm(x)
        return s.gru(y, h)[0]

    def program(party):
        state = steps(ml.load(party, "m", 1), party.input("x", 0), ml.optim)
        return {name: x.reveal() for name, x in state.items()}

    model = seeded(lambda: Calls(forward, lstm=nn.LSTM(4, 3), gru=nn.GRU(3, 3))).float()
    ours = run_program("emulated", program, [{"x": STEPS}, {"m": model}]).results[0]
    for name, expected in steps(model, torch.tensor(STEPS), torch.optim).items():
        assert error(ours[name], expected.numpy()) < 1e-4


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.decay = nn.Linear(8, 4), 0.9

    def forward(self, x):
        h, states = torch.zeros(x.size(0), 4), []
        for t in range(x.size(1)):
            h = torch.tanh(self.cell(torch.cat([x[:, t], h], 1))) * self.decay
            states.append(h)
        return torch.stack(states, 1)


def turning():
    class Turn(nn.Module):
        def forward(self, x, turn):
            return x / (turn + 1) if turn else x

    def forward(s, x):
        return sum(s.turn(x[:, at], at) * s.decay**at for at in range(x.size(1)))

    return Calls(forward, turn=Turn(), decay=0.99)


def rows_and_sizes(s, x):
    total = sum(row * at for at, row in enumerate(s.inner(x)))
    return total[: int(x.size(1) * 0.5) + 1] / float(x.size(0)) + (x.size(0) in {1, 2})


def test_loops_over_sizes_are_traced_for_each_call():
    model = seeded(lambda: Calls(rows_and_sizes, inner=Unrolled())).float()
    inputs = [
        floats(RNG.normal(size=shape)) for shape in [(2, 7, 4), (4, 1, 4), (1, 60, 4), (2, 7, 4)]
    ]

    def program(party):
        module = ml.load(party, "m", 1)
        return [module(party.input(str(at), 0)).reveal() for at in range(len(inputs))]

    own = [{str(at): x for at, x in enumerate(inputs)}, {"m": model}]
    for result, x in zip(run_program("replicated", program, own).results[0], inputs, strict=True):
        assert error(result, original(model, x)) < 1e-3


@pytest.mark.slow
def test_a_long_loop_may_give_a_child_its_turn():
    check("pytorch", turning(), floats(RNG.normal(size=(1, 270, 1))))


def test_a_run_with_commitments_takes_no_later_trace():
    def program(party):
        module = ml.load(party, "m", 0)
        party.engine.witness.opened = []
        with pytest.raises(mpcnet.UnsupportedError, match="commitment would not cover"):
            module(party.input("x", 0))

    run_program("emulated", program, [{"m": Unrolled(), "x": STEPS}])


def test_a_later_trace_cannot_hide_children_from_the_limit_on_steps():
    clear = loading.read(Unrolled())
    clear.checked, honest = (), clear.extended

    def extended(*request):
        *children, root = honest(*request).blueprint.parts
        parts = [*children, root.model_copy(update={"children": {}})]
        clear.blueprint = clear.blueprint.model_copy(update={"parts": parts})
        return clear

    def program(party):
        module = loading.share(party, 0, clear if party.id == 0 else None)[1]
        with pytest.raises(mpcnet.ProgramError, match="another model"):
            module(party.input("x", 0))

    clear.extended = extended
    run_program("emulated", program, [{"x": STEPS}])


def test_a_loop_of_a_scripted_module_runs_through_onnx():
    model = seeded(Unrolled).float().eval()
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(model)
    graph = exported(scripted, STEPS[:, :2], dynamic_axes={"x": {0: "n", 1: "t"}})
    assert "Loop" in {node.op_type for node in graph.graph.node}
    assert error(converted("as it is", graph, STEPS), original(model, STEPS)) < 1e-4


def test_a_loop_whose_results_change_their_shape_is_refused():
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        doubling (float[1] x) => (float[?] y, float[?, ?] all) <int64 n = {3}, bool on = {1}> {
            y, all = Loop(n, on, x) <body = turn (int64 t, bool c, float[?] a)
                => (bool d, float[?] b, float[?] kept) {
                    d = Identity(c)  b = Concat<axis = 0>(a, a)  kept = Identity(b)
                }>
        }""")
    with pytest.raises(mpcnet.ShapeError, match="different shapes"):
        converted("as it is", graph, floats([1]))


def wrong(monkeypatch):
    """Make both importers take a cosine for a sine."""
    monkeypatch.setitem(OPERATIONS, "cos", OPERATIONS["sin"])
    monkeypatch.setitem(OPERATORS, "Cos", Operator(OPERATORS["Sin"].function, False, 1))
    return nn.Sequential(nn.Linear(4, 4), Calls(lambda _, x: x.cos()), nn.Linear(4, 2))


def errors_at_load(model, **inputs):
    def program(party):
        try:
            ml.load(party, "model", 1, sample="sample" if inputs else None)
        except mpcnet.Error as refusal:
            return refusal

    return run_program("replicated", program, [{}, {"model": model, **inputs}]).results


@both_importers
def test_a_wrong_conversion_is_refused_at_load_with_its_layer(importer, monkeypatch):
    model = wrong(monkeypatch)
    peer, owner, _ = errors_at_load(exported(model, ROWS) if importer == "onnx" else model)
    assert type(owner) is mpcnet.InputError
    assert ("layer nodes.Cos_0" if importer == "onnx" else "layer 1 (Calls)") in str(owner)
    assert type(peer) is mpcnet.PeerError
    assert "layer" not in str(peer)


@both_importers
def test_bytes_that_wrap_in_the_original_are_refused(importer):
    with pytest.raises(mpcnet.Error, match=r"gives other results|party 1"):
        converted(importer, Calls(lambda _, x: (x - 128).float()), np.uint8([[3, 200, 90, 0]] * 4))


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: torch.log(x + 1e-12),
        lambda _, x: x / (x.flip(1) + 1e-8),
        lambda _, x: x.float().topk(3)[1],
    ],
)
def test_zeros_and_ties_in_made_up_inputs_refuse_no_model(forward):
    check("pytorch", Calls(forward), np.array([[3, 1, 4, 5, 9, 2, 6, 8]]))


def test_the_owner_reads_a_weight_once_to_check_it_and_once_to_share_it():
    class Counting(Clear):
        blueprint, reads = (inner := loading.read(nn.LayerNorm(4))).blueprint, Counter()

        def weight(self, name):
            self.reads[name] += 1
            return self.inner.weight(name)

        def reference(self, *inputs):
            return self.inner.reference(*inputs)

        def copy(self):
            return self.inner.copy()

    inputs = [{"m": Counting(), "rows": ROWS}]
    run_program("emulated", lambda party: bool(ml.load(party, "m", 0, sample="rows")), inputs)
    assert Counting.reads == {"weight": 2, "bias": 2}


def test_a_model_whose_inputs_cannot_be_guessed_is_checked_when_it_is_called(monkeypatch):
    model = Calls(lambda s, x: s.a(x.view(-1, 5, 7, 4)), a=wrong(monkeypatch))
    assert errors_at_load(model) == [None] * 3
    with pytest.raises(mpcnet.Error, match=r"layer a.1 \(Calls\) gives other results|party 1"):
        converted("pytorch", model, np.zeros((1, 140), "f4"))


def test_a_sample_shows_what_rounding_does_to_real_values():
    model = nn.Sequential(Calls(lambda _, x: x * x), Calls(lambda _, x: x / x.sum()))
    assert errors_at_load(model, sample=ROWS) == [None] * 3
    assert "layer 1 (Calls) gives other" in str(errors_at_load(model, sample=ROWS / 2000)[1])
    assert "layer 0 (Calls): " in str(
        errors_at_load(nn.Sequential(Calls(lambda _, x: x**4)), sample=INCOMES)[1]
    )


def test_the_sizes_of_a_sample_stay_with_its_owner():
    def program(party):
        module = ml.load(party, "m", 0, sample="sample")
        module(party.input("x", 0))
        return module._code.forwards, list(module._code.held)

    def told(length):
        inputs = {"m": turning(), "x": STEPS, "sample": np.zeros((1, length, 4), "f4")}
        return run_program("emulated", program, [inputs]).results[1]

    assert told(7) == told(12)
