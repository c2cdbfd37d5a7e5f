"""Programs that diverge, or ask for what does not exist, get an error that says so."""

from functools import partial

import numpy as np
import pytest
from support.runs import evaluate, every_protocol, run_program

import mpcnet

DIVERGENCES = {
    "operation": (lambda x, y: x * y, lambda x, y: x @ y, "multiply.*matmul|matmul.*multiply"),
    "local operation": (lambda x, y: x + y, lambda x, y: x - y, "add.*subtract|subtract.*add"),
    "shape": (lambda x, y: x.sum(), lambda x, y: x[:2].sum(), "sum.*getitem|getitem.*sum"),
    "constant": (lambda x, y: x + 1, lambda x, y: x + 2, "add.*operands differ"),
    "public array": (
        lambda x, y: x + np.eye(3)[0],
        lambda x, y: x + np.eye(3)[1],
        "operands differ",
    ),
    "operand": (lambda x, y: x - y, lambda x, y: y - x, "subtract.*operands differ"),
}


@pytest.mark.parametrize("setup", ["replicated", "additive2"])
@pytest.mark.parametrize("case", DIVERGENCES)
def test_diverging_programs_are_shown_both_operations(setup, case):
    ours, theirs, message = DIVERGENCES[case]

    def program(party):
        x, y = party.input("x", 0), party.input("y", 1)
        return (theirs if party.id == 1 else ours)(x, y).reveal()

    with pytest.raises(mpcnet.DisagreementError, match=message):
        run_program(setup, program, [{"x": np.ones(3)}, {"y": np.ones(3)}])


@every_protocol
def test_parties_that_each_reveal_to_themselves_do_not_hang(setup):
    with pytest.raises(mpcnet.DisagreementError, match=r"reveal to \[\d\].*reveal to \[\d\]"):
        run_program(setup, lambda party: party.input("x", 0).reveal(party.id), [{"x": 1.0}])


@pytest.mark.parametrize("function", [np.arcsinh, np.fft.fft, np.unique, np.linalg.eigvals])
def test_an_unsupported_operation_is_named(function):
    with pytest.raises(mpcnet.UnsupportedError, match=function.__name__):
        evaluate("emulated", function, np.eye(2))


def test_shapes_that_do_not_fit_are_shown():
    with pytest.raises(mpcnet.ShapeError, match=r"multiply \(2,\) \(3,\)"):
        evaluate("replicated", np.multiply, np.ones(2), np.ones(3))


def test_the_users_line_is_found_from_inside_together():
    def function(x):
        return x.engine.together(partial(np.matmul, x, x), partial(np.negative, x))

    with pytest.raises(mpcnet.RangeError, match=r"matmul at test_dispatch\.py"):
        evaluate("emulated", function, [1e6])
