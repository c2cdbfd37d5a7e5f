"""An owner's decision trees, padded to complete ones, so that their shapes stay secret."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mpcnet.ml.importers.blueprint import Array, UnsupportedModelError
from mpcnet.ml.importers.draft import Draft, Step
from mpcnet.ml.importers.onnx.operators import tables
from mpcnet.ml.importers.onnx.operators.tables import LARGEST, MAX_CELLS, MAX_LEAVES
from mpcnet.ml.trees.forest import NO_SPLIT

MAX_FEATURES = 32_000

LEAF = -1  # in place of a child
CATEGORICAL = "trees with categorical splits (train on one-hot or numbered categories)"

_BYTES_A_LEAF = 80  # that the parties send for a row under `replicated`
_DEEPEST = 64  # where the count of levels stops


@dataclass(frozen=True, repr=False)
class Trees:
    """The nodes of all trees, numbered together. A row goes `left` if its key is below `threshold`.

    Each of the `weights` is a term that one node adds to one output, if the node is a leaf.
    """

    roots: Array
    left: Array
    right: Array
    feature: Array
    threshold: Array
    missing_left: Array
    ties_left: Array  # whether the file's test sends a feature that equals its threshold left
    weights: tuple[Array, Array, Array]  # nodes, outputs and values
    base: Array  # of each output

    def splits(self) -> tuple[Array, Array]:
        """The feature and the threshold of each node that is no leaf."""
        return self.feature[self.left != LEAF], self.threshold[self.left != LEAF]

    def depth(self) -> int:
        """Raises ValueError unless the nodes form trees."""
        count, inner = len(self.left), self.left != LEAF
        reached = np.concatenate([self.roots, self.left[inner], self.right[inner]])
        if not len(self.roots):
            raise ValueError("it has no tree")
        if reached.min() < 0 or reached.max() >= count:
            raise ValueError("a node has a child that is not in its tree")
        if np.bincount(reached).max() > 1:
            raise ValueError("a tree has a cycle, or a node with two parents")
        level = self.roots
        for depth in range(_DEEPEST):
            if not len(level := level[inner[level]]):
                return max(depth, 1)
            level = np.concatenate([self.left[level], self.right[level]])
        return _DEEPEST

    def padded(self, width: int | None) -> tuple[Array, Array]:
        """The node at each place of the complete trees, and the outputs at each of their leaves.

        A leaf above the last level stands at all the places below it.
        """
        depth, (nodes, outputs, values) = self.depth(), self.weights
        _check_size(len(self.roots), depth, max(width or 1, len(self.base)))
        used = self.splits()[0]
        if ((used < 0) | (used >= (width or MAX_FEATURES))).any():
            raise ValueError("a node tests a feature that the model does not have")
        if ((outputs < 0) | (outputs >= len(self.base))).any():
            raise ValueError("a leaf adds to an output that the model does not have")
        levels = [self.roots[:, None]]
        for _ in range(depth):
            at = levels[-1]
            children = [np.where(self.left[at] == LEAF, at, x[at]) for x in (self.left, self.right)]
            levels.append(np.stack(children, -1).reshape(len(at), -1))
        leaves, places = np.unique(levels[-1], return_inverse=True)
        table, counts = np.zeros((len(leaves), len(self.base))), np.isin(nodes, leaves)
        np.add.at(table, (np.searchsorted(leaves, nodes[counts]), outputs[counts]), values[counts])
        leaf = table[places.reshape(levels[-1].shape)]
        leaf[0] += self.base
        if not (np.abs(leaf).max(1).sum(0) <= LARGEST).all():
            raise ValueError(f"its leaves are NaN, or may add up to over {LARGEST:.0e}")
        return np.concatenate(levels[:-1], 1), leaf


def _check_size(trees: int, depth: int, breadth: int) -> None:
    """`breadth` is the larger of the numbers of features and of outputs."""
    leaves, most = trees << depth, min(MAX_LEAVES, MAX_CELLS // breadth)
    if leaves <= most:
        return
    fitting = (most // trees).bit_length() - 1
    remedy = f"train it with max_depth={fitting} or less" if fitting > 0 else "train fewer trees"
    raise UnsupportedModelError(
        [
            f"a forest of {trees:,} trees of depth {depth}{' or more' * (depth == _DEEPEST)}: "
            f"padded to hide their shapes, they have {leaves:,} leaves, where the limit is "
            f"{most:,}, and would send about {leaves * _BYTES_A_LEAF / 1e6:,.0f} MB for each row. "
            f"Each level less halves that, so {remedy}"
        ]
    )


def forest(
    draft: Draft, trees: Trees, leaf: Array, nodes: Array, ends: tuple[str, str], on_keys: bool
) -> Step:
    """The step for trees that were `padded`. `ends` are its input and its output."""
    splits = trees.left[nodes] != LEAF
    threshold = trees.threshold[nodes] * splits
    feature = np.where(splits, trees.feature[nodes], NO_SPLIT).astype(np.int16)
    weights: list[Any] = [feature, tables.limbs(leaf)]
    if on_keys:
        weights += [threshold.astype(np.int32), trees.missing_left[nodes] & splits]
    else:
        boundary, ties_left = tables.boundaries(threshold, trees.ties_left[nodes])
        weights += [boundary, None, ties_left]
    inputs = ("" if x is None else draft.add(x) for x in weights)
    sizes = {"trees": len(leaf), "depth": leaf.shape[1].bit_length() - 1}
    return Step("Forest", (ends[0], *inputs), ends[1:], sizes)
