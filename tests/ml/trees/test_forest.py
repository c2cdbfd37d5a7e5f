import numpy as np
import pytest
from support.runs import cost, evaluate, setups

from mpcnet.ml.trees.forest import NO_SPLIT, Forest

MISSING = 100
NAMES = ("feature", "threshold", "missing_left", "leaf")


def random_forest(trees, depth, width=5, outputs=3):
    draw, shape = np.random.default_rng([trees, depth]), (trees, 2**depth - 1)
    feature = draw.integers(NO_SPLIT, width, shape)
    threshold = draw.choice([-MISSING, -2, -1, 0, 1, 2, MISSING], shape) * (feature != NO_SPLIT)
    left = draw.integers(0, 2, shape) * (feature != NO_SPLIT)
    x = draw.choice([-MISSING, -2, -1, 0, 1, 2, MISSING - 1, MISSING], (70, width))
    return x, feature, threshold, left, draw.normal(size=(trees, 2**depth, outputs))


def walked(x, feature, threshold, missing_left, leaf, missing=MISSING):
    total = np.zeros((len(x), leaf.shape[2]))
    for at, row in enumerate(x):
        for tree, splits in enumerate(feature):
            node = 0
            while node < len(splits):
                value = row[splits[node]]
                left = (
                    missing_left[tree, node] if value == missing else value < threshold[tree, node]
                )
                node = 2 * node + (1 if left and splits[node] != NO_SPLIT else 2)
            total[at] += leaf[tree, node - len(splits)]
    return total


def predict(x, *state, missing=MISSING):
    trees, leaves, outputs = state[-1].shape
    forest = Forest(x.shape[1], trees, leaves.bit_length() - 1, outputs, missing)
    forest.load_state_dict(dict(zip(NAMES, state, strict=True)))
    return forest(x)


@setups(["emulated", "replicated", "additive2", "fantastic4", "ot2"], slow=["ot2"])
@pytest.mark.parametrize("depth", [1, 3, 6])
def test_a_forest_gives_what_a_walk_down_each_tree_gives(setup, depth):
    arrays = random_forest(3, depth)
    np.testing.assert_allclose(evaluate(setup, predict, *arrays), walked(*arrays), atol=2e-6)


def test_without_a_missing_value_every_value_is_compared():
    arrays = random_forest(4, 2)
    found = evaluate("replicated", lambda *each: predict(*each, missing=None), *arrays)
    np.testing.assert_allclose(found, walked(*arrays, missing=None), atol=3e-6)


def test_the_rounds_do_not_grow_with_the_trees():
    """Only a comparison of few values takes one round where it otherwise takes two."""
    rounds = [cost("replicated", predict, *random_forest(x, 4))[0] for x in (2, 20, 500)]
    assert 15 <= min(rounds) <= max(rounds) <= 20
