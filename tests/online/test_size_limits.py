"""Shapes that a peer declares are refused before anything is allocated for them."""

import tracemalloc

import numpy as np
import pytest
from support.memory import run_in_memory
from support.runs import evaluate

from mpcnet.errors import OutOfMemoryError, ShapeError
from mpcnet.kernels import memory
from mpcnet.ml import functional
from mpcnet.online import Party
from mpcnet.online.protocols.emulated import Emulated


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 10**9)
    monkeypatch.setattr(memory, "_credit", 0)


def test_an_input_within_the_limit_and_beyond_the_memory():
    def owner(channel):
        Party(channel, Emulated(channel), {})
        channel.note("input 'x' of party 0")
        channel.publish(["float64", [2**31]])

    tracemalloc.start()
    with pytest.raises(OutOfMemoryError, match=r"an input needs about 68,753 MB .* 1,000 MB are"):
        run_in_memory([owner, lambda channel: Party(channel, Emulated(channel), {}).input("x", 0)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.parametrize(
    "product",
    [
        lambda x: x @ x.T,
        lambda x: x * x.T,
        lambda x: x @ np.ones((1, len(x))),
        lambda x: functional.conv2d(x[None, None, :1], x[None, None, :1], padding=len(x) // 2),
    ],
    ids=["matmul", "broadcast", "public", "convolution"],
)
def test_a_product_beyond_the_memory_or_the_limit(product):
    with pytest.raises(OutOfMemoryError, match="a product needs about"):
        evaluate("emulated", product, np.ones((10_000, 1)))
    with pytest.raises(ShapeError, match="over the limit of 2,147,483,648 elements"):
        evaluate("emulated", product, np.ones((50_000, 1)))
