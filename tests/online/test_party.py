"""A party's inputs, phases and random tensors."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special
from support.accuracy import true_bounds  # noqa: F401
from support.runs import SETUPS, evaluate, every_protocol, every_setup, run_program, setups

from mpcnet.errors import (
    ConfigError,
    DisagreementError,
    InputError,
    IntegrityError,
    PeerError,
    ProgramError,
    RangeError,
    ShapeError,
)

COUNT = 20_000
# Each limit below is passed by chance less than once in 1e11 runs.
KS = np.sqrt(np.log(2 / 1e-11) / (2 * COUNT))  # the Dvoretzky-Kiefer-Wolfowitz inequality
SIGMAS = 7.5


def draw(setup, function, **options):
    return run_program(setup, lambda party: function(party.random).reveal(), **options).results[0]


def distance_from_uniform(values):
    return np.abs(np.sort(values) - (np.arange(len(values)) + 0.5) / len(values)).max()


@every_setup
def test_inputs_keep_their_values_and_kinds(setup):
    arrays = np.array([1.5, -2e6]), np.array([[2**62 - 1, -3]]), np.array(True), np.ones((0, 2))
    for result, array in zip(evaluate(setup, lambda *x: x, *arrays), arrays, strict=True):
        np.testing.assert_array_equal(result, array, strict=True)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ([1.0, np.nan], r"NaN or infinite at index \[1\]"),
        ([[np.inf]], r"NaN or infinite at index \[0, 0\]"),
        (-np.inf, "NaN or infinite"),
        (np.array([7654321.0], np.float32), "beyond ±2,097,152.*a larger `bound`"),
        (np.array([0, 7.654321e-8]), "so small.*`bound`"),
        (np.array([7.654321e-5]), "so small.*`bound`"),
        ([2**62], "beyond"),
        (np.array([2**64 - 1], np.uint64), "beyond"),
        ([[1], [7654321, 3]], "not a rectangular array"),
        (["7654321"], "not a rectangular array"),
        ([1j], "real numbers"),
        (np.ma.array([1.0], mask=[True]), "masked entries"),
        (np.zeros((1,) * 17), "over the limit"),
        (Path("table.json"), "must be a .npy, .* .xlsx or .parquet"),
    ],
)
def test_bad_inputs_are_refused_without_their_values(value, words):
    with pytest.raises(InputError, match=words) as caught:
        evaluate("replicated", lambda x: x, value)
    assert "7654321" not in str(caught.value)


def shared(values, bound, setup="emulated", **options):
    def program(party):
        x = party.input("x", 0, bound=bound)
        return x.reveal(), x.precise.scale, x.precise.bound

    return run_program(setup, program, [{"x": np.array(values)}], **options).results[0]


@setups(["emulated", "replicated", "additive2", "fantastic4"], slow=[])
def test_a_bound_sets_the_scale_and_the_top(setup):
    for values, bound, scale, top in [
        ([1e12, -0.5], 10**12, 20, 10**12 << 20),
        ([0.5, -1], np.float32(1), 20, 1 << 20),
        ([2**-20, -(2**-39)], 2**-20, 39, 1 << 19),
        ([0.0], None, 20, 2**41 - 1),
        ([2**-19], None, 20, 2**41 - 1),
        ([-100, 7], 100.5, 0, 100),
        ([-1, 1], 1, 0, 2),
        (np.array([5], np.int8), 1e6, 0, 128),
        ([True], 5, 0, 1),
    ]:
        found, *form = shared(values, bound, setup)
        assert (found.tolist(), form) == (list(values), [scale, top])
    assert shared(np.float32([0.1]), 0.1, setup)[0] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("values", "bound", "words"),
    [
        ([0, -7654321.0], 1e6, r"beyond its `bound` of 1e\+06 at index \[1\]"),
        ([7654321], 100, "beyond its `bound` of 100"),
        ([np.nan], 1, "NaN or infinite"),
        ([7.654321e-11], 1e-3, "so small.*`bound`"),
    ],
)
def test_the_owner_holds_an_input_to_its_bound(values, bound, words):
    with pytest.raises(InputError, match=words) as caught:
        shared(values, bound)
    assert "654321" not in str(caught.value)


@pytest.mark.parametrize(
    "bound", [True, np.True_, "1", [1], 1j, np.nan, np.inf, 0, -1, 1e-13, 1.1e12, 10**400]
)
def test_bad_bounds(bound):
    with pytest.raises(ConfigError, match="the `bound` of input 'x' must be"):
        shared([0.0], bound)


def test_a_bound_must_fit_the_precision():
    with pytest.raises(ConfigError, match="lower `precision`"):
        shared([0.0], 1e12, precision=24)


@pytest.mark.parametrize("other", [None, 1.0000001])
def test_parties_must_agree_on_a_bound(other):
    def program(party):
        return party.input("x", 0, bound=other if party.id == 1 else 1).reveal()

    with pytest.raises(DisagreementError):
        run_program("replicated", program, [{"x": np.zeros(2)}])


def test_unknown_names_and_owners():
    with pytest.raises(InputError, match="this party has: 'y'"):
        run_program("emulated", lambda party: party.input("x", owner=0), [{"y": 1}])
    with pytest.raises(ConfigError, match="computing parties"):
        run_program("additive2", lambda party: party.input("x", owner=2))


def test_a_phase_keeps_its_error_when_a_peer_has_stopped_for_the_same():
    def stopped():
        raise PeerError("party 1 stopped", 1)

    def program(party):
        with party.phase("load"):
            party.engine.channel.flush = stopped
            raise IntegrityError("party 2 has lied")

    with pytest.raises(IntegrityError, match="party 2 has lied"):
        run_program("emulated", program)


def test_repeated_phases_add_up():
    def program(party):
        x = party.input("x", owner=0)
        for name in ("once", "twice", "twice"):
            with party.phase(name):
                x * x
        return party.phases

    phases = run_program("replicated", program, [{"x": np.ones(100)}]).results[0]
    assert (phases["once"]["rounds"], phases["twice"]["rounds"]) == (1, 2)
    assert phases["twice"]["bytes_sent"] == 2 * phases["once"]["bytes_sent"]


@every_protocol
def test_uniform(setup):
    values = (draw(setup, lambda random: random.uniform(-3, 5, COUNT)) + 3) / 8
    assert 0 <= values.min() < 0.002
    assert 0.998 < values.max() <= 1
    assert abs(values.mean() - 0.5) < SIGMAS * np.sqrt(1 / 12 / COUNT)
    assert abs(values.var() - 1 / 12) < SIGMAS * np.sqrt(1 / 180 / COUNT)
    assert distance_from_uniform(values) < KS


@every_protocol
def test_normal(setup):
    values = (draw(setup, lambda random: random.normal(10, 0.5, COUNT), guard=True) - 10) / 0.5
    assert abs(values.mean()) < SIGMAS / np.sqrt(COUNT)
    assert abs(np.mean(values**2) - 1) < SIGMAS * np.sqrt(2 / COUNT)
    assert abs(np.mean(values[1:] * values[:-1])) < SIGMAS / np.sqrt(COUNT)
    assert distance_from_uniform(special.ndtr(values)) < KS
    for side in (values, -values):
        assert 50 <= (side > 2.5).sum() <= 215  # 124 are expected
        assert side.max() > 3


@every_protocol
def test_bernoulli(setup):
    rates = np.array([0, 1e-17, 0.01, 1 / 3, 0.5, 0.9, 1])
    values = draw(setup, lambda random: random.bernoulli(rates, (COUNT, 7)))
    assert values.dtype == bool
    assert (np.abs(values.mean(0) - rates) <= SIGMAS * np.sqrt(rates * (1 - rates) / COUNT)).all()


@setups(SETUPS, slow=["additive5", "ot3"])
@pytest.mark.parametrize("name", ["uniform", "normal", "bernoulli"])
def test_draws_are_fresh_and_nothing_is_opened(setup, name):
    def program(party):
        draws = [getattr(party.random, name)(size=100) for _ in range(2)]
        assert not party.revealed
        return [tensor.reveal() for tensor in draws]

    draws = [x for _ in range(2) for x in run_program(setup, program).results[0]]
    assert len({x.tobytes() for x in draws}) == 4


@pytest.mark.parametrize("options", [{"precision": 12}, {"precision": 24}, {"rounding": "nearest"}])
def test_random_under_other_options(options):
    values = draw(
        "replicated", lambda r: np.stack([r.normal(size=COUNT), r.uniform(size=COUNT)]), **options
    )
    assert distance_from_uniform(special.ndtr(values[0])) < KS + 2**-12
    assert distance_from_uniform(values[1]) < KS + 2**-12


@every_protocol
def test_random_shapes(setup):
    for name in ("uniform", "normal", "bernoulli"):
        for size, shape in ((None, ()), ((), ()), (3, (3,)), ((2, 0), (2, 0))):
            assert draw(setup, lambda r, n=name, s=size: getattr(r, n)(size=s)).shape == shape
    assert draw(setup, lambda random: random.normal([1, 2], 0)).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda random: random.uniform(1, 0), ProgramError),
        (lambda random: random.normal(0, -1), ProgramError),
        (lambda random: random.bernoulli(1.5), ProgramError),
        (lambda random: random.bernoulli(np.nan), RangeError),
        (lambda random: random.uniform(0, np.inf), RangeError),
        (lambda random: random.uniform(size=-1), ShapeError),
        (lambda random: random.uniform(size=2.5), ShapeError),
        (lambda random: random.normal([0, 1], size=3), ShapeError),
    ],
)
def test_bad_random_parameters(function, kind):
    with pytest.raises(kind):
        draw("emulated", function)


def test_parties_must_agree_on_a_rate():
    with pytest.raises(DisagreementError):
        run_program("replicated", lambda party: party.random.bernoulli(party.id / 4, 9).reveal())


def test_a_pytorch_parameter_is_an_input():
    weight = torch.nn.Parameter(torch.tensor([1.5, -2]))
    assert evaluate("emulated", lambda x: x, weight).tolist() == [1.5, -2]
