"""Gradient boosting in plain NumPy, by the formulas of XGBoost's paper."""

import numpy as np
from scipy.special import expit, softmax


def _best_split(x, cuts, g, h, reg_lambda, min_child_weight):
    """(feature, threshold, whether missing values go left), the gain, and the next best gain."""
    found, total = {}, g.sum() ** 2 / (h.sum() + reg_lambda) if len(g) else 0
    for feature, column in enumerate(x.T):
        gaps = np.isnan(column)
        for missing_left in (False, True):
            for cut in [*cuts[feature], np.inf]:
                left = (column < cut) | (gaps & missing_left)
                if min(h[left].sum(), h[~left].sum()) < max(min_child_weight, 1e-9):
                    continue
                if not (left & ~gaps).any():
                    continue  # the same as a split above all values, with its sides swapped
                gain = sum(
                    g[side].sum() ** 2 / (h[side].sum() + reg_lambda) for side in (left, ~left)
                )
                direction = missing_left if gaps.any() else h[left].sum() > h.sum() * 1025 / 2048
                found.setdefault(
                    (feature, left.tobytes()), (gain - total, (feature, cut, direction))
                )
    ranked = sorted([(0, None), *found.values()], key=lambda each: -each[0])
    return ranked[0][1], ranked[0][0], ranked[1][0] if ranked[1:] else -np.inf


def _goes_left(x, split):
    if split is None:
        return np.zeros(len(x), bool)
    feature, cut, missing_left = split
    return np.where(np.isnan(x[:, feature]), missing_left, x[:, feature] < cut)


class Reference:
    """`margin` is the least relative lead of a best split, which shows that there was no tie."""

    def __init__(self, x, y, cuts, classes=None, weights=None, **settings):
        self.settings, self.trees, self.margin = settings, [], np.inf
        self.gains = np.zeros(x.shape[1])
        weights = np.ones(len(x)) if weights is None else weights / weights.mean()
        targets = y[:, None] if classes is None else np.eye(classes)[y]
        self.prior = weights @ targets / len(x)
        if classes:
            logs = np.log(self.prior)
            self.prior = logs[1:] - logs[0] if classes == 2 else logs - logs.mean()
        for _ in range(settings["n_estimators"]):
            scores = self.scores(x)
            if classes is None:
                g, h = scores - targets, np.ones_like(scores)
            else:
                p = expit(scores) if classes == 2 else softmax(scores, 1)
                g, h = p - targets[:, classes == 2 :], p * (1 - p) * (1 if classes == 2 else 2)
            for output in range(scores.shape[1]):
                grown = self._grow(x, cuts, g[:, output] * weights, h[:, output] * weights)
                self.trees.append((output, *grown))

    def _grow(self, x, cuts, g, h):
        rate, penalty = self.settings["learning_rate"], self.settings["reg_lambda"]
        nodes, splits = [np.arange(len(x))], []
        for _ in range(self.settings["max_depth"]):
            parents, nodes = nodes, []
            for rows in parents:
                least = self.settings["min_child_weight"]
                split, gain, second = _best_split(x[rows], cuts, g[rows], h[rows], penalty, least)
                self.margin = min(self.margin, (gain - second) / max(gain, 0.01))
                if split:
                    self.gains[split[0]] += gain
                left = _goes_left(x[rows], split)
                splits.append(split)
                nodes += [rows[left], rows[~left]]
        leaves = [-rate * g[x].sum() / (h[x].sum() + penalty) if len(x) else 0 for x in nodes]
        return splits, np.array(leaves)

    def scores(self, x):
        total = np.tile(self.prior, (len(x), 1))
        for output, splits, leaves in self.trees:
            node = np.zeros(len(x), int)
            while node[0] < len(splits):
                left = np.stack([_goes_left(x, split) for split in splits])[node, np.arange(len(x))]
                node = 2 * node + 2 - left
            total[:, output] += leaves[node - len(splits)]
        return total
