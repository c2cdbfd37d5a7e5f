"""Writing and adding at public indices, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from support.gradcheck import check, normal
from support.plans import assert_planned_exactly
from support.runs import cost, evaluate, every_protocol

from mpcnet.errors import RangeError, ShapeError, UnsupportedError
from mpcnet.ml import functional as F

X, Y = normal(3, 4), normal(3, 5)
DISTINCT, REPEATED = np.array([[2, 0, 1], [1, 2, 0]]), np.array([[2, 0, 2], [2, 1, 1]])


@every_protocol
@pytest.mark.parametrize("dim", [0, -1])
def test_values_and_gradients(setup, dim):
    def ours(x, y):
        return F.scatter(x, dim, DISTINCT, y) + 2 * F.scatter(x, dim, REPEATED, y, reduce="add")

    def theirs(x, y):
        written = x.scatter(dim, torch.tensor(DISTINCT), y)
        return written + 2 * x.scatter_add(dim, torch.tensor(REPEATED), y)

    check(setup, ours, theirs, X, Y[:2, :3], tolerance=0)


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("reduce", [{}, {"reduce": "add"}])
def test_a_secret_index(dim, reduce):
    ours = evaluate(
        "replicated", lambda x, at, y: F.scatter(x, dim, at, y, **reduce), X, REPEATED, Y
    )
    function = torch.scatter_add if reduce else torch.scatter
    expected = function(torch.tensor(X), dim, torch.tensor(REPEATED), torch.tensor(Y))
    np.testing.assert_array_equal(ours, expected)


def test_numbers_public_inputs_and_larger_sources():
    def ours(x, y):
        ones = F.scatter(x, 1, REPEATED, 1.5, reduce="add")
        return [ones, F.scatter(x, 0, REPEATED, -2), F.scatter(X, 1, REPEATED, y)]

    x, index = torch.tensor(X), torch.tensor(REPEATED)
    expected = [x.scatter(1, index, 1.5, reduce="add"), x.scatter(0, index, -2)]
    expected.append(x.scatter(1, index, torch.tensor(Y)))
    np.testing.assert_array_equal(evaluate("emulated", ours, X, Y), torch.stack(expected))


def test_only_the_last_write_to_a_place_has_a_gradient():
    """PyTorch gives one to every write, so the expected values come from a loop."""

    def ours(x, y):
        (x := x.copy())[[1, 0, 1]] = y
        return x

    def theirs(x, y):
        x = x.clone()
        for place, row in zip([1, 0, 1], y, strict=True):
            x[place] = row
        return x

    check("emulated", ours, theirs, X, Y[:, :4], tolerance=0)


@pytest.mark.parametrize(
    "index", [[0, -1, 0], (slice(None), [3, 3]), ([0, 0], [1, 1]), X > 0, 1, []]
)
def test_add_at(index):
    def add(x, y):
        whole, counts = x.copy(), (x * 4).astype(int)
        np.add.at(whole[::-1], index, y[0, 0])
        np.add.at(counts, index, 3)
        return [whole, counts]

    np.testing.assert_array_equal(evaluate("emulated", add, X, Y), add(X, Y))


def test_nothing_is_sent_and_a_dry_run_agrees():
    assert cost("replicated", lambda x: F.scatter(x, 0, REPEATED, x, reduce="add"), X) == (0, 0)

    def program(party):
        x = party.input("x", owner=0).requires_grad_()
        result = F.scatter(x, 0, np.zeros(x.shape, int), x, reduce="add")
        (result * result).sum().backward()
        x.grad.reveal()

    assert_planned_exactly("replicated", program, [{"x": normal(70, 70)}])


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda x: F.scatter(x, 0, REPEATED, x, reduce="multiply"), UnsupportedError, "multiply"),
        (lambda x: F.scatter(x, 0, REPEATED / 2, x), UnsupportedError, "integers"),
        (lambda x: F.scatter(x, 0, -REPEATED, x), RangeError, "outside 0 to 2"),
        (lambda x: F.scatter(x, 0, REPEATED, x[:1]), ShapeError, "source of shape"),
        (lambda x: F.scatter(x, 2, REPEATED, x), ShapeError, "axis 2"),
        (lambda x: np.add.at(x, x[0].astype(int), 1), UnsupportedError, "secret index"),
        (lambda x: np.add.at(x.astype(int), [0], 0.5), UnsupportedError, "float64 values"),
        (lambda x: np.add.at(np.zeros(3), [0], x[0, 0]), UnsupportedError, "secret tensor"),
        (lambda x: np.maximum.at(x, [0], 1), UnsupportedError, "maximum.at"),
    ],
)
def test_refusals(function, kind, words):
    with pytest.raises(kind, match=words):
        evaluate("emulated", function, X)
