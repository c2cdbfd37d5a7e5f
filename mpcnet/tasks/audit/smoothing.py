"""How robust a prediction is: randomized smoothing (Cohen, Rosenfeld and Kolter, 2019).

The smoothed model names the class that the model names most often under Gaussian noise. If one
class has a chance p above a half, it stays within a distance of sigma · Φ⁻¹(p).
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from statistics import NormalDist

import numpy as np

from mpcnet.online import Party, Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.tasks.audit.classes import likeliest


class Smoother:
    """The model runs on at most `rows_at_once` rows."""

    def __init__(
        self,
        party: Party,
        model: Callable[[Tensor], Tensor],
        sigma: float,
        samples: int,
        rows_at_once: int,
    ) -> None:
        self._model, self._random, self._sigma = model, party.random, sigma
        self._loop = party.engine.loop()
        self._sizes = [min(rows_at_once, samples - at) for at in range(0, samples, rows_at_once)]

    @property
    def steps(self) -> int:
        """How often one count runs the model, and calls `tick`."""
        return len(self._sizes)

    def count(self, example: Tensor, chosen: Tensor, tick: Callable[[], None]) -> Fixed:
        """How many noisy copies of the example get the class `chosen`. Nobody knows the noise."""
        counts = []
        for size in self._sizes:
            step = partial(self._kept, example, chosen, size)
            counts.append(self._loop.turn(partial(int, size), step))
            tick()
        return reduce(Fixed.__add__, counts)

    def _kept(self, example: Tensor, chosen: Tensor, size: int) -> Fixed:
        noise = self._random.normal(0, self._sigma, (size, *example.shape))
        kept: Tensor = likeliest(self._model(example + noise), 0) == chosen
        return kept.fixed.sum((0,))


def lower_bound(kept: int, samples: int, confidence: float) -> float:
    """Clopper and Pearson's one-sided bound: the chance at which `kept` or more are unlikely."""
    if not kept:
        return 0.0
    counts = np.arange(kept, samples + 1)
    first = math.lgamma(samples + 1) - math.lgamma(kept + 1) - math.lgamma(samples - kept + 1)
    ways = first + np.cumsum([0, *np.log((samples - counts[:-1]) / counts[1:])])
    low, high = 0.0, 1.0
    for _ in range(45):
        chance = (low + high) / 2
        tail = np.exp(ways + counts * math.log(chance) + (samples - counts) * math.log1p(-chance))
        low, high = (chance, high) if tail.sum() <= 1 - confidence else (low, chance)
    return low


def radius(bound: float, sigma: float) -> float | None:
    """The certified distance, or None to abstain."""
    return sigma * NormalDist().inv_cdf(bound) if bound > 0.5 else None
