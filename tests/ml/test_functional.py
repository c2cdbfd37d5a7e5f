"""`mpcnet.ml.functional` against PyTorch."""

import numpy as np
import pytest
import torch
from support.accuracy import every_run, same_on_every_protocol, true_bounds  # noqa: F401
from support.runs import cost, encoded, error, evaluate, every_protocol

from mpcnet.errors import ProgramError, ShapeError
from mpcnet.ml import functional as F


def both(name, **options):
    """The function of that name, from mpcnet for secrets and from PyTorch for arrays."""

    def function(*arguments):
        if not isinstance(arguments[0], np.ndarray):
            return getattr(F, name)(*arguments, **options)
        theirs = getattr(torch.nn.functional, name, None) or getattr(torch, name)
        extra = {"compute_mode": "donot_use_mm_for_euclid_dist"} if name == "cdist" else {}
        tensors = (torch.tensor(x, dtype=torch.float64) for x in arguments)
        return theirs(*tensors, **options, **extra).numpy()

    return function


# name, options, error in units, further error
ACTIVATIONS = [
    ("relu", {}, 0, 0),
    ("leaky_relu", {}, 4, 4e-6),
    ("sigmoid", {}, 2, 4e-6),
    ("logsigmoid", {}, 2, 5e-6),
    ("tanh", {}, 2, 7e-6),
    ("softplus", {}, 2, 5e-6),
    ("softplus", {"beta": 2.5, "threshold": 3}, 8, 1e-5),
    ("gelu", {}, 1, 2e-4),
    ("gelu", {"approximate": "tanh"}, 1, 2e-4),
    ("silu", {}, 2, 2e-5),
]
FUNCTIONS = [both(name, **options) for name, options, _, _ in ACTIVATIONS]


@every_run
@pytest.mark.parametrize(("name", "options", "units", "extra"), ACTIVATIONS)
def test_activations(run, name, options, units, extra):
    x = run.sweep()
    x = x[np.abs(x - 1.2) > 0.01]  # where the threshold of softplus makes a jump
    result = run.check(both(name, **options), x, units=units, extra=extra)
    if name == "gelu":
        assert np.abs(result[x == 0]).max() <= max(run.unit, 2**-22)  # a series' noise
        beyond = np.abs(x) > 4.1
        np.testing.assert_array_equal(result[beyond], np.maximum(x[beyond], 0))
    if name == "softplus":
        assert result.min() == 0


@every_protocol
def test_integers_wide_values_and_odd_shapes(setup):
    for x in (np.array([-(2**40), -1, 0, 2, 2**40]), np.array(0.5), np.ones((0, 2))):
        results = evaluate(setup, lambda x: [function(x) for function in FUNCTIONS], x)
        assert error(np.array(results), np.array([function(x) for function in FUNCTIONS])) < 2e-4


@every_run
def test_cheap_sigmoids(run):
    x = run.sweep()
    three, five = run(
        lambda x: [F.sigmoid(x, approximate=f"{n}_piece") for n in ("three", "five")], x
    )
    np.testing.assert_array_equal(three, np.clip(x + 0.5, 0, 1))
    lines = [1e-4, 0.02776 * x + 0.145, 0.17 * x + 0.5, 0.02776 * x + 0.855]
    assert error(five, np.select([x < -5, x < -2.5, x < 2.5, x < 5], lines, 0.9999)) < 2 * run.unit
    assert error(three, both("sigmoid")(x)) < 0.38
    assert error(five, both("sigmoid")(x)) < 0.065 + 2 * run.unit


def test_in_place():
    def program(x):
        assert F.relu(x, inplace=True) is x
        return x

    assert evaluate("emulated", program, np.array([-1.0, 2.0])).tolist() == [0, 2]


def vectors(run, seed):
    """Rows whose sizes go from a unit to near the end of the range."""
    values = np.random.default_rng(seed).normal(size=(60, 9)).clip(-3, 3)
    values = run.held(values * np.geomspace(run.unit, run.limit / 4, 60)[:, None])
    values[0] = 0
    return values


@every_run
def test_directions_of_vectors_of_any_length(run):
    x, y = vectors(run, 0), vectors(run, 1)[::-1].copy()
    for options in ({}, {"p": 1}, {"p": np.inf}, {"eps": 0.5}):
        run.check(both("normalize", **options), x, units=8, extra=5e-5)
    run.check(both("cosine_similarity"), x, y, units=16, extra=1e-4)


@every_run
def test_distances_of_any_size(run):
    x, y = vectors(run, 0), vectors(run, 1)
    run.check(both("pairwise_distance", eps=0), x, y, units=2, extra=1e-5)
    near = np.concatenate([x, x + 3 * run.unit, y])[::3]
    run.check(both("cdist"), x, near, units=2, extra=1e-5)


@every_protocol
@pytest.mark.parametrize(
    ("name", "options", "shapes"),
    [
        ("softmax", {"dim": 1}, [(2, 3, 4)]),
        ("log_softmax", {"dim": -1}, [(2, 3, 4)]),
        ("logsumexp", {"dim": (0, 1), "keepdim": True}, [(2, 3, 4)]),
        ("normalize", {"dim": 0, "p": 3}, [(3, 4)]),
        ("normalize", {}, [(0, 4)]),
        ("pairwise_distance", {"p": 1, "keepdim": True}, [(3, 4), (4,)]),
        ("pairwise_distance", {}, [(4,), (4,)]),
        ("cosine_similarity", {"dim": -1}, [(3, 1, 4), (2, 4)]),
        ("cosine_similarity", {}, [(2, 3, 4), (2, 1, 4)]),
        ("cosine_similarity", {"dim": 0}, [(4,), (4,)]),
        ("cdist", {}, [(2, 3, 4), (5, 4)]),
        ("cdist", {}, [(0, 4), (5, 4)]),
        ("cdist", {"p": 1}, [(2, 3, 4), (2, 5, 4)]),
        ("binary_cross_entropy_with_logits", {}, [(3, 4), (3, 4)]),
        ("binary_cross_entropy_with_logits", {"reduction": "none"}, [(5,), (5,)]),
    ],
)
def test_pytorchs_arguments(setup, name, options, shapes):
    rng = np.random.default_rng(0)
    arrays = [encoded(rng.normal(size=shape)) for shape in shapes]
    function = both(name, **options)
    assert error(evaluate(setup, function, *arrays), function(*arrays)) < 5e-5


@every_protocol
def test_one_hot(setup):
    classes = np.array([[2, 0], [4, 1]])
    result = evaluate(setup, lambda x: F.one_hot(x, 5), classes)
    np.testing.assert_array_equal(result, torch.nn.functional.one_hot(torch.tensor(classes), 5))


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda x: F.gelu(x, "fast"), ProgramError, "approximate must be"),
        (lambda x: F.sigmoid(x, approximate="two"), ProgramError, "approximate must be"),
        (F.softmax, ShapeError, "dim="),
        (F.one_hot, ShapeError, "num_classes"),
        (lambda x: F.cdist(x, x[..., :1]), ShapeError, "equal length"),
        (lambda x: F.binary_cross_entropy_with_logits(x, x[0]), ShapeError, "targets"),
    ],
)
def test_refusals(function, kind, words):
    with pytest.raises(kind, match=words):
        evaluate("emulated", function, np.ones((2, 2, 2)))


def test_nearest_is_the_same_everywhere():
    x = encoded(np.linspace(-6, 6, 100)).reshape(10, 10)
    same_on_every_protocol(lambda x: [F.normalize(x), F.cdist(x, x), *(f(x) for f in FUNCTIONS)], x)


@pytest.mark.parametrize(
    ("function", "rounds", "size"),
    [
        (F.gelu, 13, 320),
        (F.sigmoid, 14, 550),
        (lambda x: F.sigmoid(x, approximate="three_piece"), 7, 125),
        (lambda x: F.sigmoid(x, approximate="five_piece"), 9, 200),
    ],
)
def test_cost(function, rounds, size):
    taken, sent = cost("replicated", function, np.ones(6400))
    assert taken <= rounds
    assert sent <= size * 6400
