import hashlib
import math
from itertools import product

import numpy as np
import pytest
from support.runs import evaluate, every_protocol
from support.shapley import exact_values, mixed_worth

from mpcnet.online import Tensor
from mpcnet.tasks.audit import classes, coalitions
from mpcnet.tasks.audit.kernel_shap import Explainer


def in_the_clear(design, worth):
    empty, full = (worth(np.full(len(design.shares), x)) for x in (False, True))
    gains = np.array([worth(some) for some in design.members]) - empty
    return (gains * design.weights) @ design.members @ design.spread + (
        full - empty
    ) * design.shares


@pytest.mark.parametrize("players", range(1, 11))
def test_all_coalitions_give_the_shapley_values_of_any_game(players):
    rng = np.random.default_rng(players)
    game = {some: rng.normal() for some in product([False, True], repeat=players)}
    design = coalitions.design(players, max(2**players - 2, 2), 0)
    assert len({some.tobytes() for some in design.members}) == 2**players - 2

    def worth(some):
        return game[tuple(some)]

    assert in_the_clear(design, worth) == pytest.approx(exact_values(worth, players), abs=1e-7)


@pytest.mark.parametrize(("players", "budget"), [(5, 10), (9, 101), (30, 60), (30, 1024)])
def test_paired_samples_are_exact_for_pairwise_interactions(players, budget):
    terms = np.random.default_rng(0).normal(size=(players, players))
    design = coalitions.design(players, budget, 3)
    assert len(design.members) == budget // 2 * 2
    values = in_the_clear(design, lambda some: some @ terms @ some + 7)
    assert values == pytest.approx((terms.sum(0) + terms.sum(1)) / 2, abs=1e-8)


def test_samples_approach_the_values_and_keep_their_sum():
    slopes = np.random.default_rng(1).normal(size=12)

    def worth(some):
        return 1 / (1 + math.exp(-slopes @ some))

    exact = exact_values(worth, 12)
    for seed in range(3):
        values = in_the_clear(coalitions.design(12, 600, seed), worth)
        assert values == pytest.approx(exact, abs=0.005)
        assert values.sum() == pytest.approx(exact.sum(), abs=1e-12)


def test_the_design_is_the_same_on_every_host_and_follows_the_seed():
    def digest(seed):
        return hashlib.sha256(b"".join(map(np.ndarray.tobytes, coalitions.design(20, 300, seed))))

    assert digest(0).hexdigest()[:16] == "1098788c2f5284e3"
    assert digest(1).digest() != digest(0).digest()


def explained(setup, score, example, background, *secrets, budget=254, rows_at_once=500):
    design = coalitions.design(len(example), budget, 0)

    def run(example, background, *secrets):
        ticks = []
        explainer = Explainer(design, np.arange(len(example)), background, rows_at_once)
        values = explainer.explain(
            lambda rows: score(rows, *secrets), example, lambda: ticks.append(1)
        )
        assert len(ticks) == explainer.steps
        return Tensor(values)

    return evaluate(setup, run, example, background, *secrets)


@every_protocol
def test_a_network_of_eight_features_agrees_with_exact_shapley_values(setup):
    rng = np.random.default_rng(2)
    first, second = rng.normal(size=(8, 6)), rng.normal(size=(6, 3))
    example, background = rng.normal(size=8), rng.normal(size=(3, 8))

    def secret(rows, first, second, chosen):
        return classes.probability(np.maximum(rows @ first, 0) @ second, chosen)

    def plain(rows):
        odds = np.exp(np.maximum(rows @ first, 0) @ second)
        return odds[:, 2] / odds.sum(1)

    exact = exact_values(mixed_worth(plain, example, background), 8)
    assert np.abs(exact).max() > 0.1
    values = explained(setup, secret, example, background, first, second, np.array(2))
    assert values == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize(
    ("players", "budget", "rows_at_once", "size"),
    [(1, 2, 1, 1), (2, 2, 3, 1), (3, 6, 2, 1e5), (13, 5000, 4000, 1), (200, 400, 900, 1e3)],
)
def test_a_linear_model_of_any_size_in_any_chunks(players, budget, rows_at_once, size):
    rng = np.random.default_rng(3)
    slopes, example = rng.normal(size=players) * size, rng.normal(size=players)
    background = rng.normal(size=(5, players))
    options = {"budget": budget, "rows_at_once": rows_at_once}
    values = explained("emulated", np.matmul, example, background, slopes, **options)
    assert values == pytest.approx(slopes * (example - background.mean(0)), abs=1e-4 * size)


def test_one_output_stands_for_two_classes():
    logits = np.array([[-2.0], [0], [3]])

    def both(x, zero, one):
        return classes.likeliest(x, 0), classes.probability(x, zero), classes.probability(x, one)

    best, first, second = evaluate("emulated", both, logits, np.array(0), np.array(1))
    assert best.tolist() == [0, 0, 1]
    assert second == pytest.approx(1 / (1 + np.exp(-logits[:, 0])), abs=1e-4)
    assert first == pytest.approx(1 - second, abs=1e-4)
