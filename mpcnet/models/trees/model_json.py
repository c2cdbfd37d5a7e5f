"""`model.json`: revealed trees in XGBoost's format, which take raw features."""

import json
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from mpcnet.commitments.records import Strict
from mpcnet.ml.trees import keys
from mpcnet.ml.trees.forest import NO_SPLIT
from mpcnet.models.clear_model import Opened, floats

FILE = "model.json"
FACT = "revealed trees"  # the key of `About` in a receipt

# The names under which the arrays are revealed
TESTS = {
    "feature": "model features",
    "threshold": "model thresholds",
    "missing_left": "model directions",
}
LEAVES = "model leaves"

_NO_PARENT = (1 << 31) - 1
_SINGLE = np.finfo(np.float32)


class About(Strict):
    """What the file has beside the revealed values."""

    features: Annotated[int, Field(ge=1)]
    classes: list[str] | None

    def encode(self, opened: Opened) -> bytes:
        """The file's content. Both writing and verifying use this, so they cannot differ.

        The constant that boosting started from is in the first trees' leaves.
        """
        feature, threshold, missing_left = (opened[name][0] for name in TESTS.values())
        arrays = feature, _thresholds(threshold), missing_left, floats(opened, LEAVES)
        trees = [self._tree(at, *each) for at, each in enumerate(zip(*arrays, strict=True))]
        classes = len(self.classes or ())
        outputs, several = (classes, str(classes)) if classes > 2 else (1, "0")
        objective: dict[str, Any] = {
            "name": "binary:logistic" if classes else "reg:squarederror",
            "reg_loss_param": {"scale_pos_weight": "1"},
        }
        if classes > 2:
            objective = {
                "name": "multi:softprob",
                "softmax_multiclass_param": {"num_class": several},
            }
        model = {
            "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
            "iteration_indptr": list(range(0, len(trees) + 1, outputs)),
            "tree_info": [at % outputs for at in range(len(trees))],
            "trees": trees,
        }
        learner = {
            "attributes": {"mpcnet.classes": json.dumps(self.classes), "mpcnet.version": "1"},
            "feature_names": [],
            "feature_types": [],
            "gradient_booster": {"model": model, "name": "gbtree"},
            "learner_model_param": {
                "base_score": "5E-1" if classes == 2 else "0E0",
                "boost_from_average": "0",
                "num_class": several,
                "num_feature": str(self.features),
                "num_target": "1",
            },
            "objective": objective,
        }
        return json.dumps({"learner": learner, "version": [2, 0, 0]}).encode()

    def _tree(
        self,
        number: int,
        feature: np.ndarray,
        threshold: np.ndarray,
        missing_left: np.ndarray,
        leaf: np.ndarray,
    ) -> dict[str, Any]:
        """One tree, without its nodes that do not split. It has no counts of rows and no gains."""
        inner, nodes, rows = len(feature), [(0, _NO_PARENT)], list[tuple[Any, ...]]()
        while len(rows) < len(nodes):
            node, parent = nodes[len(rows)]
            while node < inner and feature[node] == NO_SPLIT:
                node = 2 * node + 2
            if node >= inner:
                rows.append((parent, -1, -1, 0, 0, float(np.float32(leaf[node - inner]))))
                continue
            test = int(feature[node]), int(missing_left[node]), float(threshold[node])
            children = [(2 * node + side, len(rows)) for side in (1, 2)]
            rows.append((parent, len(nodes), len(nodes) + 1, *test))
            nodes += children
        parents, left, right, indices, default_left, conditions = map(list, zip(*rows, strict=True))
        return {
            "id": number,
            "parents": parents,
            "left_children": left,
            "right_children": right,
            "split_indices": indices,
            "split_conditions": conditions,
            "default_left": default_left,
            "split_type": [0] * len(rows),
            "base_weights": [x * (child < 0) for x, child in zip(conditions, left, strict=True)],
            **{name: [0.0] * len(rows) for name in ("loss_changes", "sum_hessian")},
            **{f"categories{end}": [] for end in ("", "_nodes", "_segments", "_sizes")},
            "tree_param": {
                "num_deleted": "0",
                "num_feature": str(self.features),
                "num_nodes": str(len(rows)),
                "size_leaf_vector": "1",
            },
        }


def _thresholds(integers: np.ndarray) -> np.ndarray:
    """The largest number stands for a cut above all values, and the least normal one for a cut just
    above 0, since some programs read a subnormal number as 0."""
    values = keys.values(np.minimum(integers, keys.of(_SINGLE.max)))
    return np.where(integers == 1, _SINGLE.tiny, values)
