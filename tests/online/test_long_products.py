import numpy as np
import pytest
from support.runs import encoded, error, evaluate, setups

from mpcnet import RangeError

TINY = 2.0**-20
FACTORS = np.array(
    [
        [1e3, 1e3, 2**-10, 2**-11, 1, 1, 1],
        [TINY, -TINY, TINY, 1e6, 1e6, -1e6, 3],
        [2e6, 5e5, 0, 2e6, 2e6, 2e6, 2e6],
        [-2, -2, -2, 2, 2, 2 - TINY, 2 - TINY],
    ]
)


@setups(["emulated", "replicated", "additive2", "fantastic4"], slow=["fantastic4"])
def test_small_and_large_factors_keep_their_digits(setup):
    running, whole = evaluate(setup, lambda x: (x.cumprod(1), x.prod(1)), FACTORS)
    assert error(running, FACTORS.cumprod(1)) < 2e-6
    assert error(whole, FACTORS.prod(1)) < 2e-6


def test_a_product_may_pass_the_range_on_its_way():
    x = encoded(np.exp(np.random.default_rng(0).normal(size=300) * 3))
    x = np.concatenate([np.sort(x), encoded(1 / x)])
    assert evaluate("replicated", np.prod, x) == pytest.approx(np.prod(x[:300] * x[300:]), rel=2e-6)


@pytest.mark.parametrize("last", [3, -2e6])
def test_a_result_beyond_the_range_is_an_error(last):
    with pytest.raises(RangeError):
        evaluate("replicated", np.prod, np.array([2e6, 2e6, last]))
