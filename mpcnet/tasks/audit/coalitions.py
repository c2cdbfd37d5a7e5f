"""KernelSHAP's public side: which coalitions are tried, and the regression that weighs them.

Both are bit for bit the same on every host. Coalitions come from integers and an AES stream, the
normal equations are sums of integers, and they are solved by steps that IEEE 754 fixes.
"""

import math
from fractions import Fraction
from itertools import combinations
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from mpcnet.ml.scaling import Floats
from mpcnet.ml.training import shuffled

Members = npt.NDArray[np.bool_]

_BITS = 36  # of the weights, so that their sums are exact in floating point


class Design(NamedTuple):
    """With `gains` the coalitions' worths less the empty one's, and `whole` that of all players,

    values = (gains · weights) @ members @ spread + whole · shares.
    """

    members: Members  # a row for each coalition but the empty and the full one
    weights: Floats
    spread: Floats
    shares: Floats


def least_budget(players: int) -> int:
    """The fewest coalitions that make the regression solvable: two for each player."""
    return min(2 * players, 2**players - 2)


def design(players: int, budget: int, seed: int) -> Design:
    """At most `budget` coalitions, which must be `least_budget` or more. All, if they fit."""
    if players == 1:
        return Design(np.zeros((0, 1), bool), np.zeros(0), np.zeros((1, 1)), np.ones(1))
    members, weights = _choose(players, budget, seed)
    gram = np.zeros((players, players))
    for at in range(0, len(members), 4096):
        part = members[at : at + 4096].astype(np.float64)
        gram += (part.T * weights[at : at + 4096]) @ part
    solved = _solve(gram, np.hstack([np.eye(players), np.ones((players, 1))]))
    inverse, even = solved[:, :-1], solved[:, -1]
    shares = even / math.fsum(even)  # the constraint that the values add up to the whole
    return Design(members, weights, inverse - np.outer(even, shares), shares)


def _choose(players: int, budget: int, seed: int) -> tuple[Members, Floats]:
    """Each coalition comes with its complement, so sizes go up to half the players.

    A size is listed in full while its part of Shapley's kernel earns it enough of the budget. The
    other sizes get coalitions at random, in proportion to their parts, and with equal weights.
    """
    parts = {
        size: Fraction(1 if 2 * size == players else 2, size * (players - size))
        for size in range(1, players // 2 + 1)
    }
    whole, pairs = sum(parts.values()), budget // 2
    chosen: list[list[int]] = []
    weights: list[int] = []

    def weigh(part: Fraction | int, count: int) -> None:
        weights.extend([round(Fraction(part) / whole / count * 2 ** (_BITS - 1))] * count)

    for size, part in list(parts.items()):
        halves = 2 * size == players  # then those with the first player stand for the pairs
        count = math.comb(players, size) >> halves
        if size > 1 and pairs * part < count * sum(parts.values()):
            break
        listed = combinations(range(players), size)
        chosen += [list(some) for some, _ in zip(listed, range(count), strict=False)]
        weigh(parts.pop(size), count)
        pairs -= count
    if parts and pairs:
        rest, reached, drawn = sum(parts.values()), Fraction(0), 0
        for size, part in parts.items():
            reached += part
            for number in range(drawn, drawn := round(reached / rest * pairs)):
                chosen.append(shuffled(players, seed, "coalition", number)[:size].tolist())
        weigh(rest, pairs)
    members = np.zeros((len(chosen), players), bool)
    for row, some in zip(members, chosen, strict=True):
        row[some] = True
    return np.vstack([members, ~members]), np.ldexp(np.array(weights * 2, np.float64), -_BITS)


def _solve(matrix: Floats, right: Floats) -> Floats:
    """Gauss and Jordan's elimination for a positive definite matrix, an element at a time."""
    rows = np.hstack([matrix, right])
    for at in range(len(matrix)):
        pivot = rows[at] / rows[at, at]
        rows -= np.outer(rows[:, at], pivot)
        rows[at] = pivot
    return rows[:, len(matrix) :]
