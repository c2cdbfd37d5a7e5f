"""Embedding bags, against PyTorch."""

import numpy as np
import pytest
import torch
from support.gradcheck import check, normal
from support.modules import compare
from support.plans import assert_planned_exactly
from support.runs import SETUPS, evaluate, setups

from mpcnet.errors import ProgramError, RangeError, ShapeError, UnsupportedError
from mpcnet.ml import functional as F
from mpcnet.ml import nn

T = torch.nn.functional
MODES = ["sum", "mean", "max"]
TABLE = normal(6, 3)
TABLE[4] = TABLE[0]  # so that maxima have ties
INDICES = np.array([4, 0, 1, 5, 3, 2, 2, 5, 2, 1, 1, 0])
OFFSETS = np.array([0, 0, 5, 7, 7, 11])  # with empty bags, and one of padding alone


@setups(SETUPS, slow=set(SETUPS) - {"replicated", "additive2"})
@pytest.mark.parametrize("mode", MODES)
def test_secret_indices_and_offsets(setup, mode):
    def build(nn):
        return nn.EmbeddingBag(6, 3, mode=mode, padding_idx=2)

    compare(setup, build, lambda layer, *inputs: layer(*inputs), INDICES, OFFSETS)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [None, -4])
@pytest.mark.parametrize("hidden", ["indices", "offsets", "neither"])
def test_public_indices_or_offsets(mode, padding, hidden):
    options = {"mode": mode, "padding_idx": padding}

    def ours(table, indices, offsets):
        indices = indices if hidden == "indices" else INDICES
        return F.embedding_bag(
            indices, table, offsets if hidden == "offsets" else OFFSETS, **options
        )

    def theirs(table, indices, offsets):
        return T.embedding_bag(indices, table, offsets, **options)

    check("emulated", ours, theirs, TABLE, INDICES, OFFSETS, tolerance=1e-5)


@pytest.mark.parametrize(
    ("options", "arrays"),
    [
        *(({"mode": mode}, [INDICES.reshape(3, 4)]) for mode in MODES),
        ({"mode": "max", "include_last_offset": True}, [INDICES, np.r_[OFFSETS, 12]]),
        ({"include_last_offset": True}, [INDICES.reshape(2, 6)]),
        ({"mode": "max"}, [INDICES[:1], np.array([0, 1])]),
        ({"mode": "sum", "padding_idx": 1}, [INDICES, OFFSETS, normal(12)]),
    ],
)
def test_options(options, arrays):
    def build(nn):
        return nn.EmbeddingBag(6, 3, **options)

    compare("emulated", build, lambda layer, *inputs: layer(*inputs), *arrays)


@pytest.mark.parametrize("mode", MODES)
def test_a_pretrained_table_and_no_indices(mode):
    def run(indices, offsets):
        layer = nn.EmbeddingBag.from_pretrained(TABLE, mode=mode)
        return [layer(indices[:, None]), layer(indices[:0], offsets), layer(indices[:0], [0, 0])]

    single, *empty = evaluate("emulated", run, INDICES, OFFSETS[:2])
    np.testing.assert_allclose(single, TABLE[INDICES], atol=1e-6)
    np.testing.assert_array_equal(empty, np.zeros((2, 2, 3)))


@pytest.mark.parametrize("offsets", [[1, 2], [-1, 2], [0, 3, 2], [0, 13]])
def test_bad_offsets_are_refused_whether_secret_or_public(offsets):
    with pytest.raises(RangeError, match="start at 0"):
        evaluate("replicated", lambda x: F.embedding_bag(INDICES, TABLE, x), np.array(offsets))
    with pytest.raises(RangeError, match="start at 0"):
        evaluate("emulated", lambda x: F.embedding_bag(INDICES, x, offsets), TABLE)


def test_a_dry_run_counts_exactly():
    def program(party):
        inputs = party.input("indices", owner=0), party.input("offsets", owner=0)
        result = sum(nn.EmbeddingBag(6, 3, mode=mode)(*inputs) for mode in MODES).sum()
        result.backward()
        result.reveal()

    assert_planned_exactly("replicated", program, [{"indices": INDICES, "offsets": OFFSETS}])


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda x: nn.EmbeddingBag(6, 3, max_norm=1), UnsupportedError, "max_norm"),
        (lambda x: nn.EmbeddingBag(6, 3, sparse=True), UnsupportedError, "sparse"),
        (lambda x: F.embedding_bag(x, TABLE, scale_grad_by_freq=True), UnsupportedError, "by_freq"),
        (lambda x: nn.EmbeddingBag(6, 3, mode="min"), ProgramError, "'min'"),
        (lambda x: F.embedding_bag(x, TABLE), ShapeError, "without offsets"),
        (lambda x: F.embedding_bag(x[None], TABLE, [0]), ShapeError, "with offsets"),
        (lambda x: F.embedding_bag(x, TABLE, [0.0]), UnsupportedError, "integers"),
        (lambda x: F.embedding_bag(x + 1, TABLE, [0]), RangeError, "outside"),
        (lambda x: nn.EmbeddingBag(6, 3)(x, [0], x), UnsupportedError, "mode='sum'"),
        (lambda x: nn.EmbeddingBag(6, 3, mode="sum")(x, [0], x[1:]), ShapeError, "input's shape"),
    ],
)
def test_refusals(function, kind, words):
    with pytest.raises(kind, match=words):
        evaluate("emulated", function, INDICES)
