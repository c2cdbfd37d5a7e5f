import numpy as np
import pytest
from scipy import stats
from support.runs import every_protocol, run_program

from mpcnet.online import Tensor
from mpcnet.tasks.audit import robustness


@every_protocol
@pytest.mark.parametrize("outputs", [1, 3])
def test_the_count_follows_the_distance_from_a_linear_boundary(setup, outputs):
    """The example is 0.4 from the boundary, on the side of class 1."""
    weights = np.array([[3.0], [4.0]]) if outputs == 1 else np.array([[0, 3.0, 0], [0, 4.0, 0]])
    bias = np.array([0, 0, -99])[:outputs]
    inputs = {"x": np.array([2, -1.0]), "weights": weights, "classes": np.arange(2)}

    def program(party):
        x, w, classes = (party.input(name, 0) for name in inputs)
        smoother = robustness.Smoother(party, lambda rows: rows @ w + bias, 0.5, 1500, 800)
        return [Tensor(smoother.count(x, classes[at], lambda: None)).reveal() for at in (0, 1)]

    counts, chance = run_program(setup, program, [inputs]).results[0], stats.norm.cdf(0.4 / 0.5)
    for count, rate in zip(counts, (1 - chance, chance), strict=True):
        assert stats.binomtest(int(count), 1500, rate).pvalue > 1e-9


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999, 0.999999999])
@pytest.mark.parametrize(
    ("kept", "samples"), [(1, 2), (2, 2), (1, 1000), (560, 1000), (1000, 1000), (99_000, 100_000)]
)
def test_the_bound_is_clopper_and_pearsons(kept, samples, confidence):
    expected = stats.beta.ppf(1 - confidence, kept, samples - kept + 1)
    assert robustness.lower_bound(kept, samples, confidence) == pytest.approx(expected, abs=1e-9)


def test_a_radius_needs_a_bound_above_a_half():
    assert robustness.lower_bound(0, 100, 0.999) == 0
    assert robustness.radius(0.5, 2) is None
    assert robustness.radius(0.9, 2) == pytest.approx(2 * stats.norm.ppf(0.9))
