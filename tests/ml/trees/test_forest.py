import numpy as np
import pytest
from support.runs import cost, evaluate, run_program, setups

from mpcnet.ml.trees.forest import NO_SPLIT, Forest, PathForest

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


def by_paths(x, feature, threshold, missing_left, leaf, paths, turns):
    forest = PathForest(x.shape[1], paths, turns, leaf.shape[2], MISSING)
    forest.feature, forest.threshold = feature, threshold
    forest.missing_left, forest.leaf = missing_left, leaf
    return forest(x)


def chains(trees):
    """The paths of trees with 4 leaves, in which each left child is a leaf."""
    paths = np.tile(np.eye(4, 3, dtype=int) - np.tri(4, 3, -1, int), (trees, 1, 1))
    return paths, (paths > 0).sum(2)


def test_the_rounds_of_secret_paths_do_not_grow_with_the_trees():
    forests = ((*random_forest(x, 2), *chains(x)) for x in (2, 20, 500))
    rounds = [cost("replicated", by_paths, *arrays)[0] for arrays in forests]
    assert 15 <= min(rounds) <= max(rounds) <= 23


@pytest.mark.parametrize("entry", [0, 127])
def test_false_paths_that_reach_every_leaf_stay_within_the_bound(entry):
    x, feature, threshold, missing_left, _ = random_forest(3, 2)
    leaf, paths = np.full((3, 4, 1), 127, np.int8), np.full((3, 4, 3), entry, np.int8)
    arrays = x, feature, threshold, missing_left, leaf, paths, np.zeros((3, 4), np.int16)

    def program(party):
        total = by_paths(*(party.input(str(at), 0) for at in range(len(arrays))))
        return total.reveal(), total.fixed.bound

    inputs = [{str(at): array for at, array in enumerate(arrays)}]
    total, bound = run_program("fantastic4", program, inputs).results[0]
    assert (total == 3 * 4 * 127).all()
    assert total.max() <= bound
