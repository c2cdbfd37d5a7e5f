"""A backward pass makes no comparison again, and recording leaves a value's rounds nearly alone."""

import warnings

import numpy as np
import pytest
from support.gradcheck import normal
from support.runs import cost, evaluate

from mpcnet.ml.functions import activations as F

X = np.exp(normal(3, 4))

# name: function, rounds that recording adds, rounds of the backward pass
CASES = {
    "abs": (abs, 0, 2),
    "clip": (lambda x: x.clip(0, 1), 0, 2),
    "clip on one side": (lambda x: x.clip(0), 0, 1),
    "maximum": (lambda x: np.maximum(x, x[::-1]), 0, 2),
    "leaky_relu": (F.leaky_relu, 0, 2),
    "three pieces": (lambda x: F.sigmoid(x, approximate="three_piece"), 0, 2),
    "five pieces": (lambda x: F.sigmoid(x, approximate="five_piece"), 0, 2),
    "gelu": (F.gelu, 0, 1),
    "silu": (F.silu, 0, 1),
    "softplus": (F.softplus, 0, 1),
    "tanh": (F.tanh, 0, 2),
    "exp": (np.exp, 0, 1),
    "log": (np.log, 2, 1),
    "sqrt": (np.sqrt, 1, 1),
    "divide": (lambda x: 2 / x, 2, 3),
    "softmax": (F.softmax, 0, 3),
    "log_softmax": (F.log_softmax, 1, 1),
    "normalize": (F.normalize, 0, 4),
    "sort": (np.sort, 0, 3),
    "floor": (np.floor, 0, 0),
    "lookup": (lambda x: x[(x[0] > 1).astype(int)], 0, 1),
}


@pytest.mark.parametrize("case", CASES)
def test_rounds(case):
    function, *expected = CASES[case]

    def backward(x):
        result = function(x.requires_grad_())
        result.backward(np.ones(result.shape))

    plain, recorded, both = (
        cost("replicated", body, X)[0]
        for body in (function, lambda x: function(x.requires_grad_()), backward)
    )
    assert [recorded - plain, both - recorded] == expected


@pytest.mark.parametrize("case", CASES)
def test_recording_changes_no_value_and_no_warning(case):
    sizes = np.geomspace(1e-5, 10 if case == "exp" else 2e6, 20)
    x = np.concatenate([sizes, -sizes, [0, 1]]).reshape(2, 21)

    def outcome(wanted):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function = CASES[case][0]
            result = evaluate(
                "emulated", lambda x: function(x.requires_grad_(wanted)), x, rounding="nearest"
            )
        return result.tolist(), {str(warning.message) for warning in caught}

    assert outcome(True) == outcome(False)
