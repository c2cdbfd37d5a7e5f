"""Overflow is never silent: what is found, when it is checked, and what the error says."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from support.plans import assert_planned_exactly
from support.runs import (
    context_of,
    cost,
    encoded,
    error,
    evaluate,
    run_program,
    secure_protocols,
    setups,
)
from support.workers import OnWorkers

import mpcnet
from mpcnet.ml import functional as F
from mpcnet.ml import nn, optim
from mpcnet.online import fixed
from mpcnet.online.guard import guard
from mpcnet.online.party import share_array

everywhere = setups(["replicated", "additive2", "fantastic4", "ot2"], slow=["ot2"])

OVERFLOWS = {
    "multiply": (lambda x, y: x * y * y, [3.0, 900_000], [2.0, 900_001]),
    "a product that wraps to 0": (lambda x, y: x * y * y, [2.0**20], [2.0**12]),
    "matmul": (lambda x, y: x @ y, np.full(3000, 300.0), np.full(3000, 30.0)),
    "a matmul that wraps to 0": (lambda x, y: x @ y, *np.full((2, 1024), 2.0**20)),
    "integers": (lambda x, y: x * y, [2**32], [2**32]),
    "integers just out of range": (lambda x, y: x * y, [2**31], [2**31]),
    "integer sums": (lambda x, y: x + y, [2**62 - 1], [5]),
    "a sum that wraps to 0": (lambda x, y: (x * y).sum(), *np.full((2, 16), 2.0**20)),
    "an integer made a float": (lambda x, y: x + y, [2**50], [0.5]),
    "a public factor": (lambda x, y: x * 1e9 + y, [1e6], [0.0]),
    "public integers that wrap to 0": (lambda x, y: x * [1, 2**40], [5, 2**24], [0]),
    "a public matrix": (lambda x, y: x @ np.full((2, 2), 2**40), [2**23, 2**23], [0]),
    "a quotient": (lambda x, y: x * x / y, [1e6], [0.01]),
    "exp": (lambda x, y: np.exp(x) * y, [40.0], [0.0]),
}


@pytest.mark.parametrize("case", OVERFLOWS)
def test_emulated_names_the_operation_and_the_line(case):
    function, *arrays = OVERFLOWS[case]
    with pytest.raises(mpcnet.RangeError, match=r"^\w+ at test_guard.py:\d+: a \w+ is beyond"):
        evaluate("emulated", function, *arrays)


@everywhere
@pytest.mark.parametrize("case", OVERFLOWS)
def test_the_guard_catches_every_overflow(setup, case):
    function, *arrays = OVERFLOWS[case]
    with pytest.raises(mpcnet.RangeError, match="the guard found"):
        evaluate(setup, lambda x, y: function(x, y) > 0, *arrays)


def correlation(a, b):
    return ((a - a.mean()) * (b - b.mean())).mean() / (a.std() * b.std())


@everywhere
def test_products_of_salaries_are_right(setup):
    def program(a, b, c):
        centred = (a - a.mean()) * (b - b.mean())
        picks = np.argmax(a * b), (a * b > 2e9).sum()
        return [c * c, centred.mean(), correlation(a, b), np.tanh(a * b / 1e10), *picks]

    rng = np.random.default_rng(0)
    a = encoded(rng.normal(50_000, 12_000, 100))
    arrays = a, encoded(0.6 * a + rng.normal(20_000, 9_000, 100)), np.array(3000.0)
    results = evaluate(setup, program, *arrays)
    assert results[0] == 9_000_000
    assert max(map(error, results, program(*arrays))) < 1e-4
    with pytest.raises(mpcnet.RangeError, match="`range: wide`"):
        evaluate(setup, np.matmul, *arrays[:2])
    assert error(evaluate(setup, np.matmul, *arrays[:2], range="wide"), a @ arrays[1]) < 1e-12
    with pytest.raises(mpcnet.RangeError, match="`bound`"):
        evaluate(setup, lambda a, b: a * b * a * b > 0, *arrays[:2])


@secure_protocols
def test_a_sum_needs_only_its_result_to_fit(setup):
    x, y = np.ones((2, 5000))
    x[:3], y[:3] = [2e6, -2e6, 1e6], [2e6, 2e6, 1e6]
    total, running = evaluate(setup, lambda x, y: ((x * y).sum(), np.cumsum(x * y)), x, y)
    assert total == 1e12 + 4997
    assert np.array_equal(running, np.cumsum(x * y))


@secure_protocols
def test_integers_are_exact_up_to_the_capacity(setup):
    x, y = np.array([2**31 - 1, 1 - 2**62, 0]), np.array([2**31 + 1, 1, 2**62 - 1])
    assert np.array_equal(evaluate(setup, lambda x, y: x * y + 0 * x, x, y), x * y)


@secure_protocols
def test_the_guard_opens_one_bit_to_all_and_on_failure_nothing_else(setup):
    def program(party):
        x = party.input("x", 0)
        with pytest.raises(mpcnet.RangeError):
            (x * x * x).reveal(0)
        with pytest.raises(mpcnet.RangeError):  # catching the error does not clear it
            x.reveal(0)
        raise StopIteration(party.revealed)

    with pytest.raises(StopIteration) as stop:
        run_program(setup, program, [{"x": [1.0, 50_000.0]}])
    assert [(entry["what"], entry["shape"], entry["times"]) for entry in stop.value.value] == [
        ("whether any value left the range", [], 1)
    ]


@pytest.mark.parametrize("delay", range(0, 14, 2))
@pytest.mark.parametrize("full", [False, True])
def test_no_task_reveals_while_another_checks_its_claim(monkeypatch, delay, full):
    monkeypatch.setattr(guard, "BATCH", 100 if full else guard.BATCH)
    seen = []

    def program(party):
        x, made = party.input("x", 0), []

        def first():
            made.append(x @ x)
            (x > 0).reveal()

        def second():
            for _ in range(2 + delay):
                party.engine.channel.exchange({}, {})
            seen.extend(product.reveal() for product in made)

        party.engine.together(first, second)

    with pytest.raises(mpcnet.RangeError, match="the guard found"):
        run_program("replicated", program, [{"x": [4096.0]}])
    assert not seen


def test_the_guard_also_stops_a_run_that_reveals_nothing():
    with pytest.raises(mpcnet.RangeError, match="guard"):
        run_program("replicated", lambda p: p.input("x", 0) @ p.input("x", 0), [{"x": [4096.0]}])


def chain(x):
    for _ in range(20):
        x = np.tanh(x @ x) * x * x + x
    return x


@pytest.mark.parametrize(("setup", "closing"), [("replicated", 7), ("additive2", 7)])
def test_claims_add_no_round_to_an_operation_and_few_at_the_end(setup, closing):
    def settled(x):
        chain(x).engine.monitor.settle()

    (without, _), (deferred, _), (whole, _) = (
        cost(setup, function, np.zeros((5, 5)), guard=checks)
        for function, checks in ((settled, False), (chain, True), (settled, True))
    )
    assert (deferred, whole) == (without, without + closing)


def test_a_full_batch_is_checked_and_its_verdict_kept(monkeypatch):
    monkeypatch.setattr(guard, "BATCH", 2000)
    waiting = []

    def program(party):
        x = party.input("x", 0)
        x @ (x * 1e6)
        for _ in range(30):
            x @ x
            waiting.append(sum(claim.words for claim in party.engine.monitor.claims))
        assert not party.revealed

    with pytest.raises(mpcnet.RangeError):
        run_program("replicated", program, [{"x": np.full((8, 8), 2.0)}])
    assert 1000 < max(waiting) <= 2000


@pytest.mark.parametrize("setup", ["replicated", "additive2", "fantastic4"])
@pytest.mark.parametrize("batch", [700, 2500, 9000])
def test_a_loop_is_planned_exactly_wherever_its_batches_end(monkeypatch, setup, batch):
    monkeypatch.setattr(guard, "BATCH", batch)

    def program(party):
        x, loop = party.input("x", 0), party.engine.loop()
        for turn in range(24):
            loop.turn(lambda: 0, lambda: x[:] @ x[:] @ x[:])
            if turn % 11 == 10:
                party.engine.monitor.settle()
        for _ in range(5):
            loop.turn(lambda: 1, lambda: (x[:] @ x[:]).reveal(name="square"))

    assert_planned_exactly(setup, program, [{"x": np.ones((9, 9))}])


def test_the_error_names_the_phases_since_the_last_verdict():
    def program(party):
        x = party.input("x", 0)
        with party.phase("first"):
            (x @ x).reveal()
        with party.phase("second"):
            x @ (x * 1e4)
        with party.phase("with no claim"):
            (x + x).reveal()

    with pytest.raises(mpcnet.RangeError, match=r"fault in the phase 'second': .* `range: wide`"):
        run_program("replicated", program, [{"x": [100.0]}])


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
@pytest.mark.parametrize("optimizer", [optim.SGD, optim.Adam])
def test_a_diverged_training_names_the_learning_rate(setup, optimizer):
    def train(x):
        model = nn.Linear(3, 1)
        stepping = optimizer(model.parameters(), lr=50)
        for _ in range(8):
            stepping.zero_grad()
            nn.MSELoss()(model(x), x[:, :1]).backward()
            stepping.step()
        return model.weight.detach()

    with pytest.raises(mpcnet.RangeError, match="lower the learning rate"):
        evaluate(setup, train, np.random.default_rng(0).normal(0, 3, (8, 3)))


@pytest.mark.parametrize("options", [{}, {"rounding": "nearest"}], ids=str)
def test_each_option_costs_what_the_docs_say(options):
    rounds, sent = cost("replicated", lambda x: x[:] * x[:], np.ones(6400), **options)
    page = (Path(__file__).parents[3] / "docs/reference/tensors.md").read_text(encoding="utf-8")
    assert f"| {rounds} round{'s' * (rounds > 1)}, {round(sent / 6400)} bytes |" in page


def test_emulated_reports_its_headroom():
    def program(party):
        x = party.input("x", 0)
        x @ x
        return party.facts

    assert run_program("emulated", program, [{"x": [0.0, 256]}]).results[0] == {"headroom": 32}


@pytest.mark.parametrize(
    ("setup", "options"), [("fantastic4", {}), ("replicated", {"committed": True})], ids=str
)
@pytest.mark.parametrize("integer", [2**41, -(2**41), 2**62, -(2**63), 2**63 - 1])
def test_the_guard_catches_an_owner_that_skips_its_own_check(setup, options, integer, monkeypatch):
    honest = fixed.encode

    def encode(values, scale):
        false = np.shape(values) == (2,) and scale
        return (np.array([0, integer]), 0) if false else honest(values, scale)

    monkeypatch.setattr(fixed, "encode", encode)
    with pytest.raises(mpcnet.RangeError, match="the guard found"):
        evaluate(setup, lambda x: x > 0, [0.0, 0.0], **options)


def test_a_malicious_owner_cannot_know_the_coins_that_check_its_input():
    def program(party):
        seeds = [party.engine.monitor.coins.seed]
        for _ in range(2):
            party.input("x", 0)
            seeds.append(party.engine.monitor.coins.seed)
        return seeds

    first, *others = run_program("fantastic4", program, [{"x": [1.0]}]).results
    assert len(set(first)) == 3
    assert others == [first] * 3


class Worker:
    def __init__(self, engine):
        self.engine = engine

    def seeds(self, values):
        before = self.engine.monitor.coins.seed
        share_array(self.engine, 0, (1,), "int8", values)
        return before, self.engine.monitor.coins.seed


def test_the_coins_follow_the_inputs_of_the_main_process_and_of_its_workers():
    def program(party):
        monitor, workers = party.engine.monitor, context_of(party).workers
        workers.install(Worker(party.engine))
        party.input("x", 0)
        first = monitor.coins.seed
        (given, tossed), _ = workers.call("seeds", [(None if party.id else np.ones(1, int),), None])
        return first, given, tossed, monitor.coins.seed

    first, given, tossed, last = run_program(
        "fantastic4", OnWorkers(program, 2), [{"x": 1}]
    ).results[0]
    assert (given, last) == (first, hashlib.sha256(first + tossed).digest())


def test_sums_of_one_array_with_other_results_are_planned_apart(monkeypatch):
    monkeypatch.setattr(guard, "BATCH", 500)

    def program(party):
        x = party.input("x", 0)
        return [x.sum() for _ in range(6)], x.cumsum(0)

    assert_planned_exactly("replicated", program, [{"x": np.ones(500, int)}])


@pytest.mark.parametrize("setup", ["emulated", "replicated"])
def test_an_infinity_stays_beyond_a_wide_value(setup):
    mask = np.array([0, 0, -np.inf])

    def masked(x, y):
        scores = x * y + mask + mask, (x * y + mask) / 0.5, np.where(mask == 0, x * y, -np.inf) * 2
        return [F.softmax(each, -1) for each in scores]

    x, y = np.array([-1.0, -2, -3]), np.full(3, 0.5)
    for found, factor in zip(evaluate(setup, masked, x, y), (1, 2, 2), strict=True):
        assert error(found, softmax(factor * x * y + mask)) < 1e-5

    def limited(x, y):
        return [np.clip(x * y, 0, np.inf), np.minimum(x * y, np.inf), np.maximum(x * y, -np.inf)]

    assert np.array_equal(evaluate(setup, limited, 2e6, 1.5e6), [3e12] * 3)

    def largest(x, y):
        return np.where([True, False], x * y, -np.inf).max()

    assert evaluate(setup, largest, [-1e6, 1], [1e6, 1]) == -1e12
    with pytest.raises(mpcnet.RangeError):
        evaluate(setup, largest, [-2e6, 1], [2e6, 1])


@pytest.mark.parametrize("range", ["normal", "wide"])
def test_a_masked_score_cannot_win_attention(range):
    def attended(query, key):
        return F.scaled_dot_product_attention(query, key, key, np.array([[True, False]]), scale=1)

    keys = np.array([[-1000.0], [1000.0]])
    assert evaluate("replicated", attended, [[2000.0]], keys, range=range) == pytest.approx(-1000)
    with pytest.raises(mpcnet.RangeError):
        evaluate("replicated", attended, [[1e6]], keys, range=range)
