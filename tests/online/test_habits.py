import json
import pickle

import numpy as np
import pytest
import torch
from support.numpy_cases import inspect

from mpcnet.errors import UnsupportedError

X = np.array([[1.5, 0, -2.5], [3, 4, 5]])


@pytest.mark.parametrize(
    "habit",
    [
        lambda x: x.long().float(),
        lambda x: x.int().double().half(),
        lambda x: x.bool().long(),
        lambda x: x.to(torch.int32),
        lambda x: x.to("cpu", torch.bool).to(torch.bfloat16).float(),
        lambda x: x.to(torch.device("cpu")).to(device="cpu", dtype=torch.long),
        lambda x: x.to(x > 0).type_as(x),
        lambda x: x.t().contiguous().cpu().view(x.size(0), -1) / x.size(-1) * 3,
        lambda x: x.view(x.numel()).view_as(x) + x.dim() + x[0].expand_as(x).reshape(x.size()),
    ],
)
def test_a_habit_gives_pytorchs_result(habit):
    def check(x):
        found, wanted = habit(x).reveal(), habit(torch.tensor(X)).numpy()
        np.testing.assert_allclose(found, wanted, 0, 1e-5)
        assert found.dtype.kind == wanted.dtype.kind

    inspect(check, X)


def test_size_is_still_numpys_number():
    def check(x):
        assert (x.size, x.size + 1, json.dumps(x.size), f"{x.size}") == (6, 7, "6", "6")
        assert type(pickle.loads(pickle.dumps(x.size))) is type(x.numel()) is int
        assert (x * x.size).reveal().tolist() == (X * 6).tolist()

    inspect(check, X)


def test_a_conversion_to_floats_keeps_the_gradient():
    def check(x):
        x.requires_grad_().float().to(np.float32).sum().backward()
        assert x.grad.reveal().tolist() == [[1] * 3] * 2

    inspect(check, X)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("item", "x.reveal().item()"), ("tolist", "x.reveal().tolist()"), ("numpy", "x.reveal(),")],
)
def test_a_value_in_the_clear_is_refused_with_what_to_write(name, advice):
    def check(x):
        with pytest.raises(UnsupportedError) as refusal:
            getattr(x.detach().cpu(), name)()
        assert f"write {advice}" in str(refusal.value)

    inspect(check, X)
